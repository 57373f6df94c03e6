//! The error type of all Lina operations.

use std::error::Error as StdError;
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

/// The result of a Lina operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error with a kind, a message and an optional underlying cause. It never contains a password.
///
/// The `source()` chain always ends with the [`ErrorKind`]. A transparent wrapper hides the error
/// itself from that chain, but the kind remains visible there. If the error has a cause, the chain
/// has one more element before the kind, which formats as the cause.
/// [`find_source`](Self::find_source) returns the cause with its type.
#[derive(Clone)]
pub struct Error(Arc<ErrorInner>);

struct ErrorInner {
    kind: ErrorKind,
    message: String,
    source: Option<SourceLink>,
}

type SharedError = Arc<dyn StdError + Send + Sync>;

/// Represents a cause in the source chain. The cause itself would end the chain before the kind.
struct SourceLink {
    cause: SharedError,
    kind: ErrorKind,
}

/// The kind of an [`Error`], which determines how to handle it.
///
/// The lowercase name of a variant is the label `reason` of the metric `lina_stalled`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting, a name or a message is invalid. A retry cannot succeed.
    Invalid,
    /// The broker does not support the requested feature.
    Unsupported,
    /// The spool has reached its size limit.
    Full,
    /// The local disk failed or is full.
    Storage,
    /// A later release of Lina wrote the data. Lina does not modify it.
    NewerFormat,
    /// The deadline passed. The outcome is unknown.
    Timeout,
    /// Lina has been shut down.
    Closed,
    /// The broker or the database is unreachable, or the connection was lost. Lina reconnects.
    Unreachable,
    /// The broker rejected the credentials or the destination. Lina keeps all messages and retries.
    Refused,
    /// No subscription or queue would receive the message. Lina keeps all messages and retries.
    Unrouted,
    /// The broker can never accept this message. Lina parks it.
    Undeliverable,
    /// The database rejected the credentials or one of Lina's statements.
    Database,
    /// A worker could not run an action, or could not send its reply.
    Worker,
    /// The broker may drop this message if it returns to the queue again. Lina dead-letters it.
    DeliveryLimit,
    /// Another process is listing or replaying the same messages. Lina waits for that process.
    Locked,
}

impl Error {
    /// Creates an error. `message` should describe the cause, and must not contain a secret.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self::from_parts(kind, message.to_string(), None)
    }

    /// Creates an error of the kind [`ErrorKind::Invalid`].
    pub fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// Returns the kind.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Returns this error with `source` as its cause. The message is unchanged, so it should
    /// already include the text of `source`. `source` must not contain a secret.
    #[must_use]
    pub fn with_source(self, source: impl StdError + Send + Sync + 'static) -> Self {
        Self::from_parts(self.kind(), self.0.message.clone(), Some(Arc::new(source)))
    }

    /// Returns an error with the same message and cause, and another kind.
    #[must_use]
    pub fn with_kind(&self, kind: ErrorKind) -> Self {
        Self::from_parts(kind, self.0.message.clone(), self.clone_cause())
    }

    /// Returns an error with the same kind and cause, and `context` before the message.
    #[must_use]
    pub fn context(&self, context: impl fmt::Display) -> Self {
        Self::from_parts(self.kind(), format!("{context}: {self}"), self.clone_cause())
    }

    /// Returns the first error of type `E` among the cause and its sources.
    pub fn find_source<E: StdError + 'static>(&self) -> Option<&E> {
        let mut current = self.source()?;
        loop {
            if let Some(link) = current.downcast_ref::<SourceLink>() {
                current = &*link.cause;
            }
            if let Some(found) = current.downcast_ref() {
                return Some(found);
            }
            current = current.source()?;
        }
    }

    fn from_parts(kind: ErrorKind, message: String, cause: Option<SharedError>) -> Self {
        let source = cause.map(|cause| SourceLink { cause, kind });
        Self(Arc::new(ErrorInner { kind, message, source }))
    }

    fn clone_cause(&self) -> Option<SharedError> {
        self.0.source.as_ref().map(|link| link.cause.clone())
    }
}

// An error is immutable, so a panic cannot leave it in an inconsistent state.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match &self.0.source {
            Some(link) => Some(link),
            None => Some(&self.0.kind),
        }
    }
}

impl fmt::Display for SourceLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.cause, f)
    }
}

impl fmt::Debug for SourceLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.cause, f)
    }
}

impl StdError for SourceLink {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&self.kind)
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lina error kind {self:?}")
    }
}

impl StdError for ErrorKind {}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    fn create_storage_error() -> Error {
        Error::new(ErrorKind::Storage, "disk full").with_source(io::Error::other("disk full"))
    }

    #[test]
    fn source_chain_has_cause_and_ends_with_kind() {
        let error = create_storage_error();
        let cause = error.source().unwrap();
        assert_eq!(cause.to_string(), "disk full");
        assert_eq!(cause.source().unwrap().downcast_ref(), Some(&ErrorKind::Storage));
    }

    #[test]
    fn source_is_kind_without_cause() {
        let error = Error::invalid("empty name");
        assert_eq!(error.source().unwrap().downcast_ref(), Some(&ErrorKind::Invalid));
        assert!(error.find_source::<io::Error>().is_none());
    }

    #[test]
    fn context_and_with_kind_keep_cause() {
        let error = create_storage_error().context("cannot append").with_kind(ErrorKind::Refused);
        assert_eq!(error.to_string(), "cannot append: disk full");
        assert!(error.find_source::<io::Error>().is_some());
        let kind = error.source().unwrap().source().unwrap();
        assert_eq!(kind.downcast_ref(), Some(&ErrorKind::Refused));
    }

    #[test]
    fn find_source_searches_nested_errors() {
        let error = Error::invalid("disk full").with_source(create_storage_error());
        assert!(error.find_source::<io::Error>().is_some());
    }
}
