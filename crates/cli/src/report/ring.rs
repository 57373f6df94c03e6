//! The rings and their nodes, as JSON.

use lina::admin::{Ring, RingNode, Rings};
use serde_json::{Value, json};

pub fn convert_rings_to_json(layout: &Rings) -> Value {
    let rings: Vec<_> = layout.rings.iter().map(convert_ring_to_json).collect();
    json!({ "rings": rings, "changing": layout.is_changing, "problems": layout.problems })
}

fn convert_ring_to_json(ring: &Ring) -> Value {
    let nodes: Vec<_> = ring.nodes.iter().map(convert_node_to_json).collect();
    json!({ "name": ring.name, "queues": ring.queues, "nodes": nodes })
}

fn convert_node_to_json(node: &RingNode) -> Value {
    json!({
        "addresses": node.addresses,
        "role": node.role.as_str(),
        "announced": node.is_announced,
    })
}
