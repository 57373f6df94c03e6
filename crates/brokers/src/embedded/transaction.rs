//! A SQLite transaction with query helpers, savepoints, and wakeups that are sent after the commit.

use std::cell::RefCell;
use std::ops::Deref;

use rusqlite::{Connection, OptionalExtension, Params, Row, TransactionBehavior};

use super::connection::PAGE_BYTES;
use super::error::DbResult;
use super::notifier::WakeupRegistry;

/// The number of free pages (16 MiB) that are retained for future messages.
const RETAINED_FREE_PAGES: i64 = (16 << 20) / PAGE_BYTES;
/// Limits the time for which one vacuum step holds the write lock.
const MAX_PAGES_PER_VACUUM_STEP: i64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum VacuumScope {
    AllFreePages,
    /// The free pages that exceed both [`RETAINED_FREE_PAGES`] and three times the used pages.
    ExcessFreePages,
}

pub(super) struct Transaction<'a> {
    connection: &'a Connection,
    pub(super) wakeups: &'a WakeupRegistry,
    /// The wakeup ids to notify after the commit.
    pending_wakeup_ids: RefCell<Vec<i64>>,
}

impl Deref for Transaction<'_> {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.connection
    }
}

impl Transaction<'_> {
    /// Executes a cached statement, and returns the number of changed rows.
    pub(super) fn execute_cached(&self, sql: &str, params: impl Params) -> DbResult<usize> {
        Ok(self.prepare_cached(sql)?.execute(params)?)
    }

    /// Returns the first row, if any.
    pub(super) fn query_optional<T>(
        &self,
        sql: &str,
        params: impl Params,
        map_row: impl FnOnce(&Row<'_>) -> rusqlite::Result<T>,
    ) -> DbResult<Option<T>> {
        Ok(self.prepare_cached(sql)?.query_row(params, map_row).optional()?)
    }

    /// Returns the first column of the first row, or `None` if there is no row or the value is NULL.
    pub(super) fn query_integer(&self, sql: &str, params: impl Params) -> DbResult<Option<i64>> {
        Ok(self.query_optional(sql, params, |row| row.get(0))?.flatten())
    }

    pub(super) fn query_all<T>(
        &self,
        sql: &str,
        params: impl Params,
        map_row: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> DbResult<Vec<T>> {
        Ok(self.prepare_cached(sql)?.query_map(params, map_row)?.collect::<Result<_, _>>()?)
    }

    /// Runs `operation` in a savepoint. The inner error means that only `operation` was rolled back.
    /// The outer error means that the whole transaction has failed.
    pub(super) fn with_savepoint(
        &self,
        operation: impl FnOnce(&Self) -> DbResult<()>,
    ) -> DbResult<DbResult<()>> {
        self.execute_cached("SAVEPOINT part", [])?;
        let result = match operation(self) {
            Ok(()) => Ok(()),
            // SQLite has rolled back the whole transaction, for example because the disk is full.
            Err(error) if self.is_autocommit() => return Err(error),
            Err(error) => {
                self.execute_cached("ROLLBACK TO part", [])?;
                Err(error)
            }
        };
        self.execute_cached("RELEASE part", [])?;
        Ok(result)
    }

    /// Schedules a wakeup of the queue's consumers for after the commit.
    pub(super) fn wake_consumers(&self, queue_id: i64) -> DbResult<()> {
        let sql = "SELECT bell FROM consumers WHERE queue = ?";
        let wakeup_ids = self.query_all(sql, [queue_id], |row| row.get::<_, i64>(0))?;
        self.pending_wakeup_ids.borrow_mut().extend(wakeup_ids);
        Ok(())
    }

    /// Releases a bounded number of free pages to the file system. Returns true if it released any.
    pub(super) fn vacuum_step(&self, scope: VacuumScope) -> DbResult<bool> {
        let free_pages = self.query_integer("PRAGMA freelist_count", [])?.unwrap_or(0);
        let retained_pages = match scope {
            VacuumScope::AllFreePages => 0,
            VacuumScope::ExcessFreePages if free_pages <= RETAINED_FREE_PAGES => return Ok(false),
            // A backlog is consumed from the start of the file, and a vacuum truncates the end. An
            // early vacuum would therefore move most of the remaining messages.
            VacuumScope::ExcessFreePages => {
                let used_pages =
                    self.query_integer("PRAGMA page_count", [])?.unwrap_or(0) - free_pages;
                RETAINED_FREE_PAGES.max(used_pages * 3)
            }
        };
        if free_pages <= retained_pages {
            return Ok(false);
        }

        let page_count = (free_pages - retained_pages).min(MAX_PAGES_PER_VACUUM_STEP);
        let mut statement = self.prepare(&format!("PRAGMA incremental_vacuum({page_count})"))?;
        let mut rows = statement.query([])?;
        while rows.next()?.is_some() {}
        Ok(true)
    }
}

/// Runs `operation` in a transaction. If it succeeds, commits and sends the scheduled wakeups.
pub(super) fn run_transaction<T>(
    connection: &mut Connection,
    behavior: TransactionBehavior,
    wakeups: &WakeupRegistry,
    operation: impl FnOnce(&Transaction<'_>) -> DbResult<T>,
) -> DbResult<T> {
    let sqlite_tx = connection.transaction_with_behavior(behavior)?;
    let tx =
        Transaction { connection: &sqlite_tx, wakeups, pending_wakeup_ids: RefCell::default() };
    let output = operation(&tx)?;
    let wakeup_ids = tx.pending_wakeup_ids.into_inner();
    sqlite_tx.commit()?;

    for wakeup_id in wakeup_ids {
        wakeups.notify(wakeup_id);
    }
    Ok(output)
}
