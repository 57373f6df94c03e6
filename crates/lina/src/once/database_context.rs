//! The state that the consumers, outboxes and relay of one client share for one connection pool.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use lina_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::outbox_table::OutboxTable;
use super::sql::{Dialect, Session, SessionPool};
use super::{Database, relay};
use crate::context::Context;
use crate::forwarding::{Backlog, ForwardingStatus};
use crate::retry::compute_backoff;
use crate::runtime::deadline_after;

/// The time allowed after the shutdown deadline to release the lease and count the remaining rows.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const MIN_FLUSH_POLL_INTERVAL: Duration = Duration::from_millis(2);
const MAX_FLUSH_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A [`SessionPool`] with its database type erased.
pub(super) trait AnyPool: Send + Sync {
    fn acquire_session(&self) -> BoxFuture<'_, sqlx::Result<Box<dyn Session>>>;

    /// Notifies `wakeup` for each outbox notification, until the connection is lost.
    fn forward_notifications<'a>(&'a self, wakeup: &'a Notify) -> BoxFuture<'a, sqlx::Result<()>>;

    fn is_closed(&self) -> bool;
}

impl<DB: Database> AnyPool for SessionPool<DB> {
    fn acquire_session(&self) -> BoxFuture<'_, sqlx::Result<Box<dyn Session>>> {
        async { Ok(Box::new(self.acquire().await?) as Box<dyn Session>) }.boxed()
    }

    fn forward_notifications<'a>(&'a self, wakeup: &'a Notify) -> BoxFuture<'a, sqlx::Result<()>> {
        DB::forward_notifications(&self.pool, wakeup)
    }

    fn is_closed(&self) -> bool {
        self.pool.is_closed()
    }
}

pub(super) struct DatabaseContext {
    pub(super) dialect: &'static Dialect,
    pub(super) pool: Arc<dyn AnyPool>,
    pub(super) outbox: OutboxTable,
    /// Wakes the relay after rows are inserted. The rows may not be committed yet.
    pub(super) relay_wakeup: Notify,
    /// The forwarding status of each queue that this process's relay publishes to.
    pub(super) queue_statuses: Mutex<HashMap<String, Arc<ForwardingStatus>>>,
    pub(super) relay_cancellation: CancellationToken,
    /// See [`SessionPool::writer_mutex`].
    pub(super) writer_mutex: Arc<tokio::sync::Mutex<()>>,
    relay_task: Mutex<Option<JoinHandle<()>>>,
    has_logged_unsafe_durability: AtomicBool,
}

impl DatabaseContext {
    pub(super) fn new<DB: Database>(sessions: SessionPool<DB>, target: &str) -> Self {
        Self {
            dialect: DB::DIALECT,
            writer_mutex: sessions.writer_mutex.clone(),
            pool: Arc::new(sessions),
            outbox: OutboxTable::new(DB::DIALECT, target),
            relay_wakeup: Notify::new(),
            queue_statuses: Mutex::default(),
            relay_cancellation: CancellationToken::new(),
            relay_task: Mutex::default(),
            has_logged_unsafe_durability: AtomicBool::new(false),
        }
    }

    /// Spawns the relay, unless it has already been started.
    pub(super) fn start_relay(self: &Arc<Self>, context: &Context) {
        self.relay_task.lock().get_or_insert_with(|| {
            let relay = relay::run_relay(self.clone(), context.clone());
            let relay = context.stop_token.clone().run_until_cancelled_owned(relay);
            context.runtime.tokio_handle().spawn(relay.map(drop))
        });
    }

    /// Logs an error for a durability setting that Lina cannot override, at most once per pool.
    pub(super) fn log_unsafe_durability(&self, value: i64) {
        if let Some(setting) = &self.dialect.durability_setting
            && !self.has_logged_unsafe_durability.swap(true, Relaxed)
        {
            tracing::error!(
                "{} is {value}, so a crash of the database host can undo a transaction after \
                 its messages were acknowledged or published; set it to {}",
                setting.name,
                setting.safe_value
            );
        }
    }

    /// Acquires a session, runs `operation` on it, and releases the session.
    pub(super) async fn with_session<T>(
        &self,
        operation: impl for<'a> FnOnce(&'a Self, &'a mut dyn Session) -> BoxFuture<'a, sqlx::Result<T>>,
    ) -> Result<T> {
        let convert_error = |error| self.dialect.convert_error(&error);
        let mut session = self.pool.acquire_session().await.map_err(convert_error)?;
        operation(self, &mut *session).await.map_err(convert_error)
    }

    /// Waits until any process has published or parked all rows that are committed now.
    pub(super) async fn wait_until_flushed(&self) -> Result<()> {
        let max_id = self
            .with_session(|database, session| database.outbox.read_max_id(session).boxed())
            .await?;
        for poll_count in 1.. {
            self.relay_wakeup.notify_one();
            let heads = self
                .with_session(|database, session| database.outbox.list_queue_heads(session).boxed())
                .await?;
            if heads.iter().all(|head| head.first_id > max_id) {
                break;
            }
            let delay =
                compute_backoff(MIN_FLUSH_POLL_INTERVAL, MAX_FLUSH_POLL_INTERVAL, poll_count);
            tokio::time::sleep(delay).await;
        }
        Ok(())
    }

    /// Returns the error for a flush that timed out. It includes a forwarding error, if any.
    pub(super) fn flush_timeout_error(&self) -> Error {
        let message = "timed out with unpublished messages in the outbox";
        let cause = self.queue_statuses.lock().values().find_map(|status| status.last_error());
        match cause {
            Some(cause) => Error::new(ErrorKind::Timeout, format_args!("{message}: {cause}")),
            None => Error::new(ErrorKind::Timeout, message),
        }
    }

    /// Returns the backlog of each queue that has rows in the outbox.
    pub(super) async fn read_backlogs(&self) -> Result<Vec<Backlog>> {
        let counts_by_queue = self
            .with_session(|database, session| database.outbox.count_rows(session).boxed())
            .await?;

        let statuses = self.queue_statuses.lock();
        let backlogs = counts_by_queue.into_iter().map(|(queue, counts)| {
            let status = statuses.get(&queue).cloned().unwrap_or_default();
            Backlog { parked: counts.parked, ..status.to_backlog(queue, counts.waiting) }
        });
        Ok(backlogs.collect())
    }

    /// Flushes the outbox until `deadline`, stops the relay, and returns the remaining backlogs.
    pub(super) async fn close(&self, deadline: Instant) -> Vec<Backlog> {
        let Some(relay_task) = self.relay_task.lock().take() else { return Vec::new() };
        let is_flushed =
            matches!(timeout_at(deadline, self.wait_until_flushed()).await, Ok(Ok(())));

        let count_and_stop = async {
            let backlogs = if is_flushed { Ok(Vec::new()) } else { self.read_backlogs().await };
            self.relay_cancellation.cancel();
            let _ = relay_task.await;
            backlogs
        };
        let backlogs = match timeout_at(deadline_after(CLOSE_TIMEOUT), count_and_stop).await {
            Ok(backlogs) => backlogs,
            Err(_) if is_flushed => Ok(Vec::new()),
            Err(_) => Err(self.flush_timeout_error()),
        };

        match backlogs {
            Ok(backlogs) => backlogs.into_iter().filter(|backlog| backlog.waiting > 0).collect(),
            Err(error) => {
                let error = error.context("cannot count the remaining outbox rows");
                let empty_backlog = ForwardingStatus::default().to_backlog("lina_outbox".into(), 0);
                vec![Backlog { last_error: Some(error), ..empty_backlog }]
            }
        }
    }
}
