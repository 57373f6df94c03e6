//! Sending with `Durability::Broker`, which uses no spool.

use std::time::Duration;

use lina::{Durability, ErrorKind};

use crate::support::*;

#[tokio::test]
async fn send_times_out_during_outage_and_writes_no_file() {
    let fixture = Fixture::with_broker_down();
    let builder =
        fixture.create_builder().durability(Durability::Broker).send_timeout(SETTLE_DELAY);
    let lina = builder.open().await.unwrap();
    let error =
        lina.producer("q").await.unwrap().send(create_numbered_message(0)).await.unwrap_err();

    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert_eq!(std::fs::read_dir(&fixture.directory).unwrap().count(), 0);
}

#[tokio::test]
async fn spool_of_previous_run_is_forwarded_before_new_messages() {
    let fixture = Fixture::with_broker_down();
    let spooling_lina = fixture.open_lina().await;
    send_without_flush(&spooling_lina, "q", (0..100).map(create_numbered_message)).await;
    drop(spooling_lina);

    fixture.broker.set_down(false);
    let lina = fixture.create_builder().durability(Durability::Broker).open().await.unwrap();
    lina.producer("q").await.unwrap().send(create_numbered_message(100)).await.unwrap();
    assert_received_in_order(&lina, "q", 0..101).await;
}

#[tokio::test]
async fn discarded_message_is_reported_exactly_once() {
    let fixture = Fixture::with_broker_down();
    let lina = fixture.create_builder().durability(Durability::Broker).open().await.unwrap();
    let producer = lina.producer("q").await.unwrap();
    let create_expiring = || create_numbered_message(0).with_ttl(Duration::from_millis(1));
    producer.enqueue(create_expiring()).await.unwrap();

    // `send_batch` reports the expired message in its own batch.
    let batch_future = producer.send_batch([
        create_numbered_message(0),
        create_expiring(),
        create_numbered_message(1),
    ]);
    let restore_broker_after_expiry = async {
        tokio::time::sleep(SETTLE_DELAY).await;
        fixture.broker.set_down(false);
    };
    let (result, ()) = tokio::join!(batch_future, restore_broker_after_expiry);
    let error = result.unwrap_err().to_string();
    assert!(error.contains("message 1 of the batch") && error.contains("expired"), "{error}");

    // Only the first `flush` reports the enqueued message, whose receipt was dropped.
    let error = producer.flush(WAIT_TIMEOUT).await.unwrap_err().to_string();
    assert!(error.contains("1 of the messages for q were not sent"), "{error}");
    producer.flush(WAIT_TIMEOUT).await.unwrap();
    assert_received_in_order(&lina, "q", 0..2).await;

    // Without a `flush`, `shutdown` reports the message.
    producer.enqueue(create_numbered_message(0).with_ttl(Duration::ZERO)).await.unwrap();
    let backlogs = lina.shutdown(WAIT_TIMEOUT).await;
    let error = backlogs[0].last_error.as_ref().unwrap();
    assert!(error.to_string().contains("expired"), "{backlogs:?}");
}
