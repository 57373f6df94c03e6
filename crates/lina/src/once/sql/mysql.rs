//! The dialect and driver for MySQL and MariaDB.

use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::MySql;
use sqlx::error::DatabaseError;
use sqlx::mysql::MySqlDatabaseError;

use super::dialect::DurabilitySetting;
use super::driver::{Driver, impl_execute_statement};
use super::{Database, Dialect, ErrorClass, QueryResult, Statement};

/// With autocommit off, the statements after an ignored deadlock start a new transaction. That
/// transaction has no savepoint, so `check_transaction_sql` fails.
const BEGIN_SQL: &str = "SET autocommit = 0; START TRANSACTION; SAVEPOINT lina";

impl Database for MySql {
    const TABLES: &'static str = include_str!("mysql.sql");
}

impl Driver for MySql {
    const DIALECT: &'static Dialect = &Dialect {
        has_arrays: false,
        is_embedded: false,
        schema_lock_sql: "",
        begin_sql: BEGIN_SQL,
        begin_batch_sql: BEGIN_SQL,
        check_transaction_sql: "RELEASE SAVEPOINT lina",
        reset_session_sql: Some("SET autocommit = 1"),
        autocommit_query: Some("SELECT @@autocommit"),
        durable_condition: None,
        durability_setting: Some(DurabilitySetting {
            name: "innodb_flush_log_at_trx_commit",
            unsafe_value_query: "SELECT @@innodb_flush_log_at_trx_commit FROM DUAL \
                WHERE @@innodb_flush_log_at_trx_commit IN (0, 2)",
            safe_value: "1",
            is_per_connection: false,
        }),
        in_memory_query: None,
        insert_ignore_prefix: "INSERT IGNORE INTO",
        insert_ignore_suffix: "",
        delete_from_inbox: "DELETE lina_inbox FROM lina_inbox FORCE INDEX (PRIMARY)",
        delete_from_outbox: "DELETE lina_outbox FROM lina_outbox FORCE INDEX (PRIMARY)",
        outbox_by_queue: "lina_outbox FORCE INDEX (waiting)",
        notify_sql: None,
        max_poll_interval: Duration::from_millis(100),
        classify_database_error: |error| match get_error_number(error) {
            // A row that changed since it was read, a lock timeout, and a deadlock.
            Some(1020 | 1205 | 1213) => ErrorClass::Conflict,
            // A schema change has invalidated the snapshot or a prepared statement.
            Some(1412 | 1615) => ErrorClass::Conflict,
            // A full disk or table, too many connections, and a stopping or starting server.
            Some(1021 | 1114 | 1040 | 1047 | 1053 | 1927) => ErrorClass::Unavailable,
            _ if is_read_only(error) => ErrorClass::Unavailable,
            _ => ErrorClass::Rejected,
        },
        is_read_only,
        is_missing_table: |error| get_error_number(error) == Some(1146),
        is_schema_mismatch: |error| match get_error_number(error) {
            // A missing table, column or function, and a view that refers to one.
            Some(1051 | 1109 | 1146 | 1932 | 1054 | 1305 | 1356) => true,
            // A missing permission.
            Some(1142 | 1143 | 1370) => true,
            // A wrong number of values, and an omitted NOT NULL column of a table or view.
            Some(1136 | 1364 | 1423) => true,
            _ => false,
        },
    };

    impl_execute_statement!();
}

fn get_error_number(error: &dyn DatabaseError) -> Option<u16> {
    error.try_downcast_ref().map(MySqlDatabaseError::number)
}

fn is_read_only(error: &dyn DatabaseError) -> bool {
    matches!(get_error_number(error), Some(1290 | 1792 | 1836))
}
