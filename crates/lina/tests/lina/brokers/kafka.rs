//! Kafka: partitions, rebalances, topic names, size limits and interoperation with the Java client.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::*;

/// Opens a client that creates topics with 6 partitions.
async fn open_partitioned() -> (TempDir, Lina) {
    open_lina(&(Broker::shared(Kind::Kafka).url() + "?partitions=6")).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn messages_and_partitioning_interoperate_with_java_client() {
    let (_directory, lina) = open_partitioned().await;
    let queue = generate_queue_name();
    let messages = (0..50).map(|index| {
        Message::new("lina").with_key(format!("key-é{index}")).with_header("note", "a:b")
    });
    send_messages(&lina, &queue, messages).await;
    run_java_client(Kind::Kafka, "send", &queue, 50).await;

    // Each line has a record's key and partition, so equal lines mean equal partitioning.
    let output = run_java_client(Kind::Kafka, "receive", &queue, 100).await;
    let [lina_records, java_records] = ["lina|", "java|"].map(|sender| {
        output.lines().filter_map(|line| line.strip_prefix(sender)).collect::<BTreeSet<_>>()
    });
    assert!(lina_records.len() == 50 && lina_records == java_records, "{output}");

    let received = consume_messages(&lina, &queue, 100).await;
    assert!(received.iter().all(|message| message.header("note") == Some(&"a:b".into())));
    let keys: HashSet<_> = received.iter().map(|message| message.key().unwrap()).collect();
    assert_eq!(keys.len(), 50);
    let ids: HashSet<_> = received.iter().map(|message| message.id().unwrap()).collect();
    assert_eq!(ids.len(), 100);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn rebalance_keeps_key_order_and_skips_no_message() {
    const KEY_COUNT: u64 = 30;
    const BATCH_SIZE: u64 = 60;

    let (_directory, lina) = open_partitioned().await;
    let queue = generate_queue_name();
    let sent_count = Cell::new(0);
    let send_next_batch = async || {
        let start = sent_count.get();
        sent_count.set(start + BATCH_SIZE);
        let messages = (start..start + BATCH_SIZE)
            .map(|index| create_numbered_message(index).with_key((index % KEY_COUNT).to_string()));
        send_messages(&lina, &queue, messages).await;
    };

    // Three members join the group in sequence, while messages are being sent.
    let next_number_by_key = Arc::new(Mutex::new(HashMap::new()));
    let active_members = Arc::new(Mutex::new(HashSet::new()));
    let stop_tokens: [_; 3] = std::array::from_fn(|_| CancellationToken::new());
    let mut consumer_tasks = Vec::new();
    for (member_index, stop_token) in stop_tokens.iter().enumerate() {
        let handler = {
            let next_number_by_key = next_number_by_key.clone();
            let active_members = active_members.clone();
            async move |message: Message| {
                tokio::time::sleep(Duration::from_millis(1)).await;
                let actual = parse_number(&message);
                let key = actual % KEY_COUNT;
                let mut next_numbers = next_number_by_key.lock();
                let next_expected = next_numbers.entry(key).or_insert(key);
                assert!(actual <= *next_expected, "received {actual} before {next_expected}");
                *next_expected = (actual + KEY_COUNT).max(*next_expected);
                active_members.lock().insert(member_index);
                Ok(())
            }
        };
        let consumer = lina.consumer(&queue).ordered().concurrency(8).attempts(1);
        let consumer = consumer.until(stop_token.clone().cancelled_owned());
        consumer_tasks.push(tokio::spawn(consumer.run(handler)));
        wait_until("the new member handles a message", async || {
            send_next_batch().await;
            active_members.lock().contains(&member_index)
        })
        .await;
    }

    stop_tokens[0].cancel();
    stop_tokens[1].cancel();
    let count_handled =
        || next_number_by_key.lock().values().map(|next| next / KEY_COUNT).sum::<u64>();
    wait_until("every message is handled", async || count_handled() == sent_count.get()).await;

    stop_tokens[2].cancel();
    for task in consumer_tasks {
        task.await.unwrap().unwrap();
    }
    // A failed assertion in the handler would have produced a dead letter.
    assert!(list_dead_letters(&lina, &queue).await.is_empty());
}

#[tokio::test]
async fn actions_are_rejected_at_start_up() {
    let (_directory, lina) =
        open_lina(&format!("kafka://127.0.0.1:{}", lina_testbed::find_free_port())).await;
    let caller_result =
        lina.caller("q").send_all([crate::actions::GenerateText(1)], WAIT_TIMEOUT).await;
    assert_eq!(caller_result.err().unwrap().kind(), ErrorKind::Unsupported);
    let worker_result = crate::actions::create_worker(&lina, "q").run().await;
    assert_eq!(worker_result.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn total_order_is_refused_on_multiple_partitions() {
    let (_directory, lina) = open_partitioned().await;
    let queue = generate_queue_name();
    let result = with_timeout(lina.consumer(&queue).ordered().run(async |_| Ok(()))).await;
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn keyless_record_is_parked_on_compacted_topic() {
    let (_directory, lina) = open_shared_broker(Kind::Kafka).await;
    let queue = generate_queue_name();
    run_java_client(Kind::Kafka, "create-compacted", &queue, 0).await;
    send_messages(
        &lina,
        &queue,
        [
            create_numbered_message(0).with_key("a"),
            create_numbered_message(1),
            create_numbered_message(2).with_key("b"),
        ],
    )
    .await;
    assert_eq!(
        consume_messages(&lina, &queue, 2).await.iter().map(parse_number).collect::<Vec<_>>(),
        [0, 2]
    );
    assert_eq!(get_spool_status(&lina).parked, 1);
}

#[tokio::test]
async fn invalid_topic_name_is_rejected_at_start_up() {
    let (_directory, lina) =
        open_lina(&format!("kafka://127.0.0.1:{}", lina_testbed::find_free_port())).await;
    let too_long = "x".repeat(250);
    let reserved =
        ["..", "__consumer_offsets", "lina.topic", "lina.topic.a", "lina.dead0.a.b.dead"];
    for name in ["app:jobs", "orders eu", "a/b", "größe", &too_long].into_iter().chain(reserved) {
        let error = lina.producer(name).await.err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
        assert!(error.to_string().contains(&format!("{name:?} for Kafka")), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn dead_letter_is_stored_for_any_valid_topic_name() {
    let (_directory, lina) = open_shared_broker(Kind::Kafka).await;
    let prefix = generate_queue_name();
    for queue in [format!(".{prefix:x<248}"), "lina".into()] {
        send_messages(&lina, &queue, (0..2).map(create_numbered_message)).await;
        let handler = async |message: Message| match parse_number(&message) {
            0 => Err(lina::Failure::permanent("rejected")),
            _ => Ok(()),
        };
        with_timeout(lina.consumer(&queue).limit(1).run(handler)).await.unwrap();
        assert_eq!(list_dead_letters(&lina, &queue).await.len(), 1, "{queue}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn record_at_size_limit_is_dead_lettered_and_replayed() {
    // This is above the default limit, which the dead-letter topic starts with.
    const MAX_MESSAGE_BYTES: u64 = 2_000_000;
    const BODY_BYTES: u64 = MAX_MESSAGE_BYTES - 74;
    let (_directory, lina) = open_shared_broker(Kind::Kafka).await;
    let queue = generate_queue_name();
    run_java_client(Kind::Kafka, "create-limited", &queue, MAX_MESSAGE_BYTES).await;
    run_java_client(Kind::Kafka, "send-sized", &queue, BODY_BYTES).await;
    send_messages(&lina, &queue, [create_numbered_message(1)]).await;
    let handler = async |message: Message| match message.body().len() {
        1 => Ok(()),
        _ => Err(lina::Failure::permanent("rejected")),
    };
    with_timeout(lina.consumer(&queue).limit(1).run(handler)).await.unwrap();

    let body = "x".repeat(BODY_BYTES as usize);
    let [letter] = &list_dead_letters(&lina, &queue).await[..] else {
        panic!("expected one dead letter")
    };
    assert!(letter.reason == "rejected" && *letter.message.body() == body);
    assert_eq!(
        run_java_client(Kind::Kafka, "print-retention", &format!("{queue}.dead"), 0).await,
        "-1\n"
    );
    lina.dead_letters(&queue, |_| lina::admin::Decision::Replay).await.unwrap();
    assert!(*consume_messages(&lina, &queue, 1).await[0].body() == body);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn consumer_is_not_idle_while_group_waits_for_unresponsive_member() {
    let (_directory, lina) = open_shared_broker(Kind::Kafka).await;
    let queue = generate_queue_name();
    send_messages(&lina, &queue, (0..50).map(create_numbered_message)).await;
    run_java_client(Kind::Kafka, "join-and-halt", &queue, 6000).await;
    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |message: Message| {
        handler_log.push(parse_number(&message));
        Ok(())
    };
    with_timeout(lina.consumer(&queue).until_idle(SETTLE_DELAY).run(handler)).await.unwrap();
    assert_eq!(log.entries(), Vec::from_iter(0..50));
}
