//! Receives and acknowledges messages on one link, for a consumer or a browse.
//!
//! The socket is read only when the consumer has capacity, which applies backpressure to the
//! broker.

use std::collections::VecDeque;
use std::time::Duration;

use lina_core::Result;
use lina_core::transport::{Ack, Delivery, Subscription, Tag, async_trait};

use super::connection::{Connection, Event, Transfer};
use super::delivery_limit::DeliveryLimitGuard;
use super::link::{LinkHandle, LinkKind};
use super::management::RedeliveryPolicy;
use super::mapping::{self, DecodedMessage};
use crate::DeliveryTagMap;
use crate::amqp10::encoder::Encoder;
use crate::amqp10::frames::{self, code};
use crate::common::MAX_RECEIVE_BYTES;
use crate::common::stale_connections::ConnectionGuard;
use crate::common::standby::PendingReturns;

/// A browse ends if no message arrives within this time.
const BROWSE_IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// A consumer's state for the messages that the broker requeues after a connection is lost.
#[derive(Default)]
pub(super) struct RequeueTracking {
    pub(super) policy: RedeliveryPolicy,
    pub(super) pending_returns: PendingReturns,
    /// Records this consumer's connection as stale, unless it is closed normally.
    pub(super) connection_guard: Option<ConnectionGuard>,
}

/// Attaches a receiver link, and grants the initial credit. `prefetch` is `None` for a browse.
pub(super) async fn start_subscription(
    mut connection: Connection,
    link_kind: LinkKind<'_>,
    prefetch: Option<usize>,
    tracking: RequeueTracking,
) -> Result<Box<dyn Subscription>> {
    let link = connection.attach_link(link_kind).await?;
    let is_reply_queue = matches!(link_kind, LinkKind::TemporaryQueue);
    let mut subscription = ArtemisSubscription {
        connection,
        link: link.handle,
        prefetch,
        unacked: DeliveryTagMap::default(),
        read_ahead: VecDeque::new(),
        limit_guard: tracking.policy.delivery_limit.map(DeliveryLimitGuard::new),
        reply_address: is_reply_queue.then_some(link.source_address),
        tracking,
    };
    subscription.send_flow();
    Ok(Box::new(subscription))
}

struct ArtemisSubscription {
    connection: Connection,
    link: LinkHandle,
    /// `None` for a browse, which grants credit for one batch in each `receive`.
    prefetch: Option<usize>,
    unacked: DeliveryTagMap<UnackedDelivery>,
    /// The messages that `renew_leases` has read, and that `receive` has not returned yet.
    read_ahead: VecDeque<Transfer>,
    /// `None` if no delivery limit applies.
    limit_guard: Option<DeliveryLimitGuard>,
    reply_address: Option<String>,
    tracking: RequeueTracking,
}

struct UnackedDelivery {
    delivery_id: u32,
    /// The number of earlier deliveries, or 0 if no delivery limit applies.
    delivery_count: u32,
}

/// Appends frames that settle `delivery_ids` with `outcome`, one for each range of consecutive ids.
fn put_dispositions(out: &mut Vec<u8>, delivery_ids: &[u32], outcome: u64) {
    const IS_RECEIVER: bool = true;
    const IS_SETTLED: bool = true;

    for range in delivery_ids.chunk_by(|id, next_id| id.checked_add(1) == Some(*next_id)) {
        let encode_fields = |disposition: &mut Encoder<'_>| {
            disposition.bool(IS_RECEIVER).uint(range[0]).uint(range[range.len() - 1]);
            disposition.bool(IS_SETTLED).list(outcome, |_| ());
        };
        frames::put_frame(out, code::DISPOSITION, encode_fields, &[]);
    }
}

impl ArtemisSubscription {
    /// Returns the credit that the link should have now, or `None` for a browse.
    fn compute_credit(&self) -> Option<usize> {
        let credit = self.prefetch?.saturating_sub(self.unacked.len() + self.read_ahead.len());
        let Some(guard) = &self.limit_guard else { return Some(credit) };

        // The guard never revokes granted credit. That would leave messages in the broker's send
        // buffer, where they count as delivered.
        let max_credit = guard.get_max_credit().saturating_sub(self.read_ahead.len());
        let granted_credit = self.connection.get_credit(self.link);
        Some(credit.min(max_credit.max(granted_credit)))
    }

    /// Appends a `flow` frame with the current credit, except for a browse.
    fn put_flow(&mut self, out: &mut Vec<u8>) {
        if let Some(credit) = self.compute_credit() {
            self.connection.put_flow(out, self.link, credit);
        }
    }

    fn send_flow(&mut self) {
        let mut out = Vec::new();
        self.put_flow(&mut out);
        self.connection.socket.write_queue.enqueue_unbounded(out);
    }

    /// Sends a `flow` frame if the limit guard now allows more credit than the link has.
    fn grant_additional_credit(&mut self) {
        if self.limit_guard.is_some()
            && self.compute_credit() > Some(self.connection.get_credit(self.link))
        {
            self.send_flow();
        }
    }

    /// Waits for one message, and returns it with the buffered messages that follow it.
    async fn read_batch(&mut self, max_count: usize) -> Result<Vec<Delivery>> {
        self.grant_additional_credit();

        let mut batch = Vec::new();
        let mut batch_bytes = 0;
        while batch.len() < max_count && batch_bytes < MAX_RECEIVE_BYTES {
            let event = match self.read_ahead.pop_front() {
                Some(transfer) => Event::Transfer(transfer),
                None => match self.connection.take_buffered_event()? {
                    Some(event) => event,
                    None if batch.is_empty() => self.connection.read_event().await?,
                    None => break,
                },
            };
            if let Event::Transfer(transfer) = event {
                batch.push(self.create_delivery(&transfer));
                batch_bytes += transfer.payload.len();
            }
        }

        self.grant_additional_credit();
        Ok(batch)
    }

    /// Decodes `transfer`, and records it as unacknowledged.
    fn create_delivery(&mut self, transfer: &Transfer) -> Delivery {
        let DecodedMessage { message, decode_error } = mapping::decode_message(&transfer.payload);
        let mut delivery_count = 0;
        let mut limit_error = None;
        if let Some(guard) = &mut self.limit_guard {
            delivery_count = mapping::decode_delivery_count(&transfer.payload);
            limit_error = guard.record_delivery(delivery_count);
        }

        let unacked = UnackedDelivery { delivery_id: transfer.delivery_id, delivery_count };
        Delivery {
            tag: self.unacked.insert(unacked),
            message,
            defect: limit_error.or(decode_error),
        }
    }

    /// Releases all prefetched messages that `receive` has not returned, if any of them is near the
    /// delivery limit. A paused consumer does not call `receive`, so it cannot dead-letter them.
    /// The broker does not count a released message as delivered.
    async fn release_prefetched_near_limit(&mut self) -> Result<()> {
        let Some(guard) = &mut self.limit_guard else { return Ok(()) };

        let mut read_ahead_bytes: usize =
            self.read_ahead.iter().map(|transfer| transfer.payload.len()).sum();
        let mut is_near_delivery_limit = false;
        while read_ahead_bytes < MAX_RECEIVE_BYTES
            && let Some(event) = self.connection.take_buffered_event()?
        {
            if let Event::Transfer(transfer) = event {
                let delivery_count = mapping::decode_delivery_count(&transfer.payload);
                is_near_delivery_limit |= guard.is_near_delivery_limit(delivery_count);
                read_ahead_bytes += transfer.payload.len();
                self.read_ahead.push_back(transfer);
            }
        }
        if !is_near_delivery_limit {
            return Ok(());
        }

        guard.restrict_window();
        let mut delivery_ids: Vec<_> =
            self.read_ahead.drain(..).map(|transfer| transfer.delivery_id).collect();
        delivery_ids.extend(self.connection.drain_link(self.link).await?);

        let mut out = Vec::new();
        put_dispositions(&mut out, &delivery_ids, code::RELEASED);
        self.connection.socket.write_queue.enqueue(out).await;
        Ok(())
    }

    /// Requests and returns the next batch of a browse. An empty batch ends the browse.
    async fn browse_batch(&mut self, max_count: usize) -> Result<Vec<Delivery>> {
        let mut out = Vec::new();
        self.connection.put_flow(&mut out, self.link, max_count);
        self.connection.socket.write_queue.enqueue_unbounded(out);

        loop {
            match tokio::time::timeout(BROWSE_IDLE_TIMEOUT, self.read_batch(max_count)).await {
                Ok(result) => return result,
                Err(_) if self.connection.has_partial_input() => {}
                Err(_) => return Ok(Vec::new()),
            }
        }
    }
}

#[async_trait]
impl Subscription for ArtemisSubscription {
    async fn receive(&mut self, max_count: usize) -> Result<Vec<Delivery>> {
        if self.prefetch.is_some() {
            self.read_batch(max_count).await
        } else {
            self.browse_batch(max_count).await
        }
    }

    async fn ack(&mut self, acks: &[Ack]) -> Result<()> {
        let mut delivery_ids = Vec::new();
        for delivery in self.unacked.remove_acked(acks) {
            delivery_ids.push(delivery.delivery_id);
            if let Some(guard) = &mut self.limit_guard {
                guard.record_ack(delivery.delivery_count);
            }
        }

        let mut out = Vec::new();
        put_dispositions(&mut out, &delivery_ids, code::ACCEPTED);
        self.put_flow(&mut out);
        self.connection.socket.write_queue.enqueue(out).await;
        Ok(())
    }

    async fn stop_receiving(&mut self) -> Result<()> {
        self.prefetch = Some(0);
        Ok(())
    }

    async fn renew_leases(&mut self, _: &[Tag]) -> Result<()> {
        self.connection.socket.check_connection()?;
        self.release_prefetched_near_limit().await
    }

    fn is_fetching(&self) -> bool {
        self.tracking.pending_returns.is_waiting()
    }

    async fn close(self: Box<Self>) -> Result<()> {
        self.connection.close().await?;
        if let Some(guard) = self.tracking.connection_guard {
            guard.mark_closed();
        }
        Ok(())
    }

    fn reply_address(&self) -> Option<&str> {
        self.reply_address.as_deref()
    }
}
