//! Converts between a message and its copy in the dead-letter queue.

use lina_core::{Message, Value, codec};

const REASON_HEADER: &str = "lina-dead-reason";
const ATTEMPTS_HEADER: &str = "lina-dead-attempts";
const OMITTED_COUNT_HEADER: &str = "lina-dead-headers-left-out";
const CONTENT_TYPE_HEADER: &str = "lina-content-type";
const CORRELATION_ID_HEADER: &str = "lina-correlation-id";
const REPLY_TO_HEADER: &str = "lina-reply-to";
const MAX_REASON_CHARS: usize = 1000;
/// The lengths to which the reason is truncated if the broker rejects the copy.
const SHORT_REASON_BYTES: [usize; 2] = [100, 16];
/// The longest property that every broker accepts.
const MAX_PROPERTY_BYTES: usize = 255;
// The limits on the headers and the key of a reduced copy.
const MAX_REDUCED_HEADER_COUNT: usize = 24;
const MAX_REDUCED_NAME_BYTES: usize = 128;
const MAX_REDUCED_VALUE_BYTES: usize = 4096;

/// A message that could not be handled, or could not be forwarded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The message as it would be replayed: the original without its expiry.
    pub message: Message,
    /// Why the message was dead-lettered or parked.
    pub reason: String,
    /// The number of failed attempts to handle it.
    pub attempts: u32,
    /// True if it is parked in this machine's spool, and not in the dead-letter queue.
    pub is_parked: bool,
}

/// Returns the copy of `message` to publish to the dead-letter queue.
pub(super) fn build_dead_letter_copy(
    message: &Message,
    reason: &str,
    attempt_count: u32,
) -> Message {
    // Some brokers cannot carry control characters in a header.
    let reason: String = reason
        .chars()
        .take(MAX_REASON_CHARS)
        .map(|character| if character.is_control() { ' ' } else { character })
        .collect();
    let mut copy = message
        .clone()
        .with_expiry(None)
        .with_header(REASON_HEADER, reason)
        .with_header(ATTEMPTS_HEADER, attempt_count);
    // This assigns an id if another client sent the message without one. The error for a message
    // that exceeds Lina's limits is ignored, because that message must also be dead-lettered.
    let _ = copy.prepare_for_send();
    copy
}

/// Returns the copies to try, in order, after the broker has rejected `copy`. Each has the whole body.
pub(super) fn build_fallback_copies(copy: &Message) -> Vec<Message> {
    let original = copy.clone().without_header(REASON_HEADER).without_header(ATTEMPTS_HEADER);
    let reason = copy.header(REASON_HEADER).and_then(Value::as_str).unwrap_or_default();
    let mut copies: Vec<_> = SHORT_REASON_BYTES
        .iter()
        .map(|max_bytes| &reason[..reason.floor_char_boundary(*max_bytes)])
        .map(|reason| original.clone().with_header(REASON_HEADER, reason))
        .collect();
    copies.dedup();
    copies.push(original);

    // If most of the message is body, shortening the reason should suffice and loses no header.
    let is_mostly_body = copy.body().len() * 2 > codec::encoded_len(copy);
    copies.insert(if is_mostly_body { copies.len() } else { 0 }, build_reduced_copy(copy));

    let body_only = Message::new(copy.body().clone());
    if let Some(id) = copy.id() {
        copies.push(body_only.clone().with_id(id.clone()));
    }
    copies.push(body_only);
    copies
}

/// Returns a copy for a broker that rejects the headers or properties of `copy`. Properties become
/// headers. Headers that exceed the limits are omitted, and a new header holds their number.
fn build_reduced_copy(copy: &Message) -> Message {
    let properties = [
        (CONTENT_TYPE_HEADER, copy.content_type()),
        (CORRELATION_ID_HEADER, copy.correlation_id()),
        (REPLY_TO_HEADER, copy.reply_to()),
    ];
    let mut headers: Vec<_> = properties
        .into_iter()
        .filter_map(|(name, text)| Some((name, Value::from(text?))))
        .chain(copy.headers().map(|(name, value)| (name, value.clone())))
        .collect();
    let original_count = headers.len();

    // Lina's own headers come first, so that truncation keeps them.
    headers.sort_by_key(|(name, _)| !name.starts_with("lina-"));
    headers.retain(|(name, value)| {
        name.len() <= MAX_REDUCED_NAME_BYTES && get_value_bytes(value) <= MAX_REDUCED_VALUE_BYTES
    });
    headers.truncate(MAX_REDUCED_HEADER_COUNT);
    let omitted_count = (original_count - headers.len()) as i64;

    let mut reduced =
        Message::new(copy.body().clone()).with_header(OMITTED_COUNT_HEADER, omitted_count);
    if let Some(created) = copy.created() {
        reduced = reduced.with_created(created);
    }
    if let Some(priority) = copy.priority() {
        reduced = reduced.with_priority(priority);
    }
    if let Some(id) = copy.id() {
        reduced = reduced.with_id(id.clone());
    }
    if let Some(key) = copy.key().filter(|key| key.len() <= MAX_REDUCED_VALUE_BYTES) {
        reduced = reduced.with_key(key);
    }
    for (name, value) in headers {
        reduced = reduced.with_header(name, value);
    }
    reduced
}

fn get_value_bytes(value: &Value) -> usize {
    match value {
        Value::Bytes(bytes) => bytes.len(),
        _ => value.as_str().map_or(size_of::<i64>(), str::len),
    }
}

/// Converts the headers of a reduced copy back to properties. A value that is too long for a
/// property stays a header, because the broker would reject the replay.
fn restore_properties(mut message: Message) -> Message {
    match message.header(OMITTED_COUNT_HEADER).map(Value::as_i64) {
        None => return message,
        Some(Some(0)) => message = message.without_header(OMITTED_COUNT_HEADER),
        Some(_) => {}
    }

    type Setter = fn(Message, String) -> Message;
    let setters: [(&str, Setter); 3] = [
        (CONTENT_TYPE_HEADER, Message::with_content_type),
        (CORRELATION_ID_HEADER, Message::with_correlation_id),
        (REPLY_TO_HEADER, Message::with_reply_to),
    ];
    for (name, set_property) in setters {
        let text = message.header(name).and_then(Value::as_str).map(String::from);
        if let Some(text) = text.filter(|text| text.len() <= MAX_PROPERTY_BYTES) {
            message = set_property(message.without_header(name), text);
        }
    }
    message
}

impl DeadLetter {
    /// Parses a message from the dead-letter queue.
    pub(crate) fn from_copy(copy: Message) -> Self {
        let reason = copy
            .header(REASON_HEADER)
            .and_then(|value| value.as_str())
            .unwrap_or("unknown")
            .to_owned();
        let attempts = copy
            .header(ATTEMPTS_HEADER)
            .and_then(|value| value.as_i64()?.try_into().ok())
            .unwrap_or(0);
        let message = copy.without_header(REASON_HEADER).without_header(ATTEMPTS_HEADER);
        Self { message: restore_properties(message), reason, attempts, is_parked: false }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reduced_copy_restores_to_original_message() {
        let mut message = Message::new("body")
            .with_key("key")
            .with_priority(7)
            .with_content_type("text/plain")
            .with_correlation_id("request-1")
            .with_reply_to("replies")
            .with_header("terminal", 3);
        message.prepare_for_send().unwrap();
        let copy = build_dead_letter_copy(&message, "rejected", 2);
        let letter = DeadLetter::from_copy(build_reduced_copy(&copy));
        assert_eq!((letter.reason.as_str(), letter.attempts), ("rejected", 2));
        assert_eq!(letter.message, message);
    }
}
