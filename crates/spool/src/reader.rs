//! Reads a log in order, and reports gaps in the sequence numbers as damaged records.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::error::IoResultExt;
use crate::fs::Fs;
use crate::scanner::Scanner;
use crate::segment::{RecordLocation, Segment};
use crate::{Result, Seq};

/// The result of one read from a slot.
#[derive(Debug, PartialEq, Eq)]
pub enum ReadResult {
    /// Consecutive records.
    Records {
        /// The sequence number of the first record.
        first: Seq,
        /// The payload of each record.
        payloads: Vec<Bytes>,
    },
    /// The sequence numbers of records that are missing or corrupt.
    Damaged(Range<Seq>),
    /// The next record cannot be read until an earlier run's records in another slot are settled.
    BlockedByBarrier,
    /// Every record has been read.
    Empty,
}

/// The limits of one read. The last record returned is the one that reaches either limit.
#[derive(Clone, Copy, Debug)]
pub struct ReadLimits {
    /// The maximum number of records.
    pub max_records: usize,
    /// The total payload length at which the read stops.
    pub max_bytes: usize,
}

pub(crate) struct Reader {
    pub(crate) next_seq: Seq,
    open_segment: Option<OpenSegment>,
}

struct OpenSegment {
    segment: Arc<Segment>,
    scanner: Scanner,
}

impl Reader {
    pub(crate) fn new(next_seq: Seq) -> Self {
        Self { next_seq, open_segment: None }
    }

    /// Reads from `self.next_seq`. `location` must be the location of that record, and its
    /// `end_seq` must be greater than `self.next_seq`.
    pub(crate) fn read_batch(
        &mut self,
        fs: &dyn Fs,
        location: RecordLocation,
        limits: ReadLimits,
    ) -> Result<ReadResult> {
        let RecordLocation { segment, end_seq } = location;
        let first_seq = self.next_seq;
        let Some(segment) = segment else {
            self.open_segment = None;
            self.next_seq = end_seq;
            return Ok(ReadResult::Damaged(first_seq..end_seq));
        };
        let mut scanner = match self.open_segment.take() {
            Some(open) if Arc::ptr_eq(&open.segment, &segment) => open.scanner,
            _ => segment.open_scanner(fs)?,
        };

        let written_len = segment.written_len();
        let max_count = (end_seq - first_seq).min(limits.max_records.max(1) as u64) as usize;
        let mut payloads = Vec::with_capacity(max_count.min(4096));
        let mut payload_bytes = 0;
        let mut gap_end_seq = end_seq;
        while payloads.len() < max_count && payload_bytes < limits.max_bytes.max(1) {
            let expected_seq = first_seq + payloads.len() as u64;
            match scanner.peek_seq(written_len).with_path("read", &segment.path)? {
                // A new scanner starts at the beginning of the segment. Skip to `expected_seq`.
                Some(seq) if seq < expected_seq => {
                    scanner.take_payload();
                }
                Some(seq) if seq == expected_seq => {
                    let payload = scanner.take_payload();
                    payload_bytes += payload.len();
                    payloads.push(payload);
                }
                Some(seq) => {
                    gap_end_seq = seq.min(end_seq);
                    break;
                }
                None => break,
            }
        }
        self.open_segment = Some(OpenSegment { segment, scanner });

        if payloads.is_empty() {
            self.next_seq = gap_end_seq;
            return Ok(ReadResult::Damaged(first_seq..gap_end_seq));
        }
        self.next_seq += payloads.len() as u64;
        Ok(ReadResult::Records { first: first_seq, payloads })
    }

    /// Returns the bytes that were skipped by the read that just returned [`ReadResult::Damaged`].
    pub(crate) fn read_damaged_bytes(&self) -> Result<Vec<u8>> {
        let Some(OpenSegment { segment, scanner }) = &self.open_segment else {
            return Ok(Vec::new());
        };
        let skipped = scanner.skipped_range();
        let len = (skipped.end - skipped.start) as usize;
        scanner.file.read_at(skipped.start, len).with_path("read", &segment.path)
    }
}
