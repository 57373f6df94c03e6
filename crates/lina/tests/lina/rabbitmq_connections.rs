//! RabbitMQ connections: network faults, broker restarts, authentication, TLS and resource alarms.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use lina::transport::Source;
use lina::{ErrorKind, Lina, Message};
use lina_testbed::{Proxy, RabbitMq};

use crate::support::*;

/// Returns a proxy to the shared node, and a URL through the proxy with a heartbeat of 2 s.
fn start_proxy() -> (Proxy, String) {
    let proxy = Proxy::start(RabbitMq::shared().port());
    let url = format!("amqp://127.0.0.1:{}?heartbeat=2", proxy.port());
    (proxy, url)
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn producer_loses_no_message_during_network_faults() {
    let (proxy, url) = start_proxy();
    let (_directory, lina) = open_lina(&url).await;
    let queue = generate_queue_name();
    let producer = lina.producer(&queue).await.unwrap();

    for round in 0..8 {
        let initial_bytes = proxy.bytes_to_server();
        let messages =
            (round * 3000..(round + 1) * 3000).map(|index| create_padded_message(index, 1000));
        producer.send_batch(messages).await.unwrap();
        wait_until("part of the batch has reached the broker", async || {
            proxy.bytes_to_server() > initial_bytes + 500_000
        })
        .await;
        match round {
            2 => proxy.blackhole_connections(),
            4 => {
                proxy.set_stalled(true);
                tokio::time::sleep(Duration::from_secs(1)).await;
                proxy.set_stalled(false);
            }
            _ => proxy.disconnect_all(),
        }
    }

    producer.flush(WAIT_TIMEOUT).await.unwrap();
    assert_received_in_order(&lina, &queue, 0..24_000).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn heartbeats_keep_idle_connection_open_and_detect_blackhole() {
    let (proxy, url) = start_proxy();
    let (_directory, lina) = open_lina(&url).await;
    let queue = generate_queue_name();
    let mut deliveries = lina.consumer(&queue).stream().unwrap();
    send_messages(&lina, &queue, [create_numbered_message(0)]).await;

    let unacked = with_timeout(deliveries.receive()).await.unwrap().unwrap();
    let redelivery = tokio::time::timeout(Duration::from_secs(8), deliveries.receive()).await;
    assert!(redelivery.is_err(), "the idle connection was lost: the message was redelivered");
    unacked.ack();

    proxy.blackhole_connections();
    send_messages(&lina, &queue, [create_numbered_message(1)]).await;
    // Message 0 is redelivered first if the proxy discarded its ack.
    while let Some(received) = with_timeout(deliveries.receive()).await.unwrap()
        && parse_number(&received) != 1
    {
        received.ack();
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn consumer_keeps_order_after_half_open_connection() {
    let (proxy, url) = start_proxy();
    let (_directory, lina) = open_lina(&url).await;
    let queue = generate_queue_name();
    send_messages(&lina, &queue, (0..300).map(create_numbered_message)).await;

    let (log, handler_log) = EventLog::new_pair();
    let proxy = Arc::new(proxy);
    let handler = async move |message: Message| {
        if handler_log.len() == 20 {
            proxy.disconnect_clients();
            // A consumer that resubscribed too early would receive later messages during this time.
            tokio::time::sleep(SETTLE_DELAY).await;
        }
        handler_log.push(parse_number(&message));
        Ok(())
    };
    let signal_log = log.clone();
    let stop_signal = create_stop_signal(move || signal_log.entries().contains(&299));
    lina.consumer(&queue).prefetch(50).until(stop_signal).run(handler).await.unwrap();

    let mut first_arrivals = log.entries();
    let mut seen_numbers = HashSet::new();
    first_arrivals.retain(|number| seen_numbers.insert(*number));
    assert!(first_arrivals.into_iter().eq(0..300), "{:?}", log.entries());
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn unacked_messages_are_redelivered_first_after_broker_kill() {
    let server = RabbitMq::start();
    let (_directory, lina) = open_lina(&server.url()).await;
    let queue = generate_queue_name();
    // A long queue makes recovery slow enough for the subscription to arrive during it.
    send_messages(&lina, &queue, (0..150_000).map(create_numbered_message)).await;
    // RabbitMQ 4.2 can lose a queue if it is killed shortly after creating the queue.
    tokio::time::sleep(Duration::from_secs(5)).await;

    // A restarted queue does not report its newest consumer until it has elected a leader.
    let source = Source::Exclusive(queue.parse().unwrap());
    for _ in 0..3 {
        let transport = lina::transport::from_url(&server.url()).unwrap().transport;
        let mut subscription = with_timeout(transport.subscribe(&source, 100)).await.unwrap();
        assert_eq!(
            parse_number(&with_timeout(subscription.receive(1)).await.unwrap()[0].message),
            0
        );
        server.restart();
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn wrong_password_or_virtual_host_is_reported_without_message_loss() {
    let server = RabbitMq::shared();
    server.run_rabbitmqctl(&["add_vhost", "shop/1"]);
    server.run_rabbitmqctl(&["add_user", "ann", "p@ss/word"]);
    server.run_rabbitmqctl(&["set_permissions", "-p", "shop/1", "ann", "^q", ".*", ".*"]);
    let queue = generate_queue_name();
    let directory = tempfile::tempdir().unwrap();
    let open_with_credentials = async |credentials: &str, virtual_host: &str| {
        let url = format!("amqp://{credentials}@127.0.0.1:{}/{virtual_host}", server.port());
        Lina::builder().data(&directory).broker(url).broker_name("shop").open().await.unwrap()
    };

    let invalid_settings = [
        ("ann:hunter2", "shop%2F1", "Login was refused"),
        ("ann:p%40ss%2Fword", "nowhere", "nowhere"),
    ];
    for (index, (credentials, virtual_host, cause)) in (0..).zip(invalid_settings) {
        let lina = open_with_credentials(credentials, virtual_host).await;
        let error = lina.consumer(&queue).run(async |_| Ok(())).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Refused && error.to_string().contains(cause), "{error}");
        lina.producer(&queue).await.unwrap().send(create_numbered_message(index)).await.unwrap();
        wait_until("the spool status reports the cause", async || {
            get_spool_status(&lina).last_error.is_some_and(|error| error.contains(cause))
        })
        .await;
        assert!(!format!("{error} {:?}", get_spool_status(&lina)).contains("hunter2"));
    }

    let lina = open_with_credentials("ann:p%40ss%2Fword", "shop%2F1").await;
    assert_eq!(lina.declare("forbidden", None).await.unwrap_err().kind(), ErrorKind::Refused);
    send_messages(&lina, &queue, [create_numbered_message(2)]).await;
    assert_received_in_order(&lina, &queue, 0..3).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn tls_verifies_server_and_presents_client_certificate() {
    let server = RabbitMq::shared();
    let port = server.tls_port();
    let certificate_directory = server.directory().display();
    let ca_option = format!("cacertfile={certificate_directory}/ca.pem");
    let client_options = format!(
        "certfile={certificate_directory}/client.pem&keyfile={certificate_directory}/client.key"
    );

    for url in [
        format!("amqps://localhost:{port}?{ca_option}&{client_options}"),
        format!(
            "amqps://nobody:wrong@127.0.0.1:{port}?{ca_option}&{client_options}\
             &server_name_indication=localhost&auth_mechanism=external"
        ),
    ] {
        let (_directory, lina) = open_lina(&url).await;
        let queue = generate_queue_name();
        send_messages(&lina, &queue, (0..100).map(|index| create_padded_message(index, 50_000)))
            .await;
        assert_received_in_order(&lina, &queue, 0..100).await;
    }

    let missing_ca_option = format!("cacertfile={certificate_directory}/missing.pem");
    // An empty cause accepts any error.
    for (url, cause) in [
        (format!("amqps://localhost:{port}?{client_options}"), "certificate"),
        (format!("amqps://127.0.0.1:{port}?{ca_option}&{client_options}"), "not valid for name"),
        (format!("amqps://localhost:{port}?{missing_ca_option}"), "missing.pem"),
        (format!("amqps://localhost:{port}?{ca_option}"), ""),
        (format!("amqps://localhost:{}?{ca_option}", server.port()), ""),
        (format!("amqp://localhost:{port}"), ""),
    ] {
        let (_directory, lina) = open_lina(&url).await;
        let error = lina.declare("q", None).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{url}: {error}");
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn memory_alarm_blocks_forwarder_but_not_senders_or_consumers() {
    let server = RabbitMq::start();
    let directory = tempfile::tempdir().unwrap();
    let lina = Lina::builder()
        .data(&directory)
        .broker(server.url())
        .broker_timeout(Duration::from_secs(5))
        .open()
        .await
        .unwrap();
    send_messages(&lina, "q", (0..10).map(create_numbered_message)).await;

    server.run_rabbitmqctl(&["set_vm_memory_high_watermark", "0.000001"]);
    let producer = lina.producer("q").await.unwrap();
    let mut next_number = 10;
    wait_until("the spool status reports the alarm", async || {
        producer.send(create_numbered_message(next_number)).await.unwrap();
        next_number += 1;
        get_spool_status(&lina).last_error.is_some_and(|error| error.contains("low on memory"))
    })
    .await;
    producer
        .send_batch((next_number..20_000).map(|index| create_padded_message(index, 1000)))
        .await
        .unwrap();
    assert_received_in_order(&lina, "q", 0..10).await;

    // The alarm lasts longer than `broker_timeout`, which must not cause a resend.
    tokio::time::sleep(Duration::from_secs(7)).await;
    server.run_rabbitmqctl(&["set_vm_memory_high_watermark", "0.4"]);
    producer.flush(WAIT_TIMEOUT).await.unwrap();
    assert_eq!(get_ready_count(&lina, "q").await, 19_990, "expected no duplicates after the alarm");
    assert_received_in_order(&lina, "q", 10..20_000).await;
}
