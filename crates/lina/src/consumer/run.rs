//! The methods that start a [`Consumer`].

use std::path::Path;

use futures_util::TryFutureExt;
use futures_util::future::Either;
use lina_core::{Error, Message, Result};

use super::dispatch::{CrashCounts, DeliveryMode, PendingDelivery};
use super::handle::ConsumerHandle;
use super::middleware::run_batch_with_middleware;
use super::options::ConsumerOptions;
use super::poison::InFlightJournal;
use super::{Consumer, Deliveries, Failure, JobError, Next, pool};

impl Consumer {
    /// Runs `handler` for each message, on the current Tokio runtime, until the consumer stops.
    ///
    /// The handler is cloned for each call, so the values that it captures should be cheap to clone.
    /// This fails if a setting is invalid or the broker refuses the first subscription. After any
    /// later error, the consumer subscribes again. Dropping the future cancels the running handlers.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let lina = Lina::builder().broker("memory:").open().await?;
    /// # lina.producer("orders").await?.send(Message::new("Emma")).await?;
    /// lina.consumer("orders")
    ///     .attempts(2)
    ///     .backoff(Duration::from_millis(10), Duration::from_secs(1))
    ///     .until_idle(Duration::from_millis(200))
    ///     .run(async |_| Err(lina::Failure::retry("out of stock")))
    ///     .await?;
    /// assert_eq!(lina.inspect_dead_letters("orders").await?.map(|dead| dead.ready), Some(1));
    /// # Ok(()) }
    /// ```
    pub async fn run<F, Fut>(mut self, handler: F) -> Result<()>
    where
        F: FnOnce(Message) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let layers = self.take_layers();
        let run_job = move |deliveries: &[PendingDelivery]| {
            let message = deliveries[0].to_next_attempt();
            let handler_future = if layers.is_empty() {
                Either::Left(handler.clone()(message))
            } else {
                Either::Right(Next::new(&layers, handler.clone()).run(message))
            };
            handler_future.err_into()
        };
        pool::run_workers(self.start_for_handlers().await?, run_job).await
    }

    /// Like [`run`](Self::run), with up to `max_size` messages per call. It never waits to fill a
    /// batch.
    ///
    /// Messages with the same key are in order within a batch, and are never in two concurrent
    /// batches. A failed batch is retried in halves until the failing message runs by itself. Only
    /// those single runs count against the message's attempts.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let lina = Lina::builder().broker("memory:").open().await?;
    /// # lina.producer("orders").await?.send(Message::new("Emma")).await?;
    /// lina.consumer("orders")
    ///     .limit(1)
    ///     .run_batches(100, async |messages| {
    ///         println!("batch of {} messages", messages.len());
    ///         Ok(())
    ///     })
    ///     .await?;
    /// # Ok(()) }
    /// ```
    pub async fn run_batches<F, Fut>(mut self, max_size: usize, handler: F) -> Result<()>
    where
        F: FnOnce(Vec<Message>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        self.options.max_batch_size = max_size;
        let layers = self.take_layers();
        self.run_jobs(move |messages| {
            let layers = layers.clone();
            let handler = handler.clone();
            async move { Ok(run_batch_with_middleware(&layers, messages, handler).await?) }
        })
        .await
    }

    /// Runs `handle_batch` for each batch, without middleware.
    pub(crate) async fn run_jobs<Fut>(
        self,
        handle_batch: impl Fn(Vec<Message>) -> Fut + Clone + Send + Sync + 'static,
    ) -> Result<()>
    where
        Fut: Future<Output = Result<(), JobError>> + Send + 'static,
    {
        let run_job = move |deliveries: &[PendingDelivery]| {
            handle_batch(deliveries.iter().map(PendingDelivery::to_next_attempt).collect())
        };
        pool::run_workers(self.start_for_handlers().await?, run_job).await
    }

    /// Starts receiving. The caller takes the messages from the stream and acknowledges them.
    pub fn stream(mut self) -> Result<Deliveries> {
        // A concurrency from the config file is ignored, since it may be for another program.
        let configured = self.context.queue_configs.get_settings(&self.options.queue.to_string());
        let configured_concurrency = configured.concurrency.map_or(1, |count| count.get().into());
        let concurrency = self.options.concurrency;
        if concurrency != 1 && concurrency != configured_concurrency {
            return Err(Error::invalid(format_args!(
                "stream requires a concurrency of 1, but it is {concurrency}; use run or \
                 stream_by_key"
            )));
        }
        self.options.concurrency = 1;
        self.start_stream(DeliveryMode::Stream)
    }

    /// Like [`stream`](Self::stream), for messages that are processed concurrently. Up to
    /// [`concurrency`](Self::concurrency) messages are outstanding at a time. The next message of a
    /// key is returned only after the previous one is acknowledged or dead-lettered.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let lina = Lina::builder().broker("memory:").open().await?;
    /// # lina.producer("orders").await?.send(Message::new("Emma")).await?;
    /// let mut deliveries = lina.consumer("orders").concurrency(8).stream_by_key()?;
    /// if let Some(order) = deliveries.receive().await? {
    ///     order.ack();
    /// }
    /// deliveries.close().await?;
    /// # Ok(()) }
    /// ```
    pub fn stream_by_key(self) -> Result<Deliveries> {
        self.start_stream(DeliveryMode::StreamByKey)
    }

    fn start_stream(mut self, mode: DeliveryMode) -> Result<Deliveries> {
        // A timeout from the config file is ignored, since it may be for another program.
        let configured_timeout =
            self.context.queue_configs.get_settings(&self.options.queue.to_string()).timeout;
        if !self.layers.is_empty() || self.options.handler_timeout.take() != configured_timeout {
            return Err(Error::invalid(
                "a stream supports neither middleware nor timeout; use run",
            ));
        }
        self.options.mode = mode;
        self.validate_options()?;
        Ok(Deliveries::new(ConsumerHandle::start(self, None)?))
    }

    async fn start_for_handlers(mut self) -> Result<ConsumerHandle> {
        self.validate_options()?;
        let Some(data_directory) = &self.context.data_directory else {
            return ConsumerHandle::start(self, None);
        };

        let queue_directory_name =
            self.context.create_spool_key(&self.options.queue).directory_name();
        let directory = data_directory.join("consumers").join(queue_directory_name);
        let ConsumerOptions { concurrency, max_batch_size, .. } = self.options;
        let open_journal = move || Ok(try_open_journal(&directory, concurrency, max_batch_size));
        let crash_detection = self.context.runtime.run_blocking(open_journal).await?;
        ConsumerHandle::start(self, crash_detection)
    }
}

/// Returns `None` after an I/O error, because a consumer also works without a journal.
fn try_open_journal(
    directory: &Path,
    worker_count: usize,
    max_batch_size: usize,
) -> Option<(InFlightJournal, CrashCounts)> {
    InFlightJournal::open(directory, worker_count, max_batch_size)
        .inspect_err(|error| {
            tracing::warn!(
                "cannot open {}, so a message that crashes the process will not be detected: {error}",
                directory.display()
            );
        })
        .ok()
}
