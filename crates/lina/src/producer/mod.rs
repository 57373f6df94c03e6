//! The public API for sending messages: [`Producer`] and [`Receipt`].

mod commit_scheduler;
mod group_commit;
mod receipt;
mod send_path;
mod send_path_table;
mod spool_sender;

use std::sync::Arc;
use std::time::Duration;

use lina_core::{ErrorKind, Id, Message, Result};

pub use receipt::Receipt;
pub(crate) use send_path::SendPath;
use send_path_table::SendPathEntry;
pub(crate) use send_path_table::SendPathTable;
use spool_sender::CapacityPolicy;

use crate::context::OwnedContext;
use crate::forwarding::Backlog;
use crate::runtime::{closed_error, deadline_after};
use crate::telemetry::{SpanFactory, metrics};

/// Sends messages to one queue. Any task or thread may use it, and the messages of all its clones
/// form one ordered sequence.
#[derive(Clone)]
pub struct Producer {
    context: OwnedContext,
    path: SendPath,
    /// Keeps `path` open.
    _entry: Arc<SendPathEntry>,
    send_timeout: Duration,
    sent_counter: ::metrics::Counter,
}

impl Producer {
    pub(crate) async fn open(context: &OwnedContext, queue: &str) -> Result<Self> {
        let destination = &context.topology.parse_destination(queue)?;
        if context.stop_token.is_cancelled() {
            return Err(closed_error());
        }
        let (entry, path) =
            SendPathTable::for_client(context).get_or_open(context, destination).await?;
        Ok(Self {
            context: context.clone(),
            path,
            _entry: entry,
            send_timeout: context.get_queue_settings(destination).send_timeout(),
            sent_counter: metrics::create_sent_counter(
                context.create_spool_key(destination).to_labels(),
            ),
        })
    }

    #[inline]
    fn span_factory(&self) -> SpanFactory<'_> {
        SpanFactory(&*self.context.topology, self.path.destination())
    }

    /// Sends `message`, and returns its id once it is durable according to the queue's
    /// [`Durability`](crate::Durability).
    ///
    /// With a spool, it never waits for the broker. It waits for free space if the spool is at its
    /// size limit. A message whose send fails or is cancelled may still be delivered.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let lina = Lina::builder().broker("memory:").open().await?;
    /// # let orders = lina.producer("orders").await?;
    /// let id = orders.send(Message::json(&["Emma"])?.with_key("customer-7")).await?;
    /// # Ok(()) }
    /// ```
    #[inline]
    pub async fn send(&self, message: Message) -> Result<Id> {
        self.send_with_timeout(message, self.send_timeout).await
    }

    /// Like [`send`](Self::send), but fails immediately with [`ErrorKind::Full`] if the
    /// spool or the send buffer is full.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let lina = Lina::builder().broker("memory:").open().await?;
    /// # let orders = lina.producer("orders").await?;
    /// match orders.try_send(Message::new("Emma")).await {
    ///     Ok(id) => println!("accepted as {id}"),
    ///     Err(error) if error.kind() == lina::ErrorKind::Full => println!("try later"),
    ///     Err(error) => return Err(error),
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn try_send(&self, message: Message) -> Result<Id> {
        self.send_with_timeout(message, Duration::ZERO).await
    }

    #[inline]
    async fn send_with_timeout(
        &self,
        mut message: Message,
        capacity_timeout: Duration,
    ) -> Result<Id> {
        let (id, span) = self.span_factory().prepare_single_send(&mut message)?;
        let result = match &self.path {
            SendPath::Spool(sender) => sender.send(&message, capacity_timeout).await,
            SendPath::Buffer(sender) => match sender.append(message, capacity_timeout).await {
                Ok(seq) => sender.wait_confirmed_with_timeout(seq).await,
                Err(error) => Err(error),
            },
        };
        result.inspect_err(|_| SpanFactory::mark_failed(&span))?;
        self.sent_counter.increment(1);
        Ok(id)
    }

    /// Assigns `message` its position in the send order, without waiting for the disk. Use it to
    /// keep many messages in flight from one task.
    ///
    /// ```
    /// # async fn example(producer: lina::Producer) -> lina::Result<()> {
    /// let first = producer.enqueue(lina::Message::new("one")).await?;
    /// let second = producer.enqueue(lina::Message::new("two")).await?;
    /// second.durable().await?; // `first` is now durable too
    /// # Ok(()) }
    /// ```
    #[inline]
    pub async fn enqueue(&self, message: Message) -> Result<Receipt> {
        self.enqueue_with_timeout(message, self.send_timeout).await
    }

    /// Like [`enqueue`](Self::enqueue), but fails immediately with [`ErrorKind::Full`] if the
    /// spool or the send buffer is full.
    pub async fn try_enqueue(&self, message: Message) -> Result<Receipt> {
        self.enqueue_with_timeout(message, Duration::ZERO).await
    }

    #[inline]
    async fn enqueue_with_timeout(
        &self,
        mut message: Message,
        capacity_timeout: Duration,
    ) -> Result<Receipt> {
        let (id, _span) = self.span_factory().prepare_single_send(&mut message)?;
        let key_hash = message.key().map(crate::topology::hash_str);
        let seq =
            self.path.enqueue(message, CapacityPolicy::from_timeout(capacity_timeout)).await?;
        self.sent_counter.increment(1);
        Ok(Receipt { id, key_hash, seq, path: self.path.clone() })
    }

    /// Sends `messages` in order, and returns their ids once all of them are durable.
    ///
    /// If any message is invalid, none is sent. If the spool or the send buffer becomes full, the
    /// error includes the number of accepted messages. After any other failure, some messages may
    /// still be delivered, so assign ids to messages that you may resend.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let lina = Lina::builder().broker("memory:").open().await?;
    /// # let orders = lina.producer("orders").await?;
    /// let ids = orders.send_batch(["Emma", "Persuasion"].map(Message::new)).await?;
    /// assert_eq!(ids.len(), 2);
    /// # Ok(()) }
    /// ```
    pub async fn send_batch(&self, messages: impl IntoIterator<Item = Message>) -> Result<Vec<Id>> {
        self.send_batch_with_extra_capacity(messages.into_iter().collect(), 0).await
    }

    /// Like [`send_batch`](Self::send_batch), but the spool may exceed its size limit by
    /// `extra_bytes`.
    pub(crate) async fn send_batch_with_extra_capacity(
        &self,
        mut messages: Vec<Message>,
        extra_bytes: u64,
    ) -> Result<Vec<Id>> {
        let policy = CapacityPolicy { timeout: self.send_timeout, extra_bytes };
        let span = self.span_factory().create_send_span(messages.len());
        let mut ids = Vec::with_capacity(messages.len());
        for (index, message) in messages.iter_mut().enumerate() {
            let id = SpanFactory::prepare_message(&span, message)
                .map_err(|error| error.context(format_args!("message {index} of the batch")))?;
            ids.push(id);
        }

        let mut seqs = Vec::with_capacity(ids.len());
        let mut enqueue_error = None;
        for message in messages {
            match self.path.enqueue(message, policy).await {
                Ok(seq) => seqs.push(seq),
                Err(error) => {
                    enqueue_error = Some(error.context(format_args!(
                        "only the first {} messages of the batch were accepted",
                        seqs.len()
                    )));
                    break;
                }
            }
        }
        self.sent_counter.increment(seqs.len() as u64);

        self.wait_batch_durable(&seqs).await?;
        enqueue_error.map_or(Ok(ids), Err)
    }

    async fn wait_batch_durable(&self, seqs: &[u64]) -> Result<()> {
        let mut result = Ok(());
        // The last message is awaited first, so that the waits for the others return immediately.
        for (index, seq) in seqs.iter().enumerate().rev() {
            let Err(error) = self.path.wait_durable(*seq).await else { continue };
            result = Err(error.context(format_args!(
                "message {index} of the batch failed, and the other messages may be delivered"
            )));
            // `Undeliverable` applies to one message, so continue to find the earliest failure.
            if error.kind() != ErrorKind::Undeliverable {
                break;
            }
        }
        result
    }

    /// Waits until every message sent so far has been forwarded or parked. After `timeout`, it
    /// fails with the error that blocks forwarding, and forwarding continues.
    ///
    /// Without a spool, a rejected message cannot be parked. `flush` then also fails if neither
    /// that message's receipt nor an earlier flush has returned the error.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let lina = Lina::builder().broker("memory:").open().await?;
    /// # let orders = lina.producer("orders").await?;
    /// orders.enqueue(Message::new("Emma")).await?;
    /// orders.flush(Duration::from_secs(10)).await?;
    /// assert_eq!(orders.backlog().waiting, 0);
    /// # Ok(()) }
    /// ```
    pub async fn flush(&self, timeout: Duration) -> Result<()> {
        let Some(result) = self
            .context
            .runtime
            .timeout_at(deadline_after(timeout), self.path.wait_flushed())
            .await
        else {
            let Backlog { queue, waiting, .. } = self.backlog();
            return Err(self.path.status().create_error_with_cause(
                ErrorKind::Timeout,
                format_args!("{waiting} messages for {queue} are still waiting after {timeout:?}"),
            ));
        };
        result?;
        self.path.report_discarded_messages()
    }

    /// Returns the current state of forwarding.
    pub fn backlog(&self) -> Backlog {
        self.path.read_backlog()
    }

    /// Returns true if the spool rejects every message, because a sync has failed or its files were
    /// deleted. After a deletion, [`Lina::producer`](crate::Lina::producer) opens a new spool once
    /// this one is drained. Unlike [`backlog`](Self::backlog), this never blocks on disk I/O.
    pub fn has_stopped(&self) -> bool {
        self.path.has_stopped()
    }

    /// Returns true if no message is waiting in this producer's own spool slot or send buffer.
    pub fn is_drained(&self) -> bool {
        self.path.is_drained()
    }
}

impl std::fmt::Debug for Producer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Producer").field("queue", self.path.destination()).finish_non_exhaustive()
    }
}
