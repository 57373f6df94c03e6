//! Browses a queue by consuming its messages and requeuing them on close.
//!
//! AMQP 0-9-1 has no method that reads a message without consuming it.

use std::sync::Arc;
use std::time::Duration;

use lina_core::transport::{Ack, Delivery, QueueInfo, Subscription, async_trait};
use lina_core::{ErrorKind, Result};

use super::connection::Connection;
use super::frames::{self, Incoming, method};
use super::probe_consumer::ProbeConsumer;
use super::queue_type::{self, QueueType};
use super::queues::{self, DeclareMode, DeclareResponse, MAX_DELIVERY_LIMIT};
use super::rewrite::Rewrite;
use super::{Node, consume, limit_probe};
use crate::common::MAX_RECEIVE_BYTES;

const MAX_PREFETCH: usize = u16::MAX as usize;
/// A peek fails if a policy sets a delivery limit of at most this value.
const MAX_PROBED_LIMIT: u32 = 100;
/// The maximum number of messages that a crash during a rewrite can duplicate.
const REWRITE_BATCH_LEN: usize = 512;
/// After this time with no delivery, the browser requests the queue's message count.
const IDLE_TIMEOUT: Duration = Duration::from_millis(500);
/// How many times the consumer count is read before a queue is considered to be in use.
const MAX_CONSUMER_CHECKS: u32 = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BrowseMode {
    /// [`Source::Browse`](lina_core::transport::Source::Browse). The queue may be rewritten.
    DeadLetters,
    /// [`Source::Peek`](lina_core::transport::Source::Peek). The queue must not be changed.
    Peek,
}

pub(super) async fn open(
    node: Arc<Node>,
    queue: &str,
    mode: BrowseMode,
    prefetch: usize,
) -> Result<Box<dyn Subscription>> {
    let mut connection = Connection::open(&node.endpoint).await?;
    if queues::inspect(&mut connection, queue).await?.is_none() {
        let cause = format_args!("queue {queue} does not exist");
        return Err(connection.create_error(ErrorKind::Refused, cause));
    }

    let queue_type = queue_type::require_consumable(&mut connection, queue).await?;
    if !queues::has_no_delivery_limit(&mut connection, queue).await? {
        let cause = format_args!(
            "cannot browse {queue}: it may have a delivery limit, and each browse counts as a \
             delivery"
        );
        return Err(connection.create_error(ErrorKind::Unsupported, cause));
    }
    let is_quorum = queue_type == QueueType::Quorum;
    if is_quorum && mode == BrowseMode::Peek {
        require_no_policy_limit(&node, queue).await?;
    }

    let ready_count = wait_until_unused(&node, &mut connection, queue, queue_type, mode).await?;
    let may_rewrite = is_quorum && mode == BrowseMode::DeadLetters;
    Ok(Box::new(RabbitMqBrowser {
        connection,
        queue: queue.to_owned(),
        prefetch: prefetch.clamp(1, MAX_PREFETCH),
        consumer_count: 0,
        credit: 0,
        ack_count: 0,
        was_reported_empty: false,
        pending_rewrite_check: may_rewrite.then_some(RewriteCheck { node, ready_count }),
        rewrite: None,
    }))
}

/// Fails if a policy sets a delivery limit for `queue`. A peek cannot reset the delivery counts with
/// a rewrite, because the copies would follow the messages that producers send in the meantime.
async fn require_no_policy_limit(node: &Arc<Node>, queue: &str) -> Result<()> {
    let context = format!("cannot check whether a policy sets a delivery limit for {queue}");
    let limit = limit_probe::measure_limit(node, queue, Some(MAX_DELIVERY_LIMIT), MAX_PROBED_LIMIT)
        .await
        .map_err(|error| error.context(context))?;
    let Some(limit) = limit else { return Ok(()) };

    let cause = format_args!(
        "cannot peek at {queue}: a policy sets a delivery limit of {limit}, and each peek counts \
         as a delivery"
    );
    Err(node.endpoint.address.create_error(ErrorKind::Unsupported, cause))
}

/// Waits briefly until `queue` has no consumers, and returns its number of ready messages.
///
/// The count can still include a consumer that has just closed, or another browser's probe consumer.
async fn wait_until_unused(
    node: &Node,
    connection: &mut Connection,
    queue: &str,
    queue_type: QueueType,
    mode: BrowseMode,
) -> Result<u64> {
    for check_index in 0..MAX_CONSUMER_CHECKS {
        if check_index > 0 {
            tokio::time::sleep(Duration::from_millis(rand::random_range(50..150))).await;
        }
        let probe = ProbeConsumer::start(&node.endpoint, connection, queue, queue_type).await?;
        let info = probe.inspect_queue(connection, queue).await?;
        probe.stop(queue.into()).await;
        if info.is_none_or(|info| info.consumers == Some(0)) {
            return Ok(info.map_or(0, |info| info.ready));
        }
    }

    let kind = match mode {
        // The consumer of a dead-letter queue is usually another browser, which closes soon.
        BrowseMode::DeadLetters => ErrorKind::Locked,
        BrowseMode::Peek => ErrorKind::Refused,
    };
    let cause = format_args!(
        "cannot browse {queue}: it has consumers, which would receive messages out of order"
    );
    Err(connection.create_error(kind, cause))
}

/// The arguments for [`Rewrite::start_if_needed`] that are known before the first delivery.
struct RewriteCheck {
    node: Arc<Node>,
    ready_count: u64,
}

struct RabbitMqBrowser {
    connection: Connection,
    queue: String,
    prefetch: usize,
    /// The number of consumers started. Another one starts whenever `credit` is 0.
    consumer_count: u32,
    /// The number of further messages that the broker may send.
    credit: usize,
    ack_count: usize,
    /// Whether the broker has reported an empty queue, and has delivered nothing since.
    was_reported_empty: bool,
    /// `Some` until the first delivery's count determines whether to rewrite the queue.
    pending_rewrite_check: Option<RewriteCheck>,
    rewrite: Option<Rewrite>,
}

impl RabbitMqBrowser {
    /// During a rewrite, replaces the unacknowledged messages of the latest batch with copies.
    async fn replace_unacked(&mut self) -> Result<()> {
        let Some(rewrite) = &mut self.rewrite else { return Ok(()) };
        let acks = rewrite.copy_unacked().await?;
        if !acks.is_empty() {
            self.ack(&acks).await?;
        }
        Ok(())
    }

    /// Reads up to `max_count` deliveries. Returns an empty batch at the end of the queue.
    async fn read_batch(&mut self, max_count: usize) -> Result<Vec<Delivery>> {
        if self.credit == 0 {
            self.add_consumer().await;
        }

        let mut batch = Vec::new();
        let mut batch_bytes = 0;
        while batch.len() < max_count && batch_bytes < MAX_RECEIVE_BYTES {
            let incoming = match self.connection.decode_buffered()? {
                Some(incoming) => incoming,
                None if !batch.is_empty() => break,
                None => self.read_next_or_counts().await?,
            };
            if let Incoming::Method(method::QUEUE_DECLARE_OK, arguments) = incoming {
                let QueueInfo { ready, consumers, .. } = DeclareResponse::decode(arguments).info;
                // This browser is a consumer, so 0 consumers means that the count timed out.
                let is_empty = ready == 0 && consumers > Some(0);
                // The first such response can arrive before the last deliveries.
                if is_empty && self.was_reported_empty {
                    break;
                }
                self.was_reported_empty = is_empty;
            } else if let Some(delivery) = consume::extract_delivery(&self.connection, incoming)? {
                self.credit = self.credit.saturating_sub(1);
                self.was_reported_empty = false;
                batch_bytes += delivery.message.body().len();
                batch.push(delivery);
            }
        }
        Ok(batch)
    }

    async fn add_consumer(&mut self) {
        // The broker requeues in the order of the consumer tags, so each tag must sort after the last.
        let tag = format!("lina-{:09}", self.consumer_count);
        self.consumer_count += 1;
        let request = consume::encode_start(&self.queue, &tag, self.prefetch);
        self.connection.outgoing.enqueue(request).await;
        self.credit = self.prefetch;
    }

    /// Waits for the next method or delivery. Requests the queue's counts after each idle timeout.
    async fn read_next_or_counts(&mut self) -> Result<Incoming> {
        loop {
            if let Ok(result) =
                tokio::time::timeout(IDLE_TIMEOUT, self.connection.read_next()).await
            {
                return result;
            }
            let request = frames::encode(method::QUEUE_DECLARE, |out| {
                queues::put_declare(out, &self.queue, DeclareMode::Passive)
            });
            self.connection.outgoing.enqueue(request).await;
        }
    }

    /// Consumes the messages that were requeued earlier and are still in the queue. Otherwise this
    /// browser's messages would be requeued after them, which would change the order.
    async fn consume_remaining_redeliveries(&mut self) -> Result<()> {
        while self.connection.decoder.was_redelivered {
            if self.credit == 0 {
                let info = queues::inspect(&mut self.connection, &self.queue).await?;
                let ready_count = info.map_or(0, |info| info.ready as usize);
                self.prefetch = (self.prefetch * 2).clamp(16, MAX_PREFETCH).min(ready_count);
            }
            if self.prefetch == 0 || self.read_batch(MAX_PREFETCH).await?.is_empty() {
                break;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Subscription for RabbitMqBrowser {
    async fn receive(&mut self, max_count: usize) -> Result<Vec<Delivery>> {
        self.replace_unacked().await?;

        let max_count = match &self.rewrite {
            Some(rewrite) => max_count.min(REWRITE_BATCH_LEN).min(rewrite.unread_count as usize),
            None => max_count,
        };
        let batch =
            if let Some(RewriteCheck { node, ready_count }) = self.pending_rewrite_check.take() {
                // The first message has the highest delivery count.
                let first_batch = self.read_batch(1).await?;
                let delivery_count = self.connection.decoder.delivery_count;
                self.rewrite =
                    Rewrite::start_if_needed(&node, &self.queue, delivery_count, ready_count).await;
                first_batch
            } else {
                self.read_batch(max_count).await?
            };

        if let Some(rewrite) = &mut self.rewrite {
            rewrite.record_batch(&batch);
        }
        Ok(batch)
    }

    async fn ack(&mut self, acks: &[Ack]) -> Result<()> {
        if let Some(rewrite) = &mut self.rewrite {
            rewrite.record_acks(acks);
        }
        self.connection.outgoing.enqueue(frames::encode_acks(acks)).await;
        self.ack_count += acks.len();
        self.credit += acks.len();
        Ok(())
    }

    async fn prepare_close(&mut self) -> Result<bool> {
        Ok(self.rewrite.is_some() && !self.receive(REWRITE_BATCH_LEN).await?.is_empty())
    }

    async fn close(mut self: Box<Self>) -> Result<()> {
        while self.prepare_close().await? {}
        if self.rewrite.is_none() {
            self.consume_remaining_redeliveries().await?;
        }

        consume::close_channel(&mut self.connection, &self.queue, self.ack_count).await?;
        self.connection.close().await;
        Ok(())
    }
}
