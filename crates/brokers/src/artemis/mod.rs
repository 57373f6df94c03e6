//! The adapter for ActiveMQ Artemis, which uses AMQP 1.0.
//!
//! Like the RabbitMQ adapter, it has its own protocol client. The client must forward a body
//! without decoding it, bound its buffers, and be cancel-safe.

mod connection;
mod delivery_limit;
mod durable;
mod errors;
mod link;
mod management;
mod mapping;
mod names;
mod original_types;
mod publisher;
mod subscribe;
mod subscription;

use std::fmt;
use std::sync::Arc;

use lina_core::transport::{
    Capabilities, Order, Publisher, QueueInfo, Source, Subscription, Transport, async_trait,
};
use lina_core::{Destination, Error, Result};

use crate::Broker;
use crate::common::management::settings::DEFAULT_DELIVERY_LIMIT;
use crate::common::stale_connections::StaleConnections;
use crate::net::url::{BrokerUrl, UrlSpec, create_invalid_url_error};

const URL_SPEC: UrlSpec = UrlSpec {
    tcp: ("artemis", 5672),
    tls: ("artemiss", 5671),
    has_path: false,
    options: &["management", "delivery_limit"],
};

/// The transport for one Artemis broker.
pub struct Artemis {
    url: Arc<BrokerUrl>,
    stale_connections: StaleConnections,
    /// The delivery limit that applies if the user has no permission to read a queue's settings.
    assumed_delivery_limit: Option<u32>,
}

pub(crate) fn create_broker(url: &str) -> Result<Broker> {
    let transport = Artemis::from_url(url)?;
    Ok(Broker { address: transport.address(), transport: Arc::new(transport) })
}

impl fmt::Debug for Artemis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Artemis").field("address", &self.address()).finish_non_exhaustive()
    }
}

impl Artemis {
    /// Parses an `artemis://` or `artemiss://` URL.
    pub fn from_url(url: &str) -> Result<Self> {
        let url = Arc::new(BrokerUrl::parse(url, &URL_SPEC)?);
        url.parse_name_option("management")?;

        let assumed_delivery_limit = match url.get_option("delivery_limit").map(str::parse) {
            None => Some(DEFAULT_DELIVERY_LIMIT),
            Some(Ok(0)) => None,
            Some(Ok(limit @ 2..)) => Some(limit),
            Some(_) => {
                return Err(create_invalid_url_error(
                    "delivery_limit must be at least 2, or 0 for no limit",
                ));
            }
        };
        Ok(Self { url, stale_connections: StaleConnections::default(), assumed_delivery_limit })
    }

    /// Returns the normalized address, with no credentials or options.
    pub fn address(&self) -> String {
        self.url.normalized.clone()
    }
}

#[async_trait]
impl Transport for Artemis {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            priority: true,
            topics: true,
            publishes_to_subscription: true,
            replies: true,
            exclusive: true,
            browse: true,
            peek: true,
            // The broker can reassign a disconnected consumer's message groups before it requeues
            // that consumer's messages.
            key_affinity: false,
            gapless: true,
            ..Capabilities::default()
        }
    }

    fn validate_name(&self, destination: &Destination) -> Result<()> {
        match names::find_name_error(destination.name()) {
            Some(cause) if !destination.has_portable_name() => Err(Error::invalid(format_args!(
                "invalid queue name {:?} for Artemis: {cause}",
                destination.name()
            ))),
            _ => Ok(()),
        }
    }

    async fn declare(&self, destination: &Destination, order: Option<Order>) -> Result<()> {
        crate::common::reject_fifo_order(order)?;
        management::declare_destination(&self.url, destination, order).await
    }

    async fn inspect(&self, queue: &Destination) -> Result<Option<QueueInfo>> {
        management::inspect_destination(&self.url, queue).await
    }

    async fn delete_queue(&self, queue: &str) -> Result<()> {
        management::delete_queue(&self.url, queue).await
    }

    async fn publisher(&self) -> Result<Box<dyn Publisher>> {
        publisher::open_publisher(&self.url).await
    }

    async fn subscribe(&self, source: &Source, prefetch: usize) -> Result<Box<dyn Subscription>> {
        subscribe::open_subscription(self, source, prefetch).await
    }
}

/// The entry point for fuzzing. Decodes `bytes` as frames and as a message, and encodes the
/// message.
#[cfg(feature = "fuzzing")]
pub fn exercise_parsers(bytes: &[u8]) {
    let mut buffer = bytes.into();
    while let Ok(Some(_)) = crate::amqp10::frames::decode(&mut buffer) {}

    let message = mapping::decode_message(&bytes::Bytes::copy_from_slice(bytes)).message;
    let queue = Destination::Queue("queue".into());
    mapping::put_message(&mut Vec::new(), &message, &queue, Order::Fifo);
}
