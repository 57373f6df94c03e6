//! The errors of handlers, and their conversion from other error types.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

use futures_util::TryFutureExt;
use futures_util::future::ErrInto;
use lina_core::ErrorKind;

use super::source_chain::{into_boxed_error, walk_sources};

/// Why a handler did not succeed.
///
/// `?` converts any error to a failure. The outermost `Failure` or Lina error in its source chain
/// sets the kind: a body that cannot be decoded is [permanent](Self::permanent), and a full
/// spool is [unavailable](Self::unavailable). Other errors are [retried](Self::retry), unless
/// [`Consumer::classify`](super::Consumer::classify) sets another kind.
#[derive(Clone, Debug)]
pub struct Failure {
    pub(crate) kind: FailureKind,
    reason: String,
    pub(super) cause: Option<Arc<dyn StdError + Send + Sync>>,
}

/// What a consumer does after a [`Failure`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("Lina failure kind {self:?}")]
#[non_exhaustive]
pub enum FailureKind {
    /// See [`Failure::retry`].
    Retry,
    /// See [`Failure::permanent`].
    Permanent,
    /// See [`Failure::unavailable`].
    Unavailable,
}

impl Failure {
    /// The message is retried after a backoff, until it has no attempts left.
    pub fn retry(reason: impl fmt::Display) -> Self {
        Self { kind: FailureKind::Retry, reason: reason.to_string(), cause: None }
    }

    /// No retry can succeed, so the message is dead-lettered immediately.
    pub fn permanent(reason: impl fmt::Display) -> Self {
        Self { kind: FailureKind::Permanent, reason: reason.to_string(), cause: None }
    }

    /// A dependency is down. The consumer pauses, and the message uses no attempt.
    ///
    /// A paused consumer probes with one message at a time, rotating over the keys. It resumes when
    /// a probe has any other result. A message that is still unavailable then blocks only its key.
    pub fn unavailable(reason: impl fmt::Display) -> Self {
        Self { kind: FailureKind::Unavailable, reason: reason.to_string(), cause: None }
    }

    /// Returns the kind, which selects a retry, a dead letter or a pause.
    pub fn kind(&self) -> FailureKind {
        self.kind
    }

    /// Returns the first `E` in the source chain of the error that this failure was converted from.
    pub fn cause<E: StdError + 'static>(&self) -> Option<&E> {
        walk_sources(self.cause.as_deref()?).find_map(|error| error.downcast_ref())
    }

    /// Converts this failure to a standard error, for use as a `Box<dyn Error>` or as the source of
    /// another error. Converting that error back with `?` restores the kind. For `anyhow::Error`,
    /// use `into()` or `?` instead.
    pub fn into_error(self) -> Box<dyn StdError + Send + Sync> {
        Box::new(FailureError(self))
    }

    pub(crate) fn from_panic(payload: &(dyn std::any::Any + Send)) -> Self {
        let text = payload
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(payload.downcast_ref::<&str>().copied());
        Panic(text.unwrap_or("no message").into()).into()
    }
}

/// The cause of a failure that was converted from a panic. It holds the panic message.
#[derive(Debug, thiserror::Error)]
#[error("the handler panicked: {0}")]
pub(crate) struct Panic(pub(crate) String);

/// A [`Failure`] inside another error. `Failure` itself cannot be a standard error, since `?`
/// converts every standard error into it.
#[derive(Debug)]
pub(super) struct FailureError(pub(super) Failure);

impl fmt::Display for FailureError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl StdError for FailureError {
    /// A transparent wrapper hides this error from the source chain, but not its source.
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&self.0.kind)
    }
}

impl From<Failure> for anyhow::Error {
    fn from(failure: Failure) -> Self {
        Self::new(FailureError(failure))
    }
}

impl<E: Into<Box<dyn StdError + Send + Sync>>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = into_boxed_error(error);
        let mut reason = error.to_string();
        for source in walk_sources(&*error).skip(1) {
            let source_text = source.to_string();
            let is_kind = source.is::<ErrorKind>() || source.is::<FailureKind>();
            // Many errors already include the text of their source.
            if !is_kind && !reason.contains(&source_text) {
                reason = format!("{reason}: {source_text}");
            }
        }
        let kind = walk_sources(&*error).find_map(get_failure_kind).unwrap_or(FailureKind::Retry);
        Self { kind, reason, cause: Some(error.into()) }
    }
}

/// Returns the kind that `error` itself implies, ignoring its sources.
fn get_failure_kind(error: &(dyn StdError + 'static)) -> Option<FailureKind> {
    if let Some(FailureError(failure)) = error.downcast_ref() {
        return Some(failure.kind);
    }
    if let Some(kind) = error.downcast_ref::<FailureKind>() {
        return Some(*kind);
    }
    Some(match error.downcast_ref::<ErrorKind>()? {
        ErrorKind::Invalid | ErrorKind::Undeliverable => FailureKind::Permanent,
        ErrorKind::Full | ErrorKind::Storage | ErrorKind::Closed | ErrorKind::Unreachable => {
            FailureKind::Unavailable
        }
        _ => FailureKind::Retry,
    })
}

/// Adapts a handler with another error type, such as `anyhow::Error`. Its errors are converted as
/// `?` would convert them. [`Consumer::run`](super::Consumer::run) is not generic over the error
/// type, so that a closure which ends in `Ok(())` needs no type annotation.
///
/// ```
/// # async fn example(lina: lina::Lina) -> lina::Result<()> {
/// async fn ship_order(message: lina::Message) -> anyhow::Result<()> {
///     let titles: Vec<String> = message.parse_json()?;
///     anyhow::ensure!(!titles.is_empty(), lina::Failure::permanent("the order is empty"));
///     Ok(())
/// }
///
/// lina.consumer("orders").run(lina::handler(ship_order)).await
/// # }
/// ```
pub fn handler<Input, Output, E, Fut>(
    function: impl FnOnce(Input) -> Fut + Clone + Send + Sync + 'static,
) -> impl FnOnce(Input) -> ErrInto<Fut, Failure> + Clone + Send + Sync + 'static
where
    Fut: Future<Output = Result<Output, E>>,
    E: Into<Failure>,
{
    move |input| function(input).err_into()
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

/// Why a job has not handled all of its messages.
#[cfg_attr(not(feature = "once"), allow(dead_code))]
pub(crate) enum JobError {
    /// The job has failed. The failing message is unknown, unless the job has only one.
    Failed(Failure),
    /// The message at this index has failed, and the others were rolled back.
    FailedAt(usize, Failure),
    /// The job has conflicted with another transaction, as in a deadlock. No message is the cause.
    Conflict(Failure),
    /// The database connection was lost. This counts against a message only if it recurs.
    ConnectionLost(Failure),
    /// This many messages at the start of the job are handled. The others have not run.
    PartiallyCompleted(usize),
}

impl From<Failure> for JobError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}
