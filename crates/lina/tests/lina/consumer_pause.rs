//! `Failure::unavailable` for one message, while other messages can still be handled.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use lina::{Failure, Message};

use crate::support::*;

/// Fails message 0 as unavailable until all messages with other keys are handled, then asserts
/// that every message is handled in key order.
async fn assert_only_key_0_is_blocked(messages: Vec<Message>, batch_size: usize) {
    let blocked_count = messages.iter().filter(|message| message.key() == Some("0")).count();
    let total_count = messages.len();
    let harness = create_harness_with(messages).await;
    let is_available = Arc::new(AtomicBool::new(false));
    let (log, handler_log) = EventLog::new_pair();
    let handler = {
        let is_available = is_available.clone();
        async move |batch: Vec<Message>| {
            let has_message_0 = batch.iter().any(|message| parse_number(message) == 0);
            if has_message_0 && !is_available.load(Ordering::SeqCst) {
                return Err(Failure::unavailable("the tenant's server is down"));
            }
            for message in batch {
                handler_log.push((message.key().unwrap().to_owned(), parse_number(&message)));
            }
            Ok(())
        }
    };
    let restore_dependency = async {
        let unblocked_count = total_count - blocked_count;
        wait_until("the other keys are handled", async || log.len() == unblocked_count).await;
        is_available.store(true, Ordering::SeqCst);
    };
    let consumer = harness.lina().consumer("q").concurrency(4).attempts(1);
    let consumer = consumer.until(log.clone().wait_for_len(total_count));
    let (result, ()) = tokio::join!(consumer.run_batches(batch_size, handler), restore_dependency);
    result.unwrap();

    let mut handled = log.entries();
    assert_eq!(handled.len(), total_count);
    handled.sort_by_key(|(key, _)| key.clone());
    assert!(handled.is_sorted(), "{handled:?}");
    assert!(harness.dead_letters("q").is_empty());
}

#[tokio::test]
async fn unavailable_message_blocks_only_its_key() {
    assert_only_key_0_is_blocked(create_messages_with_keys(200, 10).collect(), 1).await;
}

#[tokio::test]
async fn unavailable_message_blocks_only_its_key_in_batches() {
    assert_only_key_0_is_blocked(create_messages_with_keys(200, 10).collect(), 32).await;
}

#[tokio::test]
async fn paused_consumer_handles_other_key_behind_backlog() {
    let get_key = |number: u64| if number < 100 { "0" } else { "1" };
    let messages = (0..110).map(|number| create_numbered_message(number).with_key(get_key(number)));
    assert_only_key_0_is_blocked(messages.collect(), 1).await;
}

#[tokio::test]
async fn paused_consumer_handles_message_sent_after_release() {
    const UNAVAILABLE_COUNT: u64 = 4;
    let harness = create_harness_with((0..UNAVAILABLE_COUNT).map(create_numbered_message)).await;
    let (log, handler_log) = EventLog::new_pair();
    let (probe_log, handler_probe_log) = EventLog::new_pair();
    let handler = async move |message: Message| {
        if parse_number(&message) < UNAVAILABLE_COUNT {
            handler_probe_log.push(());
            return Err(Failure::unavailable("the tenant's server is down"));
        }
        handler_log.push(parse_number(&message));
        Ok(())
    };
    let send_after_release = async {
        probe_log.wait_for_len(1).await;
        let is_released = async || get_ready_count(harness.lina(), "q").await == UNAVAILABLE_COUNT;
        wait_until("the messages are released", is_released).await;
        harness.send("q", create_numbered_message(UNAVAILABLE_COUNT)).await.unwrap();
    };
    let consumer = harness.lina().consumer("q").concurrency(4).release_after(SETTLE_DELAY);
    let consumer_future = consumer.until(log.clone().wait_for_len(1)).run(handler);
    let (result, ()) = tokio::join!(consumer_future, send_after_release);
    result.unwrap();

    assert_eq!(log.entries(), [UNAVAILABLE_COUNT]);
}
