//! Publishes the rows of the outbox.
//!
//! Each queue has its own sender, which receives one page of rows at a time, so a queue that
//! rejects messages blocks no other queue.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::select_all;
use futures_util::{FutureExt, TryFutureExt};
use lina_core::{Destination, Error, ErrorKind, Message, Result};
use tokio::time::{sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::database_context::DatabaseContext;
use super::lease::{Lease, RENEW_INTERVAL};
use super::outbox_table::{MAX_ROWS_PER_STATEMENT, QueueHead};
use super::sql::Session;
use crate::context::Context;
use crate::forwarding::{InFlightItems, ScopedSender, StalledNodePolicy};
use crate::retry::{RetryLoop, compute_backoff};
use crate::runtime::deadline_after;

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(1);
const STANDBY_POLL_INTERVAL: Duration = Duration::from_millis(250);
const LISTEN_RETRY_DELAY: Duration = Duration::from_secs(1);
/// A relay that is idle for this long releases the lease, so that it makes no further writes.
const LEASE_IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const SENDER_IDLE_TIMEOUT: Duration = Duration::from_secs(60);

struct Relay {
    database: Arc<DatabaseContext>,
    context: Context,
    lease: Lease,
    /// By queue name.
    publishers: HashMap<String, QueuePublisher>,
    last_active_at: Instant,
    listener: Option<AbortOnDropHandle<()>>,
}

/// Publishes the rows of one queue.
struct QueuePublisher {
    sender: ScopedSender,
    /// The rows of the current page.
    in_flight: InFlightItems<Row>,
    last_active_at: Instant,
    opened_at: Instant,
    /// Whether this publisher has deferred rows because their node was stalled.
    has_deferred_rows: bool,
    /// The time from `opened_at` until the first partial page after rows were deferred. It is the
    /// time that was needed to process the initial backlog.
    catch_up_duration: Option<Duration>,
}

struct Row {
    id: i64,
    message: Message,
}

impl QueuePublisher {
    /// Returns true if the queue's deferred rows should be published again.
    fn should_retry_deferred_rows(&self) -> bool {
        if !self.in_flight.is_empty() {
            return false;
        }
        if !self.has_deferred_rows {
            // The rows were deferred by a previous relay.
            return true;
        }
        // If the rows are deferred again, they delay the other rows for `catch_up_duration`. This
        // condition limits such delays to a third of the time.
        let is_due =
            self.catch_up_duration.is_some_and(|duration| self.opened_at.elapsed() > duration * 3);
        is_due && self.sender.status.has_recovered_node()
    }

    /// Returns true if a page is in flight and all of its rows are settled.
    fn is_page_settled(&self) -> bool {
        !self.in_flight.is_empty() && self.sender.status.settled_end() >= self.in_flight.end_seq()
    }
}

enum PollResult {
    /// Rows were sent or settled.
    Published,
    Idle,
    /// Another relay holds the lease.
    Standby,
}

/// Publishes the outbox of `database` until its relay is stopped or its pool is closed.
pub(super) async fn run_relay(database: Arc<DatabaseContext>, context: Context) {
    let mut relay = Relay {
        database: database.clone(),
        context,
        lease: Lease::default(),
        publishers: HashMap::new(),
        last_active_at: Instant::now(),
        listener: None,
    };
    database.relay_cancellation.run_until_cancelled(relay.run_poll_loop()).await;

    relay.publishers.clear();
    if relay.lease.is_held
        && let Ok(mut session) = database.pool.acquire_session().await
    {
        let _ = relay.lease.release(&database, &mut *session).await;
    }
}

impl Relay {
    async fn run_poll_loop(&mut self) {
        let database = self.database.clone();
        warn_about_other_target(&database).await;

        let mut retry = RetryLoop::new("relaying", Destination::Queue("lina_outbox".into()));
        let mut idle_poll_count = 0_u32;
        while !database.pool.is_closed() {
            let earliest_next_poll = deadline_after(MIN_POLL_INTERVAL);
            let result = match self.poll_outbox().await {
                Ok(result) => result,
                Err(_) if database.pool.is_closed() => return,
                Err(error) => {
                    // Another relay may take over the rows before the next attempt.
                    self.publishers.clear();
                    sleep(retry.record_failure(&database.dialect.convert_error(&error))).await;
                    continue;
                }
            };
            retry.record_success();

            match result {
                PollResult::Published => idle_poll_count = 1,
                PollResult::Idle => idle_poll_count = idle_poll_count.saturating_add(1),
                PollResult::Standby => {
                    sleep(STANDBY_POLL_INTERVAL).await;
                    continue;
                }
            }

            let poll_interval = self.get_poll_interval(idle_poll_count);
            let notified = async {
                sleep_until(earliest_next_poll).await;
                database.relay_wakeup.notified().await;
            };
            tokio::select! {
                // A writer notifies the relay before it commits, so the backoff restarts.
                () = notified => idle_poll_count = 0,
                () = wait_for_settled_page(&self.publishers, poll_interval) => {}
            }
        }
    }

    fn get_poll_interval(&self, idle_poll_count: u32) -> Duration {
        let mut max_interval = self.database.dialect.max_poll_interval;
        if self.lease.is_held {
            max_interval = max_interval.min(RENEW_INTERVAL);
        }
        compute_backoff(MIN_POLL_INTERVAL, max_interval, idle_poll_count)
    }

    /// Completes the settled pages, updates the lease, and sends the next page of each queue.
    async fn poll_outbox(&mut self) -> sqlx::Result<PollResult> {
        let database = self.database.clone();
        let session = &mut *database.pool.acquire_session().await?;
        let started_at = Instant::now();
        let mut has_published = self.complete_settled_pages(session, started_at).await?;
        // A sender that has deferred rows closes when the ring changes.
        self.publishers.retain(|_, publisher| !publisher.sender.status.is_closed());

        let heads = database.outbox.list_queue_heads(session).await?;
        if heads.is_empty() {
            self.publishers.retain(|_, publisher| {
                publisher.in_flight.is_empty()
                    && publisher.last_active_at.elapsed() < SENDER_IDLE_TIMEOUT
            });
            if self.last_active_at.elapsed() >= LEASE_IDLE_TIMEOUT {
                self.lease.release(&database, session).await?;
            }
        } else if !self.update_lease(session, &heads).await? {
            self.publishers.clear();
            return Ok(PollResult::Standby);
        }

        let deferred_heads: Vec<_> = heads.iter().filter(|head| head.is_deferred).collect();
        for QueueHead { queue, .. } in &heads {
            self.last_active_at = Instant::now();
            self.listener.get_or_insert_with(|| {
                AbortOnDropHandle::new(tokio::spawn(listen_for_writes(database.clone())))
            });

            if deferred_heads.iter().any(|head| head.queue == *queue)
                && self.publishers.get(queue).is_none_or(QueuePublisher::should_retry_deferred_rows)
            {
                self.publishers.remove(queue);
                database.outbox.restore_deferred_rows(session, queue).await?;
            }

            if self.publishers.get(queue).is_none_or(|publisher| publisher.in_flight.is_empty()) {
                self.lease.renew_if_due(&database, session, started_at).await?;
                if !self.lease.is_held {
                    self.publishers.clear();
                    return Ok(PollResult::Standby);
                }
                has_published |= self.send_page(session, queue).await?;
            }
        }
        Ok(if has_published { PollResult::Published } else { PollResult::Idle })
    }

    /// Acquires or renews the lease, and returns true if this relay holds it. If every queue in
    /// `heads` is blocked, the lease is not renewed, so that another relay can take over.
    async fn update_lease(
        &mut self,
        session: &mut dyn Session,
        heads: &[QueueHead],
    ) -> sqlx::Result<bool> {
        let is_blocked = |head: &QueueHead| {
            let publisher = self.publishers.get(&head.queue);
            publisher.is_some_and(|publisher| publisher.sender.status.is_blocked())
        };
        if heads.iter().all(is_blocked) {
            self.lease.yield_to_standby(&self.database, session).await
        } else {
            self.lease.acquire_or_renew(&self.database, session).await
        }
    }

    /// Deletes, defers or parks the rows of each settled page. Returns true if there was such a
    /// page.
    async fn complete_settled_pages(
        &mut self,
        session: &mut dyn Session,
        poll_started_at: Instant,
    ) -> sqlx::Result<bool> {
        let database = &self.database;
        let mut has_settled_page = false;
        for (queue, publisher) in &mut self.publishers {
            if !publisher.is_page_settled() {
                continue;
            }

            let mut confirmed_ids = Vec::with_capacity(publisher.in_flight.len());
            let mut deferred_ids = Vec::new();
            for (row, outcome) in publisher.in_flight.drain_settled(&publisher.sender.status) {
                match outcome {
                    Ok(()) => confirmed_ids.push(row.id),
                    Err(error) if error.kind() == ErrorKind::Unreachable => {
                        deferred_ids.push(row.id);
                    }
                    Err(error) => {
                        self.lease.renew_if_due(database, session, poll_started_at).await?;
                        park_row(database, session, queue, row.id, Some(row.message), &error)
                            .await?;
                    }
                }
            }

            self.lease.renew_if_due(database, session, poll_started_at).await?;
            publisher.has_deferred_rows |= !deferred_ids.is_empty();
            database.outbox.defer_rows(session, queue, deferred_ids).await?;
            database.outbox.delete_rows(session, queue, confirmed_ids).await?;
            publisher.last_active_at = Instant::now();
            has_settled_page = true;
        }
        Ok(has_settled_page)
    }

    /// Reads the first page of `queue`, and appends it to the queue's sender. Returns true if the
    /// page has at least one row.
    async fn send_page(&mut self, session: &mut dyn Session, queue: &str) -> sqlx::Result<bool> {
        let destination: Result<Destination> = queue.parse();
        let page = self.database.outbox.read_page(session, queue).await?;
        let has_rows = !page.is_empty();
        if let Some(publisher) = self.publishers.get_mut(queue)
            && publisher.has_deferred_rows
            && page.len() < MAX_ROWS_PER_STATEMENT
        {
            publisher.catch_up_duration.get_or_insert(publisher.opened_at.elapsed());
        }

        for (id, decoded) in page {
            let (destination, message) = match (destination.as_ref().map_err(Error::clone), decoded)
            {
                (Ok(destination), Ok(message)) => (destination, message),
                (Err(error), _) | (_, Err(error)) => {
                    park_row(&self.database, session, queue, id, None, &error).await?;
                    continue;
                }
            };
            if !self.publishers.contains_key(queue) {
                self.publishers.insert(queue.into(), self.open_publisher(queue, destination));
            }
            let Some(publisher) = self.publishers.get_mut(queue) else { break };
            // A page always fits in the buffer, so this fails only when the client closes.
            let Ok(seq) = publisher.sender.append(message.clone(), Duration::ZERO).await else {
                break;
            };
            publisher.in_flight.push(seq, Row { id, message });
        }
        Ok(has_rows)
    }

    fn open_publisher(&self, queue: &str, destination: &Destination) -> QueuePublisher {
        let sender =
            ScopedSender::for_queue(&self.context, destination.clone(), StalledNodePolicy::Defer);
        let mut statuses = self.database.queue_statuses.lock();
        statuses.retain(|other_queue, _| self.publishers.contains_key(other_queue));
        statuses.insert(queue.into(), sender.status.clone());

        let now = Instant::now();
        QueuePublisher {
            sender,
            in_flight: InFlightItems::default(),
            last_active_at: now,
            opened_at: now,
            has_deferred_rows: false,
            catch_up_duration: None,
        }
    }
}

/// Waits for at most `timeout` until a publisher's page is settled or its sender closes.
async fn wait_for_settled_page(publishers: &HashMap<String, QueuePublisher>, timeout: Duration) {
    let mut waits = vec![sleep(timeout).boxed()];
    for QueuePublisher { sender, in_flight, .. } in publishers.values() {
        if !in_flight.is_empty() {
            waits
                .push(sender.status.wait_settled(in_flight.end_seq()).unwrap_or_else(drop).boxed());
        }
    }
    select_all(waits).await;
}

async fn warn_about_other_target(database: &Arc<DatabaseContext>) {
    let query = database
        .with_session(|database, session| database.outbox.find_other_target(session).boxed());
    if let Ok(Some(target)) = query.await {
        tracing::warn!(
            "the outbox also has rows for the target {target}, which this process does not publish"
        );
    }
}

async fn park_row(
    database: &DatabaseContext,
    session: &mut dyn Session,
    queue: &str,
    id: i64,
    message: Option<Message>,
    reason: &Error,
) -> sqlx::Result<()> {
    tracing::warn!(queue, "parking outbox row {id}: {reason}");
    database.outbox.park_row(session, (queue, id), message, reason).await
}

/// Wakes the relay on the database's notifications. The relay also polls, so a failure here only
/// adds latency.
async fn listen_for_writes(database: Arc<DatabaseContext>) {
    loop {
        let _ = database.pool.forward_notifications(&database.relay_wakeup).await;
        sleep(LISTEN_RETRY_DELAY).await;
    }
}
