//! Adds a node to a ring in etcd, and announces it while its health check passes.

use std::sync::Arc;
use std::time::Duration;

use lina_core::{Error, ErrorKind, Result};

use super::Discovery;
use super::entries::{self, EtcdSnapshot};
use super::etcd::{EtcdClient, WriteOperation};
use super::lease::LeaseKeepAlive;
use crate::context::OwnedContext;
use crate::node::{NodeClient, remove_credentials};
use crate::retry::LogDeduplicator;
use crate::topology::{
    ClusterState, Layout, Node, ResolvedLayout, Role, Topology, validate_ring_name,
};

const HEALTH_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const HEALTH_CHECK_TIMEOUT: Duration = Duration::from_secs(5);
/// If the registrar dies, its node counts as unhealthy after this time.
const ANNOUNCEMENT_TTL: Duration = Duration::from_secs(10);

pub(crate) async fn register_node(
    context: &OwnedContext,
    ring_name: &str,
    urls: &[String],
    stop_signal: impl Future<Output = ()> + Send + 'static,
) -> Result<()> {
    let mut registrar = Registrar::new(context, ring_name, urls)?;
    let task = async move {
        let result = tokio::select! {
            result = registrar.run() => result,
            () = stop_signal => Ok(()),
        };
        registrar.revoke_announcement().await;
        result
    };
    context.runtime.run(task).await
}

#[derive(Clone, Copy, PartialEq)]
enum NodeStatus {
    /// The node is in its ring, as a joined node or an owner.
    Active,
    /// An operator has removed the node since this registrar added it.
    Removed,
}

struct Registrar {
    etcd: EtcdClient,
    topology: Arc<Topology>,
    client: Arc<NodeClient>,
    ring_name: String,
    node: Node,
    /// The latest snapshot that contained the node. It is restored if etcd loses its data.
    last_snapshot: Option<EtcdSnapshot>,
    /// The lease of the node's health key.
    announcement: Option<LeaseKeepAlive>,
}

impl Registrar {
    fn new(context: &OwnedContext, ring_name: &str, urls: &[String]) -> Result<Self> {
        let etcd = Discovery::get_etcd_client(context)?;
        validate_ring_name(ring_name)?;

        let node_factory = &context.topology.node_factory;
        let urls = node_factory.split_host_lists(urls)?;
        let client = node_factory.create_node(None, ring_name, &urls)?;
        if client.addresses.iter().any(|address| address == "memory:") {
            return Err(Error::invalid(
                "cannot register memory: as a node, because other processes cannot reach it",
            ));
        }

        // Other processes read the URLs, so paths must be absolute and credentials are removed.
        let stored_urls = urls.iter().zip(&client.addresses).map(|(url, address)| {
            if url.starts_with("file:") { address.clone() } else { remove_credentials(url) }
        });
        let node =
            Node { name: client.name.clone(), urls: stored_urls.collect(), role: Role::Joined };
        Ok(Self {
            etcd,
            topology: context.topology.clone(),
            client,
            ring_name: ring_name.into(),
            node,
            last_snapshot: None,
            announcement: None,
        })
    }

    /// Runs until the node is removed from its ring, or until a permanent error at start-up.
    async fn run(&mut self) -> Result<()> {
        let mut deduplicator = LogDeduplicator::default();
        loop {
            match self.check_and_announce().await {
                Ok(NodeStatus::Active) => {
                    deduplicator.record_success();
                }
                Ok(NodeStatus::Removed) => {
                    tracing::info!("{} has been removed from its ring", self.node.name);
                    return Ok(());
                }
                // Before the first success, an error such as a rejected password indicates a wrong
                // configuration. Afterwards it may be transient.
                Err(error)
                    if self.last_snapshot.is_none() && error.kind() != ErrorKind::Unreachable =>
                {
                    return Err(error);
                }
                Err(error) => {
                    if deduplicator.record_failure(error.kind()) {
                        tracing::warn!("cannot announce {}, retrying: {error}", self.node.name);
                    }
                }
            }
            tokio::time::sleep(HEALTH_CHECK_INTERVAL).await;
        }
    }

    async fn check_and_announce(&mut self) -> Result<NodeStatus> {
        let health_check = self.client.check_health();
        if let Err(error) = self.client.with_probe_timeout(HEALTH_CHECK_TIMEOUT, health_check).await
        {
            self.revoke_announcement().await;
            return Err(error);
        }

        let status = self.join_ring().await?;
        if status == NodeStatus::Active {
            self.ensure_announced().await?;
        }
        Ok(status)
    }

    /// Writes the node to the layout in etcd, unless the layout already contains it.
    async fn join_ring(&mut self) -> Result<NodeStatus> {
        loop {
            let snapshot = EtcdSnapshot::read_from(&mut self.etcd).await?;
            if !snapshot.has_layout()
                && let Some(last_snapshot) = &self.last_snapshot
            {
                tracing::warn!("etcd has lost the rings; restoring the last known layout");
                last_snapshot.restore_to(&mut self.etcd).await?;
                continue;
            }

            // Adding a node to an invalid layout could activate an incomplete ring and move keys.
            let mut layout = snapshot.cluster.layout.clone();
            layout.validate().map_err(|error| error.context(self.etcd.address()))?;
            if self.add_node(&mut layout) == NodeStatus::Removed {
                return Ok(NodeStatus::Removed);
            }
            if layout == snapshot.cluster.layout {
                self.last_snapshot = Some(snapshot);
                return Ok(NodeStatus::Active);
            }

            if !snapshot.has_layout() {
                layout.id = entries::generate_id();
            }
            // Do not store a layout that clients would reject.
            let cluster = ClusterState { layout, ..ClusterState::default() };
            let validated = ResolvedLayout::new(cluster, &self.topology.node_factory)?;
            if snapshot.cluster.migration.is_some() {
                return Err(Error::new(ErrorKind::Unreachable, "a ring change is in progress"));
            }
            snapshot.try_replace_layout(&mut self.etcd, &validated.cluster.layout).await?;
        }
    }

    /// Adds the node to `layout`, or updates its URLs. This happens only once for each layout id,
    /// so that it does not revert a later removal.
    fn add_node(&self, layout: &mut Layout) -> NodeStatus {
        let has_joined =
            self.last_snapshot.as_ref().is_some_and(|last| last.cluster.layout.id == layout.id);
        let nodes = &mut layout.rings.entry(self.ring_name.clone()).or_default().nodes;
        let stored_node = nodes.iter_mut().find(|node| node.name == self.node.name);

        if has_joined {
            let is_active = stored_node.is_some_and(|node| node.role != Role::Removed);
            return if is_active { NodeStatus::Active } else { NodeStatus::Removed };
        }
        match stored_node {
            Some(node) if node.role == Role::Removed => *node = self.node.clone(),
            Some(node) => node.urls.clone_from(&self.node.urls),
            None => nodes.push(self.node.clone()),
        }
        NodeStatus::Active
    }

    /// Writes a health key for the node, unless it has one with a valid lease.
    async fn ensure_announced(&mut self) -> Result<()> {
        if self.announcement.as_ref().is_some_and(|lease| !lease.has_expired()) {
            return Ok(());
        }

        let lease = LeaseKeepAlive::grant(&mut self.etcd, ANNOUNCEMENT_TTL).await?;
        let put = WriteOperation::Put {
            key: &entries::format_health_key(&entries::generate_id()),
            value: self.node.name.as_bytes(),
            lease: Some(lease.id),
        };
        self.etcd.write_transaction(&[], &[put]).await?;
        tracing::info!("{} is announced in the ring {}", self.node.name, self.ring_name);
        self.announcement = Some(lease);
        Ok(())
    }

    async fn revoke_announcement(&mut self) {
        if let Some(lease) = self.announcement.take() {
            lease.revoke().await;
        }
    }
}
