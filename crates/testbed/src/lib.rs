//! Real servers for tests and benchmarks, and a TCP proxy that injects faults.
//!
//! Each server runs in a temporary directory and listens on free loopback ports. `scripts/servers`
//! installs the servers. Every function panics on failure, so a missing server fails the test.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]
// This crate is not published.
#![allow(missing_debug_implementations)]

mod broker;
mod certificates;
mod database;
mod etcd;
mod process;
mod proxy;
mod rabbitmq;
mod s3;
mod sql_server;

use std::net::{TcpListener, TcpStream};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

pub use broker::{Broker, Kind};
pub use certificates::write_certificates;
pub use database::Database;
pub use etcd::Etcd;
pub use proxy::Proxy;
pub use rabbitmq::RabbitMq;
pub use s3::S3;
pub use sql_server::{Engine, SqlServer};

/// The timeout for an event that a test expects to occur.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Returns an unused loopback port. The port is below the ephemeral range, so no outgoing
/// connection takes it while a server restarts.
pub fn find_free_port() -> u16 {
    static NEXT_PORT: LazyLock<AtomicU16> =
        LazyLock::new(|| rand::random_range(12_000..30_000).into());
    loop {
        let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}

/// Blocks until `condition` returns true. Panics with `description` after `WAIT_TIMEOUT`.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let timeout = WAIT_TIMEOUT;
    let deadline = Instant::now() + timeout;
    while !condition() {
        assert!(
            Instant::now() < deadline,
            "timed out after {timeout:?} waiting until {description}"
        );
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Returns true if the loopback `port` accepts a connection.
fn is_listening(port: u16) -> bool {
    TcpStream::connect(("127.0.0.1", port)).is_ok()
}
