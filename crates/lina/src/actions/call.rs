//! One call in progress: sends its requests, and collects their results until the deadline.
//!
//! A request with an order id is sent only after the previous request with that id has a result.
//! This preserves their order on any broker, with any number of workers, and across queues.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{OptionFuture, select_all};
use lina_core::{Destination, Error, ErrorKind, Message, Result};
use tokio::time::Instant;

use super::node_channel::NodeChannel;
use super::reply_dispatcher::{PendingCall, ReplyDispatcher, RequestId};
use super::wire::RawResult;
use super::{ActionError, time_left};
use crate::context::OwnedContext;
use crate::forwarding::BufferedSender;
use crate::runtime::{closed_error, deadline_after};
use crate::telemetry::{SpanFactory, metrics};

struct Request {
    /// `None` once the request has a result, or if it is invalid.
    message: Option<Message>,
    /// An index into [`Call::queues`].
    queue_index: usize,
    /// The index of the next request with the same order id.
    next_in_order: Option<usize>,
    /// An index into [`Call::reply_queues`], once the request has been sent.
    reply_queue_index: Option<usize>,
}

struct RequestQueue {
    destination: Destination,
    /// The indexes of the requests that are ready to be sent.
    unsent: VecDeque<usize>,
}

#[derive(Clone)]
struct ReplyQueue {
    channel: Arc<NodeChannel>,
    address: Arc<str>,
}

impl ReplyQueue {
    /// Returns false if the channel has lost this queue, so that its replies will never arrive.
    fn is_open(&self) -> bool {
        self.channel.reply_address().is_ok_and(|current| current == self.address)
    }
}

impl PartialEq for ReplyQueue {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.channel, &other.channel) && self.address == other.address
    }
}

/// A node that can accept the requests for one queue.
struct AvailableNode {
    reply_queue: ReplyQueue,
    sender: Arc<BufferedSender>,
}

pub(super) struct Call {
    dispatcher: Arc<ReplyDispatcher>,
    id: u64,
    pending_call: Arc<PendingCall>,
    deadline: Instant,
    requests: Vec<Request>,
    queues: Vec<RequestQueue>,
    /// The reply queues of the sent requests. An element is `None` once its queue is closed.
    reply_queues: Vec<Option<ReplyQueue>>,
    /// The results that have not been returned yet, with their request indexes.
    ready_results: VecDeque<(usize, RawResult)>,
    /// The number of requests that have no result.
    remaining_count: usize,
    span: tracing::Span,
    /// Keeps the client open.
    _context: OwnedContext,
}

impl Call {
    /// Each request has an index into `queues`, and its message or its encoding error.
    pub(super) fn new(
        context: &OwnedContext,
        queues: &[Destination],
        requests: Vec<(usize, Result<Message>)>,
        timeout: Duration,
    ) -> Result<Self> {
        for queue in queues {
            context
                .topology
                .require_capability(queue, "actions", |capabilities| capabilities.replies)?;
        }
        if context.stop_token.is_cancelled() {
            return Err(closed_error());
        }

        let dispatcher = context.get_service(|| ReplyDispatcher::start(context));
        let (id, pending_call) = dispatcher.register_call(requests.len());
        // A call from an action's handler must not outlast that action's deadline.
        let deadline =
            deadline_after(time_left().map_or(timeout, |remaining| remaining.min(timeout)));
        let span = match queues.first() {
            Some(queue) => SpanFactory(&*context.topology, queue).create_send_span(requests.len()),
            None => tracing::Span::none(),
        };
        let mut call = Self {
            dispatcher,
            id,
            pending_call,
            deadline,
            requests: Vec::with_capacity(requests.len()),
            queues: queues
                .iter()
                .map(|queue| RequestQueue { destination: queue.clone(), unsent: VecDeque::new() })
                .collect(),
            reply_queues: Vec::new(),
            ready_results: VecDeque::new(),
            remaining_count: requests.len(),
            span,
            _context: context.clone(),
        };
        call.add_requests(requests);
        Ok(call)
    }

    fn add_requests(&mut self, requests: Vec<(usize, Result<Message>)>) {
        let mut last_index_by_order_id = HashMap::new();
        for (index, (queue_index, encoded)) in requests.into_iter().enumerate() {
            let prepared = encoded.and_then(|mut message| {
                SpanFactory::prepare_message(&self.span, &mut message)?;
                Ok(message)
            });
            let message = match prepared {
                Ok(message) => Some(message),
                Err(error) => {
                    self.pending_call.set_result(index, Err(error.into()));
                    None
                }
            };

            let order_id = message.as_ref().and_then(Message::key);
            match order_id.and_then(|id| last_index_by_order_id.insert(id.to_owned(), index)) {
                Some(previous_index) => self.requests[previous_index].next_in_order = Some(index),
                None => self.queues[queue_index].unsent.push_back(index),
            }
            self.requests.push(Request {
                message,
                queue_index,
                next_in_order: None,
                reply_queue_index: None,
            });
        }
    }

    /// Waits for the next result, and returns it with its request's index. Each request gets
    /// exactly one result. Cancelling the future loses none.
    pub(super) async fn next_result(&mut self) -> Option<(usize, RawResult)> {
        while self.ready_results.is_empty() && self.remaining_count > 0 {
            self.send_and_wait().await;
        }
        self.ready_results.pop_front()
    }

    /// Waits for all results, and returns them in the order of the requests.
    pub(super) async fn collect_results(mut self) -> Vec<RawResult> {
        let mut results = Vec::with_capacity(self.requests.len());
        while let Some(indexed_result) = self.next_result().await {
            results.push(indexed_result);
        }
        results.sort_unstable_by_key(|(index, _)| *index);
        results.into_iter().map(|(_, result)| result).collect()
    }

    /// Processes new results, and sends the requests that are ready. If no result is ready, it then
    /// waits for a reply, free buffer capacity, a change of a channel, or the deadline.
    async fn send_and_wait(&mut self) {
        self.process_new_results();
        self.requeue_lost_requests();
        let nodes_by_queue: Vec<_> =
            self.queues.iter().map(|queue| self.find_available_nodes(&queue.destination)).collect();
        if Instant::now() >= self.deadline {
            self.fail_with_timeout(&nodes_by_queue);
            return;
        }

        // If nothing has been sent, fail immediately on errors other than `Unreachable`, such as a
        // wrong password: a retry cannot succeed before the deadline.
        let mut errors = nodes_by_queue.iter().filter_map(|nodes| nodes.as_ref().err());
        if self.reply_queues.is_empty()
            && let Some(error) = errors.find(|error| error.kind() != ErrorKind::Unreachable)
        {
            self.fail_remaining(&error.clone().into());
            return;
        }

        // These futures are created before sending, so that no notification is missed.
        let status_changes: Vec<_> = nodes_by_queue
            .iter()
            .flatten()
            .flatten()
            .map(|node| Box::pin(node.sender.status.changed.notified()))
            .collect();
        let mut needs_capacity = false;
        for (queue_index, nodes) in nodes_by_queue.iter().enumerate() {
            if let Ok(nodes) = nodes {
                self.send_requests(queue_index, nodes);
                needs_capacity |= !self.queues[queue_index].unsent.is_empty();
            }
        }
        if !self.ready_results.is_empty() {
            return;
        }

        let capacity_freed = OptionFuture::from(needs_capacity.then(|| select_all(status_changes)));
        let context = &self.dispatcher.context;
        let next_event = async {
            tokio::select! {
                biased;
                () = self.pending_call.wakeup.notified() => Ok(()),
                Some(_) = capacity_freed => Ok(()),
                () = context.stop_token.cancelled() => Err(closed_error()),
            }
        };
        if let Some(Err(error)) = context.runtime.timeout_at(self.deadline, next_event).await {
            self.fail_remaining(&error.into());
        }
    }

    /// Returns the nodes that can accept requests for `queue` now, or the reason why none can.
    fn find_available_nodes(&self, queue: &Destination) -> Result<Vec<AvailableNode>> {
        let mut nodes = Vec::new();
        let mut channel_error: Option<Error> = None;
        for channel in self.dispatcher.get_channels(queue)? {
            match channel.reply_address() {
                Ok(address) => nodes.push(AvailableNode {
                    sender: channel.get_sender(queue),
                    reply_queue: ReplyQueue { channel, address },
                }),
                // `Unreachable` takes precedence: that node may recover before the deadline.
                Err(error) => {
                    if channel_error.as_ref().map(Error::kind) != Some(ErrorKind::Unreachable) {
                        channel_error = Some(error);
                    }
                }
            }
        }
        if nodes.is_empty()
            && let Some(error) = channel_error
        {
            return Err(error);
        }

        let is_healthy = |node: &AvailableNode| node.sender.status.last_error().is_none();
        if nodes.len() > 1 && nodes.iter().any(is_healthy) {
            nodes.retain(is_healthy);
        }
        // The call id is random, so calls with few requests are spread across the nodes.
        let first_index = self.id as usize % nodes.len().max(1);
        nodes.rotate_left(first_index);
        Ok(nodes)
    }

    /// Marks as unsent the requests whose reply queue has been closed.
    fn requeue_lost_requests(&mut self) {
        for (reply_queue_index, reply_queue) in self.reply_queues.iter_mut().enumerate() {
            if reply_queue.as_ref().is_none_or(ReplyQueue::is_open) {
                continue;
            }
            *reply_queue = None;
            for (index, request) in self.requests.iter_mut().enumerate().rev() {
                if request.reply_queue_index == Some(reply_queue_index) {
                    request.reply_queue_index = None;
                    self.queues[request.queue_index].unsent.push_front(index);
                }
            }
        }
    }

    /// Moves new results to `ready_results`, and unblocks the requests that are ordered after them.
    fn process_new_results(&mut self) {
        for (index, result) in self.pending_call.take_new_results() {
            self.requests[index].message = None;
            if let Some(next_index) = self.requests[index].next_in_order {
                self.queues[self.requests[next_index].queue_index].unsent.push_back(next_index);
            }
            self.remaining_count -= 1;
            self.ready_results.push_back((index, result));
        }
    }

    /// Distributes the unsent requests of one queue evenly among `nodes`. Requests that do not fit
    /// in the nodes' buffers remain unsent.
    fn send_requests(&mut self, queue_index: usize, nodes: &[AvailableNode]) {
        for (node_index, node) in nodes.iter().enumerate() {
            let reply_queue_index = self.get_or_insert_reply_queue(&node.reply_queue);
            let unsent = &mut self.queues[queue_index].unsent;
            let max_count = unsent.len().div_ceil(nodes.len() - node_index);

            // The iterator is lazy, so it removes only the requests that the buffer accepts.
            let indexes = std::iter::from_fn(|| unsent.pop_front()).take(max_count);
            let mut messages = indexes.filter_map(|index| {
                let request = &mut self.requests[index];
                request.reply_queue_index = Some(reply_queue_index);
                let message = request
                    .message
                    .clone()?
                    .with_reply_to(&node.reply_queue.address)
                    .with_correlation_id(RequestId { call_id: self.id, index }.to_correlation_id())
                    .with_deadline(Some(self.deadline.into_std()));
                Some(message)
            });
            node.sender.append_until_full(&mut messages);
        }
    }

    /// Returns the index of `reply_queue` in `reply_queues`.
    fn get_or_insert_reply_queue(&mut self, reply_queue: &ReplyQueue) -> usize {
        let index = self.reply_queues.iter().position(|known| known.as_ref() == Some(reply_queue));
        index.unwrap_or_else(|| {
            self.reply_queues.push(Some(reply_queue.clone()));
            self.reply_queues.len() - 1
        })
    }

    /// Fails the remaining requests with a timeout. Its cause is the first error of any node.
    fn fail_with_timeout(&mut self, nodes_by_queue: &[Result<Vec<AvailableNode>>]) {
        for (queue_index, queue) in self.queues.iter().enumerate() {
            let timeout_count = self
                .requests
                .iter()
                .filter(|request| request.queue_index == queue_index && request.message.is_some())
                .count();
            metrics::record_action_timeouts(&queue.destination, timeout_count);
        }

        let cause = nodes_by_queue.iter().find_map(|nodes| match nodes {
            Ok(nodes) => nodes.iter().find_map(|node| node.sender.status.last_error()),
            Err(error) => Some(error.clone()),
        });
        self.fail_remaining(&ActionError::Timeout(cause));
    }

    /// Sets `error` as the result of every request that has none.
    fn fail_remaining(&mut self, error: &ActionError<Message>) {
        SpanFactory::mark_failed(&self.span);
        for index in 0..self.requests.len() {
            self.pending_call.set_result(index, Err(error.clone()));
        }
        self.process_new_results();
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.dispatcher.unregister_call(self.id);
    }
}
