//! Computes the layout that results from a ring change. It does no network I/O.

use std::collections::{BTreeMap, BTreeSet};

use lina_core::{Error, Result};

use crate::node::NodeFactory;
use crate::topology::{Layout, Node, Ring, Role, get_routing_name};

/// A change to a layout. After a conflicting write to etcd, it is applied again to the new layout.
pub(super) enum LayoutEdit {
    /// Makes the joined nodes of one ring, or of all rings, owners.
    Rebalance { ring_name: Option<String> },
    /// Assigns the queues that match `pattern` to a ring.
    Assign { pattern: String, ring_name: String },
    /// Gives a node [`Role::Removed`]. If it already has that role, `is_forced` deletes the node.
    RemoveNode { address: String, is_forced: bool },
    /// Deletes a removed node, unless it has been registered again.
    DeleteNode(Node),
    /// Deletes these entries of `Layout::previous_nodes`, unless they have changed.
    DeletePreviousNodes(BTreeMap<String, BTreeSet<String>>),
}

impl LayoutEdit {
    pub(super) fn apply_to(&self, layout: &mut Layout, node_factory: &NodeFactory) -> Result<()> {
        match self {
            Self::Rebalance { ring_name: Some(name) } => {
                let Some(ring) = layout.rings.get_mut(name) else {
                    return Err(Error::invalid(format_args!("there is no ring {name:?}")));
                };
                ring.promote_joined_nodes();
            }
            Self::Rebalance { ring_name: None } => {
                for ring in layout.rings.values_mut() {
                    ring.promote_joined_nodes();
                }
            }
            Self::Assign { pattern, ring_name } => {
                layout.queue_assignments.insert(pattern.clone(), ring_name.clone());
            }
            Self::RemoveNode { address, is_forced } => {
                let (ring, index) = find_node(layout, address, node_factory)?;
                let node_name = ring.nodes[index].name.clone();
                let previous_role = std::mem::replace(&mut ring.nodes[index].role, Role::Removed);
                let has_owners = ring.iter_node_names(Role::Owner).next().is_some();
                if previous_role == Role::Owner && !has_owners {
                    ring.promote_joined_nodes();
                } else if previous_role == Role::Removed && *is_forced {
                    ring.nodes.retain(|node| node.name != node_name);
                }
            }
            Self::DeleteNode(removed_node) => {
                for ring in layout.rings.values_mut() {
                    ring.nodes.retain(|node| node != removed_node);
                }
            }
            Self::DeletePreviousNodes(entries) => {
                layout.previous_nodes.retain(|queue, names| entries.get(queue) != Some(names));
            }
        }
        Ok(())
    }
}

/// Returns the ring and the index of the node whose primary or backup has `address`.
fn find_node<'a>(
    layout: &'a mut Layout,
    address: &str,
    node_factory: &NodeFactory,
) -> Result<(&'a mut Ring, usize)> {
    let has_address = |url: &String| {
        node_factory.create_broker(url).is_ok_and(|broker| broker.address == address)
    };
    for ring in layout.rings.values_mut() {
        if let Some(index) = ring.nodes.iter().position(|node| node.urls.iter().any(has_address)) {
            return Ok((ring, index));
        }
    }
    Err(Error::invalid(format_args!("no ring has the node {address}")))
}

/// Returns the edits that delete the removed nodes and the previous nodes of `layout`. Each removed
/// node has its own edit, so that a node with messages does not prevent deleting the others.
pub(super) fn list_cleanup_edits(layout: Layout) -> Vec<LayoutEdit> {
    let mut edits: Vec<_> = layout
        .iter_nodes()
        .filter(|(_, node)| node.role == Role::Removed)
        .map(|(_, node)| LayoutEdit::DeleteNode(node.clone()))
        .collect();
    if !layout.previous_nodes.is_empty() {
        edits.push(LayoutEdit::DeletePreviousNodes(layout.previous_nodes));
    }
    edits
}

/// Records the current nodes of each queue that `next_layout` moves to another ring, so that
/// consumers keep reading those nodes.
pub(super) fn record_previous_nodes(
    current_layout: &Layout,
    registered_queues: &BTreeSet<String>,
    next_layout: &mut Layout,
) {
    let assigned_queues =
        next_layout.queue_assignments.keys().filter(|pattern| !pattern.contains('*'));
    for queue in registered_queues.iter().chain(assigned_queues) {
        if current_layout.get_ring_name(queue) != next_layout.get_ring_name(queue) {
            let node_names =
                current_layout.get_source_names(queue).into_iter().map(String::from).collect();
            next_layout.previous_nodes.insert(get_routing_name(queue).into(), node_names);
        }
    }
}
