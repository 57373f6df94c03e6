//! URLs, sockets and TLS, for the network adapters and for the etcd client of `lina-mq`.
// Each adapter uses only part of this module.
#![cfg_attr(
    not(all(
        feature = "artemis",
        feature = "kafka",
        feature = "nats",
        feature = "rabbitmq",
        feature = "stomp"
    )),
    allow(dead_code)
)]

#[cfg(feature = "network")]
pub mod socket;
#[cfg(feature = "network")]
mod tls;
#[cfg(feature = "network")]
pub mod url;
pub(crate) mod url_syntax;
