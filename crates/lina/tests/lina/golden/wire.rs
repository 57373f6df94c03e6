//! Compatibility with the wire format of the first release, on each broker.
//!
//! `golden/wire-1/BROKER.jsonl` contains the messages that `golden/plain_client` received from that
//! release, one per line:
//!
//! 1. a message with every field,
//! 2. a message with a priority and no key,
//! 3. a message with a priority and a key,
//! 4. a dead letter,
//! 5. a request, if the broker supports replies.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, UNIX_EPOCH};

use lina::Message;
use lina::transport::{Source, Transport};
use lina_testbed::{Broker, Kind, RabbitMq};

use super::get_golden_path;
use crate::support::*;

type Record = serde_json::Map<String, serde_json::Value>;

const KEYED_PRIORITY_INDEX: usize = 2;
const DEAD_LETTER_INDEX: usize = 3;
const REQUEST_INDEX: usize = 4;
const DEAD_LETTER_REASON: &str = "the command ended with exit status: 1";
/// Name suffixes of the fields that contain a request's remaining time, which varies between runs.
const REMAINING_TIME_SUFFIXES: [&str; 4] = ["budget-ms", "budget_ms", "expiration", "header.ttl"];

/// Creates the golden messages that precede the request, without their creation times.
fn create_expected_messages() -> [Message; REQUEST_INDEX] {
    let message_with_every_field = Message::new("{}")
        .with_id("order 7")
        .with_key("customer-ü")
        .with_content_type("application/json")
        .with_correlation_id("call-1")
        .with_reply_to("replies")
        .with_expiry(Some(UNIX_EPOCH + Duration::from_millis(253_402_300_799_999)))
        .with_header("text", "t")
        .with_header("integer", -3)
        .with_header("long", 1_i64 << 40)
        .with_header("float", 0.5)
        .with_header("bool", true)
        .with_header("bytes", vec![0, 255])
        .with_header("control", "a\nb ")
        .with_header("lina-key", "mine")
        .with_header("a b", "escaped")
        .with_header("jms-type", "order")
        .with_header("amqp-content-encoding", "identity")
        .with_header("amqp-type", "placed")
        .with_header("amqp-app-id", "till")
        .with_header("lina-status", "ok");
    [
        message_with_every_field,
        Message::new(vec![255, 0]).with_id("i".repeat(256)).with_priority(200),
        Message::new("x").with_id("keyed-priority").with_key("k").with_priority(9),
        Message::new("x")
            .with_id("failed")
            .with_header("lina-dead-reason", DEAD_LETTER_REASON)
            .with_header("lina-dead-attempts", 1),
    ]
}

async fn run_plain_client(arguments: &[&str], input: String) -> String {
    let mut command = Command::new("python3");
    command.arg("-B").arg(get_golden_path("plain_client")).args(arguments);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let run_command = move || {
        let mut child = command.spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        child.wait_with_output().unwrap()
    };
    let output = with_timeout(tokio::task::spawn_blocking(run_command)).await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

async fn declare_queue(transport: &dyn Transport, name: &str) {
    with_timeout(transport.declare(&name.parse().unwrap(), None)).await.unwrap();
}

/// Sends the golden records with the plain client, and asserts that `transport` decodes them.
/// Returns the decoded messages in file order.
async fn assert_released_format_is_read(
    url: &str,
    transport: &dyn Transport,
    golden_jsonl: &str,
) -> Vec<Message> {
    let queue = generate_queue_name();
    declare_queue(transport, &queue).await;
    run_plain_client(&[url, "send", &queue], golden_jsonl.into()).await;

    let source = Source::Shared(queue.parse().unwrap());
    let mut subscription = with_timeout(transport.subscribe(&source, 10)).await.unwrap();
    let mut messages = Vec::new();
    while messages.len() < golden_jsonl.lines().count() {
        for delivery in with_timeout(subscription.receive(10)).await.unwrap() {
            assert!(delivery.defect.is_none(), "{delivery:?}");
            messages.push(delivery.message);
        }
    }

    // Some brokers deliver by priority.
    let mut ordered_messages = Vec::new();
    for expected in create_expected_messages() {
        let index = messages.iter().position(|message| message.id() == expected.id()).unwrap();
        let message = messages.remove(index);
        assert_eq!(message, expected.with_created(message.created().unwrap()));
        ordered_messages.push(message);
    }
    if let Some(request) = messages.pop() {
        assert!(request.headers().eq([("lina-action", &"halve".into())]), "{request:?}");
        assert!(request.correlation_id().is_some() && request.reply_to().is_some());
        let remaining_time = request.deadline().unwrap() - Instant::now();
        assert!((Duration::from_mins(50)..=Duration::from_hours(1)).contains(&remaining_time));
        ordered_messages.push(request);
    }
    ordered_messages
}

async fn assert_released_dead_letter_is_listed(
    url: &str,
    transport: &dyn Transport,
    golden_jsonl: &str,
) {
    let queue = generate_queue_name();
    let dead_letter_queue = format!("{queue}.dead");
    declare_queue(transport, &queue).await;
    declare_queue(transport, &dead_letter_queue).await;
    let record = golden_jsonl.lines().nth(DEAD_LETTER_INDEX).unwrap();
    run_plain_client(&[url, "send", &dead_letter_queue], record.into()).await;

    let (_directory, lina) = open_lina(url).await;
    let [letter] = &list_dead_letters(&lina, &queue).await[..] else {
        panic!("expected exactly one dead letter")
    };
    assert_eq!(letter.reason, DEAD_LETTER_REASON);
    assert_eq!(letter.attempts, 1);
    assert_eq!(letter.message.headers().count(), 0);
}

/// Publishes `messages`, and asserts that the plain client receives every golden field.
async fn assert_released_format_is_written(
    url: &str,
    transport: &dyn Transport,
    golden_jsonl: &str,
    mut messages: Vec<Message>,
) {
    let parse_records = |lines: &str| -> Vec<Record> {
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    let mut golden_records = parse_records(golden_jsonl);
    // The first release gave this message a broker priority, which can reorder messages within a
    // key. Its encoding is therefore not compared.
    golden_records.remove(KEYED_PRIORITY_INDEX);
    messages.remove(KEYED_PRIORITY_INDEX);

    let queue = generate_queue_name();
    let count = messages.len().to_string();
    declare_queue(transport, &queue).await;
    with_timeout(publish_without_producer(transport, &queue, messages)).await;
    let records =
        parse_records(&run_plain_client(&[url, "receive", &queue, &count], String::new()).await);

    for golden_record in golden_records {
        let has_golden_fields = |record: &Record| {
            golden_record.iter().all(|(name, golden_value)| {
                let is_volatile =
                    REMAINING_TIME_SUFFIXES.iter().any(|suffix| name.ends_with(suffix));
                record.get(name).is_some_and(|value| is_volatile || value == golden_value)
            })
        };
        assert!(records.iter().any(has_golden_fields), "{golden_record:?} is not in {records:?}");
    }
}

async fn assert_wire_compatibility(broker_name: &str, url: String) {
    let path = get_golden_path(&format!("wire-1/{broker_name}.jsonl"));
    let golden_jsonl = std::fs::read_to_string(path).unwrap();
    let transport = lina::transport::from_url(&url).unwrap().transport;
    let messages = assert_released_format_is_read(&url, &*transport, &golden_jsonl).await;
    assert_released_format_is_written(&url, &*transport, &golden_jsonl, messages).await;
    assert_released_dead_letter_is_listed(&url, &*transport, &golden_jsonl).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn released_format_is_read_and_written_on_rabbitmq() {
    assert_wire_compatibility("rabbitmq", RabbitMq::shared().url()).await;
}

async fn released_format_is_read_and_written(kind: Kind) {
    assert_wire_compatibility(&kind.scheme(), Broker::shared(kind).url()).await;
}

lina_testbed::on_brokers!(
    activemq: ActiveMq, artemis: Artemis, hornetq: HornetQ, nats: Nats
    => [released_format_is_read_and_written]
);
#[cfg(feature = "kafka")]
lina_testbed::on_brokers!(kafka: Kafka => [released_format_is_read_and_written]);
