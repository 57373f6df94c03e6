//! The suite `actions`: sequential calls, each a batch of actions, on established connections.

use std::time::{Duration, Instant};

use amqprs::BasicProperties;
use amqprs::channel::{
    BasicAckArguments, BasicConsumeArguments, BasicPublishArguments, QueueDeclareArguments,
};
use lina::{Action, Lina};
use lina_testbed::RabbitMq;
use serde::{Deserialize, Serialize};

use crate::measure::Sample;
use crate::rabbitmq::{QUEUE, bare, recreate_queue};
use crate::report::{Case, Goal, run_cases};
use crate::support::{OPERATION_TIMEOUT, block_on, create_temp_directory};

const SLOW_ACTION_DURATION: Duration = Duration::from_millis(700);

#[derive(Deserialize, Serialize)]
struct Echo(usize);

impl Action for Echo {
    const NAME: &str = "echo";
    type Output = usize;
    type Error = ();
}

#[derive(PartialEq)]
enum CeleryQueue {
    /// A quorum queue with publisher confirms, which matches Lina's guarantees.
    Quorum,
    /// Celery's default: a classic queue without confirms.
    Classic,
}

/// A contender's name is `CLIENT-ACTIONS_PER_CALL`.
fn list_cases() -> Vec<Case> {
    vec![
        Case::new("10 no-op actions", 0, "lina-10", Goal::MaxP50(1.5), &["amqprs-10"])
            .with_goal(Goal::MaxP99(1.5), &["amqprs-10"])
            .with_goal(Goal::MaxP50(0.1), &["celery-10"])
            .with_goal(Goal::ReportOnly, &["celery_classic-10"]),
        Case::new("2,000 no-op actions", 0, "lina-2000", Goal::MinRate(20.0), &["celery-2000"])
            .with_goal(Goal::ReportOnly, &["celery_classic-2000"])
            .with_goal(Goal::ReportOnly, &["amqprs-2000"]),
        Case::new("20,000 no-op actions", 0, "lina-20000", Goal::MaxP50(12.0), &["lina-2000"]),
        Case::new("5 actions of 0.7 s", 0, "slow-5", Goal::MinRate(4.95), &["sequence-1"]),
        Case::new("200 actions of 0.7 s", 0, "slow-200", Goal::MinRate(180.0), &["sequence-1"]),
        Case::new("10 no-op actions in memory", 0, "memory-10", Goal::Below(1.0, "ms"), &[]),
    ]
}

pub fn run_suite(filters: &[&str]) -> bool {
    let server = RabbitMq::start();
    run_cases("actions", list_cases(), filters, |_, measure| {
        block_on(recreate_queue(&server.url()));
        measure(Some(&server.url()))
    })
}

pub fn measure_contender(contender: &str) -> Sample {
    let url = &std::env::var("BENCH_BROKER").unwrap();
    let (client, action_count) = contender.split_once('-').unwrap();
    let action_count: usize = action_count.parse().unwrap();
    let call_count = match (client, action_count) {
        ("slow" | "sequence", _) => 2,
        ("celery" | "celery_classic", 10) => 200,
        (_, 10) => 1000,
        ("celery" | "celery_classic", _) | (_, 20_000) => 3,
        _ => 10,
    };

    let mut latencies = block_on(async {
        match client {
            "lina" => time_lina(url, action_count, call_count, Duration::ZERO).await,
            "memory" => time_lina("memory:", action_count, call_count, Duration::ZERO).await,
            "slow" => time_lina(url, action_count, call_count, SLOW_ACTION_DURATION).await,
            "amqprs" => time_amqprs(url, action_count, call_count).await,
            "celery" => time_celery(action_count, call_count, CeleryQueue::Quorum),
            "celery_classic" => time_celery(action_count, call_count, CeleryQueue::Classic),
            // The baseline: the slow action alone, without a queue.
            "sequence" => {
                time_calls(call_count, async || tokio::time::sleep(SLOW_ACTION_DURATION).await)
                    .await
            }
            _ => panic!("unknown contender {contender}"),
        }
    });

    // Discard the first tenth of the calls as warm-up.
    latencies.drain(..(call_count / 10).max(1));
    let measured_action_count = (action_count * latencies.len()) as u64;
    let sample = Sample::from_latencies(measured_action_count, latencies.iter().sum(), latencies);
    Sample { custom_value: sample.p50_micros / 1000.0, ..sample }
}

async fn time_calls(call_count: usize, mut call: impl AsyncFnMut()) -> Vec<Duration> {
    let mut latencies = Vec::new();
    for _ in 0..call_count {
        let started = Instant::now();
        call().await;
        latencies.push(started.elapsed());
    }
    latencies
}

async fn time_lina(
    url: &str,
    action_count: usize,
    call_count: usize,
    action_duration: Duration,
) -> Vec<Duration> {
    let directory = create_temp_directory();
    let lina = Lina::builder().data(&directory).broker(url).open().await.unwrap();
    let worker = lina.worker(QUEUE).on(async move |Echo(number)| {
        if !action_duration.is_zero() {
            tokio::time::sleep(action_duration).await;
        }
        Ok(number)
    });
    tokio::spawn(worker.run());

    let caller = lina.caller(QUEUE);
    time_calls(call_count, async || {
        let actions = (0..action_count).map(Echo);
        let outcomes = caller.send_all(actions, OPERATION_TIMEOUT).await.unwrap();
        assert!(outcomes.into_iter().map(|outcome| outcome.result.unwrap()).eq(0..action_count));
    })
    .await
}

/// Sends persistent requests to the same quorum queue as Lina. The worker acknowledges in batches,
/// and does not wait for the confirms of its replies.
async fn time_amqprs(url: &str, action_count: usize, call_count: usize) -> Vec<Duration> {
    let caller = bare::Client::open(url).await;
    let worker = bare::Client::open(url).await;
    let mut requests = worker.subscribe().await;
    tokio::spawn(async move {
        while let Some(request) = requests.recv().await {
            let request_properties = request.basic_properties.unwrap();
            let tag = request.deliver.unwrap().delivery_tag();
            let properties = BasicProperties::default()
                .with_correlation_id(request_properties.correlation_id().unwrap())
                .finish();
            let route = BasicPublishArguments::new("", request_properties.reply_to().unwrap());
            let body = request.content.unwrap();
            worker.channel.basic_publish(properties, body, route).await.unwrap();
            if tag % 50 == 0 {
                worker.channel.basic_ack(BasicAckArguments::new(tag, true)).await.unwrap();
            }
        }
    });

    let declaration = caller.channel.queue_declare(QueueDeclareArguments::exclusive_server_named());
    let (reply_queue, ..) = declaration.await.unwrap().unwrap();
    let arguments = BasicConsumeArguments::new(&reply_queue, "replies").manual_ack(false).finish();
    let mut replies = caller.channel.basic_consume_rx(arguments).await.unwrap().1;

    time_calls(call_count, async || {
        for number in (0..action_count).map(|number| number.to_string()) {
            let mut properties = BasicProperties::default();
            properties
                .with_persistence(true)
                .with_reply_to(&reply_queue)
                .with_correlation_id(&number);
            let route = BasicPublishArguments::new("", QUEUE);
            caller.channel.basic_publish(properties, number.into(), route).await.unwrap();
        }
        for _ in 0..action_count {
            replies.recv().await.unwrap();
        }
    })
    .await
}

fn time_celery(action_count: usize, call_count: usize, queue: CeleryQueue) -> Vec<Duration> {
    let mut command = std::process::Command::new("python3");
    if queue == CeleryQueue::Quorum {
        command.env("QUORUM", "1");
    }
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/peers/celery_peer.py"));
    let output = command.args([action_count.to_string(), call_count.to_string()]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let stdout = String::from_utf8(output.stdout).unwrap();
    stdout.lines().filter_map(|line| line.parse().ok()).map(Duration::from_secs_f64).collect()
}
