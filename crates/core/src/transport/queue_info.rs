//! The message and consumer counts of a queue.

use crate::Result;

/// The counts that a broker reports for a queue.
///
/// Build it with `..QueueInfo::default()`, because later releases add fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueInfo {
    /// The number of messages that are ready for delivery. It includes unacknowledged messages if
    /// the broker does not count those separately.
    pub ready: u64,
    /// Whether `ready` is only a lower bound.
    pub is_lower_bound: bool,
    /// The number of delivered, unacknowledged messages, if the broker reports it.
    pub held: Option<u64>,
    /// The number of subscriptions, if the broker reports it.
    pub consumers: Option<u64>,
}

impl QueueInfo {
    /// Adds up the results of inspecting one queue on several nodes. If only some results are
    /// errors, the sum is marked as a lower bound. If all are errors, the first is returned.
    pub fn sum(results: impl IntoIterator<Item = Result<Option<Self>>>) -> Result<Option<Self>> {
        let (successes, failures): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
        let has_success = !successes.is_empty();
        let total = successes.into_iter().flatten().flatten().reduce(Self::add_counts);

        match failures.into_iter().next() {
            None => Ok(total),
            Some(_) if has_success => {
                Ok(Some(Self { is_lower_bound: true, ..total.unwrap_or_default() }))
            }
            Some(failure) => failure,
        }
    }

    fn add_counts(self, other: Self) -> Self {
        let add_if_known = |left: Option<u64>, right: Option<u64>| Some(left? + right?);
        Self {
            ready: self.ready + other.ready,
            is_lower_bound: self.is_lower_bound || other.is_lower_bound,
            held: add_if_known(self.held, other.held),
            consumers: add_if_known(self.consumers, other.consumers),
        }
    }
}
