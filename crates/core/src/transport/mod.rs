//! The contract between Lina and a broker adapter.
//!
//! An adapter only translates. It never retries or reconnects. It returns an error, and the
//! error's kind states the scope of the failure.
//!
//! | Kind | Scope | What Lina does |
//! |---|---|---|
//! | [`Undeliverable`](crate::ErrorKind::Undeliverable) | one message | parks the message and continues |
//! | [`Unreachable`](crate::ErrorKind::Unreachable) | the connection | reconnects and declares the destination again |
//! | any other | the destination | keeps all messages, reports the error and retries |
//!
//! There is no negative acknowledgement, because several brokers delete the message on one.

mod capabilities;
mod publisher;
mod queue_info;
mod shared;
mod subscription;

pub use async_trait::async_trait;
pub use capabilities::{Capabilities, FlowControl, Order};
pub use publisher::{BlockedReasonFn, Confirms, PublishError, Publisher};
pub use queue_info::QueueInfo;
pub use subscription::{Ack, Delivery, Source, Subscription, Tag};

pub use crate::destination::TopicParts;
use crate::{Destination, Error, ErrorKind, Result};

/// One broker at one address. Constructing a transport performs no I/O.
///
/// A transport that wraps another must forward every method, including those with a default.
#[async_trait]
pub trait Transport: Send + Sync {
    /// Returns the features that the broker supports.
    fn capabilities(&self) -> Capabilities;

    /// Fails if the broker does not allow the name of `destination`, or would parse the name as
    /// syntax, such as a wildcard. It performs no I/O. The default accepts only
    /// [portable names](Destination::has_portable_name).
    fn validate_name(&self, destination: &Destination) -> Result<()> {
        if destination.has_portable_name() {
            return Ok(());
        }
        Err(Error::invalid(format_args!(
            "invalid queue name {:?} for this broker: expected at most 200 bytes of A-Z, a-z, \
             0-9, '.', '_', '-' and ':', with no leading '.'",
            destination.name()
        )))
    }

    /// Fails unless the broker accepts a connection and the credentials. The default opens a
    /// [publisher](Self::publisher), so an adapter whose publishers connect lazily must override it.
    async fn check_health(&self) -> Result<()> {
        self.publisher().await?;
        Ok(())
    }

    /// Creates `destination` with the broker's safest settings. An existing destination is not
    /// modified, but the call must fail if `order` is set and the destination is known to have
    /// another order.
    async fn declare(&self, destination: &Destination, order: Option<Order>) -> Result<()>;

    /// Returns the counts of `queue`, or `None` if it does not exist. For a topic, `consumers` is
    /// the number of durable subscriptions.
    async fn inspect(&self, queue: &Destination) -> Result<Option<QueueInfo>>;

    /// Like [`inspect`](Self::inspect), but must not report `queue` as empty and unused unless it
    /// is. Lina calls it before it stops reading a queue. Override it if `inspect` can return
    /// stale counts.
    async fn inspect_consistent(&self, queue: &Destination) -> Result<Option<QueueInfo>> {
        self.inspect(queue).await
    }

    /// Deletes a queue that Lina created, with its messages. Only `lina bench` calls it.
    async fn delete_queue(&self, _queue: &str) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this adapter does not support deleting a queue"))
    }

    /// Opens a publisher.
    async fn publisher(&self) -> Result<Box<dyn Publisher>>;

    /// Opens a subscription with at most `prefetch` unacknowledged deliveries.
    async fn subscribe(&self, source: &Source, prefetch: usize) -> Result<Box<dyn Subscription>>;

    /// Like [`subscribe`](Self::subscribe), for a consumer that completes its deliveries in order.
    /// The subscription may skip an [`Ack::One`], which a later [`Ack::Through`] then covers.
    async fn subscribe_in_order(
        &self,
        source: &Source,
        prefetch: usize,
    ) -> Result<Box<dyn Subscription>> {
        self.subscribe(source, prefetch).await
    }
}
