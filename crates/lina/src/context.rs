//! The shared state of one client, which features receive instead of the `Lina` facade.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::future::join_all;
use lina_core::transport::Order;
use lina_core::{Destination, Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::config::{QueueConfigs, QueueSettings};
use crate::node::NodeClient;
use crate::runtime::RuntimeHandle;
use crate::storage::SpoolKey;
use crate::topology::{QueueUsage, Topology};

/// The state that all components of one [`Lina`](crate::Lina) share. A `Context` does not keep the
/// client open; an [`OwnedContext`] does.
#[derive(Clone)]
pub(crate) struct Context {
    pub(crate) runtime: RuntimeHandle,
    pub(crate) topology: Arc<Topology>,
    /// The data directory, as an absolute path.
    pub(crate) data_directory: Option<PathBuf>,
    pub(crate) queue_configs: Arc<QueueConfigs>,
    /// Stops the forwarders and other background tasks.
    pub(crate) stop_token: CancellationToken,
    /// Stops the consumers. Shutdown cancels it first, so that running handlers can still send.
    pub(crate) consumer_stop_token: CancellationToken,
    /// The receive loops of the running consumers.
    pub(crate) consumer_tasks: TaskTracker,
}

impl Context {
    /// Returns the data directory, or an error if the client has none.
    pub(crate) fn data_directory(&self) -> Result<&Path> {
        self.data_directory.as_deref().ok_or_else(missing_data_directory_error)
    }

    /// Returns the key that identifies this client's spool for `queue`.
    pub(crate) fn create_spool_key(&self, queue: &Destination) -> SpoolKey {
        SpoolKey { queue: queue.to_string(), target: self.topology.target.clone() }
    }

    pub(crate) fn get_queue_settings(&self, queue: &Destination) -> QueueSettings {
        self.queue_configs.get_settings(&queue.to_string())
    }

    /// Creates `queue` and its dead-letter queue on each of its nodes.
    pub(crate) async fn declare_queue(&self, queue: &str, order: Option<Order>) -> Result<()> {
        let topology = self.topology.clone();
        let queue = topology.parse_destination(queue)?;
        let declare = async move {
            topology.usage_registry.register_usage(&queue, QueueUsage::Reading).await?;
            let nodes = topology.wait_for_source_nodes(&queue).await?;
            let results = join_all(nodes.iter().map(|node| declare_on_node(node, &queue, order)));
            results.await.into_iter().collect()
        };
        self.runtime.run(declare).await
    }

    /// Returns a clone with a child token, which can be cancelled without stopping the client.
    pub(crate) fn create_child(&self) -> Self {
        Self { stop_token: self.stop_token.child_token(), ..self.clone() }
    }

    /// Runs `task` on the background runtime until it completes or this context is stopped.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.tokio_handle().spawn(self.stop_token.clone().run_until_cancelled_owned(task));
    }
}

async fn declare_on_node(
    node: &NodeClient,
    queue: &Destination,
    order: Option<Order>,
) -> Result<()> {
    node.declare_destination(queue, order).await?;

    // An adapter without management permissions relies on the first send to create a queue. A send
    // never creates a subscription, so check that the subscription exists.
    if queue.topic().is_some() && node.inspect_queue(queue).await?.is_none() {
        return Err(Error::new(
            ErrorKind::Refused,
            format_args!("{} has not created {queue}", node.name),
        ));
    }

    if queue.is_consumable() {
        node.declare_destination(&queue.dead_letter_queue(), None).await?;
    }
    Ok(())
}

pub(crate) fn missing_data_directory_error() -> Error {
    Error::invalid("no data directory is configured: set data in the config file, or pass --data")
}

/// A [`Context`] that keeps its client open. Public handles such as a producer hold one. Background
/// tasks must hold a plain `Context`, or the client would never close.
#[derive(Clone)]
pub(crate) struct OwnedContext(Arc<Owner>);

struct Owner {
    context: Context,
    /// At most one value of each type. This lets a higher layer keep state for each client.
    services: Mutex<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>,
}

impl OwnedContext {
    pub(crate) fn new(context: Context) -> Self {
        Self(Arc::new(Owner { context, services: Mutex::default() }))
    }

    /// Returns the client's `T`, if it has one.
    #[cfg(feature = "etcd")]
    pub(crate) fn find_service<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        let service = self.0.services.lock().get(&TypeId::of::<T>())?.clone();
        service.downcast().ok()
    }

    /// Returns the client's `T`, and calls `create` on first use. `create` must not look up a
    /// service.
    pub(crate) fn get_service<T: Any + Send + Sync>(
        &self,
        create: impl FnOnce() -> Arc<T>,
    ) -> Arc<T> {
        let mut services = self.0.services.lock();
        let existing = services.get(&TypeId::of::<T>()).cloned();
        if let Some(service) = existing.and_then(|service| service.downcast().ok()) {
            return service;
        }
        let service = create();
        services.insert(TypeId::of::<T>(), service.clone());
        service
    }
}

impl Deref for OwnedContext {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.0.context
    }
}

impl Drop for Owner {
    // This runs before `services` is dropped, so the services' tasks are cancelled first.
    fn drop(&mut self) {
        self.context.stop_token.cancel();
    }
}
