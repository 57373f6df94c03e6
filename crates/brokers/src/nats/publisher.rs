//! Publishes messages to streams and to reply subjects.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lina_core::transport::{Confirms, Publisher, async_trait};
use lina_core::{Destination, ErrorKind, Message, Result, codec};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::connection::{Connection, SubscriptionId};
use super::pipeline::{Framing, Pipeline, UnsentMessages};
use super::queue::Queue;
use super::response::parse_response;
use super::route::{BatchMode, Route, RouteCache};
use super::window::OverloadBackoff;
use super::{frames, mapping, names};
use crate::common::{allocate_frame_buffer, create_undeliverable_error, is_plain_address};
use crate::net::socket::WriteQueue;
use crate::net::url::BrokerUrl;

/// JetStream's limit on the size of a header block.
const MAX_HEADER_BYTES: usize = u16::MAX as usize;
/// An upper bound of the size of the headers that an atomic batch adds to a message.
const ATOMIC_HEADER_BYTES: usize = 128;

pub(super) fn start_publisher(
    connection: Connection,
    routes: Arc<RouteCache>,
    backoff: Arc<OverloadBackoff>,
) -> Box<dyn Publisher> {
    let pipeline = Pipeline::new(&connection.server, backoff);
    let state = Arc::new(Mutex::new(PublisherState { pipeline, reply_batches: VecDeque::new() }));
    let response_received = Arc::<Notify>::default();
    Box::new(NatsPublisher {
        address: connection.address.clone(),
        write_queue: connection.socket.write_queue.clone(),
        inbox: connection.inbox.clone(),
        ping_count: connection.ping_count,
        max_payload: connection.server.max_payload,
        routes,
        state: state.clone(),
        response_received: response_received.clone(),
        _response_reader: AbortOnDropHandle::new(tokio::spawn(run_response_reader(
            connection,
            state,
            response_received,
        ))),
    })
}

struct NatsPublisher {
    address: Arc<BrokerUrl>,
    write_queue: WriteQueue,
    inbox: String,
    ping_count: u64,
    max_payload: usize,
    routes: Arc<RouteCache>,
    state: Arc<Mutex<PublisherState>>,
    response_received: Arc<Notify>,
    _response_reader: AbortOnDropHandle<()>,
}

/// The state that a publisher shares with the task that reads its responses.
struct PublisherState {
    pipeline: Pipeline,
    reply_batches: VecDeque<ReplyBatch>,
}

/// An unconfirmed batch of replies. No stream stores replies, so a pong confirms the batch.
struct ReplyBatch {
    /// The number of the ping that follows the batch.
    ping_number: u64,
    /// The whole batch counts as one message, with this number.
    confirm_number: u64,
}

/// Returns true if `message` and `extra_header_bytes` fit in `max_bytes` with no header omitted.
fn fits_within(message: &Message, extra_header_bytes: usize, max_bytes: usize) -> bool {
    let body_bytes = message.body().len();
    let fits = |header_bytes: usize| {
        let header_bytes = header_bytes + extra_header_bytes;
        header_bytes <= MAX_HEADER_BYTES && body_bytes + header_bytes <= max_bytes
    };

    // Fast path: each encoded byte of a field becomes at most 16 bytes of headers.
    if fits((codec::encoded_len(message) - body_bytes) * 16 + 256) {
        return true;
    }
    let mut headers = Vec::new();
    mapping::encode_headers(&mut headers, message);
    fits(headers.len())
}

impl NatsPublisher {
    async fn find_route(&self, destination: &Destination) -> Result<Route> {
        if let Some(route) = self.routes.get(destination) {
            return Ok(route);
        }
        let queue = Queue::find(&mut Connection::open(&self.address).await?, destination).await?;
        let route = queue.map(|queue| queue.route);
        self.routes.update(destination, route.clone());

        // If no stream exists, use a default route. The server then rejects the first message.
        let subject = names::get_subject(destination);
        Ok(route.unwrap_or_else(|| Route::new(subject, &serde_json::Value::Null, Duration::MAX)))
    }

    /// Waits until some of `messages` may be sent, and returns their count and framing.
    async fn wait_for_window(
        &self,
        route: &Route,
        first_number: u64,
        messages: &[Message],
    ) -> Result<(usize, Framing)> {
        let mut count = messages.len();
        if route.batch_mode == BatchMode::Atomic {
            // A message that the batch headers would make too large is sent outside a batch.
            let max_bytes = self.max_payload.min(route.max_message_bytes);
            let fits = |message: &&Message| fits_within(message, ATOMIC_HEADER_BYTES, max_bytes);
            count = messages.iter().take_while(fits).count().max(1);
        }
        let body_bytes: usize = messages.iter().map(|message| message.body().len()).sum();
        let mean_body_bytes = body_bytes / messages.len();
        let unsent = UnsentMessages { route, first_number, count, mean_body_bytes };

        loop {
            if let Some(reservation) =
                self.state.lock().pipeline.reserve(&unsent, Instant::now())?
            {
                return Ok(reservation);
            }
            self.response_received.notified().await;
        }
    }

    fn encode_messages(
        &self,
        route: &Route,
        framing: Framing,
        first_number: u64,
        messages: &[Message],
    ) -> Vec<u8> {
        let max_bytes = self.max_payload.min(route.max_message_bytes);
        let reply_prefix = match framing {
            // `1.fail` makes the server acknowledge every message, and end the batch at a gap.
            Framing::Fast { batch_id, .. } => format!("{}.{batch_id}.1.fail.", self.inbox),
            _ => format!("{}.", self.inbox),
        };
        let mut output = allocate_frame_buffer(messages);
        let mut headers = Vec::new();
        let mut reply_subject = String::new();
        let mut digits = itoa::Buffer::new();

        for (index, message) in messages.iter().enumerate() {
            let number = first_number + index as u64;
            mapping::encode_headers_within(&mut headers, message, max_bytes);
            reply_subject.clone_from(&reply_prefix);
            match framing {
                Framing::Single => reply_subject.push_str(digits.format(number)),
                Framing::Fast { first_number, .. } => {
                    reply_subject.push_str(digits.format(number - first_number + 1));
                    // Operation 0 starts the batch, and operation 1 appends to it.
                    let suffix = if number == first_number { ".0.$FI" } else { ".1.$FI" };
                    reply_subject.push_str(suffix);
                }
                Framing::Atomic { batch_id } => {
                    // Reopen the header block, which is absent if the message has no headers.
                    headers.truncate(headers.len().saturating_sub(b"\r\n\r\n".len()));
                    if headers.is_empty() {
                        headers.extend_from_slice(frames::HEADER_BLOCK_PREFIX);
                    }
                    let sequence = index + 1;
                    let _ = write!(
                        headers,
                        "\r\nNats-Batch-Id: {batch_id}\r\nNats-Batch-Sequence: {sequence}\r\n"
                    );
                    if sequence == messages.len() {
                        headers.extend_from_slice(b"Nats-Batch-Commit: 1\r\n");
                        reply_subject.push_str(digits.format(number));
                    } else {
                        reply_subject.clear();
                    }
                    headers.extend_from_slice(b"\r\n");
                }
            }
            let subject = route.subject.as_bytes();
            frames::encode_publish(&mut output, subject, &reply_subject, &headers, message.body());
        }
        output
    }

    async fn publish_replies(&mut self, messages: Vec<Message>) -> Result<Confirms> {
        let confirms = {
            let state = &mut *self.state.lock();
            let (confirm_number, confirms) = state.pipeline.unconfirmed.register_batch(1)?;
            self.ping_count += 1;
            let batch = ReplyBatch { ping_number: self.ping_count, confirm_number };
            state.reply_batches.push_back(batch);
            confirms
        };

        let mut output = allocate_frame_buffer(&messages);
        let mut headers = Vec::new();
        for (address, message) in messages.into_iter().map(Message::into_addressed_reply) {
            // Another client chose `address`. A subject that starts with `$` would call the
            // server's API, and one that starts with `_LINA.` could overwrite a lock.
            if is_plain_address(&address) && !address.starts_with("_LINA.") {
                mapping::encode_headers_within(&mut headers, &message, self.max_payload);
                frames::encode_publish(
                    &mut output,
                    address.as_bytes(),
                    "",
                    &headers,
                    message.body(),
                );
            }
        }
        output.extend_from_slice(frames::PING);
        self.write_queue.enqueue(output).await;
        Ok(confirms)
    }
}

/// Reads responses until the connection fails.
async fn run_response_reader(
    mut connection: Connection,
    state: Arc<Mutex<PublisherState>>,
    response_received: Arc<Notify>,
) {
    let error = loop {
        if let Err(error) = read_responses(&mut connection, &state).await {
            break error;
        }
        response_received.notify_one();
    };
    state.lock().pipeline.fail(error);
    response_received.notify_one();
}

/// Waits for a packet, and then handles every complete packet in the read buffer.
async fn read_responses(connection: &mut Connection, state: &Mutex<PublisherState>) -> Result<()> {
    let mut next_packet = Some(connection.read_packet().await?);
    let PublisherState { pipeline, reply_batches } = &mut *state.lock();
    let now = Instant::now();
    while let Some(packet) = next_packet {
        if packet.is_for(SubscriptionId::Pongs) {
            let confirmed_ping = connection.last_confirmed_ping();
            while let Some(batch) =
                reply_batches.pop_front_if(|batch| batch.ping_number <= confirmed_ping)
            {
                pipeline.unconfirmed.record_result(batch.confirm_number, false, Ok(()));
            }
        } else if let Some(response) = parse_response(connection, &packet, pipeline.framing) {
            pipeline.handle_response(response, now);
        }
        next_packet = connection.take_buffered_packet()?;
    }
    Ok(())
}

#[async_trait]
impl Publisher for NatsPublisher {
    fn validate_message(&self, message: &Message) -> Result<()> {
        let max_payload = self.max_payload;
        if fits_within(message, 0, max_payload) {
            return Ok(());
        }

        let mut headers = Vec::new();
        mapping::encode_headers_within(&mut headers, message, max_payload);
        let header_bytes = headers.len();
        if header_bytes > MAX_HEADER_BYTES {
            return Err(create_undeliverable_error(format_args!(
                "the headers are too large: they have {header_bytes} bytes, and the broker allows \
                 {MAX_HEADER_BYTES}"
            )));
        }
        let total_bytes = header_bytes + message.body().len();
        if total_bytes > max_payload {
            return Err(create_undeliverable_error(format_args!(
                "the message is too large: it has {total_bytes} bytes with its headers, and the \
                 broker's max_payload is {max_payload}"
            )));
        }
        Ok(())
    }

    async fn publish(&mut self, to: &Destination, messages: Vec<Message>) -> Result<Confirms> {
        if *to == Destination::Replies {
            return self.publish_replies(messages).await;
        }
        let route = self.find_route(to).await?;
        if route.is_ack_disabled {
            let cause =
                format_args!("the stream of {to} has no_ack set, so it never confirms a message");
            return Err(self.address.create_error(ErrorKind::Refused, cause));
        }

        let (mut number, confirms) =
            self.state.lock().pipeline.unconfirmed.register_batch(messages.len())?;
        let mut unsent = &messages[..];
        while !unsent.is_empty() {
            let (count, framing) = match self.wait_for_window(&route, number, unsent).await {
                Ok(reservation) => reservation,
                Err(error) => {
                    let unconfirmed = &mut self.state.lock().pipeline.unconfirmed;
                    for number in number..number + unsent.len() as u64 {
                        unconfirmed.record_result(number, false, Err(error.clone()));
                    }
                    break;
                }
            };
            let frames = self.encode_messages(&route, framing, number, &unsent[..count]);
            self.write_queue.enqueue(frames).await;
            number += count as u64;
            unsent = &unsent[count..];
        }
        Ok(confirms)
    }
}
