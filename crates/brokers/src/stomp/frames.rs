//! Encodes and decodes STOMP 1.2 frames.

use std::borrow::Cow;

use bytes::{Buf, Bytes, BytesMut};
use memchr::{memchr, memchr_iter};

use crate::common::{DecodeError, MAX_INCOMING_BYTES};

const MAX_HEADER_BLOCK_BYTES: usize = 4 << 20;

/// The commands that a broker sends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Command {
    Connected,
    Message,
    Receipt,
    Error,
}

const COMMANDS: [(&[u8], Command); 4] = [
    (b"MESSAGE", Command::Message),
    (b"RECEIPT", Command::Receipt),
    (b"CONNECTED", Command::Connected),
    (b"ERROR", Command::Error),
];

#[derive(Debug, PartialEq)]
pub(super) struct Frame {
    pub(super) command: Command,
    /// The header lines, still escaped.
    header_lines: Bytes,
    pub(super) body: Bytes,
}

impl Frame {
    /// Returns the unescaped name and value of each header.
    pub(super) fn headers(&self) -> impl Iterator<Item = (Cow<'_, str>, Cow<'_, [u8]>)> {
        split_headers(&self.header_lines).map(|(name, value)| {
            let name = match unescape(name) {
                Cow::Borrowed(name) => String::from_utf8_lossy(name),
                Cow::Owned(name) => String::from_utf8_lossy(&name).into_owned().into(),
            };
            (name, unescape(value))
        })
    }

    /// Returns the unescaped value of the first header called `name`.
    pub(super) fn get_header(&self, name: &str) -> Option<String> {
        let value = find_header(&self.header_lines, name)?;
        Some(String::from_utf8_lossy(&unescape(value)).into_owned())
    }

    /// Returns the value of the first header called `name`, if it is an unsigned integer.
    pub(super) fn get_numeric_header(&self, name: &str) -> Option<u64> {
        str::from_utf8(find_header(&self.header_lines, name)?).ok()?.parse().ok()
    }
}

/// Returns the escaped name and value of each header. Skips lines that have no colon.
fn split_headers(header_lines: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut line_start = 0;
    memchr_iter(b'\n', header_lines).filter_map(move |line_end| {
        let line = &header_lines[line_start..line_end];
        line_start = line_end + 1;

        let line = line.strip_suffix(b"\r").unwrap_or(line);
        let colon_index = line.iter().position(|byte| *byte == b':')?;
        Some((&line[..colon_index], &line[colon_index + 1..]))
    })
}

fn find_header<'a>(header_lines: &'a [u8], name: &str) -> Option<&'a [u8]> {
    split_headers(header_lines)
        .find(|(header_name, _)| *header_name == name.as_bytes())
        .map(|(_, value)| value)
}

/// Replaces STOMP's escape sequences. An undefined sequence is left unchanged.
fn unescape(text: &[u8]) -> Cow<'_, [u8]> {
    if !text.contains(&b'\\') {
        return text.into();
    }

    let mut unescaped = Vec::with_capacity(text.len());
    let mut remaining = text;
    while let [first, following @ ..] = remaining {
        let (byte, encoded_len) = match (first, following.first()) {
            (b'\\', Some(b'n')) => (b'\n', 2),
            (b'\\', Some(b'r')) => (b'\r', 2),
            (b'\\', Some(b'c')) => (b':', 2),
            (b'\\', Some(b'\\')) => (b'\\', 2),
            _ => (*first, 1),
        };
        unescaped.push(byte);
        remaining = &remaining[encoded_len..];
    }
    unescaped.into()
}

/// Appends a header line. Escapes `value`, but not `name`.
pub(super) fn put_header(out: &mut Vec<u8>, name: &str, value: &str) {
    out.extend_from_slice(name.as_bytes());
    out.push(b':');
    for part in value.as_bytes().split_inclusive(|byte| b"\n\r:\\".contains(byte)) {
        let (literal, escape_sequence): (_, &[u8]) = match part {
            [literal @ .., b'\n'] => (literal, br"\n"),
            [literal @ .., b'\r'] => (literal, br"\r"),
            [literal @ .., b':'] => (literal, br"\c"),
            [literal @ .., b'\\'] => (literal, br"\\"),
            literal => (literal, b""),
        };
        out.extend_from_slice(literal);
        out.extend_from_slice(escape_sequence);
    }
    out.push(b'\n');
}

/// Starts a frame with `command` and `headers`. The caller can append more headers, and must end
/// the frame with [`put_body`].
pub(super) fn put_command(out: &mut Vec<u8>, command: &str, headers: &[(&str, &str)]) {
    out.extend_from_slice(command.as_bytes());
    out.push(b'\n');
    for (name, value) in headers {
        put_header(out, name, value);
    }
}

/// Ends the headers, and appends `body` and the frame's terminator.
pub(super) fn put_body(out: &mut Vec<u8>, body: &[u8]) {
    out.push(b'\n');
    out.extend_from_slice(body);
    out.push(0);
}

/// Appends a complete frame with no body.
pub(super) fn put_frame(out: &mut Vec<u8>, command: &str, headers: &[(&str, &str)]) {
    put_command(out, command, headers);
    put_body(out, b"");
}

/// An incremental decoder. It does not rescan input when a frame arrives in several reads.
#[derive(Default)]
pub(super) struct Decoder {
    /// The command of the current frame, once it is decoded.
    command: Option<Command>,
    /// The headers of the current frame, once they are complete.
    header_block: Option<HeaderBlock>,
    /// The buffer offset of the current header line.
    line_start: usize,
    /// The number of bytes at the start of the buffer that were already searched for a delimiter.
    scanned_len: usize,
}

struct HeaderBlock {
    lines: Bytes,
    content_length: Option<usize>,
}

impl Decoder {
    pub(super) fn has_partial_frame(&self) -> bool {
        self.command.is_some()
    }

    /// Consumes input from `buffer`, and returns the next frame if it is complete. Between calls,
    /// the caller may only append to `buffer`.
    pub(super) fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<Frame>, DecodeError> {
        if self.command.is_none() {
            self.command = decode_command(buffer)?;
        }
        let Some(command) = self.command else { return Ok(None) };

        if self.header_block.is_none() {
            self.header_block = self.decode_header_block(buffer)?;
        }
        let Some(HeaderBlock { content_length, .. }) = self.header_block else { return Ok(None) };

        // Without `content-length`, the body ends at the first NUL byte.
        let body_len = match content_length {
            Some(length) if length > MAX_INCOMING_BYTES => return Err(DecodeError::Oversized),
            Some(length) => (length < buffer.len()).then_some(length),
            None => memchr(0, &buffer[self.scanned_len..]).map(|index| self.scanned_len + index),
        };
        let Some(body_len) = body_len else {
            self.scanned_len = buffer.len();
            if buffer.len() > MAX_INCOMING_BYTES {
                return Err(DecodeError::Oversized);
            }
            return Ok(None);
        };

        let body = buffer.split_to(body_len).freeze();
        if buffer.get_u8() != 0 {
            return Err(DecodeError::Malformed);
        }
        let header_block = std::mem::take(self).header_block;
        Ok(header_block.map(|block| Frame { command, header_lines: block.lines, body }))
    }

    /// Removes the header lines from `buffer` if it contains the blank line that ends them.
    fn decode_header_block(
        &mut self,
        buffer: &mut BytesMut,
    ) -> Result<Option<HeaderBlock>, DecodeError> {
        while let Some(index) = memchr(b'\n', &buffer[self.scanned_len..]) {
            let line_end = self.scanned_len + index;
            let is_blank = matches!(buffer[self.line_start..line_end], [] | [b'\r']);
            self.scanned_len = line_end + 1;
            self.line_start = self.scanned_len;

            if is_blank {
                let lines = buffer.split_to(self.scanned_len).freeze();
                self.line_start = 0;
                self.scanned_len = 0;
                let content_length = parse_content_length(&lines)?;
                return Ok(Some(HeaderBlock { lines, content_length }));
            }
        }

        self.scanned_len = buffer.len();
        if buffer.len() > MAX_HEADER_BLOCK_BYTES { Err(DecodeError::Oversized) } else { Ok(None) }
    }
}

fn parse_content_length(header_lines: &[u8]) -> Result<Option<usize>, DecodeError> {
    let Some(value) = find_header(header_lines, "content-length") else { return Ok(None) };
    let text = str::from_utf8(value).map_err(|_| DecodeError::Malformed)?;
    text.trim().parse().map(Some).map_err(|_| DecodeError::Malformed)
}

/// Removes any heartbeats from `buffer`, and then the command line if it is complete.
fn decode_command(buffer: &mut BytesMut) -> Result<Option<Command>, DecodeError> {
    let heartbeat_len = buffer.iter().take_while(|byte| b"\r\n".contains(byte)).count();
    buffer.advance(heartbeat_len);

    for (name, command) in COMMANDS {
        let line_ending_len = match buffer.strip_prefix(name) {
            Some([b'\n', ..]) => 1,
            Some([b'\r', b'\n', ..]) => 2,
            Some([] | [b'\r']) => return Ok(None),
            _ if name.starts_with(buffer) => return Ok(None),
            _ => continue,
        };
        buffer.advance(name.len() + line_ending_len);
        return Ok(Some(command));
    }
    Err(DecodeError::Malformed)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode_in_chunks(input: &[u8], chunk_size: usize) -> Result<Vec<Frame>, DecodeError> {
        let mut decoder = Decoder::default();
        let mut buffer = BytesMut::new();
        let mut frames = Vec::new();
        for chunk in input.chunks(chunk_size) {
            buffer.extend_from_slice(chunk);
            while let Some(frame) = decoder.decode(&mut buffer)? {
                frames.push(frame);
            }
        }
        Ok(frames)
    }

    #[test]
    fn decoder_returns_same_frames_for_every_chunk_size() {
        let mut input = b"\n\r\nRECEIPT\r\nreceipt-id:7\r\n\r\n\0\nERROR\n\ntext\n\n\0".to_vec();
        let headers = [("a", "b:\\c\r\n"), ("a", ""), ("content-length", "3")];
        put_command(&mut input, "MESSAGE", &headers);
        put_body(&mut input, b"\0\n\0");

        for chunk_size in 1..=input.len() {
            let frames = decode_in_chunks(&input, chunk_size).unwrap();
            let [receipt, error, message] = &frames[..] else {
                panic!("expected 3 frames with chunk size {chunk_size}, found {frames:?}")
            };
            assert_eq!(receipt.get_numeric_header("receipt-id"), Some(7));
            assert_eq!(error.command, Command::Error);
            assert_eq!(&*error.body, b"text\n\n");
            assert_eq!(message.get_header("a").unwrap(), "b:\\c\r\n");
            assert_eq!(&*message.body, b"\0\n\0");
        }
    }

    #[test]
    fn decoder_does_not_panic_when_called_after_error() {
        let mut decoder = Decoder::default();
        let mut buffer = BytesMut::from(&b"ERROR\ncontent-length:x\n\na\n"[..]);
        assert_eq!(decoder.decode(&mut buffer), Err(DecodeError::Malformed));
        assert_eq!(decoder.decode(&mut buffer), Ok(None));
    }

    #[test]
    fn decoder_rejects_malformed_or_oversized_frame_before_its_end() {
        for (input, expected_error) in [
            (&b"INFO"[..], DecodeError::Malformed),
            (b"MESSAGE\ncontent-length:x\n\n", DecodeError::Malformed),
            (b"MESSAGE\ncontent-length:1\n\nab", DecodeError::Malformed),
            (b"MESSAGE\ncontent-length:999999999\n\n", DecodeError::Oversized),
            (&[b"MESSAGE\n", &[b'a'; 5 << 20][..]].concat(), DecodeError::Oversized),
        ] {
            assert_eq!(decode_in_chunks(input, 1000), Err(expected_error));
        }
    }
}
