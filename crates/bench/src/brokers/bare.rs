//! The bare peers: the usual Rust client library of each broker, with pipelined sends.

use std::collections::VecDeque;
use std::time::Instant;

use super::{BODY_SIZE, Job, MESSAGE_ID};
use crate::measure::Sample;
use crate::support::generate_body;

const MAX_UNCONFIRMED: usize = 4096;
const ACK_BATCH_SIZE: usize = 256;

/// Runs one sender and one consumer concurrently. The clock starts at the first delivery.
pub async fn measure_end_to_end(job: Job) -> Sample {
    if job.kind == lina_testbed::Kind::Kafka {
        let consumer = tokio::task::spawn_blocking(move || kafka::measure_consume(job));
        // Let the consumer join its group first.
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        tokio::task::spawn_blocking(move || kafka::measure_send(job));
        return consumer.await.unwrap();
    }

    let consumer = tokio::spawn(nats::measure_consume(job));
    tokio::spawn(nats::measure_send(job));
    consumer.await.unwrap()
}

pub mod artemis {
    use fe2o3_amqp::link::receiver::CreditMode;
    use fe2o3_amqp::sasl_profile::SaslProfile;
    use fe2o3_amqp::types::messaging::{Body, Header, Message, Properties};
    use fe2o3_amqp::types::primitives::{Binary, Value};
    use fe2o3_amqp::{Connection, Receiver, Sender, Session};

    use super::*;

    /// Leaks the connection and the session, so that they stay open until the process exits.
    async fn open_session(job: Job) -> &'static mut fe2o3_amqp::session::SessionHandle<()> {
        let credentials =
            SaslProfile::Plain { username: "admin".into(), password: "hunter:2".into() };
        let url = format!("amqp://{}", job.address());
        let connection = Connection::builder()
            .container_id("bare")
            .sasl_profile(credentials)
            .open(url.as_str())
            .await;
        Box::leak(Box::new(Session::begin(Box::leak(Box::new(connection.unwrap()))).await.unwrap()))
    }

    pub async fn measure_send(job: Job) -> Sample {
        let mut sender = Sender::attach(open_session(job).await, "bare", job.queue).await.unwrap();
        let body = generate_body(BODY_SIZE);
        let mut unconfirmed = VecDeque::new();

        let started = Instant::now();
        for _ in 0..job.message_count {
            let properties = Properties::builder()
                .message_id(MESSAGE_ID.to_owned())
                .content_type("application/json");
            let message = Message::builder().header(Header::builder().durable(true).build());
            let message =
                message.properties(properties.build()).data(Binary::from(body.to_vec())).build();
            unconfirmed.push_back(sender.send_batchable(message).await.unwrap());
            if unconfirmed.len() > MAX_UNCONFIRMED {
                assert!(unconfirmed.pop_front().unwrap().await.unwrap().is_accepted());
            }
        }
        for outcome in unconfirmed {
            assert!(outcome.await.unwrap().is_accepted());
        }
        job.create_sample(started)
    }

    pub async fn measure_consume(job: Job) -> Sample {
        let builder =
            Receiver::builder().name("bare").source(job.queue).credit_mode(CreditMode::Auto(1024));
        let mut receiver = builder.attach(open_session(job).await).await.unwrap();

        let mut started = None;
        let mut unacked = Vec::new();
        for _ in 0..job.message_count {
            unacked.push(receiver.recv::<Body<Value>>().await.unwrap());
            started.get_or_insert_with(Instant::now);
            if unacked.len() == ACK_BATCH_SIZE {
                receiver.accept_all(unacked.drain(..)).await.unwrap();
            }
        }
        job.create_sample(started.unwrap())
    }
}

pub mod kafka {
    use std::time::Duration;

    use rdkafka::ClientConfig;
    use rdkafka::consumer::{BaseConsumer, Consumer};
    use rdkafka::message::{Header, OwnedHeaders};
    use rdkafka::producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer};

    use super::*;

    fn create_config(job: Job) -> ClientConfig {
        ClientConfig::new()
            .set("bootstrap.servers", job.address())
            .set("socket.nagle.disable", "true")
            .clone()
    }

    pub fn measure_send(job: Job) -> Sample {
        let producer: ThreadedProducer<DefaultProducerContext> = create_config(job)
            .set("enable.idempotence", "true")
            .set("queue.buffering.max.messages", "0")
            .create()
            .unwrap();
        let body = generate_body(BODY_SIZE);
        let send_and_flush = |message_count: u64| {
            for _ in 0..message_count {
                let headers = OwnedHeaders::new()
                    .insert(Header { key: "id", value: Some(MESSAGE_ID) })
                    .insert(Header { key: "content-type", value: Some("application/json") });
                let record = BaseRecord::<(), _>::to(job.queue).payload(&body[..]).headers(headers);
                assert!(producer.send(record).is_ok());
            }
            while producer.in_flight_count() > 0 {
                std::thread::sleep(Duration::from_millis(1));
            }
        };

        // Connect before the clock starts.
        send_and_flush(1);
        let started = Instant::now();
        send_and_flush(job.message_count);
        job.create_sample(started)
    }

    pub fn measure_consume(job: Job) -> Sample {
        let consumer: BaseConsumer = create_config(job)
            .set("group.id", job.queue)
            .set("auto.offset.reset", "earliest")
            .set("fetch.queue.backoff.ms", "2")
            .create()
            .unwrap();
        consumer.subscribe(&[job.queue]).unwrap();

        let mut started = None;
        for record in consumer.iter().take(job.message_count as usize) {
            std::hint::black_box(record.unwrap());
            started.get_or_insert_with(Instant::now);
        }
        job.create_sample(started.unwrap())
    }
}

pub mod nats {
    use async_nats::jetstream::{self, consumer::pull};
    use futures_util::StreamExt;

    use super::*;

    pub async fn connect(address: &str) -> jetstream::Context {
        let options =
            async_nats::ConnectOptions::with_user_and_password("admin".into(), "hunter:2".into());
        jetstream::new(options.connect(address).await.unwrap())
    }

    pub async fn measure_send(job: Job) -> Sample {
        let context = connect(job.address()).await;
        let started = Instant::now();
        publish_messages(&context, job.queue, job.message_count).await;
        job.create_sample(started)
    }

    /// Publishes `message_count` messages and waits for their confirms.
    pub async fn publish_messages(
        context: &jetstream::Context,
        subject: &'static str,
        message_count: u64,
    ) {
        let body = generate_body(BODY_SIZE);
        let mut headers = async_nats::HeaderMap::new();
        headers.insert("id", MESSAGE_ID);
        headers.insert("content-type", "application/json");

        let mut unconfirmed = VecDeque::new();
        for _ in 0..message_count {
            unconfirmed.push_back(
                context.publish_with_headers(subject, headers.clone(), body.clone()).await.unwrap(),
            );
            if unconfirmed.len() > MAX_UNCONFIRMED {
                unconfirmed.pop_front().unwrap().await.unwrap();
            }
        }
        for confirm in unconfirmed {
            confirm.await.unwrap();
        }
    }

    pub async fn measure_consume(job: Job) -> Sample {
        let config = pull::Config {
            durable_name: Some("bare".into()),
            max_ack_pending: -1,
            ..Default::default()
        };
        let consumer = connect(job.address())
            .await
            .create_consumer_on_stream(config, job.queue)
            .await
            .unwrap();
        let mut messages = consumer.stream().max_messages_per_batch(1024).messages().await.unwrap();

        let mut started = None;
        for _ in 0..job.message_count {
            messages.next().await.unwrap().unwrap().ack().await.unwrap();
            started.get_or_insert_with(Instant::now);
        }
        job.create_sample(started.unwrap())
    }
}
