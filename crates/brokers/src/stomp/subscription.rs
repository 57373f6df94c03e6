//! Receives and acknowledges messages over STOMP.
//!
//! The socket is read only when the consumer has capacity, which applies backpressure to the
//! broker.

use std::sync::Arc;
use std::time::Duration;

use lina_core::transport::{Ack, Delivery, Subscription, Tag, async_trait};
use lina_core::{Destination, ErrorKind, Result};
use tokio_util::task::AbortOnDropHandle;

use super::backup::RedeliveryBackups;
use super::connection::{CUMULATIVE_ACK, Connection, INDIVIDUAL_ACK};
use super::dialect::Product;
use super::errors::convert_error_frame;
use super::frames::{self, Command, Frame};
use super::lock::ConsumerLock;
use super::mapping::{self, DecodedMessage};
use super::{BrokerContext, activemq, hornetq};
use crate::DeliveryTagMap;
use crate::common::stale_connections::ConnectionGuard;
use crate::common::standby::{self, PendingReturns};
use crate::common::{MAX_RECEIVE_BYTES, generate_unique_name};

/// Half of the number of messages that ActiveMQ loads from a queue in one dispatch cycle. Each
/// `ACK` triggers a cycle, so one trigger for this many messages keeps deliveries continuous.
const MESSAGES_PER_DISPATCH: usize = 100;
/// The time without a delivery after which ActiveMQ is assumed to need another dispatch cycle.
const DISPATCH_IDLE_TIMEOUT: Duration = Duration::from_millis(20);

/// The order in which a consumer acknowledges its deliveries.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum AckOrder {
    Any,
    DeliveryOrder,
}

pub(super) struct ConsumerOptions {
    pub(super) is_exclusive: bool,
    pub(super) ack_order: AckOrder,
    pub(super) prefetch: usize,
}

/// Returns a standby subscription if the consumer must wait for the lock or a stale connection.
pub(super) async fn open_consumer(
    broker: Arc<BrokerContext>,
    queue: Destination,
    options: ConsumerOptions,
) -> Result<Box<dyn Subscription>> {
    let is_activemq = broker.dialect.product == Product::ActiveMq;
    // HornetQ returns credit only for the message that an `ACK` names, so it needs individual acks.
    let uses_cumulative_acks = options.ack_order == AckOrder::DeliveryOrder && is_activemq;
    // ActiveMQ has its own exclusive consumers.
    let needs_lock = options.is_exclusive && !is_activemq;

    let client_id = is_activemq.then(generate_unique_name);
    let mut connection = Connection::open_with_client_id(&broker, client_id.as_deref()).await?;
    let must_wait = needs_lock || broker.stale_connections.contains_queue(queue.name());
    let pending_returns = PendingReturns::default();
    let policy = if is_activemq {
        hornetq::RedeliveryPolicy::default()
    } else {
        hornetq::read_redelivery_policy(&broker, &queue, &pending_returns).await?
    };

    let standby_pending_returns = pending_returns.clone();
    let stale_connection_wait = pending_returns.begin_wait();
    let subscribe = async move {
        wait_for_stale_connections(&broker, &queue).await?;
        drop(stale_connection_wait);
        let lock = if needs_lock {
            Some(ConsumerLock::acquire(&broker, &queue, &pending_returns).await?)
        } else {
            None
        };

        let _subscribe_wait = pending_returns.begin_wait();
        let connection_id = client_id.unwrap_or_else(|| connection.session_id.clone());
        let connection_guard = broker.stale_connections.create_guard(queue.name(), connection_id);
        let prefetch = options.prefetch.to_string();
        let is_exclusive = options.is_exclusive.to_string();
        let headers = [
            if uses_cumulative_acks { CUMULATIVE_ACK } else { INDIVIDUAL_ACK },
            ("activemq.prefetchSize", &prefetch),
            ("activemq.exclusive", &is_exclusive),
        ];
        connection.subscribe(&broker.dialect.format_wire_name(&queue), &headers).await?;

        let backups = policy
            .may_have_delivery_limit
            .then(|| RedeliveryBackups::spawn_worker(broker.clone(), &queue));
        let subscription = StompSubscription {
            connection_guard: Some(connection_guard),
            lock,
            uses_cumulative_acks,
            backups,
            pending_returns,
            _requeue_monitor: policy.requeue_monitor,
            ..StompSubscription::new(connection, broker, queue)
        };
        Ok(Box::new(subscription) as Box<dyn Subscription>)
    };
    if must_wait {
        Ok(standby::spawn_subscription(subscribe, standby_pending_returns))
    } else {
        subscribe.await
    }
}

async fn wait_for_stale_connections(broker: &BrokerContext, queue: &Destination) -> Result<()> {
    let wait_for_disconnect = |connection_id: String| async move {
        match broker.dialect.product {
            Product::ActiveMq => activemq::wait_for_disconnect(broker, &connection_id).await,
            Product::HornetQ => hornetq::wait_for_disconnect(broker, &connection_id).await,
        }
    };
    broker.stale_connections.wait_for_requeue(queue.name(), wait_for_disconnect).await
}

pub(super) async fn open_reply_subscription(
    broker: &Arc<BrokerContext>,
) -> Result<Box<dyn Subscription>> {
    let mut connection = Connection::open(broker).await?;
    let reply_address = connection.subscribe_to_temporary(broker).await?;
    let mut subscription = StompSubscription::new(connection, broker.clone(), Destination::Replies);
    subscription.reply_address = Some(reply_address);
    Ok(Box::new(subscription))
}

pub(super) struct StompSubscription {
    pub(super) connection: Connection,
    broker: Arc<BrokerContext>,
    queue: Destination,
    unacked: DeliveryTagMap<UnackedDelivery>,
    /// HornetQ's ids of the dead-lettered, unreadable messages. They are moved to
    /// `QUEUE.unreadable` after this subscription has ended, which requeues them.
    unreadable_ids: Vec<String>,
    /// In a browse, an ack removes a message even if its body is unreadable.
    pub(super) is_browsing: bool,
    /// A browse excludes messages with a later timestamp. The value uses the broker's clock.
    pub(super) max_timestamp: Option<u64>,
    /// The estimated number of deliveries since ActiveMQ last ran a dispatch cycle for the queue.
    deliveries_since_dispatch: usize,
    uses_cumulative_acks: bool,
    /// Set for a reply subscription, whose messages the broker acknowledges automatically.
    reply_address: Option<String>,
    /// Records the connection as stale, unless the subscription ends normally.
    connection_guard: Option<ConnectionGuard>,
    lock: Option<ConsumerLock>,
    backups: Option<RedeliveryBackups>,
    pending_returns: PendingReturns,
    _requeue_monitor: Option<AbortOnDropHandle<()>>,
}

struct UnackedDelivery {
    ack_id: String,
    /// True if the body is unreadable. The dead letter then lacks the body, so the broker must keep
    /// the original message.
    must_keep_original: bool,
}

impl StompSubscription {
    pub(super) fn new(
        connection: Connection,
        broker: Arc<BrokerContext>,
        queue: Destination,
    ) -> Self {
        Self {
            connection,
            broker,
            queue,
            unacked: DeliveryTagMap::default(),
            unreadable_ids: Vec::new(),
            is_browsing: false,
            max_timestamp: None,
            deliveries_since_dispatch: 0,
            uses_cumulative_acks: false,
            reply_address: None,
            connection_guard: None,
            lock: None,
            backups: None,
            pending_returns: PendingReturns::default(),
            _requeue_monitor: None,
        }
    }

    /// Decodes `frame`, and records it as unacknowledged. Returns `None` for an unreadable message
    /// that was already dead-lettered.
    pub(super) fn create_delivery(&mut self, frame: &Frame) -> Option<Delivery> {
        let dialect = self.connection.dialect;
        let DecodedMessage { message, decode_error } = mapping::decode_message(dialect, frame);
        let ack_id = frame.get_header(dialect.ack_id_header).unwrap_or_default();
        let is_unreadable = decode_error.is_some();
        if is_unreadable && self.broker.unmovable_ids.lock().contains(&ack_id) {
            return None;
        }

        if let Some(backups) = &mut self.backups {
            backups.store_if_redelivered(dialect, frame);
        }
        let must_keep_original = is_unreadable && !self.is_browsing;
        let tag = self.unacked.insert(UnackedDelivery { ack_id, must_keep_original });
        self.deliveries_since_dispatch += 1;
        Some(Delivery { tag, message, defect: decode_error })
    }

    fn exceeds_max_timestamp(&self, frame: &Frame) -> bool {
        self.max_timestamp.is_some_and(|max| frame.get_numeric_header("timestamp") > Some(max))
    }

    /// Waits for a message, and triggers a dispatch cycle if ActiveMQ has stopped delivering.
    ///
    /// ActiveMQ loads one page of a queue in each dispatch cycle, and an `ACK` triggers a cycle.
    /// Without acks, deliveries would stop before the prefetch limit is reached.
    async fn wait_for_message(&mut self) -> Result<Frame> {
        let dialect = self.connection.dialect;
        let delivery_threshold = if self.is_browsing { 1 } else { MESSAGES_PER_DISPATCH };
        let may_need_dispatch = dialect.product == Product::ActiveMq
            && self.deliveries_since_dispatch >= delivery_threshold
            && self.reply_address.is_none();

        if may_need_dispatch {
            let read = self.connection.read_message();
            if let Ok(result) = tokio::time::timeout(DISPATCH_IDLE_TIMEOUT, read).await {
                return result;
            }
            self.deliveries_since_dispatch = 0;
            let request = activemq::encode_touch(&dialect.format_wire_name(&self.queue), &[]);
            self.connection.socket.write_queue.enqueue_unbounded(request);
        }
        self.connection.read_message().await
    }

    fn check_lock(&mut self) -> Result<()> {
        match &mut self.lock {
            Some(lock) => lock.check_connection(),
            None => Ok(()),
        }
    }

    /// Ends the subscription so that the broker requeues the unreadable messages, and moves them.
    async fn unsubscribe_and_move_unreadable(&mut self) -> Result<()> {
        self.connection.unsubscribe_all().await?;
        if let Some(guard) = self.connection_guard.take() {
            guard.mark_closed();
        }
        hornetq::move_unreadable_messages(&self.broker, &self.queue, &self.unreadable_ids).await
    }
}

#[async_trait]
impl Subscription for StompSubscription {
    async fn receive(&mut self, max_count: usize) -> Result<Vec<Delivery>> {
        let mut batch = Vec::new();
        let mut batch_bytes = 0;
        while batch.len() < max_count && batch_bytes < MAX_RECEIVE_BYTES {
            let frame = match self.connection.take_buffered_frame()? {
                Some(frame) => frame,
                None if batch.is_empty() => self.wait_for_message().await?,
                None => break,
            };
            match frame.command {
                Command::Message if self.exceeds_max_timestamp(&frame) => break,
                Command::Message => batch.extend(self.create_delivery(&frame)),
                Command::Error => return Err(convert_error_frame(&self.connection.socket, &frame)),
                Command::Connected | Command::Receipt => {}
            }
            batch_bytes += frame.body.len();
        }

        self.check_lock()?;
        Ok(batch)
    }

    async fn ack(&mut self, acks: &[Ack]) -> Result<()> {
        let deliveries = if self.uses_cumulative_acks {
            self.unacked.remove_acked_in_order(acks)
        } else {
            self.unacked.remove_acked(acks)
        };
        if self.reply_address.is_some() {
            return Ok(());
        }
        self.deliveries_since_dispatch =
            self.deliveries_since_dispatch.saturating_sub(deliveries.len() * MESSAGES_PER_DISPATCH);

        let mut out = Vec::new();
        let mut deliveries = deliveries.into_iter().enumerate().peekable();
        while let Some((index, delivery)) = deliveries.next() {
            let UnackedDelivery { ack_id, must_keep_original } = delivery;
            if let Some(backups) = &mut self.backups {
                backups.remove_backup(&ack_id);
            }

            if must_keep_original {
                match self.connection.dialect.product {
                    // A `NACK` moves the message to ActiveMQ's own dead-letter queue.
                    Product::ActiveMq => frames::put_frame(&mut out, "NACK", &[("id", &ack_id)]),
                    Product::HornetQ => self.unreadable_ids.push(ack_id),
                }
                continue;
            }

            // Omit an `ACK` that a later cumulative one covers, unless it is needed to trigger a
            // dispatch cycle.
            let can_omit_ack = self.uses_cumulative_acks
                && !(index + 1).is_multiple_of(MESSAGES_PER_DISPATCH)
                && deliveries.peek().is_some_and(|(_, next)| !next.must_keep_original);
            if !can_omit_ack {
                frames::put_frame(&mut out, "ACK", &[("id", &ack_id)]);
            }
        }
        self.connection.socket.write_queue.enqueue(out).await;
        Ok(())
    }

    async fn renew_leases(&mut self, unacked_tags: &[Tag]) -> Result<()> {
        self.check_lock()?;
        if !self.unreadable_ids.is_empty() && unacked_tags.is_empty() {
            self.unsubscribe_and_move_unreadable().await?;
            // This error makes the consumer open a new subscription.
            let cause = "resubscribing after moving messages that are unreadable over STOMP";
            return Err(self.connection.socket.create_error(ErrorKind::Unreachable, cause));
        }
        self.connection.socket.check_connection()?;

        // A paused consumer does not call `receive`, so back up its prefetched messages here.
        let Some(backups) = &mut self.backups else { return Ok(()) };
        let dialect = self.connection.dialect;
        self.connection.read_ahead(|frame| backups.store_if_redelivered(dialect, frame))
    }

    fn is_fetching(&self) -> bool {
        self.pending_returns.is_waiting()
    }

    async fn close(self: Box<Self>) -> Result<()> {
        // The lock is released when this function returns.
        let Self {
            connection,
            broker,
            queue,
            unreadable_ids,
            connection_guard,
            backups,
            lock: _lock,
            ..
        } = *self;

        connection.close().await?;
        if let Some(guard) = connection_guard {
            guard.mark_closed();
        }
        if let Some(backups) = backups {
            backups.finish_jobs().await;
        }
        if !unreadable_ids.is_empty() {
            hornetq::move_unreadable_messages(&broker, &queue, &unreadable_ids).await?;
        }
        Ok(())
    }

    fn reply_address(&self) -> Option<&str> {
        self.reply_address.as_deref()
    }
}
