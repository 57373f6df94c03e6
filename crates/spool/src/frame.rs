//! Encodes and parses a frame, the on-disk form of one record.
//!
//! The layout is `crc32c u32 | length u32 | sequence number XOR salt u64 | payload`, little-endian
//! and padded to 8 bytes. The checksum covers the other three fields, but not the padding.
//!
//! A segment gets a new random salt each time it is used. Therefore neither the old records of a
//! recycled segment nor a frame embedded in a user's payload are parsed as valid records.

use std::ops::Range;

use bytes::Buf;

use crate::{MAX_RECORD_BYTES, Seq};

pub(crate) const HEADER_BYTES: usize = 16;
pub(crate) const ALIGNMENT: usize = 8;

/// Returns the length of a frame, including its header and padding.
#[inline]
pub(crate) fn encoded_len(payload_len: usize) -> usize {
    (HEADER_BYTES + payload_len).next_multiple_of(ALIGNMENT)
}

/// Appends a frame to `buffer`. `write_payload` must append the payload to the same buffer.
#[inline]
pub(crate) fn append(
    buffer: &mut Vec<u8>,
    seq: Seq,
    salt: u64,
    write_payload: impl FnOnce(&mut Vec<u8>),
) {
    let start = buffer.len();
    buffer.extend_from_slice(&[0; HEADER_BYTES]);
    write_payload(buffer);

    let frame = &mut buffer[start..];
    let payload_len = frame.len() - HEADER_BYTES;
    frame[4..8].copy_from_slice(&(payload_len as u32).to_le_bytes());
    frame[8..16].copy_from_slice(&(seq ^ salt).to_le_bytes());
    let checksum = crc_fast::crc32_iscsi(&frame[4..]);
    frame[..4].copy_from_slice(&checksum.to_le_bytes());

    buffer.extend_from_slice(&[0; ALIGNMENT]);
    buffer.truncate(start + encoded_len(payload_len));
}

#[derive(Clone, Copy)]
pub(crate) struct FrameHeader {
    pub(crate) seq: Seq,
    pub(crate) payload_len: usize,
}

pub(crate) enum ParseResult {
    /// The input starts with a frame whose checksum is correct.
    Valid(FrameHeader),
    /// The input is shorter than `required_len`, so it cannot be validated yet.
    Incomplete { required_len: usize },
    /// The input does not start with a frame.
    Invalid,
}

/// Parses the frame at the start of `bytes`. Its sequence number must be in `valid_seqs`.
#[inline]
pub(crate) fn parse(bytes: &[u8], salt: u64, valid_seqs: &Range<Seq>) -> ParseResult {
    let Some(mut header) = bytes.get(..HEADER_BYTES) else {
        return ParseResult::Incomplete { required_len: HEADER_BYTES };
    };
    let checksum = header.get_u32_le();
    let payload_len = header.get_u32_le() as usize;
    let seq = header.get_u64_le() ^ salt;

    if !valid_seqs.contains(&seq) || payload_len > MAX_RECORD_BYTES {
        ParseResult::Invalid
    } else if bytes.len() < encoded_len(payload_len) {
        ParseResult::Incomplete { required_len: encoded_len(payload_len) }
    } else if crc_fast::crc32_iscsi(&bytes[4..HEADER_BYTES + payload_len]) == checksum {
        ParseResult::Valid(FrameHeader { seq, payload_len })
    } else {
        ParseResult::Invalid
    }
}
