//! Segments, the files of a slot's log.
//!
//! A segment's file name contains its first sequence number and its salt.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::error::IoResultExt;
use crate::fs::{Access, File, Fs};
use crate::scanner::Scanner;
use crate::{Result, Seq};

pub(crate) struct Segment {
    pub(crate) path: PathBuf,
    pub(crate) first_seq: Seq,
    pub(crate) salt: u64,
    /// The length of the file in bytes.
    pub(crate) size: u64,
    /// The offset up to which the file can be read.
    pub(crate) written_len: AtomicU64,
    /// The offset up to which the file is known to be synced.
    pub(crate) synced_len: AtomicU64,
    /// True if the file has been evicted from the page cache.
    pub(crate) is_evicted: AtomicBool,
    /// The writer's open file. It is retained so that a recycled segment reuses its memory mapping.
    pub(crate) write_handle: Mutex<Option<Arc<dyn File>>>,
}

/// The position after the last valid record of a segment.
#[derive(Clone, Copy)]
pub(crate) struct SegmentEnd {
    pub(crate) seq: Seq,
    pub(crate) offset: u64,
}

impl Segment {
    /// Describes a segment that has no records yet. It does not create the file.
    pub(crate) fn new(slot_directory: &Path, first_seq: Seq, salt: u64, size: u64) -> Self {
        Self {
            path: slot_directory.join(format!("{first_seq:020}-{salt:016x}.log")),
            first_seq,
            salt,
            size,
            written_len: AtomicU64::new(0),
            synced_len: AtomicU64::new(0),
            is_evicted: AtomicBool::new(false),
            write_handle: Mutex::new(None),
        }
    }

    /// Describes an existing file. Returns `None` if `file_name` is not the name of a segment.
    fn from_file_name(slot_directory: &Path, file_name: &str, size: u64) -> Option<Self> {
        let (first_seq, salt) = file_name.strip_suffix(".log")?.split_once('-')?;
        let first_seq = first_seq.parse().ok().filter(|seq| *seq < Seq::MAX / 2)?;
        let salt = u64::from_str_radix(salt, 16).ok()?;
        let segment = Self {
            written_len: AtomicU64::new(size),
            ..Self::new(slot_directory, first_seq, salt, size)
        };
        // The spool never creates a name without zero padding, such as `9-0.log`.
        segment.path.ends_with(file_name).then_some(segment)
    }

    pub(crate) fn written_len(&self) -> u64 {
        self.written_len.load(Ordering::Acquire)
    }

    pub(crate) fn synced_len(&self) -> u64 {
        self.synced_len.load(Ordering::Acquire)
    }

    pub(crate) fn open_scanner(&self, fs: &dyn Fs) -> Result<Scanner> {
        let file = fs.open(&self.path, Access::Read).with_path("open", &self.path)?;
        Ok(Scanner::new(file, self.first_seq, self.salt, self.size))
    }

    /// Scans the whole file for its last valid record.
    pub(crate) fn find_end(&self, fs: &dyn Fs) -> Result<SegmentEnd> {
        let mut scanner = self.open_scanner(fs)?;
        let mut end_seq = self.first_seq;
        while let Some(seq) = scanner.peek_seq(self.size).with_path("read", &self.path)? {
            scanner.take_payload();
            end_seq = seq + 1;
        }
        Ok(SegmentEnd { seq: end_seq, offset: scanner.skipped_range().start })
    }
}

/// The segments of a slot.
#[derive(Default)]
pub(crate) struct Log {
    /// Ordered from oldest to newest.
    pub(crate) segments: VecDeque<Arc<Segment>>,
}

/// The result of [`Log::locate_record`].
pub(crate) struct RecordLocation {
    /// The segment whose range includes the record. `None` if no segment starts early enough.
    pub(crate) segment: Option<Arc<Segment>>,
    /// The first sequence number of the next segment, or `max_end_seq` if that is lower.
    pub(crate) end_seq: Seq,
}

impl Log {
    /// Lists the segments in `slot_directory`, without opening them.
    pub(crate) fn load(fs: &dyn Fs, slot_directory: &Path) -> Result<Self> {
        let entries = fs.list(slot_directory).with_path("list", slot_directory)?;
        let mut segments: Vec<_> = entries
            .iter()
            .filter_map(|entry| Segment::from_file_name(slot_directory, &entry.name, entry.size?))
            .map(Arc::new)
            .collect();
        segments.sort_by_key(|segment| segment.first_seq);
        Ok(Self { segments: segments.into() })
    }

    pub(crate) fn locate_record(&self, seq: Seq, max_end_seq: Seq) -> RecordLocation {
        let next_index = self.segments.partition_point(|segment| segment.first_seq <= seq);
        let next_segment = self.segments.get(next_index);
        RecordLocation {
            segment: next_index.checked_sub(1).map(|index| self.segments[index].clone()),
            end_seq: next_segment.map_or(max_end_seq, |next| next.first_seq.min(max_end_seq)),
        }
    }

    pub(crate) fn first_seq(&self) -> Option<Seq> {
        self.segments.front().map(|segment| segment.first_seq)
    }

    /// Returns true if the second segment starts at or before `cursor`, which means that all
    /// records of the oldest segment are settled.
    pub(crate) fn has_settled_segment(&self, cursor: Seq) -> bool {
        self.segments.get(1).is_some_and(|second| second.first_seq <= cursor)
    }

    /// Removes the oldest segment from the list if [`Self::has_settled_segment`] is true.
    pub(crate) fn pop_settled_segment(&mut self, cursor: Seq) -> Option<Arc<Segment>> {
        if self.has_settled_segment(cursor) { self.segments.pop_front() } else { None }
    }

    pub(crate) fn total_bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.size).sum()
    }
}
