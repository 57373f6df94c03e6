//! Maps a message's fields to and from NATS headers. `docs/wire.md` has the table.

use bytes::Bytes;
use lina_core::Message;

use super::frames::{HEADER_BLOCK_PREFIX, is_position_id};
use crate::common::headers::{DEFAULT_FIELD_NAMES, Field, HeaderMapping, ValueRef};
use crate::common::optional_headers::list_optional_headers;

const HEADER_MAPPING: HeaderMapping = HeaderMapping {
    fields: DEFAULT_FIELD_NAMES,
    is_jms: false,
    is_reserved: |name| {
        name.as_bytes().get(..5).is_some_and(|prefix| prefix.eq_ignore_ascii_case(b"nats-"))
    },
};

/// Appends the header block of `message` to `output`.
pub(super) fn encode_headers(output: &mut Vec<u8>, message: &Message) {
    encode_headers_except(output, message, &[]);
}

/// Replaces the contents of `output` with the header block, and returns true if the message fits in
/// `max_bytes`. It omits optional headers if necessary. `output` is empty if no header remains.
pub(super) fn encode_headers_within(
    output: &mut Vec<u8>,
    message: &Message,
    max_bytes: usize,
) -> bool {
    let mut encode_and_check_size = |omitted_names: &[&str]| {
        output.clear();
        encode_headers_except(output, message, omitted_names);
        if output.trim_ascii_end() == HEADER_BLOCK_PREFIX {
            output.clear();
        }
        output.len() + message.body().len() <= max_bytes
    };
    if encode_and_check_size(&[]) {
        return true;
    }
    let optional_names = list_optional_headers(message, is_position_id);
    (1..=optional_names.len()).any(|count| encode_and_check_size(&optional_names[..count]))
}

fn encode_headers_except(output: &mut Vec<u8>, message: &Message, omitted_names: &[&str]) {
    output.extend_from_slice(HEADER_BLOCK_PREFIX);
    HEADER_MAPPING.encode_text_headers(message, |name, value| {
        if !omitted_names.contains(&name) {
            for part in ["\r\n", name, ": ", value] {
                output.extend_from_slice(part.as_bytes());
            }
        }
    });
    output.extend_from_slice(b"\r\n\r\n");
}

pub(super) fn decode_message(header_block: &[u8], body: Bytes) -> Message {
    let lines = header_block.split(|byte| *byte == b'\n').skip(1);
    let headers: Vec<_> = lines
        .filter_map(|line| line.split_at_checked(memchr::memchr(b':', line)?))
        .map(|(name, value)| (String::from_utf8_lossy(name), value[1..].trim_ascii()))
        .collect();
    let message = HEADER_MAPPING.decode_text_headers(Message::new(body), &headers);

    // Other clients set `Nats-Msg-Id` for the server's deduplication, so it identifies the message.
    if message.id().is_none()
        && let Some((_, value)) = headers.iter().find(|(name, _)| name == "Nats-Msg-Id")
        && let Ok(id) = str::from_utf8(value)
    {
        return Field::Id.set_value(message, ValueRef::Text(id));
    }
    message
}
