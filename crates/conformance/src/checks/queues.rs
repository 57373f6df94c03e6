//! Checks of optional queue features: peeking, reply queues and delivery orders.

use std::ops::ControlFlow;

use lina::transport::{Destination, Source};
use lina::{ErrorKind, Message, Order};

use crate::fixture::{
    Fixture, assert_unsupported, consume_numbers_until, generate_queue_name, send_messages,
};
use crate::messages::{create_message, parse_number, receive_deliveries, receive_numbers};
use crate::wait::wait_until;

/// Peeking yields messages from the head of the queue, and changes neither their count nor their
/// order, even if it stops early. Uses the capability `peek`.
pub async fn peek_leaves_queue_unchanged(fixture: Fixture) {
    fixture.populate_queue(1200).await;
    for (limit, break_after) in [(1000, 700), (3, 3), (1000, 3), (5000, usize::MAX), (10, 10)] {
        let mut peeked = Vec::new();
        let visit = |message: &Message| {
            peeked.push(parse_number(message));
            if peeked.len() < break_after {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        };
        let result = fixture.lina.peek(fixture.queue_name(), limit, visit).await;
        if !fixture.capabilities().peek {
            assert_unsupported("peek", result);
            return;
        }
        result.unwrap();

        // A broker may expose only the first page of a queue, and then counts only that page.
        let visible_count = fixture.get_ready_count(fixture.queue_name()).await as usize;
        let expected_counts = break_after.min(visible_count)..=break_after;
        assert!(
            expected_counts.contains(&peeked.len()),
            "peeked {} messages, expected {expected_counts:?}",
            peeked.len()
        );
        assert_eq!(peeked, Vec::from_iter(0..peeked.len() as u64));
        fixture.wait_for_ready_count(1200).await;
    }

    let mut subscription = fixture.subscribe(Source::Shared, 1200).await;
    assert_eq!(receive_numbers(&mut subscription, 1200).await, Vec::from_iter(0..1200));
}

/// A reply queue receives the replies for its address, and is deleted when its subscription closes.
/// Publishing to an unknown or deleted reply address succeeds. Uses the capability `replies`.
pub async fn reply_queue_is_deleted_with_its_subscription(fixture: Fixture) {
    let result = fixture.transport.subscribe(&Source::Replies, 1).await;
    if !fixture.capabilities().replies {
        assert!(result.is_err(), "the transport does not declare the capability `replies`");
        return;
    }

    let mut subscription = result.unwrap();
    let address = subscription.reply_address().unwrap().to_owned();
    let create_reply = |address: &str, number| create_message(number).with_reply_to(address);
    let replies = [create_reply("nobody", 9), create_reply(&address, 0), create_reply(&address, 1)];
    fixture.publish(&Destination::Replies, replies).await;
    let deliveries = receive_deliveries(&mut subscription, 1).await;
    assert_eq!(deliveries[0].message.body(), create_message(0).body());

    subscription.close().await.unwrap();
    // A STOMP reply address is a full destination name, which `inspect` does not accept.
    if let Ok(queue) = address.parse::<Destination>()
        && queue.has_portable_name()
    {
        wait_until("the reply queue is deleted", async || {
            matches!(fixture.transport.inspect(&queue).await, Ok(None))
        })
        .await;
    }
    fixture.publish(&Destination::Replies, [create_reply(&address, 2)]).await;
}

/// A queue that is declared with [`Order::Lifo`] or [`Order::Priority`] delivers in that order, and
/// cannot be redeclared with [`Order::Fifo`]. Uses the capabilities `lifo` and `priority`.
pub async fn delivery_order_is_applied_or_refused(fixture: Fixture) {
    let capabilities = fixture.capabilities();
    for (order, capability, is_supported, expected) in [
        (Order::Lifo, "lifo", capabilities.lifo, [3, 2, 1, 0]),
        (Order::Priority, "priority", capabilities.priority, [1, 3, 2, 0]),
    ] {
        let queue = generate_queue_name();
        let result = fixture.lina.declare(&queue, Some(order)).await;
        if !is_supported {
            assert_unsupported(capability, result);
            continue;
        }
        result.unwrap();

        let messages = (0..)
            .zip([0, 255, 4, 255])
            .map(|(number, priority)| create_message(number).with_priority(priority));
        send_messages(&fixture.lina, &queue, messages).await;
        assert_eq!(consume_numbers_until(&fixture.lina, &queue, 0).await, expected);

        let error = fixture.lina.declare(&queue, Some(Order::Fifo)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Refused);
    }
}
