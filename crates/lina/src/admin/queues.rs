//! Inspects or deletes a queue on all of its nodes.

use std::time::Duration;

use futures_util::future::join_all;
use lina_core::transport::QueueInfo;
use lina_core::{Destination, Result};

use crate::context::Context;
use crate::node::NodeClient;

/// The counts of a queue on one node, from [`Lina::inspect_nodes`](crate::Lina::inspect_nodes).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeInfo {
    /// The address of the node.
    pub node: String,
    /// The counts of the queue, or `None` if the node does not have it.
    pub queue: Result<Option<QueueInfo>>,
    /// The counts of the dead-letter queue, or `None` if the node does not have it.
    pub dead_letters: Result<Option<QueueInfo>>,
}

/// Returns the counts of `queue`, summed over its nodes.
pub(crate) async fn inspect_queue(
    context: &Context,
    queue: Destination,
) -> Result<Option<QueueInfo>> {
    let topology = context.topology.clone();
    context.runtime.run(async move { topology.inspect_queue(&queue).await }).await
}

pub(crate) async fn inspect_nodes(
    context: &Context,
    queue: &str,
    timeout: Duration,
) -> Result<Vec<NodeInfo>> {
    let topology = context.topology.clone();
    let queue = topology.parse_destination(queue)?;
    let task = async move {
        let nodes = topology.wait_for_source_nodes(&queue).await?;
        Ok(join_all(nodes.iter().map(|node| inspect_node(node, &queue, timeout))).await)
    };
    context.runtime.run(task).await
}

async fn inspect_node(node: &NodeClient, queue: &Destination, timeout: Duration) -> NodeInfo {
    let inspect_dead_letters = async {
        if !queue.is_consumable() {
            return Ok(None);
        }
        node.with_probe_timeout(timeout, node.inspect_queue(&queue.dead_letter_queue())).await
    };
    let (queue_info, dead_letter_info) = tokio::join!(
        node.with_probe_timeout(timeout, node.inspect_queue(queue)),
        inspect_dead_letters
    );
    NodeInfo { node: node.name.clone(), queue: queue_info, dead_letters: dead_letter_info }
}

pub(crate) async fn delete_queue(context: &Context, queue: &str) -> Result<()> {
    let topology = context.topology.clone();
    let queue = queue.to_owned();
    let task = async move {
        let nodes = topology.wait_for_source_nodes(&topology.parse_destination(&queue)?).await?;
        join_all(nodes.iter().map(|node| node.delete_queue(&queue))).await.into_iter().collect()
    };
    context.runtime.run(task).await
}
