//! Tracks this process's subscriptions that ended before the broker confirmed their close.
//!
//! The broker needs a few heartbeat intervals to detect a lost connection, and requeues that
//! connection's messages only then. A new subscription waits for this, to preserve message order.

use std::collections::HashMap;
use std::sync::Arc;

use lina_core::Result;
use parking_lot::Mutex;

use super::BROKER_POLL_INTERVAL;

/// The ids of each queue's stale connections, oldest first. An adapter uses an id to check whether
/// the connection still exists on the broker.
#[derive(Clone, Default)]
pub(crate) struct StaleConnections(Arc<Mutex<HashMap<String, Vec<String>>>>);

/// Records its connection as stale if it is dropped before [`mark_closed`](Self::mark_closed).
pub(crate) struct ConnectionGuard {
    stale_connections: StaleConnections,
    queue: String,
    connection_id: Option<String>,
}

impl StaleConnections {
    pub(crate) fn create_guard(&self, queue: &str, connection_id: String) -> ConnectionGuard {
        ConnectionGuard {
            stale_connections: self.clone(),
            queue: queue.to_owned(),
            connection_id: Some(connection_id),
        }
    }

    /// Returns true if `queue` has a stale connection.
    pub(crate) fn contains_queue(&self, queue: &str) -> bool {
        self.0.lock().get(queue).is_some_and(|connection_ids| !connection_ids.is_empty())
    }

    /// Waits until the broker has requeued the messages of every stale connection of `queue`.
    /// `wait_for_disconnect` must return when the connection with the given id no longer exists.
    pub(crate) async fn wait_for_requeue<F: Future<Output = Result<()>>>(
        &self,
        queue: &str,
        mut wait_for_disconnect: impl FnMut(String) -> F,
    ) -> Result<()> {
        while let Some(connection_id) = self.get_oldest(queue) {
            wait_for_disconnect(connection_id.clone()).await?;
            // The broker removes a connection shortly before it requeues the messages.
            tokio::time::sleep(BROKER_POLL_INTERVAL).await;
            self.remove(queue, &connection_id);
        }
        Ok(())
    }

    pub(crate) fn remove(&self, queue: &str, connection_id: &str) {
        if let Some(connection_ids) = self.0.lock().get_mut(queue) {
            connection_ids.retain(|other_id| other_id != connection_id);
        }
    }

    fn get_oldest(&self, queue: &str) -> Option<String> {
        self.0.lock().get(queue)?.first().cloned()
    }
}

impl ConnectionGuard {
    /// Call this after the broker has confirmed the close.
    pub(crate) fn mark_closed(mut self) {
        self.connection_id = None;
    }
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        if let Some(connection_id) = self.connection_id.take() {
            let queue = std::mem::take(&mut self.queue);
            self.stale_connections.0.lock().entry(queue).or_default().push(connection_id);
        }
    }
}
