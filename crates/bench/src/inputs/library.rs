//! Measures the async and blocking Rust APIs, and provides the set-up for the other interfaces.

use std::time::Instant;

use futures_util::StreamExt;
use futures_util::future::join_all;
use lina::admin::Decision;
use lina::{Builder, Failure, Lina, Message};
use tokio::task::JoinSet;

use super::cases::Scenario;
use super::job::{Job, print_duration};
use crate::support::{Countdown, OPERATION_TIMEOUT, block_on};

const SENDER_COUNT: u64 = 64;

pub fn create_builder(job: &Job) -> Builder {
    let builder = Lina::builder().data(&job.data_directory);
    match &job.broker_url {
        Some(url) => builder.broker(url),
        None => builder,
    }
}

pub fn measure_async(job: &Job) {
    job.monitor_memory(std::process::id());
    block_on(async {
        let lina = create_builder(job).open().await.unwrap();
        match job.input.scenario {
            Scenario::DeadLetters => measure_dead_letters(job, &lina).await,
            Scenario::Calls => measure_calls(job, &lina).await,
            _ => measure_send_and_receive(job, &lina).await,
        }
    });
}

async fn measure_dead_letters(job: &Job, lina: &Lina) {
    send_messages(job, lina).await;
    let started = Instant::now();
    dead_letter_messages(job, lina).await;
    job.print_rate("dead-letter", started);

    for (step, action) in [("list", Decision::Keep), ("replay", Decision::Replay)] {
        let started = Instant::now();
        let mut visited_count = 0;
        let select_action = |_: &_| {
            visited_count += 1;
            action
        };
        lina.dead_letters(&job.format_queue_name(0), select_action).await.unwrap();
        assert_eq!(visited_count, job.input.message_count);
        job.print_rate(step, started);
    }
}

async fn measure_calls(job: &Job, lina: &Lina) {
    let _worker = EchoWorker::start(job);
    let started = Instant::now();
    let requests = (0..job.input.message_count).map(job.create_message_factory());
    let replies = lina
        .caller(&job.format_queue_name(0))
        .stream_requests(requests, OPERATION_TIMEOUT)
        .unwrap();
    replies.for_each(async |(_, reply)| assert!(reply.is_ok())).await;
    job.print_rate("call", started);
}

async fn measure_send_and_receive(job: &Job, lina: &Lina) {
    let started = Instant::now();
    send_messages(job, lina).await;
    job.print_rate("send", started);

    let started = Instant::now();
    consume_messages(job, lina).await;
    job.print_rate("receive", started);

    let started = Instant::now();
    lina.shutdown(OPERATION_TIMEOUT).await;
    print_duration("close", started);
}

pub fn measure_blocking(job: &Job) {
    job.monitor_memory(std::process::id());
    let lina = lina::blocking::Lina::open(create_builder(job)).unwrap();

    let started = Instant::now();
    std::thread::scope(|scope| {
        for first_number in 0..SENDER_COUNT {
            let lina = &lina;
            let create_message = job.create_message_factory();
            scope.spawn(move || {
                for number in (first_number..job.input.message_count).step_by(SENDER_COUNT as usize)
                {
                    let producer = lina.producer(&job.format_queue_name(number)).unwrap();
                    producer.send(create_message(number)).unwrap();
                }
            });
        }
    });
    for queue_index in 0..job.input.queue_count {
        let producer = lina.producer(&job.format_queue_name(queue_index)).unwrap();
        producer.flush(OPERATION_TIMEOUT).unwrap();
    }
    job.print_rate("send", started);
}

/// Sends all messages from `SENDER_COUNT` tasks, and waits until the broker has confirmed them.
async fn send_messages(job: &Job, lina: &Lina) {
    let open_producer =
        async |queue_index| lina.producer(&job.format_queue_name(queue_index)).await.unwrap();
    let producers = &*join_all((0..job.input.queue_count).map(open_producer)).await.leak();

    let create_sender = |first_number| {
        let message_count = job.input.message_count;
        let create_message = job.create_message_factory();
        async move {
            for number in (first_number..message_count).step_by(SENDER_COUNT as usize) {
                let producer = &producers[number as usize % producers.len()];
                producer.send(create_message(number)).await.unwrap();
            }
        }
    };
    (0..SENDER_COUNT).map(create_sender).collect::<JoinSet<_>>().join_all().await;

    for producer in producers {
        producer.flush(OPERATION_TIMEOUT).await.unwrap();
    }
}

async fn consume_messages(job: &Job, lina: &Lina) {
    let countdown = Countdown::new(job.input.message_count);
    let concurrency = if job.input.key_count > 0 { 64 } else { 1 };
    for queue_index in 0..job.input.queue_count {
        let countdown = countdown.clone();
        let consumer = lina.consumer(&job.format_queue_name(queue_index)).concurrency(concurrency);
        tokio::spawn(consumer.run(async move |_| {
            countdown.decrement();
            Ok(())
        }));
    }
    countdown.wait_for_zero().await;
}

/// Consumes all messages with a handler that fails permanently.
async fn dead_letter_messages(job: &Job, lina: &Lina) {
    let countdown = Countdown::new(job.input.message_count);
    let consumer = lina
        .consumer(&job.format_queue_name(0))
        .concurrency(64)
        .until(countdown.clone().wait_for_zero());
    let reject_message = async move |_| {
        countdown.decrement();
        Err(Failure::permanent("out of stock"))
    };
    consumer.run(reject_message).await.unwrap();
}

/// Creates the dead letters for an interface that cannot create them quickly itself.
pub fn prepare_dead_letters(job: &Job) {
    block_on(async {
        let lina = create_builder(job).open().await.unwrap();
        send_messages(job, &lina).await;
        dead_letter_messages(job, &lina).await;
        lina.shutdown(OPERATION_TIMEOUT).await;
    });
}

/// Replies to each request with the request's body, on a separate runtime, until it is dropped.
pub struct EchoWorker(Option<tokio::runtime::Runtime>);

impl EchoWorker {
    pub fn start(job: &Job) -> Self {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let builder = create_builder(job);
        let queue = job.format_queue_name(0);
        let echo = async |request: Message| Ok(Message::new(request.body().clone()));
        runtime.spawn(async move {
            builder.open().await.unwrap().consumer(&queue).concurrency(64).run_replying(echo).await
        });
        Self(Some(runtime))
    }
}

impl Drop for EchoWorker {
    fn drop(&mut self) {
        self.0.take().unwrap().shutdown_background();
    }
}
