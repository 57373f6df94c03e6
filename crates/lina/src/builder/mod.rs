//! The [`Builder`], which collects the settings of a client.

mod broker;
mod open;

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use lina_brokers::Broker;
use lina_core::Result;
use lina_core::transport::Transport;

use crate::config::{Config, NodeUrls, QueueSettings, Secret};
use crate::node::{ANY_RING, BrokerConstructor};
use crate::{Durability, WhenFull};

/// Configures and opens a [`Lina`](crate::Lina). Each setting overrides the same setting in a
/// config file.
///
/// ```
/// # use std::time::Duration;
/// # use lina::{Lina, Message};
/// # #[tokio::main] async fn main() -> lina::Result<()> {
/// # let directory = tempfile::tempdir().unwrap();
/// let lina = Lina::builder()
///     .data(&directory)
///     .broker("amqp://primary")
///     .broker("amqp://backup")
///     .max_spool(256 << 20)
///     .open()
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Default)]
#[must_use]
pub struct Builder {
    config: Config,
    /// Overrides the send settings of every queue.
    send_settings: QueueSettings,
    config_file: Option<PathBuf>,
    transports: Vec<Arc<dyn Transport>>,
    adapters: HashMap<String, BrokerConstructor>,
    ignores_credentials: bool,
}

impl Builder {
    /// Sets the data directory, which contains the spools and the embedded queue. The default is
    /// `lina` in the user's local data directory.
    pub fn data(mut self, directory: impl AsRef<Path>) -> Self {
        self.config.data_directory = Some(directory.as_ref().to_owned());
        self
    }

    /// Sets the URL of the broker. To add backups, call it again or pass a host list, such as
    /// `nats://a,b`. The default is the embedded queue in the data directory.
    ///
    /// With `etcd://HOST:PORT/PREFIX`, the client uses the rings that are registered in that etcd.
    pub fn broker(mut self, url: impl Into<String>) -> Self {
        self.config.broker.0.push(Secret::Text(url.into()));
        self
    }

    /// Selects a `[targets.NAME]` table of the config file, instead of a broker URL. Spooled
    /// messages are bound to `name`.
    pub fn target(mut self, name: impl Into<String>) -> Self {
        self.config.target = Some(name.into());
        self
    }

    /// Adds a node to `ring`, instead of using a single broker. `urls` lists the primary and then
    /// its backups. A queue belongs to the ring `default` unless it is [assigned](Self::assign) to
    /// another. Rings need a [`broker_name`](Self::broker_name).
    ///
    /// Changing the nodes of such a ring moves keys without pausing producers. To keep each key's
    /// order, first stop the producers and wait until the queues are empty. To change rings while
    /// producers run, use an `etcd://` URL as the [broker](Self::broker).
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let directory = tempfile::tempdir().unwrap();
    /// let lina = Lina::builder()
    ///     .data(&directory)
    ///     .broker_name("shop")
    ///     .node("default", ["amqp://mq-1", "amqp://mq-1-backup"])
    ///     .node("default", ["amqp://mq-2"])
    ///     .node("logs", ["nats://nats-1"])
    ///     .assign("logs.*", "logs")
    ///     .open()
    ///     .await?;
    /// # Ok(()) }
    /// ```
    pub fn node(mut self, ring: &str, urls: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let node = NodeUrls(urls.into_iter().map(|url| Secret::Text(url.into())).collect());
        self.config.rings.entry(ring.into()).or_default().nodes.push(node);
        self
    }

    /// Assigns the queues that match `pattern` to `ring`. In the pattern, `*` matches any text.
    pub fn assign(mut self, pattern: &str, ring: &str) -> Self {
        self.config.rings.entry(ring.into()).or_default().queues.push(pattern.into());
        self
    }

    /// Sets the credentials for the nodes of `ring` whose URLs have none, which includes all nodes
    /// from etcd. `credentials` is `USER:PASSWORD` or a token.
    ///
    /// If `ring` is `None`, they apply to every ring without its own credentials.
    pub fn credentials(mut self, ring: Option<&str>, credentials: impl Into<String>) -> Self {
        let secret = Secret::Text(credentials.into());
        self.config.credentials.insert(ring.unwrap_or(ANY_RING).into(), secret);
        self
    }

    /// Ignores the credentials from [`Self::credentials`] and from the config file's `logins`.
    /// Credentials in a URL still apply.
    ///
    /// Use it to apply a config file to another broker, which must not receive those credentials.
    pub fn without_credentials(mut self) -> Self {
        self.ignores_credentials = true;
        self
    }

    /// Names the broker. Spooled messages are bound to `name`, so they are still forwarded after
    /// the broker's address changes. Without a name, they are bound to the broker's first address.
    pub fn broker_name(mut self, name: impl Into<String>) -> Self {
        self.config.broker_name = Some(name.into());
        self
    }

    /// Uses a custom adapter as the broker. `name` is the default
    /// [`broker_name`](Self::broker_name). To add backups, call it again.
    pub fn transport(
        mut self,
        name: impl Into<String>,
        transport: impl Transport + 'static,
    ) -> Self {
        self.config.broker_name.get_or_insert(name.into());
        self.transports.push(Arc::new(transport));
        self
    }

    /// Registers a custom adapter for all URLs with `scheme`, including those in a config file or
    /// in etcd. `open` must not do network I/O. Spooled messages are bound to the address that it
    /// returns.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let directory = tempfile::tempdir().unwrap();
    /// use lina::transport::{Broker, Embedded};
    ///
    /// let open = |url: &str| {
    ///     let transport = std::sync::Arc::new(Embedded::in_memory());
    ///     Ok(Broker { address: url.into(), transport })
    /// };
    /// let builder = Lina::builder().data(&directory).adapter("custom", open);
    /// let lina = builder.broker("custom://one").open().await?;
    /// # Ok(()) }
    /// ```
    pub fn adapter(
        mut self,
        scheme: impl Into<String>,
        open: impl Fn(&str) -> Result<Broker> + Send + Sync + 'static,
    ) -> Self {
        self.adapters.insert(scheme.into(), Box::new(open));
        self
    }

    /// Reads a TOML [config file](crate::config). It provides the settings that are not set on this
    /// builder.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let directory = tempfile::tempdir().unwrap();
    /// # let path = directory.path().join("lina.toml");
    /// std::fs::write(&path, "targets.test.broker = 'memory:'").unwrap();
    /// let lina = Lina::builder().config_file(&path).target("test").open().await?;
    /// assert_eq!(lina.target(), "test");
    /// # Ok(()) }
    /// ```
    pub fn config_file(mut self, path: impl AsRef<Path>) -> Self {
        self.config_file = Some(path.as_ref().to_owned());
        self
    }

    /// Sets which failures a sent message survives. The default is [`Durability::Disk`].
    pub fn durability(mut self, durability: Durability) -> Self {
        self.send_settings.durability = Some(durability);
        self
    }

    /// Sets the maximum size on disk of each queue's spool. The default is 1 GiB.
    pub fn max_spool(mut self, bytes: u64) -> Self {
        self.send_settings.max_spool = Some(bytesize::ByteSize(bytes));
        self
    }

    /// Sets what `send` does when the spool has reached [`max_spool`](Self::max_spool). The default
    /// is [`WhenFull::Wait`].
    pub fn when_full(mut self, when_full: WhenFull) -> Self {
        self.send_settings.when_full = Some(when_full);
        self
    }

    /// Sets how long `send` waits for free space in the spool. With [`Durability::Broker`], it is
    /// the timeout for the broker's confirm. The default is 30 s.
    pub fn send_timeout(mut self, timeout: Duration) -> Self {
        self.send_settings.send_timeout = Some(timeout);
        self
    }

    /// Sets how long Lina waits for a response from the broker before it reconnects. The default is
    /// 15 s.
    pub fn broker_timeout(mut self, timeout: Duration) -> Self {
        self.config.broker_timeout = Some(timeout);
        self
    }

    /// Sets whether Lina creates a missing queue. The default is `true`. With `false`, messages
    /// wait until the queue exists.
    pub fn create_queues(mut self, is_enabled: bool) -> Self {
        self.config.create_queues = Some(is_enabled);
        self
    }

    /// With `true`, Lina sends to a topic without checking that it has a subscription. A topic
    /// without one then discards the messages. The default is `false`.
    ///
    /// Use it if the broker does not let Lina count a topic's subscriptions.
    pub fn assume_subscriptions(mut self, is_enabled: bool) -> Self {
        self.config.assume_subscriptions = Some(is_enabled);
        self
    }

    /// Sets the store for message bodies that are too large for the broker (the claim check
    /// pattern). Consumers need the same setting.
    ///
    /// `location` is a directory that all consumers can read or, with the feature `s3`,
    /// `s3://BUCKET/PREFIX`.
    pub fn blob_store(mut self, location: impl Into<String>) -> Self {
        self.config.blob_store = Some(location.into());
        self
    }

    /// Sends each body that is larger than `bytes` through the blob store, even if the broker would
    /// accept it.
    pub fn blob_threshold(mut self, bytes: u64) -> Self {
        self.config.blob_threshold = Some(bytesize::ByteSize(bytes));
        self
    }
}

impl fmt::Debug for Builder {
    // URLs and credentials are omitted, since they can contain passwords.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Builder")
            .field("data_directory", &self.config.data_directory)
            .field("config_file", &self.config_file)
            .field("broker_name", &self.config.broker_name)
            .field("rings", &self.config.rings.keys())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_output_omits_secrets() {
        let builder = Builder::default()
            .broker_name("shop")
            .broker("amqp://ann:hunter2@host")
            .node("default", ["amqp://ann:hunter2@host"])
            .credentials(None, "ann:hunter2")
            .blob_store("s3://key:hunter2@bucket");
        let output = format!("{builder:?}");
        assert!(output.contains("shop") && !output.contains("hunter2"), "{output}");
    }
}
