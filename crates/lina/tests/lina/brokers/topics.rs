//! Each broker's own client publishes to Lina's topics, and subscribes to them.

use lina_testbed::RabbitMq;

use super::*;

on_brokers!(activemq: ActiveMq, artemis: Artemis, hornetq: HornetQ => [
    topic_interoperates_with_jms_client,
]);

async fn topic_interoperates_with_jms_client(kind: Kind) {
    let (_directory, lina) = open_shared_broker(kind).await;
    let name = generate_queue_name();
    for subscription in ["lina", "jms"] {
        lina.declare(&format!("topic:{name}/{subscription}"), None).await.unwrap();
    }
    let (jms_topic, receive_command, jms_subscription) = match kind {
        Kind::ActiveMq => {
            (format!("VirtualTopic.{name}"), "receive", format!("Consumer.jms.VirtualTopic.{name}"))
        }
        Kind::Artemis => (name.clone(), "receive-topic", format!("{name}::topic:{name}:jms")),
        _ => (name.clone(), "subscribe", name.clone()),
    };
    if kind == Kind::HornetQ {
        // The JMS client creates its own durable subscription, which must precede the messages.
        run_java_client(kind, receive_command, &jms_subscription, 0).await;
    }

    run_java_client(kind, "publish", &jms_topic, 0).await;
    let received = consume_messages(&lina, &format!("topic:{name}/lina"), 1).await;
    assert_eq!(received[0].text().unwrap(), "from JMS");

    let message = Message::new("from Lina").with_content_type("text/plain");
    send_messages(&lina, &format!("topic:{name}"), [message]).await;
    let output = run_java_client(kind, receive_command, &jms_subscription, 2).await;
    assert!(output.contains("from JMS") && output.contains("from Lina"), "{output}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn topic_interoperates_with_nats_py() {
    let broker = Broker::shared(Kind::Nats);
    let (_directory, lina) = open_shared_broker(Kind::Nats).await;
    let name = generate_queue_name();
    let topic = format!("topic:{name}");
    let subscription = format!("{topic}/lina");
    lina.declare(&subscription, None).await.unwrap();

    let subscribe = format!("subscription = await js.pull_subscribe('{topic}', 'plain')");
    broker.run_nats_py(&format!("{subscribe}\nawait js.publish('{topic}', b'0')"));
    send_messages(&lina, &topic, [create_numbered_message(1)]).await;

    let received = receive_until(&lina, &subscription, |message| parse_number(message) == 1).await;
    assert_eq!(received.len(), 2);
    let output = broker.run_nats_py(&format!(
        "{subscribe}\nprint([(await subscription.fetch(1))[0].data for _ in range(2)])"
    ));
    assert_eq!(output.trim(), "[b'0', b'1']");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn exchange_and_topic_interoperate_with_pika_on_rabbitmq() {
    let server = RabbitMq::shared();
    let name = generate_queue_name();
    let (_directory, lina) = open_lina(&server.url()).await;
    let producer = lina.producer(&format!("exchange:{name}/eu.books")).await.unwrap();
    producer.send(create_numbered_message(0)).await.unwrap();

    let wait_for_error = async |cause: &str| {
        wait_until(&format!("the producer's error contains {cause:?}"), async || {
            producer.backlog().last_error.is_some_and(|error| error.to_string().contains(cause))
        })
        .await
    };
    wait_for_error("there is no exchange").await;
    server.run_pika(&format!("channel.exchange_declare('{name}', 'topic', durable=True)"));
    wait_for_error("no queue is bound").await;
    server.run_pika(&format!(
        "channel.queue_declare('{name}', durable=True)\n\
         channel.queue_bind('{name}', '{name}', 'eu.*')"
    ));
    producer.flush(WAIT_TIMEOUT).await.unwrap();
    let routing_key =
        server.run_pika(&format!("print(channel.basic_get('{name}')[0].routing_key)"));
    assert_eq!(routing_key.trim(), "eu.books");

    let subscription = format!("topic:{name}/all");
    lina.declare(&subscription, None).await.unwrap();
    server.run_pika(&format!("channel.basic_publish('{name}', 'us.maps', b'1')"));
    assert_received_in_order(&lina, &subscription, 1..2).await;
}
