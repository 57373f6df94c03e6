//! The subject and the stream settings that a publisher needs for each destination.

use std::collections::HashMap;
use std::time::Duration;

use lina_core::Destination;
use parking_lot::Mutex;
use serde_json::Value;

/// How a stream prevents a gap, which is a stored message that follows a dropped one.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum BatchMode {
    /// The stream does not prevent gaps.
    Unsupported,
    /// Since 2.12: the stream stores all messages of a batch or none.
    Atomic,
    /// Since 2.14: the stream stores messages as they arrive, and ends the batch at the first gap.
    Fast,
}

#[derive(Clone)]
pub(super) struct Route {
    pub(super) subject: String,
    pub(super) batch_mode: BatchMode,
    /// The stream's `max_msg_size`.
    pub(super) max_message_bytes: usize,
    /// The stream's `no_ack`. If it is set, the stream never confirms a message.
    pub(super) is_ack_disabled: bool,
    /// The round-trip time to the stream's leader, excluding time in the ingest queue.
    pub(super) round_trip_time: Duration,
}

impl Route {
    pub(super) fn new(subject: String, stream_config: &Value, round_trip_time: Duration) -> Self {
        let batch_mode = if stream_config["allow_batched"] == true {
            BatchMode::Fast
        } else if stream_config["allow_atomic"] == true {
            BatchMode::Atomic
        } else {
            BatchMode::Unsupported
        };
        let max_message_bytes = stream_config["max_msg_size"].as_u64().filter(|size| *size > 0);
        Self {
            subject,
            batch_mode,
            max_message_bytes: max_message_bytes.map_or(usize::MAX, |size| size as usize),
            is_ack_disabled: stream_config["no_ack"] == true,
            round_trip_time,
        }
    }
}

/// The routes that `declare` and `inspect` have found. Lina calls one of these methods before it
/// opens a publisher, so the publisher needs no lookup.
#[derive(Default)]
pub(super) struct RouteCache(Mutex<HashMap<String, Route>>);

impl RouteCache {
    pub(super) fn get(&self, destination: &Destination) -> Option<Route> {
        self.0.lock().get(destination.publish_name()).cloned()
    }

    /// Replaces the cached route, or removes it if `route` is `None`.
    pub(super) fn update(&self, destination: &Destination, route: Option<Route>) {
        let key = destination.publish_name();
        match route {
            Some(route) => self.0.lock().insert(key.into(), route),
            None => self.0.lock().remove(key),
        };
    }
}
