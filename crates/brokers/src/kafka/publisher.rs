//! Publishes messages with an idempotent producer that stops at the first gap.

use std::sync::Arc;
use std::time::Duration;

use lina_core::transport::{Confirms, Publisher, async_trait};
use lina_core::{Destination, Error, ErrorKind, Message, Result};
use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as ErrorCode};
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer, ProducerContext, ThreadedProducer};

use super::client::{self, ErrorContext, REQUEST_TIMEOUT, convert_error, run_blocking};
use super::topic::KafkaTopic;
use super::{admin, mapping};
use crate::common::confirm_tracker::ConfirmTracker;
use crate::common::create_undeliverable_error;
use crate::net::url::BrokerUrl;

/// An upper bound of the size of a record batch without its records.
const BATCH_OVERHEAD_BYTES: usize = 128;
const MAX_BATCH_BYTES: usize = 1_000_000;
/// The batch size if the user lacks permission to read the topic's size limit.
const FALLBACK_BATCH_BYTES: usize = 64 << 10;
/// The range that librdkafka accepts for `message.max.bytes`.
const MIN_SIZE_LIMIT: usize = 1000;
const MAX_SIZE_LIMIT: usize = 1_000_000_000;
const QUEUE_FULL_RETRY_INTERVAL: Duration = Duration::from_millis(5);

pub(super) struct KafkaPublisher {
    address: Arc<BrokerUrl>,
    unconfirmed: Arc<Mutex<ConfirmTracker>>,
    /// The first `publish` creates the producer, and configures it for that call's topic.
    producer: Option<TopicProducer>,
}

struct TopicProducer {
    client: ThreadedProducer<ConfirmContext>,
    /// The topic's `max.message.bytes`, or an estimate if it is unknown.
    size_limit: usize,
}

/// Converts librdkafka's delivery reports and errors into confirms.
struct ConfirmContext {
    address: Arc<BrokerUrl>,
    unconfirmed: Arc<Mutex<ConfirmTracker>>,
    error_context: ErrorContext,
}

impl ClientContext for ConfirmContext {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.error_context.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.error_context.error(error.clone(), reason);
        match error.rdkafka_error_code() {
            Some(ErrorCode::AllBrokersDown) => {
                let error = self.error_context.take_error(&self.address, &error);
                self.unconfirmed.lock().fail_pending_batches(error);
            }
            // The delivery reports that follow identify the message that caused the error.
            Some(ErrorCode::Fatal) => {
                let error = self.error_context.take_error(&self.address, &error);
                self.unconfirmed.lock().reject_new_batches(error);
            }
            _ => {}
        }
    }
}

impl ProducerContext for ConfirmContext {
    /// The message's number in `unconfirmed`.
    type DeliveryOpaque = usize;

    fn delivery(&self, report: &DeliveryResult<'_>, number: usize) {
        let result = match report {
            Ok(_) => Ok(()),
            Err((error, _)) => {
                let error = convert_error(&self.address, error);
                // The broker rejects a whole batch without identifying the invalid record. After
                // `Refused`, Lina resends the messages one at a time.
                if error.kind() == ErrorKind::Undeliverable
                    && self.unconfirmed.lock().pending_message_count() > 1
                {
                    Err(error.with_kind(ErrorKind::Refused))
                } else {
                    Err(error)
                }
            }
        };
        self.unconfirmed.lock().record_result(number as u64, false, result);
    }
}

impl TopicProducer {
    /// Creates a producer for the size limit of `topic`. It blocks.
    fn connect(topic: &KafkaTopic, context: ConfirmContext) -> Result<Self> {
        let known_limit = admin::fetch_size_limit(topic)?;
        let size_limit = known_limit.unwrap_or(2 * Message::MAX_BODY_BYTES);
        let max_batch_bytes =
            if known_limit.is_some() { MAX_BATCH_BYTES } else { FALLBACK_BATCH_BYTES };
        let batch_bytes =
            size_limit.saturating_sub(BATCH_OVERHEAD_BYTES).clamp(MIN_SIZE_LIMIT, max_batch_bytes);

        let client: ThreadedProducer<_> = client::build_config(&topic.address)
            .set("enable.idempotence", "true")
            .set("enable.gapless.guarantee", "true")
            .set("message.timeout.ms", "0")
            // With no delay, librdkafka would split each of Lina's batches into many small
            // requests.
            .set("linger.ms", "1")
            // This assigns a key to the same partition as the Java client does.
            .set("partitioner", "murmur2_random")
            .set("message.max.bytes", size_limit.clamp(MIN_SIZE_LIMIT, MAX_SIZE_LIMIT).to_string())
            .set("batch.size", batch_bytes.to_string())
            .create_with_context(context)
            .map_err(|error| convert_error(&topic.address, &error))?;

        // Otherwise librdkafka would wait for a timer before it looks up the topic's leaders.
        let _ = client.client().fetch_metadata(Some(&topic.name), REQUEST_TIMEOUT);
        Ok(Self { client, size_limit })
    }

    /// Adds `message` to librdkafka's send queue, and waits while that queue is full.
    async fn enqueue_message(
        &self,
        topic_name: &str,
        number: u64,
        message: &Message,
    ) -> KafkaResult<()> {
        let (headers, batch_bytes) = mapping::build_headers(message, self.size_limit);
        if batch_bytes > self.size_limit {
            return Err(KafkaError::MessageProduction(ErrorCode::MessageSizeTooLarge));
        }
        let mut record = BaseRecord::with_opaque_to(topic_name, number as usize)
            .payload(&message.body()[..])
            .headers(headers);
        record.key = message.key();

        loop {
            match self.client.send(record) {
                Ok(()) => return Ok(()),
                Err((KafkaError::MessageProduction(ErrorCode::QueueFull), unsent_record)) => {
                    record = unsent_record;
                }
                Err((error, _)) => return Err(error),
            }
            tokio::time::sleep(QUEUE_FULL_RETRY_INTERVAL).await;
        }
    }
}

impl KafkaPublisher {
    pub(super) fn new(address: Arc<BrokerUrl>) -> Self {
        Self { address, unconfirmed: Arc::default(), producer: None }
    }

    async fn connect_producer(&self, topic: KafkaTopic) -> Result<TopicProducer> {
        let context = ConfirmContext {
            address: self.address.clone(),
            unconfirmed: self.unconfirmed.clone(),
            error_context: ErrorContext::default(),
        };
        run_blocking(move || TopicProducer::connect(&topic, context)).await
    }
}

/// Raises the size limit of a dead-letter topic if one of `messages` exceeds `size_limit`. A dead
/// letter is larger than its original message, and the source topic may have a higher limit.
///
/// It fails after a successful change, because only a new producer uses the new limit.
async fn raise_dead_letter_limit(
    topic: &KafkaTopic,
    size_limit: usize,
    messages: &[Message],
) -> Result<()> {
    let sizes = messages.iter().map(|message| mapping::build_headers(message, usize::MAX).1);
    let max_bytes = sizes.max().unwrap_or(0);
    if max_bytes <= size_limit {
        return Ok(());
    }

    let owned_topic = topic.clone();
    if run_blocking(move || admin::raise_size_limit(&owned_topic, max_bytes)).await? {
        let cause = format_args!(
            "raised max.message.bytes of {} for a message of {max_bytes} bytes",
            topic.name
        );
        return Err(topic.address.create_error(ErrorKind::Unreachable, cause));
    }
    Ok(())
}

#[async_trait]
impl Publisher for KafkaPublisher {
    async fn publish(&mut self, to: &Destination, messages: Vec<Message>) -> Result<Confirms> {
        let topic = KafkaTopic::new(&self.address, to)?;
        let producer = match self.producer.take() {
            Some(producer) => producer,
            None => self.connect_producer(topic.clone()).await?,
        };
        let producer = self.producer.insert(producer);
        if topic.stores_dead_letters {
            raise_dead_letter_limit(&topic, producer.size_limit, &messages).await?;
        }

        let (first_number, confirms) = self.unconfirmed.lock().register_batch(messages.len())?;
        let end_number = first_number + messages.len() as u64;
        for (number, message) in (first_number..).zip(&messages) {
            let Err(error) = producer.enqueue_message(&topic.name, number, message).await else {
                continue;
            };
            let mut error = convert_error(&self.address, &error);
            if error.kind() == ErrorKind::Undeliverable {
                error = create_undeliverable_error(format_args!(
                    "the message is too large: its body has {} bytes, and the topic's \
                     max.message.bytes is {}",
                    message.body().len(),
                    producer.size_limit
                ));
            }

            // Reject all later messages too, because sending them would change the order.
            let unconfirmed = &mut *self.unconfirmed.lock();
            for unsent_number in number..end_number {
                unconfirmed.record_result(unsent_number, false, Err(error.clone()));
            }
            unconfirmed.reject_new_batches(Error::new(
                ErrorKind::Unreachable,
                "an earlier message was not sent",
            ));
            break;
        }
        Ok(confirms)
    }
}

impl Drop for KafkaPublisher {
    fn drop(&mut self) {
        if let Some(producer) = self.producer.take() {
            client::drop_in_background(producer);
        }
    }
}
