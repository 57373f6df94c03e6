//! The subscribe, receive, acknowledge and reconnect loop.
//!
//! A [`SubscriptionDriver`] decides when to subscribe, and logs each outage once. It passes each
//! subscription to a [`Subscriber`] as an [`ActiveSubscription`], which applies the timeouts. The
//! subscriber decides how many deliveries to receive and when to acknowledge them.

use std::sync::Arc;
use std::time::Duration;

use lina_core::transport::{Ack, Delivery, Subscription, Tag};
use lina_core::{Destination, Error, ErrorKind, Result};
use tokio::time::{Interval, MissedTickBehavior, interval_at, sleep};
use tokio_util::sync::CancellationToken;

use crate::retry::RetryLoop;
use crate::runtime::deadline_after;

/// How often a subscriber must call [`ActiveSubscription::renew_leases`].
pub(crate) const RENEW_INTERVAL: Duration = Duration::from_secs(1);

/// Returns a timer that ticks every [`RENEW_INTERVAL`], starting one interval from now.
pub(crate) fn start_renew_timer() -> Interval {
    let mut timer = interval_at(deadline_after(RENEW_INTERVAL), RENEW_INTERVAL);
    timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
    timer
}

/// The node or the set of nodes that a subscription reads from.
pub(crate) trait Endpoint: Send + Sync {
    /// Runs one `call` to the broker, and fails with `Unreachable` if it times out.
    fn run_call<T>(
        &self,
        call: impl Future<Output = Result<T>> + Send,
    ) -> impl Future<Output = Result<T>> + Send;

    /// Returns the time to wait before subscribing again, given the backoff's `delay`.
    fn adjust_retry_delay(&self, delay: Duration) -> Duration;
}

/// Opens and serves the subscriptions of a [`SubscriptionDriver`].
pub(crate) trait Subscriber: Send {
    type Endpoint: Endpoint;

    /// Opens the next subscription. `None` ends the driver. The driver cancels this future when
    /// its stop token is cancelled.
    fn subscribe(&mut self) -> impl Future<Output = Result<Option<Box<dyn Subscription>>>> + Send;

    /// Receives and acknowledges until `subscription` fails or is closed. After `Ok`, the driver
    /// subscribes again without a delay.
    ///
    /// The driver never cancels this future, so that it can send its last acks. It must therefore
    /// return by itself after the stop token is cancelled.
    fn serve_subscription(
        &mut self,
        subscription: ActiveSubscription<'_, Self::Endpoint>,
    ) -> impl Future<Output = Result<()>> + Send;

    /// Handles an `error` from either of the other methods. It is not called once the stop token
    /// is cancelled.
    fn handle_error(&mut self, error: &Error) -> ErrorAction;
}

/// What a [`SubscriptionDriver`] does after an error.
pub(crate) enum ErrorAction {
    /// Subscribe again after a backoff.
    Retry,
    /// Return the error.
    Fail,
}

/// Keeps a [`Subscriber`] subscribed to one queue.
pub(crate) struct SubscriptionDriver<E> {
    endpoint: Arc<E>,
    retry: RetryLoop,
}

impl<E: Endpoint> SubscriptionDriver<E> {
    /// `activity` identifies the subscriber in log lines, and in the gauge `lina_stalled`.
    pub(crate) fn new(endpoint: Arc<E>, activity: &'static str, queue: Destination) -> Self {
        Self { endpoint, retry: RetryLoop::new(activity, queue) }
    }

    /// Subscribes repeatedly until `stop_token` is cancelled or `subscriber` ends the loop. If a
    /// subscription is open when `stop_token` is cancelled, this returns the result of serving it.
    pub(crate) async fn run(
        mut self,
        subscriber: &mut impl Subscriber<Endpoint = E>,
        stop_token: &CancellationToken,
    ) -> Result<()> {
        loop {
            let result = match stop_token.run_until_cancelled(subscriber.subscribe()).await {
                None | Some(Ok(None)) => return Ok(()),
                Some(Ok(Some(inner))) => {
                    let subscription = ActiveSubscription { inner, driver: &mut self };
                    subscriber.serve_subscription(subscription).await
                }
                Some(Err(error)) => Err(error),
            };
            if stop_token.is_cancelled() {
                return result;
            }

            let Err(error) = result else { continue };
            if let ErrorAction::Fail = subscriber.handle_error(&error) {
                return Err(error);
            }
            let delay = self.retry.record_failure(&error);
            stop_token.run_until_cancelled(sleep(self.endpoint.adjust_retry_delay(delay))).await;
        }
    }
}

/// An open subscription. Every call to the broker except `receive` has the endpoint's timeout.
pub(crate) struct ActiveSubscription<'a, E> {
    inner: Box<dyn Subscription>,
    driver: &'a mut SubscriptionDriver<E>,
}

impl<E: Endpoint> ActiveSubscription<'_, E> {
    /// Returns the subscription, for the methods that do no I/O.
    pub(crate) fn inner(&mut self) -> &mut dyn Subscription {
        &mut *self.inner
    }

    /// Waits for between 1 and `max_count` deliveries. It is cancel safe.
    pub(crate) async fn receive(&mut self, max_count: usize) -> Result<Vec<Delivery>> {
        let deliveries = self.inner.receive(max_count).await?;
        if deliveries.is_empty() {
            return Err(Error::new(ErrorKind::Unreachable, "the broker ended the subscription"));
        }
        Ok(deliveries)
    }

    pub(crate) async fn send_acks(&mut self, acks: &[Ack]) -> Result<()> {
        self.driver.endpoint.run_call(self.inner.ack(acks)).await
    }

    /// Extends the leases of `unacked_tags`. Only a successful renewal ends an outage, so the
    /// backoff keeps growing while each new subscription fails immediately.
    pub(crate) async fn renew_leases(&mut self, unacked_tags: &[Tag]) -> Result<()> {
        self.driver.endpoint.run_call(self.inner.renew_leases(unacked_tags)).await?;
        self.driver.retry.record_success();
        Ok(())
    }

    /// Notifies the adapter that `receive` will not be called again.
    pub(crate) async fn stop_receiving(&mut self) -> Result<()> {
        self.driver.endpoint.run_call(self.inner.stop_receiving()).await
    }

    /// Ends the subscription once the broker has processed all acks.
    pub(crate) async fn close(self) -> Result<()> {
        self.driver.endpoint.run_call(self.inner.close()).await
    }
}
