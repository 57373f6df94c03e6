//! Statically configured rings of in-memory brokers. The CLI tests cover rings of real servers.

mod reading;
mod sending;
mod settings;
