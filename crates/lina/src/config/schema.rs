//! The keys of the config file, and the rules for merging them with a builder's settings.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use lina_core::{Error, Result};
use serde::Deserialize;

use super::diagnostics::format_suggestion;
use super::sending::{Durability, WhenFull};
use super::values::{
    deserialize_duration, deserialize_positive_duration, deserialize_size, deserialize_spool_size,
};
use super::{NodeUrls, QueueSettings, Secret};

/// The settings from a config file or a builder. It does not implement `Debug`, because URLs such
/// as `blob_store` can contain passwords.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Config {
    #[serde(rename = "data")]
    pub(crate) data_directory: Option<PathBuf>,
    /// The name of the selected entry of `targets`.
    pub(crate) target: Option<String>,
    pub(super) targets: BTreeMap<String, TargetConfig>,
    pub(crate) broker: NodeUrls,
    pub(crate) rings: BTreeMap<String, RingConfig>,
    /// Maps a ring name, or `*`, to `USER:PASSWORD` or a token.
    #[serde(rename = "logins")]
    pub(crate) credentials: HashMap<String, Secret>,
    pub(crate) broker_name: Option<String>,
    #[serde(deserialize_with = "deserialize_positive_duration")]
    pub(crate) broker_timeout: Option<Duration>,
    pub(crate) blob_store: Option<String>,
    #[serde(deserialize_with = "deserialize_size")]
    pub(crate) blob_threshold: Option<ByteSize>,
    pub(crate) create_queues: Option<bool>,
    pub(crate) assume_subscriptions: Option<bool>,
    durability: Option<Durability>,
    #[serde(deserialize_with = "deserialize_spool_size")]
    max_spool: Option<ByteSize>,
    when_full: Option<WhenFull>,
    #[serde(deserialize_with = "deserialize_duration")]
    send_timeout: Option<Duration>,
    pub(crate) queues: BTreeMap<String, QueueSettings>,
    pub(super) agent: AgentSettings,
    /// The directory of the config file. Relative paths are resolved against it.
    #[serde(skip)]
    pub(crate) base_directory: PathBuf,
}

/// A `[targets.NAME]` table.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct TargetConfig {
    pub(super) broker: NodeUrls,
    pub(super) rings: BTreeMap<String, RingConfig>,
    #[serde(rename = "logins")]
    credentials: HashMap<String, Secret>,
}

/// A `[rings.NAME]` table.
#[derive(Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct RingConfig {
    pub(crate) nodes: Vec<NodeUrls>,
    /// Nodes that consumers still read, but that producers do not send to.
    pub(crate) removed: Vec<NodeUrls>,
    /// The queue names and patterns that are assigned to the ring.
    pub(crate) queues: Vec<String>,
}

/// The `[agent]` table, which configures `lina agent`. The library itself ignores it.
///
/// A field is `None` if its key is not set. To read the token, use
/// [`ConfigFile::read_agent_token`](super::ConfigFile::read_agent_token).
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct AgentSettings {
    /// The address to listen on: `HOST:PORT` or `unix:PATH`.
    pub listen: Option<String>,
    pub(super) token: Option<Secret>,
    /// A PEM file with the TLS certificate chain.
    pub tls_certificate: Option<PathBuf>,
    /// A PEM file with the certificate's private key.
    pub tls_key: Option<PathBuf>,
    /// The maximum number of concurrent connections.
    pub max_connections: Option<NonZeroU16>,
    /// The timeout for a client that stops sending or reading.
    #[serde(deserialize_with = "deserialize_duration")]
    pub client_timeout: Option<Duration>,
    /// The grace period after SIGTERM, in which leases and requests finish and spools are flushed.
    #[serde(deserialize_with = "deserialize_duration")]
    pub grace: Option<Duration>,
}

impl Config {
    pub(crate) fn has_broker_or_rings(&self) -> bool {
        !self.broker.0.is_empty() || !self.rings.is_empty()
    }

    /// Returns the top-level send settings, which are the defaults for all queues.
    pub(crate) fn get_queue_defaults(&self) -> QueueSettings {
        let Self { durability, max_spool, when_full, send_timeout, .. } = *self;
        QueueSettings { durability, max_spool, when_full, send_timeout, ..QueueSettings::default() }
    }

    /// Returns these builder settings, with each unset value taken from `file`.
    pub(crate) fn merge_with_file(self, mut file: Self) -> Result<Self> {
        if !self.has_broker_or_rings() {
            file.select_target(self.target.as_deref())?;
        } else if self.target.is_some() {
            return Err(create_target_conflict_error());
        } else {
            // A different broker must not receive the spooled messages or the passwords of the
            // file's broker.
            let is_same_broker = self.broker == file.broker && self.rings == file.rings;
            if file.has_broker_or_rings() && !is_same_broker {
                file.broker_name = None;
                file.credentials.clear();
            }
            file.broker = self.broker;
            file.rings = self.rings;
        }

        file.credentials.extend(self.credentials);
        Ok(Self {
            data_directory: self.data_directory.or(file.data_directory),
            broker_name: self.broker_name.or(file.broker_name),
            broker_timeout: self.broker_timeout.or(file.broker_timeout),
            blob_store: self.blob_store.or(file.blob_store),
            blob_threshold: self.blob_threshold.or(file.blob_threshold),
            create_queues: self.create_queues.or(file.create_queues),
            assume_subscriptions: self.assume_subscriptions.or(file.assume_subscriptions),
            ..file
        })
    }

    /// Moves the settings of one target to the top level.
    ///
    /// The target is `requested_name` if given, and otherwise `self.target`. If neither is set and
    /// the file has no top-level broker, a single target is selected implicitly.
    fn select_target(&mut self, requested_name: Option<&str>) -> Result<()> {
        if self.target.is_some() && self.has_broker_or_rings() {
            return Err(create_target_conflict_error());
        }

        let names: Vec<_> = self.targets.keys().map(String::as_str).collect();
        let name = match (requested_name.or(self.target.as_deref()), &names[..]) {
            (Some(name), _) => name.to_owned(),
            (None, _) if self.has_broker_or_rings() || names.is_empty() => return Ok(()),
            (None, &[single_name]) => single_name.to_owned(),
            (None, _) => {
                return Err(Error::invalid(format_args!(
                    "no target is selected: set target to one of {}",
                    names.join(", ")
                )));
            }
        };

        // The error does not quote `name`, which could be a URL with a password.
        let suggestion = format_suggestion(&name, &names);
        let Some(target) = self.targets.remove(&name) else {
            return Err(Error::invalid(format_args!(
                "the config file has no such target{suggestion}"
            )));
        };
        if !self.credentials.is_empty() && !self.has_broker_or_rings() {
            return Err(Error::invalid(
                "top-level logins do not apply to a target: move them to targets.NAME.logins",
            ));
        }

        self.broker = target.broker;
        self.rings = target.rings;
        self.credentials = target.credentials;
        if !self.has_broker_or_rings() {
            return Err(Error::invalid(format_args!("the target {name} needs a broker or rings")));
        }
        self.broker_name = Some(name);
        Ok(())
    }
}

fn create_target_conflict_error() -> Error {
    Error::invalid("conflicting settings: set either a broker or a target, not both")
}
