//! Publishes a copy of a message to the dead-letter queue, and then finishes its delivery.

use std::sync::Arc;
use std::time::Duration;

use lina_core::{ErrorKind, Message, Result};

use super::Engine;
use crate::consumer::dead_letter::{build_dead_letter_copy, build_fallback_copies};
use crate::consumer::dispatch::Job;
use crate::forwarding::{BufferedSender, StalledNodePolicy};

pub(super) enum DeadLetterCause {
    /// The message has failed or is defective, for this reason.
    Failed(String),
    Expired,
}

impl Engine {
    /// Starts dead-lettering the only delivery of `job`.
    pub(super) fn dead_letter_job(self: &Arc<Self>, mut job: Job, cause: DeadLetterCause) {
        let Some(delivery) = job.deliveries.first() else { return };
        let is_expired = matches!(cause, DeadLetterCause::Expired);
        let reason = match cause {
            DeadLetterCause::Failed(reason) => reason,
            DeadLetterCause::Expired => "the message expired before it was handled".into(),
        };
        let id = delivery.message.id().cloned();
        let copy =
            build_dead_letter_copy(&delivery.message, &reason, delivery.failures.attempt_count);

        let sequence_number = self.try_enqueue_copy(copy.clone());
        self.update_state(|state| {
            // A failed message could run again after a crash, so its key must stay locked until
            // the copy is confirmed. An expired message never runs.
            if is_expired && sequence_number.is_some() {
                state.dispatcher.unlock_keys(&mut job);
            }
            state.dispatcher.start_dead_lettering(&mut job);
        });

        let engine = self.clone();
        self.context.spawn(async move {
            let queue = &engine.options.queue;
            let id = id.map(tracing::field::display);
            match engine.publish_copy(copy, sequence_number).await {
                Ok(()) => {
                    tracing::warn!(%queue, id, "dead-lettered: {reason:?}");
                    engine.finish_dead_letter(&mut job);
                }
                Err(error) => {
                    tracing::error!(
                        %queue,
                        id,
                        "cannot dead-letter a message, so it stays unacknowledged: {error}"
                    );
                    engine.retry_dead_letter(&mut job);
                }
            }
            engine.receiver_wakeup.notify_one();
        });
    }

    fn finish_dead_letter(&self, job: &mut Job) {
        self.clear_suspect(job);
        self.update_dispatcher(|dispatcher, now| {
            dispatcher.observer().record_dead_letter();
            dispatcher.finish_job(job, now);
        });
    }

    fn retry_dead_letter(&self, job: &mut Job) {
        self.update_dispatcher(|dispatcher, now| {
            dispatcher.retry_job(job, Some(now.add_delay(self.options.retry.max_backoff)), now);
        });
    }

    fn get_dead_letter_sender(&self) -> &BufferedSender {
        self.dead_letter_sender.get_or_init(|| {
            BufferedSender::open(
                &self.context,
                self.options.queue.dead_letter_queue(),
                StalledNodePolicy::Reroute,
            )
        })
    }

    /// Adds `copy` to the sender's buffer, and returns its sequence number. Returns `None` if the
    /// buffer is full.
    fn try_enqueue_copy(&self, copy: Message) -> Option<u64> {
        self.get_dead_letter_sender().try_append(copy).ok()
    }

    /// Waits until the broker has confirmed `copy`, or a smaller fallback if it rejects `copy`.
    /// `sequence_number` is the result of [`Self::try_enqueue_copy`].
    async fn publish_copy(&self, copy: Message, sequence_number: Option<u64>) -> Result<()> {
        let sender = self.get_dead_letter_sender();
        let sequence_number = match sequence_number {
            Some(sequence_number) => sequence_number,
            None => sender.append(copy.clone(), Duration::MAX).await?,
        };
        let mut result = sender.wait_confirmed(sequence_number).await;
        if !is_undeliverable(&result) {
            return result;
        }

        for fallback in build_fallback_copies(&copy) {
            let sequence_number = sender.append(fallback, Duration::MAX).await?;
            result = sender.wait_confirmed(sequence_number).await;
            if !is_undeliverable(&result) {
                break;
            }
        }
        result
    }
}

fn is_undeliverable(result: &Result<()>) -> bool {
    result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Undeliverable)
}
