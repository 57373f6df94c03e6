//! The message counts of a spool, as JSON.

use lina::Backlog;
use lina::admin::SpoolHandle;
use serde::Serialize;
use utoipa::ToSchema;

/// The message counts of a spool, the on-disk log that stores sent messages until the broker
/// confirms them. `accepted` is the sum of `waiting`, `forwarded`, `parked`, `damaged`, `dropped`
/// and `removed`.
#[derive(Default, Serialize, ToSchema)]
#[schema(as = Spool)]
pub struct SpoolReport {
    pub queue: String,
    /// The broker that the spool is bound to.
    pub target: String,
    pub accepted: u64,
    /// Messages that the broker has not confirmed yet.
    pub waiting: u64,
    /// Messages that the broker has confirmed.
    pub forwarded: u64,
    /// Messages that cannot be forwarded, and are stored with the reason.
    pub parked: u64,
    /// Messages whose records are corrupt.
    pub damaged: u64,
    /// Messages that were dropped at the spool's size limit.
    pub dropped: u64,
    /// Parked messages that were purged or replayed.
    pub removed: u64,
    pub bytes: u64,
    pub oldest_age_seconds: Option<f64>,
    pub last_error: Option<String>,
}

impl SpoolReport {
    /// Reads the counts of `spool` from disk.
    pub fn from_spool(spool: &SpoolHandle) -> lina::Result<Self> {
        let status = spool.status()?;
        Ok(Self {
            queue: spool.queue().into(),
            target: spool.target().into(),
            accepted: status.accepted,
            waiting: status.waiting,
            forwarded: status.forwarded,
            parked: status.parked,
            damaged: status.damaged,
            dropped: status.dropped,
            removed: status.removed,
            bytes: status.bytes,
            oldest_age_seconds: status.oldest_age.map(|age| age.as_millis() as f64 / 1000.0),
            last_error: status.last_error,
        })
    }

    /// Reports an unreadable `spool` with zero counts, so that the other spools are still listed.
    pub fn from_read_error(spool: &SpoolHandle, error: &lina::Error) -> Self {
        Self {
            queue: spool.queue().into(),
            target: spool.target().into(),
            last_error: Some(error.to_string()),
            ..Self::default()
        }
    }

    /// Reports the in-memory buffer of a producer that has no spool.
    pub fn from_backlog(backlog: Backlog, target: &str) -> Self {
        Self {
            queue: backlog.queue,
            target: target.into(),
            accepted: backlog.waiting + backlog.forwarded,
            waiting: backlog.waiting,
            forwarded: backlog.forwarded,
            last_error: backlog.last_error.map(|error| error.to_string()),
            ..Self::default()
        }
    }
}
