//! Retries an operation while another process has locked the same dead letters or parked messages.

use std::time::Duration;

use lina_core::{ErrorKind, Result};
use tokio::time::Instant;

use crate::runtime::{RuntimeHandle, deadline_after};

const LOCK_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(200);

/// Repeats `operation` while it fails with [`ErrorKind::Locked`], for up to [`LOCK_TIMEOUT`].
pub(super) async fn retry_while_locked<T, Fut: Future<Output = Result<T>>>(
    runtime: RuntimeHandle,
    mut operation: impl FnMut() -> Fut,
) -> Result<T> {
    let deadline = deadline_after(LOCK_TIMEOUT);
    loop {
        match operation().await {
            Err(error) if error.kind() == ErrorKind::Locked && Instant::now() < deadline => {}
            result => return result,
        }
        // Two callers can each make the other fail. A random delay prevents that from repeating.
        let retry_at = deadline_after(MAX_RETRY_DELAY.mul_f64(rand::random()));
        runtime.timeout_at(retry_at, std::future::pending::<()>()).await;
    }
}
