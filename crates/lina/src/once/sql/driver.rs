//! The operations that need a database's own sqlx types.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use sqlx::Pool;
use sqlx::error::DatabaseError;
use tokio::sync::Notify;

use super::{Dialect, QueryResult, Statement};

/// The internal part of [`Database`](super::Database).
///
/// This trait and the types in its signatures are `pub` only because a public trait requires them.
/// Other crates cannot name them, which seals `Database`.
pub trait Driver: sqlx::Database {
    const DIALECT: &'static Dialect;

    /// Executes `statement` and collects all its rows.
    fn execute_statement<'a>(
        connection: &'a mut Self::Connection,
        statement: Statement<'a>,
    ) -> BoxFuture<'a, sqlx::Result<QueryResult>>;

    /// Blocks or allows commits on the connection.
    ///
    /// An error that a handler ignores can end the transaction. Without the guard, each later
    /// statement of the handler would then commit in autocommit mode.
    fn set_commit_guard(
        _: &mut Self::Connection,
        _: CommitGuard,
    ) -> BoxFuture<'_, sqlx::Result<()>> {
        std::future::ready(Ok(())).boxed()
    }

    /// Returns true if the error is a NOT NULL violation on a column that the failed statement
    /// omits, where [`Dialect::is_schema_mismatch`] cannot detect that. Call it after the rollback.
    fn is_column_omitted<'a>(
        _: &'a mut Self::Connection,
        _: &'a dyn DatabaseError,
    ) -> BoxFuture<'a, sqlx::Result<bool>> {
        std::future::ready(Ok(false)).boxed()
    }

    /// Notifies the `Notify` for each committed [`Dialect::notify_sql`], until the connection is
    /// lost. Never completes if the database has no notifications.
    fn forward_notifications<'a>(
        _: &'a Pool<Self>,
        _: &'a Notify,
    ) -> BoxFuture<'a, sqlx::Result<()>> {
        std::future::pending().boxed()
    }
}

/// Whether commits on a connection fail.
#[derive(Clone, Copy, Debug)]
pub enum CommitGuard {
    Enabled,
    Disabled,
}

/// Implements [`Driver::execute_statement`], which has the same code but different types for each
/// database. The arguments are the list variants of `Param` that the database binds as arrays.
macro_rules! impl_execute_statement {
    ($($list_variant:ident),*) => {
        fn execute_statement<'a>(
            connection: &'a mut Self::Connection,
            statement: Statement<'a>,
        ) -> BoxFuture<'a, sqlx::Result<QueryResult>> {
            use futures_util::TryStreamExt;
            use sqlx::{Executor, Row as _};

            let (sql, params, is_cached) = statement.into_parts();
            let mut stream = if params.is_empty() {
                connection.fetch_many(sqlx::raw_sql(sql))
            } else {
                let mut query = sqlx::query::<Self>(sql).persistent(is_cached);
                for param in params {
                    query = match param {
                        super::Param::Number(number) => query.bind(number),
                        super::Param::Text(text) => query.bind(text),
                        super::Param::Bytes(bytes) => query.bind(bytes),
                        $(super::Param::$list_variant(list) => query.bind(list),)*
                        // Without arrays, `Statement` has expanded each list into single values.
                        #[allow(unreachable_patterns)]
                        _ => query,
                    };
                }
                connection.fetch_many(query)
            };

            Box::pin(async move {
                let mut result = QueryResult::default();
                while let Some(item) = stream.try_next().await? {
                    match item {
                        sqlx::Either::Left(summary) => {
                            result.rows_affected += summary.rows_affected();
                        }
                        sqlx::Either::Right(row) => result.rows.push(super::Row {
                            number: row.try_get_unchecked::<Option<i64>, _>(0)?.unwrap_or(0),
                            bytes: if row.len() > 1 { row.try_get_unchecked(1)? } else { None },
                        }),
                    }
                }
                Ok(result)
            })
        }
    };
}
pub(super) use impl_execute_statement;
