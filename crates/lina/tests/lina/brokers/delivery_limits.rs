//! Delivery limits on the test servers' `existing.*` queues, where the default limit of 10 applies.

use std::collections::BTreeSet;

use lina::transport::{Ack, Source, Subscription};
use lina_testbed::Proxy;

use super::*;

on_brokers!(artemis: Artemis, hornetq: HornetQ => [
    killed_consumers_lose_no_message_with_management,
    killed_consumers_lose_no_message_without_management,
    interrupted_browses_do_not_exhaust_delivery_limit,
    consumer_is_refused_if_delivery_limit_is_1,
]);

const KILL_COUNT: usize = 12;
const MESSAGE_COUNT: u64 = 20;

async fn subscribe_through(proxy: &Proxy, kind: Kind, source: &Source) -> Box<dyn Subscription> {
    let url = get_user_url(kind, "admin", proxy.port()) + "?heartbeat=3";
    lina::transport::from_url(&url).unwrap().transport.subscribe(source, 100).await.unwrap()
}

async fn wait_for_unacked_count(lina: &Lina, queue: &str, expected: u64) {
    wait_until(&format!("{expected} messages are unacked"), async || {
        lina.inspect(queue).await.unwrap().unwrap().held == Some(expected)
    })
    .await;
}

async fn assert_kills_lose_no_message(kind: Kind, user: &str) {
    let (_directory, admin) = open_shared_broker(kind).await;
    let queue = format!("existing.{user}");
    let dead_letter_queue = format!("{queue}.dead");
    send_messages(&admin, &queue, (0..MESSAGE_COUNT).map(create_numbered_message)).await;

    let proxy = Proxy::start(Broker::shared(kind).port());
    for kill_index in 0.. {
        // Artemis does not increment the delivery count for every lost connection.
        if kill_index >= KILL_COUNT && get_ready_count(&admin, &dead_letter_queue).await > 0 {
            break;
        }
        assert!(kill_index < 20 * KILL_COUNT, "no message was dead-lettered");
        let url = get_user_url(kind, user, proxy.port()) + "?heartbeat=3";
        let (_directory, lina) = open_lina(&url).await;
        let mut deliveries = lina.consumer(&queue).stream().unwrap();
        let _unacked = with_timeout(deliveries.receive()).await.unwrap().unwrap();
        if kind == Kind::HornetQ && kill_index > 0 {
            wait_until("the dead-letter queue has a backup copy", async || {
                get_ready_count(&admin, &dead_letter_queue).await > 0
            })
            .await;
        }
        proxy.disconnect_all();
        lina.shutdown(Duration::ZERO).await;
        wait_for_unacked_count(&admin, &queue, 0).await;
    }

    let last_number = MESSAGE_COUNT - 1;
    let handled =
        receive_until(&admin, &queue, |message| parse_number(message) == last_number).await;
    let handled: Vec<_> = handled.iter().map(parse_number).collect();
    let letters = list_dead_letters(&admin, &queue).await;
    let dead: BTreeSet<_> = letters.iter().map(|letter| parse_number(&letter.message)).collect();
    assert!(letters.iter().all(|letter| letter.reason.contains("delivery limit")), "{letters:?}");
    assert!(!dead.is_empty() && handled.len() >= 15, "dead {dead:?}, handled {handled:?}");
    assert!(dead.iter().chain(&handled).copied().eq(0..MESSAGE_COUNT), "{dead:?} {handled:?}");
}

async fn killed_consumers_lose_no_message_with_management(kind: Kind) {
    assert_kills_lose_no_message(kind, "admin").await;
}

async fn killed_consumers_lose_no_message_without_management(kind: Kind) {
    assert_kills_lose_no_message(kind, "user").await;
}

async fn interrupted_browses_do_not_exhaust_delivery_limit(kind: Kind) {
    let (_directory, restricted) = open_restricted(kind).await;
    let queue = "existing.browsed.dead";
    send_messages(&restricted, queue, [create_numbered_message(0)]).await;
    let (_admin_directory, admin) = open_shared_broker(kind).await;
    let proxy = Proxy::start(Broker::shared(kind).port());
    for _ in 0..KILL_COUNT {
        let mut browse =
            subscribe_through(&proxy, kind, &Source::Browse(queue.parse().unwrap())).await;
        assert_eq!(with_timeout(browse.receive(1)).await.unwrap().len(), 1);
        proxy.disconnect_all();
        wait_for_unacked_count(&admin, queue, 0).await;
    }
    assert_eq!(list_dead_letters(&admin, "existing.browsed").await.len(), 1);
}

async fn consumer_is_refused_if_delivery_limit_is_1(kind: Kind) {
    let (_directory, lina) = open_shared_broker(kind).await;
    let error =
        with_timeout(lina.consumer("existing.single").run(async |_| Ok(()))).await.unwrap_err();
    assert!(error.to_string().contains("max-delivery-attempts 1"), "{error}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Artemis"]
async fn paused_consumer_releases_prefetched_messages_near_delivery_limit_on_artemis() {
    let kind = Kind::Artemis;
    let queue = "existing.paused";
    let source = Source::Shared(queue.parse().unwrap());
    let (_directory, lina) = open_shared_broker(kind).await;
    send_messages(&lina, queue, [create_numbered_message(1)]).await;
    let proxy = Proxy::start(Broker::shared(kind).port());

    // Disconnect until the message is about to reach the delivery limit.
    loop {
        let mut subscription = subscribe_through(&proxy, kind, &source).await;
        if with_timeout(subscription.receive(1)).await.unwrap()[0].defect.is_some() {
            subscription.close().await.unwrap();
            break;
        }
        proxy.disconnect_all();
        wait_for_unacked_count(&lina, queue, 0).await;
    }

    // With a new message at the head of the queue, the subscription uses its full prefetch.
    send_messages(
        &lina,
        queue,
        (2..10).map(create_numbered_message).chain([create_numbered_message(0).with_priority(9)]),
    )
    .await;
    let mut subscription = subscribe_through(&proxy, kind, &source).await;
    let mut delivery = with_timeout(subscription.receive(1)).await.unwrap().remove(0);
    wait_for_unacked_count(&lina, queue, 10).await;
    wait_until("the 9 prefetched messages are released", async || {
        subscription.renew_leases(&[delivery.tag]).await.unwrap();
        get_ready_count(&lina, queue).await == 9
    })
    .await;

    for expected in 1..10 {
        subscription.ack(&[Ack::One(delivery.tag)]).await.unwrap();
        delivery = with_timeout(subscription.receive(1)).await.unwrap().remove(0);
        assert_eq!(parse_number(&delivery.message), expected);
    }
}
