//! Runs reads and writes on blocking threads, with group commit.
//!
//! Writes that are pending at the same time share one transaction, and therefore one fsync.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use lina_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use rusqlite::TransactionBehavior;
use tokio::sync::oneshot;

use super::browse_lock::BrowseLocks;
use super::connection::{CommitMode, DbConnection, read_inode};
use super::error::DbResult;
use super::leases::CleanupScope;
use super::locks::{self, TRANSACTION_LOCK};
use super::notifier::WakeupRegistry;
use super::schema::TABLE_DEFINITIONS;
use super::transaction::{Transaction, VacuumScope, run_transaction};

/// After this time no further write joins a transaction, because it blocks other processes.
const MAX_GROUP_DURATION: Duration = Duration::from_millis(20);
/// The minimum time between checks of all queues for dead consumers. A check costs one system call
/// per consumer.
const FULL_CLEANUP_INTERVAL: Duration = Duration::from_secs(1);

type WriteOperation = Box<dyn FnOnce(&Transaction<'_>) -> DbResult<()> + Send>;

struct PendingWrite {
    commit_mode: CommitMode,
    operation: WriteOperation,
    commit_sender: oneshot::Sender<Result<()>>,
}

pub(super) struct Database {
    /// `None` for an in-memory database.
    directory: Option<Arc<Path>>,
    write_connection: Mutex<Option<DbConnection>>,
    /// A separate connection, so that a slow count does not block writes.
    read_connection: Mutex<Option<DbConnection>>,
    /// `None` while no writer thread is running.
    pending_writes: Mutex<Option<VecDeque<PendingWrite>>>,
    last_full_cleanup: Mutex<Option<Instant>>,
    wakeups: WakeupRegistry,
    pub(super) browse_locks: BrowseLocks,
}

/// Owned by the writer thread. If that thread panics or never starts, dropping the guard fails the
/// pending writes, and the next write starts a new thread.
struct WriterGuard {
    /// `None` after the thread has finished normally.
    database: Option<Arc<Database>>,
}

impl WriterGuard {
    /// Commits groups of writes until none is pending.
    fn run(mut self) {
        while let Some(database) = &self.database {
            // Taking the empty queue makes the next write start a new thread.
            let is_idle =
                database.pending_writes.lock().take_if(|writes| writes.is_empty()).is_some();
            if is_idle {
                self.database = None;
            } else {
                database.commit_group();
            }
        }
    }
}

impl Drop for WriterGuard {
    fn drop(&mut self) {
        if let Some(database) = &self.database {
            *database.pending_writes.lock() = None;
        }
    }
}

fn create_task_error(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unreachable, error)
}

impl Database {
    pub(super) fn new(directory: Option<PathBuf>) -> Self {
        Self {
            wakeups: WakeupRegistry::new(directory.as_deref()),
            browse_locks: BrowseLocks::new(directory.as_deref()),
            directory: directory.map(Arc::from),
            write_connection: Mutex::default(),
            read_connection: Mutex::default(),
            pending_writes: Mutex::default(),
            last_full_cleanup: Mutex::default(),
        }
    }

    /// Returns [`CleanupScope::AllQueues`] at most once per [`FULL_CLEANUP_INTERVAL`], and otherwise
    /// the scope of `queue_name`.
    pub(super) fn choose_cleanup_scope(&self, queue_name: &str) -> CleanupScope {
        let mut last_full_cleanup = self.last_full_cleanup.lock();
        if last_full_cleanup.is_some_and(|time| time.elapsed() < FULL_CLEANUP_INTERVAL) {
            return CleanupScope::Queue(queue_name.to_owned());
        }
        *last_full_cleanup = Some(Instant::now());
        CleanupScope::AllQueues
    }

    /// Returns `None` for an in-memory database.
    pub(super) fn directory(&self) -> Option<&Path> {
        self.directory.as_deref()
    }

    pub(super) fn exists(&self) -> bool {
        self.directory().is_none_or(|directory| read_inode(directory).is_some())
    }

    /// Runs `operation` atomically on the writer thread, even if the returned future is dropped.
    pub(super) fn write<T, F>(
        self: &Arc<Self>,
        commit_mode: CommitMode,
        operation: F,
    ) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Transaction<'_>) -> DbResult<T> + Send + 'static,
    {
        let (output_sender, output_receiver) = oneshot::channel();
        let (commit_sender, commit_receiver) = oneshot::channel();
        let operation = Box::new(move |tx: &Transaction<'_>| {
            let _ = output_sender.send(operation(tx)?);
            Ok(())
        });
        self.enqueue_write(PendingWrite { commit_mode, operation, commit_sender });

        async {
            commit_receiver.await.map_err(create_task_error)??;
            output_receiver.await.map_err(create_task_error)
        }
    }

    fn enqueue_write(self: &Arc<Self>, write: PendingWrite) {
        let mut pending_writes = self.pending_writes.lock();
        let is_writer_running = pending_writes.is_some();
        pending_writes.get_or_insert_default().push_back(write);
        drop(pending_writes);

        if !is_writer_running {
            let writer = WriterGuard { database: Some(self.clone()) };
            tokio::task::spawn_blocking(|| writer.run());
        }
    }

    /// Removes the oldest pending write that matches `predicate`.
    fn dequeue_write(&self, predicate: impl Fn(&PendingWrite) -> bool) -> Option<PendingWrite> {
        let mut pending_writes = self.pending_writes.lock();
        let writes = pending_writes.as_mut()?;
        let index = writes.iter().position(predicate)?;
        writes.remove(index)
    }

    /// Commits the oldest pending write together with later ones that have the same commit mode. If
    /// a later write fails, only that write is rolled back.
    fn commit_group(&self) {
        let Some(first_write) = self.dequeue_write(|_| true) else { return };
        let commit_mode = first_write.commit_mode;
        let mut commit_senders = vec![first_write.commit_sender];

        let run_group = |tx: &Transaction<'_>| {
            let started_at = Instant::now();
            (first_write.operation)(tx)?;
            while started_at.elapsed() < MAX_GROUP_DURATION
                && let Some(write) = self.dequeue_write(|write| write.commit_mode == commit_mode)
            {
                match tx.with_savepoint(write.operation) {
                    Ok(Ok(())) => commit_senders.push(write.commit_sender),
                    Ok(Err(write_error)) => {
                        let _ =
                            write.commit_sender.send(Err(write_error.into_error(self.directory())));
                    }
                    Err(transaction_error) => {
                        commit_senders.push(write.commit_sender);
                        return Err(transaction_error);
                    }
                }
            }
            Ok(())
        };
        let result = self.with_connection(&self.write_connection, |connection| {
            connection.set_commit_mode(commit_mode)?;
            run_transaction(
                &mut connection.sqlite,
                TransactionBehavior::Immediate,
                &self.wakeups,
                run_group,
            )
        });

        for commit_sender in commit_senders {
            let _ = commit_sender.send(result.clone());
        }
    }

    /// Runs `operation` in a read transaction on a blocking thread.
    pub(super) fn read<T, F>(
        self: &Arc<Self>,
        operation: F,
    ) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Transaction<'_>) -> DbResult<T> + Send + 'static,
    {
        self.spawn_blocking(|database| {
            let connection = match database.directory {
                Some(_) => &database.read_connection,
                // An in-memory database has only one connection.
                None => &database.write_connection,
            };
            database.with_connection(connection, |connection| {
                let behavior = TransactionBehavior::Deferred;
                run_transaction(&mut connection.sqlite, behavior, &database.wakeups, operation)
            })
        })
    }

    /// Releases all free pages to the file system, and truncates the write-ahead log.
    pub(super) async fn vacuum(self: &Arc<Self>) -> Result<()> {
        while self
            .write(CommitMode::Unsynced, |tx| tx.vacuum_step(VacuumScope::AllFreePages))
            .await?
        {}
        self.spawn_blocking(|database| {
            database.with_connection(&database.write_connection, DbConnection::truncate_wal)
        })
        .await
    }

    fn spawn_blocking<T, F>(
        self: &Arc<Self>,
        operation: F,
    ) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Self) -> Result<T> + Send + 'static,
    {
        let database = self.clone();
        let task = tokio::task::spawn_blocking(move || operation(&database));
        async { task.await.map_err(create_task_error)? }
    }

    /// Runs `operation` on the connection in `slot`, and first opens that connection if necessary.
    fn with_connection<T>(
        &self,
        slot: &Mutex<Option<DbConnection>>,
        operation: impl FnOnce(&mut DbConnection) -> DbResult<T>,
    ) -> Result<T> {
        let slot = &mut *slot.lock();
        let _read_guard = TRANSACTION_LOCK.read();
        locks::set_current_directory(self.directory.clone());

        // Reopen the database if its file was deleted. Writes to that file would be confirmed and lost.
        slot.take_if(|connection| connection.inode != self.directory().and_then(read_inode));
        let result = match slot {
            Some(connection) => operation(connection),
            None => DbConnection::open(self.directory(), TABLE_DEFINITIONS)
                .and_then(|connection| operation(slot.insert(connection))),
        };
        result.map_err(|error| error.into_error(self.directory()))
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        // Closing the last connection runs a checkpoint under an exclusive lock.
        let _read_guard = TRANSACTION_LOCK.read();
        *self.write_connection.get_mut() = None;
        *self.read_connection.get_mut() = None;
    }
}
