//! Periodic maintenance of a slot, and closing it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::{Slot, StopReason};
use crate::error::{IoResultExt, ignore_not_found};
use crate::fs::{Access, File};
use crate::segment::Segment;
use crate::{Durability, PAGE_BYTES, Result, Seq};

/// The number of segments at each end of the log that are not evicted from the page cache.
const CACHED_SEGMENT_COUNT: usize = 8;
/// The number of ticks between checks for a backlog that needs a sync.
const SYNC_INTERVAL_TICKS: u32 = 5;

#[derive(Default)]
pub(super) struct MaintenanceState {
    tick_count: u32,
    /// The number of consecutive ticks in which no record was written or settled.
    idle_tick_count: u32,
    written_end_at_last_tick: Seq,
    cursor_at_last_tick: Seq,
    written_end_at_last_sync_check: Seq,
}

/// The work that one tick requires.
struct TickActions {
    has_become_idle: bool,
    is_sync_due: bool,
}

impl MaintenanceState {
    fn record_tick(&mut self, written_end: Seq, cursor: Seq) -> TickActions {
        self.tick_count = self.tick_count.wrapping_add(1);
        let is_unchanged =
            written_end == self.written_end_at_last_tick && cursor == self.cursor_at_last_tick;
        self.idle_tick_count =
            if is_unchanged { self.idle_tick_count.saturating_add(1) } else { 0 };
        self.written_end_at_last_tick = written_end;
        self.cursor_at_last_tick = cursor;

        // Sync only if a record has been unsettled for a whole interval. Records that are forwarded
        // sooner then cause no disk write.
        let mut is_sync_due = false;
        if self.tick_count.is_multiple_of(SYNC_INTERVAL_TICKS) {
            is_sync_due = cursor < self.written_end_at_last_sync_check;
            self.written_end_at_last_sync_check = written_end;
        }
        TickActions {
            has_become_idle: self.idle_tick_count == Slot::IDLE_THRESHOLD_TICKS,
            is_sync_due,
        }
    }
}

impl Slot {
    /// The interval at which [`Slot::tick`] must be called.
    pub const TICK_INTERVAL: Duration = Duration::from_millis(100);
    /// The slot is idle after this many ticks in which no record was written or settled. The caller
    /// can then skip [`Slot::tick`] until a record is written or settled.
    pub const IDLE_THRESHOLD_TICKS: u32 = 30;

    /// Writes the checkpoint if it has changed, and frees unused space when the slot becomes idle.
    /// After that, an idle slot writes nothing. Returns true if [`Slot::sync_backlog`] is due.
    pub fn tick(&self) -> Result<bool> {
        self.check_running()?;
        {
            let read_state = &mut *self.read_state.lock();
            self.check_running()?;
            self.write_checkpoint_if_changed(read_state)?;
        }

        let written_end = self.written_end();
        let cursor = self.cursor();
        let actions = self.maintenance_state.lock().record_tick(written_end, cursor);
        {
            let files = &mut *self.segment_files.lock();
            files.active_age_ticks = files.active_age_ticks.saturating_add(1);
            if actions.has_become_idle {
                files.should_preallocate = false;
            }
        }

        if actions.has_become_idle {
            let _rotation_guard = self.rotation_lock.lock();
            let _preallocation_guard = self.preallocation_lock.lock();
            self.check_running()?;
            // Retain one small segment for the next record, unless the size limit is so low that
            // other slots may need the space.
            let retained_bytes =
                (self.settings.max_bytes / 256).min(self.settings.min_segment_bytes());
            self.free_unused_space(retained_bytes)?;
        }
        Ok(actions.is_sync_due && self.settings.durability == Durability::Process)
    }

    /// Syncs the unsettled records. With [`Durability::Process`], commits do not sync them.
    pub fn sync_backlog(&self) -> Result<()> {
        self.check_running()?;
        let mut files = self.segment_files.lock();
        let is_unsynced = |segment: &&Arc<Segment>| segment.synced_len() < segment.written_len();
        let segments: Vec<_> = files.log.segments.iter().filter(is_unsynced).cloned().collect();
        let needs_directory_sync = std::mem::take(&mut files.needs_directory_sync);
        drop(files);

        for segment in &segments {
            self.sync_segment(segment)?;
        }
        if needs_directory_sync {
            self.sync_directory()?;
        }
        Ok(())
    }

    /// Returns true if [`Slot::evict_backlog`] would evict a segment.
    pub fn needs_eviction(&self) -> bool {
        !self.find_evictable_segments(1).is_empty()
    }

    /// Evicts the middle of a long backlog from the page cache. The backlog then does not displace
    /// the application's files, and new segments reuse recently used memory, which is faster.
    pub fn evict_backlog(&self) -> Result<()> {
        self.check_running()?;
        for segment in self.find_evictable_segments(usize::MAX).iter().rev() {
            if let Some(file) = self.sync_segment(segment)? {
                file.evict();
            }
            segment.is_evicted.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Returns up to `max_count` cached segments from the middle of the log, newest first.
    fn find_evictable_segments(&self, max_count: usize) -> Vec<Arc<Segment>> {
        let files = self.segment_files.lock();
        let middle_segments =
            files.log.segments.iter().skip(CACHED_SEGMENT_COUNT).rev().skip(CACHED_SEGMENT_COUNT);
        middle_segments
            .take_while(|segment| !segment.is_evicted.load(Ordering::Relaxed))
            .take(max_count)
            .cloned()
            .collect()
    }

    /// Returns the synced file, or `None` if the segment was recycled concurrently.
    fn sync_segment(&self, segment: &Segment) -> Result<Option<Arc<dyn File>>> {
        let written_len = segment.written_len();
        let path = &segment.path;
        let file = ignore_not_found(self.fs().open(path, Access::Write).with_path("open", path))?;
        if let Some(file) = &file
            && segment.synced_len() < written_len
        {
            self.stop_if_sync_failed(file.sync(), path)?;
        }
        segment.synced_len.store(written_len, Ordering::Release);
        Ok(file)
    }

    /// Makes the unsettled records and the cursor durable, frees unused space, and unlocks the
    /// slot. The slot is unlocked even if this returns an error.
    pub fn close(&self) -> Result<()> {
        let mut rotation_guard = self.rotation_lock.lock();
        let Some(_directory_lock) = rotation_guard.take() else { return Ok(()) };
        let _preallocation_guard = self.preallocation_lock.lock();
        let mut result = self.finalize_log();

        let read_state = &mut *self.read_state.lock();
        if result.is_ok() {
            read_state.checkpoint.is_closed = true;
            result = self.write_and_sync_checkpoint(read_state);
        }
        let _ = self.stop_reason.set(StopReason::Closed);
        result
    }

    fn finalize_log(&self) -> Result<()> {
        self.seal_active_segment()?;
        self.free_unused_space(0)?;
        self.truncate_active_segment()?;
        if self.cursor() < self.written_end() {
            self.sync_backlog()?;
        }
        Ok(())
    }

    /// Frees unused files and buffers. A fully settled log is removed if it is larger than
    /// `retained_bytes`.
    fn free_unused_space(&self, retained_bytes: u64) -> Result<()> {
        self.recycle_settled_segments()?;
        self.remove_preallocated_segments()?;
        if self.segment_files.lock().total_bytes() > retained_bytes {
            self.remove_log_if_drained()?;
        }
        self.pending_commit.lock().frames.shrink_to_fit();
        self.write_state.lock().staged_frames.shrink_to_fit();
        Ok(())
    }

    /// Deactivates the active segment and truncates its unused end.
    fn truncate_active_segment(&self) -> Result<()> {
        let Some(active) = self.write_state.lock().active.take() else { return Ok(()) };
        let segment = &active.segment;
        let used_bytes = segment.written_len().next_multiple_of(PAGE_BYTES);
        let new_size = used_bytes.max(self.settings.min_segment_bytes());
        if new_size >= segment.size {
            return Ok(());
        }
        self.fs()
            .open(&segment.path, Access::Write)
            .and_then(|file| file.truncate(new_size))
            .with_path("truncate", &segment.path)
    }
}
