//! The rings as plain data, from the config file or etcd. The serde names are a stored format.

use std::collections::{BTreeMap, BTreeSet};

use lina_core::{Destination, Error, Result};
use serde::{Deserialize, Serialize};

use crate::pattern::find_most_specific;

pub(crate) const DEFAULT_RING: &str = "default";
const MAX_NODE_COUNT: usize = 1000;

/// The nodes of each ring, and the assignment of queues to rings.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Layout {
    /// A random id, generated when the first node registers. It changes if etcd loses its data.
    #[serde(rename = "id", default)]
    pub(crate) id: String,
    #[serde(rename = "rings")]
    pub(crate) rings: BTreeMap<String, Ring>,
    /// Maps a queue name or pattern to a ring name.
    #[serde(rename = "queues", default)]
    pub(crate) queue_assignments: BTreeMap<String, String>,
    /// Maps a queue that was reassigned to another ring to the nodes that may still have some of
    /// its messages.
    #[serde(rename = "leftovers", default)]
    pub(crate) previous_nodes: BTreeMap<String, BTreeSet<String>>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Ring {
    #[serde(rename = "nodes")]
    pub(crate) nodes: Vec<Node>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Node {
    /// The address of the primary, without credentials and options.
    #[serde(rename = "name")]
    pub(crate) name: String,
    /// The primary, then its backups.
    #[serde(rename = "urls")]
    pub(crate) urls: Vec<String>,
    #[serde(rename = "role")]
    pub(crate) role: Role,
}

/// Which messages producers send to a node of a ring. Consumers read every node, in any role.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub enum Role {
    /// The node receives only keyless messages. A rebalance makes it an owner.
    #[serde(rename = "joined")]
    Joined,
    /// The node receives keyless messages, and the messages for its share of the keys.
    #[serde(rename = "owner")]
    Owner,
    /// The node receives no messages.
    #[serde(rename = "removed")]
    Removed,
}

impl Role {
    /// Returns the name that etcd stores and `lina ring show` prints, such as `"owner"`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Joined => "joined",
            Self::Owner => "owner",
            Self::Removed => "removed",
        }
    }
}

impl Ring {
    pub(crate) fn iter_node_names(&self, role: Role) -> impl Iterator<Item = &str> {
        self.nodes.iter().filter(move |node| node.role == role).map(|node| node.name.as_str())
    }

    /// Makes each [`Role::Joined`] node an owner.
    #[cfg(feature = "etcd")]
    pub(crate) fn promote_joined_nodes(&mut self) {
        for node in &mut self.nodes {
            if node.role == Role::Joined {
                node.role = Role::Owner;
            }
        }
    }
}

impl Layout {
    /// Returns the name of the ring of `queue`. A dead-letter queue is on the ring of its queue.
    pub(crate) fn get_ring_name(&self, queue: &str) -> &str {
        find_most_specific(&self.queue_assignments, get_routing_name(queue))
            .map_or(DEFAULT_RING, String::as_str)
    }

    /// Returns true if this layout has the changes from `before` to `after`. It may also have
    /// nodes that registered since.
    #[cfg(feature = "etcd")]
    pub(crate) fn has_applied(&self, before: &Self, after: &Self) -> bool {
        let get_role = |layout: &Self, name: &str| {
            layout.iter_nodes().find(|(_, node)| node.name == name).map(|(_, node)| node.role)
        };
        self.queue_assignments == after.queue_assignments
            && self.previous_nodes == after.previous_nodes
            && before
                .iter_nodes()
                .all(|(_, node)| get_role(self, &node.name) == get_role(after, &node.name))
    }

    /// Returns the names of the nodes that own the keys of `queue`.
    pub(crate) fn get_owner_names(&self, queue: &str) -> BTreeSet<&str> {
        match self.rings.get(self.get_ring_name(queue)) {
            Some(ring) => ring.iter_node_names(Role::Owner).collect(),
            None => BTreeSet::new(),
        }
    }

    /// Returns the names of the nodes that may have messages of `queue`.
    pub(crate) fn get_source_names(&self, queue: &str) -> BTreeSet<&str> {
        let current_ring_name = self.get_ring_name(queue);
        let previous_nodes = self.previous_nodes.get(get_routing_name(queue));
        let is_source = |(ring_name, node): &(&str, &Node)| {
            *ring_name == current_ring_name
                || previous_nodes.is_some_and(|names| names.contains(&node.name))
        };
        self.iter_nodes().filter(is_source).map(|(_, node)| node.name.as_str()).collect()
    }

    /// Iterates over all nodes, each with the name of its ring.
    pub(crate) fn iter_nodes(&self) -> impl Iterator<Item = (&str, &Node)> {
        self.rings
            .iter()
            .flat_map(|(name, ring)| ring.nodes.iter().map(move |node| (name.as_str(), node)))
    }

    pub(crate) fn validate(&self) -> Result<()> {
        self.validate_rings()?;
        self.validate_nodes()?;
        self.validate_queue_assignments()
    }

    fn validate_rings(&self) -> Result<()> {
        for (name, ring) in &self.rings {
            validate_ring_name(name)?;
            if ring.nodes.iter().all(|node| node.role == Role::Removed) {
                return Err(Error::invalid(format_args!("the ring {name} is empty")));
            }
        }
        Ok(())
    }

    fn validate_nodes(&self) -> Result<()> {
        let mut names = BTreeSet::new();
        for (_, Node { name, urls, .. }) in self.iter_nodes() {
            if urls.is_empty() {
                return Err(Error::invalid(format_args!("the node {name:?} has no URL")));
            }
            if !names.insert(name) {
                return Err(Error::invalid(format_args!("the node {name:?} is listed twice")));
            }
        }

        if names.len() > MAX_NODE_COUNT {
            return Err(Error::invalid(format_args!(
                "the rings have {} nodes, and the limit is {MAX_NODE_COUNT}",
                names.len()
            )));
        }
        Ok(())
    }

    fn validate_queue_assignments(&self) -> Result<()> {
        for (pattern, ring_name) in &self.queue_assignments {
            // A subscription cannot be assigned, because it is always on the ring of its topic.
            let sample_destination = pattern.replace('*', "x").parse::<Destination>();
            if !sample_destination.is_ok_and(|destination| destination.topic().is_none()) {
                return Err(Error::invalid(format_args!(
                    "invalid queue pattern {pattern:?}: expected a queue or topic name, \
                     in which '*' matches any text"
                )));
            }
            if !self.rings.contains_key(ring_name) {
                return Err(Error::invalid(format_args!(
                    "cannot assign {pattern} to {ring_name:?}: no such ring"
                )));
            }
        }
        Ok(())
    }
}

/// Returns the name that determines the ring of `name`: the topic of a subscription, the queue of
/// a dead-letter queue, or else `name` itself.
pub(crate) fn get_routing_name(name: &str) -> &str {
    match name.strip_prefix(Destination::TOPIC_PREFIX).and_then(|rest| rest.split_once([':', '/']))
    {
        Some((_, suffix)) => &name[..name.len() - suffix.len() - 1],
        None => name.strip_suffix(Destination::DEAD_LETTER_SUFFIX).unwrap_or(name),
    }
}

pub(crate) fn validate_ring_name(name: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=100).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    // The error does not quote `name`, which could be a URL with a password.
    Err(Error::invalid(
        "invalid ring name: expected 1 to 100 characters from A-Z, a-z, 0-9, '.', '_' and '-'",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_layout() -> Layout {
        let assignments = [("a.b", "exact"), ("a.b*", "prefix")];
        let assignments = assignments.map(|(pattern, ring)| (pattern.into(), ring.into()));
        Layout { queue_assignments: assignments.into(), ..Layout::default() }
    }

    #[test]
    fn dead_letter_queue_uses_ring_of_its_queue() {
        let layout = create_layout();
        assert_eq!(layout.get_ring_name("a.b"), "exact");
        assert_eq!(layout.get_ring_name("a.b.dead"), "exact");
        assert_eq!(layout.get_ring_name("a.bc"), "prefix");
    }

    #[test]
    fn unassigned_queue_uses_default_ring() {
        assert_eq!(create_layout().get_ring_name("byx"), "default");
    }

    #[test]
    fn role_names_match_stored_format() {
        for role in [Role::Joined, Role::Owner, Role::Removed] {
            assert_eq!(serde_json::to_value(role).unwrap(), role.as_str());
        }
    }
}
