//! Forwards to a ring: waits until the ring is known, and restarts the router when it changes.

mod node_sender;
mod overflow;
mod router;
mod window;

use std::sync::Arc;
use std::time::Duration;

use lina_core::{Destination, Error, ErrorKind, Result};

use super::{ACTIVITY, Forwarder, ForwardingStatus, MessageSource};
use crate::context::Context;
use crate::retry::RetryLoop;
use crate::topology::{QueueUsage, RoutingTable};
pub(crate) use overflow::OverflowSpools;
use router::{ExitReason, KeyedMessages, Router};

/// How often to check whether another forwarder has emptied the stale overflow spools.
const STALE_OVERFLOW_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The delay before routing is retried after an error, unless the ring changes earlier.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// How the router handles the keyed messages of a stalled node.
#[derive(Clone)]
pub(crate) enum StalledNodePolicy {
    /// Move them to the node's overflow spool.
    Spill {
        overflow: OverflowSpools,
        /// Set if the source is itself an overflow spool, and `None` if it is the main spool.
        source_generation: Option<u64>,
    },
    /// Fail them with [`ErrorKind::Unreachable`], because there is no spool to store them in.
    Fail,
    /// Like `Fail`, and also fail all later messages for that node, even after it recovers. The
    /// caller resends them in order through a new task.
    #[cfg(feature = "once")]
    Defer,
    /// Keep them in the router's window, which eventually blocks the other nodes' messages.
    Block,
    /// Send them to another node. Key order is not preserved, so a ring change does not pause them.
    Reroute,
}

impl StalledNodePolicy {
    fn preserves_key_order(&self) -> bool {
        !matches!(self, Self::Reroute)
    }
}

/// How the backlog in the overflow spools affects routing.
enum OverflowConflict {
    /// Routing can start. New keyed messages for these nodes must follow their overflow backlog.
    None { backlogged_node_hashes: Vec<u64> },
    /// Overflow spools of an earlier placement hold older messages, which must be rerouted first.
    StaleSpools,
    /// The source is an overflow spool that matches the placement again, so it needs no routing.
    SourceIsCurrent,
}

/// Forwards one source to a queue, on a single broker or on a ring.
pub(crate) struct ForwardingTask {
    pub(crate) context: Context,
    pub(crate) destination: Destination,
    pub(crate) status: Arc<ForwardingStatus>,
    pub(crate) policy: StalledNodePolicy,
}

impl ForwardingTask {
    /// Forwards until `source` is exhausted or closed.
    pub(crate) async fn run(self, mut source: impl MessageSource) {
        let topology = &self.context.topology;
        // A single broker needs no router, unless overflow spools remain from a ring.
        if let Some(node) = topology.single_node()
            && !matches!(self.policy, StalledNodePolicy::Spill { source_generation: Some(_), .. })
            && matches!(self.find_overflow_conflict(None).await, Ok(OverflowConflict::None { .. }))
        {
            return Forwarder::new(node.clone(), self.destination, source, self.status).run().await;
        }

        let mut usage = QueueUsage::Sending;
        let mut retry = RetryLoop::new(ACTIVITY, self.destination.clone());
        while source.wait_for_messages().await {
            let result = self.run_router(&mut source, usage, &mut retry).await;
            source.rewind();
            match result {
                Ok(ExitReason::Finished) => return,
                Ok(ExitReason::NeedsKeyPermit) => usage = QueueUsage::SendingKeys,
                Ok(ExitReason::Outdated) => {}
                Err(error) if error.kind() == ErrorKind::Closed => return,
                Err(error) => {
                    source.set_last_error(Some(&error));
                    if !source.retries_while_unreachable() {
                        return;
                    }
                    // The wait ends on a ring change, so the backoff delay is unused.
                    retry.record_failure(&error);
                    let routing_table = topology.get_routing_table(&self.destination).ok();
                    let ring_changed =
                        topology.wait_for_routing_change(&self.destination, routing_table.as_ref());
                    let _ = tokio::time::timeout(RETRY_DELAY, ring_changed).await;
                }
            }
        }
    }

    /// Runs a router for the current ring, if the ring's state allows `usage`.
    async fn run_router(
        &self,
        source: &mut impl MessageSource,
        usage: QueueUsage,
        retry: &mut RetryLoop,
    ) -> Result<ExitReason> {
        let topology = &self.context.topology;
        let is_ordered = self.policy.preserves_key_order();
        let has_keys = usage == QueueUsage::SendingKeys;
        if is_ordered {
            topology.usage_registry.register_usage(&self.destination, usage).await?;
        }
        topology.wait_for_first_poll().await;

        // A ring change waits for every permit, so one is held only while keys are sent.
        let (routing_table, mut permit) = topology.acquire_send_permit(&self.destination)?;
        if !has_keys {
            permit = None;
        }
        if is_ordered && !has_keys && routing_table.is_draining {
            return Ok(ExitReason::NeedsKeyPermit);
        }
        if is_ordered && has_keys && permit.is_none() {
            let cause = if routing_table.is_migrating {
                "the ring's keys are being moved between nodes"
            } else {
                "no node of the ring owns keys yet; assigning keys requires etcd"
            };
            return Err(Error::new(ErrorKind::Unreachable, cause));
        }

        let backlogged_node_hashes = match self.find_overflow_conflict(Some(&routing_table)).await?
        {
            OverflowConflict::None { backlogged_node_hashes } => backlogged_node_hashes,
            OverflowConflict::SourceIsCurrent => return Ok(ExitReason::Finished),
            OverflowConflict::StaleSpools => {
                tokio::time::sleep(STALE_OVERFLOW_POLL_INTERVAL).await;
                return Ok(ExitReason::Outdated);
            }
        };
        retry.record_success();

        let keyed_messages = if permit.is_some() || !is_ordered {
            KeyedMessages::Allowed
        } else {
            KeyedMessages::NeedPermit
        };
        Router::new(self, &routing_table, &backlogged_node_hashes, keyed_messages).run(source).await
    }

    /// `routing_table` is `None` for a single broker, in which case every overflow spool is stale.
    async fn find_overflow_conflict(
        &self,
        routing_table: Option<&RoutingTable>,
    ) -> Result<OverflowConflict> {
        let StalledNodePolicy::Spill { overflow, source_generation } = self.policy.clone() else {
            return Ok(OverflowConflict::None { backlogged_node_hashes: Vec::new() });
        };
        let fingerprint =
            routing_table.map(|routing_table| routing_table.placement.compute_fingerprint());
        let find_backlog = move || overflow.find_backlog(fingerprint);
        let backlog = self.context.runtime.run_blocking(find_backlog).await?;

        // A later generation is filled from an earlier one, so it holds the older messages.
        if backlog.stale.iter().any(|spool| Some(spool.generation) > source_generation) {
            return Ok(OverflowConflict::StaleSpools);
        }
        if backlog.current.iter().any(|spool| Some(spool.generation) == source_generation) {
            return Ok(OverflowConflict::SourceIsCurrent);
        }
        let backlogged_node_hashes = backlog.current.iter().map(|spool| spool.node_hash).collect();
        Ok(OverflowConflict::None { backlogged_node_hashes })
    }
}
