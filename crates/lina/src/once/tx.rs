//! The transaction that a `once` handler receives, and the types of such handlers.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use lina_core::{Id, Message, Result};
use sqlx::error::DatabaseError;
use tokio::sync::{Mutex, MutexGuard};

use super::Database;
use super::outbox_table::OutboxRow;
use super::sql::PooledSession;
use crate::consumer::Failure;
use crate::topology::Topology;

/// The transaction of a `once` handler. Lina commits it after the handler has succeeded.
pub struct Tx<DB: Database> {
    pub(super) session: PooledSession<DB>,
    topology: Arc<Topology>,
    pub(super) outgoing_rows: Vec<OutboxRow>,
    pub(super) outgoing_bytes: usize,
    pub(super) handler_state: HandlerState,
    pub(super) sql_error: Option<Box<dyn DatabaseError>>,
    local_value: Option<Arc<dyn Any + Send + Sync>>,
}

/// The state of the latest handler call. Middleware can return success for a handler that failed
/// or was cancelled, and the partial effects of that handler must not be committed.
#[derive(Default)]
pub(super) enum HandlerState {
    /// The handler has not been called, or has succeeded.
    #[default]
    Idle,
    Running,
    Failed(Failure),
}

impl<DB: Database> Tx<DB> {
    pub(super) fn new(session: PooledSession<DB>, topology: Arc<Topology>) -> Self {
        Self {
            session,
            topology,
            outgoing_rows: Vec::new(),
            outgoing_bytes: 0,
            handler_state: HandlerState::Idle,
            sql_error: None,
            local_value: None,
        }
    }

    /// Returns the connection, for sqlx queries. Calling `begin` on it creates a savepoint.
    ///
    /// Do not run `COMMIT` or `ROLLBACK`. On MySQL, also avoid statements that commit implicitly,
    /// such as `CREATE TABLE`. A commit by the handler stops the consumer with an error.
    pub fn connection(&mut self) -> &mut DB::Connection {
        self.session.connection()
    }

    /// Sends `message` to `queue` if and only if the transaction commits.
    ///
    /// The message is published at least once, so its consumer should also use `once`. This method
    /// fails only if `queue` or `message` is invalid.
    pub fn send(&mut self, queue: &str, message: Message) -> Result<Id> {
        let (id, row) = OutboxRow::new(&self.topology, queue, message)?;
        self.outgoing_bytes += row.encoded_message.len();
        self.outgoing_rows.push(row);
        Ok(id)
    }

    /// Returns a value that all handler calls in this transaction share.
    ///
    /// The value is `None` at the start of each transaction, and is dropped at its end. Use it to
    /// cache data that is valid only while the transaction holds its locks, such as column types.
    pub fn local_state_mut(&mut self) -> &mut Option<Arc<dyn Any + Send + Sync>> {
        &mut self.local_value
    }

    /// Records `error` as the cause of the failure that the handler is about to return.
    ///
    /// Call this if the handler builds its own [`Failure`] from an SQL error, and so does not
    /// propagate the error with `?`. If `error` is a conflict, an outage or a schema mismatch, Lina
    /// ignores the kind of that failure and retries without counting an attempt. Only errors that
    /// the database itself returned have this effect.
    pub fn record_sql_error(&mut self, error: sqlx::Error) {
        self.sql_error = error.into_database_error();
    }
}

impl<DB: Database> fmt::Debug for Tx<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tx")
            .field("database", &DB::NAME)
            .field("outgoing_count", &self.outgoing_rows.len())
            .finish_non_exhaustive()
    }
}

/// An async closure or function that borrows a [`Tx`] and returns a `Send` future.
pub trait TxFn<'a, DB: Database, Input, Output>:
    FnOnce(&'a mut Tx<DB>, Input) -> <Self as TxFn<'a, DB, Input, Output>>::Future
{
    /// The future that the function returns.
    type Future: Future<Output = Output> + Send + 'a;
}

impl<'a, DB: Database, Input, Output, F, Fut> TxFn<'a, DB, Input, Output> for F
where
    F: FnOnce(&'a mut Tx<DB>, Input) -> Fut,
    Fut: Future<Output = Output> + Send + 'a,
{
    type Future = Fut;
}

/// Like [`lina::handler`](crate::handler), for a handler that borrows a [`Tx`].
///
/// ```
/// # async fn example(lina: lina::Lina, pool: lina::sqlx::PgPool) -> lina::Result<()> {
/// use lina::once::{Tx, handler};
///
/// async fn bill(tx: &mut Tx<lina::sqlx::Postgres>, order: lina::Message) -> anyhow::Result<()> {
///     tx.send("invoices", order)?;
///     Ok(())
/// }
///
/// lina.consumer("orders").once("billing", pool).run(handler(bill)).await
/// # }
/// ```
pub fn handler<DB: Database, Input, Output, E, F>(
    function: F,
) -> impl AsyncFnOnce(&mut Tx<DB>, Input) -> Result<Output, Failure>
+ for<'a> TxFn<'a, DB, Input, Result<Output, Failure>>
+ Clone
+ Send
+ Sync
+ 'static
where
    F: AsyncFnOnce(&mut Tx<DB>, Input) -> Result<Output, E>,
    F: for<'a> TxFn<'a, DB, Input, Result<Output, E>> + Clone + Send + Sync + 'static,
    Input: Send + 'static,
    Output: 'static,
    E: Into<Failure> + 'static,
{
    /// Ties the lifetime of the closure's future to its argument. Type inference does not.
    fn bind_lifetime<DB: Database, Input, Output, F>(closure: F) -> F
    where
        F: for<'a> FnOnce(&'a mut Tx<DB>, Input) -> BoxFuture<'a, Output>,
    {
        closure
    }

    let function = box_handler(function);
    bind_lifetime(move |tx, input| function(tx, input).map_err(Into::into).boxed())
}

/// A [`TxFn`] with its type erased.
pub(super) type Handler<DB, Input, Output = Result<(), Failure>> =
    Arc<dyn for<'a> Fn(&'a mut Tx<DB>, Input) -> BoxFuture<'a, Output> + Send + Sync>;

pub(super) fn box_handler<DB: Database, Input, Output>(
    handler: impl for<'a> TxFn<'a, DB, Input, Output> + Clone + Send + Sync + 'static,
) -> Handler<DB, Input, Output> {
    Arc::new(move |tx, input| handler.clone()(tx, input).boxed())
}

/// A transaction that the runner shares with the handler. Middleware requires a `'static` handler,
/// so the handler cannot borrow the transaction from the runner.
pub(super) struct SharedTx<DB: Database>(Arc<Mutex<Option<Tx<DB>>>>);

impl<DB: Database> SharedTx<DB> {
    pub(super) fn new(tx: Tx<DB>) -> Self {
        Self(Arc::new(Mutex::new(Some(tx))))
    }

    /// Locks the transaction, which is `None` after its commit or rollback.
    pub(super) async fn lock(&self) -> MutexGuard<'_, Option<Tx<DB>>> {
        self.0.lock().await
    }

    /// Returns a function that calls `handler` with this transaction and tracks [`HandlerState`].
    pub(super) fn bind_handler<Input: Send + 'static>(
        &self,
        handler: &Handler<DB, Input>,
    ) -> impl FnOnce(Input) -> BoxFuture<'static, Result<(), Failure>> + Send + use<DB, Input> {
        let shared_tx = self.0.clone();
        let handler = handler.clone();
        move |input| {
            Box::pin(async move {
                let mut guard = shared_tx.lock().await;
                let tx =
                    guard.as_mut().ok_or_else(|| Failure::retry("the transaction has ended"))?;

                tx.handler_state = HandlerState::Running;
                let result = handler(tx, input).await;
                tx.handler_state = match &result {
                    Ok(()) => HandlerState::Idle,
                    Err(failure) => HandlerState::Failed(failure.clone()),
                };
                result
            })
        }
    }
}
