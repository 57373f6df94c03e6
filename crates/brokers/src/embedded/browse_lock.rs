//! Allows one browse of a queue at a time.
//!
//! A browse does not claim messages, so two concurrent browses would both replay each message.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lina_core::{Error, ErrorKind};
use lina_spool::fs::{Fs, Lock, OsFs};
use parking_lot::Mutex;

use super::error::DbResult;

pub(super) enum BrowseLocks {
    /// Contains one subdirectory per queue id, which is locked with `flock`.
    Directory(PathBuf),
    Memory(Mutex<HashMap<i64, Arc<tokio::sync::Mutex<()>>>>),
}

impl BrowseLocks {
    pub(super) fn new(directory: Option<&Path>) -> Self {
        match directory {
            Some(directory) => Self::Directory(directory.join("browse-locks")),
            None => Self::Memory(Mutex::default()),
        }
    }

    pub(super) fn try_lock(&self, queue_id: i64, queue_name: &str) -> DbResult<Lock> {
        let lock = match self {
            Self::Directory(directory) => {
                let path = directory.join(queue_id.to_string());
                OsFs.create_dir(&path)?;
                OsFs.try_lock(&path)?
            }
            Self::Memory(mutexes) => {
                let mutex = mutexes.lock().entry(queue_id).or_default().clone();
                mutex.try_lock_owned().ok().map(|guard| Box::new(guard) as Lock)
            }
        };
        let cause = format_args!("another process is listing or replaying {queue_name}");
        lock.ok_or_else(|| Error::new(ErrorKind::Locked, cause).into())
    }
}
