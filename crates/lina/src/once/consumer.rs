//! The builder and the start-up of a `once` consumer.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, OptionFuture};
use lina_core::{Error, ErrorKind, Id, Message, Result};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::batch_sizer::BatchSizer;
use super::database_context::DatabaseContext;
use super::inbox::Inbox;
use super::registry::{DatabaseRegistry, open_database};
use super::retention::prune_periodically;
use super::runner::{HandlerKind, IdExtractor, TransactionRunner};
use super::sql::SessionPool;
use super::tx::box_handler;
use super::{Database, OnceStats, Store, Tx, TxFn};
use crate::consumer::{Consumer, Failure, JobError};
use crate::context::OwnedContext;
use crate::retry::RetryLoop;
use crate::runtime::deadline_after;

const MAX_NAME_BYTES: usize = 200;
const DEFAULT_MAX_BATCH_SIZE: usize = 256;
/// Limits the default prefetch when Lina chooses the batch size. It is enough for 8 connections.
/// With more, a consumer with a slow handler would prefetch messages that other replicas could run.
const MAX_DEFAULT_PREFETCH: usize = 4096;
/// Without a timeout, a handler would wait forever on a database host that no longer responds.
const DEFAULT_HANDLER_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a stopped consumer waits for the relay to publish the outbox.
const FINAL_FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// The builder of a consumer whose effects commit exactly once. [`Consumer::once`] creates it.
#[must_use]
pub struct Once<DB: Database> {
    consumer: Consumer,
    name: String,
    store: Store<DB>,
    max_batch_size: usize,
    id_extractor: Option<IdExtractor>,
    retention: Option<Duration>,
    stats: OnceStats,
    startup_check: Option<StartupCheck>,
}

type StartupCheck = Box<dyn Fn() -> BoxFuture<'static, Result<()>> + Send + Sync>;

/// The database handles of a consumer that is registered in `lina_consumers`.
struct Registration<DB: Database> {
    database: Arc<DatabaseContext>,
    sessions: SessionPool<DB>,
    inbox: Inbox,
}

impl Consumer {
    /// Makes each message's effects on a database commit exactly once. `store` is usually a pool.
    ///
    /// Duplicates are detected per `name` and queue, so all replicas of a service must use the same
    /// `name`. Apply the other consumer settings before this call. The default handler timeout is
    /// 10 minutes.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # async fn example(lina: lina::Lina) -> lina::Result<()> {
    /// # let pool = lina::sqlx::PgPool::connect_lazy("").unwrap();
    /// lina.consumer("orders")
    ///     .once("billing", pool)
    ///     .run(async |tx, message| {
    ///         let insert = lina::sqlx::query("INSERT INTO sales VALUES ($1)").bind(message.text()?);
    ///         insert.execute(tx.connection()).await?;
    ///         Ok(())
    ///     })
    ///     .await?;
    /// # Ok(()) }
    /// ```
    pub fn once<DB: Database>(self, name: &str, store: impl Into<Store<DB>>) -> Once<DB> {
        Once {
            consumer: self,
            name: name.into(),
            store: store.into(),
            max_batch_size: DEFAULT_MAX_BATCH_SIZE,
            id_extractor: None,
            retention: None,
            stats: OnceStats::default(),
            startup_check: None,
        }
    }
}

impl<DB: Database> Once<DB> {
    /// Sets the maximum number of messages per transaction for [`run`](Self::run).
    ///
    /// The default is 256. Lina uses smaller batches while handlers are slow or transactions
    /// conflict, and never waits for a batch to fill.
    pub fn batch(mut self, max_size: usize) -> Self {
        self.max_batch_size = max_size;
        self
    }

    /// Sets the function that returns the deduplication id of a message.
    ///
    /// Use it if senders put the id in the body or a header, or use a new id for a resend.
    /// By default Lina uses [`Message::id`], and dead-letters a message that has none.
    pub fn id_from<I: Into<Id>>(
        mut self,
        extract_id: impl Fn(&Message) -> Result<I, Failure> + Send + Sync + 'static,
    ) -> Self {
        self.id_extractor = Some(Box::new(move |message| extract_id(message).map(Into::into)));
        self
    }

    /// Prunes each id from the inbox `period` after it was handled. By default no id is pruned.
    ///
    /// A message that is at least as old as a pruned id may be a duplicate. Unless its id is still
    /// in the inbox, it is dead-lettered as unverifiable. The id of a message with no creation time
    /// is never pruned.
    pub fn retention(mut self, period: Duration) -> Self {
        self.retention = Some(period);
        self
    }

    /// Runs `check` at start-up, before Lina creates its tables or receives a message.
    ///
    /// Use it to validate the handler's SQL. After an error of the kind
    /// [`Unreachable`](ErrorKind::Unreachable), from `check` or from the database, Lina repeats the
    /// start-up with a backoff, so `check` can run several times. Any other error stops the
    /// consumer. [`classify_error`](super::classify_error) returns the kind of an sqlx error.
    pub fn startup_check<Fut>(mut self, check: impl Fn() -> Fut + Send + Sync + 'static) -> Self
    where
        Fut: Future<Output = Result<()>> + Send + 'static,
    {
        self.startup_check = Some(Box::new(move || Box::pin(check())));
        self
    }

    /// Returns the consumer's counters, which can be read while it runs.
    pub fn counts(&self) -> OnceStats {
        self.stats.clone()
    }

    /// Runs `handler` for each new message, like [`Consumer::run`].
    ///
    /// Messages that have already been received share a transaction. If one fails, the others are
    /// rolled back and run again, so effects outside the database can repeat. Middleware runs
    /// inside the transaction. While the database is down, the consumer pauses and counts no
    /// attempts.
    pub async fn run<F>(self, handler: F) -> Result<()>
    where
        F: AsyncFnOnce(&mut Tx<DB>, Message) -> Result<(), Failure>,
        F: for<'a> TxFn<'a, DB, Message, Result<(), Failure>> + Clone + Send + Sync + 'static,
    {
        self.run_handler(1, HandlerKind::PerMessage(box_handler(handler))).await
    }

    /// Like [`run`](Self::run), but passes up to `max_size` new messages per call and transaction.
    /// Use it for a handler that writes many rows in one statement.
    pub async fn run_batches<F>(self, max_size: usize, handler: F) -> Result<()>
    where
        F: AsyncFnOnce(&mut Tx<DB>, Vec<Message>) -> Result<(), Failure>,
        F: for<'a> TxFn<'a, DB, Vec<Message>, Result<(), Failure>> + Clone + Send + Sync + 'static,
    {
        self.batch(max_size).run_handler(max_size, HandlerKind::Batch(box_handler(handler))).await
    }

    async fn run_handler(self, initial_batch_size: usize, handler: HandlerKind<DB>) -> Result<()> {
        let handler = Arc::new(handler);
        let run_job = move |runner: Arc<TransactionRunner<DB>>, messages| {
            let handler = handler.clone();
            async move { runner.process_batch(messages, &handler).await }
        };
        self.run_jobs(initial_batch_size, run_job).await
    }

    /// Starts the consumer, and calls `run_job` for each batch of messages until it stops.
    pub(super) async fn run_jobs<Fut>(
        mut self,
        initial_batch_size: usize,
        run_job: impl Fn(Arc<TransactionRunner<DB>>, Vec<Message>) -> Fut
        + Clone
        + Send
        + Sync
        + 'static,
    ) -> Result<()>
    where
        Fut: Future<Output = Result<(), JobError>> + Send + 'static,
    {
        let batch_sizer = BatchSizer::new(initial_batch_size, Instant::now());
        validate_consumer_name(&self.name)?;
        self.configure_consumer(&batch_sizer)?;
        let Some(Registration { database, sessions, inbox }) = self.register_with_retry().await?
        else {
            return Ok(());
        };

        let Self { mut consumer, id_extractor, retention, stats, store, .. } = self;
        let context = consumer.context.clone();
        let _prune_task = retention.map(|period| {
            AbortOnDropHandle::new(tokio::spawn(prune_periodically(
                database.clone(),
                inbox,
                period,
            )))
        });
        let runner = Arc::new(TransactionRunner {
            database: database.clone(),
            sessions,
            topology: context.topology.clone(),
            queue: consumer.options.queue.clone(),
            inbox,
            id_extractor,
            layers: consumer.take_layers(),
            // The runner applies the timeout, so that it excludes Lina's own statements.
            handler_timeout: consumer
                .options
                .handler_timeout
                .take()
                .or(Some(DEFAULT_HANDLER_TIMEOUT)),
            batch_sizer,
            stats,
            prune_watermark: AtomicI64::new(0),
            handler_committed: Notify::new(),
        });

        let job_runner = runner.clone();
        let consume = consumer.run_jobs(move |messages| run_job(job_runner.clone(), messages));
        tokio::select! {
            biased;
            () = runner.handler_committed.notified() => return Err(Error::invalid(
                "the handler committed the transaction, so its effects cannot be exactly-once. \
                 Its messages remain in the queue, and some of their effects are committed"
            )),
            result = consume => result?,
        }

        if store.runs_relay {
            let flush = tokio::time::timeout(FINAL_FLUSH_TIMEOUT, database.wait_until_flushed());
            context.consumer_stop_token.run_until_cancelled(flush).await;
        }
        Ok(())
    }

    /// Applies the batch settings to the underlying consumer, and validates its options.
    fn configure_consumer(&mut self, batch_sizer: &BatchSizer) -> Result<()> {
        let consumer = &mut self.consumer;
        consumer.options.max_batch_size = self.max_batch_size;
        consumer.options.adaptive_batch_size = Some(batch_sizer.batch_size.clone());
        consumer.options.has_inbox = true;

        let has_default_prefetch = consumer.requested_prefetch.is_none();
        consumer.validate_options()?;
        if has_default_prefetch {
            let options = &consumer.options;
            let max_prefetch = MAX_DEFAULT_PREFETCH
                .max(options.get_current_batch_limit() * options.concurrency * 2);
            consumer.requested_prefetch = Some(options.prefetch.min(max_prefetch));
        }
        Ok(())
    }

    /// Retries the registration while the database is unreachable, up to the consumer's idle
    /// timeout. Returns `None` if the consumer is stopped first.
    async fn register_with_retry(&mut self) -> Result<Option<Registration<DB>>> {
        let Self { consumer, name, store, startup_check, .. } = self;
        let Consumer { context, options, stop_signal, .. } = consumer;
        let queue = options.queue.to_string();
        let deadline = options.idle_timeout.map(deadline_after);

        let mut retry = RetryLoop::new("consuming", options.queue.clone());
        let register = || register_consumer(context, store, startup_check.as_ref(), name, &queue);
        let is_retryable = |error: &Error| {
            error.kind() == ErrorKind::Unreachable
                && deadline.is_none_or(|deadline| tokio::time::Instant::now() < deadline)
        };
        tokio::select! {
            result = retry.run(register, is_retryable) => result.map(Some),
            Some(()) = OptionFuture::from(stop_signal.as_mut()) => Ok(None),
            () = context.consumer_stop_token.cancelled() => Ok(None),
        }
    }
}

impl<DB: Database> fmt::Debug for Once<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Once")
            .field("consumer", &self.consumer)
            .field("name", &self.name)
            .field("max_batch_size", &self.max_batch_size)
            .field("retention", &self.retention)
            .finish_non_exhaustive()
    }
}

fn validate_consumer_name(name: &str) -> Result<()> {
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains(char::is_control) {
        return Err(Error::invalid(format_args!(
            "invalid consumer name {name:?}: expected 1 to {MAX_NAME_BYTES} bytes and no control \
             characters"
        )));
    }
    Ok(())
}

async fn register_consumer<DB: Database>(
    context: &OwnedContext,
    store: &Store<DB>,
    startup_check: Option<&StartupCheck>,
    name: &str,
    queue: &str,
) -> Result<Registration<DB>> {
    if let Some(check) = startup_check {
        check().await?;
    }

    let qualified_name = match DatabaseRegistry::for_client(context).inbox_namespace.get() {
        Some(namespace) => format!("{name}@{namespace}"),
        None => name.into(),
    };
    let (database, sessions) = open_database(context, store).await?;

    let convert_error = |error| DB::DIALECT.convert_error(&error);
    let mut session = sessions.acquire().await.map_err(convert_error)?;
    let inbox = Inbox::register_consumer(DB::DIALECT, &mut session, &qualified_name, queue)
        .await
        .map_err(convert_error)?;
    Ok(Registration { database, sessions, inbox })
}
