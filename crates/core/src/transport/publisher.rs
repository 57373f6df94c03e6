//! The publishing side of the transport contract.

use async_trait::async_trait;
use futures_util::future::BoxFuture;

use crate::{Destination, Error, Message, Result};

/// Sends messages to a broker in order. Lina drops a publisher after any failure.
#[async_trait]
pub trait Publisher: Send {
    /// Fails if the broker is known to always reject `message`.
    fn validate_message(&self, _message: &Message) -> Result<()> {
        Ok(())
    }

    /// Returns a future of the confirms as soon as the order of `messages` relative to later
    /// batches is fixed. An unroutable message is not confirmed. A request's
    /// [deadline](Message::deadline) is sent as the remaining time.
    async fn publish(&mut self, to: &Destination, messages: Vec<Message>) -> Result<Confirms>;

    /// Returns a function that reports why the broker currently blocks this publisher.
    fn blocked_reason_fn(&self) -> BlockedReasonFn {
        Box::new(|| None)
    }
}

/// Resolves when the broker has confirmed a whole batch, or when the batch has failed.
pub type Confirms = BoxFuture<'static, Result<(), PublishError>>;

/// Returns why the broker blocks a publisher, or `None` if it does not.
pub type BlockedReasonFn = Box<dyn Fn() -> Option<String> + Send + Sync>;

/// The failure of a published batch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PublishError {
    /// The number of confirmed messages at the start of the batch.
    pub confirmed_count: usize,
    /// The error of the first unconfirmed message.
    pub error: Error,
    /// Whether the broker stored a message that follows the first unconfirmed one.
    pub reordered: bool,
}

impl PublishError {
    /// Creates the failure of a batch whose first `confirmed_count` messages are confirmed, and of
    /// which the broker stored no later message.
    pub fn new(confirmed_count: usize, error: Error) -> Self {
        Self { confirmed_count, error, reordered: false }
    }
}

impl From<Error> for PublishError {
    fn from(error: Error) -> Self {
        Self::new(0, error)
    }
}
