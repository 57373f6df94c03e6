//! Implements `SinkDatabase` for PostgreSQL, which infers the types of a statement's parameters.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use lina::once::is_schema_mismatch;
use sqlx::postgres::{PgTypeInfo, PgTypeKind};
use sqlx::{Executor, PgConnection, Postgres, SqlStr, Statement as _, TypeInfo};

use super::database::impl_execute_bound_statement;
use super::{Description, Parameter, ParameterKind, SinkDatabase, Value, casts, create_shared_sql};

impl SinkDatabase for Postgres {
    /// The server parses `sql` again on each call. Inside a transaction, that locks the tables
    /// and views in `sql`, so their column types cannot change until the transaction ends.
    async fn describe_statement(
        connection: &mut PgConnection,
        sql: SqlStr,
        previous: Option<Arc<Description>>,
    ) -> sqlx::Result<Arc<Description>> {
        // A unique comment bypasses the statement cache of sqlx, which is keyed by the SQL text.
        // `once` ignores statements with this comment when it searches `pg_prepared_statements`.
        static PARSE_COUNT: AtomicU64 = AtomicU64::new(0);
        let unique_sql =
            format!("/* lina {} */ {}", PARSE_COUNT.fetch_add(1, Relaxed), sql.as_str());
        let prepared = connection.prepare(create_shared_sql(&unique_sql)).await?;
        let types = prepared
            .parameters()
            .and_then(|types_or_count| types_or_count.left())
            .unwrap_or_default();
        let types: Vec<_> = types.iter().map(get_base_type).collect();
        let type_oids: Vec<_> = types.iter().map(|info| info.oid()).collect();
        if let Some(previous) = previous.filter(|previous| previous.type_oids == type_oids) {
            return Ok(previous);
        }

        let mut type_names = Vec::new();
        for oid in &type_oids {
            // The modifier -1 omits the length, because a cast with a length truncates the value.
            let query = sqlx::query_scalar::<_, String>("SELECT format_type($1, -1)").bind(oid);
            type_names.push(query.fetch_one(&mut *connection).await?);
        }
        let parameter_kinds: Vec<_> = types.into_iter().map(choose_parameter_kind).collect();
        let cast_names: Vec<_> = std::iter::zip(&type_names, &parameter_kinds)
            .map(|(name, kind)| (*kind != ParameterKind::Bytes).then_some(name.as_str()))
            .collect();
        let sql = create_shared_sql(&casts::insert_casts(sql.as_str(), &cast_names));
        Ok(Arc::new(Description { sql, parameter_kinds, type_oids }))
    }

    async fn validate_statement(
        connection: &mut PgConnection,
        description: &Description,
    ) -> sqlx::Result<()> {
        connection.prepare(description.sql.clone()).await?;
        // EXPLAIN detects more errors than preparing does. It also fails for some valid statements,
        // so only schema mismatches are reported.
        let explain_sql = create_shared_sql(&format!("EXPLAIN {}", description.sql.as_str()));
        match Self::execute_bound_statement(
            connection,
            explain_sql,
            description.create_null_parameters(),
        )
        .await
        {
            Err(error) if is_schema_mismatch::<Self>(&error) => Err(error),
            _ => Ok(()),
        }
    }

    impl_execute_bound_statement!();
}

/// Resolves a domain to its base type. A cast to the domain would truncate a value to its length.
fn get_base_type(mut info: &PgTypeInfo) -> &PgTypeInfo {
    while let PgTypeKind::Domain(base) = info.kind() {
        info = base;
    }
    info
}

fn choose_parameter_kind(info: &PgTypeInfo) -> ParameterKind {
    let info = get_base_type(info);
    if let PgTypeKind::Array(element) = info.kind() {
        return ParameterKind::Array(match choose_parameter_kind(element) {
            ParameterKind::Json => &ParameterKind::Json,
            ParameterKind::Bytes => &ParameterKind::Bytes,
            ParameterKind::Integer => &ParameterKind::Integer,
            _ => &ParameterKind::Text,
        });
    }
    match info.name() {
        "JSON" | "JSONB" => ParameterKind::Json,
        "BYTEA" => ParameterKind::Bytes,
        "INT2" | "INT4" | "INT8" => ParameterKind::Integer,
        _ => ParameterKind::Text,
    }
}
