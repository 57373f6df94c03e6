//! Sending when the spool reaches `max_spool`.

use std::time::Duration;

use lina::{Durability, ErrorKind, Message, Producer, WhenFull};
use tokio::task::JoinSet;

use crate::support::*;

#[tokio::test]
async fn full_spool_blocks_send_and_fails_try_send_until_broker_recovers() {
    const MAX_SPOOL_BYTES: u64 = 256 << 10;
    let fixture = Fixture::with_broker_down();
    let builder = fixture.create_builder().max_spool(MAX_SPOOL_BYTES).send_timeout(WAIT_TIMEOUT);
    let lina = builder.open().await.unwrap();
    let producer = lina.producer("q").await.unwrap();

    let mut accepted_count = 0;
    let error = loop {
        match producer.try_send(create_padded_message(accepted_count, 3000)).await {
            Ok(_) => accepted_count += 1,
            Err(error) => break error,
        }
    };
    assert_eq!(error.kind(), ErrorKind::Full, "{error}");
    assert!(accepted_count > 50, "expected over 50 accepted messages, got {accepted_count}");
    assert!(get_spool_status(&lina).bytes <= MAX_SPOOL_BYTES);

    let remaining_messages =
        (accepted_count..500).map(|number| create_padded_message(number, 3000));
    let mut blocked_send = std::pin::pin!(producer.send_batch(remaining_messages));
    assert!(tokio::time::timeout(SETTLE_DELAY, &mut blocked_send).await.is_err());
    assert_eq!(
        producer.try_send(create_padded_message(0, 3000)).await.unwrap_err().kind(),
        ErrorKind::Full
    );

    fixture.broker.set_down(false);
    blocked_send.await.unwrap();
    assert_received_in_order(&lina, "q", 0..500).await;
}

#[tokio::test]
async fn batch_timeout_error_reports_accepted_count() {
    let fixture = Fixture::with_broker_down();
    let builder = fixture.create_builder().max_spool(128 << 10).send_timeout(SETTLE_DELAY);
    let lina = builder.open().await.unwrap();
    let messages = (0..500).map(|number| create_padded_message(number, 1000));
    let error = lina.producer("q").await.unwrap().send_batch(messages).await.unwrap_err();

    assert_eq!(error.kind(), ErrorKind::Full);
    let expected_text =
        format!("first {} messages of the batch were", get_spool_status(&lina).waiting);
    assert!(error.to_string().contains(&expected_text), "{error}");
}

#[tokio::test]
async fn drop_oldest_never_blocks_and_counts_dropped_messages() {
    let fixture = Fixture::with_broker_down();
    let builder = fixture.create_builder().max_spool(256 << 10).when_full(WhenFull::DropOldest);
    let lina = builder.open().await.unwrap();
    let producer = lina.producer("q").await.unwrap();
    let oldest_receipt = producer.enqueue(create_numbered_message(0)).await.unwrap();
    producer.send_batch((1..2000).map(|number| create_padded_message(number, 1000))).await.unwrap();
    assert_eq!(oldest_receipt.forwarded().await.unwrap_err().kind(), ErrorKind::Full);

    fixture.broker.set_down(false);
    assert_received_in_order(&lina, "q", producer.backlog().dropped..2000).await;
    assert_eq!(get_spool_status(&lina).dropped, producer.backlog().dropped);
}

#[tokio::test]
async fn drop_oldest_preserves_order_and_counts_while_forwarding() {
    let fixture = Fixture::new();
    let builder = fixture.create_builder().durability(Durability::Process).max_spool(128 << 10);
    let lina = builder.when_full(WhenFull::DropOldest).open().await.unwrap();
    send_messages(&lina, "q", (0..30_000).map(|number| create_padded_message(number, 200))).await;

    let messages = receive_until(&lina, "q", |message| parse_number(message) == 29_999).await;
    assert!(messages.iter().map(parse_number).is_sorted_by(|previous, next| previous < next));
    let spool_status = get_spool_status(&lina);
    assert_eq!(spool_status.forwarded + spool_status.dropped, 30_000);
    assert!(spool_status.forwarded <= messages.len() as u64);
}

#[tokio::test(flavor = "multi_thread")]
async fn large_message_reserves_space_despite_concurrent_senders() {
    async fn send_continuously(producer: Producer) {
        while producer.send(create_numbered_message(0)).await.is_ok() {
            tokio::time::sleep(Duration::from_micros(100)).await;
        }
    }

    let fixture = Fixture::with_broker_down();
    let builder = fixture.create_builder().durability(Durability::Process).max_spool(64 << 20);
    let lina = builder.open().await.unwrap();
    let producer = lina.producer("q").await.unwrap();
    let _senders: JoinSet<_> = (0..8).map(|_| send_continuously(producer.clone())).collect();
    for _ in 0..3 {
        producer.try_send(Message::new(vec![0; (12 << 20) - 100])).await.unwrap();
    }
}
