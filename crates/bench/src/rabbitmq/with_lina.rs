//! Lina with its default settings. It encodes and parses each body as JSON, as the frameworks do.

use std::time::{Duration, Instant};

use lina::{Lina, Message};
use tempfile::TempDir;

use super::{
    BODY_SIZE, IDLE_MESSAGE_COUNT, IDLE_SEND_INTERVAL, MESSAGE_COUNT, QUEUE,
    measure_concurrent_sends,
};
use crate::measure::{LoopTimer, Sample, merge_timers};
use crate::support::{Countdown, KeyMode, OPERATION_TIMEOUT, create_temp_directory, generate_text};

async fn open_client(url: &str) -> (Lina, TempDir) {
    let directory = create_temp_directory();
    (Lina::builder().data(&directory).broker(url).open().await.unwrap(), directory)
}

/// Returns a function that encodes a JSON string of `BODY_SIZE` bytes, including the quotes.
fn create_message_factory() -> impl Fn() -> Message + Copy {
    let text: &str = generate_text(BODY_SIZE - 2).leak();
    move || Message::json(text).unwrap()
}

pub async fn declare_queue(url: &str) {
    open_client(url).await.0.declare(QUEUE, None).await.unwrap();
}

pub async fn fill_queue(url: &str, key_mode: KeyMode) {
    let (lina, _directory) = open_client(url).await;
    let create_message = create_message_factory();
    let producer = lina.producer(QUEUE).await.unwrap();
    let messages = (0..MESSAGE_COUNT).map(|number| match key_mode {
        KeyMode::Keyed => create_message().with_key((number % 1000).to_string()),
        KeyMode::Keyless => create_message(),
    });
    producer.send_batch(messages).await.unwrap();
    assert!(lina.shutdown(OPERATION_TIMEOUT).await.is_empty());
    // Let the broker finish its background writes.
    tokio::time::sleep(Duration::from_millis(500)).await;
}

pub async fn measure_send(url: &str) -> Sample {
    let (lina, _directory) = open_client(url).await;
    let create_message = create_message_factory();
    let producer = lina.producer(QUEUE).await.unwrap();
    // Connect before the clock starts, as the peers do.
    producer.enqueue(create_message()).await.unwrap().forwarded().await.unwrap();

    let sender = producer.clone();
    let send_message = move || {
        let sender = sender.clone();
        async move {
            sender.send(create_message()).await.unwrap();
        }
    };
    let flush = async { producer.flush(OPERATION_TIMEOUT).await.unwrap() };
    measure_concurrent_sends(send_message, flush).await
}

pub async fn measure_single_sender(url: &str) -> Sample {
    let (lina, _directory) = open_client(url).await;
    let create_message = create_message_factory();
    let producer = lina.producer(QUEUE).await.unwrap();

    let mut timer = LoopTimer::with_stride(1);
    while timer.should_continue() {
        producer.send(create_message()).await.unwrap();
    }
    merge_timers([timer])
}

pub async fn measure_consume(url: &str, concurrency: usize) -> Sample {
    let (lina, _directory) = open_client(url).await;
    let countdown = Countdown::new(MESSAGE_COUNT);

    let started = Instant::now();
    let all_handled = countdown.clone().wait_for_zero();
    tokio::spawn(lina.consumer(QUEUE).concurrency(concurrency).run(async move |message| {
        std::hint::black_box(message.parse_json::<String>()?);
        countdown.decrement();
        Ok(())
    }));
    all_handled.await;
    let sample = Sample::from_count(MESSAGE_COUNT, started.elapsed());

    lina.shutdown(OPERATION_TIMEOUT).await;
    sample
}

/// Measures the time from `send` to the start of the handler, with one message in flight.
pub async fn measure_idle_latency(url: &str) -> Sample {
    let (lina, _directory) = open_client(url).await;
    let create_message = create_message_factory();
    let (time_sender, mut handler_times) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(lina.consumer(QUEUE).run(async move |_| Ok(time_sender.send(Instant::now())?)));
    let producer = lina.producer(QUEUE).await.unwrap();

    let mut latencies = Vec::new();
    for _ in 0..IDLE_MESSAGE_COUNT {
        tokio::time::sleep(IDLE_SEND_INTERVAL).await;
        let started = Instant::now();
        producer.send(create_message()).await.unwrap();
        latencies.push(handler_times.recv().await.unwrap() - started);
    }
    Sample::from_latencies(IDLE_MESSAGE_COUNT, latencies.iter().sum(), latencies)
}
