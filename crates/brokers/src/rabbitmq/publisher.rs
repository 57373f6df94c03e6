//! Publishes messages, and matches the broker's confirms to their batches.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut};
use lina_core::transport::{BlockedReasonFn, Confirms, Publisher, async_trait};
use lina_core::{Destination, Error, ErrorKind, Message, Result, codec};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::connection::{CloseReason, Connection, PRECONDITION_FAILED};
use super::frames::{self, Incoming, Routing, method};
use super::priority::PriorityPolicy;
use super::table::{MAX_SHORT_STRING_BYTES, take_short_string};
use super::topics::DEFAULT_EXCHANGE;
use super::{Node, properties, topics};
use crate::common::confirm_tracker::ConfirmTracker;
use crate::common::{allocate_frame_buffer, create_undeliverable_error};
use crate::net::socket::WriteQueue;

/// A detected limit expires, because an operator may raise it.
const BODY_SIZE_LIMIT_TTL: Duration = Duration::from_secs(60);

/// The broker's `max_message_size`.
#[derive(Clone, Copy)]
pub(super) struct BodySizeLimit {
    max_bytes: usize,
    detected_at: Instant,
}

pub(super) async fn open(node: Arc<Node>) -> Result<Box<dyn Publisher>> {
    let mut connection = Connection::open(&node.endpoint).await?;
    connection.call(method::CONFIRM_SELECT, |out| out.put_u8(0)).await?;

    let body_size_limit = *node.body_size_limit.lock();
    let state = Arc::<Mutex<PublisherState>>::default();
    Ok(Box::new(RabbitMqPublisher {
        outgoing: connection.outgoing.clone(),
        frame_max: connection.frame_max,
        body_size_limit,
        priorities: PriorityPolicy::new(node.clone(), &connection),
        must_escape_death_history: !connection.is_at_least(4, 0),
        state: state.clone(),
        _confirm_reader: AbortOnDropHandle::new(tokio::spawn(read_confirms(
            connection, state, node,
        ))),
    }))
}

struct RabbitMqPublisher {
    outgoing: WriteQueue,
    frame_max: usize,
    body_size_limit: Option<BodySizeLimit>,
    priorities: PriorityPolicy,
    must_escape_death_history: bool,
    state: Arc<Mutex<PublisherState>>,
    _confirm_reader: AbortOnDropHandle<()>,
}

impl RabbitMqPublisher {
    fn adapt_to_version(&self, message: Message) -> Message {
        if self.must_escape_death_history {
            properties::escape_death_history(message)
        } else {
            message
        }
    }
}

/// The state that a publisher shares with its [`read_confirms`] task.
#[derive(Default)]
struct PublisherState {
    unconfirmed: ConfirmTracker,
    /// The reason from `connection.blocked`, while a resource alarm blocks the connection.
    blocked_reason: Option<String>,
    /// The topic or exchange of the latest batch, or `None` if it was sent directly to a queue.
    routed_to: Option<Destination>,
}

/// Resolves the unconfirmed batches until the channel fails, and then fails the remaining ones.
async fn read_confirms(
    mut connection: Connection,
    state: Arc<Mutex<PublisherState>>,
    node: Arc<Node>,
) {
    let failure = loop {
        let (method, mut arguments) = match connection.read_next().await {
            Ok(Incoming::Method(method, arguments)) => (method, arguments),
            // A `basic.return` has no delivery tag, and the broker then acks the returned message.
            // No later ack can therefore count as a confirm.
            Ok(Incoming::Returned) => {
                break create_unroutable_error(&connection, state.lock().routed_to.as_ref());
            }
            Ok(Incoming::Delivery(_)) => continue,
            Err(error) => break error,
        };

        match method {
            method::ACK | method::NACK => {
                let tag = arguments.try_get_u64().unwrap_or(0);
                let is_multiple = arguments.try_get_u8().unwrap_or(0) & 1 != 0;
                let result = if method == method::ACK {
                    Ok(())
                } else {
                    let cause = "the queue rejected the message; it may be at its length limit";
                    Err(connection.create_error(ErrorKind::Refused, cause))
                };
                state.lock().unconfirmed.record_result(tag, is_multiple, result);
            }
            method::BLOCKED => state.lock().blocked_reason = take_short_string(&mut arguments),
            method::UNBLOCKED => state.lock().blocked_reason = None,
            method::CHANNEL_CLOSE => {
                break handle_channel_close(&connection, &node, CloseReason::decode(arguments));
            }
            _ => {}
        }
    };

    let mut state = state.lock();
    state.unconfirmed.fail_pending_batches(failure);
    state.blocked_reason = None;
}

fn create_unroutable_error(connection: &Connection, routed_to: Option<&Destination>) -> Error {
    match routed_to {
        Some(topic @ Destination::Topic(_)) => connection.create_error(
            ErrorKind::Unrouted,
            format_args!("{topic} has no subscription; declare {topic}/NAME"),
        ),
        Some(exchange) => connection
            .create_error(ErrorKind::Unrouted, format_args!("no queue is bound to {exchange}")),
        None => connection.create_error(ErrorKind::Unreachable, "the queue no longer exists"),
    }
}

/// Returns the error for `reason`. If a body was too large, it also records the limit in `node`, so
/// that the next publisher rejects that message before sending it.
fn handle_channel_close(connection: &Connection, node: &Node, reason: CloseReason) -> Error {
    if reason.code == PRECONDITION_FAILED {
        let Some(max_bytes) = parse_max_message_size(&reason.text) else {
            return connection.create_error(ErrorKind::Refused, reason.text);
        };
        *node.body_size_limit.lock() =
            Some(BodySizeLimit { max_bytes, detected_at: Instant::now() });
    }
    connection.create_close_error(&reason)
}

/// AMQP has no method that returns the limit. RabbitMQ reports it only in the text of this error.
fn parse_max_message_size(reply_text: &str) -> Option<usize> {
    let (_, max_bytes) = reply_text.rsplit_once("max size ")?;
    max_bytes.trim().parse().ok()
}

#[async_trait]
impl Publisher for RabbitMqPublisher {
    fn validate_message(&self, message: &Message) -> Result<()> {
        let body_len = message.body().len();
        if let Some(BodySizeLimit { max_bytes, detected_at }) = self.body_size_limit
            && body_len > max_bytes
            && detected_at.elapsed() < BODY_SIZE_LIMIT_TTL
        {
            return Err(create_undeliverable_error(format_args!(
                "the body is too large: it has {body_len} bytes, and the broker's max_message_size \
                 is {max_bytes}"
            )));
        }

        // Fast path: if all other fields together fit in a short string, none exceeds a limit.
        if codec::encoded_len(message) - body_len <= MAX_SHORT_STRING_BYTES {
            return Ok(());
        }
        if let Some(field) = properties::find_oversized_field(message) {
            return Err(create_undeliverable_error(format_args!(
                "{field} is longer than the {MAX_SHORT_STRING_BYTES} bytes that AMQP allows"
            )));
        }

        let largest_form = self.priorities.move_to_header(self.adapt_to_version(message.clone()));
        let mut encoded_properties = Vec::new();
        properties::write(&mut encoded_properties, &largest_form);
        let properties_len = encoded_properties.len();
        let max_len = self.frame_max - frames::HEADER_OVERHEAD;
        if properties_len > max_len {
            return Err(create_undeliverable_error(format_args!(
                "the headers are too large: they have {properties_len} bytes, and the broker allows \
                 {max_len}"
            )));
        }
        Ok(())
    }

    async fn publish(
        &mut self,
        destination: &Destination,
        messages: Vec<Message>,
    ) -> Result<Confirms> {
        let must_move_priorities = self.priorities.requires_header(destination, &messages).await;
        let message_count = messages.len();
        let (exchange, key) = topics::get_route(destination);
        self.state.lock().routed_to = (exchange != DEFAULT_EXCHANGE).then(|| destination.clone());

        let mut out = allocate_frame_buffer(&messages);
        for message in messages {
            let mut message = self.adapt_to_version(message);
            if must_move_priorities {
                message = self.priorities.move_to_header(message);
            }
            if *destination == Destination::Replies {
                let (address, reply) = message.into_addressed_reply();
                let routing =
                    Routing { exchange: DEFAULT_EXCHANGE, key: &address, is_mandatory: false };
                frames::put_publish(&mut out, routing, &reply, self.frame_max);
            } else {
                let routing = Routing { exchange, key, is_mandatory: true };
                frames::put_publish(&mut out, routing, &message, self.frame_max);
            }
        }

        let (_, confirms) = self.state.lock().unconfirmed.register_batch(message_count)?;
        self.outgoing.enqueue(out).await;
        Ok(confirms)
    }

    fn blocked_reason_fn(&self) -> BlockedReasonFn {
        let state = self.state.clone();
        Box::new(move || state.lock().blocked_reason.clone())
    }
}
