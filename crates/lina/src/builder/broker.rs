//! Creates the topology from the settings that select a broker, rings or etcd.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use lina_brokers::Broker;
use lina_core::transport::Transport;
use lina_core::{Error, Result};

use crate::config::{Config, RingConfig};
use crate::context::missing_data_directory_error;
#[cfg(feature = "etcd")]
use crate::discovery::etcd::EtcdClient;
use crate::node::NodeFactory;
use crate::topology::{ClusterState, DEFAULT_RING, Layout, Node, ResolvedLayout, Role, Topology};

/// The target name of the embedded queue. It does not contain the path, so that the spools still
/// match the queue after the data directory is moved.
const EMBEDDED_TARGET: &str = "embedded";

/// The setting that provides a client's nodes. Only one of these can be used.
pub(super) enum BrokerSource {
    /// The rings in the config file or the builder.
    Rings,
    #[cfg(feature = "etcd")]
    Etcd(EtcdClient),
    /// A primary and its backups.
    Urls(Vec<String>),
    /// A primary and its backups, from `Builder::transport`.
    Transports(Vec<Arc<dyn Transport>>),
    /// The embedded queue in the data directory.
    Embedded,
}

impl BrokerSource {
    /// Fails if the settings conflict.
    pub(super) fn select(
        config: &Config,
        urls: Vec<String>,
        transports: Vec<Arc<dyn Transport>>,
    ) -> Result<Self> {
        let has_urls = !urls.is_empty();
        let has_transports = !transports.is_empty();
        let has_rings = !config.rings.is_empty();
        if has_rings && (has_urls || has_transports) {
            return Err(Error::invalid(
                "conflicting settings: set either a broker or rings, not both",
            ));
        }
        if has_urls && has_transports {
            return Err(Error::invalid(
                "conflicting settings: set either a broker or a transport, not both",
            ));
        }

        #[cfg(feature = "etcd")]
        if urls.iter().any(|url| lina_brokers::is_etcd_url(url)) {
            return EtcdClient::from_urls(&urls).map(Self::Etcd);
        }
        if has_rings {
            Ok(Self::Rings)
        } else if has_urls {
            Ok(Self::Urls(urls))
        } else if has_transports {
            Ok(Self::Transports(transports))
        } else {
            Ok(Self::Embedded)
        }
    }

    pub(super) fn create_topology(
        &self,
        config: &Config,
        data_directory: Option<&Path>,
        node_factory: NodeFactory,
    ) -> Result<Topology> {
        let broker_name = config.broker_name.clone();
        match self {
            Self::Rings => create_ring_topology(config, node_factory),
            #[cfg(feature = "etcd")]
            Self::Etcd(etcd) => {
                let target = broker_name.unwrap_or_else(|| etcd.address());
                Ok(Topology::for_discovery(target, node_factory))
            }
            Self::Urls(urls) => {
                let node = node_factory.create_node(broker_name, DEFAULT_RING, urls)?;
                Ok(Topology::from_single_node(node, node_factory))
            }
            Self::Transports(transports) => {
                create_transport_topology(broker_name, transports, node_factory)
            }
            Self::Embedded => {
                let data_directory = data_directory.ok_or_else(missing_data_directory_error)?;
                let transport = create_embedded_transport(data_directory.join("queue"))?;
                create_transport_topology(broker_name, &[transport], node_factory)
            }
        }
    }
}

fn create_transport_topology(
    broker_name: Option<String>,
    transports: &[Arc<dyn Transport>],
    node_factory: NodeFactory,
) -> Result<Topology> {
    let address = broker_name.unwrap_or_else(|| EMBEDDED_TARGET.into());
    let brokers = transports
        .iter()
        .map(|transport| Broker { address: address.clone(), transport: transport.clone() })
        .collect();
    let node = node_factory.create_node_from_brokers(None, brokers)?;
    Ok(Topology::from_single_node(node, node_factory))
}

fn create_ring_topology(config: &Config, node_factory: NodeFactory) -> Result<Topology> {
    let layout = create_layout(config, &node_factory)?;
    let layout =
        ResolvedLayout::new(ClusterState { layout, ..ClusterState::default() }, &node_factory)?;
    let Some(target) = config.broker_name.clone() else {
        return Err(Error::invalid(
            "rings need a broker_name, which identifies their spools when the nodes change",
        ));
    };
    Ok(Topology::from_layout(target, layout, node_factory))
}

fn create_layout(config: &Config, node_factory: &NodeFactory) -> Result<Layout> {
    let mut layout = Layout::default();
    for (ring_name, RingConfig { nodes, removed, queues }) in &config.rings {
        let ring = layout.rings.entry(ring_name.clone()).or_default();
        for (role, configured_nodes) in [(Role::Owner, nodes), (Role::Removed, removed)] {
            for node_urls in configured_nodes {
                let urls = node_urls.read_values(&config.base_directory)?;
                let urls = node_factory.split_host_lists(&urls)?;
                let name = node_factory.create_node(None, ring_name, &urls)?.name.clone();
                ring.nodes.push(Node { name, urls, role });
            }
        }

        for pattern in queues {
            let previous_ring = layout.queue_assignments.insert(pattern.clone(), ring_name.clone());
            if previous_ring.is_some_and(|previous_ring| previous_ring != *ring_name) {
                return Err(Error::invalid(format_args!("{pattern} is assigned to two rings")));
            }
        }
    }
    Ok(layout)
}

#[cfg(feature = "embedded")]
fn create_embedded_transport(directory: PathBuf) -> Result<Arc<dyn Transport>> {
    Ok(Arc::new(lina_brokers::embedded::Embedded::in_folder(directory)))
}

#[cfg(not(feature = "embedded"))]
fn create_embedded_transport(_directory: PathBuf) -> Result<Arc<dyn Transport>> {
    Err(Error::invalid("no broker is configured, and this build has no embedded queue"))
}
