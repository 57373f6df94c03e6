//! Integration tests of the library's public API.
//!
//! Tests that need a server are ignored by default. `scripts/test` runs them, and selects them by
//! substrings of their names, such as `rabbitmq` or `postgres`.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod actions;
mod blobs;
mod broker_durability;
mod brokers;
mod config;
mod conformance;
mod consumer;
mod consumer_acks;
mod consumer_failures;
mod consumer_pause;
mod data_directory;
mod embedded;
mod failure_kinds;
mod forwarder;
mod golden;
mod once;
mod parked;
mod producer;
mod rabbitmq_3_queue_types;
mod rabbitmq_connections;
mod rabbitmq_delivery_limits;
mod rabbitmq_names;
mod rabbitmq_priorities;
mod rabbitmq_queues;
mod rabbitmq_takeover;
mod ring;
mod shutdown;
mod spool_limit;
mod support;
mod topics;
mod transport_wrappers;
