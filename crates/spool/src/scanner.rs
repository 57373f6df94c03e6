//! Iterates over the valid records of a file, skipping padding and damaged bytes.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};

use crate::Seq;
use crate::chunk_pool::{CHUNK_BYTES, read_chunk};
use crate::frame::{self, FrameHeader, ParseResult};
use crate::fs::File;

pub(crate) struct Scanner {
    pub(crate) file: Arc<dyn File>,
    salt: u64,
    /// The sequence numbers that the next record can have.
    valid_seqs: Range<Seq>,
    /// The bytes that have been read from the file and not yet consumed.
    buffer: Bytes,
    /// The file offset at which `buffer` starts.
    offset: u64,
    /// The file offset after the last record that [`Self::take_payload`] returned.
    last_record_end: u64,
    /// The header of the frame at the start of `buffer`, if that frame has been validated.
    peeked: Option<FrameHeader>,
}

impl Scanner {
    /// Creates a scanner for a file whose sequence numbers start at `first_seq`.
    pub(crate) fn new(file: Arc<dyn File>, first_seq: Seq, salt: u64, file_size: u64) -> Self {
        Self {
            file,
            salt,
            valid_seqs: first_seq..first_seq.saturating_add(file_size.max(1 << 24)),
            buffer: Bytes::new(),
            offset: 0,
            last_record_end: 0,
            peeked: None,
        }
    }

    /// Returns the sequence number of the next valid record that ends at or before `end_offset`.
    #[inline]
    pub(crate) fn peek_seq(&mut self, end_offset: u64) -> io::Result<Option<Seq>> {
        while self.peeked.is_none() {
            match frame::parse(&self.buffer, self.salt, &self.valid_seqs) {
                ParseResult::Valid(header) => self.peeked = Some(header),
                ParseResult::Incomplete { required_len } => {
                    if self.fill_buffer(required_len, end_offset)? {
                        continue;
                    }
                    if self.buffer.len() < frame::HEADER_BYTES {
                        return Ok(None);
                    }
                    // The frame would extend past `end_offset`, so its header is invalid.
                    self.advance(frame::ALIGNMENT);
                }
                ParseResult::Invalid => self.advance(frame::ALIGNMENT),
            }
        }
        Ok(self.peeked.map(|header| header.seq))
    }

    /// Consumes the record that [`Self::peek_seq`] found, and returns its payload.
    #[inline]
    pub(crate) fn take_payload(&mut self) -> Bytes {
        let Some(FrameHeader { seq, payload_len }) = self.peeked.take() else {
            return Bytes::new();
        };
        let payload = self.buffer.slice(frame::HEADER_BYTES..frame::HEADER_BYTES + payload_len);
        self.advance(frame::encoded_len(payload_len));
        self.last_record_end = self.offset;
        self.valid_seqs.start = seq + 1;
        payload
    }

    /// Returns the file offsets that were skipped after the last consumed record.
    pub(crate) fn skipped_range(&self) -> Range<u64> {
        self.last_record_end..self.offset
    }

    #[inline]
    fn advance(&mut self, len: usize) {
        self.buffer.advance(len);
        self.offset += len as u64;
    }

    /// Buffers at least `required_len` bytes. Returns false if fewer remain before `end_offset`.
    fn fill_buffer(&mut self, required_len: usize, end_offset: u64) -> io::Result<bool> {
        let available_len = end_offset.saturating_sub(self.offset);
        if available_len < required_len as u64 {
            return Ok(false);
        }
        // After a large record, also read the next header, so the next read's length is known.
        let preferred_len = CHUNK_BYTES.max(required_len + frame::HEADER_BYTES) as u64;
        let read_len = preferred_len.min(available_len) as usize;
        self.buffer = read_chunk(&*self.file, self.offset, read_len)?;
        Ok(self.buffer.len() >= required_len)
    }
}
