//! Queues under `lossy.`, whose wildcard address settings drop and expire messages.

use super::*;

on_brokers!(artemis: Artemis, hornetq: HornetQ => [
    created_queues_inherit_no_lossy_setting,
    inherited_lossy_settings_are_overridden_on_queue_of_first_release,
]);

const MESSAGE_COUNT: u64 = 1500;

async fn assert_lossless(lina: &Lina, destination: &str, queue: &str) {
    let messages = (0..MESSAGE_COUNT)
        .map(|index| create_padded_message(index, 100).with_header("color", "red"));
    send_messages(lina, destination, messages).await;
    assert_eq!(get_ready_count(lina, queue).await, MESSAGE_COUNT, "{queue}");

    // With the inherited settings, closing the first consumer would purge the queue, and its ack
    // would not remove the message.
    let mut received = consume_messages(lina, queue, 1).await;
    received.extend(consume_messages(lina, queue, MESSAGE_COUNT as usize - 1).await);
    let mut numbers: Vec<_> = received.iter().map(parse_number).collect();
    // HornetQ can reorder the messages that arrive as paging starts.
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq(0..MESSAGE_COUNT), "{queue}");
    wait_until("the queue is empty", async || get_ready_count(lina, queue).await == 0).await;
}

async fn created_queues_inherit_no_lossy_setting(kind: Kind) {
    let (_directory, lina) = open_shared_broker(kind).await;
    let name = generate_queue_name();
    let queue = format!("lossy.{name}");
    let dead_letter_queue = format!("{queue}.dead");
    let topic = format!("topic:lossy.{name}-topic");
    let subscription = format!("{topic}/a");
    lina.declare(&queue, None).await.unwrap();
    lina.declare(&subscription, None).await.unwrap();
    tokio::join!(
        assert_lossless(&lina, &queue, &queue),
        assert_lossless(&lina, &dead_letter_queue, &dead_letter_queue),
        assert_lossless(&lina, &topic, &subscription),
    );
}

async fn inherited_lossy_settings_are_overridden_on_queue_of_first_release(kind: Kind) {
    let (_directory, lina) = open_shared_broker(kind).await;
    assert_lossless(&lina, "lossy.released", "lossy.released").await;
}
