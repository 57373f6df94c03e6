//! Acquires connections from the user's pool, and restores their state before it releases them.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use sqlx::error::DatabaseError;
use sqlx::pool::PoolConnection;
use sqlx::{AssertSqlSafe, Pool, SqlSafeStr};
use sqlx_core::transaction::TransactionManager;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::driver::{CommitGuard, Driver};
use super::{QueryResult, Statement};
use crate::runtime::RuntimeHandle;

/// After this timeout the connection is closed, and the server completes the rollback by itself.
const ROLLBACK_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection with its database type erased.
pub(crate) trait Session: Send {
    fn execute<'a>(
        &'a mut self,
        statement: Statement<'a>,
    ) -> BoxFuture<'a, sqlx::Result<QueryResult>>;
}

/// Awaits `operation`, and returns an I/O error if it does not complete within `timeout`.
pub(crate) async fn with_timeout<T>(
    timeout: Duration,
    operation: impl Future<Output = sqlx::Result<T>>,
) -> sqlx::Result<T> {
    tokio::time::timeout(timeout, operation).await.unwrap_or_else(|_| {
        let message = format!("the database did not respond within {timeout:?}");
        Err(std::io::Error::new(std::io::ErrorKind::TimedOut, message).into())
    })
}

/// The user's pool, with the settings for Lina's sessions on it.
pub(crate) struct SessionPool<DB: Driver> {
    pub(crate) pool: Pool<DB>,
    pub(crate) timeout: Duration,
    pub(crate) runtime: RuntimeHandle,
    /// Locked by each session of an embedded database. SQLite's own lock is not fair, so a busy
    /// consumer would starve the other consumers and the relay.
    pub(crate) writer_mutex: Arc<Mutex<()>>,
    /// The pool's value of [`Dialect::durability_setting`](super::Dialect::durability_setting), if
    /// transactions must override it.
    pub(crate) overridden_durability: Option<i64>,
}

impl<DB: Driver> SessionPool<DB> {
    pub(crate) async fn acquire(&self) -> sqlx::Result<PooledSession<DB>> {
        let writer_guard = if DB::DIALECT.is_embedded {
            Some(self.writer_mutex.clone().lock_owned().await)
        } else {
            None
        };
        let connection = self.pool.acquire().await?;

        Ok(PooledSession {
            pooled: Some(PooledConnection { connection, _writer_guard: writer_guard }),
            timeout: self.timeout,
            runtime: self.runtime,
            is_clean: true,
            is_read_only: false,
            pool: self.pool.clone(),
            overridden_durability: self.overridden_durability,
        })
    }
}

struct PooledConnection<DB: Driver> {
    connection: PoolConnection<DB>,
    _writer_guard: Option<OwnedMutexGuard<()>>,
}

/// Selects the lock timeout of a transaction on PostgreSQL, where a batch has a shorter one.
#[derive(Clone, Copy)]
pub(crate) enum TransactionKind {
    Single,
    Batch,
}

/// A connection from a [`SessionPool`]. Dropping it rolls back any open transaction.
pub(crate) struct PooledSession<DB: Driver> {
    /// `None` only during `drop`.
    pooled: Option<PooledConnection<DB>>,
    timeout: Duration,
    runtime: RuntimeHandle,
    /// True if no transaction is open and no response is pending.
    is_clean: bool,
    /// Whether the database has rejected a write because the session is read-only.
    is_read_only: bool,
    pool: Pool<DB>,
    overridden_durability: Option<i64>,
}

impl<DB: Driver> PooledSession<DB> {
    pub(crate) fn connection(&mut self) -> &mut DB::Connection {
        match &mut self.pooled {
            Some(pooled) => &mut pooled.connection,
            None => unreachable!("`pooled` is None only during drop"),
        }
    }

    /// Begins a transaction through sqlx, so that a handler's own `begin` creates a savepoint.
    pub(crate) async fn begin(&mut self, kind: TransactionKind) -> sqlx::Result<()> {
        let begin_sql = match kind {
            TransactionKind::Single => DB::DIALECT.begin_sql,
            TransactionKind::Batch => DB::DIALECT.begin_batch_sql,
        };
        let sql = match (&DB::DIALECT.durability_setting, self.overridden_durability) {
            (Some(setting), Some(_)) => {
                let sql = format!("{} = {}; {begin_sql}", setting.name, setting.safe_value);
                AssertSqlSafe(sql).into_sql_str()
            }
            _ => begin_sql.into_sql_str(),
        };

        self.is_clean = false;
        let timeout = self.timeout;
        let connection = self.connection();
        with_timeout(timeout, async {
            DB::TransactionManager::begin(connection, Some(sql)).await?;
            DB::set_commit_guard(connection, CommitGuard::Enabled).await
        })
        .await
    }

    /// Returns true if a savepoint is open. `commit` would then release only that savepoint.
    pub(crate) fn has_nested_transaction(&mut self) -> bool {
        DB::TransactionManager::get_transaction_depth(self.connection()) > 1
    }

    pub(crate) async fn commit(&mut self) -> sqlx::Result<()> {
        let durability = self.overridden_durability;
        let timeout = self.timeout;
        let connection = self.connection();
        with_timeout(timeout, async {
            DB::set_commit_guard(connection, CommitGuard::Disabled).await?;
            DB::TransactionManager::commit(connection).await
        })
        .await?;

        let restore = restore_settings::<DB>(connection, durability);
        self.is_clean = with_timeout(timeout, restore).await.is_ok();
        Ok(())
    }

    /// Rolls back the transaction. An error means that the connection is no longer usable.
    pub(crate) async fn roll_back(&mut self) -> sqlx::Result<()> {
        let durability = self.overridden_durability;
        let rollback = roll_back_connection::<DB>(self.connection(), durability);
        let result = with_timeout(ROLLBACK_TIMEOUT, rollback).await;
        self.is_clean = result.is_ok();
        result
    }

    /// Records whether `error` shows that the session is read-only. Such a session is not returned
    /// to the pool: its server may be a former primary, or it may have an outdated default.
    pub(crate) fn record_error(&mut self, error: &dyn DatabaseError) {
        self.is_read_only |= (DB::DIALECT.is_read_only)(error);
    }

    /// Calls [`Driver::is_column_omitted`] with the timeout.
    pub(crate) async fn is_column_omitted(
        &mut self,
        error: &dyn DatabaseError,
    ) -> sqlx::Result<bool> {
        self.is_clean = false;
        let result =
            with_timeout(self.timeout, DB::is_column_omitted(self.connection(), error)).await;
        self.is_clean = result.is_ok();
        result
    }
}

impl<DB: Driver> Session for PooledSession<DB> {
    fn execute<'a>(
        &'a mut self,
        statement: Statement<'a>,
    ) -> BoxFuture<'a, sqlx::Result<QueryResult>> {
        let was_clean = std::mem::replace(&mut self.is_clean, false);
        async move {
            let result =
                with_timeout(self.timeout, DB::execute_statement(self.connection(), statement))
                    .await;
            self.is_clean = was_clean && matches!(result, Ok(_) | Err(sqlx::Error::Database(_)));
            if let Err(sqlx::Error::Database(error)) = &result {
                self.record_error(&**error);
            }
            result
        }
        .boxed()
    }
}

impl<DB: Driver> Drop for PooledSession<DB> {
    fn drop(&mut self) {
        // Releasing a connection to the pool spawns a task, which requires a runtime.
        let _runtime_guard = match tokio::runtime::Handle::try_current() {
            Ok(_) => None,
            Err(_) => Some(self.runtime.tokio_handle().enter()),
        };
        let Some(mut pooled) = self.pooled.take() else { return };
        let is_read_only = self.is_read_only;
        if self.is_clean && !is_read_only {
            return;
        }

        if !DB::DIALECT.is_embedded {
            // The pool would wait for the pending response without a timeout.
            drop(pooled.connection.detach());
            if is_read_only {
                close_idle_connections(&self.pool);
            }
            return;
        }

        // Prefer a rollback, because closing the connection could delete an in-memory database.
        let pool = self.pool.clone();
        let durability = self.overridden_durability;
        self.runtime.tokio_handle().spawn(async move {
            if roll_back_connection::<DB>(&mut pooled.connection, durability).await.is_err() {
                pooled.connection.close_on_drop();
            } else if is_read_only && !is_in_memory::<DB>(&mut pooled.connection).await {
                pooled.connection.close_on_drop();
                close_idle_connections(&pool);
            }
            // This makes the task capture all of `pooled`, including the writer guard.
            drop(pooled);
        });
    }
}

async fn roll_back_connection<DB: Driver>(
    connection: &mut DB::Connection,
    overridden_durability: Option<i64>,
) -> sqlx::Result<()> {
    // Rolling back to a savepoint fails if the database has already ended the outer transaction.
    while DB::TransactionManager::get_transaction_depth(connection) > 0 {
        DB::TransactionManager::rollback(connection).await?;
    }
    DB::set_commit_guard(connection, CommitGuard::Disabled).await?;
    restore_settings::<DB>(connection, overridden_durability).await
}

/// Restores the connection settings that [`PooledSession::begin`] changes.
async fn restore_settings<DB: Driver>(
    connection: &mut DB::Connection,
    overridden_durability: Option<i64>,
) -> sqlx::Result<()> {
    let dialect = DB::DIALECT;
    if let (Some(setting), Some(value)) = (&dialect.durability_setting, overridden_durability) {
        let statement = dialect.build_statement(&format!("{} = {value}", setting.name));
        DB::execute_statement(connection, statement).await?;
    }
    if let Some(sql) = dialect.reset_session_sql {
        DB::execute_statement(connection, dialect.build_statement(sql)).await?;
    }
    Ok(())
}

/// Closes the idle connections after one connection was found to be read-only. They were opened
/// under the same conditions, so each would otherwise fail one probe of a paused consumer.
fn close_idle_connections<DB: Driver>(pool: &Pool<DB>) {
    for _ in 0..pool.num_idle() {
        if let Some(mut connection) = pool.try_acquire() {
            connection.close_on_drop();
        }
    }
}

async fn is_in_memory<DB: Driver>(connection: &mut DB::Connection) -> bool {
    let Some(sql) = DB::DIALECT.in_memory_query else { return false };
    let result = DB::execute_statement(connection, DB::DIALECT.build_statement(sql)).await;
    result.is_ok_and(|result| !result.rows.is_empty())
}
