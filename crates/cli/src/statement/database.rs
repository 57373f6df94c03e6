//! The `SinkDatabase` trait, and its implementations for MySQL and SQLite.

use std::sync::Arc;

use lina::once::Database;
use sqlx::{Connection, Executor, MySql, SqlStr, Sqlite, Statement as _};

use super::Description;
use super::field::Value;
use super::parameter::{Parameter, ParameterKind};

/// A database that a sink can write to.
pub trait SinkDatabase: Database {
    /// Determines the parameters of `sql`. Returns `previous` if it is still valid.
    fn describe_statement(
        connection: &mut Self::Connection,
        sql: SqlStr,
        previous: Option<Arc<Description>>,
    ) -> impl Future<Output = sqlx::Result<Arc<Description>>> + Send;

    /// Detects the errors that `describe_statement` does not, without changing any data.
    fn validate_statement(
        _: &mut Self::Connection,
        _: &Description,
    ) -> impl Future<Output = sqlx::Result<()>> + Send {
        std::future::ready(Ok(()))
    }

    fn execute_bound_statement<'a>(
        connection: &'a mut Self::Connection,
        sql: SqlStr,
        parameters: Vec<Parameter<'a>>,
    ) -> impl Future<Output = sqlx::Result<()>> + Send + 'a;
}

/// Implements [`SinkDatabase::execute_bound_statement`], which is the same for every database.
macro_rules! impl_execute_bound_statement {
    () => {
        async fn execute_bound_statement<'a>(
            connection: &'a mut Self::Connection,
            sql: SqlStr,
            parameters: Vec<Parameter<'a>>,
        ) -> sqlx::Result<()> {
            use ParameterKind::{Bytes, Dynamic, TextWithNumericBool};

            let mut query = sqlx::query::<Self>(sql);
            for Parameter { value, kind } in parameters {
                query = match (value, kind) {
                    (Value::Null, Bytes) => query.bind(None::<&[u8]>),
                    (Value::Null, _) => query.bind(None::<&str>),
                    (Value::Bytes(bytes), Bytes | TextWithNumericBool | Dynamic) => {
                        query.bind(bytes)
                    }
                    (Value::Bytes(bytes), _) => query.bind(
                        str::from_utf8(bytes).map_err(|error| sqlx::Error::Encode(error.into()))?,
                    ),
                    (Value::Text(text) | Value::Json(text), Bytes) => query.bind(text.as_bytes()),
                    (Value::Json(json), TextWithNumericBool) if json == "true" => query.bind("1"),
                    (Value::Json(json), TextWithNumericBool) if json == "false" => query.bind("0"),
                    (Value::Json(json), Dynamic) => {
                        match (json.parse::<i64>(), json.parse::<bool>()) {
                            (Ok(number), _) => query.bind(number),
                            (_, Ok(boolean)) => query.bind(boolean),
                            _ => query.bind(&*json),
                        }
                    }
                    (Value::Text(text) | Value::Json(text), _) => query.bind(&*text),
                };
            }
            connection.execute(query).await.map(drop)
        }
    };
}
pub(super) use impl_execute_bound_statement;

/// Implements [`SinkDatabase::describe_statement`] for a database that converts each value to its
/// column's current type at execution time. Such a description never becomes invalid.
macro_rules! impl_describe_untyped_statement {
    ($kind:expr) => {
        async fn describe_statement(
            connection: &mut Self::Connection,
            sql: SqlStr,
            previous: Option<Arc<Description>>,
        ) -> sqlx::Result<Arc<Description>> {
            if let Some(previous) = previous {
                return Ok(previous);
            }
            let prepared = connection.prepare(sql.clone()).await?;
            let parameter_count = prepared
                .parameters()
                .map_or(0, |types_or_count| types_or_count.either(<[_]>::len, |count| count));
            let parameter_kinds = vec![$kind; parameter_count];
            Ok(Arc::new(Description { sql, parameter_kinds, type_oids: Vec::new() }))
        }
    };
}

impl SinkDatabase for MySql {
    impl_describe_untyped_statement!(ParameterKind::TextWithNumericBool);
    impl_execute_bound_statement!();
}

impl SinkDatabase for Sqlite {
    impl_describe_untyped_statement!(ParameterKind::Dynamic);
    impl_execute_bound_statement!();

    /// sqlx rejects a named placeholder only when it binds, so this executes the statement and
    /// rolls it back.
    async fn validate_statement(
        connection: &mut Self::Connection,
        description: &Description,
    ) -> sqlx::Result<()> {
        let mut transaction = connection.begin().await?;
        let parameters = description.create_null_parameters();
        let result =
            Self::execute_bound_statement(&mut transaction, description.sql.clone(), parameters)
                .await;
        if let Err(sqlx::Error::Protocol(cause)) = result {
            let text = format!("expected placeholders of the form ?; {cause}");
            return Err(sqlx::Error::InvalidArgument(text));
        }
        transaction.rollback().await
    }
}
