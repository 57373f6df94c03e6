//! Runs a migration: pauses the forwarders, drains the old owners, and switches the layout.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use lina_core::{Error, ErrorKind, Result};
use tokio::time::{Instant, sleep};

use super::drain::{self, DrainBlocker, NodeQueue};
use super::edit::{LayoutEdit, list_cleanup_edits, record_previous_nodes};
use super::entries::{
    self, EtcdSnapshot, FORWARDERS_DIRECTORY, ForwarderRecord, LAYOUT_KEY, MIGRATION_KEY,
};
use super::etcd::{EtcdClient, WriteOperation};
use super::lease::LeaseKeepAlive;
use crate::runtime::deadline_after;
use crate::topology::{ClusterState, Migration, ResolvedLayout, Topology};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// If the coordinator dies, etcd deletes its migration after this time, which aborts it.
const MIGRATION_TTL: Duration = Duration::from_secs(5);
const PAUSE_TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout for determining the outcome of a switch whose response was lost.
const SWITCH_TIMEOUT: Duration = Duration::from_secs(30);
/// The time after a switch within which every client that can reach etcd loads the new layout, and
/// its in-flight messages reach the broker.
const PROPAGATION_DELAY: Duration = Duration::from_secs(3);
const CLEANUP_DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// The maximum number of undrained queues that one error describes.
const MAX_REPORTED_BLOCKER_COUNT: usize = 5;

/// What a migration does if the pause or the drain cannot complete.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum MigrationMode {
    /// Aborts, which keeps the order of each key.
    Ordered,
    /// Logs a warning and continues.
    Forced,
    /// Aborts, and does not wait for a queue without consumers. For deleting drained nodes.
    Cleanup,
}

pub(super) struct MigrationCoordinator {
    etcd: EtcdClient,
    topology: Arc<Topology>,
    drain_timeout: Duration,
    mode: MigrationMode,
}

impl MigrationCoordinator {
    pub(super) fn new(
        etcd: EtcdClient,
        topology: Arc<Topology>,
        drain_timeout: Duration,
        mode: MigrationMode,
    ) -> Self {
        // A slow response must not abort the migration while its lease is still valid.
        Self { etcd: etcd.with_request_timeout(MIGRATION_TTL), topology, drain_timeout, mode }
    }

    /// Migrates to the layout that `edit` produces. Returns false if `edit` changes nothing.
    pub(super) async fn apply_edit(&mut self, edit: &LayoutEdit) -> Result<bool> {
        let Some((lease, mut migration)) = self.start_migration(edit).await? else {
            return Ok(false);
        };
        let result = self.run_migration(&lease, &mut migration).await;
        lease.revoke().await;
        result.map(|()| true)
    }

    /// Deletes the removed nodes and previous nodes that are empty, so that consumers stop reading
    /// them. Returns the reasons why any others remain.
    pub(super) async fn delete_drained_nodes(mut self) -> Vec<String> {
        self.mode = MigrationMode::Cleanup;
        self.drain_timeout = self.drain_timeout.min(CLEANUP_DRAIN_TIMEOUT);

        let edits = match EtcdSnapshot::read_from(&mut self.etcd).await {
            Ok(snapshot) => list_cleanup_edits(snapshot.cluster.layout),
            Err(error) => return vec![error.to_string()],
        };
        if !edits.is_empty() {
            sleep(PROPAGATION_DELAY).await;
        }

        let mut reasons = Vec::new();
        for edit in &edits {
            if let Err(error) = self.apply_edit(edit).await {
                reasons.push(error.to_string());
            }
        }
        reasons
    }

    /// Stores a migration in etcd, under a new lease. Returns `None` if `edit` changes nothing.
    async fn start_migration(
        &mut self,
        edit: &LayoutEdit,
    ) -> Result<Option<(LeaseKeepAlive, Migration)>> {
        loop {
            let snapshot = EtcdSnapshot::read_from(&mut self.etcd).await?;
            let mut next_layout = snapshot.cluster.layout.clone();
            if next_layout.rings.is_empty() {
                return Err(Error::invalid(format_args!(
                    "no node has been registered at {}",
                    self.topology.target
                )));
            }

            edit.apply_to(&mut next_layout, &self.topology.node_factory)?;
            next_layout
                .validate()
                .map_err(|error| error.context("the resulting layout would be invalid"))?;
            if next_layout == snapshot.cluster.layout {
                return Ok(None);
            }
            if snapshot.cluster.migration.is_some() {
                return Err(create_abort_error("another ring change is in progress"));
            }

            let migration =
                Migration { id: entries::generate_id(), next_layout, is_unsubscribing: false };
            let lease = LeaseKeepAlive::grant(&mut self.etcd, MIGRATION_TTL).await?;
            if self.store_migration(&migration, &lease, &snapshot).await? {
                return Ok(Some((lease, migration)));
            }
        }
    }

    /// Returns false if the layout or the migration in etcd has changed since `snapshot`.
    async fn store_migration(
        &mut self,
        migration: &Migration,
        lease: &LeaseKeepAlive,
        snapshot: &EtcdSnapshot,
    ) -> Result<bool> {
        let value = entries::encode_value(migration);
        let put = WriteOperation::Put { key: MIGRATION_KEY, value: &value, lease: Some(lease.id) };
        self.etcd.write_transaction(&snapshot.expected_revisions(), &[put]).await
    }

    async fn run_migration(
        &mut self,
        lease: &LeaseKeepAlive,
        migration: &mut Migration,
    ) -> Result<()> {
        match self.pause_and_drain(lease, migration).await {
            Ok(()) => self.switch_layout(migration).await,
            // The requested change has succeeded before a cleanup starts.
            Err(error) if self.mode == MigrationMode::Cleanup => Err(error),
            Err(error) => Err(error.context("the ring change was aborted")),
        }
    }

    async fn pause_and_drain(
        &mut self,
        lease: &LeaseKeepAlive,
        migration: &mut Migration,
    ) -> Result<()> {
        self.wait_for_pause(migration).await?;
        self.wait_for_drain(lease, migration).await
    }

    /// Waits until every registered forwarder has paused for `migration`.
    async fn wait_for_pause(&mut self, migration: &Migration) -> Result<()> {
        let deadline = deadline_after(PAUSE_TIMEOUT.min(self.drain_timeout));
        loop {
            let unpaused_names = self.list_unpaused_forwarders(migration).await?;
            if unpaused_names.is_empty() {
                return Ok(());
            }
            if Instant::now() >= deadline {
                let cause = format!(
                    "timed out waiting for {} to pause; \
                     the registration of a killed process expires within a minute",
                    unpaused_names.join(", ").escape_debug()
                );
                return self.abort_unless_forced(cause);
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// A record that cannot be decoded counts as unpaused, and is listed as its error.
    async fn list_unpaused_forwarders(&mut self, migration: &Migration) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for (key, entry) in self.etcd.list_directory(FORWARDERS_DIRECTORY).await? {
            match entries::decode_value::<ForwarderRecord>(&key, &entry.value) {
                Ok(record) if record.has_paused_for(migration) => {}
                Ok(record) => names.push(record.name),
                Err(error) => names.push(error.to_string()),
            }
        }
        Ok(names)
    }

    /// Waits until the queues that `migration` moves are empty on their old nodes.
    async fn wait_for_drain(
        &mut self,
        lease: &LeaseKeepAlive,
        migration: &mut Migration,
    ) -> Result<()> {
        let deadline = deadline_after(self.drain_timeout);
        let snapshot = self.read_snapshot_with(migration).await?;
        record_previous_nodes(
            &snapshot.cluster.layout,
            &snapshot.queues,
            &mut migration.next_layout,
        );
        let cluster = ClusterState { migration: None, ..snapshot.cluster.clone() };
        let layout = ResolvedLayout::new(cluster, &self.topology.node_factory)?;
        let node_queues = drain::list_node_queues(&snapshot, &layout, &migration.next_layout)?;

        let mut was_empty = false;
        loop {
            let blockers = drain::list_blockers(&node_queues).await;
            // Two consecutive polls must find the queues empty, because the broker may still be
            // requeueing the messages of a consumer that has just disconnected.
            if was_empty && blockers.is_empty() {
                return Ok(());
            }
            was_empty = blockers.is_empty();

            let status = DrainStatus::from_blockers(&blockers);
            if !blockers.is_empty()
                && (status.should_stop_waiting(self.mode, migration) || Instant::now() >= deadline)
            {
                return self.abort_unless_forced(describe_blockers(&blockers));
            }

            let snapshot = self.read_snapshot_with(migration).await?;
            let should_unsubscribe = status.should_unsubscribe(migration);
            if migration.is_unsubscribing != should_unsubscribe {
                migration.is_unsubscribing = should_unsubscribe;
                self.store_migration(migration, lease, &snapshot).await?;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Stores the new layout and deletes the migration, in one transaction.
    ///
    /// etcd may commit a transaction whose response is lost. After a failed write, the outcome is
    /// therefore determined by reading the state again.
    async fn switch_layout(&mut self, migration: &mut Migration) -> Result<()> {
        let mut snapshot = self.read_snapshot_with(migration).await?;
        record_previous_nodes(
            &snapshot.cluster.layout,
            &snapshot.queues,
            &mut migration.next_layout,
        );
        let value = entries::encode_value(&migration.next_layout);
        let operations = [
            WriteOperation::Put { key: LAYOUT_KEY, value: &value, lease: None },
            WriteOperation::Delete { key: MIGRATION_KEY },
        ];

        let deadline = deadline_after(SWITCH_TIMEOUT);
        loop {
            let expected_revisions = snapshot.expected_revisions();
            if let Ok(true) = self.etcd.write_transaction(&expected_revisions, &operations).await {
                return Ok(());
            }

            let latest = self.read_snapshot_with_retry(deadline).await?;
            let is_pending = latest.has_migration(migration);
            if !is_pending
                && latest
                    .cluster
                    .layout
                    .has_applied(&snapshot.cluster.layout, &migration.next_layout)
            {
                return Ok(());
            }
            if !is_pending || latest.layout_revision != snapshot.layout_revision {
                return Err(create_abort_error(
                    "the ring change was aborted: \
                     its lease expired or the layout changed before the switch",
                ));
            }
            if Instant::now() >= deadline {
                return Err(create_unknown_outcome_error("etcd did not confirm the write"));
            }

            snapshot = latest;
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn read_snapshot_with_retry(&mut self, deadline: Instant) -> Result<EtcdSnapshot> {
        loop {
            match EtcdSnapshot::read_from(&mut self.etcd).await {
                Ok(snapshot) => return Ok(snapshot),
                Err(error) if Instant::now() >= deadline => {
                    return Err(create_unknown_outcome_error(error));
                }
                Err(_) => sleep(POLL_INTERVAL).await,
            }
        }
    }

    /// Reads the state in etcd. Fails if it no longer contains `migration`.
    async fn read_snapshot_with(&mut self, migration: &Migration) -> Result<EtcdSnapshot> {
        let snapshot = EtcdSnapshot::read_from(&mut self.etcd).await?;
        if !snapshot.has_migration(migration) {
            return Err(create_abort_error(format_args!(
                "the etcd lease of ring change {} was not renewed within {MIGRATION_TTL:?}",
                migration.id
            )));
        }
        Ok(snapshot)
    }

    fn abort_unless_forced(&self, cause: impl Display) -> Result<()> {
        if self.mode != MigrationMode::Forced {
            return Err(create_abort_error(cause));
        }
        tracing::warn!("forcing the change: {cause}");
        Ok(())
    }
}

/// Which kinds of blocker one poll of the old nodes has found.
#[derive(Default)]
struct DrainStatus {
    /// A queue could not be inspected.
    has_unknown: bool,
    /// A queue was inspected, and has messages or consumers.
    has_known: bool,
    has_messages: bool,
    has_messages_without_consumer: bool,
}

impl DrainStatus {
    fn from_blockers(blockers: &[(NodeQueue, DrainBlocker)]) -> Self {
        let mut status = Self::default();
        for (_, blocker) in blockers {
            match blocker {
                DrainBlocker::Unknown(_) => status.has_unknown = true,
                DrainBlocker::Consumers(_) => status.has_known = true,
                DrainBlocker::Messages { has_consumer, .. } => {
                    status.has_known = true;
                    status.has_messages = true;
                    status.has_messages_without_consumer |= !has_consumer;
                }
            }
        }
        status
    }

    /// Returns true if waiting until the drain timeout would not help.
    fn should_stop_waiting(&self, mode: MigrationMode, migration: &Migration) -> bool {
        match mode {
            MigrationMode::Ordered => self.has_unknown,
            // A forced migration still waits for the nodes that it can inspect.
            MigrationMode::Forced => !self.has_known,
            MigrationMode::Cleanup => {
                self.has_unknown
                    || (self.has_messages_without_consumer && !migration.is_unsubscribing)
            }
        }
    }

    /// Consumers unsubscribe when only their own unacked messages could remain. They subscribe
    /// again if messages then appear in a queue without consumers.
    fn should_unsubscribe(&self, migration: &Migration) -> bool {
        if migration.is_unsubscribing {
            !self.has_messages_without_consumer
        } else {
            self.has_known && !self.has_messages
        }
    }
}

fn describe_blockers(blockers: &[(NodeQueue, DrainBlocker)]) -> String {
    let descriptions: Vec<_> = blockers
        .iter()
        .take(MAX_REPORTED_BLOCKER_COUNT)
        .map(|(node_queue, blocker)| node_queue.describe_blocker(blocker))
        .collect();
    descriptions.join("; ")
}

fn create_abort_error(cause: impl Display) -> Error {
    Error::new(ErrorKind::Timeout, cause)
}

fn create_unknown_outcome_error(cause: impl Display) -> Error {
    let message = format_args!(
        "it is unknown whether the rings have changed; run `lina ring show` to check: {cause}"
    );
    Error::new(ErrorKind::Unreachable, message)
}
