//! Decides which deliveries run, are retried and are acknowledged, as pure state machines.
//!
//! Nothing here does I/O, waits, or reads a clock. The caller passes the time as [`Now`] and the
//! seed for jitter, and an [`Observer`] receives the events to log and count. The [`Dispatcher`]
//! coordinates these parts, none of which calls another:
//!
//! | Part | Job |
//! |---|---|
//! | [`KeyScheduler`] | Selects the next deliveries to run, in order within each key. |
//! | [`RunningJobs`] | Counts the jobs that have started and not ended. |
//! | [`RetryPolicy`] | Counts the failures of a delivery, and computes its retry delay. |
//! | [`PauseState`] | Schedules probes while a dependency is unavailable. |
//! | [`AckTracker`] | Tracks the tags of one subscription, and builds the acks. |
//! | [`AckPolicy`] | Decides when to send acks. |
//! | [`FlowController`] | Decides how many deliveries to receive. |
//! | [`RedeliveryCache`] | Recognizes redeliveries of messages that are already handled. |
//! | [`CrashCounts`] | Identifies messages that may have crashed the process. |

mod ack_policy;
mod ack_tracker;
mod crash_counts;
mod flow_controller;
mod job;
mod key_scheduler;
mod observer;
mod outcomes;
mod pause;
mod pause_state;
mod redelivery_cache;
mod retry_policy;
mod running_jobs;
mod settings;
#[cfg(test)]
mod tests;

use lina_core::transport::{Ack, Delivery, Tag};
use lina_core::{Destination, Error};
use tokio::time::Instant;

use super::now::Now;
use crate::node::filter_for_subscription;
use ack_policy::AckPolicy;
pub(super) use ack_policy::AckTrigger;
use ack_tracker::AckTracker;
pub(super) use crash_counts::{CrashCounts, MAX_CRASH_COUNT, SUSPECT_FLAG};
use flow_controller::{FlowController, Load};
pub(super) use job::{Job, JobDisposition, PendingDelivery};
use key_scheduler::KeyScheduler;
pub(super) use observer::{GaugeHandle, KeyBlockCause, Observer};
use pause_state::PauseState;
use redelivery_cache::{Redelivery, RedeliveryCache};
use retry_policy::RetryPolicy;
use running_jobs::RunningJobs;
pub(super) use settings::{
    AckSettings, BatchLimit, DeliveryMode, DispatchSettings, RetrySettings, SchedulingSettings,
};

/// The state of one consumer.
///
/// A delivery enters through [`admit_delivery`](Self::admit_delivery), and runs as part of a [`Job`]
/// from [`take_job`](Self::take_job). It is *finished* once it needs only an ack.
pub(super) struct Dispatcher<O> {
    queue: Destination,
    scheduling: SchedulingSettings,
    scheduler: KeyScheduler,
    running: RunningJobs,
    retry_policy: RetryPolicy,
    pause: PauseState,
    ack_tracker: AckTracker,
    ack_policy: AckPolicy,
    flow_controller: FlowController,
    /// `None` if the handler detects redeliveries itself.
    redelivery_cache: Option<RedeliveryCache>,
    /// `None` if the consumer does not record crashes.
    crash_counts: Option<CrashCounts>,
    observer: O,
    /// How many more messages may be handled under the consumer's `limit`.
    remaining_message_count: u64,
    is_stopping: bool,
}

impl<O: Observer> Dispatcher<O> {
    pub(super) fn new(
        settings: DispatchSettings,
        crash_counts: Option<CrashCounts>,
        observer: O,
        jitter_seed: u64,
        now: &Now,
    ) -> Self {
        let scheduling = settings.scheduling;
        Self {
            queue: settings.queue,
            scheduler: KeyScheduler::default(),
            running: RunningJobs::default(),
            retry_policy: RetryPolicy::new(settings.retry, jitter_seed),
            pause: PauseState::new(settings.release_after),
            ack_tracker: AckTracker::default(),
            ack_policy: AckPolicy::new(settings.ack, scheduling.batch_limit.max_size),
            flow_controller: FlowController::new(scheduling.clone(), now),
            redelivery_cache: (!settings.has_inbox).then(RedeliveryCache::default),
            crash_counts,
            observer,
            remaining_message_count: settings.max_message_count,
            is_stopping: false,
            scheduling,
        }
    }

    pub(super) fn observer(&self) -> &O {
        &self.observer
    }

    pub(super) fn ack_tracker(&self) -> &AckTracker {
        &self.ack_tracker
    }

    pub(super) fn running_job_count(&self) -> usize {
        self.running.total_count()
    }

    pub(super) fn remaining_message_count(&self) -> u64 {
        self.remaining_message_count
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.is_stopping
    }

    /// Prevents new jobs and further receiving.
    pub(super) fn stop(&mut self) {
        self.is_stopping = true;
    }

    /// Queues `delivery`. If it is at the broker's delivery limit, this returns it as a started job
    /// instead, which the caller must dead-letter immediately.
    pub(super) fn admit_delivery(&mut self, delivery: Delivery) -> Option<Job> {
        let Delivery { tag, message, defect } = delivery;
        self.ack_tracker.add_tag(tag);
        let Some(message) = filter_for_subscription(&self.queue, message) else {
            self.ack_tracker.finish_tag(tag);
            return None;
        };

        let max_batch_size = self.scheduling.batch_limit.max_size;
        let mut delivery = PendingDelivery::new(tag, message, defect, max_batch_size);
        let is_at_delivery_limit = delivery.is_at_delivery_limit();
        self.apply_crash_count(&mut delivery);
        self.flow_controller.add_delivery(delivery.size_bytes);
        if is_at_delivery_limit {
            self.running.add_job();
            let epoch = self.ack_tracker.epoch();
            return Some(Job { deliveries: vec![delivery], epoch, ..Job::default() });
        }

        delivery.key_hash = self.get_key_hash(&delivery);
        self.scheduler.push(delivery);
        None
    }

    fn get_key_hash(&self, delivery: &PendingDelivery) -> Option<u64> {
        if self.scheduling.mode == DeliveryMode::Stream {
            None
        } else if self.scheduling.concurrency == 1 {
            // Giving all messages one key keeps the whole queue in order.
            Some(0)
        } else {
            self.scheduler.hash_key(&delivery.message)
        }
    }

    /// Marks `delivery` as a suspect or as a poison message, if it was running during a crash.
    fn apply_crash_count(&self, delivery: &mut PendingDelivery) {
        let Some(crash_counts) = &self.crash_counts else { return };
        delivery.fingerprint = crash_counts::compute_fingerprint(&delivery.message);

        // Running a request alone would make others miss their deadlines. Its own deadline limits
        // the number of crashes that it can cause.
        if delivery.message.deadline().is_some() {
            return;
        }
        let Some(crash_count) = crash_counts.get(delivery.fingerprint) else { return };
        delivery.is_suspect = true;
        if crash_count >= MAX_CRASH_COUNT {
            delivery.defect = Some(Error::invalid(format_args!(
                "the process died {crash_count} times in a row while it handled only this message"
            )));
        }
    }

    pub(super) fn clear_crash_count(&mut self, fingerprint: u64) {
        if let Some(crash_counts) = &mut self.crash_counts {
            crash_counts.remove(fingerprint);
        }
    }

    /// Discards the deliveries of a subscription that has ended, because their tags are no longer
    /// valid. Running jobs continue, and keep their keys locked.
    pub(super) fn discard_deliveries(&mut self) {
        self.scheduler.clear();
        self.ack_tracker.start_next_epoch();
        self.flow_controller.clear_deliveries();
    }

    /// Records that the broker has requeued `tags`. Those that have not started will not run.
    pub(super) fn revoke_deliveries(&mut self, tags: Vec<Tag>) {
        self.ack_tracker.revoke_tags(tags);
        self.scheduler.exclude_from_batches(|tag| self.ack_tracker.is_revoked(tag));
    }

    /// Returns true if a delivery is ready, and nothing prevents it from starting.
    pub(super) fn can_start_job(&self, now: &Now) -> bool {
        let Some(next) = self.scheduler.peek() else { return false };
        if self.is_stopping || self.running.has_suspect() || self.scheduler.is_blocked() {
            return false;
        }

        let handler_job_count = self.running.handler_job_count();
        if next.is_suspect && handler_job_count > 0 {
            return false;
        }
        // In the other modes, the number of workers or the user limits the concurrency.
        if self.scheduling.mode == DeliveryMode::StreamByKey
            && handler_job_count >= self.scheduling.concurrency
        {
            return false;
        }
        !self.pause.is_paused() || self.pause.is_probe_due(now)
    }

    /// Fills `job`, which must be empty, and starts it. Returns false if no job can start.
    pub(super) fn take_job(&mut self, job: &mut Job, now: &Now) -> bool {
        if !self.pause.is_released() {
            self.skip_obsolete_deliveries(&mut job.deliveries, now);
        }
        if !self.can_start_job(now) {
            return false;
        }

        job.epoch = self.ack_tracker.epoch();
        job.is_probe = self.pause.is_paused();
        let max_size = if job.is_probe {
            self.pause.start_probe();
            1
        } else {
            self.scheduling.batch_limit.get_current()
        };
        self.scheduler.take_batch(&mut job.deliveries, max_size, now);

        self.running.add_job();
        if job.deliveries.iter().any(|delivery| delivery.is_suspect) {
            self.running.mark_suspect_running();
        }
        true
    }

    /// Finishes the next deliveries for as long as they are revoked, already handled or past their
    /// deadline. `buffer` is empty before and after.
    fn skip_obsolete_deliveries(&mut self, buffer: &mut Vec<PendingDelivery>, now: &Now) {
        while let Some(next) = self.scheduler.peek() {
            if !self.ack_tracker.is_revoked(next.tag) {
                let cache = self.redelivery_cache.as_mut();
                match cache.and_then(|cache| cache.record_delivery(&next.message, now)) {
                    Some(Redelivery::First) => self.count_against_limit(),
                    Some(Redelivery::Repeated) => {}
                    None if next.is_past_deadline(now) => {}
                    None => break,
                }
            }
            self.scheduler.take_batch(buffer, 1, now);
            self.mark_finished(buffer);
            self.scheduler.complete_batch(buffer);
        }
    }

    fn count_against_limit(&mut self) {
        self.remaining_message_count = self.remaining_message_count.saturating_sub(1);
    }

    /// Makes `deliveries` ready to be acknowledged. They must belong to the current subscription.
    fn mark_finished(&mut self, deliveries: &[PendingDelivery]) {
        for delivery in deliveries {
            self.ack_tracker.finish_tag(delivery.tag);
            self.flow_controller.finish_delivery(delivery.size_bytes);
        }
    }

    /// Fires the timers that are due. Returns the time of the next one.
    pub(super) fn advance_time(&mut self, now: &Now) -> Option<Instant> {
        self.flow_controller.advance_time(now);
        let next_retry_at = self.scheduler.advance_time(now);
        let next_probe_at = self.advance_pause(now);
        [next_retry_at, next_probe_at].into_iter().flatten().min()
    }

    pub(super) fn remove_expired_redeliveries(&mut self, now: &Now) {
        if let Some(cache) = &mut self.redelivery_cache {
            cache.remove_expired(now);
        }
    }

    /// Returns how many more deliveries to receive now from a subscription with this `prefetch`.
    pub(super) fn get_receive_capacity(&self, prefetch: usize) -> usize {
        if self.is_stopping {
            return 0;
        }
        let load = Load {
            unfinished_count: self.ack_tracker.unfinished_count(),
            finished_count: self.ack_tracker.finished_count(),
            ready_count: self.scheduler.ready_count(),
            handler_job_count: self.running.handler_job_count(),
            dead_letter_job_count: self.running.dead_letter_job_count(),
            is_paused: self.pause.is_paused(),
        };
        self.flow_controller.get_receive_capacity(&load, prefetch)
    }

    /// Sets whether the broker limits a subscription's unacknowledged deliveries by their bytes.
    pub(super) fn set_byte_window(&mut self, has_byte_window: bool) {
        self.ack_policy.has_byte_window = has_byte_window;
    }

    /// Returns true if enough deliveries are finished to send acks before the ack interval ends.
    pub(super) fn is_ack_threshold_reached(&self, prefetch: usize) -> bool {
        self.ack_policy.is_threshold_reached(self.ack_tracker.counts(), prefetch)
    }

    /// Returns the acks to send now.
    pub(super) fn take_acks(
        &mut self,
        trigger: AckTrigger,
        prefetch: usize,
        now: &Now,
    ) -> Vec<Ack> {
        let counts = self.ack_tracker.counts();
        let Some(mode) = self.ack_policy.select_mode(trigger, counts, prefetch, now) else {
            return Vec::new();
        };
        let acks = self.ack_tracker.take_acks(mode);
        self.ack_policy.record_acks(acks.len(), self.ack_tracker.counts(), now);
        acks
    }
}
