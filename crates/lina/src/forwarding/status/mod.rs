//! The state of forwarding to one queue, which forwarders update and senders wait on.
//!
//! Each submodule holds one part of that state, with no locking or I/O. [`ForwardingStatus`] adds the lock,
//! the notifications and the metrics.

mod counters;
mod health;
mod overflow;
mod settlement;

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use lina_core::{Error, ErrorKind, Id, Result};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Backlog;
use crate::storage::SpoolKey;
use crate::telemetry::metrics::ForwarderMetrics;
use counters::Counters;
use health::Health;
use overflow::OverflowState;
use settlement::SettlementLog;
pub(super) use settlement::SettlementSnapshot;

/// The maximum number of failures that are retained for receipts.
const MAX_RETAINED_FAILURES: usize = 16_384;

#[derive(Default)]
pub(crate) struct ForwardingStatus {
    parts: Mutex<StatusParts>,
    /// Notified when messages are settled, an overflow spool comes into use, or forwarding ends.
    pub(crate) changed: Notify,
    /// Set if this is the status of one node of a ring.
    parent: Option<Parent>,
    metrics: Option<ForwarderMetrics>,
}

#[derive(Default)]
struct StatusParts {
    counters: Counters,
    settlements: SettlementLog,
    health: Health,
    overflow: OverflowState,
}

struct Parent {
    ring_status: Arc<ForwardingStatus>,
    router_wakeup: Arc<Notify>,
}

impl ForwardingStatus {
    /// Creates a status that also updates the counter metrics of the spool `key`.
    pub(crate) fn with_metrics(key: &SpoolKey) -> Arc<Self> {
        Arc::new(Self { metrics: Some(ForwarderMetrics::new(key.to_labels())), ..Self::default() })
    }

    /// Creates the status of one node of a ring. Settlements and errors notify `router_wakeup`.
    pub(super) fn for_ring_node(ring_status: &Arc<Self>, router_wakeup: &Arc<Notify>) -> Arc<Self> {
        let parent =
            Parent { ring_status: ring_status.clone(), router_wakeup: router_wakeup.clone() };
        Arc::new(Self { parent: Some(parent), ..Self::default() })
    }

    /// Returns the counters and the last error, with `waiting_count` as [`Backlog::waiting`].
    pub(crate) fn to_backlog(&self, queue: String, waiting_count: u64) -> Backlog {
        let parts = self.parts.lock();
        parts.counters.to_backlog(queue, waiting_count, parts.health.last_error.clone())
    }

    fn notify_changed(&self) {
        self.changed.notify_waiters();
        self.wake_router();
    }

    fn wake_router(&self) {
        if let Some(parent) = &self.parent {
            parent.router_wakeup.notify_one();
        }
    }
}

/// Counters.
impl ForwardingStatus {
    pub(super) fn count_forwarded(&self, count: u64) {
        if let Some(metrics) = &self.metrics {
            metrics.forwarded.increment(count);
        }
        self.parts.lock().counters.forwarded_count += count;
    }

    pub(super) fn count_parked(&self, count: u64) {
        if let Some(metrics) = &self.metrics {
            metrics.parked.increment(count);
        }
        self.parts.lock().counters.parked_count += count;
    }

    pub(super) fn count_damaged(&self, count: u64) {
        if let Some(metrics) = &self.metrics {
            metrics.damaged.increment(count);
        }
        self.parts.lock().counters.damaged_count += count;
    }

    /// Counts a reordering by the broker. For a node of a ring, it is counted in the ring's status.
    pub(super) fn count_reorder(&self) {
        let status = self.parent.as_ref().map_or(self, |parent| &parent.ring_status);
        status.parts.lock().counters.reorder_count += 1;
    }
}

/// Settlement, by the sequence numbers of the sender's own slot or buffer.
impl ForwardingStatus {
    /// Every message with a lower sequence number is settled.
    pub(crate) fn settled_end(&self) -> u64 {
        self.parts.lock().settlements.settled_end()
    }

    pub(super) fn get_settlement_snapshot(&self) -> SettlementSnapshot {
        self.parts.lock().settlements.to_snapshot()
    }

    /// Marks every message below `end_seq` as settled. Record their failures first.
    pub(crate) fn advance_settled_end(&self, end_seq: u64) {
        self.parts.lock().settlements.advance(end_seq);
        self.notify_changed();
    }

    /// Records that the messages in `seqs` were not forwarded.
    pub(super) fn record_failure(&self, seqs: Range<u64>, error: &Error) {
        self.parts.lock().settlements.record_failure(seqs, error.clone());
    }

    /// Returns `Ok` if the settled message `seq` was forwarded.
    pub(crate) fn get_outcome(&self, seq: u64) -> Result<()> {
        self.parts.lock().settlements.get_outcome(seq)
    }

    /// Waits until every message below `end_seq` is settled. Fails if forwarding ends first.
    pub(crate) async fn wait_settled(&self, end_seq: u64) -> Result<()> {
        loop {
            let changed = self.changed.notified();
            if let Some(result) = self.parts.lock().settlements.check_settled(end_seq) {
                return result;
            }
            changed.await;
        }
    }

    /// Records that forwarding has ended, so no further message will be settled.
    pub(crate) fn close(&self) {
        self.parts.lock().settlements.close();
        self.notify_changed();
    }

    #[cfg(feature = "once")]
    pub(crate) fn is_closed(&self) -> bool {
        self.parts.lock().settlements.is_closed()
    }
}

/// Health.
impl ForwardingStatus {
    /// The error that currently blocks forwarding, if any.
    pub(crate) fn last_error(&self) -> Option<Error> {
        self.parts.lock().health.last_error.clone()
    }

    pub(super) fn set_last_error(&self, error: Option<&Error>) {
        self.parts.lock().health.last_error = error.cloned();
        if error.is_some() {
            self.wake_router();
        }
    }

    /// Creates an error from `kind` and `description`, and appends the last error as its cause.
    pub(crate) fn create_error_with_cause(
        &self,
        kind: ErrorKind,
        description: impl Display,
    ) -> Error {
        match self.last_error() {
            Some(cause) => Error::new(kind, format_args!("{description}: {cause}")),
            None => Error::new(kind, description),
        }
    }

    pub(super) fn set_has_healthy_node(&self, has_healthy_node: bool) {
        self.parts.lock().health.has_healthy_node = has_healthy_node;
    }

    /// Returns true if forwarding fails on every node.
    #[cfg(feature = "once")]
    pub(crate) fn is_blocked(&self) -> bool {
        self.parts.lock().health.is_blocked()
    }

    pub(super) fn mark_node_recovered(&self) {
        self.parts.lock().health.has_recovered_node = true;
    }

    /// Returns true if a node whose messages are being deferred accepts connections again.
    #[cfg(feature = "once")]
    pub(crate) fn has_recovered_node(&self) -> bool {
        self.parts.lock().health.has_recovered_node
    }
}

/// Overflow spools.
impl ForwardingStatus {
    /// Returns true if a settled message may still be waiting in an overflow spool.
    pub(crate) fn uses_overflow(&self) -> bool {
        self.parts.lock().overflow.is_in_use
    }

    pub(crate) fn mark_overflow_in_use(&self) {
        self.parts.lock().overflow.is_in_use = true;
        self.changed.notify_waiters();
    }

    /// Records that the message `id` was parked in a slot other than the sender's own.
    pub(super) fn record_overflow_failure(&self, id: Id, error: &Error) {
        self.parts.lock().overflow.record_failure(id, error.clone());
    }

    /// Fails if the message `id` was parked after it moved to an overflow spool.
    pub(crate) fn get_overflow_outcome(&self, id: &Id) -> Result<()> {
        self.parts.lock().overflow.get_outcome(id)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn wait_settled_completes_on_advance_and_fails_on_close() {
        let status = ForwardingStatus::default();
        let mut first_wait = Box::pin(status.wait_settled(2));
        let mut second_wait = Box::pin(status.wait_settled(3));
        assert!((&mut first_wait).now_or_never().is_none());

        status.advance_settled_end(2);
        assert!(first_wait.now_or_never().unwrap().is_ok());
        assert!((&mut second_wait).now_or_never().is_none());

        status.close();
        assert_eq!(second_wait.now_or_never().unwrap().unwrap_err().kind(), ErrorKind::Closed);
    }

    #[test]
    fn backlog_reports_counters_and_last_error() {
        let status = ForwardingStatus::default();
        status.count_forwarded(3);
        status.count_forwarded(4);
        status.count_parked(2);
        status.count_damaged(1);
        status.set_last_error(Some(&Error::invalid("wrong password")));

        let backlog = status.to_backlog("orders".into(), 5);
        let counts = [backlog.waiting, backlog.forwarded, backlog.parked, backlog.damaged];
        assert_eq!(counts, [5, 7, 2, 1]);
        assert_eq!(backlog.last_error.unwrap().kind(), ErrorKind::Invalid);
    }

    #[test]
    fn node_status_counts_reorders_in_ring_status() {
        let ring_status = Arc::default();
        ForwardingStatus::for_ring_node(&ring_status, &Arc::default()).count_reorder();
        assert_eq!(ring_status.to_backlog("orders".into(), 0).reorder_count, 1);
    }

    #[test]
    fn node_status_wakes_router_on_settlement_and_error() {
        let wakeup = Arc::new(Notify::new());
        let status = ForwardingStatus::for_ring_node(&Arc::default(), &wakeup);
        let take_wakeup = || wakeup.notified().now_or_never().is_some();

        status.set_last_error(None);
        assert!(!take_wakeup());
        status.set_last_error(Some(&Error::invalid("wrong password")));
        assert!(take_wakeup());
        status.advance_settled_end(1);
        assert!(take_wakeup());
    }
}
