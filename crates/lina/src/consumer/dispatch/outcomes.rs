//! The dispatcher's transitions at the end of a job: success, retry and dead-lettering.

use tokio::time::Instant;

use super::retry_policy::{AttemptOutcome, halve_batch_limit};
use super::{
    DeliveryMode, Dispatcher, Job, JobDisposition, KeyBlockCause, Observer, PendingDelivery,
};
use crate::consumer::failure::{Failure, FailureKind, JobError};
use crate::consumer::now::Now;

impl<O: Observer> Dispatcher<O> {
    /// Applies the `result` of the handler to `job`.
    pub(crate) fn complete_job(
        &mut self,
        job: &mut Job,
        result: Result<(), JobError>,
        now: &Now,
    ) -> JobDisposition {
        // Only a handler's result shows that the dependency has recovered. A probe that is
        // dead-lettered or dropped without running does not pass through here.
        let is_unavailable = matches!(
            &result,
            Err(JobError::Failed(failure)) if failure.kind == FailureKind::Unavailable
        );
        if job.is_probe && !is_unavailable {
            self.observer.record_resume();
            self.end_pause();
        }

        match result {
            Ok(()) => {
                self.record_successes(job.epoch, &job.deliveries);
                self.finish_job(job, now);
            }
            // The job ran a copy. The original is handled when the broker redelivers it.
            Err(_) if self.pause.is_released() && !self.pause.is_paused() => {
                self.finish_job(job, now);
            }
            Err(error) => return self.handle_job_error(job, error, now),
        }
        JobDisposition::Ended
    }

    fn handle_job_error(&mut self, job: &mut Job, error: JobError, now: &Now) -> JobDisposition {
        let is_single = job.deliveries.len() == 1;
        match error {
            JobError::Failed(failure) => return self.fail_job(job, failure, now),
            JobError::FailedAt(_, failure) if is_single => return self.fail_job(job, failure, now),
            JobError::FailedAt(index, _) => {
                // Another message in the batch may be the cause, so this one is retried by itself
                // before it uses an attempt.
                if let Some(delivery) = job.deliveries.get_mut(index) {
                    delivery.max_batch_size = 1;
                }
                self.retry_job(job, None, now);
            }
            JobError::Conflict(_) | JobError::ConnectionLost(_) if !is_single => {
                self.retry_in_halves(job, now);
            }
            JobError::Conflict(failure) => {
                let delivery = &mut job.deliveries[0];
                let delay = self.retry_policy.record_conflict(&mut delivery.failures);
                self.observer.record_conflict(delivery, &failure);
                self.retry_job(job, Some(now.add_delay(delay)), now);
            }
            JobError::ConnectionLost(failure) => {
                match self.retry_policy.record_connection_loss(&mut job.deliveries[0].failures) {
                    Some(delay) => self.retry_job(job, Some(now.add_delay(delay)), now),
                    None => return self.fail_job(job, failure, now),
                }
            }
            JobError::PartiallyCompleted(handled_count) => {
                self.finish_prefix(job, handled_count, now)
            }
        }
        JobDisposition::Ended
    }

    /// Applies a `failure` that is not attributed to a specific delivery of `job`.
    pub(crate) fn fail_job(
        &mut self,
        job: &mut Job,
        failure: Failure,
        now: &Now,
    ) -> JobDisposition {
        if failure.kind == FailureKind::Unavailable {
            self.handle_unavailable(job, &failure, now);
            return JobDisposition::Ended;
        }
        let [delivery] = &mut job.deliveries[..] else {
            self.retry_in_halves(job, now);
            return JobDisposition::Ended;
        };

        self.observer.record_failed_attempt();
        delivery.max_batch_size = 1;
        let cause = match self.retry_policy.record_attempt(&mut delivery.failures, failure.kind) {
            AttemptOutcome::Retry => KeyBlockCause::Retrying,
            AttemptOutcome::DeadLetter if job.epoch == self.ack_tracker.epoch() => {
                return JobDisposition::DeadLetter(failure);
            }
            // Its subscription has ended, so the original cannot be acknowledged. The broker
            // redelivers it, and it runs again.
            AttemptOutcome::DeadLetter => KeyBlockCause::Retrying,
            AttemptOutcome::BlockKey => KeyBlockCause::AttemptsExhausted,
        };
        delivery.blocked_key_gauge =
            Some(self.observer.record_blocked_key(delivery, cause, &failure));
        self.retry_after_backoff(job, now);
        JobDisposition::Ended
    }

    /// Ends a job whose deliveries are handled, dead-lettered or dropped.
    pub(crate) fn finish_job(&mut self, job: &mut Job, now: &Now) {
        if self.pause.is_released() {
            // The job ran a copy, so there is nothing to acknowledge. The consumer discards the
            // other copies and subscribes again.
            self.pause.end_release();
            self.end_pause();
            self.end_job(job, now);
            self.scheduler.complete_batch(&mut job.deliveries);
            self.discard_deliveries();
        } else if self.end_job(job, now) {
            self.mark_finished(&job.deliveries);
            self.scheduler.complete_batch(&mut job.deliveries);
        }
    }

    /// Finishes the first `handled_count` deliveries of `job`, and requeues the others.
    fn finish_prefix(&mut self, job: &mut Job, handled_count: usize, now: &Now) {
        let mut handled: Vec<_> = job.deliveries.drain(..handled_count).collect();
        self.record_successes(job.epoch, &handled);
        if self.can_acknowledge(job.epoch) {
            self.mark_finished(&handled);
        }

        // The key at the boundary stays locked until `retry_job` has requeued its other deliveries.
        let boundary_key_hash = job.deliveries.first().and_then(|delivery| delivery.key_hash);
        handled.retain(|delivery| delivery.key_hash != boundary_key_hash);
        self.scheduler.complete_batch(&mut handled);
        self.retry_job(job, None, now);
    }

    /// Returns true if the subscription that started in `epoch` is still open.
    fn can_acknowledge(&self, epoch: u64) -> bool {
        epoch == self.ack_tracker.epoch() && !self.pause.is_released()
    }

    /// Counts handled `deliveries`, and remembers those that the broker will redeliver.
    fn record_successes(&mut self, epoch: u64, deliveries: &[PendingDelivery]) {
        self.observer.record_successes(deliveries.len());
        let can_acknowledge = self.can_acknowledge(epoch);
        for delivery in deliveries {
            if can_acknowledge && !self.ack_tracker.is_revoked(delivery.tag) {
                self.count_against_limit();
            } else if let Some(cache) = &mut self.redelivery_cache {
                cache.insert(&delivery.message);
            }
        }
    }

    /// Stops counting `job` against the concurrency while its dead letter is being confirmed.
    pub(crate) fn start_dead_lettering(&mut self, job: &mut Job) {
        job.is_dead_lettering = true;
        self.running.start_dead_lettering();
    }

    /// Lets later deliveries with the keys of `job` run before `job` has ended.
    pub(crate) fn unlock_keys(&mut self, job: &mut Job) {
        self.scheduler.unlock_keys(&job.deliveries);
        for delivery in &mut job.deliveries {
            delivery.key_hash = None;
        }
    }

    /// Ends `job`, and requeues its deliveries to run at `retry_at`, or immediately if it is `None`.
    pub(crate) fn retry_job(&mut self, job: &mut Job, retry_at: Option<Instant>, now: &Now) {
        self.exclude_revoked_from_batches(job);
        if !self.end_job(job, now) {
            return;
        }
        if self.scheduling.mode == DeliveryMode::Stream {
            self.scheduler.requeue_in_tag_order(&mut job.deliveries, retry_at);
        } else {
            self.scheduler.requeue_batch(&mut job.deliveries, retry_at);
        }
    }

    /// Must be called before `job` is requeued. As part of a batch, a revoked delivery would not be
    /// skipped. It could then run although an earlier delivery with its key has been skipped.
    pub(super) fn exclude_revoked_from_batches(&self, job: &mut Job) {
        for delivery in &mut job.deliveries {
            if self.ack_tracker.is_revoked(delivery.tag) {
                delivery.max_batch_size = 1;
            }
        }
    }

    /// Retries `job` after the backoff for its failed attempts.
    pub(crate) fn retry_after_backoff(&mut self, job: &mut Job, now: &Now) {
        let attempt_count =
            job.deliveries.first().map_or(1, |delivery| delivery.failures.attempt_count);
        let delay = self.retry_policy.get_backoff(attempt_count);
        self.retry_job(job, Some(now.add_delay(delay)), now);
    }

    fn retry_in_halves(&mut self, job: &mut Job, now: &Now) {
        halve_batch_limit(&mut job.deliveries);
        self.retry_job(job, None, now);
    }

    /// Removes `job` from the running jobs. Returns true if its tags are still valid. Otherwise
    /// this also drops its deliveries, which the broker will redeliver.
    pub(super) fn end_job(&mut self, job: &mut Job, now: &Now) -> bool {
        if job.is_dead_lettering {
            self.running.end_dead_letter_job();
        } else {
            self.running.end_handler_job();
        }
        if job.is_probe {
            self.pause.end_probe(now);
        }

        let is_current = job.epoch == self.ack_tracker.epoch();
        if !is_current {
            self.scheduler.complete_batch(&mut job.deliveries);
        }
        is_current
    }
}
