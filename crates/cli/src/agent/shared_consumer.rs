//! The consumer that all receive requests for one queue share.

use lina::{Deliveries, Lina, Received};

use super::ApiError;
use super::api::RESPONSE_SOFT_LIMIT_BYTES;

/// The maximum number of leased messages per queue, unless the config file sets `concurrency`.
const DEFAULT_CONCURRENCY: usize = 256;

pub struct SharedConsumer {
    /// Tokio's mutex is fair, so requests are served in arrival order.
    deliveries: tokio::sync::Mutex<Deliveries>,
    /// Does not lock `deliveries`, which a long poll can hold for minutes.
    blocked_reason_fn: Box<dyn Fn() -> Option<String> + Send + Sync>,
}

impl SharedConsumer {
    pub fn new(lina: &Lina, queue: &str) -> Result<Self, ApiError> {
        let configured = lina.queue_settings(queue).concurrency;
        let concurrency = configured.map_or(DEFAULT_CONCURRENCY, |count| count.get().into());
        let deliveries = lina.consumer(queue).concurrency(concurrency).stream_by_key()?;
        Ok(Self {
            blocked_reason_fn: Box::new(deliveries.status_handle()),
            deliveries: deliveries.into(),
        })
    }

    /// Waits for one message, and then adds those that are ready, up to `max_count` in total. It is
    /// cancel safe.
    pub async fn receive_batch(&self, max_count: usize) -> Result<Vec<Received>, ApiError> {
        let mut deliveries = self.deliveries.lock().await;
        let first = deliveries
            .receive()
            .await?
            .ok_or_else(|| ApiError::unavailable("the consumer has stopped"))?;

        let mut batch_bytes = first.size();
        let mut batch = vec![first];
        while batch.len() < max_count
            && batch_bytes < RESPONSE_SOFT_LIMIT_BYTES
            && let Some(next) = deliveries.try_receive()
        {
            batch_bytes += next.size();
            batch.push(next);
        }
        Ok(batch)
    }

    /// Returns why delivery is blocked, or `None` if it is not.
    pub fn get_blocked_reason(&self) -> Option<String> {
        (self.blocked_reason_fn)()
    }
}
