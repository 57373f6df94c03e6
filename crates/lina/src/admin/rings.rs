//! Describes the rings, and checks the health of their nodes.

use std::time::Duration;

use lina_core::Result;

use crate::context::Context;
use crate::node::NodeClient;
use crate::topology::{self, ClusterState, DEFAULT_RING, Role};

/// The rings that this client currently uses, from [`Lina::rings`](crate::Lina::rings).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rings {
    /// The rings, sorted by name.
    pub rings: Vec<Ring>,
    /// Whether a ring change is in progress.
    pub is_changing: bool,
    /// Invalid entries in etcd, and any error from reaching it. After an error, `rings` has the
    /// last valid rings.
    pub problems: Vec<String>,
}

/// A set of nodes across which queues are sharded by message key.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ring {
    /// The name of the ring.
    pub name: String,
    /// The queue names and patterns that are assigned to the ring.
    pub queues: Vec<String>,
    /// The nodes of the ring.
    pub nodes: Vec<RingNode>,
}

/// A primary broker and its backups.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RingNode {
    name: String,
    /// The addresses of the primary and then its backups, without credentials.
    pub addresses: Vec<String>,
    /// Which messages the node receives.
    pub role: Role,
    /// Whether the health check of `lina register` passes. It is `None` without etcd.
    pub is_announced: Option<bool>,
}

pub(crate) async fn describe_rings(context: &Context) -> Result<Rings> {
    let topology = &context.topology;
    if let Some(node) = topology.single_node() {
        return Ok(describe_single_node(node));
    }

    let registry = &topology.usage_registry;
    topology.wait_for_first_poll().await;
    if registry.uses_etcd {
        // The layout is published before the poll has recorded all of its problems.
        context.stop_token.run_until_cancelled(registry.first_poll_ended.wait()).await;
    }

    let resolved = topology.get_layout()?;
    let ClusterState { layout, migration, unhealthy_nodes, .. } = &resolved.cluster;
    let describe_node = |node: &topology::Node| RingNode {
        name: node.name.clone(),
        addresses: match resolved.get_client(&node.name) {
            Ok(client) => client.addresses.clone(),
            Err(_) => vec![node.name.clone()],
        },
        role: node.role,
        is_announced: registry.uses_etcd.then(|| !unhealthy_nodes.contains(&node.name)),
    };

    let mut rings = Vec::new();
    for (name, ring) in &layout.rings {
        let assignments =
            layout.queue_assignments.iter().filter(|(_, ring_name)| *ring_name == name);
        rings.push(Ring {
            name: name.clone(),
            queues: assignments.map(|(pattern, _)| pattern.clone()).collect(),
            nodes: ring.nodes.iter().map(describe_node).collect(),
        });
    }
    Ok(Rings {
        rings,
        is_changing: migration.is_some(),
        problems: registry.problems.lock().clone(),
    })
}

/// Describes a single broker as the default ring with one node.
fn describe_single_node(client: &NodeClient) -> Rings {
    let node = RingNode {
        name: client.name.clone(),
        addresses: client.addresses.clone(),
        role: Role::Owner,
        is_announced: None,
    };
    let ring = Ring { name: DEFAULT_RING.into(), queues: Vec::new(), nodes: vec![node] };
    Rings { rings: vec![ring], is_changing: false, problems: Vec::new() }
}

pub(crate) async fn check_node(
    context: &Context,
    node: &RingNode,
    timeout: Duration,
) -> Result<()> {
    let client = context.topology.get_node(&node.name)?;
    context
        .runtime
        .run(async move { client.with_probe_timeout(timeout, client.check_health()).await })
        .await
}
