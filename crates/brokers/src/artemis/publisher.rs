//! Publishes messages to Artemis.
//!
//! Artemis can reject one message and store the next, so each batch is sent in a transaction.

use std::sync::Arc;

use lina_core::transport::{PublishError, Publisher, async_trait};
use lina_core::{Destination, Error, ErrorKind, Message, Result};

use super::connection::Connection;
use super::errors::check_outcome;
use super::link::{LinkHandle, LinkKind};
use super::{durable, mapping};
use crate::amqp10::encoder::Encoder;
use crate::amqp10::frames::code;
use crate::amqp10::types::AmqpValue;
use crate::common::allocate_frame_buffer;
use crate::common::confirm_tracker::ConfirmTracker;
use crate::common::management::priority::OrderCache;
use crate::common::serial_publisher::{self, BatchWriter, BlockedReason};
use crate::net::url::BrokerUrl;

const NO_CREDIT_REASON: &str = "the link has no credit; the address or the disk is full";

pub(super) async fn open_publisher(broker_url: &Arc<BrokerUrl>) -> Result<Box<dyn Publisher>> {
    let connection = Connection::open(broker_url).await?;
    let blocked_reason = BlockedReason::default();
    let writer = ArtemisWriter {
        broker_url: broker_url.clone(),
        connection,
        blocked_reason: blocked_reason.clone(),
        sender_links: Vec::new(),
        coordinator_link: None,
        next_transaction_id: None,
        declared_orders: OrderCache::default(),
    };
    Ok(serial_publisher::spawn_publisher(writer, mapping::validate_message, blocked_reason))
}

struct ArtemisWriter {
    broker_url: Arc<BrokerUrl>,
    connection: Connection,
    blocked_reason: BlockedReason,
    sender_links: Vec<(Destination, LinkHandle)>,
    coordinator_link: Option<LinkHandle>,
    /// An unused transaction. It is declared together with the previous commit, to save a round
    /// trip.
    next_transaction_id: Option<Vec<u8>>,
    declared_orders: OrderCache,
}

impl ArtemisWriter {
    async fn get_or_attach_sender(&mut self, destination: &Destination) -> Result<LinkHandle> {
        if let Some((_, link)) = self.sender_links.iter().find(|(target, _)| target == destination)
        {
            return Ok(*link);
        }

        let kind = match destination {
            Destination::Replies => LinkKind::AnonymousSender,
            _ => LinkKind::Sender(destination),
        };
        let link = self.connection.attach_link(kind).await?.handle;
        self.sender_links.push((destination.clone(), link));
        Ok(link)
    }

    async fn get_or_attach_coordinator(&mut self) -> Result<LinkHandle> {
        if let Some(link) = self.coordinator_link {
            return Ok(link);
        }
        let link = self.connection.attach_link(LinkKind::Coordinator).await?.handle;
        self.coordinator_link = Some(link);
        Ok(link)
    }

    /// Waits until `link` has at least `min_credit`, and returns its credit.
    async fn wait_for_credit(&mut self, link: LinkHandle, min_credit: usize) -> Result<usize> {
        while self.connection.get_credit(link) < min_credit {
            *self.blocked_reason.lock() = Some(NO_CREDIT_REASON);
            self.connection.read_event().await?;
        }
        *self.blocked_reason.lock() = None;
        Ok(self.connection.get_credit(link))
    }

    /// Commits `transaction_id`, if given, and declares the next transaction.
    async fn commit_and_begin(&mut self, transaction_id: Option<&[u8]>) -> Result<()> {
        let coordinator = self.get_or_attach_coordinator().await?;
        self.wait_for_credit(coordinator, 2).await?;

        let mut out = Vec::new();
        let mut request_count = 0;
        if let Some(transaction_id) = transaction_id {
            let discharge = encode_coordinator_request(code::DISCHARGE, |fields| {
                let is_rollback = false;
                fields.binary(transaction_id).bool(is_rollback);
            });
            self.connection.put_transfer(&mut out, coordinator, None, &discharge);
            request_count += 1;
        }
        let declare = encode_coordinator_request(code::DECLARE, |_| ());
        self.connection.put_transfer(&mut out, coordinator, None, &declare);
        request_count += 1;
        self.connection.socket.write_queue.enqueue(out).await;

        for _ in 0..request_count {
            let disposition = self.connection.wait_for_frame(code::DISPOSITION).await?;
            let [_, _, _, _, delivery_state] = disposition.fields();
            check_outcome(&self.connection.socket, delivery_state)?;
            if delivery_state.descriptor() == Some(code::DECLARED)
                && let [AmqpValue::Binary(declared_id)] = delivery_state.fields()
            {
                self.next_transaction_id = Some(declared_id.into());
            }
        }
        Ok(())
    }

    /// Sends `messages` on `link`, and waits for the outcome of each one.
    async fn transfer_messages(
        &mut self,
        destination: &Destination,
        link: LinkHandle,
        transaction_id: Option<&[u8]>,
        messages: &[Message],
    ) -> Result<(), PublishError> {
        let has_marker = async {
            let marker_queue = durable::format_priority_marker(destination.name());
            durable::has_queue(&self.broker_url, &marker_queue).await
        };
        let order = self.declared_orders.get_order(destination, messages, has_marker).await?;
        let mut confirm_tracker = ConfirmTracker::default();
        let (first_sequence_number, mut confirms) =
            confirm_tracker.register_batch(messages.len())?;

        let mut out = allocate_frame_buffer(messages);
        let mut sections = Vec::new();
        let mut base_delivery_id = None;
        for message in messages {
            sections.clear();
            match destination {
                Destination::Replies => mapping::put_reply(&mut sections, message.clone()),
                _ => mapping::put_message(&mut sections, message, destination, order),
            }
            let delivery_id =
                self.connection.put_transfer(&mut out, link, transaction_id, &sections);
            base_delivery_id.get_or_insert(delivery_id);
        }
        self.connection.socket.write_queue.enqueue(out).await;

        // Converts a delivery id to an index into `messages`.
        let get_index = |delivery_id: AmqpValue<'_>| {
            delivery_id.as_uint().unwrap_or(0).wrapping_sub(base_delivery_id.unwrap_or(0)) as usize
        };
        loop {
            let read_result = tokio::select! {
                biased;
                batch_result = &mut confirms => return batch_result,
                read_result = self.connection.wait_for_frame(code::DISPOSITION) => read_result,
            };
            let disposition = match read_result {
                Ok(disposition) => disposition,
                Err(error) => {
                    confirm_tracker.fail_pending_batches(error);
                    continue;
                }
            };

            let [_, first_id, last_id, _, delivery_state] = disposition.fields();
            let first_index = get_index(first_id);
            let last_index =
                if last_id == AmqpValue::Null { first_index } else { get_index(last_id) };
            let outcome = match check_outcome(&self.connection.socket, delivery_state) {
                // The caller has disconnected, so its reply queue is deleted. Discard the reply.
                Err(error)
                    if *destination == Destination::Replies
                        && error.kind() == ErrorKind::Unreachable =>
                {
                    Ok(())
                }
                outcome => outcome,
            };
            for index in first_index..=last_index.min(messages.len()) {
                let sequence_number = first_sequence_number + index as u64;
                confirm_tracker.record_result(sequence_number, false, outcome.clone());
            }
        }
    }

    /// Publishes `chunk`, for which `link` must have enough credit.
    async fn write_chunk(
        &mut self,
        destination: &Destination,
        link: LinkHandle,
        chunk: &[Message],
    ) -> Result<(), PublishError> {
        // No transaction is needed: a single message cannot leave a gap, and requests and replies
        // have no order guarantee.
        if chunk.len() == 1 || *destination == Destination::Replies || chunk[0].deadline().is_some()
        {
            return self.transfer_messages(destination, link, None, chunk).await;
        }

        if self.next_transaction_id.is_none() {
            self.commit_and_begin(None).await?;
        }
        let transaction_id = self.next_transaction_id.take().unwrap_or_default();
        // After a failure the transaction is not committed, so no message counts as confirmed.
        self.transfer_messages(destination, link, Some(&transaction_id), chunk)
            .await
            .map_err(|publish_error| publish_error.error)?;
        self.commit_and_begin(Some(&transaction_id)).await?;
        Ok(())
    }
}

/// Encodes a message whose body is a `declare` or a `discharge`.
fn encode_coordinator_request(
    descriptor: u64,
    encode_fields: impl FnOnce(&mut Encoder<'_>),
) -> Vec<u8> {
    let mut sections = Vec::new();
    Encoder::new(&mut sections).descriptor(code::VALUE).list(descriptor, encode_fields);
    sections
}

#[async_trait]
impl BatchWriter for ArtemisWriter {
    async fn write_batch(
        &mut self,
        destination: &Destination,
        messages: Vec<Message>,
    ) -> Result<(), PublishError> {
        let link = self.get_or_attach_sender(destination).await?;
        let mut confirmed_count = 0;
        while confirmed_count < messages.len() {
            // Limit each transaction to the available credit. A transaction that waits for more
            // credit could deadlock, because its own uncommitted messages may fill the address.
            let credit = self
                .wait_for_credit(link, 1)
                .await
                .map_err(|error| PublishError::new(confirmed_count, error))?;
            let chunk = &messages[confirmed_count..messages.len().min(confirmed_count + credit)];

            if let Err(mut publish_error) = self.write_chunk(destination, link, chunk).await {
                publish_error.confirmed_count += confirmed_count;
                return Err(serial_publisher::downgrade_batch_error(publish_error, chunk.len()));
            }
            confirmed_count += chunk.len();
        }
        Ok(())
    }

    async fn wait_for_connection_error(&mut self) -> Error {
        loop {
            if let Err(error) = self.connection.read_event().await {
                return error;
            }
        }
    }
}
