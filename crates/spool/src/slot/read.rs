//! Reads records, settles them, and writes the cursor to the checkpoint.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::Ordering;

use super::Slot;
use crate::barrier::{self, Barrier};
use crate::checkpoint::{Checkpoint, CheckpointFile};
use crate::reader::Reader;
use crate::{ParkedRecord, ReadLimits, ReadResult, Result, Seq, fs, parked};

pub(super) const DAMAGED_DIRECTORY_NAME: &str = "damaged";

pub(super) struct ReadState {
    /// The current values, which may not be written to `checkpoint_file` yet.
    pub(super) checkpoint: Checkpoint,
    pub(super) checkpoint_file: CheckpointFile,
    pub(super) reader: Reader,
    /// The barriers that the reader has not passed yet.
    pub(super) barriers: Vec<Barrier>,
}

/// The final state of the records that are passed to [`Slot::settle`].
#[derive(Clone, Copy, Debug)]
pub enum Disposition<'a> {
    /// The records were delivered.
    Forwarded,
    /// The records were reported as [`ReadResult::Damaged`].
    Damaged,
    /// The records can never be delivered. The slice has one entry per record.
    Parked(&'a [ParkedRecord]),
}

impl Slot {
    /// Reads the records after those of the previous read. It does not advance the cursor:
    /// [`Slot::settle`] does.
    pub fn read(&self, limits: ReadLimits) -> Result<ReadResult> {
        let state = &mut *self.read_state.lock();
        self.check_running()?;
        let next_seq = state.reader.next_seq;
        let written_end = self.written_end();
        if next_seq >= written_end {
            return Ok(ReadResult::Empty);
        }

        let is_reached = |barrier: &Barrier| barrier.first_blocked_seq <= next_seq;
        while let Some(index) = state.barriers.iter().position(is_reached) {
            if !state.barriers[index].is_satisfied(self.fs(), self.spool.directory())? {
                return Ok(ReadResult::BlockedByBarrier);
            }
            state.barriers.swap_remove(index);
            self.barrier_count.store(state.barriers.len(), Ordering::Release);
        }

        // The batch must end before the next barrier.
        let blocked_seqs = state.barriers.iter().map(|barrier| barrier.first_blocked_seq);
        let end_seq = blocked_seqs.fold(written_end, Seq::min);
        let location = self.segment_files.lock().log.locate_record(next_seq, end_seq);
        let batch = state.reader.read_batch(self.fs(), location, limits)?;
        if let ReadResult::Damaged(range) = &batch {
            self.quarantine_damaged_bytes(&state.reader, range);
        }
        Ok(batch)
    }

    /// Makes the next read start at the cursor.
    pub fn rewind(&self) {
        let state = &mut *self.read_state.lock();
        state.reader = Reader::new(state.checkpoint.cursor);
    }

    /// Advances the cursor to the end of `range`, which must start at or before the cursor. Records
    /// that were dropped at the size limit after they were read remain counted as dropped.
    pub fn settle(&self, range: Range<Seq>, disposition: Disposition<'_>) -> Result<()> {
        let state = &mut *self.read_state.lock();
        self.check_running()?;
        let cursor = state.checkpoint.cursor;
        if !range.contains(&cursor) {
            return Ok(());
        }

        let record_count = range.end - cursor;
        match disposition {
            Disposition::Forwarded => {}
            Disposition::Damaged => state.checkpoint.damaged_count += record_count,
            Disposition::Parked(records) => {
                let dropped_count = records.len().saturating_sub(record_count as usize);
                self.write_parked_file(cursor, &records[dropped_count..])?;
                state.checkpoint.parked_count += record_count;
            }
        }

        self.advance_cursor(state, range.end);
        match disposition {
            Disposition::Forwarded => self.write_checkpoint_if_changed(state),
            Disposition::Damaged | Disposition::Parked(_) => self.write_and_sync_checkpoint(state),
        }
    }

    fn write_parked_file(&self, first_seq: Seq, records: &[ParkedRecord]) -> Result<()> {
        let result = parked::write_file(self.fs(), &self.directory, first_seq, records);
        // The file can exist even though the write failed. Its records would be counted as parked
        // when the cursor passes `first_seq`, so remove the file, or else stop the slot.
        if result.is_err()
            && let Err(remove_error) = parked::remove_file(self.fs(), &self.directory, first_seq)
            && !remove_error.is_not_found()
        {
            self.stop_if_sync_failed(Err(io::Error::other(remove_error)), &self.directory)?;
        }
        result
    }

    /// Stores the error that prevents forwarding, which [`SlotView::last_error`](crate::SlotView::last_error)
    /// returns. An empty `last_error` clears it.
    pub fn set_last_error(&self, last_error: &str) {
        let state = &mut *self.read_state.lock();
        last_error.clone_into(&mut state.checkpoint.last_error);
        if self.check_running().is_ok() {
            // If this write fails, the next checkpoint write includes `last_error`.
            let _ = self.write_checkpoint_if_changed(state);
        }
    }

    /// Writes and syncs the checkpoint, so that other processes can read the number of accepted
    /// records without scanning the log.
    pub fn publish_end(&self) -> Result<()> {
        self.write_and_sync_checkpoint(&mut self.read_state.lock())
    }

    /// Returns the number of barriers that the reader has not passed yet. A barrier blocks reading
    /// until an earlier run's records in another slot are settled.
    pub fn barrier_count(&self) -> usize {
        self.barrier_count.load(Ordering::Acquire)
    }

    /// Adds barriers and stores them for later runs. Discards satisfied and redundant barriers.
    pub(crate) fn add_barriers(&self, new_barriers: impl Iterator<Item = Barrier>) -> Result<()> {
        let barriers = &mut self.read_state.lock().barriers;
        let mut pending_barriers: Vec<Barrier> = Vec::new();
        for barrier in barriers.iter().cloned().chain(new_barriers) {
            let is_redundant = pending_barriers.iter().any(|earlier| {
                earlier.other_slot == barrier.other_slot
                    && earlier.required_cursor >= barrier.required_cursor
            });
            if !is_redundant && !barrier.is_satisfied(self.fs(), self.spool.directory())? {
                pending_barriers.push(barrier);
            }
        }

        if pending_barriers.iter().any(|barrier| !barriers.contains(barrier)) {
            barrier::write_file(self.fs(), &self.directory, &pending_barriers)?;
        }
        *barriers = pending_barriers;
        self.barrier_count.store(barriers.len(), Ordering::Release);
        Ok(())
    }

    pub(super) fn advance_cursor(&self, state: &mut ReadState, new_cursor: Seq) {
        state.checkpoint.cursor = new_cursor;
        self.cursor.store(new_cursor, Ordering::Release);
        if state.reader.next_seq < new_cursor {
            state.reader = Reader::new(new_cursor);
        }
    }

    pub(super) fn write_checkpoint_if_changed(&self, state: &mut ReadState) -> Result<()> {
        state.checkpoint.accepted_end = self.accepted_end();
        if state.checkpoint == state.checkpoint_file.last_written {
            return Ok(());
        }
        state.checkpoint_file.write(&state.checkpoint)
    }

    pub(super) fn write_and_sync_checkpoint(&self, state: &mut ReadState) -> Result<()> {
        self.check_running()?;
        state.checkpoint.accepted_end = self.accepted_end();
        state.checkpoint_file.write(&state.checkpoint)?;
        self.stop_if_sync_failed(state.checkpoint_file.sync(), &state.checkpoint_file.path)
    }

    /// Saves a copy of the bytes of the damaged records in `range`. A failure is only logged, so
    /// that a full disk does not block the valid records that follow.
    fn quarantine_damaged_bytes(&self, reader: &Reader, range: &Range<Seq>) {
        let directory = self.directory.join(DAMAGED_DIRECTORY_NAME);
        let record_count = range.end - range.start;
        match self.copy_damaged_bytes(reader, &directory, range.start) {
            Ok(()) => tracing::warn!(
                record_count,
                quarantine_directory = %directory.display(),
                "skipped damaged records in the spool"
            ),
            Err(error) => tracing::error!(
                record_count,
                %error,
                "skipped damaged records in the spool, and cannot save a copy of them"
            ),
        }
    }

    /// Omits trailing zeros, and writes no file if all bytes are zero.
    fn copy_damaged_bytes(&self, reader: &Reader, directory: &Path, first_seq: Seq) -> Result<()> {
        let bytes = reader.read_damaged_bytes()?;
        let Some(last_index) = bytes.iter().rposition(|byte| *byte != 0) else { return Ok(()) };
        fs::replace_file(self.fs(), directory, &format!("{first_seq:020}"), &bytes[..=last_index])
    }
}
