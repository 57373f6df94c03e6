//! `lina bridge` between different brokers.

use std::time::Duration;

use lina_testbed::{Broker, Database, Kind, RabbitMq, wait_until};
use serde_json::json;

use crate::support::*;

const MESSAGE_COUNT: u64 = 20_000;
/// The number of messages that are sent before each kill.
const BATCH_SIZE: u64 = 2500;

fn format_message_line(number: u64) -> String {
    let id = format!("id-{number}");
    let key = (number % 50).to_string();
    let message =
        json!({"id": id, "key": key, "headers": {"n": number}, "body": number.to_string()});
    format!("{message}\n")
}

/// Kills the bridge repeatedly. Asserts that a sink at the destination commits each message exactly
/// once, unmodified and in order.
fn assert_bridge_survives_kills(source_url: String, destination_url: String) {
    let bridge_arguments = format!("bridge old --to {destination_url} --to-queue moved");
    let source = CliFixture::with_broker(source_url);
    let destination = CliFixture::with_broker(destination_url);

    let database = Database::new(None);
    database.run_sql("CREATE TABLE t (sequence integer PRIMARY KEY, id text, key text, n bigint)");
    let count_rows = || database.count_rows("t") as u64;
    let mut sink_command =
        destination.create_command("sink moved --name s --ordered --bind id key header:n");
    sink_command
        .args(["--sql", "INSERT INTO t (id, key, n) VALUES (?, ?, ?)"])
        .env("LINA_DATABASE", database.url());
    let _sink = ChildProcess::spawn(&mut sink_command);

    // Each bridge starts with a backlog, and is killed at a random time after the next insert.
    for batch_start in (0..MESSAGE_COUNT).step_by(BATCH_SIZE as usize) {
        let batch: String =
            (batch_start..batch_start + BATCH_SIZE).map(format_message_line).collect();
        source.run_with_stdin("send old --jsonl --wait 60s", batch).assert_success();
        let previous_row_count = count_rows();
        let _bridge = source.spawn(&bridge_arguments);
        wait_until("a row is inserted", || count_rows() > previous_row_count);
        std::thread::sleep(Duration::from_millis(rand::random_range(0..20)));
    }

    let _bridge = source.spawn(&bridge_arguments);
    wait_until("all rows are inserted", || count_rows() >= MESSAGE_COUNT);
    wait_until("the source queue is empty", || source.get_broker_field("old", "ready") == 0);

    let numbers = database.query_integers("SELECT n FROM t ORDER BY sequence");
    let gaps: Vec<_> =
        numbers.array_windows().filter(|[previous, next]| previous + 1 != *next).take(20).collect();
    assert!(gaps.is_empty(), "adjacent rows are not consecutive: {gaps:?}");
    let intact_rows = "t WHERE n = sequence - 1 AND id = 'id-' || n AND key = CAST(n % 50 AS text)";
    assert_eq!(database.count_rows(intact_rows) as u64, MESSAGE_COUNT);
    assert_eq!(count_rows(), MESSAGE_COUNT);
}

#[test]
#[ignore = "needs HornetQ and Artemis"]
fn bridge_survives_kills_from_hornetq_to_artemis() {
    // HornetQ may not requeue a killed bridge's deliveries until the heartbeat timeout.
    let source_url = Broker::shared(Kind::HornetQ).url() + "?heartbeat=2";
    assert_bridge_survives_kills(source_url, Broker::shared(Kind::Artemis).url());
}

#[test]
#[ignore = "needs ActiveMQ and RabbitMQ"]
fn bridge_survives_kills_from_activemq_to_rabbitmq() {
    assert_bridge_survives_kills(Broker::shared(Kind::ActiveMq).url(), RabbitMq::shared().url());
}

#[test]
#[ignore = "needs NATS"]
fn bridge_keeps_messages_that_destination_rejects() {
    let source = CliFixture::new();
    let nats_url = Broker::shared(Kind::Nats).url();
    let destination = CliFixture::with_broker(nats_url.clone());
    // The second message exceeds the server's size limit.
    let input = format!("a\n{}\nb\n", "x".repeat(2 << 20));
    source.run_with_stdin("send mixed", input).assert_success();

    let wrong_password_url = nats_url.replace("hunter", "wrong");
    source.run(&format!("bridge mixed --to {wrong_password_url}")).assert_exit(1, "uthorization");
    assert_eq!(source.get_broker_field("mixed", "ready"), 3);
    destination.run(&format!("bridge mixed --to {nats_url}")).assert_exit(1, "would loop forever");

    source
        .run(&format!("bridge mixed --to {nats_url} --idle 500ms"))
        .assert_exit(0, "moved 2 messages");
    assert_eq!(destination.run_checked("receive mixed --count 2"), "a\nb\n");
    assert_contains(&source.run_checked("dead list mixed"), "blob_store");
}
