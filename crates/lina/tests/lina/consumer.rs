//! Consumer concurrency, ordering, middleware and batches.

use std::collections::HashMap;
use std::sync::Arc;

use lina::{Failure, Message, Next};
use tokio::sync::Barrier;
use tokio::time::sleep;

use crate::support::*;

/// The start or the end of a handler call, with the message number.
#[derive(Clone, Copy, Debug, PartialEq)]
enum HandlerEvent {
    Started(u64),
    Ended(u64),
}

/// Asserts that messages with the same `number % group_count` ran in order and without overlap.
/// A message may run again immediately, which is a retry.
fn assert_sequential_within_groups(events: &[HandlerEvent], group_count: u64) {
    let mut last_event_by_group = HashMap::new();
    for &event in events {
        let (HandlerEvent::Started(number) | HandlerEvent::Ended(number)) = event;
        let previous_event = last_event_by_group.insert(number % group_count, event);
        let is_valid = match (previous_event, event) {
            (None, HandlerEvent::Started(_)) => true,
            (Some(HandlerEvent::Started(previous)), HandlerEvent::Ended(_)) => number == previous,
            (Some(HandlerEvent::Ended(previous)), HandlerEvent::Started(_)) => {
                number == previous || number == previous + group_count
            }
            _ => false,
        };
        assert!(is_valid, "unexpected {event:?} after {previous_event:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn consumer_handles_each_key_sequentially_including_retries() {
    // With a concurrency of 1, all messages form one ordered group.
    for (concurrency, key_count, group_count) in [(64, 20, 20), (1, 20, 1), (1000, 1, 1)] {
        let harness = create_harness_with(create_messages_with_keys(2000, key_count)).await;
        let (log, handler_log) = EventLog::new_pair();
        let handler = async move |message: Message| {
            let message_number = parse_number(&message);
            handler_log.push(HandlerEvent::Started(message_number));
            tokio::task::yield_now().await;
            handler_log.push(HandlerEvent::Ended(message_number));
            if message_number % 50 == 7 && message.attempt() < 3 {
                return Err("transient failure".into());
            }
            Ok(())
        };
        harness.consumer("q").concurrency(concurrency).run(handler).await.unwrap();

        // 40 messages are retried twice, and each call logs two events.
        assert_eq!(log.len(), 2 * (2000 + 2 * 40));
        assert_sequential_within_groups(&log.entries(), group_count);
        assert_eq!(get_ready_count(harness.lina(), "q").await, 0);
    }
}

#[tokio::test]
async fn consumer_runs_1000_handlers_concurrently() {
    let harness = create_harness_with((0..1000).map(create_numbered_message)).await;
    let barrier = Arc::new(Barrier::new(1000));
    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |_| {
        barrier.wait().await;
        handler_log.push(());
        Ok(())
    };
    with_timeout(harness.consumer("q").concurrency(1000).run(handler)).await.unwrap();
    assert_eq!(log.len(), 1000);
}

#[tokio::test]
async fn consumers_share_messages_when_handlers_are_slow() {
    let harness = create_harness_with((0..12).map(create_numbered_message)).await;
    // No handler passes the barrier unless each of the three consumers has a message.
    let barrier = Arc::new(Barrier::new(3));
    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |_| {
        barrier.wait().await;
        sleep(SETTLE_DELAY).await;
        handler_log.push(());
        Ok(())
    };
    let run_consumer =
        || harness.lina().consumer("q").until(log.clone().wait_for_len(12)).run(handler.clone());
    with_timeout(async { tokio::try_join!(run_consumer(), run_consumer(), run_consumer()) })
        .await
        .unwrap();
    assert_eq!(log.len(), 12);
}

/// Middleware that adds the header `name`, and logs before and after it calls `next`.
/// The layer named `inner` acks message 1 without calling `next`.
async fn run_logging_layer(
    name: &str,
    log: EventLog<String>,
    message: Message,
    next: Next,
) -> Result<(), Failure> {
    let message_number = parse_number(&message);
    if name == "inner" && message_number == 1 {
        return Ok(());
    }
    log.push(format!("{message_number} enter {name}"));
    let result = next.run(message.with_header(name, true)).await;
    log.push(format!("{message_number} exit {name}"));
    result
}

#[tokio::test]
async fn middleware_nests_in_order_and_can_skip_handler() {
    for is_batch in [false, true] {
        let harness =
            create_harness_with([create_numbered_message(0), create_numbered_message(1)]).await;
        let (log, handler_log) = EventLog::new_pair();
        let create_layer = |name: &'static str| {
            let layer_log = log.clone();
            async move |message: Message, next: Next| {
                run_logging_layer(name, layer_log, message, next).await
            }
        };
        let consumer =
            harness.consumer("q").wrap(create_layer("outer")).wrap(create_layer("inner"));
        let log_message = move |message: &Message| {
            let header_count = message.headers().count();
            handler_log.push(format!("{} with {header_count} headers", parse_number(message)));
        };

        if is_batch {
            let handler = async move |batch: Vec<Message>| {
                batch.iter().for_each(log_message);
                Ok(())
            };
            consumer.run_batches(10, handler).await.unwrap();
        } else {
            let handler = async move |message| {
                log_message(&message);
                Ok(())
            };
            consumer.run(handler).await.unwrap();
        }

        // The stable sort groups the events by message number, which is the first character.
        let mut events = log.entries();
        events.sort_by_key(|event| event.as_bytes()[0]);
        let expected = [
            "0 enter outer",
            "0 enter inner",
            "0 with 2 headers",
            "0 exit inner",
            "0 exit outer",
            "1 enter outer",
            "1 exit outer",
        ];
        assert_eq!(events, expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn failed_batch_is_split_until_failing_message_is_isolated() {
    #[derive(Clone)]
    struct HandledMessage {
        number: u64,
        attempt: u32,
        batch_size: usize,
    }

    for (concurrency, fails_in_middleware) in [(1, false), (4, false), (4, true)] {
        let harness = create_harness_with(create_messages_with_keys(1000, 7)).await;
        let is_invalid = |message: &Message| parse_number(message) % 300 == 299;
        let (log, handler_log) = EventLog::new_pair();
        let handler = async move |batch: Vec<Message>| {
            if batch.iter().any(is_invalid) {
                return Err("invalid message".into());
            }
            for message in &batch {
                handler_log.push(HandledMessage {
                    number: parse_number(message),
                    attempt: message.attempt(),
                    batch_size: batch.len(),
                });
            }
            Ok(())
        };
        let middleware = async move |message: Message, next: Next| {
            if fails_in_middleware && is_invalid(&message) {
                return Err("invalid message".into());
            }
            next.run(message).await
        };
        let consumer = harness.consumer("q").concurrency(concurrency).attempts(2).wrap(middleware);
        consumer.run_batches(50, handler).await.unwrap();

        let mut handled = log.entries();
        assert_eq!(handled.len(), 997);
        assert!(handled.iter().all(|entry| entry.attempt == 1 && entry.batch_size <= 50));
        assert!(handled.iter().any(|entry| entry.batch_size > 25));
        handled.sort_by_key(|entry| entry.number % 7);
        assert!(handled.is_sorted_by_key(|entry| (entry.number % 7, entry.number)));

        let mut attempt_counts = collect_attempt_counts(&harness.dead_letters("q"));
        attempt_counts.sort_unstable();
        assert_eq!(attempt_counts, [(299, 2), (599, 2), (899, 2)]);
    }
}

#[tokio::test]
async fn ordered_consumers_preserve_key_order_when_one_stops() {
    for (concurrency, group_count) in [(1, 1), (8, 40)] {
        let harness = create_harness_with(create_messages_with_keys(2000, 40)).await;
        let (log, handler_log) = EventLog::new_pair();
        let handler = async move |message: Message| {
            handler_log.push(HandlerEvent::Started(parse_number(&message)));
            tokio::task::yield_now().await;
            handler_log.push(HandlerEvent::Ended(parse_number(&message)));
            Ok(())
        };
        let run_consumer = |final_event_count| {
            let consumer = harness.lina().consumer("q").concurrency(concurrency).ordered();
            consumer.until(log.clone().wait_for_len(final_event_count)).run(handler.clone())
        };
        tokio::try_join!(run_consumer(500), run_consumer(4000), run_consumer(4000)).unwrap();
        assert_sequential_within_groups(&log.entries(), group_count);
    }
}
