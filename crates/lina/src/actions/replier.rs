//! Runs a consumer whose handler returns a reply, and sends those replies.

use std::sync::Arc;
use std::time::Duration;

use lina_core::{Destination, ErrorKind, Message, Result};
use parking_lot::Mutex;

use super::DEADLINE;
use super::node_cache::NodeCache;
use super::wire::{self, ErrorReply};
use crate::consumer::{Consumer, Failure, Layers, Next, Panic, catch_panic_with_timeout};
use crate::context::{Context, OwnedContext};
use crate::forwarding::ScopedSender;

/// Sends all replies of one client, over one connection to each node.
#[derive(Clone)]
pub(crate) struct Replier(Arc<ReplySenders>);

struct ReplySenders {
    context: Context,
    by_node: Mutex<NodeCache<ScopedSender>>,
}

impl ReplySenders {
    fn start(context: &Context) -> Arc<Self> {
        let senders = Arc::new(Self { context: context.clone(), by_node: Mutex::default() });
        context.spawn(senders.clone().prune_on_ring_change());
        senders
    }

    /// Drops the senders of removed nodes, which would otherwise reconnect indefinitely.
    async fn prune_on_ring_change(self: Arc<Self>) {
        let topology = &self.context.topology;
        let mut layout_changes = topology.layout_state.subscribe();
        while layout_changes.changed().await.is_ok() {
            self.by_node.lock().remove_obsolete(topology);
        }
    }

    /// Returns the sender to the node that delivered `request`.
    fn get_sender(&self, request: &Message) -> Result<Arc<ScopedSender>> {
        // The node is resolved under the lock, so that a pruned node is not inserted again.
        let mut by_node = self.by_node.lock();
        let node = self.context.topology.get_node(request.source_node().unwrap_or_default())?;
        Ok(by_node.get_or_insert_with(&node, || {
            let status = Arc::default();
            Arc::new(ScopedSender::for_node(
                &self.context,
                &node,
                Destination::Replies,
                status,
                None,
            ))
        }))
    }
}

impl Replier {
    pub(crate) fn for_client(context: &OwnedContext) -> Self {
        Self(context.get_service(|| ReplySenders::start(context)))
    }

    /// Sends `reply` to the reply address of `request`, if it has one. Returns when the broker has
    /// confirmed the reply, or when the request's deadline has passed.
    pub(crate) async fn send(&self, request: &Message, reply: Message) -> Result<(), Failure> {
        let Some(address) = request.reply_to() else { return Ok(()) };
        let publish_with_fallback = async {
            match self.publish_reply(request, address, reply).await {
                Err(error)
                    if matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Undeliverable) =>
                {
                    let fallback = wire::create_error_reply(error.context("cannot send the reply"));
                    self.publish_reply(request, address, fallback).await
                }
                result => result,
            }
        };

        let error = match run_with_deadline(request, publish_with_fallback).await {
            Ok(Ok(())) | Err(DeadlineExceeded) => return Ok(()),
            Ok(Err(error)) => error,
        };
        if request.deadline().is_none() || error.kind() == ErrorKind::Closed {
            return Err(error.into());
        }
        if !request.is_past_deadline() {
            tracing::warn!("cannot send a reply, so its caller will time out: {error}");
        }
        Ok(())
    }

    async fn publish_reply(
        &self,
        request: &Message,
        address: &str,
        mut reply: Message,
    ) -> Result<()> {
        if let Some(correlation_id) = request.correlation_id() {
            reply = reply.with_correlation_id(correlation_id);
        }
        reply = reply.with_reply_to(address);
        reply.prepare_for_send()?;

        let sender = self.0.get_sender(request)?;
        let seq = sender.append(reply.with_deadline(request.deadline()), Duration::MAX).await?;
        let topology = &self.0.context.topology;
        if topology.single_node().is_some() {
            sender.wait_confirmed(seq).await
        } else {
            // Without a timeout, replies to an unreachable node would use up the concurrency that
            // requests from the other nodes need.
            topology.with_timeout(sender.wait_confirmed(seq)).await
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the request's deadline has passed")]
pub(crate) struct DeadlineExceeded;

/// Runs `future`, and cancels it at the deadline of `request`. Inside `future`,
/// [`time_left`](super::time_left) refers to that deadline.
pub(crate) async fn run_with_deadline<T>(
    request: &Message,
    future: impl Future<Output = T>,
) -> Result<T, DeadlineExceeded> {
    let future = DEADLINE.scope(request.deadline(), future);
    match request.deadline() {
        Some(_) if request.is_past_deadline() => Err(DeadlineExceeded),
        Some(deadline) => {
            tokio::time::timeout_at(deadline.into(), future).await.map_err(|_| DeadlineExceeded)
        }
        None => Ok(future.await),
    }
}

/// Returns the reply that reports `failure`, or `None` if `request` must be retried or
/// dead-lettered instead.
pub(crate) fn create_failure_reply(request: &Message, failure: &Failure) -> Option<Message> {
    request.reply_to()?;
    if let Some(ErrorReply { reply, .. }) = failure.cause() {
        return Some(reply.clone());
    }
    // Without a deadline, it is unknown whether a caller is waiting.
    request.deadline()?;
    Some(match failure.cause() {
        Some(Panic(panic_message)) => wire::create_panic_reply(panic_message),
        None => wire::create_error_reply(failure),
    })
}

impl Consumer {
    /// Like [`run`](Self::run), but sends the message that `handler` returns to the request's reply
    /// address, if it has one. The request is acknowledged once the broker has confirmed the reply.
    ///
    /// If the request is from a [`Caller`](super::Caller), a failure is sent as the reply and is
    /// never retried, and the handler is cancelled at the deadline.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let lina = Lina::builder().broker("memory:").open().await?;
    /// use futures_util::StreamExt;
    ///
    /// let to_uppercase = async |request: Message| Ok(Message::new(request.text()?.to_uppercase()));
    /// tokio::spawn(lina.consumer("upper").run_replying(to_uppercase));
    ///
    /// let timeout = Duration::from_secs(30);
    /// let mut replies = lina.caller("upper").stream_requests([Message::new("emma")], timeout)?;
    /// let (_, reply) = replies.next().await.unwrap();
    /// assert_eq!(reply.unwrap().text()?, "EMMA");
    /// # Ok(()) }
    /// ```
    pub async fn run_replying<F, Fut>(mut self, handler: F) -> Result<()>
    where
        F: FnOnce(Message) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<Message, Failure>> + Send + 'static,
    {
        let layers = self.take_layers();
        // The timeout applies only to the handler, and not to sending the reply.
        let timeout = self.options.handler_timeout.take();
        let replier = Replier::for_client(&self.context);
        self.run_jobs(move |mut requests| {
            let layers = layers.clone();
            let handler = handler.clone();
            let replier = replier.clone();
            async move {
                let Some(request) = requests.pop() else { return Ok(()) };
                let handling = catch_panic_with_timeout(
                    timeout,
                    run_middleware(&layers, request.clone(), handler),
                );
                let reply = match run_with_deadline(&request, handling).await.map(Result::flatten) {
                    Err(DeadlineExceeded) => return Ok(()),
                    Ok(Ok(reply)) => reply,
                    Ok(Err(failure)) => create_failure_reply(&request, &failure).ok_or(failure)?,
                };
                Ok(replier.send(&request, reply).await?)
            }
        })
        .await
    }
}

/// Runs `handler` inside the middleware `layers`, and returns its reply.
async fn run_middleware<Fut>(
    layers: &Layers,
    request: Message,
    handler: impl FnOnce(Message) -> Fut + Send + 'static,
) -> Result<Message, Failure>
where
    Fut: Future<Output = Result<Message, Failure>> + Send + 'static,
{
    if layers.is_empty() {
        return handler(request).await;
    }

    // Middleware returns no value, so the reply is passed through a shared cell.
    let reply_cell = Arc::new(Mutex::new(None));
    let handler_cell = reply_cell.clone();
    let next = Next::new(layers, async move |request| {
        let reply = handler(request).await?;
        *handler_cell.lock() = Some(reply);
        Ok(())
    });
    next.run(request).await?;

    let reply = reply_cell.lock().take();
    Ok(reply.unwrap_or_else(|| {
        wire::create_error_reply(
            "the worker's middleware returned Ok, but the handler produced no reply",
        )
    }))
}
