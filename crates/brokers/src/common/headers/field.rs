//! Reads and sets the message fields that a protocol can send as headers.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use lina_core::{Message, Value};

use super::{JMS_TYPE_HEADER, ValueRef, to_unix_millis};
use crate::common::header_names;

/// A field of a [`Message`].
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Field {
    Id,
    Key,
    ContentType,
    CorrelationId,
    ReplyTo,
    JmsType,
    Created,
    Expires,
    /// The milliseconds until a request's deadline, measured when the request was sent.
    RemainingTime,
    Priority,
}

/// The wire names of the fields on brokers other than JMS brokers. The key is first, so that a
/// protocol with a native key can skip it.
pub(crate) const DEFAULT_FIELD_NAMES: &[(Field, &str)] = &[
    (Field::Key, header_names::KEY),
    (Field::Id, header_names::ID),
    (Field::ContentType, "content-type"),
    (Field::CorrelationId, "correlation-id"),
    (Field::ReplyTo, "reply-to"),
    (Field::Created, header_names::CREATED),
    (Field::Expires, header_names::EXPIRES),
    (Field::RemainingTime, header_names::REMAINING_TIME),
    (Field::Priority, header_names::PRIORITY),
];

/// Returns the milliseconds until the deadline of `message`, rounded up, if it has a deadline.
pub(crate) fn get_remaining_millis(message: &Message) -> Option<i64> {
    let remaining_time = message.deadline()?.saturating_duration_since(Instant::now());
    Some(remaining_time.as_nanos().div_ceil(1_000_000) as i64)
}

impl Field {
    /// Calls `visit` with the value of this field, if `message` has one. A callback is needed
    /// because the text of an id can be in a temporary buffer.
    pub(super) fn visit_value(self, message: &Message, visit: impl FnOnce(ValueRef<'_>)) {
        let value = match self {
            Self::Id => {
                if let Some(id) = message.id() {
                    id.with_text(|text| visit(ValueRef::Text(text)));
                }
                return;
            }
            Self::Key => message.key().map(ValueRef::Text),
            Self::ContentType => message.content_type().map(ValueRef::Text),
            Self::CorrelationId => message.correlation_id().map(ValueRef::Text),
            Self::ReplyTo => message.reply_to().map(ValueRef::Text),
            Self::JmsType => {
                message.header(JMS_TYPE_HEADER).and_then(Value::as_str).map(ValueRef::Text)
            }
            Self::Created => message.created().map(to_unix_millis).map(ValueRef::Integer),
            Self::Expires => message.expiry().map(to_unix_millis).map(ValueRef::Integer),
            Self::RemainingTime => get_remaining_millis(message).map(ValueRef::Integer),
            Self::Priority => message.priority().map(|priority| ValueRef::Integer(priority.into())),
        };
        if let Some(value) = value {
            visit(value);
        }
    }

    /// Returns `message` with this field set to `value`. An invalid `value` clears an expiry or a
    /// deadline, and leaves any other field unchanged.
    pub(crate) fn set_value(self, message: Message, value: ValueRef<'_>) -> Message {
        match (self, value) {
            (Self::Id, ValueRef::Text("")) => message,
            (Self::Id, ValueRef::Text(id)) => message.with_id(id),
            (Self::Key, ValueRef::Text(key)) => message.with_key(key),
            (Self::ContentType, ValueRef::Text(text)) => message.with_content_type(text),
            (Self::CorrelationId, ValueRef::Text(id)) => message.with_correlation_id(id),
            (Self::ReplyTo, ValueRef::Text(address)) => message.with_reply_to(address),
            (Self::JmsType, ValueRef::Text(text)) => message.with_header(JMS_TYPE_HEADER, text),
            (Self::Created, _) => match parse_timestamp(value) {
                Some(created) => message.with_created(created),
                None => message,
            },
            (Self::Expires, _) => message.with_expiry(parse_timestamp(value)),
            (Self::RemainingTime, _) => message.with_deadline(parse_deadline(value)),
            (Self::Priority, _) => match parse_priority(value) {
                Some(priority) => message.with_priority(priority),
                None => message,
            },
            _ => message,
        }
    }
}

/// Accepts an integer or decimal text. A negative integer becomes 0.
fn parse_unsigned(value: ValueRef<'_>) -> Option<u64> {
    match value {
        ValueRef::Integer(number) => Some(number.max(0) as u64),
        ValueRef::Text(text) => text.parse().ok(),
        _ => None,
    }
}

/// Interprets `value` as milliseconds since the Unix epoch.
fn parse_timestamp(value: ValueRef<'_>) -> Option<SystemTime> {
    UNIX_EPOCH.checked_add(Duration::from_millis(parse_unsigned(value)?))
}

/// Interprets `value` as milliseconds from now.
fn parse_deadline(value: ValueRef<'_>) -> Option<Instant> {
    Instant::now().checked_add(Duration::from_millis(parse_unsigned(value)?))
}

fn parse_priority(value: ValueRef<'_>) -> Option<u8> {
    parse_unsigned(value)?.try_into().ok()
}
