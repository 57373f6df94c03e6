//! Overflow spools, which store a stalled node's messages so that they block no other node.
//!
//! An overflow spool is nested in its queue's main spool, and belongs to one node under one
//! placement of the keys. For each key, its messages are older than those in the main spool. They
//! remain counted as accepted in the main spool.

use std::sync::Arc;
use std::time::Duration;

use lina_core::{Error, Message, Result, codec};
use lina_spool::{Settings, Slot, Spool, WhenFull};
use tokio_util::sync::DropGuard;

use super::ForwardingTask;
use crate::forwarding::{Forwarder, OpenSlots, SlotHandle, SlotRole, SpoolSource};
use crate::node::NodeClient;
use crate::runtime::{RuntimeHandle, closed_error, deadline_after};
use crate::storage::{OverflowDirectory, OverflowSpool, convert_spool_error};
use crate::topology::{RoutingTable, hash_str};

const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The overflow spools of one main spool. The synchronous methods block on disk I/O.
#[derive(Clone)]
pub(crate) struct OverflowSpools {
    pub(crate) directory: OverflowDirectory,
    pub(crate) open_slots: OpenSlots,
}

/// The overflow spools that hold waiting messages.
#[derive(Default)]
pub(crate) struct OverflowBacklog {
    /// The spools of the latest generation, if it has the current placement.
    pub(crate) current: Vec<OverflowSpool>,
    /// All other spools. Their messages must be rerouted.
    pub(crate) stale: Vec<OverflowSpool>,
}

impl OverflowSpools {
    pub(crate) fn new(main_spool: &Spool) -> Self {
        Self { directory: OverflowDirectory::new(main_spool), open_slots: OpenSlots::default() }
    }

    /// Finds the spools that hold waiting messages. `fingerprint` identifies the current placement.
    /// If it is `None`, all of them are stale.
    pub(crate) fn find_backlog(&self, fingerprint: Option<u64>) -> Result<OverflowBacklog> {
        let mut spools = self.directory.list_spools()?;
        if spools.is_empty() {
            return Ok(OverflowBacklog::default());
        }
        loop {
            let backlog = classify_spools(&spools, fingerprint)?;
            // Messages may have moved to a spool that was created after the listing.
            let relisted_spools = self.directory.list_spools()?;
            if relisted_spools.len() == spools.len() {
                return Ok(backlog);
            }
            spools = relisted_spools;
        }
    }

    pub(crate) fn count_waiting_messages(&self) -> Result<u64> {
        self.directory
            .list_spools()?
            .iter()
            .map(|overflow_spool| {
                overflow_spool.spool.count_published_backlog().map_err(convert_spool_error)
            })
            .sum()
    }

    /// Waits until no overflow spool holds a waiting message. Given the hash of a key and the
    /// queue's routing table, it waits only for the spools that may hold that key.
    pub(crate) async fn wait_until_drained(
        &self,
        runtime: RuntimeHandle,
        key_filter: Option<(u64, RoutingTable)>,
    ) -> Result<()> {
        let mut fingerprint = None;
        let mut owner_hash = None;
        if let Some((key_hash, routing_table)) = key_filter
            && let Some(owner_index) = routing_table.placement.find_owner_by_hash(key_hash)
        {
            fingerprint = Some(routing_table.placement.compute_fingerprint());
            owner_hash = Some(hash_str(&routing_table.nodes[owner_index].name));
        }

        loop {
            let this = self.clone();
            let backlog = runtime.run_blocking(move || this.find_backlog(fingerprint)).await?;
            let has_owner_backlog =
                backlog.current.iter().any(|spool| Some(spool.node_hash) == owner_hash);
            if backlog.stale.is_empty() && !has_owner_backlog {
                return Ok(());
            }
            if self.open_slots.is_closed() {
                return Err(closed_error());
            }
            // This is a sleep that also works if the caller has no Tokio runtime.
            runtime
                .timeout_at(deadline_after(DRAIN_POLL_INTERVAL), std::future::pending::<()>())
                .await;
        }
    }
}

/// `spools` must be sorted by generation. Messages move only to later generations, so reading in
/// that order misses none.
fn classify_spools(spools: &[OverflowSpool], fingerprint: Option<u64>) -> Result<OverflowBacklog> {
    let generation = fingerprint.map(|fingerprint| select_generation(spools, fingerprint));
    let mut backlog = OverflowBacklog::default();
    for overflow_spool in spools {
        if overflow_spool.spool.count_published_backlog().map_err(convert_spool_error)? == 0 {
            continue;
        }
        if Some(overflow_spool.generation) == generation
            && Some(overflow_spool.placement_fingerprint) == fingerprint
        {
            backlog.current.push(overflow_spool.clone());
        } else {
            backlog.stale.push(overflow_spool.clone());
        }
    }
    Ok(backlog)
}

/// Returns the latest generation in `spools` if all of its spools have the placement `fingerprint`,
/// and otherwise the next generation.
fn select_generation(spools: &[OverflowSpool], fingerprint: u64) -> u64 {
    let Some(latest) = spools.last().map(|spool| spool.generation) else { return 0 };
    let has_other_placement = spools
        .iter()
        .any(|spool| spool.generation == latest && spool.placement_fingerprint != fingerprint);
    if has_other_placement { latest + 1 } else { latest }
}

/// Appends to one slot of a node's overflow spool, and runs that slot's forwarder.
pub(super) struct OverflowWriter {
    handle: Arc<SlotHandle>,
    runtime: RuntimeHandle,
    stop_guard: DropGuard,
}

pub(super) struct AppendResult {
    /// The number of leading messages that were stored durably.
    pub(super) count: usize,
    /// Why the remaining messages were not stored.
    pub(super) error: Option<Error>,
}

impl OverflowWriter {
    pub(super) async fn open(
        task: &ForwardingTask,
        overflow: &OverflowSpools,
        routing_table: &RoutingTable,
        node: &Arc<NodeClient>,
    ) -> Result<Self> {
        let mut settings = task
            .context
            .get_queue_settings(&task.destination)
            .to_spool_settings()
            .unwrap_or_default();
        if settings.when_full == WhenFull::DropOldest {
            // The main spool can drop only its own messages. The overflow spools are limited to
            // half of the shared size limit, so that it can always free space.
            let node_count = routing_table.nodes.len() as u64;
            settings.max_bytes =
                (settings.max_bytes / (2 * node_count)).max(Settings::MIN_SIZE_LIMIT);
        }

        let overflow = overflow.clone();
        let fingerprint = routing_table.placement.compute_fingerprint();
        let node_name = node.name.clone();
        let claim_slot = move || {
            let directory = &overflow.directory;
            let generation = select_generation(&directory.list_spools()?, fingerprint);
            let location = directory.locate_spool(generation, fingerprint, hash_str(&node_name));
            let spool = directory.create_matching_spool(&location, &node_name)?;
            overflow
                .open_slots
                .register(spool.claim_slot_after_published(settings).map_err(convert_spool_error)?)
        };
        let context = task.context.create_child();
        let runtime = context.runtime;
        task.status.mark_overflow_in_use();
        let handle = runtime.run_blocking(claim_slot).await?;

        let source = SpoolSource::new(handle.clone(), task.status.clone(), SlotRole::Overflow);
        let forwarder =
            Forwarder::new(node.clone(), task.destination.clone(), source, task.status.clone());
        context.spawn(forwarder.run());
        context.spawn(handle.clone().run_maintenance(runtime));
        Ok(Self { handle, runtime, stop_guard: context.stop_token.drop_guard() })
    }

    /// The number of unsettled messages in the writer's slot.
    pub(super) fn backlog_len(&self) -> u64 {
        self.handle.slot.written_end().saturating_sub(self.handle.slot.cursor())
    }

    /// Appends `messages` up to the first that fails, and syncs them.
    pub(super) async fn append_messages(&self, messages: Vec<Message>) -> Result<AppendResult> {
        let handle = self.handle.clone();
        let append_and_sync = move || {
            let slot = &handle.slot;
            let first_seq = slot.appended_end();
            let result = messages.iter().try_for_each(|message| append_message(slot, message));
            let count = (slot.appended_end() - first_seq) as usize;
            if count > 0 {
                slot.commit(|| ()).map_err(convert_spool_error)?;
                slot.sync_backlog().map_err(convert_spool_error)?;
                slot.publish_end().map_err(convert_spool_error)?;
                handle.wake_reader();
                handle.request_maintenance();
            }
            Ok(AppendResult { count, error: result.err().map(convert_spool_error) })
        };
        self.runtime.run_blocking(append_and_sync).await
    }

    /// Stops the forwarder and closes the slot. If messages remain, the slot becomes an orphan.
    pub(super) async fn close(self) {
        let Self { handle, runtime, stop_guard } = self;
        drop(stop_guard);
        let _ = runtime.tokio_handle().spawn_blocking(move || handle.close()).await;
    }
}

fn append_message(slot: &Slot, message: &Message) -> lina_spool::Result<()> {
    let encoded_len = codec::encoded_len(message);
    while slot.append(encoded_len, |buffer| codec::encode(message, buffer))?.is_none() {
        slot.reserve_space(encoded_len)?;
    }
    Ok(())
}
