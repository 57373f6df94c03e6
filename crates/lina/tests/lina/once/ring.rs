//! `once` and the outbox on a ring.

use super::*;

define_database_tests! {
    all:
        node_outage_delays_only_its_outbox_rows_without_duplicate_effects,
        each_subscription_handles_outbox_topic_message_once,
        outbox_keeps_similar_and_long_queue_names_distinct_when_deferred;
    servers:
}

async fn each_subscription_handles_outbox_topic_message_once<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let ring_fixture = RingFixture::new(2);
    let lina = ring_fixture.open_lina(&[0, 1]).await;
    let subscriptions = ["topic:t/a", "topic:t/b"];
    for subscription in subscriptions {
        lina.declare(subscription, None).await.unwrap();
    }

    ring_fixture.brokers[0].set_duplicating(true);
    let outbox = lina.outbox(&fixture.pool).await.unwrap();
    fixture.commit_messages(&outbox, "topic:t", (0..100).map(create_keyed_message)).await;
    outbox.flush(WAIT_TIMEOUT).await.unwrap();

    for subscription in subscriptions {
        let consumer =
            lina.consumer(subscription).until_idle(SETTLE_DELAY).once("test", &fixture.pool);
        consumer.run(insert_effect).await.unwrap();
    }
    assert!(fixture.query_effects().into_iter().eq((0..100).flat_map(|number| [number; 2])));
}

async fn node_outage_delays_only_its_outbox_rows_without_duplicate_effects<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let ring_fixture = RingFixture::new(3);
    let lina = ring_fixture.open_lina(THREE_NODES).await;
    let outbox = lina.outbox(&fixture.pool).await.unwrap();

    ring_fixture.brokers[1].set_down(true);
    fixture.commit_messages(&outbox, "q", (0..5000).map(create_keyed_message)).await;
    let delayed_count = list_owned_numbers(THREE_NODES, 1, 0..5000).len() as i64;
    wait_until("only the rows for node 1 remain", async || {
        fixture.database.count_rows("lina_outbox") == delayed_count
    })
    .await;
    assert!(outbox.flush(SETTLE_DELAY).await.is_err());

    ring_fixture.brokers[1].set_down(false);
    fixture.commit_messages(&outbox, "q", (5000..6000).map(create_keyed_message)).await;
    outbox.flush(WAIT_TIMEOUT).await.unwrap();
    for &node_index in THREE_NODES {
        ring_fixture.assert_node_has_owned_messages(THREE_NODES, node_index, 0..6000).await;
        ring_fixture.brokers[node_index].lose_acks(2);
    }

    let consumer = lina.consumer("q").until_idle(SETTLE_DELAY * 3).once("test", &fixture.pool);
    consumer.run(insert_effect).await.unwrap();
    assert_eq!(fixture.query_effects(), list_numbers_below(6000));
}

async fn outbox_keeps_similar_and_long_queue_names_distinct_when_deferred<DB: TestDatabase>() {
    const RING: &[usize] = &[0, 1];
    let long_names = ["a", "b"].map(|suffix| "é".repeat(127) + suffix);
    let long_deferred_name = "x".repeat(244) + " (deferred)";
    let mut queues =
        vec!["q", "Q", "q ", "e", "é", "q (deferred)", "q (deferred) (deferred)", "?'"];
    queues.extend([&*long_names[0], &*long_names[1], &*long_deferred_name]);
    let get_numbers = |index: usize| index as u64 * 20..(index as u64 + 1) * 20;

    let fixture = OnceFixture::<DB>::new().await;
    let ring_fixture = RingFixture::new(2);
    ring_fixture.brokers[1].set_down(true);
    let lina = ring_fixture.open_lina(RING).await;
    let outbox = lina.outbox(&fixture.pool).await.unwrap();
    let mut transaction = fixture.pool.begin().await.unwrap();
    for (index, queue) in queues.iter().enumerate() {
        outbox
            .send_batch(&mut transaction, queue, get_numbers(index).map(create_keyed_message))
            .await
            .unwrap();
    }
    transaction.commit().await.unwrap();

    let deferred_count = list_owned_numbers(RING, 1, 0..queues.len() as u64 * 20).len() as i64;
    wait_until("only deferred rows remain", async || {
        let deferred_rows = "lina_outbox WHERE queue LIKE '% (deferred)'";
        fixture.database.count_rows("lina_outbox") == deferred_count
            && fixture.database.count_rows(deferred_rows) == deferred_count
    })
    .await;
    let mut backlog_queues: Vec<_> =
        outbox.backlogs().await.unwrap().into_iter().map(|backlog| backlog.queue).collect();
    let mut expected = queues.clone();
    backlog_queues.sort();
    expected.sort();
    assert_eq!(backlog_queues, expected);

    // A new relay must recover the queue names from the table alone.
    lina.shutdown(Duration::ZERO).await;
    ring_fixture.brokers[1].set_down(false);
    let lina = ring_fixture.open_lina(RING).await;
    lina.outbox(&fixture.pool).await.unwrap().flush(WAIT_TIMEOUT).await.unwrap();
    for (index, queue) in queues.iter().enumerate() {
        let mut numbers = ring_fixture.peek_numbers(0, queue).await;
        numbers.extend(ring_fixture.peek_numbers(1, queue).await);
        numbers.sort();
        numbers.dedup();
        assert_eq!(numbers, get_numbers(index).collect::<Vec<_>>(), "{queue:?}");
    }
}
