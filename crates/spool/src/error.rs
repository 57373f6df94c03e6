//! The spool's error type.

use std::io;
use std::path::{Path, PathBuf};

/// The result of a spool operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The reason that a spool operation failed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the error messages describe the fields")]
pub enum Error {
    /// A file system call failed. The operation can be retried.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    /// The spool's files have reached the size limit.
    #[error("the spool is full: its files have reached the size limit of {max_bytes} bytes")]
    Full { max_bytes: u64 },
    /// The record would not fit even if the spool were empty.
    #[error("the record has {len} bytes, and this spool's limit for one record is {max_len} bytes")]
    TooLarge { len: usize, max_len: usize },
    /// A later release wrote the files. They are not modified.
    #[error(
        "{} has format {version}, and this release reads up to format {}: upgrade Lina",
        path.display(), crate::FORMAT_VERSION
    )]
    NewerFormat { path: PathBuf, version: u32 },
    /// A sync failed, so the contents of the disk are unknown until the slot is reopened.
    #[error("the spool stopped after a failed sync, until this process is restarted: {0}")]
    SyncFailed(String),
    /// A file of an open slot is no longer at its path, so a later run would not find new records.
    #[error("{} was deleted or moved while in use: open the producer again, or restart", .0.display())]
    Deleted(PathBuf),
    /// The slot was closed.
    #[error("the spool is closed")]
    Closed,
    /// Another process owns a slot that the operation needs.
    #[error("{} is in use by a running process: stop it first", .0.display())]
    InUse(PathBuf),
}

impl Error {
    /// Returns true if the disk is full or the user's disk quota is exceeded.
    pub fn is_disk_full(&self) -> bool {
        matches!(self.io_kind(), Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
    }

    pub(crate) fn is_not_found(&self) -> bool {
        self.io_kind() == Some(io::ErrorKind::NotFound)
    }

    fn io_kind(&self) -> Option<io::ErrorKind> {
        match self {
            Self::Io { cause, .. } => Some(cause.kind()),
            _ => None,
        }
    }
}

pub(crate) trait IoResultExt<T> {
    /// Converts an I/O error to [`Error::Io`]. `action` is a verb, as in "cannot `action` `path`".
    fn with_path(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T> IoResultExt<T> for io::Result<T> {
    fn with_path(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Io { action, path: path.to_owned(), cause })
    }
}

/// Converts a `NotFound` error to `Ok(None)`.
pub(crate) fn ignore_not_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.is_not_found() => Ok(None),
        Err(error) => Err(error),
    }
}
