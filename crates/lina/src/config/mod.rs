//! The TOML config file, which the library, the `lina` command and the agent share.
//!
//! ```toml
//! data = "/var/lib/lina"
//! target = "main"
//!
//! [targets.main]
//! broker = { env = "AMQP_URL" }
//!
//! [queues."logs.*"]
//! durability = "process"
//! max_spool = "4GiB"
//! ```
//!
//! To open a client with a config file, use [`Builder::config_file`](crate::Builder::config_file).
//! The types in this module are for programs that also need to read the settings.

pub(crate) mod blob_store;
mod diagnostics;
mod file;
mod queues;
mod schema;
mod secret;
pub(crate) mod sending;
mod values;

pub use file::ConfigFile;
#[doc(inline)]
pub use lina_brokers::check_credentials;
pub(crate) use queues::QueueConfigs;
pub use queues::QueueSettings;
pub use schema::AgentSettings;
pub(crate) use schema::{Config, RingConfig};
pub(crate) use secret::{NodeUrls, Secret};

pub(crate) const MAX_CONCURRENCY: usize = 1000;
