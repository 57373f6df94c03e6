//! The interface through which a forwarder reads and settles messages.

use lina_core::{Error, Message, Result};

/// A sequence of messages to forward. Messages are settled in the order in which they were read.
pub(crate) trait MessageSource: Send {
    /// Waits until a message can be read. Returns false if the source is exhausted.
    fn wait_for_messages(&mut self) -> impl Future<Output = bool> + Send;

    /// Waits for the next messages, and returns at most `max_count` of them, or `None` if the
    /// source is exhausted. Cancelling the future loses no messages.
    fn read_batch(
        &mut self,
        max_count: usize,
    ) -> impl Future<Output = Result<Option<Vec<Message>>>> + Send;

    /// Settles the oldest `count` messages as confirmed by the broker.
    fn settle_forwarded(&mut self, count: usize) -> Result<()>;

    /// Settles the oldest `count` messages as stored in an overflow spool.
    fn settle_spilled(&mut self, count: usize) -> Result<()> {
        self.settle_forwarded(count)
    }

    /// Settles the oldest messages as undeliverable, one for each element of `reasons`.
    fn settle_parked(&mut self, reasons: Vec<Error>) -> Result<()>;

    /// Moves the read position back to the oldest unsettled message.
    fn rewind(&mut self);

    /// Records the error that blocks forwarding. `None` clears it.
    fn set_last_error(&mut self, error: Option<&Error>);

    /// The number of barriers after the read position. At a barrier, reading blocks until the
    /// messages of an earlier run have been forwarded.
    fn barrier_count(&self) -> usize {
        0
    }

    /// Returns true if the forwarder must retry while the broker is unreachable. Otherwise it
    /// exits, so that another forwarder can take over the messages.
    fn retries_while_unreachable(&self) -> bool {
        true
    }
}
