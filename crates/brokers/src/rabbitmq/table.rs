//! Encodes and decodes AMQP 0-9-1 strings and field tables, with RabbitMQ's type codes.

use bytes::{Buf, BufMut, Bytes};
use lina_core::Value;
use serde_json::{Value as Json, json};

pub(super) const MAX_SHORT_STRING_BYTES: usize = 255;
/// Deeper tables and arrays are decoded as empty, so that no message can overflow the stack.
const MAX_DEPTH: usize = 32;

/// Appends `text` as a short string. It truncates longer text, so callers validate the length.
pub(super) fn put_short_string(out: &mut Vec<u8>, text: &str) {
    put_short_bytes(out, &text.as_bytes()[..text.floor_char_boundary(MAX_SHORT_STRING_BYTES)]);
}

/// Appends `bytes` as a short string. Its length must not exceed [`MAX_SHORT_STRING_BYTES`].
pub(super) fn put_short_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    out.put_u8(bytes.len() as u8);
    out.put_slice(bytes);
}

/// Appends a 32-bit length, followed by the bytes that `put_content` appends.
pub(super) fn put_length_prefixed(out: &mut Vec<u8>, put_content: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.put_u32(0);
    put_content(out);
    let len = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&len.to_be_bytes());
}

pub(super) fn put_text_field(out: &mut Vec<u8>, name: &str, text: &str) {
    put_short_string(out, name);
    out.put_u8(b'S');
    put_length_prefixed(out, |out| out.put_slice(text.as_bytes()));
}

pub(super) fn put_field(out: &mut Vec<u8>, name: &str, value: &Value) {
    let (type_code, bytes): (u8, &[u8]) = match value {
        Value::Text(text) => return put_text_field(out, name, text),
        // Erlang cannot represent NaN or infinity.
        Value::Float(number) if !number.is_finite() => {
            return put_text_field(out, name, &number.to_string());
        }
        Value::Float(number) => (b'd', &number.to_be_bytes()),
        Value::Integer(number) => (b'l', &number.to_be_bytes()),
        Value::Bool(boolean) => (b't', &[(*boolean).into()]),
        Value::Bytes(bytes) => (b'x', bytes),
    };

    put_short_string(out, name);
    out.put_u8(type_code);
    if type_code == b'x' {
        put_length_prefixed(out, |out| out.put_slice(bytes))
    } else {
        out.put_slice(bytes)
    }
}

pub(super) fn take_bytes(bytes: &mut Bytes, len: usize) -> Option<Bytes> {
    (len <= bytes.len()).then(|| bytes.split_to(len))
}

pub(super) fn take_length_prefixed(bytes: &mut Bytes) -> Option<Bytes> {
    let len = bytes.try_get_u32().ok()?;
    take_bytes(bytes, len as usize)
}

pub(super) fn skip_short_string(bytes: &mut Bytes) -> Option<()> {
    let len = bytes.try_get_u8().ok()?.into();
    (len <= bytes.len()).then(|| bytes.advance(len))
}

/// Converts `bytes` to text. Invalid UTF-8 is escaped, so that distinct ids remain distinct. The text
/// is then longer than `bytes`.
pub(super) fn decode_text(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map_or_else(|_| bytes.escape_ascii().to_string(), str::to_owned)
}

/// Returns the content of the short string at the start of `bytes`.
pub(super) fn peek_short_string(bytes: &[u8]) -> Option<&[u8]> {
    let (len, rest) = bytes.split_first()?;
    rest.get(..usize::from(*len))
}

pub(super) fn take_short_string(bytes: &mut Bytes) -> Option<String> {
    let text = decode_text(peek_short_string(bytes)?);
    skip_short_string(bytes)?;
    Some(text)
}

pub(super) fn take_short_bytes(bytes: &mut Bytes) -> Option<Bytes> {
    let len = bytes.try_get_u8().ok()?.into();
    take_bytes(bytes, len)
}

/// Returns true if [`put_field`] writes `value` with `type_code`.
pub(super) fn is_default_type(type_code: u8, value: &Value) -> bool {
    matches!((type_code, value), (b't' | b'l' | b'd' | b'x', _) | (b'S', Value::Text(_)))
}

/// Returns true if `encoded` is exactly one value, and RabbitMQ can parse it at every depth.
pub(super) fn is_publishable(mut encoded: Bytes) -> bool {
    // Each entry has the type code of an array or a table, and its unchecked items.
    let mut containers = Vec::new();
    if check_value(&mut encoded, &mut containers).is_none() || !encoded.is_empty() {
        return false;
    }

    while let Some((type_code, mut items)) = containers.pop() {
        while !items.is_empty() {
            let has_valid_name = type_code == b'A' || skip_short_string(&mut items).is_some();
            if !has_valid_name || check_value(&mut items, &mut containers).is_none() {
                return false;
            }
        }
    }
    true
}

/// Takes one value, and returns `None` if RabbitMQ cannot parse it. The items of an array or a table
/// are added to `containers` for the caller to check.
fn check_value(bytes: &mut Bytes, containers: &mut Vec<(u8, Bytes)>) -> Option<()> {
    match *bytes.first()? {
        type_code @ (b'A' | b'F') => {
            bytes.advance(1);
            containers.push((type_code, take_length_prefixed(bytes)?));
            Some(())
        }
        // Other brokers use this code for a signed 16-bit integer. RabbitMQ cannot parse it.
        b'U' => None,
        _ => match take_value(bytes)? {
            Value::Float(number) if !number.is_finite() => None,
            _ => Some(()),
        },
    }
}

/// Takes a field's value. An array, a table or a void value is converted to JSON text.
pub(super) fn take_value(bytes: &mut Bytes) -> Option<Value> {
    Some(match take_field(bytes, 0)? {
        FieldValue::Scalar(value) => value,
        FieldValue::Json(json) => json.to_string().into(),
    })
}

enum FieldValue {
    Scalar(Value),
    Json(Json),
}

fn take_field(bytes: &mut Bytes, depth: usize) -> Option<FieldValue> {
    let value: Value = match bytes.try_get_u8().ok()? {
        b't' => (bytes.try_get_u8().ok()? != 0).into(),
        b'b' => i64::from(bytes.try_get_i8().ok()?).into(),
        b'B' => i64::from(bytes.try_get_u8().ok()?).into(),
        b's' | b'U' => i64::from(bytes.try_get_i16().ok()?).into(),
        b'u' => i64::from(bytes.try_get_u16().ok()?).into(),
        b'I' => bytes.try_get_i32().ok()?.into(),
        b'i' => bytes.try_get_u32().ok()?.into(),
        b'l' | b'L' | b'T' => bytes.try_get_i64().ok()?.into(),
        b'f' => f64::from(bytes.try_get_f32().ok()?).into(),
        b'd' => bytes.try_get_f64().ok()?.into(),
        b'D' => {
            let scale = 10_f64.powi(bytes.try_get_u8().ok()?.into());
            (f64::from(bytes.try_get_i32().ok()?) / scale).into()
        }
        b'S' => {
            let text = take_length_prefixed(bytes)?;
            text.clone().try_into().map_or(Value::Bytes(text), Value::Text)
        }
        b'x' => take_length_prefixed(bytes)?.into(),
        b'V' => return Some(FieldValue::Json(Json::Null)),
        b'A' => return take_array(bytes, depth).map(FieldValue::Json),
        b'F' => return take_table(bytes, depth).map(FieldValue::Json),
        _ => return None,
    };
    Some(FieldValue::Scalar(value))
}

fn take_array(bytes: &mut Bytes, depth: usize) -> Option<Json> {
    let mut items = take_length_prefixed(bytes)?;
    let mut array = Vec::new();
    while !items.is_empty() && depth < MAX_DEPTH {
        array.push(take_field(&mut items, depth + 1)?.into_json());
    }
    Some(array.into())
}

fn take_table(bytes: &mut Bytes, depth: usize) -> Option<Json> {
    let mut fields = take_length_prefixed(bytes)?;
    let mut object = serde_json::Map::new();
    while !fields.is_empty() && depth < MAX_DEPTH {
        let name = take_short_string(&mut fields)?;
        object.insert(name, take_field(&mut fields, depth + 1)?.into_json());
    }
    Some(object.into())
}

impl FieldValue {
    fn into_json(self) -> Json {
        match self {
            Self::Json(json) => json,
            Self::Scalar(Value::Text(text)) => json!(*text),
            Self::Scalar(Value::Integer(number)) => json!(number),
            Self::Scalar(Value::Float(number)) => json!(number),
            Self::Scalar(Value::Bool(boolean)) => json!(boolean),
            Self::Scalar(Value::Bytes(bytes)) => json!(bytes.escape_ascii().to_string()),
        }
    }
}
