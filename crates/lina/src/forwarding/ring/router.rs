//! Distributes the messages of one source among the nodes of a ring.

use std::sync::Arc;
use std::time::{Duration, Instant};

use lina_core::{Error, ErrorKind, Message, Result};
use tokio::sync::Notify;

use super::node_sender::NodeSender;
use super::overflow::{OverflowSpools, OverflowWriter};
use super::window::{EntryState, RouterWindow};
use super::{ForwardingTask, StalledNodePolicy};
use crate::forwarding::{MAX_BATCH_MESSAGES, MessageSource};
use crate::topology::RoutingTable;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long an exiting router waits for in-flight messages. The next router resends the rest.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
/// How long new messages wait for a nearly empty overflow spool to drain, before they are appended
/// to it. Without this wait, a steady stream of messages would keep that spool in use forever.
const CATCH_UP_TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ExitReason {
    /// The task must end.
    Finished,
    /// The router read a keyed message, which it may send only with a permit.
    NeedsKeyPermit,
    /// The ring or the overflow spools may have changed.
    Outdated,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum KeyedMessages {
    Allowed,
    /// The router exits with [`ExitReason::NeedsKeyPermit`] at the first keyed message.
    NeedPermit,
}

/// Routes for one version of the ring. A ring change requires a new router.
pub(super) struct Router<'a> {
    task: &'a ForwardingTask,
    routing_table: &'a RoutingTable,
    keyed_messages: KeyedMessages,
    /// In the order of `routing_table.nodes`.
    senders: Vec<NodeSender>,
    window: RouterWindow,
    wakeup: Arc<Notify>,
    /// The index of the sender that wins a tie for the next keyless messages.
    round_robin_index: usize,
    /// Whether a message has been failed because its node was stalled.
    has_failed_messages: bool,
    /// The error of the last attempt to append to an overflow spool.
    spill_error: Option<Error>,
}

impl<'a> Router<'a> {
    /// `backlogged_node_hashes` identifies the nodes whose overflow spools hold messages.
    pub(super) fn new(
        task: &'a ForwardingTask,
        routing_table: &'a RoutingTable,
        backlogged_node_hashes: &[u64],
        keyed_messages: KeyedMessages,
    ) -> Self {
        let node_count = routing_table.nodes.len();
        Self {
            task,
            routing_table,
            keyed_messages,
            senders: (0..node_count)
                .map(|index| NodeSender::new(routing_table, index, backlogged_node_hashes))
                .collect(),
            window: RouterWindow::default(),
            wakeup: Arc::default(),
            // A random start also balances the messages of many short-lived processes.
            round_robin_index: rand::random_range(0..node_count.max(1)),
            has_failed_messages: false,
            spill_error: None,
        }
    }

    pub(super) async fn run(mut self, source: &mut impl MessageSource) -> Result<ExitReason> {
        let result = self.route_messages(source).await;
        for sender in &mut self.senders {
            if let Some(writer) = sender.overflow_writer.take() {
                writer.close().await;
            }
        }
        // Another router could publish a later message before a deferred one.
        if self.has_deferred_messages() { Ok(ExitReason::Finished) } else { result }
    }

    fn has_deferred_messages(&self) -> bool {
        #[cfg(feature = "once")]
        if matches!(self.task.policy, StalledNodePolicy::Defer) {
            return self.has_failed_messages;
        }
        false
    }

    async fn route_messages(&mut self, source: &mut impl MessageSource) -> Result<ExitReason> {
        let task = self.task;
        let wakeup = self.wakeup.clone();
        let initial_barrier_count = source.barrier_count();
        let mut ring_changed = std::pin::pin!(
            task.context
                .topology
                .wait_for_routing_change(&task.destination, Some(self.routing_table))
        );
        // Once this is set, the router stops reading and drains its window.
        let mut pending_exit: Option<(ExitReason, Instant)> = None;
        loop {
            for index in 0..self.senders.len() {
                self.update_node(index).await;
            }
            self.window.settle_completed(source)?;

            let has_healthy_node = self.senders.iter().any(NodeSender::is_healthy);
            let last_error = self.find_last_error();
            task.status.set_has_healthy_node(has_healthy_node);
            source.set_last_error(last_error.as_ref());

            if let Some((reason, requested_at)) = pending_exit {
                if self.window.is_empty() || requested_at.elapsed() > DRAIN_TIMEOUT {
                    return Ok(reason);
                }
            } else if !has_healthy_node && !source.retries_while_unreachable() {
                return Ok(ExitReason::Finished);
            }

            let is_exiting = pending_exit.is_some();
            let capacity = if is_exiting { 0 } else { self.window.read_capacity() };
            let needs_polling = is_exiting || self.senders.iter().any(NodeSender::needs_polling);
            let exit_reason = tokio::select! {
                biased;
                () = &mut ring_changed, if !is_exiting => Some(ExitReason::Outdated),
                batch = source.read_batch(capacity), if capacity > 0 => match batch? {
                    None => Some(ExitReason::Finished),
                    // The messages of an earlier run were just forwarded, and some of them may
                    // have moved to an overflow spool.
                    Some(_) if source.barrier_count() != initial_barrier_count => {
                        Some(ExitReason::Outdated)
                    }
                    Some(messages) => self.assign_messages(messages),
                },
                () = wakeup.notified() => None,
                () = tokio::time::sleep(POLL_INTERVAL), if needs_polling => None,
            };
            if let Some(reason) = exit_reason {
                pending_exit.get_or_insert((reason, Instant::now()));
            }
        }
    }

    /// Adds `messages` to the window, and assigns each to a node. If a keyed message needs a
    /// permit, it stops before that message and returns the reason to exit.
    fn assign_messages(&mut self, mut messages: Vec<Message>) -> Option<ExitReason> {
        let mut exit_reason = None;
        if self.keyed_messages == KeyedMessages::NeedPermit
            && let Some(index) = messages.iter().position(|message| message.key().is_some())
        {
            messages.truncate(index);
            exit_reason = Some(ExitReason::NeedsKeyPermit);
        }

        // Keyless messages are assigned in chunks, so that each node receives a batch.
        let chunk_len = messages.len().div_ceil(self.senders.len());
        let mut chunk_sender_index = 0;
        let mut chunk_remaining_count = 0;
        for message in messages {
            let owner_index =
                message.key().and_then(|key| self.routing_table.placement.find_owner(key));
            let position = self.window.push(message);
            let sender_index = owner_index.unwrap_or_else(|| {
                if chunk_remaining_count == 0 {
                    chunk_sender_index = self.select_keyless_sender();
                    chunk_remaining_count = chunk_len;
                }
                chunk_remaining_count -= 1;
                chunk_sender_index
            });
            self.senders[sender_index].unsent.push_back(position);
        }
        exit_reason
    }

    /// Returns the index of the least loaded sender among the healthiest ones.
    fn select_keyless_sender(&mut self) -> usize {
        let sender_count = self.senders.len();
        let get_rank = |index: &usize| {
            let sender = &self.senders[*index];
            (
                sender.is_stalled(),
                !sender.is_healthy(),
                sender.uses_overflow(),
                sender.is_marked_unhealthy,
                sender.pending_count(),
            )
        };
        let best_index = (0..sender_count)
            .map(|offset| (self.round_robin_index + offset) % sender_count)
            .min_by_key(get_rank)
            .unwrap_or(0);
        self.round_robin_index = best_index + 1;
        best_index
    }

    /// Collects the outcomes of one node, updates its stall state, and dispatches its unsent
    /// messages.
    async fn update_node(&mut self, index: usize) {
        let task = self.task;
        if self.senders[index].has_probe_succeeded() {
            if self.has_deferred_messages() {
                task.status.mark_node_recovered();
            } else {
                self.senders[index].end_stall();
            }
        }
        self.senders[index].collect_outcomes(&mut self.window);

        // The last healthy node is never marked as stalled. It blocks no other node, so it retries.
        if let Some(cause) = self.senders[index].detect_stall(&task.policy)
            && self.has_other_healthy_node(index)
        {
            self.senders[index].begin_stall(task, cause);
        }
        if let Some(cause) = self.senders[index].stall_cause().cloned() {
            self.reroute_messages(index);
            if !matches!(task.policy, StalledNodePolicy::Spill { .. }) {
                self.fail_unsent(index, &cause);
            }
        }

        if self.senders[index].uses_overflow() {
            // Keyless messages have no order to preserve, so they bypass the overflow spool.
            let keyed =
                self.senders[index].extract_unsent(|position| self.window.has_key(position));
            self.send_unsent(index);
            self.senders[index].unsent.extend(keyed);
        }
        if let StalledNodePolicy::Spill { overflow, .. } = &task.policy {
            self.update_overflow(index, overflow).await;
        }
        if !self.senders[index].uses_overflow() {
            self.send_unsent(index);
        }
    }

    fn has_other_healthy_node(&self, index: usize) -> bool {
        let mut senders = self.senders.iter().enumerate();
        senders.any(|(other_index, sender)| other_index != index && sender.is_healthy())
    }

    fn send_unsent(&mut self, index: usize) {
        self.senders[index].send_unsent(self.task, &self.wakeup, &self.window);
    }

    /// Reassigns the unsent messages of a stalled node that are not bound to it by key order. At
    /// least one node is always not stalled.
    fn reroute_messages(&mut self, index: usize) {
        let is_ordered = self.task.policy.preserves_key_order();
        let positions = self.senders[index]
            .extract_unsent(|position| !is_ordered || !self.window.has_key(position));
        if !positions.is_empty() {
            let other_index = self.select_keyless_sender();
            self.senders[other_index].unsent.extend(positions);
            self.wakeup.notify_one();
        }
    }

    fn fail_unsent(&mut self, index: usize, cause: &Error) {
        for position in std::mem::take(&mut self.senders[index].unsent) {
            let error = Error::new(ErrorKind::Unreachable, cause);
            self.window.set_state(position, EntryState::Failed(error));
            self.has_failed_messages = true;
        }
    }

    /// Closes the node's overflow writer once its backlog is forwarded. Otherwise spills the unsent
    /// messages if the node is stalled or has older messages in an overflow spool.
    async fn update_overflow(&mut self, index: usize, overflow: &OverflowSpools) {
        let sender = &mut self.senders[index];
        let is_stalled = sender.is_stalled();
        let backlog_len = sender.overflow_writer.as_ref().map(OverflowWriter::backlog_len);
        if !is_stalled
            && backlog_len == Some(0)
            && !sender.has_earlier_overflow
            && let Some(writer) = sender.overflow_writer.take()
        {
            tracing::info!(
                queue = %self.task.destination,
                "the overflow spool of node {} is drained", sender.node.name
            );
            writer.close().await;
            return;
        }

        if sender.unsent.is_empty() {
            sender.catch_up_started_at = None;
            return;
        }
        if !is_stalled && !sender.uses_overflow() {
            return;
        }
        let is_nearly_drained =
            !is_stalled && backlog_len.is_some_and(|len| len <= MAX_BATCH_MESSAGES as u64);
        if is_nearly_drained {
            let started_at = sender.catch_up_started_at.get_or_insert_with(Instant::now);
            if started_at.elapsed() < CATCH_UP_TIMEOUT {
                return;
            }
        }
        self.spill_error = self.spill_unsent(index, overflow).await.err();
    }

    /// Moves the unsent messages of a node to its overflow spool.
    async fn spill_unsent(&mut self, index: usize, overflow: &OverflowSpools) -> Result<()> {
        let sender = &mut self.senders[index];
        let writer = match sender.overflow_writer.take() {
            Some(writer) => writer,
            None => {
                OverflowWriter::open(self.task, overflow, self.routing_table, &sender.node).await?
            }
        };
        let writer = sender.overflow_writer.insert(writer);

        let messages =
            sender.unsent.iter().map(|position| self.window.get_message(*position).clone());
        let appended = writer.append_messages(messages.collect()).await?;
        if appended.count > 0 {
            // A barrier now orders the writer's slot after the earlier slots, so its backlog
            // reaches zero only after theirs.
            sender.has_earlier_overflow = false;
        }
        for position in sender.unsent.drain(..appended.count) {
            self.window.set_state(position, EntryState::Spilled);
        }
        appended.error.map_or(Ok(()), Err)
    }

    /// Returns an error that currently delays or fails messages, if there is one.
    fn find_last_error(&self) -> Option<Error> {
        if self.spill_error.is_some() && self.senders.iter().any(|sender| !sender.unsent.is_empty())
        {
            return self.spill_error.clone();
        }
        let affects_messages = |sender: &&NodeSender| {
            sender.pending_count() > 0
                || sender.overflow_writer.is_some()
                || self.has_failed_messages
        };
        self.senders.iter().filter(affects_messages).find_map(NodeSender::last_error)
    }
}
