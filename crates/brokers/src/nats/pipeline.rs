//! The state machine for a publisher's messages in flight. It performs no I/O.
//!
//! It decides how many messages to send and in which kind of batch, and applies each response to
//! the messages that it covers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use lina_core::{Error, ErrorKind, Result};

use super::handshake::ServerInfo;
use super::response::Response;
use super::route::{BatchMode, Route};
use super::window::{DelayWindow, OverloadBackoff};
use crate::common::confirm_tracker::ConfirmTracker;

/// The first version whose streams drop messages if the ingest queue is full.
const INGEST_LIMIT_VERSION: (u32, u32) = (2, 11);
/// The server's default `max_batch_size`.
const MAX_ATOMIC_BATCH_SIZE: usize = 1000;
/// The server discards a fast batch that is idle for 10 s. The adapter relies on that, because
/// ending a batch explicitly requires an empty message, which core NATS subscribers would receive.
const FAST_BATCH_IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// During a leader election, which takes seconds, a cluster drops messages without a response.
/// Outside a batch, the stream would store later messages after that gap. After this long without a
/// response, the publisher therefore waits for all responses, and resumes with a single message.
const ELECTION_TIMEOUT: Duration = Duration::from_millis(500);

/// How messages are published. All messages in flight have the same framing.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Framing {
    /// Each message is independent, and has a separate response.
    Single,
    /// Only the last message has a response.
    Atomic { batch_id: u64 },
    /// The batch stays open for later messages. Its responses are cumulative.
    Fast { batch_id: u64, first_number: u64 },
}

/// The messages that wait to be sent.
pub(super) struct UnsentMessages<'a> {
    pub(super) route: &'a Route,
    pub(super) first_number: u64,
    pub(super) count: usize,
    pub(super) mean_body_bytes: usize,
}

pub(super) struct Pipeline {
    pub(super) unconfirmed: ConfirmTracker,
    pub(super) framing: Framing,
    is_clustered: bool,
    has_ingest_limit: bool,
    backoff: Arc<OverloadBackoff>,
    delay_window: DelayWindow,
    /// The window size at the last call of `reserve`.
    window_size: usize,
    /// The subject of the open fast batch.
    batch_subject: String,
    last_sent_number: u64,
    in_flight_count: usize,
    last_response_at: Option<Instant>,
    has_failed: bool,
}

fn create_earlier_failure_error() -> Error {
    Error::new(ErrorKind::Unreachable, "the stream did not store an earlier message")
}

impl Pipeline {
    pub(super) fn new(server: &ServerInfo, backoff: Arc<OverloadBackoff>) -> Self {
        Self {
            unconfirmed: ConfirmTracker::default(),
            framing: Framing::Single,
            is_clustered: server.is_clustered,
            has_ingest_limit: server.version >= INGEST_LIMIT_VERSION,
            backoff,
            delay_window: DelayWindow::default(),
            window_size: 1,
            batch_subject: String::new(),
            last_sent_number: 0,
            in_flight_count: 0,
            last_response_at: None,
            has_failed: false,
        }
    }

    /// Returns how many messages of `unsent` to send now and their framing, or `None` if the caller
    /// must wait for a response.
    pub(super) fn reserve(
        &mut self,
        unsent: &UnsentMessages<'_>,
        now: Instant,
    ) -> Result<Option<(usize, Framing)>> {
        if self.has_failed {
            return Err(create_earlier_failure_error());
        }

        self.window_size = self.get_window_size(unsent, now);
        let count = unsent.count.min(self.window_size.saturating_sub(self.in_flight_count));
        // Waiting for a quarter of the window avoids many small writes.
        if count == 0 || count < unsent.count.min(self.window_size / 4) {
            return Ok(None);
        }
        let framing = self.choose_framing(unsent, count, now);
        if self.in_flight_count > 0 && !self.can_pipeline(unsent, framing) {
            return Ok(None);
        }

        if framing != self.framing {
            self.framing = framing;
            self.batch_subject.clone_from(&unsent.route.subject);
        }
        self.in_flight_count += count;
        self.last_sent_number = unsent.first_number + count as u64 - 1;
        self.delay_window.record_send(self.last_sent_number, self.in_flight_count, now);
        Ok(Some((count, framing)))
    }

    fn get_window_size(&mut self, unsent: &UnsentMessages<'_>, now: Instant) -> usize {
        let limit = self.backoff.get_limit(now);
        match unsent.route.batch_mode {
            BatchMode::Fast => limit,
            BatchMode::Atomic => limit.min(MAX_ATOMIC_BATCH_SIZE),
            _ if self.is_clustered && !self.has_response_within(ELECTION_TIMEOUT, now) => 1,
            _ if self.has_ingest_limit => {
                self.delay_window.record_round_trip_time(unsent.route.round_trip_time);
                limit.min(self.delay_window.get_size(unsent.mean_body_bytes))
            }
            BatchMode::Unsupported => limit,
        }
    }

    fn choose_framing(&self, unsent: &UnsentMessages<'_>, count: usize, now: Instant) -> Framing {
        let is_batch_open = matches!(self.framing, Framing::Fast { .. })
            && self.batch_subject == unsent.route.subject
            && unsent.first_number == self.last_sent_number + 1
            && (self.in_flight_count > 0 || self.has_response_within(FAST_BATCH_IDLE_TIMEOUT, now));
        match unsent.route.batch_mode {
            BatchMode::Fast if is_batch_open => self.framing,
            // A stream limits the number of open batches, and a single message needs no batch.
            _ if count == 1 => Framing::Single,
            BatchMode::Fast => {
                Framing::Fast { batch_id: rand::random(), first_number: unsent.first_number }
            }
            BatchMode::Atomic => Framing::Atomic { batch_id: rand::random() },
            BatchMode::Unsupported => Framing::Single,
        }
    }

    /// Returns true if `unsent` may be sent while other messages are in flight. If the stream
    /// allows batches, they must be in the same batch.
    fn can_pipeline(&self, unsent: &UnsentMessages<'_>, framing: Framing) -> bool {
        framing == self.framing
            && (framing != Framing::Single || unsent.route.batch_mode == BatchMode::Unsupported)
    }

    fn has_response_within(&self, timeout: Duration, now: Instant) -> bool {
        self.last_response_at.is_some_and(|time| now - time < timeout)
    }

    pub(super) fn handle_response(&mut self, response: Response, now: Instant) {
        match response {
            Response::Stored { number } => self.record_result(number, Ok(()), now),
            Response::BatchEnded { last_stored_number } => {
                self.record_result(last_stored_number, Ok(()), now);
                self.reject_from(last_stored_number + 1, &create_earlier_failure_error());
                self.stop_sending();
            }
            Response::Overloaded { number, error } => {
                if !self.has_failed {
                    self.backoff.record_overload(self.window_size, now);
                }
                // Earlier messages are in the ingest queue. Failing them too would cause
                // duplicates.
                self.record_rejection(number, error, now);
            }
            Response::Rejected { number, error } => {
                self.record_rejection(number, error.clone(), now);
                // A failed leader never responds for earlier messages, and waiting for those
                // responses would hide this error.
                if error.kind() == ErrorKind::Unreachable {
                    self.unconfirmed.fail_pending_batches(error);
                }
            }
        }
    }

    fn record_result(&mut self, number: u64, result: Result<()>, now: Instant) {
        let is_cumulative = self.framing != Framing::Single;
        self.unconfirmed.record_result(number, is_cumulative, result);
        self.in_flight_count = if is_cumulative {
            self.last_sent_number.saturating_sub(number) as usize
        } else {
            self.in_flight_count.saturating_sub(1)
        };

        // After an election, the new leader responds only for the messages that were replicated.
        // Such a response must not reopen the window, because the remaining messages form a gap.
        if self.in_flight_count == 0 || self.has_response_within(ELECTION_TIMEOUT, now) {
            self.last_response_at = Some(now);
        }
        self.delay_window.record_response(number, now);
    }

    fn record_rejection(&mut self, number: u64, error: Error, now: Instant) {
        match self.framing {
            Framing::Single => self.record_result(number, Err(error), now),
            Framing::Fast { .. } => self.reject_from(number, &error),
            // The error does not identify the invalid message. After `Refused`, Lina resends the
            // messages one at a time.
            Framing::Atomic { .. } if error.kind() == ErrorKind::Undeliverable => {
                self.record_result(number, Err(error.with_kind(ErrorKind::Refused)), now);
            }
            Framing::Atomic { .. } => self.record_result(number, Err(error), now),
        }
        self.stop_sending();
    }

    /// Rejects `first_number` and all later messages of a fast batch, which the stream does not
    /// store.
    fn reject_from(&mut self, first_number: u64, error: &Error) {
        for number in first_number..=self.last_sent_number {
            self.unconfirmed.record_result(number, false, Err(error.clone()));
        }
        self.last_sent_number = self.last_sent_number.min(first_number.saturating_sub(1));
    }

    fn stop_sending(&mut self) {
        if !self.has_failed {
            self.has_failed = true;
            self.unconfirmed.reject_new_batches(create_earlier_failure_error());
        }
    }

    /// Fails all unconfirmed messages. Call it when the connection has ended.
    pub(super) fn fail(&mut self, error: Error) {
        self.unconfirmed.fail_pending_batches(error);
        self.has_failed = true;
    }
}
