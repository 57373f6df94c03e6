//! The public summary of forwarding to one queue.

use lina_core::Error;

/// The state of forwarding to one queue. The counts cover this process, since it opened the queue.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Backlog {
    /// The name of the queue.
    pub queue: String,
    /// The number of messages that the broker has not confirmed yet.
    pub waiting: u64,
    /// The number of messages that the broker has confirmed.
    pub forwarded: u64,
    /// The number of messages that were parked because they can never be delivered.
    pub parked: u64,
    /// The number of messages that could not be read from the spool.
    pub damaged: u64,
    /// The number of messages that were dropped because the spool was at its size limit.
    pub dropped: u64,
    /// The number of times that the broker rejected a message and stored a later one.
    pub reorder_count: u64,
    /// Whether waiting and parked messages are persisted, in a spool or an outbox.
    pub is_spooled: bool,
    /// See [`Producer::has_stopped`](crate::Producer::has_stopped).
    pub has_stopped: bool,
    /// The error that currently blocks forwarding, if any.
    pub last_error: Option<Error>,
}
