//! A connection with one channel: the handshake, heartbeats and synchronous method calls.

use std::collections::HashMap;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use lina_core::{Error, ErrorKind, Result, Value};
use tokio::time::timeout;

use super::endpoint::Endpoint;
use super::frames::{self, Decoder, Incoming, Method, method};
use super::table::{
    put_field, put_length_prefixed, put_short_string, put_text_field, take_length_prefixed,
    take_short_string, take_value,
};
use crate::common::DecodeError;
use crate::net::socket::{Protocol, Socket, WriteQueue};

const PROTOCOL: Protocol = Protocol { name: "AMQP 0-9-1", heartbeat_frame: frames::HEARTBEAT };
/// The protocol's `frame-min-size`.
const MIN_FRAME_BYTES: u32 = 4096;
const MAX_FRAME_BYTES: u32 = 128 << 10;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

// The reply codes of `channel.close` and `connection.close`.
pub(super) const ACCESS_REFUSED: u16 = 403;
pub(super) const NOT_FOUND: u16 = 404;
pub(super) const RESOURCE_LOCKED: u16 = 405;
pub(super) const PRECONDITION_FAILED: u16 = 406;
const NOT_ALLOWED: u16 = 530;

/// The reply code and text with which the broker closed the channel or the connection.
pub(super) struct CloseReason {
    pub(super) code: u16,
    pub(super) text: String,
}

impl CloseReason {
    pub(super) fn decode(mut arguments: Bytes) -> Self {
        Self {
            code: arguments.try_get_u16().unwrap_or(0),
            text: take_short_string(&mut arguments).unwrap_or_default(),
        }
    }
}

pub(super) struct Connection {
    pub(super) outgoing: WriteQueue,
    /// The negotiated maximum frame size in bytes.
    pub(super) frame_max: usize,
    /// `None` for a server that is not RabbitMQ.
    pub(super) major_version: Option<u32>,
    minor_version: u32,
    socket: Socket,
    pub(super) decoder: Decoder,
}

impl Connection {
    pub(super) async fn open(endpoint: &Endpoint) -> Result<Self> {
        let mut socket = Socket::connect(&endpoint.address, &PROTOCOL).await?;
        socket.close_frame = frames::encode(method::CLOSE, frames::put_normal_close);
        let mut connection = Self {
            outgoing: socket.write_queue.clone(),
            frame_max: 0,
            major_version: None,
            minor_version: 0,
            socket,
            decoder: Decoder::default(),
        };

        connection.perform_handshake(endpoint).await?;
        connection.socket.start_heartbeats();
        connection.open_channel().await?;
        Ok(connection)
    }

    async fn perform_handshake(&mut self, endpoint: &Endpoint) -> Result<()> {
        let start = self.send_request(frames::PROTOCOL_HEADER.to_vec(), method::START).await?;
        if let Some((major, minor)) = decode_server_version(start) {
            self.major_version = Some(major);
            self.minor_version = minor;
        }
        self.socket.is_handshake_complete = true;

        let start_ok = frames::encode(method::START_OK, |out| put_start_ok(out, endpoint));
        let mut tune = self.send_request(start_ok, method::TUNE).await?;
        // `frame-max` follows `channel-max`. The value 0 means no limit.
        let frame_max = match tune.try_get_u16().and_then(|_| tune.try_get_u32()) {
            Ok(0) | Err(_) => MAX_FRAME_BYTES,
            Ok(server_frame_max) => server_frame_max.clamp(MIN_FRAME_BYTES, MAX_FRAME_BYTES),
        };
        self.frame_max = frame_max as usize;

        let mut request = frames::encode(method::TUNE_OK, |out| {
            out.put_u16(1); // channel-max
            out.put_u32(frame_max);
            out.put_u16(endpoint.address.heartbeat_interval.as_secs() as u16);
        });
        frames::put_method(&mut request, method::OPEN, |out| {
            put_short_string(out, &endpoint.virtual_host);
            out.put_u16(0); // reserved
        });
        self.send_request(request, get_response_method(method::OPEN)).await?;
        Ok(())
    }

    async fn open_channel(&mut self) -> Result<()> {
        self.call(method::CHANNEL_OPEN, |out| put_short_string(out, "")).await?;
        Ok(())
    }

    /// Returns true if the server is RabbitMQ `major.minor` or later.
    pub(super) fn is_at_least(&self, major: u32, minor: u32) -> bool {
        self.major_version.is_some_and(|actual| (actual, self.minor_version) >= (major, minor))
    }

    /// Calls `method`, and returns the arguments of the response.
    pub(super) async fn call(
        &mut self,
        method: Method,
        put_arguments: impl FnOnce(&mut Vec<u8>),
    ) -> Result<Bytes> {
        self.send_request(frames::encode(method, put_arguments), get_response_method(method)).await
    }

    /// Like [`Self::call`], for a method that the broker may reject by closing the channel. In that
    /// case it reopens the channel, and returns the reason as the inner error.
    pub(super) async fn try_call(
        &mut self,
        method: Method,
        put_arguments: impl FnOnce(&mut Vec<u8>),
    ) -> Result<Result<Bytes, CloseReason>> {
        self.outgoing.enqueue(frames::encode(method, put_arguments)).await;
        let response = self.read_response(get_response_method(method)).await?;
        if response.is_err() {
            self.open_channel().await?;
        }
        Ok(response)
    }

    /// Sends the frames in `request`, and returns the arguments of the `expected` response.
    pub(super) async fn send_request(
        &mut self,
        request: Vec<u8>,
        expected: Method,
    ) -> Result<Bytes> {
        self.outgoing.enqueue(request).await;
        self.read_response(expected).await?.map_err(|reason| self.create_close_error(&reason))
    }

    /// Discards all input up to the `expected` method or a `channel.close`.
    async fn read_response(&mut self, expected: Method) -> Result<Result<Bytes, CloseReason>> {
        loop {
            match self.read_next().await? {
                Incoming::Method(method, arguments) if method == expected => {
                    return Ok(Ok(arguments));
                }
                Incoming::Method(method::CHANNEL_CLOSE, arguments) => {
                    self.outgoing.enqueue(frames::encode(method::CHANNEL_CLOSE_OK, |_| ())).await;
                    return Ok(Err(CloseReason::decode(arguments)));
                }
                _ => {}
            }
        }
    }

    /// Returns the next method or message if the read buffer contains all of it.
    pub(super) fn decode_buffered(&mut self) -> Result<Option<Incoming>> {
        match self.decoder.decode(&mut self.socket.read_buffer) {
            Ok(Some(Incoming::Method(method::CLOSE, arguments))) => {
                self.socket.close_frame = frames::encode(method::CLOSE_OK, |_| ());
                Err(self.create_close_error(&CloseReason::decode(arguments)))
            }
            Ok(incoming) => Ok(incoming),
            Err(frames::MalformedFrame) => {
                Err(self.socket.convert_decode_error(DecodeError::Malformed))
            }
        }
    }

    /// Waits for the next method or message. This method is cancel safe.
    pub(super) async fn read_next(&mut self) -> Result<Incoming> {
        loop {
            if let Some(incoming) = self.decode_buffered()? {
                return Ok(incoming);
            }
            self.socket.fill_buffer().await?;
        }
    }

    /// Performs the close handshake, without which the broker logs a warning.
    pub(super) async fn close(mut self) {
        let _ = timeout(CLOSE_TIMEOUT, self.call(method::CLOSE, frames::put_normal_close)).await;
    }

    pub(super) fn create_close_error(&self, CloseReason { code, text }: &CloseReason) -> Error {
        match *code {
            ACCESS_REFUSED => self.create_error(
                ErrorKind::Refused,
                format_args!(
                    "{text}; check the credentials and the user's permissions on the virtual host"
                ),
            ),
            RESOURCE_LOCKED | NOT_ALLOWED => self.create_error(ErrorKind::Refused, text),
            _ => self.create_error(ErrorKind::Unreachable, text),
        }
    }

    pub(super) fn create_error(&self, kind: ErrorKind, cause: impl std::fmt::Display) -> Error {
        self.socket.create_error(kind, cause)
    }
}

/// Returns the major and minor version from the arguments of `connection.start`, or `None` if the
/// server is not RabbitMQ.
fn decode_server_version(mut start: Bytes) -> Option<(u32, u32)> {
    let _protocol_version = start.try_get_u16().ok()?;
    let mut table = take_length_prefixed(&mut start)?;
    let properties: HashMap<_, _> =
        std::iter::from_fn(|| take_short_string(&mut table).zip(take_value(&mut table))).collect();
    if properties.get("product")?.as_str()? != "RabbitMQ" {
        return None;
    }

    let mut numbers = properties.get("version")?.as_str()?.split('.').map(str::parse);
    let major = numbers.next()?.ok()?;
    let minor = numbers.next().and_then(Result::ok).unwrap_or(0);
    Some((major, minor))
}

fn get_response_method((class_id, method_id): Method) -> Method {
    (class_id, method_id + 1)
}

fn put_start_ok(out: &mut Vec<u8>, endpoint: &Endpoint) {
    let (mechanism, sasl_response) = match endpoint.credentials() {
        Some((user, password)) => ("PLAIN", format!("\0{user}\0{password}")),
        None => ("EXTERNAL", String::new()),
    };
    put_length_prefixed(out, put_client_properties);
    put_short_string(out, mechanism);
    put_length_prefixed(out, |out| out.put_slice(sasl_response.as_bytes()));
    put_short_string(out, "en_US");
}

fn put_client_properties(out: &mut Vec<u8>) {
    put_text_field(out, "product", "Lina");
    put_text_field(out, "version", env!("CARGO_PKG_VERSION"));
    put_short_string(out, "capabilities");
    out.put_u8(b'F');
    put_length_prefixed(out, |out| {
        for capability in [
            "authentication_failure_close",
            "basic.nack",
            "connection.blocked",
            "consumer_cancel_notify",
            "publisher_confirms",
        ] {
            put_field(out, capability, &Value::Bool(true));
        }
    });
}
