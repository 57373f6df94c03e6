//! Opens a slot, and recovers it if its last owner did not close it.
//!
//! Only the last segment is scanned, so the time to open does not depend on the backlog. Damage in
//! earlier segments is detected when the reader reaches it.

use std::path::Path;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::Slot;
use super::allocation::{PREALLOCATED_SUFFIX, SegmentFiles};
use super::read::ReadState;
use super::write::{ActiveSegment, WriteState};
use crate::checkpoint::{Checkpoint, CheckpointFile};
use crate::error::IoResultExt;
use crate::fs::{self, Access, Fs};
use crate::reader::Reader;
use crate::segment::{Log, Segment, SegmentEnd};
use crate::spool::LockedSlot;
use crate::{PAGE_BYTES, Result, Seq, Settings, Spool, barrier, parked};

impl Slot {
    pub(crate) fn recover(
        spool: &Spool,
        locked_slot: LockedSlot,
        settings: Settings,
    ) -> Result<Self> {
        let LockedSlot { directory, lock } = locked_slot;
        let fs = spool.fs();
        let log = Log::load(fs, &directory)?;
        let fallback = Checkpoint::rebuild_from_log(fs, &directory, &log)?;
        let checkpoint_file = CheckpointFile::open(fs, &directory, fallback)?;
        let mut checkpoint = checkpoint_file.last_written.clone();
        let was_closed = checkpoint.is_closed;
        let cursor = checkpoint.cursor;
        remove_stale_files(fs, &directory, cursor)?;

        let last_segment = log.segments.back().cloned();
        let log_end = last_segment.as_ref().map(|segment| segment.find_end(fs)).transpose()?;
        let end_seq = log_end.map_or(0, |end| end.seq).max(checkpoint.accepted_end).max(cursor);
        if !was_closed && end_seq > cursor {
            tracing::info!(
                waiting = end_seq - cursor,
                slot = %directory.display(),
                "recovered a spool after an unclean exit"
            );
        }
        checkpoint.is_closed = false;
        checkpoint.recovered_end = end_seq;

        for segment in &log.segments {
            // Closing a slot syncs its records.
            if was_closed && segment.first_seq < end_seq {
                segment.synced_len.store(segment.size, Ordering::Release);
            }
            // Eviction applies only to the segments that this run creates.
            segment.is_evicted.store(true, Ordering::Relaxed);
        }

        let barriers = barrier::read_file(fs, &directory)?;
        let barrier_count = barriers.len();
        let reader = Reader::new(cursor);
        let slot = Self {
            spool: spool.clone(),
            directory,
            settings,
            rotation_lock: Mutex::new(Some(lock)),
            preallocation_lock: Mutex::default(),
            pending_commit: Mutex::default(),
            read_state: Mutex::new(ReadState { checkpoint, checkpoint_file, reader, barriers }),
            write_state: Mutex::new(WriteState { next_seq: end_seq, ..WriteState::default() }),
            segment_files: Mutex::new(SegmentFiles::new(log)),
            maintenance_state: Mutex::default(),
            written_end: AtomicU64::new(end_seq),
            accepted_end: AtomicU64::new(end_seq),
            cursor: AtomicU64::new(cursor),
            dropped_count: AtomicU64::new(0),
            dropped_end: AtomicU64::new(0),
            barrier_count: AtomicUsize::new(barrier_count),
            stop_reason: OnceLock::new(),
        };

        if let Some((segment, log_end)) = last_segment.zip(log_end) {
            // A killed owner may have left unsynced records. Sync them, so that a power loss cannot
            // lose them while it preserves newer records.
            if !was_closed {
                let path = &segment.path;
                let file = fs.open(path, Access::Write).with_path("open", path)?;
                slot.stop_if_sync_failed(file.sync(), path)?;
            }
            if log_end.seq == end_seq {
                slot.reactivate_segment(segment, log_end)?;
            }
        }
        if !was_closed {
            slot.sync_directory()?;
        }

        slot.write_and_sync_checkpoint(&mut slot.read_state.lock())?;
        slot.recycle_settled_segments()?;
        Ok(slot)
    }

    /// Makes `segment` the active segment if it has a free page after `end`. Appends start at that
    /// page, and overwrite any torn write there.
    fn reactivate_segment(&self, segment: Arc<Segment>, end: SegmentEnd) -> Result<()> {
        let offset = end.offset.next_multiple_of(PAGE_BYTES);
        let max_offset = segment.size / PAGE_BYTES * PAGE_BYTES;
        if offset >= max_offset {
            return Ok(());
        }

        let file = self.open_for_append(&segment.path)?;
        segment.written_len.store(offset, Ordering::Release);
        segment.synced_len.store(offset, Ordering::Release);
        *self.write_state.lock() = WriteState {
            next_seq: end.seq,
            active: Some(ActiveSegment { segment, file }),
            offset,
            max_offset,
            ..WriteState::default()
        };
        Ok(())
    }
}

/// Removes the previous owner's preallocated files, and parked files that `cursor` has not passed.
fn remove_stale_files(fs: &dyn Fs, slot_directory: &Path, cursor: Seq) -> Result<()> {
    for entry in fs.list(slot_directory).with_path("list", slot_directory)? {
        if entry.name.ends_with(PREALLOCATED_SUFFIX) {
            fs::remove_file(fs, &slot_directory.join(entry.name))?;
        }
    }
    for first_seq in parked::list_files(fs, slot_directory)? {
        if first_seq >= cursor {
            parked::remove_file(fs, slot_directory, first_seq)?;
        }
    }
    Ok(())
}
