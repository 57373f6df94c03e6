//! Maps each queue to its nodes: a single broker, configured rings, or rings discovered in etcd.

mod layout;
mod placement;
mod registration;
mod resolved_layout;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use lina_core::transport::{Capabilities, QueueInfo};
use lina_core::{Destination, Error, ErrorKind, Result};
use tokio::sync::watch;

pub use layout::Role;
pub(crate) use layout::{DEFAULT_RING, Layout, Node};
#[cfg(feature = "etcd")]
pub(crate) use layout::{Ring, get_routing_name, validate_ring_name};
pub use placement::Placement;
pub(crate) use placement::hash_str;
pub(crate) use registration::QueueUsage;
#[cfg(feature = "etcd")]
pub(crate) use registration::RegistrationStatus;
use registration::{SendPermit, UsageRegistry};
#[cfg(feature = "etcd")]
pub(crate) use resolved_layout::Migration;
pub(crate) use resolved_layout::{ClusterState, ResolvedLayout, RoutingTable};

use crate::node::{NodeClient, NodeFactory};
use crate::telemetry::MessagingSystem;

/// The current layout, or the error that prevents loading one. It is `None` until the first poll
/// of etcd has ended.
pub(crate) type LayoutState = Option<Result<Arc<ResolvedLayout>>>;

/// The nodes of one client, and the routing of queues to them.
pub(crate) struct Topology {
    /// The name that spools are bound to: the broker name, or else its first address.
    pub(crate) target: String,
    /// The broker, if the client does not use rings.
    single_node: Option<Arc<NodeClient>>,
    pub(crate) layout_state: watch::Sender<LayoutState>,
    pub(crate) node_factory: NodeFactory,
    pub(crate) usage_registry: UsageRegistry,
}

impl Topology {
    pub(crate) fn from_single_node(node: Arc<NodeClient>, node_factory: NodeFactory) -> Self {
        Self {
            single_node: Some(node.clone()),
            ..Self::from_layout(node.name.clone(), ResolvedLayout::default(), node_factory)
        }
    }

    /// Creates a topology whose layout never changes.
    pub(crate) fn from_layout(
        target: String,
        layout: ResolvedLayout,
        node_factory: NodeFactory,
    ) -> Self {
        Self {
            target,
            single_node: None,
            layout_state: watch::Sender::new(Some(Ok(Arc::new(layout)))),
            node_factory,
            usage_registry: UsageRegistry::default(),
        }
    }

    /// Creates a topology that has no layout until [`Self::publish_layout`] is called.
    #[cfg(feature = "etcd")]
    pub(crate) fn for_discovery(target: String, node_factory: NodeFactory) -> Self {
        Self {
            target,
            single_node: None,
            layout_state: watch::Sender::new(None),
            node_factory,
            usage_registry: UsageRegistry::for_etcd(),
        }
    }

    /// Replaces the current layout, and wakes the tasks that watch it.
    #[cfg(feature = "etcd")]
    pub(crate) fn publish_layout(&self, layout: Result<ResolvedLayout>) {
        *self.node_factory.registered_subscriptions.lock() = match &layout {
            Ok(layout) => {
                layout.cluster.subscriptions.iter().filter_map(|name| name.parse().ok()).collect()
            }
            Err(_) => Vec::new(),
        };
        self.layout_state.send_replace(Some(layout.map(Arc::new)));
    }

    /// Returns the broker, or `None` if the client uses rings.
    pub(crate) fn single_node(&self) -> Option<&Arc<NodeClient>> {
        self.single_node.as_ref()
    }

    /// Returns the setting `broker_timeout`.
    pub(crate) fn broker_timeout(&self) -> Duration {
        self.node_factory.timeout
    }

    /// Applies the broker timeout to `call`, such as one operation on a subscription.
    pub(crate) async fn with_timeout<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        match &self.single_node {
            Some(node) => node.with_timeout(call).await,
            None => tokio::time::timeout(self.broker_timeout(), call)
                .await
                .map_err(|_| crate::node::timeout_error(&self.target, self.broker_timeout()))?,
        }
    }

    /// Fails if `is_supported` is false for a node of `queue`. The error names `feature_name`.
    ///
    /// It succeeds if the queue's ring has not been discovered yet. That ring is checked on use.
    pub(crate) fn require_capability(
        &self,
        queue: &Destination,
        feature_name: &str,
        is_supported: impl Fn(Capabilities) -> bool,
    ) -> Result<()> {
        for node in self.get_source_nodes(queue).unwrap_or_default() {
            node.require_feature(is_supported(node.capabilities()), feature_name)?;
        }
        Ok(())
    }

    /// Parses `name`, and checks that each of its currently known nodes supports it.
    pub(crate) fn parse_destination(&self, name: &str) -> Result<Destination> {
        let destination = name.parse()?;
        for node in self.get_source_nodes(&destination).unwrap_or_default() {
            node.validate_destination(&destination)?;
        }
        Ok(destination)
    }

    /// Like [`Self::parse_destination`], but also fails if `name` cannot be consumed.
    pub(crate) fn parse_source(&self, name: &str) -> Result<Destination> {
        match self.parse_destination(name)? {
            Destination::Topic(_) => Err(Error::invalid(format_args!(
                "cannot read a topic directly: expected a subscription, such as {name}/NAME"
            ))),
            Destination::Exchange(_) => Err(Error::invalid(format_args!(
                "cannot read {name} directly: expected a queue that is bound to the exchange"
            ))),
            queue => Ok(queue),
        }
    }

    /// Returns the current layout. Fails if none has been loaded.
    pub(crate) fn get_layout(&self) -> Result<Arc<ResolvedLayout>> {
        self.layout_state.borrow().clone().unwrap_or_else(|| {
            let cause = format_args!("{} has not responded yet", self.target);
            Err(Error::new(ErrorKind::Unreachable, cause))
        })
    }

    /// Starts polling etcd if necessary, and waits until the first poll has succeeded or failed.
    /// Without etcd, it returns immediately.
    pub(crate) async fn wait_for_first_poll(&self) {
        self.usage_registry.request_polling();
        let _ = self.layout_state.subscribe().wait_for(Option::is_some).await;
    }

    /// Returns the routing table of `queue` in the current layout.
    pub(crate) fn get_routing_table(&self, queue: &Destination) -> Result<RoutingTable> {
        match &self.single_node {
            Some(node) => Ok(RoutingTable::from_single_node(node.clone())),
            None => self.get_layout()?.build_routing_table(queue),
        }
    }

    /// Returns the nodes that may have messages of `queue` in the current layout.
    pub(crate) fn get_source_nodes(&self, queue: &Destination) -> Result<Vec<Arc<NodeClient>>> {
        match &self.single_node {
            Some(node) => Ok(vec![node.clone()]),
            None => self.get_layout()?.get_source_nodes(queue),
        }
    }

    /// Like [`Self::get_source_nodes`], but waits for the first poll of etcd.
    pub(crate) async fn wait_for_source_nodes(
        &self,
        queue: &Destination,
    ) -> Result<Vec<Arc<NodeClient>>> {
        self.wait_for_first_poll().await;
        self.get_source_nodes(queue)
    }

    /// Returns the counts of `queue`, summed over its nodes. They are lower bounds if a node does
    /// not respond.
    pub(crate) async fn inspect_queue(&self, queue: &Destination) -> Result<Option<QueueInfo>> {
        let nodes = self.wait_for_source_nodes(queue).await?;
        QueueInfo::sum(join_all(nodes.iter().map(|node| node.inspect_queue(queue))).await)
    }

    /// Returns the node called `name`. Without rings, it returns the broker for any `name`.
    pub(crate) fn get_node(&self, name: &str) -> Result<Arc<NodeClient>> {
        match &self.single_node {
            Some(node) => Ok(node.clone()),
            None => self.get_layout()?.get_client(name),
        }
    }

    /// Waits until the routing table of `queue` differs from `previous_table`. `None` means that
    /// the queue had no routing table.
    pub(crate) async fn wait_for_routing_change(
        &self,
        queue: &Destination,
        previous_table: Option<&RoutingTable>,
    ) {
        let mut layout_receiver = self.layout_state.subscribe();
        while self.get_routing_table(queue).ok().as_ref() == previous_table {
            if layout_receiver.changed().await.is_err() {
                return;
            }
        }
    }

    /// Returns the routing table of `queue`, and a permit to send keyed messages. There is no
    /// permit if the ring has no owners, or if the queue's keys are being migrated.
    pub(crate) fn acquire_send_permit(
        self: &Arc<Self>,
        queue: &Destination,
    ) -> Result<(RoutingTable, Option<SendPermit>)> {
        // Acquire the permit before reading the layout, so that a migration that starts between
        // the two steps waits for the permit.
        let permit = SendPermit::new(self.clone(), queue);
        let routing_table = self.get_routing_table(queue)?;
        let can_send_keys = routing_table.has_owners() && !routing_table.is_migrating;
        Ok((routing_table, can_send_keys.then_some(permit)))
    }
}

impl MessagingSystem for Topology {
    fn get_system_name(&self, destination: &Destination) -> &'static str {
        let nodes = self.get_source_nodes(destination).unwrap_or_default();
        let address = nodes.first().map(|link| link.addresses[0].as_str());
        address.and_then(lina_brokers::find_messaging_system).unwrap_or("lina")
    }
}
