//! Checks of receiving, acknowledgement and redelivery on one subscription.

use std::time::Instant;

use futures_util::FutureExt;
use lina::transport::{Ack, Source};

use crate::fixture::Fixture;
use crate::messages::{parse_numbers, receive_deliveries, receive_numbers};
use crate::wait::TIMEOUT;

/// Individual and cumulative acks remove exactly their messages. The other messages are redelivered
/// in order after the subscription is closed or dropped.
pub async fn unacked_messages_are_redelivered_in_order(fixture: Fixture) {
    fixture.populate_queue(20).await;
    let mut closed = fixture.subscribe(Source::Shared, 10).await;
    let deliveries = receive_deliveries(&mut closed, 10).await;
    let acks =
        [Ack::One(deliveries[1].tag), Ack::Through(deliveries[4].tag), Ack::One(deliveries[7].tag)];
    closed.ack(&acks).await.unwrap();
    closed.close().await.unwrap();
    fixture.wait_for_ready_count(14).await;

    let expected: Vec<_> = [5, 6].into_iter().chain(8..20).collect();
    let mut dropped = fixture.subscribe(Source::Shared, 20).await;
    assert_eq!(receive_numbers(&mut dropped, 5).await, expected[..5]);
    drop(dropped);
    fixture.wait_for_ready_count(14).await;

    let mut last = fixture.subscribe(Source::Shared, 20).await;
    assert_eq!(receive_numbers(&mut last, 14).await, expected);
}

/// Closing a subscription immediately after 1,999 individual acks loses none of the acks.
pub async fn acks_are_applied_before_close_returns(fixture: Fixture) {
    fixture.populate_queue(2000).await;
    let mut subscription = fixture.subscribe(Source::Shared, 2000).await;
    let deliveries = receive_deliveries(&mut subscription, 2000).await;

    let acks: Vec<_> = deliveries[1..].iter().map(|delivery| Ack::One(delivery.tag)).collect();
    subscription.ack(&acks).await.unwrap();
    subscription.close().await.unwrap();
    fixture.wait_for_ready_count(1).await;
}

/// [`Subscription::receive`](lina::transport::Subscription::receive) is cancel safe: dropping its
/// future after one poll loses no message.
pub async fn cancelled_receive_loses_no_message(fixture: Fixture) {
    fixture.populate_queue(200).await;
    let mut subscription = fixture.subscribe(Source::Shared, 200).await;

    let mut deliveries = Vec::new();
    let deadline = Instant::now() + TIMEOUT;
    while deliveries.len() < 200 && Instant::now() < deadline {
        if let Some(batch) = subscription.receive(3).now_or_never() {
            deliveries.extend(batch.unwrap());
        }
        tokio::task::yield_now().await;
    }
    assert_eq!(parse_numbers(&deliveries), Vec::from_iter(0..200));
}
