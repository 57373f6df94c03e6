//! The spool directory, and the assignment of its slots to processes.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::barrier::{self, Barrier};
use crate::checkpoint::Checkpoint;
use crate::error::IoResultExt;
use crate::fs::{self, Fs, Lock};
use crate::{Error, FORMAT_VERSION, Result, Seq, Settings, Slot, SlotView};

const LABEL_FILE_NAME: &str = "label";
const LABEL_MAGIC: &str = "lina-spool ";

/// A directory of slots that share a label and a size limit.
#[derive(Clone)]
pub struct Spool {
    fs: Arc<dyn Fs>,
    directory: Arc<Path>,
}

/// The directory of a slot, and the lock that makes this process its owner.
pub(crate) struct LockedSlot {
    pub(crate) directory: PathBuf,
    pub(crate) lock: Lock,
}

impl Spool {
    /// Creates a handle to the spool in `directory`. It does no I/O.
    pub fn new(fs: Arc<dyn Fs>, directory: &Path) -> Self {
        Self { fs, directory: directory.into() }
    }

    /// Returns the spool's directory.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Reads the label that was passed to [`Spool::create`]. Returns `None` if the label file is
    /// missing or malformed.
    pub fn read_label(&self) -> Result<Option<String>> {
        let path = self.directory.join(LABEL_FILE_NAME);
        let contents = fs::read_file(self.fs(), &path)?.unwrap_or_default();
        let text = String::from_utf8_lossy(&contents);
        let Some((version, label)) =
            text.strip_prefix(LABEL_MAGIC).and_then(|rest| rest.split_once('\n'))
        else {
            return Ok(None);
        };
        match version.parse() {
            Ok(version) if version > FORMAT_VERSION => Err(Error::NewerFormat { path, version }),
            Ok(_) => Ok(Some(label.to_owned())),
            Err(_) => Ok(None),
        }
    }

    /// Creates the spool if it does not exist, and stores `label`, which describes its purpose.
    pub fn create(&self, label: &str) -> Result<()> {
        self.fs.create_dir(&self.directory).with_path("create", &self.directory)?;
        let _spool_lock = self.lock()?;
        if self.read_label()?.as_deref() != Some(label) {
            // The label file may be damaged, so check the format version of the checkpoints too.
            self.read_checkpoints()?;
            let contents = format!("{LABEL_MAGIC}{FORMAT_VERSION}\n{label}");
            fs::replace_file(self.fs(), &self.directory, LABEL_FILE_NAME, contents.as_bytes())?;
        }
        Ok(())
    }

    /// Locks a slot for appending, and creates one if none is free. The new records are ordered
    /// after the records of all runs that have ended.
    pub fn claim_slot(&self, settings: Settings) -> Result<Slot> {
        self.claim_with_barriers(settings, |checkpoint| checkpoint.recovered_end)
    }

    /// Like [`Spool::claim_slot`], but the new records are also ordered after the records that the
    /// current owners of other slots have published with [`Slot::publish_end`].
    pub fn claim_slot_after_published(&self, settings: Settings) -> Result<Slot> {
        self.claim_with_barriers(settings, |checkpoint| checkpoint.accepted_end)
    }

    /// For a slot that is in use, `get_required_cursor` returns the value that its cursor must
    /// reach before the new records can be read.
    fn claim_with_barriers(
        &self,
        settings: Settings,
        get_required_cursor: fn(&Checkpoint) -> Seq,
    ) -> Result<Slot> {
        self.check_format_version()?;
        let _spool_lock = self.lock()?;
        let mut checkpoints = self.read_checkpoints()?;
        // Prefer a slot with a backlog: appending to that slot needs no barrier for the backlog.
        checkpoints.sort_by_key(|(_, checkpoint)| is_drained(checkpoint.as_ref()));

        let mut claimed = None;
        let mut required_cursors = Vec::new();
        for (name, _) in checkpoints {
            let directory = self.directory.join(&name);
            let lock = self.try_lock_slot(&directory)?;
            let checkpoint = Checkpoint::read(self.fs(), &directory)?;
            let earlier_records = match (lock, checkpoint) {
                (Some(lock), _) if claimed.is_none() => {
                    claimed = Some(LockedSlot { directory, lock });
                    continue;
                }
                (_, Some(checkpoint)) if checkpoint.is_closed => {
                    checkpoint.cursor..checkpoint.accepted_end
                }
                (None, Some(checkpoint)) => checkpoint.cursor..get_required_cursor(&checkpoint),
                (None, None) => continue,
                // The last owner did not close the slot, so only recovery can find its end.
                (Some(lock), _) => {
                    let orphan = Slot::recover(self, LockedSlot { directory, lock }, settings)?;
                    orphan.close()?;
                    orphan.cursor()..orphan.accepted_end()
                }
            };
            if !earlier_records.is_empty() {
                required_cursors.push((name, earlier_records.end));
            }
        }

        let claimed = match claimed {
            Some(claimed) => claimed,
            None => self.create_slot()?,
        };
        let slot = Slot::recover(self, claimed, settings)?;
        let first_blocked_seq = slot.accepted_end();
        slot.add_barriers(required_cursors.into_iter().map(|(other_slot, required_cursor)| {
            Barrier { first_blocked_seq, other_slot, required_cursor }
        }))?;
        Ok(slot)
    }

    /// Returns true if [`Spool::adopt_orphans`] may return a slot. It writes nothing.
    pub fn has_orphans(&self) -> Result<bool> {
        let mut has_orphans = false;
        self.visit_orphans(|_| {
            has_orphans = true;
            Ok(())
        })?;
        Ok(has_orphans)
    }

    /// Locks and returns every orphan: a slot that has unsettled records and no owner.
    pub fn adopt_orphans(&self) -> Result<Vec<Slot>> {
        let mut orphans = Vec::new();
        self.visit_orphans(|locked_slot| {
            let slot = Slot::recover(self, locked_slot, Settings::default())?;
            if slot.cursor() >= slot.accepted_end() {
                return slot.close();
            }
            orphans.push(slot);
            Ok(())
        })?;
        Ok(orphans)
    }

    /// Calls `visit` for each slot that has no owner and may have unsettled records.
    fn visit_orphans(&self, mut visit: impl FnMut(LockedSlot) -> Result<()>) -> Result<()> {
        if self.read_label()?.is_none() {
            return Ok(());
        }
        let _spool_lock = self.lock()?;
        for (name, checkpoint) in self.read_checkpoints()? {
            let directory = self.directory.join(name);
            if !is_drained(checkpoint.as_ref())
                && let Some(lock) = self.try_lock_slot(&directory)?
            {
                visit(LockedSlot { directory, lock })?;
            }
        }
        Ok(())
    }

    /// Returns a snapshot of every slot, including slots that are in use. Slots that are blocked by
    /// barriers come last.
    pub fn read_slot_views(&self) -> Result<Vec<SlotView>> {
        self.check_format_version()?;
        let mut views = Vec::new();
        for name in self.list_slot_names()? {
            let directory = self.directory.join(name);
            let mut pending_barrier_count = 0_u32;
            for barrier in barrier::read_file(self.fs(), &directory)? {
                if !barrier.is_satisfied(self.fs(), &self.directory)? {
                    pending_barrier_count += 1;
                }
            }
            views.push((pending_barrier_count, SlotView::read(self, directory)?));
        }
        views.sort_by_key(|(pending_barrier_count, _)| *pending_barrier_count);
        Ok(views.into_iter().map(|(_, view)| view).collect())
    }

    /// Returns the number of unsettled records that were published with [`Slot::publish_end`].
    /// It reads only the checkpoints, not the segments.
    pub fn count_published_backlog(&self) -> Result<u64> {
        let checkpoints = self.read_checkpoints()?.into_iter();
        Ok(checkpoints
            .filter_map(|(_, checkpoint)| checkpoint)
            .map(|checkpoint| checkpoint.accepted_end.saturating_sub(checkpoint.cursor))
            .sum())
    }

    /// Returns the total size in bytes of the spool's files. The size limit applies to this value.
    pub fn measure_total_bytes(&self) -> Result<u64> {
        fs::sum_file_sizes(self.fs(), &self.directory, None)
    }

    /// Moves every slot, with its records and counters, into `destination`. Fails with
    /// [`Error::InUse`] if a slot is in use. `before_move` is called after all slots are locked.
    pub fn move_slots_to(
        &self,
        destination: &Self,
        before_move: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.check_format_version()?;
        if self.directory == destination.directory {
            return Ok(());
        }

        // Lock in path order, so that two moves in opposite directions cannot deadlock.
        let _spool_locks = if self.directory < destination.directory {
            [self.lock()?, destination.lock()?]
        } else {
            [destination.lock()?, self.lock()?]
        };
        let mut slot_locks = Vec::new();
        for (name, _) in self.read_checkpoints()? {
            let directory = self.directory.join(&name);
            let lock = self.try_lock_slot(&directory)?.ok_or(Error::InUse(directory))?;
            slot_locks.push((name, lock));
        }
        before_move()?;

        for (name, _) in &slot_locks {
            let old_path = self.directory.join(name);
            let new_path = destination.directory.join(name);
            self.fs.rename(&old_path, &new_path).with_path("move", &old_path)?;
        }
        self.fs.sync_dir(&destination.directory).with_path("sync", &destination.directory)?;

        fs::remove_file(self.fs(), &self.directory.join(LABEL_FILE_NAME))?;
        self.fs.sync_dir(&self.directory).with_path("sync", &self.directory)
    }

    pub(crate) fn fs(&self) -> &dyn Fs {
        &*self.fs
    }

    /// Acquires the spool lock. It serializes changes of slot ownership, and allocations that count
    /// towards the size limit.
    pub(crate) fn lock(&self) -> Result<Lock> {
        self.fs.lock(&self.directory).with_path("lock", &self.directory)
    }

    fn try_lock_slot(&self, slot_directory: &Path) -> Result<Option<Lock>> {
        self.fs.try_lock(slot_directory).with_path("lock", slot_directory)
    }

    /// Fails with [`Error::NewerFormat`] if a later release wrote the label file.
    fn check_format_version(&self) -> Result<()> {
        self.read_label()?;
        Ok(())
    }

    fn create_slot(&self) -> Result<LockedSlot> {
        let directory = self.directory.join(format!("slot-{:016x}", self.fs.random()));
        self.fs.create_dir(&directory).with_path("create", &directory)?;
        let lock = self.fs.lock(&directory).with_path("lock", &directory)?;
        Ok(LockedSlot { directory, lock })
    }

    pub(crate) fn list_slot_names(&self) -> Result<Vec<String>> {
        let entries = self.fs.list(&self.directory).with_path("list", &self.directory)?;
        let subdirectories = entries.into_iter().filter(|entry| entry.size.is_none());
        let mut names: Vec<_> =
            subdirectories.map(|entry| entry.name).filter(|name| is_slot_name(name)).collect();
        names.sort();
        Ok(names)
    }

    /// Returns the name and the checkpoint of each slot.
    fn read_checkpoints(&self) -> Result<Vec<(String, Option<Checkpoint>)>> {
        let mut checkpoints = Vec::new();
        for name in self.list_slot_names()? {
            let checkpoint = Checkpoint::read(self.fs(), &self.directory.join(&name))?;
            checkpoints.push((name, checkpoint));
        }
        Ok(checkpoints)
    }
}

impl fmt::Debug for Spool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Spool").field("directory", &self.directory).finish_non_exhaustive()
    }
}

pub(crate) fn is_slot_name(name: &str) -> bool {
    name.strip_prefix("slot-").is_some_and(|id| id.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// Returns true if the slot was closed cleanly and has no unsettled records.
fn is_drained(checkpoint: Option<&Checkpoint>) -> bool {
    checkpoint.is_some_and(|checkpoint| {
        checkpoint.is_closed && checkpoint.cursor >= checkpoint.accepted_end
    })
}
