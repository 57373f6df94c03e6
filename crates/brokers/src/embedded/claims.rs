//! Claims, browses and deletes messages.
//!
//! The column `messages.holder` is [`READY`], the id of the consumer that has claimed the message, or
//! the negated id of the consumer for which the message is reserved because it owns the key.

use std::collections::BTreeMap;

use bytes::Bytes;
use lina_core::transport::Delivery;
use lina_core::{Error, Message, codec};
use rusqlite::MAIN_DB;

use super::error::DbResult;
use super::transaction::{Transaction, VacuumScope};
use crate::DeliveryTagMap;

/// The holder of a message that is neither claimed nor reserved.
pub(super) const READY: i64 = 0;

/// Limits the rows that one claim scans, and thus the time for which it holds the write lock.
const MAX_SCANNED_ROWS: usize = 4096;
const MAX_BATCH_BYTES: usize = 8 << 20;
/// Other consumers stop skipping a key's messages when its owner has this many. Reserving a message
/// rewrites its row, and so does removing its consumer.
const MAX_RESERVED_PER_KEY: i64 = 100_000;

/// One row of the table `messages`.
#[derive(Clone, Copy)]
pub(super) struct MessageRow {
    pub(super) position: i64,
    key: Option<i64>,
    chunk_id: i64,
    start: usize,
    pub(super) length: usize,
}

pub(super) struct LoadedMessage {
    pub(super) row: MessageRow,
    message: Message,
    decode_error: Option<Error>,
}

impl LoadedMessage {
    /// Adds the message's row to `unacked`, which assigns the delivery tag.
    pub(super) fn into_delivery(self, unacked: &mut DeliveryTagMap<MessageRow>) -> Delivery {
        Delivery { tag: unacked.insert(self.row), message: self.message, defect: self.decode_error }
    }
}

#[derive(Default)]
pub(super) struct Claim {
    pub(super) messages: Vec<LoadedMessage>,
    /// Whether another claim could find messages without a new publish.
    pub(super) has_more: bool,
}

struct RowBatch {
    rows: Vec<MessageRow>,
    /// Whether further rows matched, but exceeded a limit.
    has_more: bool,
}

/// Returns up to `max_count` rows of `holder` that follow `after_position`, in delivery order.
fn select_rows(
    tx: &Transaction<'_>,
    queue_id: i64,
    holder: i64,
    after_position: i64,
    max_count: usize,
) -> DbResult<RowBatch> {
    let mut select = tx.prepare_cached(
        "SELECT position, key, chunk, start, length FROM messages
         WHERE queue = ? AND holder = ? AND position > ? ORDER BY position",
    )?;
    let mut cursor = select.query([queue_id, holder, after_position])?;

    let mut rows = Vec::new();
    let mut total_bytes = 0;
    while let Some(row) = cursor.next()? {
        if rows.len() >= max_count.min(MAX_SCANNED_ROWS) || total_bytes >= MAX_BATCH_BYTES {
            return Ok(RowBatch { rows, has_more: true });
        }
        let row = MessageRow {
            position: row.get(0)?,
            key: row.get(1)?,
            chunk_id: row.get(2)?,
            start: row.get::<_, u32>(3)? as usize,
            length: row.get::<_, u32>(4)? as usize,
        };
        total_bytes += row.length;
        rows.push(row);
    }
    Ok(RowBatch { rows, has_more: false })
}

/// Claims up to `max_count` messages, starting with those that are reserved for `consumer_id`. A
/// ready message whose key has another owner is reserved for that owner.
pub(super) fn claim_messages(
    tx: &Transaction<'_>,
    queue_id: i64,
    consumer_id: i64,
    max_count: usize,
) -> DbResult<Claim> {
    let reserved_rows = select_rows(tx, queue_id, -consumer_id, i64::MIN, max_count)?.rows;
    if !reserved_rows.is_empty() {
        update_holder(tx, queue_id, -consumer_id, consumer_id, &reserved_rows)?;
        return Ok(Claim { messages: load_messages(tx, &reserved_rows)?, has_more: true });
    }

    let mut claimed_rows = Vec::new();
    let mut has_more = true;
    let mut scanned_count = 0;
    while claimed_rows.is_empty() && has_more && scanned_count < MAX_SCANNED_ROWS {
        let ready = select_rows(tx, queue_id, READY, i64::MIN, max_count)?;
        if let Some(first_key) = ready.rows.first().and_then(|row| row.key)
            && is_at_reservation_limit(tx, queue_id, consumer_id, first_key)?
        {
            return Ok(Claim::default());
        }
        has_more = ready.has_more;
        scanned_count += ready.rows.len();

        let other_owners = assign_keys(tx, queue_id, consumer_id, &ready.rows)?;
        let get_new_holder = |row: &MessageRow| match row.key.and_then(|key| other_owners.get(&key))
        {
            Some(owner_id) => -owner_id,
            None => consumer_id,
        };
        for range in ready.rows.chunk_by(|a, b| get_new_holder(a) == get_new_holder(b)) {
            update_holder(tx, queue_id, READY, get_new_holder(&range[0]), range)?;
        }
        claimed_rows.extend(ready.rows.iter().filter(|row| get_new_holder(row) == consumer_id));
    }
    Ok(Claim { messages: load_messages(tx, &claimed_rows)?, has_more })
}

/// Adds `rows` to the message counts of their keys, and assigns unowned keys to `consumer_id`.
/// Returns the owner of each key that belongs to another consumer.
fn assign_keys(
    tx: &Transaction<'_>,
    queue_id: i64,
    consumer_id: i64,
    rows: &[MessageRow],
) -> DbResult<BTreeMap<i64, i64>> {
    let mut other_owners = BTreeMap::new();
    for (key, count) in count_by_value(rows.iter().filter_map(|row| row.key)) {
        // A `RETURNING` clause would create a temporary table for each key.
        let owner_id = tx.query_integer(
            "SELECT consumer FROM keys WHERE queue = ? AND key = ?",
            [queue_id, key],
        )?;
        tx.execute_cached(
            "INSERT INTO keys VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET messages = messages + excluded.messages",
            [queue_id, key, consumer_id, count],
        )?;
        if let Some(owner_id) = owner_id
            && owner_id != consumer_id
        {
            other_owners.insert(key, owner_id);
        }
    }
    Ok(other_owners)
}

/// Returns true if another consumer owns `key` and has [`MAX_RESERVED_PER_KEY`] messages with it.
fn is_at_reservation_limit(
    tx: &Transaction<'_>,
    queue_id: i64,
    consumer_id: i64,
    key: i64,
) -> DbResult<bool> {
    let sql = "SELECT 1 FROM keys WHERE queue = ? AND key = ? AND consumer <> ? AND messages >= ?";
    Ok(tx.query_integer(sql, [queue_id, key, consumer_id, MAX_RESERVED_PER_KEY])?.is_some())
}

/// Reads up to `max_count` ready messages that follow `after_position`, without claiming them.
pub(super) fn browse_messages(
    tx: &Transaction<'_>,
    queue_id: i64,
    after_position: i64,
    max_count: usize,
) -> DbResult<Vec<LoadedMessage>> {
    load_messages(tx, &select_rows(tx, queue_id, READY, after_position, max_count)?.rows)
}

/// Changes the holder of `rows`, which must be consecutive among the rows of `old_holder`.
fn update_holder(
    tx: &Transaction<'_>,
    queue_id: i64,
    old_holder: i64,
    new_holder: i64,
    rows: &[MessageRow],
) -> DbResult<()> {
    let (Some(first), Some(last)) = (rows.first(), rows.last()) else { return Ok(()) };
    tx.execute_cached(
        "UPDATE messages SET holder = ? WHERE queue = ? AND holder = ? AND position BETWEEN ? AND ?",
        [new_holder, queue_id, old_holder, first.position, last.position],
    )?;
    Ok(())
}

/// Reads and decodes the messages of `rows`, with one read for each contiguous range of a chunk.
fn load_messages(tx: &Transaction<'_>, rows: &[MessageRow]) -> DbResult<Vec<LoadedMessage>> {
    let mut messages = Vec::with_capacity(rows.len());
    for range in rows.chunk_by(|a, b| a.chunk_id == b.chunk_id && a.start + a.length == b.start) {
        let mut data = vec![0; range.iter().map(|row| row.length).sum()];
        tx.blob_open(MAIN_DB, c"chunks", c"data", range[0].chunk_id, true)?
            .read_at_exact(&mut data, range[0].start)?;

        let mut data = Bytes::from(data);
        for &row in range {
            let encoded = data.split_to(row.length);
            messages.push(match codec::decode(encoded.clone()) {
                Ok(message) => LoadedMessage { row, message, decode_error: None },
                Err(error) => {
                    LoadedMessage { row, message: Message::new(encoded), decode_error: Some(error) }
                }
            });
        }
    }
    Ok(messages)
}

/// Deletes those of `rows` that still have `holder`.
pub(super) fn delete_messages(
    tx: &Transaction<'_>,
    queue_id: i64,
    holder: i64,
    mut rows: Vec<MessageRow>,
) -> DbResult<()> {
    let mut delete = tx.prepare_cached(
        "DELETE FROM messages WHERE queue = ? AND holder = ? AND position BETWEEN ? AND ?",
    )?;
    let is_claimed = holder != READY;
    let mut deleted_rows = Vec::with_capacity(rows.len());
    rows.sort_unstable_by_key(|row| row.position);
    // Browsed rows are deleted individually, because a consumer may have claimed any of them.
    for range in rows.chunk_by(|a, b| is_claimed && a.position + 1 == b.position) {
        let first_position = range[0].position;
        let last_position = range[range.len() - 1].position;
        if delete.execute([queue_id, holder, first_position, last_position])? > 0 {
            deleted_rows.extend_from_slice(range);
        }
    }

    release_chunks(tx, &deleted_rows)?;
    if is_claimed {
        release_keys(tx, queue_id, &deleted_rows)?;
    }
    tx.vacuum_step(VacuumScope::ExcessFreePages)?;
    Ok(())
}

/// Decrements the reference counts of the chunks of `deleted_rows`, and deletes unreferenced chunks.
fn release_chunks(tx: &Transaction<'_>, deleted_rows: &[MessageRow]) -> DbResult<()> {
    for (chunk_id, count) in count_by_value(deleted_rows.iter().map(|row| row.chunk_id)) {
        let delete_if_unused = "DELETE FROM chunk_uses WHERE chunk = ? AND messages <= ?";
        if tx.execute_cached(delete_if_unused, [chunk_id, count])? > 0 {
            tx.execute_cached("DELETE FROM chunks WHERE id = ?", [chunk_id])?;
        } else {
            tx.execute_cached(
                "UPDATE chunk_uses SET messages = messages - ? WHERE chunk = ?",
                [count, chunk_id],
            )?;
        }
    }
    Ok(())
}

/// Decrements the message counts of the keys of `deleted_rows`. A key with no messages has no owner.
fn release_keys(tx: &Transaction<'_>, queue_id: i64, deleted_rows: &[MessageRow]) -> DbResult<()> {
    for (key, count) in count_by_value(deleted_rows.iter().filter_map(|row| row.key)) {
        let delete_if_unused = "DELETE FROM keys WHERE queue = ? AND key = ? AND messages <= ?";
        if tx.execute_cached(delete_if_unused, [queue_id, key, count])? == 0 {
            tx.execute_cached(
                "UPDATE keys SET messages = messages - ? WHERE queue = ? AND key = ?",
                [count, queue_id, key],
            )?;
        }
    }
    Ok(())
}

fn count_by_value(values: impl Iterator<Item = i64>) -> BTreeMap<i64, i64> {
    let mut counts = BTreeMap::new();
    for value in values {
        *counts.entry(value).or_default() += 1;
    }
    counts
}
