//! Checks a database's format version, and creates its missing tables.
//!
//! # Adding a table
//!
//! Append a `CREATE TABLE IF NOT EXISTS` statement to `schema.sql`, and a `CREATE INDEX IF NOT EXISTS`
//! for each index. The script runs whenever a connection is opened, so existing databases gain the
//! table. For an object that exists, such a statement only reads the schema and takes no write lock.
//!
//! During a rolling upgrade, older releases use and reopen the same database. They check only
//! `application_id` and `user_version`, and ignore tables that they do not know. Therefore:
//!
//! - Do not increase [`FORMAT_VERSION`] for an addition. Every older release would reject the database.
//! - Do not change a released table, or add a constraint, trigger or foreign key that involves it.
//!   Older releases insert rows without naming the columns, so even a new column breaks them.
//! - Use no other kind of statement in `schema.sql`. It would run on every open.
//! - Expect missing and stale rows in a new table, because older releases do not maintain it.

#[cfg(test)]
mod tests;

use lina_core::{Error, ErrorKind};
use rusqlite::{Connection, TransactionBehavior};

use super::error::DbResult;

pub(super) const TABLE_DEFINITIONS: &str = include_str!("schema.sql");

/// The database's `user_version`. It changes only if older releases must not use the database.
const FORMAT_VERSION: i64 = 1;
const APPLICATION_ID: i64 = u32::from_be_bytes(*b"LINA") as i64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SchemaState {
    Uninitialized,
    Initialized,
}

/// Fails if the database belongs to another application or has a newer format. It writes nothing.
pub(super) fn check_format(connection: &Connection) -> DbResult<SchemaState> {
    let read_pragma = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i64>(0));
    let application_id = read_pragma("application_id")?;
    let format_version = read_pragma("user_version")?;
    let is_empty = read_pragma("schema_version")? == 0
        || (application_id == 0 && format_version == 0 && read_pragma("page_count")? == 1);

    if !is_empty && application_id != APPLICATION_ID {
        let cause = format_args!(
            "the database belongs to another application: its application_id is {application_id}, \
             expected {APPLICATION_ID}"
        );
        return Err(Error::new(ErrorKind::Refused, cause).into());
    }
    if format_version > FORMAT_VERSION {
        let cause = format_args!(
            "the database has format {format_version}, and this release reads up to format \
             {FORMAT_VERSION}: upgrade Lina"
        );
        return Err(Error::new(ErrorKind::NewerFormat, cause).into());
    }

    Ok(if format_version == 0 { SchemaState::Uninitialized } else { SchemaState::Initialized })
}

/// Creates the tables and indexes in `definitions` that do not exist, and sets the format version of
/// an uninitialized database.
pub(super) fn create_missing_tables(
    connection: &mut Connection,
    state: SchemaState,
    definitions: &str,
) -> DbResult<()> {
    match state {
        SchemaState::Uninitialized => {
            let tx = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            tx.execute_batch(definitions)?;
            tx.pragma_update(None, "application_id", APPLICATION_ID)?;
            tx.pragma_update(None, "user_version", FORMAT_VERSION)?;
            tx.commit()?;
        }
        // Each statement commits separately, and the next open completes an interrupted script. An
        // immediate transaction would always take the write lock, and a deferred one would fail
        // without waiting if another process held that lock.
        SchemaState::Initialized => connection.execute_batch(definitions)?,
    }
    Ok(())
}
