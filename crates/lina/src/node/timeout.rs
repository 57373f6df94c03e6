//! The timeout on calls to a node.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use lina_core::{Error, ErrorKind, Result};

/// Limits the duration of each call to one node, and records whether a call has timed out.
pub(super) struct CallTimeout {
    node_name: String,
    duration: Duration,
    /// True if a call has timed out since the active address last responded.
    is_unresponsive: AtomicBool,
}

impl CallTimeout {
    pub(super) fn new(node_name: String, duration: Duration) -> Self {
        Self { node_name, duration, is_unresponsive: AtomicBool::new(false) }
    }

    pub(super) fn duration(&self) -> Duration {
        self.duration
    }

    pub(super) fn is_unresponsive(&self) -> bool {
        self.is_unresponsive.load(Ordering::Relaxed)
    }

    /// Runs `call`. If it times out, the node is marked as unresponsive.
    pub(super) async fn run_call<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let result = tokio::time::timeout(self.duration, call).await;
        result.unwrap_or_else(|_| Err(self.mark_unresponsive(self.duration)))
    }

    /// Records that a call has had no response for `elapsed`, and returns the error for that call.
    pub(super) fn mark_unresponsive(&self, elapsed: Duration) -> Error {
        self.is_unresponsive.store(true, Ordering::Relaxed);
        timeout_error(&self.node_name, elapsed)
    }

    pub(super) fn mark_responsive(&self) {
        self.is_unresponsive.store(false, Ordering::Relaxed);
    }
}

/// Returns the error for a call to the node or target `name` that has timed out after `elapsed`.
pub(crate) fn timeout_error(name: &str, elapsed: Duration) -> Error {
    Error::new(ErrorKind::Unreachable, format_args!("{name} has not responded for {elapsed:.1?}"))
}
