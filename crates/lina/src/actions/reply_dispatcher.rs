//! Matches replies to the pending calls of one client, and owns its channel to each node.

use std::collections::HashMap;
use std::sync::Arc;

use lina_core::{Destination, Message, Result};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::node_cache::NodeCache;
use super::node_channel::NodeChannel;
use super::wire::RawResult;
use crate::context::Context;

/// Identifies one request of one call. It is sent as the request's correlation id.
#[derive(Clone, Copy)]
pub(super) struct RequestId {
    pub(super) call_id: u64,
    pub(super) index: usize,
}

impl RequestId {
    /// Parses the correlation id of `message`. Returns `None` if it is missing or invalid.
    pub(super) fn from_message(message: &Message) -> Option<Self> {
        let (call_id, index) = message.correlation_id()?.split_once('.')?;
        Some(Self { call_id: u64::from_str_radix(call_id, 16).ok()?, index: index.parse().ok()? })
    }

    pub(super) fn to_correlation_id(self) -> String {
        format!("{:016x}.{}", self.call_id, self.index)
    }
}

/// Collects the results of one call: at most one for each of its requests.
pub(super) struct PendingCall {
    replies: Mutex<ReplyState>,
    /// Notified when a result arrives, and when the state of any channel changes.
    pub(super) wakeup: Notify,
}

struct ReplyState {
    /// By request index.
    has_result: Vec<bool>,
    /// The results that the call has not taken yet, with their request indexes.
    new_results: Vec<(usize, RawResult)>,
}

impl PendingCall {
    fn new(request_count: usize) -> Self {
        let replies =
            ReplyState { has_result: vec![false; request_count], new_results: Vec::new() };
        Self { replies: Mutex::new(replies), wakeup: Notify::new() }
    }

    /// Stores `result`, unless `index` is out of range or that request already has a result.
    pub(super) fn set_result(&self, index: usize, result: RawResult) {
        let mut replies = self.replies.lock();
        if replies.has_result.get(index) == Some(&false) {
            replies.has_result[index] = true;
            replies.new_results.push((index, result));
        }
    }

    pub(super) fn take_new_results(&self) -> Vec<(usize, RawResult)> {
        std::mem::take(&mut self.replies.lock().new_results)
    }
}

pub(super) struct ReplyDispatcher {
    pub(super) context: Context,
    /// By call id.
    calls: Mutex<HashMap<u64, Arc<PendingCall>>>,
    channels: Mutex<NodeCache<NodeChannel>>,
}

impl ReplyDispatcher {
    pub(super) fn start(context: &Context) -> Arc<Self> {
        let dispatcher = Arc::new(Self {
            context: context.clone(),
            calls: Mutex::default(),
            channels: Mutex::default(),
        });
        let this = dispatcher.clone();
        context.runtime.tokio_handle().spawn(async move {
            this.context.stop_token.run_until_cancelled(this.prune_on_ring_change()).await;
            // Each channel refers to the dispatcher, so this breaks a reference cycle.
            this.channels.lock().clear();
        });
        dispatcher
    }

    /// Registers a call with `request_count` requests, and returns its random id and its results.
    pub(super) fn register_call(&self, request_count: usize) -> (u64, Arc<PendingCall>) {
        let pending_call = Arc::new(PendingCall::new(request_count));
        let mut calls = self.calls.lock();
        let mut call_id = rand::random();
        while calls.contains_key(&call_id) {
            call_id = rand::random();
        }
        calls.insert(call_id, pending_call.clone());
        (call_id, pending_call)
    }

    /// Later replies to this call are ignored.
    pub(super) fn unregister_call(&self, call_id: u64) {
        self.calls.lock().remove(&call_id);
    }

    /// Returns a channel to each node that accepts requests for `queue`, and starts missing ones.
    pub(super) fn get_channels(
        self: &Arc<Self>,
        queue: &Destination,
    ) -> Result<Vec<Arc<NodeChannel>>> {
        let nodes = self.context.topology.get_routing_table(queue)?.nodes;
        let mut channels = self.channels.lock();
        let get_channel =
            |node| channels.get_or_insert_with(&node, || NodeChannel::start(self, node.clone()));
        Ok(nodes.into_iter().map(get_channel).collect())
    }

    /// Passes each result to its call, and wakes those calls. A result with no registered call is
    /// ignored.
    pub(super) fn dispatch_results(
        &self,
        results: impl IntoIterator<Item = (Option<RequestId>, RawResult)>,
    ) {
        let mut calls_to_wake: Vec<Arc<PendingCall>> = Vec::new();
        let calls = self.calls.lock();
        for (request_id, result) in results {
            let Some(RequestId { call_id, index }) = request_id else { continue };
            let Some(call) = calls.get(&call_id) else { continue };
            call.set_result(index, result);
            if !calls_to_wake.last().is_some_and(|last| Arc::ptr_eq(last, call)) {
                calls_to_wake.push(call.clone());
            }
        }
        drop(calls);

        for call in calls_to_wake {
            call.wakeup.notify_one();
        }
    }

    pub(super) fn wake_all_calls(&self) {
        for call in self.calls.lock().values() {
            call.wakeup.notify_one();
        }
    }

    /// Closes the channels of removed nodes, and wakes all calls, whenever the rings change.
    async fn prune_on_ring_change(&self) {
        let topology = &self.context.topology;
        let mut layout_changes = topology.layout_state.subscribe();
        topology.wait_for_first_poll().await;
        loop {
            for channel in self.channels.lock().remove_obsolete(topology) {
                channel.close();
            }
            self.wake_all_calls();
            let _ = layout_changes.changed().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn request_id_round_trips_through_correlation_id() {
        let correlation_id = RequestId { call_id: 0xabc, index: 12 }.to_correlation_id();
        assert_eq!(correlation_id, "0000000000000abc.12");

        let reply = Message::new("").with_correlation_id(correlation_id);
        let parsed = RequestId::from_message(&reply).unwrap();
        assert_eq!((parsed.call_id, parsed.index), (0xabc, 12));
        assert!(RequestId::from_message(&reply.with_correlation_id("other")).is_none());
    }

    #[test]
    fn duplicate_and_out_of_range_results_are_ignored() {
        let call = PendingCall::new(2);
        call.set_result(1, Ok(Message::new("first")));
        call.set_result(2, Ok(Message::new("out of range")));
        let results = call.take_new_results();
        assert!(matches!(&results[..], [(1, Ok(reply))] if reply.text().unwrap() == "first"));

        call.set_result(1, Ok(Message::new("duplicate")));
        assert!(call.take_new_results().is_empty());
    }
}
