//! Reads the broker's clock, which determines message timestamps and expiry.

use std::time::Instant;

use lina_core::Result;

use super::connection::Connection;
use super::{BrokerContext, frames};

#[derive(Clone, Copy)]
pub(super) struct ClockSample {
    /// An upper bound of the broker's time at `sampled_at`, in milliseconds since the Unix epoch.
    pub(super) broker_millis: u64,
    pub(super) sampled_at: Instant,
}

impl ClockSample {
    /// Converts `instant` to the broker's time, rounding up. The result fits in a Java `long`.
    pub(super) fn convert_to_broker_millis(self, instant: Instant) -> u64 {
        let offset_millis = instant.saturating_duration_since(self.sampled_at).as_millis() as u64;
        self.broker_millis.saturating_add(offset_millis + 1).min(i64::MAX as u64)
    }
}

/// Sends a message to a temporary destination, and reads the timestamp that the broker assigns.
/// Returns `None` if the message has no timestamp.
pub(super) async fn read_broker_clock(broker: &BrokerContext) -> Result<Option<ClockSample>> {
    let mut connection = Connection::open(broker).await?;
    let wire_name = connection.subscribe_to_temporary(broker).await?;

    let sampled_at = Instant::now();
    let mut probe = Vec::new();
    frames::put_frame(&mut probe, "SEND", &[("destination", &wire_name), ("content-length", "0")]);
    connection.socket.write_queue.enqueue(probe).await;

    let timestamp = connection.read_message().await?.get_numeric_header("timestamp");
    Ok(timestamp.map(|millis| ClockSample { broker_millis: millis + 1, sampled_at }))
}
