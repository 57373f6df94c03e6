//! Reclaims disk space by recycling, removing or dropping segments.

use std::sync::atomic::Ordering;

use super::Slot;
use super::allocation::PreallocatedSegment;
use crate::reader::Reader;
use crate::{PAGE_BYTES, Result, fs};

/// A settled segment is recycled only if the slot has fewer preallocated segments than this.
const MAX_PREALLOCATED_COUNT: usize = 3;

impl Slot {
    /// Takes the segments whose records are all settled out of the log. Each is retained for reuse
    /// if it has a suitable size, and removed otherwise.
    pub(super) fn recycle_settled_segments(&self) -> Result<()> {
        // Closing is slow, so the files are dropped after the mutex is released.
        let pending_close = std::mem::take(&mut self.segment_files.lock().pending_close);
        drop(pending_close);

        let synced_cursor = {
            let read_state = &mut *self.read_state.lock();
            if !self.segment_files.lock().log.has_settled_segment(read_state.checkpoint.cursor) {
                return Ok(());
            }
            self.write_and_sync_checkpoint(read_state)?;
            read_state.checkpoint_file.synced_cursor
        };

        let reusable_sizes = self.choose_segment_size() / 2..=self.settings.max_segment_bytes();
        loop {
            let mut files = self.segment_files.lock();
            let Some(segment) = files.log.pop_settled_segment(synced_cursor) else { return Ok(()) };
            let path = segment.path.clone();
            let size = segment.size;
            let file = segment.write_handle.lock().take();
            let is_reusable = reusable_sizes.contains(&size) && size % PAGE_BYTES == 0;
            if is_reusable && files.preallocated.len() < MAX_PREALLOCATED_COUNT {
                files.preallocated.push(PreallocatedSegment { path, size, file });
            } else {
                drop(files);
                fs::remove_file(self.fs(), &path)?;
            }
        }
    }

    /// Returns true if at least one file was removed.
    pub(super) fn remove_preallocated_segments(&self) -> Result<bool> {
        let segments = std::mem::take(&mut self.segment_files.lock().preallocated);
        for segment in &segments {
            fs::remove_file(self.fs(), &segment.path)?;
        }
        Ok(!segments.is_empty())
    }

    /// Removes all segments of the log if every record is settled. Returns true if at least one
    /// segment was removed.
    pub(super) fn remove_log_if_drained(&self) -> Result<bool> {
        {
            let write_state = &mut *self.write_state.lock();
            let has_unsettled_records = self.cursor() < write_state.next_seq;
            if has_unsettled_records || self.segment_files.lock().log.segments.is_empty() {
                return Ok(false);
            }
            // Block appends before releasing the mutex, so that the log stays drained.
            write_state.max_offset = 0;
        }
        self.seal_active_segment()?;

        let read_state = &mut *self.read_state.lock();
        self.write_and_sync_checkpoint(read_state)?;
        read_state.reader = Reader::new(read_state.checkpoint.cursor);
        self.write_state.lock().active = None;

        loop {
            let Some(oldest) = self.segment_files.lock().log.segments.front().cloned() else {
                break;
            };
            fs::remove_file(self.fs(), &oldest.path)?;
            self.segment_files.lock().log.segments.pop_front();
        }
        self.segment_files.lock().should_preallocate = false;
        self.sync_directory()?;
        Ok(true)
    }

    /// Drops the oldest segment of one orphan slot, because the records of runs that have ended are
    /// dropped before those of this run. Returns true if a record was dropped.
    pub(super) fn drop_oldest_orphan_segment(&self) -> Result<bool> {
        let mut dropped_count = 0;
        for orphan in self.spool.adopt_orphans()? {
            if dropped_count == 0 {
                orphan.drop_oldest_segment()?;
                dropped_count = orphan.dropped_count();
            }
            orphan.close()?;
        }
        self.dropped_count.fetch_add(dropped_count, Ordering::Release);
        Ok(dropped_count > 0)
    }

    /// Advances the cursor to the end of its segment, and counts the skipped records as dropped.
    /// Returns false if there was no record to drop.
    pub(super) fn drop_oldest_segment(&self) -> Result<bool> {
        self.seal_active_segment()?;
        {
            let read_state = &mut *self.read_state.lock();
            let cursor = read_state.checkpoint.cursor;
            let end_seq =
                self.segment_files.lock().log.locate_record(cursor, self.written_end()).end_seq;
            if end_seq <= cursor {
                return Ok(false);
            }

            let dropped_count = end_seq - cursor;
            read_state.checkpoint.dropped_count += dropped_count;
            self.dropped_count.fetch_add(dropped_count, Ordering::Release);
            self.dropped_end.store(end_seq, Ordering::Release);
            self.advance_cursor(read_state, end_seq);
        }
        self.recycle_settled_segments()?;
        Ok(true)
    }
}
