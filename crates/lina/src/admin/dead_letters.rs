//! Lists, replays and purges the dead letters of a queue.

use std::ops::ControlFlow;
use std::sync::Arc;

use lina_core::transport::Ack;
use lina_core::{Destination, Result};

use super::DeadLetter;
use super::browser::{BrowseMode, QueueBrowser};
use super::lock_wait::retry_while_locked;
use super::parked::process_parked_messages;
use crate::context::OwnedContext;
use crate::node::NodeClient;
use crate::producer::Producer;

/// What [`Lina::dead_letters`](crate::Lina::dead_letters) does with one [`DeadLetter`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decision {
    /// Keeps the dead letter.
    Keep,
    /// Sends the message to its queue again with the same id, then removes the dead letter.
    Replay,
    /// Deletes the dead letter permanently.
    Purge,
    /// Keeps this dead letter and all later ones, and ends the iteration.
    Stop,
}

impl Decision {
    pub(super) fn removes_message(self) -> bool {
        matches!(self, Self::Replay | Self::Purge)
    }
}

/// Calls `decide` for the parked messages of `queue`, and then for its dead letters on each node.
pub(crate) async fn process_dead_letters(
    context: &OwnedContext,
    queue: &str,
    mut decide: impl FnMut(&DeadLetter) -> Decision,
) -> Result<()> {
    let destination = context.topology.parse_destination(queue)?;
    let parked = process_parked_messages(context, &destination, &mut decide).await?;
    let mut first_error = parked.decode_error;

    if !parked.has_stopped && destination.is_consumable() {
        let dead_letter_queue = destination.dead_letter_queue();
        for node in context.topology.wait_for_source_nodes(&dead_letter_queue).await? {
            // Parked messages may have filled the spool, and must not prevent a replay.
            let replay_target = ReplayTarget { context, queue, extra_bytes: parked.byte_count };
            match process_node(node, &dead_letter_queue, replay_target, &mut decide).await {
                Ok(ControlFlow::Continue(())) => {}
                Ok(ControlFlow::Break(())) => break,
                // Continue, so that a failed node does not hide the dead letters on other nodes.
                Err(error) => {
                    first_error.get_or_insert(error);
                }
            }
        }
    }
    first_error.map_or(Ok(()), Err)
}

/// Returns `Break` if `decide` returned [`Decision::Stop`].
async fn process_node(
    node: Arc<NodeClient>,
    dead_letter_queue: &Destination,
    replay_target: ReplayTarget<'_>,
    decide: &mut impl FnMut(&DeadLetter) -> Decision,
) -> Result<ControlFlow<()>> {
    let context = replay_target.context;
    let open_browser = || {
        let queue = dead_letter_queue.clone();
        QueueBrowser::open(context, node.clone(), BrowseMode::Browse, queue, u64::MAX)
    };
    let Some(mut browser) = retry_while_locked(context.runtime, open_browser).await? else {
        return Ok(ControlFlow::Continue(()));
    };

    let result = process_batches(&mut browser, replay_target, decide).await;
    // Close even after an error, because closing restores the order and resets delivery counts.
    let close_result = browser.close().await;
    let flow = result?;
    close_result?;
    Ok(flow)
}

async fn process_batches(
    browser: &mut QueueBrowser,
    replay_target: ReplayTarget<'_>,
    decide: &mut impl FnMut(&DeadLetter) -> Decision,
) -> Result<ControlFlow<()>> {
    while let Some(batch) = browser.receive_batch().await? {
        let dead_letters =
            batch.iter().map(|delivery| DeadLetter::from_copy(delivery.message.clone())).collect();
        let decisions = decide_and_replay(dead_letters, replay_target, decide).await?;
        let has_stopped = decisions.len() < batch.len();

        let acks = batch
            .iter()
            .zip(decisions)
            .filter(|(_, decision)| decision.removes_message())
            .map(|(delivery, _)| Ack::One(delivery.tag))
            .collect();
        browser.send_acks(acks).await?;
        if has_stopped {
            return Ok(ControlFlow::Break(()));
        }
    }
    Ok(ControlFlow::Continue(()))
}

/// The queue to which replayed messages are sent.
#[derive(Clone, Copy)]
pub(super) struct ReplayTarget<'a> {
    pub(super) context: &'a OwnedContext,
    pub(super) queue: &'a str,
    /// The number of bytes by which the replayed messages may exceed the spool's size limit.
    pub(super) extra_bytes: u64,
}

/// Calls `decide` for each dead letter, and sends those that it selects for replay.
///
/// Returns the decisions before the first [`Decision::Stop`]. The caller removes the originals.
pub(super) async fn decide_and_replay(
    dead_letters: Vec<DeadLetter>,
    replay_target: ReplayTarget<'_>,
    decide: &mut impl FnMut(&DeadLetter) -> Decision,
) -> Result<Vec<Decision>> {
    let decisions: Vec<_> = dead_letters
        .iter()
        .map(decide)
        .take_while(|decision| *decision != Decision::Stop)
        .collect();
    let messages: Vec<_> = dead_letters
        .into_iter()
        .zip(&decisions)
        .filter(|(_, decision)| **decision == Decision::Replay)
        .map(|(dead_letter, _)| dead_letter.message)
        .collect();

    if !messages.is_empty() {
        let ReplayTarget { context, queue, extra_bytes } = replay_target;
        Producer::open(context, queue)
            .await?
            .send_batch_with_extra_capacity(messages, extra_bytes)
            .await?;
    }
    Ok(decisions)
}
