//! Reliable messaging for services, on the broker they already run.
//!
//! [`Producer::send`] appends a message to the *spool*, a log on the local disk, and returns. A
//! background task, the *forwarder*, publishes spooled messages to the broker in order, and retries
//! during an outage. A [`Consumer`] acknowledges a message only after its handler has succeeded.
//!
//! ```
//! use std::time::Duration;
//! use lina::{Lina, Message};
//!
//! # #[tokio::main] async fn main() -> lina::Result<()> {
//! # let directory = tempfile::tempdir().unwrap();
//! // Without a broker URL, Lina uses an embedded queue in the data directory.
//! let lina = Lina::builder().data(&directory).open().await?;
//!
//! let orders = lina.producer("orders").await?;
//! orders.send(Message::json(&["Middlemarch"])?.with_key("customer-7")).await?;
//!
//! lina.consumer("orders")
//!     .until_idle(Duration::from_millis(200))
//!     .run(async |message| {
//!         let titles: Vec<String> = message.parse_json()?;
//!         println!("shipping {titles:?}");
//!         Ok(())
//!     })
//!     .await?;
//!
//! let backlogs = lina.shutdown(Duration::from_secs(10)).await;
//! assert!(backlogs.is_empty());
//! # Ok(()) }
//! ```

pub mod actions;
pub mod admin;
mod blob;
pub mod blocking;
mod bridge;
mod builder;
mod client;
pub mod config;
mod consumer;
mod context;
#[cfg(feature = "etcd")]
mod discovery;
mod forwarding;
mod node;
#[cfg(feature = "once")]
pub mod once;
mod pattern;
mod producer;
mod retry;
mod runtime;
mod storage;
mod telemetry;
#[cfg(feature = "embedded")]
pub mod testing;
mod topology;

pub use actions::Action;
pub use builder::Builder;
pub use client::Lina;
pub use config::sending::{Durability, WhenFull};
pub use consumer::{
    Consumer, Deliveries, Failure, FailureKind, Middleware, Next, Received, handler,
};
pub use forwarding::Backlog;
pub use lina_core::transport::{Order, QueueInfo};
pub use lina_core::{Error, ErrorKind, Id, Message, Result, Value};
pub use producer::{Producer, Receipt};

// Types of other crates that appear in public signatures.
pub use anyhow;
pub use bytes::Bytes;
pub use bytestring::ByteString;
pub use futures_util::Stream;
#[cfg(feature = "once")]
pub use sqlx;
pub use tracing::Span;

/// The traits and types for implementing a broker adapter. See [`Builder::adapter`] and
/// [`Builder::transport`].
pub mod transport {
    #[cfg(feature = "embedded")]
    pub use lina_brokers::embedded::Embedded;
    pub use lina_brokers::{Broker, from_url};
    pub use lina_core::Destination;
    pub use lina_core::transport::*;
}
