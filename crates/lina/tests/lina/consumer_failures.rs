//! Handler failures, retries, dead letters and broker outages in a consumer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use lina::testing::fail_first;
use lina::{ErrorKind, Failure, Message};
use tokio::time::sleep;

use crate::support::*;

#[tokio::test]
async fn dead_letter_has_reason_and_attempt_count_for_each_failure_kind() {
    let harness = create_harness_with((0..6).map(create_numbered_message)).await;
    let handler = async |message: Message| match parse_number(&message) {
        0 => Err(std::io::Error::other("device is busy").into()),
        1 => Err(Failure::permanent("no such book")),
        2 => {
            message.parse_json::<Vec<String>>()?;
            Ok(())
        }
        3 => panic!("index {} is out of range", 9),
        4 => std::future::pending().await,
        _ => Ok(()),
    };
    let consumer = harness.consumer("q").attempts(3).timeout(Duration::from_millis(50));
    consumer.run(handler).await.unwrap();

    let expected = [
        ("device is busy", 3),
        ("no such book", 1),
        ("not the expected JSON", 1),
        ("panicked: index 9", 3),
        ("timed out", 3),
    ];
    let letters = harness.dead_letters("q");
    let sent_messages = harness.sent("q");
    assert_eq!(letters.len(), expected.len());
    for (index, (expected_reason, expected_attempts)) in expected.into_iter().enumerate() {
        let letter = &letters[index];
        assert!(letter.reason.contains(expected_reason), "{letter:?}");
        assert_eq!(letter.attempts, expected_attempts, "{letter:?}");
        assert_eq!(letter.message, sent_messages[index]);
    }
    assert_eq!(get_ready_count(harness.lina(), "q").await, 0);
}

#[tokio::test]
async fn expired_message_is_dead_lettered_without_handler_call() {
    let fixture = Fixture::new();
    let lina = fixture.open_lina().await;
    lina.declare("q", None).await.unwrap();
    let messages =
        vec![create_numbered_message(0).with_ttl(Duration::ZERO), create_numbered_message(1)];
    publish_without_producer(&fixture.broker, "q", messages).await;

    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |batch: Vec<Message>| {
        for message in &batch {
            handler_log.push(parse_number(message));
        }
        Ok(())
    };
    lina.consumer("q").until(log.clone().wait_for_len(1)).run_batches(10, handler).await.unwrap();

    assert_eq!(log.entries(), [1]);
    assert!(list_dead_letters(&lina, "q").await[0].reason.contains("expired"));
}

#[tokio::test]
async fn backoff_blocks_only_its_key_and_frees_concurrency_slot() {
    let harness = create_harness_with(create_messages_with_keys(300, 3)).await;
    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |message: Message| {
        if parse_number(&message) < 2 {
            return Err("transient failure".into());
        }
        handler_log.push(parse_number(&message));
        Ok(())
    };
    let backoff = WAIT_TIMEOUT * 10;
    let consumer = harness.lina().consumer("q").concurrency(2).backoff(backoff, backoff);
    consumer.until(log.clone().wait_for_len(100)).run(handler).await.unwrap();

    assert_eq!(log.entries(), Vec::from_iter((2..300).step_by(3)));
    assert_eq!(get_ready_count(harness.lina(), "q").await, 200);
}

#[tokio::test]
async fn block_key_on_failure_retries_until_success_without_dead_letter() {
    let harness = create_harness_with(create_messages_with_keys(20, 2)).await;
    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |message: Message| {
        // Message 0 fails until its 10th attempt, and until the other key is fully handled.
        if parse_number(&message) == 0 && (message.attempt() < 10 || handler_log.len() < 10) {
            return Err(Failure::permanent("rejected"));
        }
        handler_log.push(parse_number(&message));
        Ok(())
    };
    let consumer = harness.consumer("q").concurrency(2).attempts(2).block_key_on_failure();
    consumer.run(handler).await.unwrap();

    let expected: Vec<u64> = (1..20).step_by(2).chain((0..20).step_by(2)).collect();
    assert_eq!(log.entries(), expected);
    assert!(harness.dead_letters("q").is_empty());
}

#[tokio::test]
async fn paused_consumer_counts_no_attempts_and_releases_prefetched_messages() {
    let harness = create_harness_with(create_messages_with_keys(200, 10)).await;
    let is_dependency_down = Arc::new(AtomicBool::new(true));
    let (log, handler_log) = EventLog::new_pair();
    let (probe_log, handler_probe_log) = EventLog::new_pair();
    let handler = {
        let is_dependency_down = is_dependency_down.clone();
        async move |message: Message| {
            if is_dependency_down.load(Ordering::SeqCst) {
                handler_probe_log.push(());
                return Err(Failure::unavailable("the database is down"));
            }
            handler_log.push((parse_number(&message), message.attempt()));
            Ok(())
        }
    };
    let restore_dependency = async {
        probe_log.clone().wait_for_len(4).await;
        let is_released = async || get_ready_count(harness.lina(), "q").await == 200;
        wait_until("all messages are released", is_released).await;
        let probe_count = probe_log.len();
        assert!(probe_count < 50, "expected fewer than 50 calls while paused, got {probe_count}");
        is_dependency_down.store(false, Ordering::SeqCst);
    };
    let consumer =
        harness.lina().consumer("q").concurrency(8).attempts(1).release_after(SETTLE_DELAY);
    let consumer_future = consumer.until(log.clone().wait_for_len(200)).run(handler);
    let (result, ()) = tokio::join!(consumer_future, restore_dependency);
    result.unwrap();

    let mut handled = log.entries();
    assert_eq!(handled.len(), 200);
    handled.sort_by_key(|(number, _)| number % 10);
    assert!(handled.is_sorted_by_key(|(number, _)| (number % 10, *number)));
    assert!(handled.iter().all(|(_, attempt)| *attempt == 1));
    assert!(harness.dead_letters("q").is_empty());
}

#[tokio::test]
async fn message_is_not_acked_until_dead_letter_is_confirmed() {
    let harness = create_harness_with([create_numbered_message(0)]).await;
    harness.broker().lose_confirms(u32::MAX);
    let consumer = harness.lina().consumer("q");
    let is_republished = async || harness.dead_letters("q").len() > 1;
    tokio::select! {
        result = consumer.run(async |_| Err(Failure::permanent("rejected"))) => {
            panic!("the consumer stopped unexpectedly: {result:?}");
        }
        () = wait_until("the dead letter is published again", is_republished) => {}
    }
    wait_until("the message is requeued", async || get_ready_count(harness.lina(), "q").await == 1)
        .await;
}

#[tokio::test]
async fn handler_running_during_reconnect_blocks_its_key_and_is_not_repeated() {
    let harness = create_harness_with(create_messages_with_keys(3, 1)).await;
    let (log, handler_log) = EventLog::new_pair();
    let broker = harness.broker().clone();
    let handler = async move |message: Message| {
        handler_log.push(parse_number(&message));
        if handler_log.len() == 1 {
            broker.set_down(true);
            sleep(SETTLE_DELAY).await;
            broker.set_down(false);
            // The consumer reconnects during this delay, and must not start a redelivered message.
            sleep(SETTLE_DELAY * 5).await;
        }
        handler_log.push(parse_number(&message));
        Ok(())
    };
    let consumer = harness.lina().consumer("q").concurrency(4);
    consumer.until(log.clone().wait_for_len(6)).run(handler).await.unwrap();
    assert_eq!(log.entries(), [0, 0, 1, 1, 2, 2]);
}

#[tokio::test]
async fn harness_injects_duplicates_failures_and_lost_acks() {
    let harness = create_harness_with([]).await;
    harness.broker().set_duplicating(true);
    let id = harness.send("q", create_numbered_message(0)).await.unwrap();
    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |message: Message| {
        handler_log.push((message.id().cloned().unwrap(), message.attempt()));
        Ok(())
    };
    harness.consumer("q").wrap(fail_first(1)).run(handler.clone()).await.unwrap();
    assert_eq!(log.entries(), [1, 2, 1, 2].map(|attempt| (id.clone(), attempt)));

    harness.broker().set_duplicating(false);
    harness.broker().lose_acks(1);
    harness.send("q", create_numbered_message(1)).await.unwrap();
    harness.consumer("q").run(handler).await.unwrap();
    assert_eq!(log.len(), 6);
}

#[tokio::test]
async fn until_idle_fails_when_broker_is_unreachable() {
    let fixture = Fixture::with_broker_down();
    let lina = fixture.open_lina().await;
    let result = lina.consumer("q").until_idle(SETTLE_DELAY).run(async |_| Ok(())).await;
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Unreachable);
}

#[tokio::test]
async fn unconfirmed_dead_letters_do_not_block_other_messages() {
    let harness = create_harness_with((0..50).map(create_numbered_message)).await;
    harness.broker().lose_confirms(u32::MAX);
    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |message: Message| {
        handler_log.push(());
        if parse_number(&message) < 10 { Err(Failure::permanent("rejected")) } else { Ok(()) }
    };
    let consumer = harness.lina().consumer("q").concurrency(2).grace(SETTLE_DELAY);
    consumer.until(log.clone().wait_for_len(50)).run(handler).await.unwrap();

    assert_eq!(log.len(), 50);
    assert_eq!(get_ready_count(harness.lina(), "q").await, 10);
}

#[tokio::test]
async fn expired_messages_are_dead_lettered_in_order_without_blocking_others() {
    let fixture = Fixture::new();
    let lina = fixture.open_lina().await;
    lina.declare("q", None).await.unwrap();
    let create_expired =
        |number| create_numbered_message(number).with_expiry(Some(UNIX_EPOCH + SETTLE_DELAY));
    let messages = (0..500).map(create_expired).chain([create_numbered_message(500)]).collect();
    publish_without_producer(&fixture.broker, "q", messages).await;

    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |message: Message| {
        handler_log.push(parse_number(&message));
        Ok(())
    };
    lina.consumer("q").until(log.clone().wait_for_len(1)).run(handler).await.unwrap();

    assert_eq!(log.entries(), [500]);
    let letters = list_dead_letters(&lina, "q").await;
    assert!(letters.iter().map(|letter| parse_number(&letter.message)).eq(0..500));
}
