//! Maps each queue and target to its spool in the data directory.

use std::path::Path;
use std::sync::Arc;

use lina_core::{Error, ErrorKind, Result};
use lina_spool::Spool;
use lina_spool::fs::{Entry, Fs, OsFs};
use serde::{Deserialize, Serialize};

use crate::telemetry::metrics::SpoolLabels;

const SPOOLS_DIRECTORY: &str = "spools";
/// With the hash, a directory name stays within the 255 bytes that file systems allow.
const MAX_DIRECTORY_PREFIX_LEN: usize = 200;
const UNKNOWN_TARGET: &str = "unknown: the label cannot be read";

/// Identifies a spool. It is stored as JSON in the spool's label.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct SpoolKey {
    #[serde(rename = "queue")]
    pub(crate) queue: String,
    #[serde(rename = "target")]
    pub(crate) target: String,
}

impl SpoolKey {
    pub(crate) fn to_labels(&self) -> SpoolLabels {
        [("queue", self.queue.clone()), ("target", self.target.clone())]
    }

    /// The sanitized queue name, followed by a hash. The hash distinguishes targets, and queue
    /// names that would otherwise collide on the file system.
    pub(crate) fn directory_name(&self) -> String {
        let hash =
            xxhash_rust::xxh3::xxh3_128(format!("{}\n{}", self.queue, self.target).as_bytes());
        let mut prefix = String::new();
        for character in self.queue.chars().take(MAX_DIRECTORY_PREFIX_LEN) {
            let is_safe = character.is_ascii_alphanumeric()
                || character == '-'
                || (character == '.' && !prefix.is_empty());
            prefix.push(if is_safe { character } else { '_' });
        }
        format!("{prefix}-{hash:032x}")
    }

    /// Returns the spool of this key, without creating it.
    pub(crate) fn locate_spool(&self, data_directory: &Path) -> Spool {
        Spool::new(
            Arc::new(OsFs),
            &data_directory.join(SPOOLS_DIRECTORY).join(self.directory_name()),
        )
    }

    /// Returns the spool of this key, and creates it if it does not exist.
    pub(crate) fn create_spool(&self, data_directory: &Path) -> Result<Spool> {
        let spool = self.locate_spool(data_directory);
        let label = serde_json::to_string(self).map_err(Error::invalid)?;
        spool.create(&label).map_err(convert_spool_error)?;
        Ok(spool)
    }
}

/// Returns true if a spool has ever been created in `data_directory`.
pub(crate) fn has_spools_directory(data_directory: &Path) -> bool {
    data_directory.join(SPOOLS_DIRECTORY).is_dir()
}

/// Returns every spool in `data_directory`, sorted by queue and target.
pub(crate) fn list_spools(data_directory: &Path) -> Result<Vec<(SpoolKey, Spool)>> {
    let spools_directory = data_directory.join(SPOOLS_DIRECTORY);
    let mut spools = Vec::new();
    for entry in list_directory(&spools_directory)? {
        let is_file = entry.size.is_some();
        if is_file {
            continue;
        }

        let spool = Spool::new(Arc::new(OsFs), &spools_directory.join(&entry.name));
        if let Some(key) = read_key(&spool)
            && key.directory_name() == entry.name
        {
            spools.push((key, spool));
        } else if !spool.read_slot_views().is_ok_and(|views| views.is_empty()) {
            // The label is invalid. The spool is still listed so that its messages are visible, and
            // the listing does not fail. The next send to that queue repairs the label.
            let queue = entry.name.rsplit_once('-').map_or(&*entry.name, |(prefix, _)| prefix);
            spools.push((SpoolKey { queue: queue.into(), target: UNKNOWN_TARGET.into() }, spool));
        }
    }
    spools.sort_by(|(left, _), (right, _)| {
        (&left.queue, &left.target).cmp(&(&right.queue, &right.target))
    });
    Ok(spools)
}

fn read_key(spool: &Spool) -> Option<SpoolKey> {
    let label = spool.read_label().ok().flatten()?;
    serde_json::from_str(&label).ok()
}

pub(super) fn list_directory(path: &Path) -> Result<Vec<Entry>> {
    OsFs.list(path).map_err(|error| {
        Error::new(ErrorKind::Storage, format_args!("cannot list {}: {error}", path.display()))
    })
}

/// Converts an error of the spool crate to a Lina error of the corresponding kind.
pub(crate) fn convert_spool_error(error: lina_spool::Error) -> Error {
    use lina_spool::Error::{Closed, Deleted, Full, InUse, Io, NewerFormat, SyncFailed, TooLarge};
    let kind = match error {
        Io { .. } | SyncFailed(_) | Deleted(_) => ErrorKind::Storage,
        Full { .. } => {
            let hint = "run `lina status` to see what blocks forwarding, or increase max_spool";
            return Error::new(ErrorKind::Full, format_args!("{error}; {hint}"));
        }
        TooLarge { .. } | InUse(_) => ErrorKind::Invalid,
        NewerFormat { .. } => ErrorKind::NewerFormat,
        Closed => return crate::runtime::closed_error(),
    };
    Error::new(kind, error)
}
