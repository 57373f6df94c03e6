//! Combines a broker's per-message results, which arrive in any order, into one result per batch.

use std::collections::VecDeque;

use lina_core::transport::{Confirms, PublishError};
use lina_core::{Error, Result};
use tokio::sync::oneshot;

use super::create_task_exited_error;

pub(super) type ConfirmSender = oneshot::Sender<Result<(), PublishError>>;

/// Creates the future of a batch's result, and the sender that resolves it.
pub(super) fn confirm_channel() -> (ConfirmSender, Confirms) {
    let (sender, receiver) = oneshot::channel();
    let confirms = Box::pin(async move {
        match receiver.await {
            Ok(result) => result,
            Err(_) => Err(create_task_exited_error("the publisher was dropped").into()),
        }
    });
    (sender, confirms)
}

/// Tracks the published batches that have no result yet, and resolves them in publish order.
///
/// Each message has a sequence number. The first published message has the number 1.
#[derive(Default)]
pub(crate) struct ConfirmTracker {
    pending_batches: VecDeque<PendingBatch>,
    published_count: u64,
    /// The publisher's first error. If it is set, new batches are rejected.
    error: Option<Error>,
}

struct PendingBatch {
    first_sequence_number: u64,
    /// The result of each message, or `None` if the broker has not responded to that message.
    results: Vec<Option<Result<()>>>,
    /// The number of leading entries of `results` that are `Some`.
    resolved_prefix_len: usize,
    sender: ConfirmSender,
}

impl PendingBatch {
    fn has_all_results(&self) -> bool {
        self.resolved_prefix_len == self.results.len()
    }

    /// Sends the batch's result. `publisher_error` is the error of messages that have no result.
    fn resolve(self, publisher_error: Option<&Error>) {
        let is_confirmed = |result: &Option<Result<()>>| matches!(result, Some(Ok(())));
        let confirmed_count = self.results.iter().take_while(|result| is_confirmed(result)).count();
        let remaining_results = &self.results[confirmed_count..];

        let batch_result = match (remaining_results.first(), publisher_error) {
            (Some(Some(Err(error))), _) => {
                let mut publish_error = PublishError::new(confirmed_count, error.clone());
                publish_error.reordered = remaining_results.iter().any(is_confirmed);
                Err(publish_error)
            }
            (Some(None), Some(error)) => Err(PublishError::new(confirmed_count, error.clone())),
            _ => Ok(()),
        };
        let _ = self.sender.send(batch_result);
    }
}

impl ConfirmTracker {
    /// Registers a batch. Returns the sequence number of its first message, and the future of its
    /// result.
    pub(crate) fn register_batch(&mut self, message_count: usize) -> Result<(u64, Confirms)> {
        if let Some(error) = &self.error {
            return Err(error.clone());
        }

        let first_sequence_number = self.published_count + 1;
        let (sender, confirms) = confirm_channel();
        self.pending_batches.push_back(PendingBatch {
            first_sequence_number,
            results: vec![None; message_count],
            resolved_prefix_len: 0,
            sender,
        });
        self.published_count += message_count as u64;

        // An empty batch already has all of its results.
        self.resolve_complete_batches();
        Ok((first_sequence_number, confirms))
    }

    /// Records `result` for the message with `sequence_number` and, if `is_cumulative` is true, for
    /// every earlier message. A message that already has a result keeps it.
    pub(crate) fn record_result(
        &mut self,
        sequence_number: u64,
        is_cumulative: bool,
        result: Result<()>,
    ) {
        for batch in &mut self.pending_batches {
            if batch.first_sequence_number > sequence_number {
                break;
            }

            let index = (sequence_number - batch.first_sequence_number) as usize;
            let start = if is_cumulative { batch.resolved_prefix_len } else { index };
            let end = index.saturating_add(1).min(batch.results.len());
            for entry in batch.results.get_mut(start..end).unwrap_or_default() {
                entry.get_or_insert_with(|| result.clone());
            }

            let after_prefix = &batch.results[batch.resolved_prefix_len..];
            batch.resolved_prefix_len +=
                after_prefix.iter().take_while(|entry| entry.is_some()).count();
        }
        self.resolve_complete_batches();
    }

    /// Resolves every pending batch, with `error` for messages that have no result, and rejects
    /// new batches. Call this when no further result can arrive.
    pub(crate) fn fail_pending_batches(&mut self, error: Error) {
        for batch in self.pending_batches.drain(..) {
            batch.resolve(Some(&error));
        }
        self.error.get_or_insert(error);
    }

    /// Rejects new batches with `error`. Pending batches can still receive their results.
    pub(crate) fn reject_new_batches(&mut self, error: Error) {
        self.error.get_or_insert(error);
    }

    /// Returns the total number of messages in the pending batches.
    pub(crate) fn pending_message_count(&self) -> usize {
        self.pending_batches.iter().map(|batch| batch.results.len()).sum()
    }

    fn resolve_complete_batches(&mut self) {
        while let Some(batch) = self.pending_batches.pop_front_if(|batch| batch.has_all_results()) {
            batch.resolve(None);
        }
    }
}
