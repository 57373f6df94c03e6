//! The public handle for sending messages from the user's own transactions.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use lina_core::{Id, Message, Result};

use super::database_context::DatabaseContext;
use super::outbox_table::OutboxRow;
use super::registry::open_database;
use super::sql::{QueryResult, Session, Statement, with_timeout};
use super::{Database, Store};
use crate::context::OwnedContext;
use crate::forwarding::Backlog;
use crate::runtime::deadline_after;

/// The value of `PRAGMA synchronous = FULL`, which is SQLite's default.
const SQLITE_SYNCHRONOUS_FULL: i64 = 2;

/// A transactional outbox: a message is sent if and only if your transaction commits.
///
/// ```
/// # #[cfg(feature = "postgres")]
/// # async fn example(lina: lina::Lina, pool: lina::sqlx::PgPool) -> Result<(), Box<dyn std::error::Error>> {
/// # use lina::{Message, sqlx};
/// let outbox = lina.outbox(&pool).await?;
///
/// let mut transaction = pool.begin().await?;
/// sqlx::query("INSERT INTO orders VALUES ('Emma')").execute(&mut *transaction).await?;
/// outbox.send(&mut transaction, "orders", Message::new("Emma")).await?;
/// transaction.commit().await?;
/// # Ok(()) }
/// ```
pub struct Outbox<DB: Database> {
    context: OwnedContext,
    database: Arc<DatabaseContext>,
    store: Store<DB>,
}

pub(crate) async fn open_outbox<DB: Database>(
    context: &OwnedContext,
    store: impl Into<Store<DB>>,
) -> Result<Outbox<DB>> {
    let store = store.into();
    let (database, sessions) = open_database(context, &store).await?;

    // The caller begins the transactions, so Lina cannot override the setting in them.
    if let Some(value) = sessions.overridden_durability
        && value < SQLITE_SYNCHRONOUS_FULL
    {
        database.log_unsafe_durability(value);
    }
    Ok(Outbox { context: context.clone(), database, store })
}

impl<DB: Database> Outbox<DB> {
    /// Stores `message` in `transaction`. After the commit, it is published at least once.
    pub async fn send(
        &self,
        transaction: &mut DB::Connection,
        queue: &str,
        message: Message,
    ) -> Result<Id> {
        let (id, row) = OutboxRow::new(&self.context.topology, queue, message)?;
        self.insert_rows(transaction, &[row]).await?;
        Ok(id)
    }

    /// Like [`send`](Self::send), but inserts many messages per statement.
    pub async fn send_batch(
        &self,
        transaction: &mut DB::Connection,
        queue: &str,
        messages: impl IntoIterator<Item = Message>,
    ) -> Result<Vec<Id>> {
        let topology = &self.context.topology;
        let (ids, rows): (Vec<_>, Vec<_>) = messages
            .into_iter()
            .map(|message| OutboxRow::new(topology, queue, message))
            .collect::<Result<_>>()?;
        self.insert_rows(transaction, &rows).await?;
        Ok(ids)
    }

    /// Waits until any process has published or parked all messages that are committed now.
    pub async fn flush(&self, timeout: Duration) -> Result<()> {
        match tokio::time::timeout_at(deadline_after(timeout), self.database.wait_until_flushed())
            .await
        {
            Ok(result) => result,
            Err(_) => Err(self.database.flush_timeout_error()),
        }
    }

    /// Returns the numbers of waiting and parked rows, for each queue that has rows.
    pub async fn backlogs(&self) -> Result<Vec<Backlog>> {
        self.database.read_backlogs().await
    }

    async fn insert_rows(&self, connection: &mut DB::Connection, rows: &[OutboxRow]) -> Result<()> {
        let mut session = BorrowedSession::<DB> { connection, timeout: self.store.timeout };
        let result = self.database.outbox.insert_rows(&mut session, rows).await;
        self.database.relay_wakeup.notify_one();
        result.map_err(|error| DB::DIALECT.convert_error(&error))
    }
}

impl<DB: Database> Clone for Outbox<DB> {
    fn clone(&self) -> Self {
        Self {
            context: self.context.clone(),
            database: self.database.clone(),
            store: self.store.clone(),
        }
    }
}

impl<DB: Database> fmt::Debug for Outbox<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox")
            .field("target", &self.context.topology.target)
            .finish_non_exhaustive()
    }
}

/// A session on the connection of the user's transaction.
struct BorrowedSession<'a, DB: Database> {
    connection: &'a mut DB::Connection,
    timeout: Duration,
}

impl<DB: Database> Session for BorrowedSession<'_, DB> {
    fn execute<'a>(
        &'a mut self,
        statement: Statement<'a>,
    ) -> BoxFuture<'a, sqlx::Result<QueryResult>> {
        with_timeout(self.timeout, DB::execute_statement(self.connection, statement)).boxed()
    }
}
