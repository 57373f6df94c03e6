//! Validates destinations, and creates or checks them on a node before their first use.

use std::fmt::Display;
use std::sync::Arc;

use lina_brokers::Broker;
use lina_core::transport::{Capabilities, Order, Transport};
use lina_core::{Destination, Error, ErrorKind, Result};

use super::factory::{NodeFactory, RegisteredSubscriptions};

/// Prepares destinations on one node.
pub(super) struct DestinationPreparer {
    node_name: String,
    capabilities: Capabilities,
    /// Used only to validate names, which needs no I/O.
    primary_transport: Arc<dyn Transport>,
    creates_queues: bool,
    assumes_subscriptions: bool,
    registered_subscriptions: RegisteredSubscriptions,
}

impl DestinationPreparer {
    pub(super) fn new(node_name: String, primary: &Broker, factory: &NodeFactory) -> Self {
        Self {
            node_name,
            capabilities: primary.transport.capabilities(),
            primary_transport: primary.transport.clone(),
            creates_queues: factory.creates_queues,
            assumes_subscriptions: factory.assumes_subscriptions,
            registered_subscriptions: factory.registered_subscriptions.clone(),
        }
    }

    /// Fails with an `Unsupported` error that names `feature`, unless `is_supported` is true.
    pub(super) fn require_feature(&self, is_supported: bool, feature: &str) -> Result<()> {
        if is_supported {
            return Ok(());
        }
        let text = format_args!(
            "Lina does not support {feature} on {}; see Guarantees in the manual for the features \
             of each broker",
            self.node_name
        );
        Err(Error::new(ErrorKind::Unsupported, text))
    }

    /// Fails if the broker does not support the kind or the name of `destination`.
    pub(super) fn validate(&self, destination: &Destination) -> Result<()> {
        match destination {
            Destination::Topic(_) | Destination::Subscription(_) => {
                self.require_feature(self.capabilities.topics, "topics")?;
            }
            Destination::Exchange(_) => {
                self.require_feature(self.capabilities.exchanges, "exchanges")?;
            }
            Destination::Queue(_) => {}
            Destination::Replies => return Ok(()),
        }
        self.primary_transport.validate_name(destination)
    }

    /// Fails if the broker cannot deliver in `order`.
    pub(super) fn validate_order(&self, order: Option<Order>) -> Result<()> {
        match order {
            Some(Order::Lifo) => self.require_feature(self.capabilities.lifo, "LIFO queues"),
            Some(Order::Priority) => {
                self.require_feature(self.capabilities.priority, "priority queues")
            }
            _ => Ok(()),
        }
    }

    /// Creates `destination` if `creates_queues` is set, and otherwise fails unless it exists.
    pub(super) async fn ensure_exists(
        &self,
        transport: &dyn Transport,
        destination: &Destination,
    ) -> Result<()> {
        if *destination == Destination::Replies {
            return Ok(());
        }
        self.validate(destination)?;
        if self.creates_queues {
            return transport.declare(destination, None).await;
        }
        if transport.inspect(destination).await?.is_some() {
            return Ok(());
        }
        let text = format_args!(
            "{destination} does not exist, and create_queues is off; create it on the broker"
        );
        Err(Error::new(ErrorKind::Refused, text))
    }

    /// Ensures that `destination` exists, and that it will not drop the messages published to it.
    pub(super) async fn prepare_for_publishing(
        &self,
        transport: &dyn Transport,
        destination: &Destination,
    ) -> Result<()> {
        self.ensure_exists(transport, destination).await?;
        if let Destination::Topic(_) = destination {
            self.ensure_registered_subscriptions(transport, destination).await?;
            self.require_subscription(transport, destination).await?;
        }
        Ok(())
    }

    /// Gives a node that has joined a ring the subscriptions to `topic` that the other nodes have.
    async fn ensure_registered_subscriptions(
        &self,
        transport: &dyn Transport,
        topic: &Destination,
    ) -> Result<()> {
        let subscriptions: Vec<_> = self
            .registered_subscriptions
            .lock()
            .iter()
            .filter(|subscription| subscription.topic().as_ref() == Some(topic))
            .cloned()
            .collect();
        for subscription in &subscriptions {
            self.ensure_exists(transport, subscription).await?;
        }
        Ok(())
    }

    /// Fails if `topic` may have no subscription, and the broker would then drop its messages.
    async fn require_subscription(
        &self,
        transport: &dyn Transport,
        topic: &Destination,
    ) -> Result<()> {
        if self.assumes_subscriptions || self.capabilities.rejects_unroutable {
            return Ok(());
        }
        let subscription_count = match transport.inspect(topic).await {
            Ok(Some(info)) => info.consumers,
            Ok(None) => Some(0),
            Err(error) if error.kind() == ErrorKind::Refused => {
                return Err(unverified_topic_error(topic, error));
            }
            Err(error) => return Err(error),
        };

        let node_name = &self.node_name;
        match subscription_count {
            Some(0) => Err(Error::new(
                ErrorKind::Unrouted,
                format_args!("{node_name}: {topic} has no subscription; declare {topic}/NAME"),
            )),
            Some(_) => Ok(()),
            None => Err(unverified_topic_error(
                topic,
                format_args!("{node_name} does not report the number of subscriptions"),
            )),
        }
    }
}

/// Returns the error for a `topic` whose subscriptions cannot be counted because of `cause`.
fn unverified_topic_error(topic: &Destination, cause: impl Display) -> Error {
    let text = format_args!(
        "{topic} would drop its messages if it has no subscription; if it has one, set \
         assume_subscriptions: {cause}"
    );
    Error::new(ErrorKind::Unrouted, text)
}
