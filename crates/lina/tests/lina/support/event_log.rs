//! A thread-safe list in which handlers record events for the test to assert on.

use std::sync::Arc;

use parking_lot::Mutex;

use super::create_stop_signal;

/// Recorded events, in order. Clones share the same entries.
pub struct EventLog<T = u64>(Arc<Mutex<Vec<T>>>);

impl<T> Clone for EventLog<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Clone> EventLog<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    /// Returns two handles to a new log: one for the test, and one to move into a handler.
    pub fn new_pair() -> (Self, Self) {
        let log = Self::new();
        (log.clone(), log)
    }

    pub fn push(&self, entry: T) {
        self.0.lock().push(entry);
    }

    pub fn entries(&self) -> Vec<T> {
        self.0.lock().clone()
    }

    pub fn len(&self) -> usize {
        self.0.lock().len()
    }

    /// Waits until the log has at least `len` entries. Returns without panicking on a timeout.
    pub async fn wait_for_len(self, len: usize) {
        create_stop_signal(move || self.len() >= len).await;
    }
}
