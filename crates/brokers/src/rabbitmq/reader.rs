//! The task of a subscription: it waits for the previous consumers, and then buffers deliveries.
//!
//! The task reads continuously, because RabbitMQ disconnects a client that stops reading.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use lina_core::Result;
use lina_core::transport::Delivery;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::connection::Connection;
use super::delivery_limit::LimitGuard;
use super::frames::{self, method};
use super::probe_consumer::ProbeConsumer;
use super::queue_type::QueueType;
use super::{Node, consume, lock, takeover};
use crate::common::delivery_buffer::DeliveryBuffer;
use crate::common::stale_connections::ConnectionGuard;

/// RabbitMQ limits a prefetch only by message count. When the buffer exceeds this size, the
/// subscription drains, and the next one uses a reduced prefetch.
const MAX_BUFFER_BYTES: usize = 96 << 20;
/// After this many consecutive small messages, a subscription with a reduced prefetch drains, and
/// the next one uses the full prefetch.
const SMALL_MESSAGES_TO_RESTORE_PREFETCH: usize = 256;

/// The state that a subscription shares with its [`Reader`].
#[derive(Default)]
pub(super) struct SubscriptionState {
    pub(super) buffer: DeliveryBuffer,
    /// Whether the reader discards new deliveries, so that the subscription can close and be
    /// replaced by one with another prefetch.
    pub(super) is_draining: AtomicBool,
    /// Whether deliveries are delayed by a previous consumer's requeue or by a limit lookup.
    pub(super) is_fetching: AtomicBool,
    pub(super) can_restore_prefetch: AtomicBool,
    pub(super) recent_acks: Mutex<RecentAcks>,
    pub(super) close_token: CancellationToken,
}

/// The time and length of the latest batches of acks, newest first.
#[derive(Default)]
pub(super) struct RecentAcks(VecDeque<(Instant, usize)>);

impl RecentAcks {
    const MAX_BATCH_COUNT: usize = 32;
    const MAX_AGE: Duration = Duration::from_secs(1);

    pub(super) fn record_batch(&mut self, ack_count: usize) {
        self.0.truncate(Self::MAX_BATCH_COUNT - 1);
        self.0.push_front((Instant::now(), ack_count));
    }

    fn count_acks(&self) -> usize {
        self.0
            .iter()
            .filter(|(sent_at, _)| sent_at.elapsed() < Self::MAX_AGE)
            .map(|(_, ack_count)| ack_count)
            .sum()
    }
}

pub(super) struct ReaderOptions {
    pub(super) queue: String,
    pub(super) queue_type: QueueType,
    /// An exclusive queue that exists until the broker detects the loss of the connection.
    pub(super) marker_queue: Option<String>,
    pub(super) is_exclusive: bool,
    pub(super) prefetch: usize,
}

pub(super) struct Reader {
    connection: Connection,
    node: Arc<Node>,
    queue: String,
    queue_type: QueueType,
    is_exclusive: bool,
    has_lock: bool,
    pub(super) prefetch: usize,
    marker_queue: Option<String>,
    connection_guard: Option<ConnectionGuard>,
    /// Whether the broker may have unacknowledged deliveries for this connection.
    is_consuming: bool,
    limit_guard: LimitGuard,
    /// With a reduced prefetch, the largest body size at which the full prefetch fits in the buffer.
    max_small_body_bytes: Option<usize>,
    /// The number of latest consecutive bodies of at most `max_small_body_bytes`.
    small_message_count: usize,
    pub(super) state: Arc<SubscriptionState>,
}

impl Reader {
    pub(super) fn new(connection: Connection, node: Arc<Node>, options: ReaderOptions) -> Self {
        let ReaderOptions { queue, queue_type, marker_queue, is_exclusive, prefetch } = options;
        let reduced_prefetch =
            node.reduced_prefetches.lock().remove(&queue).filter(|reduced| *reduced < prefetch);
        Self {
            limit_guard: LimitGuard::new(node.clone(), &connection, &queue),
            connection,
            node,
            queue,
            queue_type,
            is_exclusive,
            has_lock: false,
            prefetch: reduced_prefetch.unwrap_or(prefetch),
            marker_queue,
            connection_guard: None,
            is_consuming: false,
            max_small_body_bytes: reduced_prefetch.map(|_| MAX_BUFFER_BYTES / prefetch),
            small_message_count: 0,
            state: Arc::new(SubscriptionState { is_fetching: true.into(), ..Default::default() }),
        }
    }

    /// Starts consuming, unless that requires a long wait. In that case [`run`](Self::run) waits.
    pub(super) async fn try_start(&mut self) -> Result<()> {
        if self.node.stale_connections.contains_queue(&self.queue) {
            return Ok(());
        }
        if !self.is_exclusive {
            self.create_connection_guard();
            return self.start_consumer().await;
        }

        self.has_lock = lock::try_acquire(&mut self.connection, &self.node, &self.queue).await?;
        if !self.has_lock
            || takeover::retains_disconnected_consumers(&self.connection, self.queue_type)
        {
            return Ok(());
        }
        self.take_over_queue().await
    }

    async fn wait_and_start(&mut self) -> Result<()> {
        takeover::wait_for_stale_connections(&self.node, &self.queue).await?;
        if self.is_exclusive && !self.has_lock {
            // A standby counts as idle.
            self.state.is_fetching.store(false, Relaxed);
            lock::acquire(&mut self.connection, &self.node, &self.queue).await?;
            self.state.is_fetching.store(true, Relaxed);
        }
        self.take_over_queue().await
    }

    /// Starts consuming when the queue has a leader and, for an exclusive subscription, no consumers.
    async fn take_over_queue(&mut self) -> Result<()> {
        // The guard is created first, so that the next subscription also waits if this one fails here.
        self.create_connection_guard();

        let Self { connection, node, queue, queue_type, .. } = self;
        let probe = ProbeConsumer::start(&node.endpoint, connection, queue, *queue_type).await?;
        if self.is_exclusive {
            takeover::wait_for_previous_consumers(connection, &probe, queue, *queue_type).await?;
        }

        self.start_consumer().await?;
        tokio::spawn(probe.stop(self.queue.clone()));
        Ok(())
    }

    fn create_connection_guard(&mut self) {
        if let Some(marker_queue) = self.marker_queue.take() {
            let guard = self.node.stale_connections.create_guard(&self.queue, marker_queue);
            self.connection_guard = Some(guard);
        }
    }

    async fn start_consumer(&mut self) -> Result<()> {
        self.is_consuming = true;
        consume::start(&mut self.connection, &self.queue, self.prefetch).await?;
        self.state.is_fetching.store(false, Relaxed);
        Ok(())
    }

    /// Reads deliveries until the connection fails or `close_token` is cancelled.
    pub(super) async fn run(mut self) -> Result<()> {
        let state = self.state.clone();
        if let Some(Err(error)) =
            state.close_token.run_until_cancelled(self.read_deliveries()).await
        {
            state.buffer.set_error(error.clone());
            return Err(error);
        }

        if self.is_consuming {
            let recent_ack_count = state.recent_acks.lock().count_acks();
            consume::close_channel(&mut self.connection, &self.queue, recent_ack_count).await?;
            if let Some(guard) = self.connection_guard.take() {
                guard.mark_closed();
            }
        }

        // The broker releases the lock before it responds.
        self.connection.call(method::CLOSE, frames::put_normal_close).await?;
        Ok(())
    }

    async fn read_deliveries(&mut self) -> Result<()> {
        if !self.is_consuming {
            self.wait_and_start().await?;
        }

        let mut deliveries = Vec::new();
        loop {
            let mut next = Some(self.connection.read_next().await?);
            while let Some(incoming) = next {
                if let Some(mut delivery) = consume::extract_delivery(&self.connection, incoming)? {
                    let delivery_count = self.connection.decoder.delivery_count;
                    if delivery_count > 0 && self.queue_type == QueueType::Quorum {
                        delivery.defect =
                            self.check_limit(delivery_count).await.or(delivery.defect);
                    }
                    deliveries.push(delivery);
                }
                next = self.connection.decode_buffered()?;
            }
            self.buffer_deliveries(&mut deliveries);
        }
    }

    /// Returns the reason to dead-letter a message with `delivery_count`, if any.
    async fn check_limit(&mut self, delivery_count: u32) -> Option<lina_core::Error> {
        if self.limit_guard.needs_lookup(delivery_count) {
            self.state.is_fetching.store(true, Relaxed);
            self.limit_guard.look_up_limit(delivery_count).await;
            self.state.is_fetching.store(false, Relaxed);
        }
        self.limit_guard.check_count(delivery_count)
    }

    /// Moves `deliveries` to the buffer, and determines whether the prefetch should change.
    fn buffer_deliveries(&mut self, deliveries: &mut Vec<Delivery>) {
        if self.state.is_draining.load(Relaxed) {
            // The broker requeues these deliveries when the subscription closes.
            deliveries.clear();
            return;
        }
        self.count_small_messages(deliveries);

        let SubscriptionState { buffer, is_draining, can_restore_prefetch, .. } = &*self.state;
        buffer.append(deliveries);
        if buffer.body_bytes() > MAX_BUFFER_BYTES {
            let reduced_prefetch = (buffer.len() / 2).max(1);
            self.node.reduced_prefetches.lock().insert(self.queue.clone(), reduced_prefetch);
            is_draining.store(true, Relaxed);
        }
        can_restore_prefetch
            .store(self.small_message_count >= SMALL_MESSAGES_TO_RESTORE_PREFETCH, Relaxed);
    }

    fn count_small_messages(&mut self, deliveries: &[Delivery]) {
        let Some(max_small_body_bytes) = self.max_small_body_bytes else { return };
        if self.connection.decoder.was_redelivered {
            // Closing now would requeue this subscription's messages after those that were requeued
            // earlier and are still in the queue.
            self.small_message_count = 0;
            return;
        }

        for delivery in deliveries {
            if delivery.message.body().len() <= max_small_body_bytes {
                self.small_message_count += 1;
            } else {
                self.small_message_count = 0;
            }
        }
    }
}
