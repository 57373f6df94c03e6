//! Converts between a [`Message`] and a STOMP frame.
//!
//! `docs/wire.md` lists the mapping of each field.

use lina_core::transport::Order;
use lina_core::{Destination, Error, Message, Result, codec};

use super::dialect::{Dialect, GROUP_HEADER, HEADER_MAPPING, ID_HEADER, Product, REPLY_TO_HEADER};
use super::frames::{self, Frame};
use crate::common::create_undeliverable_error;
use crate::common::headers::{
    Field, ValueRef, get_jms_priority, is_jms_text_message, is_valid_reply_address,
    with_jms_defaults,
};

/// Headers up to this size in Lina's codec cannot exceed a broker's limit, so they are not
/// measured.
const MAX_UNCHECKED_HEADER_BYTES: usize = 1024;
/// The lowest first byte of a four-byte UTF-8 sequence.
const FOUR_BYTE_SEQUENCE_START: u8 = 0xF0;

/// Fails if `message` has an invalid reply address, or if its headers exceed a limit of the broker.
pub(super) fn validate_message(dialect: &Dialect, message: &Message) -> Result<()> {
    if let Some(reply_to) = message.reply_to()
        && !is_valid_reply_address(reply_to, |name| dialect.find_name_error(name))
    {
        return Err(create_undeliverable_error(
            "invalid reply address: expected the name of one destination",
        ));
    }
    if codec::encoded_len(message) - message.body().len() <= MAX_UNCHECKED_HEADER_BYTES {
        return Ok(());
    }

    let mut max_line_bytes = 0;
    let mut header_count = 0;
    let mut total_bytes = 0;
    let mut line = Vec::new();
    HEADER_MAPPING.encode_text_headers(message, |name, value| {
        line.clear();
        frames::put_header(&mut line, name, value);
        max_line_bytes = max_line_bytes.max(line.len());
        header_count += 1;
        total_bytes += line.len();
    });

    for (unit, actual, limit) in [
        ("bytes in one header", max_line_bytes, dialect.max_header_line_bytes),
        ("headers", header_count, dialect.max_header_count),
        ("bytes of headers", total_bytes, dialect.max_total_header_bytes),
    ] {
        if actual > limit {
            return Err(create_undeliverable_error(format_args!(
                "the headers are too large: the message has {actual} {unit}, and the broker's \
                 limit is {limit}"
            )));
        }
    }
    Ok(())
}

/// The broker and the destination of a `SEND` frame.
pub(super) struct SendTarget {
    dialect: &'static Dialect,
    pub(super) wire_name: String,
    /// The suffix of `wire_name` does not determine this: `jms.queue.dead` is the queue `dead`.
    is_dead_letter_queue: bool,
}

impl SendTarget {
    pub(super) fn for_destination(dialect: &'static Dialect, destination: &Destination) -> Self {
        let wire_name = dialect.format_wire_name(destination);
        Self { dialect, wire_name, is_dead_letter_queue: destination.is_dead_letter_queue() }
    }

    pub(super) fn for_reply(dialect: &'static Dialect, reply_address: &str) -> Self {
        let wire_name = dialect.format_reply_wire_name(reply_address);
        let is_dead_letter_queue = wire_name
            .strip_prefix(dialect.queue_prefix)
            .is_some_and(Destination::has_dead_letter_suffix);
        Self { dialect, wire_name, is_dead_letter_queue }
    }
}

/// Appends a `SEND` frame. `extra_headers` are written before the headers of `message`.
pub(super) fn put_send(
    out: &mut Vec<u8>,
    target: &SendTarget,
    extra_headers: &[(&str, &str)],
    message: &Message,
    order: Order,
) {
    let dialect = target.dialect;
    let mut number_buffer = itoa::Buffer::new();
    frames::put_command(out, "SEND", &[("destination", &target.wire_name)]);
    for (name, value) in extra_headers {
        frames::put_header(out, name, value);
    }

    // A request is not persistent, because ActiveMQ dead-letters a persistent message that expires.
    // The caller resends a lost request.
    if message.deadline().is_none() {
        frames::put_header(out, "persistent", "true");
    }
    if let Some(priority) = get_jms_priority(message, order) {
        frames::put_header(out, "priority", number_buffer.format(priority));
    }

    HEADER_MAPPING.encode_text_headers(message, |name, value| match name {
        // The broker delivers a group to only one subscription. A browse of dead letters uses
        // several subscriptions, so it would miss grouped messages.
        GROUP_HEADER if target.is_dead_letter_queue => {}
        REPLY_TO_HEADER => frames::put_header(out, name, &dialect.format_reply_wire_name(value)),
        _ => frames::put_header(out, name, value),
    });

    // The broker creates a bytes message if `content-length` is set, and a text message otherwise.
    if !can_send_as_text(dialect, message) {
        frames::put_header(out, "content-length", number_buffer.format(message.body().len()));
    }
    frames::put_body(out, message.body());
}

fn can_send_as_text(dialect: &Dialect, message: &Message) -> bool {
    // A NUL byte would end the frame. Modified UTF-8 has no four-byte sequences, so JMS clients
    // cannot decode one unless the broker transcodes the text.
    let is_unsupported = |byte: &u8| {
        *byte == 0 || (dialect.exposes_modified_utf8 && *byte >= FOUR_BYTE_SEQUENCE_START)
    };
    let body = message.body();
    !body.is_empty() && is_jms_text_message(message) && !body.iter().any(is_unsupported)
}

pub(super) struct DecodedMessage {
    pub(super) message: Message,
    /// Set if the message is unreadable, which means that the broker did not deliver its body.
    pub(super) decode_error: Option<Error>,
}

pub(super) fn decode_message(dialect: &Dialect, frame: &Frame) -> DecodedMessage {
    let mut content_length_count = 0;
    let mut has_lina_id = false;
    let mut broker_message_id = None;
    let mut timestamp = None;
    let mut priority = None;
    let mut headers: Vec<_> = frame.headers().collect();
    for (name, value) in &mut headers {
        let decode_value = || String::from_utf8_lossy(value).into_owned();
        match &**name {
            "content-length" => content_length_count += 1,
            "message-id" => broker_message_id = Some(decode_value()),
            "timestamp" => timestamp = Some(decode_value()),
            "priority" => priority = decode_value().parse().ok(),
            ID_HEADER => has_lina_id = true,
            REPLY_TO_HEADER => {
                // Remove the queue prefix, unless the result would be mistaken for a wire name.
                if let Some(queue) = decode_value().strip_prefix(dialect.queue_prefix)
                    && !queue.starts_with(dialect.wire_name_prefix)
                {
                    *value = queue.as_bytes().to_vec().into();
                }
            }
            other if other == dialect.delivered_group_header => *name = GROUP_HEADER.into(),
            _ => {}
        }
    }

    // A bytes message has one more `content-length` header than a text message. HornetQ adds one to
    // every message whose body is not empty.
    let is_hornetq = dialect.product == Product::HornetQ;
    let added_length_count = usize::from(is_hornetq && !frame.body.is_empty());
    let is_text_message = content_length_count <= added_length_count;

    let mut message = Message::new(frame.body.clone());
    if dialect.exposes_modified_utf8
        && is_text_message
        && message.text().is_err()
        && let Ok(text) = cesu8::from_java_cesu8(&frame.body)
    {
        message = Message::new(text.into_owned());
    }

    // The broker's id and timestamp are defaults, which Lina's own headers override below.
    if let Some(mut id) = broker_message_id {
        // HornetQ's id is a counter, so another server or a new journal reuses the same values.
        if is_hornetq && let Some(timestamp) = &timestamp {
            id = format!("{id}:{timestamp}");
        }
        message = Field::Id.set_value(message, ValueRef::Text(&id));
    }
    if let Some(timestamp) = &timestamp {
        message = Field::Created.set_value(message, ValueRef::Text(timestamp));
    }
    message = HEADER_MAPPING.decode_text_headers(message, &headers);
    message = with_jms_defaults(message, priority, is_text_message);

    // A JMS object, map or stream message arrives as text that is empty or starts with a NUL byte.
    let is_unreadable =
        is_text_message && !has_lina_id && frame.body.first().is_none_or(|byte| *byte == 0);
    let decode_error = is_unreadable.then(|| {
        Error::invalid(
            "the body is unreadable over STOMP: the message is a JMS object, map or stream \
             message, or an empty text message",
        )
    });
    DecodedMessage { message, decode_error }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stomp::dialect::{ACTIVEMQ, HORNETQ};

    fn has_group_header(target: &SendTarget) -> bool {
        let message = Message::new("body").with_key("key");
        let mut frame = Vec::new();
        put_send(&mut frame, target, &[], &message, Order::Fifo);
        String::from_utf8_lossy(&frame).contains("\nJMSXGroupID:key\n")
    }

    #[test]
    fn send_keeps_group_header_if_only_wire_name_has_dead_letter_suffix() {
        for dialect in [&ACTIVEMQ, &HORNETQ] {
            for name in ["dead", "topic:dead", "topic:dead/audit"] {
                let target = SendTarget::for_destination(dialect, &name.parse().unwrap());
                assert!(has_group_header(&target), "no group header for {}", target.wire_name);
            }
            for reply_address in ["dead", "topic:dead"] {
                let target = SendTarget::for_reply(dialect, reply_address);
                assert!(has_group_header(&target), "no group header for {}", target.wire_name);
            }
        }
    }

    #[test]
    fn send_omits_group_header_for_dead_letter_queue() {
        for dialect in [&ACTIVEMQ, &HORNETQ] {
            for name in ["orders", "dead", "topic:prices/audit"] {
                let queue = name.parse::<Destination>().unwrap().dead_letter_queue();
                let target = SendTarget::for_destination(dialect, &queue);
                assert!(!has_group_header(&target), "group header for {}", target.wire_name);
            }
        }
    }
}
