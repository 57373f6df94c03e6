//! The header `lina-amqp-types`, which lets Lina copy another client's message with its AMQP types.
//!
//! The header records the types and fields that a [`Message`] cannot represent. Its value is a
//! comma-separated list of `NAME=TYPE`, both percent-encoded. `NAME` is the wire name of an
//! application property, or `@` followed by the name of a field. An entry is ignored if its type
//! cannot represent the current value.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt::Write;

use lina_core::Message;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use super::mapping::HEADER_MAPPING;
use crate::amqp10::encoder::Encoder;
use crate::amqp10::format_code::*;
use crate::common::headers::ValueRef;

const TYPES_HEADER: &str = "lina-amqp-types";
/// The name of [`TYPES_HEADER`] as an application property.
pub(super) const TYPES_WIRE_HEADER: &str = "lina_amqp_types";
const ESCAPED_CHARACTERS: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'.').remove(b'_').remove(b'-').remove(b':');
const NULL_TYPE: &str = "null";
/// The type in an entry that only preserves a property's name.
const DEFAULT_TYPE: &str = "default";
/// The prefix of the entry for a binary id. The id's bytes follow it.
const BINARY_ID_PREFIX: &[u8] = b"binary:";

/// Returns the type of an encoded value, unless [`Encoder::header_value`] would select that type.
fn get_type_name(encoding: &[u8]) -> Option<&'static str> {
    let (&format_code, data) = encoding.split_first()?;
    Some(match format_code {
        NULL => NULL_TYPE,
        UBYTE => "ubyte",
        USHORT => "ushort",
        UINT_ZERO | SMALL_UINT | UINT => "uint",
        ULONG_ZERO | SMALL_ULONG | ULONG => "ulong",
        BYTE => "byte",
        SHORT => "short",
        SMALL_LONG => "long",
        LONG if i32::try_from(i64::from_be_bytes(data.try_into().ok()?)).is_ok() => "long",
        TIMESTAMP => "timestamp",
        FLOAT => "float",
        CHAR => "char",
        DECIMAL32 | DECIMAL64 | DECIMAL128 => "decimal",
        UUID => "uuid",
        SYMBOL8 | SYMBOL32 => "symbol",
        _ => return None,
    })
}

/// Encodes `value` as `type_name`. If that type cannot represent `value`, writes nothing and
/// returns `None`.
fn try_encode_as(encoder: &mut Encoder<'_>, type_name: &str, value: ValueRef<'_>) -> Option<()> {
    match (type_name, value) {
        ("ubyte", ValueRef::Integer(number)) => encoder.ubyte(number.try_into().ok()?),
        ("ushort", ValueRef::Integer(number)) => {
            encoder.fixed_width(USHORT, &u16::try_from(number).ok()?.to_be_bytes())
        }
        ("uint", ValueRef::Integer(number)) => encoder.uint(number.try_into().ok()?),
        // A ulong above `i64::MAX` is decoded as a negative number with the same bits.
        ("ulong", ValueRef::Integer(number)) => encoder.fixed_width(ULONG, &number.to_be_bytes()),
        ("byte", ValueRef::Integer(number)) => encoder.byte(number.try_into().ok()?),
        ("short", ValueRef::Integer(number)) => {
            encoder.fixed_width(SHORT, &i16::try_from(number).ok()?.to_be_bytes())
        }
        ("long", ValueRef::Integer(number)) => encoder.fixed_width(LONG, &number.to_be_bytes()),
        ("timestamp", ValueRef::Integer(millis)) => encoder.timestamp(millis),
        ("float", ValueRef::Float(number))
            if f64::from(number as f32) == number || number.is_nan() =>
        {
            encoder.fixed_width(FLOAT, &(number as f32).to_be_bytes())
        }
        // The header value of a char or a decimal is its encoding, including the format code.
        ("char", ValueRef::Bytes([CHAR, data @ ..])) if data.len() == 4 => {
            encoder.fixed_width(CHAR, data)
        }
        ("decimal", ValueRef::Bytes([format_code, data @ ..]))
            if matches!(
                (*format_code, data.len()),
                (DECIMAL32, 4) | (DECIMAL64, 8) | (DECIMAL128, 16)
            ) =>
        {
            encoder.fixed_width(*format_code, data)
        }
        ("uuid", ValueRef::Text(text)) => {
            let uuid = uuid::Uuid::try_parse(text).ok().filter(|uuid| uuid.to_string() == text)?;
            encoder.fixed_width(UUID, uuid.as_bytes())
        }
        ("symbol", ValueRef::Text(text)) if text.is_ascii() => encoder.symbol(text),
        _ => return None,
    };
    Some(())
}

/// Builds the header's value while a message is decoded.
#[derive(Default)]
pub(super) struct TypeRecorder {
    /// The entries, each preceded by a comma.
    entries: String,
}

impl TypeRecorder {
    /// Records an application property, unless the default encoding reproduces its name and type.
    pub(super) fn record_property(&mut self, wire_name: &str, encoding: &[u8]) {
        let Some(header_name) = HEADER_MAPPING.parse_header_name(wire_name) else { return };
        let type_name = match get_type_name(encoding) {
            Some(type_name) => type_name,
            None if HEADER_MAPPING.encode_header_name(&header_name) != wire_name => DEFAULT_TYPE,
            None => return,
        };
        let escaped_name = percent_encode(wire_name.as_bytes(), ESCAPED_CHARACTERS);
        let _ = write!(self.entries, ",{escaped_name}={type_name}");
    }

    pub(super) fn record_field(&mut self, field: &str, value: &[u8]) {
        let _ = write!(self.entries, ",@{field}={}", percent_encode(value, ESCAPED_CHARACTERS));
    }

    /// Records the type of a message id or correlation id that is binary, a ulong or a UUID.
    pub(super) fn record_id(&mut self, field: &str, encoding: &[u8]) {
        if let [BINARY8, _, bytes @ ..] | [BINARY32, _, _, _, _, bytes @ ..] = encoding {
            self.record_field(field, &[BINARY_ID_PREFIX, bytes].concat());
        } else if let Some(type_name @ ("ulong" | "uuid")) = get_type_name(encoding) {
            self.record_field(field, type_name.as_bytes());
        }
    }

    /// Adds the header to `message`, unless nothing was recorded.
    pub(super) fn add_header(self, message: Message) -> Message {
        match self.entries.strip_prefix(',') {
            Some(entries) => message.with_header(TYPES_HEADER, entries),
            None => message,
        }
    }
}

/// The parsed header of a message that is being encoded.
#[derive(Default)]
pub(super) struct OriginalTypes<'a> {
    fields: HashMap<&'a str, Cow<'a, [u8]>>,
    /// Keyed by the wire name that the default encoding would use.
    properties: HashMap<String, OriginalProperty<'a>>,
    /// The names of the properties whose value was null. A [`Message`] has no header for them.
    null_properties: Vec<Cow<'a, str>>,
}

struct OriginalProperty<'a> {
    name: Cow<'a, str>,
    type_name: &'a str,
}

impl<'a> OriginalTypes<'a> {
    /// Returns `None` if `message` does not have the header.
    pub(super) fn parse(message: &'a Message) -> Option<Self> {
        let entries = message.header(TYPES_HEADER)?.as_str()?.split(',');
        let mut types = Self::default();
        for (name, value) in entries.filter_map(|entry| entry.split_once('=')) {
            if let Some(field) = name.strip_prefix('@') {
                types.fields.insert(field, percent_decode_str(value).into());
                continue;
            }

            // Skip every name that Lina or the broker reserves.
            let name = percent_decode_str(name).decode_utf8_lossy();
            let Some(header_name) = HEADER_MAPPING.parse_header_name(&name) else { continue };
            if header_name == TYPES_HEADER {
                continue;
            }

            let wire_name = HEADER_MAPPING.encode_header_name(&header_name).into_owned();
            let has_header = message.header(&header_name).is_some();
            let property = OriginalProperty { name: name.clone(), type_name: value };
            let is_duplicate = types.properties.insert(wire_name, property).is_some();
            if value == NULL_TYPE && !has_header && !is_duplicate {
                types.null_properties.push(name);
            }
        }
        Some(types)
    }

    pub(super) fn get_field(&self, field: &str) -> Option<&str> {
        str::from_utf8(self.fields.get(field)?).ok()
    }

    /// Appends a map entry with the property's original name, and its original type if possible.
    pub(super) fn encode_property(
        &self,
        map: &mut Encoder<'_>,
        wire_name: &str,
        value: ValueRef<'_>,
    ) {
        let (name, type_name) = match self.properties.get(wire_name) {
            Some(property) => (&*property.name, property.type_name),
            None => (wire_name, DEFAULT_TYPE),
        };
        map.string(name);
        if try_encode_as(map, type_name, value).is_none() {
            map.header_value(value);
        }
    }

    pub(super) fn encode_null_properties(&self, map: &mut Encoder<'_>) {
        for name in &self.null_properties {
            map.string(name.as_bytes()).nulls(1);
        }
    }

    /// Encodes `id` with the type that is recorded for `field`. If `id` is not the text form of a
    /// value of that type, writes nothing and returns `None`.
    pub(super) fn try_encode_id(
        &self,
        list: &mut Encoder<'_>,
        field: &str,
        id: &str,
    ) -> Option<()> {
        match &**self.fields.get(field)? {
            b"uuid" => try_encode_as(list, "uuid", ValueRef::Text(id)),
            b"ulong" => {
                let number = id.parse::<u64>().ok().filter(|number| number.to_string() == id)?;
                try_encode_as(list, "ulong", ValueRef::Integer(number as i64))
            }
            entry => {
                let bytes = entry.strip_prefix(BINARY_ID_PREFIX)?;
                if bytes.escape_ascii().to_string() != id {
                    return None;
                }
                list.binary(bytes);
                Some(())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use lina_core::transport::Order;

    use super::*;
    use crate::amqp10::frames::code;
    use crate::amqp10::types::{AmqpValue, ValueIter};
    use crate::artemis::mapping;

    fn encode_message(message: &Message) -> Vec<u8> {
        let mut sections = Vec::new();
        let queue = lina_core::Destination::Queue("queue".into());
        mapping::put_message(&mut sections, message, &queue, Order::Fifo);
        sections
    }

    fn get_encoded_elements(sections: &[u8], descriptor: u64) -> Vec<&[u8]> {
        let section = ValueIter(sections).find(|section| section.descriptor() == Some(descriptor));
        let mut elements = section.map(AmqpValue::elements).unwrap_or_default();
        std::iter::from_fn(|| Some(elements.next_with_encoding()?.1)).collect()
    }

    #[test]
    fn copy_preserves_property_names_and_types() {
        let properties: [(&str, &[u8]); 17] = [
            ("null", &[0x40]),
            ("ubyte", &[0x50, 200]),
            ("ushort", &[0x60, 200, 1]),
            ("uint", &[0x70, 200, 0, 0, 1]),
            ("ulong", &[0x80, 200, 0, 0, 0, 0, 0, 0, 1]),
            ("byte", &[0x51, 200]),
            ("short", &[0x61, 200, 1]),
            ("int", &[0x71, 0, 0, 0, 1]),
            ("long", &[0x81, 0, 0, 0, 0, 0, 0, 0, 1]),
            ("timestamp", &[0x83, 0, 0, 1, 0, 0, 0, 0, 1]),
            ("float", &[0x72, 0x3D, 0xCC, 0xCC, 0xCD]),
            ("char", &[0x73, 0, 0, 0, 65]),
            ("decimal", &[0x74, 1, 2, 3, 4]),
            ("uuid", &[0x98; 17]),
            ("symbol", &[0xA3, 1, 65]),
            ("größe, @=%", &[0xA1, 1, 65]),
            ("lina-other", &[0x51, 1]),
        ];
        for (name, encoded) in properties {
            let mut original = Vec::new();
            Encoder::new(&mut original).map(code::APPLICATION_PROPERTIES, |map| {
                map.string(name).fixed_width(encoded[0], &encoded[1..]);
            });
            let message = mapping::decode_message(&original.clone().into()).message;
            assert_eq!(message.header(TYPES_HEADER).is_none(), name == "int");
            assert_eq!(
                get_encoded_elements(&encode_message(&message), code::APPLICATION_PROPERTIES),
                get_encoded_elements(&original, code::APPLICATION_PROPERTIES),
                "property {name:?}"
            );
        }
    }

    #[test]
    fn copy_preserves_id_types_and_body_section() {
        let encoded_ids: [&[u8]; 3] = [&[0x80; 9], &[0x98; 17], &[0xA0, 3, 0, b'\\', 255]];
        for id in encoded_ids {
            let mut original = Vec::new();
            let mut sections = Encoder::new(&mut original);
            sections.list(code::PROPERTIES, |list| {
                list.fixed_width(id[0], &id[1..]).nulls(4).fixed_width(id[0], &id[1..]);
                list.symbol("application/json").symbol("identity").nulls(3).uint(7).string("g,1");
            });
            sections.descriptor(code::DATA).binary(b"{}");
            let copy = encode_message(&mapping::decode_message(&original.clone().into()).message);
            assert_eq!(
                get_encoded_elements(&copy, code::PROPERTIES),
                get_encoded_elements(&original, code::PROPERTIES)
            );
            assert_eq!(ValueIter(&copy).last().and_then(AmqpValue::descriptor), Some(code::DATA));
        }
    }

    #[test]
    fn encoder_ignores_recorded_types_that_do_not_match_values() {
        let message = Message::new(vec![255])
            .with_id("007")
            .with_correlation_id("changed")
            .with_header("a", 300)
            .with_header("b", 0.1)
            .with_header("c", vec![0x73, 0])
            .with_header("d", "text");
        let entries = "a=byte,b=float,c=char,d=null,_AMQ_DUPL_ID=null,lina_expires=null,=,x,\
            lina_amqp_types=null,@message-id=ulong,@correlation-id=binary:x,@body=string,\
            @group-sequence=-1,@content-encoding=%C3%A9";
        let message_with_entries = message.clone().with_header(TYPES_HEADER, entries);
        assert_eq!(encode_message(&message_with_entries), encode_message(&message));
    }
}
