//! Waits until the broker has requeued the unacknowledged messages of a queue's previous consumers.
//!
//! A subscription that started consuming earlier would receive later messages first.

use std::time::{Duration, Instant};

use lina_core::Result;
use tokio::time::sleep;

use super::Node;
use super::connection::Connection;
use super::lock::LockProbe;
use super::probe_consumer::ProbeConsumer;
use super::queue_type::QueueType;
use crate::common::BROKER_POLL_INTERVAL;

/// How long a queue's consumer count can include a consumer that has closed.
const CLOSED_CONSUMER_TIMEOUT: Duration = Duration::from_secs(2);
/// From RabbitMQ 4.3, a consumer on a lost node is counted, and keeps its messages, for
/// `consumer_disconnected_timeout`. This is that setting's default of 60 s, with a margin.
const DISCONNECTED_CONSUMER_TIMEOUT: Duration = Duration::from_secs(70);

/// Waits until the broker has detected every lost connection on which this process consumed `queue`.
pub(super) async fn wait_for_stale_connections(node: &Node, queue: &str) -> Result<()> {
    let wait_for_disconnect = |marker_queue: String| async move {
        let mut probe = LockProbe::new(node);
        while probe.is_held_by_live_connection(&marker_queue).await? {
            sleep(BROKER_POLL_INTERVAL).await;
        }
        Ok(())
    };
    node.stale_connections.wait_for_requeue(queue, wait_for_disconnect).await
}

/// Returns true if [`wait_for_previous_consumers`] can exceed the timeout of a call to the broker.
pub(super) fn retains_disconnected_consumers(
    connection: &Connection,
    queue_type: QueueType,
) -> bool {
    queue_type == QueueType::Quorum && connection.is_at_least(4, 3)
}

/// Waits until `queue` has no consumer other than `probe`. The broker has then requeued the messages
/// of the lock's previous holder.
///
/// The wait is bounded, because the queue may also have consumers that do not use the lock.
pub(super) async fn wait_for_previous_consumers(
    connection: &mut Connection,
    probe: &ProbeConsumer,
    queue: &str,
    queue_type: QueueType,
) -> Result<()> {
    let wait_timeout = if retains_disconnected_consumers(connection, queue_type) {
        DISCONNECTED_CONSUMER_TIMEOUT
    } else {
        CLOSED_CONSUMER_TIMEOUT
    };

    let deadline = Instant::now() + wait_timeout;
    while Instant::now() < deadline {
        let info = probe.inspect_queue(connection, queue).await?;
        if info.is_none_or(|info| info.consumers == Some(0)) {
            break;
        }
        sleep(BROKER_POLL_INTERVAL).await;
    }
    Ok(())
}
