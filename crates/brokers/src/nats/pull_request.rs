//! Sends a subscription's pull requests, of which at most one is open at a time.

use std::time::Duration;

use lina_core::{ErrorKind, Result};
use serde_json::Value;
use tokio::time::Instant;

use super::connection::{Connection, SubscriptionId};
use super::frames::{self, Packet, Status};
use super::queue::Queue;

const PULL_TTL: Duration = Duration::from_secs(2);
/// The server disconnects a client that has 64 MiB of unread data.
const MAX_PULL_BYTES: usize = 16 << 20;
const REQUEST_TIMEOUT_STATUS: u16 = 408;

#[derive(Default)]
pub(super) struct PullRequests {
    open_request: Option<OpenRequest>,
    last_request_number: u64,
}

struct OpenRequest {
    /// The number of messages that the request may still deliver.
    remaining_count: usize,
    /// The time by which the request has certainly ended, even if its status message was lost.
    deadline: Instant,
}

/// Subscribes to the reply subjects of all pull requests.
pub(super) fn subscribe_to_deliveries(connection: &Connection) {
    connection.subscribe(&format!("{}-pull.*", connection.inbox), SubscriptionId::Deliveries);
}

impl PullRequests {
    pub(super) fn has_open_request(&self) -> bool {
        self.open_request.is_some()
    }

    /// Requests up to `credit` messages, within the limits that `consumer_config` sets.
    pub(super) fn send_request(
        &mut self,
        connection: &Connection,
        queue: &Queue,
        consumer_config: &Value,
        credit: usize,
    ) {
        let apply_limit = |setting: &str, requested: usize| match consumer_config[setting].as_u64()
        {
            Some(limit) if limit > 0 => requested.min(limit as usize),
            _ => requested,
        };
        let batch_size = apply_limit("max_batch", credit);
        let max_bytes =
            apply_limit("max_bytes", MAX_PULL_BYTES.max(connection.server.max_payload * 2));
        let ttl_nanos = apply_limit("max_expires", PULL_TTL.as_nanos() as usize);

        let deadline = Instant::now() + PULL_TTL * 2;
        self.open_request = Some(OpenRequest { remaining_count: batch_size, deadline });
        self.last_request_number += 1;

        let subject = format!("$JS.API.CONSUMER.MSG.NEXT.{}", queue.consumer_path());
        let reply_subject = format!("{}-pull.{}", connection.inbox, self.last_request_number);
        let body =
            format!(r#"{{"batch":{batch_size},"max_bytes":{max_bytes},"expires":{ttl_nanos}}}"#);
        let mut frame = Vec::new();
        frames::encode_publish(
            &mut frame,
            subject.as_bytes(),
            &reply_subject,
            &[],
            body.as_bytes(),
        );
        connection.socket.write_queue.enqueue_unbounded(frame);
    }

    pub(super) fn record_delivery(&mut self) {
        match &mut self.open_request {
            Some(request) if request.remaining_count > 1 => request.remaining_count -= 1,
            _ => self.open_request = None,
        }
    }

    pub(super) fn remove_expired_request(&mut self, now: Instant) {
        self.open_request.take_if(|request| request.deadline <= now);
    }

    /// Handles a status message for a pull request. Fails unless the status means that the request
    /// reached its time limit or its size limit.
    pub(super) fn handle_status(&mut self, connection: &Connection, packet: &Packet) -> Result<()> {
        let Status { code, description } = packet.parse_status().unwrap_or_default();
        let has_reached_limit = code == REQUEST_TIMEOUT_STATUS
            || description.contains("Exceeds MaxBytes")
            || description.contains("Completed");
        if !has_reached_limit {
            let cause = format_args!("the pull request failed with status {code} {description}");
            return Err(connection.create_error(ErrorKind::Unreachable, cause));
        }

        if packet.parse_request_number() == Some(self.last_request_number) {
            self.open_request = None;
        }
        Ok(())
    }
}
