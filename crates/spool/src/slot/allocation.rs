//! Allocates segment files within the size limit, and makes them the active segment.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Slot;
use super::read::DAMAGED_DIRECTORY_NAME;
use super::write::{ActiveSegment, page_aligned_len};
use crate::error::IoResultExt;
use crate::fs::{self, Access, File};
use crate::segment::{Log, Segment};
use crate::{Durability, Error, PAGE_BYTES, Result, WhenFull, checkpoint, parked};

pub(super) const PREALLOCATED_SUFFIX: &str = ".spare";
/// Only this many of the newest segments stay open, so a long backlog cannot exhaust descriptors.
const MAX_OPEN_SEGMENTS: usize = 4;
/// If a segment fills in fewer ticks than this, the next segment is larger.
const FAST_FILL_TICKS: u32 = 10;

/// All segment files of a slot: those in the log, and those that are ready to be added to it.
#[derive(Default)]
pub(super) struct SegmentFiles {
    pub(super) log: Log,
    pub(super) preallocated: Vec<PreallocatedSegment>,
    /// The size of a file that is being moved from `preallocated` to `log`. It is in neither list,
    /// but counts towards the size limit.
    activating_bytes: u64,
    /// The number of ticks since the active segment was activated.
    pub(super) active_age_ticks: u32,
    /// True if segments fill so fast that the next one should be created before it is needed.
    pub(super) should_preallocate: bool,
    /// True if the directory entry of a segment is not synced yet.
    pub(super) needs_directory_sync: bool,
    /// Open files that are no longer needed. [`Slot::recycle_settled_segments`] closes them.
    pub(super) pending_close: Vec<Arc<dyn File>>,
}

impl SegmentFiles {
    pub(super) fn new(log: Log) -> Self {
        Self { log, ..Self::default() }
    }

    pub(super) fn total_bytes(&self) -> u64 {
        let preallocated_bytes: u64 = self.preallocated.iter().map(|segment| segment.size).sum();
        self.log.total_bytes() + self.activating_bytes + preallocated_bytes
    }
}

/// A new or recycled file that is ready to become the active segment. A recycled file keeps its
/// old name until it is activated.
pub(super) struct PreallocatedSegment {
    pub(super) path: PathBuf,
    pub(super) size: u64,
    pub(super) file: Option<Arc<dyn File>>,
}

/// The size requirements for a new segment file.
#[derive(Clone, Copy)]
struct AllocationRequest {
    preferred_size: u64,
    /// The smallest acceptable size, for when `preferred_size` is not available.
    min_size: u64,
    /// The size limit of the whole spool.
    max_spool_bytes: u64,
}

impl Slot {
    /// Ensures that the active segment has space for a record of `record_len` bytes, or fails with
    /// [`Error::Full`]. It may commit records that were appended earlier.
    pub fn reserve_space(&self, record_len: usize) -> Result<()> {
        self.reserve_space_over_limit(record_len, 0)
    }

    /// Like [`Slot::reserve_space`], with the size limit raised by `extra_bytes` for this call.
    pub fn reserve_space_over_limit(&self, record_len: usize, extra_bytes: u64) -> Result<()> {
        let max_len = self.settings.max_record_bytes();
        if record_len > max_len {
            return Err(Error::TooLarge { len: record_len, max_len });
        }
        let _rotation_guard = self.rotation_lock.lock();
        self.check_running()?;
        if self.write_state.lock().has_space_for(record_len) {
            return Ok(());
        }

        let max_spool_bytes = self.settings.max_bytes.saturating_add(extra_bytes);
        let preallocated = self.acquire_segment(page_aligned_len(record_len), max_spool_bytes)?;
        let path = preallocated.path.clone();
        let result = self.activate_segment(preallocated, record_len);
        if result.is_err() {
            let _ = self.fs().remove(&path);
            self.segment_files.lock().activating_bytes = 0;
        }
        result
    }

    /// Returns true if [`Slot::preallocate_segment`] would recycle or preallocate a segment.
    pub fn needs_preallocation(&self) -> bool {
        let files = self.segment_files.lock();
        files.log.has_settled_segment(self.cursor())
            || (files.should_preallocate && files.preallocated.is_empty())
    }

    /// Recycles the segments whose records are all settled. If segments fill fast, it also
    /// preallocates the next one.
    pub fn preallocate_segment(&self) -> Result<()> {
        let _preallocation_guard = self.preallocation_lock.lock();
        self.check_running()?;
        self.recycle_settled_segments()?;
        if !self.needs_preallocation() {
            return Ok(());
        }

        let size = self.choose_segment_size();
        let result = self.allocate_segment(AllocationRequest {
            preferred_size: size,
            min_size: size,
            max_spool_bytes: self.settings.max_bytes,
        });
        let files = &mut *self.segment_files.lock();
        match result {
            Ok(segment) => files.preallocated.push(segment),
            Err(_) => files.should_preallocate = false,
        }
        Ok(())
    }

    /// Returns the size for the next segment, which grows with the write rate and the backlog.
    pub(super) fn choose_segment_size(&self) -> u64 {
        let files = self.segment_files.lock();
        let segments = &files.log.segments;
        let last_size = segments.back().map_or(0, |segment| segment.size);
        let size_for_rate =
            if files.active_age_ticks < FAST_FILL_TICKS { last_size * 4 } else { last_size / 2 };
        let size_for_backlog =
            segments.iter().rev().skip(1).take(8).map(|segment| segment.size).sum();

        let size = size_for_rate.max(size_for_backlog).next_multiple_of(PAGE_BYTES);
        size.clamp(self.settings.min_segment_bytes(), self.settings.max_segment_bytes())
    }

    fn take_preallocated_segment(&self, min_size: u64) -> Option<PreallocatedSegment> {
        let files = &mut *self.segment_files.lock();
        let index = files.preallocated.iter().rposition(|segment| segment.size >= min_size)?;
        files.activating_bytes = files.preallocated[index].size;
        Some(files.preallocated.remove(index))
    }

    /// Returns a file of at least `min_size` bytes. It prefers an existing file to a new one.
    fn acquire_segment(&self, min_size: u64, max_spool_bytes: u64) -> Result<PreallocatedSegment> {
        let preferred_size = self.choose_segment_size().max(min_size);
        let min_reusable_size = min_size.max(preferred_size / 2);
        if let Some(segment) = self.take_preallocated_segment(min_reusable_size) {
            return Ok(segment);
        }

        let _preallocation_guard = self.preallocation_lock.lock();
        self.recycle_settled_segments()?;
        let request = AllocationRequest { preferred_size, min_size, max_spool_bytes };
        let segment = match self.take_preallocated_segment(min_reusable_size) {
            Some(segment) => segment,
            None => self.allocate_or_reclaim_segment(request)?,
        };
        self.segment_files.lock().activating_bytes = segment.size;
        Ok(segment)
    }

    /// Allocates a file. If the spool or the disk is full, it frees space and retries: first by
    /// removing unused files, and then, with [`WhenFull::DropOldest`], by dropping records.
    fn allocate_or_reclaim_segment(
        &self,
        request: AllocationRequest,
    ) -> Result<PreallocatedSegment> {
        let min_size = request.min_size;
        loop {
            let full_error = match self.allocate_segment(request) {
                Err(error) if matches!(error, Error::Full { .. }) || error.is_disk_full() => error,
                result => return result,
            };
            if let Some(segment) = self.take_preallocated_segment(min_size) {
                return Ok(segment);
            }
            if self.remove_preallocated_segments()? || self.remove_log_if_drained()? {
                continue;
            }
            if self.settings.when_full == WhenFull::Reject {
                return Err(full_error);
            }

            if !self.drop_oldest_orphan_segment()? && !self.drop_oldest_segment()? {
                // Slots that are in use occupy all the space. Exceed the size limit, because
                // `DropOldest` must never make the caller wait.
                return self.allocate_segment(AllocationRequest {
                    preferred_size: min_size,
                    min_size,
                    max_spool_bytes: u64::MAX,
                });
            }
            if let Some(segment) = self.take_preallocated_segment(min_size) {
                return Ok(segment);
            }
        }
    }

    /// Creates a file. If the disk is full, it retries with smaller sizes, down to `min_size`.
    fn allocate_segment(&self, mut request: AllocationRequest) -> Result<PreallocatedSegment> {
        let path = self.directory.join(format!("{:016x}{PREALLOCATED_SUFFIX}", self.fs().random()));
        loop {
            let error = match self.create_segment_file(&path, request) {
                Ok(segment) => return Ok(segment),
                Err(error) => error,
            };
            let _ = self.fs().remove(&path);
            if !error.is_disk_full() || request.preferred_size <= request.min_size {
                return Err(error);
            }
            request.preferred_size =
                (request.preferred_size / 4).next_multiple_of(PAGE_BYTES).max(request.min_size);
        }
    }

    fn create_segment_file(
        &self,
        path: &Path,
        request: AllocationRequest,
    ) -> Result<PreallocatedSegment> {
        let spool_lock = self.spool.lock()?;
        let size = request.preferred_size.min(self.measure_available_bytes(request)?);
        if size < request.min_size {
            return Err(Error::Full { max_bytes: request.max_spool_bytes });
        }
        let file = self.fs().open(path, Access::Create).with_path("create", path)?;
        file.allocate(size).with_path("allocate", path)?;
        drop(spool_lock);

        let file = match self.settings.durability {
            Durability::Disk => {
                fill_with_zeros(&*file, size).with_path("write", path)?;
                file
            }
            Durability::Process => self.fs().open(path, Access::Mapped).with_path("write", path)?,
        };
        Ok(PreallocatedSegment { path: path.to_owned(), size, file: Some(file) })
    }

    /// Returns the largest size that the size limit allows for a new file.
    fn measure_available_bytes(&self, request: AllocationRequest) -> Result<u64> {
        let used_bytes = self.measure_used_bytes()?;
        let free_bytes =
            request.max_spool_bytes.saturating_sub(used_bytes) / PAGE_BYTES * PAGE_BYTES;

        // Checkpoints are never removed. If they alone use much of the limit, allow one file of the
        // minimum size, or else a spool with many empty slots would be full forever.
        let checkpoint_bytes = self.spool.list_slot_names()?.len() as u64 * checkpoint::FILE_BYTES;
        let has_only_checkpoints = used_bytes < checkpoint_bytes + PAGE_BYTES;
        if has_only_checkpoints && free_bytes < request.max_spool_bytes / 2 {
            return Ok(request.min_size);
        }
        Ok(free_bytes)
    }

    /// Returns the total size of the spool's files. This slot's segment sizes come from memory,
    /// because the time to list them would grow with the backlog.
    fn measure_used_bytes(&self) -> Result<u64> {
        let mut used_bytes =
            fs::sum_file_sizes(self.fs(), self.spool.directory(), Some(&self.directory))?;
        for name in [parked::DIRECTORY_NAME, DAMAGED_DIRECTORY_NAME] {
            used_bytes += fs::sum_file_sizes(self.fs(), &self.directory.join(name), None)?;
        }
        Ok(used_bytes + checkpoint::FILE_BYTES + self.segment_files.lock().total_bytes())
    }

    /// Seals the active segment and replaces it with `preallocated`, in which it reserves space for
    /// a record of `record_len` bytes.
    fn activate_segment(&self, preallocated: PreallocatedSegment, record_len: usize) -> Result<()> {
        self.seal_active_segment()?;
        let first_seq = self.appended_end();

        // Remove the last segment if it is empty: segments with equal `first_seq` have no order.
        let last_segment = self.segment_files.lock().log.segments.back().cloned();
        if let Some(empty_segment) = last_segment.filter(|last| last.first_seq == first_seq) {
            fs::remove_file(self.fs(), &empty_segment.path)?;
            self.segment_files.lock().log.segments.pop_back();
            self.sync_directory()?;
        }

        let PreallocatedSegment { path: old_path, size, file } = preallocated;
        let file = match file {
            Some(file) => file,
            None => self.open_for_append(&old_path)?,
        };
        let salt = self.fs().random();
        let segment = Arc::new(Segment::new(&self.directory, first_seq, salt, size));
        *segment.write_handle.lock() = Some(file.clone());
        self.fs().rename(&old_path, &segment.path).with_path("rename", &old_path)?;
        if self.settings.durability == Durability::Disk {
            self.sync_directory()?;
        }

        let write_state = &mut *self.write_state.lock();
        let files = &mut *self.segment_files.lock();
        files.should_preallocate =
            files.active_age_ticks < FAST_FILL_TICKS && !files.log.segments.is_empty();
        files.active_age_ticks = 0;
        files.activating_bytes = 0;
        files.needs_directory_sync = self.settings.durability == Durability::Process;
        files.log.segments.push_back(segment.clone());
        if let Some(old_segment) = files.log.segments.iter().rev().nth(MAX_OPEN_SEGMENTS) {
            // Unmapping a file is slow, so defer it instead of delaying this append.
            files.pending_close.extend(old_segment.write_handle.lock().take());
        }

        write_state.offset = 0;
        write_state.max_offset = segment.size;
        write_state.reserved_record_len = Some(record_len);
        write_state.active = Some(ActiveSegment { segment, file });
        Ok(())
    }

    pub(super) fn open_for_append(&self, path: &Path) -> Result<Arc<dyn File>> {
        let access = match self.settings.durability {
            Durability::Disk => Access::Write,
            Durability::Process => Access::Mapped,
        };
        self.fs().open(path, access).with_path("open", path)
    }
}

/// Writes and syncs every block of `file`. Later syncs of these blocks then need no file system
/// journal commit, which makes them twice as fast.
fn fill_with_zeros(file: &dyn File, size: u64) -> io::Result<()> {
    // Small writes prevent the kernel from using large folios, which each commit would have to
    // write back in full.
    static ZEROS: [u8; 16 << 10] = [0; 16 << 10];
    for offset in (0..size).step_by(ZEROS.len()) {
        file.write_at(offset, &ZEROS[..ZEROS.len().min((size - offset) as usize)])?;
    }
    file.sync()
}
