//! Runs actions whose effects commit exactly once.
//!
//! The reply is stored in the inbox with the request's id, so every delivery gets the same reply.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use lina_core::{Error, Message, Result, codec};
use parking_lot::Mutex;

use super::error::unavailable_error;
use super::outbox_table::encode_message;
use super::runner::{HandlerKind, TransactionRunner};
use super::tx::{Handler, box_handler};
use super::{Database, Store, Tx, TxFn};
use crate::actions::{
    Action, Handlers, Replier, Worker, create_failure_reply, run_with_deadline, wire,
};
use crate::consumer::{Consumer, Failure, FailureKind, JobError};

/// The default concurrency is the size of the pool, up to this limit.
const MAX_DEFAULT_CONCURRENCY: u32 = 200;

/// The inner result is the action's own, and is sent to the caller. The outer error is for other
/// failures, such as a database error, which Lina may retry without a reply.
type HandlerResult<A> = Result<Result<<A as Action>::Output, <A as Action>::Error>, Failure>;
/// A handler that takes a request and returns its reply.
type ReplyHandler<DB> = Handler<DB, Message, Result<Message, Failure>>;

/// The builder of a worker whose actions commit exactly once. [`Worker::once`] creates it.
#[must_use]
pub struct OnceWorker<DB: Database> {
    worker: Worker,
    name: String,
    store: Store<DB>,
    retention: Option<Duration>,
    handlers: Handlers<ReplyHandler<DB>>,
}

impl Worker {
    /// Runs each action in its own transaction, like [`Consumer::once`]. A redelivered action does
    /// not run again, and gets the stored reply of its first run.
    ///
    /// Apply the worker's settings before this call, and add the handlers after it. The default
    /// concurrency is the size of the pool, up to 200.
    pub fn once<DB: Database>(self, name: &str, store: impl Into<Store<DB>>) -> OnceWorker<DB> {
        OnceWorker {
            worker: self,
            name: name.into(),
            store: store.into(),
            retention: None,
            handlers: Handlers::default(),
        }
    }
}

impl<DB: Database> OnceWorker<DB> {
    /// Runs `handler` for actions of type `A`. The handler returns `Ok(Ok(output))` to commit, or
    /// `Ok(Err(error))` to roll back and reply with the action's own error.
    ///
    /// Propagate database errors with `?`. After a deadlock or an outage, the action is retried
    /// until its deadline. After any other failure, Lina rolls back and replies with that failure.
    pub fn on<A: Action, F>(mut self, handler: F) -> Self
    where
        F: AsyncFnOnce(&mut Tx<DB>, A) -> HandlerResult<A>,
        F: for<'a> TxFn<'a, DB, A, HandlerResult<A>> + Clone + Send + Sync + 'static,
    {
        let handler = box_handler::<DB, A, HandlerResult<A>>(handler);
        let reply_handler: ReplyHandler<DB> = Arc::new(move |tx, request| {
            let handler = handler.clone();
            Box::pin(async move {
                let action = wire::decode_request(&request)?;
                wire::encode_reply::<A>(handler(tx, action).await?)
            })
        });
        self.handlers.add(A::NAME, reply_handler);
        self
    }

    /// Prunes ids and replies after `period`, like [`Once::retention`](super::Once::retention).
    pub fn retention(mut self, period: Duration) -> Self {
        self.retention = Some(period);
        self
    }

    /// Runs actions until the worker stops, like [`Worker::run`].
    pub async fn run(self) -> Result<()> {
        let Self { worker, name, store, retention, handlers } = self;
        if !worker.handlers.by_name.is_empty() {
            return Err(Error::invalid("`on` must be called after `once`, not before it"));
        }

        let handlers = Arc::new(handlers);
        let pool_size = store.pool.options().get_max_connections();
        let default_concurrency = pool_size.min(MAX_DEFAULT_CONCURRENCY) as usize;
        let consumers = worker.into_consumers(&handlers, default_concurrency).await?;

        let run_consumer = |(consumer, default_action): (Consumer, Option<&'static str>)| {
            let handlers = handlers.clone();
            let replier = Replier::for_client(&consumer.context);
            let mut once = consumer.once(&name, store.clone()).batch(1);
            if let Some(period) = retention {
                once = once.retention(period);
            }

            once.run_jobs(1, move |runner, mut requests| {
                let handlers = handlers.clone();
                let replier = replier.clone();
                async move {
                    let Some(request) = requests.pop() else { return Ok(()) };
                    let handler = create_dispatcher(handlers, default_action);
                    match process_request(&runner, &request, handler).await {
                        Ok(reply) => Ok(replier.send(&request, reply).await?),
                        Err(_) if request.is_past_deadline() => Ok(()),
                        Err(error) => Err(error),
                    }
                }
            })
        };
        try_join_all(consumers.into_iter().map(run_consumer)).await?;
        Ok(())
    }
}

impl<DB: Database> fmt::Debug for OnceWorker<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OnceWorker")
            .field("name", &self.name)
            .field("actions", &self.handlers.by_name.keys())
            .field("retention", &self.retention)
            .finish_non_exhaustive()
    }
}

/// Returns a handler that dispatches by the request's action name, or else by `default_action`.
fn create_dispatcher<DB: Database>(
    handlers: Arc<Handlers<ReplyHandler<DB>>>,
    default_action: Option<&'static str>,
) -> ReplyHandler<DB> {
    Arc::new(move |tx, request| match handlers.find(&request, default_action) {
        Ok(handler) => handler(tx, request),
        Err(failure) => Box::pin(std::future::ready(Err(failure))),
    })
}

/// Returns the reply to send for `request`. If `handler` fails, the reply describes the failure.
async fn process_request<DB: Database>(
    runner: &TransactionRunner<DB>,
    request: &Message,
    handler: ReplyHandler<DB>,
) -> Result<Message, JobError> {
    let failure = match commit_reply(runner, request, handler, HandlerKind::PerMessage).await {
        Err(JobError::Failed(failure) | JobError::FailedAt(_, failure))
            if failure.kind != FailureKind::Unavailable && !request.is_past_deadline() =>
        {
            failure
        }
        result => return result,
    };
    let reply = create_failure_reply(request, &failure).ok_or(failure)?;

    // Store the failure reply too. Otherwise a redelivery could commit the action after the caller
    // has received the failure.
    let stored_reply = reply.clone();
    let failure_handler: ReplyHandler<DB> =
        Arc::new(move |_, _| Box::pin(std::future::ready(Ok(stored_reply.clone()))));
    match commit_reply(runner, request, failure_handler, HandlerKind::Internal).await {
        // The request has no id or is unverifiable, so no redelivery can commit either.
        Err(JobError::FailedAt(_, failure)) if failure.kind == FailureKind::Permanent => Ok(reply),
        result => result,
    }
}

/// The state that [`commit_reply`] shares with its handler.
struct PendingRequest {
    inbox_id: Vec<u8>,
    request: Message,
    /// Remains `None` if the request is a duplicate, because the handler does not run.
    reply: Mutex<Option<Message>>,
}

/// Runs `reply_handler` in a transaction that also stores its reply, and returns that reply. For a
/// duplicate request, returns the stored reply of the earlier run.
async fn commit_reply<DB: Database>(
    runner: &TransactionRunner<DB>,
    request: &Message,
    reply_handler: ReplyHandler<DB>,
    wrap_handler: fn(Handler<DB, Message>) -> HandlerKind<DB>,
) -> Result<Message, JobError> {
    let inbox = runner.inbox;
    let entry =
        runner.create_inbox_entry(request).map_err(|failure| JobError::FailedAt(0, failure))?;
    let pending = Arc::new(PendingRequest {
        inbox_id: entry.id,
        request: request.clone(),
        reply: Mutex::new(None),
    });

    let handler_pending = pending.clone();
    let handler: Handler<DB, Message> = Arc::new(move |tx, message| {
        let reply_handler = reply_handler.clone();
        let pending = handler_pending.clone();
        Box::pin(async move {
            let reply = run_with_deadline(&pending.request, reply_handler(tx, message)).await??;
            inbox.store_reply(&mut tx.session, &pending.inbox_id, &encode_message(&reply)).await?;
            *pending.reply.lock() = Some(reply);
            Ok(())
        })
    });
    runner.process_batch(vec![request.clone()], &wrap_handler(handler)).await?;
    if let Some(reply) = pending.reply.lock().take() {
        return Ok(reply);
    }

    let mut session = runner.sessions.acquire().await.map_err(unavailable_error::<DB>)?;
    let stored_reply =
        inbox.read_reply(&mut session, &pending.inbox_id).await.map_err(unavailable_error::<DB>)?;
    Ok(match stored_reply {
        Some(bytes) => codec::decode(bytes.into()).unwrap_or_else(wire::create_error_reply),
        None => wire::create_error_reply("the request was already handled, but no reply is stored"),
    })
}
