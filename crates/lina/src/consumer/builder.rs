//! The methods that configure a [`Consumer`].

use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, TryFutureExt};
use lina_core::Message;

use super::dispatch::AckSettings;
use super::{Consumer, FailureKind, Middleware, Next};

impl Consumer {
    /// Sets how many handlers run concurrently, up to 1,000. Messages with the same key still run
    /// one at a time and in order. With the default of 1, the whole queue runs in order.
    pub fn concurrency(mut self, handler_count: usize) -> Self {
        self.options.concurrency = handler_count;
        self.has_explicit_concurrency = true;
        self
    }

    /// Keeps the [order of messages](Self::concurrency) across all processes that consume the queue
    /// with this setting. One process is active and the others are on standby, unless the broker
    /// can assign each key to one consumer.
    pub fn ordered(mut self) -> Self {
        self.options.is_ordered = true;
        self
    }

    /// Sets how many times a message is tried before it is dead-lettered. The default is 5.
    pub fn attempts(mut self, max_attempts: u32) -> Self {
        self.options.retry.max_attempts = max_attempts;
        self
    }

    /// Sets the delay before a retry. It starts at `initial_delay`, and doubles after each failure
    /// up to `max_delay`. Only the failed message's key is delayed. The defaults are 200 ms and 30 s.
    pub fn backoff(mut self, initial_delay: Duration, max_delay: Duration) -> Self {
        self.options.retry.initial_backoff = initial_delay;
        self.options.retry.max_backoff = max_delay.max(initial_delay);
        self
    }

    /// Cancels a handler that runs longer than `timeout`, and counts that as a failure. By default
    /// there is no timeout.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.handler_timeout = Some(timeout);
        self
    }

    /// Retries a failing message indefinitely instead of dead-lettering it, so that no later message
    /// with its key is handled first. Expired messages are still dead-lettered.
    pub fn block_key_on_failure(mut self) -> Self {
        self.options.retry.blocks_key = true;
        self
    }

    /// Sets the maximum number of unacknowledged messages. The default is 1,024, or twice the
    /// concurrency times the batch size if that is larger. Lower it to distribute slow work evenly
    /// between consumers, or for very large messages.
    pub fn prefetch(mut self, message_count: usize) -> Self {
        self.requested_prefetch = Some(message_count);
        self
    }

    /// Sends acks once `count` messages are finished, or `interval` after the first of them. The
    /// defaults are a quarter of the prefetch and 10 ms. With the defaults, a batch that finishes
    /// before an earlier one may wait longer.
    pub fn ack_every(mut self, count: usize, interval: Duration) -> Self {
        self.options.ack = AckSettings { threshold: Some(count), interval };
        self
    }

    /// Sets how long a [pause](crate::Failure::unavailable) lasts before the prefetched messages
    /// return to the queue. The default is 60 s. An ordered consumer never returns them.
    pub fn release_after(mut self, pause_duration: Duration) -> Self {
        self.options.release_after = pause_duration;
        self
    }

    /// Wraps the handler in `middleware`. The first middleware added is the outermost.
    pub fn wrap(mut self, middleware: impl Middleware) -> Self {
        self.layers.push(Arc::new(middleware));
        self
    }

    /// Calls `get_kind` to set the kind of each failure that has an `E` in its source chain. `None`
    /// keeps the default kind. This adds [middleware](Self::wrap), so it requires a handler.
    ///
    /// ```
    /// # fn example(lina: lina::Lina) -> lina::Consumer {
    /// use lina::FailureKind;
    ///
    /// #[derive(Debug, thiserror::Error)]
    /// enum PaymentError {
    ///     #[error("the card was declined")]
    ///     Declined,
    ///     #[error("the gateway is down")]
    ///     GatewayDown,
    /// }
    ///
    /// lina.consumer("orders").classify(|error: &PaymentError| match error {
    ///     PaymentError::Declined => FailureKind::Permanent,
    ///     PaymentError::GatewayDown => FailureKind::Unavailable,
    /// })
    /// # }
    /// ```
    pub fn classify<E, K>(self, get_kind: impl Fn(&E) -> K + Clone + Send + Sync + 'static) -> Self
    where
        E: std::error::Error + 'static,
        K: Into<Option<FailureKind>>,
    {
        self.wrap(move |message: Message, next: Next| {
            next.run(message).map_err(move |mut failure| {
                if let Some(kind) = failure.cause().and_then(|error| get_kind(error).into()) {
                    failure.kind = kind;
                }
                failure
            })
        })
    }

    /// Stops the consumer when `signal` completes, as [`Lina::shutdown`](crate::Lina::shutdown)
    /// does: running handlers finish, their acks are sent, and the other messages return to the
    /// queue.
    pub fn until(mut self, signal: impl Future<Output = ()> + Send + 'static) -> Self {
        self.stop_signal = Some(signal.boxed());
        self
    }

    /// Stops the consumer once it has had no messages for `idle_timeout`. The consumer fails if the
    /// broker is unreachable for that long.
    pub fn until_idle(mut self, idle_timeout: Duration) -> Self {
        self.options.idle_timeout = Some(idle_timeout);
        self
    }

    /// Stops the consumer after it has handled `message_count` messages. It receives no more
    /// messages than it needs for that.
    pub fn limit(mut self, message_count: u64) -> Self {
        self.options.max_message_count = message_count;
        self
    }

    /// Sets how long running handlers may take to finish when the consumer stops. The default is
    /// 30 s.
    pub fn grace(mut self, grace_period: Duration) -> Self {
        self.options.grace_period = grace_period;
        self
    }
}
