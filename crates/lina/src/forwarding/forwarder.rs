//! Publishes the messages of one source to one node, in order, and reconnects after failures.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use lina_core::transport::{BlockedReasonFn, Confirms, PublishError, Publisher};
use lina_core::{Destination, Error, ErrorKind, Message, Result, codec};
use tokio::time::Instant;

use super::publish_window::{InFlightBatch, PublishMode, PublishWindow};
use super::{ACTIVITY, ForwardingStatus, MessageSource};
use crate::node::NodeClient;
use crate::retry::RetryLoop;

/// How long messages are published one at a time after the broker has rejected one.
const ONE_AT_A_TIME_DURATION: Duration = Duration::from_secs(60);
const TIMEOUT_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// The confirm timeout is extended by the time to transmit the in-flight bytes at this rate.
const MIN_BYTES_PER_SECOND: usize = 64 << 10;

pub(super) struct Forwarder<S> {
    node: Arc<NodeClient>,
    destination: Destination,
    source: S,
    status: Arc<ForwardingStatus>,
    retry: RetryLoop,
    /// True until the first confirm on a connection. Meanwhile one message is in flight at most.
    is_probing: bool,
    one_at_a_time_until: Option<Instant>,
}

impl<S: MessageSource> Forwarder<S> {
    pub(super) fn new(
        node: Arc<NodeClient>,
        destination: Destination,
        source: S,
        status: Arc<ForwardingStatus>,
    ) -> Self {
        Self {
            node,
            retry: RetryLoop::new(ACTIVITY, destination.clone()),
            destination,
            source,
            status,
            is_probing: true,
            one_at_a_time_until: None,
        }
    }

    /// Forwards until the source is exhausted or closed. If connecting fails, it also returns
    /// unless [`MessageSource::retries_while_unreachable`] is true.
    pub(super) async fn run(mut self) {
        while self.source.wait_for_messages().await {
            let connection = self.node.open_publisher(&self.destination).await;
            let has_connected = connection.is_ok();
            let result = match connection {
                Ok(publisher) => self.forward_messages(publisher).await,
                Err(error) => Err(error),
            };
            self.source.rewind();
            self.is_probing = true;

            let Err(error) = result else { continue };
            if error.kind() == ErrorKind::Closed {
                return;
            }
            self.source.set_last_error(Some(&error));
            if !has_connected && !self.source.retries_while_unreachable() {
                return;
            }

            let mut delay = self.retry.record_failure(&error);
            if error.kind() == ErrorKind::Unreachable {
                delay = self.node.cap_retry_delay(delay);
            }
            tokio::time::sleep(delay).await;
        }
    }

    /// Forwards until a publish fails or the source is exhausted.
    async fn forward_messages(&mut self, mut publisher: Box<dyn Publisher>) -> Result<()> {
        let get_blocked_reason = publisher.blocked_reason_fn();
        let publisher = &mut *publisher;
        let mut window = PublishWindow::default();
        let mut waiting_since = Instant::now();
        loop {
            if let Some(reasons) = window.pop_undeliverable() {
                self.source.settle_parked(reasons)?;
                continue;
            }

            // The source is read only if `capacity > 0`, and therefore only if `unsent` is empty.
            let capacity = window.read_capacity(self.get_publish_mode());
            if capacity > 0 && !window.unsent.is_empty() {
                self.publish_unsent(publisher, &get_blocked_reason, &mut window).await?;
                waiting_since = Instant::now();
                continue;
            }

            let Some(InFlightBatch::Published { message_count, confirms, .. }) =
                window.batches.front_mut()
            else {
                let Some(messages) = self.source.read_batch(capacity).await? else { return Ok(()) };
                window.unsent = messages.into();
                self.publish_unsent(publisher, &get_blocked_reason, &mut window).await?;
                waiting_since = Instant::now();
                continue;
            };

            let message_count = *message_count;
            tokio::select! {
                biased;
                result = confirms => {
                    window.pop_batch();
                    if let Err(publish_error) = result {
                        return self.handle_publish_error(publish_error, window).await;
                    }
                    self.settle_confirmed(message_count)?;
                    waiting_since = Instant::now();
                }
                messages = self.source.read_batch(capacity), if capacity > 0 => {
                    window.unsent = messages?.unwrap_or_default().into();
                    self.publish_unsent(publisher, &get_blocked_reason, &mut window).await?;
                }
                () = tokio::time::sleep(TIMEOUT_CHECK_INTERVAL) => {}
            }
            self.check_confirm_timeout(&get_blocked_reason, &mut waiting_since, window.byte_count)?;
        }
    }

    fn get_publish_mode(&self) -> PublishMode {
        if self.is_probing || self.one_at_a_time_until.is_some_and(|end| Instant::now() < end) {
            PublishMode::OneAtATime
        } else {
            PublishMode::Pipelined
        }
    }

    /// Splits `window.unsent` into deliverable and undeliverable batches, and publishes the former
    /// as far as the publish mode allows.
    async fn publish_unsent(
        &mut self,
        publisher: &mut dyn Publisher,
        get_blocked_reason: &BlockedReasonFn,
        window: &mut PublishWindow,
    ) -> Result<()> {
        while !window.unsent.is_empty() && !window.has_publish_failed {
            let reasons: Vec<_> = window
                .unsent
                .iter()
                .map_while(|message| find_publish_error(publisher, message))
                .collect();
            if !reasons.is_empty() {
                window.unsent.drain(..reasons.len());
                window.push_batch(InFlightBatch::Undeliverable(reasons));
                continue;
            }

            let mode = self.get_publish_mode();
            if window.must_wait(mode) {
                break;
            }
            let max_count = if mode == PublishMode::OneAtATime { 1 } else { usize::MAX };
            let message_count = window
                .unsent
                .iter()
                .take(max_count)
                .take_while(|message| find_publish_error(publisher, message).is_none())
                .count();
            let messages = window.take_unsent(message_count);
            let byte_count = messages.iter().map(codec::encoded_len).sum();

            let destination = self.destination.clone();
            let publish = publisher.publish(&destination, messages);
            let in_flight_bytes = window.byte_count + byte_count;
            let result =
                self.wait_for_publish(publish, get_blocked_reason, in_flight_bytes).await?;
            let confirms = match result {
                Ok(confirms) => confirms,
                Err(error) => {
                    // The error is queued as a failed confirm, so earlier batches settle first.
                    window.has_publish_failed = true;
                    std::future::ready(Err(error.into())).boxed()
                }
            };
            window.push_batch(InFlightBatch::Published { message_count, byte_count, confirms });
        }
        Ok(())
    }

    /// Returns the output of `publish`. The outer error is the confirm timeout.
    async fn wait_for_publish(
        &mut self,
        publish: impl Future<Output = Result<Confirms>>,
        get_blocked_reason: &BlockedReasonFn,
        in_flight_bytes: usize,
    ) -> Result<Result<Confirms>> {
        let mut publish = pin!(publish);
        let mut waiting_since = Instant::now();
        loop {
            if let Ok(result) = tokio::time::timeout(TIMEOUT_CHECK_INTERVAL, &mut publish).await {
                return Ok(result);
            }
            self.check_confirm_timeout(get_blocked_reason, &mut waiting_since, in_flight_bytes)?;
        }
    }

    /// Fails if the confirm timeout has elapsed since `waiting_since`. The timeout restarts while
    /// the broker reports that it blocks publishers: reconnecting would only add duplicates.
    fn check_confirm_timeout(
        &mut self,
        get_blocked_reason: &BlockedReasonFn,
        waiting_since: &mut Instant,
        in_flight_bytes: usize,
    ) -> Result<()> {
        let elapsed = waiting_since.elapsed();
        if elapsed < TIMEOUT_CHECK_INTERVAL {
            return Ok(());
        }

        if let Some(reason) = get_blocked_reason() {
            let error = Error::new(
                ErrorKind::Unreachable,
                format_args!("the broker blocks publishers: {reason}"),
            );
            self.retry.record_failure(&error);
            self.source.set_last_error(Some(&error));
            *waiting_since = Instant::now();
            return Ok(());
        }

        let transfer_time = Duration::from_secs((in_flight_bytes / MIN_BYTES_PER_SECOND) as u64);
        if elapsed > self.node.timeout + transfer_time {
            return Err(self.node.mark_unresponsive(elapsed));
        }
        Ok(())
    }

    fn settle_confirmed(&mut self, count: usize) -> Result<()> {
        if count > 0 {
            self.is_probing = false;
            self.retry.record_success();
            self.source.set_last_error(None);
            self.source.settle_forwarded(count)?;
        }
        Ok(())
    }

    /// Settles the confirmed prefix of a failed batch. `window` holds the batches that follow it.
    /// Returns `Ok` if the rejected message was parked, and the error if it must be retried.
    async fn handle_publish_error(
        &mut self,
        publish_error: PublishError,
        window: PublishWindow,
    ) -> Result<()> {
        let error = publish_error.error;
        self.settle_confirmed(publish_error.confirmed_count)?;

        // Replies have many destination queues. One that rejects a reply must not block the others.
        let is_rejected_reply =
            self.destination == Destination::Replies && error.kind() == ErrorKind::Refused;
        if is_rejected_reply || error.kind() == ErrorKind::Undeliverable {
            return self.source.settle_parked(vec![error]);
        }

        let mut is_reordered = publish_error.reordered;
        for batch in window.batches {
            let InFlightBatch::Published { confirms, .. } = batch else { continue };
            // This wait also prevents the batch from reaching the broker after its retransmission.
            let Ok(result) = tokio::time::timeout(self.node.timeout, confirms).await else { break };
            is_reordered |= match result {
                Ok(()) => true,
                Err(later_error) => later_error.confirmed_count > 0 || later_error.reordered,
            };
        }
        if is_reordered {
            tracing::warn!(
                queue = %self.destination,
                "the broker rejected a message and stored a later one; \
                 publishing one message at a time for {ONE_AT_A_TIME_DURATION:?}"
            );
            self.status.count_reorder();
        }

        // A queue at its length limit can reject one message and accept the next.
        if is_reordered || error.kind() == ErrorKind::Refused {
            self.one_at_a_time_until = Some(Instant::now() + ONE_AT_A_TIME_DURATION);
        }
        Err(error)
    }
}

/// Returns the reason why `message` can never be published, if there is one.
fn find_publish_error(publisher: &dyn Publisher, message: &Message) -> Option<Error> {
    if message.is_past_deadline() {
        return Some(Error::new(
            ErrorKind::Timeout,
            "the message's deadline passed before it could be sent",
        ));
    }
    if message.is_expired() {
        return Some(Error::new(
            ErrorKind::Undeliverable,
            "the message expired before it could be forwarded",
        ));
    }
    publisher.validate_message(message).err()
}
