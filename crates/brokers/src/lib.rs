//! Lina's broker adapters.
//!
//! Each adapter has a directory, a Cargo feature and an entry in `registry.rs`.

#[cfg(feature = "artemis")]
pub mod artemis;
// Each of the two adapters uses only part of this module.
#[cfg(any(feature = "artemis", feature = "rabbitmq"))]
#[cfg_attr(not(all(feature = "artemis", feature = "rabbitmq")), allow(dead_code))]
mod amqp10;
#[cfg(feature = "network")]
mod common;
#[cfg(feature = "embedded")]
pub mod embedded;
#[cfg(feature = "kafka")]
pub mod kafka;
#[cfg(feature = "nats")]
pub mod nats;
pub mod net;
#[cfg(feature = "rabbitmq")]
pub mod rabbitmq;
mod registry;
#[cfg(feature = "stomp")]
pub mod stomp;
mod tag_map;

use std::fmt;
use std::sync::Arc;

use lina_core::transport::{Capabilities, Transport};
pub use net::url_syntax::{check_credentials, split_host_list};
pub use registry::{find_messaging_system, from_url, is_etcd_url};
pub use tag_map::DeliveryTagMap;

/// A broker's address and its transport.
pub struct Broker {
    /// The normalized address, with no credentials or options.
    pub address: String,
    /// The adapter.
    pub transport: Arc<dyn Transport>,
}

impl Broker {
    /// Returns the Cargo feature of the built-in adapter, if any, and the capabilities. Only brokers
    /// of equal kind can be backups of each other. TLS does not affect the kind.
    pub fn kind(&self) -> (Option<&'static str>, Capabilities) {
        let feature = registry::find_by_address(&self.address).map(|adapter| adapter.feature);
        (feature, self.transport.capabilities())
    }
}

impl fmt::Debug for Broker {
    /// Shows only the scheme, because a custom adapter may use its whole URL as the address.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = self.address.split_once(':').map(|(scheme, _)| scheme);
        f.debug_struct("Broker").field("scheme", &scheme).finish_non_exhaustive()
    }
}
