//! Message properties and headers that are exchanged with the Python client pika.

use lina::{Failure, Lina, Message, Value};
use lina_testbed::RabbitMq;

use super::open_shared_broker;
use crate::support::*;

const REJECTION_REASON: &str = "rejected";

/// Dead-letters the next `count` messages, and returns them as the handler received them.
async fn reject_messages(lina: &Lina, queue: &str, count: usize) -> Vec<Message> {
    let (log, handler_log) = EventLog::new_pair();
    let reject = async move |message: Message| {
        handler_log.push(message);
        Err(Failure::permanent(REJECTION_REASON))
    };
    lina.consumer(queue).until(log.clone().wait_for_len(count)).run(reject).await.unwrap();
    log.entries()
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn message_fields_map_to_amqp_properties() {
    let (_directory, lina) = open_shared_broker().await;
    let queue = generate_queue_name();
    let message = Message::json(&"bücher")
        .unwrap()
        .with_id("id-1")
        .with_key("k")
        .with_correlation_id("c")
        .with_reply_to("r")
        .with_priority(2)
        .with_header("n", -5)
        .with_header("t", "ü")
        .with_header("b", true)
        .with_header("x", vec![255]);
    send_messages(&lina, &queue, [message]).await;

    let output = RabbitMq::shared().run_pika(&format!(
        r"_, properties, body = channel.basic_get('{queue}', auto_ack=True)
headers = sorted((name, int(value) if name == 'n' else value)
    for name, value in properties.headers.items() if not name.startswith('x-'))
print(body.decode(), properties.message_id, properties.content_type, properties.correlation_id,
    properties.reply_to, properties.priority, properties.delivery_mode, properties.timestamp > 0,
    headers)"
    ));
    let headers = r"[('b', True), ('lina-key', 'k'), ('n', -5), ('t', 'ü'), ('x', b'\xff')]";
    assert_eq!(output.trim(), format!("\"bücher\" id-1 application/json c r 2 2 True {headers}"));
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn foreign_messages_are_decoded_and_dead_lettered() {
    let server = RabbitMq::shared();
    let (_directory, lina) = open_shared_broker().await;
    let queue = generate_queue_name();
    lina.declare(&queue, None).await.unwrap();
    server.run_pika(&format!(
        r"import datetime, decimal
def send(body, **properties):
    channel.basic_publish('', '{queue}', body, pika.BasicProperties(**properties))
send(b'plain', message_id='m', content_type='text/plain', content_encoding='gzip', type='order',
    app_id='till', user_id='guest', expiration='600000', correlation_id='c',
    headers={{'lina-key': 'k', 'n': 7, 'CC': ['none']}})
send(b'\xff\x00')
send(b'', message_id=b'\xff\xfe', headers={{'table': {{'a': [1, 'x', None]}}, 'void': None,
    'money': decimal.Decimal('1.25'), 'when': datetime.datetime(2020, 1, 1), 'raw': b'\xff',
    'lina-expires': 'soon'}})"
    ));

    let messages = reject_messages(&lina, &queue, 3).await;
    let [typical, body_only, with_amqp_types] = &messages[..] else {
        panic!("expected 3 messages: {messages:?}")
    };
    assert_eq!(typical.id(), Some(&"m".into()));
    assert_eq!(typical.key(), Some("k"));
    assert_eq!(typical.correlation_id(), Some("c"));
    assert_eq!(typical.header("n"), Some(&7.into()));
    assert_eq!(typical.header("amqp-type"), Some(&"order".into()));
    assert_eq!((body_only.id(), &body_only.body()[..]), (None, &[255, 0][..]));
    let expected_headers: [(&str, Value); 4] = [
        ("table", r#"{"a":[1,"x",null]}"#.into()),
        ("money", 1.25.into()),
        ("when", 1_577_836_800.into()),
        ("raw", vec![255].into()),
    ];
    for (name, expected) in expected_headers {
        assert_eq!(with_amqp_types.header(name), Some(&expected), "{name}");
    }

    let letters = list_dead_letters(&lina, &queue).await;
    assert_eq!(letters.len(), 3);
    assert!(letters.iter().all(|letter| letter.message.id().is_some()));
    assert!(letters[2].message.headers().eq(with_amqp_types.headers()));
    let output = server.run_pika(&format!(
        r"_, properties, body = channel.basic_get('{queue}.dead')
print(body, properties.message_id, properties.content_encoding, properties.type, properties.app_id,
    properties.expiration, properties.headers['lina-dead-reason'])"
    ));
    assert_eq!(output.trim(), format!("b'plain' m gzip order till None {REJECTION_REASON}"));
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn oversized_headers_produce_reduced_dead_letter() {
    let (_directory, lina) = open_shared_broker().await;
    let queue = generate_queue_name();
    lina.declare(&queue, None).await.unwrap();
    RabbitMq::shared().run_pika(&format!(
        r"for properties in [dict(correlation_id=b'\xff' * 200), dict(headers={{'big': 'x' * 130980}})]:
    channel.basic_publish('', '{queue}', b'body', pika.BasicProperties(**properties))"
    ));
    reject_messages(&lina, &queue, 2).await;

    let letters = list_dead_letters(&lina, &queue).await;
    assert_eq!(letters.len(), 2);
    for letter in &letters {
        assert_eq!(letter.reason, REJECTION_REASON);
        assert_eq!(letter.message.body(), "body");
    }
    assert!(letters[0].message.header("lina-correlation-id").is_some());
}
