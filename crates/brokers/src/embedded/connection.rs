//! Creates the database file, and opens and configures one SQLite connection.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use lina_spool::fs::{Fs, OsFs, inherit_owner};
use rusqlite::Connection;

use super::error::DbResult;
use super::locks::{DirectoryLock, wait_for_lock};
use super::schema::{self, SchemaState};

pub(super) const DATABASE_FILE: &str = "queue.db";
pub(super) const PAGE_BYTES: i64 = 16 << 10;

/// Whether a commit waits for an fsync.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CommitMode {
    Synced,
    Unsynced,
}

pub(super) struct DbConnection {
    pub(super) sqlite: Connection,
    commit_mode: CommitMode,
    /// The inode of the database file when it was opened. It is used to detect the file's deletion.
    pub(super) inode: Option<u64>,
}

impl DbConnection {
    /// Opens the database in `directory`, or a new in-memory database if that is `None`. Creates the
    /// file and the tables in `table_definitions` if they are missing.
    pub(super) fn open(directory: Option<&Path>, table_definitions: &str) -> DbResult<Self> {
        let mut sqlite = match directory {
            Some(directory) => Connection::open(create_file_if_missing(directory)?)?,
            None => Connection::open_in_memory()?,
        };
        sqlite.busy_handler(Some(wait_for_lock))?;
        sqlite.set_prepared_statement_cache_capacity(64);

        // SQLite does not call the busy handler if two processes switch to WAL mode concurrently.
        let _directory_lock = directory.map(DirectoryLock::acquire).transpose()?;
        let schema_state = schema::check_format(&sqlite)?;
        if schema_state == SchemaState::Uninitialized {
            sqlite.execute_batch(&format!(
                "PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL"
            ))?;
        }
        sqlite.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
             PRAGMA journal_size_limit = 33554432; PRAGMA cache_size = -8192; PRAGMA temp_store = MEMORY",
        )?;
        schema::create_missing_tables(&mut sqlite, schema_state, table_definitions)?;

        Ok(Self { sqlite, commit_mode: CommitMode::Synced, inode: directory.and_then(read_inode) })
    }

    pub(super) fn set_commit_mode(&mut self, commit_mode: CommitMode) -> DbResult<()> {
        if self.commit_mode != commit_mode {
            let level = match commit_mode {
                CommitMode::Synced => "FULL",
                CommitMode::Unsynced => "NORMAL",
            };
            self.sqlite.pragma_update(None, "synchronous", level)?;
            self.commit_mode = commit_mode;
        }
        Ok(())
    }

    /// Checkpoints the write-ahead log, and truncates it unless another connection is using it.
    pub(super) fn truncate_wal(&mut self) -> DbResult<()> {
        // Waiting for readers would block every writer.
        self.sqlite.busy_handler(Some(|_| false))?;
        let result = self.sqlite.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()));
        self.sqlite.busy_handler(Some(wait_for_lock))?;
        Ok(result?)
    }
}

/// Returns the inode of the database file in `directory`, if that file exists.
pub(super) fn read_inode(directory: &Path) -> Option<u64> {
    Some(fs::metadata(directory.join(DATABASE_FILE)).ok()?.ino())
}

/// Returns the path of the database file. A new file is accessible only to its owner, and SQLite
/// gives the `-wal` and `-shm` files the same mode.
fn create_file_if_missing(directory: &Path) -> DbResult<PathBuf> {
    let directory = std::path::absolute(directory)?;
    let path = directory.join(DATABASE_FILE);
    // An existing file must not be opened here: closing any descriptor of a file releases this
    // process's POSIX locks on it.
    if path.exists() {
        return Ok(path);
    }

    OsFs.create_dir(&directory)?;
    let _directory_lock = DirectoryLock::acquire(&directory)?;
    match File::options().write(true).create_new(true).mode(0o600).open(&path) {
        // In a process that runs as root, SQLite gives the `-wal` and `-shm` files this file's owner.
        Ok(_) => inherit_owner(&path)?,
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        Err(error) => return Err(error.into()),
    }

    for ancestor in directory.ancestors() {
        if let Ok(file) = File::open(ancestor) {
            let _ = file.sync_all();
        }
    }
    Ok(path)
}
