//! Implements `Subscription` for queues and replies. The task in `puller` performs the I/O.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use lina_core::transport::{Ack, Delivery, Subscription, Tag, async_trait};
use lina_core::{Destination, ErrorKind, Result};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::connection::{Connection, SubscriptionId};
use super::puller::{PullSource, Puller, SubscriptionState};
use super::queue::Queue;
use super::{control_stream, recovery};
use crate::common::create_task_exited_error;

pub(super) enum ConsumeMode {
    Shared,
    /// The subscription pulls only while it holds the queue's lock.
    Exclusive,
}

pub(super) async fn open_queue(
    mut connection: Connection,
    destination: &Destination,
    mode: ConsumeMode,
    prefetch: usize,
) -> Result<Box<dyn Subscription>> {
    let queue = Queue::get_for_consuming(&mut connection, destination).await?;
    let consumer_info = queue.ensure_consumer(&mut connection).await?;
    if consumer_info["config"]["max_deliver"] == 1 {
        let cause = format_args!(
            "the consumer {} has max_deliver 1, so a restart would lose its unacknowledged \
             messages; expected at least 2, or -1",
            queue.consumer
        );
        return Err(connection.create_error(ErrorKind::Refused, cause));
    }

    let lock_stream = match mode {
        ConsumeMode::Shared => None,
        ConsumeMode::Exclusive => Some(control_stream::ensure_stream(&mut connection).await?),
    };
    let state = SubscriptionState {
        is_fetching: recovery::has_messages(&consumer_info).into(),
        ..SubscriptionState::default()
    };
    Ok(spawn_puller(connection, Some(PullSource { queue, lock_stream }), state, prefetch))
}

pub(super) async fn open_replies(mut connection: Connection) -> Result<Box<dyn Subscription>> {
    connection.subscribe(&format_reply_address(&connection), SubscriptionId::Deliveries);
    connection.flush().await?;
    Ok(spawn_puller(connection, None, SubscriptionState::default(), 0))
}

fn format_reply_address(connection: &Connection) -> String {
    format!("{}-replies", connection.inbox)
}

fn spawn_puller(
    connection: Connection,
    source: Option<PullSource>,
    state: SubscriptionState,
    prefetch: usize,
) -> Box<dyn Subscription> {
    let state = Arc::new(state);
    let (ack_sender, ack_receiver) = mpsc::unbounded_channel();
    let reply_address = source.is_none().then(|| format_reply_address(&connection));
    let puller = Puller::new(connection, state.clone(), prefetch);
    let task = AbortOnDropHandle::new(tokio::spawn(puller.run(source, ack_receiver)));
    Box::new(NatsSubscription { state, ack_sender, task, reply_address })
}

struct NatsSubscription {
    state: Arc<SubscriptionState>,
    ack_sender: mpsc::UnboundedSender<Vec<Ack>>,
    task: AbortOnDropHandle<Result<()>>,
    reply_address: Option<String>,
}

#[async_trait]
impl Subscription for NatsSubscription {
    async fn receive(&mut self, max: usize) -> Result<Vec<Delivery>> {
        let deliveries = self.state.buffer.receive(max).await;
        self.state.deliveries_received.notify_one();
        deliveries
    }

    async fn ack(&mut self, acks: &[Ack]) -> Result<()> {
        self.state.buffer.check_error()?;
        self.ack_sender.send(acks.into()).map_err(create_task_exited_error)
    }

    /// The task renews the leases, so this only reports a failure of the task.
    async fn renew_leases(&mut self, _: &[Tag]) -> Result<()> {
        self.state.buffer.check_error()
    }

    fn is_fetching(&self) -> bool {
        self.state.is_fetching.load(Ordering::Relaxed) || !self.state.buffer.is_empty()
    }

    async fn close(self: Box<Self>) -> Result<()> {
        let Self { ack_sender, task, .. } = *self;
        drop(ack_sender);
        task.await.map_err(create_task_exited_error)?
    }

    fn reply_address(&self) -> Option<&str> {
        self.reply_address.as_deref()
    }
}
