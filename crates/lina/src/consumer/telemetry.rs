//! Turns the dispatcher's events into log lines and metrics.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use lina_core::Destination;

use super::dispatch::{GaugeHandle, Job, KeyBlockCause, Observer, PendingDelivery};
use super::failure::Failure;
use crate::telemetry::metrics::{ConsumerMetrics, GaugeGuard};

/// The conflicts of one message are logged at this count, and then at each power of two.
const MIN_LOGGED_CONFLICT_COUNT: u32 = 8;

pub(super) struct ConsumerTelemetry {
    queue: Destination,
    max_attempts: u32,
    metrics: ConsumerMetrics,
    /// The number of messages that block their keys indefinitely.
    blocked_key_count: Arc<AtomicUsize>,
}

impl ConsumerTelemetry {
    pub(super) fn new(queue: Destination, max_attempts: u32) -> Self {
        let metrics = ConsumerMetrics::for_queue(&queue);
        Self { queue, max_attempts, metrics, blocked_key_count: Arc::default() }
    }

    pub(super) fn blocked_key_count(&self) -> usize {
        self.blocked_key_count.load(Ordering::Relaxed)
    }

    pub(super) fn record_dead_letter(&self) {
        self.metrics.dead_letters.increment(1);
    }

    /// Logs a blocked key when the block starts, and not after each later retry.
    fn log_blocked_key(&self, delivery: &PendingDelivery, cause: KeyBlockCause, failure: &Failure) {
        let queue = &self.queue;
        let id = delivery.message.id();
        let attempt_count = delivery.failures.attempt_count;
        match cause {
            KeyBlockCause::AttemptsExhausted
                if attempt_count == 1 || attempt_count == self.max_attempts =>
            {
                tracing::error!(%queue, ?id, "a message blocks its key: {failure}");
            }
            KeyBlockCause::Unavailable if delivery.blocked_key_gauge.is_none() => {
                let id = id.map(tracing::field::display);
                tracing::warn!(%queue, id, "a message blocks its key: {failure}");
            }
            _ => {}
        }
    }
}

impl Observer for ConsumerTelemetry {
    #[inline]
    fn record_successes(&self, message_count: usize) {
        self.metrics.handled.increment(message_count as u64);
    }

    fn record_failed_attempt(&self) {
        self.metrics.failures.increment(1);
    }

    fn record_conflict(&self, delivery: &PendingDelivery, failure: &Failure) {
        let queue = &self.queue;
        let id = delivery.message.id();
        let count = delivery.failures.conflict_count;
        if count >= MIN_LOGGED_CONFLICT_COUNT && count.is_power_of_two() {
            tracing::warn!(%queue, ?id, "a message has had {count} conflicts: {failure}");
        }
    }

    fn record_blocked_key(
        &self,
        delivery: &PendingDelivery,
        cause: KeyBlockCause,
        failure: &Failure,
    ) -> GaugeHandle {
        self.log_blocked_key(delivery, cause, failure);
        let is_exhausted = cause == KeyBlockCause::AttemptsExhausted;
        let gauge = GaugeGuard::for_blocked_key(&self.queue, is_exhausted);
        if cause == KeyBlockCause::Retrying {
            Arc::new(gauge)
        } else {
            Arc::new(BlockedKeyGuard::new(self.blocked_key_count.clone(), gauge))
        }
    }

    fn record_pause(&self, job: &Job, failure: &Failure) -> GaugeHandle {
        let queue = &self.queue;
        let id = job.deliveries.first().and_then(|delivery| delivery.message.id());
        tracing::warn!(%queue, id = id.map(tracing::field::display), "the consumer pauses: {failure}");
        Arc::new(GaugeGuard::for_pause(queue))
    }

    fn record_resume(&self) {
        tracing::info!(queue = %self.queue, "the consumer resumes");
    }
}

/// Counts one key as blocked indefinitely, until it is dropped.
struct BlockedKeyGuard {
    count: Arc<AtomicUsize>,
    _gauge: GaugeGuard,
}

impl BlockedKeyGuard {
    fn new(count: Arc<AtomicUsize>, gauge: GaugeGuard) -> Self {
        count.fetch_add(1, Ordering::Relaxed);
        Self { count, _gauge: gauge }
    }
}

impl Drop for BlockedKeyGuard {
    fn drop(&mut self) {
        self.count.fetch_sub(1, Ordering::Relaxed);
    }
}
