//! Merges the nodes of a ring into one subscription, which fails only when all nodes have failed.

mod reader;
mod session;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use lina_core::transport::{Ack, Delivery, Subscription, Tag, async_trait};
use lina_core::{ErrorKind, Result};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::subscribe_options::SubscribeOptions;
use crate::node::NodeClient;
use crate::topology::{LayoutState, QueueUsage, Topology};
use reader::NodeReader;
use session::{Command, ReaderStatus, Session, SharedBuffer};

pub(super) struct MergedSubscription {
    topology: Arc<Topology>,
    layout_changes: watch::Receiver<LayoutState>,
    options: SubscribeOptions,
    readers: Vec<ReaderHandle>,
    buffer: Arc<SharedBuffer>,
    /// The unacknowledged deliveries, by the tag that this subscription has assigned.
    unacked: BTreeMap<Tag, NodeDelivery>,
    last_tag: Tag,
}

/// The task that reads one node. Dropping this aborts it.
struct ReaderHandle {
    node: Arc<NodeClient>,
    status: Arc<ReaderStatus>,
    task: AbortOnDropHandle<Result<()>>,
}

impl ReaderHandle {
    async fn join(self, timeout: Duration) -> Result<()> {
        let Self { node, task, .. } = self;
        node.with_probe_timeout(timeout, async {
            task.await.map_err(crate::runtime::map_join_error)?
        })
        .await
    }
}

/// Identifies a delivery on its node.
struct NodeDelivery {
    session: Arc<Session>,
    tag: Tag,
}

impl MergedSubscription {
    /// Returns once one node has accepted a subscription.
    pub(super) async fn open(topology: Arc<Topology>, options: SubscribeOptions) -> Result<Self> {
        topology.usage_registry.register_usage(&options.queue, QueueUsage::Reading).await?;
        topology.wait_for_source_nodes(&options.queue).await?;

        let mut layout_changes = topology.layout_state.subscribe();
        layout_changes.mark_changed();
        let mut subscription = Self {
            topology,
            layout_changes,
            options,
            readers: Vec::new(),
            buffer: Arc::default(),
            unacked: BTreeMap::new(),
            last_tag: 0,
        };
        loop {
            subscription.update_readers()?;
            let is_subscribed =
                |reader: &ReaderHandle| matches!(*reader.status.last_result.lock(), Some(Ok(())));
            if subscription.readers.iter().any(is_subscribed) {
                return Ok(subscription);
            }
            subscription.wait_for_change().await;
        }
    }

    async fn wait_for_change(&mut self) {
        // The clone leaves the change unseen for `update_readers`.
        let mut layout_changes = self.layout_changes.clone();
        tokio::select! {
            () = self.buffer.changed.notified() => {}
            _ = layout_changes.changed() => {}
        }
    }

    /// Starts and aborts readers to match the ring's layout. Fails if every reader has failed.
    fn update_readers(&mut self) -> Result<()> {
        if self.layout_changes.has_changed().unwrap_or(false) {
            self.layout_changes.mark_unchanged();
            let nodes = self.topology.get_source_nodes(&self.options.queue)?;
            self.readers.retain(|reader| nodes.contains(&reader.node));
            for node in nodes {
                if self.readers.iter().all(|reader| reader.node != node) {
                    self.start_reader(node);
                }
            }
        }
        self.check_readers()
    }

    fn start_reader(&mut self, node: Arc<NodeClient>) {
        let status = Arc::<ReaderStatus>::default();
        let reader = NodeReader {
            topology: self.topology.clone(),
            node: node.clone(),
            options: self.options.clone(),
            buffer: self.buffer.clone(),
            status: status.clone(),
        };
        let task = AbortOnDropHandle::new(tokio::spawn(reader.run()));
        self.readers.push(ReaderHandle { node, status, task });
    }

    /// Fails if every reader has failed. It prefers an error other than `Unreachable`, which is
    /// more specific.
    fn check_readers(&self) -> Result<()> {
        let mut errors = Vec::new();
        for reader in &self.readers {
            match &*reader.status.last_result.lock() {
                Some(Err(error)) => errors.push(error.clone()),
                Some(Ok(())) | None => return Ok(()),
            }
        }
        match errors.into_iter().min_by_key(|error| error.kind() == ErrorKind::Unreachable) {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// Takes up to `max_count` buffered deliveries, and replaces their tags.
    fn take_deliveries(&mut self, max_count: usize) -> Vec<Delivery> {
        let mut deliveries = Vec::new();
        let mut batches = self.buffer.batches.lock();
        while deliveries.len() < max_count
            && let Some(mut batch) = batches.pop_front()
        {
            if batch.session.is_closed() {
                continue;
            }

            let take_count = batch.deliveries.len().min(max_count - deliveries.len());
            for mut delivery in batch.deliveries.drain(..take_count) {
                self.last_tag += 1;
                let original = NodeDelivery { session: batch.session.clone(), tag: delivery.tag };
                self.unacked.insert(self.last_tag, original);
                delivery.tag = self.last_tag;
                deliveries.push(delivery);
            }

            if batch.deliveries.is_empty() {
                batch.session.send_command(Command::Receive(max_count));
            } else {
                batches.push_back(batch);
            }
        }
        deliveries
    }
}

/// The acks for each session, with the tags of its node.
#[derive(Default)]
struct SessionAcks(Vec<(Arc<Session>, Vec<Ack>)>);

impl SessionAcks {
    /// Appends `ack`. A cumulative ack replaces a cumulative ack that directly precedes it.
    fn push(&mut self, session: Arc<Session>, ack: Ack) {
        match self.0.iter_mut().rfind(|(other, _)| Arc::ptr_eq(other, &session)) {
            Some((_, acks)) => {
                acks.pop_if(|last| matches!((*last, ack), (Ack::Through(_), Ack::Through(_))));
                acks.push(ack);
            }
            None => self.0.push((session, vec![ack])),
        }
    }

    fn send(self) {
        for (session, acks) in self.0 {
            session.send_command(Command::Ack(acks));
        }
    }
}

#[async_trait]
impl Subscription for MergedSubscription {
    async fn receive(&mut self, max_count: usize) -> Result<Vec<Delivery>> {
        loop {
            self.update_readers()?;
            let deliveries = self.take_deliveries(max_count);
            if !deliveries.is_empty() {
                return Ok(deliveries);
            }
            self.wait_for_change().await;
        }
    }

    async fn ack(&mut self, acks: &[Ack]) -> Result<()> {
        let mut session_acks = SessionAcks::default();
        for ack in acks {
            match *ack {
                Ack::One(tag) => {
                    if let Some(delivery) = self.unacked.remove(&tag) {
                        session_acks.push(delivery.session, Ack::One(delivery.tag));
                    }
                }
                Ack::Through(tag) => {
                    let remaining = self.unacked.split_off(&tag.saturating_add(1));
                    for delivery in std::mem::replace(&mut self.unacked, remaining).into_values() {
                        session_acks.push(delivery.session, Ack::Through(delivery.tag));
                    }
                }
            }
        }
        session_acks.send();
        Ok(())
    }

    /// Each reader renews the leases of its own node.
    async fn renew_leases(&mut self, _unacked_tags: &[Tag]) -> Result<()> {
        self.update_readers()
    }

    fn take_revoked(&mut self) -> Vec<Tag> {
        let mut revoked_tags = Vec::new();
        if self.buffer.has_closed_session.swap(false, Ordering::SeqCst) {
            let revoked = self.unacked.extract_if(.., |_, delivery| delivery.session.is_closed());
            revoked_tags.extend(revoked.map(|(tag, _)| tag));
        }

        let revocations = std::mem::take(&mut *self.buffer.revocations.lock());
        for revocation in revocations {
            for batch in self.buffer.batches.lock().iter_mut() {
                batch
                    .deliveries
                    .retain(|delivery| !revocation.contains(&batch.session, delivery.tag));
            }
            let revoked = self
                .unacked
                .extract_if(.., |_, delivery| revocation.contains(&delivery.session, delivery.tag));
            revoked_tags.extend(revoked.map(|(tag, _)| tag));
        }
        revoked_tags
    }

    fn is_fetching(&self) -> bool {
        self.readers.iter().any(|reader| reader.status.is_fetching.load(Ordering::SeqCst))
            || self
                .topology
                .node_factory
                .blob_store
                .as_ref()
                .is_some_and(|store| store.has_active_fetch())
    }

    /// Succeeds if any node closes cleanly. The other nodes redeliver their unacknowledged messages.
    async fn close(self: Box<Self>) -> Result<()> {
        self.buffer.close_token.cancel();
        // This is shorter than the caller's timeout, so one unresponsive node cannot fail the call.
        let timeout = self.topology.broker_timeout() / 2;
        let results = join_all(self.readers.into_iter().map(|reader| reader.join(timeout))).await;

        for error in results.iter().filter_map(|result| result.as_ref().err()) {
            tracing::warn!(queue = %self.options.queue, "the last acks may be lost: {error}");
        }
        results.into_iter().reduce(Result::or).unwrap_or(Ok(()))
    }
}
