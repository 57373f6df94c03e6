//! The public API for sending actions and receiving their results.

use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use lina_core::{Destination, Message, Result};

use super::call::Call;
use super::{Action, ActionBatch, ActionError, ActionResult, Outcome, format_action_queue, wire};
use crate::context::OwnedContext;

/// Sends actions to workers, and waits for their results. It is cheap to create and to clone: all
/// callers of one [`Lina`](crate::Lina) share their connections.
///
/// One deadline covers connecting, sending and waiting. An action may run twice if a worker or the
/// broker fails, and may still run after its call has been dropped.
#[derive(Clone)]
pub struct Caller {
    pub(super) context: OwnedContext,
    queue: String,
    has_queue_per_action: bool,
}

pub(crate) fn create_caller(context: &OwnedContext, queue: &str) -> Caller {
    Caller { context: context.clone(), queue: queue.into(), has_queue_per_action: false }
}

impl Caller {
    /// Sends each action to `QUEUE.NAME`, for workers with
    /// [the same setting](super::Worker::queue_per_action).
    #[must_use]
    pub fn queue_per_action(mut self) -> Self {
        self.has_queue_per_action = true;
        self
    }

    /// Runs `action`, and waits at most `timeout` for its result.
    pub async fn call<A: Action>(&self, action: A, timeout: Duration) -> ActionResult<A> {
        let mut call = self.start_call(std::slice::from_ref(&action), timeout)?;
        let (_, result) = call.next_result().await.ok_or(ActionError::Timeout(None))?;
        wire::decode_reply::<A>(result)
    }

    /// Runs `actions` concurrently, and returns within `timeout` with one outcome for each, in the
    /// same order. It fails only if the queue name is invalid, the broker does not support replies,
    /// or Lina has been shut down.
    pub async fn send_all<A: Action>(
        &self,
        actions: impl IntoIterator<Item = A>,
        timeout: Duration,
    ) -> Result<Vec<Outcome<A>>> {
        let actions: Vec<_> = actions.into_iter().collect();
        let call = self.start_call(&actions, timeout)?;
        let results = call.collect_results().await;
        let outcomes =
            actions.into_iter().zip(results).enumerate().map(|(index, (action, result))| Outcome {
                index,
                action,
                result: wire::decode_reply::<A>(result),
            });
        Ok(outcomes.collect())
    }

    /// Like [`send_all`](Self::send_all), but yields each outcome as soon as it is available.
    /// `timeout` starts immediately, and requests are sent only while the stream is polled.
    pub fn stream_all<A: Action>(
        &self,
        actions: impl IntoIterator<Item = A>,
        timeout: Duration,
    ) -> Result<BoxStream<'static, Outcome<A>>> {
        let actions: Vec<_> = actions.into_iter().collect();
        let results = stream_results(self.start_call(&actions, timeout)?);
        let mut actions: Vec<_> = actions.into_iter().map(Some).collect();
        let outcomes = results.filter_map(move |(index, result)| {
            let outcome = actions[index].take().map(|action| Outcome {
                index,
                action,
                result: wire::decode_reply::<A>(result),
            });
            std::future::ready(outcome)
        });
        Ok(outcomes.boxed())
    }

    /// Creates an empty list for actions of several types.
    pub fn mix(&self) -> ActionBatch {
        ActionBatch::new(self.clone())
    }

    /// Like [`stream_all`](Self::stream_all), for requests and replies that are plain messages.
    /// A request's key is its order id. Each result is yielded with the index of its request.
    #[allow(clippy::type_complexity)]
    pub fn stream_requests(
        &self,
        requests: impl IntoIterator<Item = Message>,
        timeout: Duration,
    ) -> Result<BoxStream<'static, (usize, Result<Message, ActionError<Message>>)>> {
        let queue = self.context.topology.parse_destination(&self.queue)?;
        let requests = requests.into_iter().map(|request| (0, Ok(request))).collect();
        Ok(stream_results(Call::new(&self.context, &[queue], requests, timeout)?))
    }

    fn start_call<A: Action>(&self, actions: &[A], timeout: Duration) -> Result<Call> {
        let requests = actions.iter().map(|action| (0, wire::encode_request(action))).collect();
        Call::new(&self.context, &[self.resolve_queue(A::NAME)?], requests, timeout)
    }

    /// Returns the queue for the action `action_name`.
    pub(super) fn resolve_queue(&self, action_name: &str) -> Result<Destination> {
        let topology = &self.context.topology;
        if self.has_queue_per_action {
            topology.parse_destination(&format_action_queue(&self.queue, action_name))
        } else {
            topology.parse_destination(&self.queue)
        }
    }
}

fn stream_results(call: Call) -> BoxStream<'static, (usize, wire::RawResult)> {
    stream::unfold(call, |mut call| async { Some((call.next_result().await?, call)) })
        .fuse()
        .boxed()
}

impl std::fmt::Debug for Caller {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Caller").field("queue", &self.queue).finish_non_exhaustive()
    }
}
