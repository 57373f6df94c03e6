//! Reads the messages that are currently in one queue on one node, without consuming them.

use std::sync::Arc;

use lina_core::transport::{Ack, Delivery, Source, Subscription};
use lina_core::{Destination, Result};
use tokio::sync::Mutex;

use crate::context::Context;
use crate::node::NodeClient;
use crate::runtime::RuntimeHandle;

const MAX_BATCH_SIZE: u64 = 512;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum BrowseMode {
    /// Only reads messages, with [`Source::Peek`].
    Peek,
    /// Also allows removing messages with an ack, with [`Source::Browse`].
    Browse,
}

/// A subscription that ends after the messages that the queue had when it was opened. Each broker
/// call runs on the background runtime.
pub(super) struct QueueBrowser {
    runtime: RuntimeHandle,
    node: Arc<NodeClient>,
    /// `None` after `close`.
    subscription: Arc<Mutex<Option<Box<dyn Subscription>>>>,
    /// This limit prevents a replayed message that fails again from being read a second time.
    remaining_count: u64,
}

impl QueueBrowser {
    /// Returns `None` if `queue` does not exist on `node`.
    pub(super) async fn open(
        context: &Context,
        node: Arc<NodeClient>,
        mode: BrowseMode,
        queue: Destination,
        max_count: u64,
    ) -> Result<Option<Self>> {
        let source = match mode {
            BrowseMode::Peek => {
                node.require_feature(node.capabilities().peek, "peeking")?;
                Source::Peek(queue.clone())
            }
            BrowseMode::Browse => {
                node.require_feature(node.capabilities().browse, "browsing")?;
                Source::Browse(queue.clone())
            }
        };

        let runtime = context.runtime;
        let task = async move {
            if node.inspect_queue(&queue).await?.is_none() {
                return Ok(None);
            }
            let prefetch = max_count.try_into().unwrap_or(usize::MAX);
            let subscription = node.subscribe(&source, prefetch, false).await?;

            // Count after subscribing. Before that, the unacked messages of an earlier browser may
            // not have been requeued.
            let info = node.inspect_queue(&queue).await?.unwrap_or_default();
            if mode == BrowseMode::Peek && info.is_lower_bound && max_count > info.ready {
                tracing::warn!(%queue, "the broker may show only the first {} messages", info.ready);
            }
            let remaining_count = if info.is_lower_bound || subscription.is_snapshot() {
                max_count
            } else {
                info.ready.min(max_count)
            };

            let subscription = Arc::new(Mutex::new(Some(subscription)));
            Ok(Some(Self { runtime, node, subscription, remaining_count }))
        };
        runtime.run(task).await
    }

    /// Returns `None` after the last batch.
    pub(super) async fn receive_batch(&mut self) -> Result<Option<Vec<Delivery>>> {
        let batch_size = self.remaining_count.min(MAX_BATCH_SIZE) as usize;
        if batch_size == 0 {
            return Ok(None);
        }

        let subscription = self.subscription.clone();
        let receive = async move {
            match subscription.lock().await.as_mut() {
                Some(subscription) => subscription.receive(batch_size).await,
                None => Ok(Vec::new()),
            }
        };
        let batch = self.run_with_timeout(receive).await?;
        self.remaining_count = self.remaining_count.saturating_sub(batch.len() as u64);
        Ok(if batch.is_empty() { None } else { Some(batch) })
    }

    pub(super) async fn send_acks(&self, acks: Vec<Ack>) -> Result<()> {
        if acks.is_empty() {
            return Ok(());
        }

        let subscription = self.subscription.clone();
        let ack = async move {
            match subscription.lock().await.as_mut() {
                Some(subscription) => subscription.ack(&acks).await,
                None => Ok(()),
            }
        };
        self.run_with_timeout(ack).await
    }

    pub(super) async fn close(self) -> Result<()> {
        let Some(mut subscription) = self.subscription.lock().await.take() else { return Ok(()) };
        let node = self.node;
        let task = async move {
            while node.with_timeout(subscription.prepare_close()).await? {}
            node.with_timeout(subscription.close()).await
        };
        self.runtime.run(task).await
    }

    async fn run_with_timeout<T: Send + 'static>(
        &self,
        call: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let node = self.node.clone();
        self.runtime.run(async move { node.with_timeout(call).await }).await
    }
}
