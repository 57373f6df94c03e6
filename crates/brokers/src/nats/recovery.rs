//! Makes a new subscription receive an earlier subscription's unacknowledged messages first.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use lina_core::Result;
use serde_json::Value;

use super::connection::{Connection, PeerStatus, SubscriptionId};
use super::queue::Queue;
use crate::common::BROKER_POLL_INTERVAL;

pub(super) struct Recovery {
    pub(super) consumer_config: Value,
    /// The number of messages that the server is about to redeliver in an unspecified order.
    pub(super) redelivery_count: usize,
}

/// Returns true if the consumer has undelivered or unacknowledged messages.
pub(super) fn has_messages(consumer_info: &Value) -> bool {
    consumer_info["num_pending"] != 0 || consumer_info["num_ack_pending"] != 0
}

/// Waits until the consumer will deliver its unacknowledged messages before any others, unless a
/// live subscription may hold them. Call it before the first pull request.
pub(super) async fn recover_unacked(
    connection: &mut Connection,
    queue: &Queue,
    is_fetching: &AtomicBool,
) -> Result<Recovery> {
    connection.subscribe(&queue.presence_subject(), SubscriptionId::Presence);
    let consumer_info = queue.ensure_consumer(connection).await?;
    is_fetching.store(has_messages(&consumer_info), Ordering::Relaxed);

    let must_wait_for_leases = consumer_info["num_ack_pending"] != 0
        && match queue.probe_other_subscriptions(connection).await? {
            PeerStatus::Alive => false,
            PeerStatus::Absent => !queue.try_rewind_consumer(connection).await?,
            // On some servers, a late ack from the peer would make a recreated consumer skip
            // messages.
            PeerStatus::Unresponsive => true,
        };

    let consumer_config = consumer_info["config"].clone();
    let mut redelivery_count = 0;
    if must_wait_for_leases {
        // The server delivers messages with an expired lease before new messages.
        let ack_wait = Duration::from_nanos(consumer_config["ack_wait"].as_u64().unwrap_or(0));
        connection.idle_for(ack_wait + BROKER_POLL_INTERVAL).await?;
        redelivery_count = consumer_info["num_ack_pending"].as_u64().unwrap_or(0) as usize;
    }
    Ok(Recovery { consumer_config, redelivery_count })
}
