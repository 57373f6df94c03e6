//! Sends the messages that a router has assigned to one node, and detects when that node stalls.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lina_core::Error;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::overflow::OverflowWriter;
use super::window::{EntryState, RouterWindow};
use super::{ForwardingTask, StalledNodePolicy};
use crate::forwarding::{ForwardingStatus, InFlightItems, ScopedSender};
use crate::node::NodeClient;
use crate::retry::compute_backoff;
use crate::topology::{RoutingTable, hash_str};

/// A node that confirms nothing for this long is stalled. The timeout doubles with each consecutive
/// stall, so that a large message can be sent over a slow connection.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);
const PROBE_INTERVAL: Duration = Duration::from_millis(200);
const MAX_FIRST_PROBE_DELAY: Duration = Duration::from_secs(30);

/// Messages are identified by their positions in the [`RouterWindow`].
pub(super) struct NodeSender {
    pub(super) node: Arc<NodeClient>,
    /// Whether discovery reports the node as unhealthy.
    pub(super) is_marked_unhealthy: bool,
    /// Opened on the first send, and dropped when the node stalls.
    sender: Option<ScopedSender>,
    in_flight: InFlightItems<u64>,
    /// The messages that have not yet been sent, spilled, rerouted or failed.
    pub(super) unsent: VecDeque<u64>,
    /// When `unsent` started to wait for a nearly empty overflow spool.
    pub(super) catch_up_started_at: Option<Instant>,
    /// When a message was last settled, or when `in_flight` became non-empty.
    last_progress_at: Instant,
    stall: Option<Stall>,
    consecutive_stall_count: u32,
    pub(super) overflow_writer: Option<OverflowWriter>,
    /// Whether the node's overflow spool had a backlog when the router started, and the router has
    /// not appended to that spool since.
    pub(super) has_earlier_overflow: bool,
}

struct Stall {
    cause: Error,
    /// A task that finishes when the node accepts a connection.
    probe: AbortOnDropHandle<()>,
}

impl NodeSender {
    /// Creates the sender for `routing_table.nodes[index]`.
    pub(super) fn new(
        routing_table: &RoutingTable,
        index: usize,
        backlogged_node_hashes: &[u64],
    ) -> Self {
        let node = &routing_table.nodes[index];
        Self {
            node: node.clone(),
            is_marked_unhealthy: routing_table.is_unhealthy[index],
            sender: None,
            in_flight: InFlightItems::default(),
            unsent: VecDeque::new(),
            catch_up_started_at: None,
            last_progress_at: Instant::now(),
            stall: None,
            consecutive_stall_count: 0,
            overflow_writer: None,
            has_earlier_overflow: backlogged_node_hashes.contains(&hash_str(&node.name)),
        }
    }

    pub(super) fn pending_count(&self) -> usize {
        self.in_flight.len() + self.unsent.len()
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.stall.is_some()
    }

    pub(super) fn stall_cause(&self) -> Option<&Error> {
        self.stall.as_ref().map(|stall| &stall.cause)
    }

    /// The cause of the stall, or the error that blocks the in-flight messages.
    pub(super) fn last_error(&self) -> Option<Error> {
        if let Some(cause) = self.stall_cause() {
            return Some(cause.clone());
        }
        if self.in_flight.is_empty() {
            return None;
        }
        self.sender.as_ref()?.status.last_error()
    }

    pub(super) fn is_healthy(&self) -> bool {
        self.last_error().is_none()
    }

    /// Returns true if new keyed messages must follow older ones in an overflow spool.
    pub(super) fn uses_overflow(&self) -> bool {
        self.overflow_writer.is_some() || self.has_earlier_overflow
    }

    /// Returns true if the sender's state can change without waking the router.
    pub(super) fn needs_polling(&self) -> bool {
        self.pending_count() > 0 || self.is_stalled() || self.overflow_writer.is_some()
    }

    /// Removes and returns the unsent positions for which `predicate` is true, in order.
    pub(super) fn extract_unsent(&mut self, predicate: impl Fn(u64) -> bool) -> Vec<u64> {
        let mut extracted = Vec::new();
        self.unsent.retain(|&position| {
            let is_extracted = predicate(position);
            if is_extracted {
                extracted.push(position);
            }
            !is_extracted
        });
        extracted
    }

    /// Stores in `window` the outcome of each message that the node's forwarder has settled.
    pub(super) fn collect_outcomes(&mut self, window: &mut RouterWindow) {
        let Some(sender) = &self.sender else { return };
        let settled = self.in_flight.drain_settled(&sender.status);
        if settled.len() > 0 {
            self.last_progress_at = Instant::now();
            self.consecutive_stall_count = 0;
        }
        for (position, outcome) in settled {
            let state = match outcome {
                Ok(()) => EntryState::Forwarded,
                Err(error) => EntryState::Failed(error),
            };
            window.set_state(position, state);
        }
    }

    /// Sends as many unsent messages as fit in the buffer, unless the node is stalled.
    pub(super) fn send_unsent(
        &mut self,
        task: &ForwardingTask,
        router_wakeup: &Arc<Notify>,
        window: &RouterWindow,
    ) {
        if self.unsent.is_empty() || self.is_stalled() {
            return;
        }
        let sender = self.sender.get_or_insert_with(|| {
            let status = ForwardingStatus::for_ring_node(&task.status, router_wakeup);
            let destination = task.destination.clone();
            ScopedSender::for_node(&task.context, &self.node, destination, status, None)
        });
        if self.in_flight.is_empty() {
            self.last_progress_at = Instant::now();
        }
        self.in_flight
            .send(sender, &mut self.unsent, |position| window.get_message(*position).clone());
    }

    /// Returns the cause if the node must now be treated as stalled under `policy`.
    pub(super) fn detect_stall(&self, policy: &StalledNodePolicy) -> Option<Error> {
        if self.in_flight.is_empty() {
            return None;
        }
        let elapsed = self.last_progress_at.elapsed();
        match policy {
            StalledNodePolicy::Spill { .. } | StalledNodePolicy::Reroute => {
                let timeout =
                    compute_backoff(STALL_TIMEOUT, Duration::MAX, self.consecutive_stall_count + 1);
                self.last_error()
                    .or_else(|| (elapsed >= timeout).then(|| self.node.timeout_error(elapsed)))
            }
            StalledNodePolicy::Block => None,
            // The other policies fail messages, so they require an error and not only a slow node.
            _ if elapsed >= STALL_TIMEOUT => self.last_error(),
            _ => None,
        }
    }

    /// Stops the node's forwarder, moves its in-flight messages back to `unsent`, and starts
    /// probing the node.
    pub(super) fn begin_stall(&mut self, task: &ForwardingTask, cause: Error) {
        if self.consecutive_stall_count == 0 {
            tracing::warn!(
                queue = %task.destination,
                "node {} has stalled; forwarding to the other nodes continues: {cause}",
                self.node.name
            );
        }
        let mut positions = std::mem::take(&mut self.in_flight).into_items();
        positions.append(&mut self.unsent);
        self.unsent = positions;
        self.sender = None;
        self.consecutive_stall_count = self.consecutive_stall_count.saturating_add(1);

        // The delay grows because a node may accept connections and still confirm no messages.
        let first_delay =
            compute_backoff(PROBE_INTERVAL, MAX_FIRST_PROBE_DELAY, self.consecutive_stall_count);
        let node = self.node.clone();
        let destination = task.destination.clone();
        let probe = tokio::spawn(async move {
            tokio::time::sleep(first_delay).await;
            while node.open_publisher(&destination).await.is_err() {
                tokio::time::sleep(PROBE_INTERVAL).await;
            }
        });
        self.stall = Some(Stall { cause, probe: AbortOnDropHandle::new(probe) });
    }

    /// Returns true if the node is stalled and has accepted a connection again.
    pub(super) fn has_probe_succeeded(&self) -> bool {
        self.stall.as_ref().is_some_and(|stall| stall.probe.is_finished())
    }

    pub(super) fn end_stall(&mut self) {
        self.stall = None;
    }
}
