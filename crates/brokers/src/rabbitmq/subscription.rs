//! A subscription to a queue: it takes deliveries from its [`Reader`] task, and sends acks.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lina_core::transport::{Ack, Delivery, Source, Subscription, Tag, async_trait};
use lina_core::{Error, ErrorKind, Result};
use tokio_util::task::AbortOnDropHandle;

use super::connection::Connection;
use super::names::get_queue_name;
use super::queue_type::{self, QueueType};
use super::queues::{self, DeclareMode};
use super::reader::{Reader, ReaderOptions, SubscriptionState};
use super::{Node, consume, frames};
use crate::net::socket::WriteQueue;

/// Opens a shared, exclusive or reply subscription.
pub(super) async fn open(
    node: Arc<Node>,
    source: &Source,
    prefetch: usize,
) -> Result<Box<dyn Subscription>> {
    let mut connection = Connection::open(&node.endpoint).await?;
    let source_queue = source.queue().map(get_queue_name);
    let queue_type = match source_queue {
        Some(queue) => queue_type::require_consumable(&mut connection, queue).await?,
        None => QueueType::Classic,
    };

    // This server-named queue is either the connection's marker queue or the reply queue.
    let response = queues::try_declare(&mut connection, "", DeclareMode::Exclusive).await?;
    let (queue, marker_queue) = match (source_queue, response) {
        (Some(queue), Ok(response)) => (queue.to_owned(), Some(response.name)),
        // The marker queue is optional, because the user may lack the permission to create it.
        (Some(queue), Err(_)) => (queue.to_owned(), None),
        (None, Ok(response)) => (response.name, None),
        (None, Err(reason)) => return Err(connection.create_close_error(&reason)),
    };

    let outgoing = connection.outgoing.clone();
    let reply_address = source_queue.is_none().then(|| queue.clone());
    let is_exclusive = matches!(source, Source::Exclusive(_));
    let options = ReaderOptions { queue, queue_type, marker_queue, is_exclusive, prefetch };
    let mut reader = Reader::new(connection, node, options);
    reader.try_start().await?;

    Ok(Box::new(RabbitMqSubscription {
        state: reader.state.clone(),
        outgoing,
        reply_address,
        initial_credit: Some(reader.prefetch),
        max_renewed_tag: 0,
        reader_task: AbortOnDropHandle::new(tokio::spawn(reader.run())),
    }))
}

struct RabbitMqSubscription {
    state: Arc<SubscriptionState>,
    outgoing: WriteQueue,
    reply_address: Option<String>,
    reader_task: AbortOnDropHandle<Result<()>>,
    /// The prefetch minus the number of deliveries received. `None` after the first ack.
    initial_credit: Option<usize>,
    /// The highest tag that has been passed to `renew_leases`.
    max_renewed_tag: Tag,
}

impl RabbitMqSubscription {
    async fn stop_reader(&mut self) -> Result<()> {
        self.state.close_token.cancel();
        (&mut self.reader_task).await.map_err(|error| Error::new(ErrorKind::Unreachable, error))?
    }
}

#[async_trait]
impl Subscription for RabbitMqSubscription {
    async fn receive(&mut self, max_count: usize) -> Result<Vec<Delivery>> {
        let batch = self.state.buffer.receive(max_count).await?;
        if let Some(credit) = &mut self.initial_credit {
            *credit = credit.saturating_sub(batch.len());
        }
        Ok(batch)
    }

    async fn ack(&mut self, acks: &[Ack]) -> Result<()> {
        self.state.buffer.check_error()?;
        self.initial_credit = None;
        self.state.recent_acks.lock().record_batch(acks.len());
        self.outgoing.enqueue(frames::encode_acks(acks)).await;
        Ok(())
    }

    async fn stop_receiving(&mut self) -> Result<()> {
        // A cancel preserves the order only if no delivery can be in flight.
        if self.initial_credit.take() == Some(0) {
            self.outgoing.enqueue(consume::encode_cancel()).await;
        }
        Ok(())
    }

    /// RabbitMQ has no leases. This periodic call closes a subscription that has finished draining.
    async fn renew_leases(&mut self, unacked: &[Tag]) -> Result<()> {
        let SubscriptionState { buffer, is_draining, can_restore_prefetch, .. } = &*self.state;
        buffer.check_error()?;

        // A delivery that has been unacknowledged since the previous call could stall a drain.
        let has_slow_delivery = unacked.iter().any(|tag| *tag <= self.max_renewed_tag);
        self.max_renewed_tag = unacked.iter().copied().fold(self.max_renewed_tag, Tag::max);
        if !has_slow_delivery && can_restore_prefetch.load(Relaxed) {
            is_draining.store(true, Relaxed);
        }

        if is_draining.load(Relaxed) && buffer.is_empty() && unacked.is_empty() {
            self.stop_reader().await?;
            let error = Error::new(
                ErrorKind::Unreachable,
                "resubscribing to adjust the prefetch to the size of the messages",
            );
            self.state.buffer.set_error(error.clone());
            return Err(error);
        }
        Ok(())
    }

    fn is_fetching(&self) -> bool {
        self.state.is_fetching.load(Relaxed)
    }

    async fn close(mut self: Box<Self>) -> Result<()> {
        self.state.buffer.check_error()?;
        self.stop_reader().await
    }

    fn reply_address(&self) -> Option<&str> {
        self.reply_address.as_deref()
    }
}
