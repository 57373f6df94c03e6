//! Failover between the addresses of one node.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use lina_core::transport::Transport;
use lina_core::{Error, ErrorKind, Result};
use tokio_util::sync::CancellationToken;

use super::timeout::CallTimeout;

/// The interval between attempts on one address while a backup may be becoming active.
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
const PRIMARY_INDEX: usize = 0;

/// Selects the address that serves each call.
pub(super) struct Failover {
    /// The primary, then its backups. Never empty.
    transports: Vec<Arc<dyn Transport>>,
    /// The index of the transport that responded most recently.
    active_index: AtomicUsize,
    pub(super) timeout: CallTimeout,
}

#[derive(Clone, Copy)]
enum Attempt {
    First,
    Retry,
}

impl Failover {
    pub(super) fn new(transports: Vec<Arc<dyn Transport>>, timeout: CallTimeout) -> Self {
        Self { transports, active_index: AtomicUsize::new(PRIMARY_INDEX), timeout }
    }

    pub(super) fn active_transport(&self) -> &dyn Transport {
        &*self.transports[self.active_index.load(Ordering::Relaxed)]
    }

    /// Limits `delay` to [`RETRY_INTERVAL`] if there is a backup.
    pub(super) fn cap_retry_delay(&self, delay: Duration) -> Duration {
        if self.transports.len() > 1 { delay.min(RETRY_INTERVAL) } else { delay }
    }

    /// Runs `call` on the active address. If that fails or is slow, it runs `call` on all addresses
    /// concurrently, so that an unresponsive address delays no other.
    ///
    /// It fails once every address has failed. `call` must be safe to cancel.
    pub(super) async fn run_call<'a, T, F>(
        &'a self,
        call: impl Fn(&'a dyn Transport) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let address_count = self.transports.len();
        if address_count == 1 {
            return self.timeout.run_call(call(&*self.transports[PRIMARY_INDEX])).await;
        }

        let active_index = self.active_index.load(Ordering::Relaxed);
        let standby_delay = self.get_standby_delay();
        let first_failure = &CancellationToken::new();
        let call = &call;
        let run_attempt = |index: usize, attempt: Attempt| async move {
            match attempt {
                Attempt::First if index == active_index => {}
                Attempt::First => {
                    let _ = tokio::time::timeout(standby_delay, first_failure.cancelled()).await;
                }
                Attempt::Retry => tokio::time::sleep(RETRY_INTERVAL).await,
            }
            (index, self.timeout.run_call(call(&*self.transports[index])).await)
        };

        let mut attempts: FuturesUnordered<_> =
            (0..address_count).map(|index| run_attempt(index, Attempt::First)).collect();
        let mut errors: Vec<Option<Error>> = vec![None; address_count];
        while let Some((index, result)) = attempts.next().await {
            let error = match result {
                // A rejection by the primary is final. A rejection by a backup may only mean that
                // the backup is misconfigured.
                Err(error) if is_unreachable(&error) || index != PRIMARY_INDEX => error,
                response => {
                    self.active_index.store(index, Ordering::Relaxed);
                    self.timeout.mark_responsive();
                    return response;
                }
            };

            first_failure.cancel();
            let is_retryable = is_unreachable(&error);
            errors[index] = Some(error);
            if errors.iter().all(Option::is_some) {
                break;
            }
            if is_retryable {
                attempts.push(run_attempt(index, Attempt::Retry));
            }
        }
        Err(combine_errors(errors.into_iter().flatten()))
    }

    /// Returns how long a call waits for the active address before it also tries the others.
    fn get_standby_delay(&self) -> Duration {
        if self.timeout.is_unresponsive() { RETRY_INTERVAL } else { self.timeout.duration() / 3 }
    }
}

fn is_unreachable(error: &Error) -> bool {
    error.kind() == ErrorKind::Unreachable
}

/// Returns the first rejection, or else one `Unreachable` error with the cause for each address.
fn combine_errors(errors: impl Iterator<Item = Error>) -> Error {
    let mut causes = Vec::new();
    for error in errors {
        if !is_unreachable(&error) {
            return error;
        }
        causes.push(error.to_string());
    }
    Error::new(ErrorKind::Unreachable, causes.join("; "))
}
