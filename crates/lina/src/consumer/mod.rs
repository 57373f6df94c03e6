//! Receives messages, runs their handlers and acknowledges them.
//!
//! The receive loop (`receiver`) calls the broker on Lina's threads, and `pool` runs the handlers
//! on the user's runtime. They share an `engine`, which holds the state machines of `dispatch`
//! under one lock.

mod builder;
mod dead_letter;
mod dispatch;
mod engine;
mod failure;
mod handle;
mod idle_timer;
mod middleware;
mod now;
mod options;
mod poison;
mod pool;
mod receiver;
mod ring;
mod run;
mod source_chain;
mod stream;
mod subscribe_options;
mod telemetry;

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use lina_core::{Destination, Result};

pub use dead_letter::DeadLetter;
pub use failure::{Failure, FailureKind, handler};
pub(crate) use failure::{JobError, Panic};
pub(crate) use middleware::Layers;
#[cfg(feature = "once")]
pub(crate) use middleware::run_batch_with_middleware;
pub use middleware::{Middleware, Next};
pub(crate) use pool::catch_panic_with_timeout;
pub use stream::{Deliveries, Received};

use crate::context::OwnedContext;
use middleware::Layer;
use options::ConsumerOptions;

/// The builder of a consumer. [`run`](Self::run), [`run_batches`](Self::run_batches) or
/// [`stream`](Self::stream) starts it.
///
/// A message is acknowledged only after its handler has succeeded, or its copy in `QUEUE.dead` is
/// confirmed. After a crash or a lost connection it may be handled again.
///
/// ```
/// # async fn ship(_: Vec<String>) -> std::io::Result<()> { Ok(()) }
/// # async fn example(lina: lina::Lina) -> lina::Result<()> {
/// lina.consumer("orders")
///     .concurrency(64)
///     .run(async |message| Ok(ship(message.parse_json()?).await?))
///     .await
/// # }
/// ```
#[must_use]
pub struct Consumer {
    pub(crate) context: OwnedContext,
    pub(crate) options: ConsumerOptions,
    /// [`Self::validate_options`] writes the effective prefetch to `options`.
    pub(crate) requested_prefetch: Option<usize>,
    /// True if the program or the config file has set the concurrency. A worker of actions has a
    /// different default.
    pub(crate) has_explicit_concurrency: bool,
    /// The middleware, outermost first.
    layers: Vec<Arc<dyn Layer>>,
    /// The consumer stops when this future completes.
    pub(crate) stop_signal: Option<BoxFuture<'static, ()>>,
}

impl Consumer {
    /// Applies the config file's settings for `queue`. The name is validated at start-up.
    pub(crate) fn new(context: OwnedContext, queue: &str) -> Self {
        let configured = context.queue_configs.get_settings(queue);
        Self {
            context,
            options: ConsumerOptions::new(Destination::Queue(queue.into()), &configured),
            requested_prefetch: configured.prefetch.map(|count| count.get().into()),
            has_explicit_concurrency: configured.concurrency.is_some(),
            layers: Vec::new(),
            stop_signal: None,
        }
    }

    /// Returns one consumer with these settings for each of `queues`. They share the stop signal.
    pub(crate) fn clone_for_queues<'a>(
        mut self,
        queues: impl Iterator<Item = &'a str>,
    ) -> Vec<Self> {
        let stop_signal = self.stop_signal.take().map(FutureExt::shared);
        let clone_for_queue = |queue: &str| Self {
            context: self.context.clone(),
            options: ConsumerOptions {
                queue: Destination::Queue(queue.into()),
                ..self.options.clone()
            },
            requested_prefetch: self.requested_prefetch,
            has_explicit_concurrency: self.has_explicit_concurrency,
            layers: self.layers.clone(),
            stop_signal: stop_signal.clone().map(FutureExt::boxed),
        };
        queues.map(clone_for_queue).collect()
    }

    pub(crate) fn take_layers(&mut self) -> Layers {
        std::mem::take(&mut self.layers).into()
    }

    /// Parses the queue name, sets the effective prefetch, and validates the options.
    pub(crate) fn validate_options(&mut self) -> Result<()> {
        self.options.queue = self.context.topology.parse_source(&self.options.queue.to_string())?;
        self.options.resolve_limits(self.requested_prefetch)
    }
}

impl std::fmt::Debug for Consumer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Consumer").field("queue", &self.options.queue).finish_non_exhaustive()
    }
}
