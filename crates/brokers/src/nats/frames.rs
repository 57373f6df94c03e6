//! Encodes and decodes the frames of the NATS client protocol.

use std::fmt::Display;
use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};

use crate::common::{DecodeError, MAX_INCOMING_BYTES};

pub(super) const HEADER_BLOCK_PREFIX: &[u8] = b"NATS/1.0";
pub(super) const ACK_SUBJECT_PREFIX: &[u8] = b"$JS.ACK.";
pub(super) const PING: &[u8] = b"PING\r\n";
const MAX_CONTROL_LINE_BYTES: usize = 64 << 10;

/// A frame from the server.
pub(super) enum Frame {
    Message(Packet),
    Ping,
    Pong,
    Error(String),
    /// `+OK`, or an `INFO` with a cluster update. The adapter ignores both.
    Other,
}

/// The contents of a `MSG` or `HMSG` frame.
#[derive(Default)]
pub(super) struct Packet {
    pub(super) subject: Bytes,
    pub(super) subscription_id: usize,
    /// For a message from a stream, this is its ack subject.
    pub(super) reply_subject: Bytes,
    pub(super) headers: Bytes,
    pub(super) body: Bytes,
}

/// The status line of a message that the server generated.
#[derive(Default)]
pub(super) struct Status {
    pub(super) code: u16,
    pub(super) description: String,
}

/// The tokens of a stored message's ack subject.
struct AckMetadata<'a> {
    stream: &'a str,
    delivery_count: &'a str,
    stream_sequence: &'a str,
    consumer_sequence: &'a str,
    unix_nanos: &'a str,
}

/// The control line of a `MSG` or `HMSG` frame. Each range is a position in that line.
struct MessageControlLine {
    subject: Range<usize>,
    subscription_id: usize,
    reply_subject: Range<usize>,
    header_bytes: usize,
    /// The size of the headers and the body.
    total_bytes: usize,
}

pub(super) fn parse_number<T: FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

impl Packet {
    /// Returns `None` unless the server generated this message.
    pub(super) fn parse_status(&self) -> Option<Status> {
        let headers = self.headers.strip_prefix(HEADER_BLOCK_PREFIX)?;
        let line = headers.split(|byte| *byte == b'\r').next()?;
        let (code, description) = line.trim_ascii_start().split_at_checked(3)?;
        Some(Status {
            code: parse_number(code)?,
            description: String::from_utf8_lossy(description.trim_ascii()).into_owned(),
        })
    }

    /// For a response, returns the number of its request, which is the last token of the subject.
    pub(super) fn parse_request_number(&self) -> Option<u64> {
        parse_number(self.subject.rsplit(|byte| *byte == b'.').next()?)
    }

    /// Returns true if this is a message from a stream.
    pub(super) fn has_ack_subject(&self) -> bool {
        self.reply_subject.starts_with(ACK_SUBJECT_PREFIX)
    }

    fn parse_ack_metadata(&self) -> Option<AckMetadata<'_>> {
        let metadata = str::from_utf8(self.reply_subject.strip_prefix(ACK_SUBJECT_PREFIX)?).ok()?;
        // The short form has 7 tokens. The long form has a domain and an account before the stream.
        let stream_index = if metadata.split('.').count() == 7 { 0 } else { 2 };
        let mut tokens = metadata.split('.').skip(stream_index);
        Some(AckMetadata {
            stream: tokens.next()?,
            delivery_count: tokens.nth(1)?,
            stream_sequence: tokens.next()?,
            consumer_sequence: tokens.next()?,
            unix_nanos: tokens.next()?,
        })
    }

    /// Returns the Unix time at which the stream stored the message, by the server's clock.
    pub(super) fn parse_storage_time(&self) -> Option<Duration> {
        self.parse_ack_metadata()?.unix_nanos.parse().ok().map(Duration::from_nanos)
    }

    /// Returns the message's sequence number in its stream.
    pub(super) fn parse_stream_sequence(&self) -> Option<u64> {
        self.parse_ack_metadata()?.stream_sequence.parse().ok()
    }

    /// Returns how often the durable consumer has delivered the message, including this delivery.
    pub(super) fn parse_delivery_count(&self) -> Option<u64> {
        self.parse_ack_metadata()?.delivery_count.parse().ok()
    }

    /// Returns the sequence number of this delivery among the durable consumer's deliveries to all
    /// clients.
    pub(super) fn parse_consumer_sequence(&self) -> Option<u64> {
        self.parse_ack_metadata()?.consumer_sequence.parse().ok()
    }

    /// Returns an id that is the same in every delivery of the message.
    pub(super) fn derive_position_id(&self) -> Option<String> {
        let metadata = self.parse_ack_metadata()?;
        Some(format_position_id(metadata.stream, metadata.stream_sequence, metadata.unix_nanos))
    }
}

/// Returns the id for a stored message that was published without one.
pub(super) fn format_position_id(
    stream: &str,
    sequence: impl Display,
    unix_nanos: impl Display,
) -> String {
    format!("{stream}:{sequence}:{unix_nanos}")
}

/// Returns true if `id` has the form that [`format_position_id`] returns.
pub(super) fn is_position_id(id: &str) -> bool {
    let mut numbers = id.rsplitn(3, ':').map(str::parse::<u64>);
    let is_unix_nanos = |number: u64| number >= 10_u64.pow(18);
    numbers.next().is_some_and(|time| time.is_ok_and(is_unix_nanos))
        && numbers.next().is_some_and(|sequence| sequence.is_ok())
}

/// Removes the first frame from `buffer`. Returns `None` if that frame is incomplete.
pub(super) fn decode_frame(buffer: &mut BytesMut) -> Result<Option<Frame>, DecodeError> {
    let search_len = buffer.len().min(MAX_CONTROL_LINE_BYTES);
    let Some(newline_index) = memchr::memchr(b'\n', &buffer[..search_len]) else {
        let is_too_long = buffer.len() >= MAX_CONTROL_LINE_BYTES;
        return if is_too_long { Err(DecodeError::Malformed) } else { Ok(None) };
    };
    let line = &buffer[..newline_index];
    let mut fields = line.split(u8::is_ascii_whitespace).filter(|field| !field.is_empty());

    let frame = match fields.next() {
        Some(operation @ (b"MSG" | b"HMSG")) => {
            let control_line =
                parse_control_line(line, operation, fields).ok_or(DecodeError::Malformed)?;
            return decode_message(buffer, control_line, newline_index + 1);
        }
        Some(b"PING") => Frame::Ping,
        Some(b"PONG") => Frame::Pong,
        Some(b"+OK" | b"INFO") => Frame::Other,
        Some(b"-ERR") => {
            let text = String::from_utf8_lossy(line.trim_ascii());
            Frame::Error(text.trim_start_matches("-ERR").trim().trim_matches('\'').into())
        }
        _ => return Err(DecodeError::Malformed),
    };
    buffer.advance(newline_index + 1);
    Ok(Some(frame))
}

/// Parses `SUBJECT SUBSCRIPTION_ID [REPLY_SUBJECT] [HEADER_BYTES] TOTAL_BYTES`. `arguments` must be
/// subslices of `line`.
fn parse_control_line<'a>(
    line: &[u8],
    operation: &[u8],
    mut arguments: impl DoubleEndedIterator<Item = &'a [u8]>,
) -> Option<MessageControlLine> {
    let get_range = |argument: &[u8]| {
        let start = argument.as_ptr().addr() - line.as_ptr().addr();
        start..start + argument.len()
    };
    let total_bytes: usize = parse_number(arguments.next_back()?)?;
    let header_bytes = if operation == b"HMSG" { parse_number(arguments.next_back()?)? } else { 0 };
    if header_bytes > total_bytes {
        return None;
    }
    Some(MessageControlLine {
        subject: get_range(arguments.next()?),
        subscription_id: parse_number(arguments.next()?)?,
        reply_subject: arguments.next().map_or(0..0, get_range),
        header_bytes,
        total_bytes,
    })
}

fn decode_message(
    buffer: &mut BytesMut,
    control_line: MessageControlLine,
    payload_start: usize,
) -> Result<Option<Frame>, DecodeError> {
    if control_line.total_bytes > MAX_INCOMING_BYTES {
        return Err(DecodeError::Oversized);
    }
    let body_start = payload_start + control_line.header_bytes;
    let body_end = payload_start + control_line.total_bytes;
    let frame_len = body_end + b"\r\n".len();
    if buffer.len() < frame_len {
        return Ok(None);
    }

    let frame = buffer.split_to(frame_len).freeze();
    if !frame.ends_with(b"\r\n") {
        return Err(DecodeError::Malformed);
    }
    Ok(Some(Frame::Message(Packet {
        subject: frame.slice(control_line.subject),
        subscription_id: control_line.subscription_id,
        reply_subject: frame.slice(control_line.reply_subject),
        headers: frame.slice(payload_start..body_start),
        body: frame.slice(body_start..body_end),
    })))
}

/// Appends a `PUB` or `HPUB` frame to `output`. `reply_subject` and `headers` may be empty.
pub(super) fn encode_publish(
    output: &mut Vec<u8>,
    subject: &[u8],
    reply_subject: &str,
    headers: &[u8],
    body: &[u8],
) {
    let mut digits = itoa::Buffer::new();
    output.extend_from_slice(if headers.is_empty() { b"PUB " } else { b"HPUB " });
    for argument in [subject, reply_subject.as_bytes()] {
        if !argument.is_empty() {
            output.extend_from_slice(argument);
            output.push(b' ');
        }
    }
    if !headers.is_empty() {
        output.extend_from_slice(digits.format(headers.len()).as_bytes());
        output.push(b' ');
    }

    let total_bytes = digits.format(headers.len() + body.len());
    for part in [total_bytes.as_bytes(), b"\r\n", headers, body, b"\r\n"] {
        output.extend_from_slice(part);
    }
}
