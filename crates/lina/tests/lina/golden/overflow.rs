//! Compatibility with an overflow spool that the first release wrote.
//!
//! The golden spool accepted 24 messages with 12 keys while one ring node was stalled. The 10
//! messages for that node are in an overflow spool, and the other 14 were forwarded.

use std::process::Command;
use std::sync::Arc;

use lina::transport::Broker;
use lina::{Lina, Message};

use super::get_golden_path;
use crate::support::*;

/// The node names in the golden files. The test's adapter maps them to in-memory brokers.
const ADDRESSES: [&str; 3] =
    ["nats://127.0.0.1:10221", "nats://127.0.0.1:10222", "nats://127.0.0.1:10223"];
const STALLED_NODE_INDEX: usize = 1;
const OVERFLOW_NUMBERS: [u64; 10] = [4, 5, 6, 9, 11, 16, 17, 18, 21, 23];
const QUEUE: &str = "parcels";
const SPOOL_DIRECTORY: &str = "spools/parcels-387051f5280d1a8b3c161942d0a61f40";
const OVERFLOW_LABEL_PATH: &str = "aside/0-d2636f169edcb4c1-c6f4c3061fa77cb3/label";

fn create_message(number: u64) -> Message {
    create_numbered_message(number)
        .with_id(format!("id-{number}"))
        .with_key(format!("key-{}", number % 12))
}

fn create_fixture_with_golden_spool() -> RingFixture {
    let fixture = RingFixture::new(ADDRESSES.len());
    let mut copy_command = Command::new("cp");
    copy_command
        .arg("-R")
        .arg(get_golden_path("rings-1/overflow/spools"))
        .arg(fixture.directory.path());
    assert!(copy_command.status().unwrap().success());
    fixture
}

async fn open_ring(fixture: &RingFixture, node_indexes: &[usize]) -> Lina {
    let brokers = fixture.brokers.clone();
    let open_broker = move |url: &str| {
        let index = ADDRESSES.iter().position(|address| *address == url).unwrap();
        Ok(Broker { address: url.into(), transport: Arc::new(brokers[index].clone()) })
    };
    let mut builder =
        Lina::builder().data(&fixture.directory).broker_name("shop").adapter("nats", open_broker);
    for index in node_indexes {
        builder = builder.node("default", [ADDRESSES[*index]]);
    }
    builder.open().await.unwrap()
}

#[tokio::test]
async fn golden_overflow_spool_is_forwarded_before_new_messages() {
    let fixture = create_fixture_with_golden_spool();
    let lina = open_ring(&fixture, &[0, STALLED_NODE_INDEX]).await;
    let spool_status = get_spool_status(&lina);
    assert_eq!(spool_status.accepted, 24);
    assert_eq!(spool_status.waiting, 10);
    assert_eq!(spool_status.forwarded, 14);

    send_messages(&lina, QUEUE, [create_message(28)]).await;
    let messages = receive_until(&lina, QUEUE, |message| parse_number(message) == 28).await;
    let expected_numbers = [&OVERFLOW_NUMBERS[..], &[28]].concat();
    assert_eq!(messages.len(), expected_numbers.len());
    for (message, number) in messages.into_iter().zip(expected_numbers) {
        assert_eq!(message, create_message(number).with_created(message.created().unwrap()));
    }
}

#[tokio::test]
async fn golden_overflow_spool_is_rerouted_after_node_change() {
    let fixture = create_fixture_with_golden_spool();
    send_messages(&open_ring(&fixture, &[2]).await, QUEUE, [create_message(28)]).await;
    assert_eq!(fixture.peek_numbers(2, QUEUE).await, [&OVERFLOW_NUMBERS[..], &[28]].concat());
}

#[tokio::test]
async fn overflow_spool_keeps_released_names_and_labels() {
    let fixture = RingFixture::new(ADDRESSES.len());
    fixture.brokers[STALLED_NODE_INDEX].set_down(true);
    let lina = open_ring(&fixture, &[0, STALLED_NODE_INDEX]).await;
    let producer = lina.producer(QUEUE).await.unwrap();
    producer.send_batch((0..24).map(create_message)).await.unwrap();

    let directory = fixture.directory.path().join(SPOOL_DIRECTORY);
    wait_until("the overflow spool exists", async || directory.join(OVERFLOW_LABEL_PATH).exists())
        .await;
    let golden_directory = get_golden_path("rings-1/overflow").join(SPOOL_DIRECTORY);
    for label_path in ["label", OVERFLOW_LABEL_PATH] {
        assert_eq!(
            std::fs::read_to_string(directory.join(label_path)).unwrap(),
            std::fs::read_to_string(golden_directory.join(label_path)).unwrap()
        );
    }
}
