//! The client for HornetQ's management address. Its methods take wire names.

use lina_core::transport::QueueInfo;
use lina_core::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use crate::common::management::settings::{self, AddressSettings};
use crate::common::management::{
    ManagementClient, ManagementResponse, classify_open_error, parse_management_response,
};
use crate::stomp::connection::Connection;
use crate::stomp::{BrokerContext, frames};

pub(super) const SERVER_RESOURCE: &str = "core.server";
const DEFAULT_MANAGEMENT_ADDRESS: &str = "jms.queue.hornetq.management";
/// The arguments of `addAddressSettings` that follow the address. The names are the keys in the
/// result of `getAddressSettingsAsJSON`.
const ADDRESS_SETTING_NAMES: [&str; 17] = [
    "DLA",
    "expiryAddress",
    "expiryDelay",
    "lastValueQueue",
    "maxDeliveryAttempts",
    "maxSizeBytes",
    "pageSizeBytes",
    "pageCacheMaxSize",
    "redeliveryDelay",
    "redeliveryMultiplier",
    "maxRedeliveryDelay",
    "redistributionDelay",
    "sendToDLAOnNoRoute",
    "addressFullMessagePolicy",
    "slowConsumerThreshold",
    "slowConsumerCheckPeriod",
    "slowConsumerPolicy",
];

pub(super) fn format_queue_resource(queue: &str) -> String {
    format!("core.queue.{queue}")
}

pub(crate) struct HornetQManagement {
    connection: Connection,
    management_address: String,
    /// The temporary destination that receives responses.
    reply_to: String,
}

impl ManagementClient for HornetQManagement {
    const REQUEST_HEADER_NAMES: [&str; 2] = ["_HQ_Attribute", "_HQ_OperationName"];
    const BROKER_RESOURCE_NAME: &str = SERVER_RESOURCE;

    async fn send_request(
        &mut self,
        resource: &str,
        request_header: (&str, &str),
        arguments: &Value,
    ) -> Result<ManagementResponse> {
        let headers = [
            ("destination", self.management_address.as_str()),
            ("reply-to", &self.reply_to),
            ("_HQ_ResourceName", resource),
            request_header,
        ];
        let mut request = Vec::new();
        frames::put_command(&mut request, "SEND", &headers);
        frames::put_body(&mut request, arguments.to_string().as_bytes());
        self.connection.socket.write_queue.enqueue(request).await;

        let response = self.connection.read_message().await?;
        let has_succeeded =
            response.get_header("_HQ_OperationSucceeded").as_deref() == Some("true");
        Ok(parse_management_response(has_succeeded, &response.body))
    }

    fn create_refused_error(&self, cause: String) -> Error {
        self.connection.socket.create_error(ErrorKind::Refused, cause)
    }

    async fn write_settings(&mut self, address: &str, settings: AddressSettings) -> Result<()> {
        let mut settings = Value::Object(settings.0);
        // The broker does not accept a JSON integer for a parameter of type double.
        let multiplier = settings["redeliveryMultiplier"].as_f64().unwrap_or(1.0);
        settings["redeliveryMultiplier"] = json!(multiplier);

        let mut arguments = vec![json!(settings::escape_address_match(address))];
        arguments.extend(ADDRESS_SETTING_NAMES.map(|name| settings[name].clone()));
        self.invoke_operation(SERVER_RESOURCE, "addAddressSettings", Value::Array(arguments))
            .await?;
        Ok(())
    }
}

impl HornetQManagement {
    /// The outer error is a connection failure. The inner error means that management is not
    /// available, typically because the user lacks the permission.
    pub(crate) async fn open(broker: &BrokerContext) -> Result<Result<Self>> {
        let connection = Connection::open(broker).await?;
        classify_open_error(Self::from_connection(broker, connection).await)
    }

    async fn from_connection(broker: &BrokerContext, mut connection: Connection) -> Result<Self> {
        let address = broker.url.get_option("management").unwrap_or(DEFAULT_MANAGEMENT_ADDRESS);
        let reply_to = connection.subscribe_to_temporary(broker).await?;
        let mut management = Self { connection, management_address: address.into(), reply_to };

        // This request fails if the user lacks the permission.
        management.read_attribute(SERVER_RESOURCE, "started").await?;
        Ok(management)
    }

    /// Returns `None` if `queue` does not exist.
    pub(crate) async fn inspect_queue(&mut self, queue: &str) -> Result<Option<QueueInfo>> {
        self.read_queue_counts(&format_queue_resource(queue)).await
    }

    /// Returns the address that `queue` is bound to, or `None` if `queue` does not exist.
    pub(super) async fn read_queue_address(&mut self, queue: &str) -> Result<Option<String>> {
        let address = self.read_attribute(&format_queue_resource(queue), "address").await?;
        Ok(address.as_ref().and_then(Value::as_str).map(String::from))
    }

    /// Creates the durable queue `queue` on `address`, or updates its settings if it exists.
    /// `lina_name` is the queue's name without the wire prefix. Only that name identifies a
    /// dead-letter queue, because `jms.queue.dead` is the queue `dead`.
    pub(super) async fn declare_queue(
        &mut self,
        address: &str,
        queue: &str,
        lina_name: &str,
    ) -> Result<()> {
        if let Some(existing_address) = self.read_queue_address(queue).await? {
            settings::override_inherited_settings(self, &existing_address, lina_name).await?;
            return Ok(());
        }
        settings::override_unsafe_settings(self, address).await?;
        self.deploy_queue(address, queue, None, Durability::Durable).await
    }

    /// Creates `queue` on `address`, unless it exists. Does not change the address settings.
    pub(super) async fn deploy_queue(
        &mut self,
        address: &str,
        queue: &str,
        filter: Option<&str>,
        durability: Durability,
    ) -> Result<()> {
        let arguments = json!([address, queue, filter, durability == Durability::Durable]);
        self.create_if_absent(SERVER_RESOURCE, "deployQueue", arguments).await
    }

    /// Returns the number of durable subscriptions of `topic`.
    pub(super) async fn count_subscriptions(&mut self, topic: &str) -> Result<u64> {
        let queue_names = self
            .read_attribute(&format!("core.address.{topic}"), "queueNames")
            .await?
            .unwrap_or_default();

        let mut durable_count = 0;
        for queue in queue_names.as_array().into_iter().flatten().filter_map(Value::as_str) {
            // A topic that was deployed through JMS has a queue with the topic's name. That queue
            // receives no messages.
            if queue == topic {
                continue;
            }
            if self.read_attribute(&format_queue_resource(queue), "durable").await?
                == Some(json!(true))
            {
                durable_count += 1;
            }
        }
        Ok(durable_count)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Durability {
    Durable,
    NonDurable,
}
