//! Middleware, which wraps each call of a handler.

use std::fmt;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use lina_core::Message;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Failure;

type HandlerResult = Result<(), Failure>;

/// Wraps a handler, for example for logging, auditing or filtering. Async closures implement it.
///
/// ```
/// # fn example(lina: lina::Lina) -> lina::Consumer {
/// use lina::{Message, Next};
///
/// lina.consumer("orders").wrap(async |message: Message, next: Next| {
///     let started_at = std::time::Instant::now();
///     let result = next.run(message).await;
///     println!("{result:?} after {:?}", started_at.elapsed());
///     result
/// })
/// # }
/// ```
pub trait Middleware: Send + Sync + 'static {
    /// Handles one attempt of one message, usually by calling `next`.
    ///
    /// For a batch handler, this is called concurrently for all messages of the batch, and `next`
    /// returns the result of the whole batch. Holding a lock across `next` then causes a deadlock.
    fn handle(
        &self,
        message: Message,
        next: Next,
    ) -> impl Future<Output = Result<(), Failure>> + Send;
}

impl<F, Fut> Middleware for F
where
    F: FnOnce(Message, Next) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = HandlerResult> + Send,
{
    fn handle(&self, message: Message, next: Next) -> impl Future<Output = HandlerResult> + Send {
        self.clone()(message, next)
    }
}

/// The dyn-compatible form of [`Middleware`].
pub(crate) trait Layer: Send + Sync {
    fn call(&self, message: Message, next: Next) -> BoxFuture<'_, HandlerResult>;
}

impl<M: Middleware> Layer for M {
    fn call(&self, message: Message, next: Next) -> BoxFuture<'_, HandlerResult> {
        self.handle(message, next).boxed()
    }
}

/// A consumer's middleware, outermost first.
pub(crate) type Layers = Arc<[Arc<dyn Layer>]>;

/// The remaining middleware, followed by the handler.
pub struct Next {
    layers: Layers,
    /// The index in `layers` of the middleware to call next.
    index: usize,
    handler: Box<dyn FnOnce(Message) -> BoxFuture<'static, HandlerResult> + Send>,
}

impl Next {
    pub(crate) fn new<Fut>(
        layers: &Layers,
        handler: impl FnOnce(Message) -> Fut + Send + 'static,
    ) -> Self
    where
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        Self {
            layers: layers.clone(),
            index: 0,
            handler: Box::new(|message| handler(message).boxed()),
        }
    }

    /// Calls the next middleware with `message`, or the handler if none remains.
    pub async fn run(mut self, message: Message) -> Result<(), Failure> {
        let layers = self.layers.clone();
        let Some(layer) = layers.get(self.index) else { return (self.handler)(message).await };
        self.index += 1;
        layer.call(message, self).await
    }
}

impl fmt::Debug for Next {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Next")
            .field("remaining_middleware_count", &(self.layers.len() - self.index))
            .finish_non_exhaustive()
    }
}

/// The first event in the middleware chain of one message of a batch.
enum ChainEvent {
    /// The message has passed all middleware, which now waits for the result of the batch.
    ReachedHandler(Message, oneshot::Sender<HandlerResult>),
    /// A middleware has returned this result before the message reached the handler.
    Returned(HandlerResult),
}

/// Sends the first event of a chain, and discards later ones.
#[derive(Clone)]
struct FirstEventSender(Arc<Mutex<Option<oneshot::Sender<ChainEvent>>>>);

impl FirstEventSender {
    fn send(&self, event: ChainEvent) {
        if let Some(sender) = self.0.lock().take() {
            let _ = sender.send(event);
        }
    }
}

/// Runs each of `messages` through `layers`, and calls `handler` once with those that pass.
///
/// If the middleware fails any message, `handler` is not called. A later message with the same key
/// would otherwise be handled before the failed one.
pub(crate) async fn run_batch_with_middleware<Fut: Future<Output = HandlerResult>>(
    layers: &Layers,
    messages: Vec<Message>,
    handler: impl FnOnce(Vec<Message>) -> Fut,
) -> HandlerResult {
    if layers.is_empty() {
        return handler(messages).await;
    }

    let mut chains = Vec::with_capacity(messages.len());
    let mut event_receivers = Vec::with_capacity(messages.len());
    for message in messages {
        let (event_sender, event_receiver) = oneshot::channel();
        chains.push(run_chain(layers, message, event_sender));
        event_receivers.push(event_receiver);
    }

    let (chain_results, ()) =
        tokio::join!(join_all(chains), run_batch_handler(event_receivers, handler));
    chain_results.into_iter().collect()
}

/// Runs `message` through `layers`. In place of a handler, it waits for the result of the batch.
fn run_chain(
    layers: &Layers,
    message: Message,
    event_sender: oneshot::Sender<ChainEvent>,
) -> impl Future<Output = HandlerResult> + use<> {
    let events = FirstEventSender(Arc::new(Mutex::new(Some(event_sender))));
    let handler_events = events.clone();
    let next = Next::new(layers, async move |message| {
        let (result_sender, result_receiver) = oneshot::channel();
        handler_events.send(ChainEvent::ReachedHandler(message, result_sender));
        result_receiver.await.unwrap_or_else(|_| Err(Failure::retry("the batch was cancelled")))
    });
    next.run(message).inspect(move |result| events.send(ChainEvent::Returned(result.clone())))
}

/// Waits for the first event of each chain, calls `handler`, and sends its result to the chains.
async fn run_batch_handler<Fut: Future<Output = HandlerResult>>(
    event_receivers: Vec<oneshot::Receiver<ChainEvent>>,
    handler: impl FnOnce(Vec<Message>) -> Fut,
) {
    let mut messages = Vec::new();
    let mut result_senders = Vec::new();
    let mut result = Ok(());
    for event in join_all(event_receivers).await.into_iter().flatten() {
        match event {
            ChainEvent::ReachedHandler(message, result_sender) => {
                messages.push(message);
                result_senders.push(result_sender);
            }
            ChainEvent::Returned(chain_result) => result = result.and(chain_result),
        }
    }

    if result.is_ok() && !messages.is_empty() {
        result = handler(messages).await;
    }
    for result_sender in result_senders {
        let _ = result_sender.send(result.clone());
    }
}
