//! Sends a message to one subscription, on a broker that can only publish to the whole topic.
//!
//! The publisher writes the subscription's name into a header, and the consumers of the topic's
//! other subscriptions skip the message.

use lina_core::{Destination, Message};

const TARGET_HEADER: &str = "lina-subscription";

/// Marks `message` as intended only for `subscription`.
pub(super) fn set_target_subscription(message: Message, subscription: &Destination) -> Message {
    message.with_header(TARGET_HEADER, subscription.name())
}

/// Returns `message` as a consumer of `queue` receives it, or `None` if it targets another
/// subscription.
#[inline]
pub(crate) fn filter_for_subscription(queue: &Destination, message: Message) -> Option<Message> {
    if !matches!(queue, Destination::Subscription(_)) {
        return Some(message);
    }
    match message.header(TARGET_HEADER) {
        None => Some(message),
        Some(target) if target.as_str() == Some(queue.name()) => {
            Some(message.without_header(TARGET_HEADER))
        }
        Some(_) => None,
    }
}
