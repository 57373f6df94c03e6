//! Sending from the application's transactions, and the relay that publishes the outbox rows.

use lina::ErrorKind;
use lina::once::Store;
use lina::testing::Faulty;
use tokio::time::sleep;

use super::*;

define_database_tests! {
    all:
        only_committed_messages_are_published_in_order,
        rows_are_published_after_outage_and_restart,
        only_one_relay_publishes_at_a_time,
        standby_relay_acquires_lease_after_crash,
        relay_yields_to_standby_when_broker_is_unreachable,
        undeliverable_row_is_parked_and_can_be_replayed,
        missing_queue_does_not_block_other_queues,
        relay_ignores_rows_of_other_target;
    servers:
        row_is_published_when_committed_after_newer_rows
}

/// The `lina_relays` rows whose lease a relay currently owns.
const ACTIVE_RELAYS: &str = "lina_relays WHERE token <> 0";

async fn wait_for_active_relay(database: &Database) {
    wait_until("a relay owns the lease", async || database.count_rows(ACTIVE_RELAYS) == 1).await;
}

/// Simulates another process that uses the same broker and database.
async fn open_replica<DB: TestDatabase>(fixture: &OnceFixture<DB>) -> (Lina, Outbox<DB>) {
    let lina =
        open_unisolated(fixture.harness.lina().target(), fixture.harness.broker().clone()).await;
    let outbox = lina.outbox(create_pool::<DB>(&fixture.database.url())).await.unwrap();
    (lina, outbox)
}

async fn only_committed_messages_are_published_in_order<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let outbox = fixture.harness.lina().outbox(&fixture.pool).await.unwrap();
    let mut transaction = fixture.pool.begin().await.unwrap();
    outbox.send(&mut transaction, "out", create_numbered_message(9999)).await.unwrap();
    let error =
        outbox.send(&mut transaction, "a\nb", create_numbered_message(0)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    transaction.rollback().await.unwrap();

    let mut transaction = fixture.pool.begin().await.unwrap();
    let first_message = create_numbered_message(0).with_key("k").with_header("h", 1.5);
    let id = outbox.send(&mut transaction, "out", first_message.clone()).await.unwrap();
    transaction.commit().await.unwrap();
    let create_message = |number| {
        let body_len = if number % 300 == 0 { 2 << 20 } else { 10 };
        create_padded_message(number, body_len)
    };
    fixture.commit_messages(&outbox, "out", (1..3000).map(create_message)).await;
    outbox.flush(WAIT_TIMEOUT).await.unwrap();

    assert_eq!(fixture.list_sent_numbers("out"), Vec::from_iter(0..3000));
    let published_message = fixture.harness.sent("out").remove(0);
    assert_eq!(
        published_message,
        first_message.with_id(id).with_created(published_message.created().unwrap())
    );
    assert_eq!(fixture.database.count_rows("lina_outbox"), 0);
}

async fn rows_are_published_after_outage_and_restart<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    fixture.harness.broker().set_down(true);
    let (lina, outbox) = open_replica(&fixture).await;
    fixture.commit_messages(&outbox, "out", (0..100).map(create_numbered_message)).await;
    wait_until("flush reports the outage", async || {
        outbox.flush(SETTLE_DELAY).await.unwrap_err().to_string().contains("the broker is down")
    })
    .await;
    let backlogs = lina.shutdown(SETTLE_DELAY).await;
    assert_eq!(backlogs[0].queue, "out");
    assert_eq!(backlogs[0].waiting, 100);

    fixture.harness.broker().set_down(false);
    fixture.harness.broker().lose_confirms(3);
    let (lina, _outbox) = open_replica(&fixture).await;
    assert!(lina.shutdown(WAIT_TIMEOUT).await.is_empty());
    assert_received_in_order(fixture.harness.lina(), "out", 0..100).await;
    assert_eq!(fixture.database.count_rows(ACTIVE_RELAYS), 0);
}

async fn only_one_relay_publishes_at_a_time<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let replicas =
        [open_replica(&fixture).await, open_replica(&fixture).await, open_replica(&fixture).await];
    let outboxes = replicas.each_ref().map(|(_, outbox)| outbox);
    for number in 0..150 {
        fixture
            .commit_messages(
                outboxes[number as usize % 3],
                "out",
                [create_numbered_message(number)],
            )
            .await;
        // SQLite's write lock is not fair, and the relay must acquire it to renew its lease.
        sleep(Duration::from_millis(5)).await;
    }
    outboxes[0].flush(WAIT_TIMEOUT).await.unwrap();
    assert_eq!(fixture.list_sent_numbers("out"), Vec::from_iter(0..150));
}

async fn standby_relay_acquires_lease_after_crash<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let outbox_without_relay =
        fixture.harness.lina().outbox(Store::from(&fixture.pool).relay(false)).await.unwrap();
    fixture.harness.broker().set_down(true);
    let crashing_replica = open_replica(&fixture).await;
    fixture
        .commit_messages(&outbox_without_relay, "out", (0..10).map(create_numbered_message))
        .await;
    wait_for_active_relay(&fixture.database).await;

    let _standby = open_replica(&fixture).await;
    // Without `shutdown`, the lease is not released. The delay lets the relay's task end.
    drop(crashing_replica);
    sleep(SETTLE_DELAY).await;
    fixture.harness.broker().set_down(false);
    outbox_without_relay.flush(WAIT_TIMEOUT).await.unwrap();
    assert_eq!(fixture.list_sent_numbers("out"), Vec::from_iter(0..10));
}

async fn undeliverable_row_is_parked_and_can_be_replayed<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let outbox = fixture.harness.lina().outbox(&fixture.pool).await.unwrap();
    fixture.database.run_sql(&format!(
        "INSERT INTO lina_outbox (target, queue, message) VALUES ('{}', 'out', 'invalid')",
        fixture.harness.lina().target()
    ));
    let messages = [
        create_numbered_message(0),
        create_numbered_message(1).with_ttl(Duration::ZERO),
        create_numbered_message(2),
    ];
    fixture.commit_messages(&outbox, "out", messages).await;
    outbox.flush(WAIT_TIMEOUT).await.unwrap();
    let backlogs = outbox.backlogs().await.unwrap();
    assert_eq!(fixture.list_sent_numbers("out"), [0, 2]);
    assert_eq!(backlogs[0].waiting, 0);
    assert_eq!(backlogs[0].parked, 2);

    fixture.database.run_sql("UPDATE lina_outbox SET parked = 0 WHERE reason LIKE '%expired%'");
    outbox.flush(WAIT_TIMEOUT).await.unwrap();
    assert_eq!(fixture.list_sent_numbers("out"), [0, 2, 1]);
    assert_eq!(fixture.database.count_rows("lina_outbox"), 1);
}

async fn missing_queue_does_not_block_other_queues<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    fixture.harness.lina().declare("b", None).await.unwrap();
    let builder =
        Lina::builder().transport("test", fixture.harness.broker().clone()).create_queues(false);
    let lina = builder.durability(Durability::Broker).open().await.unwrap();
    let outbox = lina.outbox(&fixture.pool).await.unwrap();

    fixture.commit_messages(&outbox, "a", (0..2000).map(create_numbered_message)).await;
    fixture.commit_messages(&outbox, "b", (0..2000).map(create_numbered_message)).await;
    assert_received_in_order(&lina, "b", 0..2000).await;
    lina.declare("a", None).await.unwrap();
    assert_received_in_order(&lina, "a", 0..2000).await;
}

async fn relay_ignores_rows_of_other_target<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let other_lina =
        Lina::builder().broker("memory:").broker_name("x".repeat(300)).open().await.unwrap();
    let outbox_without_relay =
        other_lina.outbox(Store::from(&fixture.pool).relay(false)).await.unwrap();
    fixture.commit_messages(&outbox_without_relay, "out", [create_numbered_message(0)]).await;

    let outbox = fixture.harness.lina().outbox(&fixture.pool).await.unwrap();
    fixture.commit_messages(&outbox, "out", [create_numbered_message(1)]).await;
    outbox.flush(WAIT_TIMEOUT).await.unwrap();
    assert_eq!(fixture.list_sent_numbers("out"), [1]);

    let _relay = other_lina.outbox(&fixture.pool).await.unwrap();
    assert_received_in_order(&other_lina, "out", 0..1).await;
}

async fn row_is_published_when_committed_after_newer_rows<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let outbox = fixture.harness.lina().outbox(&fixture.pool).await.unwrap();
    let mut slow_transaction = fixture.pool.begin().await.unwrap();
    outbox.send(&mut slow_transaction, "out", create_numbered_message(10)).await.unwrap();
    fixture.commit_messages(&outbox, "out", (11..15).map(create_numbered_message)).await;
    outbox.flush(WAIT_TIMEOUT).await.unwrap();

    slow_transaction.commit().await.unwrap();
    wait_until("message 10 is published last", async || {
        fixture.list_sent_numbers("out") == [11, 12, 13, 14, 10]
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn consumer_and_relay_share_single_in_memory_connection() {
    let harness = Harness::new().await.unwrap();
    let options = sqlx::sqlite::SqlitePoolOptions::new().max_connections(1);
    let pool = options.connect("sqlite::memory:").await.unwrap();
    sqlx::query("CREATE TABLE effects (n)").execute(&pool).await.unwrap();
    harness.broker().set_duplicating(true);
    send_messages(harness.lina(), "q", (0..20).map(create_numbered_message)).await;
    let consumer = harness.consumer("q").concurrency(4).once("a", &pool);
    let consumer_future = consumer.run(async |tx, message| {
        if parse_number(&message) == 7 && message.attempt() == 1 {
            panic!("injected panic");
        }
        tx.send("out", create_numbered_message(0))?;
        insert_effect(tx, message).await
    });
    with_timeout(consumer_future).await.unwrap();

    let effect_count: i64 =
        sqlx::query_scalar("SELECT count(*) FROM effects").fetch_one(&pool).await.unwrap();
    assert_eq!(effect_count, 20);
    assert_eq!(harness.sent("out").len(), 20);
}

async fn relay_yields_to_standby_when_broker_is_unreachable<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let unreachable_broker = Faulty::new(Embedded::in_memory());
    unreachable_broker.set_down(true);
    let lina = open_unisolated(fixture.harness.lina().target(), unreachable_broker).await;
    let outbox = lina.outbox(&fixture.pool).await.unwrap();
    fixture.commit_messages(&outbox, "out", [create_numbered_message(0)]).await;
    wait_for_active_relay(&fixture.database).await;

    let _healthy_replica = open_replica(&fixture).await;
    outbox.flush(WAIT_TIMEOUT).await.unwrap();
    assert_eq!(fixture.list_sent_numbers("out"), [0]);
}
