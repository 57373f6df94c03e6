//! Stores discovery state in the data directory, so that it survives a restart or an etcd outage.

use std::io;
use std::path::{Path, PathBuf};

use lina_core::{Destination, Error, ErrorKind, Result};
use lina_spool::fs::{self, Access, Fs, Lock, OsFs};

use super::entries::{self, QueueRecord};
use crate::storage::convert_spool_error;
use crate::topology::{ClusterState, hash_str};

const CLUSTER_STATE_FILE: &str = "last-known";

/// The cache directory of one target. All methods block on disk I/O.
///
/// The directory contains:
/// - The last valid [`ClusterState`].
/// - A marker file for each queue that was used while etcd was unreachable.
/// - A subdirectory for each [`InstanceSlot`].
#[derive(Clone)]
pub(super) struct DiscoveryCache {
    directory: PathBuf,
}

/// A locked directory, whose path identifies one running process in etcd.
pub(super) struct InstanceSlot {
    pub(super) path: PathBuf,
    _lock: Lock,
}

impl DiscoveryCache {
    pub(super) fn new(data_directory: &Path, target: &str) -> Self {
        Self { directory: data_directory.join("rings").join(format!("{:016x}", hash_str(target))) }
    }

    pub(super) fn load_cluster_state(&self) -> Result<Option<ClusterState>> {
        let path = self.directory.join(CLUSTER_STATE_FILE);
        let bytes = fs::read_file(&OsFs, &path).map_err(convert_spool_error)?;
        bytes.map(|bytes| entries::decode_value(&path.to_string_lossy(), &bytes)).transpose()
    }

    pub(super) fn store_cluster_state(&self, cluster: &ClusterState) -> Result<()> {
        let _lock = self.lock_directory().map_err(|error| self.convert_io_error(&error))?;
        if self.load_cluster_state().is_ok_and(|stored| stored.as_ref() == Some(cluster)) {
            return Ok(());
        }
        fs::replace_file(
            &OsFs,
            &self.directory,
            CLUSTER_STATE_FILE,
            &entries::encode_value(cluster),
        )
        .map_err(convert_spool_error)
    }

    /// Returns the queues that have a marker file.
    pub(super) fn list_unregistered_queues(&self) -> Result<Vec<QueueRecord>> {
        let mut queues = Vec::new();
        for entry in OsFs.list(&self.directory).map_err(|error| self.convert_io_error(&error))? {
            queues.extend(self.read_marker(&entry.name)?);
        }
        Ok(queues)
    }

    /// Returns `None` if `file_name` is not a marker file.
    fn read_marker(&self, file_name: &str) -> Result<Option<QueueRecord>> {
        for (prefixes, is_keyed) in [(KEYLESS_PREFIXES, false), (KEYED_PREFIXES, true)] {
            if let Some(escaped_name) = file_name.strip_prefix(prefixes.named) {
                return Ok(Some(QueueRecord { name: escaped_name.replace('+', "/"), is_keyed }));
            }
            if file_name.starts_with(prefixes.hashed) {
                let path = self.directory.join(file_name);
                let contents =
                    fs::read_file(&OsFs, &path).map_err(convert_spool_error)?.unwrap_or_default();
                let name = String::from_utf8(contents).unwrap_or_default();
                let queue = QueueRecord { name, is_keyed };
                // The names differ for a temporary file that remains after a crash.
                return Ok((format_marker_name(&queue) == file_name).then_some(queue));
            }
        }
        Ok(None)
    }

    pub(super) fn add_unregistered_queues(&self, queues: &[QueueRecord]) -> Result<()> {
        let stored_queues = self.list_unregistered_queues()?;
        for queue in queues.iter().filter(|queue| !stored_queues.contains(queue)) {
            let file_name = format_marker_name(queue);
            if has_portable_name(&queue.name) {
                self.create_empty_file(&file_name)
                    .map_err(|error| self.convert_io_error(&error))?;
            } else {
                let _lock = self.lock_directory().map_err(|error| self.convert_io_error(&error))?;
                fs::replace_file(&OsFs, &self.directory, &file_name, queue.name.as_bytes())
                    .map_err(convert_spool_error)?;
            }
        }
        Ok(())
    }

    pub(super) fn remove_unregistered_queues(&self, queues: &[QueueRecord]) {
        for queue in queues {
            // Another process may already have removed the file.
            let _ = OsFs.remove(&self.directory.join(format_marker_name(queue)));
        }
    }

    /// Locks a slot that no running process holds, and creates one if necessary.
    ///
    /// A process that reuses the slot of a killed process overwrites that process's record in etcd.
    /// Ring changes then do not have to wait for the record to expire.
    pub(super) fn acquire_instance_slot(&self) -> Result<InstanceSlot> {
        self.lock_or_create_slot().map_err(|error| self.convert_io_error(&error))
    }

    fn lock_or_create_slot(&self) -> io::Result<InstanceSlot> {
        let _directory_lock = self.lock_directory()?;
        for entry in OsFs.list(&self.directory)? {
            let is_directory = entry.size.is_none();
            let path = self.directory.join(entry.name);
            if is_directory && let Some(lock) = OsFs.try_lock(&path)? {
                return Ok(InstanceSlot { path, _lock: lock });
            }
        }

        let path = self.directory.join(format!("seat-{:016x}", OsFs.random()));
        OsFs.create_dir(&path)?;
        let lock = OsFs.lock(&path)?;
        Ok(InstanceSlot { path, _lock: lock })
    }

    fn create_empty_file(&self, file_name: &str) -> io::Result<()> {
        OsFs.create_dir(&self.directory)?;
        OsFs.open(&self.directory.join(file_name), Access::Create)?;
        OsFs.sync_dir(&self.directory)
    }

    fn lock_directory(&self) -> io::Result<Lock> {
        OsFs.create_dir(&self.directory)?;
        OsFs.lock(&self.directory)
    }

    fn convert_io_error(&self, error: &io::Error) -> Error {
        let message = format_args!("cannot use {}: {error}", self.directory.display());
        Error::new(ErrorKind::Storage, message)
    }
}

/// The file name prefixes of the two forms of marker file. They are a stored format.
struct MarkerPrefixes {
    /// For an empty file whose name ends with the queue name, with `/` replaced by `+`.
    named: &'static str,
    /// For a queue name that is not valid in a file name. The file name ends with a hash, and the
    /// file contains the queue name.
    hashed: &'static str,
}

const KEYLESS_PREFIXES: MarkerPrefixes =
    MarkerPrefixes { named: "untold-keyless-", hashed: "unregistered-keyless-" };
const KEYED_PREFIXES: MarkerPrefixes =
    MarkerPrefixes { named: "untold-keyed-", hashed: "unregistered-keyed-" };

fn format_marker_name(queue: &QueueRecord) -> String {
    let prefixes = if queue.is_keyed { KEYED_PREFIXES } else { KEYLESS_PREFIXES };
    if has_portable_name(&queue.name) {
        format!("{}{}", prefixes.named, queue.name.replace('/', "+"))
    } else {
        format!("{}{:016x}", prefixes.hashed, hash_str(&queue.name))
    }
}

fn has_portable_name(queue: &str) -> bool {
    queue.parse().is_ok_and(|queue: Destination| queue.has_portable_name())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const GOLDEN_DIRECTORY: &str = "rings/f3fbbc384d518cd9";
    const GOLDEN_CLUSTER_STATE: &str =
        include_str!("../../tests/golden/rings-1/cache/rings/f3fbbc384d518cd9/last-known");
    /// The paths of the empty files and directories. They are listed because git cannot store an
    /// empty directory, and cargo cannot package a file name with a colon.
    const GOLDEN_EMPTY_ENTRIES: &str =
        include_str!("../../tests/golden/rings-1/cache/empty-entries.txt");

    fn create_golden_directory() -> tempfile::TempDir {
        let data_directory = tempfile::tempdir().unwrap();
        let directory = data_directory.path().join(GOLDEN_DIRECTORY);
        std::fs::create_dir_all(&directory).unwrap();
        std::fs::write(directory.join("last-known"), GOLDEN_CLUSTER_STATE).unwrap();
        for entry in GOLDEN_EMPTY_ENTRIES.lines() {
            if entry.ends_with('/') {
                std::fs::create_dir(data_directory.path().join(entry)).unwrap();
            } else {
                std::fs::write(data_directory.path().join(entry), "").unwrap();
            }
        }
        data_directory
    }

    fn list_file_names(data_directory: &Path) -> BTreeSet<String> {
        let entries = OsFs.list(&data_directory.join(GOLDEN_DIRECTORY)).unwrap().into_iter();
        entries.filter(|entry| entry.size.is_some()).map(|entry| entry.name).collect()
    }

    fn create_record(name: &str, is_keyed: bool) -> QueueRecord {
        QueueRecord { name: name.into(), is_keyed }
    }

    #[test]
    fn unregistered_queues_keep_any_name() {
        let data_directory = tempfile::tempdir().unwrap();
        let cache = DiscoveryCache::new(data_directory.path(), "target");
        let longest_name = "é".repeat(127);
        let mut queues = Vec::new();
        for name in ["orders", "topic:a/b", "a+b", "a/b", "../x", &longest_name] {
            queues.extend([create_record(name, false), create_record(name, true)]);
        }

        cache.add_unregistered_queues(&queues).unwrap();
        let mut stored_queues = cache.list_unregistered_queues().unwrap();
        stored_queues.sort();
        queues.sort();
        assert_eq!(stored_queues, queues);

        cache.remove_unregistered_queues(&queues);
        assert_eq!(cache.list_unregistered_queues().unwrap(), []);
    }

    #[test]
    fn golden_cache_is_loaded_completely() {
        let data_directory = create_golden_directory();
        let cache = DiscoveryCache::new(data_directory.path(), "shop");
        let cluster = cache.load_cluster_state().unwrap().unwrap();
        assert!(
            cluster.migration.is_some() && cluster.layout.previous_nodes.contains_key("mail.out")
        );
        assert!(cluster.unhealthy_nodes.iter().eq(["nats://127.0.0.1:10223"]));
        assert!(cluster.keyed_queues.iter().eq(["orders"]));
        assert!(cluster.subscriptions.iter().eq(["topic:events/audit"]));

        let mut queues = cache.list_unregistered_queues().unwrap();
        queues.sort();
        let expected = [
            ("refunds", false),
            ("refunds", true),
            ("topic:news", false),
            ("topic:news/archive", false),
        ];
        assert_eq!(queues, expected.map(|(queue, is_keyed)| create_record(queue, is_keyed)));
        assert!(cache.acquire_instance_slot().unwrap().path.ends_with("seat-8d79a676217f1234"));
    }

    #[test]
    fn golden_cache_is_stored_identically() {
        let golden_data_directory = create_golden_directory();
        let new_data_directory = tempfile::tempdir().unwrap();
        let golden_cache = DiscoveryCache::new(golden_data_directory.path(), "shop");
        let new_cache = DiscoveryCache::new(new_data_directory.path(), "shop");
        new_cache
            .store_cluster_state(&golden_cache.load_cluster_state().unwrap().unwrap())
            .unwrap();
        new_cache
            .add_unregistered_queues(&golden_cache.list_unregistered_queues().unwrap())
            .unwrap();

        assert_eq!(
            list_file_names(new_data_directory.path()),
            list_file_names(golden_data_directory.path())
        );
        let path = new_data_directory.path().join(GOLDEN_DIRECTORY).join("last-known");
        assert_eq!(std::fs::read_to_string(path).unwrap(), GOLDEN_CLUSTER_STATE);
    }
}
