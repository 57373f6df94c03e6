//! Maps a message's fields to AMQP properties and headers, as specified in `docs/wire.md`.

mod originals;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::{Buf, BufMut, Bytes};
use lina_core::{Error, Message, Value};

use self::originals::{EncodedHeader, Originals};
use super::priority;
use super::table::{
    MAX_SHORT_STRING_BYTES, decode_text, is_default_type, is_publishable, peek_short_string,
    put_field, put_length_prefixed, put_short_bytes, put_short_string, put_text_field,
    skip_short_string, take_length_prefixed, take_short_string, take_value,
};

use crate::common::header_names::{ESCAPE_PREFIX, EXPIRES, ID, KEY, REMAINING_TIME};
use crate::common::headers::{Field, ValueRef, get_remaining_millis, to_unix_millis};

/// The broker's record of the times that it has dead-lettered a message.
const DEATH_HISTORY: &str = "x-death";
/// The headers that Lina or the broker interprets. A user's header with such a name is escaped.
const RESERVED_HEADERS: [&str; 7] = [KEY, ID, EXPIRES, REMAINING_TIME, "CC", "BCC", DEATH_HISTORY];
/// The headers that describe one delivery. They are not part of the message.
const DELIVERY_COUNT_HEADERS: [&str; 2] = ["x-delivery-count", "x-acquired-count"];

// The names of the headers for properties that have no field in `Message`.
const CONTENT_ENCODING: &str = "amqp-content-encoding";
const TYPE: &str = "amqp-type";
const APP_ID: &str = "amqp-app-id";
/// Never sent as a property, because the broker would then delete a copy of the message.
const EXPIRATION: &str = "amqp-expiration";
/// Never sent as a property, because the broker rejects the name of another user.
const USER_ID: &str = "amqp-user-id";

mod flag {
    pub const CONTENT_TYPE: u16 = 1 << 15;
    pub const CONTENT_ENCODING: u16 = 1 << 14;
    pub const HEADERS: u16 = 1 << 13;
    pub const DELIVERY_MODE: u16 = 1 << 12;
    pub const PRIORITY: u16 = 1 << 11;
    pub const CORRELATION_ID: u16 = 1 << 10;
    pub const REPLY_TO: u16 = 1 << 9;
    pub const EXPIRATION: u16 = 1 << 8;
    pub const MESSAGE_ID: u16 = 1 << 7;
    pub const TIMESTAMP: u16 = 1 << 6;
    pub const TYPE: u16 = 1 << 5;
    pub const USER_ID: u16 = 1 << 4;
    pub const APP_ID: u16 = 1 << 3;

    /// Returns the flags that are set in `flags`, in the order of their properties.
    pub fn iterate_set(flags: u16) -> impl Iterator<Item = u16> {
        (3..16).rev().map(|bit| 1 << bit).filter(move |flag| flags & flag != 0)
    }
}

/// The delivery mode of every message that Lina sends.
const PERSISTENT: u8 = 2;

fn needs_escape(name: &str) -> bool {
    RESERVED_HEADERS.contains(&name)
        || DELIVERY_COUNT_HEADERS.contains(&name)
        || name.starts_with(ESCAPE_PREFIX)
}

fn get_wire_name(name: &str) -> Cow<'_, str> {
    if needs_escape(name) { format!("{ESCAPE_PREFIX}{name}").into() } else { name.into() }
}

/// Returns a description of the first field of `message` that does not fit in a short string.
pub(super) fn find_oversized_field(message: &Message) -> Option<&'static str> {
    let name_len =
        |name: &str| name.len() + if needs_escape(name) { ESCAPE_PREFIX.len() } else { 0 };
    let lengths = [
        ("the content type", message.content_type().map(str::len)),
        ("the correlation id", message.correlation_id().map(str::len)),
        ("the reply address", message.reply_to().map(str::len)),
        ("a header name", message.headers().map(|(name, _)| name_len(name)).max()),
    ];
    lengths.into_iter().find(|(_, len)| *len > Some(MAX_SHORT_STRING_BYTES)).map(|(field, _)| field)
}

/// Makes [`write`] escape `x-death`. RabbitMQ 3 trusts a publisher's history, and drops the message
/// as a cycle if it later dead-letters it to a queue that the history names.
pub(super) fn escape_death_history(message: Message) -> Message {
    if message.header(DEATH_HISTORY).is_some()
        && let Some(mut originals) = Originals::from_message(&message)
        && let Some(header) = originals.remove_header(DEATH_HISTORY)
    {
        let name = get_wire_name(DEATH_HISTORY).into_owned().into();
        originals.add_header(EncodedHeader { name, ..header });
        return originals.store_in(message);
    }
    message
}

/// Returns the header `name` if it is sent as a property.
fn get_property_header<'a>(message: &'a Message, name: &str) -> Option<&'a str> {
    if ![CONTENT_ENCODING, TYPE, APP_ID].contains(&name) {
        return None;
    }
    message.header(name)?.as_str().filter(|text| text.len() <= MAX_SHORT_STRING_BYTES)
}

fn get_time_since_epoch(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// Appends the property flags and the properties.
pub(super) fn write(out: &mut Vec<u8>, message: &Message) {
    let originals = Originals::from_message(message);
    let originals = originals.as_ref();
    let find_text = |flag, text: &str| originals?.find_text(flag, text);

    // An id that is too long for the property is sent as a header.
    let is_long_id =
        |id: &str| id.len() > MAX_SHORT_STRING_BYTES && find_text(flag::MESSAGE_ID, id).is_none();
    let long_id =
        message.id().and_then(|id| id.with_text(|text| is_long_id(text).then(|| text.to_owned())));
    let remaining_millis = get_remaining_millis(message);
    let timestamp = get_timestamp(message, originals);

    // The flags are written last, when it is known which properties are present.
    let flags_offset = out.len();
    out.put_u16(0);
    let mut flags = flag::DELIVERY_MODE;
    let mut put_text_property = |out: &mut Vec<u8>, flag: u16, text: Option<&str>| {
        if let Some(text) = text {
            flags |= flag;
            match find_text(flag, text) {
                Some(bytes) => put_short_bytes(out, bytes),
                None => put_short_string(out, text),
            }
        }
    };

    put_text_property(out, flag::CONTENT_TYPE, message.content_type());
    put_text_property(out, flag::CONTENT_ENCODING, get_property_header(message, CONTENT_ENCODING));

    let table_offset = out.len();
    put_length_prefixed(out, |out| {
        if let Some(key) = message.key() {
            write_key(out, key, originals);
        }
        if let Some(id) = &long_id {
            put_text_field(out, ID, id);
        }
        if let Some(expiry) = message.expiry() {
            write_header(out, EXPIRES, &Value::Integer(to_unix_millis(expiry)), originals);
        }
        if let Some(millis) = remaining_millis {
            put_field(out, REMAINING_TIME, &Value::Integer(millis));
        }
        write_message_headers(out, message, originals);
    });
    let has_headers =
        out.len() > table_offset + size_of::<u32>() || originals.is_some_and(Originals::has_table);
    if !has_headers {
        out.truncate(table_offset);
    }

    out.put_u8(PERSISTENT);
    if let Some(priority) = message.priority() {
        out.put_u8(priority);
    }
    put_text_property(out, flag::CORRELATION_ID, message.correlation_id());
    put_text_property(out, flag::REPLY_TO, message.reply_to());
    // The broker rejects a longer expiration.
    let expiration = remaining_millis
        .filter(|millis| *millis <= u32::MAX.into())
        .map(|millis| millis.to_string());
    put_text_property(out, flag::EXPIRATION, expiration.as_deref());
    if let Some(id) = message.id()
        && long_id.is_none()
    {
        id.with_text(|id| put_text_property(out, flag::MESSAGE_ID, Some(id)));
    }
    if let Some(seconds) = timestamp {
        out.put_u64(seconds);
    }
    put_text_property(out, flag::TYPE, get_property_header(message, TYPE));
    put_text_property(out, flag::APP_ID, get_property_header(message, APP_ID));

    if has_headers {
        flags |= flag::HEADERS;
    }
    if message.priority().is_some() {
        flags |= flag::PRIORITY;
    }
    if timestamp.is_some() {
        flags |= flag::TIMESTAMP;
    }
    out[flags_offset..flags_offset + 2].copy_from_slice(&flags.to_be_bytes());
}

fn write_key(out: &mut Vec<u8>, key: &str, originals: Option<&Originals>) {
    let find_integer_key = |originals| {
        let number = key.parse::<i64>().ok().filter(|number| number.to_string() == key)?;
        Originals::find_header(originals, KEY, &Value::Integer(number))
    };
    match originals.and_then(find_integer_key) {
        Some(original) => original.write(out),
        None => put_text_field(out, KEY, key),
    }
}

fn write_header(out: &mut Vec<u8>, wire_name: &str, value: &Value, originals: Option<&Originals>) {
    match originals.and_then(|originals| originals.find_header(wire_name, value)) {
        Some(original) => original.write(out),
        None => put_field(out, wire_name, value),
    }
}

fn write_message_headers(out: &mut Vec<u8>, message: &Message, originals: Option<&Originals>) {
    for (name, value) in message.headers() {
        // The header that stores the originals is not sent, because `read` recreates it.
        let is_originals_header = originals.is_some() && name == originals::HEADER;
        if is_originals_header || get_property_header(message, name).is_some() {
            continue;
        }

        let is_original_history = name == DEATH_HISTORY
            && originals
                .and_then(|originals| originals.find_header(name, value))
                .is_some_and(|original| original.value.starts_with(b"A"));
        let wire_name = if is_original_history { name.into() } else { get_wire_name(name) };
        write_header(out, &wire_name, value, originals);
    }
}

fn get_timestamp(message: &Message, originals: Option<&Originals>) -> Option<u64> {
    let is_unchanged =
        |seconds: &u64| with_timestamp(Message::default(), *seconds).created() == message.created();
    let original = originals.and_then(Originals::get_timestamp).filter(is_unchanged);
    original.or_else(|| Some(get_time_since_epoch(message.created()?).as_secs()))
}

/// Sets the creation time, which `Message` limits to the year 9999. The timestamps of senders that
/// write milliseconds exceed that limit.
fn with_timestamp(message: Message, seconds: u64) -> Message {
    const MAX_SECONDS: u64 = 1 << 40;
    message.with_created(UNIX_EPOCH + Duration::from_secs(seconds.min(MAX_SECONDS)))
}

/// Decodes a message. If `properties` is malformed, returns an error and a message with only `body`.
pub(super) fn read(mut properties: Bytes, body: Bytes) -> (Message, Option<Error>) {
    match add_properties(&mut properties, Message::new(body.clone())) {
        Some(message) => (message, None),
        None => (
            Message::new(body),
            Some(Error::invalid("the message's AMQP properties are malformed")),
        ),
    }
}

fn add_properties(bytes: &mut Bytes, mut message: Message) -> Option<Message> {
    let mut originals = Originals::default();
    for flag in flag::iterate_set(bytes.try_get_u16().ok()?) {
        let mut take_text = || take_text_property(bytes, flag, &mut originals);
        message = match flag {
            flag::CONTENT_TYPE => message.with_content_type(take_text()?),
            flag::CONTENT_ENCODING => message.with_header(CONTENT_ENCODING, take_text()?),
            flag::HEADERS => add_headers(&take_length_prefixed(bytes)?, message, &mut originals)?,
            flag::DELIVERY_MODE => {
                bytes.try_get_u8().ok()?;
                message
            }
            flag::PRIORITY => message.with_priority(bytes.try_get_u8().ok()?),
            flag::CORRELATION_ID => message.with_correlation_id(take_text()?),
            flag::REPLY_TO => message.with_reply_to(take_text()?),
            flag::EXPIRATION if message.deadline().is_some() => {
                skip_short_string(bytes)?;
                message
            }
            flag::EXPIRATION => message.with_header(EXPIRATION, take_short_string(bytes)?),
            flag::MESSAGE_ID => match take_text()? {
                id if id.is_empty() => message,
                id => message.with_id(id),
            },
            flag::TIMESTAMP => add_timestamp(bytes.try_get_u64().ok()?, message, &mut originals),
            flag::TYPE => message.with_header(TYPE, take_text()?),
            flag::USER_ID => message.with_header(USER_ID, take_short_string(bytes)?),
            _ => message.with_header(APP_ID, take_text()?),
        };
    }
    Some(priority::restore_from_header(originals.store_in(message)))
}

fn take_text_property(bytes: &mut Bytes, flag: u16, originals: &mut Originals) -> Option<String> {
    let content = peek_short_string(bytes)?;
    let text = decode_text(content);
    if text.len() != content.len() {
        originals.add_property(flag, Bytes::copy_from_slice(content));
    }
    skip_short_string(bytes)?;
    Some(text)
}

fn add_timestamp(seconds: u64, message: Message, originals: &mut Originals) -> Message {
    let message = with_timestamp(message, seconds);
    if get_timestamp(&message, None) != Some(seconds) {
        originals.add_property(flag::TIMESTAMP, Bytes::copy_from_slice(&seconds.to_be_bytes()));
    }
    message
}

fn add_headers(table: &Bytes, mut message: Message, originals: &mut Originals) -> Option<Message> {
    // A consumer that does not use Lina may rely on its producer always sending a table.
    if table.is_empty() {
        originals.add_table();
    }

    let mut remaining = table.clone();
    while !remaining.is_empty() {
        let name_bytes = peek_short_string(&table[table.len() - remaining.len()..])?;
        let name = take_short_string(&mut remaining)?;
        let value_start = table.len() - remaining.len();
        let value = take_value(&mut remaining)?;
        let encoded_value = &table[value_start..table.len() - remaining.len()];
        let has_default_type = is_default_type(encoded_value[0], &value);

        let mut add_original = |wire_name: &[u8]| {
            let value = table.slice_ref(encoded_value);
            if wire_name.len() <= MAX_SHORT_STRING_BYTES && is_publishable(value.clone()) {
                originals.add_header(EncodedHeader { name: wire_name.to_vec().into(), value });
            }
        };
        message = match (name.as_str(), value) {
            (KEY, Value::Text(key)) => message.with_key(key),
            (KEY, Value::Integer(key)) => {
                add_original(name_bytes);
                message.with_key(key.to_string())
            }
            (ID, Value::Text(id)) if !id.is_empty() => message.with_id(id),
            (EXPIRES, Value::Integer(millis)) => {
                if !has_default_type {
                    add_original(name_bytes);
                }
                Field::Expires.set_value(message, ValueRef::Integer(millis))
            }
            (REMAINING_TIME, Value::Integer(millis)) => {
                Field::RemainingTime.set_value(message, ValueRef::Integer(millis))
            }
            (name, _) if DELIVERY_COUNT_HEADERS.contains(&name) => message,
            (wire_name, value) => {
                let name = wire_name.strip_prefix(ESCAPE_PREFIX).unwrap_or(wire_name);
                if wire_name.len() != name_bytes.len() {
                    add_original(name_bytes);
                } else if name == DEATH_HISTORY && encoded_value[0] == b'A' {
                    add_original(name.as_bytes());
                } else if !has_default_type {
                    add_original(get_wire_name(name).as_bytes());
                }
                message.with_header(name, value)
            }
        };
    }
    Some(message)
}
