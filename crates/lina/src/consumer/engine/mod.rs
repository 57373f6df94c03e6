//! Shares a consumer's dispatcher between its workers and its receive loop, and wakes them.

mod dead_lettering;

use std::sync::{Arc, OnceLock};

use lina_core::Error;
use lina_core::transport::Delivery;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::dispatch::{CrashCounts, Dispatcher, Job, JobDisposition};
use super::failure::{Failure, JobError};
use super::now::Now;
use super::options::ConsumerOptions;
use super::poison::InFlightJournal;
use super::telemetry::ConsumerTelemetry;
use crate::context::Context;
use crate::forwarding::BufferedSender;
use crate::telemetry::SpanFactory;
use dead_lettering::DeadLetterCause;

pub(super) struct Engine {
    pub(super) options: ConsumerOptions,
    /// Its `stop` token is cancelled when the receive loop ends, which ends `dead_letter_sender`.
    pub(super) context: Context,
    /// `None` for a stream, and without a usable data directory.
    pub(super) journal: Option<InFlightJournal>,
    state: Mutex<EngineState>,
    /// Wakes an idle worker when a job can start.
    worker_wakeup: Notify,
    pub(super) receiver_wakeup: Notify,
    /// Once this is cancelled, no more jobs start.
    pub(super) stop_token: CancellationToken,
    /// Once this is cancelled, the receive loop acknowledges the finished deliveries and ends.
    pub(super) close_token: CancellationToken,
    dead_letter_sender: OnceLock<Arc<BufferedSender>>,
}

pub(super) struct EngineState {
    pub(super) dispatcher: Dispatcher<ConsumerTelemetry>,
    /// The workers that wait for `worker_wakeup` and have not been notified.
    idle_worker_count: usize,
    pub(super) wake_conditions: WakeConditions,
    /// The reason why the receive loop has no subscription.
    pub(super) subscription_error: Option<Error>,
}

/// The conditions under which the waiting receive loop must be woken.
#[derive(Default)]
pub(super) struct WakeConditions {
    /// The prefetch of the current subscription.
    pub(super) prefetch: usize,
    pub(super) on_receive_capacity: bool,
    pub(super) on_finished_delivery: bool,
    pub(super) on_ack_threshold: bool,
}

impl WakeConditions {
    fn is_any_met(&self, dispatcher: &Dispatcher<ConsumerTelemetry>) -> bool {
        (self.on_finished_delivery && dispatcher.ack_tracker().finished_count() > 0)
            || (self.on_ack_threshold && dispatcher.is_ack_threshold_reached(self.prefetch))
            || (self.on_receive_capacity && dispatcher.get_receive_capacity(self.prefetch) > 0)
    }
}

/// Whether [`Engine::complete_job`] also takes the next job, which saves one lock acquisition.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum NextJob {
    Take,
    Skip,
}

impl Engine {
    pub(super) fn new(
        options: ConsumerOptions,
        context: &Context,
        crash_detection: Option<(InFlightJournal, CrashCounts)>,
    ) -> Self {
        let (journal, crash_counts) = crash_detection.unzip();
        let dispatcher = Dispatcher::new(
            options.to_dispatch_settings(),
            crash_counts,
            ConsumerTelemetry::new(options.queue.clone(), options.retry.max_attempts),
            rand::random(),
            &Now::lazy(),
        );
        let state = EngineState {
            dispatcher,
            idle_worker_count: 0,
            wake_conditions: WakeConditions::default(),
            subscription_error: None,
        };
        Self {
            options,
            context: context.create_child(),
            journal,
            state: Mutex::new(state),
            worker_wakeup: Notify::new(),
            receiver_wakeup: Notify::new(),
            stop_token: context.consumer_stop_token.child_token(),
            close_token: CancellationToken::new(),
            dead_letter_sender: OnceLock::new(),
        }
    }

    pub(super) fn span_factory(&self) -> SpanFactory<'_> {
        SpanFactory(&*self.context.topology, &self.options.queue)
    }

    /// Runs `update` under the lock, and then wakes the tasks that can make progress.
    pub(super) fn update_state<T>(&self, update: impl FnOnce(&mut EngineState) -> T) -> T {
        let mut state = self.state.lock();
        let result = update(&mut state);
        self.unlock_and_wake_tasks(state);
        result
    }

    /// Like [`Self::update_state`], for a transition of the dispatcher.
    pub(super) fn update_dispatcher<T>(
        &self,
        update: impl FnOnce(&mut Dispatcher<ConsumerTelemetry>, &Now) -> T,
    ) -> T {
        self.update_state(|state| update(&mut state.dispatcher, &Now::lazy()))
    }

    fn unlock_and_wake_tasks(&self, mut state: MutexGuard<'_, EngineState>) {
        // Only one worker is woken. Its own update wakes the next one if more jobs can start.
        let should_wake_worker =
            state.idle_worker_count > 0 && state.dispatcher.can_start_job(&Now::lazy());
        if should_wake_worker {
            state.idle_worker_count -= 1;
        }
        let should_wake_receiver = state.wake_conditions.is_any_met(&state.dispatcher);
        if should_wake_receiver {
            state.wake_conditions = WakeConditions::default();
        }
        drop(state);

        if should_wake_worker {
            self.worker_wakeup.notify_one();
        }
        if should_wake_receiver {
            self.receiver_wakeup.notify_one();
        }
    }

    /// Prevents new jobs, and wakes all idle workers so that they end.
    pub(super) fn stop(&self) {
        self.stop_token.cancel();
        self.update_state(|state| state.dispatcher.stop());
        // A supervisor may follow its stop request with SIGKILL, which no message has caused.
        if let Some(journal) = &self.journal {
            journal.clear();
        }
        self.worker_wakeup.notify_waiters();
    }

    /// Returns the reason why messages are not being handled, if there is one.
    pub(super) fn describe_stall(&self) -> Option<String> {
        self.update_state(|state| {
            if let Some(error) = &state.subscription_error {
                return Some(error.to_string());
            }
            if let Some(reason) = state.dispatcher.pause_reason() {
                return Some(format!("the consumer pauses: {reason}"));
            }
            match state.dispatcher.observer().blocked_key_count() {
                0 => None,
                1 => Some("a message that keeps failing blocks its key".into()),
                count => Some(format!("{count} messages that keep failing block their keys")),
            }
        })
    }

    /// Queues `deliveries` for the handlers, and dead-letters those at the broker's delivery limit.
    pub(super) fn admit_deliveries(self: &Arc<Self>, deliveries: Vec<Delivery>) {
        let jobs_at_limit: Vec<Job> = self.update_state(|state| {
            let dispatcher = &mut state.dispatcher;
            deliveries
                .into_iter()
                .filter_map(|delivery| dispatcher.admit_delivery(delivery))
                .collect()
        });
        for job in jobs_at_limit {
            let defect = job.deliveries[0].defect.as_ref();
            let reason = defect.map(Error::to_string).unwrap_or_default();
            self.dead_letter_job(job, DeadLetterCause::Failed(reason));
        }
    }

    /// Fills the empty `job` for a handler. Returns false if no job can start now.
    pub(super) fn try_take_job(self: &Arc<Self>, job: &mut Job) -> bool {
        while self.update_dispatcher(|dispatcher, now| dispatcher.take_job(job, now)) {
            if !self.remove_if_unrunnable(job) {
                return true;
            }
        }
        false
    }

    /// Waits until it can fill the empty `job` for a handler. Returns false if the consumer is
    /// stopping. It is cancel safe.
    pub(super) async fn wait_for_job(self: &Arc<Self>, job: &mut Job) -> bool {
        loop {
            let mut wakeup = std::pin::pin!(self.worker_wakeup.notified());
            let (has_job, is_stopping) = self.update_state(|state| {
                let has_job = state.dispatcher.take_job(job, &Now::lazy());
                if !has_job {
                    // Registering under the lock ensures that no notification is missed.
                    wakeup.as_mut().enable();
                    state.idle_worker_count += 1;
                }
                (has_job, state.dispatcher.is_stopping())
            });

            if has_job {
                if !self.remove_if_unrunnable(job) {
                    return true;
                }
            } else if is_stopping {
                return false;
            } else {
                wakeup.await;
            }
        }
    }

    /// Applies the handler's `result` to `job`. Returns true if `job` now holds the next job.
    pub(super) fn complete_job(
        self: &Arc<Self>,
        job: &mut Job,
        result: Result<(), JobError>,
        next_job: NextJob,
    ) -> bool {
        self.clear_suspect(job);
        // A failure starts a timer that the receive loop must wait for. A probe may end a pause.
        let should_wake_receiver = result.is_err() || job.is_probe;
        let (disposition, has_next_job) = self.update_dispatcher(|dispatcher, now| {
            let disposition = dispatcher.complete_job(job, result, now);
            let has_next_job = next_job == NextJob::Take
                && matches!(disposition, JobDisposition::Ended)
                && dispatcher.take_job(job, now);
            (disposition, has_next_job)
        });

        if let JobDisposition::DeadLetter(failure) = disposition {
            self.dead_letter_job(std::mem::take(job), DeadLetterCause::Failed(failure.to_string()));
        } else if should_wake_receiver {
            self.receiver_wakeup.notify_one();
        }
        has_next_job && !self.remove_if_unrunnable(job)
    }

    /// Resets the crash count of a suspect whose `job` has ended without a crash.
    fn clear_suspect(&self, job: &mut Job) {
        if let Some(journal) = &self.journal
            && let [delivery] = &mut job.deliveries[..]
            && delivery.is_suspect
        {
            delivery.is_suspect = false;
            journal.clear_crash_count(delivery.fingerprint);
            self.state.lock().dispatcher.clear_crash_count(delivery.fingerprint);
        }
    }

    /// Drops, fails or dead-letters `job` if its message is past its deadline, defective or expired.
    /// Returns true if it did, which leaves `job` empty.
    fn remove_if_unrunnable(self: &Arc<Self>, job: &mut Job) -> bool {
        let [delivery] = &job.deliveries[..] else { return false };

        if delivery.message.is_past_deadline() {
            self.clear_suspect(job);
            self.update_dispatcher(|dispatcher, now| dispatcher.finish_job(job, now));
            self.receiver_wakeup.notify_one();
        } else if let Some(reason) = delivery.defect.as_ref().map(Error::to_string) {
            if self.options.retry.blocks_key && !delivery.is_at_delivery_limit() {
                let failure = Failure::permanent(reason);
                self.update_dispatcher(|dispatcher, now| dispatcher.fail_job(job, failure, now));
                self.receiver_wakeup.notify_one();
            } else {
                self.dead_letter_job(std::mem::take(job), DeadLetterCause::Failed(reason));
            }
        } else if delivery.message.is_expired() {
            self.dead_letter_job(std::mem::take(job), DeadLetterCause::Expired);
        } else {
            return false;
        }
        true
    }
}
