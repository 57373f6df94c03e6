//! Lists the queues that must be empty before a ring change, and checks whether they are.

use std::sync::Arc;

use futures_util::stream::{self, StreamExt};
use lina_core::transport::QueueInfo;
use lina_core::{Destination, Error, Result};

use super::entries::EtcdSnapshot;
use crate::node::NodeClient;
use crate::topology::{Layout, ResolvedLayout};

const MAX_CONCURRENT_INSPECTIONS: usize = 16;

/// One queue on one node.
#[derive(Clone)]
pub(super) struct NodeQueue {
    queue: Destination,
    node: Arc<NodeClient>,
}

/// The reason why a [`NodeQueue`] does not count as empty.
pub(super) enum DrainBlocker {
    /// The queue has `count` ready or unacknowledged messages.
    Messages {
        count: u64,
        /// False only if the broker reports that the queue has no consumers.
        has_consumer: bool,
    },
    /// The broker does not report unacknowledged messages, so this number of consumers must
    /// unsubscribe first.
    Consumers(u64),
    /// The queue could not be inspected.
    Unknown(Error),
}

impl DrainBlocker {
    /// Returns `None` if `info` proves that the queue is empty.
    fn from_queue_info(info: &QueueInfo) -> Option<Self> {
        let count = info.ready + info.held.unwrap_or(0);
        if count > 0 {
            return Some(Self::Messages { count, has_consumer: info.consumers != Some(0) });
        }
        match (info.held, info.consumers) {
            (None, Some(consumer_count @ 1..)) => Some(Self::Consumers(consumer_count)),
            _ => None,
        }
    }
}

/// Lists the queues that must be empty before `next_layout` applies: those on nodes that lose keys,
/// and those on nodes that consumers will no longer read, including their dead-letter queues.
pub(super) fn list_node_queues(
    snapshot: &EtcdSnapshot,
    resolved_layout: &ResolvedLayout,
    next_layout: &Layout,
) -> Result<Vec<NodeQueue>> {
    let current_layout = &snapshot.cluster.layout;
    let mut node_queues = Vec::new();
    for queue_name in &snapshot.queues {
        let queue = queue_name.parse::<Destination>()?;
        if !queue.is_consumable() {
            continue;
        }

        let nodes_losing_keys = snapshot.cluster.list_nodes_losing_keys(queue_name, next_layout);
        let removed_sources = &current_layout.get_source_names(queue_name)
            - &next_layout.get_source_names(queue_name);
        for node_name in &nodes_losing_keys | &removed_sources {
            let node = resolved_layout.get_client(node_name)?;
            node_queues.push(NodeQueue { queue: queue.clone(), node });
        }
        for node_name in removed_sources {
            let node = resolved_layout.get_client(node_name)?;
            node_queues.push(NodeQueue { queue: queue.dead_letter_queue(), node });
        }
    }
    Ok(node_queues)
}

impl NodeQueue {
    async fn find_blocker(&self) -> Option<DrainBlocker> {
        if let Err(error) = self.node.validate_destination(&self.queue) {
            return Some(DrainBlocker::Unknown(error));
        }
        match self.node.inspect_consistent(&self.queue).await {
            Ok(Some(info)) => DrainBlocker::from_queue_info(&info),
            Ok(None) => None,
            Err(error) => Some(DrainBlocker::Unknown(error)),
        }
    }

    pub(super) fn describe_blocker(&self, blocker: &DrainBlocker) -> String {
        let queue = &self.queue;
        let node = &self.node.name;
        match blocker {
            DrainBlocker::Messages { count, has_consumer } => {
                let noun = if *count == 1 { "message" } else { "messages" };
                let suffix = if *has_consumer { "" } else { ", and no consumer" };
                format!("{node} still has {count} {noun} in {queue}{suffix}")
            }
            DrainBlocker::Consumers(count) => {
                format!("{count} consumers of {queue} on {node} may have unacknowledged messages")
            }
            DrainBlocker::Unknown(error) => format!("cannot verify that {queue} is empty: {error}"),
        }
    }
}

/// Inspects `node_queues` concurrently, and returns those that do not count as empty.
pub(super) async fn list_blockers(node_queues: &[NodeQueue]) -> Vec<(NodeQueue, DrainBlocker)> {
    let inspect_queue = |node_queue: NodeQueue| async move {
        node_queue.find_blocker().await.map(|blocker| (node_queue, blocker))
    };
    stream::iter(node_queues.to_vec())
        .map(inspect_queue)
        .buffer_unordered(MAX_CONCURRENT_INSPECTIONS)
        .filter_map(std::future::ready)
        .collect()
        .await
}
