//! Queue behaviour that is specific to Artemis, HornetQ or ActiveMQ.

use super::*;

on_brokers!(artemis: Artemis, hornetq: HornetQ => [client_works_without_management_permission]);

async fn client_works_without_management_permission(kind: Kind) {
    let (_admin_directory, admin) = open_shared_broker(kind).await;
    let queue = generate_queue_name();
    admin.declare(&queue, None).await.unwrap();
    let (directory, restricted) = open_restricted(kind).await;
    send_messages(&restricted, &queue, (0..10).map(create_numbered_message)).await;
    assert_received_in_order(&restricted, &queue, 0..10).await;
    let error = restricted.inspect(&queue).await.unwrap_err();
    assert!(error.to_string().contains("cannot use management"), "{error}");

    // The client cannot count a topic's subscriptions, so the message stays in the spool.
    let topic = format!("topic:{queue}.all");
    let subscription = format!("{topic}/a");
    admin.declare(&subscription, None).await.unwrap();
    let producer = restricted.producer(&topic).await.unwrap();
    producer.send(create_numbered_message(0)).await.unwrap();
    let names_setting = |error: lina::Error| error.to_string().contains("assume_subscriptions");
    wait_until("the error names assume_subscriptions", async || {
        producer.backlog().last_error.is_some_and(names_setting)
    })
    .await;
    restricted.shutdown(SETTLE_DELAY).await;

    let url = get_user_url(kind, "user", Broker::shared(kind).port());
    let builder = Lina::builder().data(&directory).assume_subscriptions(true);
    let reopened = builder.broker(url).open().await.unwrap();
    send_messages(&reopened, &topic, [create_numbered_message(1)]).await;
    assert_received_in_order(&admin, &subscription, 0..2).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Artemis"]
async fn full_address_leaves_no_gap_on_artemis() {
    let (_directory, lina) = open_shared_broker(Kind::Artemis).await;
    let queue = format!("small.{}", generate_queue_name());
    let messages =
        (0..300).map(|index| create_padded_message(index, if index % 7 == 0 { 9000 } else { 10 }));
    let producer = lina.producer(&queue).await.unwrap();
    producer.send_batch(messages).await.unwrap();

    wait_until("the broker rejects a message", async || {
        get_spool_status(&lina).last_error.is_some()
    })
    .await;
    assert_received_in_order(&lina, &queue, 0..300).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs HornetQ"]
async fn default_window_stalls_neither_consumer_nor_dead_letter_listing_on_hornetq() {
    let broker = Broker::shared(Kind::HornetQ);
    let queue = generate_queue_name();
    // The JMS port also accepts STOMP, with the default window size.
    let (_directory, lina) = open_lina(&broker.url_with_port(broker.jms_port())).await;
    send_messages(
        &lina,
        &queue,
        (0..1000).map(|index| create_padded_message(index, 1000).with_key("k")),
    )
    .await;

    let handler = async |message: Message| match parse_number(&message) % 20 {
        0 => Err(lina::Failure::permanent("rejected")),
        _ => Ok(()),
    };
    with_timeout(lina.consumer(&queue).limit(950).run(handler)).await.unwrap();

    for _ in 0..2 {
        let letters = list_dead_letters(&lina, &queue).await;
        let mut numbers: Vec<_> =
            letters.iter().map(|letter| parse_number(&letter.message)).collect();
        numbers.sort_unstable();
        assert_eq!(numbers, Vec::from_iter((0..1000).step_by(20)));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs ActiveMQ"]
async fn replay_sends_each_dead_letter_once_across_browse_pages_on_activemq() {
    let (_directory, lina) = open_shared_broker(Kind::ActiveMq).await;
    let queue = generate_queue_name();
    send_messages(&lina, &format!("{queue}.dead"), (0..900).map(create_numbered_message)).await;

    // This consumer returns each replayed message to the dead-letter queue during the replay.
    let reject = async |_| Err(lina::Failure::permanent("rejected"));
    let consumer = lina.consumer(&queue).concurrency(50).run(reject);
    let mut replayed_count = 0;
    let replay = |_: &_| {
        replayed_count += 1;
        lina::admin::Decision::Replay
    };
    tokio::select! {
        result = consumer => panic!("the consumer stopped unexpectedly: {result:?}"),
        result = with_timeout(lina.dead_letters(&queue, replay)) => result.unwrap(),
    }
    assert_eq!(replayed_count, 900);
}
