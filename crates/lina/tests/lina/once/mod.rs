//! Tests of `once` and the outbox. Each case is generic, and runs on every applicable database.

mod bank;
mod batches;
mod deduplication;
mod durability;
mod faults;
mod handlers;
mod isolation;
mod outbox;
mod ring;
mod schema;
mod tables;
mod worker;

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use lina::once::{Outbox, Tx};
use lina::sqlx::{self, AssertSqlSafe, MySql, Pool, Postgres, Sqlite};
use lina::testing::Harness;
use lina::transport::{Embedded, Transport};
use lina::{Consumer, Durability, Failure, Lina, Message};
use lina_testbed::{Database, Engine, Proxy};

use crate::support::*;

/// Runs SQL on any of the databases, so that generic tests need no sqlx trait bounds.
pub trait TestDatabase: lina::once::Database {
    /// The server to test against, or `None` for SQLite.
    const ENGINE: Option<Engine>;

    /// Executes `sql`, and returns the number of affected rows.
    fn execute(connection: &mut Self::Connection, sql: String) -> BoxFuture<'_, sqlx::Result<u64>>;

    /// Inserts `value` into the table `effects` with a prepared statement.
    fn insert_prepared(
        connection: &mut Self::Connection,
        value: Option<i64>,
    ) -> BoxFuture<'_, sqlx::Result<()>>;
}

macro_rules! impl_test_database {
    ($database:ty, $engine:expr) => {
        impl TestDatabase for $database {
            const ENGINE: Option<Engine> = $engine;

            fn execute(
                connection: &mut Self::Connection,
                sql: String,
            ) -> BoxFuture<'_, sqlx::Result<u64>> {
                let query_future = sqlx::Executor::execute(connection, AssertSqlSafe(sql));
                async move { Ok(query_future.await?.rows_affected()) }.boxed()
            }

            fn insert_prepared(
                connection: &mut Self::Connection,
                value: Option<i64>,
            ) -> BoxFuture<'_, sqlx::Result<()>> {
                let placeholder = if Self::ENGINE == Some(Engine::Postgres) { "$1" } else { "?" };
                let sql = format!("INSERT INTO effects (n) VALUES ({placeholder})");
                Box::pin(async move {
                    sqlx::query(AssertSqlSafe(sql)).bind(value).execute(connection).await?;
                    Ok(())
                })
            }
        }
    };
}

impl_test_database!(Postgres, Some(Engine::Postgres));
impl_test_database!(MySql, Some(Engine::MariaDb));
impl_test_database!(Sqlite, None);

/// Defines the modules `sqlite`, `postgres` and `mariadb`, with one test for each generic case.
///
/// The cases under `all` run on all three databases. Those under `servers` do not run on SQLite.
macro_rules! define_database_tests {
    (all: $($all:ident),*; servers: $($server:ident),*) => {
        define_database_tests!(sqlite, Sqlite, [cfg(test)], $($all),*);
        define_database_tests!(
            postgres, Postgres, [ignore = "needs PostgreSQL"], $($all,)* $($server),*
        );
        define_database_tests!(mariadb, MySql, [ignore = "needs MariaDB"], $($all,)* $($server),*);
    };
    ($module:ident, $database:ident, [$attribute:meta], $($case:ident),* $(,)?) => {
        mod $module {$(
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            #[$attribute]
            async fn $case() {
                crate::support::with_timeout(super::$case::<lina::sqlx::$database>()).await;
            }
        )*}
    };
}
use define_database_tests;

/// A harness whose input queue is `q`, and a database with the table `effects`.
///
/// Handlers insert message numbers into `effects`. A negative value violates a constraint.
struct OnceFixture<DB: TestDatabase> {
    harness: Harness,
    database: Database,
    pool: Pool<DB>,
}

impl<DB: TestDatabase> OnceFixture<DB> {
    async fn new() -> Self {
        Self::with_database(Database::new(DB::ENGINE)).await
    }

    async fn with_database(database: Database) -> Self {
        database.run_sql("CREATE TABLE effects (n bigint NOT NULL, CHECK (n >= 0))");
        Self {
            harness: Harness::new().await.unwrap(),
            pool: create_pool(&database.url()),
            database,
        }
    }

    /// Sends `messages` to `q`, and waits until the broker has confirmed them.
    async fn send_messages(&self, messages: impl IntoIterator<Item = Message>) {
        send_messages(self.harness.lina(), "q", messages).await;
    }

    /// Creates a consumer of `q` that retries without backoff, and stops when the queue is idle.
    fn create_consumer(&self) -> Consumer {
        self.harness.consumer("q").until_idle(SETTLE_DELAY)
    }

    /// Creates a connection pool that reaches the database through `proxy`.
    fn create_proxied_pool(&self, proxy: &Proxy) -> Pool<DB> {
        create_pool(&self.database.url_with_port(proxy.port()))
    }

    /// Adds `messages` to `outbox` in a new transaction, and commits it.
    async fn commit_messages(
        &self,
        outbox: &Outbox<DB>,
        queue: &str,
        messages: impl IntoIterator<Item = Message>,
    ) {
        let mut transaction = self.pool.begin().await.unwrap();
        outbox.send_batch(&mut transaction, queue, messages).await.unwrap();
        transaction.commit().await.unwrap();
    }

    /// Returns the committed values in `effects`, in ascending order.
    fn query_effects(&self) -> Vec<i64> {
        self.database.query_integers("SELECT n FROM effects ORDER BY n")
    }

    /// Returns the message number and the attempt count of each dead letter of `q`.
    fn list_dead_letter_attempts(&self) -> Vec<(u64, u32)> {
        collect_attempt_counts(&self.harness.dead_letters("q"))
    }

    /// Returns the numbers of all messages that were published to `queue`, in order.
    fn list_sent_numbers(&self, queue: &str) -> Vec<u64> {
        parse_message_numbers(&self.harness.sent(queue))
    }

    #[track_caller]
    fn assert_no_dead_letters(&self) {
        let letters = self.harness.dead_letters("q");
        assert!(letters.is_empty(), "unexpected dead letters: {letters:?}");
    }
}

/// Creates a connection pool that connects on first use.
pub fn create_pool<DB: TestDatabase>(url: &str) -> Pool<DB> {
    let options = sqlx::pool::PoolOptions::new().acquire_timeout(Duration::from_secs(5));
    options.connect_lazy(url).unwrap()
}

/// Opens a `Lina` that, unlike a [`Harness`], shares the inbox and the outbox of `target`.
async fn open_unisolated(target: &str, broker: impl Transport + 'static) -> Lina {
    let builder = Lina::builder().transport(target, broker);
    builder.durability(Durability::Broker).open().await.unwrap()
}

/// Creates a numbered message with the id `id-{number}`, so equal numbers are duplicates.
pub fn create_message_with_id(number: u64) -> Message {
    create_numbered_message(number).with_id(format!("id-{number}"))
}

/// Executes `sql` in `tx`, and returns the number of affected rows.
async fn execute_sql<DB: TestDatabase>(
    tx: &mut Tx<DB>,
    sql: impl Into<String>,
) -> sqlx::Result<u64> {
    DB::execute(tx.connection(), sql.into()).await
}

/// A `once` handler that inserts the number of `message` into the table `effects`.
pub async fn insert_effect<DB: TestDatabase>(
    tx: &mut Tx<DB>,
    message: Message,
) -> Result<(), Failure> {
    execute_sql(tx, format!("INSERT INTO effects VALUES ({})", parse_number(&message))).await?;
    Ok(())
}

/// Returns the numbers `0..end`.
pub fn list_numbers_below(end: i64) -> Vec<i64> {
    (0..end).collect()
}
