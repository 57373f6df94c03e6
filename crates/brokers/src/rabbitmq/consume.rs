//! Starts and stops consumers in a way that preserves a quorum queue's order.
//!
//! A quorum queue redelivers messages in the order in which they were requeued. It requeues the
//! unacknowledged messages of one consumer in order, but not those of several consumers, and each
//! `basic.get` counts as a consumer. After a `basic.cancel`, it requeues the deliveries in flight
//! before those that the client has received.
//!
//! Lina therefore reads with one consumer, and stops it by closing the channel. It sends
//! `basic.cancel` only when the prefetch is exhausted, so that no delivery is in flight.

use std::time::Duration;

use bytes::BufMut;
use lina_core::transport::Delivery;
use lina_core::{ErrorKind, Result};

use super::connection::{CloseReason, Connection};
use super::frames::{self, Incoming, method};
use super::queues;
use super::table::{put_length_prefixed, put_short_string};

/// With more recent acks than this, closing a channel is delayed by [`ACK_FLUSH_DELAY`].
///
/// A channel buffers further acks while 32 are in flight to a quorum queue, and discards that buffer
/// when it closes. AMQP does not report when the queue has applied an ack.
const MAX_ACKS_WITHOUT_DELAY: usize = 16;
const ACK_FLUSH_DELAY: Duration = Duration::from_millis(200);

pub(super) const CONSUMER_TAG: &str = "lina";

/// Encodes the `basic.qos` and `basic.consume` that start a consumer.
pub(super) fn encode_start(queue: &str, tag: &str, prefetch: usize) -> Vec<u8> {
    let mut out = frames::encode(method::QOS, |out| {
        out.put_u32(0); // prefetch-size
        out.put_u16(prefetch.clamp(1, u16::MAX.into()) as u16);
        out.put_u8(0); // global
    });
    frames::put_method(&mut out, method::CONSUME, |out| put_consume(out, queue, tag, |_| ()));
    out
}

/// Appends the arguments of `basic.consume`. `put_fields` appends the fields of its argument table.
pub(super) fn put_consume(
    out: &mut Vec<u8>,
    queue: &str,
    tag: &str,
    put_fields: impl FnOnce(&mut Vec<u8>),
) {
    out.put_u16(0); // reserved
    put_short_string(out, queue);
    put_short_string(out, tag);
    out.put_u8(0); // no-local, no-ack, exclusive, no-wait
    put_length_prefixed(out, put_fields);
}

pub(super) async fn start(connection: &mut Connection, queue: &str, prefetch: usize) -> Result<()> {
    connection
        .send_request(encode_start(queue, CONSUMER_TAG, prefetch), method::CONSUME_OK)
        .await?;
    Ok(())
}

/// Encodes the `basic.cancel` for the consumer with [`CONSUMER_TAG`].
pub(super) fn encode_cancel() -> Vec<u8> {
    frames::encode(method::CANCEL, |out| {
        put_short_string(out, CONSUMER_TAG);
        out.put_u8(0); // no-wait
    })
}

/// Returns `incoming` if it is a delivery. Fails if it closes the channel or cancels the consumer.
pub(super) fn extract_delivery(
    connection: &Connection,
    incoming: Incoming,
) -> Result<Option<Delivery>> {
    match incoming {
        Incoming::Delivery(delivery) => Ok(Some(delivery)),
        Incoming::Method(method::CHANNEL_CLOSE, arguments) => {
            Err(connection.create_close_error(&CloseReason::decode(arguments)))
        }
        Incoming::Method(method::CANCEL, _) => Err(connection
            .create_error(ErrorKind::Unreachable, "the broker cancelled the subscription")),
        Incoming::Method(..) | Incoming::Returned => Ok(None),
    }
}

/// Waits for `queue` to apply the recent acks, and then closes the channel. This requeues the
/// unacknowledged messages.
pub(super) async fn close_channel(
    connection: &mut Connection,
    queue: &str,
    recent_ack_count: usize,
) -> Result<()> {
    // A response to any request shows that the channel has read the acks.
    queues::inspect(connection, queue).await?;
    if recent_ack_count > MAX_ACKS_WITHOUT_DELAY {
        tokio::time::sleep(ACK_FLUSH_DELAY).await;
    }

    connection.call(method::CHANNEL_CLOSE, frames::put_normal_close).await?;
    Ok(())
}
