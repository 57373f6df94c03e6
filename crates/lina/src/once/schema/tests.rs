//! Tests the upgrade of a version 1 database to a schema with an additional table.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions};
use sqlx::{Sqlite, SqlitePool};
use tempfile::TempDir;

use super::*;
use crate::once::Store;
use crate::once::sql::SessionPool;
use crate::runtime::RuntimeHandle;

/// The tables of release 0.1.0, with one consumer, two inbox rows and one outbox row.
const RELEASED_DATABASE: &str = include_str!("../../../tests/golden/tables-1/sqlite.sql");
const ADDED_TABLE: &str = "CREATE TABLE IF NOT EXISTS lina_added (due INTEGER NOT NULL);
CREATE INDEX IF NOT EXISTS lina_added_due ON lina_added (due);";
/// Counts the table and the index of `ADDED_TABLE`.
const COUNT_ADDED_OBJECTS: &str =
    "SELECT count(*) FROM sqlite_schema WHERE tbl_name = 'lina_added'";

struct Fixture {
    pool: SqlitePool,
    _directory: TempDir,
}

impl Fixture {
    /// Creates a database file, and runs `sql` in it.
    async fn new(sql: &'static str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("test.db");
        let options = SqliteConnectOptions::new().filename(path).create_if_missing(true);
        let pool = SqlitePoolOptions::new().connect_with(options).await.unwrap();
        sqlx::raw_sql(sql).execute(&pool).await.unwrap();
        Self { pool, _directory: directory }
    }

    /// Each session has its own writer mutex, like a replica in another process.
    async fn acquire_session(&self) -> PooledSession<Sqlite> {
        let sessions = SessionPool {
            pool: self.pool.clone(),
            timeout: Duration::from_secs(30),
            runtime: RuntimeHandle::get_or_start().unwrap(),
            writer_mutex: Arc::default(),
            overridden_durability: None,
        };
        sessions.acquire().await.unwrap()
    }

    /// Runs the start-up of a release whose script also contains `definition`.
    async fn upgrade_schema(&self, definition: &str) -> Result<()> {
        let script = Sqlite::TABLES.replace("\nINSERT ", &format!("\n{definition}\n\nINSERT "));
        create_missing_tables(&mut self.acquire_session().await, &script).await
    }

    async fn query_number(&self, sql: &'static str) -> i64 {
        sqlx::query_scalar(sql).fetch_one(&self.pool).await.unwrap()
    }
}

#[tokio::test]
async fn added_table_keeps_rows_and_released_version() {
    let fixture = Fixture::new(RELEASED_DATABASE).await;

    fixture.upgrade_schema(ADDED_TABLE).await.unwrap();

    assert_eq!(fixture.query_number(COUNT_ADDED_OBJECTS).await, 2);
    assert_eq!(fixture.query_number("SELECT count(*) FROM lina_consumers").await, 1);
    assert_eq!(fixture.query_number("SELECT count(*) FROM lina_inbox").await, 2);
    assert_eq!(fixture.query_number("SELECT count(*) FROM lina_outbox").await, 1);
    // This is the version check of release 0.1.0.
    assert_eq!(fixture.query_number("SELECT max(version) FROM lina_version").await, 1);
}

#[tokio::test]
async fn replicas_add_table_concurrently() {
    let fixture = Fixture::new(RELEASED_DATABASE).await;

    try_join_all((0..8).map(|_| fixture.upgrade_schema(ADDED_TABLE))).await.unwrap();

    assert_eq!(fixture.query_number(COUNT_ADDED_OBJECTS).await, 2);
}

#[tokio::test]
async fn new_database_gets_added_table_and_released_version() {
    let fixture = Fixture::new("").await;

    fixture.upgrade_schema(ADDED_TABLE).await.unwrap();

    assert_eq!(fixture.query_number(COUNT_ADDED_OBJECTS).await, 2);
    assert_eq!(fixture.query_number("SELECT max(version) FROM lina_version").await, 1);
}

#[tokio::test]
async fn newer_version_gets_no_table() {
    let fixture = Fixture::new(RELEASED_DATABASE).await;
    sqlx::raw_sql("UPDATE lina_version SET version = 2").execute(&fixture.pool).await.unwrap();

    let error = fixture.upgrade_schema(ADDED_TABLE).await.unwrap_err();

    assert_eq!(error.kind(), ErrorKind::NewerFormat);
    assert_eq!(fixture.query_number(COUNT_ADDED_OBJECTS).await, 0);
}

#[tokio::test]
async fn rejected_definition_is_rolled_back_and_start_succeeds() {
    let fixture = Fixture::new(RELEASED_DATABASE).await;
    let invalid_definition = ADDED_TABLE.replace("(due);", "(missing_column);");

    fixture.upgrade_schema(&invalid_definition).await.unwrap();

    assert_eq!(fixture.query_number(COUNT_ADDED_OBJECTS).await, 0);
}

#[tokio::test]
async fn missing_table_is_created_only_with_create_tables() {
    let fixture = Fixture::new(RELEASED_DATABASE).await;
    sqlx::raw_sql("DROP TABLE lina_relays").execute(&fixture.pool).await.unwrap();

    for (create_tables, expected_count) in [(false, 0), (true, 1)] {
        let store = Store::from(&fixture.pool).create_tables(create_tables);
        store.prepare_database(&mut fixture.acquire_session().await).await.unwrap();

        let sql = "SELECT count(*) FROM sqlite_schema WHERE name = 'lina_relays'";
        assert_eq!(fixture.query_number(sql).await, expected_count);
    }
}

#[test]
#[cfg(all(feature = "mysql", feature = "postgres"))]
fn scripts_define_same_tables_and_keep_released_definitions() {
    let expected_names: Vec<_> =
        parse_definitions(Sqlite::TABLES).iter().map(|table| table.name).collect();

    for (script, released_script) in [
        (Sqlite::TABLES, RELEASED_DATABASE),
        (sqlx::MySql::TABLES, include_str!("../../../tests/golden/tables-1/mysql.sql")),
        (sqlx::Postgres::TABLES, include_str!("../../../tests/golden/tables-1/postgres.sql")),
    ] {
        let tables = parse_definitions(script);
        assert_eq!(tables.iter().map(|table| table.name).collect::<Vec<_>>(), expected_names);
        assert_eq!(tables.len(), script.matches("CREATE TABLE").count());

        let released_tables = parse_definitions(released_script);
        assert_eq!(released_tables.len(), 5);
        for (index, released_table) in released_tables.iter().enumerate() {
            assert_eq!(tables[index].sql, released_table.sql);
        }
    }
}
