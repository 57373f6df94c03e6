//! Wraps a transport's publisher to move large bodies to the blob store (the claim check pattern).

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::{FutureExt, TryFutureExt};
use lina_core::transport::{BlockedReasonFn, Confirms, PublishError, Publisher, async_trait};
use lina_core::{Destination, Error, ErrorKind, Message, Result};
use parking_lot::Mutex;

use super::targeting::set_target_subscription;
use crate::blob::{self, BlobStore};

/// Every broker accepts a body of this size, so such a body is never moved to the blob store.
const MAX_SMALL_BODY_BYTES: usize = 1024;
/// The value of `min_rejected_bytes` while no body has been rejected because of its size.
const NO_REJECTION: usize = usize::MAX;

/// The size of the smallest body that each destination has rejected. It is an estimate of the size
/// limit for brokers that do not report one, and it persists across reconnections.
#[derive(Default)]
pub(super) struct RejectedBodySizes(Mutex<HashMap<Destination, Arc<AtomicUsize>>>);

impl RejectedBodySizes {
    /// Returns the value that all publishers to `destination` share.
    pub(super) fn get_minimum(&self, destination: &Destination) -> Arc<AtomicUsize> {
        let mut sizes = self.0.lock();
        sizes.entry(destination.clone()).or_insert_with(|| Arc::new(NO_REJECTION.into())).clone()
    }
}

/// A publisher that replaces large bodies with blob references, and can target one subscription
/// on any broker with topics.
pub(super) struct NodePublisher {
    pub(super) inner: Box<dyn Publisher>,
    pub(super) blob_store: Option<Arc<BlobStore>>,
    /// This destination's entry in [`RejectedBodySizes`].
    pub(super) min_rejected_bytes: Arc<AtomicUsize>,
    /// True if the broker itself can publish to one subscription.
    pub(super) publishes_to_subscription: bool,
}

/// A body of more than [`MAX_SMALL_BODY_BYTES`] in a published batch.
struct LargeBody {
    index: usize,
    /// The size of the body, or `None` if the body was moved to the blob store.
    inline_bytes: Option<usize>,
}

impl NodePublisher {
    fn needs_reference(&self, blob_store: &BlobStore, message: &Message) -> bool {
        let body_bytes = message.body().len();
        body_bytes > blob_store.threshold_bytes
            || body_bytes >= self.min_rejected_bytes.load(Ordering::Relaxed)
            || self.inner.validate_message(message).is_err()
    }

    /// Replaces each message that needs it with a blob reference. Returns all large bodies.
    async fn store_large_bodies(&mut self, messages: &mut [Message]) -> Result<Vec<LargeBody>> {
        let mut large_bodies = Vec::new();
        for (index, message) in messages.iter_mut().enumerate() {
            let body_bytes = message.body().len();
            if body_bytes <= MAX_SMALL_BODY_BYTES {
                continue;
            }
            if let Some(blob_store) = &self.blob_store
                && self.needs_reference(blob_store, message)
            {
                *message = blob_store.store_body(message.clone()).await?;
                large_bodies.push(LargeBody { index, inline_bytes: None });
            } else {
                large_bodies.push(LargeBody { index, inline_bytes: Some(body_bytes) });
            }
        }
        Ok(large_bodies)
    }
}

#[async_trait]
impl Publisher for NodePublisher {
    fn validate_message(&self, message: &Message) -> Result<()> {
        let Err(error) = self.inner.validate_message(message) else { return Ok(()) };

        // If the broker would also reject a reference, the body is not the cause.
        self.inner.validate_message(&blob::create_reference(message.clone(), &[0; 32]))?;
        if self.blob_store.is_some() && message.body().len() > MAX_SMALL_BODY_BYTES {
            Ok(())
        } else {
            Err(add_blob_store_hint(&error))
        }
    }

    async fn publish(
        &mut self,
        destination: &Destination,
        mut messages: Vec<Message>,
    ) -> Result<Confirms> {
        let topic = if self.publishes_to_subscription { None } else { destination.topic() };
        if topic.is_some() {
            messages = messages
                .into_iter()
                .map(|message| set_target_subscription(message, destination))
                .collect();
        }

        let large_bodies = self.store_large_bodies(&mut messages).await?;
        let confirms = self.inner.publish(topic.as_ref().unwrap_or(destination), messages).await?;
        if large_bodies.is_empty() {
            return Ok(confirms);
        }

        let handler = RejectionHandler {
            large_bodies,
            has_blob_store: self.blob_store.is_some(),
            min_rejected_bytes: self.min_rejected_bytes.clone(),
        };
        Ok(confirms.map_err(move |rejection| handler.handle_rejection(rejection)).boxed())
    }

    fn blocked_reason_fn(&self) -> BlockedReasonFn {
        self.inner.blocked_reason_fn()
    }
}

/// Handles the failure of a batch that has large bodies.
struct RejectionHandler {
    large_bodies: Vec<LargeBody>,
    has_blob_store: bool,
    min_rejected_bytes: Arc<AtomicUsize>,
}

impl RejectionHandler {
    /// Makes `rejection` retryable if the message may be accepted as a blob reference.
    fn handle_rejection(&self, mut rejection: PublishError) -> PublishError {
        if rejection.error.kind() != ErrorKind::Undeliverable {
            return rejection;
        }
        let Some(body) =
            self.large_bodies.iter().find(|body| body.index == rejection.confirmed_count)
        else {
            return rejection;
        };

        match body.inline_bytes {
            // The broker rejected a reference, so the size of the body was not the cause.
            None => self.min_rejected_bytes.store(NO_REJECTION, Ordering::Relaxed),
            // The retry sends a reference. If the broker also rejects that, the message is parked.
            Some(body_bytes) if self.has_blob_store => {
                self.min_rejected_bytes.fetch_min(body_bytes, Ordering::Relaxed);
                rejection.error = Error::new(ErrorKind::Unreachable, &rejection.error);
            }
            Some(_) => rejection.error = add_blob_store_hint(&rejection.error),
        }
        rejection
    }
}

fn add_blob_store_hint(error: &Error) -> Error {
    Error::new(
        error.kind(),
        format_args!("{error}; set blob_store to send large bodies by reference"),
    )
}
