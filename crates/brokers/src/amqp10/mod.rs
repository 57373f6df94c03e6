//! The parts of AMQP 1.0 that the Artemis and RabbitMQ adapters share: types, frames and SASL.

pub(crate) mod encoder;
pub(crate) mod format_code;
pub(crate) mod frames;
pub(crate) mod types;

use std::sync::Arc;

use lina_core::{ErrorKind, Result};

use crate::net::socket::{Protocol, Socket, create_protocol_mismatch_error};
use crate::net::url::BrokerUrl;
use frames::{Frame, code};
use types::AmqpValue;

const PROTOCOL: Protocol = Protocol { name: "AMQP 1.0", heartbeat_frame: frames::HEARTBEAT };
const SASL_OK: i64 = 0;
/// The incoming and outgoing window of the session. Only link credit limits transfers.
pub(crate) const SESSION_WINDOW: u32 = i32::MAX as u32;

/// Connects and authenticates with SASL. Uses `PLAIN` if `credentials` contains a user name and a
/// password, and `fallback_mechanism` otherwise.
pub(crate) async fn connect_and_authenticate(
    broker_url: &Arc<BrokerUrl>,
    credentials: Option<(&str, &str)>,
    fallback_mechanism: &str,
) -> Result<Socket> {
    let mut socket = Socket::connect(broker_url, &PROTOCOL).await?;
    socket.write_queue.enqueue_unbounded(frames::SASL_HEADER);
    while socket.read_buffer.len() < frames::SASL_HEADER.len() {
        socket.fill_buffer().await?;
    }
    if !socket.read_buffer.starts_with(frames::SASL_HEADER) {
        return Err(create_protocol_mismatch_error(broker_url, PROTOCOL.name));
    }
    socket.is_handshake_complete = true;

    read_until_frame(&mut socket, &[code::SASL_MECHANISMS]).await?;
    socket.write_queue.enqueue_unbounded(frames::encode(code::SASL_INIT, |init| {
        if let Some((user, password)) = credentials {
            init.symbol("PLAIN").binary(format!("\0{user}\0{password}").as_bytes());
        } else {
            init.symbol(fallback_mechanism).binary(b"");
        }
    }));

    let outcome = read_until_frame(&mut socket, &[code::SASL_OUTCOME]).await?;
    if outcome.fields() != [AmqpValue::Integer(SASL_OK)] {
        let cause = "SASL authentication failed: the broker rejected the user name or password";
        return Err(broker_url.create_error(ErrorKind::Refused, cause));
    }
    Ok(socket)
}

/// Encodes the protocol header and the `open` frame that follow authentication. Unless
/// `container_id` is empty, the frame requests that no other connection may use the same id.
pub(crate) fn encode_open(broker_url: &BrokerUrl, container_id: &str, hostname: &str) -> Vec<u8> {
    let idle_timeout_ms = broker_url.heartbeat_interval.as_millis() as u32;
    let frame = frames::encode(code::OPEN, |open| {
        open.string(container_id).string(hostname).uint(frames::MAX_FRAME_BYTES).nulls(1);
        open.uint(idle_timeout_ms).nulls(3);
        if !container_id.is_empty() {
            open.symbol_array(&["sole-connection-for-container"]);
        }
    });
    [frames::AMQP_HEADER, &frame].concat()
}

/// Encodes the `begin` frame of the connection's only session.
pub(crate) fn encode_begin() -> Vec<u8> {
    frames::encode(code::BEGIN, |begin| {
        let next_outgoing_id = 0;
        begin.nulls(1).uint(next_outgoing_id).uint(SESSION_WINDOW).uint(SESSION_WINDOW);
    })
}

/// Returns the next frame whose descriptor is in `expected_descriptors`, and discards the frames
/// before it.
pub(crate) async fn read_until_frame(
    socket: &mut Socket,
    expected_descriptors: &[u64],
) -> Result<Frame> {
    loop {
        match frames::decode(&mut socket.read_buffer)
            .map_err(|error| socket.convert_decode_error(error))?
        {
            Some(frame) if expected_descriptors.contains(&frame.descriptor) => return Ok(frame),
            Some(_) => {}
            None => socket.fill_buffer().await?,
        }
    }
}
