//! The dispatcher's transitions while a dependency is unavailable.
//!
//! A single message can also be unavailable, for example when its tenant's server is down. Probes
//! therefore rotate over the keys, and a message that is still unavailable after the pause blocks
//! only its own key.

use lina_core::transport::Tag;
use tokio::time::Instant;

use super::pause_state::{PROBE_KEY_COUNT, PauseStep, get_probe_interval};
use super::retry_policy::halve_batch_limit;
use super::{DeliveryMode, Dispatcher, Job, KeyBlockCause, Observer, PendingDelivery};
use crate::consumer::failure::Failure;
use crate::consumer::now::Now;

/// The tag of the copies that a consumer probes with after it has released its deliveries.
pub(super) const COPY_TAG: Tag = Tag::MAX;

impl<O: Observer> Dispatcher<O> {
    /// Returns the text of the failure that started the current pause.
    pub(crate) fn pause_reason(&self) -> Option<&str> {
        self.pause.reason()
    }

    /// Returns true if a long pause has ended the subscription, and the consumer probes with copies.
    pub(crate) fn is_released(&self) -> bool {
        self.pause.is_released()
    }

    /// Ends a job whose failure is `Unavailable`. This uses no attempt.
    pub(super) fn handle_unavailable(&mut self, job: &mut Job, failure: &Failure, now: &Now) {
        if let [delivery] = &mut job.deliveries[..] {
            let failures = &mut delivery.failures;
            failures.unavailable_count = failures.unavailable_count.saturating_add(1);
            let pause_number = *failures.first_pause_number.get_or_insert(self.pause.number());
            if self.pause.has_resumed_since(pause_number) && self.has_concurrent_keys() {
                return self.block_unavailable_key(job, failure, now);
            }
        }

        halve_batch_limit(&mut job.deliveries);
        if !self.pause.is_paused() {
            let gauge = self.observer.record_pause(job, failure);
            self.pause.start(failure.to_string(), gauge, now);
        }
        if self.scheduling.mode == DeliveryMode::Stream {
            self.retry_job(job, None, now);
        } else if self.end_job(job, now) {
            self.exclude_revoked_from_batches(job);
            self.scheduler.suspend_batch(&mut job.deliveries);
        }
    }

    /// Returns true if another key can run while one key is blocked.
    fn has_concurrent_keys(&self) -> bool {
        self.scheduling.concurrency > 1
    }

    fn block_unavailable_key(&mut self, job: &mut Job, failure: &Failure, now: &Now) {
        let delivery = &mut job.deliveries[0];
        delivery.blocked_key_gauge =
            Some(self.observer.record_blocked_key(delivery, KeyBlockCause::Unavailable, failure));
        let retry_at = now.add_delay(get_probe_interval(delivery.failures.unavailable_count));
        self.retry_job(job, Some(retry_at), now);
    }

    pub(super) fn end_pause(&mut self) {
        if self.pause.is_paused() {
            self.pause.end();
            self.scheduler.resume_all();
        }
    }

    /// Prepares a probe that is due. Returns the time of the next probe, if that is after `now`.
    pub(super) fn advance_pause(&mut self, now: &Now) -> Option<Instant> {
        match self.pause.advance_time(now) {
            PauseStep::Idle => {}
            PauseStep::WaitUntil(next_probe_at) => return Some(next_probe_at),
            PauseStep::Probe => self.scheduler.resume_next_if_none_ready(),
            PauseStep::Resubscribe => self.discard_deliveries(),
        }
        None
    }

    /// Returns true if the pause has lasted so long that other consumers should get the messages.
    ///
    /// An ordered consumer never releases them. Its probe could otherwise run after another process
    /// has handled later messages.
    pub(crate) fn should_release(&self, now: &Now) -> bool {
        self.pause.is_release_due(now)
            && self.running.total_count() == 0
            && !self.scheduling.is_ordered
            && (self.scheduler.peek().is_some() || self.scheduler.has_suspended())
    }

    /// Discards the deliveries, and keeps copies of a few to probe with. Probes then do not count
    /// against the broker's delivery limit. The caller must close the subscription.
    pub(crate) fn release_deliveries(&mut self, now: &Now) {
        let max_copy_count = if self.has_concurrent_keys() { PROBE_KEY_COUNT } else { 1 };
        let mut originals = Vec::new();
        while originals.len() < max_copy_count as usize {
            self.scheduler.resume_next_if_none_ready();
            let mut batch = Vec::new();
            self.scheduler.take_batch(&mut batch, 1, now);
            let Some(delivery) = batch.first() else { break };
            if self.ack_tracker.is_revoked(delivery.tag) {
                // A copy has another tag, so it would not be skipped.
                self.scheduler.complete_batch(&mut batch);
            } else {
                originals.append(&mut batch);
            }
        }
        let copies: Vec<_> = originals
            .iter()
            .map(|original| PendingDelivery { tag: COPY_TAG, ..original.clone() })
            .collect();
        self.scheduler.complete_batch(&mut originals);
        self.discard_deliveries();

        // Every delivery was revoked, so the consumer subscribes again at once. A resubscription
        // must not be scheduled, because it would discard the tags of that open subscription.
        if copies.is_empty() {
            return;
        }

        // Each copy may be unavailable by itself. Without a new subscription, the messages with
        // other keys would then never be tried.
        if self.has_concurrent_keys() {
            self.pause.schedule_resubscription(now);
        }
        self.pause.start_release();
        for copy in copies {
            self.scheduler.push(copy);
        }
    }
}
