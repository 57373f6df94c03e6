//! Timeouts, and waiting for conditions.

use std::time::{Duration, Instant};

/// The maximum wait for an event that must occur.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(120);
/// How long a check waits to conclude that an event does not occur.
pub(crate) const QUIET_PERIOD: Duration = Duration::from_millis(300);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Awaits `future`, and panics after [`TIMEOUT`].
pub(crate) async fn with_timeout<T>(future: impl Future<Output = T>) -> T {
    let result = tokio::time::timeout(TIMEOUT, future).await;
    result.unwrap_or_else(|_| panic!("the operation timed out after {TIMEOUT:?}"))
}

/// Polls `condition` until it is true, and panics with `description` after [`TIMEOUT`].
pub(crate) async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition().await {
        assert!(
            Instant::now() < deadline,
            "timed out after {TIMEOUT:?} waiting until {description}"
        );
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Resolves when `condition` is true or after [`TIMEOUT`], as a stop signal for a consumer. It does
/// not panic, so that the assertion after the consumer reports the failure.
pub(crate) async fn stop_signal_when(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() && Instant::now() < deadline {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
