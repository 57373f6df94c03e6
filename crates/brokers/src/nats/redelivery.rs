//! Detects whether an idle subscription will receive another client's unacknowledged messages.
//!
//! The server redelivers those messages only after their `ack_wait` has elapsed.

use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::connection::Connection;
use super::frames::{self, Packet};
use super::queue::Queue;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long after the end of `ack_wait` a redelivery may take.
const REDELIVERY_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(PartialEq)]
pub(super) enum ConsumerStatus {
    /// The consumer has no undelivered and no unacknowledged message.
    Empty,
    /// The consumer has more unacknowledged messages than the live subscriptions hold.
    RedeliveryPending,
    NoRedeliveryPending,
}

/// Polls only until the consumer has no unacknowledged message, so an idle queue causes no
/// requests.
pub(super) struct RedeliveryMonitor {
    timeout: Duration,
    /// When to stop waiting for messages that a non-Lina client holds and keeps renewing. `None`
    /// while the monitor is stopped.
    deadline: Option<Instant>,
    next_poll_at: Instant,
    poll: Option<StatusPoll>,
}

/// The requests of one poll, and the responses so far.
#[derive(Default)]
struct StatusPoll {
    presence_request_number: u64,
    info_request_number: u64,
    /// The sum of the counts that other subscriptions have reported.
    peer_unacked_count: u64,
    consumer_info: Option<Value>,
}

impl RedeliveryMonitor {
    pub(super) fn new(consumer_config: &Value, now: Instant) -> Self {
        let backoffs = consumer_config["backoff"].as_array().into_iter().flatten();
        let max_nanos =
            backoffs.chain([&consumer_config["ack_wait"]]).filter_map(Value::as_u64).max();
        let timeout = Duration::from_nanos(max_nanos.unwrap_or(0)) + REDELIVERY_TIMEOUT;
        Self { timeout, deadline: Some(now + timeout), next_poll_at: now, poll: None }
    }

    /// Restarts polling. Call it whenever the subscription has had deliveries.
    pub(super) fn restart(&mut self, now: Instant) {
        self.deadline = Some(now + self.timeout);
        self.next_poll_at = now;
        self.poll = None;
    }

    pub(super) fn record_response(&mut self, packet: &Packet) {
        let Some(poll) = &mut self.poll else { return };
        if packet.parse_status().is_some() {
            return;
        }

        let request_number = packet.parse_request_number();
        if request_number == Some(poll.info_request_number) {
            poll.consumer_info = serde_json::from_slice(&packet.body).ok();
        } else if request_number == Some(poll.presence_request_number) {
            // An older Lina release responds with no count, and may hold every message.
            let count = frames::parse_number(&packet.body).unwrap_or(u64::MAX);
            poll.peer_unacked_count = poll.peer_unacked_count.saturating_add(count);
        }
    }

    /// Returns the status if a new one is known. Call it on each tick at which the subscription has
    /// no unacknowledged delivery.
    pub(super) fn poll_status(
        &mut self,
        connection: &mut Connection,
        queue: &Queue,
        now: Instant,
    ) -> Option<ConsumerStatus> {
        if self.deadline? <= now {
            self.deadline = None;
            return Some(ConsumerStatus::NoRedeliveryPending);
        }

        if let Some(StatusPoll { peer_unacked_count, consumer_info: Some(info), .. }) =
            self.poll.take_if(|poll| poll.consumer_info.is_some())
        {
            let unacked_count = info["num_ack_pending"].as_u64()?;
            if unacked_count > peer_unacked_count {
                return Some(ConsumerStatus::RedeliveryPending);
            }
            // A subscription that holds messages now may still end without acknowledging them.
            self.deadline = (unacked_count > 0).then(|| now + self.timeout);
            let is_empty = unacked_count == 0 && info["num_pending"] == 0;
            return Some(if is_empty {
                ConsumerStatus::Empty
            } else {
                ConsumerStatus::NoRedeliveryPending
            });
        }

        if now >= self.next_poll_at {
            self.next_poll_at = now + POLL_INTERVAL;
            let info_subject = format!("$JS.API.CONSUMER.INFO.{}", queue.consumer_path());
            let presence_subject = queue.presence_subject();
            self.poll = Some(StatusPoll {
                presence_request_number: connection.send_request(
                    presence_subject.as_bytes(),
                    &[],
                    &[],
                ),
                info_request_number: connection.send_request(info_subject.as_bytes(), &[], &[]),
                ..StatusPoll::default()
            });
        }
        None
    }
}
