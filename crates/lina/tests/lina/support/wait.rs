//! Timeouts, and polling for conditions.

use std::time::{Duration, Instant};

pub use lina_testbed::WAIT_TIMEOUT;

/// How long a test waits to show that an event does not occur. Also serves as a short timeout.
pub const SETTLE_DELAY: Duration = Duration::from_millis(300);

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Awaits `future`. Panics if it does not complete within `WAIT_TIMEOUT`.
pub async fn with_timeout<T>(future: impl Future<Output = T>) -> T {
    let timeout = WAIT_TIMEOUT;
    match tokio::time::timeout(timeout, future).await {
        Ok(output) => output,
        Err(_) => panic!("future did not complete within {timeout:?}"),
    }
}

/// Polls `condition` until it returns true. Panics with `description` after `WAIT_TIMEOUT`.
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while !condition().await {
        assert!(Instant::now() < deadline, "timed out waiting until {description}");
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Completes when `condition` returns true, or after `WAIT_TIMEOUT`. Intended for `Consumer::until`.
///
/// A timeout does not panic: the consumer stops, and the test's assertions report the failure.
pub async fn create_stop_signal(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while !condition() && Instant::now() < deadline {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
