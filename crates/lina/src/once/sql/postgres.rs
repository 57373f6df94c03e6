//! The dialect and driver for PostgreSQL.

use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::error::DatabaseError;
use sqlx::postgres::{PgDatabaseError, PgListener};
use sqlx::{PgConnection, Pool, Postgres};
use tokio::sync::Notify;

use super::driver::{Driver, impl_execute_statement};
use super::{Database, Dialect, ErrorClass, QueryResult, Statement};

const READ_ONLY_CODE: &str = "25006";

/// Without TCP keepalives, the server would keep the locks of a crashed host for two hours.
macro_rules! begin_with_keepalives {
    () => {
        "BEGIN; SET LOCAL tcp_keepalives_idle = 10; SET LOCAL tcp_keepalives_interval = 2"
    };
}

impl Database for Postgres {
    const TABLES: &'static str = include_str!("postgres.sql");
}

impl Driver for Postgres {
    const DIALECT: &'static Dialect = &Dialect {
        has_arrays: true,
        is_embedded: false,
        // The lock key is "lina" in ASCII.
        schema_lock_sql: "SET LOCAL client_min_messages = warning; \
            DO 'BEGIN PERFORM pg_advisory_xact_lock(1818848865); END';",
        // The server keeps waiting for a lock after the client's timeout, so it needs its own.
        begin_sql: concat!(begin_with_keepalives!(), "; SET LOCAL lock_timeout = '10s'"),
        // Batches deadlock more often than single messages, and deadlock detection takes 1 s.
        begin_batch_sql: concat!(begin_with_keepalives!(), "; SET LOCAL lock_timeout = '50ms'"),
        check_transaction_sql: "SAVEPOINT lina",
        reset_session_sql: None,
        autocommit_query: None,
        // Any other value already flushes the local log, and `on` would weaken `remote_apply`.
        durable_condition: Some(
            "(SELECT CASE current_setting('synchronous_commit') WHEN 'off' \
             THEN set_config('synchronous_commit', 'on', true) = 'on' ELSE true END)",
        ),
        durability_setting: None,
        in_memory_query: None,
        insert_ignore_prefix: "INSERT INTO",
        insert_ignore_suffix: " ON CONFLICT DO NOTHING",
        delete_from_inbox: "DELETE FROM lina_inbox",
        delete_from_outbox: "DELETE FROM lina_outbox",
        outbox_by_queue: "lina_outbox",
        notify_sql: Some("NOTIFY lina_outbox"),
        max_poll_interval: Duration::from_secs(1),
        classify_database_error: |error| match &*error.code().unwrap_or_default() {
            // A serialization failure, a deadlock and a lock timeout.
            "40001" | "40P01" | "55P03" => ErrorClass::Conflict,
            // A schema change has invalidated a prepared statement, which sqlx then evicts.
            "0A000" if get_routine(error) == Some("RevalidateCachedQuery") => ErrorClass::Conflict,
            // A read-only server, a full disk, too many connections, and an I/O error.
            READ_ONLY_CODE | "53100" | "53300" | "58030" => ErrorClass::Unavailable,
            // The server is stopping or starting.
            "57P01" | "57P02" | "57P03" => ErrorClass::Unavailable,
            _ => ErrorClass::Rejected,
        },
        is_read_only: |error| error.code().as_deref() == Some(READ_ONLY_CODE),
        is_missing_table: |error| error.code().as_deref() == Some("42P01"),
        is_schema_mismatch: |error| match &*error.code().unwrap_or_default() {
            // A missing schema, table, unique index, column, function or type.
            "3F000" | "42P01" | "42P10" | "42703" | "42883" | "42704" => true,
            // A column of another type, a missing cast, and a generated column.
            "42804" | "42846" | "428C9" => true,
            // More values than columns.
            "42601" => get_routine(error) == Some("transformInsertRow"),
            // A missing permission. Row-level security has the same code, but rejects only one row.
            "42501" => get_routine(error) != Some("ExecWithCheckOptions"),
            _ => false,
        },
    };

    impl_execute_statement!(NumberList, TextList, BytesList);

    fn is_column_omitted<'a>(
        connection: &'a mut PgConnection,
        error: &'a dyn DatabaseError,
    ) -> BoxFuture<'a, sqlx::Result<bool>> {
        Box::pin(super::omitted_column::is_column_omitted(connection, error))
    }

    fn forward_notifications<'a>(
        pool: &'a Pool<Self>,
        wakeup: &'a Notify,
    ) -> BoxFuture<'a, sqlx::Result<()>> {
        Box::pin(async move {
            // The listener never releases its connection, so it must not use the user's pool.
            let options = pool.options().clone().min_connections(0).max_connections(1);
            let listener_pool = options.connect_lazy_with((*pool.connect_options()).clone());
            let mut listener = PgListener::connect_with(&listener_pool).await?;
            listener.eager_reconnect(false);
            listener.listen("lina_outbox").await?;

            while listener.try_recv().await?.is_some() {
                wakeup.notify_one();
            }
            Ok(())
        })
    }
}

fn get_routine(error: &dyn DatabaseError) -> Option<&str> {
    error.try_downcast_ref().and_then(PgDatabaseError::routine)
}
