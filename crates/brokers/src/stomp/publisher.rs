//! Publishes messages over STOMP.
//!
//! On ActiveMQ, a batch is sent in a transaction. Requests, replies, and all messages on HornetQ
//! are confirmed by individual receipts.

use std::sync::Arc;
use std::time::Duration;

use lina_core::transport::{Order, PublishError, Publisher, async_trait};
use lina_core::{Destination, Error, Message, Result};

use super::activemq::SubscriptionRestorer;
use super::clock::{self, ClockSample};
use super::connection::{Connection, RECEIPT};
use super::dialect::Product;
use super::errors::convert_error_frame;
use super::frames::{self, Command, Frame};
use super::mapping::{self, SendTarget};
use super::{BrokerContext, hornetq};
use crate::common::allocate_frame_buffer;
use crate::common::confirm_tracker::ConfirmTracker;
use crate::common::error_condition::ErrorCondition;
use crate::common::management::priority::OrderCache;
use crate::common::serial_publisher::{self, BatchWriter};

/// The header with the transaction id. A connection has only one transaction at a time.
const TRANSACTION: (&str, &str) = ("transaction", "batch");
/// The age at which a sample of the broker's clock is replaced.
const CLOCK_SAMPLE_TTL: Duration = Duration::from_secs(60);

pub(super) async fn open_publisher(broker: Arc<BrokerContext>) -> Result<Box<dyn Publisher>> {
    let connection = Connection::open(&broker).await?;
    let dialect = broker.dialect;
    let validate_message = move |message: &Message| mapping::validate_message(dialect, message);
    let writer = StompWriter {
        broker,
        connection,
        clock_sample: None,
        declared_orders: OrderCache::default(),
        subscription_restorer: SubscriptionRestorer::default(),
    };
    Ok(serial_publisher::spawn_publisher(writer, validate_message, Arc::default()))
}

struct StompWriter {
    broker: Arc<BrokerContext>,
    connection: Connection,
    /// Converts a request's deadline to the `expires` header, which uses the broker's clock.
    clock_sample: Option<ClockSample>,
    declared_orders: OrderCache,
    subscription_restorer: SubscriptionRestorer,
}

impl StompWriter {
    async fn refresh_clock_sample(&mut self) -> Result<()> {
        if self.clock_sample.is_none_or(|sample| sample.sampled_at.elapsed() >= CLOCK_SAMPLE_TTL) {
            self.clock_sample = clock::read_broker_clock(&self.broker).await?;
        }
        Ok(())
    }

    async fn write_in_transaction(
        &mut self,
        destination: &Destination,
        messages: &[Message],
        order: Order,
    ) -> Result<()> {
        let target = SendTarget::for_destination(self.broker.dialect, destination);
        let mut out = allocate_frame_buffer(messages);
        frames::put_frame(&mut out, "BEGIN", &[TRANSACTION]);
        for (index, message) in messages.iter().enumerate() {
            let is_last = index + 1 == messages.len();
            let headers: &[_] = if is_last { &[TRANSACTION, RECEIPT] } else { &[TRANSACTION] };
            mapping::put_send(&mut out, &target, headers, message, order);
        }
        // An error for any message either precedes the last message's receipt, or fails the commit.
        self.connection.send_with_receipt(out).await?;

        let mut commit = Vec::new();
        frames::put_frame(&mut commit, "COMMIT", &[TRANSACTION, RECEIPT]);
        self.connection.send_with_receipt(commit).await
    }

    /// Sends `messages` without a transaction, and waits for the receipt or error of each one.
    async fn write_with_receipts(
        &mut self,
        destination: &Destination,
        messages: Vec<Message>,
        order: Order,
    ) -> Result<(), PublishError> {
        let mut confirm_tracker = ConfirmTracker::default();
        let (first_sequence_number, mut confirms) =
            confirm_tracker.register_batch(messages.len())?;

        let dialect = self.broker.dialect;
        let target = SendTarget::for_destination(dialect, destination);
        let mut out = allocate_frame_buffer(&messages);
        for (sequence_number, message) in (first_sequence_number..).zip(messages) {
            if *destination == Destination::Replies {
                let (reply_address, reply) = message.into_addressed_reply();
                let reply_target = SendTarget::for_reply(dialect, &reply_address);
                self.put_send_with_receipt(&mut out, &reply_target, sequence_number, &reply, order);
            } else {
                self.put_send_with_receipt(&mut out, &target, sequence_number, &message, order);
            }
        }
        self.connection.socket.write_queue.enqueue(out).await;

        loop {
            let read_result = tokio::select! {
                biased;
                batch_result = &mut confirms => return batch_result,
                read_result = self.connection.read_frame() => read_result,
            };
            match read_result {
                Ok(frame) => self.record_response(&mut confirm_tracker, destination, &frame),
                Err(error) => confirm_tracker.fail_pending_batches(error),
            }
        }
    }

    /// Appends a `SEND` frame whose receipt id is `sequence_number`.
    fn put_send_with_receipt(
        &self,
        out: &mut Vec<u8>,
        target: &SendTarget,
        sequence_number: u64,
        message: &Message,
        order: Order,
    ) {
        let mut number_buffer = itoa::Buffer::new();
        let receipt_header = ("receipt", number_buffer.format(sequence_number));
        if let Some(deadline) = message.deadline()
            && let Some(clock_sample) = self.clock_sample
        {
            let expires = clock_sample.convert_to_broker_millis(deadline).to_string();
            let headers = [receipt_header, ("expires", &expires)];
            mapping::put_send(out, target, &headers, message, order);
        } else {
            mapping::put_send(out, target, &[receipt_header], message, order);
        }
    }

    /// Passes a `RECEIPT` or an `ERROR` to `confirm_tracker`. Ignores any other frame.
    fn record_response(
        &self,
        confirm_tracker: &mut ConfirmTracker,
        destination: &Destination,
        frame: &Frame,
    ) {
        let socket = &self.connection.socket;
        match (frame.command, frame.get_numeric_header("receipt-id")) {
            (Command::Receipt, Some(sequence_number)) => {
                confirm_tracker.record_result(sequence_number, false, Ok(()));
            }
            (Command::Error, Some(sequence_number)) => {
                let error = convert_error_frame(socket, frame);
                // If the caller has disconnected, its reply destination is deleted. Discard the
                // reply.
                let is_discarded_reply = *destination == Destination::Replies
                    && ErrorCondition::DestinationNotFound.is_cause_of(&error);
                let result = if is_discarded_reply { Ok(()) } else { Err(error) };
                confirm_tracker.record_result(sequence_number, false, result);
            }
            (Command::Error, None) => {
                confirm_tracker.fail_pending_batches(convert_error_frame(socket, frame))
            }
            _ => {}
        }
    }
}

#[async_trait]
impl BatchWriter for StompWriter {
    async fn write_batch(
        &mut self,
        destination: &Destination,
        messages: Vec<Message>,
    ) -> Result<(), PublishError> {
        let dialect = self.broker.dialect;
        let message_count = messages.len();
        let has_deadline = messages.iter().any(|message| message.deadline().is_some());
        let is_reply_batch = *destination == Destination::Replies;
        let is_topic = matches!(destination, Destination::Topic(_));

        if has_deadline && !is_reply_batch {
            self.refresh_clock_sample().await?;
        }
        let has_marker = async {
            Ok(dialect.capabilities.priority
                && hornetq::has_priority_marker(&self.broker, destination).await?)
        };
        let order = self.declared_orders.get_order(destination, &messages, has_marker).await?;
        if is_topic && dialect.product == Product::ActiveMq {
            self.subscription_restorer.restore_queues(&self.broker, destination).await?;
        }

        let needs_transaction =
            dialect.capabilities.gapless && !is_reply_batch && !has_deadline && message_count > 1;
        let result = if needs_transaction {
            self.write_in_transaction(destination, &messages, order)
                .await
                .map_err(PublishError::from)
        } else {
            self.write_with_receipts(destination, messages, order).await
        };
        self.subscription_restorer.record_batch_end();
        let Err(publish_error) = result else { return Ok(()) };

        if is_topic
            && dialect.product == Product::HornetQ
            && ErrorCondition::DestinationNotFound.is_cause_of(&publish_error.error)
            && let Err(error) = hornetq::restore_topic(&self.broker, destination).await
        {
            tracing::warn!(
                "cannot restore {destination} after the deletion of a subscription: {error}"
            );
        }
        Err(serial_publisher::downgrade_batch_error(publish_error, message_count))
    }

    async fn wait_for_connection_error(&mut self) -> Error {
        loop {
            if let Err(error) = self.connection.read_message().await {
                return error;
            }
        }
    }
}
