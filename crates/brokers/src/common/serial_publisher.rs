//! A publisher that has one batch in flight at a time, and merges the batches that are queued.
//!
//! If each batch is a transaction, the broker cannot store a message after one that it rejected.

use std::sync::Arc;

use lina_core::transport::{BlockedReasonFn, Confirms, PublishError, Publisher, async_trait};
use lina_core::{Destination, Error, ErrorKind, Message, Result};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::confirm_tracker::{ConfirmSender, confirm_channel};
use super::create_task_exited_error;

/// Merging stops when the merged batch has at least this many messages.
const MERGE_LIMIT_MESSAGES: usize = 1024;
/// Merging stops when the bodies of the merged batch have at least this total size.
const MERGE_LIMIT_BYTES: usize = 1 << 20;

/// The protocol-specific part of a serial publisher.
#[async_trait]
pub(crate) trait BatchWriter: Send + 'static {
    /// Publishes `messages`, and waits until the broker has confirmed all of them.
    async fn write_batch(
        &mut self,
        destination: &Destination,
        messages: Vec<Message>,
    ) -> Result<(), PublishError>;

    /// Processes incoming frames between batches until the connection fails, and returns the
    /// error. This method must be cancel safe.
    async fn wait_for_connection_error(&mut self) -> Error;
}

/// The reason why the broker currently blocks the publisher, or `None` if it does not.
pub(crate) type BlockedReason = Arc<Mutex<Option<&'static str>>>;

/// The messages of one call to `Publisher::publish`.
struct QueuedBatch {
    destination: Destination,
    messages: Vec<Message>,
    confirm_sender: ConfirmSender,
}

/// The receiving end of the channel of batches, with one batch of lookahead.
struct BatchQueue {
    receiver: mpsc::UnboundedReceiver<QueuedBatch>,
    /// A batch that was received but could not be merged. It precedes those in `receiver`.
    unmerged_batch: Option<QueuedBatch>,
}

/// Consecutive batches for one destination, which are written as one batch.
struct MergedBatch {
    destination: Destination,
    messages: Vec<Message>,
    parts: Vec<MergedPart>,
}

/// One of the original batches in a [`MergedBatch`].
struct MergedPart {
    message_count: usize,
    confirm_sender: ConfirmSender,
}

struct SerialPublisher<V> {
    batch_sender: mpsc::UnboundedSender<QueuedBatch>,
    validator: V,
    blocked_reason: BlockedReason,
    _writer_task: AbortOnDropHandle<()>,
}

/// Spawns the task that drives `writer`, and returns the publisher that queues batches for it.
/// `validator` must fail for a message that the broker always rejects.
pub(crate) fn spawn_publisher(
    writer: impl BatchWriter,
    validator: impl Fn(&Message) -> Result<()> + Send + 'static,
    blocked_reason: BlockedReason,
) -> Box<dyn Publisher> {
    // The forwarder's window bounds the number of messages in this channel.
    let (batch_sender, receiver) = mpsc::unbounded_channel();
    let queue = BatchQueue { receiver, unmerged_batch: None };
    let writer_task = AbortOnDropHandle::new(tokio::spawn(run_writer(writer, queue)));
    Box::new(SerialPublisher { batch_sender, validator, blocked_reason, _writer_task: writer_task })
}

/// Writes batches until the first error, then fails every later batch with that error.
async fn run_writer(mut writer: impl BatchWriter, mut queue: BatchQueue) {
    let error = loop {
        let first_batch = match queue.unmerged_batch.take() {
            Some(batch) => batch,
            None => tokio::select! {
                Some(batch) = queue.receiver.recv() => batch,
                error = writer.wait_for_connection_error() => break error,
            },
        };

        let MergedBatch { destination, messages, parts } = queue.merge_batches(first_batch);
        let result = writer.write_batch(&destination, messages).await;
        send_part_results(parts, &result);
        if let Err(publish_error) = result {
            break publish_error.error;
        }
    };

    drop(writer);
    queue.fail_all_batches(error).await;
}

impl BatchQueue {
    /// Merges `first_batch` with the queued batches that follow it and have the same destination.
    fn merge_batches(&mut self, first_batch: QueuedBatch) -> MergedBatch {
        let QueuedBatch { destination, mut messages, confirm_sender } = first_batch;
        let mut parts = vec![MergedPart { message_count: messages.len(), confirm_sender }];
        let mut body_bytes = sum_body_bytes(&messages);

        while let Ok(batch) = self.receiver.try_recv() {
            let is_full = messages.len() >= MERGE_LIMIT_MESSAGES || body_bytes >= MERGE_LIMIT_BYTES;
            if is_full || batch.destination != destination {
                self.unmerged_batch = Some(batch);
                break;
            }
            body_bytes += sum_body_bytes(&batch.messages);
            parts.push(MergedPart {
                message_count: batch.messages.len(),
                confirm_sender: batch.confirm_sender,
            });
            messages.extend(batch.messages);
        }
        MergedBatch { destination, messages, parts }
    }

    /// Fails each queued and future batch with `error`, until the publisher is dropped.
    async fn fail_all_batches(mut self, error: Error) {
        if let Some(batch) = self.unmerged_batch {
            let _ = batch.confirm_sender.send(Err(error.clone().into()));
        }
        while let Some(batch) = self.receiver.recv().await {
            let _ = batch.confirm_sender.send(Err(error.clone().into()));
        }
    }
}

/// Splits the result of a merged batch into one result for each of its `parts`.
fn send_part_results(parts: Vec<MergedPart>, merged_result: &Result<(), PublishError>) {
    // The result for the messages from the start of the current part.
    let mut remaining_result = merged_result.clone();
    for part in parts {
        let part_result = match &mut remaining_result {
            Ok(()) => Ok(()),
            Err(publish_error) if publish_error.confirmed_count >= part.message_count => {
                publish_error.confirmed_count -= part.message_count;
                Ok(())
            }
            Err(publish_error) => {
                // No message of a later part counts as confirmed.
                let later_parts_error = PublishError::new(0, publish_error.error.clone());
                Err(std::mem::replace(publish_error, later_parts_error))
            }
        };
        let _ = part.confirm_sender.send(part_result);
    }
}

/// Changes the error kind from `Undeliverable` to `Refused` if the batch has several messages.
///
/// The broker does not identify which message of a batch is too large. Publishing the messages
/// again one at a time identifies it.
pub(crate) fn downgrade_batch_error(
    mut publish_error: PublishError,
    message_count: usize,
) -> PublishError {
    if publish_error.error.kind() == ErrorKind::Undeliverable && message_count > 1 {
        publish_error.error = publish_error.error.with_kind(ErrorKind::Refused);
    }
    publish_error
}

fn sum_body_bytes(messages: &[Message]) -> usize {
    messages.iter().map(|message| message.body().len()).sum()
}

#[async_trait]
impl<V: Fn(&Message) -> Result<()> + Send> Publisher for SerialPublisher<V> {
    fn validate_message(&self, message: &Message) -> Result<()> {
        (self.validator)(message)
    }

    async fn publish(
        &mut self,
        destination: &Destination,
        messages: Vec<Message>,
    ) -> Result<Confirms> {
        let (confirm_sender, confirms) = confirm_channel();
        let batch = QueuedBatch { destination: destination.clone(), messages, confirm_sender };
        self.batch_sender.send(batch).map_err(create_task_exited_error)?;
        Ok(confirms)
    }

    fn blocked_reason_fn(&self) -> BlockedReasonFn {
        let blocked_reason = self.blocked_reason.clone();
        Box::new(move || blocked_reason.lock().map(String::from))
    }
}
