//! The settings of the dispatcher, grouped by the part that reads them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use lina_core::Destination;

#[derive(Clone)]
pub(crate) struct DispatchSettings {
    pub(crate) queue: Destination,
    pub(crate) scheduling: SchedulingSettings,
    pub(crate) retry: RetrySettings,
    pub(crate) ack: AckSettings,
    /// The duration of a pause after which the deliveries return to the queue.
    pub(crate) release_after: Duration,
    /// True if the handler detects redeliveries itself, as `once` does with its inbox table.
    pub(crate) has_inbox: bool,
    /// The consumer stops after it has handled this many messages.
    pub(crate) max_message_count: u64,
}

/// Which jobs may run concurrently, and how large they are.
#[derive(Clone)]
pub(crate) struct SchedulingSettings {
    pub(crate) mode: DeliveryMode,
    pub(crate) concurrency: usize,
    pub(crate) batch_limit: BatchLimit,
    /// True if the order must also hold across processes.
    pub(crate) is_ordered: bool,
}

/// How messages reach the user's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeliveryMode {
    /// A pool of workers calls the handler.
    Handler,
    /// The user takes any number of messages in queue order, regardless of their keys.
    Stream,
    /// The user takes up to `concurrency` messages, and at most one of each key.
    StreamByKey,
}

/// The maximum number of deliveries in one job.
#[derive(Clone)]
pub(crate) struct BatchLimit {
    pub(crate) max_size: usize,
    /// A lower limit, which the handler changes while the consumer runs.
    pub(crate) adaptive_size: Option<Arc<AtomicUsize>>,
}

impl BatchLimit {
    pub(crate) fn get_current(&self) -> usize {
        match &self.adaptive_size {
            Some(size) => size.load(Ordering::Relaxed).clamp(1, self.max_size),
            None => self.max_size,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct RetrySettings {
    pub(crate) max_attempts: u32,
    pub(crate) initial_backoff: Duration,
    pub(crate) max_backoff: Duration,
    /// If true, a message with no attempts left is retried indefinitely, not dead-lettered.
    pub(crate) blocks_key: bool,
}

impl Default for RetrySettings {
    fn default() -> Self {
        Self {
            max_attempts: 5,
            initial_backoff: Duration::from_millis(200),
            max_backoff: Duration::from_secs(30),
            blocks_key: false,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct AckSettings {
    /// The number of finished deliveries that triggers acks. `None` derives it from the prefetch.
    pub(crate) threshold: Option<usize>,
    /// The time from the first finished delivery until acks are sent below the threshold.
    pub(crate) interval: Duration,
}

impl Default for AckSettings {
    fn default() -> Self {
        Self { threshold: None, interval: Duration::from_millis(10) }
    }
}
