//! One of the agent's brokers, with its open producers and consumers.

use std::sync::Arc;
use std::time::Duration;

use lina::admin::Drain;
use lina::{Backlog, Lina, Producer};
use parking_lot::Mutex;

use super::ApiError;
use super::open_queues::OpenQueues;
use super::shared_consumer::SharedConsumer;
use crate::report::backlog::print_backlog;

pub struct Target {
    pub lina: Lina,
    producers: OpenQueues<Producer>,
    consumers: OpenQueues<SharedConsumer>,
    drain_state: Mutex<DrainState>,
}

/// The forwarding of orphaned spools, whose processes have exited.
#[derive(Default)]
struct DrainState {
    drain: Option<Drain>,
    /// The error of the last refresh. A repeated error is not logged again.
    last_error: Option<String>,
}

impl Target {
    pub fn new(lina: Lina) -> Self {
        Self {
            lina,
            producers: OpenQueues::new(Producer::is_drained),
            consumers: OpenQueues::new(|_| true),
            drain_state: Mutex::default(),
        }
    }

    pub async fn get_or_open_producer(&self, queue: &str) -> Result<Arc<Producer>, ApiError> {
        match self.producers.get(queue) {
            // Reopening the producer replaces a spool that was deleted.
            Some(stopped_producer) if stopped_producer.has_stopped() => {
                let producer = self.lina.producer(queue).await?;
                self.producers.remove(&stopped_producer);
                return self.producers.get_or_insert(queue, || Ok(producer));
            }
            Some(producer) => return Ok(producer),
            None => self.producers.ensure_capacity()?,
        }
        let producer = self.lina.producer(queue).await?;
        self.producers.get_or_insert(queue, || Ok(producer))
    }

    pub fn get_or_open_consumer(&self, queue: &str) -> Result<Arc<SharedConsumer>, ApiError> {
        if let Some(consumer) = self.consumers.get(queue) {
            return Ok(consumer);
        }
        self.consumers.ensure_capacity()?;
        self.consumers.get_or_insert(queue, || SharedConsumer::new(&self.lina, queue))
    }

    /// Removes a failed `consumer`, so that the next request opens a new one.
    pub fn remove_consumer(&self, consumer: &Arc<SharedConsumer>) {
        self.consumers.remove(consumer);
    }

    /// Calls `read_consumer` with the queue name and the consumer of each queue being consumed.
    pub fn map_consumers<R>(&self, read_consumer: impl Fn(&str, &SharedConsumer) -> R) -> Vec<R> {
        self.consumers.map_entries(read_consumer)
    }

    pub fn read_producer_backlogs(&self) -> Vec<Backlog> {
        // `backlog` can block on disk I/O, so it is called after the cache is unlocked.
        let producers = self.producers.map_entries(|_, producer| producer.clone());
        producers.iter().map(Producer::backlog).collect()
    }

    /// Returns the backlogs of the orphaned spools. It blocks on disk I/O.
    pub fn read_orphan_backlogs(&self) -> Vec<Backlog> {
        match &self.drain_state.lock().drain {
            Some(drain) => drain.backlogs().unwrap_or_default(),
            None => Vec::new(),
        }
    }

    pub fn has_stopped_spool(&self) -> bool {
        self.producers.has_any(Producer::has_stopped)
    }

    /// Replaces the spools that were deleted and are drained, so that `/healthz` recovers without
    /// a send.
    pub async fn reopen_stopped_spools(&self) {
        let stopped_queues = self
            .producers
            .map_entries(|queue, producer| producer.has_stopped().then(|| queue.to_owned()));
        for queue in stopped_queues.into_iter().flatten() {
            // If this fails, the next send to `queue` reports the error.
            let _ = self.get_or_open_producer(&queue).await;
        }
    }

    /// Closes idle queues and starts forwarding new orphaned spools. It blocks on disk I/O.
    pub fn run_maintenance(&self) {
        self.consumers.evict_idle();
        self.producers.evict_idle();
        self.lina.close_unused_producers();

        let mut state = self.drain_state.lock();
        let drain = state.drain.get_or_insert_with(|| Drain::new(&self.lina));
        let error = drain.refresh().err().map(|error| error.to_string());
        if error != state.last_error
            && let Some(error) = &error
        {
            tracing::warn!("cannot forward at least one spool: {error}");
        }
        state.last_error = error;
    }

    /// Closes the consumers, forwards for up to `timeout`, and reports the remaining backlogs.
    pub async fn shut_down(&self, timeout: Duration) {
        self.consumers.clear();
        for backlog in self.lina.shutdown(timeout).await {
            print_backlog(&self.lina, &backlog);
        }
        self.drain_state.lock().drain = None;
    }
}
