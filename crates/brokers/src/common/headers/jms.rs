//! The JMS conventions for message types, priorities and reply addresses.

use lina_core::Message;
use lina_core::transport::Order;

use super::text::is_plain_text;
use crate::common::is_plain_address;

/// The name of the Lina header that corresponds to `JMSType`.
pub(crate) const JMS_TYPE_HEADER: &str = "jms-type";
const DEFAULT_PRIORITY: u8 = 4;
const MAX_PRIORITY: u8 = 9;
/// Enough for the broker's prefix and a queue name of 255 bytes.
const MAX_REPLY_ADDRESS_BYTES: usize = 300;

/// Returns true if JMS clients should receive `message` as a `TextMessage`: its content type is
/// text, JSON or XML, and its body is UTF-8.
pub(crate) fn is_jms_text_message(message: &Message) -> bool {
    let Some(content_type) = message.content_type() else { return false };
    let media_type = content_type.split(';').next().unwrap_or_default().trim();
    let is_text_type = media_type.starts_with("text/")
        || ["/json", "+json", "/xml", "+xml"].iter().any(|suffix| media_type.ends_with(suffix));
    is_text_type && message.text().is_ok()
}

/// Returns the JMS priority, from 0 to 9, to send with `message`.
///
/// A priority can reorder messages that have the same key, so a keyed message has one only if the
/// queue's `order` is [`Order::Priority`].
pub(crate) fn get_jms_priority(message: &Message, order: Order) -> Option<u8> {
    let priority = message.priority()?;
    let may_reorder = message.key().is_none() || order == Order::Priority;
    may_reorder.then_some(priority.min(MAX_PRIORITY))
}

/// Returns true if `address` names exactly one destination. Another client supplies the reply
/// address, so it is untrusted. `find_name_error` checks the broker's syntax for names.
pub(crate) fn is_valid_reply_address(
    address: &str,
    find_name_error: impl FnOnce(&str) -> Option<&'static str>,
) -> bool {
    is_plain_address(address)
        || ((1..=MAX_REPLY_ADDRESS_BYTES).contains(&address.len())
            && is_plain_text(address)
            && find_name_error(address).is_none())
}

/// Derives the priority and the content type of `message` from its JMS priority and its JMS message
/// type, unless its headers have already set them.
pub(crate) fn with_jms_defaults(
    mut message: Message,
    priority: Option<u8>,
    is_text_message: bool,
) -> Message {
    if message.priority().is_none()
        && let Some(priority) = priority
        && priority != DEFAULT_PRIORITY
    {
        message = message.with_priority(priority);
    }
    if is_text_message && message.content_type().is_none() {
        message = message.with_content_type("text/plain");
    }
    message
}
