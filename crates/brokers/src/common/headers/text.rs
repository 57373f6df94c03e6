//! Encodes typed header values for protocols whose header values are only text.
//!
//! An additional header lists the type of each encoded value, as in `count=integer,raw=bytes`.

use std::collections::HashMap;
use std::fmt::Write;

use lina_core::Message;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};

use super::{HeaderMapping, HeaderSource, ValueRef};

/// The ASCII bytes that are percent-encoded in a value.
const VALUE_ENCODE_SET: &AsciiSet = &CONTROLS.add(b'%').add(b' ');

impl HeaderMapping {
    /// Calls `write_header` with the wire name and the text of each field and header of `message`.
    /// No name or value has a control character, or leading or trailing whitespace.
    pub(crate) fn encode_text_headers(
        &self,
        message: &Message,
        mut write_header: impl FnMut(&str, &str),
    ) {
        let mut type_list = String::new();
        self.encode_typed_headers(message, |wire_name, value, source| match value {
            ValueRef::Text(text) if is_plain_text(text) => write_header(wire_name, text),
            // A field has a fixed type, so it needs no entry in the type list.
            ValueRef::Integer(number) if source == HeaderSource::Field => {
                write_header(wire_name, itoa::Buffer::new().format(number));
            }
            _ => {
                let (type_name, text) = encode_value(value);
                let _ = write!(type_list, ",{wire_name}={type_name}");
                write_header(wire_name, &text);
            }
        });

        if let Some(type_list) = type_list.strip_prefix(',') {
            write_header(self.types_header_name(), type_list);
        }
    }

    /// Returns `message` with the fields and headers that `headers` encodes. If several headers
    /// have the same name, the first takes precedence.
    pub(crate) fn decode_text_headers<N: AsRef<str>, V: AsRef<[u8]>>(
        &self,
        mut message: Message,
        headers: &[(N, V)],
    ) -> Message {
        let types_header_name = self.types_header_name();
        let types_header = headers.iter().find(|(name, _)| name.as_ref() == types_header_name);
        let type_names = types_header.and_then(|(_, value)| parse_type_list(value.as_ref()));

        // In reverse order, so that the first header with a name overwrites the others.
        for (wire_name, value) in headers.iter().rev() {
            let wire_name = wire_name.as_ref();
            let Ok(text) = str::from_utf8(value.as_ref()) else {
                message =
                    self.decode_typed_header(message, wire_name, ValueRef::Bytes(value.as_ref()));
                continue;
            };

            let type_name = type_names.as_ref().and_then(|names| names.get(wire_name)).copied();
            let decoded_bytes: Vec<u8>;
            let typed_value = match type_name {
                Some("integer") => text.parse().ok().map(ValueRef::Integer),
                Some("float") => text.parse().ok().map(ValueRef::Float),
                Some("bool") => text.parse().ok().map(ValueRef::Bool),
                Some("bytes") => {
                    decoded_bytes = percent_decode_str(text).collect();
                    Some(ValueRef::Bytes(&decoded_bytes))
                }
                Some("text") => {
                    decoded_bytes = percent_decode_str(text).collect();
                    match str::from_utf8(&decoded_bytes) {
                        Ok(decoded_text) => Some(ValueRef::Text(decoded_text)),
                        Err(_) => Some(ValueRef::Bytes(&decoded_bytes)),
                    }
                }
                _ => None,
            };
            message = self.decode_typed_header(
                message,
                wire_name,
                typed_value.unwrap_or(ValueRef::Text(text)),
            );
        }
        message
    }
}

/// Returns the type name and the text encoding of `value`.
fn encode_value(value: ValueRef<'_>) -> (&'static str, String) {
    let encode_bytes = |bytes| percent_encode(bytes, VALUE_ENCODE_SET).to_string();
    match value {
        ValueRef::Text(text) => ("text", encode_bytes(text.as_bytes())),
        ValueRef::Integer(number) => ("integer", number.to_string()),
        ValueRef::Float(number) => ("float", format!("{number:?}")),
        ValueRef::Bool(flag) => ("bool", flag.to_string()),
        ValueRef::Bytes(bytes) => ("bytes", encode_bytes(bytes)),
    }
}

/// Returns a map from wire names to type names, or `None` if `type_list` is not UTF-8.
fn parse_type_list(type_list: &[u8]) -> Option<HashMap<&str, &str>> {
    let entries = str::from_utf8(type_list).ok()?.split(',');
    Some(entries.filter_map(|entry| entry.split_once('=')).collect())
}

/// Returns true if `text` has no ASCII control character, and no leading or trailing whitespace.
pub(super) fn is_plain_text(text: &str) -> bool {
    !text.bytes().any(|byte| byte.is_ascii_control()) && text.trim().len() == text.len()
}

#[cfg(test)]
mod tests {
    use lina_core::Value;
    use rand::rngs::SmallRng;
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::common::headers::Field;

    /// Parts of reserved names, and characters that need escaping.
    const TEXT_FRAGMENTS: [&str; 14] =
        ["lina", "-", "_", "header", "types", "id", "ack", "%41", " ", "\n", "\0", "é", ",", "="];

    fn generate_text(rng: &mut SmallRng) -> String {
        (0..rng.random_range(0..4)).map(|_| *TEXT_FRAGMENTS.choose(rng).unwrap()).collect()
    }

    fn generate_message(rng: &mut SmallRng) -> Message {
        let mut message = Message::new("").with_id(generate_text(rng) + "x");
        for _ in 0..4 {
            let values: [Value; 5] = [
                generate_text(rng).into(),
                generate_text(rng).into_bytes().into(),
                rng.random::<i64>().into(),
                rng.random::<f64>().into(),
                rng.random::<bool>().into(),
            ];
            message = message.with_header(generate_text(rng), values.choose(rng).unwrap().clone());
        }
        message
    }

    #[test]
    fn headers_round_trip_as_plain_text_for_random_names_and_values() {
        let is_reserved: fn(&str) -> bool = |name| name == "ack";
        let mappings = [
            HeaderMapping { fields: &[(Field::Id, "lina-id")], is_jms: false, is_reserved },
            HeaderMapping { fields: &[(Field::Id, "lina_id")], is_jms: true, is_reserved },
        ];
        for (seed, mapping) in (0..20_000).zip(mappings.iter().cycle()) {
            let message = generate_message(&mut SmallRng::seed_from_u64(seed));

            let mut wire_headers = Vec::new();
            mapping.encode_text_headers(&message, |name, value| {
                wire_headers.push((name.to_owned(), value.to_owned()));
            });
            for (name, value) in &wire_headers {
                assert!(
                    is_plain_text(name) && is_plain_text(value),
                    "seed {seed}: expected plain text, found {name:?}: {value:?}"
                );
            }

            let decoded_message = mapping.decode_text_headers(Message::new(""), &wire_headers);
            assert_eq!(decoded_message, message, "seed {seed}: {wire_headers:?}");
        }
    }
}
