//! A subscription to a queue: it claims messages, deletes acknowledged ones, and sends heartbeats.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;

use lina_core::Result;
use lina_core::transport::{Ack, Delivery, Source, Subscription, Tag, async_trait};
use tokio::time::{Instant, timeout_at};

use super::claims::{self, Claim, LoadedMessage, MessageRow};
use super::connection::CommitMode;
use super::database::Database;
use super::leases::{self, CleanupScope, Consumer, HeartbeatHistory, PEER_CHECK_INTERVAL};
use super::notifier::WakeupReceiver;
use super::queues;
use super::transaction::Transaction;
use crate::DeliveryTagMap;

/// After acknowledging this many bytes, a subscription vacuums the database when it is idle or closes.
const VACUUM_THRESHOLD_BYTES: usize = 256 << 10;

/// Opens a shared, exclusive or reply subscription.
pub(super) async fn open(
    database: Arc<Database>,
    source: &Source,
    prefetch: usize,
) -> Result<Box<dyn Subscription>> {
    let wakeup_id = rand::random::<i64>() & i64::MAX;
    let queue_name = match source.queue() {
        Some(queue) => queue.name().to_owned(),
        None => format!("replies/{wakeup_id:016x}"),
    };
    let is_exclusive = matches!(source, Source::Exclusive(_));
    let is_reply_queue = *source == Source::Replies;
    let reply_address = is_reply_queue.then(|| queue_name.clone());

    let mut cleanup_scope = database.choose_cleanup_scope(&queue_name);
    if is_reply_queue {
        // A dead caller's reply queue has no other consumer that would delete it.
        cleanup_scope = CleanupScope::AllQueues;
    }

    let register_consumer = move |tx: &Transaction<'_>| {
        leases::remove_dead_consumers(tx, &cleanup_scope)?;
        if is_reply_queue {
            queues::declare(tx, &queue_name, None)?;
        }
        let queue_id = queues::require(tx, &queue_name)?.id;
        let consumer = Consumer::register(tx, queue_id, wakeup_id, is_exclusive)?;
        if is_reply_queue {
            tx.execute_cached("UPDATE queues SET owner = ? WHERE id = ?", [consumer.id, queue_id])?;
        }
        Ok((consumer, tx.wakeups.create_receiver(wakeup_id)?))
    };
    let (consumer, wakeup_receiver) =
        database.write(CommitMode::Unsynced, register_consumer).await?;

    Ok(Box::new(EmbeddedSubscription {
        database,
        consumer,
        wakeup_receiver,
        reply_address,
        prefetch,
        unacked: DeliveryTagMap::default(),
        claimed: VecDeque::new(),
        pending_claim: None,
        may_have_more: true,
        heartbeat_history: HeartbeatHistory::new(),
        next_peer_check: Instant::now(),
        acked_bytes_since_vacuum: 0,
    }))
}

/// Resolves to the claim and, if the transaction also checked the peers, the new heartbeat history.
type ClaimFuture = Pin<Box<dyn Future<Output = Result<(Claim, Option<HeartbeatHistory>)>> + Send>>;

struct EmbeddedSubscription {
    database: Arc<Database>,
    consumer: Consumer,
    wakeup_receiver: WakeupReceiver,
    reply_address: Option<String>,
    prefetch: usize,
    unacked: DeliveryTagMap<MessageRow>,
    /// The claimed messages that `receive` has not returned yet.
    claimed: VecDeque<LoadedMessage>,
    /// The claim in progress. Storing it here makes `receive` cancel safe.
    pending_claim: Option<ClaimFuture>,
    /// Whether the next claim starts without waiting for a wakeup.
    may_have_more: bool,
    heartbeat_history: HeartbeatHistory,
    next_peer_check: Instant,
    acked_bytes_since_vacuum: usize,
}

impl EmbeddedSubscription {
    /// Starts a transaction that claims up to `max_count` messages, and checks the peers if that is due.
    fn start_claim(&mut self, max_count: usize) -> ClaimFuture {
        let now = Instant::now();
        let previous_history = if now >= self.next_peer_check {
            self.next_peer_check = now + PEER_CHECK_INTERVAL;
            Some(self.heartbeat_history.clone())
        } else {
            None
        };

        let consumer = self.consumer;
        Box::pin(self.database.write(CommitMode::Unsynced, move |tx| {
            consumer.check_lease(tx)?;
            let history =
                previous_history.map(|history| consumer.check_peers(tx, &history)).transpose()?;
            let claim = if consumer.is_standby(tx)? {
                Claim::default()
            } else {
                claims::claim_messages(tx, consumer.queue_id, consumer.id, max_count)?
            };
            Ok((claim, history))
        }))
    }

    /// Waits for a wakeup or the next peer check. If the subscription is idle, starts a due vacuum.
    async fn wait_for_messages(&mut self) {
        let wakeup = self.wakeup_receiver.wait_notified();
        let has_timed_out = timeout_at(self.next_peer_check, wakeup).await.is_err();
        if has_timed_out && self.unacked.is_empty() && self.is_vacuum_due() {
            self.acked_bytes_since_vacuum = 0;
            let database = self.database.clone();
            tokio::spawn(async move { database.vacuum().await });
        }
    }

    fn is_vacuum_due(&self) -> bool {
        self.acked_bytes_since_vacuum >= VACUUM_THRESHOLD_BYTES
    }
}

#[async_trait]
impl Subscription for EmbeddedSubscription {
    async fn receive(&mut self, max_count: usize) -> Result<Vec<Delivery>> {
        let max_count = max_count.min(self.prefetch.saturating_sub(self.unacked.len()));
        if max_count == 0 {
            return std::future::pending().await;
        }

        while self.claimed.is_empty() {
            let Some(pending_claim) = &mut self.pending_claim else {
                if !self.may_have_more {
                    self.wait_for_messages().await;
                }
                self.pending_claim = Some(self.start_claim(max_count));
                continue;
            };

            let result = pending_claim.await;
            self.pending_claim = None;
            let (claim, history) = result?;
            self.claimed = claim.messages.into();
            self.may_have_more = claim.has_more;
            if let Some(history) = history {
                self.heartbeat_history = history;
            }
        }

        let messages = self.claimed.drain(..max_count.min(self.claimed.len()));
        Ok(messages.map(|message| message.into_delivery(&mut self.unacked)).collect())
    }

    async fn ack(&mut self, acks: &[Ack]) -> Result<()> {
        let rows = self.unacked.remove_acked(acks);
        self.acked_bytes_since_vacuum += rows.iter().map(|row| row.length).sum::<usize>();

        let consumer = self.consumer;
        self.database
            .write(CommitMode::Unsynced, move |tx| {
                consumer.check_lease(tx)?;
                claims::delete_messages(tx, consumer.queue_id, consumer.id, rows)
            })
            .await
    }

    async fn renew_leases(&mut self, unacked: &[Tag]) -> Result<()> {
        let consumer = self.consumer;
        // The lease of a shared consumer that has no messages does not expire.
        let is_idle = unacked.is_empty() && !self.may_have_more && self.pending_claim.is_none();
        if is_idle && !consumer.is_exclusive {
            return Ok(());
        }
        self.database.write(CommitMode::Unsynced, move |tx| consumer.send_heartbeat(tx)).await
    }

    async fn close(self: Box<Self>) -> Result<()> {
        let consumer = self.consumer;
        self.database.write(CommitMode::Unsynced, move |tx| consumer.unregister(tx)).await?;
        if self.is_vacuum_due() {
            self.database.vacuum().await?;
        }
        Ok(())
    }

    fn reply_address(&self) -> Option<&str> {
        self.reply_address.as_deref()
    }
}
