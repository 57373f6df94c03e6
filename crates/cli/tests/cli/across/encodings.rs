//! Every copy of a RabbitMQ message keeps the field encodings of the original.

use lina::{Lina, Message, Value};
use lina_testbed::{Broker, Kind, RabbitMq, WAIT_TIMEOUT, wait_until};

use super::{bridge_message, dead_letter_message};
use crate::support::*;

/// Python code that makes pika send and receive an AMQP property list as raw bytes.
const RAW_PROPERTIES_SCRIPT: &str = "
class Raw(pika.BasicProperties):
    def encode(self): return [self.raw]
    def decode(self, encoded, offset=0): self.raw = bytes(encoded[offset:])
pika.spec.props[60] = Raw";

/// Each header's name and encoded value. The first byte of a value is its AMQP field type.
const HEADERS: [(&[u8], &[u8]); 19] = [
    (b"void", b"V"),
    (b"array", b"A\0\0\0\x06I\0\0\0\x1eV"),
    // The keys are not sorted, and one value is not UTF-8.
    (b"table", b"F\0\0\0\x13\x01zA\0\0\0\0\x01aS\0\0\0\x01\xff\x01mb\x01"),
    (b"timestamp", b"T\0\0\0\0\x5e\x0b\xe1\0"),
    (b"decimal", b"D\x03\0\0\x04\xe2"),
    (b"i8", b"b\xff"),
    (b"u8", b"B\xff"),
    (b"i16", b"s\xff\xfe"),
    (b"u16", b"u\xff\xfe"),
    (b"i32", b"I\xff\xff\xff\xfd"),
    (b"u32", b"i\xff\xff\xff\xfd"),
    (b"i64", b"l\0\0\0\0\0\0\0\x01"),
    (b"f32", b"f\x3d\xcc\xcc\xcd"),
    (b"f64", b"d\x3f\xe0\0\0\0\0\0\0"),
    (b"binary-string", b"S\0\0\0\x02\xff\0"),
    (b"bytes", b"x\0\0\0\x01a"),
    (b"text-null", b"S\0\0\0\x04null"),
    (b"name-\xff", b"t\x01"),
    (b"lina-key", b"I\0\0\0\x07"),
];
/// Selects the headers, the delivery mode, the priority, the correlation id and the message id.
const PROPERTY_FLAGS: u16 = 0b0011_1100_1000_0000;
const TIMESTAMP_FLAG: u16 = 1 << 6;
/// The persistent delivery mode, priority 0, and a binary correlation id and message id.
const PROPERTIES_AFTER_HEADERS: &[u8] = b"\x02\0\x03\xff\0\x01\x02\xfe\xfd";

fn encode_header((name, value): (&[u8], &[u8])) -> Vec<u8> {
    [&[name.len() as u8], name, value].concat()
}

fn encode_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x} ")).collect()
}

fn publish_properties(queue: &str, properties: &[u8]) {
    RabbitMq::shared().run_pika(&format!(
        "{RAW_PROPERTIES_SCRIPT}\n\
         channel.queue_declare('{queue}', durable=True)\n\
         properties = Raw()\n\
         properties.raw = bytes.fromhex('{}')\n\
         channel.basic_publish('', '{queue}', b'body', properties)",
        encode_hex(properties)
    ));
}

/// Consumes one message from `queue`, and returns its property list in [`encode_hex`] format.
fn receive_properties(queue: &str) -> String {
    RabbitMq::shared().run_pika(&format!(
        "{RAW_PROPERTIES_SCRIPT}\n\
         _, properties, _ = next(channel.consume('{queue}', auto_ack=True, inactivity_timeout=120))\n\
         print(properties.raw.hex(' '), end=' ')"
    ))
}

/// Publishes a message with [`HEADERS`] to `queue`, and returns a fixture for the same broker.
fn publish_original(queue: &str) -> CliFixture {
    let table = HEADERS.map(encode_header).concat();
    let table_len = (table.len() as u32).to_be_bytes();
    let parts = [&PROPERTY_FLAGS.to_be_bytes()[..], &table_len, &table, PROPERTIES_AFTER_HEADERS];
    publish_properties(queue, &parts.concat());
    CliFixture::with_broker(RabbitMq::shared().url())
}

#[track_caller]
fn assert_exact_copy(queue: &str) {
    let properties = receive_properties(queue);
    for header in HEADERS {
        let name = header.0.escape_ascii();
        assert!(properties.contains(&encode_hex(&encode_header(header))), "{name}: {properties}");
    }
    assert!(properties.contains(&encode_hex(PROPERTIES_AFTER_HEADERS)), "{properties}");
    assert!(!properties.contains(&encode_hex(b"lina-rabbitmq-encoding")), "{properties}");
}

#[test]
#[ignore = "needs RabbitMQ"]
fn bridge_keeps_encodings() {
    let cli = publish_original("bridge.source");
    bridge_message(&cli, "bridge.source", &cli.broker_url, "bridge.copy");
    assert_exact_copy("bridge.copy");
}

#[test]
#[ignore = "needs RabbitMQ"]
fn dead_letter_and_replay_keep_encodings() {
    let cli = publish_original("failing");
    dead_letter_message(&cli, "failing");
    assert_exact_copy("failing.dead");

    publish_original("failing");
    dead_letter_message(&cli, "failing");
    cli.run_checked("dead replay failing");
    assert_exact_copy("failing");
}

#[test]
#[ignore = "needs RabbitMQ"]
fn jsonl_pipe_keeps_encodings() {
    let cli = publish_original("jsonl.source");
    let line = cli.run_checked("receive jsonl.source --jsonl --count 1");
    cli.run_with_stdin("send jsonl.copy --jsonl --require-forwarded --wait 60s", line)
        .assert_success();
    assert_exact_copy("jsonl.copy");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn forwarding_handler_sees_documented_values_and_keeps_encodings() {
    let cli = publish_original("handler.source");
    let lina = Lina::builder().data(cli.path("data")).broker(&cli.broker_url).open().await.unwrap();
    let producer = lina.producer("handler.copy").await.unwrap();
    let (sender, receiver) = std::sync::mpsc::channel();
    let forward = async move |message: Message| {
        sender.send(message.clone()).unwrap();
        producer.send(message.with_header("added", 1)).await?;
        Ok(producer.flush(WAIT_TIMEOUT).await?)
    };
    lina.consumer("handler.source").limit(1).run(forward).await.unwrap();
    assert_exact_copy("handler.copy");

    let message = receiver.recv().unwrap();
    let expected_values: [(&str, Value); 7] = [
        ("void", "null".into()),
        ("array", "[30,null]".into()),
        ("table", r#"{"a":"\\xff","m":1,"z":[]}"#.into()),
        ("timestamp", 1_577_836_800.into()),
        ("decimal", 1.25.into()),
        ("u8", 255.into()),
        ("binary-string", vec![255, 0].into()),
    ];
    for (name, value) in expected_values {
        assert_eq!(message.header(name), Some(&value), "{name}");
    }
    assert_eq!((message.key(), message.correlation_id()), (Some("7"), Some(r"\xff\x00\x01")));
}

#[test]
#[ignore = "needs RabbitMQ, NATS, ActiveMQ, Artemis and HornetQ"]
fn round_trip_through_other_brokers_keeps_encodings() {
    let mut cli = publish_original("trip");
    let embedded_url = format!("file:{}", cli.path("queue").display());
    let kinds = [Kind::Nats, Kind::ActiveMq, Kind::Artemis, Kind::HornetQ];
    let server_urls = kinds.map(|kind| Broker::shared(kind).url());
    for url in server_urls.into_iter().chain([embedded_url, RabbitMq::shared().url()]) {
        bridge_message(&cli, "trip", &url, "trip");
        cli.broker_url = url;
    }
    assert_exact_copy("trip");
}

#[test]
#[ignore = "needs RabbitMQ"]
fn bridge_keeps_empty_table_and_millisecond_timestamp() {
    // The flags of the headers and the delivery mode, an empty table, and the persistent mode.
    let flags = 0b0011 << 12 | TIMESTAMP_FLAG;
    let timestamp = 1_700_000_000_123_u64.to_be_bytes();
    let properties = [&flags.to_be_bytes()[..], b"\0\0\0\0\x02", &timestamp].concat();
    let cli = CliFixture::with_broker(RabbitMq::shared().url());
    publish_properties("empty.source", &properties);
    // A quorum queue may add a header on delivery.
    RabbitMq::shared().run_pika("channel.queue_declare('empty.copy', durable=True)");
    bridge_message(&cli, "empty.source", &cli.broker_url, "empty.copy");
    assert_eq!(receive_properties("empty.copy"), encode_hex(&properties));
}

#[test]
#[ignore = "needs RabbitMQ"]
fn bridge_keeps_death_history_and_causes_no_cycle_drop() {
    let server = RabbitMq::shared();
    let cli = CliFixture::with_broker(server.url());
    server.run_pika(
        "def declare(name, target):\n    \
             arguments = {'x-message-ttl': 0, 'x-dead-letter-exchange': '', 'x-dead-letter-routing-key': target}\n    \
             channel.queue_declare(name, durable=True, arguments=arguments)\n\
         channel.queue_declare('death.end', durable=True)\n\
         channel.queue_declare('death.copy', durable=True)\n\
         declare('death.first', 'death.second')\n\
         declare('death.second', 'death.end')",
    );

    let publish_expiring_message =
        || server.run_pika("channel.basic_publish('', 'death.first', b'body')");
    publish_expiring_message();
    bridge_message(&cli, "death.end", &cli.broker_url, "death.copy");
    let copied_history = server.run_pika(
        "_, properties, _ = channel.basic_get('death.copy', auto_ack=True)\n\
         is_version_3 = connection._impl.server_properties['version'].startswith('3.')\n\
         history = properties.headers['lina-header-x-death' if is_version_3 else 'x-death']\n\
         print([(death['queue'], int(death['count']), death['time'].year > 2020) for death in history])",
    );
    assert_eq!(copied_history.trim(), "[('death.second', 1, True), ('death.first', 1, True)]");

    // The broker dead-letters this copy to a queue that is already in its `x-death` header.
    publish_expiring_message();
    bridge_message(&cli, "death.end", &cli.broker_url, "death.copy");
    bridge_message(&cli, "death.copy", &cli.broker_url, "death.first");
    wait_until("the copy arrives", || cli.get_broker_field("death.end", "ready") == 1);
}
