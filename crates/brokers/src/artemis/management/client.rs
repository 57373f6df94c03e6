//! The client for the management address of Artemis. It reads, creates and updates queues.

use std::sync::Arc;

use bytes::Bytes;
use lina_core::transport::{QueueInfo, TopicParts};
use lina_core::{Destination, Error, ErrorKind, Result};
use serde_json::{Value, json};

use crate::amqp10::encoder::Encoder;
use crate::amqp10::frames::code;
use crate::amqp10::types::{AmqpValue, ValueIter};
use crate::artemis::connection::{Connection, Event};
use crate::artemis::errors::check_outcome;
use crate::artemis::link::{LinkHandle, LinkKind};
use crate::artemis::mapping;
use crate::artemis::names::{QualifiedName, is_filtered_dead_letter_queue};
use crate::common::management::settings::{self, AddressSettings};
use crate::common::management::{
    ManagementClient, ManagementResponse, classify_open_error, parse_management_response,
};
use crate::net::url::BrokerUrl;

pub(super) const BROKER_RESOURCE: &str = "broker";
pub(super) const MULTICAST: &str = "MULTICAST";
const ANYCAST: &str = "ANYCAST";
pub(super) const NO_FILTER: &str = "";
const DEFAULT_MANAGEMENT_ADDRESS: &str = "activemq.management";

pub(super) struct ArtemisManagement {
    connection: Connection,
    request_link: LinkHandle,
    response_link: LinkHandle,
    /// The address of the temporary queue that receives responses.
    reply_to: String,
}

/// One queue of an address.
struct BoundQueue {
    name: String,
    /// True if the routing type is multicast.
    is_subscription: bool,
}

impl ManagementClient for ArtemisManagement {
    const REQUEST_HEADER_NAMES: [&str; 2] = ["_AMQ_Attribute", "_AMQ_OperationName"];
    const BROKER_RESOURCE_NAME: &str = BROKER_RESOURCE;

    async fn send_request(
        &mut self,
        resource: &str,
        (header_name, header_value): (&str, &str),
        arguments: &Value,
    ) -> Result<ManagementResponse> {
        while self.connection.get_credit(self.request_link) == 0 {
            self.connection.read_event().await?;
        }

        let mut sections = Vec::new();
        Encoder::new(&mut sections)
            .list(code::PROPERTIES, |properties| {
                properties.nulls(4).string(&self.reply_to);
            })
            .map(code::APPLICATION_PROPERTIES, |headers| {
                headers.string("_AMQ_ResourceName").string(resource);
                headers.string(header_name).string(header_value);
            })
            .descriptor(code::VALUE)
            .string(arguments.to_string());
        let mut out = Vec::new();
        self.connection.put_flow(&mut out, self.response_link, 1);
        self.connection.put_transfer(&mut out, self.request_link, None, &sections);
        self.connection.socket.write_queue.enqueue(out).await;

        let payload = self.read_response_payload().await?;
        let has_succeeded = ValueIter(&payload)
            .filter(|section| section.descriptor() == Some(code::APPLICATION_PROPERTIES))
            .any(|headers| {
                headers.find_entry("_AMQ_OperationSucceeded") == Some(AmqpValue::Bool(true))
            });
        Ok(parse_management_response(
            has_succeeded,
            mapping::decode_message(&payload).message.body(),
        ))
    }

    fn create_refused_error(&self, cause: String) -> Error {
        self.connection.socket.create_error(ErrorKind::Refused, cause)
    }

    async fn write_settings(&mut self, address: &str, settings: AddressSettings) -> Result<()> {
        let settings_json = Value::Object(settings.0).to_string();
        let arguments = json!([address, settings_json]);
        let Err(error) =
            self.invoke_operation(BROKER_RESOURCE, "addAddressSettings", arguments).await
        else {
            return Ok(());
        };
        let escaped_address = settings::escape_address_match(address);
        if escaped_address == address {
            return Err(error);
        }

        // The broker requires every match to compile as a regular expression, but evaluates it as
        // one only if it contains a wildcard. Append a wildcard that repeats zero times.
        let pattern = format!("{escaped_address}(?:*){{0}}");
        self.invoke_operation(
            BROKER_RESOURCE,
            "addAddressSettings",
            json!([pattern, settings_json]),
        )
        .await?;
        Ok(())
    }
}

impl ArtemisManagement {
    /// The outer error is a connection failure. The inner error means that management is not
    /// available, typically because the user lacks the permission.
    pub(super) async fn open(broker_url: &Arc<BrokerUrl>) -> Result<Result<Self>> {
        let connection = Connection::open(broker_url).await?;
        let address = broker_url.get_option("management").unwrap_or(DEFAULT_MANAGEMENT_ADDRESS);
        classify_open_error(Self::attach_links(connection, address).await)
    }

    async fn attach_links(mut connection: Connection, management_address: &str) -> Result<Self> {
        let response_link = connection.attach_link(LinkKind::TemporaryQueue).await?;
        let destination = Destination::Queue(management_address.into());
        let request_link = connection.attach_link(LinkKind::Sender(&destination)).await?;
        let mut management = Self {
            connection,
            request_link: request_link.handle,
            response_link: response_link.handle,
            reply_to: response_link.source_address,
        };

        // This request fails if the user lacks the permission.
        management.read_attribute(BROKER_RESOURCE, "started").await?;
        Ok(management)
    }

    pub(super) async fn close(self) -> Result<()> {
        self.connection.close().await
    }

    /// Waits for the response to a request. Fails if the broker rejects the request message.
    async fn read_response_payload(&mut self) -> Result<Bytes> {
        loop {
            match self.connection.read_event().await? {
                Event::Transfer(transfer) => return Ok(transfer.payload),
                Event::Control(frame) if frame.descriptor == code::DISPOSITION => {
                    let [_, _, _, _, delivery_state] = frame.fields();
                    check_outcome(&self.connection.socket, delivery_state)?;
                }
                Event::Control(_) => {}
            }
        }
    }

    /// Returns the queues of `address`, or `None` if the address does not exist.
    async fn list_queues(&mut self, address: &str) -> Result<Option<Vec<BoundQueue>>> {
        let Some(names) = self.read_attribute(&format!("address.{address}"), "queueNames").await?
        else {
            return Ok(None);
        };

        let mut queues = Vec::new();
        for name in names.as_array().into_iter().flatten().filter_map(Value::as_str) {
            if let Some(routing_type) =
                self.read_attribute(&format!("queue.{name}"), "routingType").await?
            {
                let is_subscription = routing_type == MULTICAST;
                queues.push(BoundQueue { name: name.to_owned(), is_subscription });
            }
        }
        Ok(Some(queues))
    }

    /// Returns the management resource of the queue that stores the messages of `destination`, if
    /// that queue exists. The queue's name can differ from the address.
    pub(super) async fn find_queue_resource(
        &mut self,
        destination: &Destination,
    ) -> Result<Option<String>> {
        if let Some(queue) = QualifiedName::from_destination(destination).queue {
            let resource = format!("queue.{queue}");
            let exists = self.read_attribute(&resource, "name").await?.is_some();
            return Ok(exists.then_some(resource));
        }

        let address = destination.name();
        let queues = self.list_queues(address).await?.unwrap_or_default();
        if let Some(queue) = queues.iter().find(|queue| !queue.is_subscription) {
            return Ok(Some(format!("queue.{}", queue.name)));
        }
        // A queue can share its address with a topic whose subscriptions Lina created.
        if queues.iter().all(|queue| TopicParts::parse(&queue.name).is_some()) {
            return Ok(None);
        }
        let cause = format_args!("{address} is a topic, not a queue: write topic:{address}");
        Err(self.connection.socket.create_error(ErrorKind::Refused, cause))
    }

    /// For a topic, the result's `consumers` is the number of durable subscriptions.
    pub(super) async fn inspect_destination(
        &mut self,
        destination: &Destination,
    ) -> Result<Option<QueueInfo>> {
        if let Some(TopicParts { topic, subscription: None, .. }) = destination.topic_parts() {
            return self.inspect_topic(topic).await;
        }
        let Some(resource) = self.find_queue_resource(destination).await? else { return Ok(None) };
        self.read_queue_counts(&resource).await
    }

    async fn inspect_topic(&mut self, address: &str) -> Result<Option<QueueInfo>> {
        let Some(queues) = self.list_queues(address).await? else { return Ok(None) };
        let mut durable_count = 0;
        for queue in queues.iter().filter(|queue| queue.is_subscription) {
            if self.read_attribute(&format!("queue.{}", queue.name), "durable").await?
                == Some(json!(true))
            {
                durable_count += 1;
            }
        }
        Ok(Some(QueueInfo { consumers: Some(durable_count), ..QueueInfo::default() }))
    }

    /// Creates a durable queue, unless it exists.
    pub(super) async fn create_queue(
        &mut self,
        address: &str,
        queue: &str,
        routing_type: &str,
        filter: &str,
    ) -> Result<()> {
        let configuration = json!({
            "address": address,
            "filter-string": filter,
            "name": queue,
            "routing-type": routing_type,
            "durable": true,
            "auto-create-address": true,
            "auto-delete": false,
            "purge-on-no-consumers": false,
            "last-value": false,
            "last-value-key": "",
            "non-destructive": false,
            "ring-size": -1,
        });
        let ignore_if_exists = true;
        let arguments = json!([configuration.to_string(), ignore_if_exists]);
        self.create_if_absent(BROKER_RESOURCE, "createQueue", arguments).await
    }

    /// Overrides the unsafe settings that an existing queue inherits, if Lina owns the queue.
    /// `resource` is the result of [`Self::find_queue_resource`].
    async fn update_queue(&mut self, destination: &Destination, resource: &str) -> Result<()> {
        if self.read_attribute(resource, "configurationManaged").await? == Some(json!(true)) {
            return Ok(());
        }

        let address = QualifiedName::from_destination(destination).address;
        let overrides =
            settings::override_inherited_settings(self, address, destination.name()).await?;
        if overrides.contains_key("defaultNonDestructive") {
            let name = self.read_attribute(resource, "name").await?;
            let filter = self.read_attribute(resource, "filter").await?.filter(Value::is_string);
            let configuration = json!({
                "name": name,
                "filter-string": filter.unwrap_or(json!(NO_FILTER)),
                "non-destructive": false,
            });
            self.invoke_operation(
                BROKER_RESOURCE,
                "updateQueue",
                json!([configuration.to_string()]),
            )
            .await?;
        }
        Ok(())
    }

    /// Creates `destination`, or updates its settings if it exists.
    pub(super) async fn declare_destination(&mut self, destination: &Destination) -> Result<()> {
        let QualifiedName { address, queue } = QualifiedName::from_destination(destination);
        let topic_parts = destination.topic_parts();
        if let Some(TopicParts { subscription: None, .. }) = topic_parts {
            if self.list_queues(address).await?.is_none() {
                settings::override_unsafe_settings(self, address).await?;
                self.create_if_absent(
                    BROKER_RESOURCE,
                    "createAddress",
                    json!([address, MULTICAST]),
                )
                .await?;
            } else {
                settings::override_inherited_settings(self, address, destination.name()).await?;
            }
            return Ok(());
        }

        if let Some(resource) = self.find_queue_resource(destination).await? {
            return self.update_queue(destination, &resource).await;
        }

        settings::override_unsafe_settings(self, address).await?;
        let routing_type = if topic_parts.is_some() { MULTICAST } else { ANYCAST };
        let filter = if is_filtered_dead_letter_queue(destination) {
            mapping::DEAD_LETTER_FILTER
        } else {
            NO_FILTER
        };
        self.create_queue(address, queue.unwrap_or(address), routing_type, filter).await
    }
}
