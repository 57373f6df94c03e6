//! Adapts the number of messages per transaction to handler latency and to conflicts.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The target handler time per transaction. It is short so that locks are released quickly, and so
/// that slow messages are distributed among workers.
const TARGET_HANDLER_TIME: Duration = Duration::from_millis(30);
/// The target grows with database latency, up to this limit. A transaction also starts no further
/// message after this time.
pub(super) const MAX_HANDLER_TIME: Duration = Duration::from_millis(500);
/// After a conflict, the maximum batch size doubles at this interval.
const RECOVERY_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct BatchSizer {
    /// The current batch size, which the consumer reads when it forms a batch.
    pub(super) batch_size: Arc<AtomicUsize>,
    conflict_limit: Mutex<ConflictLimit>,
}

/// The upper bound that recent conflicts impose on the batch size.
struct ConflictLimit {
    max_size: usize,
    updated_at: Instant,
}

impl BatchSizer {
    pub(super) fn new(initial_size: usize, now: Instant) -> Self {
        Self {
            batch_size: Arc::new(initial_size.into()),
            conflict_limit: Mutex::new(ConflictLimit { max_size: usize::MAX, updated_at: now }),
        }
    }

    /// Sets the batch size to `estimated_size`, or to the conflict limit if that is lower.
    pub(super) fn record_commit(&self, estimated_size: usize, now: Instant) {
        let mut limit = self.conflict_limit.lock();
        if now.saturating_duration_since(limit.updated_at) >= RECOVERY_INTERVAL {
            limit.max_size = limit.max_size.saturating_mul(2);
            limit.updated_at = now;
        }
        self.batch_size.store(estimated_size.min(limit.max_size), Relaxed);
    }

    /// Limits the batch size to a quarter of `message_count`, the size of the failed batch.
    pub(super) fn record_conflict(&self, message_count: usize, now: Instant) {
        if message_count > 1 {
            let mut limit = self.conflict_limit.lock();
            limit.max_size = (message_count / 4).clamp(1, limit.max_size);
            limit.updated_at = now;
            self.batch_size.fetch_min(limit.max_size, Relaxed);
        }
    }
}

/// Returns the batch size that meets the target handler time. The inputs describe one transaction:
/// its `message_count` messages took `handler_time`, and Lina's own statements took `overhead`.
pub(super) fn estimate_batch_size(
    message_count: usize,
    handler_time: Duration,
    overhead: Duration,
) -> usize {
    let target_time = (overhead * 4).clamp(TARGET_HANDLER_TIME, MAX_HANDLER_TIME);
    (target_time.div_duration_f64(handler_time) * message_count as f64).max(1.0) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimate_falls_with_handler_time_and_grows_with_database_latency() {
        let millis = Duration::from_millis;
        assert_eq!(estimate_batch_size(1, millis(100), millis(1)), 1);
        assert_eq!(estimate_batch_size(10, millis(1), millis(1)), 300);
        assert_eq!(estimate_batch_size(1, millis(20), millis(100)), 20);
    }

    #[test]
    fn batch_size_drops_on_conflict_and_recovers() {
        let start = Instant::now();
        let sizer = BatchSizer::new(1, start);
        sizer.record_commit(256, start);

        sizer.record_conflict(256, start);
        sizer.record_conflict(8, start);
        sizer.record_conflict(256, start);
        sizer.record_commit(256, start + RECOVERY_INTERVAL / 2);
        assert_eq!(sizer.batch_size.load(Relaxed), 2);

        for interval_count in 1..=7 {
            sizer.record_commit(256, start + RECOVERY_INTERVAL * interval_count);
        }
        assert_eq!(sizer.batch_size.load(Relaxed), 256);
    }
}
