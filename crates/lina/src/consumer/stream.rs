//! The stream API, in which the user takes and acknowledges each message.

use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, Stream};
use lina_core::{Message, Result};
use tokio_util::sync::CancellationToken;

use super::dispatch::Job;
use super::engine::{Engine, NextJob};
use super::failure::{Failure, JobError};
use super::handle::ConsumerHandle;

/// The messages of a queue as a [`Stream`]. It keeps their order, and reconnects after an outage.
///
/// After a failure, the stream returns no other message until the retry. Messages that it has
/// already returned are not affected. Expired and unreadable messages are dead-lettered and never
/// returned.
///
/// The stream ends when the consumer stops. Its subscription closes once each returned message has
/// been acknowledged, failed or dropped, even if the stream is not polled.
///
/// ```
/// # async fn example(lina: lina::Lina) -> lina::Result<()> {
/// let mut orders = lina.consumer("orders").stream()?;
/// while let Some(order) = orders.receive().await? {
///     println!("{}", order.text()?);
///     order.ack();
/// }
/// # Ok(()) }
/// ```
pub struct Deliveries {
    engine: Arc<Engine>,
    /// Moves into `pending` when the stream ends.
    consumer: Option<ConsumerHandle>,
    pending: Option<PendingOperation>,
}

enum PendingOperation {
    Receive(BoxFuture<'static, Option<Received>>),
    Close(BoxFuture<'static, Result<()>>),
}

impl Deliveries {
    pub(super) fn new(consumer: ConsumerHandle) -> Self {
        Self { engine: consumer.engine.clone(), consumer: Some(consumer), pending: None }
    }

    /// Waits for the next message, or returns `None` once the consumer has stopped. It is cancel
    /// safe: dropping the future loses no message.
    pub async fn receive(&mut self) -> Result<Option<Received>> {
        futures_util::StreamExt::next(self).await.transpose()
    }

    /// Returns the next message if it is available without waiting.
    pub fn try_receive(&mut self) -> Option<Received> {
        let mut job = Job::default();
        if !self.engine.try_take_job(&mut job) {
            return None;
        }
        Received::from_job(self.engine.clone(), job)
    }

    /// Returns a function that reports why messages are delayed: the subscription has failed, the
    /// consumer is paused, or a key is blocked. Otherwise the function returns `None`.
    pub fn status_handle(&self) -> impl Fn() -> Option<String> + Send + Sync + use<> {
        let engine = self.engine.clone();
        move || engine.describe_stall()
    }

    /// Returns the token that is cancelled when the consumer stops.
    pub(crate) fn stop_token(&self) -> CancellationToken {
        self.engine.stop_token.clone()
    }

    /// Like `receive`, but does not close a stopped consumer, so later acks are still sent.
    pub(crate) fn receive_without_closing(&self) -> impl Future<Output = Option<Received>> + use<> {
        wait_for_message(self.engine.clone())
    }

    /// Sends the outstanding acks, and returns all other messages to the queue. Dropping the stream
    /// does the same in the background, unless the process exits first.
    pub async fn close(mut self) -> Result<()> {
        match (self.consumer.take(), self.pending.take()) {
            (Some(consumer), _) => consumer.close().await,
            (None, Some(PendingOperation::Close(future))) => future.await,
            (None, _) => Ok(()),
        }
    }
}

impl Stream for Deliveries {
    type Item = Result<Received>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = &mut *self;
        loop {
            match &mut this.pending {
                Some(PendingOperation::Receive(future)) => {
                    let received = ready!(future.poll_unpin(context));
                    this.pending = None;
                    if let Some(received) = received {
                        return Poll::Ready(Some(Ok(received)));
                    }
                    if let Some(consumer) = this.consumer.take() {
                        this.pending = Some(PendingOperation::Close(consumer.close().boxed()));
                    }
                }
                Some(PendingOperation::Close(future)) => {
                    let result = ready!(future.poll_unpin(context));
                    this.pending = None;
                    return Poll::Ready(result.err().map(Err));
                }
                None if this.consumer.is_none() => return Poll::Ready(None),
                None => {
                    let future = wait_for_message(this.engine.clone()).boxed();
                    this.pending = Some(PendingOperation::Receive(future));
                }
            }
        }
    }
}

/// Returns `None` if the consumer is stopping.
async fn wait_for_message(engine: Arc<Engine>) -> Option<Received> {
    tokio::task::consume_budget().await;
    let mut job = Job::default();
    let has_job = engine.stop_token.run_until_cancelled(engine.wait_for_job(&mut job)).await?;
    if has_job { Received::from_job(engine, job) } else { None }
}

/// A message that must be acknowledged or failed. Dropping it does not acknowledge it: the stream
/// returns it again after a backoff.
#[must_use = "a message that is not acknowledged is delivered again"]
pub struct Received {
    engine: Arc<Engine>,
    message: Message,
    /// Empty after `ack` or `fail`.
    job: Job,
}

impl Received {
    fn from_job(engine: Arc<Engine>, job: Job) -> Option<Self> {
        let message = job.deliveries.first()?.to_next_attempt();
        Some(Self { engine, message, job })
    }

    /// Creates a `process` span that continues the sender's trace. Process the message inside it.
    pub fn span(&self) -> tracing::Span {
        self.engine.span_factory().create_process_span(std::iter::once(&self.message))
    }

    /// Acknowledges the message. The next batch of acks removes it from the queue.
    pub fn ack(mut self) {
        self.engine.complete_job(&mut self.job, Ok(()), NextJob::Skip);
    }

    /// Reports `failure` as a handler would. Its kind selects a retry, a dead letter or a pause.
    pub fn fail(mut self, failure: impl Into<Failure>) {
        let error = JobError::Failed(failure.into());
        self.engine.complete_job(&mut self.job, Err(error), NextJob::Skip);
    }
}

impl Deref for Received {
    type Target = Message;

    fn deref(&self) -> &Message {
        &self.message
    }
}

impl Drop for Received {
    fn drop(&mut self) {
        if self.job.deliveries.is_empty() {
            return;
        }
        self.engine.update_dispatcher(|dispatcher, now| {
            dispatcher.retry_after_backoff(&mut self.job, now)
        });
        self.engine.receiver_wakeup.notify_one();
    }
}

impl std::fmt::Debug for Deliveries {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Deliveries")
            .field("queue", &self.engine.options.queue)
            .finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Received {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Received").field("message", &self.message).finish_non_exhaustive()
    }
}
