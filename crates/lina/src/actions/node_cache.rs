//! A cache with one value per node, such as the sender to that node.

use std::sync::Arc;

use crate::node::NodeClient;
use crate::topology::Topology;

/// Nodes are compared by identity. When a node's settings change, the topology replaces its
/// [`NodeClient`], which then gets a new value.
pub(super) struct NodeCache<V> {
    entries: Vec<(Arc<NodeClient>, Arc<V>)>,
}

impl<V> Default for NodeCache<V> {
    fn default() -> Self {
        Self { entries: Vec::new() }
    }
}

impl<V> NodeCache<V> {
    pub(super) fn get_or_insert_with(
        &mut self,
        node: &Arc<NodeClient>,
        create_value: impl FnOnce() -> Arc<V>,
    ) -> Arc<V> {
        if let Some((_, value)) = self.entries.iter().find(|(cached_node, _)| cached_node == node) {
            return value.clone();
        }
        let value = create_value();
        self.entries.push((node.clone(), value.clone()));
        value
    }

    /// Removes and returns the values of the nodes that `topology` has removed or replaced.
    pub(super) fn remove_obsolete(&mut self, topology: &Topology) -> Vec<Arc<V>> {
        let is_current = |node: &Arc<NodeClient>| {
            topology.get_node(&node.name).is_ok_and(|current| current == *node)
        };
        self.entries.extract_if(.., |(node, _)| !is_current(node)).map(|(_, value)| value).collect()
    }

    pub(super) fn clear(&mut self) {
        self.entries.clear();
    }
}
