//! Classifies the errors that a message's values can cause. `once` classifies the others.

use lina::Failure;
use lina::once::insert_omits_column;
use sqlx::error::{DatabaseError, ErrorKind};
use sqlx::mysql::MySqlDatabaseError;
use sqlx::postgres::PgDatabaseError;

const MYSQL_DATA_TRUNCATED: u16 = 1265;

/// Returns the database's error message, followed by PostgreSQL's detail field if it is present.
pub fn format_sql_error(error: &sqlx::Error) -> String {
    let Some(error) = error.as_database_error() else { return error.to_string() };
    match error.try_downcast_ref().and_then(PgDatabaseError::detail) {
        Some(detail) => format!("{}: {detail}", error.message()),
        None => error.message().into(),
    }
}

/// Maps an `error` from executing `sql` to a retryable, permanent or unavailable failure.
pub fn create_failure(error: &sqlx::Error, sql: &str) -> Failure {
    let reason = format_sql_error(error);
    let Some(cause) = error.as_database_error() else { return Failure::retry(reason) };
    match cause.kind() {
        ErrorKind::NotNullViolation if is_column_omitted(cause, sql) => {
            Failure::unavailable(reason)
        }
        // The referenced row may be inserted before the next attempt.
        ErrorKind::ForeignKeyViolation => Failure::retry(reason),
        ErrorKind::Other if !is_invalid_value(cause) => Failure::retry(reason),
        _ => Failure::permanent(reason),
    }
}

/// Returns true if `error` can mean that the database did not accept a value as JSON.
pub fn is_json_rejection(error: &sqlx::Error) -> bool {
    error.as_database_error().is_some_and(|cause| match cause.kind() {
        ErrorKind::CheckViolation => true,
        // SQLite has no specific code for malformed JSON, so the message is the only indication.
        ErrorKind::Other => is_invalid_value(cause) || cause.message().contains("JSON"),
        _ => false,
    })
}

fn is_invalid_value(error: &dyn DatabaseError) -> bool {
    let code = error.code().unwrap_or_default();
    // SQLite's codes are numbers, and shorter than an SQLSTATE.
    let is_data_or_constraint_class =
        code.len() == 5 && (code.starts_with("22") || code.starts_with("23"));
    let mysql_number = error.try_downcast_ref().map(MySqlDatabaseError::number);
    is_data_or_constraint_class || mysql_number == Some(MYSQL_DATA_TRUNCATED)
}

/// Returns true if SQLite's NOT NULL `error` is about a column that `sql` does not set. SQLite
/// reports the column only in the message. On other databases `once` detects this case; on SQLite
/// it cannot, because it has no access to `sql`.
fn is_column_omitted(error: &dyn DatabaseError, sql: &str) -> bool {
    let qualified_name = error.message().strip_prefix("NOT NULL constraint failed: ");
    qualified_name
        .and_then(|name| name.split_once('.'))
        .is_some_and(|(table, column)| insert_omits_column(sql, table, column))
}
