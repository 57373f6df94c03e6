//! Forwarding from the spool to a broker that fails, rejects messages or does not respond.

use std::sync::Arc;
use std::time::Duration;

use lina::admin::{DeadLetter, Decision};
use lina::transport::*;
use lina::{Error, ErrorKind, Lina, Message, Result};
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::support::*;

const MAX_BODY_BYTES: usize = 1000;

/// How the mock broker responds to a published batch.
enum MockResponse {
    Confirm,
    Reject(PublishError),
    Hang,
}

/// Receives the message numbers of a batch, and the log of the numbers that the broker has stored.
type PublishHandler = Box<dyn FnMut(&[u64], &EventLog) -> MockResponse + Send>;

/// A transport that passes each published batch to `publish_handler`.
#[derive(Clone)]
struct MockTransport {
    publish_handler: Arc<Mutex<PublishHandler>>,
    stored_log: EventLog,
}

/// Returns the data directory, a `Lina` on a `MockTransport`, and the log of stored numbers.
async fn open_with_mock_transport(
    publish_handler: impl FnMut(&[u64], &EventLog) -> MockResponse + Send + 'static,
) -> (TempDir, Lina, EventLog) {
    let directory = tempfile::tempdir().unwrap();
    let stored_log = EventLog::new();
    let transport = MockTransport {
        publish_handler: Arc::new(Mutex::new(Box::new(publish_handler))),
        stored_log: stored_log.clone(),
    };
    let builder = Lina::builder().data(&directory).transport("mock", transport);
    let lina = builder.broker_timeout(SETTLE_DELAY).open().await.unwrap();
    (directory, lina, stored_log)
}

fn store_batch(batch: &[u64], stored_log: &EventLog) -> MockResponse {
    for number in batch {
        stored_log.push(*number);
    }
    MockResponse::Confirm
}

#[async_trait]
impl Transport for MockTransport {
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    async fn declare(&self, _: &Destination, _: Option<Order>) -> Result<()> {
        Ok(())
    }

    async fn inspect(&self, _: &Destination) -> Result<Option<QueueInfo>> {
        Ok(None)
    }

    async fn publisher(&self) -> Result<Box<dyn Publisher>> {
        Ok(Box::new(self.clone()))
    }

    async fn subscribe(&self, _: &Source, _: usize) -> Result<Box<dyn Subscription>> {
        std::future::pending().await
    }
}

#[async_trait]
impl Publisher for MockTransport {
    fn validate_message(&self, message: &Message) -> Result<()> {
        if message.body().len() > MAX_BODY_BYTES {
            return Err(Error::new(ErrorKind::Undeliverable, "too large"));
        }
        Ok(())
    }

    async fn publish(&mut self, _: &Destination, messages: Vec<Message>) -> Result<Confirms> {
        let batch = parse_message_numbers(&messages);
        let response = self.publish_handler.lock()(&batch, &self.stored_log);
        let confirms: Confirms = match response {
            MockResponse::Confirm => Box::pin(std::future::ready(Ok(()))),
            MockResponse::Reject(error) => Box::pin(std::future::ready(Err(error))),
            MockResponse::Hang => Box::pin(std::future::pending()),
        };
        Ok(confirms)
    }
}

#[tokio::test]
async fn resends_preserve_ids_and_order_after_lost_confirms_and_outages() {
    let fixture = Fixture::new();
    let lina = fixture.open_lina().await;
    let producer = lina.producer("q").await.unwrap();
    for round in 0..20 {
        fixture.broker.lose_confirms(2);
        fixture.broker.set_down(round % 4 == 0);
        producer
            .send_batch((round * 500..(round + 1) * 500).map(create_numbered_message))
            .await
            .unwrap();
        // Keeps this round's faults active while the forwarder runs.
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    producer.flush(WAIT_TIMEOUT).await.unwrap();

    assert!(get_ready_count(&lina, "q").await > 10_000);
    assert_received_in_order(&lina, "q", 0..10_000).await;
    assert_eq!(get_spool_status(&lina).forwarded, 10_000);
}

#[tokio::test]
async fn unresponsive_broker_is_probed_with_single_message() {
    let (batch_size_log, handler_log) = EventLog::new_pair();
    let (_directory, lina, stored_log) = open_with_mock_transport(move |batch, stored_log| {
        handler_log.push(batch.len());
        if handler_log.len() <= 3 { MockResponse::Hang } else { store_batch(batch, stored_log) }
    })
    .await;
    send_messages(&lina, "q", (0..100).map(create_numbered_message)).await;

    assert_eq!(stored_log.entries(), Vec::from_iter(0..100));
    assert_eq!(batch_size_log.entries()[..4], [1; 4]);
}

#[tokio::test]
async fn undeliverable_messages_are_parked_with_reason_without_blocking_others() {
    let (_directory, lina, stored_log) = open_with_mock_transport(store_batch).await;
    let producer = lina.producer("q").await.unwrap();
    let messages = [
        create_numbered_message(0),
        create_padded_message(1, 2 * MAX_BODY_BYTES),
        create_numbered_message(2).with_ttl(Duration::ZERO),
        create_numbered_message(3),
        create_padded_message(4, 2 * MAX_BODY_BYTES),
    ];
    let mut receipts = Vec::new();
    for message in messages {
        receipts.push(producer.enqueue(message).await.unwrap());
    }

    let mut errors = Vec::new();
    for receipt in receipts {
        let error = receipt.forwarded().await.err();
        errors.push(error.map(|error| error.to_string()).unwrap_or_default());
    }
    let too_large = "too large; set blob_store to send large bodies by reference";
    assert_eq!(
        errors,
        ["", too_large, "the message expired before it could be forwarded", "", too_large]
    );
    assert_eq!(stored_log.entries(), [0, 3]);
    assert_eq!(get_spool_status(&lina).parked, 3);
    assert_eq!(get_spool_status(&lina).forwarded, 2);

    // The mock cannot be browsed. That error is returned after the parked messages are processed.
    let replay_if_expired = |letter: &DeadLetter| {
        if letter.reason.contains("expired") { Decision::Replay } else { Decision::Keep }
    };
    let error = lina.dead_letters("q", replay_if_expired).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    producer.flush(WAIT_TIMEOUT).await.unwrap();
    assert_eq!(stored_log.entries(), [0, 3, 2]);
    assert_eq!(get_spool_status(&lina).parked, 2);
    assert_eq!(get_spool_status(&lina).removed, 1);
}

#[tokio::test]
async fn permanent_rejection_parks_only_rejected_message() {
    let (_directory, lina, stored_log) = open_with_mock_transport(|batch, stored_log| {
        let Some(rejected_index) = batch.iter().position(|number| *number == 5) else {
            return store_batch(batch, stored_log);
        };
        store_batch(&batch[..rejected_index], stored_log);
        let error = Error::new(ErrorKind::Undeliverable, "rejected");
        MockResponse::Reject(PublishError::new(rejected_index, error))
    })
    .await;
    send_messages(&lina, "q", (0..10).map(create_numbered_message)).await;

    assert_eq!(stored_log.entries(), [0, 1, 2, 3, 4, 6, 7, 8, 9]);
    assert_eq!(get_spool_status(&lina).parked, 1);
}

#[tokio::test]
async fn forwarder_publishes_single_messages_after_broker_reorders() {
    let (batch_size_log, handler_log) = EventLog::new_pair();
    let mut has_rejected = false;
    let (_directory, lina, stored_log) = open_with_mock_transport(move |batch, stored_log| {
        if has_rejected {
            handler_log.push(batch.len());
        } else if batch.len() > 1 {
            has_rejected = true;
            store_batch(&batch[1..], stored_log);
            let mut rejection =
                PublishError::new(0, Error::new(ErrorKind::Refused, "the queue is full"));
            rejection.reordered = true;
            return MockResponse::Reject(rejection);
        }
        store_batch(batch, stored_log)
    })
    .await;
    send_messages(&lina, "q", (0..200).map(create_numbered_message)).await;

    assert!((0..200).all(|number| stored_log.entries().contains(&number)));
    assert!(batch_size_log.len() > 1);
    assert!(batch_size_log.entries().iter().all(|batch_size| *batch_size == 1));
    assert_eq!(lina.producer("q").await.unwrap().backlog().reorder_count, 1);
}

#[tokio::test]
async fn forwarder_waits_for_missing_queue_when_creation_is_disabled() {
    let fixture = Fixture::new();
    let lina = fixture.create_builder().create_queues(false).open().await.unwrap();
    lina.producer("q").await.unwrap().send(create_numbered_message(0)).await.unwrap();
    wait_until("last_error reports the missing queue", async || {
        get_spool_status(&lina).last_error.is_some_and(|error| error.contains("does not exist"))
    })
    .await;

    lina.declare("q", None).await.unwrap();
    assert_received_in_order(&lina, "q", 0..1).await;
}

#[tokio::test]
async fn forwarder_fails_over_to_backup_when_primary_is_down() {
    let primary = Fixture::with_broker_down();
    let backup = Fixture::new();
    let builder = primary.create_builder().transport("test", backup.broker.clone());
    let lina = builder.open().await.unwrap();
    send_messages(&lina, "q", (0..10).map(create_numbered_message)).await;
    assert_received_in_order(&backup.open_lina().await, "q", 0..10).await;
}

#[tokio::test]
async fn expired_backlog_is_parked_in_few_files() {
    let fixture = Fixture::with_broker_down();
    let lina = fixture.open_lina().await;
    let expired_messages =
        (0..5000).map(|number| create_numbered_message(number).with_ttl(Duration::ZERO));
    send_without_flush(&lina, "q", expired_messages.chain([create_numbered_message(5000)])).await;
    fixture.broker.set_down(false);
    assert_received_in_order(&lina, "q", 5000..5001).await;

    let mut file_count = 0;
    for slot in std::fs::read_dir(lina.spools().unwrap()[0].path()).unwrap() {
        if let Ok(parked_files) = std::fs::read_dir(slot.unwrap().path().join("parked")) {
            file_count += parked_files.count();
        }
    }
    assert_eq!(get_spool_status(&lina).parked, 5000);
    assert!(file_count < 20, "expected fewer than 20 parked files, found {file_count}");
}
