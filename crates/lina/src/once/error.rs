//! Rolls back a failed transaction, and decides whether the failure counts against a message.

use sqlx::error::DatabaseError;

use super::inbox::InboxEntry;
use super::runner::TransactionRunner;
use super::sql::ErrorClass;
use super::{Database, Tx};
use crate::consumer::{Failure, FailureKind, JobError};

/// The reason why a transaction did not commit. `index` identifies the message, if it is known.
pub(super) enum TransactionError {
    /// One of Lina's statements failed, and no message is the cause.
    Internal(sqlx::Error),
    /// The handler or a check of its messages failed.
    Failed { index: Option<usize>, failure: Failure },
    /// The handler panicked or was cancelled, possibly during a statement.
    Interrupted { index: Option<usize>, failure: Failure },
    /// The handler did not succeed, but middleware returned success.
    SuppressedByMiddleware { index: Option<usize>, failure: Failure },
    /// The COMMIT statement failed.
    Commit(sqlx::Error),
}

impl TransactionError {
    /// Searches the source chain, since a handler's error type may wrap the sqlx error.
    fn find_database_error(&self) -> Option<&dyn DatabaseError> {
        match self {
            Self::Internal(error) | Self::Commit(error) => error.as_database_error(),
            Self::Failed { failure, .. }
            | Self::Interrupted { failure, .. }
            | Self::SuppressedByMiddleware { failure, .. } => {
                failure.cause::<Box<dyn DatabaseError>>().map(|error| &**error)
            }
        }
    }
}

/// The state of the connection after a rollback, and the properties of the SQL error, if any.
struct RollbackReport {
    /// Whether the rollback succeeded. It is false if no rollback was attempted.
    is_connected: bool,
    error_class: Option<ErrorClass>,
    is_schema_mismatch: bool,
    /// Whether the handler passed the error to [`Tx::record_sql_error`].
    is_error_recorded: bool,
}

impl<DB: Database> TransactionRunner<DB> {
    /// Rolls back `tx`, and converts `error` to the result of the job. `Ok` acknowledges the
    /// message, and is returned only if middleware suppressed the failure of a single message.
    pub(super) async fn abort_transaction(
        &self,
        tx: Option<Tx<DB>>,
        error: TransactionError,
        entries: &[InboxEntry],
        batch_id: i64,
    ) -> Result<(), JobError> {
        let is_interrupted = matches!(error, TransactionError::Interrupted { .. });
        let is_suppressed = matches!(error, TransactionError::SuppressedByMiddleware { .. });
        let report = roll_back_transaction(tx, &error, entries.len())
            .await
            .map_err(unavailable_error::<DB>)?;

        let (index, failure) = match error {
            TransactionError::Internal(error) | TransactionError::Commit(error)
                if DB::DIALECT.classify_error(&error) == ErrorClass::Conflict =>
            {
                return Err(JobError::Conflict(error.into()));
            }
            // A deferred constraint was violated.
            TransactionError::Commit(error)
                if report.is_connected
                    && DB::DIALECT.classify_error(&error) == ErrorClass::Rejected =>
            {
                return Err(JobError::Failed(error.into()));
            }
            // The commit may have succeeded. In that case the retry finds duplicates.
            TransactionError::Internal(error) | TransactionError::Commit(error) => {
                return Err(unavailable_error::<DB>(error));
            }
            TransactionError::Failed { index, failure }
            | TransactionError::Interrupted { index, failure }
            | TransactionError::SuppressedByMiddleware { index, failure } => (index, failure),
        };

        // This query also distinguishes a slow handler from an unreachable database.
        self.check_claims_rolled_back(entries, batch_id).await?;

        // A permanent failure overrides a schema mismatch, unless the handler recorded the error.
        let is_classified_by_handler =
            failure.kind == FailureKind::Permanent && !report.is_error_recorded;
        match report.error_class {
            Some(ErrorClass::Conflict) => Err(JobError::Conflict(failure)),
            Some(ErrorClass::Unavailable) => Err(Failure::unavailable(failure).into()),
            _ if report.is_schema_mismatch && !is_suppressed && !is_classified_by_handler => {
                Err(Failure::unavailable(failure).into())
            }
            _ if failure.kind == FailureKind::Unavailable => Err(failure.into()),
            _ if !report.is_connected && !is_interrupted => Err(JobError::ConnectionLost(failure)),
            _ if is_suppressed && entries.len() == 1 => Ok(()),
            _ => match index {
                Some(index) => Err(JobError::FailedAt(index, failure)),
                None => Err(JobError::Failed(failure)),
            },
        }
    }

    /// Stops the consumer if claims of `batch_id` remain, which means that the handler committed.
    async fn check_claims_rolled_back(
        &self,
        entries: &[InboxEntry],
        batch_id: i64,
    ) -> Result<(), JobError> {
        let mut session = self.sessions.acquire().await.map_err(unavailable_error::<DB>)?;
        let committed_count = self
            .inbox
            .delete_committed_claims(&mut session, entries, batch_id)
            .await
            .map_err(unavailable_error::<DB>)?;

        if committed_count > 0 {
            self.handler_committed.notify_one();
            return Err(Failure::unavailable("the handler committed the transaction").into());
        }
        Ok(())
    }
}

/// Rolls back `tx`, inspects the SQL error that caused `error`, and releases the connection.
async fn roll_back_transaction<DB: Database>(
    mut tx: Option<Tx<DB>>,
    error: &TransactionError,
    message_count: usize,
) -> sqlx::Result<RollbackReport> {
    let recorded_error = tx.as_mut().and_then(|tx| tx.sql_error.take());
    let cause = recorded_error.as_deref().or(error.find_database_error());
    let mut report = RollbackReport {
        is_connected: false,
        error_class: cause.map(DB::DIALECT.classify_database_error),
        is_schema_mismatch: cause.is_some_and(DB::DIALECT.is_schema_mismatch),
        is_error_recorded: recorded_error.is_some(),
    };

    let Some(mut tx) = tx else { return Ok(report) };
    // A statement may still be running, so the rollback is left to the session's `drop`.
    if matches!(error, TransactionError::Interrupted { .. }) {
        return Ok(report);
    }
    report.is_connected = tx.session.roll_back().await.is_ok();

    let Some(cause) = cause else { return Ok(report) };
    tx.session.record_error(cause);
    // A batch can skip this check: its messages are retried alone before an attempt is counted.
    if report.is_connected && message_count == 1 {
        match tx.session.is_column_omitted(cause).await {
            Ok(is_omitted) => report.is_schema_mismatch |= is_omitted,
            Err(error) if DB::DIALECT.classify_error(&error) == ErrorClass::Rejected => {}
            Err(error) => return Err(error),
        }
    }
    Ok(report)
}

/// Converts `error` to a failure that pauses the consumer and does not count as an attempt.
pub(super) fn unavailable_error<DB: Database>(error: sqlx::Error) -> JobError {
    Failure::unavailable(DB::DIALECT.convert_error(&error)).into()
}
