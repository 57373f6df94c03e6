//! Broker-independent topic behaviour. The conformance suite tests topics on each broker.

use lina::{ErrorKind, Failure};

use crate::support::*;

#[tokio::test]
async fn in_memory_broker_rejects_topic_consumer_and_exchange_producer() {
    let (_directory, lina) = open_lina("memory:").await;
    let error = lina.consumer("topic:prices").run(async |_| Ok(())).await.unwrap_err();
    assert!(error.to_string().contains("such as topic:prices/NAME"), "{error}");
    assert_eq!(lina.producer("exchange:a/b").await.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[tokio::test]
async fn subscriptions_on_ring_receive_all_messages_and_have_separate_dead_letters() {
    let fixture = RingFixture::new(4);
    let mut builder = fixture.create_builder(&[3]).assign("topic:*", "topics");
    for node_index in THREE_NODES {
        builder = builder.node("topics", [format!("node:{node_index}")]);
    }
    let lina = builder.open().await.unwrap();
    for subscription in ["topic:t/a", "topic:t/b"] {
        lina.declare(subscription, None).await.unwrap();
    }

    fixture.brokers[1].set_down(true);
    let producer = lina.producer("topic:t").await.unwrap();
    producer.send_batch((0..300).map(create_keyed_message)).await.unwrap();
    let delayed_count = list_owned_numbers(THREE_NODES, 1, 0..300).len() as u64;
    wait_until("the healthy nodes have their messages", async || {
        get_ready_count(&lina, "topic:t/b").await == 300 - delayed_count
    })
    .await;
    fixture.brokers[1].set_down(false);
    producer.flush(WAIT_TIMEOUT).await.unwrap();

    let consumer = lina.consumer("topic:t/a").until_idle(SETTLE_DELAY);
    consumer.run(async |_| Err(Failure::permanent("rejected"))).await.unwrap();
    assert_eq!(list_dead_letters(&lina, "topic:t/a").await.len(), 300);
    assert!(list_dead_letters(&lina, "topic:t/b").await.is_empty());
    for &node_index in THREE_NODES {
        let expected = list_owned_numbers(THREE_NODES, node_index, 0..300);
        assert_eq!(fixture.peek_numbers(node_index, "topic:t/b").await, expected);
    }
}
