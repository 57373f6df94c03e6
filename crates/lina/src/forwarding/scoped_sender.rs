//! A buffered sender whose forwarder stops when its owner drops it.

use std::ops::Deref;
use std::sync::Arc;

use lina_core::Destination;
use tokio_util::sync::DropGuard;

use super::{BufferedSender, ForwardingStatus, RejectionCallback};
use crate::context::Context;
use crate::node::NodeClient;

/// Dropping it stops the forwarder, and abandons the messages that are still buffered.
pub(crate) struct ScopedSender {
    sender: Arc<BufferedSender>,
    _stop_guard: DropGuard,
}

impl ScopedSender {
    /// Opens a sender to `destination` on `node` only.
    pub(crate) fn for_node(
        context: &Context,
        node: &Arc<NodeClient>,
        destination: Destination,
        status: Arc<ForwardingStatus>,
        on_rejection: Option<RejectionCallback>,
    ) -> Self {
        let context = context.create_child();
        let sender = BufferedSender::for_node(&context, node, destination, status, on_rejection);
        Self { sender, _stop_guard: context.stop_token.drop_guard() }
    }

    /// Opens a sender to `destination` on all of its nodes.
    #[cfg(feature = "once")]
    pub(crate) fn for_queue(
        context: &Context,
        destination: Destination,
        policy: super::StalledNodePolicy,
    ) -> Self {
        let context = context.create_child();
        let sender = BufferedSender::open(&context, destination, policy);
        Self { sender, _stop_guard: context.stop_token.drop_guard() }
    }

    /// Returns a reference to the sender that does not keep its forwarder running.
    pub(crate) fn clone_sender(&self) -> Arc<BufferedSender> {
        self.sender.clone()
    }
}

impl Deref for ScopedSender {
    type Target = BufferedSender;

    fn deref(&self) -> &BufferedSender {
        &self.sender
    }
}
