//! Maps a message's fields and headers to and from a broker's headers.
//!
//! `docs/wire.md` specifies the format. A *wire name* is the name that a header has on the broker.

mod field;
mod jms;
mod text;

use std::borrow::Cow;

pub(crate) use field::{DEFAULT_FIELD_NAMES, Field, get_remaining_millis};
pub(crate) use jms::{
    JMS_TYPE_HEADER, get_jms_priority, is_jms_text_message, is_valid_reply_address,
    with_jms_defaults,
};
pub(crate) use lina_core::to_unix_millis;
use lina_core::{Message, Value};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use super::header_names;

/// The rules by which one protocol names headers.
pub(crate) struct HeaderMapping {
    /// The fields that are sent as headers, each with its wire name.
    pub(crate) fields: &'static [(Field, &'static str)],
    /// Whether `lina-…` is written as `lina_…`. JMS property names must be Java identifiers.
    pub(crate) is_jms: bool,
    /// Returns true for a name that the broker reserves. An outgoing header with such a name is
    /// escaped, and an incoming one is ignored.
    pub(crate) is_reserved: fn(&str) -> bool,
}

/// A borrowed [`Value`].
#[derive(Clone, Copy)]
pub(crate) enum ValueRef<'a> {
    Text(&'a str),
    Integer(i64),
    Float(f64),
    Bool(bool),
    Bytes(&'a [u8]),
}

/// The part of a message that a wire header represents.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HeaderSource {
    /// A [`Field`].
    Field,
    /// An entry of [`Message::headers`].
    Header,
}

impl HeaderMapping {
    /// Returns the wire name of the header that lists the types of text-encoded values.
    fn types_header_name(&self) -> &'static str {
        if self.is_jms { "lina_types" } else { "lina-types" }
    }

    /// Returns the prefix of an escaped wire name.
    fn escape_prefix(&self) -> &'static str {
        if self.is_jms { "lina_header_" } else { header_names::ESCAPE_PREFIX }
    }

    fn find_field(&self, wire_name: &str) -> Option<Field> {
        let entry = self.fields.iter().find(|(_, name)| name.eq_ignore_ascii_case(wire_name));
        entry.map(|(field, _)| *field)
    }

    /// Returns the wire name of the header `name`. The name is escaped if it is reserved, has
    /// special characters, or would be decoded as another name.
    pub(crate) fn encode_header_name<'a>(&self, name: &'a str) -> Cow<'a, str> {
        let escape_prefix = self.escape_prefix();
        let unescaped_name = if self.is_jms && name.starts_with("lina-") {
            Cow::Owned(name.replace('-', "_"))
        } else {
            Cow::Borrowed(name)
        };

        let is_allowed_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        let needs_escaping = name.is_empty()
            || !name.bytes().all(is_allowed_byte)
            // Decoding would replace the name's own underscores with hyphens.
            || (self.is_jms && unescaped_name.starts_with("lina_") && name.contains('_'))
            || unescaped_name == self.types_header_name()
            || unescaped_name.starts_with(escape_prefix)
            || (self.is_reserved)(name)
            || self.find_field(&unescaped_name).is_some();

        if needs_escaping {
            format!("{escape_prefix}{}", percent_encode(name.as_bytes(), NON_ALPHANUMERIC)).into()
        } else {
            unescaped_name
        }
    }

    /// Returns the header name that `wire_name` encodes, or `None` if `wire_name` is reserved or is
    /// the name of a field.
    pub(crate) fn parse_header_name<'a>(&self, wire_name: &'a str) -> Option<Cow<'a, str>> {
        if let Some(escaped_name) = wire_name.strip_prefix(self.escape_prefix()) {
            Some(percent_decode_str(escaped_name).decode_utf8_lossy())
        } else if wire_name == self.types_header_name()
            || (self.is_reserved)(wire_name)
            || self.find_field(wire_name).is_some()
        {
            None
        } else if self.is_jms && wire_name.starts_with("lina_") {
            Some(wire_name.replace('_', "-").into())
        } else {
            Some(wire_name.into())
        }
    }

    /// Calls `write_header` with the wire name and the typed value of each field and header of
    /// `message`.
    pub(crate) fn encode_typed_headers(
        &self,
        message: &Message,
        mut write_header: impl FnMut(&str, ValueRef<'_>, HeaderSource),
    ) {
        for (field, wire_name) in self.fields {
            field.visit_value(message, |value| write_header(wire_name, value, HeaderSource::Field));
        }

        for (name, value) in message.headers() {
            let value = match value {
                // The adapter sends this header as `JMSType`.
                Value::Text(_) if self.is_jms && name == JMS_TYPE_HEADER => continue,
                Value::Text(text) => ValueRef::Text(text),
                Value::Integer(number) => ValueRef::Integer(*number),
                Value::Float(number) => ValueRef::Float(*number),
                Value::Bool(flag) => ValueRef::Bool(*flag),
                Value::Bytes(bytes) => ValueRef::Bytes(bytes),
            };
            write_header(&self.encode_header_name(name), value, HeaderSource::Header);
        }
    }

    /// Returns `message` with `value` in the field or header that `wire_name` encodes. A reserved
    /// name is ignored.
    pub(crate) fn decode_typed_header(
        &self,
        message: Message,
        wire_name: &str,
        value: ValueRef<'_>,
    ) -> Message {
        if let Some(field) = self.find_field(wire_name) {
            return field.set_value(message, value);
        }
        let Some(name) = self.parse_header_name(wire_name) else { return message };

        let value = match value {
            ValueRef::Text(text) => text.into(),
            ValueRef::Integer(number) => Value::Integer(number),
            ValueRef::Float(number) => Value::Float(number),
            ValueRef::Bool(flag) => Value::Bool(flag),
            ValueRef::Bytes(bytes) => bytes.to_vec().into(),
        };
        message.with_header(name, value)
    }
}
