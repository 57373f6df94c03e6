//! The spools in the data directory.

mod directory;
mod overflow;
mod queue_spool;

pub(crate) use directory::{SpoolKey, convert_spool_error, has_spools_directory, list_spools};
pub(crate) use overflow::{OverflowDirectory, OverflowSpool};
pub(crate) use queue_spool::{QueueSpool, visit_slot};
pub use queue_spool::{SpoolEntry, SpoolStatus};
