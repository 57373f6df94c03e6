//! The suite `topics`: fan-out to three subscriptions, the bridge, and large bodies.

use std::time::{Duration, Instant};

use futures_util::StreamExt;
use lina::{Lina, Message};
use lina_testbed::{Broker, Kind, RabbitMq};

use crate::brokers::bare::nats;
use crate::measure::Sample;
use crate::rabbitmq::bare::Client;
use crate::report::{Case, Goal, run_cases};
use crate::support::{
    Countdown, OPERATION_TIMEOUT, block_on, create_temp_directory, generate_body,
};

const BODY_SIZE: usize = 1024;
const SUBSCRIPTIONS: [&str; 3] = ["a", "b", "c"];
const BRIDGE_MESSAGE_COUNT: u64 = 60_000;

/// A contender's name is `BROKER-SCENARIO`. For a bridge, `BROKER` is the source.
fn list_cases() -> Vec<Case> {
    vec![
        Case::new(
            "Three subscriptions on RabbitMQ",
            BODY_SIZE,
            "rabbitmq-lina",
            Goal::MinRate(0.85),
            &["rabbitmq-bare"],
        ),
        Case::new(
            "Three subscriptions on NATS",
            BODY_SIZE,
            "nats-lina",
            Goal::MinRate(0.85),
            &["nats-bare"],
        ),
        Case::new(
            "A bridge from RabbitMQ to NATS",
            BODY_SIZE,
            "rabbitmq-bridge",
            Goal::MinRate(0.8),
            &["rabbitmq-slower-side"],
        ),
        Case::new(
            "A bridge from NATS to RabbitMQ",
            BODY_SIZE,
            "nats-bridge",
            Goal::MinRate(0.8),
            &["nats-slower-side"],
        ),
        Case::new(
            "Bodies of 60 MiB through NATS and a directory, in MiB",
            0,
            "nats-large",
            Goal::ReportOnly,
            &[],
        ),
    ]
}

pub fn run_suite(filters: &[&str]) -> bool {
    let rabbitmq_server = RabbitMq::start();
    let nats_server = Broker::start(Kind::Nats);
    run_cases("topics", list_cases(), filters, |_, measure| {
        measure(Some(&format!("{} {}", rabbitmq_server.url(), nats_server.url())))
    })
}

/// `BENCH_BROKER` contains the RabbitMQ URL and the NATS URL, separated by a space.
pub fn measure_contender(contender: &str) -> Sample {
    let urls = std::env::var("BENCH_BROKER").unwrap();
    let (rabbitmq_url, nats_url) = urls.split_once(' ').unwrap();
    let (broker, scenario) = contender.split_once('-').unwrap();
    let url = if broker == "nats" { nats_url } else { rabbitmq_url };
    let other_url = if broker == "nats" { rabbitmq_url } else { nats_url };
    let destination_name = format!("n{}", std::process::id());

    block_on(async {
        match scenario {
            "large" => measure_large_bodies(url, &destination_name).await,
            "bridge" => measure_bridge(url, other_url, &destination_name).await,
            "slower-side" => measure_slower_side(url, other_url, &destination_name).await,
            "lina" | "bare" => measure_fan_out(scenario, broker, url, &destination_name).await,
            _ => panic!("unknown contender {contender}"),
        }
    })
}

async fn open_client(url: &str) -> Lina {
    let directory = create_temp_directory().keep();
    Lina::builder()
        .blob_store(directory.join("blobs").to_str().unwrap())
        .data(directory)
        .broker(url)
        .open()
        .await
        .unwrap()
}

/// Spawns a consumer that decrements `countdown` for each message.
fn spawn_consumer(lina: &Lina, queue: &str, countdown: Countdown) {
    tokio::spawn(lina.consumer(queue).run(async move |_| {
        countdown.decrement();
        Ok(())
    }));
}

/// Sends `message_count` messages and waits for their confirms. The first message establishes the
/// connection, and the clock starts after it.
async fn send_messages(lina: &Lina, destination: &str, message_count: u64) -> Sample {
    let producer = lina.producer(destination).await.unwrap();
    let message = Message::new(generate_body(BODY_SIZE)).with_content_type("application/json");
    producer.enqueue(message.clone()).await.unwrap().forwarded().await.unwrap();

    let started = Instant::now();
    for _ in 1..message_count {
        producer.enqueue(message.clone()).await.unwrap();
    }
    producer.flush(OPERATION_TIMEOUT).await.unwrap();
    Sample::from_count(message_count, started.elapsed())
}

async fn measure_fan_out(client: &str, broker: &str, url: &str, topic: &str) -> Sample {
    let message_count: u64 = if broker == "nats" { 100_000 } else { 30_000 };
    let lina = open_client(url).await;
    for subscription in SUBSCRIPTIONS {
        lina.declare(&format!("topic:{topic}/{subscription}"), None).await.unwrap();
    }

    let countdown = Countdown::new(message_count * SUBSCRIPTIONS.len() as u64);
    let started = Instant::now();
    match (client, broker) {
        ("lina", _) => fan_out_with_lina(&lina, topic, message_count, &countdown).await,
        (_, "nats") => fan_out_with_async_nats(url, topic, message_count, &countdown).await,
        _ => fan_out_with_amqprs(url, topic, message_count, &countdown).await,
    }
    countdown.wait_for_zero().await;
    Sample::from_count(message_count, started.elapsed())
}

async fn fan_out_with_lina(lina: &Lina, topic: &str, message_count: u64, countdown: &Countdown) {
    for subscription in SUBSCRIPTIONS {
        spawn_consumer(lina, &format!("topic:{topic}/{subscription}"), countdown.clone());
    }
    send_messages(lina, &format!("topic:{topic}"), message_count).await;
}

async fn fan_out_with_amqprs(url: &str, topic: &str, message_count: u64, countdown: &Countdown) {
    for subscription in SUBSCRIPTIONS {
        let client = Client::open(url).await;
        let countdown = countdown.clone();
        let mut deliveries = client.subscribe_to(&format!("topic:{topic}:{subscription}")).await;
        tokio::spawn(async move {
            for tag in 1.. {
                deliveries.recv().await.unwrap();
                if tag % 256 == 0 {
                    client.ack_through(tag).await;
                }
                countdown.decrement();
            }
        });
    }
    Client::open(url).await.publish_messages(topic, "", message_count).await;
}

async fn fan_out_with_async_nats(
    url: &str,
    topic: &str,
    message_count: u64,
    countdown: &Countdown,
) {
    let address = url.rsplit('@').next().unwrap();
    let stream = format!("topic:{topic}");
    for subscription in SUBSCRIPTIONS {
        let consumer: async_nats::jetstream::consumer::PullConsumer = nats::connect(address)
            .await
            .get_consumer_from_stream(subscription, &stream)
            .await
            .unwrap();
        let mut messages = consumer.stream().max_messages_per_batch(1024).messages().await.unwrap();
        let countdown = countdown.clone();
        tokio::spawn(async move {
            while let Some(message) = messages.next().await {
                message.unwrap().ack().await.unwrap();
                countdown.decrement();
            }
        });
    }
    nats::publish_messages(&nats::connect(address).await, stream.leak(), message_count).await;
}

/// Fills `queue` on the source and declares it on the destination. Returns both clients.
async fn prepare_bridge(source_url: &str, destination_url: &str, queue: &str) -> (Lina, Lina) {
    let source = open_client(source_url).await;
    let destination = open_client(destination_url).await;
    send_messages(&source, queue, BRIDGE_MESSAGE_COUNT).await;
    destination.declare(queue, None).await.unwrap();
    (source, destination)
}

async fn measure_bridge(source_url: &str, destination_url: &str, queue: &str) -> Sample {
    let (source, destination) = prepare_bridge(source_url, destination_url, queue).await;

    let started = Instant::now();
    let (stop_sender, stop_receiver) = tokio::sync::oneshot::channel::<()>();
    let stop_signal = async move {
        let _ = stop_receiver.await;
    };
    let bridge = source.consumer(queue).until(stop_signal).bridge(&destination, queue);
    let monitor = async {
        while destination.inspect(queue).await.unwrap().unwrap().ready < BRIDGE_MESSAGE_COUNT {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        drop(stop_sender);
        Sample::from_count(BRIDGE_MESSAGE_COUNT, started.elapsed())
    };
    let (moved_count, sample) = tokio::join!(bridge, monitor);
    assert_eq!(moved_count.unwrap(), BRIDGE_MESSAGE_COUNT);
    sample
}

/// The baseline for a bridge. Measures consuming from the source and sending to the destination
/// separately, and returns the slower result.
async fn measure_slower_side(source_url: &str, destination_url: &str, queue: &str) -> Sample {
    let (source, destination) = prepare_bridge(source_url, destination_url, queue).await;

    let started = Instant::now();
    let countdown = Countdown::new(BRIDGE_MESSAGE_COUNT);
    spawn_consumer(&source, queue, countdown.clone());
    countdown.wait_for_zero().await;
    let consume_sample = Sample::from_count(BRIDGE_MESSAGE_COUNT, started.elapsed());

    let send_sample = send_messages(&destination, queue, BRIDGE_MESSAGE_COUNT).await;
    if consume_sample.rate < send_sample.rate { consume_sample } else { send_sample }
}

/// Returns a rate in MiB per second.
async fn measure_large_bodies(url: &str, queue: &str) -> Sample {
    const MESSAGE_COUNT: u64 = 20;
    const BODY_SIZE_MIB: usize = 60;
    let lina = open_client(url).await;
    let countdown = Countdown::new(MESSAGE_COUNT);
    let producer = lina.producer(queue).await.unwrap();
    spawn_consumer(&lina, queue, countdown.clone());

    let mut started = None;
    for number in 0..MESSAGE_COUNT {
        let message = Message::new(vec![number as u8; BODY_SIZE_MIB << 20]);
        started.get_or_insert_with(Instant::now);
        producer.send(message).await.unwrap();
    }
    countdown.wait_for_zero().await;
    Sample::from_count(MESSAGE_COUNT * BODY_SIZE_MIB as u64, started.unwrap().elapsed())
}
