//! Browses a queue by reading its stream directly, which takes no lease and counts no delivery.

use std::collections::VecDeque;
use std::time::Duration;

use lina_core::transport::{Ack, Delivery, Subscription, Tag, async_trait};
use lina_core::{Destination, ErrorKind, Message, Result};
use serde_json::{Value, json};

use super::connection::{Connection, PeerStatus, SubscriptionId};
use super::queue::{Queue, create_missing_stream_error};
use super::{frames, jetstream, mapping};
use crate::common::MAX_RECEIVE_BYTES;

/// Limits the payloads of one round trip. The server disconnects a client that has 64 MiB of unread
/// data, and base64 makes the payloads larger.
const MAX_PIPELINED_BYTES: usize = 32 << 20;
const MAX_PIPELINED_REQUESTS: usize = 64;
/// Limits one batch, so that `receive` returns before its timeout on a slow network.
const MAX_ROUND_TRIPS: usize = 16;
/// A browser responds to probes only during its method calls, so a timeout also means that the lock
/// is held.
const LOCK_RESPONSE_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(PartialEq)]
pub(super) enum BrowseMode {
    /// The browser may delete messages, so it takes the browse lock.
    Exclusive,
    ReadOnly,
}

/// Fails unless this is the only connection that subscribes to the browse lock subject of `queue`.
/// If two connections subscribe concurrently, both fail.
async fn acquire_browse_lock(connection: &mut Connection, queue: &Queue) -> Result<()> {
    let subject = format!("{}.browse", queue.presence_subject());
    connection.subscribe(&subject, SubscriptionId::Presence);
    if connection.probe_peer(&subject, LOCK_RESPONSE_TIMEOUT).await? == PeerStatus::Absent {
        return Ok(());
    }
    let cause = format_args!("another client is listing or replaying {}", queue.route.subject);
    Err(connection.create_error(ErrorKind::Locked, cause))
}

pub(super) async fn open_browser(
    mut connection: Connection,
    destination: &Destination,
    mode: BrowseMode,
) -> Result<Box<dyn Subscription>> {
    let queues = Queue::find_all(&mut connection, destination).await?;
    if mode == BrowseMode::Exclusive
        && let Some(queue) = queues.first()
    {
        acquire_browse_lock(&mut connection, queue).await?;
    }

    let mut cursors = VecDeque::new();
    for queue in queues {
        let consumer_info = queue.fetch_consumer_info(&mut connection).await?.unwrap_or_default();
        // A consumer that started in the middle of a stream has no `ack_floor` before its first
        // ack.
        let position_field =
            if consumer_info["num_ack_pending"] == 0 { "delivered" } else { "ack_floor" };
        let next_sequence = consumer_info[position_field]["stream_seq"].as_u64().unwrap_or(0) + 1;
        cursors.push_back(Cursor { queue, next_sequence, tag_offset: 0 });
    }

    let cursor =
        cursors.pop_front().ok_or_else(|| create_missing_stream_error(&connection, destination))?;
    Ok(Box::new(NatsBrowser { connection, cursor, remaining_cursors: cursors }))
}

struct NatsBrowser {
    connection: Connection,
    cursor: Cursor,
    remaining_cursors: VecDeque<Cursor>,
}

/// The read position in one stream.
struct Cursor {
    queue: Queue,
    next_sequence: u64,
    /// A delivery's tag is `tag_offset` plus its stream sequence.
    tag_offset: Tag,
}

/// Decodes the JSON form of a stored message. A message with no id gets the same id as in a
/// subscription.
fn decode_stored_message(stream: &str, sequence: u64, stored_message: &Value) -> Message {
    let headers = jetstream::decode_base64(&stored_message["hdrs"]);
    let body = jetstream::decode_base64(&stored_message["data"]);
    let message = mapping::decode_message(&headers, body.into());
    match jetstream::parse_time(&stored_message["time"]) {
        Some(time) if message.id().is_none() => {
            message.with_id(frames::format_position_id(stream, sequence, time.as_nanos()))
        }
        _ => message,
    }
}

impl NatsBrowser {
    async fn read_batch(&mut self, max_count: usize) -> Result<Vec<Delivery>> {
        let Cursor { queue, tag_offset, .. } = &self.cursor;
        let operation = format!("STREAM.MSG.GET.{}", queue.stream);
        let pipeline_depth = (MAX_PIPELINED_BYTES / self.connection.server.max_payload.max(1))
            .clamp(1, MAX_PIPELINED_REQUESTS);
        let mut batch = Vec::new();
        let mut body_bytes = 0;
        let mut next_sequence = self.cursor.next_sequence;

        for _ in 0..MAX_ROUND_TRIPS {
            let requests = (next_sequence..)
                .take(pipeline_depth.min(max_count - batch.len()))
                .map(|sequence| json!({ "seq": sequence, "next_by_subj": queue.route.subject }))
                .collect();
            let responses =
                jetstream::call_api_batch(&mut self.connection, &operation, requests).await?;
            let is_at_end = responses.contains(&None);

            for response in responses {
                let Some(response) = response else { break };
                let stored_message = &response["message"];
                let sequence = stored_message["seq"].as_u64().unwrap_or(next_sequence);
                // Every request for a sequence in a gap returns the first message after the gap.
                if sequence >= next_sequence {
                    let message = decode_stored_message(&queue.stream, sequence, stored_message);
                    next_sequence = sequence + 1;
                    body_bytes += message.body().len();
                    batch.push(Delivery { tag: tag_offset + sequence, message, defect: None });
                }
            }
            if is_at_end || batch.len() >= max_count || body_bytes >= MAX_RECEIVE_BYTES {
                break;
            }
        }

        self.cursor.next_sequence = next_sequence;
        Ok(batch)
    }
}

#[async_trait]
impl Subscription for NatsBrowser {
    async fn receive(&mut self, max: usize) -> Result<Vec<Delivery>> {
        loop {
            let batch = self.read_batch(max).await?;
            if !batch.is_empty() {
                return Ok(batch);
            }
            let Some(cursor) = self.remaining_cursors.pop_front() else { return Ok(batch) };
            let tag_offset = self.cursor.tag_offset + self.cursor.next_sequence;
            self.cursor = Cursor { tag_offset, ..cursor };
        }
    }

    async fn ack(&mut self, acks: &[Ack]) -> Result<()> {
        let Cursor { queue, tag_offset, .. } = &self.cursor;
        let operation = format!("STREAM.MSG.DELETE.{}", queue.stream);
        let create_request = |ack: &Ack| {
            let (Ack::One(tag) | Ack::Through(tag)) = ack;
            json!({ "seq": tag.saturating_sub(*tag_offset), "no_erase": true })
        };
        let requests = acks.iter().map(create_request).collect();
        jetstream::call_api_batch(&mut self.connection, &operation, requests).await?;
        Ok(())
    }

    async fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
