//! Maps a message to and from a Kafka record. `docs/wire.md` has the table.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::BytesMut;
use lina_core::{Error, Message};
use rdkafka::Message as _;
use rdkafka::message::{BorrowedMessage, Header, Headers, OwnedHeaders};

use crate::common::headers::{DEFAULT_FIELD_NAMES, Field, HeaderMapping, ValueRef};
use crate::common::optional_headers::list_optional_headers;

const BODY_ARENA_BYTES: usize = 32 << 10;
/// Omits the first field, which is the key, because a record has a native key.
const HEADER_MAPPING: HeaderMapping = HeaderMapping {
    fields: DEFAULT_FIELD_NAMES.split_at(1).1,
    is_jms: false,
    is_reserved: |_| false,
};

/// The size of a record batch without its records.
const BATCH_HEADER_BYTES: usize = 61;

/// Returns the headers, and the size of a record batch that contains only `message`. A topic's
/// `max.message.bytes` applies to that size. It omits optional headers if that size exceeds
/// `max_bytes`.
pub(super) fn build_headers(message: &Message, max_bytes: usize) -> (OwnedHeaders, usize) {
    let (headers, size) = build_headers_except(message, &[]);
    if size <= max_bytes {
        return (headers, size);
    }

    let optional_names = list_optional_headers(message, is_position_id);
    let mut alternatives = (1..=optional_names.len())
        .map(|count| build_headers_except(message, &optional_names[..count]));
    alternatives.find(|(_, size)| *size <= max_bytes).unwrap_or((headers, size))
}

fn build_headers_except(message: &Message, omitted_names: &[&str]) -> (OwnedHeaders, usize) {
    let mut headers = Some(OwnedHeaders::new_with_capacity(4));
    let mut header_count = 0;
    let mut header_bytes = 0;
    HEADER_MAPPING.encode_text_headers(message, |key, value| {
        if !omitted_names.contains(&key) {
            let header = Header { key, value: Some(value) };
            headers = headers.take().map(|headers| headers.insert(header));
            header_count += 1;
            header_bytes += get_field_len(key.len()) + get_field_len(value.len());
        }
    });

    // The attributes, the timestamp delta and the offset delta take a byte each.
    let record_bytes = 3
        + get_field_len(message.key().map_or(0, str::len))
        + get_field_len(message.body().len())
        + get_varint_len(header_count)
        + header_bytes;
    (headers.unwrap_or_default(), BATCH_HEADER_BYTES + get_field_len(record_bytes))
}

/// Returns the size of `len` bytes with their length prefix.
fn get_field_len(len: usize) -> usize {
    get_varint_len(len) + len
}

/// Returns the size of `number` as a zigzag varint, which has a sign bit and 7 bits per byte.
fn get_varint_len(number: usize) -> usize {
    (usize::BITS - number.leading_zeros() + 1).div_ceil(7) as usize
}

/// Returns true if `id` has the form that [`decode_record`] assigns to a record with no id.
fn is_position_id(id: &str) -> bool {
    id.split(':').count() == 4 && id.split(':').skip(1).all(|part| part.parse::<i64>().is_ok())
}

/// Returns the message, and an error if its headers cannot be decoded.
///
/// Bodies are slices of `body_arena`. This avoids one allocation for each small body, which another
/// thread would have to free.
pub(super) fn decode_record(
    record: &BorrowedMessage<'_>,
    body_arena: &mut BytesMut,
) -> (Message, Option<Error>) {
    let body = record.payload().unwrap_or_default();
    if body_arena.capacity() < body.len() {
        *body_arena = BytesMut::with_capacity(body.len().max(BODY_ARENA_BYTES));
    }
    body_arena.extend_from_slice(body);
    let mut message = Message::new(body_arena.split());

    if let Some(key) = record.key() {
        message = match str::from_utf8(key) {
            Ok(key) => message.with_key(key),
            Err(_) => message.with_key(key.escape_ascii().to_string()),
        };
    }
    let timestamp_millis = record.timestamp().to_millis();
    if let Some(millis) = timestamp_millis {
        message = Field::Created.set_value(message, ValueRef::Integer(millis));
    }

    // rdkafka panics on a header whose name is not UTF-8.
    let headers = catch_unwind(AssertUnwindSafe(|| {
        let Some(headers) = record.headers() else { return Vec::new() };
        headers.iter().map(|header| (header.key, header.value.unwrap_or_default())).collect()
    }));
    let decode_error = headers.is_err().then(|| Error::invalid("a header name is not UTF-8"));
    message = HEADER_MAPPING.decode_text_headers(message, &headers.unwrap_or_default());

    if message.id().is_none() {
        // The timestamp distinguishes records that have the same offset in a recreated topic.
        message = message.with_id(format!(
            "{}:{}:{}:{}",
            record.topic(),
            record.partition(),
            record.offset(),
            timestamp_millis.unwrap_or(0)
        ));
    }
    (message, decode_error)
}
