//! A subscription's background task, which pulls messages, sends acks and renews leases.
//!
//! The task reads the connection continuously, so it also responds to the server's pings and to
//! the liveness probes of other subscriptions.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use lina_core::transport::{Ack, Delivery};
use lina_core::{ErrorKind, Result};
use serde_json::Value;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, MissedTickBehavior};

use super::clock::ServerClock;
use super::connection::{Connection, SubscriptionId};
use super::delivery_limit::{DeliveryLimit, dead_letter_final_deliveries};
use super::frames::{self, ACK_SUBJECT_PREFIX, Packet};
use super::pull_request::{self, PullRequests};
use super::queue::Queue;
use super::redelivery::{ConsumerStatus, RedeliveryMonitor};
use super::{lock, mapping, recovery};
use crate::DeliveryTagMap;
use crate::common::delivery_buffer::DeliveryBuffer;

const MIN_RENEW_INTERVAL: Duration = Duration::from_millis(20);
const MAX_RENEW_INTERVAL: Duration = Duration::from_secs(1);
/// How long recovery waits for each further redelivery.
const RECOVERY_READ_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_BUFFERED_BYTES: usize = 32 << 20;

/// The state that the task shares with its subscription.
#[derive(Default)]
pub(super) struct SubscriptionState {
    pub(super) buffer: DeliveryBuffer,
    /// Notified when the subscription has removed deliveries from `buffer`.
    pub(super) deliveries_received: Notify,
    /// Whether the consumer has messages that this subscription cannot pull yet.
    pub(super) is_fetching: AtomicBool,
}

/// The queue to consume. A subscription to replies has none.
pub(super) struct PullSource {
    pub(super) queue: Queue,
    /// For an exclusive subscription, the stream that stores the lock.
    pub(super) lock_stream: Option<String>,
}

struct UnackedDelivery {
    ack_subject: Box<[u8]>,
    received_at: Instant,
}

pub(super) struct Puller {
    connection: Connection,
    state: Arc<SubscriptionState>,
    prefetch: usize,
    consumer_config: Value,
    unacked: DeliveryTagMap<UnackedDelivery>,
    pull_requests: PullRequests,
    server_clock: ServerClock,
    last_ack_subject: Option<Box<[u8]>>,
    /// Whether this subscription expects to receive every delivery of the consumer.
    is_sole_reader: bool,
    last_consumer_sequence: Option<u64>,
    delivery_limit: Option<DeliveryLimit>,
}

/// The subscription closes this channel to stop the task.
type AckReceiver = mpsc::UnboundedReceiver<Vec<Ack>>;

impl Puller {
    pub(super) fn new(
        connection: Connection,
        state: Arc<SubscriptionState>,
        prefetch: usize,
    ) -> Self {
        Self {
            connection,
            state,
            prefetch,
            consumer_config: Value::Null,
            unacked: DeliveryTagMap::default(),
            pull_requests: PullRequests::default(),
            server_clock: ServerClock::default(),
            last_ack_subject: None,
            is_sole_reader: false,
            last_consumer_sequence: None,
            delivery_limit: None,
        }
    }

    /// Runs the task. An error also fails the subscription's `receive`.
    pub(super) async fn run(mut self, source: Option<PullSource>, acks: AckReceiver) -> Result<()> {
        let result = self.run_until_closed(source.as_ref(), acks).await;
        result.inspect_err(|error| self.state.buffer.set_error(error.clone()))
    }

    async fn run_until_closed(
        &mut self,
        source: Option<&PullSource>,
        mut acks: AckReceiver,
    ) -> Result<()> {
        if let Some(source) = source {
            let recovery = tokio::select! {
                result = self.lock_and_recover(source) => result?,
                None = acks.recv() => return Ok(()),
            };
            self.consumer_config = recovery.consumer_config;
            self.delivery_limit = DeliveryLimit::from_config(&self.consumer_config);
            pull_request::subscribe_to_deliveries(&self.connection);
            self.pull_redeliveries(&source.queue, recovery.redelivery_count).await?;
        }

        let queue = source.map(|source| &source.queue);
        self.run_event_loop(queue, &mut acks).await?;
        self.close(queue).await
    }

    async fn lock_and_recover(&mut self, source: &PullSource) -> Result<recovery::Recovery> {
        let connection = &mut self.connection;
        let is_fetching = &self.state.is_fetching;
        if let Some(stream) = &source.lock_stream {
            self.is_sole_reader =
                lock::acquire_lock(connection, &source.queue, stream, is_fetching).await?;
        }
        recovery::recover_unacked(connection, &source.queue, is_fetching).await
    }

    /// Pulls up to `count` messages whose leases have expired, and buffers them in stream order.
    async fn pull_redeliveries(&mut self, queue: &Queue, count: usize) -> Result<()> {
        let mut packets = Vec::new();
        let mut body_bytes = 0;
        while packets.len() < count && body_bytes < MAX_BUFFERED_BYTES {
            self.request_messages(queue, count - packets.len());
            let read = self.connection.read_packet();
            let Ok(result) = tokio::time::timeout(RECOVERY_READ_TIMEOUT, read).await else { break };
            let packet = result?;
            if self.handle_packet(&packet, Some(queue))? {
                body_bytes += packet.body.len();
                packets.push(packet);
            }
        }

        packets.sort_by_cached_key(Packet::parse_stream_sequence);
        let mut deliveries = Vec::new();
        for packet in packets {
            deliveries.push(self.create_delivery(packet, Some(queue), Instant::now()).await);
        }
        self.buffer_deliveries(&mut deliveries);
        Ok(())
    }

    async fn run_event_loop(
        &mut self,
        queue: Option<&Queue>,
        ack_receiver: &mut AckReceiver,
    ) -> Result<()> {
        // Leases must not expire, because each expiry increments the message's delivery count.
        let renew_interval = match self.consumer_config["ack_wait"].as_u64() {
            Some(nanos) => {
                (Duration::from_nanos(nanos) / 4).clamp(MIN_RENEW_INTERVAL, MAX_RENEW_INTERVAL)
            }
            None => MAX_RENEW_INTERVAL,
        };
        let mut ticks = tokio::time::interval(renew_interval / 4);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut renewed_at = Instant::now();
        let mut monitor = RedeliveryMonitor::new(&self.consumer_config, renewed_at);
        let mut has_acked_since_tick = false;
        let mut deliveries = Vec::new();

        loop {
            self.connection.unacked_count = self.unacked.len();
            if let Some(queue) = queue {
                self.request_messages(queue, self.get_credit());
            }
            tokio::select! {
                biased;
                acks = ack_receiver.recv() => {
                    let Some(acks) = acks else { return Ok(()) };
                    self.send_acks(&acks);
                    has_acked_since_tick = true;
                }
                now = ticks.tick() => {
                    self.pull_requests.remove_expired_request(now);
                    if now >= renewed_at + renew_interval {
                        self.send_ack_for_unacked(b"+WPI", renewed_at);
                        renewed_at = now;
                    }
                    if std::mem::take(&mut has_acked_since_tick) || !self.unacked.is_empty() {
                        monitor.restart(now);
                    } else if let Some(queue) = queue {
                        self.poll_consumer_status(&mut monitor, queue, now)?;
                    }
                }
                // With a delivery limit, the credit depends on the length of the buffer.
                () = self.state.deliveries_received.notified(),
                    if self.delivery_limit.is_some() => {}
                result = self.connection.read_packet() => {
                    let mut next_packet = Some(result?);
                    let now = Instant::now();
                    while let Some(packet) = next_packet {
                        if packet.is_for(SubscriptionId::Responses) {
                            monitor.record_response(&packet);
                        }
                        self.check_for_gap(&packet)?;
                        if self.handle_packet(&packet, queue)? {
                            deliveries.push(self.create_delivery(packet, queue, now).await);
                        }
                        next_packet = self.connection.take_buffered_packet()?;
                    }
                    self.buffer_deliveries(&mut deliveries);
                }
            }
        }
    }

    fn buffer_deliveries(&self, deliveries: &mut Vec<Delivery>) {
        if !deliveries.is_empty() {
            self.state.buffer.append(deliveries);
            self.state.is_fetching.store(false, Ordering::Relaxed);
        }
    }

    /// Fails if a sole reader has missed a delivery, for example because a cluster node failed. The
    /// server would redeliver that message after later ones, but a new subscription recovers it
    /// first.
    fn check_for_gap(&mut self, packet: &Packet) -> Result<()> {
        if !self.is_sole_reader || !packet.is_for(SubscriptionId::Deliveries) {
            return Ok(());
        }
        let Some(sequence) = packet.parse_consumer_sequence() else { return Ok(()) };
        let Some(previous_sequence) = self.last_consumer_sequence.replace(sequence) else {
            return Ok(());
        };

        let expected = previous_sequence.saturating_add(1);
        if sequence > expected {
            let cause =
                format_args!("consumer sequence gap: expected {expected}, received {sequence}");
            return Err(self.connection.create_error(ErrorKind::Unreachable, cause));
        }
        Ok(())
    }

    fn poll_consumer_status(
        &mut self,
        monitor: &mut RedeliveryMonitor,
        queue: &Queue,
        now: Instant,
    ) -> Result<()> {
        let Some(status) = monitor.poll_status(&mut self.connection, queue, now) else {
            return Ok(());
        };
        if status == ConsumerStatus::Empty && queue.is_superseded {
            // The error makes Lina resubscribe, and the next subscription reads the newer stream.
            let cause = format_args!("the stream {} has no more dead letters", queue.stream);
            return Err(self.connection.create_error(ErrorKind::Unreachable, cause));
        }
        let is_fetching = status == ConsumerStatus::RedeliveryPending || queue.is_superseded;
        self.state.is_fetching.store(is_fetching, Ordering::Relaxed);
        Ok(())
    }

    fn get_credit(&self) -> usize {
        let credit = self.prefetch.saturating_sub(self.unacked.len());
        let Some(limit) = &self.delivery_limit else { return credit };
        credit.min(limit.get_buffer_capacity().saturating_sub(self.state.buffer.len()))
    }

    /// Sends a pull request for `credit` messages, unless one is open or the buffer is full.
    fn request_messages(&mut self, queue: &Queue, credit: usize) {
        if !self.pull_requests.has_open_request()
            && credit > 0
            && self.state.buffer.body_bytes() < MAX_BUFFERED_BYTES
        {
            self.pull_requests.send_request(&self.connection, queue, &self.consumer_config, credit);
        }
    }

    /// Updates the open pull request. Returns true if `packet` is a message to deliver.
    fn handle_packet(&mut self, packet: &Packet, queue: Option<&Queue>) -> Result<bool> {
        if !packet.is_for(SubscriptionId::Deliveries) {
            return Ok(false);
        }
        if queue.is_some() && !packet.has_ack_subject() {
            self.pull_requests.handle_status(&self.connection, packet)?;
            return Ok(false);
        }
        self.pull_requests.record_delivery();
        Ok(true)
    }

    /// Decodes `packet`, and records it as unacknowledged.
    async fn create_delivery(
        &mut self,
        packet: Packet,
        queue: Option<&Queue>,
        now: Instant,
    ) -> Delivery {
        let mut message = mapping::decode_message(&packet.headers, packet.body.clone());
        if let Some(deadline) = message.deadline() {
            let queue_time =
                self.server_clock.measure_queue_time(&self.connection.address, &packet).await;
            let deadline = deadline.checked_sub(queue_time).unwrap_or_else(std::time::Instant::now);
            message = message.with_deadline(Some(deadline));
        }
        if queue.is_some()
            && message.id().is_none()
            && let Some(id) = packet.derive_position_id()
        {
            message = message.with_id(id);
        }

        let ack_subject = packet.reply_subject[..].into();
        let tag = self.unacked.insert(UnackedDelivery { ack_subject, received_at: now });
        let defect = self.delivery_limit.as_mut().and_then(|limit| {
            limit.record_delivery(tag, &message, packet.parse_delivery_count().unwrap_or(1))
        });
        Delivery { tag, message, defect }
    }

    fn send_acks(&mut self, acks: &[Ack]) {
        let acked = self.unacked.remove_acked(acks);
        if let Some(limit) = &mut self.delivery_limit {
            limit.record_acks(acked.len(), |tag| self.unacked.get(tag).is_some());
        }

        let mut output = Vec::new();
        for UnackedDelivery { ack_subject, .. } in acked {
            if ack_subject.starts_with(ACK_SUBJECT_PREFIX) {
                frames::encode_publish(&mut output, &ack_subject, "", &[], &[]);
                self.last_ack_subject = Some(ack_subject);
            }
        }
        self.connection.socket.write_queue.enqueue_unbounded(output);
    }

    /// Sends `ack_type` for each unacknowledged delivery that arrived no later than `cutoff`.
    /// `+WPI` (work in progress) renews the lease, and `-NAK` ends it.
    fn send_ack_for_unacked(&self, ack_type: &[u8], cutoff: Instant) {
        let mut output = Vec::new();
        for delivery in self.unacked.iter().take_while(|delivery| delivery.received_at <= cutoff) {
            if delivery.ack_subject.starts_with(ACK_SUBJECT_PREFIX) {
                frames::encode_publish(&mut output, &delivery.ack_subject, "", &[], ack_type);
            }
        }
        self.connection.socket.write_queue.enqueue_unbounded(output);
    }

    /// Returns the unacknowledged deliveries to the queue, and waits until the server has processed
    /// every ack.
    async fn close(&mut self, queue: Option<&Queue>) -> Result<()> {
        // Messages that are in transit must be returned too.
        self.connection.unsubscribe(SubscriptionId::Deliveries);
        let ping_number = self.connection.send_ping();
        let now = Instant::now();
        while self.connection.last_confirmed_ping() < ping_number {
            let packet = self.connection.read_packet().await?;
            if packet.is_for(SubscriptionId::Deliveries) && packet.has_ack_subject() {
                self.create_delivery(packet, queue, now).await;
            }
        }

        let mut final_deliveries = Vec::new();
        if let Some(limit) = self.delivery_limit.take() {
            for (tag, message) in limit.final_deliveries {
                if let Some(delivery) = self.unacked.remove_acked(&[Ack::One(tag)]).pop() {
                    final_deliveries.push((delivery.ack_subject, message));
                }
            }
        }
        self.send_ack_for_unacked(b"-NAK", now);
        if let Some(queue) = queue {
            dead_letter_final_deliveries(&mut self.connection, queue, final_deliveries).await?;
        }

        // The response to a repeated ack shows that the server has processed the earlier acks.
        if let Some(subject) = &self.last_ack_subject {
            self.connection.request(subject, &[], b"+ACK").await?;
        }
        self.connection.unsubscribe(SubscriptionId::Presence);
        self.connection.unsubscribe(SubscriptionId::LockHolder);
        self.connection.flush().await
    }
}
