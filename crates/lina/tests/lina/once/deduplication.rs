//! Deduplication by message id in the inbox, and retention of ids.

use std::time::SystemTime;

use tokio::time::sleep;

use super::*;

define_database_tests! {
    all:
        duplicates_within_batch_are_handled_once,
        replicas_commit_concurrent_duplicates_once,
        deduplication_is_scoped_to_consumer_name_and_queue,
        ids_are_compared_as_bytes,
        message_without_id_requires_id_from,
        retention_prunes_ids_and_dead_letters_older_messages;
    servers:
}

async fn duplicates_within_batch_are_handled_once<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let (log, handler_log) = EventLog::new_pair();
    fixture.send_messages([2, 1, 2, 0, 1].map(create_message_with_id)).await;
    let consumer = fixture.create_consumer().once("a", &fixture.pool);
    let consumer_future = consumer.run_batches(10, async move |_, messages| {
        handler_log.push(parse_message_numbers(&messages));
        Ok(())
    });
    consumer_future.await.unwrap();

    assert_eq!(log.entries(), [[2, 1, 0]]);
}

async fn replicas_commit_concurrent_duplicates_once<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let run_replica = async || {
        let lina = open_unisolated("test", Embedded::in_memory()).await;
        send_messages(&lina, "q", (0..20).map(create_message_with_id)).await;
        let consumer = lina.consumer("q").until_idle(SETTLE_DELAY).attempts(1);
        let consumer = consumer.once("a", create_pool::<DB>(&fixture.database.url()));
        let counts = consumer.counts();
        let consumer_future = consumer.run(async |tx, message| {
            sleep(Duration::from_millis(10)).await;
            insert_effect(tx, message).await
        });
        consumer_future.await.unwrap();
        assert!(list_dead_letters(&lina, "q").await.is_empty());
        counts
    };

    let (first_counts, second_counts) = tokio::join!(run_replica(), run_replica());
    assert_eq!(first_counts.handled() + second_counts.handled(), 20);
    assert_eq!(first_counts.duplicates() + second_counts.duplicates(), 20);
    assert_eq!(fixture.query_effects(), list_numbers_below(20));
}

async fn deduplication_is_scoped_to_consumer_name_and_queue<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    // Only the last pair repeats an earlier one.
    for (name, queue) in [("a", "q"), ("A", "q"), ("a'; --", "q"), ("a", "Q"), ("a", "q")] {
        fixture.harness.send(queue, create_message_with_id(7)).await.unwrap();
        fixture.harness.consumer(queue).once(name, &fixture.pool).run(insert_effect).await.unwrap();
    }
    assert_eq!(fixture.query_effects(), [7; 4]);
}

async fn ids_are_compared_as_bytes<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let short_ids = ["aB", "Ab", "aB ", "aB\0", "áB", "'); DROP TABLE effects; --", "?", "$1"];
    let mut ids = Vec::from(short_ids.map(String::from));
    // Pairs of long ids that differ only in the last byte.
    for prefix_len in [254, 255, 100_000] {
        ids.push("x".repeat(prefix_len) + "1");
        ids.push("x".repeat(prefix_len) + "2");
    }
    let messages: Vec<_> =
        (0..).zip(ids).map(|(number, id)| create_numbered_message(number).with_id(id)).collect();

    for _ in 0..2 {
        fixture.send_messages(messages.clone()).await;
        fixture.create_consumer().once("a", &fixture.pool).run(insert_effect).await.unwrap();
    }
    assert_eq!(fixture.query_effects(), list_numbers_below(14));
}

async fn message_without_id_requires_id_from<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    fixture.harness.lina().declare("q", None).await.unwrap();
    publish_without_producer(fixture.harness.broker(), "q", vec![create_numbered_message(1)]).await;
    fixture.create_consumer().once("a", &fixture.pool).run(insert_effect).await.unwrap();
    assert!(fixture.harness.dead_letters("q")[0].reason.contains("no id"));

    let messages = Vec::from([2, 3, 2, 4, 5].map(create_numbered_message));
    publish_without_producer(fixture.harness.broker(), "q", messages).await;
    let consumer =
        fixture.create_consumer().attempts(1).once("a", &fixture.pool).id_from(|message| {
            match message.text()? {
                "4" => Err(Failure::permanent("the message has no usable id")),
                text => Ok(text.to_owned()),
            }
        });
    consumer.run(insert_effect).await.unwrap();
    assert_eq!(fixture.query_effects(), [2, 3, 5]);
    assert_eq!(fixture.list_dead_letter_attempts(), [(1, 1), (4, 1)]);
}

async fn retention_prunes_ids_and_dead_letters_older_messages<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let create_old_message = |number| {
        create_message_with_id(number).with_created(SystemTime::now() - Duration::from_secs(60))
    };
    fixture.send_messages((0..5000).map(create_old_message)).await;
    let other_consumer = fixture.create_consumer().once("other", &fixture.pool);
    other_consumer.run_batches(500, async |_, _| Ok(())).await.unwrap();
    fixture.send_messages((0..3).map(create_old_message)).await;
    fixture.create_consumer().once("a", &fixture.pool).run(insert_effect).await.unwrap();
    assert_eq!(fixture.database.count_rows("lina_inbox"), 5003);

    for (name, remaining_count) in [("a", 5000), ("other", 0)] {
        let prune_future = wait_until("the ids are pruned", async || {
            fixture.database.count_rows("lina_inbox") == remaining_count
        });
        let consumer = fixture.harness.lina().consumer("q").once(name, &fixture.pool);
        let consumer_future = consumer.retention(Duration::from_millis(200)).run(insert_effect);
        tokio::select! {
            result = consumer_future => panic!("the consumer stopped unexpectedly: {result:?}"),
            () = prune_future => {}
        }
    }

    // A replica without a retention setting also rejects a message older than the pruned ids.
    fixture.send_messages([create_old_message(1), create_message_with_id(3)]).await;
    fixture.create_consumer().once("a", &fixture.pool).run(insert_effect).await.unwrap();
    assert_eq!(fixture.query_effects(), list_numbers_below(4));
    assert!(fixture.harness.dead_letters("q")[0].reason.contains("unverifiable"));
}
