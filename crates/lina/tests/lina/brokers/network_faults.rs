//! Network faults that a proxy injects. Kafka is excluded, because its clients bypass a proxy.

use lina::transport::Source;
use lina_testbed::Proxy;

use super::*;

on_brokers!(activemq: ActiveMq, artemis: Artemis, hornetq: HornetQ, nats: Nats => [
    producer_keeps_order_across_disconnects,
    repeated_consumer_disconnects_drop_no_message,
    new_messages_wait_for_unacked_messages_of_half_open_connection,
]);

/// Returns a proxy to the shared broker, and the broker's URL through the proxy.
fn start_proxy(kind: Kind) -> (Proxy, String) {
    let broker = Broker::shared(kind);
    let proxy = Proxy::start(broker.port());
    let url = broker.url_with_port(proxy.port());
    (proxy, url)
}

async fn producer_keeps_order_across_disconnects(kind: Kind) {
    let (proxy, url) = start_proxy(kind);
    let (_directory, lina) = open_lina(&url).await;
    let queue = generate_queue_name();
    let producer = lina.producer(&queue).await.unwrap();

    for round in 0..10 {
        let initial_bytes = proxy.bytes_to_server();
        let messages =
            (round * 500..(round + 1) * 500).map(|index| create_padded_message(index, 500));
        producer.send_batch(messages).await.unwrap();
        wait_until("part of the batch has reached the broker", async || {
            proxy.bytes_to_server() > initial_bytes + 50_000
        })
        .await;
        proxy.disconnect_all();
    }

    producer.flush(WAIT_TIMEOUT).await.unwrap();
    assert_received_in_order(&lina, &queue, 0..5000).await;
}

async fn repeated_consumer_disconnects_drop_no_message(kind: Kind) {
    let (proxy, url) = start_proxy(kind);
    let (_directory, lina) = open_lina(&url).await;
    let queue = generate_queue_name();
    send_messages(&lina, &queue, (0..3).map(create_numbered_message)).await;

    let transport = lina::transport::from_url(&url).unwrap().transport;
    let source = Source::Shared(queue.parse().unwrap());
    for _ in 0..12 {
        let mut subscription = transport.subscribe(&source, 10).await.unwrap();
        for expected in 0..3 {
            assert_eq!(
                parse_number(&with_timeout(subscription.receive(1)).await.unwrap()[0].message),
                expected
            );
        }
        proxy.disconnect_all();
    }
}

async fn new_messages_wait_for_unacked_messages_of_half_open_connection(kind: Kind) {
    let (proxy, url) = start_proxy(kind);
    let (_directory, lina) = open_lina(&format!("{url}?heartbeat=3")).await;
    let queue = generate_queue_name();
    send_messages(&lina, &queue, (0..5).map(create_numbered_message)).await;
    let mut deliveries = lina.consumer(&queue).stream().unwrap();
    let first = with_timeout(deliveries.receive()).await.unwrap().unwrap();

    proxy.disconnect_clients();
    send_messages(&lina, &queue, (5..10).map(create_numbered_message)).await;
    // A consumer that resubscribed too early would receive 5..10 during this time.
    tokio::time::sleep(Duration::from_secs(2)).await;
    // Artemis would take a minute to detect the half-open connection.
    proxy.disconnect_all();
    first.ack();

    // Duplicates are allowed, but gaps are not.
    let mut next_expected = 1;
    while next_expected < 10 {
        let received = with_timeout(deliveries.receive()).await.unwrap().unwrap();
        let actual = parse_number(&received);
        assert!(actual <= next_expected, "received {actual} before {next_expected}");
        next_expected = next_expected.max(actual + 1);
        received.ack();
    }
}

#[tokio::test]
#[ignore = "needs Artemis"]
async fn heartbeat_is_not_sent_during_slow_handshake_on_artemis() {
    let (proxy, url) = start_proxy(Kind::Artemis);
    proxy.set_latency(Duration::from_millis(2200));
    let transport = lina::transport::from_url(&format!("{url}?heartbeat=4")).unwrap().transport;
    transport.publisher().await.unwrap();
}
