//! Runs one transaction: claims the message ids, calls the handler, and commits.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use lina_core::{Destination, Id, Message};
use tokio::sync::Notify;
use tracing::{Instrument, Span};

use super::batch_sizer::{BatchSizer, MAX_HANDLER_TIME, estimate_batch_size};
use super::database_context::DatabaseContext;
use super::error::{TransactionError, unavailable_error};
use super::inbox::{Inbox, InboxEntry};
use super::sql::{ErrorClass, SessionPool, TransactionKind};
use super::tx::{Handler, HandlerState, SharedTx};
use super::{Database, OnceStats, Tx};
use crate::actions::DeadlineExceeded;
use crate::consumer::{
    Failure, JobError, Layers, Next, catch_panic_with_timeout, run_batch_with_middleware,
};
use crate::telemetry::SpanFactory;
use crate::topology::Topology;

/// A transaction starts no further message after its handlers have sent this many bytes.
const MAX_OUTGOING_BYTES: usize = 8 << 20;
/// If a larger outbox insert fails, the failure counts against the messages. A server closes the
/// connection when a statement is too large, which is indistinguishable from an outage.
const LARGE_INSERT_BYTES: usize = 1 << 20;

/// The function that `Once::id_from` sets.
pub(super) type IdExtractor = Box<dyn Fn(&Message) -> Result<Id, Failure> + Send + Sync>;

pub(super) enum HandlerKind<DB: Database> {
    /// A handler of Lina's own, which runs for each message and without middleware.
    Internal(Handler<DB, Message>),
    PerMessage(Handler<DB, Message>),
    Batch(Handler<DB, Vec<Message>>),
}

/// The state that all transactions of one consumer share.
pub(super) struct TransactionRunner<DB: Database> {
    pub(super) database: Arc<DatabaseContext>,
    pub(super) sessions: SessionPool<DB>,
    pub(super) topology: Arc<Topology>,
    pub(super) queue: Destination,
    pub(super) inbox: Inbox,
    pub(super) id_extractor: Option<IdExtractor>,
    pub(super) layers: Layers,
    pub(super) handler_timeout: Option<Duration>,
    pub(super) batch_sizer: BatchSizer,
    pub(super) stats: OnceStats,
    /// The [prune watermark](super::retention) as of the last transaction. Checking it first avoids
    /// running the handler for a message that cannot commit.
    pub(super) prune_watermark: AtomicI64,
    /// Notified when a handler has committed the transaction, which stops the consumer.
    pub(super) handler_committed: Notify,
}

/// The result of running the handlers of one transaction.
struct HandlerSummary {
    /// The number of leading messages that were handled or skipped as duplicates.
    processed_count: usize,
    handler_time: Duration,
}

impl<DB: Database> TransactionRunner<DB> {
    /// Processes `messages` in one transaction, and rolls back if any of them fails.
    pub(super) async fn process_batch(
        &self,
        messages: Vec<Message>,
        handler: &HandlerKind<DB>,
    ) -> Result<(), JobError> {
        let mut entries = Vec::with_capacity(messages.len());
        for (index, message) in messages.iter().enumerate() {
            let entry = self.create_inbox_entry(message);
            entries.push(entry.map_err(|failure| JobError::FailedAt(index, failure))?);
        }

        let session = self.sessions.acquire().await.map_err(unavailable_error::<DB>)?;
        let shared_tx = SharedTx::new(Tx::new(session, self.topology.clone()));
        let batch_id = rand::random();
        let result =
            match self.run_transaction(&shared_tx, &entries, batch_id, messages, handler).await {
                Ok(committed_count) if committed_count == entries.len() => Ok(()),
                Ok(committed_count) => Err(JobError::PartiallyCompleted(committed_count)),
                Err(error) => {
                    let tx = shared_tx.lock().await.take();
                    self.abort_transaction(tx, error, &entries, batch_id).await
                }
            };

        if matches!(result, Err(JobError::Conflict(_))) {
            self.batch_sizer.record_conflict(entries.len(), Instant::now());
        }
        result
    }

    /// Fails if `message` has no id, or if the id extractor fails.
    pub(super) fn create_inbox_entry(&self, message: &Message) -> Result<InboxEntry, Failure> {
        let id = match &self.id_extractor {
            Some(extract_id) => Some(extract_id(message)?),
            None => message.id().cloned(),
        };
        let entry = id.map(|id| InboxEntry::new(&id, message.created()));
        entry.filter(|entry| !entry.id.is_empty()).ok_or_else(|| {
            Failure::permanent("the message has no id, which is required to detect duplicates")
        })
    }

    /// Returns the number of leading messages that were committed.
    async fn run_transaction(
        &self,
        shared_tx: &SharedTx<DB>,
        entries: &[InboxEntry],
        batch_id: i64,
        messages: Vec<Message>,
        handler: &HandlerKind<DB>,
    ) -> Result<usize, TransactionError> {
        let started_at = Instant::now();
        let kind = if entries.len() > 1 { TransactionKind::Batch } else { TransactionKind::Single };
        let is_new = {
            let mut guard = shared_tx.lock().await;
            let session = &mut guard.as_mut().ok_or_else(transaction_ended_error)?.session;
            session.begin(kind).await.map_err(TransactionError::Internal)?;
            let claim_result = self.inbox.claim_ids(session, entries, batch_id).await;
            claim_result.map_err(TransactionError::Internal)?
        };
        check_prune_watermark(entries, &is_new, self.prune_watermark.load(Relaxed))?;

        let HandlerSummary { processed_count, handler_time } =
            self.run_handlers(shared_tx, messages, &is_new, handler).await?;

        let mut guard = shared_tx.lock().await;
        let tx = guard.as_mut().ok_or_else(transaction_ended_error)?;
        self.commit_transaction(tx, entries, &is_new, processed_count).await?;
        // Releases the connection.
        *guard = None;

        let new_count = is_new[..processed_count].iter().filter(|is_new| **is_new).count();
        self.stats.record_commit(new_count, processed_count - new_count);
        let overhead = started_at.elapsed().saturating_sub(handler_time);
        let estimated_size = if matches!(handler, HandlerKind::PerMessage(_)) && new_count > 0 {
            estimate_batch_size(new_count, handler_time, overhead)
        } else {
            usize::MAX
        };
        self.batch_sizer.record_commit(estimated_size, Instant::now());
        Ok(processed_count)
    }

    /// Runs `handler` for the new messages. A handler for single messages stops early when the
    /// transaction reaches `MAX_OUTGOING_BYTES` or `MAX_HANDLER_TIME`.
    async fn run_handlers(
        &self,
        shared_tx: &SharedTx<DB>,
        messages: Vec<Message>,
        is_new: &[bool],
        handler: &HandlerKind<DB>,
    ) -> Result<HandlerSummary, TransactionError> {
        let started_at = Instant::now();
        let mut processed_count = messages.len();
        let spans = SpanFactory(&*self.topology, &self.queue);
        let new_messages = messages.into_iter().enumerate().filter(|(index, _)| is_new[*index]);
        let layers = match handler {
            HandlerKind::Internal(_) => &Layers::default(),
            _ => &self.layers,
        };

        match handler {
            HandlerKind::PerMessage(handler) | HandlerKind::Internal(handler) => {
                let mut is_limit_reached = false;
                for (index, message) in new_messages {
                    if is_limit_reached {
                        processed_count = index;
                        break;
                    }
                    let span = spans.create_process_span(std::iter::once(&message));
                    let call = Next::new(layers, shared_tx.bind_handler(handler)).run(message);
                    let outgoing_bytes =
                        self.await_handler(shared_tx, Some(index), span, call).await?;
                    is_limit_reached = outgoing_bytes >= MAX_OUTGOING_BYTES
                        || started_at.elapsed() >= MAX_HANDLER_TIME;
                }
            }
            HandlerKind::Batch(handler) => {
                let batch: Vec<_> = new_messages.map(|(_, message)| message).collect();
                if !batch.is_empty() {
                    let span = spans.create_process_span(batch.iter());
                    let call =
                        run_batch_with_middleware(layers, batch, shared_tx.bind_handler(handler));
                    self.await_handler(shared_tx, None, span, call).await?;
                }
            }
        }
        Ok(HandlerSummary { processed_count, handler_time: started_at.elapsed() })
    }

    /// Awaits `call`, which runs the middleware and the handler for the message at `index`, or for
    /// the whole batch. Returns the number of bytes that the transaction has sent so far.
    async fn await_handler(
        &self,
        shared_tx: &SharedTx<DB>,
        index: Option<usize>,
        span: Span,
        call: impl Future<Output = Result<(), Failure>>,
    ) -> Result<usize, TransactionError> {
        let result =
            catch_panic_with_timeout(self.handler_timeout, call).instrument(span.clone()).await;
        if !matches!(result, Ok(Ok(()))) {
            SpanFactory::mark_failed(&span);
        }
        match result {
            Ok(Ok(())) => {}
            Ok(Err(failure)) if failure.cause::<DeadlineExceeded>().is_none() => {
                return Err(TransactionError::Failed { index, failure });
            }
            // A panic, the handler timeout, or the deadline of an action.
            Err(failure) | Ok(Err(failure)) => {
                return Err(TransactionError::Interrupted { index, failure });
            }
        }

        let mut guard = shared_tx.lock().await;
        let tx = guard.as_mut().ok_or_else(transaction_ended_error)?;
        let failure = match std::mem::take(&mut tx.handler_state) {
            HandlerState::Idle => return Ok(tx.outgoing_bytes),
            HandlerState::Running => Failure::retry("middleware cancelled the handler"),
            HandlerState::Failed(failure) => failure,
        };
        Err(TransactionError::SuppressedByMiddleware { index, failure })
    }

    /// Commits the first `processed_count` of `entries`, and the messages that the handlers sent.
    async fn commit_transaction(
        &self,
        tx: &mut Tx<DB>,
        entries: &[InboxEntry],
        is_new: &[bool],
        processed_count: usize,
    ) -> Result<(), TransactionError> {
        if tx.session.has_nested_transaction() {
            let failure = Failure::retry("the handler left a nested transaction open");
            return Err(TransactionError::Failed { index: None, failure });
        }

        let watermark = self.prepare_commit(tx).await?;
        self.prune_watermark.store(watermark, Relaxed);
        check_prune_watermark(&entries[..processed_count], is_new, watermark)?;

        let unprocessed_ids: Vec<_> = (processed_count..entries.len())
            .filter(|index| is_new[*index])
            .map(|index| &*entries[index].id)
            .collect();
        self.inbox
            .delete_claims(&mut tx.session, &unprocessed_ids)
            .await
            .map_err(TransactionError::Internal)?;

        let has_outgoing_rows = !tx.outgoing_rows.is_empty();
        if has_outgoing_rows {
            match self.database.outbox.insert_rows(&mut tx.session, &tx.outgoing_rows).await {
                Ok(()) => {}
                Err(error) if tx.outgoing_bytes > LARGE_INSERT_BYTES => {
                    return Err(TransactionError::Failed { index: None, failure: error.into() });
                }
                Err(error) => return Err(TransactionError::Internal(error)),
            }
        }

        tx.session.commit().await.map_err(TransactionError::Commit)?;
        if has_outgoing_rows {
            self.database.relay_wakeup.notify_one();
        }
        Ok(())
    }

    /// Calls [`Inbox::prepare_commit`], and returns the prune watermark.
    async fn prepare_commit(&self, tx: &mut Tx<DB>) -> Result<i64, TransactionError> {
        match self.inbox.prepare_commit(&mut tx.session).await {
            Ok(Some(watermark)) => Ok(watermark),
            Ok(None) => Err(TransactionError::Internal(sqlx::Error::Protocol(format!(
                "the row with id {} was deleted from lina_consumers",
                self.inbox.consumer_id
            )))),
            Err(error) if DB::DIALECT.classify_error(&error) == ErrorClass::Rejected => {
                let failure = Failure::retry(format_args!(
                    "the handler ignored an SQL error that ended its transaction; {}",
                    DB::DIALECT.convert_error(&error)
                ));
                Err(TransactionError::Failed { index: None, failure })
            }
            Err(error) => Err(TransactionError::Failed { index: None, failure: error.into() }),
        }
    }
}

/// Fails on the first new message that was created at or before `watermark`. Its id may have been
/// pruned, so it may be a duplicate.
fn check_prune_watermark(
    entries: &[InboxEntry],
    is_new: &[bool],
    watermark: i64,
) -> Result<(), TransactionError> {
    for (index, (entry, is_new)) in entries.iter().zip(is_new).enumerate() {
        if *is_new && watermark > 0 && entry.created_ms <= watermark {
            let failure = Failure::permanent(
                "the message is unverifiable: ids of its age have been pruned from the inbox",
            );
            return Err(TransactionError::Failed { index: Some(index), failure });
        }
    }
    Ok(())
}

fn transaction_ended_error() -> TransactionError {
    TransactionError::Internal(sqlx::Error::PoolClosed)
}
