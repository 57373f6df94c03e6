//! Polls etcd for the layout, and registers this process and its queues there.

use std::collections::BTreeMap;
use std::time::Duration;

use lina_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::cache::DiscoveryCache;
use super::entries::{EtcdSnapshot, QueueRecord};
use super::etcd::EtcdClient;
use super::membership::{ForwarderIdentity, Membership};
use crate::context::{Context, OwnedContext};
use crate::retry::LogDeduplicator;
use crate::runtime::deadline_after;
use crate::topology::{ClusterState, QueueUsage, RegistrationStatus, ResolvedLayout};

const POLL_INTERVAL: Duration = Duration::from_millis(400);
const MIGRATION_POLL_INTERVAL: Duration = Duration::from_millis(50);
const DEREGISTRATION_TIMEOUT: Duration = Duration::from_secs(3);

type UsageByQueue = BTreeMap<String, QueueUsage>;

/// The etcd client and the poller task of one [`Lina`](crate::Lina).
pub(crate) struct Discovery {
    etcd: EtcdClient,
    poller_task: Mutex<Option<JoinHandle<()>>>,
}

impl Discovery {
    /// Spawns the poller. It does no network I/O until the layout is first needed.
    pub(crate) fn start(context: &Context, etcd: EtcdClient) -> Self {
        let poller = LayoutPoller::new(context, etcd.clone());
        let poller_task = context.runtime.tokio_handle().spawn(poller.run());
        Self { etcd, poller_task: Mutex::new(Some(poller_task)) }
    }

    /// Returns a client for the etcd that stores the rings of `context`.
    pub(super) fn get_etcd_client(context: &OwnedContext) -> Result<EtcdClient> {
        let Some(discovery) = context.find_service::<Self>() else {
            return Err(Error::invalid(
                "this operation requires rings in etcd: set the broker to etcd://HOST:PORT/PREFIX",
            ));
        };
        Ok(discovery.etcd.clone())
    }

    /// Waits up to [`DEREGISTRATION_TIMEOUT`] for the poller to delete this process's record from
    /// etcd. `context` must already be stopped.
    pub(crate) async fn wait_for_deregistration(&self, context: &Context) {
        let Some(poller_task) = self.poller_task.lock().take() else { return };
        context.runtime.timeout_at(deadline_after(DEREGISTRATION_TIMEOUT), poller_task).await;
    }
}

struct LayoutPoller {
    context: Context,
    etcd: EtcdClient,
    /// `None` without a data directory.
    cache: Option<DiscoveryCache>,
    /// The etcd revision at which the layout was last loaded.
    loaded_revision: Option<i64>,
    /// The usage that this process has written to etcd.
    registered_usage: UsageByQueue,
    /// `None` until this process first sends.
    identity: Option<ForwarderIdentity>,
    membership: Option<Membership>,
    log_deduplicator: LogDeduplicator,
    unknown_keys: Vec<String>,
}

impl LayoutPoller {
    fn new(context: &Context, etcd: EtcdClient) -> Self {
        let target = &context.topology.target;
        Self {
            context: context.clone(),
            etcd,
            cache: context
                .data_directory
                .as_ref()
                .map(|directory| DiscoveryCache::new(directory, target)),
            loaded_revision: None,
            registered_usage: BTreeMap::new(),
            identity: None,
            membership: None,
            log_deduplicator: LogDeduplicator::default(),
            unknown_keys: Vec::new(),
        }
    }

    async fn run(mut self) {
        self.context.stop_token.clone().run_until_cancelled(self.poll_repeatedly()).await;
        if let Some(membership) = self.membership {
            membership.deregister_process().await;
        }
    }

    async fn poll_repeatedly(&mut self) {
        let topology = self.context.topology.clone();
        let poll_requested = &topology.usage_registry.poll_requested;
        poll_requested.notified().await;
        loop {
            let interval = self.poll_once().await;
            let _ = tokio::time::timeout(interval, poll_requested.notified()).await;
        }
    }

    /// Returns the interval until the next poll.
    async fn poll_once(&mut self) -> Duration {
        let topology = self.context.topology.clone();
        let registry = &topology.usage_registry;
        let (usage_by_queue, version) = registry.get_usage_snapshot();

        // Register in etcd before reading the layout, so that a migration that starts after the
        // read waits for this process.
        let register_result = self.register_usage(&usage_by_queue).await;
        let refresh_result = match &register_result {
            Err(error) if error.kind() == ErrorKind::Unreachable => {
                self.cache_unregistered_queues(&usage_by_queue).await;
                Err(error.clone())
            }
            _ => self.refresh_layout(&usage_by_queue).await,
        };

        let error = refresh_result.as_ref().err().or(register_result.as_ref().err());
        self.publish_problems(error);
        if let Err(error) = &refresh_result {
            self.fall_back_to_cache(error).await;
        }
        let _ = registry.first_poll_ended.set(());
        self.log_error_change(error);
        registry.registration_status.send_replace(match register_result {
            Ok(()) => RegistrationStatus::Registered { version },
            Err(error) if error.kind() == ErrorKind::Unreachable => RegistrationStatus::Deferred,
            Err(error) => RegistrationStatus::Rejected(error),
        });

        let is_migrating = refresh_result.is_ok()
            && topology.get_layout().is_ok_and(|layout| layout.cluster.migration.is_some());
        if is_migrating { MIGRATION_POLL_INTERVAL } else { POLL_INTERVAL }
    }

    async fn register_usage(&mut self, usage_by_queue: &UsageByQueue) -> Result<()> {
        if self.membership.take_if(|membership| membership.has_expired()).is_some() {
            tracing::warn!(
                "this process's etcd lease expired, so keys may have moved without pausing it"
            );
            self.registered_usage.clear();
        }
        let is_sender = usage_by_queue.values().any(|usage| *usage >= QueueUsage::Sending);
        if is_sender && self.membership.is_none() {
            self.register_process().await?;
        }

        for (queue, usage) in usage_by_queue {
            if self.registered_usage.get(queue) != Some(usage) {
                QueueRecord::from_usage(queue, *usage).write_to(&mut self.etcd).await?;
                self.registered_usage.insert(queue.clone(), *usage);
            }
        }
        self.register_cached_queues().await
    }

    async fn register_process(&mut self) -> Result<()> {
        let identity = match &self.identity {
            Some(identity) => identity,
            None => {
                let slot = self.access_cache(DiscoveryCache::acquire_instance_slot).await;
                self.identity.insert(ForwarderIdentity::new(slot))
            }
        };
        self.membership = Some(Membership::register_process(&mut self.etcd, identity).await?);
        Ok(())
    }

    /// Registers the queues that any process on this data directory used during an etcd outage.
    async fn register_cached_queues(&mut self) -> Result<()> {
        let queues =
            self.access_cache(DiscoveryCache::list_unregistered_queues).await.unwrap_or_default();
        if queues.is_empty() {
            return Ok(());
        }

        for queue in &queues {
            queue.write_to(&mut self.etcd).await?;
        }
        self.access_cache(move |cache| {
            cache.remove_unregistered_queues(&queues);
            Ok(())
        })
        .await;
        Ok(())
    }

    /// Stores the unregistered queues on disk. If this process exits before etcd recovers, the next
    /// process registers them.
    async fn cache_unregistered_queues(&self, usage_by_queue: &UsageByQueue) {
        let queues: Vec<_> = usage_by_queue
            .iter()
            .filter(|(queue, usage)| self.registered_usage.get(*queue) != Some(usage))
            .map(|(queue, usage)| QueueRecord::from_usage(queue, *usage))
            .collect();
        self.access_cache(move |cache| cache.add_unregistered_queues(&queues)).await;
    }

    /// Runs `operation` on the blocking thread pool. Returns `None` if there is no cache or if
    /// `operation` fails. Discovery works without the cache, so a failure is only logged, once.
    async fn access_cache<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&DiscoveryCache) -> Result<T> + Send + 'static,
    ) -> Option<T> {
        let cache = self.cache.clone()?;
        let result = self.context.runtime.run_blocking(move || operation(&cache)).await;
        if let Err(error) = &result {
            static WARNING: std::sync::Once = std::sync::Once::new();
            WARNING.call_once(|| {
                tracing::warn!("the ring cache failed, so a restart may require etcd: {error}");
            });
        }
        result.ok()
    }

    async fn refresh_layout(&mut self, usage_by_queue: &UsageByQueue) -> Result<()> {
        let revision = self.etcd.fetch_revision().await?;
        let needs_owners = self.context.topology.get_layout().is_ok_and(|layout| {
            find_ring_needing_owners(&layout.cluster, usage_by_queue).is_some()
        });

        if self.loaded_revision != Some(revision) || needs_owners {
            let mut snapshot = self.load_snapshot().await?;
            // The first keyed message for a ring makes all its current nodes owners.
            while let Some(ring_name) = find_ring_needing_owners(&snapshot.cluster, usage_by_queue)
            {
                let mut layout = snapshot.cluster.layout.clone();
                layout.rings.entry(ring_name.to_owned()).or_default().promote_joined_nodes();
                snapshot.try_replace_layout(&mut self.etcd, &layout).await?;
                snapshot = self.load_snapshot().await?;
            }
            self.loaded_revision = Some(revision);
        }
        self.acknowledge_pause().await
    }

    /// Reads the state from etcd, and makes it the current layout of this client.
    async fn load_snapshot(&mut self) -> Result<EtcdSnapshot> {
        let snapshot = EtcdSnapshot::read_from(&mut self.etcd).await?;
        if self.unknown_keys != snapshot.unknown_keys {
            self.unknown_keys.clone_from(&snapshot.unknown_keys);
            if !self.unknown_keys.is_empty() {
                tracing::warn!("ignoring unknown etcd keys: {:?}", self.unknown_keys);
            }
        }
        self.publish_problems(None);

        if snapshot.cluster.layout.rings.is_empty() {
            let target = &self.context.topology.target;
            let cause = format_args!("no node has been registered at {target}");
            return Err(Error::new(ErrorKind::Unreachable, cause));
        }
        // The next poll registers a queue again if its key has been deleted.
        self.registered_usage.retain(|queue, _| snapshot.queues.contains(queue));
        self.apply_cluster_state(&snapshot.cluster).await?;
        Ok(snapshot)
    }

    async fn apply_cluster_state(&self, cluster: &ClusterState) -> Result<()> {
        let topology = &self.context.topology;
        let previous = topology.get_layout().unwrap_or_default();
        let previous_layout = &previous.cluster.layout;
        if !previous_layout.rings.is_empty() && previous_layout.id != cluster.layout.id {
            tracing::warn!("the rings were recreated in etcd, so keys may move without a pause");
        }
        if previous.cluster == *cluster {
            return Ok(());
        }

        let layout =
            ResolvedLayout::from_previous(&previous, cluster.clone(), &topology.node_factory)
                .map_err(|error| error.context(&topology.target))?;
        // Store the state before publishing it, so that a pause survives a restart.
        let cluster = cluster.clone();
        self.access_cache(move |cache| cache.store_cluster_state(&cluster)).await;
        topology.publish_layout(Ok(layout));
        Ok(())
    }

    /// During a migration, reports a pause once no migrating queue has keyed messages in flight.
    async fn acknowledge_pause(&mut self) -> Result<()> {
        let topology = &self.context.topology;
        let layout = topology.get_layout()?;
        if let Some(migration) = &layout.cluster.migration
            && let Some(membership) = &mut self.membership
            && !topology.usage_registry.has_permit(|queue| layout.is_migrating(queue))
        {
            membership.acknowledge_pause(&mut self.etcd, migration).await?;
        }
        Ok(())
    }

    /// If the client has no layout yet, publishes the cached layout, or else `error`.
    async fn fall_back_to_cache(&self, error: &Error) {
        let topology = &self.context.topology;
        if topology.get_layout().is_ok() {
            return;
        }
        let cluster = self.access_cache(DiscoveryCache::load_cluster_state).await.flatten();
        let layout =
            cluster.and_then(|cluster| ResolvedLayout::new(cluster, &topology.node_factory).ok());
        topology.publish_layout(layout.ok_or_else(|| error.clone()));
    }

    fn publish_problems(&self, error: Option<&Error>) {
        let mut problems = Vec::from_iter(error.map(Error::to_string));
        for key in &self.unknown_keys {
            problems.push(format!("the unknown etcd key {key:?} is ignored"));
        }
        *self.context.topology.usage_registry.problems.lock() = problems;
    }

    /// Logs when polling starts to fail, fails with another kind of error, or recovers.
    fn log_error_change(&mut self, error: Option<&Error>) {
        let has_changed = match error {
            Some(error) => self.log_deduplicator.record_failure(error.kind()),
            None => self.log_deduplicator.record_success(),
        };
        if !has_changed {
            return;
        }

        match error {
            Some(error) if self.context.topology.get_layout().is_ok() => {
                tracing::warn!("polling etcd failed, so the last valid rings are used: {error}");
            }
            // Without a layout, producers and consumers report the error.
            Some(_) => {}
            None => tracing::info!("polling etcd has recovered"),
        }
    }
}

/// Returns the name of a ring that has no owners, although this process sends keyed messages to it.
/// Returns `None` during a migration, when only the coordinator may change the layout.
fn find_ring_needing_owners<'a>(
    cluster: &'a ClusterState,
    usage_by_queue: &UsageByQueue,
) -> Option<&'a str> {
    if cluster.migration.is_some() {
        return None;
    }
    let layout = &cluster.layout;
    usage_by_queue
        .iter()
        .filter(|(queue, usage)| {
            **usage == QueueUsage::SendingKeys && layout.get_owner_names(queue).is_empty()
        })
        .map(|(queue, _)| layout.get_ring_name(queue))
        .find(|ring_name| layout.rings.contains_key(*ring_name))
}
