//! The cases that measure Lina's spool through the public producer API.

use std::collections::VecDeque;
use std::path::Path;
use std::time::{Duration, Instant};

use lina::testing::Faulty;
use lina::transport::*;
use lina::{Builder, Durability, Lina, Message, Producer, Result};

use crate::measure::{
    LoopTimer, MEASUREMENT_DURATION, Sample, measure_on_tasks, measure_on_threads, merge_timers,
};
use crate::support::{Countdown, OPERATION_TIMEOUT, create_temp_directory, generate_body};

/// A transport that confirms every message immediately and discards it.
pub struct DiscardTransport;

#[async_trait]
impl Transport for DiscardTransport {
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    async fn declare(&self, _: &Destination, _: Option<Order>) -> Result<()> {
        Ok(())
    }

    async fn inspect(&self, _: &Destination) -> Result<Option<QueueInfo>> {
        Ok(None)
    }

    async fn publisher(&self) -> Result<Box<dyn Publisher>> {
        Ok(Box::new(Self))
    }

    async fn subscribe(&self, _: &Source, _: usize) -> Result<Box<dyn Subscription>> {
        std::future::pending().await
    }
}

#[async_trait]
impl Publisher for DiscardTransport {
    async fn publish(&mut self, _: &Destination, _: Vec<Message>) -> Result<Confirms> {
        Ok(Box::pin(async { Ok(()) }))
    }
}

pub fn create_discarding_builder(data_directory: &Path, durability: Durability) -> Builder {
    Lina::builder()
        .data(data_directory)
        .durability(durability)
        .transport("discard", DiscardTransport)
}

/// Returns a builder with `Durability::Process` whose broker is down, so that the backlog grows.
pub fn create_offline_builder(data_directory: &Path) -> Builder {
    let transport = Faulty::new(DiscardTransport);
    transport.set_down(true);
    Lina::builder()
        .data(data_directory)
        .durability(Durability::Process)
        .transport("discard", transport)
        .max_spool(16 << 30)
}

pub async fn open_producer(builder: Builder) -> Producer {
    builder.open().await.unwrap().producer("q").await.unwrap()
}

/// Flushes `producer`, and lowers the rate of `sample` as if the flush had been measured too.
async fn include_flush_time(producer: &Producer, sample: Sample) -> Sample {
    let started = Instant::now();
    producer.flush(OPERATION_TIMEOUT).await.unwrap();
    let relative_flush_time = started.elapsed().div_duration_f64(MEASUREMENT_DURATION);
    Sample { rate: sample.rate / (1.0 + relative_flush_time), ..sample }
}

pub async fn measure_senders(
    durability: Durability,
    task_count: usize,
    body_size: usize,
    stride: u64,
) -> Sample {
    let directory = create_temp_directory();
    let body = generate_body(body_size);
    let producer = open_producer(create_discarding_builder(directory.path(), durability)).await;

    let create_sender = || {
        let producer = producer.clone();
        let body = body.clone();
        let mut timer = LoopTimer::with_stride(stride);
        async move {
            while timer.should_continue() {
                producer.send(Message::new(body.clone())).await.unwrap();
            }
            timer
        }
    };
    let sample = measure_on_tasks(task_count, create_sender).await;
    include_flush_time(&producer, sample).await
}

pub fn measure_blocking_senders(thread_count: usize, body_size: usize) -> Sample {
    let directory = create_temp_directory();
    let body = generate_body(body_size);
    let builder = create_discarding_builder(directory.path(), Durability::Disk);
    let producer = lina::blocking::Lina::open(builder).unwrap().producer("q").unwrap();

    measure_on_threads(thread_count, || {
        producer.send(Message::new(body.clone())).unwrap();
    })
}

/// Enqueues with at most 4 MiB or 8,192 messages that are not yet durable. The latency includes
/// any wait for the oldest of them.
pub async fn measure_pipelined(body_size: usize, stride: u64) -> Sample {
    let directory = create_temp_directory();
    let body = generate_body(body_size);
    let builder = create_discarding_builder(directory.path(), Durability::Disk);
    let producer = open_producer(builder).await;
    let max_in_flight = ((4 << 20) / body_size).min(8192);

    let mut timer = LoopTimer::with_stride(stride);
    let mut receipts = VecDeque::new();
    while timer.should_continue() {
        receipts.push_back(producer.enqueue(Message::new(body.clone())).await.unwrap());
        if receipts.len() > max_in_flight {
            receipts.pop_front().unwrap().durable().await.unwrap();
        }
    }
    include_flush_time(&producer, merge_timers([timer])).await
}

/// Enqueues `message_count` messages, and waits until they are durable.
async fn enqueue_messages(producer: &Producer, body_size: usize, message_count: u64) {
    let body = generate_body(body_size);
    let mut last_receipt = None;
    for _ in 0..message_count {
        last_receipt = Some(producer.enqueue(Message::new(body.clone())).await.unwrap());
    }
    last_receipt.unwrap().durable().await.unwrap();
}

/// The baseline for `lina send --wait 0s`: the same work, without reading from a pipe.
pub async fn measure_pipelined_to_embedded(body_size: usize, message_count: u64) -> Sample {
    let directory = create_temp_directory();
    let started = Instant::now();
    let producer = open_producer(Lina::builder().data(&directory)).await;
    enqueue_messages(&producer, body_size, message_count).await;
    Sample::from_count(message_count, started.elapsed())
}

/// Sends while the broker is down. `create_timer` is called after the producer is opened.
pub async fn measure_growing_backlog(
    body_size: usize,
    create_timer: impl FnOnce() -> LoopTimer,
) -> Sample {
    let directory = create_temp_directory();
    let body = generate_body(body_size);
    let producer = open_producer(create_offline_builder(directory.path())).await;

    let mut timer = create_timer();
    while timer.should_continue() {
        producer.send(Message::new(body.clone())).await.unwrap();
    }
    merge_timers([timer])
}

/// Measures from the first send to the embedded queue until the last message is handled.
pub async fn measure_end_to_end(body_size: usize) -> Sample {
    const MESSAGE_COUNT: u64 = 200_000;
    let directory = create_temp_directory();
    let lina = Lina::builder().data(&directory).open().await.unwrap();
    let producer = lina.producer("q").await.unwrap();
    let countdown = Countdown::new(MESSAGE_COUNT);
    let consumer = lina.consumer("q").until(countdown.clone().wait_for_zero());
    let consumer_task = tokio::spawn(consumer.run(async move |_| {
        countdown.decrement();
        Ok(())
    }));
    tokio::time::sleep(Duration::from_millis(100)).await;

    let started = Instant::now();
    enqueue_messages(&producer, body_size, MESSAGE_COUNT).await;
    consumer_task.await.unwrap().unwrap();
    Sample::from_count(MESSAGE_COUNT, started.elapsed())
}
