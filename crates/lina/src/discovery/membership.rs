//! Maintains this process's forwarder record in etcd, which makes ring changes wait for its pause.

use std::time::Duration;

use lina_core::Result;

use super::cache::InstanceSlot;
use super::entries::{self, FORWARDERS_DIRECTORY, ForwarderRecord};
use super::etcd::{EtcdClient, WriteOperation};
use super::lease::LeaseKeepAlive;
use crate::topology::{Migration, hash_str};

/// Ring changes wait for a process for this long after it last renewed its lease.
const MEMBERSHIP_TTL: Duration = Duration::from_secs(60);

/// The etcd key of this process's record. It stays the same when a membership expires.
pub(super) struct ForwarderIdentity {
    key: String,
    /// Holds the lock that prevents another process from using the same key.
    _slot: Option<InstanceSlot>,
}

impl ForwarderIdentity {
    /// Derives the key from `slot`. Without a slot, the key is random.
    pub(super) fn new(slot: Option<InstanceSlot>) -> Self {
        let id = match &slot {
            // The host name is included because a data directory may be copied to another machine.
            Some(slot) => hash_str(&format!("{}{}", get_host_name(), slot.path.display())),
            None => rand::random(),
        };
        Self { key: format!("{FORWARDERS_DIRECTORY}/{id:016x}"), _slot: slot }
    }
}

/// A forwarder record that has been stored in etcd, and its lease.
pub(super) struct Membership {
    key: String,
    record: ForwarderRecord,
    lease: LeaseKeepAlive,
}

impl Membership {
    pub(super) async fn register_process(
        etcd: &mut EtcdClient,
        identity: &ForwarderIdentity,
    ) -> Result<Self> {
        let name = format!("process {} on {}", std::process::id(), get_host_name());
        let membership = Self {
            key: identity.key.clone(),
            record: ForwarderRecord { name, paused_migration_id: None },
            lease: LeaseKeepAlive::grant(etcd, MEMBERSHIP_TTL).await?,
        };
        membership.write_record(etcd, &membership.record).await?;
        Ok(membership)
    }

    /// Records that this process has paused for `migration`, unless that is already recorded.
    pub(super) async fn acknowledge_pause(
        &mut self,
        etcd: &mut EtcdClient,
        migration: &Migration,
    ) -> Result<()> {
        if self.record.has_paused_for(migration) {
            return Ok(());
        }
        let record = ForwarderRecord {
            name: self.record.name.clone(),
            paused_migration_id: Some(migration.id.clone()),
        };
        self.write_record(etcd, &record).await?;
        self.record = record;
        Ok(())
    }

    pub(super) fn has_expired(&self) -> bool {
        self.lease.has_expired()
    }

    /// Deletes the record by revoking its lease.
    pub(super) async fn deregister_process(self) {
        self.lease.revoke().await;
    }

    async fn write_record(&self, etcd: &mut EtcdClient, record: &ForwarderRecord) -> Result<()> {
        let value = entries::encode_value(record);
        let put = WriteOperation::Put { key: &self.key, value: &value, lease: Some(self.lease.id) };
        etcd.write_transaction(&[], &[put]).await?;
        Ok(())
    }
}

fn get_host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
