//! Checks of topics and their durable subscriptions.

use std::time::Duration;

use lina::admin::{DeadLetter, Decision, SpoolStatus};
use lina::transport::Source;
use lina::{ErrorKind, Lina, Message};

use crate::fixture::{Fixture, consume_numbers_until, consume_until, send_messages};
use crate::messages::{HandlerLog, create_message, receive_deliveries, receive_numbers};
use crate::wait::wait_until;

/// Returns the subscription's full name, `topic:NAME/SUBSCRIPTION`.
async fn declare_subscription(lina: &Lina, topic: &str, subscription_name: &str) -> String {
    let full_name = format!("{topic}/{subscription_name}");
    lina.declare(&full_name, None).await.unwrap();
    full_name
}

fn create_keyed_message(number: u64) -> Message {
    create_message(number).with_key((number % 100).to_string())
}

/// Each subscription receives, in order, the messages that were sent after its declaration, with or
/// without an active consumer. A queue with the topic's name is separate from the topic. Uses the
/// capabilities `topics` and `exclusive`.
pub async fn topic_subscription_receives_messages_sent_after_declaration(fixture: Fixture) {
    if !fixture.capabilities().topics {
        fixture.assert_topics_are_refused().await;
        return;
    }
    if !fixture.capabilities().exclusive {
        fixture.assert_exclusive_is_refused();
        return;
    }

    let lina = &fixture.lina;
    let queue = fixture.queue_name();
    let topic = format!("topic:{queue}");
    let live = declare_subscription(lina, &topic, "live").await;
    let offline = declare_subscription(lina, &topic, "off.line").await;
    send_messages(lina, queue, [create_message(9999)]).await;
    send_messages(lina, &topic, (0..10).map(create_message)).await;
    let late = declare_subscription(lina, &topic, "late").await;

    let log = HandlerLog::default();
    let handler_log = log.clone();
    let handler = async move |message: Message| {
        handler_log.record(&message);
        Ok(())
    };
    let (result, ()) = tokio::join!(
        lina.consumer(&live).ordered().until(log.stop_signal_at(500)).run(handler),
        send_messages(lina, &topic, (10..500).map(create_keyed_message)),
    );
    result.unwrap();
    assert_eq!(log.numbers(), Vec::from_iter(0..500));

    assert_eq!(consume_numbers_until(lina, &late, 499).await, Vec::from_iter(10..500));
    // A broker may count only the first page of a queue.
    assert!(fixture.get_ready_count(&offline).await >= 400);
    assert_eq!(consume_numbers_until(lina, &offline, 499).await, Vec::from_iter(0..500));

    assert_eq!(consume_numbers_until(lina, queue, 9999).await, [9999]);
    wait_until("the queue is empty", async || fixture.get_ready_count(queue).await == 0).await;
}

/// Messages for a topic with no subscription stay in the spool with [`ErrorKind::Unrouted`], and
/// are delivered to the first subscription. Uses the capability `topics`.
pub async fn topic_without_subscription_keeps_messages_in_spool(fixture: Fixture) {
    if !fixture.capabilities().topics {
        fixture.assert_topics_are_refused().await;
        return;
    }

    let lina = &fixture.lina;
    let topic = format!("topic:{}", fixture.queue_name());
    lina.declare(&topic, None).await.unwrap();
    let producer = lina.producer(&topic).await.unwrap();
    producer.send_batch((0..3).map(create_message)).await.unwrap();
    wait_until("the producer reports an Unrouted error", async || {
        producer.backlog().last_error.is_some_and(|error| error.kind() == ErrorKind::Unrouted)
    })
    .await;

    let status = lina.spools().unwrap()[0].status().unwrap();
    let SpoolStatus { accepted, waiting, forwarded, parked, damaged, dropped, removed, .. } =
        status;
    assert_eq!(accepted, waiting + forwarded + parked + damaged + dropped + removed);
    assert_eq!(waiting, 3);
    let last_error = status.last_error.unwrap();
    assert!(last_error.contains("has no subscription"), "{last_error}");

    assert_eq!(consume_numbers_until(lina, &format!("{topic}/first"), 2).await, [0, 1, 2]);
}

/// A subscription's dead letters, and their replays, do not appear in another subscription of the
/// topic. Uses the capabilities `topics` and `browse`.
pub async fn topic_subscriptions_have_separate_dead_letters(fixture: Fixture) {
    if !fixture.capabilities().topics {
        fixture.assert_topics_are_refused().await;
        return;
    }
    if !fixture.capabilities().browse {
        fixture.assert_browse_is_refused().await;
        return;
    }

    let lina = &fixture.lina;
    let topic = format!("topic:{}", fixture.queue_name());
    let failing = declare_subscription(lina, &topic, "a").await;
    let unaffected = declare_subscription(lina, &topic, "b").await;
    send_messages(lina, &topic, [create_keyed_message(0)]).await;
    fixture.reject_messages(&failing, 1, "rejected").await;
    assert!(fixture.list_dead_letters(&unaffected).await.is_empty());

    let mut replayed = Vec::new();
    let replay = |letter: &DeadLetter| {
        replayed.push(letter.message.clone());
        Decision::Replay
    };
    lina.dead_letters(&failing, replay).await.unwrap();
    assert_eq!(consume_until(lina, &failing, |_| true).await, replayed);

    send_messages(lina, &topic, [create_keyed_message(1)]).await;
    assert_eq!(consume_numbers_until(lina, &unaffected, 1).await, [0, 1]);
}

/// The unacknowledged messages of a dropped exclusive consumer are redelivered in order, before
/// newer messages. Uses the capabilities `topics` and `exclusive`.
pub async fn topic_subscription_redelivers_in_order_after_consumer_crash(fixture: Fixture) {
    /// On a broker with leases, the delay makes each batch's leases expire at a different time.
    const BATCH_DELAY: Duration = Duration::from_millis(900);

    if !fixture.capabilities().topics {
        fixture.assert_topics_are_refused().await;
        return;
    }
    if !fixture.capabilities().exclusive {
        fixture.assert_exclusive_is_refused();
        return;
    }

    let lina = &fixture.lina;
    let topic = format!("topic:{}", fixture.queue_name());
    let subscription_name = declare_subscription(lina, &topic, "a").await;
    send_messages(lina, &topic, (0..10).map(create_message)).await;

    let source = Source::Exclusive(subscription_name.parse().unwrap());
    let mut crashed = fixture.transport.subscribe(&source, 100).await.unwrap();
    receive_deliveries(&mut crashed, 10).await;
    for numbers in [10..20, 20..30] {
        tokio::time::sleep(BATCH_DELAY).await;
        send_messages(lina, &topic, numbers.map(create_message)).await;
        receive_deliveries(&mut crashed, 10).await;
    }
    drop(crashed);

    send_messages(lina, &topic, (30..40).map(create_message)).await;
    let mut successor = fixture.transport.subscribe(&source, 100).await.unwrap();
    assert_eq!(receive_numbers(&mut successor, 40).await, Vec::from_iter(0..40));
}
