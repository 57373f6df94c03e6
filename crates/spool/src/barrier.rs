//! Barriers, which preserve record order when a restarted process writes to a different slot.
//!
//! A run is the period in which one process has a slot open.
//! If a run starts while an earlier run has unsettled records in another slot, the new run stores
//! a barrier. Its records are not read until the other slot's cursor has passed the earlier
//! records. A barrier refers only to records that are older than it, so barriers form no cycle.

use std::path::Path;

use crate::checkpoint::Checkpoint;
use crate::fs::{self, Fs};
use crate::spool::is_slot_name;
use crate::{Result, Seq};

const FILE_NAME: &str = "after";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Barrier {
    /// The first record of this slot that the barrier blocks.
    pub(crate) first_blocked_seq: Seq,
    /// The name of the slot that contains the earlier records.
    pub(crate) other_slot: String,
    /// The value that the cursor of `other_slot` must reach.
    pub(crate) required_cursor: Seq,
}

impl Barrier {
    /// Reads the checkpoint of `other_slot`. Returns true if the barrier no longer blocks.
    pub(crate) fn is_satisfied(&self, fs: &dyn Fs, spool_directory: &Path) -> Result<bool> {
        let other = Checkpoint::read(fs, &spool_directory.join(&self.other_slot))?;
        Ok(other.is_none_or(|other| other.cursor >= self.required_cursor.min(other.accepted_end)))
    }

    fn parse_line(line: &str) -> Option<Self> {
        let mut fields = line.split(' ');
        Some(Self {
            first_blocked_seq: fields.next()?.parse().ok()?,
            other_slot: fields.next().filter(|name| is_slot_name(name))?.to_owned(),
            required_cursor: fields.next()?.parse().ok()?,
        })
    }

    fn format_line(&self) -> String {
        format!("{} {} {}\n", self.first_blocked_seq, self.other_slot, self.required_cursor)
    }
}

/// Returns the stored barriers of a slot. Malformed lines are ignored.
pub(crate) fn read_file(fs: &dyn Fs, slot_directory: &Path) -> Result<Vec<Barrier>> {
    let contents = fs::read_file(fs, &slot_directory.join(FILE_NAME))?.unwrap_or_default();
    Ok(String::from_utf8_lossy(&contents).lines().filter_map(Barrier::parse_line).collect())
}

/// Replaces the stored barriers of a slot durably.
pub(crate) fn write_file(fs: &dyn Fs, slot_directory: &Path, barriers: &[Barrier]) -> Result<()> {
    let contents: String = barriers.iter().map(Barrier::format_line).collect();
    fs::replace_file(fs, slot_directory, FILE_NAME, contents.as_bytes())
}
