//! The keys and values that Lina stores below its etcd prefix. They are a stored format.

use std::collections::{BTreeMap, BTreeSet};

use lina_core::{Destination, Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::etcd::{ABSENT_REVISION, Entry, EtcdClient, WriteOperation};
use crate::topology::{ClusterState, Layout, Migration, QueueUsage};

const FORMAT_VERSION: u32 = 1;

/// The keys that every client reads, in one request and therefore at one revision.
const STATE_DIRECTORY: &str = "state";
pub(super) const LAYOUT_KEY: &str = "state/layout";
pub(super) const MIGRATION_KEY: &str = "state/change";
/// Contains one [`ForwarderRecord`] for each process that sends.
pub(super) const FORWARDERS_DIRECTORY: &str = "forwarders";
const KEYED_VALUE: &[u8] = b"keyed";
const KEYLESS_VALUE: &[u8] = b"keyless";

/// Returns a key whose value is the name of a healthy node.
pub(super) fn format_health_key(id: &str) -> String {
    format!("{STATE_DIRECTORY}/alive/{id}")
}

pub(super) fn generate_id() -> String {
    format!("{:016x}", rand::random::<u64>())
}

/// A queue that is in use, and that ring changes must therefore drain.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct QueueRecord {
    pub(super) name: String,
    /// Whether a keyed message has been sent to the queue.
    pub(super) is_keyed: bool,
}

impl QueueRecord {
    pub(super) fn from_usage(name: &str, usage: QueueUsage) -> Self {
        Self { name: name.into(), is_keyed: usage == QueueUsage::SendingKeys }
    }

    /// A keyless record is written only if the key is absent, so a keyed queue stays keyed.
    pub(super) async fn write_to(&self, etcd: &mut EtcdClient) -> Result<()> {
        let key = &format!("{STATE_DIRECTORY}/queues/{}", self.name);
        if self.is_keyed {
            let put = WriteOperation::Put { key, value: KEYED_VALUE, lease: None };
            etcd.write_transaction(&[], &[put]).await?;
        } else {
            let put = WriteOperation::Put { key, value: KEYLESS_VALUE, lease: None };
            etcd.write_transaction(&[(key, ABSENT_REVISION)], &[put]).await?;
        }
        Ok(())
    }
}

/// A process that sends, and that must therefore pause for each migration.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub(super) struct ForwarderRecord {
    /// Identifies the process in error messages.
    #[serde(rename = "name")]
    pub(super) name: String,
    /// The latest migration for which the process has paused.
    #[serde(rename = "paused")]
    pub(super) paused_migration_id: Option<String>,
}

impl ForwarderRecord {
    pub(super) fn has_paused_for(&self, migration: &Migration) -> bool {
        self.paused_migration_id.as_ref() == Some(&migration.id)
    }
}

/// Encodes `value` as a JSON object with an additional field `format`.
pub(super) fn encode_value(value: &impl Serialize) -> Vec<u8> {
    let mut object = serde_json::to_value(value).unwrap_or_default();
    object["format"] = FORMAT_VERSION.into();
    object.to_string().into_bytes()
}

/// Decodes the output of [`encode_value`]. `key` is used only in errors.
pub(super) fn decode_value<T: DeserializeOwned>(key: &str, bytes: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        #[serde(rename = "format")]
        format: u32,
    }

    // The parser's message is omitted because it can quote the value, which may contain a password.
    let convert_error = |error: serde_json::Error| {
        Error::invalid(format_args!(
            "the entry {key} is malformed at line {}, column {}",
            error.line(),
            error.column()
        ))
    };
    let Versioned { format } = serde_json::from_slice(bytes).map_err(convert_error)?;
    if format > FORMAT_VERSION {
        return Err(Error::new(
            ErrorKind::NewerFormat,
            format_args!(
                "the entry {key} has format {format}, which requires a later release of Lina"
            ),
        ));
    }
    serde_json::from_slice(bytes).map_err(convert_error)
}

/// The contents of [`STATE_DIRECTORY`] at one revision.
pub(super) struct EtcdSnapshot {
    /// Its layout is empty if etcd has none.
    pub(super) cluster: ClusterState,
    /// The names of all registered queues.
    pub(super) queues: BTreeSet<String>,
    /// Keys that this release does not recognise, and ignores.
    pub(super) unknown_keys: Vec<String>,
    pub(super) layout_revision: i64,
    migration_revision: i64,
}

impl EtcdSnapshot {
    pub(super) async fn read_from(etcd: &mut EtcdClient) -> Result<Self> {
        let entries = etcd.list_directory(STATE_DIRECTORY).await?;
        Self::from_entries(entries).map_err(|error| error.context(etcd.address()))
    }

    /// The keys of `entries` are relative to [`STATE_DIRECTORY`].
    fn from_entries(mut entries: BTreeMap<String, Entry>) -> Result<Self> {
        let mut snapshot = Self {
            cluster: ClusterState::default(),
            queues: BTreeSet::new(),
            unknown_keys: Vec::new(),
            layout_revision: ABSENT_REVISION,
            migration_revision: ABSENT_REVISION,
        };
        let cluster = &mut snapshot.cluster;
        if let Some(entry) = entries.remove("layout") {
            cluster.layout = decode_value::<Layout>(LAYOUT_KEY, &entry.value)?;
            snapshot.layout_revision = entry.revision;
        }
        if let Some(entry) = entries.remove("change") {
            cluster.migration = Some(decode_value(MIGRATION_KEY, &entry.value)?);
            snapshot.migration_revision = entry.revision;
        }

        // A node is unhealthy unless the loop finds a health key for it.
        cluster.unhealthy_nodes =
            cluster.layout.iter_nodes().map(|(_, node)| node.name.clone()).collect();
        for (key, Entry { value, .. }) in entries {
            match key.split_once('/') {
                Some(("alive", _)) => {
                    cluster.unhealthy_nodes.remove(&*String::from_utf8_lossy(&value));
                }
                Some(("queues", queue)) if let Ok(destination) = queue.parse::<Destination>() => {
                    snapshot.queues.insert(queue.to_owned());
                    if destination.topic().is_some() {
                        cluster.subscriptions.insert(queue.to_owned());
                    }
                    if value != KEYLESS_VALUE {
                        cluster.keyed_queues.insert(queue.to_owned());
                    }
                }
                _ => snapshot.unknown_keys.push(format!("{STATE_DIRECTORY}/{key}")),
            }
        }
        Ok(snapshot)
    }

    pub(super) fn has_layout(&self) -> bool {
        self.layout_revision != ABSENT_REVISION
    }

    pub(super) fn has_migration(&self, migration: &Migration) -> bool {
        self.cluster.migration.as_ref().is_some_and(|stored| stored.id == migration.id)
    }

    /// Returns the conditions that make a transaction fail if the layout or the migration has
    /// changed since this snapshot.
    pub(super) fn expected_revisions(&self) -> [(&'static str, i64); 2] {
        [(LAYOUT_KEY, self.layout_revision), (MIGRATION_KEY, self.migration_revision)]
    }

    /// Stores `layout`, unless the layout or the migration has changed since this snapshot. The
    /// caller must read a new snapshot to determine whether it was stored.
    pub(super) async fn try_replace_layout(
        &self,
        etcd: &mut EtcdClient,
        layout: &Layout,
    ) -> Result<()> {
        let put =
            WriteOperation::Put { key: LAYOUT_KEY, value: &encode_value(layout), lease: None };
        etcd.write_transaction(&self.expected_revisions(), &[put]).await?;
        Ok(())
    }

    /// Writes the queues and the layout back to an etcd that has lost its data. An existing layout
    /// is not overwritten.
    pub(super) async fn restore_to(&self, etcd: &mut EtcdClient) -> Result<()> {
        for name in &self.queues {
            let is_keyed = self.cluster.keyed_queues.contains(name);
            QueueRecord { name: name.clone(), is_keyed }.write_to(etcd).await?;
        }

        let value = encode_value(&self.cluster.layout);
        let put = WriteOperation::Put { key: LAYOUT_KEY, value: &value, lease: None };
        etcd.write_transaction(&[(LAYOUT_KEY, ABSENT_REVISION)], &[put]).await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::Role;

    /// Each line has a key below the prefix, a space and the value.
    const GOLDEN_ENTRIES: &str = include_str!("../../tests/golden/rings-1/etcd.txt");

    fn list_entries(directory: &str) -> BTreeMap<String, Entry> {
        let parse_line = |line: &str| {
            let (key, value) = line.strip_prefix(directory)?.strip_prefix('/')?.split_once(' ')?;
            Some((key.to_owned(), Entry { value: value.into(), revision: 1 }))
        };
        GOLDEN_ENTRIES.lines().filter_map(parse_line).collect()
    }

    fn assert_golden_entry(key: &str, value: &[u8]) {
        let line = format!("{key} {}", String::from_utf8_lossy(value));
        assert!(GOLDEN_ENTRIES.lines().any(|golden_line| golden_line == line), "{line}");
    }

    #[test]
    fn golden_state_is_parsed_completely() {
        let snapshot = EtcdSnapshot::from_entries(list_entries(STATE_DIRECTORY)).unwrap();
        let ClusterState { layout, migration, unhealthy_nodes, keyed_queues, subscriptions } =
            &snapshot.cluster;
        let get_roles = |layout: &Layout| -> Vec<Role> {
            layout.rings["default"].nodes.iter().map(|node| node.role).collect()
        };

        layout.validate().unwrap();
        assert_eq!(get_roles(layout), [Role::Owner, Role::Owner, Role::Removed, Role::Joined]);
        assert_eq!(layout.get_ring_name("mail.out"), "mail");
        assert_eq!(
            layout.get_source_names("mail.out").len(),
            3,
            "one current and two previous nodes"
        );
        assert_eq!(get_roles(&migration.as_ref().unwrap().next_layout)[3], Role::Owner);
        assert!(unhealthy_nodes.iter().eq(["nats://127.0.0.1:10223"]));
        assert!(keyed_queues.iter().eq(["orders"]));
        assert!(subscriptions.iter().eq(["topic:events/audit"]));
        assert!(snapshot.queues.iter().eq(["logs", "mail.out", "orders", "topic:events/audit"]));
        assert_eq!(snapshot.unknown_keys, Vec::<String>::new());
    }

    #[test]
    fn golden_entries_are_encoded_identically() {
        let cluster = EtcdSnapshot::from_entries(list_entries(STATE_DIRECTORY)).unwrap().cluster;
        let migration = cluster.migration.as_ref().unwrap();
        let (id, entry) = list_entries(FORWARDERS_DIRECTORY).pop_first().unwrap();
        let record: ForwarderRecord = decode_value(&id, &entry.value).unwrap();
        assert_eq!(record.paused_migration_id.as_ref(), Some(&migration.id));

        assert_golden_entry(LAYOUT_KEY, &encode_value(&cluster.layout));
        assert_golden_entry(MIGRATION_KEY, &encode_value(migration));
        assert_golden_entry(&format!("{FORWARDERS_DIRECTORY}/{id}"), &encode_value(&record));
        assert_golden_entry(&format_health_key("51d29915dfbac3de"), b"nats://127.0.0.1:10221");
        assert_golden_entry("state/queues/orders", KEYED_VALUE);
        assert_golden_entry("state/queues/logs", KEYLESS_VALUE);
    }
}
