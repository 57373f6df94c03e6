//! Encodes a message in the binary format that the spool and the embedded queue store.
//!
//! The format is a version byte, the creation time, tagged fields, a zero byte and the body.
//! `docs/spool-format.md` lists the tags.
//!
//! # Adding a field
//!
//! Store a new message field as a *reserved header*: a header whose name starts with `lina-` and
//! whose value has one of the five existing [`Value`] types. Do not add a tag, and do not increment
//! the version byte.
//!
//! The reason is that processes of different releases can share a data directory. The first
//! release cannot skip an unknown tag, because fields have no common length prefix. It fails to
//! decode such a message, and then parks or dead-letters it. It does the same with a higher version
//! byte. In contrast, its codec preserves every header, whatever the name.
//!
//! An older release forwards an unknown reserved header, and passes it to handlers, like any other
//! header. A new field must therefore be safe to ignore.

use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, Bytes};
use bytestring::ByteString;
use uuid::Uuid;

use crate::id::IdRepr;
use crate::{Error, ErrorKind, Id, Message, Result, Value};

#[cfg(test)]
mod tests;

const VERSION: u8 = 1;

/// This list must not be extended. See "Adding a field" in the module documentation.
mod tag {
    pub const BODY: u8 = 0;
    pub const UUID: u8 = 1;
    pub const ID: u8 = 2;
    pub const KEY: u8 = 3;
    pub const CONTENT_TYPE: u8 = 4;
    pub const EXPIRY: u8 = 5;
    pub const PRIORITY: u8 = 6;
    pub const CORRELATION_ID: u8 = 7;
    pub const REPLY_TO: u8 = 8;
    pub const TEXT_HEADER: u8 = 9;
    pub const INTEGER_HEADER: u8 = 10;
    pub const FLOAT_HEADER: u8 = 11;
    pub const BOOL_HEADER: u8 = 12;
    pub const BYTES_HEADER: u8 = 13;
    pub const DEADLINE: u8 = 14;
}

/// Returns the number of bytes that [`encode`] appends.
#[inline]
pub fn encoded_len(message: &Message) -> usize {
    let mut len = 0;
    write_message(message, &mut |bytes| len += bytes.len());
    len
}

/// Appends the encoding of `message` to `buffer`.
#[inline]
pub fn encode(message: &Message, buffer: &mut Vec<u8>) {
    write_message(message, &mut |bytes| buffer.put_slice(bytes));
}

/// Calls `write` with each consecutive part of the encoding.
#[inline(always)]
fn write_message(message: &Message, write: &mut impl FnMut(&[u8])) {
    write(&[VERSION]);
    write(&message.created_millis.to_le_bytes());
    match message.id.as_ref().map(|id| &id.0) {
        Some(IdRepr::Uuid(uuid)) => {
            write(&[tag::UUID]);
            write(uuid.as_bytes());
        }
        Some(IdRepr::Text(id)) => write_text_field(write, tag::ID, Some(id)),
        None => {}
    }
    write_text_field(write, tag::KEY, message.key.as_ref());
    write_text_field(write, tag::CONTENT_TYPE, message.content_type.as_ref());

    if let Some(fields) = &message.optional_fields {
        if let Some(expiry_millis) = fields.expiry_millis {
            write(&[tag::EXPIRY]);
            write(&expiry_millis.to_le_bytes());
        }
        if let Some(priority) = fields.priority {
            write(&[tag::PRIORITY, priority]);
        }
        write_text_field(write, tag::CORRELATION_ID, fields.correlation_id.as_ref());
        write_text_field(write, tag::REPLY_TO, fields.reply_to.as_ref());
        if let Some(deadline) = fields.deadline {
            write_deadline(write, deadline);
        }
        for (name, value) in &fields.headers {
            write_header(write, name, value);
        }
    }

    write(&[tag::BODY]);
    write(&message.body);
}

#[inline(always)]
fn write_length_prefixed(write: &mut impl FnMut(&[u8]), bytes: &[u8]) {
    write(&(bytes.len() as u32).to_le_bytes());
    write(bytes);
}

#[inline(always)]
fn write_text_field(write: &mut impl FnMut(&[u8]), tag: u8, text: Option<&ByteString>) {
    if let Some(text) = text {
        write(&[tag]);
        write_length_prefixed(write, text.as_bytes());
    }
}

/// Writes the current time and `deadline`, both in microseconds of the monotonic clock. Only the
/// embedded queue stores messages that have a deadline.
#[inline(always)]
fn write_deadline(write: &mut impl FnMut(&[u8]), deadline: Instant) {
    let remaining_time = deadline.saturating_duration_since(Instant::now());
    let now = read_monotonic_clock();
    write(&[tag::DEADLINE]);
    write(&(now.as_micros() as u64).to_le_bytes());
    write(&((now + remaining_time).as_micros() as u64).to_le_bytes());
}

#[inline(always)]
fn write_header(write: &mut impl FnMut(&[u8]), name: &ByteString, value: &Value) {
    let (tag, value_bytes): (u8, &[u8]) = match value {
        Value::Text(text) => (tag::TEXT_HEADER, text.as_bytes()),
        Value::Integer(number) => (tag::INTEGER_HEADER, &number.to_le_bytes()),
        Value::Float(number) => (tag::FLOAT_HEADER, &number.to_le_bytes()),
        Value::Bool(flag) => (tag::BOOL_HEADER, &[(*flag).into()]),
        Value::Bytes(bytes) => (tag::BYTES_HEADER, bytes),
    };
    write_text_field(write, tag, Some(name));
    write_length_prefixed(write, value_bytes);
}

/// Decodes a message. Its fields refer to the memory of `bytes`, which is not copied.
#[inline]
pub fn decode(bytes: Bytes) -> Result<Message> {
    if let Some(&version) = bytes.first()
        && version > VERSION
    {
        return Err(Error::new(
            ErrorKind::NewerFormat,
            format_args!(
                "the message has format {version}, and this release reads up to format {VERSION}: \
                 upgrade Lina"
            ),
        ));
    }
    read_message(bytes).ok_or_else(|| {
        Error::invalid("the stored message is malformed: a field is truncated, invalid or unknown")
    })
}

/// Returns `None` if `input` is malformed, as do the functions that read its fields.
#[inline]
fn read_message(mut input: Bytes) -> Option<Message> {
    if input.try_get_u8().ok()? != VERSION {
        return None;
    }
    let created_millis = input.try_get_u64_le().ok()?;
    let mut message = Message { created_millis, ..Message::default() };

    loop {
        match input.try_get_u8().ok()? {
            tag::BODY => break,
            tag::UUID => {
                let uuid = Uuid::from_u128(input.try_get_u128().ok()?);
                message.id = Some(Id(IdRepr::Uuid(uuid)));
            }
            tag::ID => message.id = Some(read_text(&mut input)?.into()),
            tag::KEY => message.key = Some(read_text(&mut input)?),
            tag::CONTENT_TYPE => message.content_type = Some(read_text(&mut input)?),
            tag::EXPIRY => {
                message.optional_fields_mut().expiry_millis = Some(input.try_get_u64_le().ok()?);
            }
            tag::PRIORITY => {
                message.optional_fields_mut().priority = Some(input.try_get_u8().ok()?)
            }
            tag::CORRELATION_ID => {
                message.optional_fields_mut().correlation_id = Some(read_text(&mut input)?);
            }
            tag::REPLY_TO => message.optional_fields_mut().reply_to = Some(read_text(&mut input)?),
            tag::DEADLINE => {
                message.optional_fields_mut().deadline = Some(read_deadline(&mut input)?);
            }
            header_tag => {
                let name = read_text(&mut input)?;
                let value = read_header_value(&mut input, header_tag)?;
                message.optional_fields_mut().headers.insert(name, value);
            }
        }
    }

    message.body = input;
    Some(message)
}

#[inline]
fn read_length_prefixed(input: &mut Bytes) -> Option<Bytes> {
    let len = input.try_get_u32_le().ok()? as usize;
    (len <= input.len()).then(|| input.split_to(len))
}

#[inline]
fn read_text(input: &mut Bytes) -> Option<ByteString> {
    read_length_prefixed(input)?.try_into().ok()
}

#[inline]
fn read_deadline(input: &mut Bytes) -> Option<Instant> {
    let stored_at = Duration::from_micros(input.try_get_u64_le().ok()?);
    let deadline = Duration::from_micros(input.try_get_u64_le().ok()?);
    let now = read_monotonic_clock();
    // If `now` is before `stored_at`, the machine has rebooted, so the caller is no longer waiting.
    let remaining_time =
        if now < stored_at { Duration::ZERO } else { deadline.saturating_sub(now) };
    Instant::now().checked_add(remaining_time)
}

#[inline]
fn read_header_value(input: &mut Bytes, header_tag: u8) -> Option<Value> {
    let bytes = read_length_prefixed(input)?;
    match header_tag {
        tag::TEXT_HEADER => Some(Value::Text(bytes.try_into().ok()?)),
        tag::INTEGER_HEADER => Some(Value::Integer(i64::from_le_bytes(*bytes.first_chunk()?))),
        tag::FLOAT_HEADER => Some(Value::Float(f64::from_le_bytes(*bytes.first_chunk()?))),
        tag::BOOL_HEADER => Some(Value::Bool(*bytes.first()? != 0)),
        tag::BYTES_HEADER => Some(Value::Bytes(bytes)),
        _ => None,
    }
}

/// Returns the time since boot. All processes on a machine share this clock, and it cannot be set.
fn read_monotonic_clock() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap_or_default()
}
