//! A bounded cache of the producers or consumers that the agent has open.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use parking_lot::Mutex;

use super::ApiError;

/// Each open queue uses a spool or a broker connection.
const MAX_OPEN_QUEUES: usize = 2000;
/// A queue is closed after this long with no request and no lease.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// Replaces `IDLE_TIMEOUT` when [`MAX_OPEN_QUEUES`] are open and another queue is requested.
const IDLE_TIMEOUT_AT_LIMIT: Duration = Duration::from_secs(1);

struct Entry<T> {
    /// Each request and lease that uses the queue holds a clone.
    value: Arc<T>,
    used_at: Instant,
}

pub struct OpenQueues<T> {
    entries: Mutex<HashMap<String, Entry<T>>>,
    /// Returns false for a value that must stay open even if it is unused, such as a producer with
    /// a backlog.
    can_close: fn(&T) -> bool,
}

impl<T> OpenQueues<T> {
    pub fn new(can_close: fn(&T) -> bool) -> Self {
        Self { entries: Mutex::default(), can_close }
    }

    pub fn get(&self, queue: &str) -> Option<Arc<T>> {
        let mut entries = self.entries.lock();
        let entry = entries.get_mut(queue)?;
        entry.used_at = Instant::now();
        Some(entry.value.clone())
    }

    /// Fails if no further queue can be opened, even after closing the idle ones.
    pub fn ensure_capacity(&self) -> Result<(), ApiError> {
        if self.entries.lock().len() < MAX_OPEN_QUEUES
            || self.evict_unused(IDLE_TIMEOUT_AT_LIMIT) > 0
        {
            return Ok(());
        }
        let cause = format_args!("the limit of {MAX_OPEN_QUEUES} open queues is reached");
        Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, cause))
    }

    /// Returns the queue's value, which `open_queue` creates if there is none.
    pub fn get_or_insert(
        &self,
        queue: &str,
        open_queue: impl FnOnce() -> Result<T, ApiError>,
    ) -> Result<Arc<T>, ApiError> {
        let mut entries = self.entries.lock();
        if let Some(entry) = entries.get(queue) {
            return Ok(entry.value.clone());
        }
        let value = Arc::new(open_queue()?);
        entries.insert(queue.into(), Entry { value: value.clone(), used_at: Instant::now() });
        Ok(value)
    }

    pub fn remove(&self, value: &Arc<T>) {
        self.entries.lock().retain(|_, entry| !Arc::ptr_eq(&entry.value, value));
    }

    /// Calls `read_entry` with each queue name and value. It does not reset the idle timers.
    pub fn map_entries<R>(&self, read_entry: impl Fn(&str, &T) -> R) -> Vec<R> {
        self.entries.lock().iter().map(|(queue, entry)| read_entry(queue, &entry.value)).collect()
    }

    pub fn has_any(&self, predicate: impl Fn(&T) -> bool) -> bool {
        self.entries.lock().values().any(|entry| predicate(&entry.value))
    }

    pub fn evict_idle(&self) {
        self.evict_unused(IDLE_TIMEOUT);
    }

    /// Drops the values that have been unused for `idle_timeout`, and returns their count.
    fn evict_unused(&self, idle_timeout: Duration) -> usize {
        let is_idle = |_: &String, entry: &mut Entry<T>| match Arc::get_mut(&mut entry.value) {
            Some(value) => entry.used_at.elapsed() >= idle_timeout && (self.can_close)(value),
            // A request or lease holds a clone.
            None => {
                entry.used_at = Instant::now();
                false
            }
        };
        self.entries.lock().extract_if(is_idle).count()
    }

    pub fn clear(&self) {
        self.entries.lock().clear();
    }
}
