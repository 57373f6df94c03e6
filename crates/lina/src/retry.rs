//! Retry loops with exponential backoff, which log a repeated error only once.

use std::time::Duration;

use lina_core::{Destination, Error, ErrorKind, Result};

use crate::telemetry::metrics::GaugeGuard;

const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(20);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_BACKOFF_EXPONENT: u32 = 30;

/// Decides which results of a repeated operation to log. Use it directly in a loop that has its
/// own log messages and a fixed interval.
#[derive(Default)]
pub(crate) struct LogDeduplicator {
    last_error_kind: Option<ErrorKind>,
}

impl LogDeduplicator {
    /// Returns true if the failure should be logged: the previous attempt succeeded, or failed with
    /// a different `kind`.
    pub(crate) fn record_failure(&mut self, kind: ErrorKind) -> bool {
        self.last_error_kind.replace(kind) != Some(kind)
    }

    /// Returns true if the recovery should be logged: the previous attempt failed.
    pub(crate) fn record_success(&mut self) -> bool {
        self.last_error_kind.take().is_some()
    }
}

/// Retries one activity on one queue. It logs failures, sets the gauge `lina_stalled`, and computes
/// the retry delay.
///
/// [`Self::run`] is the whole loop for an operation that returns when it succeeds. A long-running
/// operation, such as forwarding over a connection, calls [`Self::record_success`] when it makes
/// progress, and its loop sleeps for the delay that [`Self::record_failure`] returns.
pub(crate) struct RetryLoop {
    /// The label `activity` of the gauge `lina_stalled`.
    activity: &'static str,
    queue: Destination,
    failure_count: u32,
    deduplicator: LogDeduplicator,
    stalled_gauge: Option<GaugeGuard>,
}

impl RetryLoop {
    pub(crate) fn new(activity: &'static str, queue: Destination) -> Self {
        Self {
            activity,
            queue,
            failure_count: 0,
            deduplicator: LogDeduplicator::default(),
            stalled_gauge: None,
        }
    }

    /// Records a failed attempt, and returns the delay before the next one.
    pub(crate) fn record_failure(&mut self, error: &Error) -> Duration {
        if self.deduplicator.record_failure(error.kind()) {
            let activity = self.activity;
            let queue = &self.queue;
            self.stalled_gauge = Some(GaugeGuard::for_stall(queue, activity, error.kind()));
            // docs/runbook.md quotes this line.
            tracing::warn!(%queue, "{activity} waits: {error}");
        }
        self.failure_count = self.failure_count.saturating_add(1);

        // Jitter prevents many clients from reconnecting simultaneously.
        let jitter = rand::random_range(0.5..=1.0);
        compute_backoff(INITIAL_RETRY_DELAY, MAX_RETRY_DELAY, self.failure_count).mul_f64(jitter)
    }

    /// Records a successful attempt, which resets the delay.
    pub(crate) fn record_success(&mut self) {
        if self.deduplicator.record_success() {
            self.stalled_gauge = None;
            tracing::info!(queue = %self.queue, "{} resumed", self.activity);
        }
        self.failure_count = 0;
    }

    /// Calls `operation` until it succeeds, or until `is_retryable` returns false for its error.
    pub(crate) async fn run<T, F: Future<Output = Result<T>>>(
        &mut self,
        mut operation: impl FnMut() -> F,
        is_retryable: impl Fn(&Error) -> bool,
    ) -> Result<T> {
        loop {
            match operation().await {
                Ok(output) => {
                    self.record_success();
                    return Ok(output);
                }
                Err(error) if is_retryable(&error) => {
                    tokio::time::sleep(self.record_failure(&error)).await;
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// Returns `initial_delay` after one failure, and doubles it with each further failure, up to
/// `max_delay`.
pub(crate) fn compute_backoff(
    initial_delay: Duration,
    max_delay: Duration,
    failure_count: u32,
) -> Duration {
    let exponent = failure_count.saturating_sub(1).min(MAX_BACKOFF_EXPONENT);
    initial_delay.saturating_mul(1 << exponent).min(max_delay)
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use super::*;

    fn create_retry_loop() -> RetryLoop {
        RetryLoop::new("testing", Destination::Queue("orders".into()))
    }

    #[test]
    fn backoff_doubles_up_to_max_delay() {
        let delays = [0, 1, 2, 3, 4, u32::MAX].map(|failure_count| {
            compute_backoff(Duration::from_secs(1), Duration::from_secs(5), failure_count).as_secs()
        });
        assert_eq!(delays, [1, 1, 2, 4, 5, 5]);
    }

    #[test]
    fn deduplicator_logs_only_changes_of_state() {
        let mut deduplicator = LogDeduplicator::default();
        assert!(!deduplicator.record_success());
        assert!(deduplicator.record_failure(ErrorKind::Unreachable));
        assert!(!deduplicator.record_failure(ErrorKind::Unreachable));
        assert!(deduplicator.record_failure(ErrorKind::Refused));
        assert!(deduplicator.record_success());
        assert!(!deduplicator.record_success());
        assert!(deduplicator.record_failure(ErrorKind::Refused));
    }

    #[test]
    fn retry_delay_grows_until_success() {
        let mut retry = create_retry_loop();
        let error = Error::new(ErrorKind::Unreachable, "connection refused");
        for failure_count in 1..20 {
            let max_delay = compute_backoff(INITIAL_RETRY_DELAY, MAX_RETRY_DELAY, failure_count);
            let delay = retry.record_failure(&error);
            assert!((max_delay / 2..=max_delay).contains(&delay), "{failure_count}: {delay:?}");
        }

        retry.record_success();
        assert!(retry.record_failure(&error) <= INITIAL_RETRY_DELAY);
    }

    #[tokio::test]
    async fn run_returns_first_success_or_non_retryable_error() {
        let mut retry = create_retry_loop();
        let transient_error = Error::new(ErrorKind::Unreachable, "connection refused");
        let mut results = [
            Err(transient_error.clone()),
            Ok(7),
            Err(transient_error),
            Err(Error::invalid("name")),
        ]
        .into_iter();
        let is_retryable = |error: &Error| error.kind() == ErrorKind::Unreachable;

        let first = retry.run(|| ready(results.next().unwrap()), is_retryable).await;
        assert_eq!(first.unwrap(), 7);
        let second = retry.run(|| ready(results.next().unwrap()), is_retryable).await;
        assert_eq!(second.unwrap_err().kind(), ErrorKind::Invalid);
    }
}
