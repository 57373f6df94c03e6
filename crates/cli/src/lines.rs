//! Splits bytes into lines without copying them.

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;

use crate::text_source::TextSource;

pub const UTF8_BOM: &[u8] = b"\xEF\xBB\xBF";

pub struct Line {
    /// The line number, starting at 1. Empty lines are counted.
    pub number: u64,
    /// The content, without the line ending.
    pub bytes: Bytes,
}

/// An iterator over the complete, non-empty lines in a buffer.
pub struct Lines<Source> {
    source: Source,
    max_line_bytes: usize,
    /// The bytes that have been read and not yet returned as lines.
    buffer: Bytes,
    line_number: u64,
    /// True once `source` is exhausted, or a line exceeds `max_line_bytes`.
    is_at_end: bool,
}

impl Lines<()> {
    pub fn from_bytes(buffer: Bytes) -> Self {
        Self { source: (), max_line_bytes: buffer.len(), buffer, line_number: 0, is_at_end: true }
    }
}

impl Lines<TextSource> {
    pub fn new(source: TextSource, max_line_bytes: usize) -> Self {
        Self { source, max_line_bytes, buffer: Bytes::new(), line_number: 0, is_at_end: false }
    }

    /// Reads until a line is complete or exceeds `max_line_bytes`. Returns false at the end of the
    /// input.
    pub fn fill_buffer(&mut self) -> Result<bool> {
        let mut buffer = self.buffer.to_vec();
        while !self.is_at_end {
            let start = buffer.len();
            let read_len = self.source.read_chunk(&mut buffer).context("cannot read the input")?;
            if memchr::memchr(b'\n', &buffer[start..]).is_some() {
                break;
            }
            // A byte order mark and a trailing CR do not count towards the limit.
            let is_too_long = buffer.len() > UTF8_BOM.len() + self.max_line_bytes + 1;
            self.is_at_end = read_len == 0 || is_too_long;
        }
        self.buffer = buffer.into();
        Ok(!self.buffer.is_empty())
    }
}

impl<Source> Iterator for Lines<Source> {
    type Item = Result<Line>;

    fn next(&mut self) -> Option<Self::Item> {
        while !self.buffer.is_empty() {
            let line_end = match memchr::memchr(b'\n', &self.buffer) {
                Some(newline_index) => newline_index + 1,
                None if self.is_at_end => self.buffer.len(),
                None => return None,
            };
            let mut bytes = self.buffer.split_to(line_end);
            self.line_number += 1;

            if self.line_number == 1 && bytes.starts_with(UTF8_BOM) {
                bytes = bytes.slice(UTF8_BOM.len()..);
            }
            let content = bytes.strip_suffix(b"\n").unwrap_or(&bytes);
            let content = content.strip_suffix(b"\r").unwrap_or(content);
            bytes.truncate(content.len());

            if bytes.len() > self.max_line_bytes {
                return Some(Err(anyhow!(
                    "line {} is longer than the limit of {} MiB",
                    self.line_number,
                    self.max_line_bytes >> 20
                )));
            }
            if !bytes.is_empty() {
                return Some(Ok(Line { number: self.line_number, bytes }));
            }
        }
        None
    }
}
