//! End-to-end tests of the `lina` command.
//!
//! Tests that need a server or a small file system are ignored by default. `scripts/test` runs them.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod across;
mod agent;
mod bad_input;
mod bench;
mod config;
mod dead;
mod fallback;
mod full_disk;
mod golden;
mod job_control;
mod jsonl;
mod kill;
mod ownership;
mod pipes;
mod rings;
mod send_all;
mod send_receive;
mod sink;
mod spool;
mod support;
mod work;
mod work_stop;
