//! Detects an INSERT that omits a NOT NULL column on PostgreSQL.
//!
//! PostgreSQL reports a NOT NULL column that an INSERT omits exactly as it reports a NULL value.
//! The generic plan distinguishes them: it has the constant NULL for an omitted column.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use serde_json::Value;
use sqlx::error::DatabaseError;
use sqlx::postgres::PgDatabaseError;
use sqlx::{AssertSqlSafe, Executor, PgConnection, Postgres, Row};

use super::ErrorClass;
use super::driver::Driver;
use crate::once::insert_omits_column;

const NOT_NULL_VIOLATION: &str = "23502";

/// Returns an EXECUTE command for each INSERT that the session has prepared, except Lina's own.
const LIST_INSERTS: &str = r"
    SELECT format('EXECUTE %I', name) || coalesce(
        '(' || (SELECT string_agg('NULL', ',') FROM unnest(parameter_types)) || ')', '')
    FROM pg_prepared_statements
    WHERE statement ~* '\minsert\s+into\M' AND statement !~ '^(INSERT INTO lina_|/\* lina )'";

/// Returns the position of column `$3` in table `$1.$2` and in its partition ancestors. Returns no
/// row if a default or a trigger can compute the column from the message.
const LIST_POSITIONS: &str = "
    WITH violated AS (
        SELECT pg_class.oid FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
        WHERE nspname::text = $1 AND relname::text = $2)
    SELECT nspname::text, relname::text, attnum
    FROM violated, pg_attribute
        JOIN pg_class ON pg_class.oid = attrelid
        JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE attname::text = $3 AND NOT atthasdef
        AND (attrelid = violated.oid
            OR attrelid IN (SELECT relid FROM pg_partition_ancestors(violated.oid)))
        AND NOT EXISTS (
            SELECT FROM pg_trigger JOIN pg_proc ON pg_proc.oid = tgfoid
            WHERE tgrelid = violated.oid AND NOT tgisinternal
                AND strpos(lower(replace(prosrc, '\"', '')), lower('new.' || $3)) > 0)";

/// The schema, table and name of each column whose latest violation was caused by an omission.
static OMITTED_COLUMNS: Mutex<BTreeSet<[Option<String>; 3]>> = Mutex::new(BTreeSet::new());

struct ColumnPosition {
    schema: String,
    table: String,
    /// Starts at 1.
    column_number: i16,
}

/// Returns true if `error` is a NOT NULL violation on a column that a trigger, a function or one of
/// the session's prepared statements omits. `connection` must be outside a transaction.
pub(super) async fn is_column_omitted(
    connection: &mut PgConnection,
    error: &dyn DatabaseError,
) -> sqlx::Result<bool> {
    let Some(error) = error.try_downcast_ref::<PgDatabaseError>() else { return Ok(false) };
    if error.code() != NOT_NULL_VIOLATION {
        return Ok(false);
    }

    let is_omitted = is_omitted_under_current_schema(connection, error).await?;
    let column =
        [error.schema(), error.table(), error.column()].map(|name| name.map(str::to_owned));
    Ok(record_diagnosis(column, is_omitted))
}

/// Returns true if `column` is omitted now, or was at its previous violation. A migration can add a
/// default between a violation and its diagnosis, so the message then gets one more try.
fn record_diagnosis(column: [Option<String>; 3], is_omitted: bool) -> bool {
    let mut omitted_columns = OMITTED_COLUMNS.lock();
    if is_omitted {
        omitted_columns.insert(column);
        return true;
    }
    omitted_columns.remove(&column)
}

async fn is_omitted_under_current_schema(
    connection: &mut PgConnection,
    error: &PgDatabaseError,
) -> sqlx::Result<bool> {
    let query = sqlx::query_as(LIST_POSITIONS).bind(error.schema()).bind(error.table());
    let rows = query.bind(error.column()).fetch_all(&mut *connection).await?;
    let positions: Vec<_> = rows
        .into_iter()
        .map(|(schema, table, column_number)| ColumnPosition { schema, table, column_number })
        .collect();
    if positions.is_empty() {
        return Ok(false);
    }

    // The context of an error in a function starts with the innermost statement, in double quotes.
    if let Some((_, inner_sql)) = error.r#where().and_then(|context| context.split_once('"'))
        && let Some(column) = error.column()
        && positions.iter().any(|position| insert_omits_column(inner_sql, &position.table, column))
    {
        return Ok(true);
    }

    for insert in connection.fetch_all(LIST_INSERTS).await? {
        let explain = format!(
            "SET LOCAL plan_cache_mode = force_generic_plan; EXPLAIN (VERBOSE, FORMAT JSON) {}",
            insert.try_get::<&str, _>(0)?
        );
        let rows = match connection.fetch_all(AssertSqlSafe(explain)).await {
            Ok(rows) => rows,
            // A cached statement can refer to an object that has been dropped.
            Err(error) if Postgres::DIALECT.classify_error(&error) == ErrorClass::Rejected => {
                continue;
            }
            Err(error) => return Err(error),
        };
        for row in rows {
            let plans: Value = serde_json::from_str(row.try_get_unchecked(0)?).unwrap_or_default();
            if inserts_constant_null(&plans[0]["Plan"], &positions) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Returns true if the plan `node` or a descendant inserts a constant NULL at one of `positions`.
fn inserts_constant_null(node: &Value, positions: &[ColumnPosition]) -> bool {
    let children = node["Plans"].as_array().map_or(&[][..], Vec::as_slice);
    let source = children
        .iter()
        .find(|child| matches!(child["Parent Relationship"].as_str(), Some("Outer" | "Member")));
    let position = positions.iter().find(|position| {
        node["Schema"] == position.schema && node["Relation Name"] == position.table
    });

    if node["Operation"] == "Insert"
        && let (Some(source), Some(position)) = (source, position)
        && let Ok(index) = usize::try_from(position.column_number - 1)
        && let Some(expression) = source["Output"][index].as_str()
        && expression.trim_start_matches('(').starts_with("NULL::")
    {
        return true;
    }
    children.iter().any(|child| inserts_constant_null(child, positions))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn first_violation_after_omission_is_repaired_gets_one_more_try() {
        let column = ["public", "orders", "added"].map(|name| Some(name.to_owned()));
        assert!(!record_diagnosis(column.clone(), false));
        assert!(record_diagnosis(column.clone(), true));
        assert!(record_diagnosis(column.clone(), false));
        assert!(!record_diagnosis(column, false));
    }
}
