//! Tests that adding a table keeps a database usable by the first release, which has format 1.

use std::fs;
use std::path::PathBuf;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use lina_core::transport::{Source, Transport};
use lina_core::{Destination, Message};
use rusqlite::Connection;

use super::TABLE_DEFINITIONS;
use crate::embedded::Embedded;
use crate::embedded::connection::{DATABASE_FILE, DbConnection};

/// The statements with which the first release creates a database. Do not edit them.
const RELEASED_SCHEMA: &str = "
    PRAGMA page_size = 16384;
    PRAGMA auto_vacuum = INCREMENTAL;
    PRAGMA journal_mode = WAL;
    CREATE TABLE queues (
        id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE, ordering TEXT NOT NULL,
        owner INTEGER, sent INTEGER NOT NULL DEFAULT 0
    ) STRICT;
    CREATE TABLE chunks ( id INTEGER PRIMARY KEY, data BLOB NOT NULL ) STRICT;
    CREATE TABLE chunk_uses ( chunk INTEGER PRIMARY KEY, messages INTEGER NOT NULL ) STRICT;
    CREATE TABLE messages (
        queue INTEGER NOT NULL, holder INTEGER NOT NULL, position INTEGER NOT NULL, key INTEGER,
        chunk INTEGER NOT NULL, start INTEGER NOT NULL, length INTEGER NOT NULL,
        PRIMARY KEY (queue, holder, position)
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE keys (
        queue INTEGER NOT NULL, key INTEGER NOT NULL, consumer INTEGER NOT NULL,
        messages INTEGER NOT NULL, PRIMARY KEY (queue, key)
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE consumers (
        id INTEGER PRIMARY KEY AUTOINCREMENT, queue INTEGER NOT NULL, bell INTEGER NOT NULL,
        exclusive INTEGER NOT NULL, beat INTEGER NOT NULL DEFAULT 0
    ) STRICT;
    CREATE INDEX consumers_by_queue ON consumers (queue);
    PRAGMA application_id = 0x4C494E41;
    PRAGMA user_version = 1;";

const EXTRA_DEFINITIONS: &str = "
    CREATE TABLE IF NOT EXISTS extra (id INTEGER PRIMARY KEY, value TEXT) STRICT;
    CREATE INDEX IF NOT EXISTS extra_by_value ON extra (value);";

/// A temporary queue directory, which is deleted on drop.
struct Fixture {
    directory: PathBuf,
}

impl Fixture {
    fn new() -> Self {
        let name = format!("lina-schema-{:016x}", rand::random::<u64>());
        let directory = std::env::temp_dir().join(name);
        fs::create_dir(&directory).unwrap();
        Self { directory }
    }

    fn with_released_schema() -> Self {
        let fixture = Self::new();
        fixture.open_raw().execute_batch(RELEASED_SCHEMA).unwrap();
        fixture
    }

    /// Opens the database without checking or changing its schema.
    fn open_raw(&self) -> Connection {
        Connection::open(self.directory.join(DATABASE_FILE)).unwrap()
    }

    /// Opens the database like a later release that has added a table.
    fn open_with_extra_table(&self) {
        let definitions = format!("{TABLE_DEFINITIONS}{EXTRA_DEFINITIONS}");
        DbConnection::open(Some(&self.directory), &definitions).unwrap();
    }

    /// Returns the definition of every table and index, with comments and layout removed.
    fn read_definitions(&self) -> Vec<String> {
        let connection = self.open_raw();
        let mut select =
            connection.prepare("SELECT sql FROM sqlite_schema WHERE sql NOT NULL").unwrap();
        let rows = select.query_map([], |row| row.get::<_, String>(0)).unwrap();
        rows.map(|sql| normalize_sql(&sql.unwrap())).collect()
    }

    fn count_extra_definitions(&self) -> usize {
        self.read_definitions().iter().filter(|sql| sql.contains(" extra ")).count()
    }

    /// Asserts the header values with which the first release accepts an existing database.
    fn assert_passes_released_version_check(&self) {
        let connection = self.open_raw();
        let read_pragma =
            |name| connection.pragma_query_value(None, name, |row| row.get::<_, u32>(0));
        assert_eq!(read_pragma("application_id").unwrap(), u32::from_be_bytes(*b"LINA"));
        assert_eq!(read_pragma("user_version").unwrap(), 1);
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.directory);
    }
}

fn normalize_sql(sql: &str) -> String {
    let code_lines = sql.lines().map(|line| line.split_once("--").map_or(line, |(code, _)| code));
    code_lines.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ")
}

async fn publish_body(transport: &Embedded, queue: &Destination, body: &'static str) {
    let mut publisher = transport.publisher().await.unwrap();
    publisher.publish(queue, vec![Message::new(body)]).await.unwrap().await.unwrap();
}

#[tokio::test]
async fn version_1_database_keeps_messages_and_version_when_table_is_added() {
    let fixture = Fixture::with_released_schema();
    let queue = Destination::Queue("orders".into());
    let running_transport = Embedded::in_folder(&fixture.directory);
    running_transport.declare(&queue, None).await.unwrap();
    publish_body(&running_transport, &queue, "before").await;
    assert_eq!(fixture.count_extra_definitions(), 0);

    fixture.open_with_extra_table();
    assert_eq!(fixture.count_extra_definitions(), 2);
    fixture.assert_passes_released_version_check();

    // Neither transport has the extra table in its definitions.
    publish_body(&running_transport, &queue, "after").await;
    let restarted_transport = Embedded::in_folder(&fixture.directory);
    let mut subscription = restarted_transport.subscribe(&Source::Shared(queue), 10).await.unwrap();
    let deliveries = subscription.receive(10).await.unwrap();
    let bodies: Vec<_> = deliveries.iter().map(|delivery| delivery.message.body()).collect();
    assert_eq!(bodies, ["before", "after"]);
    assert_eq!(fixture.count_extra_definitions(), 2);
}

#[test]
fn released_definitions_are_unchanged_in_new_database() {
    let fixture = Fixture::new();
    fixture.open_with_extra_table();

    let definitions = fixture.read_definitions();
    for expected in Fixture::with_released_schema().read_definitions() {
        assert!(definitions.contains(&expected), "{expected} is not in {definitions:#?}");
    }
    fixture.assert_passes_released_version_check();
}

#[test]
fn open_takes_no_write_lock_when_no_table_is_missing() {
    let fixture = Fixture::with_released_schema();
    fixture.open_with_extra_table();

    let writer = fixture.open_raw();
    writer.execute_batch("BEGIN IMMEDIATE").unwrap();
    fixture.open_with_extra_table();
}

#[test]
fn open_waits_for_write_lock_when_table_is_missing() {
    let fixture = Fixture::with_released_schema();
    let writer = fixture.open_raw();
    writer.execute_batch("BEGIN IMMEDIATE; INSERT INTO chunks (data) VALUES (x'00')").unwrap();

    thread::scope(|scope| {
        let opener = scope.spawn(|| fixture.open_with_extra_table());
        thread::sleep(Duration::from_millis(100));
        assert!(
            !opener.is_finished(),
            "open returned while another connection held the write lock"
        );
        writer.execute_batch("COMMIT").unwrap();
    });
    assert_eq!(fixture.count_extra_definitions(), 2);
}

#[test]
fn concurrent_opens_succeed_when_tables_are_missing() {
    const THREAD_COUNT: usize = 8;
    for fixture in [Fixture::new(), Fixture::with_released_schema()] {
        let barrier = Barrier::new(THREAD_COUNT);
        thread::scope(|scope| {
            for _ in 0..THREAD_COUNT {
                scope.spawn(|| {
                    barrier.wait();
                    fixture.open_with_extra_table();
                });
            }
        });

        assert_eq!(fixture.count_extra_definitions(), 2);
        fixture.assert_passes_released_version_check();
    }
}
