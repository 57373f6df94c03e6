//! Lina accepts any name that RabbitMQ allows for a queue, an exchange or a routing key.

use lina::{ErrorKind, Failure, Lina, Message};
use lina_testbed::RabbitMq;

use crate::support::*;

/// Uses the lock, the probe consumer and the dead-letter queue of `queue`.
async fn assert_queue_is_usable(lina: &Lina, queue: &str) {
    send_messages(lina, queue, (0..2).map(create_numbered_message)).await;
    let mut deliveries = lina.consumer(queue).ordered().stream().unwrap();
    assert_eq!(
        parse_number(&with_timeout(deliveries.receive()).await.unwrap().unwrap()),
        0,
        "{queue}"
    );
    deliveries.close().await.unwrap();

    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |message: Message| {
        handler_log.push(parse_number(&message));
        if parse_number(&message) == 0 { Ok(()) } else { Err(Failure::permanent("rejected")) }
    };
    with_timeout(lina.consumer(queue).ordered().until(log.clone().wait_for_len(2)).run(handler))
        .await
        .unwrap();
    assert_eq!(log.entries(), [0, 1], "{queue}");
    assert_eq!(list_dead_letters(lina, queue).await.len(), 1, "{queue}");
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn existing_queues_are_usable_under_any_name() {
    let server = RabbitMq::shared();
    let (_directory, lina) = open_lina(&server.url()).await;
    let prefix = generate_queue_name();
    let queues = [
        format!("{prefix} eu/../worker1@host 'x-priority' %2F?#"),
        format!(".Shop.Events:Placed+V2 größe {prefix}"),
        format!("{prefix:x<255}"),
    ];
    for queue in queues {
        server.run_pika(&format!(
            "channel.queue_declare({queue:?}, durable=True, arguments={{'x-queue-type': 'quorum'}})"
        ));
        assert_queue_is_usable(&lina, &queue).await;
        assert_eq!(server.count_ready_messages(&queue), 0);
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn server_named_queue_has_lock_and_dead_letter_queue() {
    let server = RabbitMq::shared();
    let (_directory, lina) = open_lina(&server.url()).await;
    let queue = server.run_pika("print(channel.queue_declare('', durable=True).method.queue)");
    assert!(queue.starts_with("amq.gen-"), "{queue}");
    assert_queue_is_usable(&lina, queue.trim()).await;
}

#[tokio::test]
async fn reserved_queue_name_is_refused_without_connecting() {
    let directory = tempfile::tempdir().unwrap();
    // The listener only reserves the port; no connection is accepted.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("amqp://{}", listener.local_addr().unwrap());
    let lina = Lina::builder().data(&directory).broker(url).open().await.unwrap();
    let error = lina.producer("amq.topic").await.err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    assert!(error.to_string().contains("exchange:amq.topic/KEY"), "{error}");
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn exchange_receives_message_under_any_name_and_key() {
    let server = RabbitMq::shared();
    let (_directory, lina) = open_lina(&server.url()).await;
    let exchange = format!("Shop.Events:Paid+V2 größe {}", generate_queue_name());
    let queue = generate_queue_name();
    let key = "eu west/größe.#";
    server.run_pika(&format!(
        "channel.exchange_declare({exchange:?}, 'direct', durable=True)\n\
         channel.queue_declare('{queue}', durable=True)\n\
         for key in ['', {key:?}]: channel.queue_bind('{queue}', {exchange:?}, key)"
    ));

    let without_key = format!("exchange:{exchange}");
    send_messages(&lina, &without_key, [create_numbered_message(0)]).await;
    send_messages(&lina, &format!("{without_key}/{key}"), [create_numbered_message(1)]).await;

    let routes = server.run_pika(&format!(
        "for _ in range(2):\n    \
         method, _, body = channel.basic_get('{queue}', auto_ack=True)\n    \
         print(method.exchange, repr(method.routing_key), body.decode())"
    ));
    assert_eq!(routes, format!("{exchange} '' 0\n{exchange} '{key}' 1\n"));
    assert!(!server.run_rabbitmqctl(&["list_queues", "name"]).contains(&without_key));
}
