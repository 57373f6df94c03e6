//! Defines the names and labels of all metrics. `docs/telemetry.md` describes them.

use ::metrics::{Counter, Gauge, counter, gauge};
use lina_core::{Destination, ErrorKind};

/// The labels `queue` and `target`.
pub(crate) type SpoolLabels = [(&'static str, String); 2];

pub(crate) fn create_sent_counter(labels: SpoolLabels) -> Counter {
    counter!("lina_sent_total", &labels)
}

/// The counters of one spool's forwarder.
pub(crate) struct ForwarderMetrics {
    pub(crate) forwarded: Counter,
    pub(crate) parked: Counter,
    pub(crate) damaged: Counter,
}

impl ForwarderMetrics {
    pub(crate) fn new(labels: SpoolLabels) -> Self {
        Self {
            forwarded: counter!("lina_forwarded_total", &labels),
            parked: counter!("lina_parked_total", &labels),
            damaged: counter!("lina_damaged_total", &labels),
        }
    }
}

/// The gauges of one spool.
pub(crate) struct SpoolMetrics {
    pub(crate) waiting: Gauge,
    pub(crate) parked: Gauge,
    pub(crate) dropped: Gauge,
    pub(crate) bytes: Gauge,
    pub(crate) oldest_age: Gauge,
}

impl SpoolMetrics {
    pub(crate) fn new(labels: &SpoolLabels) -> Self {
        Self {
            waiting: gauge!("lina_spool_waiting", labels),
            parked: gauge!("lina_spool_parked", labels),
            dropped: gauge!("lina_spool_dropped", labels),
            bytes: gauge!("lina_spool_bytes", labels),
            oldest_age: gauge!("lina_spool_oldest_age_seconds", labels),
        }
    }
}

pub(crate) fn record_spool_limit(labels: &SpoolLabels, max_bytes: u64) {
    gauge!("lina_spool_max_bytes", labels).set(max_bytes as f64);
}

/// The counters of one queue's consumers.
pub(crate) struct ConsumerMetrics {
    pub(crate) handled: Counter,
    pub(crate) failures: Counter,
    pub(crate) dead_letters: Counter,
}

impl ConsumerMetrics {
    pub(crate) fn for_queue(queue: &Destination) -> Self {
        let labels = [("queue", queue.to_string())];
        Self {
            handled: counter!("lina_handled_total", &labels),
            failures: counter!("lina_handler_failures_total", &labels),
            dead_letters: counter!("lina_dead_letters_total", &labels),
        }
    }
}

pub(crate) fn record_action_timeouts(queue: &Destination, action_count: usize) {
    counter!("lina_action_timeouts_total", "queue" => queue.to_string())
        .increment(action_count as u64);
}

/// Increments a gauge when created, and decrements it when dropped.
pub(crate) struct GaugeGuard(Gauge);

impl GaugeGuard {
    fn new(gauge: Gauge) -> Self {
        gauge.increment(1);
        Self(gauge)
    }

    /// Reports that `activity` is stalled by an error of `kind`.
    pub(crate) fn for_stall(queue: &Destination, activity: &'static str, kind: ErrorKind) -> Self {
        let queue = queue.to_string();
        let reason = format!("{kind:?}").to_lowercase();
        Self::new(
            gauge!("lina_stalled", "queue" => queue, "activity" => activity, "reason" => reason),
        )
    }

    /// Reports that a consumer is paused because a dependency of its handler is unavailable.
    pub(crate) fn for_pause(queue: &Destination) -> Self {
        let queue = queue.to_string();
        Self::new(
            gauge!("lina_stalled", "queue" => queue, "activity" => "consuming", "reason" => "dependency"),
        )
    }

    /// Reports that a failed message blocks later messages with the same key.
    pub(crate) fn for_blocked_key(queue: &Destination, has_exhausted_attempts: bool) -> Self {
        let reason = if has_exhausted_attempts { "attempts_spent" } else { "retrying" };
        Self::new(gauge!("lina_blocked_keys", "queue" => queue.to_string(), "reason" => reason))
    }
}

impl Drop for GaugeGuard {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}
