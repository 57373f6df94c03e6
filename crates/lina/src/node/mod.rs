//! The client for one node, which is a broker and its backups.

mod destinations;
mod driver;
mod factory;
mod failover;
mod publisher;
mod targeting;
mod timeout;

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use lina_brokers::Broker;
use lina_core::transport::{
    Capabilities, Order, Publisher, QueueInfo, Source, Subscription, Transport,
};
use lina_core::{Destination, Error, Result};

use crate::blob::{BlobStore, BlobSubscription, StoreErrorPolicy};
use destinations::DestinationPreparer;
pub(crate) use driver::{
    ActiveSubscription, Endpoint, ErrorAction, RENEW_INTERVAL, Subscriber, SubscriptionDriver,
    start_renew_timer,
};
#[cfg(feature = "etcd")]
pub(crate) use factory::remove_credentials;
pub(crate) use factory::{ANY_RING, BrokerConstructor, NodeFactory};
use failover::Failover;
use publisher::{NodePublisher, RejectedBodySizes};
pub(crate) use targeting::filter_for_subscription;
use timeout::CallTimeout;
pub(crate) use timeout::timeout_error;

/// The client for one node. It adds failover, timeouts, the creation of destinations and the blob
/// store to the node's transports.
pub(crate) struct NodeClient {
    /// The configured name of the broker, or else its first address.
    pub(crate) name: String,
    /// The address of the primary, then those of its backups, without credentials.
    pub(crate) addresses: Vec<String>,
    /// The value of `Broker::kind`, which is equal for all addresses.
    pub(crate) kind: (Option<&'static str>, Capabilities),
    /// The timeout of one call to the broker.
    pub(crate) timeout: Duration,
    failover: Failover,
    destinations: DestinationPreparer,
    blob_store: Option<Arc<BlobStore>>,
    rejected_body_sizes: RejectedBodySizes,
}

/// Compares by identity, because two clients for one node may differ in their backups or options.
impl PartialEq for NodeClient {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl NodeClient {
    /// `brokers` holds the primary and then its backups. It must not be empty.
    fn new(name: String, brokers: Vec<Broker>, factory: &NodeFactory) -> Self {
        let kind = brokers[0].kind();
        let destinations = DestinationPreparer::new(name.clone(), &brokers[0], factory);
        let (addresses, transports) =
            brokers.into_iter().map(|broker| (broker.address, broker.transport)).unzip();
        let failover = Failover::new(transports, CallTimeout::new(name.clone(), factory.timeout));
        Self {
            name,
            addresses,
            kind,
            timeout: factory.timeout,
            failover,
            destinations,
            blob_store: factory.blob_store.clone(),
            rejected_body_sizes: RejectedBodySizes::default(),
        }
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        self.kind.1
    }

    /// Fails if the broker does not support the kind or the name of `destination`.
    pub(crate) fn validate_destination(&self, destination: &Destination) -> Result<()> {
        self.destinations.validate(destination)
    }

    /// Fails with an `Unsupported` error that names `feature`, unless `is_supported` is true.
    pub(crate) fn require_feature(&self, is_supported: bool, feature: &str) -> Result<()> {
        self.destinations.require_feature(is_supported, feature)
    }

    /// Creates `destination` unless it exists.
    pub(crate) async fn declare_destination(
        &self,
        destination: &Destination,
        order: Option<Order>,
    ) -> Result<()> {
        self.destinations.validate(destination)?;
        self.destinations.validate_order(order)?;
        self.call_with_failover(|transport| transport.declare(destination, order)).await
    }

    /// Returns the counts of `queue`, or `None` if it does not exist.
    pub(crate) async fn inspect_queue(&self, queue: &Destination) -> Result<Option<QueueInfo>> {
        self.destinations.validate(queue)?;
        self.call_with_failover(|transport| transport.inspect(queue)).await
    }

    /// Like [`Self::inspect_queue`], with an extra check on a broker whose usual counts can be stale.
    #[cfg(feature = "etcd")]
    pub(crate) async fn inspect_consistent(
        &self,
        queue: &Destination,
    ) -> Result<Option<QueueInfo>> {
        self.call_with_failover(|transport| transport.inspect_consistent(queue)).await
    }

    /// Deletes `queue` and its messages.
    pub(crate) async fn delete_queue(&self, queue: &str) -> Result<()> {
        self.call_with_failover(|transport| transport.delete_queue(queue)).await
    }

    /// Prepares `destination`, and opens a publisher on the first address that responds.
    pub(crate) async fn open_publisher(
        &self,
        destination: &Destination,
    ) -> Result<Box<dyn Publisher>> {
        let open_publisher = |transport| async move {
            self.destinations.prepare_for_publishing(transport, destination).await?;
            transport.publisher().await
        };
        Ok(Box::new(NodePublisher {
            min_rejected_bytes: self.rejected_body_sizes.get_minimum(destination),
            inner: self.call_with_failover(open_publisher).await?,
            blob_store: self.blob_store.clone(),
            publishes_to_subscription: self.capabilities().publishes_to_subscription,
        }))
    }

    /// Subscribes to `source`, and replaces each blob reference with its body. Set `is_in_order`
    /// if the caller finishes the deliveries in the order of their arrival.
    pub(crate) async fn subscribe(
        &self,
        source: &Source,
        prefetch: usize,
        is_in_order: bool,
    ) -> Result<Box<dyn Subscription>> {
        let inner = self.subscribe_keeping_references(source, prefetch, is_in_order).await?;
        let queue = source.queue().unwrap_or(&Destination::Replies).clone();
        let error_policy = match source {
            Source::Browse(_) | Source::Peek(_) => StoreErrorPolicy::Fail,
            _ => StoreErrorPolicy::Retry,
        };
        Ok(Box::new(BlobSubscription::new(inner, self.blob_store.clone(), queue, error_policy)))
    }

    /// Like [`Self::subscribe`], but delivers blob references unchanged.
    pub(crate) async fn subscribe_keeping_references(
        &self,
        source: &Source,
        prefetch: usize,
        is_in_order: bool,
    ) -> Result<Box<dyn Subscription>> {
        // A subscription to a queue takes messages from it, so it must not be tried on several
        // addresses concurrently. It uses the address that has responded.
        let transport = match source {
            Source::Replies => {
                return self
                    .call_with_failover(|transport| transport.subscribe(source, prefetch))
                    .await;
            }
            Source::Shared(queue) | Source::Exclusive(queue) => {
                self.call_with_failover(|transport| {
                    self.destinations.ensure_exists(transport, queue).map_ok(move |()| transport)
                })
                .await?
            }
            Source::Browse(_) | Source::Peek(_) => self.failover.active_transport(),
        };

        if is_in_order {
            self.with_timeout(transport.subscribe_in_order(source, prefetch)).await
        } else {
            self.with_timeout(transport.subscribe(source, prefetch)).await
        }
    }

    /// Succeeds if any address accepts a connection and the credentials.
    pub(crate) async fn check_health(&self) -> Result<()> {
        self.call_with_failover(|transport| transport.check_health()).await
    }

    /// Runs one `call` to the broker. A timeout marks the active address as unresponsive.
    pub(crate) async fn with_timeout<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        self.failover.timeout.run_call(call).await
    }

    /// Runs `call` with the caller's `timeout`, which does not mark any address as unresponsive.
    pub(crate) async fn with_probe_timeout<T>(
        &self,
        timeout: Duration,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::time::timeout(timeout, call)
            .await
            .unwrap_or_else(|_| Err(self.timeout_error(timeout)))
    }

    /// Marks the active address as unresponsive, and returns the timeout error.
    pub(crate) fn mark_unresponsive(&self, elapsed: Duration) -> Error {
        self.failover.timeout.mark_unresponsive(elapsed)
    }

    /// Returns the error for a call that has had no response for `elapsed`.
    pub(crate) fn timeout_error(&self, elapsed: Duration) -> Error {
        timeout_error(&self.name, elapsed)
    }

    /// Shortens the `delay` before a retry if the node has a backup, which may become active soon.
    pub(crate) fn cap_retry_delay(&self, delay: Duration) -> Duration {
        self.failover.cap_retry_delay(delay)
    }

    async fn call_with_failover<'a, T, F>(
        &'a self,
        call: impl Fn(&'a dyn Transport) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.failover.run_call(call).await
    }
}

impl Endpoint for NodeClient {
    fn run_call<T>(
        &self,
        call: impl Future<Output = Result<T>> + Send,
    ) -> impl Future<Output = Result<T>> + Send {
        self.with_timeout(call)
    }

    fn adjust_retry_delay(&self, delay: Duration) -> Duration {
        self.cap_retry_delay(delay)
    }
}
