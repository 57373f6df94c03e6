//! Sending through the spool: ordering, receipts, restarts and message size limits.

use std::time::{Duration, UNIX_EPOCH};

use futures_util::FutureExt;
use lina::{Durability, ErrorKind, Lina, Message};

use crate::support::*;

const ALL_DURABILITIES: [Durability; 3] =
    [Durability::Disk, Durability::Process, Durability::Broker];

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_senders_preserve_per_sender_order() {
    for durability in ALL_DURABILITIES {
        let fixture = Fixture::new();
        let lina = fixture.create_builder().durability(durability).open().await.unwrap();
        let mut senders = tokio::task::JoinSet::new();
        for sender_index in 0..32 {
            let producer = lina.producer("q").await.unwrap();
            senders.spawn(async move {
                for offset in 0..100 {
                    producer
                        .send(create_padded_message(sender_index * 100 + offset, 500))
                        .await
                        .unwrap();
                }
            });
        }
        senders.join_all().await;

        // The stable sort groups the numbers by sender.
        let mut numbers = parse_message_numbers(&receive_exactly(&lina, "q", 3200).await);
        numbers.sort_by_key(|number| number / 100);
        assert!(numbers.into_iter().eq(0..3200), "{durability:?}");
    }
}

#[tokio::test]
async fn receipt_is_durable_but_not_forwarded_during_outage() {
    let fixture = Fixture::with_broker_down();
    let producer = fixture.open_lina().await.producer("q").await.unwrap();
    let receipt = producer.enqueue(create_numbered_message(0)).await.unwrap();
    receipt.durable().await.unwrap();
    assert!(tokio::time::timeout(SETTLE_DELAY, receipt.forwarded()).await.is_err());

    fixture.broker.set_down(false);
    with_timeout(receipt.forwarded()).await.unwrap();
}

#[tokio::test]
async fn backlog_is_reported_at_shutdown_and_forwarded_first_after_restart() {
    let fixture = Fixture::with_broker_down();
    for (numbers, durability) in [(0..10, Durability::Disk), (10..20, Durability::Process)] {
        let lina = fixture.create_builder().durability(durability).open().await.unwrap();
        let producer = lina.producer("q").await.unwrap();
        producer.send_batch(numbers.clone().map(create_numbered_message)).await.unwrap();
        wait_until("last_error is set", async || get_spool_status(&lina).last_error.is_some())
            .await;
        let error = producer.flush(SETTLE_DELAY).await.unwrap_err();
        assert!(error.to_string().contains("the broker is down"), "{error}");

        assert_eq!(lina.shutdown(Duration::ZERO).await[0].waiting, numbers.end);
        assert_eq!(
            producer.send(create_numbered_message(99)).await.unwrap_err().kind(),
            ErrorKind::Closed
        );
    }

    fixture.broker.set_down(false);
    let lina = fixture.open_lina().await;
    send_messages(&lina, "q", (20..30).map(create_numbered_message)).await;
    assert_received_in_order(&lina, "q", 0..30).await;
    assert_eq!(get_spool_status(&lina).forwarded, 30);
    assert_eq!(get_spool_status(&lina).last_error, None);
}

#[tokio::test]
async fn running_producer_forwards_orphaned_slot() {
    let fixture = Fixture::with_broker_down();
    let running_lina = fixture.open_lina().await;
    let dropped_lina = fixture.open_lina().await;
    let _producer = running_lina.producer("q").await.unwrap();
    send_without_flush(&dropped_lina, "q", (0..100).map(create_numbered_message)).await;
    drop(dropped_lina);

    fixture.broker.set_down(false);
    assert_received_in_order(&running_lina, "q", 0..100).await;
}

#[tokio::test]
async fn spool_stays_bound_to_its_target_until_moved() {
    let fixture = Fixture::with_broker_down();
    fixture
        .open_lina()
        .await
        .producer("q")
        .await
        .unwrap()
        .send(create_numbered_message(0))
        .await
        .unwrap();
    let embedded_lina = Lina::builder().data(&fixture.directory).open().await.unwrap();
    send_messages(&embedded_lina, "q", [create_numbered_message(7)]).await;
    assert_received_in_order(&embedded_lina, "q", 7..8).await;

    let spools = embedded_lina.spools().unwrap();
    spools.iter().find(|spool| spool.target() == "test").unwrap().move_to("embedded").unwrap();
    assert_received_in_order(&embedded_lina, "q", 0..1).await;
    assert_eq!(embedded_lina.spools().unwrap().len(), 1);
    assert_eq!(get_spool_status(&embedded_lina).accepted, 2);
}

#[tokio::test]
async fn order_and_retention_ignore_wall_clock() {
    const YEAR: Duration = Duration::from_hours(365 * 24);
    let fixture = Fixture::with_broker_down();
    let lina = fixture.open_lina().await;
    let create_message = |(number, years_since_epoch)| {
        let created_at = UNIX_EPOCH + Duration::from_secs(1) + YEAR * years_since_epoch;
        create_numbered_message(number).with_created(created_at)
    };
    send_without_flush(&lina, "q", (0..).zip([0, 0, 200, 57, 0]).map(create_message)).await;
    assert!(get_spool_status(&lina).oldest_age.unwrap() > YEAR * 50);

    fixture.broker.set_down(false);
    assert_received_in_order(&lina, "q", 0..5).await;
}

#[tokio::test]
async fn invalid_message_rejects_whole_batch_and_largest_body_is_accepted() {
    let (_directory, lina) = open_embedded().await;
    let producer = lina.producer("q").await.unwrap();
    let invalid_messages = [
        Message::new(vec![0; Message::MAX_BODY_BYTES + 1]),
        create_numbered_message(0).with_key("k".repeat(1 << 20)),
        create_numbered_message(0).with_id(""),
    ];
    for message in invalid_messages {
        let error = producer.send_batch([create_numbered_message(0), message]).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
    }

    let largest_message = Message::new(vec![7; Message::MAX_BODY_BYTES]);
    producer.send(largest_message.clone()).await.unwrap();
    // `assert_eq!` would print both bodies on failure.
    assert!(receive_exactly(&lina, "q", 1).await[0].body() == largest_message.body());
}

#[tokio::test]
async fn cancelled_send_does_not_block_later_sends() {
    let fixture = Fixture::new();
    let lina = fixture.open_lina().await;
    let producer = lina.producer("q").await.unwrap();
    for number in 0..300 {
        if number % 10 == 9 {
            // Polls the future once, then drops it.
            producer.send(create_numbered_message(number)).now_or_never();
            producer.flush(WAIT_TIMEOUT).await.unwrap();
        } else {
            with_timeout(producer.send(create_numbered_message(number))).await.unwrap();
        }
    }
    assert!(get_spool_status(&lina).forwarded >= 270);
}

#[test]
fn blocking_producer_sends_from_threads_without_runtime() {
    for durability in ALL_DURABILITIES {
        let fixture = Fixture::new();
        let builder = fixture.create_builder().durability(durability);
        let lina = lina::blocking::Lina::open(builder).unwrap();
        let producer = lina.producer("q").unwrap();
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for number in 0..200 {
                        producer.send(create_padded_message(number, 2000)).unwrap();
                    }
                });
            }
        });

        producer.enqueue(create_numbered_message(0)).unwrap().forwarded().unwrap();
        assert_eq!(producer.backlog().forwarded, 801);
        assert!(lina.shutdown(WAIT_TIMEOUT).is_empty());
    }
}
