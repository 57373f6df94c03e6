//! Browses a queue: reads its ready messages in order, without claiming them.

use std::sync::Arc;

use lina_core::transport::{Ack, Delivery, Subscription, Tag, async_trait};
use lina_core::{Destination, Result};
use lina_spool::fs::Lock;

use super::claims::{self, MessageRow, READY};
use super::connection::CommitMode;
use super::database::Database;
use super::transaction::Transaction;
use super::{leases, queues};
use crate::DeliveryTagMap;

#[derive(Clone, Copy)]
pub(super) enum BrowseMode {
    /// [`Source::Browse`](lina_core::transport::Source::Browse), which needs the queue's browse lock.
    DeadLetters,
    /// [`Source::Peek`](lina_core::transport::Source::Peek), which needs no lock.
    Peek,
}

pub(super) async fn open(
    database: Arc<Database>,
    queue: &Destination,
    mode: BrowseMode,
) -> Result<Box<dyn Subscription>> {
    let queue_name = queue.name().to_owned();
    let cleanup_scope = database.choose_cleanup_scope(&queue_name);
    let shared_database = database.clone();
    let find_and_lock = move |tx: &Transaction<'_>| {
        leases::remove_dead_consumers(tx, &cleanup_scope)?;
        let queue_id = queues::require(tx, &queue_name)?.id;
        let lock = match mode {
            BrowseMode::DeadLetters => {
                Some(shared_database.browse_locks.try_lock(queue_id, &queue_name)?)
            }
            BrowseMode::Peek => None,
        };
        Ok((queue_id, lock))
    };
    let (queue_id, lock) = database.write(CommitMode::Unsynced, find_and_lock).await?;

    Ok(Box::new(EmbeddedBrowser {
        database,
        queue_id,
        last_position: i64::MIN,
        unacked: DeliveryTagMap::default(),
        _lock: lock,
    }))
}

struct EmbeddedBrowser {
    database: Arc<Database>,
    queue_id: i64,
    /// The position of the last message that was read.
    last_position: i64,
    unacked: DeliveryTagMap<MessageRow>,
    _lock: Option<Lock>,
}

#[async_trait]
impl Subscription for EmbeddedBrowser {
    async fn receive(&mut self, max_count: usize) -> Result<Vec<Delivery>> {
        let Self { queue_id, last_position, .. } = *self;
        let messages = self
            .database
            .read(move |tx| claims::browse_messages(tx, queue_id, last_position, max_count))
            .await?;
        if let Some(last_message) = messages.last() {
            self.last_position = last_message.row.position;
        }

        // Only the latest batch of a browse can be acknowledged, so earlier rows are discarded.
        self.unacked.remove_acked(&[Ack::Through(Tag::MAX)]);
        Ok(messages.into_iter().map(|message| message.into_delivery(&mut self.unacked)).collect())
    }

    async fn ack(&mut self, acks: &[Ack]) -> Result<()> {
        let queue_id = self.queue_id;
        let rows = self.unacked.remove_acked(acks);
        self.database
            .write(CommitMode::Unsynced, move |tx| {
                claims::delete_messages(tx, queue_id, READY, rows)
            })
            .await
    }

    async fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
