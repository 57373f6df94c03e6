//! Features added after NATS 2.9: a bounded ingest queue, batch publishing and consumer limits.

use super::*;

const MESSAGE_COUNT: u64 = 10_000;

/// Calls JetStream's API directly, for settings that nats-py does not support.
fn create_stream(broker: &Broker, name: &str, settings: &str) {
    let output = broker.run_nats_py(&format!(
        r#"print((await client.request('$JS.API.STREAM.CREATE.{name}', b'{{"name":"{name}",{settings}}}', timeout=60)).data)"#
    ));
    assert!(!output.contains("error"), "{output}");
}

/// Sends a backlog to a stream with `stream_settings`, or to one that Lina creates, and asserts
/// that the stream stores each message once and in order.
async fn assert_backlog_is_stored_in_order(server_settings: &str, stream_settings: Option<&str>) {
    let broker = Broker::start_with_jetstream_settings(server_settings);
    if let Some(settings) = stream_settings {
        create_stream(&broker, "q", settings);
    }
    let (_directory, lina) = open_lina(&broker.url()).await;
    send_messages(
        &lina,
        "q",
        (0..MESSAGE_COUNT).map(|number| create_numbered_message(number).with_key("k")),
    )
    .await;
    assert_eq!(get_ready_count(&lina, "q").await, MESSAGE_COUNT);
    assert_received_in_order(&lina, "q", 0..MESSAGE_COUNT).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS 2.14"]
async fn overloaded_stream_keeps_order_with_fast_batches() {
    assert_backlog_is_stored_in_order("max_buffered_msgs: 50", None).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS 2.12"]
async fn overloaded_stream_keeps_order_with_atomic_batches() {
    let stream_settings = Some(r#""allow_atomic":true"#);
    assert_backlog_is_stored_in_order("max_buffered_msgs: 200", stream_settings).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS 2.11"]
async fn stream_without_batches_is_not_overloaded() {
    let stream_settings = Some(r#""retention":"limits""#);
    assert_backlog_is_stored_in_order("max_buffered_msgs: 1000", stream_settings).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS 2.11"]
async fn overload_without_batches_is_reported() {
    let broker = Broker::start_with_jetstream_settings("max_buffered_msgs: 1");
    create_stream(&broker, "q", r#""retention":"limits""#);
    let (_directory, lina) = open_lina(&broker.url()).await;
    let producer = lina.producer("q").await.unwrap();
    producer.send_batch((0..2000).map(create_numbered_message)).await.unwrap();
    let is_overload = |error: lina::Error| error.to_string().contains("overloaded");
    wait_until("the overload is reported", async || {
        producer.backlog().last_error.is_some_and(is_overload)
            || producer.backlog().reorder_count > 0
    })
    .await;
    producer.flush(WAIT_TIMEOUT).await.unwrap();

    let mut arrivals = Vec::new();
    let mut seen_numbers = std::collections::HashSet::new();
    receive_until(&lina, "q", |message| {
        if seen_numbers.insert(parse_number(message)) {
            arrivals.push(parse_number(message));
        }
        arrivals.len() == 2000
    })
    .await;
    assert!(arrivals.is_sorted() || producer.backlog().reorder_count > 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS 2.14"]
async fn only_message_above_stream_limit_is_parked_from_batch() {
    for setting in ["allow_batched", "allow_atomic"] {
        let (_directory, lina) = open_shared_broker(Kind::Nats).await;
        let queue = generate_queue_name();
        let settings = format!(r#""{setting}":true,"max_msg_size":1000"#);
        create_stream(Broker::shared(Kind::Nats), &queue, &settings);
        // The last message exceeds `max_msg_size` only with the headers of an atomic batch.
        let sizes = [10, 10, 10, 2000, 10, 10, 900];
        send_messages(
            &lina,
            &queue,
            (0..).zip(sizes).map(|(number, len)| create_padded_message(number, len)),
        )
        .await;
        let received = consume_messages(&lina, &queue, 6).await;
        assert_eq!(
            received.iter().map(parse_number).collect::<Vec<_>>(),
            [0, 1, 2, 4, 5, 6],
            "{setting}"
        );
        assert!(received.iter().all(|message| message.headers().count() == 0));
        assert_eq!(get_spool_status(&lina).parked, 1);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS 2.14"]
async fn full_stream_leaves_no_gap_in_batch() {
    for setting in ["allow_batched", "allow_atomic"] {
        let (_directory, lina) = open_shared_broker(Kind::Nats).await;
        let queue = generate_queue_name();
        let settings = format!(
            r#""{setting}":true,"retention":"workqueue","discard":"new","max_bytes":20000"#
        );
        create_stream(Broker::shared(Kind::Nats), &queue, &settings);
        let messages = (0..40)
            .map(|number| create_padded_message(number, if number % 7 == 0 { 9000 } else { 10 }));
        lina.producer(&queue).await.unwrap().send_batch(messages).await.unwrap();
        wait_until("the stream is full", async || get_spool_status(&lina).last_error.is_some())
            .await;
        assert_received_in_order(&lina, &queue, 0..40).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS 2.10"]
async fn consumer_is_not_created_if_its_expiry_would_drop_messages() {
    let (_directory, lina) = open_shared_broker(Kind::Nats).await;
    let prefix = generate_queue_name();
    let limits = r#""consumer_limits":{"inactive_threshold":1000000000}"#;
    for (name, settings) in [
        (format!("{prefix}a"), format!(r#""retention":"interest",{limits}"#)),
        (format!("{prefix}b"), format!(r#""subjects":["topic:{prefix}"],{limits}"#)),
        (format!("{prefix}c"), format!(r#""retention":"workqueue",{limits}"#)),
    ] {
        create_stream(Broker::shared(Kind::Nats), &name, &settings);
    }

    for queue in [format!("{prefix}a"), format!("topic:{prefix}/audit")] {
        let error = lina.declare(&queue, None).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Refused);
        assert!(error.to_string().contains("inactive_threshold"), "{error}");
    }

    send_messages(&lina, &format!("{prefix}c"), [create_numbered_message(0)]).await;
    assert_received_in_order(&lina, &format!("{prefix}c"), 0..1).await;
}
