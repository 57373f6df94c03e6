//! Rendezvous hashing. The hash is part of the stored format: changing it would move every key.

use xxhash_rust::xxh3::xxh3_64;

/// Maps message keys to the nodes of a ring by rendezvous hashing, as producers do.
///
/// A key belongs to the node with the highest score for that key. A new node therefore takes keys
/// from all existing nodes, and no key moves between existing nodes. The mapping is the same in
/// every release.
///
/// ```
/// let nodes = ["amqp://node0:5672/", "amqp://node1:5672/"];
/// let placement = lina::admin::Placement::new(nodes);
/// if let Some(index) = placement.find_owner("customer-7") {
///     println!("customer-7 is on {}", nodes[index]);
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    node_hashes: Vec<u64>,
}

impl Placement {
    /// Creates the placement for a ring's [owners](crate::admin::Role::Owner). A node's name is the
    /// first of its [addresses](crate::admin::RingNode::addresses).
    pub fn new<'a>(node_names: impl IntoIterator<Item = &'a str>) -> Self {
        Self { node_hashes: node_names.into_iter().map(hash_str).collect() }
    }

    /// Returns the index of the node that owns `key`, or `None` if there are no nodes.
    pub fn find_owner(&self, key: &str) -> Option<usize> {
        self.find_owner_by_hash(hash_str(key))
    }

    pub(crate) fn find_owner_by_hash(&self, key_hash: u64) -> Option<usize> {
        let scores = self.node_hashes.iter().map(|node_hash| mix_bits(node_hash ^ key_hash));
        scores.enumerate().max_by_key(|(_, score)| *score).map(|(index, _)| index)
    }

    /// Returns a hash of the set of nodes. It does not depend on their order.
    pub(crate) fn compute_fingerprint(&self) -> u64 {
        self.node_hashes.iter().fold(0, |sum, node_hash| mix_bits(*node_hash).wrapping_add(sum))
    }
}

/// Returns the 64-bit XXH3 hash of `text`.
pub(crate) fn hash_str(text: &str) -> u64 {
    xxh3_64(text.as_bytes())
}

/// The finaliser of SplitMix64. It is a bijection, so two nodes never have the same score.
fn mix_bits(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compute_owners(node_count: usize, key_count: usize) -> Vec<usize> {
        let names: Vec<_> =
            (0..node_count).map(|index| format!("amqp://node{index}:5672/")).collect();
        let placement = Placement::new(names.iter().map(String::as_str));
        (0..key_count)
            .map(|key| placement.find_owner(&format!("customer-{key}")).unwrap())
            .collect()
    }

    #[test]
    fn key_owners_match_stored_format() {
        assert_eq!(compute_owners(5, 12), [2, 3, 3, 2, 1, 4, 2, 2, 3, 3, 1, 1]);
    }

    #[test]
    fn added_node_takes_equal_share_without_moving_other_keys() {
        for node_count in 1..=8 {
            let added_index = node_count;
            let old_owners = compute_owners(node_count, 100_000);
            let new_owners = compute_owners(node_count + 1, 100_000);
            let mut owner_pairs = old_owners.iter().zip(&new_owners);
            assert!(owner_pairs.all(|(old, new)| old == new || *new == added_index));

            for index in 0..=added_index {
                let key_count = new_owners.iter().filter(|owner| **owner == index).count();
                assert!(
                    (95_000..=105_000).contains(&(key_count * (node_count + 1))),
                    "node {index} of {} owns {key_count} keys",
                    node_count + 1
                );
            }
        }
    }
}
