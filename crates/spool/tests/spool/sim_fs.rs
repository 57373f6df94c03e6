//! An in-memory file system with fault injection.
//!
//! The fault model:
//! - After a power loss, each page written since its file's last sync has its old contents, its new
//!   contents, a mix of old and new sectors, or random bytes. A changed length is old or new.
//! - After a power loss, each change to a directory since its last sync is either applied or lost,
//!   independently of the other changes.
//! - A failed sync marks the dirty pages as clean, as on Linux. Their new contents remain readable
//!   until the next power loss.
//! - If the disk is full, extending a file fails. Any write can also fail after half of its bytes.
//! - The process can crash before any operation.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lina_spool::fs::{Access, Entry, File, Fs, Lock};
use parking_lot::{Mutex, MutexGuard};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

const PAGE_BYTES: usize = 4096;
const SECTOR_BYTES: usize = 512;

/// An index into `SimFsState::inodes`.
type InodeId = usize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SyncTarget {
    Segment,
    Checkpoint,
    Directory,
}

/// The effect that a power loss can have on a dirty page.
#[derive(Clone, Copy, PartialEq)]
pub enum TornWrites {
    /// Each sector has its old or its new contents.
    OldOrNewSectors,
    /// In addition, the whole page can be replaced with random bytes.
    MayCorruptPage,
}

#[derive(Default)]
struct Inode {
    /// The contents that a read returns.
    cached: Vec<u8>,
    /// The contents on the disk.
    durable: Vec<u8>,
    dirty_pages: BTreeSet<usize>,
}

impl Inode {
    fn simulate_power_loss(&mut self, rng: &mut SmallRng, torn_writes: TornWrites) {
        if rng.random() {
            self.durable.resize(self.cached.len(), 0);
        }

        let len = self.durable.len().min(self.cached.len());
        for page_index in std::mem::take(&mut self.dirty_pages) {
            // 0: corrupted if allowed, 1-2: old contents, 3-4: mixed sectors, 5-7: new contents.
            let page_outcome = rng.random_range(0..8);
            let page = page_index * PAGE_BYTES..len.min((page_index + 1) * PAGE_BYTES);
            for sector_start in page.step_by(SECTOR_BYTES) {
                let sector = sector_start..len.min(sector_start + SECTOR_BYTES);
                if page_outcome == 0 && torn_writes == TornWrites::MayCorruptPage {
                    rng.fill(&mut self.durable[sector]);
                } else if page_outcome > 4 || (page_outcome > 2 && rng.random()) {
                    self.durable[sector.clone()].copy_from_slice(&self.cached[sector]);
                }
            }
        }
        self.cached.clone_from(&self.durable);
    }
}

/// The creation, removal or renaming of a file.
struct DirectoryChange {
    removed: Option<PathBuf>,
    added: Option<(PathBuf, InodeId)>,
}

impl DirectoryChange {
    fn apply_to(&self, files: &mut BTreeMap<PathBuf, InodeId>) {
        if let Some(path) = &self.removed {
            files.remove(path);
        }
        if let Some((path, inode_id)) = &self.added {
            files.retain(|_, other_id| other_id != inode_id);
            files.insert(path.clone(), *inode_id);
        }
    }

    fn directory(&self) -> Option<&Path> {
        self.removed.as_ref().or(self.added.as_ref().map(|(path, _)| path))?.parent()
    }
}

pub struct SimFsState {
    rng: SmallRng,
    inodes: Vec<Inode>,
    directories: BTreeSet<PathBuf>,
    files: BTreeMap<PathBuf, InodeId>,
    durable_files: BTreeMap<PathBuf, InodeId>,
    unsynced_changes: Vec<DirectoryChange>,
    locked_directories: BTreeSet<PathBuf>,
    /// At `Some(0)` the process has crashed, and every operation fails.
    pub operations_until_crash: Option<u32>,
    pub is_disk_full: bool,
    pub fail_next_write: bool,
    pub fail_next_sync: bool,
    /// Syncs of this kind return success but make nothing durable.
    pub ignored_sync: Option<SyncTarget>,
    /// The number of file writes and directory changes.
    pub write_count: u64,
}

#[derive(Clone)]
pub struct SimFs(Arc<Mutex<SimFsState>>);

impl SimFs {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(SimFsState {
            rng: SmallRng::seed_from_u64(!seed),
            inodes: Vec::new(),
            directories: BTreeSet::new(),
            files: BTreeMap::new(),
            durable_files: BTreeMap::new(),
            unsynced_changes: Vec::new(),
            locked_directories: BTreeSet::new(),
            operations_until_crash: None,
            is_disk_full: false,
            fail_next_write: false,
            fail_next_sync: false,
            ignored_sync: None,
            write_count: 0,
        })))
    }

    pub fn lock_state(&self) -> MutexGuard<'_, SimFsState> {
        self.0.lock()
    }

    pub fn simulate_power_loss(&self, torn_writes: TornWrites) {
        let state = &mut *self.lock_state();
        for change in state.unsynced_changes.drain(..) {
            if state.rng.random() {
                change.apply_to(&mut state.durable_files);
            }
        }
        state.files = state.durable_files.clone();
        for inode in &mut state.inodes {
            inode.simulate_power_loss(&mut state.rng, torn_writes);
        }
    }

    /// Locks the state and decrements `operations_until_crash`. Fails if the process has crashed.
    fn begin_operation(&self) -> io::Result<MutexGuard<'_, SimFsState>> {
        let mut state = self.lock_state();
        match &mut state.operations_until_crash {
            Some(0) => return Err(io::Error::other("simulated process crash")),
            Some(remaining_count) => *remaining_count -= 1,
            None => {}
        }
        Ok(state)
    }
}

impl SimFsState {
    fn apply_directory_change(&mut self, removed: Option<&Path>, added: Option<(&Path, InodeId)>) {
        let change = DirectoryChange {
            removed: removed.map(Path::to_owned),
            added: added.map(|(path, inode_id)| (path.to_owned(), inode_id)),
        };
        change.apply_to(&mut self.files);
        self.unsynced_changes.push(change);
        self.write_count += 1;
    }

    fn find_inode(&self, path: &Path) -> io::Result<InodeId> {
        self.files.get(path).copied().ok_or(io::ErrorKind::NotFound.into())
    }

    fn extend_file(&mut self, inode_id: InodeId, len: usize) -> io::Result<()> {
        let cached = &mut self.inodes[inode_id].cached;
        if len > cached.len() {
            if self.is_disk_full {
                return Err(io::ErrorKind::StorageFull.into());
            }
            cached.resize(len, 0);
        }
        Ok(())
    }
}

impl Fs for SimFs {
    fn create_dir(&self, directory: &Path) -> io::Result<()> {
        self.begin_operation()?.directories.extend(directory.ancestors().map(Path::to_owned));
        Ok(())
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<Entry>> {
        let state = self.begin_operation()?;
        let files = state
            .files
            .iter()
            .map(|(path, inode_id)| (path, Some(state.inodes[*inode_id].cached.len() as u64)));
        let directories = state.directories.iter().map(|path| (path, None));

        let mut entries = Vec::new();
        for (path, size) in files.chain(directories) {
            if path.parent() == Some(directory) {
                let name = path.file_name().unwrap().to_str().unwrap().to_owned();
                entries.push(Entry { name, size });
            }
        }
        Ok(entries)
    }

    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn File>> {
        let mut state = self.begin_operation()?;
        if access == Access::Create {
            let inode_id = state.inodes.len();
            state.inodes.push(Inode::default());
            state.apply_directory_change(None, Some((path, inode_id)));
        }

        let sync_target = if path.extension().is_some_and(|extension| extension == "draft") {
            None
        } else if path.ends_with("checkpoint") {
            Some(SyncTarget::Checkpoint)
        } else {
            Some(SyncTarget::Segment)
        };
        Ok(Arc::new(SimFile { fs: self.clone(), inode_id: state.find_inode(path)?, sync_target }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.begin_operation()?;
        let inode_id = state.find_inode(from)?;
        state.apply_directory_change(Some(from), Some((to, inode_id)));
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut state = self.begin_operation()?;
        state.find_inode(path)?;
        state.apply_directory_change(Some(path), None);
        Ok(())
    }

    fn sync_dir(&self, directory: &Path) -> io::Result<()> {
        let state = &mut *self.begin_operation()?;
        if std::mem::take(&mut state.fail_next_sync) {
            return Err(io::Error::other("simulated sync failure"));
        }
        if state.ignored_sync == Some(SyncTarget::Directory) {
            return Ok(());
        }

        let synced_changes =
            state.unsynced_changes.extract_if(.., |change| change.directory() == Some(directory));
        for change in synced_changes {
            change.apply_to(&mut state.durable_files);
        }
        Ok(())
    }

    fn lock(&self, directory: &Path) -> io::Result<Lock> {
        Ok(self.try_lock(directory)?.expect("deadlock: the only thread already holds this lock"))
    }

    fn try_lock(&self, directory: &Path) -> io::Result<Option<Lock>> {
        let is_acquired = self.begin_operation()?.locked_directories.insert(directory.to_owned());
        if !is_acquired {
            return Ok(None);
        }
        Ok(Some(Box::new(SimLock { fs: self.clone(), directory: directory.to_owned() })))
    }

    fn random(&self) -> u64 {
        self.lock_state().rng.random()
    }
}

struct SimLock {
    fs: SimFs,
    directory: PathBuf,
}

impl Drop for SimLock {
    fn drop(&mut self) {
        self.fs.lock_state().locked_directories.remove(&self.directory);
    }
}

struct SimFile {
    fs: SimFs,
    inode_id: InodeId,
    /// `None` for a temporary file, whose sync is never ignored.
    sync_target: Option<SyncTarget>,
}

impl File for SimFile {
    fn read_at(&self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        let state = self.fs.begin_operation()?;
        let available =
            state.inodes[self.inode_id].cached.get(offset as usize..).unwrap_or_default();
        Ok(available[..len.min(available.len())].to_vec())
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let state = &mut *self.fs.begin_operation()?;
        let should_fail =
            std::mem::take(&mut state.fail_next_write) || state.operations_until_crash == Some(0);
        let bytes = if should_fail { &bytes[..bytes.len() / 2] } else { bytes };

        let range = offset as usize..offset as usize + bytes.len();
        state.extend_file(self.inode_id, range.end)?;
        state.write_count += 1;
        let inode = &mut state.inodes[self.inode_id];
        inode.dirty_pages.extend(range.start / PAGE_BYTES..range.end.div_ceil(PAGE_BYTES));
        inode.cached[range].copy_from_slice(bytes);

        if should_fail { Err(io::Error::other("simulated write failure")) } else { Ok(()) }
    }

    fn sync(&self) -> io::Result<()> {
        let state = &mut *self.fs.begin_operation()?;
        if self.sync_target.is_some() && self.sync_target == state.ignored_sync {
            return Ok(());
        }
        let inode = &mut state.inodes[self.inode_id];
        let dirty_pages = std::mem::take(&mut inode.dirty_pages);
        if std::mem::take(&mut state.fail_next_sync) {
            return Err(io::Error::other("simulated sync failure"));
        }

        let len = inode.cached.len();
        inode.durable.resize(len, 0);
        for page_index in dirty_pages {
            let page = len.min(page_index * PAGE_BYTES)..len.min((page_index + 1) * PAGE_BYTES);
            inode.durable[page.clone()].copy_from_slice(&inode.cached[page]);
        }
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.fs.begin_operation()?.inodes[self.inode_id].cached.len() as u64)
    }

    fn allocate(&self, len: u64) -> io::Result<()> {
        self.fs.begin_operation()?.extend_file(self.inode_id, len as usize)
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.fs.begin_operation()?.inodes[self.inode_id].cached.truncate(len as usize);
        Ok(())
    }
}
