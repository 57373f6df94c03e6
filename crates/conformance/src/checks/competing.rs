//! Checks of two subscriptions on one queue: prefetch, exclusivity and key affinity.

use lina::transport::{Ack, FlowControl, Source};

use crate::fixture::Fixture;
use crate::messages::{
    assert_no_delivery, create_message, parse_numbers, receive_deliveries, receive_numbers,
};
use crate::wait::QUIET_PERIOD;

/// A subscription receives at most `prefetch` unacknowledged messages, and a second subscription
/// receives the remaining messages. The declared [`FlowControl`] can relax either rule.
pub async fn prefetch_limits_each_competing_subscription(fixture: Fixture) {
    fixture.populate_queue(10).await;
    let mut first = fixture.subscribe(Source::Shared, 4).await;
    assert_eq!(receive_numbers(&mut first, 4).await, [0, 1, 2, 3]);

    if fixture.capabilities().flow_control == FlowControl::Bytes {
        assert_eq!(receive_numbers(&mut first, 6).await, Vec::from_iter(4..10));
        return;
    }
    assert_no_delivery(&mut first).await;

    let mut second = fixture.subscribe(Source::Shared, 10).await;
    if fixture.capabilities().partitioned {
        // The only partition is assigned to the first subscription.
        assert_no_delivery(&mut second).await;
        return;
    }
    assert_eq!(receive_numbers(&mut second, 6).await, Vec::from_iter(4..10));

    let info = fixture.transport.inspect(&fixture.queue).await.unwrap().unwrap();
    if let Some(consumer_count) = info.consumers {
        assert_eq!(consumer_count, 2);
    }
}

/// A second exclusive subscription receives nothing until the first is dropped, and then receives
/// every unacknowledged message in order. Uses the capability `exclusive`.
pub async fn exclusive_standby_takes_over_in_order(fixture: Fixture) {
    if !fixture.capabilities().exclusive {
        fixture.assert_exclusive_is_refused();
        return;
    }

    fixture.populate_queue(10).await;
    let mut active = fixture.subscribe(Source::Exclusive, 3).await;
    receive_deliveries(&mut active, 3).await;
    let mut standby = fixture.subscribe(Source::Exclusive, 10).await;
    assert_no_delivery(&mut standby).await;

    drop(active);
    assert_eq!(receive_numbers(&mut standby, 10).await, Vec::from_iter(0..10));
}

/// While a subscription has an unacknowledged message, no other subscription receives a message
/// with the same key. Without the capability `key_affinity`, the check only requires that a second
/// subscription receives the next message with another key.
pub async fn key_affinity_keeps_key_on_one_subscription(fixture: Fixture) {
    fixture.transport.declare(&fixture.queue, None).await.unwrap();
    let messages = (0..6)
        .map(|number| create_message(number).with_key(if number % 2 == 0 { "a" } else { "b" }));
    fixture.publish(&fixture.queue, messages).await;

    let mut first = fixture.subscribe(Source::Shared, 1).await;
    let unacked = receive_deliveries(&mut first, 1).await;
    let mut second = fixture.subscribe(Source::Shared, 10).await;
    let capabilities = fixture.capabilities();
    if capabilities.flow_control == FlowControl::Bytes || capabilities.partitioned {
        // Every message is assigned to the first subscription.
        assert_no_delivery(&mut second).await;
        return;
    }
    assert_eq!(receive_numbers(&mut second, 1).await, [1]);
    if !capabilities.key_affinity {
        return;
    }

    first.ack(&[Ack::One(unacked[0].tag)]).await.unwrap();
    assert_eq!(receive_numbers(&mut first, 1).await, [2]);

    // Message 4 must wait for `first`, and a broker may block all later messages behind it.
    let mut before_close = Vec::new();
    while let Ok(batch) = tokio::time::timeout(QUIET_PERIOD, second.receive(10)).await {
        before_close.extend(parse_numbers(&batch.unwrap()));
    }
    assert!([3, 5].starts_with(&before_close), "expected a prefix of [3, 5]: {before_close:?}");

    first.close().await.unwrap();
    let mut after_close = receive_numbers(&mut second, 4 - before_close.len()).await;
    after_close.retain(|number| number % 2 == 0);
    assert_eq!(after_close, [2, 4]);
}
