//! The values of the settings `durability` and `when_full`.

use serde::Deserialize;

/// Which failures a message survives after `send` has returned.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Durability {
    /// The message survives a power loss. `send` waits for an fsync of the spool, which concurrent
    /// senders share (group commit).
    #[default]
    Disk,
    /// The message survives a process crash or `kill -9`. It is in the page cache, and is synced to
    /// disk within about a second.
    Process,
    /// The message is as durable as the broker's confirm guarantees. No spool is used, and `send`
    /// waits for the confirm.
    Broker,
}

/// What `send` does when the spool has reached [`max_spool`](crate::Builder::max_spool).
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum WhenFull {
    /// Waits for free space, and fails after the send timeout.
    #[default]
    Wait,
    /// Drops the oldest messages, and counts them in the spool's status.
    DropOldest,
}
