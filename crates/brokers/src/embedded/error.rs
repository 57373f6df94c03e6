//! The internal error of a database operation, and its conversion to a public [`Error`].

use std::path::Path;

use lina_core::{Error, ErrorKind};
use rusqlite::ErrorCode::{DatabaseBusy, DatabaseLocked};

use super::locks::create_locked_error;

pub(super) type DbResult<T> = Result<T, DbError>;

#[derive(Debug, thiserror::Error)]
pub(super) enum DbError {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Lina(#[from] Error),
    #[error("the directory is locked")]
    DirectoryLocked,
}

impl DbError {
    /// Returns an error that names the queue's `directory` and, for a lock timeout, the lock holder.
    pub(super) fn into_error(self, directory: Option<&Path>) -> Error {
        let error = match self {
            Self::Sqlite(error)
                if matches!(error.sqlite_error_code(), Some(DatabaseBusy | DatabaseLocked)) =>
            {
                create_locked_error(directory)
            }
            Self::DirectoryLocked => create_locked_error(directory),
            Self::Sqlite(error) => Error::new(ErrorKind::Storage, &error).with_source(error),
            Self::Io(error) => Error::new(ErrorKind::Storage, &error).with_source(error),
            Self::Lina(error) => error,
        };

        match directory {
            Some(directory) => {
                error.context(format_args!("the embedded queue in {}", directory.display()))
            }
            None => error.context("the embedded queue"),
        }
    }
}
