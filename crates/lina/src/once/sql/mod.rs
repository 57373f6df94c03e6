//! Everything that differs between the databases, and the execution of Lina's own statements.

mod dialect;
mod driver;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod omitted_column;
#[cfg(feature = "postgres")]
mod postgres;
mod session;
#[cfg(feature = "sqlite")]
mod sqlite;
mod statement;

pub(crate) use dialect::{Dialect, ErrorClass};
use lina_core::ErrorKind;
pub(crate) use session::{PooledSession, Session, SessionPool, TransactionKind, with_timeout};
pub(crate) use statement::{Param, QueryResult, Row, Statement};

/// A database that `once` and the outbox support: sqlx's `Postgres`, `MySql` or `Sqlite`.
///
/// This trait is sealed, so other crates cannot implement it.
pub trait Database: driver::Driver {
    /// The SQL script that creates Lina's tables, for use in your own migrations.
    ///
    /// The script is idempotent. A later release may add tables, so run it again after an upgrade
    /// if [`Store::create_tables`](super::Store::create_tables) is off.
    const TABLES: &'static str;
}

/// Returns the kind that Lina assigns to `error`.
///
/// The kind is [`ErrorKind::Unreachable`] if a retry can succeed, as after a lost connection or a
/// deadlock. Otherwise it is [`ErrorKind::Database`]. Use it to build the error of a
/// [`startup_check`](super::Once::startup_check).
pub fn classify_error<DB: Database>(error: &sqlx::Error) -> ErrorKind {
    DB::DIALECT.get_error_kind(error)
}

/// Returns true if `error` means that the statement does not match the schema or the permissions.
///
/// A missing table or column is an example. Such a statement fails for all values, so a `once`
/// consumer pauses and does not count the attempt.
pub fn is_schema_mismatch<DB: Database>(error: &sqlx::Error) -> bool {
    error.as_database_error().is_some_and(DB::DIALECT.is_schema_mismatch)
}
