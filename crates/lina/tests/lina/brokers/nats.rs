//! NATS JetStream: existing streams, leases and interoperation with nats-py.

mod current;
mod dead_letter_storage;
mod names;
mod redelivery;

use std::io::Write;

use super::*;

/// Runs `script` with nats-py on the shared server, and returns its output.
async fn run_nats_py(script: String) -> String {
    run_blocking(move || Broker::shared(Kind::Nats).run_nats_py(&script)).await
}

/// Dead-letters the next `count` messages with `reason`.
async fn reject_messages(lina: &Lina, queue: &str, count: usize, reason: &'static str) {
    let (log, handler_log) = EventLog::new_pair();
    let reject = async move |_| {
        handler_log.push(());
        Err(lina::Failure::permanent(reason))
    };
    with_timeout(lina.consumer(queue).until(log.wait_for_len(count)).run(reject)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn messages_interoperate_with_python_client_on_existing_stream() {
    let (_directory, lina) = open_shared_broker(Kind::Nats).await;
    let stream = generate_queue_name();
    let queue = format!("{stream}.orders");
    run_nats_py(format!(
        "await js.add_stream(name='{stream}', subjects=['{stream}.>'])
         await js.publish('{stream}.other', b'not for Lina')
         await js.publish('{queue}', bytes([0, 255]), headers={{'Nats-Msg-Id': 'm1', 'note': 'a:b'}})
         await js.publish('{queue}', b'bare')"
    ))
    .await;
    reject_messages(&lina, &queue, 2, "rejected").await;

    // The replay occurs within the stream's deduplication window.
    lina.dead_letters(&queue, |_| lina::admin::Decision::Replay).await.unwrap();
    let [with_headers, without_headers] = &consume_messages(&lina, &queue, 2).await[..] else {
        panic!("expected 2 messages")
    };
    assert_eq!((&with_headers.body()[..], with_headers.id()), (&[0, 255][..], Some(&"m1".into())));
    assert_eq!(with_headers.headers().collect::<Vec<_>>(), [("note", &"a:b".into())]);
    assert!(without_headers.text().unwrap() == "bare" && without_headers.id().is_some());

    let message = Message::json("café").unwrap().with_id("m2").with_key("k").with_header("till", 3);
    send_messages(&lina, &queue, [message]).await;
    let output = run_nats_py(format!(
        "message = await js.get_last_msg('{stream}', '{queue}')
         print(message.data.decode(), *[message.headers[name] for name in ['lina-id', 'lina-key', 'content-type', 'till']])"
    ));
    assert_eq!(output.await, "\"café\" m2 k application/json 3\n");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn handler_runs_once_when_it_outlasts_lease() {
    let (_directory, lina) = open_shared_broker(Kind::Nats).await;
    let queue = generate_queue_name();
    send_messages(&lina, &queue, (0..3).map(create_numbered_message)).await;
    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |message: Message| {
        if parse_number(&message) == 0 {
            // A lease lasts 5 s.
            tokio::time::sleep(Duration::from_secs(8)).await;
        }
        handler_log.push(parse_number(&message));
        Ok(())
    };
    with_timeout(lina.consumer(&queue).until_idle(SETTLE_DELAY * 3).run(handler)).await.unwrap();
    assert_eq!(log.entries(), [0, 1, 2]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn full_stream_rejects_publishes_without_message_loss() {
    let (_directory, lina) = open_shared_broker(Kind::Nats).await;
    let queue = generate_queue_name();
    run_nats_py(format!(
        "await js.add_stream(name='{queue}', retention='workqueue', discard='new', max_msgs=20)"
    ))
    .await;
    lina.producer(&queue)
        .await
        .unwrap()
        .send_batch((0..60).map(create_numbered_message))
        .await
        .unwrap();
    wait_until("the broker rejects a message", async || {
        get_spool_status(&lina).last_error.is_some()
    })
    .await;
    assert_received_in_order(&lina, &queue, 0..60).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn stream_with_interest_retention_loses_no_message() {
    let (_directory, lina) = open_shared_broker(Kind::Nats).await;
    let stream = generate_queue_name();
    run_nats_py(format!(
        "await js.add_stream(name='{stream}', subjects=['{stream}.>'], retention='interest')
         await js.add_consumer('{stream}', durable_name='other', filter_subject='{stream}.*.old')"
    ))
    .await;
    let queue = format!("{stream}.orders.new");
    send_messages(&lina, &queue, (0..3).map(create_numbered_message)).await;
    assert_received_in_order(&lina, &queue, 0..3).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn wildcard_subscriber_blocks_neither_consumers_nor_calls() {
    // The `>` subscription would suppress "no responders" errors for every test on a shared server.
    let broker = Broker::start(Kind::Nats);
    let mut subscriber = std::net::TcpStream::connect(("127.0.0.1", broker.port())).unwrap();
    subscriber
        .write_all(b"CONNECT {\"user\":\"user\",\"pass\":\"hunter:2\"}\r\nSUB > 1\r\n")
        .unwrap();

    let (_directory, lina) = open_lina(&broker.url()).await;
    send_messages(&lina, "q", (0..4).map(create_numbered_message)).await;
    assert_received_in_order(&lina, "q", 0..2).await;
    assert_received_in_order(&lina, "q", 2..4).await;

    let _worker = crate::actions::spawn_worker(crate::actions::create_worker(&lina, "texts"));
    assert_eq!(
        lina.caller("texts").call(crate::actions::GenerateText(2), WAIT_TIMEOUT).await.unwrap(),
        "xx"
    );
}
