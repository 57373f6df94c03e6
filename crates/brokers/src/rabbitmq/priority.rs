//! Prevents priorities from reordering the messages of one key.
//!
//! From RabbitMQ 4.0, every quorum queue delivers by the `priority` property. A keyed message for a
//! quorum queue therefore has the default priority in that property, and its actual priority in a
//! header. A classic queue ignores the property unless it was declared with `x-max-priority`, so a
//! message for a classic queue has its actual priority in the property.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lina_core::{Destination, Message, Result};

use super::connection::Connection;
use super::queue_type::{QueueType, detect_type};
use super::topics::DEFAULT_EXCHANGE;
use super::{Node, topics};

const HEADER: &str = crate::common::header_names::PRIORITY;
/// The priority that a quorum queue assumes for a message that has none.
const DEFAULT_PRIORITY: u8 = 4;
/// A queue can be replaced by one of another type while a publisher is open.
const QUEUE_TYPE_TTL: Duration = Duration::from_secs(60);

pub(super) struct PriorityPolicy {
    node: Arc<Node>,
    /// The priorities that a quorum queue treats like [`DEFAULT_PRIORITY`].
    neutral_priorities: RangeInclusive<u8>,
    /// By queue name, with the time of detection.
    queue_types: HashMap<String, (QueueType, Instant)>,
}

impl PriorityPolicy {
    pub(super) fn new(node: Arc<Node>, connection: &Connection) -> Self {
        let neutral_priorities = if connection.is_at_least(4, 3) {
            DEFAULT_PRIORITY..=DEFAULT_PRIORITY
        } else if connection.is_at_least(4, 0) {
            0..=DEFAULT_PRIORITY
        } else {
            0..=u8::MAX
        };
        Self { node, neutral_priorities, queue_types: HashMap::new() }
    }

    /// Returns the priority of `message` if it would reorder its key on a quorum queue.
    fn get_reordering_priority(&self, message: &Message) -> Option<u8> {
        message.key()?;
        message.priority().filter(|priority| !self.neutral_priorities.contains(priority))
    }

    /// Returns true if `messages` must pass through [`Self::move_to_header`].
    pub(super) async fn requires_header(
        &mut self,
        destination: &Destination,
        messages: &[Message],
    ) -> bool {
        let can_reorder = |message| self.get_reordering_priority(message).is_some();
        if *destination == Destination::Replies || !messages.iter().any(can_reorder) {
            return false;
        }
        match topics::get_route(destination) {
            (DEFAULT_EXCHANGE, queue) => self.get_queue_type(queue).await != QueueType::Classic,
            // An exchange can route to a quorum queue.
            _ => true,
        }
    }

    pub(super) fn move_to_header(&self, message: Message) -> Message {
        match self.get_reordering_priority(&message) {
            Some(priority) => {
                message.with_priority(DEFAULT_PRIORITY).with_header(HEADER, u32::from(priority))
            }
            None => message,
        }
    }

    async fn get_queue_type(&mut self, queue: &str) -> QueueType {
        self.queue_types.retain(|_, (_, detected_at)| detected_at.elapsed() < QUEUE_TYPE_TTL);
        if let Some((queue_type, _)) = self.queue_types.get(queue) {
            return *queue_type;
        }

        // Detection needs the read permission. A user without it must still be able to send in order.
        let queue_type = self.detect_queue_type(queue).await.unwrap_or_else(|error| {
            tracing::debug!("assuming that {queue} is a quorum queue: {error}");
            QueueType::Quorum
        });
        self.queue_types.insert(queue.into(), (queue_type, Instant::now()));
        queue_type
    }

    async fn detect_queue_type(&self, queue: &str) -> Result<QueueType> {
        let mut connection = Connection::open(&self.node.endpoint).await?;
        let detected = detect_type(&mut connection, queue).await?;
        let queue_type = detected.map_err(|reason| connection.create_close_error(&reason));
        connection.close().await;
        queue_type
    }
}

/// Reverses [`PriorityPolicy::move_to_header`].
pub(super) fn restore_from_header(message: Message) -> Message {
    if message.priority() != Some(DEFAULT_PRIORITY) || message.key().is_none() {
        return message;
    }
    match message.header(HEADER).and_then(|value| value.as_i64()?.try_into().ok()) {
        Some(priority) => message.with_priority(priority).without_header(HEADER),
        None => message,
    }
}
