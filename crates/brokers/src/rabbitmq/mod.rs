//! The adapter for RabbitMQ 3.10 and later, over AMQP 0-9-1.
//!
//! The adapter has its own protocol client, because it must deliver messages whose properties are
//! not UTF-8, bound its buffers, and be cancel safe. Each publisher and each subscription has its
//! own connection, because a resource alarm blocks whole connections.

mod browse;
mod connection;
mod consume;
mod delivery_count;
mod delivery_limit;
mod endpoint;
mod frames;
mod limit_probe;
mod lock;
mod names;
mod priority;
mod probe_consumer;
mod properties;
mod publisher;
mod queue_type;
mod queues;
mod reader;
mod rewrite;
mod subscription;
mod table;
mod takeover;
mod topics;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use lina_core::transport::{
    Capabilities, Order, Publisher, QueueInfo, Source, Subscription, Transport, async_trait,
};
use lina_core::{Destination, Result};
use parking_lot::Mutex;

use crate::Broker;
use crate::common::stale_connections::StaleConnections;
use browse::BrowseMode;
use connection::Connection;
use endpoint::Endpoint;
use names::get_queue_name;
use publisher::BodySizeLimit;
use topics::DEFAULT_EXCHANGE;

/// The transport for one RabbitMQ node.
pub struct RabbitMq(Arc<Node>);

/// The node's endpoint, and the state that outlives a connection.
struct Node {
    endpoint: Endpoint,
    /// `None` until the node has rejected a message for its size.
    body_size_limit: Mutex<Option<BodySizeLimit>>,
    stale_connections: StaleConnections,
    /// By queue name, the prefetch for the next subscription after large messages filled a buffer.
    reduced_prefetches: Mutex<HashMap<String, usize>>,
}

pub(crate) fn create_broker(url: &str) -> Result<Broker> {
    let transport = RabbitMq::from_url(url)?;
    Ok(Broker { address: transport.address(), transport: Arc::new(transport) })
}

impl fmt::Debug for RabbitMq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RabbitMq").field("address", &self.address()).finish_non_exhaustive()
    }
}

impl RabbitMq {
    /// Parses an `amqp://` or `amqps://` URL. It does not connect.
    pub fn from_url(url: &str) -> Result<Self> {
        Ok(Self(Arc::new(Node {
            endpoint: Endpoint::parse(url)?,
            body_size_limit: Mutex::default(),
            stale_connections: StaleConnections::default(),
            reduced_prefetches: Mutex::default(),
        })))
    }

    /// Returns the normalized address, with no credentials or options.
    pub fn address(&self) -> String {
        self.0.endpoint.address.normalized.clone()
    }
}

#[async_trait]
impl Transport for RabbitMq {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            topics: true,
            rejects_unroutable: true,
            publishes_to_subscription: true,
            exchanges: true,
            replies: true,
            exclusive: true,
            browse: true,
            peek: true,
            ..Capabilities::default()
        }
    }

    fn validate_name(&self, destination: &Destination) -> Result<()> {
        names::validate_name(destination)
    }

    async fn declare(&self, destination: &Destination, _: Option<Order>) -> Result<()> {
        let mut connection = Connection::open(&self.0.endpoint).await?;
        let result = match destination {
            Destination::Queue(_) => {
                queues::declare(&mut connection, get_queue_name(destination)).await
            }
            _ => topics::declare(&mut connection, destination).await,
        };
        connection.close().await;
        result
    }

    async fn inspect(&self, queue: &Destination) -> Result<Option<QueueInfo>> {
        let mut connection = Connection::open(&self.0.endpoint).await?;
        let info = match topics::get_route(queue) {
            (DEFAULT_EXCHANGE, name) => queues::inspect(&mut connection, name).await,
            (exchange, _) => topics::exchange_exists(&mut connection, exchange)
                .await
                .map(|exists| exists.then(QueueInfo::default)),
        };
        connection.close().await;
        info
    }

    /// A quorum queue can report zero messages and consumers while it has some, so only that
    /// result needs the slower count.
    async fn inspect_consistent(&self, queue: &Destination) -> Result<Option<QueueInfo>> {
        let quick_info = self.inspect(queue).await?;
        if !quick_info.is_some_and(queues::has_zero_counts) {
            return Ok(quick_info);
        }

        let endpoint = &self.0.endpoint;
        let mut connection = Connection::open(endpoint).await?;
        let info =
            probe_consumer::verify_zero_counts(endpoint, &mut connection, get_queue_name(queue))
                .await;
        connection.close().await;
        info
    }

    async fn delete_queue(&self, queue: &str) -> Result<()> {
        let mut connection = Connection::open(&self.0.endpoint).await?;
        let result = queues::delete(&mut connection, queue).await;
        connection.close().await;
        result
    }

    async fn publisher(&self) -> Result<Box<dyn Publisher>> {
        publisher::open(self.0.clone()).await
    }

    async fn subscribe(&self, source: &Source, prefetch: usize) -> Result<Box<dyn Subscription>> {
        let node = self.0.clone();
        match source {
            Source::Browse(queue) => {
                browse::open(node, get_queue_name(queue), BrowseMode::DeadLetters, prefetch).await
            }
            Source::Peek(queue) => {
                browse::open(node, get_queue_name(queue), BrowseMode::Peek, prefetch).await
            }
            Source::Shared(_) | Source::Exclusive(_) | Source::Replies => {
                subscription::open(node, source, prefetch).await
            }
        }
    }
}

/// Decodes `bytes` as frames from a broker, and encodes each delivered message again. For fuzzing.
#[cfg(feature = "fuzzing")]
pub fn exercise_parsers(bytes: &[u8]) {
    let mut buffer = bytes.into();
    let mut decoder = frames::Decoder::default();
    while let Ok(Some(incoming)) = decoder.decode(&mut buffer) {
        if let frames::Incoming::Delivery(delivery) = incoming {
            properties::write(&mut Vec::new(), &delivery.message);
        }
    }
    properties::read(bytes::Bytes::copy_from_slice(bytes), bytes::Bytes::new());
}
