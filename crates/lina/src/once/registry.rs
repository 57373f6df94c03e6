//! Opens the databases of one client, and closes them at shutdown.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use futures_util::future::join_all;
use lina_core::Result;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::database_context::DatabaseContext;
use super::sql::{ErrorClass, Session, SessionPool};
use super::{Database, Store};
use crate::context::OwnedContext;
use crate::forwarding::Backlog;
use crate::runtime::RuntimeHandle;

/// The `DatabaseContext` of each pool that a client uses.
#[derive(Default)]
pub(crate) struct DatabaseRegistry {
    /// Keyed by the address of `Pool::options()`. Each value holds a clone of the pool, so the
    /// address is not reused.
    by_pool: Mutex<HashMap<usize, Arc<DatabaseContext>>>,
    /// Appended to each consumer's name, so that test harnesses on one database share no inbox.
    pub(crate) inbox_namespace: OnceLock<String>,
}

impl DatabaseRegistry {
    pub(crate) fn for_client(context: &OwnedContext) -> Arc<Self> {
        context.get_service(Arc::default)
    }

    /// Flushes the outboxes until `deadline`, stops the relays, and returns the remaining backlogs.
    pub(crate) async fn close(&self, runtime: RuntimeHandle, deadline: Instant) -> Vec<Backlog> {
        let databases: Vec<_> = self.by_pool.lock().drain().map(|(_, database)| database).collect();
        let close_all = async move {
            Ok(join_all(databases.iter().map(|database| database.close(deadline))).await.concat())
        };
        runtime.run(close_all).await.unwrap_or_default()
    }

    fn get_or_insert<DB: Database>(
        &self,
        context: &OwnedContext,
        store: &Store<DB>,
    ) -> Arc<DatabaseContext> {
        let mut by_pool = self.by_pool.lock();
        by_pool.retain(|_, database| !database.pool.is_closed());

        let address = std::ptr::from_ref(store.pool.options()).addr();
        let database = by_pool.entry(address).or_insert_with(|| {
            let sessions = create_session_pool(context, store, Arc::default());
            Arc::new(DatabaseContext::new(sessions, &context.topology.target))
        });
        database.clone()
    }
}

/// Prepares the tables of `store`, checks its durability setting, and starts its relay.
///
/// Returns the state that all users of the pool share, and the sessions for this caller.
pub(super) async fn open_database<DB: Database>(
    context: &OwnedContext,
    store: &Store<DB>,
) -> Result<(Arc<DatabaseContext>, SessionPool<DB>)> {
    if context.stop_token.is_cancelled() {
        return Err(crate::runtime::closed_error());
    }

    let dialect = DB::DIALECT;
    let database = DatabaseRegistry::for_client(context).get_or_insert(context, store);
    let mut sessions = create_session_pool(context, store, database.writer_mutex.clone());
    let mut session = sessions.acquire().await.map_err(|error| dialect.convert_error(&error))?;
    store.prepare_database(&mut session).await?;

    if let Some(setting) = &dialect.durability_setting {
        let select = dialect.build_statement(setting.unsafe_value_query);
        let unsafe_value = match session.execute(select).await {
            Ok(result) => result.first_number(),
            // A MySQL-compatible server may not have the setting.
            Err(error) if dialect.classify_error(&error) == ErrorClass::Rejected => None,
            Err(error) => return Err(dialect.convert_error(&error)),
        };
        if setting.is_per_connection {
            sessions.overridden_durability = unsafe_value;
        } else if let Some(value) = unsafe_value {
            database.log_unsafe_durability(value);
        }
    }
    drop(session);

    if store.runs_relay {
        database.start_relay(context);
    }
    Ok((database, sessions))
}

fn create_session_pool<DB: Database>(
    context: &OwnedContext,
    store: &Store<DB>,
    writer_mutex: Arc<tokio::sync::Mutex<()>>,
) -> SessionPool<DB> {
    SessionPool {
        pool: store.pool.clone(),
        timeout: store.timeout,
        runtime: context.runtime,
        writer_mutex,
        overridden_durability: None,
    }
}
