//! A slot's durability and size settings, and the segment sizes derived from them.

use crate::{MAX_RECORD_BYTES, PAGE_BYTES};

/// The kind of failure that an acknowledged record survives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Durability {
    /// Power loss. A record is acknowledged by the commit that syncs it.
    #[default]
    Disk,
    /// A process crash. A record is acknowledged as soon as it is in the page cache.
    Process,
}

/// The policy for new records when the spool has reached its size limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WhenFull {
    /// New records are rejected until space is freed.
    #[default]
    Reject,
    /// The slot's oldest segment is removed, and its records are counted as dropped.
    DropOldest,
}

/// The settings for writing a slot. They are not stored, so they can differ between runs.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The kind of failure that an acknowledged record survives.
    pub durability: Durability,
    /// The size limit: the maximum total size in bytes of the files of all slots.
    pub max_bytes: u64,
    /// The policy for new records at the size limit.
    pub when_full: WhenFull,
}

impl Default for Settings {
    fn default() -> Self {
        Self { durability: Durability::Disk, max_bytes: 1 << 30, when_full: WhenFull::Reject }
    }
}

impl Settings {
    /// The smallest size limit that leaves space for records in addition to the metadata files.
    pub const MIN_SIZE_LIMIT: u64 = 64 << 10;

    /// Space is freed one segment at a time, so a segment is a small fraction of the size limit.
    pub(crate) fn max_segment_bytes(&self) -> u64 {
        (self.max_bytes / 16 / PAGE_BYTES * PAGE_BYTES).clamp(PAGE_BYTES, 8 << 20)
    }

    pub(crate) fn min_segment_bytes(&self) -> u64 {
        self.max_segment_bytes().min(64 << 10)
    }

    pub(crate) fn max_record_bytes(&self) -> usize {
        self.max_bytes.saturating_sub(4 * PAGE_BYTES).min(MAX_RECORD_BYTES as u64) as usize
    }
}
