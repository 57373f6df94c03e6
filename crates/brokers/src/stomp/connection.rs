//! A STOMP connection: the handshake, subscriptions, and requests that are confirmed by a receipt.

use std::collections::VecDeque;
use std::time::Duration;

use lina_core::{ErrorKind, Result};

use super::BrokerContext;
use super::dialect::{Dialect, Product};
use super::errors::convert_error_frame;
use super::frames::{self, Command, Decoder, Frame};
use crate::common::generate_unique_name;
use crate::net::socket::{Protocol, Socket};

/// The header that requests the receipt for [`Connection::send_with_receipt`].
pub(super) const RECEIPT: (&str, &str) = ("receipt", "0");

// The headers that select a subscription's ack mode.
pub(super) const AUTO_ACK: (&str, &str) = ("ack", "auto");
pub(super) const CUMULATIVE_ACK: (&str, &str) = ("ack", "client");
pub(super) const INDIVIDUAL_ACK: (&str, &str) = ("ack", "client-individual");

const PROTOCOL: Protocol = Protocol { name: "STOMP", heartbeat_frame: b"\n" };
/// The maximum wait for the receipt of `DISCONNECT`.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Connection {
    pub(super) socket: Socket,
    pub(super) dialect: &'static Dialect,
    /// The id that the broker assigned to this connection.
    pub(super) session_id: String,
    decoder: Decoder,
    /// The frames that were decoded during a wait for a receipt, or by [`Self::read_ahead`].
    pending_frames: VecDeque<Frame>,
    /// The ids of the active subscriptions, oldest first.
    subscription_ids: Vec<String>,
}

fn encode_connect(broker: &BrokerContext, client_id: Option<&str>) -> Vec<u8> {
    let heartbeat_millis = broker.url.heartbeat_interval.as_millis();
    let heartbeat = format!("{heartbeat_millis},{}", heartbeat_millis / 2);
    let mut out = Vec::new();
    let headers = [("accept-version", "1.2"), ("heart-beat", &heartbeat)];
    frames::put_command(&mut out, "CONNECT", &headers);

    let mut put_header = |name: &str, value: &str| {
        if broker.dialect.unescapes_connect_headers {
            frames::put_header(&mut out, name, value);
        } else {
            out.extend(format!("{name}:{value}\n").bytes());
        }
    };
    put_header("host", &broker.url.host);
    if let Some(client_id) = client_id {
        put_header("client-id", client_id);
    }
    if let Some((user, password)) = broker.url.user_and_password() {
        put_header("login", user);
        put_header("passcode", password);
    }

    frames::put_body(&mut out, b"");
    out
}

impl Connection {
    pub(super) async fn open(broker: &BrokerContext) -> Result<Self> {
        Self::open_with_client_id(broker, None).await
    }

    /// ActiveMQ allows a `client_id` on only one connection at a time.
    pub(super) async fn open_with_client_id(
        broker: &BrokerContext,
        client_id: Option<&str>,
    ) -> Result<Self> {
        let mut connection = Self {
            socket: Socket::connect(&broker.url, &PROTOCOL).await?,
            dialect: broker.dialect,
            session_id: String::new(),
            decoder: Decoder::default(),
            pending_frames: VecDeque::new(),
            subscription_ids: Vec::new(),
        };
        connection.socket.write_queue.enqueue(encode_connect(broker, client_id)).await;

        let response = connection.read_frame().await?;
        connection.socket.is_handshake_complete = true;
        connection.socket.start_heartbeats();
        if response.command != Command::Connected {
            return Err(convert_error_frame(&connection.socket, &response));
        }
        connection.validate_server(&response)?;

        connection.session_id = response.get_header("session").unwrap_or_default();
        connection.update_close_frames();
        Ok(connection)
    }

    /// Fails unless the `CONNECTED` frame names the dialect's product and STOMP 1.2.
    fn validate_server(&self, connected_frame: &Frame) -> Result<()> {
        let expected_prefix = match self.dialect.product {
            Product::ActiveMq => "ActiveMQ/",
            Product::HornetQ => "HornetQ",
        };
        let server = connected_frame.get_header("server").unwrap_or_default();
        let version = connected_frame.get_header("version");
        if server.starts_with(expected_prefix) && version.as_deref() == Some("1.2") {
            return Ok(());
        }

        let product = expected_prefix.trim_end_matches('/');
        let cause = format_args!("the server is {server:?}, not {product} with STOMP 1.2");
        Err(self.socket.create_error(ErrorKind::Refused, cause))
    }

    /// Returns the next frame if it is already buffered. Does not read from the socket.
    pub(super) fn take_buffered_frame(&mut self) -> Result<Option<Frame>> {
        match self.pending_frames.pop_front() {
            Some(frame) => Ok(Some(frame)),
            None => self.decode_frame(),
        }
    }

    /// Decodes the buffered input, calls `visit` for each new frame, and keeps the frames for
    /// [`Self::read_frame`]. Only the broker's consumer window limits their total size.
    pub(super) fn read_ahead(&mut self, mut visit: impl FnMut(&Frame)) -> Result<()> {
        while let Some(frame) = self.decode_frame()? {
            visit(&frame);
            self.pending_frames.push_back(frame);
        }
        Ok(())
    }

    fn decode_frame(&mut self) -> Result<Option<Frame>> {
        self.decoder
            .decode(&mut self.socket.read_buffer)
            .map_err(|error| self.socket.convert_decode_error(error))
    }

    /// Waits for the next frame. This method is cancel-safe.
    pub(super) async fn read_frame(&mut self) -> Result<Frame> {
        match self.pending_frames.pop_front() {
            Some(frame) => Ok(frame),
            None => self.read_frame_from_socket().await,
        }
    }

    async fn read_frame_from_socket(&mut self) -> Result<Frame> {
        loop {
            match self.decode_frame()? {
                Some(frame) => return Ok(frame),
                None => self.socket.fill_buffer().await?,
            }
        }
    }

    /// Waits for the next `MESSAGE` frame, and fails on an `ERROR` frame. This method is
    /// cancel-safe.
    pub(super) async fn read_message(&mut self) -> Result<Frame> {
        loop {
            let frame = self.read_frame().await?;
            match frame.command {
                Command::Message => return Ok(frame),
                Command::Error => return Err(convert_error_frame(&self.socket, &frame)),
                Command::Connected | Command::Receipt => {}
            }
        }
    }

    /// Sends `request`, and waits for its receipt. Exactly one frame in `request` must have the
    /// [`RECEIPT`] header. Fails on any `ERROR` frame.
    pub(super) async fn send_with_receipt(&mut self, request: Vec<u8>) -> Result<()> {
        self.socket.write_queue.enqueue(request).await;
        loop {
            let frame = self.read_frame_from_socket().await?;
            match frame.command {
                Command::Receipt => return Ok(()),
                Command::Error => return Err(convert_error_frame(&self.socket, &frame)),
                Command::Message if !self.subscription_ids.is_empty() => {
                    self.pending_frames.push_back(frame);
                }
                _ => {}
            }
        }
    }

    /// Records a new subscription, and returns the `SUBSCRIBE` frame that the caller must send.
    pub(super) fn prepare_subscribe(
        &mut self,
        wire_name: &str,
        extra_headers: &[(&str, &str)],
    ) -> Vec<u8> {
        // The id is random because HornetQ deletes any queue whose name equals the id when the
        // subscription ends.
        let subscription_id = generate_unique_name();
        let headers =
            [&[("destination", wire_name), ("id", &subscription_id)], extra_headers].concat();
        let mut out = Vec::new();
        frames::put_frame(&mut out, "SUBSCRIBE", &headers);

        self.subscription_ids.push(subscription_id);
        self.update_close_frames();
        out
    }

    /// Subscribes, and waits for the broker's receipt.
    pub(super) async fn subscribe(
        &mut self,
        wire_name: &str,
        extra_headers: &[(&str, &str)],
    ) -> Result<()> {
        let request = self.prepare_subscribe(wire_name, &[extra_headers, &[RECEIPT]].concat());
        self.send_with_receipt(request).await
    }

    /// Subscribes to a new destination that exists until this connection closes. Returns the wire
    /// name with which any connection can send to that destination.
    pub(super) async fn subscribe_to_temporary(
        &mut self,
        broker: &BrokerContext,
    ) -> Result<String> {
        match self.dialect.product {
            Product::ActiveMq => {
                self.subscribe("/temp-queue/lina", &[AUTO_ACK]).await?;
                // The global name consists of the session id and the queue's number in the session.
                Ok(format!("/remote-temp-queue/{}:1", self.session_id))
            }
            Product::HornetQ => {
                let topic = broker.url.get_option("reply_topic").unwrap_or("lina.replies");
                let wire_name = format!("jms.topic.{topic}.{}", generate_unique_name());
                self.subscribe(&wire_name, &[AUTO_ACK]).await?;
                Ok(wire_name)
            }
        }
    }

    /// Returns true if part of a frame has been received.
    pub(super) fn has_partial_frame(&self) -> bool {
        self.decoder.has_partial_frame()
    }

    /// Sets the frames that the socket sends if it is dropped without [`Self::close`].
    ///
    /// After an `UNSUBSCRIBE`, HornetQ does not count the unacknowledged messages as delivered. It
    /// requeues them at the head of the queue, so the newest subscription must end first.
    fn update_close_frames(&mut self) {
        let mut out = Vec::new();
        for subscription_id in self.subscription_ids.iter().rev() {
            frames::put_frame(&mut out, "UNSUBSCRIBE", &[("id", subscription_id)]);
        }
        frames::put_frame(&mut out, "DISCONNECT", &[]);
        self.socket.close_frame = out;
    }

    /// Ends all subscriptions, newest first. Returns after the broker has processed every ack and
    /// ended the subscriptions.
    pub(super) async fn unsubscribe_all(&mut self) -> Result<()> {
        let subscription_ids = std::mem::take(&mut self.subscription_ids);
        self.update_close_frames();
        let Some((oldest_id, newer_ids)) = subscription_ids.split_first() else { return Ok(()) };

        let mut request = Vec::new();
        for subscription_id in newer_ids.iter().rev() {
            frames::put_frame(&mut request, "UNSUBSCRIBE", &[("id", subscription_id)]);
        }
        frames::put_frame(&mut request, "UNSUBSCRIBE", &[("id", oldest_id), RECEIPT]);
        self.send_with_receipt(request).await
    }

    pub(super) async fn close(mut self) -> Result<()> {
        self.unsubscribe_all().await?;
        self.socket.close_frame.clear();

        let mut request = Vec::new();
        frames::put_frame(&mut request, "DISCONNECT", &[RECEIPT]);
        let _ = tokio::time::timeout(DISCONNECT_TIMEOUT, self.send_with_receipt(request)).await;
        Ok(())
    }
}
