//! Creates Lina's tables and checks their version.
//!
//! The script [`Database::TABLES`] of each dialect, in `sql/*.sql`, is an ordered list of table
//! definitions followed by the INSERT of the version. `lina tables` prints that script. At start-up
//! Lina runs the whole script on a new database. On an existing database it runs the definition of
//! each missing table. With [`Store::create_tables`](super::Store::create_tables) off, it only
//! checks the version.
//!
//! # Adding a table
//!
//! Released replicas fail to start unless `lina_version` is 1, and they must be able to restart
//! during a rolling upgrade. Schema changes are therefore additive, and never raise the version:
//!
//! - Add the definition to each dialect's script, after the existing definitions and before the
//!   INSERT. It starts with `CREATE TABLE IF NOT EXISTS`, and includes the `CREATE INDEX IF NOT
//!   EXISTS` statements that follow it. Replicas that start together may all run it.
//! - Never change a released definition, because an existing table is not altered. Store new data
//!   in a new table, which released replicas ignore.
//! - Use the new table only in the feature that needs it. If Lina may not create the table, it is
//!   missing until the user runs the script, and all other features must work without it.

use lina_core::{Error, ErrorKind, Result};

use super::Database;
use super::sql::{Dialect, ErrorClass, PooledSession, Session, Statement, TransactionKind};

/// Raising it makes all released replicas fail at start-up.
const SCHEMA_VERSION: i64 = 1;
const DEFINITION_PREFIX: &str = "CREATE TABLE IF NOT EXISTS ";

/// The statements that create one table and its indexes.
struct TableDefinition<'a> {
    name: &'a str,
    sql: String,
}

/// Creates the tables of `script` that do not exist. Changes nothing if the version is newer.
pub(super) async fn create_missing_tables<DB: Database>(
    session: &mut PooledSession<DB>,
    script: &str,
) -> Result<()> {
    let dialect = DB::DIALECT;
    let version = read_version(dialect, session).await;
    let is_new_database = match &version {
        Ok(version) => *version == 0,
        Err(error) => dialect.classify_error(error) == ErrorClass::Rejected,
    };
    if is_new_database {
        session.execute(build_locked_statement(dialect, script)).await.map_err(|error| {
            dialect.convert_error(&error).context("cannot create Lina's tables (see `lina tables`)")
        })?;
        return check_version(dialect, session).await;
    }

    validate_version(dialect, version)?;
    for table in parse_definitions(script) {
        let Err(error) = create_table_if_missing(session, &table).await else { continue };
        let context = format!("cannot create the table {} (see `lina tables`)", table.name);
        let converted_error = dialect.convert_error(&error).context(context);
        if dialect.classify_error(&error) != ErrorClass::Rejected {
            return Err(converted_error);
        }
        // A role without the CREATE privilege must still be able to start after an upgrade.
        tracing::warn!("{converted_error}");
    }
    Ok(())
}

/// Fails unless `lina_version` contains `SCHEMA_VERSION`.
pub(super) async fn check_version(
    dialect: &'static Dialect,
    session: &mut dyn Session,
) -> Result<()> {
    validate_version(dialect, read_version(dialect, session).await)
}

/// Returns 0 if `lina_version` is empty.
async fn read_version(dialect: &'static Dialect, session: &mut dyn Session) -> sqlx::Result<i64> {
    let select = dialect.build_statement("SELECT max(version) FROM lina_version");
    Ok(session.execute(select).await?.first_number().unwrap_or(0))
}

fn validate_version(dialect: &Dialect, version: sqlx::Result<i64>) -> Result<()> {
    match version {
        Ok(SCHEMA_VERSION) => Ok(()),
        Ok(0) => Err(Error::new(
            ErrorKind::Database,
            format_args!("the table lina_version is empty: expected version {SCHEMA_VERSION}"),
        )),
        Ok(version) => Err(Error::new(
            ErrorKind::NewerFormat,
            format_args!(
                "unsupported version {version} in lina_version: expected {SCHEMA_VERSION}"
            ),
        )),
        Err(error) => Err(dialect.convert_error(&error).context("cannot read Lina's tables")),
    }
}

fn parse_definitions(script: &str) -> Vec<TableDefinition<'_>> {
    let definitions = script.split_once("\nINSERT ").map_or(script, |(before, _)| before);
    definitions
        .split(DEFINITION_PREFIX)
        .skip(1)
        .map(|text| TableDefinition {
            name: text.split([' ', '(']).next().unwrap_or(text),
            sql: format!("{DEFINITION_PREFIX}{}", text.trim_end()),
        })
        .collect()
}

async fn create_table_if_missing<DB: Database>(
    session: &mut PooledSession<DB>,
    table: &TableDefinition<'_>,
) -> sqlx::Result<()> {
    // DDL requires privileges and locks even with IF NOT EXISTS, so a query comes first.
    if !is_table_missing(DB::DIALECT, session, table.name).await? {
        return Ok(());
    }

    // The transaction prevents a crash from leaving the table without its indexes. MySQL commits
    // after each DDL statement, so its indexes must be part of the CREATE TABLE statement.
    session.begin(TransactionKind::Single).await?;
    match session.execute(build_locked_statement(DB::DIALECT, &table.sql)).await {
        Ok(_) => session.commit().await,
        Err(error) => {
            session.roll_back().await?;
            Err(error)
        }
    }
}

async fn is_table_missing(
    dialect: &'static Dialect,
    session: &mut dyn Session,
    name: &str,
) -> sqlx::Result<bool> {
    let select = dialect.build_statement(&format!("SELECT 1 FROM {name} WHERE 1 = 0"));
    match session.execute(select).await {
        Ok(_) => Ok(false),
        Err(error) if error.as_database_error().is_some_and(dialect.is_missing_table) => Ok(true),
        // A role may have no privileges on the tables that its process does not use.
        Err(error) if dialect.classify_error(&error) == ErrorClass::Rejected => Ok(false),
        Err(error) => Err(error),
    }
}

/// Builds a statement that runs `sql` in only one replica at a time.
fn build_locked_statement<'a>(dialect: &'static Dialect, sql: &str) -> Statement<'a> {
    dialect.build_statement(&format!("{}{sql}", dialect.schema_lock_sql))
}

#[cfg(test)]
#[cfg(feature = "sqlite")]
mod tests;
