//! Validates a builder's settings, and assembles a [`Lina`] from them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use lina_core::{Error, Result};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Builder;
use super::broker::BrokerSource;
use crate::blob::BlobStore;
use crate::config::{Config, QueueConfigs, QueueSettings};
use crate::context::{Context, OwnedContext};
use crate::node::{BrokerConstructor, NodeFactory};
use crate::runtime::RuntimeHandle;
use crate::{Durability, Lina, storage};

const DEFAULT_BROKER_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_BROKER_TIMEOUT: Duration = Duration::from_secs(86_400);

impl Builder {
    /// Validates the settings, and returns the client. It does not connect to the broker, and
    /// creates no files or queues.
    pub async fn open(self) -> Result<Lina> {
        // If this is true, a broker name in the merged settings comes from the config file.
        let has_unnamed_broker =
            self.config.has_broker_or_rings() && self.config.broker_name.is_none();
        let file_config = self.config_file.as_deref().map(Config::read_file).transpose()?;
        let mut config = self.config.merge_with_file(file_config.unwrap_or_default())?;
        if self.ignores_credentials {
            config.credentials.clear();
        }

        let urls = config.broker.read_values(&config.base_directory)?;
        let broker_storage = if urls.iter().any(|url| url.starts_with("memory:")) {
            BrokerStorage::Memory
        } else if urls.is_empty() && config.rings.is_empty() && self.transports.is_empty() {
            BrokerStorage::DataDirectory
        } else {
            BrokerStorage::External
        };

        let queue_configs = resolve_queue_configs(&config, self.send_settings, broker_storage)?;
        let data_directory = resolve_data_directory(&config, &queue_configs, broker_storage)?;
        let node_factory = create_node_factory(&config, self.adapters)?;
        let urls = node_factory.split_host_lists(&urls)?;

        // Messages that were spooled under a broker's name must never be forwarded to an in-memory
        // or embedded queue instead.
        if broker_storage == BrokerStorage::Memory && has_unnamed_broker {
            config.broker_name = None;
        }
        if broker_storage == BrokerStorage::DataDirectory
            && let Some(name) = &config.broker_name
        {
            return Err(Error::invalid(format_args!(
                "broker_name is {name}, but no broker is given: set broker to its URL"
            )));
        }

        let source = BrokerSource::select(&config, urls, self.transports)?;
        let topology = source.create_topology(&config, data_directory.as_deref(), node_factory)?;
        let context = OwnedContext::new(Context {
            runtime: RuntimeHandle::get_or_start()?,
            topology: Arc::new(topology),
            data_directory,
            queue_configs: Arc::new(queue_configs),
            stop_token: CancellationToken::new(),
            consumer_stop_token: CancellationToken::new(),
            consumer_tasks: TaskTracker::new(),
        });

        #[cfg(feature = "etcd")]
        if let BrokerSource::Etcd(etcd) = source {
            context.get_service(|| Arc::new(crate::discovery::Discovery::start(&context, etcd)));
        }
        Ok(Lina(context))
    }
}

/// Where the broker stores its messages. This determines whether the client needs a data directory.
#[derive(Clone, Copy, PartialEq)]
enum BrokerStorage {
    /// The broker is `memory:`, which loses its messages when the process exits.
    Memory,
    /// No broker is configured, so the embedded queue is used.
    DataDirectory,
    External,
}

fn resolve_queue_configs(
    config: &Config,
    builder_settings: QueueSettings,
    broker_storage: BrokerStorage,
) -> Result<QueueConfigs> {
    let mut defaults = config.get_queue_defaults();
    // A spool cannot make an in-memory queue durable, so by default none is used.
    if broker_storage == BrokerStorage::Memory && config.data_directory.is_none() {
        defaults.durability.get_or_insert(Durability::Broker);
    }
    QueueConfigs::new(builder_settings, defaults, config.queues.clone())
}

/// Returns the absolute path of the configured data directory, or of the default one if needed.
fn resolve_data_directory(
    config: &Config,
    queue_configs: &QueueConfigs,
    broker_storage: BrokerStorage,
) -> Result<Option<PathBuf>> {
    let directory = config
        .data_directory
        .clone()
        .or_else(|| find_default_data_directory(queue_configs, broker_storage));
    directory
        .map(std::path::absolute)
        .transpose()
        .map_err(|error| Error::invalid(format_args!("invalid data directory: {error}")))
}

/// Returns `None` if the client does not need a data directory, or if the user has none.
fn find_default_data_directory(
    queue_configs: &QueueConfigs,
    broker_storage: BrokerStorage,
) -> Option<PathBuf> {
    let directory = dirs::data_local_dir()?.join("lina");
    let uses_spools = queue_configs.iter().any(|settings| settings.to_spool_settings().is_some());
    let is_needed = match broker_storage {
        BrokerStorage::Memory => uses_spools,
        BrokerStorage::DataDirectory => true,
        // Messages that an earlier run has spooled must be found even if this run uses no spool.
        BrokerStorage::External => uses_spools || storage::has_spools_directory(&directory),
    };
    is_needed.then_some(directory)
}

fn create_node_factory(
    config: &Config,
    adapters: HashMap<String, BrokerConstructor>,
) -> Result<NodeFactory> {
    let timeout = config.broker_timeout.unwrap_or(DEFAULT_BROKER_TIMEOUT).min(MAX_BROKER_TIMEOUT);
    if timeout.is_zero() {
        return Err(Error::invalid("broker_timeout is 0: expected a duration greater than zero"));
    }
    let blob_store = create_blob_store(config)?;

    let mut credentials = HashMap::new();
    for (ring_name, secret) in &config.credentials {
        credentials.insert(ring_name.clone(), secret.read_value(&config.base_directory)?);
    }

    Ok(NodeFactory {
        adapters,
        credentials,
        timeout,
        creates_queues: config.create_queues.unwrap_or(true),
        assumes_subscriptions: config.assume_subscriptions.unwrap_or(false),
        blob_store,
        registered_subscriptions: Arc::default(),
    })
}

fn create_blob_store(config: &Config) -> Result<Option<Arc<BlobStore>>> {
    let Some(url) = &config.blob_store else {
        if config.blob_threshold.is_some() {
            return Err(Error::invalid("blob_threshold needs a blob_store"));
        }
        return Ok(None);
    };
    let threshold_bytes = config.blob_threshold.map_or(u64::MAX, |size| size.as_u64());
    let blob_store = BlobStore::new(url, threshold_bytes.try_into().unwrap_or(usize::MAX))?;
    Ok(Some(Arc::new(blob_store)))
}
