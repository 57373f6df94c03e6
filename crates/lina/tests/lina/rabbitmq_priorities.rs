//! Priorities reorder the messages of one key only on a queue that was declared with `x-max-priority`.

use lina::{Failure, Lina, Message};
use lina_testbed::RabbitMq;

use crate::support::*;

const PRIORITIES: [Option<u8>; 7] = [Some(0), None, Some(2), Some(4), Some(9), None, Some(255)];
const SEND_ORDER: [u64; PRIORITIES.len()] = [0, 1, 2, 3, 4, 5, 6];

fn create_messages_with_keys() -> Vec<Message> {
    let create_message = |(number, priority): (u64, Option<u8>)| match priority {
        Some(priority) => create_numbered_message(number).with_key("k").with_priority(priority),
        None => create_numbered_message(number).with_key("k"),
    };
    (0..).zip(PRIORITIES).map(create_message).collect()
}

/// Asserts that the messages arrive in the order of `numbers`, each with its own priority.
async fn assert_delivery_order(lina: &Lina, queue: &str, numbers: [u64; PRIORITIES.len()]) {
    let mut remaining_count = numbers.len();
    let is_last = |_: &Message| {
        remaining_count -= 1;
        remaining_count == 0
    };
    let messages = receive_until(lina, queue, is_last).await;
    assert_eq!(messages.iter().map(parse_number).collect::<Vec<_>>(), numbers);
    for message in messages {
        assert_eq!(message.priority(), PRIORITIES[parse_number(&message) as usize]);
        assert_eq!(message.headers().count(), 0, "{message:?}");
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn priority_does_not_overtake_within_key() {
    let server = RabbitMq::shared();
    let (_directory, lina) = open_lina(&server.url()).await;
    let [created_by_lina, quorum, classic] = std::array::from_fn(|_| generate_queue_name());
    server.run_pika(&format!(
        "channel.queue_declare('{quorum}', durable=True, arguments={{'x-queue-type': 'quorum'}})\n\
         channel.queue_declare('{classic}', durable=True)"
    ));
    let topic = format!("topic:{}", generate_queue_name());
    let subscription = format!("{topic}/audit");
    lina.declare(&subscription, None).await.unwrap();

    for (destination, queue) in [
        (&created_by_lina, &created_by_lina),
        (&quorum, &quorum),
        (&classic, &classic),
        (&topic, &subscription),
    ] {
        send_messages(&lina, destination, create_messages_with_keys()).await;
        assert_delivery_order(&lina, queue, SEND_ORDER).await;
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn priority_does_not_overtake_within_key_after_dead_letter_replay() {
    let (_directory, lina) = open_lina(&RabbitMq::shared().url()).await;
    let queue = generate_queue_name();
    send_messages(&lina, &queue, create_messages_with_keys()).await;
    let (log, handler_log) = EventLog::new_pair();
    let reject = async move |_| {
        handler_log.push(());
        Err(Failure::permanent("rejected"))
    };
    with_timeout(lina.consumer(&queue).until(log.wait_for_len(PRIORITIES.len())).run(reject))
        .await
        .unwrap();

    lina.dead_letters(&queue, |_| lina::admin::Decision::Replay).await.unwrap();
    lina.producer(&queue).await.unwrap().flush(WAIT_TIMEOUT).await.unwrap();
    assert_delivery_order(&lina, &queue, SEND_ORDER).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn priority_overtakes_on_declared_priority_queue() {
    let server = RabbitMq::shared();
    let queue = generate_queue_name();
    let (_directory, lina) = open_lina(&server.url()).await;
    let arguments = "{'x-max-priority': 10, 'x-message-ttl': 600000}";
    server.run_pika(&format!(
        "channel.queue_declare('{queue}', durable=True, arguments={arguments})"
    ));
    send_messages(&lina, &queue, create_messages_with_keys()).await;
    assert_delivery_order(&lina, &queue, [6, 4, 3, 2, 0, 1, 5]).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn priority_does_not_overtake_within_key_for_write_only_user() {
    let server = RabbitMq::shared();
    let queue = generate_queue_name();
    let (_directory, lina) = open_lina(&server.url()).await;
    server.run_rabbitmqctl(&["add_user", &queue, "secret"]);
    server.run_rabbitmqctl(&["set_permissions", &queue, ".*", ".*", "^$"]);
    let (_writer_directory, writer) =
        open_lina(&server.url().replace("://", &format!("://{queue}:secret@"))).await;
    send_messages(&writer, &queue, create_messages_with_keys()).await;
    assert_delivery_order(&lina, &queue, SEND_ORDER).await;
}
