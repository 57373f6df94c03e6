//! A subscription that delivers nothing until a background task has opened the real subscription.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use lina_core::Result;
use lina_core::transport::{Ack, Delivery, Subscription, Tag, async_trait};
use tokio_util::task::AbortOnDropHandle;

use super::create_task_exited_error;

type OpenResult = Result<Box<dyn Subscription>>;

/// Counts the tasks that wait for the broker to requeue messages. A consumer does not count as idle
/// while such a task exists.
#[derive(Clone, Default)]
pub(crate) struct PendingReturns(Arc<AtomicUsize>);

/// Decrements the count of its [`PendingReturns`] when it is dropped.
pub(crate) struct PendingReturnGuard {
    wait_count: Arc<AtomicUsize>,
}

impl PendingReturns {
    /// Increments the count until the returned guard is dropped.
    pub(crate) fn begin_wait(&self) -> PendingReturnGuard {
        self.0.fetch_add(1, Ordering::Relaxed);
        PendingReturnGuard { wait_count: self.0.clone() }
    }

    /// Spawns `wait`, and counts it until it completes or the returned handle is dropped.
    pub(crate) fn spawn_wait(
        &self,
        wait: impl Future<Output = ()> + Send + 'static,
    ) -> AbortOnDropHandle<()> {
        let guard = self.begin_wait();
        AbortOnDropHandle::new(tokio::spawn(async move {
            wait.await;
            drop(guard);
        }))
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.0.load(Ordering::Relaxed) > 0
    }
}

impl Drop for PendingReturnGuard {
    fn drop(&mut self) {
        self.wait_count.fetch_sub(1, Ordering::Relaxed);
    }
}

enum StandbySubscription {
    Opening { open_task: AbortOnDropHandle<OpenResult>, pending_returns: PendingReturns },
    Opened(OpenResult),
}

/// Spawns `open_subscription`, and returns a subscription that delegates to its result. Until that
/// future completes, the subscription counts as fetching only while `pending_returns` is waiting.
pub(crate) fn spawn_subscription(
    open_subscription: impl Future<Output = OpenResult> + Send + 'static,
    pending_returns: PendingReturns,
) -> Box<dyn Subscription> {
    let open_task = AbortOnDropHandle::new(tokio::spawn(open_subscription));
    Box::new(StandbySubscription::Opening { open_task, pending_returns })
}

impl StandbySubscription {
    /// Returns the real subscription, `None` if it is not open yet, or the error from opening it.
    fn get_inner(&mut self) -> Result<Option<&mut Box<dyn Subscription>>> {
        match self {
            Self::Opening { .. } => Ok(None),
            Self::Opened(Ok(inner)) => Ok(Some(inner)),
            Self::Opened(Err(error)) => Err(error.clone()),
        }
    }
}

#[async_trait]
impl Subscription for StandbySubscription {
    async fn receive(&mut self, max_count: usize) -> Result<Vec<Delivery>> {
        if let Self::Opening { open_task, .. } = self {
            *self = Self::Opened(open_task.await.map_err(create_task_exited_error).flatten());
        }
        let Some(inner) = self.get_inner()? else { return Ok(Vec::new()) };
        inner.receive(max_count).await
    }

    async fn ack(&mut self, acks: &[Ack]) -> Result<()> {
        let Some(inner) = self.get_inner()? else { return Ok(()) };
        inner.ack(acks).await
    }

    async fn stop_receiving(&mut self) -> Result<()> {
        let Some(inner) = self.get_inner()? else { return Ok(()) };
        inner.stop_receiving().await
    }

    async fn renew_leases(&mut self, unacked: &[Tag]) -> Result<()> {
        let Some(inner) = self.get_inner()? else { return Ok(()) };
        inner.renew_leases(unacked).await
    }

    fn is_fetching(&self) -> bool {
        match self {
            Self::Opening { pending_returns, .. } => pending_returns.is_waiting(),
            Self::Opened(Ok(inner)) => inner.is_fetching(),
            Self::Opened(Err(_)) => false,
        }
    }

    async fn close(self: Box<Self>) -> Result<()> {
        let Self::Opened(open_result) = *self else { return Ok(()) };
        open_result?.close().await
    }
}
