//! Lina with its default settings.

use std::sync::OnceLock;
use std::time::Instant;

use lina::{Lina, Message, Producer};
use tempfile::TempDir;

use super::frameworks::{count_handled_message, measure_senders_to_handler};
use super::{BODY_SIZE, Job};
use crate::measure::Sample;
use crate::support::{Countdown, OPERATION_TIMEOUT, create_temp_directory, generate_text};

async fn open_client(job: Job) -> (Lina, TempDir) {
    let directory = create_temp_directory();
    (Lina::builder().data(&directory).broker(job.url).open().await.unwrap(), directory)
}

/// Returns a function that encodes a JSON string of `BODY_SIZE` bytes, including the quotes.
fn create_message_factory() -> impl Fn() -> Message + Copy {
    let text: &str = generate_text(BODY_SIZE - 2).leak();
    move || Message::json(text).unwrap()
}

/// Forwards one message, so that the producer connects before the clock starts, as the peers do.
async fn open_connected_producer(lina: &Lina, job: Job) -> Producer {
    let producer = lina.producer(job.queue).await.unwrap();
    let create_message = create_message_factory();
    producer.enqueue(create_message()).await.unwrap().forwarded().await.unwrap();
    producer
}

fn spawn_consumer(lina: &Lina, job: Job, on_message: impl Fn() + Clone + Send + Sync + 'static) {
    tokio::spawn(lina.consumer(job.queue).run(async move |message| {
        std::hint::black_box(message.body());
        on_message();
        Ok(())
    }));
}

pub async fn declare_queue(job: Job) {
    open_client(job).await.0.declare(job.queue, None).await.unwrap();
}

pub async fn measure_send(job: Job) -> Sample {
    let (lina, _directory) = open_client(job).await;
    let producer = open_connected_producer(&lina, job).await;
    let create_message = create_message_factory();
    let message = create_message();

    let started = Instant::now();
    for _ in 0..job.message_count {
        producer.enqueue(message.clone()).await.unwrap();
    }
    producer.flush(OPERATION_TIMEOUT).await.unwrap();
    job.create_sample(started)
}

/// The clock starts at the first delivery, as it does for the peers.
pub async fn measure_consume(job: Job) -> Sample {
    let (lina, _directory) = open_client(job).await;
    let countdown = Countdown::new(job.message_count);
    let started: &'static OnceLock<Instant> = Box::leak(Box::new(OnceLock::new()));
    let all_handled = countdown.clone().wait_for_zero();
    spawn_consumer(&lina, job, move || {
        started.get_or_init(Instant::now);
        countdown.decrement();
    });
    all_handled.await;
    let sample = job.create_sample(*started.get().unwrap());

    lina.shutdown(OPERATION_TIMEOUT).await;
    sample
}

pub async fn measure_end_to_end(job: Job) -> Sample {
    let (lina, _directory) = open_client(job).await;
    let create_message = create_message_factory();
    let producer = &*Box::leak(Box::new(open_connected_producer(&lina, job).await));
    let handle_message = async |message: Message| {
        std::hint::black_box(message.parse_json::<String>()?);
        count_handled_message();
        Ok(())
    };
    tokio::spawn(lina.consumer(job.queue).run(handle_message));

    let sample = measure_senders_to_handler(job, 1, move || async move {
        producer.send(create_message()).await.unwrap();
    })
    .await;
    lina.shutdown(OPERATION_TIMEOUT).await;
    sample
}
