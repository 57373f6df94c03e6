//! Isolation between harnesses and between queues that share one database.

use super::*;

define_database_tests! {
    all:
        harnesses_share_neither_inbox_nor_outbox,
        inbox_keeps_similar_and_long_queue_names_distinct;
    servers:
}

async fn harnesses_share_neither_inbox_nor_outbox<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let run_harness = async |harness_index: u64| {
        let harness = Harness::new().await.unwrap();
        harness.send("q", create_numbered_message(harness_index).with_id("same-id")).await.unwrap();
        let consumer = harness.consumer("q").until_idle(SETTLE_DELAY).once("a", &fixture.pool);
        let consumer_future = consumer.run(async |tx, message| {
            tx.send("out", message.clone())?;
            insert_effect(tx, message).await
        });
        consumer_future.await.unwrap();
        harness.lina().outbox(&fixture.pool).await.unwrap().flush(WAIT_TIMEOUT).await.unwrap();
        assert_eq!(parse_message_numbers(&harness.sent("out")), [harness_index]);
    };

    futures_util::future::join_all((0..4).map(run_harness)).await;
    assert_eq!(fixture.query_effects(), list_numbers_below(4));
    assert_eq!(fixture.database.count_rows("lina_relays"), 4);
}

async fn inbox_keeps_similar_and_long_queue_names_distinct<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let long_names = ["a", "b"].map(|suffix| "é".repeat(127) + suffix);
    let queues = ["e", "E", "é", "e ", "e/f", &long_names[0], &long_names[1]];
    for queue in queues {
        send_messages(
            fixture.harness.lina(),
            queue,
            [create_message_with_id(7), Message::new("-1")],
        )
        .await;
        let consumer =
            fixture.harness.consumer(queue).attempts(1).once(&"n".repeat(200), &fixture.pool);
        let consumer_future = consumer.run(async |tx, message| {
            execute_sql(tx, format!("INSERT INTO effects VALUES ({})", message.text()?)).await?;
            Ok(())
        });
        consumer_future.await.unwrap();
        assert_eq!(fixture.harness.dead_letters(queue).len(), 1, "{queue:?}");
    }
    assert_eq!(fixture.query_effects(), [7; 7]);
}
