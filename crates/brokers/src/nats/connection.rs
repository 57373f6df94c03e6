//! One connection to a server: its subscriptions, requests and pings.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use lina_core::{Error, ErrorKind, Result};

use super::frames::{self, Frame, Packet};
use super::handshake::{self, ServerInfo};
use crate::common::generate_unique_name;
use crate::net::socket::Socket;
use crate::net::url::BrokerUrl;

pub(super) const NO_RESPONDERS_STATUS: u16 = 503;
const REQUEST_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The ids of a connection's NATS subscriptions. The connection handles the messages for
/// `Presence` and later variants internally.
#[derive(Clone, Copy)]
pub(super) enum SubscriptionId {
    /// Not a subscription: an empty packet with this id represents a `PONG`.
    Pongs,
    Responses,
    Deliveries,
    /// Liveness probes from other clients of the same queue. Each gets an immediate response.
    Presence,
    /// Like `Presence`, for probes from the connections that wait for this connection's lock.
    LockHolder,
    /// Writes to the subject of the lock that this connection holds.
    LockChanges,
}

/// The result of a liveness probe.
#[derive(PartialEq)]
pub(super) enum PeerStatus {
    Alive,
    /// A subscriber exists, but did not respond. It is frozen, partitioned, or a passive listener.
    Unresponsive,
    /// The subject has no other subscriber.
    Absent,
}

pub(super) struct Connection {
    pub(super) socket: Socket,
    pub(super) address: Arc<BrokerUrl>,
    pub(super) server: ServerInfo,
    /// A subject that is unique to this connection. Responses arrive on `INBOX.REQUEST_NUMBER`.
    pub(super) inbox: String,
    /// The number of unacknowledged deliveries, which each response to a liveness probe reports.
    pub(super) unacked_count: usize,
    request_count: u64,
    /// Excludes heartbeats.
    pub(super) ping_count: u64,
    /// Includes the responses to heartbeats.
    pong_count: u64,
    /// The stream sequence of the lock message that this connection stored.
    pub(super) lock_sequence: u64,
    /// Whether another connection has acquired the lock that this connection held.
    has_lost_lock: bool,
}

impl Packet {
    pub(super) fn is_for(&self, subscription_id: SubscriptionId) -> bool {
        self.subscription_id == subscription_id as usize
    }

    /// Returns `None` if this packet is the status "no responders".
    fn into_response(self) -> Option<Self> {
        match self.parse_status() {
            Some(status) if status.code == NO_RESPONDERS_STATUS => None,
            _ => Some(self),
        }
    }

    /// Returns true if this is a response to the request `first_number` or to a later request.
    fn is_response_since(&self, first_number: u64) -> bool {
        self.is_for(SubscriptionId::Responses) && self.parse_request_number() >= Some(first_number)
    }
}

impl Connection {
    pub(super) async fn open(address: &Arc<BrokerUrl>) -> Result<Self> {
        let (socket, server) = handshake::open_socket(address).await?;
        let mut connection = Self {
            socket,
            address: address.clone(),
            server,
            inbox: format!("_INBOX.{}", &generate_unique_name()[..20]),
            unacked_count: 0,
            request_count: 0,
            ping_count: 0,
            pong_count: 0,
            lock_sequence: 0,
            has_lost_lock: false,
        };
        connection.subscribe(&format!("{}.>", connection.inbox), SubscriptionId::Responses);
        connection.flush().await?;
        Ok(connection)
    }

    pub(super) fn subscribe(&self, subject: &str, subscription_id: SubscriptionId) {
        self.socket
            .write_queue
            .enqueue_unbounded(format!("SUB {subject} {}\r\n", subscription_id as usize));
    }

    pub(super) fn unsubscribe(&self, subscription_id: SubscriptionId) {
        self.socket
            .write_queue
            .enqueue_unbounded(format!("UNSUB {}\r\n", subscription_id as usize));
    }

    /// Returns the next complete packet in the read buffer, without reading from the socket. It
    /// handles the pings, liveness probes and lock changes that precede that packet.
    pub(super) fn take_buffered_packet(&mut self) -> Result<Option<Packet>> {
        loop {
            if self.has_lost_lock {
                let cause = "another ordered consumer has acquired the queue's lock";
                return Err(self.create_error(ErrorKind::Unreachable, cause));
            }

            let frame = frames::decode_frame(&mut self.socket.read_buffer)
                .map_err(|error| self.socket.convert_decode_error(error))?;
            let Some(frame) = frame else { return Ok(None) };
            match frame {
                Frame::Message(packet) if packet.is_for(SubscriptionId::LockChanges) => {
                    self.handle_lock_change(&packet);
                }
                Frame::Message(packet)
                    if packet.subscription_id >= SubscriptionId::Presence as usize =>
                {
                    self.respond_to_probe(&packet);
                }
                Frame::Message(packet) => return Ok(Some(packet)),
                Frame::Ping => self.socket.write_queue.enqueue_unbounded(b"PONG\r\n"),
                Frame::Pong => {
                    self.pong_count += 1;
                    return Ok(Some(Packet::default()));
                }
                Frame::Error(text) => {
                    // An `-ERR` frame has no error code. The second pattern matches either case of
                    // the first letter.
                    let is_rejection = text.contains("Violation") || text.contains("uthentication");
                    let kind =
                        if is_rejection { ErrorKind::Refused } else { ErrorKind::Unreachable };
                    return Err(self.create_error(kind, text));
                }
                Frame::Other => {}
            }
        }
    }

    /// A connection that lost the race for the current lock also publishes to the lock subject.
    /// Its `Nats-Expected-Last-Subject-Sequence` is below `lock_sequence`, so it is ignored.
    fn handle_lock_change(&mut self, packet: &Packet) {
        let headers = str::from_utf8(&packet.headers).unwrap_or_default();
        let expected_sequence =
            headers.split_whitespace().last().and_then(|sequence| sequence.parse().ok());
        self.has_lost_lock = expected_sequence >= Some(self.lock_sequence);
    }

    fn respond_to_probe(&self, probe: &Packet) {
        if probe.reply_subject.starts_with(b"_INBOX.") {
            let body = self.unacked_count.to_string();
            let mut frame = Vec::new();
            frames::encode_publish(&mut frame, &probe.reply_subject, "", &[], body.as_bytes());
            self.socket.write_queue.enqueue_unbounded(frame);
        }
    }

    /// Waits for the next packet. This method is cancel safe.
    pub(super) async fn read_packet(&mut self) -> Result<Packet> {
        loop {
            match self.take_buffered_packet()? {
                Some(packet) => return Ok(packet),
                None => self.socket.fill_buffer().await?,
            }
        }
    }

    /// Waits for `duration`. Meanwhile it responds to pings and probes, and discards other packets.
    pub(super) async fn idle_for(&mut self, duration: Duration) -> Result<()> {
        let discard_packets = async {
            loop {
                self.read_packet().await?;
            }
        };
        tokio::time::timeout(duration, discard_packets).await.unwrap_or(Ok(()))
    }

    /// Queues a request, and returns its number.
    pub(super) fn send_request(&mut self, subject: &[u8], headers: &[u8], body: &[u8]) -> u64 {
        self.request_count += 1;
        let reply_subject = format!("{}.{}", self.inbox, self.request_count);
        let mut frame = Vec::new();
        frames::encode_publish(&mut frame, subject, &reply_subject, headers, body);
        self.socket.write_queue.enqueue_unbounded(frame);
        self.request_count
    }

    /// Sends a request and waits for its response, discarding other packets. Returns `None` if
    /// `subject` has no subscriber.
    pub(super) async fn request(
        &mut self,
        subject: &[u8],
        headers: &[u8],
        body: &[u8],
    ) -> Result<Option<Packet>> {
        let request_number = self.send_request(subject, headers, body);
        self.wait_for_response(request_number).await
    }

    /// Like [`request`](Self::request), but pipelines one request for each of `bodies`. The
    /// responses are in the order of `bodies`.
    pub(super) async fn request_batch(
        &mut self,
        subject: &[u8],
        bodies: &[String],
    ) -> Result<Vec<Option<Packet>>> {
        let first_number = self.request_count + 1;
        for body in bodies {
            self.send_request(subject, &[], body.as_bytes());
        }

        let mut responses = BTreeMap::new();
        while responses.len() < bodies.len() {
            let packet = self.read_packet().await?;
            if packet.is_response_since(first_number) {
                responses.insert(packet.parse_request_number(), packet.into_response());
            }
        }
        Ok(responses.into_values().collect())
    }

    /// Like [`request`](Self::request), but repeats the request until a response arrives, because a
    /// cluster drops requests during a leader election. The request must be read-only.
    pub(super) async fn request_with_retries(
        &mut self,
        subject: &[u8],
        body: &[u8],
    ) -> Result<Option<Packet>> {
        let first_number = self.send_request(subject, &[], body);
        loop {
            let response = self.wait_for_response(first_number);
            if let Ok(result) = tokio::time::timeout(REQUEST_RETRY_INTERVAL, response).await {
                return result;
            }
            self.send_request(subject, &[], body);
        }
    }

    /// Waits for the response to the request `first_number` or to a later request.
    async fn wait_for_response(&mut self, first_number: u64) -> Result<Option<Packet>> {
        loop {
            let packet = self.read_packet().await?;
            if packet.is_response_since(first_number) {
                return Ok(packet.into_response());
            }
        }
    }

    /// Queues a `PING`, and returns its number.
    pub(super) fn send_ping(&mut self) -> u64 {
        self.socket.write_queue.enqueue_unbounded(frames::PING);
        self.ping_count += 1;
        self.ping_count
    }

    /// Returns the number of the last ping that is known to have a pong. The server has read every
    /// frame that was sent before that ping.
    pub(super) fn last_confirmed_ping(&self) -> u64 {
        self.pong_count.saturating_sub(self.socket.sent_heartbeat_count())
    }

    /// Waits until the server has read every frame sent so far, discarding packets.
    pub(super) async fn flush(&mut self) -> Result<()> {
        let ping_number = self.send_ping();
        while self.last_confirmed_ping() < ping_number {
            self.read_packet().await?;
        }
        Ok(())
    }

    /// Checks whether another connection responds on `subject` within `timeout`.
    pub(super) async fn probe_peer(
        &mut self,
        subject: &str,
        timeout: Duration,
    ) -> Result<PeerStatus> {
        match tokio::time::timeout(timeout, self.request(subject.as_bytes(), &[], &[])).await {
            Ok(Ok(Some(_))) => Ok(PeerStatus::Alive),
            Ok(Ok(None)) => Ok(PeerStatus::Absent),
            Ok(Err(error)) => Err(error),
            Err(_) => Ok(PeerStatus::Unresponsive),
        }
    }

    /// Creates an error that names the server's address.
    pub(super) fn create_error(&self, kind: ErrorKind, cause: impl Display) -> Error {
        self.socket.create_error(kind, cause)
    }
}
