//! The suite `rabbitmq`: persistent 1 KiB messages on a quorum queue, with publisher confirms.

pub mod bare;
mod frameworks;
mod with_lina;

use std::time::{Duration, Instant};

use lina_testbed::RabbitMq;

use crate::measure::Sample;
use crate::report::{Case, Goal, run_cases};
use crate::support::{KeyMode, block_on};

pub const QUEUE: &str = "bench";
const BODY_SIZE: usize = 1024;
const MESSAGE_COUNT: u64 = 80_000;
const SENDER_COUNT: u64 = 64;
/// The number of messages in an idle latency measurement, and the pause before each of them.
const IDLE_MESSAGE_COUNT: u64 = 300;
const IDLE_SEND_INTERVAL: Duration = Duration::from_millis(5);

fn list_cases() -> Vec<Case> {
    vec![
        Case::new(
            "Send to confirmed",
            BODY_SIZE,
            "lina-send",
            Goal::MinRate(0.9),
            &["amqprs-send"],
        )
        .with_goal(Goal::MinRate(1.8), &["shove-send", "ruststream-send"]),
        Case::new("Consume", BODY_SIZE, "lina-consume", Goal::MinRate(0.9), &["amqprs-consume"])
            .with_goal(Goal::MinRate(1.7), &["shove-consume", "ruststream-consume"]),
        Case::new(
            "1,000 keys at concurrency 64",
            BODY_SIZE,
            "lina-consume-keyed",
            Goal::MinRate(0.8),
            &["lina-consume-64"],
        ),
        Case::new(
            "Idle latency",
            BODY_SIZE,
            "lina-idle",
            Goal::MaxP50(1.0),
            &["sync-and-amqprs-idle"],
        ),
        Case::new("Broker down", BODY_SIZE, "lina-down", Goal::MaxP99(1.2), &["lina-normal"]),
        Case::new("Broker blocked", BODY_SIZE, "lina-blocked", Goal::MaxP99(1.2), &["lina-normal"]),
    ]
}

pub fn run_suite(filters: &[&str]) -> bool {
    let server = RabbitMq::start();
    run_cases("rabbitmq", list_cases(), filters, |contender, measure| {
        block_on(recreate_queue(&server.url()));
        match contender {
            "lina-down" => {
                measure(Some(&format!("amqp://127.0.0.1:{}", lina_testbed::find_free_port())))
            }
            "lina-blocked" => {
                // The memory alarm blocks all publishers.
                server.run_rabbitmqctl(&["set_vm_memory_high_watermark", "0.000001"]);
                let sample = measure(Some(&server.url()));
                server.run_rabbitmqctl(&["set_vm_memory_high_watermark", "0.6"]);
                sample
            }
            _ => measure(Some(&server.url())),
        }
    })
}

/// Deletes `QUEUE` and declares it through Lina, so that all contenders use the same queue type.
pub async fn recreate_queue(url: &str) {
    bare::delete_queue(url).await;
    with_lina::declare_queue(url).await;
}

pub fn measure_contender(contender: &str) -> Sample {
    let url = &std::env::var("BENCH_BROKER").unwrap();
    block_on(async {
        if contender.contains("consume") {
            let key_mode =
                if contender.ends_with("keyed") { KeyMode::Keyed } else { KeyMode::Keyless };
            with_lina::fill_queue(url, key_mode).await;
        }
        match contender {
            "lina-send" => with_lina::measure_send(url).await,
            "lina-consume" => with_lina::measure_consume(url, 1).await,
            "lina-consume-64" | "lina-consume-keyed" => with_lina::measure_consume(url, 64).await,
            "lina-idle" => with_lina::measure_idle_latency(url).await,
            "lina-normal" | "lina-down" | "lina-blocked" => {
                with_lina::measure_single_sender(url).await
            }
            "amqprs-send" => bare::measure_send(url).await,
            "amqprs-consume" => bare::measure_consume(url).await,
            "sync-and-amqprs-idle" => bare::measure_idle_latency(url).await,
            "shove-send" => frameworks::shove::measure_send(url).await,
            "shove-consume" => frameworks::shove::measure_consume(url).await,
            "ruststream-send" => frameworks::ruststream::measure_send(url).await,
            "ruststream-consume" => frameworks::ruststream::measure_consume(url).await,
            _ => panic!("unknown contender {contender}"),
        }
    })
}

/// Measures `SENDER_COUNT` tasks that call `send_message` `MESSAGE_COUNT` times in total.
/// `flush` runs after the last send, and is included in the elapsed time.
async fn measure_concurrent_sends<F: Future<Output = ()> + Send>(
    send_message: impl Fn() -> F + Clone + Send + 'static,
    flush: impl Future,
) -> Sample {
    let started = Instant::now();
    let create_sender = |_| {
        let send_message = send_message.clone();
        async move {
            let mut latencies = Vec::new();
            for _ in 0..MESSAGE_COUNT / SENDER_COUNT {
                let send_started = Instant::now();
                send_message().await;
                latencies.push(send_started.elapsed());
            }
            latencies
        }
    };
    let senders = (0..SENDER_COUNT).map(create_sender).collect::<tokio::task::JoinSet<_>>();
    let latencies = senders.join_all().await.concat();
    flush.await;
    Sample::from_latencies(MESSAGE_COUNT, started.elapsed(), latencies)
}
