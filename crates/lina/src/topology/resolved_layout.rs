//! Combines a layout with a client for each node, and derives the routing table of a queue.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use lina_core::{Destination, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::layout::{Layout, Ring, Role, get_routing_name};
use super::placement::Placement;
use crate::node::{NodeClient, NodeFactory};

/// A ring change that is in progress. The serde names are a stored format.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Migration {
    #[serde(rename = "id")]
    pub(crate) id: String,
    #[serde(rename = "next")]
    pub(crate) next_layout: Layout,
    /// Whether consumers must unsubscribe from the old owners. Some brokers do not count unacked
    /// messages, so a queue is provably empty only when it has no consumers.
    #[serde(rename = "is_settling")]
    pub(crate) is_unsubscribing: bool,
}

/// A snapshot of everything that affects routing. The serde names are a stored format.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct ClusterState {
    #[serde(rename = "layout")]
    pub(crate) layout: Layout,
    #[serde(rename = "change")]
    pub(crate) migration: Option<Migration>,
    /// The names of the nodes without a passing health check.
    #[serde(rename = "lapsed")]
    pub(crate) unhealthy_nodes: BTreeSet<String>,
    /// The queues to which a keyed message has ever been sent.
    #[serde(rename = "keyed")]
    pub(crate) keyed_queues: BTreeSet<String>,
    /// The names of all registered topic subscriptions.
    #[serde(rename = "subscriptions")]
    pub(crate) subscriptions: BTreeSet<String>,
}

impl ClusterState {
    /// Returns the names of the nodes that lose keys of `queue` in a change to `next_layout`.
    pub(crate) fn list_nodes_losing_keys(
        &self,
        queue: &str,
        next_layout: &Layout,
    ) -> BTreeSet<&str> {
        // A subscription receives the keyed messages that are sent to its topic.
        let is_keyed = self.keyed_queues.contains(queue)
            || (queue.starts_with(Destination::TOPIC_PREFIX)
                && self.keyed_queues.contains(get_routing_name(queue)));
        if !is_keyed {
            return BTreeSet::new();
        }

        let mut owners = self.layout.get_owner_names(queue);
        let next_owners = next_layout.get_owner_names(queue);
        // A new owner takes keys from all current owners. Without a new owner, only the nodes
        // that stop being owners lose keys.
        if next_owners.is_subset(&owners) {
            owners.retain(|name| !next_owners.contains(name));
        }
        owners
    }
}

/// The nodes to which the messages of one queue are sent. Two tables are equal if a forwarder
/// would route identically with both.
#[derive(Clone, PartialEq)]
pub(crate) struct RoutingTable {
    /// The owners, indexed as in `placement`, followed by the joined nodes.
    pub(crate) nodes: Vec<Arc<NodeClient>>,
    pub(crate) placement: Placement,
    /// For each of `nodes`, whether it has no passing health check.
    pub(crate) is_unhealthy: Vec<bool>,
    /// For a topic, the subscriptions that must exist on a node before anything is sent to it.
    subscriptions: Vec<String>,
    /// Whether the queue's keys are being migrated, which pauses its keyed messages.
    pub(crate) is_migrating: bool,
    /// Whether the queue's old owners are being drained, which also pauses its keyless messages.
    pub(crate) is_draining: bool,
}

impl RoutingTable {
    pub(crate) fn from_single_node(node: Arc<NodeClient>) -> Self {
        Self {
            placement: Placement::new([node.name.as_str()]),
            nodes: vec![node],
            is_unhealthy: vec![false],
            subscriptions: Vec::new(),
            is_migrating: false,
            is_draining: false,
        }
    }

    pub(crate) fn has_owners(&self) -> bool {
        self.placement != Placement::default()
    }
}

/// A validated [`ClusterState`], with a client for each node.
#[derive(Default)]
pub(crate) struct ResolvedLayout {
    pub(crate) cluster: ClusterState,
    /// Keyed by node name. A node whose adapter is missing from this build has an error, which
    /// affects only the queues of its ring.
    clients: HashMap<String, Result<Arc<NodeClient>>>,
}

impl ResolvedLayout {
    /// Validates `cluster`, and creates a client for each node. It does no network I/O.
    pub(crate) fn new(cluster: ClusterState, node_factory: &NodeFactory) -> Result<Self> {
        Self::from_previous(&Self::default(), cluster, node_factory)
    }

    /// Like [`Self::new`], but a node whose ring and URLs are the same in `previous` keeps its
    /// client, and therefore its connections.
    pub(crate) fn from_previous(
        previous: &Self,
        cluster: ClusterState,
        node_factory: &NodeFactory,
    ) -> Result<Self> {
        cluster.layout.validate()?;
        let previous_nodes: HashMap<_, _> = previous
            .cluster
            .layout
            .iter_nodes()
            .map(|(ring_name, node)| (&node.name, (ring_name, &node.urls)))
            .collect();

        let mut clients = HashMap::new();
        let mut used_addresses = BTreeSet::new();
        for (ring_name, ring) in &cluster.layout.rings {
            let mut ring_kind = None;
            for node in &ring.nodes {
                let is_unchanged = previous_nodes.get(&node.name) == Some(&(ring_name, &node.urls));
                let client_result = if is_unchanged {
                    previous.get_client(&node.name)
                } else {
                    node_factory.create_node(None, ring_name, &node.urls)
                };

                match &client_result {
                    Ok(client) => {
                        insert_unique_addresses(client, &mut used_addresses)?;
                        validate_node_name(client, &node.name)?;
                        if *ring_kind.get_or_insert(client.kind) != client.kind {
                            return Err(Error::invalid(format_args!(
                                "the nodes of the ring {ring_name} must have the same broker \
                                 type, but {} differs",
                                client.name
                            )));
                        }
                    }
                    Err(error) if error.kind() == ErrorKind::Unsupported => {}
                    Err(error) => {
                        return Err(error.context(format_args!("a node of the ring {ring_name}")));
                    }
                }
                clients.insert(node.name.clone(), client_result);
            }
        }
        Ok(Self { cluster, clients })
    }

    /// Returns the client for the node called `node_name`.
    pub(crate) fn get_client(&self, node_name: &str) -> Result<Arc<NodeClient>> {
        match self.clients.get(node_name) {
            Some(client_result) => client_result.clone(),
            None => Err(Error::invalid(format_args!("there is no node {node_name}"))),
        }
    }

    fn get_ring(&self, queue: &str) -> Result<&Ring> {
        let ring_name = self.cluster.layout.get_ring_name(queue);
        self.cluster.layout.rings.get(ring_name).ok_or_else(|| {
            let cause = format_args!("{queue} belongs to the ring {ring_name}, which has no nodes");
            Error::new(ErrorKind::Unreachable, cause)
        })
    }

    /// Returns true if a migration in progress changes the owners of `queue`.
    pub(crate) fn is_migrating(&self, queue: &str) -> bool {
        let ClusterState { layout, migration, .. } = &self.cluster;
        migration.as_ref().is_some_and(|migration| {
            migration.next_layout.get_owner_names(queue) != layout.get_owner_names(queue)
        })
    }

    pub(super) fn build_routing_table(&self, queue: &Destination) -> Result<RoutingTable> {
        let queue = &queue.to_string();
        let ClusterState { unhealthy_nodes, keyed_queues, subscriptions, .. } = &self.cluster;
        let ring = self.get_ring(queue)?;
        let iter_node_names =
            || ring.iter_node_names(Role::Owner).chain(ring.iter_node_names(Role::Joined));
        let is_migrating = self.is_migrating(queue);

        Ok(RoutingTable {
            nodes: iter_node_names().map(|name| self.get_client(name)).collect::<Result<_>>()?,
            placement: Placement::new(ring.iter_node_names(Role::Owner)),
            is_unhealthy: iter_node_names().map(|name| unhealthy_nodes.contains(name)).collect(),
            subscriptions: subscriptions
                .iter()
                .filter(|subscription| get_routing_name(subscription) == queue)
                .cloned()
                .collect(),
            is_migrating,
            is_draining: is_migrating && keyed_queues.contains(queue),
        })
    }

    /// Returns every node that may have messages of `queue`. Fails if its ring does not exist.
    pub(super) fn get_source_nodes(&self, queue: &Destination) -> Result<Vec<Arc<NodeClient>>> {
        let queue = &queue.to_string();
        self.get_ring(queue)?;
        self.cluster
            .layout
            .get_source_names(queue)
            .into_iter()
            .map(|name| self.get_client(name))
            .collect()
    }

    /// Returns true if the consumers of `queue` on `node_name` must finish their unacked messages
    /// and then unsubscribe.
    pub(crate) fn should_unsubscribe(&self, queue: &Destination, node_name: &str) -> bool {
        let queue = &queue.to_string();
        let Some(Migration { next_layout, is_unsubscribing: true, .. }) = &self.cluster.migration
        else {
            return false;
        };
        self.cluster.list_nodes_losing_keys(queue, next_layout).contains(node_name)
            || !next_layout.get_source_names(queue).contains(node_name)
    }
}

/// Adds the addresses of `client` to `used_addresses`. Fails if another node has one of them.
fn insert_unique_addresses(
    client: &NodeClient,
    used_addresses: &mut BTreeSet<String>,
) -> Result<()> {
    // One node may list an address more than once.
    for address in BTreeSet::from_iter(&client.addresses) {
        if !used_addresses.insert(address.clone()) {
            return Err(Error::invalid(format_args!("two nodes have the address {address}")));
        }
    }
    Ok(())
}

fn validate_node_name(client: &NodeClient, stored_name: &str) -> Result<()> {
    if client.name == stored_name {
        return Ok(());
    }
    // The error does not quote `stored_name`, which could be a URL with a password.
    Err(Error::invalid(format_args!(
        "invalid node name: expected {}, the address of its first URL",
        client.name
    )))
}
