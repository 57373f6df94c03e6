//! Code that the network adapters share.
// Each adapter uses only part of this module.
#![cfg_attr(
    not(all(
        feature = "artemis",
        feature = "kafka",
        feature = "nats",
        feature = "rabbitmq",
        feature = "stomp"
    )),
    allow(dead_code, unused_imports)
)]

pub(crate) mod confirm_tracker;
pub(crate) mod delivery_buffer;
pub(crate) mod error_condition;
pub(crate) mod header_names;
pub(crate) mod headers;
pub(crate) mod management;
pub(crate) mod optional_headers;
pub(crate) mod serial_publisher;
pub(crate) mod stale_connections;
pub(crate) mod standby;

use std::fmt::Display;
use std::time::Duration;

use lina_core::transport::Order;
use lina_core::{Error, ErrorKind, Message};

/// The interval between checks of broker state, such as a lock that another connection owns.
pub(crate) const BROKER_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The maximum size of an incoming message. It exceeds the size of any message that Lina sends.
pub(crate) const MAX_INCOMING_BYTES: usize = 128 << 20;
/// `Subscription::receive` adds no more deliveries to a batch that has reached this size.
pub(crate) const MAX_RECEIVE_BYTES: usize = 8 << 20;
/// The typical size of a frame's headers.
const FRAME_OVERHEAD_BYTES: usize = 200;

/// The reason why a frame from a broker cannot be decoded.
#[derive(Debug, PartialEq)]
pub(crate) enum DecodeError {
    Malformed,
    /// The frame or its message exceeds [`MAX_INCOMING_BYTES`].
    Oversized,
}

/// Creates the error for a message that the broker can never accept.
pub(crate) fn create_undeliverable_error(reason: impl Display) -> Error {
    Error::new(ErrorKind::Undeliverable, reason)
}

/// Creates the error for an adapter's background task that has exited. Its kind is
/// [`ErrorKind::Unreachable`], so that the caller reconnects.
pub(crate) fn create_task_exited_error(cause: impl Display) -> Error {
    Error::new(ErrorKind::Unreachable, cause)
}

/// Generates a random name of 32 hexadecimal digits, which is unique across processes.
pub(crate) fn generate_unique_name() -> String {
    format!("{:032x}", rand::random::<u128>())
}

/// Returns true if `address` has 1 to 255 bytes, and no wildcard or separator character. Another
/// client supplies a reply address, so Lina must check that it names exactly one destination.
pub(crate) fn is_plain_address(address: &str) -> bool {
    let is_allowed_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"._-:/".contains(&byte);
    (1..=255).contains(&address.len()) && address.bytes().all(is_allowed_byte)
}

/// Fails if `order` is [`Order::Fifo`]. Call this if all queues of a broker deliver by priority.
pub(crate) fn reject_fifo_order(order: Option<Order>) -> lina_core::Result<()> {
    if order == Some(Order::Fifo) {
        return Err(Error::new(
            ErrorKind::Refused,
            "cannot declare a FIFO queue: every queue of this broker delivers by priority, and in \
             FIFO order only within one priority",
        ));
    }
    Ok(())
}

/// Logs, once per process, that Lina cannot configure queues because management is unavailable.
pub(crate) fn warn_management_unavailable(error: &Error) {
    static WARNING_LOGGED: std::sync::Once = std::sync::Once::new();
    WARNING_LOGGED.call_once(|| {
        tracing::warn!(
            "queues keep the broker's settings, whose delivery limit may drop messages: {error}"
        )
    });
}

/// Allocates an empty buffer with the estimated capacity for the frames of `messages`.
pub(crate) fn allocate_frame_buffer(messages: &[Message]) -> Vec<u8> {
    let capacity = messages.iter().map(|message| message.body().len() + FRAME_OVERHEAD_BYTES).sum();
    Vec::with_capacity(capacity)
}
