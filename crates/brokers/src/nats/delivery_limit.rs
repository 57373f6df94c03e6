//! Prevents message loss on an existing consumer that has `max_deliver` set.
//!
//! The server never redelivers a message after that many deliveries, and each restart adds one
//! delivery to every prefetched message.

use lina_core::transport::Tag;
use lina_core::{Error, ErrorKind, Message, Result};
use serde_json::Value;

use super::connection::Connection;
use super::queue::Queue;
use super::{jetstream, mapping};
use crate::common::optional_headers::DEAD_REASON_HEADER;

pub(super) struct DeliveryLimit {
    max_deliver: u64,
    /// The number of acks since the last redelivery.
    acked_count: usize,
    /// The deliveries that the server would not repeat.
    pub(super) final_deliveries: Vec<(Tag, Message)>,
}

impl DeliveryLimit {
    pub(super) fn from_config(consumer_config: &Value) -> Option<Self> {
        let max_deliver = consumer_config["max_deliver"].as_u64().filter(|limit| *limit > 0)?;
        Some(Self { max_deliver, acked_count: 0, final_deliveries: Vec::new() })
    }

    /// Returns how many deliveries the adapter may buffer. The capacity grows with each ack. It
    /// stays at 1 if a single restart would bring every buffered message to `max_deliver`.
    pub(super) fn get_buffer_capacity(&self) -> usize {
        if self.max_deliver > 2 { self.acked_count.saturating_add(1) } else { 1 }
    }

    pub(super) fn record_acks(&mut self, count: usize, is_unacked: impl Fn(Tag) -> bool) {
        self.acked_count = self.acked_count.saturating_add(count);
        self.final_deliveries.retain(|(tag, _)| is_unacked(*tag));
    }

    /// Returns an error if the message must be dead-lettered on arrival.
    pub(super) fn record_delivery(
        &mut self,
        tag: Tag,
        message: &Message,
        delivery_count: u64,
    ) -> Option<Error> {
        if delivery_count > 1 {
            self.acked_count = 0;
        }
        if delivery_count >= self.max_deliver {
            self.final_deliveries.push((tag, message.clone()));
        }

        // A limit above 3 leaves one delivery in reserve, for a crash before the dead letter is
        // stored.
        let threshold = if self.max_deliver > 3 { self.max_deliver - 1 } else { self.max_deliver };
        (delivery_count >= threshold).then(|| {
            let cause = format_args!(
                "the message was delivered {delivery_count} times, and the consumer's \
                 max_deliver is {}",
                self.max_deliver
            );
            Error::new(ErrorKind::DeliveryLimit, cause)
        })
    }
}

/// Dead-letters and acknowledges the final deliveries that are unacknowledged when a subscription
/// closes, because a paused or stopping consumer never receives them. Each element of `deliveries`
/// is an ack subject and its message.
pub(super) async fn dead_letter_final_deliveries(
    connection: &mut Connection,
    queue: &Queue,
    deliveries: Vec<(Box<[u8]>, Message)>,
) -> Result<()> {
    if deliveries.is_empty() {
        return Ok(());
    }

    let dead_letter_queue = queue.destination.dead_letter_queue();
    Queue::declare(connection, &dead_letter_queue).await?;
    let route = Queue::get(connection, &dead_letter_queue).await?.route;
    let max_bytes = connection.server.max_payload.min(route.max_message_bytes);

    let mut headers = Vec::new();
    for (ack_subject, message) in deliveries {
        let message = message.with_expiry(None).with_deadline(None);
        let reason = "the message reached the consumer's max_deliver";
        let message_with_reason = message.clone().with_header(DEAD_REASON_HEADER, reason);
        if !mapping::encode_headers_within(&mut headers, &message_with_reason, max_bytes)
            && !mapping::encode_headers_within(&mut headers, &message, max_bytes)
        {
            headers.clear();
        }

        jetstream::publish_message(connection, &route.subject, &headers, message.body()).await?;
        connection.request(&ack_subject, &[], b"+ACK").await?;
        let id = message.id().map(tracing::field::display);
        tracing::warn!(queue = %queue.destination.name(), id, "dead-lettered: {reason:?}");
    }
    Ok(())
}
