//! The messages that were running when a process crashed, which are called suspects.

use std::collections::HashMap;

use lina_core::Message;
use xxhash_rust::xxh3::xxh3_64;

/// A suspect is dead-lettered after this many crashes in which it was the only running message.
pub(crate) const MAX_CRASH_COUNT: u64 = 3;
/// This bit is clear in every fingerprint. The in-flight journal sets it for a running suspect.
pub(crate) const SUSPECT_FLAG: u64 = 1;
/// The in-flight journal uses 0 for an empty entry.
const MIN_FINGERPRINT: u64 = 2;

/// Returns a hash of the id, or of the body if `message` has no id. It is stored on disk.
pub(super) fn compute_fingerprint(message: &Message) -> u64 {
    let hash = match message.id() {
        Some(id) => id.with_text(|text| xxh3_64(text.as_bytes())),
        None => xxh3_64(message.body()),
    };
    (hash & !SUSPECT_FLAG).max(MIN_FINGERPRINT)
}

/// For the fingerprint of each suspect, the number of crashes in which it ran by itself.
pub(crate) struct CrashCounts(HashMap<u64, u64>);

impl CrashCounts {
    pub(crate) fn new(counts_by_fingerprint: HashMap<u64, u64>) -> Self {
        Self(counts_by_fingerprint)
    }

    /// Returns `None` if the message is not a suspect.
    pub(super) fn get(&self, fingerprint: u64) -> Option<u64> {
        if self.0.is_empty() { None } else { self.0.get(&fingerprint).copied() }
    }

    pub(super) fn remove(&mut self, fingerprint: u64) {
        self.0.remove(&fingerprint);
    }
}
