//! Recovery from deleted subscription queues, and from lost connections with unacked messages.

use lina::transport::Source;
use lina_testbed::Proxy;

use super::*;

on_brokers!(activemq: ActiveMq, artemis: Artemis, hornetq: HornetQ => [
    idle_consumer_waits_for_messages_of_lost_connection,
]);
on_brokers!(deletion_artemis: Artemis, deletion_hornetq: HornetQ => [
    subscription_gets_messages_after_deletion_of_another,
]);

#[derive(Clone, Copy, Debug)]
enum ConsumerMode {
    Shared,
    Ordered,
}

async fn assert_idle_consumer_waits(kind: Kind, mode: ConsumerMode) {
    let (_directory, direct) = open_shared_broker(kind).await;
    let queue = generate_queue_name();
    send_messages(&direct, &queue, (0..5).map(create_numbered_message)).await;

    let proxy = Proxy::start(Broker::shared(kind).port());
    let url = get_user_url(kind, "admin", proxy.port()) + "?heartbeat=5";
    let transport = lina::transport::from_url(&url).unwrap().transport;
    let source = match mode {
        ConsumerMode::Shared => Source::Shared(queue.parse().unwrap()),
        ConsumerMode::Ordered => Source::Exclusive(queue.parse().unwrap()),
    };
    let mut lost = transport.subscribe(&source, 10).await.unwrap();
    for _ in 0..5 {
        with_timeout(lost.receive(1)).await.unwrap();
    }
    proxy.disconnect_clients();
    drop(lost);

    let directory = tempfile::tempdir().unwrap();
    let builder = Lina::builder().data(&directory).transport("same", transport);
    let same_process = builder.open().await.unwrap();
    // On HornetQ the consumer must also wait for another process's lost connection, which only the
    // broker can report. `direct` has a separate transport, as another process would.
    let lina = if kind == Kind::HornetQ { &direct } else { &same_process };
    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |message: Message| {
        handler_log.push(parse_number(&message));
        Ok(())
    };
    let consumer = match mode {
        ConsumerMode::Shared => lina.consumer(&queue),
        ConsumerMode::Ordered => lina.consumer(&queue).ordered(),
    };
    let consuming = consumer.until_idle(SETTLE_DELAY).run(handler);

    let end_lost_connection = async {
        // The consumer must outlast this delay, which exceeds even its extended idle timeout.
        tokio::time::sleep(SETTLE_DELAY * 8).await;
        proxy.disconnect_all();
    };
    with_timeout(async { tokio::join!(consuming, end_lost_connection).0 }).await.unwrap();
    assert_eq!(log.entries(), [0, 1, 2, 3, 4], "{mode:?}");
}

async fn idle_consumer_waits_for_messages_of_lost_connection(kind: Kind) {
    tokio::join!(
        assert_idle_consumer_waits(kind, ConsumerMode::Shared),
        assert_idle_consumer_waits(kind, ConsumerMode::Ordered)
    );
}

async fn subscription_gets_messages_after_deletion_of_another(kind: Kind) {
    let (_directory, lina) = open_shared_broker(kind).await;
    let name = generate_queue_name();
    let topic = format!("topic:{name}");
    for subscription in ["kept", "deleted1", "deleted2"] {
        lina.declare(&format!("{topic}/{subscription}"), None).await.unwrap();
    }

    // This client has declared no subscription, so it does not recreate the deleted ones.
    let (_publisher_directory, publisher) = open_shared_broker(kind).await;
    send_messages(&publisher, &topic, [create_numbered_message(0)]).await;
    let transport = lina::transport::from_url(&Broker::shared(kind).url()).unwrap().transport;
    for index in 1..=2 {
        transport.delete_queue(&format!("{topic}:deleted{index}")).await.unwrap();
        send_messages(&publisher, &topic, [create_numbered_message(index)]).await;
    }
    assert_received_in_order(&lina, &format!("{topic}/kept"), 0..3).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs ActiveMQ"]
async fn garbage_collected_subscription_gets_messages_of_connected_publisher_on_activemq() {
    let (_directory, lina) = open_shared_broker(Kind::ActiveMq).await;
    let name = generate_queue_name();
    let (_publisher_directory, publisher) = open_shared_broker(Kind::ActiveMq).await;
    let topic = format!("topic:collected.{name}");
    let log_path = Broker::shared(Kind::ActiveMq).directory().join("console.log");
    // The publisher connects after the first queue's removal, and before the second's declaration.
    for (index, subscription) in (0..).zip(["first", "second"]) {
        lina.declare(&format!("{topic}/{subscription}"), None).await.unwrap();
        let line = format!("removed Consumer.{subscription}.VirtualTopic.collected.{name}");
        wait_until(&line, async || std::fs::read_to_string(&log_path).unwrap().contains(&line))
            .await;
        send_messages(&publisher, &topic, [create_numbered_message(index)]).await;
    }
    assert_received_in_order(&lina, &format!("{topic}/second"), 1..2).await;
    assert_received_in_order(&lina, &format!("{topic}/first"), 0..2).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs ActiveMQ"]
async fn subscription_survives_broker_kill_after_declaration_on_activemq() {
    let broker = run_blocking(|| Broker::start(Kind::ActiveMq)).await;
    let (_directory, lina) = open_lina(&broker.url()).await;
    lina.declare("topic:t/s", None).await.unwrap();
    let broker = run_blocking(move || {
        broker.restart();
        broker
    })
    .await;
    let (_publisher_directory, publisher) = open_lina(&broker.url()).await;
    send_messages(&publisher, "topic:t", [create_numbered_message(0)]).await;
    assert_eq!(get_ready_count(&publisher, "topic:t/s").await, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Artemis"]
async fn subscription_created_without_management_is_not_auto_deleted_on_artemis() {
    let (_admin_directory, admin) = open_shared_broker(Kind::Artemis).await;
    let control_queue = generate_queue_name();
    let (_directory, restricted) = open_restricted(Kind::Artemis).await;
    let topic = format!("topic:{control_queue}.events");
    let subscription = format!("{topic}/a");
    for queue in [&subscription, &control_queue] {
        let consumer = restricted.consumer(queue).until_idle(SETTLE_DELAY);
        with_timeout(consumer.run(async |_| Ok(()))).await.unwrap();
    }

    wait_until("the auto-created queue is deleted", async || {
        admin.inspect(&control_queue).await.unwrap().is_none()
    })
    .await;
    assert!(admin.inspect(&subscription).await.unwrap().is_some());
    send_messages(&admin, &topic, [create_numbered_message(0)]).await;
    assert_received_in_order(&restricted, &subscription, 0..1).await;
}
