//! A memory leak test of one million calls, some of which time out or are cancelled.
//!
//! This is a separate test binary, so that no other test affects the resident set size.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

use std::time::Duration;

use futures_util::future::join_all;
use lina::{Action, Durability, Lina};
use lina_testbed::{RabbitMq, WAIT_TIMEOUT};

const CALLER_COUNT: u64 = 500;

#[derive(serde::Deserialize, serde::Serialize)]
struct Echo(u64);

impl Action for Echo {
    const NAME: &str = "echo";
    type Output = u64;
    type Error = ();
}

fn read_resident_kib() -> u64 {
    let mut command = std::process::Command::new("ps");
    let output =
        command.args(["-o", "rss=", "-p", &std::process::id().to_string()]).output().unwrap();
    String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
}

/// Makes `call_count` calls in total, from `CALLER_COUNT` concurrent tasks.
async fn run_calls(lina: &Lina, call_count: u64) {
    let spawn_caller = |_| {
        let caller = lina.caller("q");
        tokio::spawn(async move {
            for number in 0..call_count / CALLER_COUNT {
                let short_timeout = Duration::from_micros(rand::random_range(0..20_000));
                let output = match number % 10 {
                    // This call may time out.
                    0 => caller.call(Echo(number), short_timeout).await.ok(),
                    // This call may be cancelled.
                    1 => {
                        let call_future = caller.call(Echo(number), WAIT_TIMEOUT);
                        tokio::time::timeout(short_timeout, call_future)
                            .await
                            .ok()
                            .map(Result::unwrap)
                    }
                    _ => Some(caller.call(Echo(number), WAIT_TIMEOUT).await.unwrap()),
                };
                assert!(output.is_none_or(|output| output == number));
            }
        })
    };
    for result in join_all((0..CALLER_COUNT).map(spawn_caller)).await {
        result.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn long_run_million_calls_leak_no_memory_and_no_reply_queue() {
    let server = RabbitMq::start();
    let lina =
        Lina::builder().broker(server.url()).durability(Durability::Broker).open().await.unwrap();
    tokio::spawn(lina.worker("q").on(async |Echo(number)| Ok(number)).run());

    run_calls(&lina, 200_000).await;
    let baseline_kib = read_resident_kib();
    run_calls(&lina, 800_000).await;
    let final_kib = read_resident_kib();
    // A leak of 16 bytes per call would exceed this limit of 12 MiB.
    assert!(
        final_kib < baseline_kib + (12 << 10),
        "resident set grew from {baseline_kib} KiB to {final_kib} KiB"
    );

    lina.shutdown(WAIT_TIMEOUT).await;
    let list_queues = || server.run_rabbitmqctl(&["list_queues", "--no-table-headers", "name"]);
    lina_testbed::wait_until("only the request queue remains", || list_queues().trim() == "q");
}
