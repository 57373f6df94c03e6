//! The adapter for NATS JetStream 2.9 and later.
//!
//! A queue is a subject that a stream stores, and a durable consumer. The adapter implements the
//! client protocol, because it must never reconnect or buffer without Lina's knowledge.

mod browse;
mod clock;
mod connection;
mod control_stream;
mod delivery_limit;
mod frames;
mod handshake;
mod jetstream;
mod lock;
mod mapping;
mod names;
mod pipeline;
mod publisher;
mod pull_request;
mod puller;
mod queue;
mod recovery;
mod redelivery;
mod response;
mod route;
mod subscription;
mod window;

use std::fmt;
use std::sync::Arc;

use lina_core::transport::{
    Capabilities, Order, Publisher, QueueInfo, Source, Subscription, TopicParts, Transport,
    async_trait,
};
use lina_core::{Destination, Result};

use crate::Broker;
use crate::net::url::{BrokerUrl, UrlSpec, create_invalid_url_error};
use browse::BrowseMode;
use connection::Connection;
use queue::Queue;
use route::RouteCache;
use subscription::ConsumeMode;
use window::OverloadBackoff;

const URL_SPEC: UrlSpec = UrlSpec {
    tcp: ("nats", 4222),
    tls: ("tls", 4222),
    has_path: false,
    options: &["group", "replicas"],
};

/// The transport for one NATS server.
pub struct Nats {
    address: Arc<BrokerUrl>,
    routes: Arc<RouteCache>,
    backoff: Arc<OverloadBackoff>,
}

pub(crate) fn create_broker(url: &str) -> Result<Broker> {
    let transport = Nats::from_url(url)?;
    Ok(Broker { address: transport.address(), transport: Arc::new(transport) })
}

impl fmt::Debug for Nats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Nats").field("address", &self.address()).finish_non_exhaustive()
    }
}

impl Nats {
    /// Parses a `nats://` or `tls://` URL.
    pub fn from_url(url: &str) -> Result<Self> {
        let address = BrokerUrl::parse(url, &URL_SPEC)?;
        address.parse_count_option("replicas")?;
        if address.parse_name_option("group")?.is_some_and(|group| group.contains('.')) {
            return Err(create_invalid_url_error("the option group must not contain '.' on NATS"));
        }
        Ok(Self { address: Arc::new(address), routes: Arc::default(), backoff: Arc::default() })
    }

    /// Returns the normalized address, with no credentials or options.
    pub fn address(&self) -> String {
        self.address.normalized.clone()
    }
}

#[async_trait]
impl Transport for Nats {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            topics: true,
            replies: true,
            exclusive: true,
            browse: true,
            peek: true,
            ..Capabilities::default()
        }
    }

    fn validate_name(&self, destination: &Destination) -> Result<()> {
        names::validate_name(destination.name())
    }

    async fn declare(&self, destination: &Destination, _: Option<Order>) -> Result<()> {
        let connection = &mut Connection::open(&self.address).await?;
        let route = Queue::declare(connection, destination).await?;
        self.routes.update(destination, route);
        Ok(())
    }

    async fn inspect(&self, destination: &Destination) -> Result<Option<QueueInfo>> {
        let connection = &mut Connection::open(&self.address).await?;
        let queues = Queue::find_all(connection, destination).await?;
        self.routes.update(destination, queues.last().map(|queue| queue.route.clone()));
        let Some(queue) = queues.last() else { return Ok(None) };

        // A destination that still needs its consumer is reported as missing, so Lina declares it.
        match destination.topic_parts() {
            Some(TopicParts { subscription: None, .. }) => {
                let consumers = Some(queue.count_consumers(connection).await?);
                return Ok(Some(QueueInfo { consumers, ..QueueInfo::default() }));
            }
            Some(_) if queue.fetch_consumer_info(connection).await?.is_none() => return Ok(None),
            None if queue.would_drop_messages(connection).await? => return Ok(None),
            _ => {}
        }

        let mut infos = Vec::new();
        for queue in &queues {
            infos.push(Ok(Some(queue.inspect(connection).await?)));
        }
        QueueInfo::sum(infos)
    }

    async fn delete_queue(&self, queue: &str) -> Result<()> {
        let connection = &mut Connection::open(&self.address).await?;
        let queue = Queue::get(connection, &Destination::Queue(queue.into())).await?;
        queue.delete_stream(connection).await
    }

    async fn publisher(&self) -> Result<Box<dyn Publisher>> {
        let connection = Connection::open(&self.address).await?;
        Ok(publisher::start_publisher(connection, self.routes.clone(), self.backoff.clone()))
    }

    async fn subscribe(&self, source: &Source, prefetch: usize) -> Result<Box<dyn Subscription>> {
        let connection = Connection::open(&self.address).await?;
        match source {
            Source::Shared(queue) => {
                subscription::open_queue(connection, queue, ConsumeMode::Shared, prefetch).await
            }
            Source::Exclusive(queue) => {
                subscription::open_queue(connection, queue, ConsumeMode::Exclusive, prefetch).await
            }
            Source::Browse(queue) => {
                browse::open_browser(connection, queue, BrowseMode::Exclusive).await
            }
            Source::Peek(queue) => {
                browse::open_browser(connection, queue, BrowseMode::ReadOnly).await
            }
            Source::Replies => subscription::open_replies(connection).await,
        }
    }
}

/// Decodes `bytes` as frames from a server, and re-encodes each message's headers. For fuzzing.
#[cfg(feature = "fuzzing")]
pub fn exercise_parsers(bytes: &[u8]) {
    let mut buffer = bytes.into();
    while let Ok(Some(frame)) = frames::decode_frame(&mut buffer) {
        if let frames::Frame::Message(packet) = frame {
            let _ = packet.parse_status();
            let _ = packet.parse_storage_time();
            let message = mapping::decode_message(&packet.headers, packet.body);
            mapping::encode_headers(&mut Vec::new(), &message);
        }
    }
}
