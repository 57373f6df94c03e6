//! Routing messages to ring nodes, and overflow spools for nodes that are down.

use std::time::Duration;

use lina::{Durability, ErrorKind, Lina};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::support::*;

/// Waits until the spool and its overflow spools contain exactly `expected_count` messages.
async fn wait_for_backlog(lina: &Lina, expected_count: usize) {
    let description = format!("the backlog is {expected_count} messages");
    wait_until(&description, async || get_spool_status(lina).waiting == expected_count as u64)
        .await;
}

#[tokio::test]
async fn keyed_messages_go_to_key_owner_and_keyless_messages_are_distributed() {
    let fixture = RingFixture::new(3);
    let lina = fixture.open_lina(THREE_NODES).await;
    send_messages(&lina, "q", (0..3000).map(create_keyed_message)).await;
    send_messages(&lina, "keyless", (0..3000).map(create_numbered_message)).await;

    for &node_index in THREE_NODES {
        let expected = list_owned_numbers(THREE_NODES, node_index, 0..3000);
        assert_eq!(fixture.peek_numbers(node_index, "q").await, expected);
        let keyless_numbers = fixture.peek_numbers(node_index, "keyless").await;
        assert!(!keyless_numbers.is_empty(), "node {node_index} has no keyless message");
        assert!(keyless_numbers.is_sorted(), "node {node_index}: {keyless_numbers:?}");
    }
    assert_eq!(get_ready_count(&lina, "keyless").await, 3000);
}

#[tokio::test]
async fn node_outage_delays_only_keys_of_that_node() {
    let fixture = RingFixture::new(3);
    fixture.brokers[1].set_down(true);
    let lina = fixture.open_lina(THREE_NODES).await;
    let producer = lina.producer("q").await.unwrap();
    let mut receipts = Vec::new();
    for number in 0..20_000 {
        receipts.push(producer.enqueue(create_keyed_message(number)).await.unwrap());
    }

    let delayed_numbers = list_owned_numbers(THREE_NODES, 1, 0..20_000);
    let last_node_2_number = *list_owned_numbers(THREE_NODES, 2, 0..20_000).last().unwrap();
    with_timeout(receipts[last_node_2_number as usize].forwarded()).await.unwrap();
    wait_for_backlog(&lina, delayed_numbers.len()).await;
    send_messages(&lina, "keyless", (0..3000).map(create_numbered_message)).await;

    let delayed_receipt = &receipts[delayed_numbers[0] as usize];
    assert!(tokio::time::timeout(SETTLE_DELAY, delayed_receipt.forwarded()).await.is_err());
    assert!(
        producer.flush(SETTLE_DELAY).await.unwrap_err().to_string().contains("the broker is down")
    );
    assert_eq!(producer.backlog().waiting, delayed_numbers.len() as u64);

    fixture.brokers[1].set_down(false);
    send_messages(&lina, "q", (20_000..30_000).map(create_keyed_message)).await;
    with_timeout(delayed_receipt.forwarded()).await.unwrap();
    for &node_index in THREE_NODES {
        fixture.assert_node_has_owned_messages(THREE_NODES, node_index, 0..30_000).await;
    }
    assert_eq!(producer.backlog().forwarded, 30_000);
}

#[tokio::test]
async fn spool_reclaims_messages_of_healthy_nodes_during_node_outage() {
    let fixture = RingFixture::new(3);
    fixture.brokers[1].set_down(true);
    let lina = fixture.create_builder(THREE_NODES).max_spool(1 << 20).open().await.unwrap();
    let producer = lina.producer("q").await.unwrap();
    let delayed_number = list_owned_numbers(THREE_NODES, 1, 0..KEY_COUNT)[0];
    producer.send(create_keyed_message(delayed_number)).await.unwrap();

    // These messages total about ten times `max_spool`.
    let node_0_messages = list_owned_numbers(THREE_NODES, 0, 0..30_000)
        .into_iter()
        .map(|number| create_padded_message(number, 1000).with_key(compute_key(number)));
    producer.send_batch(node_0_messages).await.unwrap();
    wait_for_backlog(&lina, 1).await;
}

#[tokio::test]
async fn overflow_spool_is_forwarded_first_to_current_key_owners_after_restart() {
    for new_ring in [THREE_NODES, &[0, 2], &[0, 1, 2, 3]] {
        let fixture = RingFixture::new(4);
        fixture.brokers[1].set_down(true);
        let lina = fixture.open_lina(THREE_NODES).await;
        send_without_flush(&lina, "q", (0..3000).map(create_keyed_message)).await;
        let delayed_numbers = list_owned_numbers(THREE_NODES, 1, 0..3000);
        wait_for_backlog(&lina, delayed_numbers.len()).await;
        assert_eq!(lina.shutdown(Duration::ZERO).await[0].waiting, delayed_numbers.len() as u64);

        // Empty the healthy nodes, so that they contain only what is forwarded after the restart.
        let forwarded_count = 3000 - delayed_numbers.len();
        let messages =
            receive_exactly(&fixture.open_lina(&[0, 2]).await, "q", forwarded_count).await;
        assert_eq!(messages.len(), forwarded_count);

        fixture.brokers[1].set_down(false);
        let lina = fixture.open_lina(new_ring).await;
        send_messages(&lina, "q", (3000..6000).map(create_keyed_message)).await;
        for &node_index in new_ring {
            let mut expected = list_owned_numbers(new_ring, node_index, 0..6000);
            expected.retain(|number| *number >= 3000 || delayed_numbers.contains(number));
            let actual = fixture.peek_numbers(node_index, "q").await;
            assert_eq!(actual, expected, "node {node_index} of {new_ring:?}");
        }
        wait_until("the forwarded count is 6000", async || {
            get_spool_status(&lina).forwarded == 6000
        })
        .await;
    }
}

#[tokio::test]
async fn moved_spool_includes_its_overflow_spools() {
    let fixture = RingFixture::new(2);
    fixture.brokers[1].set_down(true);
    let lina = fixture.open_lina(&[0, 1]).await;
    send_without_flush(&lina, "q", (0..500).map(create_keyed_message)).await;
    let delayed_numbers = list_owned_numbers(&[0, 1], 1, 0..500);
    wait_for_backlog(&lina, delayed_numbers.len()).await;
    lina.shutdown(Duration::ZERO).await;

    let moved_spool = lina.spools().unwrap()[0].move_to("embedded").unwrap();
    assert_eq!(moved_spool.status().unwrap().waiting, delayed_numbers.len() as u64);

    let lina = Lina::builder().data(&fixture.directory).open().await.unwrap();
    send_messages(&lina, "q", [create_keyed_message(500)]).await;
    let messages = receive_until(&lina, "q", |message| parse_number(message) == 500).await;
    assert_eq!(parse_message_numbers(&messages), [&delayed_numbers[..], &[500]].concat());
}

#[tokio::test]
async fn message_expired_in_overflow_spool_is_parked_and_fails_its_receipt() {
    let fixture = RingFixture::new(3);
    fixture.brokers[1].set_down(true);
    let lina = fixture.open_lina(THREE_NODES).await;
    let ttl = SETTLE_DELAY;
    let message =
        create_keyed_message(list_owned_numbers(THREE_NODES, 1, 0..KEY_COUNT)[0]).with_ttl(ttl);
    let receipt = lina.producer("q").await.unwrap().enqueue(message).await.unwrap();
    tokio::time::sleep(ttl * 2).await;
    fixture.brokers[1].set_down(false);

    assert!(with_timeout(receipt.forwarded()).await.unwrap_err().to_string().contains("expired"));
    assert_eq!(get_spool_status(&lina).parked, 1);
    assert_eq!(list_dead_letters(&lina, "q").await.len(), 1);
}

#[tokio::test]
async fn broker_durability_fails_only_sends_to_unreachable_node() {
    let fixture = RingFixture::new(3);
    fixture.brokers[1].set_down(true);
    let builder = fixture.create_builder(THREE_NODES).durability(Durability::Broker);
    let lina = builder.open().await.unwrap();
    let producer = lina.producer("q").await.unwrap();
    let node_1_numbers = list_owned_numbers(THREE_NODES, 1, 0..200);
    for number in 0..200 {
        let result = producer.send(create_keyed_message(number)).await;
        if node_1_numbers.contains(&number) {
            assert_eq!(result.unwrap_err().kind(), ErrorKind::Unreachable);
        } else {
            result.unwrap();
        }
    }

    fixture.brokers[1].set_down(false);
    wait_until("a send to node 1 succeeds", async || {
        producer.send(create_keyed_message(node_1_numbers[0])).await.is_ok()
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn key_order_is_preserved_under_random_outages_and_restarts() {
    futures_util::future::join_all((0..8).map(run_random_fault_scenario)).await;
}

/// Alternates random faults with sends, then asserts that each node has its messages in key order.
async fn run_random_fault_scenario(seed: u64) {
    let mut rng = SmallRng::seed_from_u64(seed);
    let fixture = RingFixture::new(3);
    let mut lina = fixture.open_lina(THREE_NODES).await;
    let mut sent_count = 0;
    for _ in 0..25 {
        let broker = fixture.brokers.choose(&mut rng).unwrap();
        match rng.random_range(0..6) {
            0 | 1 => broker.set_down(false),
            2 | 3 => broker.set_down(true),
            4 => broker.lose_confirms(2),
            _ => {
                lina.shutdown(Duration::ZERO).await;
                lina = fixture.open_lina(THREE_NODES).await;
            }
        }

        let batch_size = rng.random_range(1..400);
        send_without_flush(
            &lina,
            "q",
            (sent_count..sent_count + batch_size).map(create_keyed_message),
        )
        .await;
        sent_count += batch_size;
        // The delay varies how far forwarding has progressed when the next fault occurs.
        tokio::time::sleep(Duration::from_millis(rng.random_range(0..150))).await;
        assert_eq!(get_spool_status(&lina).accepted, sent_count, "seed {seed}");
    }

    for broker in &fixture.brokers {
        broker.set_down(false);
    }
    wait_for_backlog(&lina, 0).await;
    for &node_index in THREE_NODES {
        fixture.assert_node_has_owned_messages(THREE_NODES, node_index, 0..sent_count).await;
    }
}
