//! Priorities on brokers that deliver every queue by priority.

use super::*;

on_brokers!(activemq: ActiveMq, artemis: Artemis, hornetq: HornetQ => [
    priority_overtakes_only_without_key,
    declared_priority_order_applies_to_every_producer,
]);

/// Returns the number and the priority of each message, in the order of delivery.
async fn receive_priorities(lina: &Lina, queue: &str, count: usize) -> Vec<(u64, Option<u8>)> {
    let messages = consume_messages(lina, queue, count).await;
    messages.iter().map(|message| (parse_number(message), message.priority())).collect()
}

fn create_messages_with_keys() -> [Message; 3] {
    [
        create_numbered_message(0).with_priority(0),
        create_numbered_message(1),
        create_numbered_message(2).with_priority(200),
    ]
    .map(|message| message.with_key("k"))
}

async fn priority_overtakes_only_without_key(kind: Kind) {
    let (_directory, lina) = open_shared_broker(kind).await;
    let name = generate_queue_name();
    let queue = format!("prioritized.{name}");
    let keyless = create_numbered_message(3).with_priority(9);
    send_messages(&lina, &queue, create_messages_with_keys().into_iter().chain([keyless])).await;
    assert_eq!(
        receive_priorities(&lina, &queue, 4).await,
        [(3, Some(9)), (0, Some(0)), (1, None), (2, Some(200))]
    );
}

async fn declared_priority_order_applies_to_every_producer(kind: Kind) {
    let (_directory, admin) = open_shared_broker(kind).await;
    let name = generate_queue_name();
    let order = Some(lina::Order::Priority);
    let queue = format!("{name}.a b|c");
    if kind == Kind::ActiveMq {
        assert_eq!(admin.declare(&queue, order).await.unwrap_err().kind(), ErrorKind::Unsupported);
        return;
    }

    admin.declare(&queue, order).await.unwrap();
    let (_restricted_directory, restricted) = open_restricted(kind).await;
    send_messages(&restricted, &queue, create_messages_with_keys()).await;
    let by_priority = [(2, Some(200)), (1, None), (0, Some(0))];
    assert_eq!(receive_priorities(&admin, &queue, 3).await, by_priority);
    restricted.declare(&queue, order).await.unwrap();

    let topic = format!("topic:{name}");
    let subscription = format!("{topic}/a");
    admin.declare(&topic, order).await.unwrap();
    admin.declare(&subscription, None).await.unwrap();
    send_messages(&admin, &topic, create_messages_with_keys()).await;
    assert_eq!(receive_priorities(&admin, &subscription, 3).await, by_priority);
}
