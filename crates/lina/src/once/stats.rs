//! The counters of a `once` consumer.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The live counters of a `once` consumer, from [`Once::counts`](super::Once::counts). Clones share
/// the counters.
#[derive(Clone, Debug, Default)]
pub struct OnceStats(Arc<Counters>);

#[derive(Debug, Default)]
struct Counters {
    handled: AtomicU64,
    duplicates: AtomicU64,
    transactions: AtomicU64,
}

impl OnceStats {
    /// Returns the number of messages whose effects were committed.
    pub fn handled(&self) -> u64 {
        self.0.handled.load(Relaxed)
    }

    /// Returns the number of messages that were skipped because their ids were in the inbox.
    pub fn duplicates(&self) -> u64 {
        self.0.duplicates.load(Relaxed)
    }

    /// Returns the number of committed transactions.
    pub fn transactions(&self) -> u64 {
        self.0.transactions.load(Relaxed)
    }

    pub(super) fn record_commit(&self, handled_count: usize, duplicate_count: usize) {
        self.0.handled.fetch_add(handled_count as u64, Relaxed);
        self.0.duplicates.fetch_add(duplicate_count as u64, Relaxed);
        self.0.transactions.fetch_add(1, Relaxed);
    }
}
