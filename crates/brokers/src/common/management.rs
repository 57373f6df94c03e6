//! The management protocol of HornetQ and Artemis: request messages to a management address.

pub(crate) mod priority;
pub(crate) mod settings;

use std::time::Duration;

use lina_core::transport::QueueInfo;
use lina_core::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use super::BROKER_POLL_INTERVAL;
use settings::AddressSettings;

/// The result of a management request, or the broker's error message.
pub(crate) type ManagementResponse = Result<Value, String>;

/// A connection that reads attributes and invokes operations of a broker's resources.
pub(crate) trait ManagementClient: Send {
    /// The name of the request header that selects an attribute, then of the one that selects an
    /// operation.
    const REQUEST_HEADER_NAMES: [&str; 2];
    /// The resource name of the broker itself.
    const BROKER_RESOURCE_NAME: &str;

    /// Sends a request to `resource`, and waits for the response. `header` is the name and the
    /// value of the header that selects the attribute or the operation.
    fn send_request(
        &mut self,
        resource: &str,
        header: (&str, &str),
        arguments: &Value,
    ) -> impl Future<Output = Result<ManagementResponse>> + Send;

    /// Creates an [`ErrorKind::Refused`] error that includes the broker's address.
    fn create_refused_error(&self, cause: String) -> Error;

    /// Replaces the settings whose address match is exactly `address`.
    fn write_settings(
        &mut self,
        address: &str,
        settings: AddressSettings,
    ) -> impl Future<Output = Result<()>> + Send;

    /// Returns the value of `attribute`, or `None` if the broker responds with an error.
    async fn read_attribute(&mut self, resource: &str, attribute: &str) -> Result<Option<Value>> {
        let [attribute_header, _] = Self::REQUEST_HEADER_NAMES;
        let response =
            self.send_request(resource, (attribute_header, attribute), &json!([])).await?;
        Ok(response.ok())
    }

    /// Invokes `operation` on `resource`, and returns its result.
    async fn invoke_operation(
        &mut self,
        resource: &str,
        operation: &str,
        arguments: Value,
    ) -> Result<Value> {
        let [_, operation_header] = Self::REQUEST_HEADER_NAMES;
        let response =
            self.send_request(resource, (operation_header, operation), &arguments).await?;
        response.map_err(|cause| self.create_refused_error(format!("{operation}: {cause}")))
    }

    /// Invokes an `operation` that creates a resource. It also succeeds if that resource already
    /// exists, because another process can create it concurrently.
    async fn create_if_absent(
        &mut self,
        resource: &str,
        operation: &str,
        arguments: Value,
    ) -> Result<()> {
        let [_, operation_header] = Self::REQUEST_HEADER_NAMES;
        match self.send_request(resource, (operation_header, operation), &arguments).await? {
            Ok(_) => Ok(()),
            Err(cause) if cause.contains("already exists") => Ok(()),
            Err(cause) => Err(self.create_refused_error(format!("{operation}: {cause}"))),
        }
    }

    /// Waits until the counter `attribute` of `queue` is 0 or unreadable, for at most `timeout`.
    async fn wait_until_zero(&mut self, queue: &str, attribute: &str, timeout: Duration) {
        let poll_until_zero = async {
            while let Ok(Some(count)) = self.read_attribute(queue, attribute).await
                && count != 0
            {
                tokio::time::sleep(BROKER_POLL_INTERVAL).await;
            }
        };
        let _ = tokio::time::timeout(timeout, poll_until_zero).await;
    }

    /// Returns the message and consumer counts of `queue`, or `None` if one of them is unreadable.
    async fn read_queue_counts(&mut self, queue: &str) -> Result<Option<QueueInfo>> {
        let attributes = ["messageCount", "deliveringCount", "consumerCount"];
        let mut counts = [0; 3];
        for (count, attribute) in counts.iter_mut().zip(attributes) {
            let Some(value) = self.read_attribute(queue, attribute).await? else { return Ok(None) };
            *count = value.as_u64().unwrap_or(0);
        }

        let [message_count, unacked_count, consumer_count] = counts;
        Ok(Some(QueueInfo {
            ready: message_count.saturating_sub(unacked_count),
            is_lower_bound: false,
            held: Some(unacked_count),
            consumers: Some(consumer_count),
        }))
    }
}

/// Parses the `body` of a response: a JSON array whose first element is the result or the error.
pub(crate) fn parse_management_response(has_succeeded: bool, body: &[u8]) -> ManagementResponse {
    let mut elements: Value = serde_json::from_slice(body).unwrap_or_default();
    let result = elements.get_mut(0).map(Value::take).unwrap_or_default();
    if has_succeeded { Ok(result) } else { Err(result.to_string()) }
}

/// Classifies the error of opening a management client. A connection failure becomes the outer
/// error. Any other error becomes the inner one, because a user often lacks the management
/// permission and the caller may be able to continue without it.
pub(crate) fn classify_open_error<T>(open_result: Result<T>) -> Result<Result<T>> {
    match open_result {
        Ok(client) => Ok(Ok(client)),
        Err(error) if error.kind() == ErrorKind::Unreachable => Err(error),
        Err(error) => Ok(Err(error.context("cannot use management"))),
    }
}
