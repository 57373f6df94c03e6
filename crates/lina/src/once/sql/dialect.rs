//! The SQL fragments and the error classification of one database.

use std::time::Duration;

use lina_core::{Error, ErrorKind};
use sqlx::error::DatabaseError;

#[derive(Debug)]
pub struct Dialect {
    /// Whether placeholders have the form `$1`, and a list is bound as one array.
    pub(crate) has_arrays: bool,
    /// Whether the database is a file with one writer at a time, as opposed to a server.
    pub(crate) is_embedded: bool,
    /// Precedes the statements that create tables, so that only one replica runs them at a time.
    pub(crate) schema_lock_sql: &'static str,
    /// Begins the transaction of a single message.
    pub(crate) begin_sql: &'static str,
    /// Begins the transaction of several messages.
    pub(crate) begin_batch_sql: &'static str,
    /// Fails if the transaction that Lina began has been aborted.
    pub(crate) check_transaction_sql: &'static str,
    /// Restores the connection settings that `begin_sql` changes.
    pub(crate) reset_session_sql: Option<&'static str>,
    /// Returns 0 if autocommit is off.
    pub(crate) autocommit_query: Option<&'static str>,
    /// An always-true condition that makes the commit of its transaction synchronous.
    pub(crate) durable_condition: Option<&'static str>,
    pub(crate) durability_setting: Option<DurabilitySetting>,
    /// Returns a row if closing the connections would delete the database.
    pub(crate) in_memory_query: Option<&'static str>,
    /// The start of an INSERT that skips the rows whose keys exist.
    pub(crate) insert_ignore_prefix: &'static str,
    /// The end of that INSERT.
    pub(crate) insert_ignore_suffix: &'static str,
    /// The start of a DELETE by primary key that does not scan rows locked by other transactions.
    pub(crate) delete_from_inbox: &'static str,
    /// Like `delete_from_inbox`, for `lina_outbox`.
    pub(crate) delete_from_outbox: &'static str,
    /// The table reference for reading `lina_outbox` by target and queue, with any index hint.
    pub(crate) outbox_by_queue: &'static str,
    /// Wakes the relays of all processes when the transaction commits.
    pub(crate) notify_sql: Option<&'static str>,
    /// The maximum interval between two polls of an idle relay.
    pub(crate) max_poll_interval: Duration,
    pub(crate) classify_database_error: fn(&dyn DatabaseError) -> ErrorClass,
    /// Whether the error means that the session cannot write.
    pub(crate) is_read_only: fn(&dyn DatabaseError) -> bool,
    /// Whether the error means that a table does not exist.
    pub(crate) is_missing_table: fn(&dyn DatabaseError) -> bool,
    /// Whether the statement does not match the schema or the permissions, whatever its values.
    pub(crate) is_schema_mismatch: fn(&dyn DatabaseError) -> bool,
}

/// A setting that can make commits asynchronous, and that cannot be changed inside a transaction.
#[derive(Debug)]
pub(crate) struct DurabilitySetting {
    pub(crate) name: &'static str,
    /// Returns the setting's value if a power failure can undo a commit, and otherwise no row.
    pub(crate) unsafe_value_query: &'static str,
    pub(crate) safe_value: &'static str,
    /// Whether `NAME = VALUE` sets it for one connection.
    pub(crate) is_per_connection: bool,
}

/// The cause of a failed statement, which determines whether a retry can succeed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ErrorClass {
    /// The statement conflicted with another transaction. An immediate retry can succeed.
    Conflict,
    /// The database is unreachable, full or read-only, so the statement is not the cause.
    Unavailable,
    /// The database rejected this statement or its values.
    Rejected,
}

impl Dialect {
    pub(crate) fn classify_error(&self, error: &sqlx::Error) -> ErrorClass {
        use sqlx::Error::{Io, PoolTimedOut, Protocol, WorkerCrashed};
        match error {
            sqlx::Error::Database(error) => (self.classify_database_error)(&**error),
            Io(_) | PoolTimedOut | Protocol(_) | WorkerCrashed => ErrorClass::Unavailable,
            _ => ErrorClass::Rejected,
        }
    }

    pub(super) fn get_error_kind(&self, error: &sqlx::Error) -> ErrorKind {
        match self.classify_error(error) {
            ErrorClass::Rejected => ErrorKind::Database,
            ErrorClass::Conflict | ErrorClass::Unavailable => ErrorKind::Unreachable,
        }
    }

    /// Converts an sqlx error to a Lina error.
    pub(crate) fn convert_error(&self, error: &sqlx::Error) -> Error {
        let kind = self.get_error_kind(error);
        match error {
            sqlx::Error::Database(error) => {
                Error::new(kind, format_args!("database error: {}", error.message()))
            }
            sqlx::Error::PoolTimedOut => {
                Error::new(kind, "the database is down, or its pool has no free connection")
            }
            _ => Error::new(kind, error),
        }
    }
}
