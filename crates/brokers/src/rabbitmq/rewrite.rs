//! Resets the delivery counts of a dead-letter queue while it is browsed.
//!
//! Each browse requeues the messages that it has read, and a policy may limit the number of requeues.
//! A rewrite replaces every message with a copy at the queue's tail, which preserves their order. An
//! original is acknowledged after its copy is confirmed, so a crash can duplicate one batch but loses
//! no message.

use std::sync::Arc;
use std::time::Duration;

use lina_core::transport::{Ack, Delivery, Publisher};
use lina_core::{Destination, Message, Result};

use super::queues::MAX_DELIVERY_LIMIT;
use super::{Node, limit_probe, publisher};

/// This delivery count always causes a rewrite, because the limit probe cannot detect a policy that
/// matches only the queue's exact name.
const MAX_DELIVERY_COUNT: u32 = 3;
/// A publish that takes longer is assumed to be blocked by a resource alarm.
const ALARM_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct Rewrite {
    publisher: Box<dyn Publisher>,
    queue: Destination,
    /// The number of originals that have not been received. The copies follow them in the queue.
    pub(super) unread_count: u64,
    /// The deliveries of the latest batch that the caller has not acknowledged.
    unacked: Vec<Delivery>,
}

impl Rewrite {
    /// Returns `None` if a first message with `delivery_count` needs no rewrite, or if the broker
    /// currently accepts no publishes.
    pub(super) async fn start_if_needed(
        node: &Arc<Node>,
        queue: &str,
        delivery_count: u32,
        message_count: u64,
    ) -> Option<Self> {
        if delivery_count == 0 {
            return None;
        }

        let Ok(Ok(publisher)) = tokio::time::timeout(ALARM_TIMEOUT, open_publisher(node)).await
        else {
            tracing::warn!(queue, "cannot publish copies, so this listing counts as a delivery");
            return None;
        };

        if delivery_count < MAX_DELIVERY_COUNT {
            let measured_limit = limit_probe::measure_limit(
                node,
                queue,
                Some(MAX_DELIVERY_LIMIT),
                MAX_DELIVERY_COUNT,
            )
            .await;
            if !matches!(measured_limit, Ok(Some(_))) {
                return None;
            }
        }

        let queue = Destination::Queue(queue.into());
        Some(Self { publisher, queue, unread_count: message_count, unacked: Vec::new() })
    }

    pub(super) fn record_batch(&mut self, batch: &[Delivery]) {
        self.unread_count = self.unread_count.saturating_sub(batch.len() as u64);
        // A message that cannot be copied stays unacknowledged.
        let is_copyable = |delivery: &&Delivery| {
            delivery.defect.is_none() && self.publisher.validate_message(&delivery.message).is_ok()
        };
        self.unacked = batch.iter().filter(is_copyable).cloned().collect();
    }

    pub(super) fn record_acks(&mut self, acks: &[Ack]) {
        self.unacked.retain(|delivery| !acks.contains(&Ack::One(delivery.tag)));
    }

    /// Publishes copies of the unacknowledged deliveries. Returns an ack for each confirmed copy.
    pub(super) async fn copy_unacked(&mut self) -> Result<Vec<Ack>> {
        let mut unacked = std::mem::take(&mut self.unacked);
        if unacked.is_empty() {
            return Ok(Vec::new());
        }

        let copies = unacked.iter().map(|delivery| delivery.message.clone()).collect();
        if let Err(failure) = self.publisher.publish(&self.queue, copies).await?.await {
            tracing::warn!(queue = %self.queue, "cannot reset delivery counts: {}", failure.error);
            unacked.truncate(failure.confirmed_count);
        }
        Ok(unacked.iter().map(|delivery| Ack::One(delivery.tag)).collect())
    }
}

/// Opens a publisher, and checks for a resource alarm by publishing an unroutable message. During an
/// alarm, the broker would store the copies after it had requeued their originals.
async fn open_publisher(node: &Arc<Node>) -> Result<Box<dyn Publisher>> {
    let mut publisher = publisher::open(node.clone()).await?;
    let unroutable = Message::new("").with_reply_to(format!("lina-{:x}", rand::random::<u128>()));
    let confirms = publisher.publish(&Destination::Replies, vec![unroutable]).await?;
    confirms.await.map_err(|failure| failure.error)?;
    Ok(publisher)
}
