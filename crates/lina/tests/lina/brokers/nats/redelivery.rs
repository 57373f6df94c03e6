//! Redelivery: a JetStream consumer's `max_deliver`, and idle detection while redeliveries are due.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use lina::transport::Source;

use super::*;

/// Creates the stream `queue` and a JetStream consumer with `consumer_settings`, and opens a client
/// whose group is that consumer.
async fn open_existing_consumer(queue: &str, consumer_settings: &str) -> (TempDir, Lina) {
    run_nats_py(format!(
        "await js.add_stream(name='{queue}')
         await js.add_consumer('{queue}', durable_name='workers', {consumer_settings})"
    ))
    .await;
    open_lina(&(Broker::shared(Kind::Nats).url() + "?group=workers")).await
}

/// Runs a consumer until its handler has paused it.
async fn run_until_paused(lina: &Lina, queue: &str) {
    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |_| {
        handler_log.push(());
        Err(lina::Failure::unavailable("the database is down"))
    };
    with_timeout(lina.consumer(queue).until(log.wait_for_len(1)).run(handler)).await.unwrap();
}

/// Returns the handled numbers without duplicates, since the server may redeliver a message twice.
async fn consume_until_idle(lina: &Lina, queue: &str) -> Vec<u64> {
    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |message: Message| {
        handler_log.push(parse_number(&message));
        Ok(())
    };
    with_timeout(lina.consumer(queue).until_idle(SETTLE_DELAY).run(handler)).await.unwrap();
    let mut unique_numbers = BTreeSet::new();
    log.entries().into_iter().filter(|number| unique_numbers.insert(*number)).collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn restarts_lose_no_message_to_max_deliver() {
    let restart_consumer = async |max_deliver: u32| {
        let settings = format!("max_deliver={max_deliver}, ack_wait=0.5");
        let queue = generate_queue_name();
        let (_directory, lina) = open_existing_consumer(&queue, &settings).await;
        send_messages(&lina, &queue, (0..100).map(create_numbered_message)).await;
        for _ in 0..7 {
            run_until_paused(&lina, &queue).await;
        }
        let handled = consume_until_idle(&lina, &queue).await;
        assert!(handled.len() >= 80, "max_deliver {max_deliver}: {handled:?}");
        let letters = list_dead_letters(&lina, &queue).await;
        assert!(letters.iter().all(|letter| letter.reason.contains("max_deliver")));
        let dead = letters.iter().map(|letter| parse_number(&letter.message));
        assert_eq!(dead.chain(handled).collect::<BTreeSet<_>>(), (0..100).collect());
    };
    futures_util::future::join_all([2, 3, 5].map(restart_consumer)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn final_delivery_that_was_never_received_is_dead_lettered_on_close() {
    let queue = generate_queue_name();
    let (_directory, lina) = open_existing_consumer(&queue, "max_deliver=2, ack_wait=0.5").await;
    send_messages(&lina, &queue, [create_numbered_message(0)]).await;
    let url = Broker::shared(Kind::Nats).url() + "?group=workers";
    let transport = lina::transport::from_url(&url).unwrap().transport;
    let source = Source::Shared(queue.parse().unwrap());

    for delivery_count in 1..=2 {
        let subscription = transport.subscribe(&source, 10).await.unwrap();
        let script =
            format!("print((await js.consumer_info('{queue}', 'workers')).delivered.consumer_seq)");
        wait_until("the message is delivered", async || {
            run_nats_py(script.clone()).await == format!("{delivery_count}\n")
        })
        .await;
        subscription.close().await.unwrap();
    }
    let [letter] = &list_dead_letters(&lina, &queue).await[..] else {
        panic!("expected one dead letter")
    };
    assert!(parse_number(&letter.message) == 0 && letter.reason.contains("max_deliver"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn consumer_with_max_deliver_1_is_rejected() {
    let queue = generate_queue_name();
    let (_directory, lina) = open_existing_consumer(&queue, "max_deliver=1").await;
    let error = with_timeout(lina.consumer(&queue).run(async |_| Ok(()))).await.unwrap_err();
    assert!(error.to_string().contains("max_deliver 1"), "{error}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn peeking_and_listing_do_not_count_towards_max_deliver() {
    let queue = generate_queue_name();
    let (_directory, lina) = open_existing_consumer(&queue, "max_deliver=2").await;
    let dead_letter_queue = format!("{queue}.dead");
    send_messages(&lina, &queue, (0..3).map(create_numbered_message)).await;
    send_messages(&lina, &dead_letter_queue, (0..3).map(create_numbered_message)).await;
    run_nats_py(format!(
        "await js.add_consumer('{queue}~dead', durable_name='lina-{queue}~dead', max_deliver=2)"
    ))
    .await;

    for _ in 0..8 {
        let mut peeked_count = 0;
        let count_message = |_: &Message| {
            peeked_count += 1;
            ControlFlow::Continue(())
        };
        lina.peek(&queue, 10, count_message).await.unwrap();
        assert_eq!((peeked_count, list_dead_letters(&lina, &queue).await.len()), (3, 3));
    }
    assert_received_in_order(&lina, &queue, 0..3).await;
    assert_received_in_order(&lina, &dead_letter_queue, 0..3).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn consumer_is_not_idle_before_redelivery_after_stop() {
    let queue = generate_queue_name();
    let (_directory, lina) = open_existing_consumer(&queue, "ack_wait=3").await;
    send_messages(&lina, &queue, (0..50).map(create_numbered_message)).await;
    run_until_paused(&lina, &queue).await;
    assert_eq!(consume_until_idle(&lina, &queue).await, Vec::from_iter(0..50));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn consumer_is_not_idle_before_redelivery_while_another_subscription_is_open() {
    let queue = generate_queue_name();
    let (_directory, lina) = open_existing_consumer(&queue, "ack_wait=4").await;
    send_messages(&lina, &queue, (0..4).map(create_numbered_message)).await;
    let mut other = lina.consumer(&queue).prefetch(1).stream().unwrap();
    let _unacked = with_timeout(other.receive()).await.unwrap().unwrap();
    run_nats_py(format!(
        "subscription = await js.pull_subscribe_bind('workers', '{queue}')
         await subscription.fetch(3, timeout=60)"
    ))
    .await;
    let mut handled = consume_until_idle(&lina, &queue).await;
    handled.sort_unstable();
    assert_eq!(handled, [1, 2, 3]);
}
