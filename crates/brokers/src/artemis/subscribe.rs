//! Opens subscriptions: waits for stale connections, and acquires the lock of an ordered consumer.

use std::sync::Arc;
use std::time::Duration;

use lina_core::transport::{Source, Subscription};
use lina_core::{Destination, Result};

use super::connection::Connection;
use super::link::LinkKind;
use super::subscription::{RequeueTracking, start_subscription};
use super::{Artemis, management};
use crate::common::generate_unique_name;
use crate::common::stale_connections::StaleConnections;
use crate::common::standby::{self, PendingReturnGuard, PendingReturns};
use crate::net::url::BrokerUrl;

/// The time within which the broker closes an unresponsive connection: its default TTL of 60 s,
/// plus one check interval.
const CONNECTION_TTL: Duration = Duration::from_secs(65);

pub(super) async fn open_subscription(
    broker: &Artemis,
    source: &Source,
    prefetch: usize,
) -> Result<Box<dyn Subscription>> {
    let container_id = generate_unique_name();
    let connection = Connection::open_with_id(&broker.url, &container_id).await?;

    let (link_kind, prefetch) = match source {
        Source::Shared(queue) | Source::Exclusive(queue) => {
            let consumer = ConsumerOpener {
                broker_url: broker.url.clone(),
                stale_connections: broker.stale_connections.clone(),
                queue: queue.clone(),
                is_exclusive: matches!(source, Source::Exclusive(_)),
                prefetch,
            };
            return consumer.open_consumer(broker, connection, container_id).await;
        }
        Source::Replies => (LinkKind::TemporaryQueue, Some(prefetch)),
        Source::Browse(queue) => {
            management::prepare_browse(&broker.url, queue).await?;
            (LinkKind::Consumer(queue), None)
        }
        Source::Peek(queue) => (LinkKind::Browser(queue), None),
    };
    start_subscription(connection, link_kind, prefetch, RequeueTracking::default()).await
}

/// Opens a shared or exclusive consumer. It owns its data, so that it can wait in a background
/// task.
struct ConsumerOpener {
    broker_url: Arc<BrokerUrl>,
    stale_connections: StaleConnections,
    queue: Destination,
    is_exclusive: bool,
    prefetch: usize,
}

impl ConsumerOpener {
    /// Returns a standby subscription if the consumer must wait for the lock or a stale connection.
    async fn open_consumer(
        self,
        broker: &Artemis,
        connection: Connection,
        container_id: String,
    ) -> Result<Box<dyn Subscription>> {
        let pending_returns = PendingReturns::default();
        let policy =
            management::read_redelivery_policy(broker, &self.queue, &pending_returns).await?;
        let mut tracking = RequeueTracking {
            policy,
            pending_returns: pending_returns.clone(),
            connection_guard: None,
        };

        let must_wait =
            self.is_exclusive || self.stale_connections.contains_queue(self.queue.name());
        let stale_connection_wait = pending_returns.begin_wait();
        let subscribe = async move {
            self.wait_for_stale_connections().await?;
            if self.is_exclusive {
                connection.close().await?;
                return self.start_exclusive_consumer(tracking, stale_connection_wait).await;
            }
            let guard = self.stale_connections.create_guard(self.queue.name(), container_id);
            tracking.connection_guard = Some(guard);
            self.start_consumer(connection, tracking).await
        };
        if must_wait {
            Ok(standby::spawn_subscription(subscribe, pending_returns))
        } else {
            subscribe.await
        }
    }

    async fn wait_for_stale_connections(&self) -> Result<()> {
        let broker_url = &self.broker_url;
        // A connection no longer exists once the broker accepts its container id again.
        let wait_for_disconnect = |container_id: String| async move {
            Connection::open_when_id_is_unused(broker_url, &container_id).await?.close().await
        };
        self.stale_connections.wait_for_requeue(self.queue.name(), wait_for_disconnect).await
    }

    /// Acquires the queue's lock, and starts to consume. The lock is a container id, which the
    /// broker allows on only one connection at a time.
    async fn start_exclusive_consumer(
        &self,
        mut tracking: RequeueTracking,
        stale_connection_wait: PendingReturnGuard,
    ) -> Result<Box<dyn Subscription>> {
        let lock_id = format!("lina-ordered-{}", self.queue.name());
        // This key cannot collide with a queue name, because names have no control characters.
        let lock_key = format!("\0{lock_id}");

        // If a stale connection of this process may have the lock, the broker will requeue its
        // messages. The wait for the lock then counts as a pending return.
        let lock_wait = self
            .stale_connections
            .contains_queue(&lock_key)
            .then(|| tracking.pending_returns.spawn_wait(tokio::time::sleep(CONNECTION_TTL)));
        drop(stale_connection_wait);
        let connection = Connection::open_when_id_is_unused(&self.broker_url, &lock_id).await?;
        let _takeover_wait = tracking.pending_returns.begin_wait();
        drop(lock_wait);

        self.stale_connections.remove(&lock_key, &lock_id);
        tracking.connection_guard = Some(self.stale_connections.create_guard(&lock_key, lock_id));
        management::wait_for_no_consumers(&self.broker_url, &self.queue).await?;
        self.start_consumer(connection, tracking).await
    }

    async fn start_consumer(
        &self,
        connection: Connection,
        tracking: RequeueTracking,
    ) -> Result<Box<dyn Subscription>> {
        let link_kind = LinkKind::Consumer(&self.queue);
        start_subscription(connection, link_kind, Some(self.prefetch), tracking).await
    }
}
