//! Checks that Lina's consumers keep the queue's order when they stop or pause.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use lina::{Failure, Message};
use tokio::time::Instant;

use crate::fixture::{Fixture, consume_until};
use crate::messages::{HandlerLog, parse_number};
use crate::wait::{TIMEOUT, wait_until, with_timeout};

/// Ten consumers in sequence each handle 100 messages. The messages that each consumer has
/// prefetched are redelivered in order, and no message is handled twice.
pub async fn successive_consumers_keep_order_without_duplicates(fixture: Fixture) {
    fixture.populate_queue(3000).await;
    for round in 0..10 {
        let is_last = |message: &Message| parse_number(message) % 100 == 99;
        let messages = consume_until(&fixture.lina, fixture.queue_name(), is_last).await;
        let numbers: Vec<_> = messages.iter().map(parse_number).collect();
        assert_eq!(numbers, Vec::from_iter(round * 100..(round + 1) * 100), "round {round}");
    }
}

/// A consumer with a [`limit`](lina::Consumer::limit) handles exactly that many messages, and the
/// next consumer continues in order.
pub async fn consumer_stops_at_limit_and_keeps_order(fixture: Fixture) {
    fixture.populate_queue(1000).await;
    // This consumer's prefetched messages return to the queue, so later consumers get redeliveries.
    consume_until(&fixture.lina, fixture.queue_name(), |_| true).await;

    let log = HandlerLog::default();
    let handler_log = log.clone();
    let handler = async move |message: Message| {
        handler_log.record(&message);
        Ok(())
    };
    for limit in [400, 1, 30, 7, 561] {
        let consumer =
            fixture.lina.consumer(fixture.queue_name()).limit(limit).ack_every(1000, TIMEOUT);
        with_timeout(consumer.run(handler.clone())).await.unwrap();
    }
    assert_eq!(log.numbers(), Vec::from_iter(1..1000));
}

/// A consumer that is paused for longer than [`release_after`](lina::Consumer::release_after)
/// returns its messages to the queue, and handles them in order when it resumes.
pub async fn paused_consumer_releases_messages_in_order(fixture: Fixture) {
    const RELEASE_AFTER: Duration = Duration::from_millis(2100);
    const RELEASE_MARGIN: Duration = Duration::from_millis(1500);

    fixture.populate_queue(200).await;
    let log = HandlerLog::default();
    let is_available = Arc::new(AtomicBool::new(false));
    let handler = {
        let log = log.clone();
        let is_available = is_available.clone();
        async move |message: Message| {
            if !is_available.load(Ordering::SeqCst) {
                return Err(Failure::unavailable("the database is down"));
            }
            log.record(&message);
            Ok(())
        }
    };

    let start_time = Instant::now();
    let get_consumer_count =
        async || fixture.transport.inspect(&fixture.queue).await.unwrap().unwrap().consumers;
    let end_outage_after_release = async {
        let mut reports_consumer_count = true;
        for expected in [1, 0] {
            wait_until(&format!("the consumer count is {expected}"), async || {
                let consumer_count = get_consumer_count().await;
                reports_consumer_count &= consumer_count.is_some();
                consumer_count.is_none_or(|count| count == expected)
            })
            .await;
        }
        if !reports_consumer_count {
            tokio::time::sleep_until(start_time + RELEASE_AFTER + RELEASE_MARGIN).await;
        }
        fixture.wait_for_ready_count(200).await;
        is_available.store(true, Ordering::SeqCst);
    };

    let consumer = fixture.lina.consumer(fixture.queue_name());
    let consumer = consumer.attempts(1).release_after(RELEASE_AFTER).limit(200);
    let (result, ()) = tokio::join!(consumer.run(handler), end_outage_after_release);
    result.unwrap();
    assert_eq!(log.numbers(), Vec::from_iter(0..200));
    fixture.wait_for_ready_count(0).await;
}
