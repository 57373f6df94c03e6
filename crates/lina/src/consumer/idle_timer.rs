//! Detects that a consumer has had no messages for its idle timeout.

use std::time::Duration;

use tokio::time::Instant;

use crate::runtime::deadline_after;

pub(super) struct IdleTimer {
    /// `None` if the consumer never stops when idle, and after the timer has expired.
    timeout: Option<Duration>,
    /// `None` while the consumer is busy.
    deadline: Option<Instant>,
    is_extended: bool,
}

impl IdleTimer {
    pub(super) fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, deadline: None, is_extended: false }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub(super) fn is_extended(&self) -> bool {
        self.is_extended
    }

    /// Records that the consumer is busy. The next idle period starts the timeout again.
    pub(super) fn record_activity(&mut self) {
        self.deadline = None;
    }

    /// Records that the consumer is idle. Returns true once, when the timeout has elapsed.
    pub(super) fn check_expiry(&mut self, now: Instant) -> bool {
        let Some(timeout) = self.timeout else { return false };
        let deadline = *self.deadline.get_or_insert_with(|| deadline_after(timeout));
        let has_expired = deadline <= now;
        if has_expired {
            self.timeout = None;
            self.deadline = None;
        }
        has_expired
    }

    /// Restarts an expired timer with `timeout`.
    pub(super) fn extend(&mut self, timeout: Duration) {
        self.timeout = Some(timeout);
        self.deadline = Some(deadline_after(timeout));
        self.is_extended = true;
    }
}
