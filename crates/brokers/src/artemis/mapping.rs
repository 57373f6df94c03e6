//! Converts between a [`Message`] and AMQP sections.
//!
//! The sections have the form that Artemis converts to and from JMS messages. `docs/wire.md` lists
//! the mapping of each field.

mod decode;
mod encode;

use lina_core::{Message, Result, codec};

use super::names::find_name_error;
use crate::common::create_undeliverable_error;
use crate::common::headers::{Field, HeaderMapping, is_jms_text_message, is_valid_reply_address};
pub(super) use decode::{DecodedMessage, decode_delivery_count, decode_message};
pub(super) use encode::{put_message, put_reply};

/// A message's headers must fit into the broker's journal buffer.
const MAX_HEADER_BYTES: usize = 256 << 10;

// The message annotations that contain JMS types.
const MESSAGE_TYPE_ANNOTATION: &str = "x-opt-jms-msg-type";
const REPLY_TO_TYPE_ANNOTATION: &str = "x-opt-jms-reply-to";
const DESTINATION_TYPE_ANNOTATION: &str = "x-opt-jms-dest";

/// The JMS destination types, as the values of the destination and reply-to annotations.
#[derive(Clone, Copy)]
enum JmsDestinationType {
    Queue = 0,
    Topic = 1,
    TemporaryTopic = 3,
}

/// The property that makes a message match [`DEAD_LETTER_FILTER`]. Decoding discards it, like every
/// property whose name starts with `JMS`.
const DEAD_LETTER_PROPERTY: &str = "JMS_LinaDeadLetter";
/// The filter of the queue `ADDRESS::QUEUE.dead`. The second condition matches dead letters from
/// Lina 0.1.0, which lack [`DEAD_LETTER_PROPERTY`].
pub(super) const DEAD_LETTER_FILTER: &str =
    "JMS_LinaDeadLetter IS NOT NULL OR lina_dead_attempts IS NOT NULL";

// The field names in the header `lina-amqp-types`.
const MESSAGE_ID: &str = "message-id";
const CORRELATION_ID: &str = "correlation-id";
const CONTENT_ENCODING: &str = "content-encoding";
const GROUP_SEQUENCE: &str = "group-sequence";
const REPLY_TO_GROUP_ID: &str = "reply-to-group-id";
const BODY: &str = "body";

/// The prefixes of the property names that JMS or the broker reserves.
const RESERVED_PREFIXES: [&str; 5] = ["JMS", "_AMQ", "__AMQ", "_HQ", "NATIVE_MESSAGE_ID"];

pub(super) const HEADER_MAPPING: HeaderMapping = HeaderMapping {
    fields: &[
        (Field::Expires, "lina_expires"),
        (Field::RemainingTime, "lina_budget_ms"),
        (Field::Priority, "lina_priority"),
    ],
    is_jms: true,
    is_reserved: |name| RESERVED_PREFIXES.iter().any(|prefix| name.starts_with(prefix)),
};

/// The kind of section that contains a message's body.
#[derive(Clone, Copy, PartialEq)]
enum BodySection {
    Data,
    BinaryValue,
    StringValue,
}

impl BodySection {
    /// Returns the name of this kind in the header `lina-amqp-types`.
    fn name(self) -> &'static str {
        match self {
            Self::Data => "data",
            Self::BinaryValue => "binary",
            Self::StringValue => "string",
        }
    }

    /// Selects the section for the body of `message`. Uses the message's original section, given by
    /// `recorded_name`, if that section can contain the body.
    fn for_message(message: &Message, recorded_name: Option<&str>) -> Self {
        let sections = [Self::Data, Self::BinaryValue, Self::StringValue];
        match sections.into_iter().find(|section| Some(section.name()) == recorded_name) {
            Some(section) if section != Self::StringValue || message.text().is_ok() => section,
            _ if is_jms_text_message(message) => Self::StringValue,
            _ => Self::Data,
        }
    }
}

/// Fails if `message` has an invalid reply address, or if its headers exceed the broker's limit.
pub(super) fn validate_message(message: &Message) -> Result<()> {
    if let Some(reply_to) = message.reply_to()
        && !is_valid_reply_address(reply_to, find_name_error)
    {
        return Err(create_undeliverable_error(
            "invalid reply address: expected the name of one destination",
        ));
    }

    let header_bytes = codec::encoded_len(message) - message.body().len();
    if header_bytes > MAX_HEADER_BYTES {
        return Err(create_undeliverable_error(format_args!(
            "the headers are too large: their size is {header_bytes} bytes, and the broker's limit \
             is {MAX_HEADER_BYTES}"
        )));
    }
    Ok(())
}
