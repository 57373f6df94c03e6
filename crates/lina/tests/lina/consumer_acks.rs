//! When a consumer sends acks, and manual acks on a stream.

use std::time::Duration;

use futures_util::StreamExt;
use lina::{Failure, Lina, Message};

use crate::support::*;

/// Waits until queue `q` has `expected_count` messages that are ready or unacked.
async fn wait_for_remaining_count(lina: &Lina, expected_count: u64) {
    wait_until(&format!("{expected_count} messages remain in the queue"), async || {
        let info = lina.inspect("q").await.unwrap();
        info.is_some_and(|info| info.ready + info.held.unwrap() == expected_count)
    })
    .await;
}

#[tokio::test]
async fn acks_of_later_messages_exclude_unfinished_message() {
    let harness = create_harness_with((0..500).map(create_numbered_message)).await;
    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |message: Message| {
        if parse_number(&message) == 3 {
            std::future::pending::<()>().await;
        }
        handler_log.push(());
        Ok(())
    };
    let consumer = harness.lina().consumer("q").concurrency(4).prefetch(20).grace(SETTLE_DELAY);
    consumer.until(log.wait_for_len(499)).run(handler).await.unwrap();

    assert_eq!(get_ready_count(harness.lina(), "q").await, 1);
    assert_received_in_order(harness.lina(), "q", 3..4).await;
}

#[tokio::test]
async fn acks_are_sent_when_count_is_reached() {
    let harness = create_harness_with((0..6).map(create_numbered_message)).await;
    let mut deliveries =
        harness.lina().consumer("q").ack_every(4, WAIT_TIMEOUT * 10).stream().unwrap();
    for _ in 0..4 {
        deliveries.receive().await.unwrap().unwrap().ack();
    }
    wait_for_remaining_count(harness.lina(), 2).await;

    // Two more acks do not reach the count, so they must not be sent.
    for _ in 0..2 {
        deliveries.receive().await.unwrap().unwrap().ack();
    }
    tokio::time::sleep(SETTLE_DELAY).await;
    wait_for_remaining_count(harness.lina(), 2).await;
}

#[tokio::test]
async fn acks_are_sent_when_interval_elapses() {
    let harness = create_harness_with((0..6).map(create_numbered_message)).await;
    let mut deliveries =
        harness.lina().consumer("q").ack_every(100, SETTLE_DELAY).stream().unwrap();
    for _ in 0..6 {
        deliveries.receive().await.unwrap().unwrap().ack();
    }
    wait_for_remaining_count(harness.lina(), 0).await;
}

#[tokio::test]
async fn stream_retries_dropped_delivery_and_dead_letters_failed_delivery() {
    let messages = [
        create_numbered_message(0),
        create_numbered_message(1).with_ttl(Duration::from_secs(3600)),
        create_numbered_message(2),
    ];
    let harness = create_harness_with(messages).await;
    let mut deliveries = harness.consumer("q").stream().unwrap();
    let mut received_numbers = Vec::new();
    while let Some(delivery) = deliveries.next().await {
        let delivery = delivery.unwrap();
        received_numbers.push(parse_number(&delivery));
        if received_numbers == [0] {
            drop(delivery);
        } else if parse_number(&delivery) == 1 {
            delivery.fail(Failure::permanent("rejected"));
        } else {
            delivery.ack();
        }
    }

    assert_eq!(received_numbers, [0, 0, 1, 2]);
    assert_eq!(harness.dead_letters("q").len(), 1);
    assert_eq!(get_ready_count(harness.lina(), "q").await, 0);
}

#[tokio::test]
async fn stream_allows_many_unacked_deliveries() {
    let harness = create_harness_with((0..100).map(create_numbered_message)).await;
    let mut deliveries = harness.consumer("q").stream().unwrap();
    let unacked: Vec<_> = with_timeout(deliveries.by_ref().take(100).collect()).await;
    for delivery in unacked {
        delivery.unwrap().ack();
    }
    deliveries.close().await.unwrap();
    assert_eq!(get_ready_count(harness.lina(), "q").await, 0);
}
