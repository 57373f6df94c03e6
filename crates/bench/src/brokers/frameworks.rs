//! The framework peers, shove, RustStream and Watermill, with their fastest settings.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use lina_testbed::Kind;

use super::{BODY_SIZE, Job};
use crate::measure::Sample;
use crate::support::generate_text;

const SENDER_COUNT: u64 = 64;

static HANDLED_COUNT: AtomicU64 = AtomicU64::new(0);

pub fn count_handled_message() {
    HANDLED_COUNT.fetch_add(1, Relaxed);
}

async fn wait_until_handled(expected_count: u64) {
    while HANDLED_COUNT.load(Relaxed) < expected_count {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// Calls `send_message` from `SENDER_COUNT` tasks, and measures until the handler has called
/// [`count_handled_message`] for every message.
///
/// The clock starts after one warm-up message and the caller's `already_sent_count` messages have
/// been handled.
pub async fn measure_senders_to_handler<F: Future<Output = ()> + Send>(
    job: Job,
    already_sent_count: u64,
    send_message: impl Fn() -> F + Copy + Send + 'static,
) -> Sample {
    assert!(job.message_count.is_multiple_of(SENDER_COUNT));
    send_message().await;
    let warm_up_count = already_sent_count + 1;
    wait_until_handled(warm_up_count).await;

    let started = Instant::now();
    for _ in 0..SENDER_COUNT {
        tokio::spawn(async move {
            for _ in 0..job.message_count / SENDER_COUNT {
                send_message().await;
            }
        });
    }
    wait_until_handled(warm_up_count + job.message_count).await;
    let sample = job.create_sample(started);

    // Let the last acks reach the broker.
    tokio::time::sleep(Duration::from_millis(100)).await;
    HANDLED_COUNT.store(0, Relaxed);
    sample
}

pub mod shove {
    use ::shove::kafka::KafkaConfig;
    use ::shove::nats::NatsConfig;
    use ::shove::{
        Broker, ConsumerOptions, Kafka, MessageHandler, MessageMetadata, Nats, Outcome,
        TopologyBuilder, define_topic,
    };

    use super::*;

    define_topic!(
        Bench,
        String,
        TopologyBuilder::new(format!("shove{}", std::process::id())).build()
    );

    #[derive(Clone)]
    struct Handler;

    impl MessageHandler<Bench> for Handler {
        type Context = ();

        async fn handle(&self, _: String, _: MessageMetadata, (): &()) -> Outcome {
            count_handled_message();
            Outcome::Ack
        }
    }

    macro_rules! measure_with_broker {
        ($job:expr, $broker:expr) => {{
            let broker = $broker.await.unwrap();
            broker.topology().declare::<Bench>().await.unwrap();
            let mut supervisor = broker.consumer_supervisor();
            let options =
                ConsumerOptions::new().with_prefetch_count(512).with_concurrent_processing(true);
            supervisor.register::<Bench, _>(Handler, options).unwrap();

            let publisher = &*Box::leak(Box::new(broker.publisher().await.unwrap()));
            let text = &*Box::leak(Box::new(generate_text(BODY_SIZE - 2)));
            measure_senders_to_handler($job, 0, move || async move {
                publisher.publish::<Bench>(text).await.unwrap()
            })
            .await
        }};
    }

    pub async fn measure_end_to_end(job: Job) -> Sample {
        if job.kind == Kind::Kafka {
            let config = KafkaConfig::new(job.address()).with_producer_linger_ms(0);
            return measure_with_broker!(job, Broker::<Kafka>::new(config));
        }

        let mut config = NatsConfig::new(format!("nats://{}", job.address()));
        config.username = Some("admin".into());
        config.password = Some("hunter:2".into());
        config.allow_plaintext_credentials = true;
        measure_with_broker!(job, Broker::<Nats>::new(config))
    }
}

pub mod ruststream {
    use serde::{Deserialize, Serialize};

    use super::*;

    /// RustStream needs constant subscription names, so all measurements share this queue. Each
    /// measurement leaves it empty.
    const QUEUE: &str = "ruststream";

    #[derive(Deserialize, ::ruststream::Outgoing, Serialize)]
    #[outgoing(name = "ruststream")]
    struct Text(String);

    /// `$broker` is evaluated twice: for the publisher, and for the subscriber.
    macro_rules! measure_with_broker {
        ($job:expr, $broker:expr, $policy:expr) => {{
            let connection = ::ruststream::Broker::connect($broker).await.unwrap();
            let publisher = &*Box::leak(Box::new(connection.publisher($policy)));
            let text = &*Box::leak(Box::new(Text(generate_text(BODY_SIZE - 2))));
            let app = RustStream::new(AppInfo::new("bench", "1")).with_broker($broker, |broker| {
                broker.include(handle_message);
            });

            let measurement = measure_senders_to_handler($job, 0, move || async move {
                publisher.message(text).publish().await.unwrap()
            });
            let sample = &*Box::leak(Box::new(std::sync::OnceLock::new()));
            let stop_signal = async move {
                let _ = sample.set(measurement.await);
            };
            app.run_until(stop_signal).await.unwrap();
            *sample.get().unwrap()
        }};
    }

    mod nats {
        use ruststream_nats::prelude::*;

        use super::{
            BODY_SIZE, Job, Sample, Text, count_handled_message, generate_text,
            measure_senders_to_handler,
        };

        #[subscriber(JetStreamSubject::new("ruststream", "ruststream").durable("bench"), workers(256))]
        async fn handle_message(text: &Text) -> HandlerOutcome {
            std::hint::black_box(text);
            count_handled_message();
            HandlerOutcome::ack()
        }

        pub async fn measure_end_to_end(job: Job) -> Sample {
            let create_options = || {
                async_nats_of_ruststream::ConnectOptions::with_user_and_password(
                    "admin".into(),
                    "hunter:2".into(),
                )
            };
            measure_with_broker!(
                job,
                NatsBroker::new(job.address()).with_options(create_options()),
                JetStreamPublish::default()
            )
        }
    }

    mod kafka {
        use ruststream_rdkafka::prelude::*;

        use super::{
            BODY_SIZE, Job, Sample, Text, count_handled_message, generate_text,
            measure_senders_to_handler,
        };

        #[subscriber(KafkaTopic::new("ruststream").group("bench").start(StartOffset::Earliest).commit(Commit::Tracked))]
        async fn handle_message(text: &Text) -> HandlerOutcome {
            std::hint::black_box(text);
            count_handled_message();
            HandlerOutcome::ack()
        }

        pub async fn measure_end_to_end(job: Job) -> Sample {
            let create_broker = || {
                KafkaBroker::new([job.address()])
                    .producer_config("enable.idempotence", "true")
                    .producer_config("linger.ms", "0")
                    .producer_config("socket.nagle.disable", "true")
            };
            measure_with_broker!(job, create_broker(), Publish::default())
        }
    }

    pub async fn measure_end_to_end(job: Job) -> Sample {
        crate::brokers::with_lina::declare_queue(Job { queue: QUEUE, ..job }).await;
        if job.kind == Kind::Kafka {
            kafka::measure_end_to_end(job).await
        } else {
            nats::measure_end_to_end(job).await
        }
    }
}

/// Runs the Go program in `peers/watermill`, which prints its rate.
pub async fn measure_watermill(job: Job) -> Sample {
    super::with_lina::declare_queue(job).await;
    let output = std::process::Command::new(std::env::var("LINA_WATERMILL").unwrap())
        .arg(job.kind.scheme())
        .args([job.address(), job.queue])
        .arg(job.message_count.to_string())
        .output()
        .unwrap();
    let Ok(rate) = String::from_utf8_lossy(&output.stdout).trim().parse::<f64>() else {
        panic!("Watermill printed no rate: {output:?}")
    };
    Sample { rate, ..Sample::default() }
}
