//! An empty database per test, and SQL queries through a client that is independent of Lina.

use std::path::Path;
use std::sync::Arc;

use rusqlite::fallible_iterator::FallibleIterator;
use rusqlite::types::ValueRef;
use tempfile::TempDir;

use crate::process::run_command;
use crate::sql_server::PASSWORD;
use crate::{Engine, SqlServer, WAIT_TIMEOUT};

/// An initially empty database, on a server or in an SQLite file.
pub struct Database {
    location: Location,
}

enum Location {
    Server { server: Arc<SqlServer>, name: String },
    Sqlite { directory: TempDir },
}

impl Database {
    /// Creates a database with a random name on `server`.
    pub fn create_on_server(server: Arc<SqlServer>) -> Self {
        let name = format!("d{:x}", rand::random::<u64>());
        run_command(&mut server.create_client_command(None, &format!("CREATE DATABASE {name}")));
        Self { location: Location::Server { server, name } }
    }

    /// Creates a database on the shared server of `engine`, or in SQLite if `engine` is `None`.
    pub fn new(engine: Option<Engine>) -> Self {
        if let Some(engine) = engine {
            return Self::create_on_server(SqlServer::shared(engine));
        }
        let directory = tempfile::tempdir().unwrap();
        let database = Self { location: Location::Sqlite { directory } };
        database.run_sql("PRAGMA journal_mode = WAL");
        database
    }

    /// The server's port, or `None` for SQLite.
    pub fn port(&self) -> Option<u16> {
        match &self.location {
            Location::Server { server, .. } => Some(server.port),
            Location::Sqlite { .. } => None,
        }
    }

    /// The URL, including the password.
    pub fn url(&self) -> String {
        self.url_with_port(self.port().unwrap_or(0))
    }

    /// The URL with a different `port`, such as a proxy's. SQLite ignores `port`.
    pub fn url_with_port(&self, port: u16) -> String {
        match &self.location {
            Location::Server { server, name } => {
                let scheme = match server.engine {
                    Engine::Postgres => "postgres",
                    Engine::MariaDb => "mysql",
                };
                format!("{scheme}://lina:{}@127.0.0.1:{port}/{name}", *PASSWORD)
            }
            Location::Sqlite { directory } => {
                format!("sqlite:{}/test.db", directory.path().display())
            }
        }
    }

    /// Runs the statements in `sql` through the database's native client. Returns one string per
    /// row, with tab-separated columns.
    #[track_caller]
    pub fn run_sql(&self, sql: &str) -> Vec<String> {
        match &self.location {
            Location::Server { server, name } => {
                let stdout = run_command(&mut server.create_client_command(Some(name), sql));
                stdout.lines().map(String::from).collect()
            }
            Location::Sqlite { directory } => run_sqlite(&directory.path().join("test.db"), sql),
        }
    }

    /// Runs `sql`, which must select one integer column, and returns the values.
    #[track_caller]
    pub fn query_integers(&self, sql: &str) -> Vec<i64> {
        self.run_sql(sql).iter().map(|row| row.parse().unwrap()).collect()
    }

    /// Counts the rows of `from_clause`, which is a table name and an optional `WHERE` clause.
    #[track_caller]
    pub fn count_rows(&self, from_clause: &str) -> i64 {
        self.query_integers(&format!("SELECT count(*) FROM {from_clause}"))[0]
    }
}

#[track_caller]
fn run_sqlite(path: &Path, sql: &str) -> Vec<String> {
    let connection = rusqlite::Connection::open(path).unwrap();
    connection.busy_timeout(WAIT_TIMEOUT).unwrap();

    let mut statements = rusqlite::Batch::new(&connection, sql);
    let mut rows = Vec::new();
    while let Some(mut statement) = statements.next().unwrap() {
        let column_count = statement.column_count();
        let format_row = |row: &rusqlite::Row<'_>| {
            let values: Vec<_> =
                (0..column_count).map(|index| format_value(row.get_ref_unwrap(index))).collect();
            Ok(values.join("\t"))
        };
        rows.extend(statement.query_map([], format_row).unwrap().map(Result::unwrap));
    }
    rows
}

fn format_value(value: ValueRef<'_>) -> String {
    match value {
        ValueRef::Null => String::new(),
        ValueRef::Integer(number) => number.to_string(),
        ValueRef::Real(number) => number.to_string(),
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => String::from_utf8_lossy(bytes).into(),
    }
}
