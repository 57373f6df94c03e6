//! Tracks how this process uses each queue, so that a ring change can pause it and drain the queue.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use lina_core::{Destination, Error, Result};
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce, watch};

use super::Topology;

/// The state that producers and consumers share with the etcd poller. They record their queues
/// here, and the poller registers the queues in etcd and reports the result.
#[derive(Default)]
pub(crate) struct UsageRegistry {
    /// If false, there is no poller, and registering a queue does nothing.
    pub(crate) uses_etcd: bool,
    state: Mutex<UsageState>,
    /// Wakes the poller.
    pub(crate) poll_requested: Notify,
    pub(crate) registration_status: watch::Sender<RegistrationStatus>,
    /// Set when the first poll has ended and its result is in `problems`.
    pub(crate) first_poll_ended: SetOnce<()>,
    /// The error and the unknown keys from the latest poll, as text for an operator.
    pub(crate) problems: Mutex<Vec<String>>,
}

/// How a process uses a queue. The variants are ordered, and the highest so far is recorded.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum QueueUsage {
    Reading,
    Sending,
    SendingKeys,
}

#[derive(Default)]
struct UsageState {
    has_requested_polling: bool,
    usage_by_queue: BTreeMap<String, QueueUsage>,
    /// Incremented with each change to `usage_by_queue`.
    version: u64,
    /// The number of [`SendPermit`]s for each queue that has any.
    permit_counts: HashMap<String, usize>,
}

/// The result of the poller's latest attempt to register this process's queues in etcd.
#[cfg_attr(not(feature = "etcd"), expect(dead_code))]
pub(crate) enum RegistrationStatus {
    /// etcd has the queue usage up to this version.
    Registered {
        version: u64,
    },
    /// etcd is unreachable. Callers continue, and the poller registers their queues later.
    Deferred,
    Rejected(Error),
}

impl Default for RegistrationStatus {
    fn default() -> Self {
        Self::Registered { version: 0 }
    }
}

impl RegistrationStatus {
    fn is_pending(&self, required_version: u64) -> bool {
        matches!(self, Self::Registered { version } if *version < required_version)
    }
}

#[cfg(feature = "etcd")]
impl UsageRegistry {
    pub(super) fn for_etcd() -> Self {
        Self { uses_etcd: true, ..Self::default() }
    }

    /// Returns the usage of each queue, and the version of that snapshot.
    pub(crate) fn get_usage_snapshot(&self) -> (BTreeMap<String, QueueUsage>, u64) {
        let state = self.state.lock();
        (state.usage_by_queue.clone(), state.version)
    }

    /// Returns true if a [`SendPermit`] exists for a queue whose name satisfies `predicate`.
    pub(crate) fn has_permit(&self, predicate: impl Fn(&str) -> bool) -> bool {
        self.state.lock().permit_counts.keys().any(|queue| predicate(queue))
    }
}

impl UsageRegistry {
    /// Starts the poller, which does no network I/O until the layout is first needed.
    pub(super) fn request_polling(&self) {
        let mut state = self.state.lock();
        if !state.has_requested_polling {
            state.has_requested_polling = true;
            self.poll_requested.notify_one();
        }
    }

    /// Records `usage` of `queue`, and waits until the poller has registered it in etcd.
    ///
    /// A ring change that starts afterwards drains the queue, and waits for this process to pause
    /// if it sends. If etcd is unreachable, this method succeeds without waiting for it to recover.
    pub(crate) async fn register_usage(
        &self,
        queue: &Destination,
        usage: QueueUsage,
    ) -> Result<()> {
        if !self.uses_etcd {
            return Ok(());
        }
        let version = self.record_usage(queue.to_string(), usage);

        let mut status_receiver = self.registration_status.subscribe();
        let status = status_receiver.wait_for(|status| !status.is_pending(version)).await;
        match status.as_deref() {
            Ok(RegistrationStatus::Rejected(error)) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Returns a version that includes `usage` of `queue`.
    fn record_usage(&self, queue: String, usage: QueueUsage) -> u64 {
        let mut state = self.state.lock();
        if state.usage_by_queue.get(&queue).is_none_or(|recorded| *recorded < usage) {
            state.usage_by_queue.insert(queue, usage);
            state.version += 1;
            state.has_requested_polling = true;
            self.poll_requested.notify_one();
        }
        state.version
    }
}

/// Allows a forwarder to have keyed messages of one queue in flight. The poller acknowledges a
/// pause only after all permits for the migrating queues have been dropped.
pub(crate) struct SendPermit {
    topology: Arc<Topology>,
    queue: String,
}

impl SendPermit {
    pub(super) fn new(topology: Arc<Topology>, queue: &Destination) -> Self {
        let queue = queue.to_string();
        *topology.usage_registry.state.lock().permit_counts.entry(queue.clone()).or_default() += 1;
        Self { topology, queue }
    }
}

impl Drop for SendPermit {
    fn drop(&mut self) {
        let permit_counts = &mut self.topology.usage_registry.state.lock().permit_counts;
        let Some(count) = permit_counts.get_mut(&self.queue) else { return };
        *count -= 1;
        if *count == 0 {
            permit_counts.remove(&self.queue);
        }
    }
}
