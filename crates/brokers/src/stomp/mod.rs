//! The adapter for ActiveMQ Classic and HornetQ, which uses STOMP 1.2.
//!
//! `dialect` lists the differences between the two brokers. STOMP has no command to create or count
//! a queue, so `activemq` and `hornetq` implement those operations for each broker.

mod activemq;
mod backup;
mod browse;
mod clock;
mod connection;
mod dialect;
mod errors;
mod frames;
mod hornetq;
mod lock;
mod mapping;
mod publisher;
mod subscription;

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use lina_core::transport::{
    Capabilities, Order, Publisher, QueueInfo, Source, Subscription, Transport, async_trait,
};
use lina_core::{Destination, Error, ErrorKind, Result};
use parking_lot::Mutex;

use crate::Broker;
use crate::common::stale_connections::StaleConnections;
use crate::net::url::{BrokerUrl, create_invalid_url_error};
use browse::BrowseMode;
use dialect::{Dialect, Product};
use subscription::{AckOrder, ConsumerOptions};

/// The transport for one ActiveMQ Classic or HornetQ broker.
pub struct Stomp {
    broker: Arc<BrokerContext>,
}

/// The configuration and state that all connections to one broker share.
struct BrokerContext {
    url: Arc<BrokerUrl>,
    dialect: &'static Dialect,
    stale_connections: StaleConnections,
    /// HornetQ's ids of the unreadable messages that have a dead letter, but could not be moved to
    /// `QUEUE.unreadable`. Subscriptions skip them, so that they are dead-lettered only once.
    unmovable_ids: Mutex<HashSet<String>>,
}

pub(crate) fn create_broker(url: &str) -> Result<Broker> {
    let transport = Stomp::from_url(url)?;
    Ok(Broker { address: transport.address(), transport: Arc::new(transport) })
}

impl fmt::Debug for Stomp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stomp").field("address", &self.address()).finish_non_exhaustive()
    }
}

impl Stomp {
    /// Parses an `activemq[s]://` or `hornetq[s]://` URL.
    pub fn from_url(url: &str) -> Result<Self> {
        let dialect =
            if url.starts_with("hornetq") { &dialect::HORNETQ } else { &dialect::ACTIVEMQ };
        let url = Arc::new(BrokerUrl::parse(url, &dialect.url_spec)?);
        for option in dialect.url_spec.options {
            url.parse_name_option(option)?;
        }

        let (user, password) = url.user_and_password().unwrap_or_default();
        if user.chars().chain(password.chars()).any(char::is_control) {
            return Err(create_invalid_url_error(
                "STOMP does not allow control characters in the user name or password",
            ));
        }

        let broker = BrokerContext {
            url,
            dialect,
            stale_connections: StaleConnections::default(),
            unmovable_ids: Mutex::default(),
        };
        Ok(Self { broker: Arc::new(broker) })
    }

    /// Returns the normalized address, with no credentials or options.
    pub fn address(&self) -> String {
        self.broker.url.normalized.clone()
    }

    async fn open_subscription(
        &self,
        source: &Source,
        ack_order: AckOrder,
        prefetch: usize,
    ) -> Result<Box<dyn Subscription>> {
        let broker = &self.broker;
        match source {
            Source::Shared(queue) | Source::Exclusive(queue) => {
                let is_exclusive = matches!(source, Source::Exclusive(_));
                let options = ConsumerOptions { is_exclusive, ack_order, prefetch };
                subscription::open_consumer(broker.clone(), queue.clone(), options).await
            }
            Source::Replies => subscription::open_reply_subscription(broker).await,
            Source::Browse(queue) => browse::open_browser(broker, queue, BrowseMode::Consume).await,
            Source::Peek(queue) => browse::open_browser(broker, queue, BrowseMode::Peek).await,
        }
    }
}

#[async_trait]
impl Transport for Stomp {
    fn capabilities(&self) -> Capabilities {
        self.broker.dialect.capabilities
    }

    fn validate_name(&self, destination: &Destination) -> Result<()> {
        match self.broker.dialect.find_name_error(destination.name()) {
            Some(cause) => Err(Error::invalid(format_args!(
                "invalid queue name {:?} for this broker: {cause}",
                destination.name()
            ))),
            None => Ok(()),
        }
    }

    async fn declare(&self, destination: &Destination, order: Option<Order>) -> Result<()> {
        let broker = &self.broker;
        if broker.dialect.capabilities.priority {
            crate::common::reject_fifo_order(order)?;
        }
        match broker.dialect.product {
            // A topic is created with its first subscription.
            Product::ActiveMq if matches!(destination, Destination::Topic(_)) => Ok(()),
            Product::ActiveMq => activemq::declare_queue(broker, destination).await,
            Product::HornetQ => hornetq::declare_destination(broker, destination, order).await,
        }
    }

    async fn inspect(&self, queue: &Destination) -> Result<Option<QueueInfo>> {
        match self.broker.dialect.product {
            Product::ActiveMq => activemq::inspect_destination(&self.broker, queue).await.map(Some),
            Product::HornetQ => hornetq::inspect_destination(&self.broker, queue).await,
        }
    }

    async fn delete_queue(&self, queue: &str) -> Result<()> {
        match self.broker.dialect.product {
            Product::ActiveMq => {
                let cause = "ActiveMQ does not support deleting a queue over STOMP";
                Err(self.broker.url.create_error(ErrorKind::Unsupported, cause))
            }
            Product::HornetQ => {
                hornetq::delete_queue(&self.broker, &Destination::Queue(queue.into())).await
            }
        }
    }

    async fn publisher(&self) -> Result<Box<dyn Publisher>> {
        publisher::open_publisher(self.broker.clone()).await
    }

    async fn subscribe(&self, source: &Source, prefetch: usize) -> Result<Box<dyn Subscription>> {
        self.open_subscription(source, AckOrder::Any, prefetch).await
    }

    async fn subscribe_in_order(
        &self,
        source: &Source,
        prefetch: usize,
    ) -> Result<Box<dyn Subscription>> {
        self.open_subscription(source, AckOrder::DeliveryOrder, prefetch).await
    }
}

/// The entry point for fuzzing. Decodes `bytes` as frames that arrive in two reads. Decodes each
/// frame as a message, and encodes that message.
#[cfg(feature = "fuzzing")]
pub fn exercise_parsers(bytes: &[u8]) {
    let queue = Destination::Queue("queue".into());
    let mut buffer = bytes::BytesMut::new();
    let mut decoder = frames::Decoder::default();
    for chunk in bytes.chunks(bytes.len() / 2 + 1) {
        buffer.extend_from_slice(chunk);
        while let Ok(Some(frame)) = decoder.decode(&mut buffer) {
            for dialect in [&dialect::ACTIVEMQ, &dialect::HORNETQ] {
                let message = mapping::decode_message(dialect, &frame).message;
                let target = mapping::SendTarget::for_destination(dialect, &queue);
                mapping::put_send(&mut Vec::new(), &target, &[], &message, Order::Fifo);
            }
        }
    }
}
