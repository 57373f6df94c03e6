//! Types for administration: inspecting spools and queues, replaying dead letters, changing rings.
//!
//! The operations are methods of [`Lina`](crate::Lina): [`spools`](crate::Lina::spools),
//! [`drain`](crate::Lina::drain), [`peek`](crate::Lina::peek),
//! [`dead_letters`](crate::Lina::dead_letters), [`rings`](crate::Lina::rings), `change_rings` (with
//! the feature `etcd`) and [`prune_blobs`](crate::Lina::prune_blobs).

mod browser;
pub(crate) mod dead_letters;
pub(crate) mod drain;
mod lock_wait;
mod parked;
pub(crate) mod peek;
pub(crate) mod queues;
pub(crate) mod rings;
pub(crate) mod spool;

pub use crate::blob::Pruned;
pub use crate::consumer::DeadLetter;
#[cfg(feature = "etcd")]
pub use crate::discovery::{RingChange, RingChangeResult};
pub use crate::storage::{SpoolEntry, SpoolStatus};
pub use crate::topology::{Placement, Role};
pub use dead_letters::Decision;
pub use drain::Drain;
pub use queues::NodeInfo;
pub use rings::{Ring, RingNode, Rings};
pub use spool::SpoolHandle;
