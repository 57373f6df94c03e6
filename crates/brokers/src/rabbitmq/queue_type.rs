//! Detects a queue's type, which AMQP 0-9-1 does not report.
//!
//! RabbitMQ rejects a consumer argument that belongs to another queue type, and names the first such
//! argument. A `basic.consume` with arguments of every type therefore always fails, takes no message,
//! and needs only the read permission.

use lina_core::{ErrorKind, Result, Value};

use super::connection::{CloseReason, Connection, PRECONDITION_FAILED};
use super::consume;
use super::frames::method;
use super::table::{put_field, put_text_field};

const NOT_FOR_STREAMS: &str = "x-priority";
/// RabbitMQ 4 ignores this argument.
const ONLY_FOR_CLASSIC_QUEUES: &str = "x-cancel-on-ha-failover";
const ONLY_FOR_STREAMS: &str = "x-stream-offset";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum QueueType {
    /// Includes every queue of a server that is not RabbitMQ.
    Classic,
    /// Includes a queue whose type is unknown, because this type needs the most precautions.
    Quorum,
    Stream,
}

/// Returns the type of `queue`. The inner error is any other rejection, such as a missing queue.
///
/// `connection` must have no unacknowledged delivery, because the broker closes its channel.
pub(super) async fn detect_type(
    connection: &mut Connection,
    queue: &str,
) -> Result<Result<QueueType, CloseReason>> {
    let Some(major_version) = connection.major_version else { return Ok(Ok(QueueType::Classic)) };

    let put_arguments = |out: &mut Vec<u8>| {
        put_field(out, NOT_FOR_STREAMS, &Value::Integer(0));
        put_field(out, ONLY_FOR_CLASSIC_QUEUES, &Value::Bool(false));
        put_text_field(out, ONLY_FOR_STREAMS, "next");
    };
    let put_request =
        |out: &mut Vec<u8>| consume::put_consume(out, queue, consume::CONSUMER_TAG, put_arguments);
    let reason = match connection.try_call(method::CONSUME, put_request).await? {
        Err(reason) if reason.code == PRECONDITION_FAILED => reason,
        Err(reason) => return Ok(Err(reason)),
        Ok(_) => {
            let cause = format_args!(
                "cannot detect the type of {queue}: the broker accepted {ONLY_FOR_STREAMS} with \
                 {NOT_FOR_STREAMS}"
            );
            return Err(connection.create_error(ErrorKind::Unsupported, cause));
        }
    };

    // The text ends with the queue type, unless the broker has truncated it to 255 bytes.
    let rejected_argument = reason.text.split('\'').nth(1);
    Ok(Ok(match rejected_argument {
        Some(NOT_FOR_STREAMS) => QueueType::Stream,
        Some(ONLY_FOR_STREAMS) if major_version == 3 => QueueType::Classic,
        _ if reason.text.ends_with("rabbit_classic_queue") => QueueType::Classic,
        _ => QueueType::Quorum,
    }))
}

/// Like [`detect_type`], and fails if `queue` cannot be consumed.
pub(super) async fn require_consumable(
    connection: &mut Connection,
    queue: &str,
) -> Result<QueueType> {
    match detect_type(connection, queue).await? {
        Ok(QueueType::Stream) => Err(connection.create_error(
            ErrorKind::Unsupported,
            format_args!(
                "{queue} is a stream, which Lina cannot consume: an ack does not remove a message \
                 or store an offset, so a restart would skip messages; use a quorum or classic queue"
            ),
        )),
        Ok(queue_type) => Ok(queue_type),
        Err(reason) => Err(connection.create_close_error(&reason)),
    }
}
