//! Inspects a slot without locking it, while another process may own it.

use std::fmt;
use std::ops::{AddAssign, ControlFlow, Range};
use std::path::{Path, PathBuf};

use crate::checkpoint::Checkpoint;
use crate::error::{IoResultExt, ignore_not_found};
use crate::fs::{self, Lock};
use crate::reader::Reader;
use crate::segment::Log;
use crate::{ParkedRecord, ReadLimits, ReadResult, Result, Seq, Spool, parked};

/// The number of records in each state. `accepted` is the sum of the other fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RecordCounts {
    /// All records ever appended.
    pub accepted: u64,
    /// Records that are not settled yet.
    pub waiting: u64,
    /// Records that were settled as delivered.
    pub forwarded: u64,
    /// Records that are currently parked.
    pub parked: u64,
    /// Records that were missing or corrupt.
    pub damaged: u64,
    /// Records that were dropped at the size limit.
    pub dropped: u64,
    /// Records that were parked and later removed.
    pub removed: u64,
}

impl AddAssign for RecordCounts {
    fn add_assign(&mut self, other: Self) {
        self.accepted += other.accepted;
        self.waiting += other.waiting;
        self.forwarded += other.forwarded;
        self.parked += other.parked;
        self.damaged += other.damaged;
        self.dropped += other.dropped;
        self.removed += other.removed;
    }
}

/// A snapshot of a slot's checkpoint and segment list.
pub struct SlotView {
    spool: Spool,
    directory: PathBuf,
    checkpoint: Checkpoint,
    log: Log,
    /// The sequence number after the last record.
    end_seq: Seq,
}

impl SlotView {
    pub(crate) fn read(spool: &Spool, directory: PathBuf) -> Result<Self> {
        let fs = spool.fs();
        // List the segments before reading the cursor. Any segment that is recycled between the
        // two steps is then below the cursor.
        let log = Log::load(fs, &directory)?;
        let checkpoint = match Checkpoint::read(fs, &directory)? {
            Some(checkpoint) => checkpoint,
            None => Checkpoint::rebuild_from_log(fs, &directory, &log)?,
        };

        let mut end_seq = checkpoint.accepted_end.max(checkpoint.cursor);
        if !checkpoint.is_closed
            && let Some(last_segment) = log.segments.back()
        {
            let segment_end = ignore_not_found(last_segment.find_end(fs))?;
            end_seq = end_seq.max(segment_end.map_or(last_segment.first_seq, |end| end.seq));
        }
        Ok(Self { spool: spool.clone(), directory, checkpoint, log, end_seq })
    }

    /// Returns the number of unsettled records.
    pub fn unsettled_count(&self) -> u64 {
        self.end_seq - self.checkpoint.cursor
    }

    /// Returns the sequence numbers of the unsettled records.
    pub fn unsettled_range(&self) -> Range<Seq> {
        self.checkpoint.cursor..self.end_seq
    }

    /// Returns the slot's directory.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Returns true if the last owner closed the slot cleanly.
    pub fn is_closed(&self) -> bool {
        self.checkpoint.is_closed
    }

    /// Returns the number of records in each state. It reads the header of each parked file.
    pub fn read_counts(&self) -> Result<RecordCounts> {
        let mut stored_parked_count = 0_u64;
        for first_seq in self.list_parked_files()? {
            let count = parked::read_record_count(self.spool.fs(), &self.directory, first_seq)?;
            stored_parked_count = stored_parked_count.saturating_add(count);
        }

        let Checkpoint { cursor, parked_count, damaged_count, dropped_count, .. } = self.checkpoint;
        // The settled records that were forwarded or parked.
        let intact_count = cursor.saturating_sub(damaged_count + dropped_count);
        let parked = stored_parked_count.min(intact_count);
        let removed = parked_count.min(intact_count).saturating_sub(parked);
        Ok(RecordCounts {
            accepted: self.end_seq,
            waiting: self.unsettled_count(),
            forwarded: intact_count - parked - removed,
            parked,
            damaged: damaged_count,
            dropped: dropped_count,
            removed,
        })
    }

    /// Returns the error that the owner last stored with [`Slot::set_last_error`](crate::Slot::set_last_error).
    pub fn last_error(&self) -> Option<&str> {
        let last_error = self.checkpoint.last_error.as_str();
        (!last_error.is_empty()).then_some(last_error)
    }

    /// Calls `visit` with each batch of unsettled records and each damaged range, in order, until
    /// `visit` returns `Break`.
    pub fn visit_unsettled_records(
        &self,
        mut visit: impl FnMut(ReadResult) -> ControlFlow<()>,
    ) -> Result<()> {
        let fs = self.spool.fs();
        let limits = ReadLimits { max_records: 1024, max_bytes: 1 << 20 };
        let mut reader = Reader::new(self.checkpoint.cursor);
        let mut reloaded_log = None;
        while reader.next_seq < self.end_seq {
            let first_seq = reader.next_seq;
            let log = reloaded_log.as_ref().unwrap_or(&self.log);
            let batch = reader.read_batch(fs, log.locate_record(first_seq, self.end_seq), limits);

            if !matches!(batch, Ok(ReadResult::Records { .. })) {
                // Since the snapshot, the owner may have settled these records or added a segment.
                let checkpoint = Checkpoint::read(fs, &self.directory)?;
                let cursor = checkpoint.map_or(0, |checkpoint| checkpoint.cursor);
                if cursor > first_seq || reloaded_log.is_none() {
                    reloaded_log = Some(Log::load(fs, &self.directory)?);
                    reader = Reader::new(cursor.max(first_seq));
                    continue;
                }
            }

            if visit(batch?).is_break() {
                break;
            }
        }
        Ok(())
    }

    /// Lists the parked files, oldest first. A file is identified by its first sequence number.
    pub fn list_parked_files(&self) -> Result<Vec<Seq>> {
        let mut first_seqs = parked::list_files(self.spool.fs(), &self.directory)?;
        first_seqs.retain(|first_seq| *first_seq < self.checkpoint.cursor);
        Ok(first_seqs)
    }

    /// Returns the total size of the parked files in bytes.
    pub fn measure_parked_bytes(&self) -> Result<u64> {
        fs::sum_file_sizes(self.spool.fs(), &self.directory.join(parked::DIRECTORY_NAME), None)
    }

    /// Acquires the exclusive lock for reading and removing parked records. Returns `None` if
    /// another process holds it. Fails if the slot has never parked a record.
    pub fn try_lock_parked(&self) -> Result<Option<Lock>> {
        let directory = self.directory.join(parked::DIRECTORY_NAME);
        self.spool.fs().try_lock(&directory).with_path("lock", &directory)
    }

    /// Reads the records of the parked file that starts at `first_seq`.
    pub fn read_parked_file(&self, first_seq: Seq) -> Result<Vec<ParkedRecord>> {
        parked::read_file(self.spool.fs(), &self.directory, first_seq)
    }

    /// Removes `records` from the parked file that starts at `first_seq`. They must be in the same
    /// order as in the file. Afterwards they are counted as removed.
    pub fn remove_parked(&self, first_seq: Seq, records: &[ParkedRecord]) -> Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        let _spool_lock = self.spool.lock()?;

        // Read the file again under the lock, so that another process's removals are not undone.
        let mut remaining = self.read_parked_file(first_seq)?;
        let mut index = 0;
        for record in records {
            if let Some(offset) = remaining[index..].iter().position(|stored| stored == record) {
                index += offset;
                remaining.remove(index);
            }
        }
        parked::write_file(self.spool.fs(), &self.directory, first_seq, &remaining)
    }
}

impl fmt::Debug for SlotView {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("SlotView")
            .field("directory", &self.directory)
            .field("checkpoint", &self.checkpoint)
            .field("end_seq", &self.end_seq)
            .finish_non_exhaustive()
    }
}
