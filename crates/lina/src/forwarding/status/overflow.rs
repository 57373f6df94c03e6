//! The outcomes of messages that moved to an overflow spool.
//!
//! Such a message has a different sequence number there, so its receipt looks it up by id.

use std::collections::VecDeque;

use lina_core::{Error, Id, Result};

use super::MAX_RETAINED_FAILURES;

#[derive(Default)]
pub(super) struct OverflowState {
    /// Whether a settled message may still be waiting in an overflow spool. It is never reset.
    pub(super) is_in_use: bool,
    /// The most recent failures, oldest first.
    failures: VecDeque<(Id, Error)>,
}

impl OverflowState {
    pub(super) fn record_failure(&mut self, id: Id, error: Error) {
        if self.failures.len() > MAX_RETAINED_FAILURES {
            self.failures.pop_front();
        }
        self.failures.push_back((id, error));
    }

    /// Returns the most recent failure of the message `id`, or `Ok` if none is retained.
    pub(super) fn get_outcome(&self, id: &Id) -> Result<()> {
        match self.failures.iter().rfind(|(failed_id, _)| failed_id == id) {
            Some((_, error)) => Err(error.clone()),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use lina_core::ErrorKind;

    use super::*;

    #[test]
    fn outcome_is_most_recent_failure_of_id() {
        let mut state = OverflowState::default();
        state.record_failure("a".into(), Error::new(ErrorKind::Timeout, "deadline passed"));
        state.record_failure("a".into(), Error::new(ErrorKind::Undeliverable, "too large"));
        assert_eq!(state.get_outcome(&"a".into()).unwrap_err().kind(), ErrorKind::Undeliverable);
        assert!(state.get_outcome(&"b".into()).is_ok());
    }

    #[test]
    fn oldest_failures_are_evicted() {
        let mut state = OverflowState::default();
        let create_id = |index: usize| Id::from(index.to_string());
        for index in 0..2 * MAX_RETAINED_FAILURES {
            state.record_failure(create_id(index), Error::invalid("too large"));
        }
        assert!(state.get_outcome(&create_id(0)).is_ok());
        assert!(state.get_outcome(&create_id(MAX_RETAINED_FAILURES)).is_err());
    }
}
