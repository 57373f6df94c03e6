//! The dialect and driver for SQLite.

use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::error::DatabaseError;
use sqlx::{Sqlite, SqliteConnection};

use super::dialect::DurabilitySetting;
use super::driver::{CommitGuard, Driver, impl_execute_statement};
use super::{Database, Dialect, ErrorClass, QueryResult, Statement};

const BEGIN_SQL: &str = "BEGIN IMMEDIATE; SAVEPOINT lina";
const GENERIC_ERROR_CODE: u32 = 1;
const READ_ONLY_CODE: u32 = 8;

impl Database for Sqlite {
    const TABLES: &'static str = include_str!("sqlite.sql");
}

impl Driver for Sqlite {
    const DIALECT: &'static Dialect = &Dialect {
        has_arrays: false,
        is_embedded: true,
        schema_lock_sql: "",
        begin_sql: BEGIN_SQL,
        begin_batch_sql: BEGIN_SQL,
        check_transaction_sql: "RELEASE lina",
        reset_session_sql: None,
        autocommit_query: None,
        durable_condition: None,
        durability_setting: Some(DurabilitySetting {
            name: "PRAGMA synchronous",
            // In DELETE mode the unlink of the journal is the commit, and only EXTRA syncs it.
            unsafe_value_query: "SELECT synchronous FROM pragma_synchronous, pragma_journal_mode \
                WHERE synchronous < CASE journal_mode WHEN 'memory' THEN 0 WHEN 'delete' THEN 3 ELSE 2 END",
            safe_value: "EXTRA",
            is_per_connection: true,
        }),
        in_memory_query: Some(
            "SELECT 1 FROM pragma_database_list WHERE name = 'main' AND file = ''",
        ),
        insert_ignore_prefix: "INSERT INTO",
        insert_ignore_suffix: " ON CONFLICT DO NOTHING",
        delete_from_inbox: "DELETE FROM lina_inbox",
        delete_from_outbox: "DELETE FROM lina_outbox NOT INDEXED",
        outbox_by_queue: "lina_outbox",
        notify_sql: None,
        max_poll_interval: Duration::from_millis(100),
        classify_database_error: |error| match get_primary_code(error) {
            // Busy, locked, and a schema change.
            Some(5 | 6 | 17) => ErrorClass::Conflict,
            // Read-only, an I/O error, corrupt, and full.
            Some(READ_ONLY_CODE | 10 | 11 | 13) => ErrorClass::Unavailable,
            _ => ErrorClass::Rejected,
        },
        is_read_only: |error| get_primary_code(error) == Some(READ_ONLY_CODE),
        is_missing_table: |error| is_generic_error(error, "no such table"),
        is_schema_mismatch: |error| {
            let phrases = [
                "no such table",
                "no such column",
                "has no column named",
                "values were supplied",
                "ON CONFLICT clause does not match",
            ];
            phrases.iter().any(|phrase| is_generic_error(error, phrase))
        },
    };

    impl_execute_statement!();

    fn set_commit_guard(
        connection: &mut SqliteConnection,
        guard: CommitGuard,
    ) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(async move {
            let mut handle = connection.lock_handle().await?;
            match guard {
                CommitGuard::Enabled => handle.set_commit_hook(|| false),
                CommitGuard::Disabled => handle.remove_commit_hook(),
            }
            Ok(())
        })
    }
}

/// Returns true if `error` has the generic code and its message contains `phrase`. SQLite has no
/// specific codes for schema errors.
fn is_generic_error(error: &dyn DatabaseError, phrase: &str) -> bool {
    get_primary_code(error) == Some(GENERIC_ERROR_CODE) && error.message().contains(phrase)
}

fn get_primary_code(error: &dyn DatabaseError) -> Option<u32> {
    let extended_code: u32 = error.code()?.parse().ok()?;
    Some(extended_code & 0xFF)
}
