//! The conformance suite for Lina's broker adapters.
//!
//! The suite checks that a [`Transport`](lina::transport::Transport) fulfils the contract of
//! [`lina::transport`]. Lina's own adapters pass the same [`checks`].
//!
//! # Running the suite
//!
//! Add the crate and Tokio to the adapter's `Cargo.toml`:
//!
//! ```toml
//! [dev-dependencies]
//! lina-conformance = "0.1"
//! tokio = { version = "1", features = ["macros", "rt"] }
//! ```
//!
//! Call [`declare_tests!`] in a test file, such as `tests/conformance.rs`, and run `cargo test`:
//!
//! ```
//! use lina_conformance::Fixture;
//! # use lina::transport::Embedded as MyTransport;
//!
//! lina_conformance::declare_tests! {
//!     fixture: Fixture::new(MyTransport::in_memory()),
//! }
//! ```
//!
//! Each check is also a function, for use with another test harness:
//!
//! ```
//! use lina::transport::Embedded;
//! use lina_conformance::{Fixture, checks};
//!
//! # #[tokio::main] async fn main() {
//! let fixture = Fixture::new(Embedded::in_memory()).await;
//! checks::message_fields_survive_round_trip(fixture).await;
//! # }
//! ```
//!
//! # Capabilities
//!
//! The checks read the adapter's [`Capabilities`](lina::transport::Capabilities). If the adapter
//! does not declare a capability that a check needs, the check asserts that using the capability
//! is refused.
//!
//! # The broker
//!
//! Each check uses queues and topics with random names, so the checks can run in parallel on one
//! broker. They do not delete those queues and topics: use a disposable broker. A check fails if
//! an expected event does not occur within 120 seconds.
// Checks report failure by panicking, as tests do.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

pub mod checks;
mod fixture;
mod macros;
mod messages;
mod wait;

pub use fixture::Fixture;
