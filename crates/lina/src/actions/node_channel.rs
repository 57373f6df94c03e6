//! A caller's resources on one node: a reply queue, and a sender for each request queue.

use std::collections::HashMap;
use std::sync::Arc;

use lina_core::transport::{Ack, Delivery, Source, Subscription};
use lina_core::{Destination, Error, ErrorKind, Message, Result};
use parking_lot::Mutex;

use super::reply_dispatcher::{ReplyDispatcher, RequestId};
use super::wire::{self, RawResult};
use crate::context::Context;
use crate::forwarding::{BufferedSender, ScopedSender};
use crate::node::{
    ActiveSubscription, ErrorAction, NodeClient, Subscriber, SubscriptionDriver, start_renew_timer,
};

/// The name of the reply subscription in log lines and in the gauge `lina_stalled`.
const ACTIVITY: &str = "calling";
const PREFETCH: usize = 8192;
const ACK_BATCH_MESSAGES: usize = 1024;
const ACK_BATCH_BYTES: usize = 8 << 20;

pub(super) struct NodeChannel {
    node: Arc<NodeClient>,
    context: Context,
    dispatcher: Arc<ReplyDispatcher>,
    /// The address of the reply queue, or the reason why there is no reply queue.
    reply_address: Mutex<Result<Arc<str>>>,
    senders: Mutex<HashMap<Destination, ScopedSender>>,
}

impl NodeChannel {
    pub(super) fn start(dispatcher: &Arc<ReplyDispatcher>, node: Arc<NodeClient>) -> Arc<Self> {
        let initial_error =
            Error::new(ErrorKind::Unreachable, format_args!("{} has not responded yet", node.name));
        let channel = Arc::new(Self {
            node,
            context: dispatcher.context.create_child(),
            dispatcher: dispatcher.clone(),
            reply_address: Mutex::new(Err(initial_error)),
            senders: Mutex::default(),
        });
        channel.context.spawn(channel.clone().receive_replies());
        channel
    }

    /// Stops the channel of a node that was removed from its ring.
    pub(super) fn close(&self) {
        self.context.stop_token.cancel();
        *self.reply_address.lock() = Err(Error::new(
            ErrorKind::Unreachable,
            format_args!("node {} was removed from its ring", self.node.name),
        ));
    }

    pub(super) fn reply_address(&self) -> Result<Arc<str>> {
        self.reply_address.lock().clone()
    }

    /// Returns the sender for `queue`, and opens it on first use. Requests are not spooled, because
    /// a request is useless after its deadline.
    pub(super) fn get_sender(&self, queue: &Destination) -> Arc<BufferedSender> {
        let mut senders = self.senders.lock();
        senders.entry(queue.clone()).or_insert_with(|| self.open_sender(queue)).clone_sender()
    }

    fn open_sender(&self, queue: &Destination) -> ScopedSender {
        let dispatcher = self.dispatcher.clone();
        let on_rejection = move |request: &Message, error: &Error| {
            // The call reports its own timeout at the deadline.
            if error.kind() != ErrorKind::Timeout {
                let result = Err(error.context("cannot send the request").into());
                dispatcher.dispatch_results([(RequestId::from_message(request), result)]);
            }
        };
        ScopedSender::for_node(
            &self.context,
            &self.node,
            queue.clone(),
            Arc::default(),
            Some(Box::new(on_rejection)),
        )
    }

    fn set_reply_address(&self, address: Result<Arc<str>>) {
        *self.reply_address.lock() = address;
        self.dispatcher.wake_all_calls();
    }

    /// Receives replies, and subscribes to a new reply queue after each failure.
    async fn receive_replies(self: Arc<Self>) {
        let driver = SubscriptionDriver::new(self.node.clone(), ACTIVITY, Destination::Replies);
        // Every error is retried, so the driver returns only when the channel is stopped.
        let _ = driver.run(&mut ReplySubscriber { channel: &self }, &self.context.stop_token).await;
    }
}

struct ReplySubscriber<'a> {
    channel: &'a NodeChannel,
}

impl Subscriber for ReplySubscriber<'_> {
    type Endpoint = NodeClient;

    async fn subscribe(&mut self) -> Result<Option<Box<dyn Subscription>>> {
        self.channel.node.subscribe(&Source::Replies, PREFETCH, false).await.map(Some)
    }

    /// Dispatches and acknowledges replies until `subscription` fails. It does not check the stop
    /// token, because [`Context::spawn`] cancels the whole task, and replies need no final acks.
    async fn serve_subscription(
        &mut self,
        mut subscription: ActiveSubscription<'_, NodeClient>,
    ) -> Result<()> {
        let address = subscription.inner().reply_address().ok_or_else(reply_queue_closed_error)?;
        self.channel.set_reply_address(Ok(address.into()));

        let mut renew_timer = start_renew_timer();
        let mut last_tag = 0;
        let mut unacked_count = 0;
        let mut unacked_bytes = 0;
        loop {
            let is_renewal_due = tokio::select! {
                biased;
                _ = renew_timer.tick() => true,
                deliveries = subscription.receive(ACK_BATCH_MESSAGES) => {
                    let deliveries = deliveries?;
                    last_tag = deliveries.last().ok_or_else(reply_queue_closed_error)?.tag;
                    unacked_count += deliveries.len();
                    for delivery in &deliveries {
                        unacked_bytes += delivery.message.body().len();
                    }
                    let results = deliveries.into_iter().map(parse_delivery);
                    self.channel.dispatcher.dispatch_results(results);
                    false
                }
            };

            let is_ack_due = unacked_count >= ACK_BATCH_MESSAGES
                || unacked_bytes >= ACK_BATCH_BYTES
                || (is_renewal_due && unacked_count > 0);
            if is_ack_due {
                subscription.send_acks(&[Ack::Through(last_tag)]).await?;
                unacked_count = 0;
                unacked_bytes = 0;
            }
            if is_renewal_due {
                subscription.renew_leases(&[]).await?;
            }
        }
    }

    fn handle_error(&mut self, error: &Error) -> ErrorAction {
        if self.channel.reply_address().is_ok() {
            // Buffered requests have the old reply address. Their calls will resend them.
            self.channel.senders.lock().clear();
        }
        self.channel.set_reply_address(Err(error.clone()));
        ErrorAction::Retry
    }
}

fn reply_queue_closed_error() -> Error {
    Error::new(ErrorKind::Unreachable, "the reply queue was closed")
}

fn parse_delivery(delivery: Delivery) -> (Option<RequestId>, RawResult) {
    let request_id = RequestId::from_message(&delivery.message);
    let result = match delivery.defect {
        Some(decode_error) => Err(decode_error.into()),
        None => wire::decode_status(delivery.message),
    };
    (request_id, result)
}
