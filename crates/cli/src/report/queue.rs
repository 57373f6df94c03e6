//! The broker's message counts for a queue, as JSON.

use std::time::Duration;

use lina::admin::NodeInfo;
use lina::{Lina, QueueInfo};
use serde_json::{Value, json};

/// Short, because the status is often requested while the broker is unresponsive.
const INSPECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns the `broker` object of `status --json`. On failure it has `error` instead of counts.
pub async fn fetch_queue_status(lina: &Lina, queue: &str) -> Value {
    let mut status = match lina.inspect_nodes(queue, INSPECT_TIMEOUT).await {
        Ok(nodes) => convert_nodes_to_json(nodes),
        Err(error) => json!({ "error": error.to_string() }),
    };
    status["queue"] = json!(queue);
    status["target"] = json!(lina.target());
    status
}

/// Sums the counts of `nodes`. If there are several, the field `nodes` has the counts of each.
fn convert_nodes_to_json(nodes: Vec<NodeInfo>) -> Value {
    let queue_total = QueueInfo::sum(nodes.iter().map(|info| info.queue.clone()));
    let dead_total = QueueInfo::sum(nodes.iter().map(|info| info.dead_letters.clone()));
    let mut status = convert_counts_to_json(queue_total, dead_total);
    if nodes.len() > 1 {
        status["nodes"] = nodes.into_iter().map(convert_node_to_json).collect();
    }
    status
}

fn convert_node_to_json(info: NodeInfo) -> Value {
    let mut status = convert_counts_to_json(info.queue, info.dead_letters);
    status["node"] = info.node.into();
    status
}

fn convert_counts_to_json(
    queue: lina::Result<Option<QueueInfo>>,
    dead_letter_queue: lina::Result<Option<QueueInfo>>,
) -> Value {
    match (queue, dead_letter_queue) {
        (Err(error), _) | (_, Err(error)) => json!({ "error": error.to_string() }),
        (Ok(None), _) => json!({ "exists": false }),
        (Ok(Some(queue)), Ok(dead_letter_queue)) => {
            let dead_letter_queue = dead_letter_queue.unwrap_or_default();
            let unacked_count = queue.held;
            let is_lower_bound = queue.is_lower_bound || dead_letter_queue.is_lower_bound;
            json!({
                "exists": true,
                "ready": queue.ready,
                "held": unacked_count,
                "consumers": queue.consumers,
                "dead": dead_letter_queue.ready,
                "partial": is_lower_bound,
            })
        }
    }
}
