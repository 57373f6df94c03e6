//! Registers consumers, and requeues the messages of those that are dead or frozen.
//!
//! A dead process is detected immediately, because its wakeup pipe has no reader. A frozen process is
//! detected when its heartbeat counter stops increasing. No timestamps are compared across processes.

use std::collections::HashMap;
use std::time::Duration;

use lina_core::{Error, ErrorKind};

use super::error::DbResult;
use super::queues;
use super::transaction::Transaction;

/// How often a consumer checks the other consumers of its queue.
pub(super) const PEER_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A lease expires after this many checks with no heartbeat. The limit is a count, so that no lease
/// expires when the whole machine is paused.
const MAX_MISSED_CHECKS: u32 = 16;

/// One row of the table `consumers`.
#[derive(Clone, Copy)]
pub(super) struct Consumer {
    pub(super) id: i64,
    pub(super) queue_id: i64,
    wakeup_id: i64,
    pub(super) is_exclusive: bool,
}

#[derive(Clone, Copy)]
pub(super) struct ObservedHeartbeat {
    counter: i64,
    /// The number of checks since `counter` changed.
    missed_checks: u32,
}

/// The latest observation of each other consumer, by consumer id.
pub(super) type HeartbeatHistory = HashMap<i64, ObservedHeartbeat>;

/// Another consumer of the same queue.
struct Peer {
    consumer: Consumer,
    heartbeat_counter: i64,
    /// Whether it is exclusive, or has claimed or reserved messages.
    is_blocking: bool,
}

/// The queues that are checked for dead consumers.
pub(super) enum CleanupScope {
    AllQueues,
    Queue(String),
}

impl Consumer {
    pub(super) fn register(
        tx: &Transaction<'_>,
        queue_id: i64,
        wakeup_id: i64,
        is_exclusive: bool,
    ) -> DbResult<Self> {
        tx.execute_cached(
            "INSERT INTO consumers (queue, bell, exclusive) VALUES (?, ?, ?)",
            (queue_id, wakeup_id, is_exclusive),
        )?;
        Ok(Self { id: tx.last_insert_rowid(), queue_id, wakeup_id, is_exclusive })
    }

    fn from_row(row: &rusqlite::Row<'_>) -> rusqlite::Result<Self> {
        Ok(Self {
            id: row.get(0)?,
            queue_id: row.get(1)?,
            wakeup_id: row.get(2)?,
            is_exclusive: row.get(3)?,
        })
    }

    /// Fails if another consumer has removed this one.
    pub(super) fn check_lease(&self, tx: &Transaction<'_>) -> DbResult<()> {
        let sql = "SELECT 1 FROM consumers WHERE id = ? AND bell = ?";
        if tx.query_integer(sql, [self.id, self.wakeup_id])?.is_none() {
            let cause = "the consumer's lease has expired, and its messages were requeued";
            return Err(Error::new(ErrorKind::Unreachable, cause).into());
        }
        Ok(())
    }

    pub(super) fn send_heartbeat(&self, tx: &Transaction<'_>) -> DbResult<()> {
        self.check_lease(tx)?;
        tx.execute_cached("UPDATE consumers SET beat = beat + 1 WHERE id = ?", [self.id])?;
        Ok(())
    }

    /// Returns true if this consumer is exclusive, and an older exclusive consumer is registered.
    pub(super) fn is_standby(&self, tx: &Transaction<'_>) -> DbResult<bool> {
        let sql = "SELECT 1 FROM consumers WHERE queue = ? AND exclusive AND id < ?";
        Ok(self.is_exclusive && tx.query_integer(sql, [self.queue_id, self.id])?.is_some())
    }

    /// Removes the queue's other consumers that are dead, or that are frozen and block messages.
    /// Returns the history for the next check.
    pub(super) fn check_peers(
        &self,
        tx: &Transaction<'_>,
        previous_history: &HeartbeatHistory,
    ) -> DbResult<HeartbeatHistory> {
        let peers = tx.query_all(
            "SELECT id, queue, bell, exclusive, beat, exclusive OR EXISTS (
                 SELECT 1 FROM messages WHERE queue = c.queue AND holder IN (c.id, -c.id))
             FROM consumers c WHERE queue = ? AND id <> ?",
            [self.queue_id, self.id],
            |row| {
                let consumer = Self::from_row(row)?;
                Ok(Peer { consumer, heartbeat_counter: row.get(4)?, is_blocking: row.get(5)? })
            },
        )?;

        let mut history = HeartbeatHistory::new();
        for Peer { consumer, heartbeat_counter: counter, is_blocking } in peers {
            let missed_checks = match previous_history.get(&consumer.id) {
                Some(previous) if is_blocking && previous.counter == counter => {
                    previous.missed_checks + 1
                }
                _ => 0,
            };
            if missed_checks >= MAX_MISSED_CHECKS || tx.wakeups.is_closed(consumer.wakeup_id) {
                consumer.unregister(tx)?;
            } else {
                history.insert(consumer.id, ObservedHeartbeat { counter, missed_checks });
            }
        }
        Ok(history)
    }

    /// Removes the consumer, requeues its messages at their positions, and deletes its reply queue.
    pub(super) fn unregister(&self, tx: &Transaction<'_>) -> DbResult<()> {
        let Self { id, queue_id, wakeup_id, .. } = *self;
        if tx.execute_cached("DELETE FROM consumers WHERE id = ? AND bell = ?", [id, wakeup_id])?
            == 0
        {
            return Ok(());
        }

        tx.execute_cached(
            "UPDATE messages SET holder = 0 WHERE queue = ?1 AND holder IN (?2, -?2)",
            [queue_id, id],
        )?;
        tx.execute_cached("DELETE FROM keys WHERE queue = ? AND consumer = ?", [queue_id, id])?;
        if tx.execute_cached("DELETE FROM queues WHERE id = ? AND owner = ?", [queue_id, id])? > 0 {
            queues::purge(tx, queue_id)?;
        }

        tx.wakeups.remove(wakeup_id);
        tx.wake_consumers(queue_id)
    }
}

/// Unregisters every consumer in `scope` whose process has died.
pub(super) fn remove_dead_consumers(tx: &Transaction<'_>, scope: &CleanupScope) -> DbResult<()> {
    let select_all = "SELECT id, queue, bell, exclusive FROM consumers";
    let consumers = match scope {
        CleanupScope::AllQueues => tx.query_all(select_all, [], Consumer::from_row)?,
        CleanupScope::Queue(name) => tx.query_all(
            &format!("{select_all} WHERE queue = (SELECT id FROM queues WHERE name = ?)"),
            [name],
            Consumer::from_row,
        )?,
    };

    for consumer in consumers {
        if tx.wakeups.is_closed(consumer.wakeup_id) {
            consumer.unregister(tx)?;
        }
    }
    Ok(())
}
