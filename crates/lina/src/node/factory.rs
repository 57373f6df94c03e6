//! Creates node clients from URLs, without network I/O.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use lina_brokers::Broker;
use lina_core::{Destination, Error, Result};
use parking_lot::Mutex;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::NodeClient;
use crate::blob::BlobStore;

/// Creates the broker for a URL whose scheme belongs to a custom adapter.
pub(crate) type BrokerConstructor = Box<dyn Fn(&str) -> Result<Broker> + Send + Sync>;

/// The topic subscriptions that are registered in etcd.
pub(crate) type RegisteredSubscriptions = Arc<Mutex<Vec<Destination>>>;

/// The key of the credentials for all rings that have no entry of their own.
pub(crate) const ANY_RING: &str = "*";

/// The settings that all node clients share.
pub(crate) struct NodeFactory {
    /// The custom adapters, by URL scheme.
    pub(crate) adapters: HashMap<String, BrokerConstructor>,
    /// The credentials, by ring name. Each value is `USER:PASSWORD` or a token.
    pub(crate) credentials: HashMap<String, String>,
    /// The timeout of one call to a broker.
    pub(crate) timeout: Duration,
    pub(crate) creates_queues: bool,
    pub(crate) assumes_subscriptions: bool,
    pub(crate) blob_store: Option<Arc<BlobStore>>,
    pub(crate) registered_subscriptions: RegisteredSubscriptions,
}

impl NodeFactory {
    fn find_adapter(&self, url: &str) -> Option<&BrokerConstructor> {
        url.split_once(':').and_then(|(scheme, _)| self.adapters.get(scheme))
    }

    /// Returns one URL for each host. A custom adapter's URL is never split.
    pub(crate) fn split_host_lists(&self, urls: &[impl AsRef<str>]) -> Result<Vec<String>> {
        let mut single_host_urls = Vec::new();
        for url in urls.iter().map(AsRef::as_ref) {
            match self.find_adapter(url) {
                Some(_) => single_host_urls.push(url.into()),
                None => single_host_urls.extend(lina_brokers::split_host_list(url)?),
            }
        }
        Ok(single_host_urls)
    }

    /// Creates the broker for `url`. If `url` lists several hosts, it uses only the first.
    pub(crate) fn create_broker(&self, url: &str) -> Result<Broker> {
        match self.find_adapter(url) {
            Some(create_broker) => create_broker(url),
            None => lina_brokers::from_url(&lina_brokers::split_host_list(url)?[0]),
        }
    }

    /// Creates the client for a node, with the credentials of `ring`. Each of `urls` must have one
    /// host. `name` defaults to the first address.
    pub(crate) fn create_node(
        &self,
        name: Option<String>,
        ring: &str,
        urls: &[String],
    ) -> Result<Arc<NodeClient>> {
        let credentials = self.credentials.get(ring).or(self.credentials.get(ANY_RING));
        let create_broker = |url: &String| match credentials {
            Some(credentials) => self.create_broker(&add_credentials(url, credentials)),
            None => self.create_broker(url),
        };
        let brokers = urls.iter().map(create_broker).collect::<Result<Vec<_>>>()?;
        self.create_node_from_brokers(name, brokers)
    }

    /// Creates the client for a node from `brokers`, which holds the primary and then its backups.
    pub(crate) fn create_node_from_brokers(
        &self,
        name: Option<String>,
        brokers: Vec<Broker>,
    ) -> Result<Arc<NodeClient>> {
        let Some(primary) = brokers.first() else {
            return Err(Error::invalid("a node needs a URL, but its list of URLs is empty"));
        };
        if let Some(backup) = brokers.iter().find(|broker| broker.kind() != primary.kind()) {
            return Err(Error::invalid(format_args!(
                "a broker and its backups must be of one kind, but {} differs from {}",
                backup.address, primary.address
            )));
        }
        let name = name.unwrap_or_else(|| primary.address.clone());
        Ok(Arc::new(NodeClient::new(name, brokers, self)))
    }
}

/// Inserts `credentials` into `url`, unless it is a file URL or already has credentials.
fn add_credentials(url: &str, credentials: &str) -> String {
    match url.split_once("://") {
        Some((scheme, remainder)) if scheme != "file" && !remainder.contains('@') => {
            let encoded_parts: Vec<_> = credentials
                .splitn(2, ':')
                .map(|part| utf8_percent_encode(part, NON_ALPHANUMERIC).to_string())
                .collect();
            format!("{scheme}://{}@{remainder}", encoded_parts.join(":"))
        }
        _ => url.to_owned(),
    }
}

/// Returns `url` without its credentials.
#[cfg(feature = "etcd")]
pub(crate) fn remove_credentials(url: &str) -> String {
    if let Some((scheme, remainder)) = url.split_once("://")
        && scheme != "file"
        && let Some((_, host_and_path)) = remainder.rsplit_once('@')
    {
        return format!("{scheme}://{host_and_path}");
    }
    url.to_owned()
}
