//! Setup for tests that use a ring of in-memory brokers.

use std::collections::HashSet;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use lina::admin::Placement;
use lina::testing::Faulty;
use lina::transport::{Broker, Embedded};
use lina::{Builder, Lina, Message};
use tempfile::TempDir;

use super::{KEY_COUNT, compute_key, parse_number};

/// The node indexes of a ring of three nodes.
pub const THREE_NODES: &[usize] = &[0, 1, 2];

/// A temporary data directory, and in-memory brokers with fault injection.
///
/// The broker at index `N` has the URL `node:N`. A `ring` parameter lists such indexes.
pub struct RingFixture {
    pub directory: TempDir,
    pub brokers: Vec<Faulty>,
}

impl RingFixture {
    pub fn new(node_count: usize) -> Self {
        let brokers = (0..node_count).map(|_| Faulty::new(Embedded::in_memory())).collect();
        Self { directory: tempfile::tempdir().unwrap(), brokers }
    }

    /// Creates a builder whose default ring consists of the nodes in `ring`.
    pub fn create_builder(&self, ring: &[usize]) -> Builder {
        let brokers = self.brokers.clone();
        let open_broker = move |url: &str| {
            let node_index: usize = url["node:".len()..].parse().unwrap();
            Ok(Broker { address: url.into(), transport: Arc::new(brokers[node_index].clone()) })
        };
        let mut builder =
            Lina::builder().data(&self.directory).broker_name("ring").adapter("node", open_broker);
        for node_index in ring {
            builder = builder.node("default", [format!("node:{node_index}")]);
        }
        builder
    }

    pub async fn open_lina(&self, ring: &[usize]) -> Lina {
        self.create_builder(ring).open().await.unwrap()
    }

    /// Returns the numbers of the messages in `queue` on one node, without consuming them.
    pub async fn peek_numbers(&self, node_index: usize, queue: &str) -> Vec<u64> {
        let builder = Lina::builder().transport("one", self.brokers[node_index].clone());
        let lina = builder.data(&self.directory).open().await.unwrap();
        let mut numbers = Vec::new();
        let collect_number = |message: &Message| {
            numbers.push(parse_number(message));
            ControlFlow::Continue(())
        };
        lina.peek(queue, u64::MAX, collect_number).await.unwrap();
        numbers
    }

    /// Asserts that queue `q` on a node contains exactly those `numbers` whose key the node owns,
    /// in order within each key. Duplicates are ignored.
    pub async fn assert_node_has_owned_messages(
        &self,
        ring: &[usize],
        node_index: usize,
        numbers: Range<u64>,
    ) {
        let mut distinct_numbers = HashSet::new();
        let mut actual = self.peek_numbers(node_index, "q").await;
        actual.retain(|number| distinct_numbers.insert(*number));
        let mut expected = list_owned_numbers(ring, node_index, numbers);

        // A ring change preserves only the order within each key. The sort is stable.
        actual.sort_by_key(|number| number % KEY_COUNT);
        expected.sort_by_key(|number| number % KEY_COUNT);
        assert_eq!(actual, expected, "node {node_index}");
    }
}

/// Returns those `numbers` whose key `ring` assigns to the node `node_index`.
pub fn list_owned_numbers(ring: &[usize], node_index: usize, numbers: Range<u64>) -> Vec<u64> {
    let node_names: Vec<_> = ring.iter().map(|index| format!("node:{index}")).collect();
    let placement = Placement::new(node_names.iter().map(String::as_str));
    numbers
        .filter(|number| ring[placement.find_owner(&compute_key(*number)).unwrap()] == node_index)
        .collect()
}
