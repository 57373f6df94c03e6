//! Appends the messages of async senders to a spool slot, and waits for capacity when it is full.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use lina_core::{Destination, ErrorKind, Message, Result, codec};
use lina_spool::{Durability, Seq, Settings, Slot, SlotView, Spool};

use super::group_commit::GroupCommitter;
use crate::context::Context;
use crate::forwarding::{
    Backlog, ForwardingStatus, ForwardingTask, OrphanForwarder, OverflowSpools, SlotHandle,
    SlotRole, SpoolSource, StalledNodePolicy,
};
use crate::runtime::{RuntimeHandle, deadline_after};
use crate::storage::{QueueSpool, convert_spool_error};
use crate::topology::Topology;

/// There is no notification when another process frees space, so a full spool is polled.
const CAPACITY_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// How an append behaves when the spool is at its size limit.
#[derive(Clone, Copy)]
pub(super) struct CapacityPolicy {
    /// How long to wait for free space.
    pub(super) timeout: Duration,
    /// The number of bytes by which the spool may exceed its size limit.
    pub(super) extra_bytes: u64,
}

impl CapacityPolicy {
    pub(super) fn from_timeout(timeout: Duration) -> Self {
        Self { timeout, extra_bytes: 0 }
    }
}

pub(crate) struct SpoolSender {
    pub(super) destination: Destination,
    pub(super) status: Arc<ForwardingStatus>,
    pub(super) handle: Arc<SlotHandle>,
    runtime: RuntimeHandle,
    spool: Spool,
    orphan_forwarder: OrphanForwarder,
    topology: Arc<Topology>,
    /// Set by `close`: the number of waiting messages in all slots that no process has open.
    waiting_count_at_close: OnceLock<u64>,
    /// Whether a message must be synced to disk before its send returns.
    requires_sync: bool,
    pub(super) committer: Arc<GroupCommitter>,
    /// Lets one sender at a time reserve space.
    reservation_lock: tokio::sync::Mutex<()>,
}

impl SpoolSender {
    /// Claims a slot in the spool of `destination`, and starts its background tasks.
    pub(super) async fn open(
        context: &Context,
        settings: Settings,
        destination: Destination,
    ) -> Result<Arc<Self>> {
        let runtime = context.runtime;
        let key = context.create_spool_key(&destination);
        let data_directory = context.data_directory()?.to_owned();
        let claim_slot = {
            let key = key.clone();
            move || {
                let spool = key.create_spool(&data_directory)?;
                let slot = spool.claim_slot(settings).map_err(convert_spool_error)?;
                let overflow_count = OverflowSpools::new(&spool).count_waiting_messages()?;
                Ok((spool, SlotHandle::new(slot), overflow_count))
            }
        };
        let (spool, handle, overflow_count) = runtime.run_blocking(claim_slot).await?;

        let status = ForwardingStatus::with_metrics(&key);
        status.advance_settled_end(handle.slot.cursor());
        if overflow_count > 0 {
            status.mark_overflow_in_use();
        }

        let queue_spool = QueueSpool::new(&context.queue_configs, key, spool.clone());
        context.spawn(queue_spool.record_metrics_periodically(runtime));
        let orphan_forwarder =
            OrphanForwarder::start(context, spool.clone(), destination.clone(), status.clone());
        let overflow = orphan_forwarder.overflow.clone();
        let task = ForwardingTask {
            context: context.clone(),
            destination: destination.clone(),
            status: status.clone(),
            policy: StalledNodePolicy::Spill { overflow, source_generation: None },
        };
        let source = SpoolSource::new(handle.clone(), status.clone(), SlotRole::Producer);
        context.spawn(task.run(source));
        context.spawn(handle.clone().run_maintenance(runtime));

        Ok(Arc::new(Self {
            destination,
            status,
            committer: GroupCommitter::new(handle.clone(), runtime),
            handle,
            runtime,
            spool,
            orphan_forwarder,
            topology: context.topology.clone(),
            waiting_count_at_close: OnceLock::new(),
            requires_sync: settings.durability == Durability::Disk,
            reservation_lock: tokio::sync::Mutex::new(()),
        }))
    }

    #[inline]
    pub(super) fn slot(&self) -> &Slot {
        &self.handle.slot
    }

    /// Returns true if a sync has failed or the slot's files were deleted.
    pub(super) fn has_stopped(&self) -> bool {
        matches!(self.slot().check_running(), Err(lina_spool::Error::SyncFailed(_)))
            || self.handle.is_deleted()
    }

    /// Blocks on disk I/O if overflow spools are in use.
    pub(super) fn read_backlog(&self) -> Backlog {
        let mut waiting_count = self.slot().appended_end().saturating_sub(self.slot().cursor());
        if let Some(count_at_close) = self.waiting_count_at_close.get() {
            waiting_count = waiting_count.max(*count_at_close);
        }
        if self.status.uses_overflow() {
            waiting_count += self.orphan_forwarder.overflow.count_waiting_messages().unwrap_or(0);
        }
        let backlog = self.status.to_backlog(self.destination.to_string(), waiting_count);
        Backlog { has_stopped: self.has_stopped(), dropped: self.slot().dropped_count(), ..backlog }
    }

    /// Returns true if any slot or overflow spool has waiting messages, or cannot be read.
    pub(super) fn has_backlog_on_disk(&self) -> bool {
        let are_empty = |views: Vec<SlotView>| views.iter().all(|view| view.unsettled_count() == 0);
        !self.spool.read_slot_views().is_ok_and(are_empty)
            || !matches!(self.orphan_forwarder.overflow.count_waiting_messages(), Ok(0))
    }

    /// Waits until the overflow spools are drained. Given `key_hash`, it waits only for those that
    /// may hold a key with that hash.
    pub(super) async fn wait_overflow_drained(&self, key_hash: Option<u64>) -> Result<()> {
        if !self.status.uses_overflow() {
            return Ok(());
        }
        let key_filter = key_hash.zip(self.topology.get_routing_table(&self.destination).ok());
        self.orphan_forwarder.overflow.wait_until_drained(self.runtime, key_filter).await
    }

    /// Blocks on disk I/O.
    pub(super) fn close(&self) {
        self.orphan_forwarder.close();
        self.handle.close();
        self.waiting_count_at_close.get_or_init(|| {
            let views = self.spool.read_slot_views().unwrap_or_default();
            views.iter().filter(|view| view.is_closed()).map(|view| view.unsettled_count()).sum()
        });
        self.committer.wake_senders();
    }

    /// Appends `message`, and waits until it is durable.
    #[inline]
    pub(super) async fn send(
        self: &Arc<Self>,
        message: &Message,
        capacity_timeout: Duration,
    ) -> Result<()> {
        let seq = self.append(message, CapacityPolicy::from_timeout(capacity_timeout)).await?;
        if !self.requires_sync {
            return Ok(());
        }
        self.committer.commit_or_wait_durable(seq).await
    }

    /// Appends `message` and starts its commit, without waiting for the commit.
    #[inline]
    pub(super) async fn enqueue(
        self: &Arc<Self>,
        message: &Message,
        policy: CapacityPolicy,
    ) -> Result<Seq> {
        let seq = self.append(message, policy).await?;
        if self.requires_sync {
            self.committer.start_background_commit();
        }
        Ok(seq)
    }

    #[inline]
    async fn append(self: &Arc<Self>, message: &Message, policy: CapacityPolicy) -> Result<Seq> {
        // Without this, a sender that never waits would starve the other tasks on its thread.
        tokio::task::consume_budget().await;
        let encoded_len = codec::encoded_len(message);
        match self.try_append(message, encoded_len)? {
            Some(seq) => Ok(seq),
            None => Box::pin(self.reserve_and_append(message, encoded_len, policy)).await,
        }
    }

    /// Returns `None` if [`Self::reserve_space`] must be called first.
    #[inline]
    fn try_append(&self, message: &Message, encoded_len: usize) -> Result<Option<Seq>> {
        if !self.handle.is_verified() {
            return Ok(None);
        }
        let seq = self
            .slot()
            .append(encoded_len, |buffer| codec::encode(message, buffer))
            .map_err(convert_spool_error)?;
        if !self.requires_sync {
            self.handle.wake_reader();
        }
        Ok(seq)
    }

    async fn reserve_and_append(
        self: &Arc<Self>,
        message: &Message,
        encoded_len: usize,
        policy: CapacityPolicy,
    ) -> Result<Seq> {
        let deadline = deadline_after(policy.timeout);
        loop {
            let reservation_guard = self.reservation_lock.lock().await;
            // The previous holder of the lock may have reserved enough space.
            if let Some(seq) = self.try_append(message, encoded_len)? {
                return Ok(seq);
            }

            let status_changed = self.status.changed.notified();
            let this = self.clone();
            let reserve = move || this.reserve_space(encoded_len, policy.extra_bytes);
            let reservation = self.runtime.run_blocking(reserve).await;
            if reservation.is_ok()
                && let Some(seq) = self.try_append(message, encoded_len)?
            {
                return Ok(seq);
            }
            drop(reservation_guard);

            let Err(error) = reservation else { continue };
            if error.kind() != ErrorKind::Full {
                return Err(error);
            }
            if tokio::time::Instant::now() >= deadline {
                return Err(self.status.create_error_with_cause(ErrorKind::Full, error));
            }
            self.runtime
                .timeout_at(deadline.min(deadline_after(CAPACITY_POLL_INTERVAL)), status_changed)
                .await;
        }
    }

    /// Verifies the slot's files, and reserves space for one record. It blocks on disk I/O.
    fn reserve_space(&self, encoded_len: usize, extra_bytes: u64) -> Result<()> {
        self.slot().check_running().map_err(convert_spool_error)?;
        self.handle.verify_files().map_err(convert_spool_error)?;
        let result = self
            .slot()
            .reserve_space_over_limit(encoded_len, extra_bytes)
            .map_err(convert_spool_error);

        // Even if it failed, the reservation may have committed records or dropped old ones.
        self.handle.wake_reader();
        self.committer.wake_senders();
        if self.slot().dropped_end() > self.status.settled_end() {
            self.status.advance_settled_end(self.slot().dropped_end());
        }
        self.handle.request_maintenance();
        result
    }
}
