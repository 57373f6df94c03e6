//! Estimates the server's clock, to measure how long a request waited in its stream.
//!
//! The server does not expire individual messages, but it reports when it stored each one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use lina_core::Result;

use super::connection::Connection;
use super::control_stream::{self, CLOCK_SUBJECT};
use super::frames::Packet;
use super::jetstream;
use crate::net::url::BrokerUrl;

const SAMPLE_TTL: Duration = Duration::from_secs(60);
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct ServerClock {
    /// `None` if the last attempt failed.
    sample: Option<ClockSample>,
    last_attempt_at: Option<tokio::time::Instant>,
}

/// At `received_at`, the Unix time by the server's clock was at least `server_time`.
#[derive(Clone, Copy)]
struct ClockSample {
    server_time: Duration,
    received_at: Instant,
}

impl ServerClock {
    /// Returns a lower bound of the time since the stream stored `packet`, or zero if that time is
    /// unknown. It takes a new sample at most once per `SAMPLE_TTL`, on a separate connection.
    pub(super) async fn measure_queue_time(
        &mut self,
        address: &Arc<BrokerUrl>,
        packet: &Packet,
    ) -> Duration {
        if self.last_attempt_at.is_none_or(|time| time.elapsed() > SAMPLE_TTL) {
            self.sample = match tokio::time::timeout(SAMPLE_TIMEOUT, fetch_sample(address)).await {
                Ok(Ok(sample)) => sample,
                Ok(Err(_)) | Err(_) => None,
            };
            self.last_attempt_at = Some(tokio::time::Instant::now());
        }

        let (Some(sample), Some(storage_time)) = (self.sample, packet.parse_storage_time()) else {
            return Duration::ZERO;
        };
        (sample.server_time + sample.received_at.elapsed()).saturating_sub(storage_time)
    }
}

/// Stores an empty message, and reads back its timestamp.
async fn fetch_sample(address: &Arc<BrokerUrl>) -> Result<Option<ClockSample>> {
    let connection = &mut Connection::open(address).await?;
    let stream = control_stream::ensure_stream(connection).await?;
    control_stream::store_message(connection, CLOCK_SUBJECT, "", "").await?;
    let message = control_stream::fetch_last_message(connection, &stream, CLOCK_SUBJECT).await?;

    let server_time = jetstream::parse_time(&message["time"]);
    Ok(server_time.map(|server_time| ClockSample { server_time, received_at: Instant::now() }))
}
