//! A subscription that replaces blob references with their bodies, one at a time and in order.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use lina_core::transport::{Ack, Delivery, Subscription, Tag, async_trait};
use lina_core::{Destination, Error, ErrorKind, Message, Result};
use tokio_util::task::AbortOnDropHandle;

use super::{BlobStore, is_reference};
use crate::retry::RetryLoop;

/// The `activity` in log lines and in the `lina_stalled` metric.
const ACTIVITY: &str = "consuming";

/// What a [`BlobSubscription`] does when the blob store fails.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StoreErrorPolicy {
    /// Retry until the store recovers.
    Retry,
    /// Return the error from `receive`.
    Fail,
}

pub(crate) struct BlobSubscription {
    inner: Box<dyn Subscription>,
    blob_store: Option<Arc<BlobStore>>,
    queue: Destination,
    error_policy: StoreErrorPolicy,
    /// The deliveries that `inner` has returned and `receive` has not.
    buffer: VecDeque<Delivery>,
    /// Fetches the body of the first delivery in `buffer`. It continues if `receive` is cancelled.
    fetch_task: Option<AbortOnDropHandle<Result<Message>>>,
}

impl BlobSubscription {
    pub(crate) fn new(
        inner: Box<dyn Subscription>,
        blob_store: Option<Arc<BlobStore>>,
        queue: Destination,
        error_policy: StoreErrorPolicy,
    ) -> Self {
        Self { inner, blob_store, queue, error_policy, buffer: VecDeque::new(), fetch_task: None }
    }

    /// Fetches the body of the first delivery in `buffer`, or marks that delivery as unusable.
    async fn resolve_first_reference(&mut self) -> Result<()> {
        let fetch_task = self.fetch_task.get_or_insert_with(|| {
            AbortOnDropHandle::new(tokio::spawn(fetch_with_retries(
                self.blob_store.clone(),
                self.buffer[0].message.clone(),
                self.queue.clone(),
                self.error_policy,
            )))
        });
        let task_result = fetch_task.await;
        self.fetch_task = None;

        match task_result.map_err(crate::runtime::map_join_error)? {
            Ok(message) => self.buffer[0].message = message,
            // The dead letter keeps the reference, so it can be replayed once the cause is fixed.
            Err(error) if error.kind() == ErrorKind::Invalid => self.buffer[0].defect = Some(error),
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

async fn fetch_with_retries(
    blob_store: Option<Arc<BlobStore>>,
    reference: Message,
    queue: Destination,
    error_policy: StoreErrorPolicy,
) -> Result<Message> {
    let Some(blob_store) = blob_store else {
        return Err(Error::invalid(
            "the body is in a blob store, but blob_store is not set; set it to the sender's \
             value, and replay this message",
        ));
    };

    let _fetch_guard = blob_store.active_fetches.token();
    let is_retryable = |error: &Error| {
        error_policy == StoreErrorPolicy::Retry && error.kind() != ErrorKind::Invalid
    };
    RetryLoop::new(ACTIVITY, queue).run(|| blob_store.fetch_body(&reference), is_retryable).await
}

/// Returns true if `delivery` can be returned without fetching a body. A delivery at the broker's
/// delivery limit is dead-lettered as a reference, so that this also works while the store is down.
fn is_ready(delivery: &Delivery) -> bool {
    !is_reference(&delivery.message)
        || delivery.defect.as_ref().is_some_and(|error| error.kind() == ErrorKind::DeliveryLimit)
}

#[async_trait]
impl Subscription for BlobSubscription {
    async fn receive(&mut self, max_count: usize) -> Result<Vec<Delivery>> {
        if self.buffer.is_empty() {
            let deliveries = self.inner.receive(max_count).await?;
            if deliveries.iter().all(is_ready) {
                return Ok(deliveries);
            }
            self.buffer = deliveries.into();
        }

        let mut ready_count =
            self.buffer.iter().take(max_count).take_while(|delivery| is_ready(delivery)).count();
        if ready_count == 0 {
            self.resolve_first_reference().await?;
            ready_count = 1;
        }
        Ok(self.buffer.drain(..ready_count).collect())
    }

    async fn ack(&mut self, acks: &[Ack]) -> Result<()> {
        self.inner.ack(acks).await
    }

    async fn stop_receiving(&mut self) -> Result<()> {
        self.inner.stop_receiving().await
    }

    async fn renew_leases(&mut self, unacked_tags: &[Tag]) -> Result<()> {
        let buffered_tags = self.buffer.iter().map(|delivery| delivery.tag);
        let all_tags: Vec<_> = unacked_tags.iter().copied().chain(buffered_tags).collect();
        self.inner.renew_leases(&all_tags).await
    }

    fn take_revoked(&mut self) -> Vec<Tag> {
        let revoked_tags = self.inner.take_revoked();
        if !revoked_tags.is_empty() {
            // The consumer has not received the buffered deliveries, so it cannot drop them.
            let tag_set: HashSet<Tag> = revoked_tags.iter().copied().collect();
            if self.buffer.front().is_some_and(|delivery| tag_set.contains(&delivery.tag)) {
                self.fetch_task = None;
            }
            self.buffer.retain(|delivery| !tag_set.contains(&delivery.tag));
        }
        revoked_tags
    }

    fn is_fetching(&self) -> bool {
        !self.buffer.is_empty() || self.inner.is_fetching()
    }

    async fn prepare_close(&mut self) -> Result<bool> {
        self.inner.prepare_close().await
    }

    async fn close(self: Box<Self>) -> Result<()> {
        self.inner.close().await
    }

    fn reply_address(&self) -> Option<&str> {
        self.inner.reply_address()
    }

    fn is_snapshot(&self) -> bool {
        self.inner.is_snapshot()
    }
}
