//! Typed causes for the broker errors that an adapter handles specially.

use std::fmt;

use lina_core::Error;

/// The meaning of a broker's error response.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ErrorCondition {
    /// The destination does not exist.
    DestinationNotFound,
    /// Another connection has the requested client id or container id.
    ClientIdInUse,
}

impl ErrorCondition {
    /// Returns `error` with this condition as its cause. `description` is the part of the error's
    /// message that describes the broker's response.
    pub(crate) fn attach_to(self, error: Error, description: String) -> Error {
        error.with_source(BrokerError { condition: self, description })
    }

    /// Returns true if this condition was attached to `error`.
    pub(crate) fn is_cause_of(self, error: &Error) -> bool {
        error.find_source::<BrokerError>().is_some_and(|source| source.condition == self)
    }
}

#[derive(Debug)]
struct BrokerError {
    condition: ErrorCondition,
    description: String,
}

impl fmt::Display for BrokerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

impl std::error::Error for BrokerError {}
