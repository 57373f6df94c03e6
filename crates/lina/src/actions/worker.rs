//! The public API for running actions and replying to their callers.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, try_join_all};
use lina_core::transport::Order;
use lina_core::{Error, Message, Result, Value};

use super::{Action, format_action_queue, wire};
use crate::consumer::{Consumer, Failure, Middleware};
use crate::context::OwnedContext;

const DEFAULT_CONCURRENCY: usize = 200;

type Handler = Box<dyn Fn(Message) -> BoxFuture<'static, Result<Message, Failure>> + Send + Sync>;

/// A builder for a pool that runs actions and replies to their callers.
#[must_use]
pub struct Worker {
    consumer: Consumer,
    order: Option<Order>,
    has_queue_per_action: bool,
    pub(crate) handlers: Handlers<Handler>,
}

/// The handlers of a worker, by action name.
pub(crate) struct Handlers<H> {
    pub(crate) by_name: BTreeMap<&'static str, H>,
    /// A name that was registered twice. The worker reports it when it starts.
    duplicate_name: Option<&'static str>,
}

pub(crate) fn create_worker(context: &OwnedContext, queue: &str) -> Worker {
    Worker {
        consumer: Consumer::new(context.clone(), queue),
        order: None,
        has_queue_per_action: false,
        handlers: Handlers::default(),
    }
}

impl Worker {
    /// Registers `handler` for actions of type `A`. The handler is cloned for each action, so keep
    /// shared state in an `Arc`, or in a handle such as a pool or a [`Caller`](super::Caller).
    pub fn on<A, F, Fut>(mut self, handler: F) -> Self
    where
        A: Action,
        F: FnOnce(A) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<A::Output, A::Error>> + Send + 'static,
    {
        let erased_handler = move |request: Message| {
            let handler = handler.clone();
            async move { wire::encode_reply::<A>(handler(wire::decode_request(&request)?).await) }
                .boxed()
        };
        self.handlers.add(A::NAME, Box::new(erased_handler));
        self
    }

    /// Sets how many actions run concurrently on each queue, up to 1,000. The default is 200.
    pub fn concurrency(self, action_count: usize) -> Self {
        self.configure(|consumer| consumer.concurrency(action_count))
    }

    /// Consumes each action type from `QUEUE.NAME` with a separate pool, so that a slow type cannot
    /// starve the others. Callers need [the same setting](super::Caller::queue_per_action).
    pub fn queue_per_action(mut self) -> Self {
        self.has_queue_per_action = true;
        self
    }

    /// Sets the order in which waiting actions start. The worker fails at startup if the broker
    /// does not support `order`, or if the queue exists with a different order. A caller creates a
    /// missing queue as FIFO, so [declare](crate::Lina::declare) it before any caller starts.
    pub fn order(mut self, order: Order) -> Self {
        self.order = Some(order);
        self
    }

    /// Wraps the handlers, like [`Consumer::wrap`]. `middleware` receives an action's error as a
    /// failure.
    pub fn wrap(self, middleware: impl Middleware) -> Self {
        self.configure(|consumer| consumer.wrap(middleware))
    }

    /// Stops when `signal` completes, like [`Consumer::until`].
    pub fn until(self, signal: impl Future<Output = ()> + Send + 'static) -> Self {
        self.configure(|consumer| consumer.until(signal))
    }

    /// Changes other settings of the underlying consumer, such as `prefetch` or `grace`.
    pub fn configure(mut self, configure: impl FnOnce(Consumer) -> Consumer) -> Self {
        self.consumer = configure(self.consumer);
        self
    }

    /// Runs actions on the current Tokio runtime until the worker stops, like [`Consumer::run`].
    pub async fn run(mut self) -> Result<()> {
        let handlers = Arc::new(std::mem::take(&mut self.handlers));
        let consumers = self.into_consumers(&handlers, DEFAULT_CONCURRENCY).await?;
        let runs = consumers.into_iter().map(|(consumer, default_action)| {
            let handlers = handlers.clone();
            consumer.run_replying(async move |request| {
                handlers.find(&request, default_action)?(request).await
            })
        });
        try_join_all(runs).await?;
        Ok(())
    }

    /// Returns a consumer for each queue. If a queue serves exactly one action, its consumer is
    /// paired with that action's name.
    pub(crate) async fn into_consumers<H>(
        self,
        handlers: &Handlers<H>,
        default_concurrency: usize,
    ) -> Result<Vec<(Consumer, Option<&'static str>)>> {
        let Self { mut consumer, order, has_queue_per_action, .. } = self;
        let context = consumer.context.clone();
        let base_queue = &consumer.options.queue;
        context
            .topology
            .require_capability(base_queue, "actions", |capabilities| capabilities.replies)?;
        handlers.validate()?;

        let base_queue = base_queue.to_string();
        let names: Vec<_> = handlers.by_name.keys().copied().collect();
        let queues: Vec<_> = if has_queue_per_action {
            names.iter().map(|name| (format_action_queue(&base_queue, name), Some(*name))).collect()
        } else if let [only_name] = names[..] {
            vec![(base_queue, Some(only_name))]
        } else {
            vec![(base_queue, None)]
        };
        if order.is_some() {
            for (queue, _) in &queues {
                context.declare_queue(queue, order).await?;
            }
        }

        if !consumer.has_explicit_concurrency {
            consumer = consumer.concurrency(default_concurrency);
        }
        // Requests that this worker cannot start immediately remain available to other workers.
        consumer.requested_prefetch.get_or_insert(consumer.options.concurrency);
        let consumers = consumer.clone_for_queues(queues.iter().map(|(queue, _)| queue.as_str()));
        Ok(consumers.into_iter().zip(queues.iter().map(|(_, action)| *action)).collect())
    }
}

impl std::fmt::Debug for Worker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Worker")
            .field("queue", &self.consumer.options.queue)
            .field("actions", &self.handlers.by_name.keys())
            .finish_non_exhaustive()
    }
}

impl<H> Handlers<H> {
    pub(crate) fn add(&mut self, name: &'static str, handler: H) {
        if self.by_name.insert(name, handler).is_some() {
            self.duplicate_name = Some(name);
        }
    }

    /// Returns the handler for `request`. `default_action` applies if the request has no action
    /// header, so a client other than Lina can omit it on a queue that serves one action.
    pub(crate) fn find(
        &self,
        request: &Message,
        default_action: Option<&str>,
    ) -> Result<&H, Failure> {
        let header = request.header(wire::ACTION_HEADER).and_then(Value::as_str);
        let name = header.or(default_action).unwrap_or_default();
        self.by_name.get(name).ok_or_else(|| wire::create_unknown_action_failure(name))
    }

    fn validate(&self) -> Result<()> {
        if let Some(name) = self.duplicate_name {
            return Err(Error::invalid(format_args!(
                "the action {name:?} has two handlers; expected exactly one"
            )));
        }
        if self.by_name.is_empty() {
            return Err(Error::invalid("the worker has no handlers: add one with `on`"));
        }
        Ok(())
    }
}

impl<H> Default for Handlers<H> {
    fn default() -> Self {
        Self { by_name: BTreeMap::new(), duplicate_name: None }
    }
}
