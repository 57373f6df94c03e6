//! A durable log of opaque records with one cursor.
//!
//! A [`Spool`] is a directory of slots. Each [`Slot`] is one log, owned by the process that holds
//! its OS lock. The owner appends records at the end of the log and *settles* them at the start:
//! it stores what happened to them and advances the cursor. A *run* lasts from claiming a slot
//! until the slot is closed or its owner exits. `docs/spool-format.md` specifies the files.
//!
//! The crate starts no thread and reads no clock, and all I/O goes through [`fs::Fs`]. A simulation
//! can therefore replay any sequence of operations deterministically.
//!
//! Invariants:
//! - Records have consecutive sequence numbers from 0. A missing record is counted as damaged.
//! - Every record below the cursor is counted once: as forwarded, parked, damaged or dropped.
//! - A page that contains acknowledged [`Durability::Disk`] data is not written again until the
//!   cursor has passed its whole segment and that cursor is synced.
//! - Nothing is written after a failed sync.

mod barrier;
mod checkpoint;
mod chunk_pool;
mod error;
mod frame;
pub mod fs;
mod inspect;
mod parked;
mod reader;
mod scanner;
mod segment;
mod settings;
mod slot;
mod spool;

pub use error::{Error, Result};
pub use inspect::{RecordCounts, SlotView};
pub use parked::ParkedRecord;
pub use reader::{ReadLimits, ReadResult};
pub use settings::{Durability, Settings, WhenFull};
pub use slot::{Disposition, Slot};
pub use spool::Spool;

/// The sequence number of a record within its slot.
pub type Seq = u64;

/// The version of the file format that this release writes.
pub const FORMAT_VERSION: u32 = 1;

/// The maximum length of a record: a 64 MiB message body plus 1 MiB for its metadata.
pub const MAX_RECORD_BYTES: usize = 65 << 20;

/// The unit in which disks and page caches write.
const PAGE_BYTES: u64 = 4096;
