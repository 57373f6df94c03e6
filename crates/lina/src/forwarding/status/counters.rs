//! The message counts of forwarding to one queue.

use lina_core::Error;

use crate::forwarding::Backlog;

#[derive(Default)]
pub(super) struct Counters {
    pub(super) forwarded_count: u64,
    pub(super) parked_count: u64,
    pub(super) damaged_count: u64,
    /// The number of times that the broker rejected a message and stored a later one.
    pub(super) reorder_count: u64,
}

impl Counters {
    /// The caller overrides `dropped`, `is_spooled` and `has_stopped` where they differ.
    pub(super) fn to_backlog(
        &self,
        queue: String,
        waiting_count: u64,
        last_error: Option<Error>,
    ) -> Backlog {
        Backlog {
            queue,
            waiting: waiting_count,
            forwarded: self.forwarded_count,
            parked: self.parked_count,
            damaged: self.damaged_count,
            dropped: 0,
            reorder_count: self.reorder_count,
            is_spooled: true,
            has_stopped: false,
            last_error,
        }
    }
}
