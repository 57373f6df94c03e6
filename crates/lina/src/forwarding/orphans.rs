//! Forwards orphans: slots of a spool or its overflow spools that have messages and no owner.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_ok;
use futures_util::{FutureExt, TryFutureExt};
use lina_core::{Destination, Result};
use lina_spool::Spool;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::{
    ACTIVITY, Forwarder, ForwardingStatus, ForwardingTask, OverflowSpools, SlotHandle, SlotRole,
    SpoolSource, StalledNodePolicy,
};
use crate::context::Context;
use crate::node::NodeClient;
use crate::retry::RetryLoop;
use crate::runtime::deadline_after;
use crate::storage::convert_spool_error;
use crate::topology::{QueueUsage, RoutingTable, hash_str};

const SCAN_INTERVAL: Duration = Duration::from_millis(500);
/// The interval while this process forwards nothing and the last scan found no orphans.
const IDLE_SCAN_INTERVAL: Duration = Duration::from_secs(4);

/// Adopts and forwards orphans in the background. Dropping it releases the adopted slots, so that
/// another process can adopt them.
pub(crate) struct OrphanForwarder {
    pub(crate) overflow: OverflowSpools,
    context: Context,
}

impl OrphanForwarder {
    /// Starts scanning `spool` for orphans, and forwards them to `destination`.
    pub(crate) fn start(
        context: &Context,
        spool: Spool,
        destination: Destination,
        status: Arc<ForwardingStatus>,
    ) -> Self {
        let context = context.create_child();
        let overflow = OverflowSpools::new(&spool);
        let scanner = Arc::new(OrphanScanner {
            context: context.clone(),
            main_spool: spool,
            retry: Mutex::new(RetryLoop::new(ACTIVITY, destination.clone())),
            destination,
            status,
            overflow: overflow.clone(),
        });
        context.spawn(scanner.scan_periodically());
        Self { overflow, context }
    }

    /// Stops forwarding, and closes the adopted slots. It blocks on disk I/O.
    pub(crate) fn close(&self) {
        self.context.stop_token.cancel();
        self.overflow.open_slots.close_all();
    }
}

impl Drop for OrphanForwarder {
    fn drop(&mut self) {
        self.close();
    }
}

struct OrphanScanner {
    context: Context,
    main_spool: Spool,
    destination: Destination,
    status: Arc<ForwardingStatus>,
    overflow: OverflowSpools,
    retry: Mutex<RetryLoop>,
}

/// A spool that has orphans.
struct OrphanedSpool {
    spool: Spool,
    /// `None` for the main spool.
    overflow_generation: Option<u64>,
}

impl OrphanScanner {
    async fn scan_periodically(self: Arc<Self>) {
        // Each spool has its own task, because an unresponsive node makes adoption slow.
        let mut adoption_tasks = HashMap::<PathBuf, AbortOnDropHandle<()>>::new();
        loop {
            adoption_tasks.retain(|_, task| !task.is_finished());
            let status_changed = self.status.changed.notified();
            let this = self.clone();
            let scan = self.context.runtime.run_blocking(move || this.find_orphaned_spools());

            let mut has_no_orphans = false;
            match scan.await {
                Ok(spools) if spools.is_empty() => {
                    has_no_orphans = true;
                    self.retry.lock().record_success();
                }
                Ok(spools) => {
                    for orphaned in spools {
                        adoption_tasks
                            .entry(orphaned.spool.directory().to_owned())
                            .or_insert_with(|| self.spawn_adoption(orphaned));
                    }
                }
                Err(error) => self.status.set_last_error(Some(&error)),
            }

            let earliest_next_scan = deadline_after(SCAN_INTERVAL);
            if has_no_orphans && !self.status.uses_overflow() {
                let _ = tokio::time::timeout(IDLE_SCAN_INTERVAL, status_changed).await;
            }
            tokio::time::sleep_until(earliest_next_scan).await;
        }
    }

    /// Blocks on disk I/O.
    fn find_orphaned_spools(&self) -> Result<Vec<OrphanedSpool>> {
        let mut spools = Vec::new();
        for overflow_spool in self.overflow.directory.list_spools()? {
            if overflow_spool.spool.has_orphans().map_err(convert_spool_error)? {
                spools.push(OrphanedSpool {
                    spool: overflow_spool.spool,
                    overflow_generation: Some(overflow_spool.generation),
                });
            }
        }
        if self.main_spool.has_orphans().map_err(convert_spool_error)? {
            spools
                .push(OrphanedSpool { spool: self.main_spool.clone(), overflow_generation: None });
        }
        Ok(spools)
    }

    fn spawn_adoption(self: &Arc<Self>, orphaned: OrphanedSpool) -> AbortOnDropHandle<()> {
        let this = self.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            if let Err(error) = this.adopt_orphans(orphaned).await {
                // The next scan retries, so the returned delay is unused.
                this.retry.lock().record_failure(&error);
                this.status.set_last_error(Some(&error));
            }
        }))
    }

    /// Locks the orphans of one spool, and spawns a forwarding task for each.
    async fn adopt_orphans(self: &Arc<Self>, orphaned: OrphanedSpool) -> Result<()> {
        let OrphanedSpool { spool, overflow_generation } = orphaned;
        let topology = &self.context.topology;
        let runtime = self.context.runtime;
        if overflow_generation.is_some() {
            topology
                .usage_registry
                .register_usage(&self.destination, QueueUsage::SendingKeys)
                .await?;
        }
        topology.wait_for_first_poll().await;
        let routing_table = topology.get_routing_table(&self.destination)?;
        let assigned_node = self.find_assigned_node(&spool, &routing_table).await?;

        // Adopt only if a node is reachable. Otherwise the slots stay unlocked, so that a new
        // producer can append to them.
        let nodes = assigned_node.as_ref().map_or(&routing_table.nodes[..], std::slice::from_ref);
        let connections =
            nodes.iter().map(|node| node.open_publisher(&self.destination).map_ok(drop).boxed());
        select_ok(connections).await?;

        let open_slots = self.overflow.open_slots.clone();
        let lock_orphans = move || {
            let slots = spool.adopt_orphans().map_err(convert_spool_error)?;
            slots.into_iter().map(|slot| open_slots.register(slot)).collect()
        };
        let handles: Vec<Arc<SlotHandle>> = runtime.run_blocking(lock_orphans).await?;

        for handle in handles {
            let this = self.clone();
            let routing_table = routing_table.clone();
            let assigned_node = assigned_node.clone();
            let source = SpoolSource::new(handle.clone(), self.status.clone(), SlotRole::Orphan);
            let forwarding = async move {
                match assigned_node {
                    Some(node) => this.forward_to_node(source, node, &routing_table).await,
                    None => this.forward_to_queue(source, overflow_generation).await,
                }
            };
            self.context.spawn(async move {
                tokio::select! {
                    () = forwarding => {}
                    () = handle.clone().run_maintenance(runtime) => {}
                }
                runtime.tokio_handle().spawn_blocking(move || handle.close());
            });
        }
        Ok(())
    }

    /// Returns the node of `spool` if it is an overflow spool of the current placement. The
    /// messages of any other spool must be routed by key.
    async fn find_assigned_node(
        &self,
        spool: &Spool,
        routing_table: &RoutingTable,
    ) -> Result<Option<Arc<NodeClient>>> {
        let overflow = self.overflow.clone();
        let fingerprint = routing_table.placement.compute_fingerprint();
        let find_backlog = move || overflow.find_backlog(Some(fingerprint));
        let backlog = self.context.runtime.run_blocking(find_backlog).await?;

        let Some(current) =
            backlog.current.iter().find(|other| other.spool.directory() == spool.directory())
        else {
            return Ok(None);
        };
        Ok(routing_table
            .nodes
            .iter()
            .find(|node| hash_str(&node.name) == current.node_hash)
            .cloned())
    }

    async fn forward_to_queue(&self, source: SpoolSource, source_generation: Option<u64>) {
        let task = ForwardingTask {
            context: self.context.clone(),
            destination: self.destination.clone(),
            status: self.status.clone(),
            policy: StalledNodePolicy::Spill { overflow: self.overflow.clone(), source_generation },
        };
        task.run(source).await;
    }

    /// Forwards `source` to `node` until it is exhausted, or until `routing_table` is outdated.
    async fn forward_to_node(
        &self,
        source: SpoolSource,
        node: Arc<NodeClient>,
        routing_table: &RoutingTable,
    ) {
        let topology = &self.context.topology;
        let Ok((_, Some(_permit))) = topology.acquire_send_permit(&self.destination) else {
            return;
        };
        let forwarder = Forwarder::new(node, self.destination.clone(), source, self.status.clone());
        tokio::select! {
            biased;
            () = topology.wait_for_routing_change(&self.destination, Some(routing_table)) => {}
            () = forwarder.run() => {}
        }
    }
}
