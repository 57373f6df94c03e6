//! RabbitMQ's queue types, and its limits on message size, queue length and ack time.

mod pika_interop;

use std::ops::ControlFlow;
use std::time::Duration;

use lina::transport::Source;
use lina::{ErrorKind, Lina, Message};
use lina_testbed::RabbitMq;
use tempfile::TempDir;

use crate::support::*;

async fn open_shared_broker() -> (TempDir, Lina) {
    open_lina(&RabbitMq::shared().url()).await
}

/// `arguments` is a Python dictionary.
fn declare_with_pika(queue: &str, arguments: &str) {
    RabbitMq::shared().run_pika(&format!(
        "channel.queue_declare('{queue}', durable=True, arguments={arguments})"
    ));
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn created_queue_is_quorum_queue_and_drops_nothing_after_many_redeliveries() {
    let (_directory, lina) = open_shared_broker().await;
    let queue = generate_queue_name();
    send_messages(&lina, &queue, (0..3).map(create_numbered_message)).await;
    let listing = RabbitMq::shared().run_rabbitmqctl(&["list_queues", "name", "type"]);
    assert!(listing.contains(&format!("{queue}\tquorum")), "{listing}");

    for _ in 0..30 {
        let mut deliveries = lina.consumer(&queue).stream().unwrap();
        let unacked = with_timeout(deliveries.receive()).await.unwrap();
        drop(unacked);
        deliveries.close().await.unwrap();
    }
    assert_received_in_order(&lina, &queue, 0..3).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn existing_queue_is_usable_with_any_arguments() {
    let unsupported = Err(ErrorKind::Unsupported);
    for (arguments, expected_peek_result) in [
        ("{}", Ok(())),
        ("{'x-max-priority': 5, 'x-message-ttl': 600000}", unsupported),
        ("{'x-queue-type': 'quorum', 'x-delivery-limit': 3}", unsupported),
        ("{'x-queue-type': 'quorum', 'x-single-active-consumer': True}", unsupported),
    ] {
        let (_directory, lina) = open_shared_broker().await;
        let queue = generate_queue_name();
        declare_with_pika(&queue, arguments);
        lina.declare(&queue, None).await.unwrap();
        send_messages(&lina, &queue, (0..100).map(create_numbered_message)).await;

        let peek_result = lina.peek(&queue, 10, |_| ControlFlow::Continue(())).await;
        assert_eq!(peek_result.map_err(|error| error.kind()), expected_peek_result, "{arguments}");
        assert_received_in_order(&lina, &queue, 0..100).await;
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn oversized_message_is_parked_without_blocking_others() {
    let (_directory, lina) = open_shared_broker().await;
    let queue = generate_queue_name();
    let long_text = "x".repeat(200_000);
    let oversized = [
        create_padded_message(999, RabbitMq::MAX_MESSAGE_BYTES + 1),
        create_numbered_message(999).with_header("h", &long_text),
        create_numbered_message(999).with_header(&long_text[..256], 1),
    ];
    let messages = (0..50)
        .map(create_numbered_message)
        .chain(oversized)
        .chain([create_padded_message(50, RabbitMq::MAX_MESSAGE_BYTES)])
        .chain((51..100).map(create_numbered_message));
    send_messages(&lina, &queue, messages).await;
    assert_received_in_order(&lina, &queue, 0..100).await;

    let letters = list_dead_letters(&lina, &queue).await;
    assert_eq!(letters.len(), 3);
    let causes = ["max_message_size", "headers are too large", "255 bytes"];
    for (letter, cause) in letters.iter().zip(causes) {
        assert!(letter.is_parked && letter.reason.contains(cause), "{}", letter.reason);
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn deleted_queue_is_recreated_by_producer_and_consumer() {
    let (_directory, lina) = open_shared_broker().await;
    let queue = generate_queue_name();
    let delete_queue = || RabbitMq::shared().run_pika(&format!("channel.queue_delete('{queue}')"));
    send_messages(&lina, &queue, [create_numbered_message(999)]).await;
    delete_queue();
    send_messages(&lina, &queue, (0..100).map(create_numbered_message)).await;
    assert_received_in_order(&lina, &queue, 0..100).await;

    let has_consumer =
        async || matches!(lina.inspect(&queue).await, Ok(Some(info)) if info.consumers == Some(1));
    let mut deliveries = lina.consumer(&queue).stream().unwrap();
    wait_until("the consumer has subscribed", &has_consumer).await;
    delete_queue();
    wait_until("the consumer has resubscribed", &has_consumer).await;
    send_messages(&lina, &queue, [create_numbered_message(100)]).await;
    assert_eq!(parse_number(&with_timeout(deliveries.receive()).await.unwrap().unwrap()), 100);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn full_queue_blocks_forwarder_until_messages_are_consumed() {
    let (_directory, lina) = open_shared_broker().await;
    let queue = generate_queue_name();
    declare_with_pika(&queue, "{'x-max-length': 50, 'x-overflow': 'reject-publish'}");
    lina.producer(&queue)
        .await
        .unwrap()
        .send_batch((0..200).map(create_numbered_message))
        .await
        .unwrap();

    wait_until("the spool status reports the length limit", async || {
        get_spool_status(&lina).last_error.is_some_and(|error| error.contains("length limit"))
    })
    .await;
    assert_received_in_order(&lina, &queue, 0..200).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn large_messages_lower_prefetch_temporarily_without_duplicates() {
    let (_directory, lina) = open_shared_broker().await;
    let queue = generate_queue_name();
    let large_messages = (0..60).map(|index| create_padded_message(index, 3 << 20));
    send_messages(&lina, &queue, large_messages.chain((60..1400).map(create_numbered_message)))
        .await;

    let (log, handler_log) = EventLog::new_pair();
    let handler_lina = lina.clone();
    let handler_queue = queue.clone();
    let handler = async move |message: Message| {
        let handled_count = handler_log.len();
        if (800..1100).contains(&handled_count) {
            tokio::time::sleep(Duration::from_millis(15)).await;
        }
        // These ready counts are reached only with the full prefetch of 500: before the prefetch
        // is lowered, and after it is restored.
        let max_ready_count = match handled_count {
            0 => Some(900),
            1100 => Some(0),
            _ => None,
        };
        if let Some(max_ready_count) = max_ready_count {
            while get_ready_count(&handler_lina, &handler_queue).await > max_ready_count {
                tokio::time::sleep(SETTLE_DELAY).await;
            }
            // The broker's count drops before the deliveries reach the client's buffer.
            tokio::time::sleep(SETTLE_DELAY * 5).await;
        }
        handler_log.push(parse_number(&message));
        Ok(())
    };

    let consumer = lina.consumer(&queue).prefetch(500).until(log.clone().wait_for_len(1400));
    with_timeout(consumer.run(handler)).await.unwrap();
    assert_eq!(log.entries(), Vec::from_iter(0..1400));
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn handler_runs_once_when_it_outlasts_consumer_timeout() {
    let server = RabbitMq::start_with_erlang_flags(
        "-rabbit consumer_timeout 1000 -rabbit channel_tick_interval 250",
    );
    let (_directory, lina) = open_lina(&server.url()).await;
    server.run_pika(
        "channel.queue_declare('existing', durable=True, arguments={'x-queue-type': 'quorum'})",
    );

    for queue in ["created", "existing"] {
        send_messages(&lina, queue, (0..3).map(create_numbered_message)).await;
        let (log, handler_log) = EventLog::new_pair();
        let handler = async move |message: Message| {
            handler_log.push(parse_number(&message));
            if parse_number(&message) == 0 {
                tokio::time::sleep(SETTLE_DELAY * 12).await;
            }
            Ok(())
        };
        with_timeout(lina.consumer(queue).until_idle(SETTLE_DELAY * 8).run(handler)).await.unwrap();

        // Messages 1 and 2 may repeat, because their acks can be lost with a cancelled subscription.
        let handled = log.entries();
        assert!(handled.starts_with(&[0, 1]) && handled.ends_with(&[2]), "{handled:?}");
        assert!(!handled[1..].contains(&0), "{handled:?}");
        assert_eq!(get_ready_count(&lina, queue).await, 0);
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn peek_is_refused_while_queue_has_consumer() {
    let (_directory, lina) = open_shared_broker().await;
    let queue = generate_queue_name();
    send_messages(&lina, &queue, (0..10).map(create_numbered_message)).await;
    let mut deliveries = lina.consumer(&queue).prefetch(1).stream().unwrap();
    let _unacked = with_timeout(deliveries.receive()).await;

    let error = lina.peek(&queue, 5, |_| ControlFlow::Continue(())).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Refused);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn consistent_inspection_has_no_side_effects_and_counts_single_active_consumer() {
    let server = RabbitMq::shared();
    let [nonempty_queue, auto_delete_queue, single_active_queue] =
        std::array::from_fn(|_| generate_queue_name());
    server.run_pika(&format!(
        "channel.queue_declare('{auto_delete_queue}', durable=True, auto_delete=True)"
    ));
    declare_with_pika(
        &single_active_queue,
        "{'x-queue-type': 'quorum', 'x-single-active-consumer': True}",
    );
    let (_directory, lina) = open_shared_broker().await;
    send_messages(&lina, &nonempty_queue, (0..3).map(create_numbered_message)).await;

    let transport = lina::transport::from_url(&server.url()).unwrap().transport;
    let source = Source::Shared(single_active_queue.parse().unwrap());
    let _subscription = transport.subscribe(&source, 1).await.unwrap();
    wait_until("the subscription is counted", async || {
        lina.inspect(&single_active_queue).await.unwrap().unwrap().consumers == Some(1)
    })
    .await;

    for (queue, ready_count, consumer_count) in
        [(&nonempty_queue, 3, 0), (&auto_delete_queue, 0, 0), (&single_active_queue, 0, 1)]
    {
        let info = transport.inspect_consistent(&queue.parse().unwrap()).await.unwrap().unwrap();
        assert_eq!((info.ready, info.consumers), (ready_count, Some(consumer_count)), "{queue}");
    }
    assert_received_in_order(&lina, &nonempty_queue, 0..3).await;
}
