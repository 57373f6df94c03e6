//! The database settings of a `once` consumer or an outbox.

use std::time::Duration;

use lina_core::{Error, Result};
use sqlx::Pool;

use super::sql::{PooledSession, Session};
use super::{Database, schema};

const DEFAULT_STATEMENT_TIMEOUT: Duration = Duration::from_secs(30);

/// A connection pool and Lina's settings for it.
///
/// Every method that accepts a `Store` also accepts a plain pool, which gets the default settings.
#[derive(Debug)]
#[must_use]
pub struct Store<DB: Database> {
    pub(super) pool: Pool<DB>,
    pub(super) timeout: Duration,
    pub(super) runs_relay: bool,
    creates_tables: bool,
}

impl<DB: Database> Store<DB> {
    /// Creates a store with the default settings.
    pub fn new(pool: Pool<DB>) -> Self {
        Self { pool, timeout: DEFAULT_STATEMENT_TIMEOUT, runs_relay: true, creates_tables: true }
    }

    /// Sets whether Lina creates missing tables at start-up. The default is true.
    ///
    /// With false, run [`Database::TABLES`] in your own migration.
    pub fn create_tables(mut self, enabled: bool) -> Self {
        self.creates_tables = enabled;
        self
    }

    /// Sets whether this process runs a relay, which publishes the outbox. The default is true.
    pub fn relay(mut self, enabled: bool) -> Self {
        self.runs_relay = enabled;
        self
    }

    /// Sets the timeout of Lina's own statements. After a timeout, Lina treats the connection as
    /// lost. The default is 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Checks autocommit and the schema version, and creates missing tables if that is enabled.
    pub(super) async fn prepare_database(&self, session: &mut PooledSession<DB>) -> Result<()> {
        let dialect = DB::DIALECT;
        if let Some(sql) = dialect.autocommit_query {
            let result = session.execute(dialect.build_statement(sql)).await;
            if result.map_err(|error| dialect.convert_error(&error))?.first_number() == Some(0) {
                return Err(Error::invalid("the pool's connections must have autocommit on"));
            }
        }

        if self.creates_tables {
            schema::create_missing_tables(session, DB::TABLES).await
        } else {
            schema::check_version(dialect, session).await
        }
    }
}

impl<DB: Database> Clone for Store<DB> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), ..*self }
    }
}

impl<DB: Database> From<Pool<DB>> for Store<DB> {
    fn from(pool: Pool<DB>) -> Self {
        Self::new(pool)
    }
}

impl<DB: Database> From<&Pool<DB>> for Store<DB> {
    fn from(pool: &Pool<DB>) -> Self {
        Self::new(pool.clone())
    }
}
