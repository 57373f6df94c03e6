//! The bare peer: amqprs, which is the fastest Rust client for RabbitMQ.
//!
//! It sends the same properties as Lina. It also sets `mandatory`, because otherwise the broker
//! confirms a message that no queue has received.

use std::time::Instant;

use amqprs::callbacks::ChannelCallback;
use amqprs::channel::*;
use amqprs::connection::{Connection, OpenConnectionArguments};
use amqprs::{Ack, BasicProperties, Cancel, CloseChannel, Nack, Return};
use tokio::sync::{mpsc, watch};

use super::{BODY_SIZE, IDLE_MESSAGE_COUNT, IDLE_SEND_INTERVAL, MESSAGE_COUNT, QUEUE};
use crate::measure::Sample;
use crate::support::{create_synced_writer, generate_body};

const MAX_UNCONFIRMED: u64 = 2048;
const PREFETCH_COUNT: u16 = 1024;
const ACK_BATCH_SIZE: u64 = 256;

/// Stores the highest confirmed delivery tag in a watch channel.
struct ConfirmCallback(watch::Sender<u64>);

#[async_trait::async_trait]
impl ChannelCallback for ConfirmCallback {
    async fn close(&mut self, _: &Channel, _: CloseChannel) -> Result<(), amqprs::error::Error> {
        Ok(())
    }

    async fn cancel(&mut self, _: &Channel, _: Cancel) -> Result<(), amqprs::error::Error> {
        Ok(())
    }

    async fn flow(&mut self, _: &Channel, active: bool) -> Result<bool, amqprs::error::Error> {
        Ok(active)
    }

    async fn publish_ack(&mut self, _: &Channel, ack: Ack) {
        self.0.send_modify(|highest_tag| *highest_tag = ack.delivery_tag().max(*highest_tag));
    }

    async fn publish_nack(&mut self, _: &Channel, _: Nack) {
        panic!("the broker rejected a message with basic.nack");
    }

    async fn publish_return(&mut self, _: &Channel, _: Return, _: BasicProperties, _: Vec<u8>) {
        panic!("the broker returned an unroutable message");
    }
}

pub struct Client {
    pub channel: Channel,
    confirmed_tag: watch::Receiver<u64>,
    _connection: Connection,
}

impl Client {
    pub async fn open(url: &str) -> Self {
        let port = url.rsplit(':').next().unwrap().parse().unwrap();
        let arguments = OpenConnectionArguments::new("127.0.0.1", port, "guest", "guest");
        let connection = Connection::open(&arguments).await.unwrap();

        let channel = connection.open_channel(None).await.unwrap();
        let (tag_sender, confirmed_tag) = watch::channel(0);
        channel.register_callback(ConfirmCallback(tag_sender)).await.unwrap();
        channel.confirm_select(ConfirmSelectArguments::default()).await.unwrap();
        Self { channel, confirmed_tag, _connection: connection }
    }

    /// Publishes `message_count` messages and waits for their confirms.
    pub async fn publish_messages(
        &mut self,
        exchange: &str,
        routing_key: &str,
        message_count: u64,
    ) {
        let body = generate_body(BODY_SIZE);
        for sent_count in 0..message_count {
            self.confirmed_tag.wait_for(|tag| tag + MAX_UNCONFIRMED > sent_count).await.unwrap();
            self.publish_message(exchange, routing_key, &body).await;
        }
        self.confirmed_tag.wait_for(|tag| *tag == message_count).await.unwrap();
    }

    async fn publish_message(&self, exchange: &str, routing_key: &str, body: &[u8]) {
        let mut properties = BasicProperties::default();
        properties.with_persistence(true).with_content_type("application/json").with_timestamp(1);
        properties.with_message_id("00000000-0000-7000-8000-000000000000");
        let arguments = BasicPublishArguments::new(exchange, routing_key).mandatory(true).finish();
        self.channel.basic_publish(properties, body.to_vec(), arguments).await.unwrap();
    }

    pub async fn subscribe(&self) -> mpsc::UnboundedReceiver<ConsumerMessage> {
        self.subscribe_to(QUEUE).await
    }

    pub async fn subscribe_to(&self, queue: &str) -> mpsc::UnboundedReceiver<ConsumerMessage> {
        self.channel.basic_qos(BasicQosArguments::new(0, PREFETCH_COUNT, false)).await.unwrap();
        self.channel.basic_consume_rx(BasicConsumeArguments::new(queue, "bench")).await.unwrap().1
    }

    /// Acknowledges all deliveries up to and including `tag`.
    pub async fn ack_through(&self, tag: u64) {
        self.channel.basic_ack(BasicAckArguments::new(tag, true)).await.unwrap();
    }
}

pub async fn delete_queue(url: &str) {
    Client::open(url).await.channel.queue_delete(QueueDeleteArguments::new(QUEUE)).await.unwrap();
}

pub async fn measure_send(url: &str) -> Sample {
    let mut client = Client::open(url).await;
    let started = Instant::now();
    client.publish_messages("", QUEUE, MESSAGE_COUNT).await;
    Sample::from_count(MESSAGE_COUNT, started.elapsed())
}

pub async fn measure_consume(url: &str) -> Sample {
    let started = Instant::now();
    let client = Client::open(url).await;
    let mut deliveries = client.subscribe().await;
    for tag in 1..=MESSAGE_COUNT {
        deliveries.recv().await.unwrap();
        if tag % ACK_BATCH_SIZE == 0 {
            client.ack_through(tag).await;
        }
    }
    Sample::from_count(MESSAGE_COUNT, started.elapsed())
}

/// Measures a synced write, which corresponds to Lina's spool, followed by a publish and delivery.
pub async fn measure_idle_latency(url: &str) -> Sample {
    let publisher = Client::open(url).await;
    let consumer = Client::open(url).await;
    let body = generate_body(BODY_SIZE);
    let mut deliveries = consumer.subscribe().await;
    let (mut write_and_sync, _directory) = create_synced_writer(BODY_SIZE);

    let mut latencies = Vec::new();
    for tag in 1..=IDLE_MESSAGE_COUNT {
        tokio::time::sleep(IDLE_SEND_INTERVAL).await;
        let started = Instant::now();
        write_and_sync();
        publisher.publish_message("", QUEUE, &body).await;
        deliveries.recv().await.unwrap();
        latencies.push(started.elapsed());
        consumer.ack_through(tag).await;
    }
    Sample::from_latencies(IDLE_MESSAGE_COUNT, latencies.iter().sum(), latencies)
}
