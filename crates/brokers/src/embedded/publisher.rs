//! Inserts published messages into their queues.

use std::collections::HashMap;
use std::sync::Arc;

use lina_core::transport::{Confirms, Order, Publisher, async_trait};
use lina_core::{Destination, Error, ErrorKind, Message, Result, codec};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::connection::CommitMode;
use super::database::Database;
use super::error::DbResult;
use super::queues::{self, Queue};
use super::transaction::Transaction;

/// Chunks are small, because a chunk's space is freed only when its last message is deleted. A
/// larger message has its own chunk.
const MAX_CHUNK_BYTES: usize = 128 << 10;
/// In a priority queue, the bits of a position below this one contain the sequence number.
const PRIORITY_SHIFT: u32 = 54;

pub(super) struct EmbeddedPublisher {
    pub(super) database: Arc<Database>,
}

#[async_trait]
impl Publisher for EmbeddedPublisher {
    async fn publish(
        &mut self,
        destination: &Destination,
        messages: Vec<Message>,
    ) -> Result<Confirms> {
        if *destination == Destination::Replies {
            // Replies need no fsync, because a reply queue does not survive a power failure.
            self.database
                .write(CommitMode::Unsynced, move |tx| insert_replies(tx, messages))
                .await?;
        } else {
            let destination = destination.clone();
            let insert = move |tx: &Transaction<'_>| route_messages(tx, &destination, &messages);
            self.database.write(CommitMode::Synced, insert).await?;
        }
        Ok(Box::pin(async { Ok(()) }))
    }
}

/// Inserts `messages` into a queue, or into every subscription of a topic.
fn route_messages(
    tx: &Transaction<'_>,
    destination: &Destination,
    messages: &[Message],
) -> DbResult<()> {
    let queues = match destination {
        Destination::Topic(_) => queues::list_subscriptions(tx, destination.name())?,
        _ => vec![queues::require(tx, destination.name())?],
    };
    if queues.is_empty() {
        let cause = format_args!("{destination} has no subscription; declare {destination}/NAME");
        return Err(Error::new(ErrorKind::Unrouted, cause).into());
    }

    for queue in &queues {
        insert_messages(tx, queue, messages)?;
    }
    Ok(())
}

/// Inserts each reply into its reply queue, or discards it if that queue does not exist.
fn insert_replies(tx: &Transaction<'_>, replies: Vec<Message>) -> DbResult<()> {
    let mut replies_by_address = HashMap::<_, Vec<_>>::new();
    for (address, reply) in replies.into_iter().map(Message::into_addressed_reply) {
        replies_by_address.entry(address).or_default().push(reply);
    }

    for (address, replies) in &replies_by_address {
        if let Some(queue) = queues::find(tx, address)? {
            insert_messages(tx, &queue, replies)?;
        }
    }
    Ok(())
}

fn insert_messages(tx: &Transaction<'_>, queue: &Queue, mut messages: &[Message]) -> DbResult<()> {
    let mut insert_row = tx.prepare_cached("INSERT INTO messages VALUES (?, 0, ?, ?, ?, ?, ?)")?;
    let mut sequence_number = queue.published_count;
    let mut chunk_data = Vec::new();
    let mut end_offsets = Vec::new();
    while !messages.is_empty() {
        chunk_data.clear();
        end_offsets.clear();
        for message in messages {
            if !end_offsets.is_empty()
                && chunk_data.len() + codec::encoded_len(message) > MAX_CHUNK_BYTES
            {
                break;
            }
            codec::encode(message, &mut chunk_data);
            end_offsets.push(chunk_data.len() as i64);
        }

        tx.execute_cached("INSERT INTO chunks (data) VALUES (?)", [&chunk_data])?;
        let chunk_id = tx.last_insert_rowid();
        tx.execute_cached(
            "INSERT INTO chunk_uses VALUES (?, ?)",
            [chunk_id, end_offsets.len() as i64],
        )?;

        let mut start = 0;
        for (message, &end) in messages.iter().zip(&end_offsets) {
            sequence_number += 1;
            let position = compute_position(queue.order, sequence_number, message);
            let key_hash = message.key().map(|key| hash_key(key, message.key_scope()));
            insert_row.execute((queue.id, position, key_hash, chunk_id, start, end - start))?;
            start = end;
        }
        messages = &messages[end_offsets.len()..];
    }

    tx.execute_cached("UPDATE queues SET sent = ? WHERE id = ?", [sequence_number, queue.id])?;
    tx.wake_consumers(queue.id)
}

/// Returns the sort key of `message`. The lowest position is delivered first.
fn compute_position(order: Order, sequence_number: i64, message: &Message) -> i64 {
    match order {
        Order::Lifo => -sequence_number,
        Order::Priority => {
            sequence_number - (i64::from(message.priority().unwrap_or(0)) << PRIORITY_SHIFT)
        }
        // `Order::Fifo`.
        _ => sequence_number,
    }
}

fn hash_key(key: &str, scope: &str) -> i64 {
    let seed = if scope.is_empty() { 0 } else { xxh3_64(scope.as_bytes()) };
    xxh3_64_with_seed(key.as_bytes(), seed) as i64
}
