//! Sends without a spool: messages stay in a bounded memory buffer until the broker confirms them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use lina_core::{Destination, Error, ErrorKind, Message, Result, codec};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::residual_spool::forward_residual_spool;
use super::{
    Forwarder, ForwardingStatus, ForwardingTask, MAX_BATCH_BYTES, MessageSource, StalledNodePolicy,
};
use crate::context::Context;
use crate::node::NodeClient;
use crate::runtime::{closed_error, deadline_after};

const MAX_BUFFER_MESSAGES: usize = 8192;
const MAX_BUFFER_BYTES: usize = 64 << 20;
const MAX_UNREPORTED_ERRORS: usize = MAX_BUFFER_MESSAGES;

/// A buffer with a forwarder. Messages get consecutive sequence numbers, starting at 0.
pub(crate) struct BufferedSender {
    pub(crate) destination: Destination,
    pub(crate) status: Arc<ForwardingStatus>,
    context: Context,
    send_timeout: Duration,
    buffer: Mutex<Buffer>,
    appended: Notify,
    /// The errors of discarded messages that no receipt or flush has returned, by sequence number.
    unreported_errors: Mutex<BTreeMap<u64, Error>>,
}

/// Called with each message that can never be delivered, and the reason.
pub(crate) type RejectionCallback = Box<dyn Fn(&Message, &Error) + Send>;

/// The unsettled messages.
#[derive(Default)]
struct Buffer {
    messages: VecDeque<Message>,
    /// The sequence number of `messages[0]`.
    first_seq: u64,
    byte_count: usize,
}

impl Buffer {
    fn end_seq(&self) -> u64 {
        self.first_seq + self.messages.len() as u64
    }

    fn is_full(&self) -> bool {
        self.messages.len() >= MAX_BUFFER_MESSAGES || self.byte_count >= MAX_BUFFER_BYTES
    }

    fn push(&mut self, message: Message) {
        self.byte_count += codec::encoded_len(&message);
        self.messages.push_back(message);
    }

    fn remove_oldest(&mut self, count: usize) {
        for message in self.messages.drain(..count) {
            self.byte_count -= codec::encoded_len(&message);
        }
        self.first_seq += count as u64;
    }
}

impl BufferedSender {
    /// Opens a sender to `destination` on all of its nodes. It forwards until `context` stops.
    pub(crate) fn open(
        context: &Context,
        destination: Destination,
        policy: StalledNodePolicy,
    ) -> Arc<Self> {
        let status = ForwardingStatus::with_metrics(&context.create_spool_key(&destination));
        let sender = Self::new(context, destination, status);
        context.spawn(sender.clone().run_forwarding_task(policy));
        sender
    }

    /// Like [`Self::open`], for a user's producer. The queue may have used a spool earlier, and the
    /// messages in that spool are forwarded first.
    pub(crate) fn for_producer(context: &Context, destination: Destination) -> Arc<Self> {
        let status = ForwardingStatus::with_metrics(&context.create_spool_key(&destination));
        let sender = Self::new(context, destination, status);
        let this = sender.clone();
        context.spawn(async move {
            forward_residual_spool(&this.context, &this.destination, &this.status).await;
            this.run_forwarding_task(StalledNodePolicy::Fail).await;
        });
        sender
    }

    /// Opens a sender to `destination` on `node` only. It forwards until `context` stops.
    pub(super) fn for_node(
        context: &Context,
        node: &Arc<NodeClient>,
        destination: Destination,
        status: Arc<ForwardingStatus>,
        on_rejection: Option<RejectionCallback>,
    ) -> Arc<Self> {
        let sender = Self::new(context, destination.clone(), status.clone());
        let source = BufferSource::new(sender.clone(), on_rejection);
        context.spawn(Forwarder::new(node.clone(), destination, source, status).run());
        sender
    }

    fn new(
        context: &Context,
        destination: Destination,
        status: Arc<ForwardingStatus>,
    ) -> Arc<Self> {
        Arc::new(Self {
            send_timeout: context.get_queue_settings(&destination).send_timeout(),
            destination,
            status,
            context: context.clone(),
            buffer: Mutex::default(),
            appended: Notify::new(),
            unreported_errors: Mutex::default(),
        })
    }

    async fn run_forwarding_task(self: Arc<Self>, policy: StalledNodePolicy) {
        let task = ForwardingTask {
            context: self.context.clone(),
            destination: self.destination.clone(),
            status: self.status.clone(),
            policy,
        };
        task.run(BufferSource::new(self.clone(), None)).await;
        self.status.close();
    }

    /// The sequence number of the next message to be appended.
    pub(crate) fn end_seq(&self) -> u64 {
        self.buffer.lock().end_seq()
    }

    /// Appends from `messages` until the buffer is full, and returns the new [`Self::end_seq`].
    pub(crate) fn append_until_full(&self, messages: &mut impl Iterator<Item = Message>) -> u64 {
        let mut buffer = self.buffer.lock();
        let previous_end_seq = buffer.end_seq();
        while !buffer.is_full()
            && let Some(message) = messages.next()
        {
            buffer.push(message);
        }
        if buffer.end_seq() > previous_end_seq {
            self.appended.notify_one();
        }
        buffer.end_seq()
    }

    /// Appends `message` and returns its sequence number, or returns it if the buffer is full.
    pub(crate) fn try_append(&self, message: Message) -> Result<u64, Message> {
        let mut buffer = self.buffer.lock();
        if buffer.is_full() {
            return Err(message);
        }
        let seq = buffer.end_seq();
        buffer.push(message);
        self.appended.notify_one();
        Ok(seq)
    }

    /// Appends `message` and returns its sequence number. Fails with [`ErrorKind::Full`] if the
    /// buffer stays full for `capacity_timeout`.
    pub(crate) async fn append(
        &self,
        mut message: Message,
        capacity_timeout: Duration,
    ) -> Result<u64> {
        let deadline = deadline_after(capacity_timeout);
        loop {
            let status_changed = self.status.changed.notified();
            if self.context.stop_token.is_cancelled() {
                return Err(closed_error());
            }
            match self.try_append(message) {
                Ok(seq) => return Ok(seq),
                Err(returned_message) => message = returned_message,
            }
            if self.context.runtime.timeout_at(deadline, status_changed).await.is_none() {
                return Err(self.status.create_error_with_cause(
                    ErrorKind::Full,
                    format_args!(
                        "the send buffer is full ({MAX_BUFFER_MESSAGES} unconfirmed messages or {} MiB)",
                        MAX_BUFFER_BYTES >> 20
                    ),
                ));
            }
        }
    }

    /// Waits until the message `seq` is settled, and returns `Ok` if the broker confirmed it.
    pub(crate) async fn wait_confirmed(&self, seq: u64) -> Result<()> {
        self.status.wait_settled(seq + 1).await?;
        self.report_outcome(seq)
    }

    /// Like [`Self::wait_confirmed`], but fails after the queue's `send_timeout`.
    pub(crate) async fn wait_confirmed_with_timeout(&self, seq: u64) -> Result<()> {
        let deadline = deadline_after(self.send_timeout);
        match self.context.runtime.timeout_at(deadline, self.wait_confirmed(seq)).await {
            Some(outcome) => outcome,
            None => Err(self.status.create_error_with_cause(
                ErrorKind::Timeout,
                format_args!(
                    "the broker has not confirmed the message within send_timeout ({:?}), \
                     and may still receive it",
                    self.send_timeout
                ),
            )),
        }
    }

    /// Returns the outcome of the settled message `seq`, and marks an error as reported.
    pub(crate) fn report_outcome(&self, seq: u64) -> Result<()> {
        let outcome = self.status.get_outcome(seq);
        if outcome.is_err() {
            self.unreported_errors.lock().remove(&seq);
        }
        outcome
    }

    /// Fails if messages were discarded with errors that are still unreported, and marks all of
    /// those errors as reported.
    pub(crate) fn report_discarded_messages(&self) -> Result<()> {
        let errors = std::mem::take(&mut *self.unreported_errors.lock());
        let Some(first_error) = errors.values().next() else { return Ok(()) };
        Err(first_error.context(format_args!(
            "{} of the messages for {} were not sent",
            errors.len(),
            self.destination
        )))
    }
}

/// The forwarder's side of the buffer.
struct BufferSource {
    sender: Arc<BufferedSender>,
    /// The number of buffered messages that the forwarder has read.
    read_count: usize,
    on_rejection: Option<RejectionCallback>,
}

impl BufferSource {
    fn new(sender: Arc<BufferedSender>, on_rejection: Option<RejectionCallback>) -> Self {
        Self { sender, read_count: 0, on_rejection }
    }

    fn remove_settled(&mut self, count: usize) {
        let mut buffer = self.sender.buffer.lock();
        buffer.remove_oldest(count);
        self.read_count -= count;
        self.sender.status.advance_settled_end(buffer.first_seq);
    }
}

impl MessageSource for BufferSource {
    async fn wait_for_messages(&mut self) -> bool {
        while self.sender.buffer.lock().messages.len() <= self.read_count {
            self.sender.appended.notified().await;
        }
        true
    }

    async fn read_batch(&mut self, max_count: usize) -> Result<Option<Vec<Message>>> {
        self.wait_for_messages().await;
        let mut byte_count = 0;
        let mut messages = Vec::new();
        for message in self.sender.buffer.lock().messages.range(self.read_count..).take(max_count) {
            if byte_count >= MAX_BATCH_BYTES {
                break;
            }
            byte_count += message.size();
            messages.push(message.clone());
        }
        self.read_count += messages.len();
        Ok(Some(messages))
    }

    fn settle_forwarded(&mut self, count: usize) -> Result<()> {
        self.sender.status.count_forwarded(count as u64);
        self.remove_settled(count);
        Ok(())
    }

    /// Discards the messages, because there is no spool to park them in. Their senders receive
    /// `reasons` as errors.
    fn settle_parked(&mut self, reasons: Vec<Error>) -> Result<()> {
        let sender = &self.sender;
        let first_seq = sender.buffer.lock().first_seq;
        for (seq, reason) in (first_seq..).zip(&reasons) {
            sender.status.record_failure(seq..seq + 1, reason);
        }

        {
            let mut unreported_errors = sender.unreported_errors.lock();
            let capacity = MAX_UNREPORTED_ERRORS.saturating_sub(unreported_errors.len());
            unreported_errors.extend((first_seq..).zip(reasons.iter().cloned()).take(capacity));
        }

        if let Some(on_rejection) = &self.on_rejection {
            // The messages are cloned so that the callback runs without the buffer's lock.
            let messages: Vec<_> =
                sender.buffer.lock().messages.range(..reasons.len()).cloned().collect();
            for (message, reason) in messages.iter().zip(&reasons) {
                on_rejection(message, reason);
            }
        }

        sender.status.count_parked(reasons.len() as u64);
        self.remove_settled(reasons.len());
        Ok(())
    }

    fn rewind(&mut self) {
        self.read_count = 0;
    }

    fn set_last_error(&mut self, error: Option<&Error>) {
        self.sender.status.set_last_error(error);
    }
}
