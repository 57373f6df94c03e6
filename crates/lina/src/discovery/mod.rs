//! Discovers and changes rings in etcd. `docs/rings.md` describes the keys and the change protocol.

mod cache;
mod change;
mod coordinator;
mod drain;
mod edit;
mod entries;
pub(crate) mod etcd;
mod lease;
mod membership;
mod poller;
mod registrar;

pub(crate) use change::create_ring_change;
pub use change::{RingChange, RingChangeResult};
pub(crate) use poller::Discovery;
pub(crate) use registrar::register_node;
