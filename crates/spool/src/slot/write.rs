//! Appends records to the active segment, and commits them.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Slot;
use crate::error::IoResultExt;
use crate::fs::File;
use crate::segment::Segment;
use crate::{Durability, PAGE_BYTES, Result, Seq, frame};

/// A frame buffer whose capacity exceeds twice this size is shrunk to this size after use.
const RETAINED_BUFFER_BYTES: usize = 4 << 20;

/// The segment that records are appended to.
#[derive(Clone)]
pub(super) struct ActiveSegment {
    pub(super) segment: Arc<Segment>,
    pub(super) file: Arc<dyn File>,
}

#[derive(Default)]
pub(super) struct WriteState {
    pub(super) next_seq: Seq,
    pub(super) active: Option<ActiveSegment>,
    /// The offset in the active segment at which `staged_frames` will be written.
    pub(super) offset: u64,
    /// The offset that appends must not exceed: the active segment's size, or 0 if it is sealed.
    pub(super) max_offset: u64,
    /// The length of the record that the segment was activated for. Until a record of this length
    /// is appended, other records must leave enough space for it.
    pub(super) reserved_record_len: Option<usize>,
    /// Frames that have sequence numbers but are not written yet.
    pub(super) staged_frames: Vec<u8>,
}

impl WriteState {
    #[inline]
    pub(super) fn has_space_for(&self, record_len: usize) -> bool {
        let reserved_bytes = match self.reserved_record_len {
            Some(reserved_len) if reserved_len != record_len => page_aligned_len(reserved_len),
            _ => 0,
        };
        let staged_bytes = (self.staged_frames.len() + frame::encoded_len(record_len)) as u64;
        self.offset + staged_bytes + reserved_bytes <= self.max_offset
    }
}

/// Returns the number of bytes that a commit of one record of `record_len` bytes writes.
#[inline]
pub(super) fn page_aligned_len(record_len: usize) -> u64 {
    (frame::encoded_len(record_len) as u64).next_multiple_of(PAGE_BYTES)
}

/// The frames that a commit is writing. If the write fails, the next commit retries it.
#[derive(Default)]
pub(super) struct PendingCommit {
    pub(super) frames: Vec<u8>,
    /// The offset in `target` at which `frames` are written.
    offset: u64,
    /// The sequence number after the last record in `frames`.
    end_seq: Seq,
    /// `None` if no commit is pending.
    target: Option<ActiveSegment>,
}

impl Slot {
    /// Appends a record and returns its sequence number. `write_payload` must append exactly
    /// `record_len` bytes to the buffer that it receives. Returns `None` if the active segment has
    /// no space: call [`Slot::reserve_space`], then retry.
    ///
    /// With [`Durability::Process`], the record is acknowledged when this call returns. With
    /// [`Durability::Disk`], the next [`Slot::commit`] acknowledges it.
    #[inline]
    pub fn append(
        &self,
        record_len: usize,
        write_payload: impl FnOnce(&mut Vec<u8>),
    ) -> Result<Option<Seq>> {
        let state = &mut *self.write_state.lock();
        self.check_running()?;
        let Some(active) = &state.active else { return Ok(None) };
        if !state.has_space_for(record_len) {
            return Ok(None);
        }

        let seq = state.next_seq;
        frame::append(&mut state.staged_frames, seq, active.segment.salt, write_payload);
        if self.settings.durability == Durability::Process {
            let write_result = active.file.write_at(state.offset, &state.staged_frames);
            let frame_len = state.staged_frames.len();
            clear_buffer(&mut state.staged_frames);
            write_result.with_path("write", &active.segment.path)?;

            state.offset += frame_len as u64;
            active.segment.written_len.store(state.offset, Ordering::Release);
            self.accepted_end.store(seq + 1, Ordering::Release);
            self.written_end.store(seq + 1, Ordering::SeqCst);
        }

        state.next_seq += 1;
        if state.reserved_record_len == Some(record_len) {
            state.reserved_record_len = None;
        }
        Ok(Some(seq))
    }

    /// Returns the sequence number that the next appended record will get.
    pub fn appended_end(&self) -> Seq {
        self.write_state.lock().next_seq
    }

    /// Writes and syncs all records appended so far. `on_written` is called between the write and
    /// the sync, when the records can already be read.
    pub fn commit(&self, on_written: impl Fn()) -> Result<()> {
        let commit = &mut *self.pending_commit.lock();
        self.check_running()?;
        // Retry the previous commit if its write failed.
        self.flush_pending_commit(commit, &on_written)?;

        {
            let state = &mut *self.write_state.lock();
            if state.staged_frames.is_empty() {
                return Ok(());
            }
            std::mem::swap(&mut state.staged_frames, &mut commit.frames);
            commit.target.clone_from(&state.active);
            commit.offset = state.offset;
            commit.end_seq = state.next_seq;
            state.offset += (commit.frames.len() as u64).next_multiple_of(PAGE_BYTES);
        }
        self.flush_pending_commit(commit, &on_written)
    }

    fn flush_pending_commit(
        &self,
        commit: &mut PendingCommit,
        on_written: &impl Fn(),
    ) -> Result<()> {
        let Some(ActiveSegment { segment, file }) = &commit.target else { return Ok(()) };

        // Pad to a page boundary, so that a torn write of the next commit cannot affect this one.
        commit.frames.resize(commit.frames.len().next_multiple_of(PAGE_BYTES as usize), 0);
        file.write_at(commit.offset, &commit.frames).with_path("write", &segment.path)?;
        let end_offset = commit.offset + commit.frames.len() as u64;
        segment.written_len.store(end_offset, Ordering::Release);
        self.written_end.store(commit.end_seq, Ordering::SeqCst);
        on_written();

        self.stop_if_sync_failed(file.sync(), &segment.path)?;
        segment.synced_len.store(end_offset, Ordering::Release);
        self.accepted_end.store(commit.end_seq, Ordering::Release);

        commit.target = None;
        clear_buffer(&mut commit.frames);
        Ok(())
    }

    /// Prevents further appends to the active segment, and commits its staged records.
    pub(super) fn seal_active_segment(&self) -> Result<()> {
        self.write_state.lock().max_offset = 0;
        self.commit(|| ())
    }
}

#[inline]
fn clear_buffer(buffer: &mut Vec<u8>) {
    buffer.clear();
    if buffer.capacity() > 2 * RETAINED_BUFFER_BYTES {
        buffer.shrink_to(RETAINED_BUFFER_BYTES);
    }
}
