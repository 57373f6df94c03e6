//! The adapter for Kafka, based on librdkafka. A queue is a Kafka topic and a consumer group.

mod admin;
mod browse_lock;
mod client;
mod mapping;
mod offsets;
mod publisher;
mod reader;
mod reader_state;
mod subscription;
mod subscription_groups;
mod topic;

use std::fmt;
use std::sync::Arc;

use lina_core::transport::{
    Capabilities, Order, Publisher, QueueInfo, Source, Subscription, TopicParts, Transport,
    async_trait,
};
use lina_core::{Destination, ErrorKind, Result};

use crate::Broker;
use crate::net::url::{BrokerUrl, UrlSpec, create_invalid_url_error};
use client::run_blocking;
use publisher::KafkaPublisher;
use reader_state::ReadMode;
use topic::KafkaTopic;

const HEALTH_CHECK_TOPIC: &str = "lina.health";
const URL_SPEC: UrlSpec = UrlSpec {
    tcp: ("kafka", 9092),
    tls: ("kafkas", 9093),
    has_path: false,
    options: &["group", "mechanism", "partitions", "replicas"],
};

/// The transport for a Kafka cluster. Its address is a bootstrap server.
pub struct Kafka {
    address: Arc<BrokerUrl>,
}

pub(crate) fn create_broker(url: &str) -> Result<Broker> {
    let transport = Kafka::from_url(url)?;
    Ok(Broker { address: transport.address(), transport: Arc::new(transport) })
}

impl fmt::Debug for Kafka {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kafka").field("address", &self.address()).finish_non_exhaustive()
    }
}

impl Kafka {
    /// Parses a `kafka://` or `kafkas://` URL.
    pub fn from_url(url: &str) -> Result<Self> {
        let address = BrokerUrl::parse(url, &URL_SPEC)?;
        address.parse_name_option("group")?;
        address.parse_count_option("partitions")?;
        address.parse_count_option("replicas")?;

        if !matches!(
            address.get_option("mechanism"),
            None | Some("plain" | "scram-sha-256" | "scram-sha-512")
        ) {
            return Err(create_invalid_url_error(
                "the option mechanism must be plain, scram-sha-256 or scram-sha-512",
            ));
        }
        if address.tls.as_ref().is_some_and(|tls| tls.server_name.is_some()) {
            return Err(create_invalid_url_error(
                "the option server_name_indication is not supported on Kafka: each broker's \
                 certificate must match that broker's host name",
            ));
        }
        Ok(Self { address: Arc::new(address) })
    }

    /// Returns the normalized address, with no credentials or options.
    pub fn address(&self) -> String {
        self.address.normalized.clone()
    }
}

#[async_trait]
impl Transport for Kafka {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            topics: true,
            exclusive: true,
            browse: true,
            peek: true,
            key_affinity: true,
            partitioned: true,
            gapless: true,
            ..Capabilities::default()
        }
    }

    fn validate_name(&self, destination: &Destination) -> Result<()> {
        topic::get_topic_name(destination)?;
        Ok(())
    }

    /// A publisher connects only at its first publish, so this inspects a topic, which need not
    /// exist.
    async fn check_health(&self) -> Result<()> {
        self.inspect(&Destination::Queue(HEALTH_CHECK_TOPIC.into())).await?;
        Ok(())
    }

    async fn declare(&self, destination: &Destination, _: Option<Order>) -> Result<()> {
        let topic = KafkaTopic::new(&self.address, destination)?;
        run_blocking(move || admin::declare_topic(&topic)).await?;
        if matches!(destination, Destination::Subscription(_)) {
            subscription_groups::declare_subscription(&self.address, destination).await?;
        }
        Ok(())
    }

    async fn inspect(&self, destination: &Destination) -> Result<Option<QueueInfo>> {
        let topic = KafkaTopic::new(&self.address, destination)?;
        match destination.topic_parts() {
            Some(TopicParts { topic: lina_topic, subscription: None, .. }) => {
                let lina_topic = lina_topic.to_owned();
                run_blocking(move || subscription_groups::inspect_lina_topic(&topic, &lina_topic))
                    .await
            }
            Some(_) if !subscription_groups::is_declared(&self.address, destination).await? => {
                Ok(None)
            }
            _ => run_blocking(move || admin::inspect_queue(&topic)).await,
        }
    }

    async fn delete_queue(&self, queue: &str) -> Result<()> {
        let address = self.address.clone();
        let topic_name = queue.to_owned();
        run_blocking(move || admin::delete_topic(&address, &topic_name)).await
    }

    async fn publisher(&self) -> Result<Box<dyn Publisher>> {
        Ok(Box::new(KafkaPublisher::new(self.address.clone())))
    }

    async fn subscribe(&self, source: &Source, prefetch: usize) -> Result<Box<dyn Subscription>> {
        let (queue, mode) = match source {
            Source::Shared(queue) => (queue, ReadMode::Shared { prefetch }),
            Source::Exclusive(queue) => (queue, ReadMode::Exclusive { prefetch }),
            Source::Browse(queue) => (queue, ReadMode::Browse),
            Source::Peek(queue) => (queue, ReadMode::Peek),
            Source::Replies => {
                return Err(self
                    .address
                    .create_error(ErrorKind::Unsupported, "Kafka has no reply queues"));
            }
        };
        subscription::open_subscription(KafkaTopic::new(&self.address, queue)?, mode).await
    }
}
