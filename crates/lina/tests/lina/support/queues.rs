//! Sending to, receiving from and inspecting queues.

use std::collections::HashMap;
use std::ops::Range;

use lina::admin::{DeadLetter, Decision, SpoolStatus};
use lina::transport::Transport;
use lina::{Lina, Message};

use super::{WAIT_TIMEOUT, parse_number, with_timeout};

/// Returns a random queue name, so that tests can share a server.
pub fn generate_queue_name() -> String {
    format!("q{:x}", rand::random::<u64>())
}

/// Sends `messages`, and waits until the broker has confirmed all of them.
pub async fn send_messages(lina: &Lina, queue: &str, messages: impl IntoIterator<Item = Message>) {
    let producer = lina.producer(queue).await.unwrap();
    producer.send_batch(messages).await.unwrap();
    producer.flush(WAIT_TIMEOUT).await.unwrap();
}

/// Sends `messages`, and returns without waiting for the spool to forward them.
pub async fn send_without_flush(
    lina: &Lina,
    queue: &str,
    messages: impl IntoIterator<Item = Message>,
) {
    let producer = lina.producer(queue).await.unwrap();
    producer.send_batch(messages).await.unwrap();
}

/// Waits until the spool of `queue` has no message left to forward.
pub async fn flush_spool(lina: &Lina, queue: &str) {
    let producer = lina.producer(queue).await.unwrap();
    producer.flush(WAIT_TIMEOUT).await.unwrap();
}

/// Publishes `messages` unchanged. A producer would assign ids and park expired messages.
pub async fn publish_without_producer(
    transport: &dyn Transport,
    queue: &str,
    messages: Vec<Message>,
) {
    let mut publisher = transport.publisher().await.unwrap();
    let confirms = publisher.publish(&queue.parse().unwrap(), messages).await.unwrap();
    confirms.await.unwrap();
}

/// Receives and acks messages, up to and including the first for which `is_last` returns true.
pub async fn receive_until(
    lina: &Lina,
    queue: &str,
    mut is_last: impl FnMut(&Message) -> bool,
) -> Vec<Message> {
    let mut deliveries = lina.consumer(queue).stream().unwrap();
    let mut messages = Vec::new();
    loop {
        let delivery = with_timeout(deliveries.receive()).await.unwrap().unwrap();
        messages.push(delivery.clone());
        delivery.ack();
        if messages.last().is_some_and(&mut is_last) {
            deliveries.close().await.unwrap();
            return messages;
        }
    }
}

/// Receives and acks `count` messages. `count` must be at least 1.
pub async fn receive_exactly(lina: &Lina, queue: &str, count: usize) -> Vec<Message> {
    let mut received_count = 0;
    let is_last = |_: &Message| {
        received_count += 1;
        received_count == count
    };
    receive_until(lina, queue, is_last).await
}

/// Consumes `queue`, and asserts that it delivers the numbers in `expected`, in order.
///
/// A duplicate is allowed if it has the same id as the first copy.
pub async fn assert_received_in_order(lina: &Lina, queue: &str, expected: Range<u64>) {
    let messages =
        receive_until(lina, queue, |message| parse_number(message) + 1 == expected.end).await;
    let mut ids_by_number = HashMap::new();
    for message in &messages {
        let received_number = parse_number(message);
        let next_number = expected.start + ids_by_number.len() as u64;
        assert!(
            (expected.start..=next_number).contains(&received_number),
            "expected message {next_number} or a duplicate, received message {received_number}"
        );
        let first_id = *ids_by_number.entry(received_number).or_insert(message.id());
        assert_eq!(first_id, message.id(), "duplicate of message {received_number} has a new id");
    }
}

/// Returns the dead letters and parked messages of `queue`, without removing them.
pub async fn list_dead_letters(lina: &Lina, queue: &str) -> Vec<DeadLetter> {
    let mut letters = Vec::new();
    let collect_letter = |letter: &DeadLetter| {
        letters.push(letter.clone());
        Decision::Keep
    };
    lina.dead_letters(queue, collect_letter).await.unwrap();
    letters
}

/// Returns the message number and the attempt count of each dead letter.
pub fn collect_attempt_counts(letters: &[DeadLetter]) -> Vec<(u64, u32)> {
    letters.iter().map(|letter| (parse_number(&letter.message), letter.attempts)).collect()
}

/// Returns the number of messages in `queue` that are ready for delivery, or 0 if it is missing.
pub async fn get_ready_count(lina: &Lina, queue: &str) -> u64 {
    lina.inspect(queue).await.unwrap().map_or(0, |info| info.ready)
}

/// Returns the status of the first spool, after asserting that its counters are consistent.
pub fn get_spool_status(lina: &Lina) -> SpoolStatus {
    let spool_status = lina.spools().unwrap()[0].status().unwrap();
    let SpoolStatus { accepted, waiting, forwarded, parked, damaged, dropped, removed, .. } =
        spool_status;
    assert_eq!(accepted, waiting + forwarded + parked + damaged + dropped + removed);
    spool_status
}
