//! The statements on `lina_inbox` and `lina_consumers`.
//!
//! A transaction claims a message by inserting its id into `lina_inbox`. The column `batch` stores
//! a random id of that transaction, which distinguishes its claims from those of other
//! transactions. The column `stamp` stores the later of the creation time and the claim time.

use std::collections::HashSet;
use std::time::SystemTime;

use lina_core::{Id, to_unix_millis};
use sha2::{Digest, Sha256};

use super::sql::Param::{Bytes, BytesList, Number, NumberList, Text};
use super::sql::{Dialect, Session, Statement};

/// A longer id is stored as its hash.
const MAX_ID_BYTES: usize = 255;
/// This byte never occurs in UTF-8, so a hashed id cannot equal a plain id.
const HASHED_ID_PREFIX: u8 = 0xFF;
const MAX_IDS_PER_STATEMENT: usize = 4096;

/// The fields of a message that the inbox stores.
pub(super) struct InboxEntry {
    pub(super) id: Vec<u8>,
    /// Unix time. It is `i64::MAX` for a message with no creation time, so that its id is never
    /// pruned: a duplicate of it would be indistinguishable from a new message.
    pub(super) created_ms: i64,
}

impl InboxEntry {
    pub(super) fn new(id: &Id, created: Option<SystemTime>) -> Self {
        let id = id.with_text(|text| {
            if text.len() <= MAX_ID_BYTES {
                text.into()
            } else {
                [&[HASHED_ID_PREFIX], &Sha256::digest(text)[..]].concat()
            }
        });
        Self { id, created_ms: created.map_or(i64::MAX, to_unix_millis) }
    }
}

/// The inbox rows of one consumer.
#[derive(Clone, Copy)]
pub(super) struct Inbox {
    pub(super) dialect: &'static Dialect,
    pub(super) consumer_id: i64,
}

impl Inbox {
    /// Finds or inserts the row of `lina_consumers` for `name` and `queue`.
    pub(super) async fn register_consumer(
        dialect: &'static Dialect,
        session: &mut dyn Session,
        name: &str,
        queue: &str,
    ) -> sqlx::Result<Self> {
        let sql = "SELECT id FROM lina_consumers WHERE name = ? AND queue = ?";
        let build_select = || dialect.build_with_params(sql, [Text(name), Text(queue)]);

        let mut consumer_id = session.execute(build_select()).await?.first_number();
        if consumer_id.is_none() {
            let columns = vec![Text(name), Text(queue)];
            let insert = dialect.build_insert_ignore("lina_consumers (name, queue)", columns);
            session.execute(insert).await?;
            consumer_id = session.execute(build_select()).await?.first_number();
        }
        Ok(Self { dialect, consumer_id: consumer_id.ok_or(sqlx::Error::RowNotFound)? })
    }

    /// Inserts the ids of `entries`, and returns for each entry whether it is new.
    ///
    /// If several entries have the same id, only the first can be new. Blocks while another open
    /// transaction has inserted one of the ids.
    pub(super) async fn claim_ids(
        self,
        session: &mut dyn Session,
        entries: &[InboxEntry],
        batch_id: i64,
    ) -> sqlx::Result<Vec<bool>> {
        // All transactions insert in id order, so that their claims cannot deadlock.
        let mut sorted_indexes: Vec<_> = (0..entries.len()).collect();
        sorted_indexes.sort_by_key(|index| &entries[*index].id);
        sorted_indexes.dedup_by_key(|index| &entries[*index].id);

        let now_ms = to_unix_millis(SystemTime::now());
        let mut is_new = vec![false; entries.len()];
        for indexes in sorted_indexes.chunks(MAX_IDS_PER_STATEMENT) {
            let list_ids = || BytesList(indexes.iter().map(|index| &*entries[*index].id).collect());
            let timestamps = NumberList(
                indexes.iter().map(|index| entries[*index].created_ms.max(now_ms)).collect(),
            );
            let columns = vec![Number(self.consumer_id), timestamps, Number(batch_id), list_ids()];
            let insert = self
                .dialect
                .build_insert_ignore("lina_inbox (consumer, stamp, batch, id)", columns);
            if session.execute(insert).await?.rows_affected == indexes.len() as u64 {
                for index in indexes {
                    is_new[*index] = true;
                }
                continue;
            }

            let select = self
                .build_for_consumer("SELECT batch, id FROM lina_inbox")
                .push_sql(" AND id", [])
                .push_in_list(list_ids());
            let rows = session.execute(select).await?.rows;
            // A skipped insert does not prove a duplicate. The existing row must be visible.
            if rows.len() < indexes.len() {
                return Err(sqlx::Error::Protocol(format!(
                    "expected {} ids in lina_inbox after the insert, found {}",
                    indexes.len(),
                    rows.len()
                )));
            }

            let claimed_ids: HashSet<_> = rows
                .into_iter()
                .filter(|row| row.number == batch_id)
                .filter_map(|row| row.bytes)
                .collect();
            for index in indexes {
                is_new[*index] = claimed_ids.contains(&entries[*index].id);
            }
        }
        Ok(is_new)
    }

    /// Deletes the claims on `ids`, so that those messages count as new again.
    pub(super) async fn delete_claims(
        self,
        session: &mut dyn Session,
        ids: &[&[u8]],
    ) -> sqlx::Result<()> {
        for chunk in ids.chunks(MAX_IDS_PER_STATEMENT) {
            let delete = self
                .build_for_consumer(self.dialect.delete_from_inbox)
                .push_sql(" AND id", [])
                .push_in_list(BytesList(chunk.into()));
            session.execute(delete).await?;
        }
        Ok(())
    }

    /// Deletes the claims of `batch_id` that remain after its rollback, and returns their number.
    /// Claims remain only if the handler committed the transaction.
    pub(super) async fn delete_committed_claims(
        self,
        session: &mut dyn Session,
        entries: &[InboxEntry],
        batch_id: i64,
    ) -> sqlx::Result<usize> {
        let mut committed_ids = Vec::new();
        for chunk in entries.chunks(MAX_IDS_PER_STATEMENT) {
            let select = self
                .build_for_consumer("SELECT batch, id FROM lina_inbox")
                .push_sql(" AND batch = ? AND id", [Number(batch_id)])
                .push_in_list(BytesList(chunk.iter().map(|entry| &*entry.id).collect()));
            let rows = session.execute(select).await?.rows;
            committed_ids.extend(rows.into_iter().filter_map(|row| row.bytes));
        }

        let ids: Vec<_> = committed_ids.iter().map(Vec::as_slice).collect();
        self.delete_claims(session, &ids).await?;
        Ok(ids.len())
    }

    /// Performs three steps in one round trip before the commit:
    ///
    /// 1. Fails if the transaction has been aborted.
    /// 2. Makes the commit synchronous.
    /// 3. Returns the consumer's [prune watermark](super::retention), which must be read after the
    ///    claim. `None` means that the consumer's row does not exist.
    pub(super) async fn prepare_commit(
        self,
        session: &mut dyn Session,
    ) -> sqlx::Result<Option<i64>> {
        let sql = format!(
            "{}; SELECT pruned FROM lina_consumers WHERE id = {}",
            self.dialect.check_transaction_sql, self.consumer_id
        );
        let statement = self.dialect.build_statement(&sql).require_durable_commit("AND");
        Ok(session.execute(statement).await?.first_number())
    }

    pub(super) async fn store_reply(
        self,
        session: &mut dyn Session,
        id: &[u8],
        reply: &[u8],
    ) -> sqlx::Result<()> {
        let update = self.dialect.build_with_params(
            "UPDATE lina_inbox SET reply = ? WHERE consumer = ? AND id = ?",
            [Bytes(reply), Number(self.consumer_id), Bytes(id)],
        );
        session.execute(update).await?;
        Ok(())
    }

    pub(super) async fn read_reply(
        self,
        session: &mut dyn Session,
        id: &[u8],
    ) -> sqlx::Result<Option<Vec<u8>>> {
        let select = self
            .build_for_consumer("SELECT stamp, reply FROM lina_inbox")
            .push_sql(" AND id = ?", [Bytes(id)]);
        Ok(session.execute(select).await?.rows.pop().and_then(|row| row.bytes))
    }

    /// Starts a statement with `sql` and a WHERE clause that selects this consumer's rows.
    pub(super) fn build_for_consumer<'a>(self, sql: &str) -> Statement<'a> {
        self.dialect
            .build_statement(sql)
            .push_sql(" WHERE consumer = ?", [Number(self.consumer_id)])
    }
}
