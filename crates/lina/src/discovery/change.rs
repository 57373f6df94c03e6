//! The public API for changing the rings in etcd.

use std::fmt;
use std::time::Duration;

use lina_core::Result;

use super::Discovery;
use super::coordinator::{MigrationCoordinator, MigrationMode};
use super::edit::LayoutEdit;
use crate::context::OwnedContext;

const DEFAULT_DRAIN_TIMEOUT: Duration = Duration::from_secs(60);

/// A builder for one change to the rings in etcd, from
/// [`Lina::change_rings`](crate::Lina::change_rings).
///
/// A change keeps the order of each key in three steps: forwarders pause, consumers drain the old
/// owners, and the new layout takes effect. Sends continue to succeed, because they write to the
/// spool.
///
/// A change is atomic. If it fails, the rings are unchanged, unless the error states that the
/// outcome is unknown.
#[must_use]
pub struct RingChange {
    context: OwnedContext,
    drain_timeout: Duration,
    mode: MigrationMode,
}

/// The result of a successful [`RingChange`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RingChangeResult {
    /// False if the rings were already in the requested state.
    pub has_changed: bool,
    /// The reasons why consumers must keep reading a removed node, or a queue's previous ring.
    /// Each later change checks those nodes again.
    pub undrained_reasons: Vec<String>,
}

pub(crate) fn create_ring_change(context: &OwnedContext) -> RingChange {
    RingChange {
        context: context.clone(),
        drain_timeout: DEFAULT_DRAIN_TIMEOUT,
        mode: MigrationMode::Ordered,
    }
}

impl RingChange {
    /// Sets the timeout for consumers to drain the old owners. The default is 60 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.drain_timeout = timeout;
        self
    }

    /// Applies the change even if a forwarder does not pause, or if an old owner is unreachable or
    /// is not drained in time. No message is lost, but messages with the same key may be handled
    /// out of order.
    pub fn force(mut self) -> Self {
        self.mode = MigrationMode::Forced;
        self
    }

    /// Gives each [joined](crate::admin::Role::Joined) node of `ring` its share of the keys. `None`
    /// selects all rings.
    pub async fn rebalance(self, ring: Option<&str>) -> Result<RingChangeResult> {
        self.apply_edit(LayoutEdit::Rebalance { ring_name: ring.map(String::from) }).await
    }

    /// Assigns the queues that match `pattern` to `ring`. In the pattern, `*` matches any text.
    pub async fn assign(self, pattern: &str, ring: &str) -> Result<RingChangeResult> {
        self.apply_edit(LayoutEdit::Assign { pattern: pattern.into(), ring_name: ring.into() })
            .await
    }

    /// Removes a node, and moves its keys to the other nodes of its ring. `node` is any of the
    /// node's URLs. Consumers keep reading the node until it is empty.
    ///
    /// With [`force`](Self::force), removing an already removed node abandons its messages.
    pub async fn remove(self, node: &str) -> Result<RingChangeResult> {
        let edit = LayoutEdit::RemoveNode {
            address: self.context.topology.node_factory.create_broker(node)?.address,
            is_forced: self.mode == MigrationMode::Forced,
        };
        self.apply_edit(edit).await
    }

    async fn apply_edit(self, edit: LayoutEdit) -> Result<RingChangeResult> {
        let mut coordinator = MigrationCoordinator::new(
            Discovery::get_etcd_client(&self.context)?,
            self.context.topology.clone(),
            self.drain_timeout,
            self.mode,
        );
        let task = async move {
            let has_changed = coordinator.apply_edit(&edit).await?;
            Ok(RingChangeResult {
                has_changed,
                undrained_reasons: coordinator.delete_drained_nodes().await,
            })
        };
        self.context.runtime.run(task).await
    }
}

impl fmt::Debug for RingChange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("RingChange")
            .field("target", &self.context.topology.target)
            .field("drain_timeout", &self.drain_timeout)
            .field("mode", &self.mode)
            .finish_non_exhaustive()
    }
}
