//! A slot: one log and its cursor, owned by one process.
//!
//! To prevent deadlocks, the mutexes of [`Slot`] are acquired in the order of their fields, from
//! `rotation_lock` to `segment_files`.

mod allocation;
mod maintenance;
mod read;
mod reclamation;
mod recover;
mod write;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use parking_lot::Mutex;

pub use read::Disposition;

use self::allocation::SegmentFiles;
use self::maintenance::MaintenanceState;
use self::read::ReadState;
use self::write::{ActiveSegment, PendingCommit, WriteState};
use crate::error::IoResultExt;
use crate::fs::{File, Fs, Lock};
use crate::{Error, Result, Seq, Settings, Spool};

/// One log and its cursor. All methods can be called concurrently from any thread.
///
/// [`Slot::append`] and the getters never wait for the disk. All other methods can.
pub struct Slot {
    spool: Spool,
    directory: PathBuf,
    settings: Settings,
    /// Locked while the active segment is replaced. It contains the OS lock on `directory`, or
    /// `None` after the slot is closed.
    rotation_lock: Mutex<Option<Lock>>,
    /// Locked while a segment file is preallocated.
    preallocation_lock: Mutex<()>,
    pending_commit: Mutex<PendingCommit>,
    read_state: Mutex<ReadState>,
    write_state: Mutex<WriteState>,
    segment_files: Mutex<SegmentFiles>,
    maintenance_state: Mutex<MaintenanceState>,
    written_end: AtomicU64,
    accepted_end: AtomicU64,
    cursor: AtomicU64,
    dropped_count: AtomicU64,
    dropped_end: AtomicU64,
    barrier_count: AtomicUsize,
    stop_reason: OnceLock<StopReason>,
}

#[derive(Debug)]
enum StopReason {
    Closed,
    SyncFailed(String),
}

impl Slot {
    /// Returns the sequence number below which all records are written and can be read.
    #[inline]
    pub fn written_end(&self) -> Seq {
        self.written_end.load(Ordering::SeqCst)
    }

    /// Returns the sequence number below which all records have the configured durability.
    #[inline]
    pub fn accepted_end(&self) -> Seq {
        self.accepted_end.load(Ordering::Acquire)
    }

    /// Returns the sequence number below which all records are settled.
    #[inline]
    pub fn cursor(&self) -> Seq {
        self.cursor.load(Ordering::Acquire)
    }

    /// Returns the number of records dropped at the size limit since the slot was opened.
    pub fn dropped_count(&self) -> u64 {
        self.dropped_count.load(Ordering::Acquire)
    }

    /// Returns the sequence number after this slot's last record that was dropped at the size
    /// limit, or 0 if none was dropped since the slot was opened.
    pub fn dropped_end(&self) -> Seq {
        self.dropped_end.load(Ordering::Acquire)
    }

    /// Fails if the slot is closed or has stopped after a failed sync.
    #[inline]
    pub fn check_running(&self) -> Result<()> {
        match self.stop_reason.get() {
            None => Ok(()),
            Some(StopReason::Closed) => Err(Error::Closed),
            Some(StopReason::SyncFailed(cause)) => Err(Error::SyncFailed(cause.clone())),
        }
    }

    /// Fails with [`Error::Deleted`] if the checkpoint or the active segment was deleted or moved.
    pub fn check_files_exist(&self) -> Result<()> {
        let read_state = self.read_state.lock();
        let checkpoint_file = read_state.checkpoint_file.file.clone();
        let checkpoint_path = read_state.checkpoint_file.path.clone();
        drop(read_state);
        check_file_path(&*checkpoint_file, &checkpoint_path)?;

        loop {
            let Some(active) = self.write_state.lock().active.clone() else { return Ok(()) };
            let result = check_file_path(&*active.file, &active.segment.path);
            // If the active segment was replaced during the check, recycling may have renamed or
            // removed the old one. In that case, check the new one.
            let is_same = |current: &ActiveSegment| Arc::ptr_eq(&current.segment, &active.segment);
            if result.is_ok() || self.write_state.lock().active.as_ref().is_some_and(is_same) {
                return result;
            }
        }
    }

    fn fs(&self) -> &dyn Fs {
        self.spool.fs()
    }

    /// Stops the slot if `sync_result` is an error. The kernel may have discarded the dirty pages,
    /// so a retried sync could succeed without making them durable.
    fn stop_if_sync_failed(&self, sync_result: io::Result<()>, path: &Path) -> Result<()> {
        let Err(error) = sync_result.with_path("sync", path) else { return Ok(()) };
        tracing::error!(%error, "the spool has stopped after a failed sync");
        let _ = self.stop_reason.set(StopReason::SyncFailed(error.to_string()));
        self.check_running()
    }

    fn sync_directory(&self) -> Result<()> {
        self.stop_if_sync_failed(self.fs().sync_dir(&self.directory), &self.directory)
    }
}

impl fmt::Debug for Slot {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Slot")
            .field("directory", &self.directory)
            .field("settings", &self.settings)
            .field("cursor", &self.cursor)
            .field("accepted_end", &self.accepted_end)
            .field("written_end", &self.written_end)
            .field("stop_reason", &self.stop_reason.get())
            .finish_non_exhaustive()
    }
}

fn check_file_path(file: &dyn File, path: &Path) -> Result<()> {
    if file.is_at_path(path).with_path("stat", path)? {
        Ok(())
    } else {
        Err(Error::Deleted(path.to_owned()))
    }
}
