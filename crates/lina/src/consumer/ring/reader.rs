//! Reads one node of a ring in a separate task, so that a slow node delays no other.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use lina_core::transport::{Ack, Delivery, Subscription, Tag};
use lina_core::{Error, Result};
use tokio::time::sleep;

use super::session::{Command, ReaderStatus, Revocation, Session, SessionBatch, SharedBuffer};
use crate::consumer::subscribe_options::SubscribeOptions;
use crate::node::{
    ActiveSubscription, ErrorAction, NodeClient, Subscriber, SubscriptionDriver, start_renew_timer,
};
use crate::topology::Topology;

/// A reader unsubscribes from a node that is being drained after this long without a delivery.
const DRAIN_IDLE_TIMEOUT: Duration = Duration::from_millis(100);
/// How often `is_fetching` is read while nothing arrives, for a consumer that stops when idle.
const FETCH_POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(super) struct NodeReader {
    pub(super) topology: Arc<Topology>,
    pub(super) node: Arc<NodeClient>,
    pub(super) options: SubscribeOptions,
    pub(super) buffer: Arc<SharedBuffer>,
    pub(super) status: Arc<ReaderStatus>,
}

impl Subscriber for NodeReader {
    type Endpoint = NodeClient;

    async fn subscribe(&mut self) -> Result<Option<Box<dyn Subscription>>> {
        let mut layout_changes = self.topology.layout_state.subscribe();
        while self.should_unsubscribe() {
            // Having no subscription is not a failure during a ring change.
            self.report_result(Ok(()));
            let _ = layout_changes.changed().await;
        }
        self.options.subscribe(&self.node).await.map(Some)
    }

    async fn serve_subscription(
        &mut self,
        subscription: ActiveSubscription<'_, NodeClient>,
    ) -> Result<()> {
        self.report_result(Ok(()));
        let result = self.run_session(subscription).await;
        self.status.is_fetching.store(false, Ordering::SeqCst);
        result
    }

    fn handle_error(&mut self, error: &Error) -> ErrorAction {
        self.report_result(Err(error.clone()));
        ErrorAction::Retry
    }
}

impl NodeReader {
    /// Reads until the merged subscription closes. Returns an error if closing fails.
    pub(super) async fn run(mut self) -> Result<()> {
        let close_token = self.buffer.close_token.clone();
        let queue = self.options.queue.clone();
        let driver = SubscriptionDriver::new(self.node.clone(), "reading a node", queue);
        driver.run(&mut self, &close_token).await
    }

    fn report_result(&self, result: Result<()>) {
        *self.status.last_result.lock() = Some(result);
        self.buffer.changed.notify_one();
    }

    /// Returns true if a ring change requires consumers to finish this node's deliveries, and then
    /// to unsubscribe from it.
    fn should_unsubscribe(&self) -> bool {
        self.topology
            .get_layout()
            .is_ok_and(|layout| layout.should_unsubscribe(&self.options.queue, &self.node.name))
    }

    async fn run_session(
        &self,
        mut subscription: ActiveSubscription<'_, NodeClient>,
    ) -> Result<()> {
        let (session, mut commands) = Session::open(self.buffer.clone());
        let mut unacked_tags = BTreeSet::<Tag>::new();
        // It is 0 while the buffer holds a batch of this session.
        let mut requested_count = 1;
        let mut is_draining = false;
        let mut renew_timer = start_renew_timer();
        let mut layout_changes = self.topology.layout_state.subscribe();
        layout_changes.mark_changed();

        loop {
            self.status.is_fetching.store(subscription.inner().is_fetching(), Ordering::SeqCst);
            let node_tags: HashSet<Tag> = subscription.inner().take_revoked().into_iter().collect();
            if !node_tags.is_empty() {
                unacked_tags.retain(|tag| !node_tags.contains(tag));
                let revocation = Revocation { session: session.clone(), node_tags };
                self.buffer.revocations.lock().push(revocation);
            }

            tokio::select! {
                biased;
                Some(command) = commands.channel.recv() => match command {
                    Command::Receive(max_count) => requested_count = max_count,
                    Command::Ack(acks) => {
                        remove_acked_tags(&mut unacked_tags, &acks);
                        subscription.send_acks(&acks).await?;
                    }
                },
                () = self.buffer.close_token.cancelled() => {
                    if commands.channel.is_empty() {
                        break;
                    }
                }
                _ = renew_timer.tick() => {
                    subscription.renew_leases(&Vec::from_iter(unacked_tags.iter().copied())).await?;
                }
                _ = layout_changes.changed() => is_draining = self.should_unsubscribe(),
                deliveries = subscription.receive(requested_count), if requested_count > 0 => {
                    let deliveries = deliveries?;
                    unacked_tags.extend(deliveries.iter().map(|delivery| delivery.tag));
                    self.push_batch(&session, deliveries);
                    requested_count = 0;
                }
                () = sleep(DRAIN_IDLE_TIMEOUT), if is_draining && unacked_tags.is_empty() => break,
                () = sleep(FETCH_POLL_INTERVAL), if self.options.stops_when_idle && !is_draining => {}
            }
        }
        subscription.close().await
    }

    fn push_batch(&self, session: &Arc<Session>, deliveries: Vec<Delivery>) {
        let deliveries =
            deliveries.into_iter().map(|delivery| self.set_source_node(delivery)).collect();
        self.buffer.batches.lock().push_back(SessionBatch { session: session.clone(), deliveries });
        self.buffer.changed.notify_one();
    }

    /// Records this node in a request, because its reply address is valid only on this node.
    fn set_source_node(&self, mut delivery: Delivery) -> Delivery {
        if delivery.message.reply_to().is_some() {
            delivery.message = delivery.message.with_source_node(&self.node.name);
        }
        delivery
    }
}

fn remove_acked_tags(unacked_tags: &mut BTreeSet<Tag>, acks: &[Ack]) {
    for ack in acks {
        match *ack {
            Ack::One(tag) => {
                unacked_tags.remove(&tag);
            }
            Ack::Through(tag) => *unacked_tags = unacked_tags.split_off(&tag.saturating_add(1)),
        }
    }
}
