//! Waits for the file locks that processes share, and identifies the process that holds one.

use std::cell::{Cell, RefCell};
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lina_core::{Error, ErrorKind};
use parking_lot::RwLock;

use super::connection::DATABASE_FILE;
use super::error::{DbError, DbResult};

/// About 10 s of retries. The limit is a count, so it excludes time during which this process is
/// stopped.
const MAX_LOCK_RETRIES: i32 = 5000;
/// How often a waiter checks whether the holder is stopped. It is shorter than the timeouts of
/// `status` and `send`, so that they report the holder's pid.
const HOLDER_CHECK_INTERVAL: Duration = Duration::from_millis(1500);
/// The byte of the `-shm` file that SQLite locks for a write transaction.
const WAL_WRITE_LOCK_OFFSET: &str = "120";

/// A thread holds a read guard whenever it may hold a file lock of an embedded queue.
pub(super) static TRANSACTION_LOCK: RwLock<()> = RwLock::new(());

// SQLite's busy handler is a plain function, so its context is per thread.
thread_local! {
    static CURRENT_DIRECTORY: RefCell<Option<Arc<Path>>> = const { RefCell::new(None) };
    static NEXT_HOLDER_CHECK: Cell<Instant> = Cell::new(Instant::now());
}

/// Sets the directory in which [`wait_for_lock`] looks up the lock holder on this thread.
pub(super) fn set_current_directory(directory: Option<Arc<Path>>) {
    CURRENT_DIRECTORY.set(directory);
}

/// The busy handler. Sleeps, and returns true if the lock should be tried again.
///
/// SQLite's default handler backs off to 100 ms per retry, so a busy process can starve it.
pub(super) fn wait_for_lock(retry_count: i32) -> bool {
    let now = Instant::now();
    if retry_count == 0 {
        NEXT_HOLDER_CHECK.set(now + HOLDER_CHECK_INTERVAL);
    } else if now >= NEXT_HOLDER_CHECK.get() {
        NEXT_HOLDER_CHECK.set(now + HOLDER_CHECK_INTERVAL);
        let holder = CURRENT_DIRECTORY.with_borrow(|directory| find_holder(directory.as_deref()?));
        if holder.is_some_and(is_stopped) {
            return false;
        }
    }

    std::thread::sleep(Duration::from_micros(if retry_count < 500 { 100 } else { 2000 }));
    retry_count < MAX_LOCK_RETRIES
}

pub(super) fn create_locked_error(directory: Option<&Path>) -> Error {
    let description = match directory.and_then(find_holder) {
        Some(pid) if is_stopped(pid) => {
            format!(
                "process {pid} is stopped and holds the lock; resume it with `kill -CONT {pid}`"
            )
        }
        Some(pid) => format!("process {pid} holds the lock"),
        None => "another process holds the lock".to_owned(),
    };
    Error::new(ErrorKind::Unreachable, description)
}

/// Returns the pid of the process that holds a write lock of the queue in `directory`.
///
/// `F_GETLK` would need a descriptor of the locked file, and closing that would release this
/// process's own POSIX locks. This function therefore reads `/proc/locks`, and returns `None` if
/// that file is unavailable.
fn find_holder(directory: &Path) -> Option<u32> {
    let lock_table = fs::read_to_string("/proc/locks").ok()?;
    let find_in_table = |path: &Path, offset: Option<&str>| {
        // The device number is not compared: on btrfs and overlayfs, `stat` reports a different one.
        let inode_suffix = format!(":{}", fs::metadata(path).ok()?.ino());
        lock_table.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, _, _, "WRITE", pid, file_id, start, _]
                if file_id.ends_with(&inode_suffix)
                    && offset.is_none_or(|offset| offset == start) =>
            {
                pid.parse().ok().filter(|pid| *pid > 0)
            }
            _ => None,
        })
    };

    find_in_table(&directory.join(format!("{DATABASE_FILE}-shm")), Some(WAL_WRITE_LOCK_OFFSET))
        .or_else(|| find_in_table(&directory.join(DATABASE_FILE), None))
        .or_else(|| find_in_table(directory, None))
}

/// Returns true if a signal or a debugger has stopped the process.
fn is_stopped(pid: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let state = status.lines().find_map(|line| line.strip_prefix("State:"));
    state.is_some_and(|state| state.trim_start().starts_with(['T', 't']))
}

/// An exclusive `flock` on the queue's directory.
pub(super) struct DirectoryLock(File);

impl DirectoryLock {
    pub(super) fn acquire(directory: &Path) -> DbResult<Self> {
        let file = File::open(directory)?;
        let mut retry_count = 0;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Self(file)),
                Err(TryLockError::WouldBlock) if wait_for_lock(retry_count) => retry_count += 1,
                Err(TryLockError::WouldBlock) => return Err(DbError::DirectoryLocked),
                Err(TryLockError::Error(error)) => return Err(error.into()),
            }
        }
    }
}

impl Drop for DirectoryLock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
