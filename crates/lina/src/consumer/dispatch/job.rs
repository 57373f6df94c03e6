//! The deliveries that a dispatcher holds, and the jobs that it forms from them.

use lina_core::transport::Tag;
use lina_core::{Error, ErrorKind, Message};

use super::observer::GaugeHandle;
use crate::consumer::failure::Failure;
use crate::consumer::now::Now;

/// A delivery that is not finished yet.
#[derive(Clone)]
pub(crate) struct PendingDelivery {
    pub(crate) tag: Tag,
    pub(crate) message: Message,
    /// Deliveries with equal values run one at a time. A hash collision only reduces concurrency.
    pub(super) key_hash: Option<u64>,
    /// The reason to dead-letter this delivery without running it.
    pub(crate) defect: Option<Error>,
    pub(crate) failures: FailureHistory,
    /// The bytes that it counts against the consumer's memory limit.
    pub(super) size_bytes: usize,
    /// The largest batch that it may be part of. With 0 or 1, it runs by itself.
    pub(super) max_batch_size: usize,
    /// Identifies the message across crashes. It is 0 if the consumer does not record crashes.
    pub(crate) fingerprint: u64,
    /// True if the message was running during a crash. No other job then runs concurrently.
    pub(crate) is_suspect: bool,
    /// Reports the key as blocked, from the first failure until this delivery is dropped.
    pub(crate) blocked_key_gauge: Option<GaugeHandle>,
}

/// The failures of the jobs that contained only this delivery.
#[derive(Clone, Copy, Default)]
pub(crate) struct FailureHistory {
    /// The failures that count against `max_attempts`.
    pub(crate) attempt_count: u32,
    pub(crate) conflict_count: u32,
    pub(super) connection_loss_count: u32,
    pub(super) unavailable_count: u32,
    /// The number of the pause in which the delivery was first unavailable.
    pub(super) first_pause_number: Option<u64>,
}

impl PendingDelivery {
    #[inline]
    pub(super) fn new(
        tag: Tag,
        message: Message,
        defect: Option<Error>,
        max_batch_size: usize,
    ) -> Self {
        Self {
            tag,
            size_bytes: message.size(),
            message,
            key_hash: None,
            defect,
            failures: FailureHistory::default(),
            max_batch_size,
            fingerprint: 0,
            is_suspect: false,
            blocked_key_gauge: None,
        }
    }

    /// Returns the message to pass to the handler, with the number of this attempt.
    pub(crate) fn to_next_attempt(&self) -> Message {
        self.message.clone().with_attempt(self.failures.attempt_count.saturating_add(1))
    }

    /// Returns true if the broker may drop the message when it is requeued again.
    pub(crate) fn is_at_delivery_limit(&self) -> bool {
        self.defect.as_ref().is_some_and(|defect| defect.kind() == ErrorKind::DeliveryLimit)
    }

    pub(super) fn is_past_deadline(&self, now: &Now) -> bool {
        self.message.deadline().is_some_and(|deadline| deadline <= now.std_instant())
    }

    fn is_expired(&self, now: &Now) -> bool {
        self.message.expiry().is_some_and(|expiry| expiry <= now.system_time())
    }

    /// Returns the size of the largest batch that it may join now. The result is 1 for a suspect,
    /// and for a delivery that will be dead-lettered or dropped without running.
    pub(super) fn get_batch_limit(&self, now: &Now) -> usize {
        let runs_alone = self.max_batch_size <= 1
            || self.is_suspect
            || self.defect.is_some()
            || self.is_expired(now)
            || self.is_past_deadline(now);
        if runs_alone { 1 } else { self.max_batch_size }
    }
}

/// The deliveries for one call of the handler. Those with the same key are adjacent and in order.
#[derive(Default)]
pub(crate) struct Job {
    pub(crate) deliveries: Vec<PendingDelivery>,
    /// Identifies the subscription that the tags belong to.
    pub(super) epoch: u64,
    /// True if the job was started during a pause, to test whether the dependency has recovered.
    pub(crate) is_probe: bool,
    /// True if the job only waits for the broker to confirm its dead letter.
    pub(super) is_dead_lettering: bool,
}

/// What the caller must do with a job whose handler has returned.
pub(crate) enum JobDisposition {
    /// Nothing. The job has ended and is empty.
    Ended,
    /// Dead-letter the job's only delivery. The job is still running.
    DeadLetter(Failure),
}
