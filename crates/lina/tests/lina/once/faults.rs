//! `once` under lost acks, lock contention, database outages and connection failures.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use lina::once::Store;
use lina_testbed::SqlServer;
use tokio::time::sleep;

use super::*;

define_database_tests! {
    all:
        lost_acks_cause_no_duplicate_effects,
        long_lock_wait_counts_no_attempt;
    servers:
        long_outage_pauses_consumer_and_counts_no_attempt,
        commit_with_unknown_outcome_is_retried_without_counting_attempt,
        unresponsive_connection_times_out_and_is_replaced,
        repeated_disconnect_dead_letters_only_message_that_causes_it
}

async fn lost_acks_cause_no_duplicate_effects<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    fixture.send_messages((0..500).map(create_message_with_id)).await;
    fixture.harness.broker().lose_acks(3);
    let consumer =
        fixture.create_consumer().until_idle(Duration::from_secs(2)).once("a", &fixture.pool);
    let counts = consumer.counts();
    consumer.run(insert_effect).await.unwrap();
    assert!(counts.duplicates() > 0);
    assert_eq!(fixture.query_effects(), list_numbers_below(500));
}

async fn long_lock_wait_counts_no_attempt<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    fixture.database.run_sql("INSERT INTO effects VALUES (0)");
    fixture.create_consumer().once("a", &fixture.pool).run(insert_effect).await.unwrap();
    fixture.send_messages((0..5).map(create_message_with_id)).await;

    let mut locking_transaction = fixture.pool.begin().await.unwrap();
    DB::execute(&mut locking_transaction, "UPDATE effects SET n = 100".into()).await.unwrap();
    let consumer = fixture.create_consumer().attempts(1).once("a", &fixture.pool);
    let consumer_future = consumer.run_batches(5, async |tx, messages| {
        execute_sql(tx, format!("UPDATE effects SET n = n + {}", messages.len())).await?;
        Ok(())
    });
    // On SQLite, the lock must be held for longer than the busy timeout of 5 s.
    let lock_duration = Duration::from_secs(if DB::ENGINE.is_none() { 6 } else { 1 });
    let release_lock = async {
        sleep(lock_duration).await;
        locking_transaction.commit().await.unwrap();
    };
    let (result, ()) = tokio::join!(consumer_future, release_lock);
    result.unwrap();

    assert_eq!(fixture.query_effects(), [105]);
    fixture.assert_no_dead_letters();
}

async fn long_outage_pauses_consumer_and_counts_no_attempt<DB: TestDatabase>() {
    let server = SqlServer::start(DB::ENGINE.unwrap());
    let fixture =
        OnceFixture::<DB>::with_database(Database::create_on_server(server.clone())).await;
    let (log, handler_log) = EventLog::new_pair();
    fixture.send_messages((0..400).map(create_message_with_id)).await;
    server.kill();

    let delay_ms = Arc::new(AtomicU64::new(200));
    let handler_delay_ms = delay_ms.clone();
    let consumer = fixture.harness.lina().consumer("q").concurrency(4).attempts(1).limit(400);
    let consumer = consumer.timeout(Duration::from_secs(4)).once("a", &fixture.pool);
    let consumer_task = tokio::spawn(consumer.run(async move |tx, message| {
        handler_log.push(parse_number(&message));
        sleep(Duration::from_millis(handler_delay_ms.load(Ordering::SeqCst))).await;
        insert_effect(tx, message).await
    }));

    // The first outage covers the consumer's startup.
    sleep(SETTLE_DELAY).await;
    server.restart();
    log.wait_for_len(20).await;

    // The second outage interrupts handlers, and is longer than the handler timeout.
    server.kill();
    delay_ms.store(0, Ordering::SeqCst);
    sleep(Duration::from_secs(6)).await;
    assert!(!consumer_task.is_finished());
    server.restart();
    consumer_task.await.unwrap().unwrap();

    assert_eq!(fixture.query_effects(), list_numbers_below(400));
    fixture.assert_no_dead_letters();
}

async fn commit_with_unknown_outcome_is_retried_without_counting_attempt<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let proxy = Proxy::start(fixture.database.port().unwrap());
    proxy.set_disconnect_trigger("COMMIT", 3);
    fixture.send_messages((0..100).map(create_message_with_id)).await;
    let consumer =
        fixture.create_consumer().attempts(1).once("a", fixture.create_proxied_pool(&proxy));
    let counts = consumer.counts();
    let consumer_future = consumer.batch(5).run(async |tx, message| {
        tx.send("out", message.clone())?;
        insert_effect(tx, message).await
    });
    consumer_future.await.unwrap();

    assert!(proxy.triggered_disconnect_count() >= 6);
    assert!(counts.duplicates() > 0, "{counts:?}");
    assert_eq!(fixture.query_effects(), list_numbers_below(100));
    fixture.assert_no_dead_letters();
    assert_received_in_order(fixture.harness.lina(), "out", 0..100).await;
}

async fn unresponsive_connection_times_out_and_is_replaced<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let proxy = Arc::new(Proxy::start(fixture.database.port().unwrap()));
    let store = Store::new(fixture.create_proxied_pool(&proxy));
    fixture.send_messages([create_message_with_id(0)]).await;

    let (log, handler_log) = EventLog::new_pair();
    let handler_proxy = proxy.clone();
    let consumer = fixture
        .create_consumer()
        .attempts(1)
        .once("a", store.relay(false).timeout(Duration::from_secs(1)));
    let consumer_future = consumer.run(async move |tx, message| {
        insert_effect(tx, message).await?;
        handler_log.push(());
        if handler_log.len() == 1 {
            handler_proxy.blackhole_connections();
        }
        Ok(())
    });
    // The server keeps the transaction's locks until its side of the connection closes.
    // The retries during the delay must not count as attempts.
    let close_server_side = async {
        log.wait_for_len(1).await;
        sleep(Duration::from_secs(8)).await;
        proxy.disconnect_all();
    };
    let (result, ()) = tokio::join!(consumer_future, close_server_side);
    result.unwrap();

    assert_eq!(fixture.query_effects(), [0]);
    fixture.assert_no_dead_letters();
}

async fn repeated_disconnect_dead_letters_only_message_that_causes_it<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let proxy = Proxy::start(fixture.database.port().unwrap());
    proxy.set_disconnect_trigger("VALUES (13)", 1);
    fixture.send_messages((0..30).map(create_message_with_id)).await;
    let consumer =
        fixture.create_consumer().attempts(1).once("a", fixture.create_proxied_pool(&proxy));
    consumer.run(insert_effect).await.unwrap();
    assert_eq!(fixture.query_effects().len(), 29);
    assert_eq!(fixture.list_dead_letter_attempts(), [(13, 1)]);
}
