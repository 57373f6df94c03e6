//! The statements on `lina_outbox`.
//!
//! Like a spool, each row belongs to one target broker, and only a relay for that target publishes
//! it. A row is waiting, deferred because its ring node is stalled, or parked.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use lina_core::{Error, Id, Message, Result, codec};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::queue_column::{self, MAX_COLUMN_BYTES};
use super::sql::Param::{Bytes, BytesList, Number, NumberList, Text, TextList};
use super::sql::{Dialect, Row, Session, Statement};
use crate::topology::Topology;

/// The maximum number of rows in one INSERT, and in one page that the relay reads.
pub(super) const MAX_ROWS_PER_STATEMENT: usize = 1024;
/// Limits the message bytes in one INSERT, and the bytes of large messages in one page.
const MAX_BATCH_BYTES: usize = 4 << 20;
/// A larger message is read with a separate query, so that the result of a page query stays small.
const MAX_INLINE_MESSAGE_BYTES: usize = 16 << 10;
/// A longer target is stored as its hash.
const MAX_TARGET_BYTES: usize = 255;
/// The minimum time between notifications. A transaction that notifies cannot join a group commit.
/// A relay polls frequently after it has published, so it finds the rows inserted in between.
const MIN_NOTIFY_INTERVAL: Duration = Duration::from_millis(20);

/// The first waiting row of a queue, or its first deferred row.
pub(super) struct QueueHead {
    pub(super) queue: String,
    pub(super) is_deferred: bool,
    pub(super) first_id: i64,
}

/// The row counts of one queue.
#[derive(Default)]
pub(super) struct RowCounts {
    /// Includes the deferred rows.
    pub(super) waiting: u64,
    pub(super) parked: u64,
}

/// The values of the column `parked`.
#[derive(Clone, Copy)]
enum RowState {
    Waiting = 0,
    Parked = 1,
}

/// A message that is encoded for insertion.
pub(super) struct OutboxRow {
    queue_value: String,
    pub(super) encoded_message: Vec<u8>,
}

impl OutboxRow {
    /// Validates `queue` and encodes `message`. Also returns the id of the message.
    pub(super) fn new(
        topology: &Topology,
        queue: &str,
        mut message: Message,
    ) -> Result<(Id, Self)> {
        let destination = topology.parse_destination(queue)?;
        let (id, _span) = crate::telemetry::SpanFactory(topology, &destination)
            .prepare_single_send(&mut message)?;

        // The normalized form of `exchange:NAME` is one byte longer, so it may exceed the limit.
        let normalized_name = destination.to_string();
        let name = if normalized_name.len() <= MAX_COLUMN_BYTES { &normalized_name } else { queue };
        let queue_value = queue_column::encode(name).into();
        Ok((id, Self { queue_value, encoded_message: encode_message(&message) }))
    }
}

pub(super) fn encode_message(message: &Message) -> Vec<u8> {
    let mut encoded = Vec::with_capacity(codec::encoded_len(message));
    codec::encode(message, &mut encoded);
    encoded
}

/// The outbox rows of one target.
pub(super) struct OutboxTable {
    dialect: &'static Dialect,
    /// The value of the column `target`.
    pub(super) target: String,
    last_notified_at: Mutex<Option<Instant>>,
}

impl OutboxTable {
    pub(super) fn new(dialect: &'static Dialect, target: &str) -> Self {
        let target = if target.len() <= MAX_TARGET_BYTES {
            target.to_owned()
        } else {
            Sha256::digest(target).iter().map(|byte| format!("{byte:02x}")).collect()
        };
        Self { dialect, target, last_notified_at: Mutex::default() }
    }

    pub(super) async fn insert_rows(
        &self,
        session: &mut dyn Session,
        mut rows: &[OutboxRow],
    ) -> sqlx::Result<()> {
        while !rows.is_empty() {
            let (batch, remaining_rows) = rows.split_at(get_insert_batch_len(rows));
            let columns = vec![
                Text(&self.target),
                TextList(batch.iter().map(|row| &*row.queue_value).collect()),
                BytesList(batch.iter().map(|row| &*row.encoded_message).collect()),
            ];
            let insert = self
                .dialect
                .build_statement("INSERT INTO lina_outbox (target, queue, message)")
                .push_rows(columns)
                // Otherwise a relay could publish a row whose commit is then lost in a crash.
                .require_durable_commit("WHERE");
            session.execute(insert).await?;
            rows = remaining_rows;
        }

        if let Some(sql) = self.dialect.notify_sql
            && self.try_reserve_notification()
        {
            session.execute(self.dialect.build_statement(sql)).await?;
        }
        Ok(())
    }

    /// Returns true at most once per `MIN_NOTIFY_INTERVAL`.
    fn try_reserve_notification(&self) -> bool {
        let mut last_notified_at = self.last_notified_at.lock();
        let is_due = last_notified_at.is_none_or(|time| time.elapsed() >= MIN_NOTIFY_INTERVAL);
        if is_due {
            *last_notified_at = Some(Instant::now());
        }
        is_due
    }

    /// Starts a query for this target's rows in `state`. Its plan is not cached, because the table
    /// alternates between empty and large.
    fn build_select(&self, columns: &str, state: RowState) -> Statement<'_> {
        let table = self.dialect.outbox_by_queue;
        let parked = state as u8;
        self.dialect
            .build_statement(&format!("SELECT {columns} FROM {table}"))
            .push_sql(&format!(" WHERE target = ? AND parked = {parked}"), [Text(&self.target)])
            .disable_statement_cache()
    }

    /// Returns the first waiting row and the first deferred row of each queue, with one query each.
    pub(super) async fn list_queue_heads(
        &self,
        session: &mut dyn Session,
    ) -> sqlx::Result<Vec<QueueHead>> {
        let mut heads = Vec::new();
        let mut queue_value = String::new();
        loop {
            let select = self
                .build_select("id, queue", RowState::Waiting)
                .push_sql(" AND queue > ? ORDER BY queue, id LIMIT 1", [Text(&queue_value)]);
            let Some(row) = session.execute(select).await?.rows.pop() else { return Ok(heads) };

            queue_value = row.to_text();
            heads.push(QueueHead {
                queue: self.read_queue_name(session, &queue_value).await?,
                is_deferred: queue_column::is_deferred(&queue_value),
                first_id: row.number,
            });
        }
    }

    /// Returns the name of the queue whose rows have `queue_value` in the column `queue`.
    async fn read_queue_name(
        &self,
        session: &mut dyn Session,
        queue_value: &str,
    ) -> sqlx::Result<String> {
        if let Some(name) = queue_column::decode(queue_value) {
            return Ok(name);
        }

        let select = self
            .build_select("id, reason", RowState::Waiting)
            .push_sql(" AND queue = ? LIMIT 1", [Text(queue_value)]);
        let rows = session.execute(select).await?.rows;
        // There is no row if another relay has restored the deferred rows in the meantime.
        Ok(rows.first().map_or_else(|| queue_value.into(), Row::to_text))
    }

    /// Returns the highest id among the rows that are not parked, or 0 if there is none.
    pub(super) async fn read_max_id(&self, session: &mut dyn Session) -> sqlx::Result<i64> {
        let select = self.build_select("max(id)", RowState::Waiting);
        Ok(session.execute(select).await?.first_number().unwrap_or(0))
    }

    /// Returns the row counts of each queue that has rows.
    pub(super) async fn count_rows(
        &self,
        session: &mut dyn Session,
    ) -> sqlx::Result<BTreeMap<String, RowCounts>> {
        let mut counts_by_queue = BTreeMap::<_, RowCounts>::new();
        for state in [RowState::Waiting, RowState::Parked] {
            let select =
                self.build_select("count(*), queue", state).push_sql(" GROUP BY queue", []);
            for row in session.execute(select).await?.rows {
                let queue = self.read_queue_name(session, &row.to_text()).await?;
                let counts = counts_by_queue.entry(queue).or_default();
                match state {
                    RowState::Waiting => counts.waiting += row.number as u64,
                    RowState::Parked => counts.parked += row.number as u64,
                }
            }
        }
        Ok(counts_by_queue)
    }

    /// Returns any other target that has rows.
    pub(super) async fn find_other_target(
        &self,
        session: &mut dyn Session,
    ) -> sqlx::Result<Option<String>> {
        for operator in ["<", ">"] {
            let sql = format!(
                "SELECT id, target FROM lina_outbox WHERE target {operator} ? ORDER BY target LIMIT 1"
            );
            let select = self
                .dialect
                .build_with_params(&sql, [Text(&self.target)])
                .disable_statement_cache();
            if let Some(row) = session.execute(select).await?.rows.first() {
                return Ok(Some(row.to_text()));
            }
        }
        Ok(None)
    }

    /// Returns the ids and decoded messages of the first waiting rows of `queue`.
    ///
    /// Each page starts at the lowest id. A cursor would skip rows, because transactions do not
    /// commit in id order.
    pub(super) async fn read_page(
        &self,
        session: &mut dyn Session,
        queue: &str,
    ) -> sqlx::Result<Vec<(i64, Result<Message>)>> {
        let queue_value = &*queue_column::encode(queue);
        let columns =
            format!("id, CASE WHEN length(message) <= {MAX_INLINE_MESSAGE_BYTES} THEN message END");
        let select = self.build_select(&columns, RowState::Waiting).push_sql(
            &format!(" AND queue = ? ORDER BY id LIMIT {MAX_ROWS_PER_STATEMENT}"),
            [Text(queue_value)],
        );
        let rows = session.execute(select).await?.rows;

        let mut page = Vec::with_capacity(rows.len());
        let mut large_message_bytes = 0;
        for mut row in rows {
            if row.bytes.is_none() && large_message_bytes < MAX_BATCH_BYTES {
                let select = self
                    .build_select("id, message", RowState::Waiting)
                    .push_sql(" AND queue = ? AND id = ?", [Text(queue_value), Number(row.number)]);
                row.bytes = session.execute(select).await?.rows.pop().and_then(|row| row.bytes);
                large_message_bytes += row.bytes.as_ref().map_or(0, Vec::len);
            }
            let Some(bytes) = row.bytes else { break };
            page.push((row.number, codec::decode(bytes.into())));
        }
        Ok(page)
    }

    pub(super) async fn delete_rows(
        &self,
        session: &mut dyn Session,
        queue: &str,
        ids: Vec<i64>,
    ) -> sqlx::Result<()> {
        if ids.is_empty() {
            return Ok(());
        }

        let queue_value = &*queue_column::encode(queue);
        let delete = self
            .dialect
            .build_statement(self.dialect.delete_from_outbox)
            .push_sql(
                " WHERE target = ? AND parked = 0 AND queue = ? AND id",
                [Text(&self.target), Text(queue_value)],
            )
            .push_in_list(NumberList(ids))
            .require_durable_commit("AND");
        session.execute(delete).await?;
        Ok(())
    }

    /// Marks the rows with `ids` as deferred, which excludes them from pages.
    pub(super) async fn defer_rows(
        &self,
        session: &mut dyn Session,
        queue: &str,
        ids: Vec<i64>,
    ) -> sqlx::Result<()> {
        if ids.is_empty() {
            return Ok(());
        }

        let waiting_value = queue_column::encode(queue);
        let deferred_value = queue_column::encode_deferred(queue);
        let is_truncated = queue_column::decode(&deferred_value).is_none();
        let update = self
            .build_queue_update(&waiting_value, &deferred_value, is_truncated.then_some(queue))
            .push_sql(" AND id", [])
            .push_in_list(NumberList(ids));
        session.execute(update).await?;
        Ok(())
    }

    /// Marks all deferred rows of `queue` as waiting. They keep their ids, and so their order.
    pub(super) async fn restore_deferred_rows(
        &self,
        session: &mut dyn Session,
        queue: &str,
    ) -> sqlx::Result<()> {
        let deferred_value = queue_column::encode_deferred(queue);
        let waiting_value = queue_column::encode(queue);
        session.execute(self.build_queue_update(&deferred_value, &waiting_value, None)).await?;
        Ok(())
    }

    /// Starts an UPDATE that changes the column `queue` from `old_value` to `new_value`.
    fn build_queue_update<'a>(
        &'a self,
        old_value: &'a str,
        new_value: &'a str,
        reason: Option<&'a str>,
    ) -> Statement<'a> {
        let mut update =
            self.dialect.build_with_params("UPDATE lina_outbox SET queue = ?", [Text(new_value)]);
        if let Some(reason) = reason {
            update = update.push_sql(", reason = ?", [Text(reason)]);
        }
        update
            .push_sql(
                " WHERE target = ? AND parked = 0 AND queue = ?",
                [Text(&self.target), Text(old_value)],
            )
            .require_durable_commit("AND")
            .disable_statement_cache()
    }

    /// Parks a row. If `message` has expired, its expiry is removed so that it can be replayed.
    pub(super) async fn park_row(
        &self,
        session: &mut dyn Session,
        (queue, id): (&str, i64),
        message: Option<Message>,
        reason: &Error,
    ) -> sqlx::Result<()> {
        let queue_value = &*queue_column::encode(queue);
        let reason = reason.to_string();
        let message_without_expiry = message
            .filter(Message::is_expired)
            .map(|message| encode_message(&message.with_expiry(None)));

        let mut update = self
            .dialect
            .build_with_params("UPDATE lina_outbox SET parked = 1, reason = ?", [Text(&reason)]);
        if let Some(encoded_message) = &message_without_expiry {
            update = update.push_sql(", message = ?", [Bytes(encoded_message)]);
        }
        let update = update
            .push_sql(
                " WHERE target = ? AND parked = 0 AND queue = ? AND id = ?",
                [Text(&self.target), Text(queue_value), Number(id)],
            )
            .require_durable_commit("AND")
            .disable_statement_cache();
        session.execute(update).await?;
        Ok(())
    }
}

/// Returns how many leading `rows` fit into one INSERT. The first row counts, whatever its size.
fn get_insert_batch_len(rows: &[OutboxRow]) -> usize {
    let mut batch_len = 0;
    let mut batch_bytes = 0;
    for row in rows.iter().take(MAX_ROWS_PER_STATEMENT) {
        batch_bytes += row.encoded_message.len();
        if batch_len > 0 && batch_bytes > MAX_BATCH_BYTES {
            break;
        }
        batch_len += 1;
    }
    batch_len
}
