//! Checks of publishing: message fields, order, missing queues and large bodies.

use std::collections::HashSet;
use std::time::{Duration, UNIX_EPOCH};

use lina::admin::{DeadLetter, Decision};
use lina::transport::Source;
use lina::{ErrorKind, Message};

use crate::fixture::{Fixture, assert_unsupported, consume_until, create_builder, send_messages};
use crate::messages::{
    create_message_with_id, create_padded_message, parse_number, parse_numbers, receive_deliveries,
};

/// Header names that Lina or a broker reserves, or that need escaping.
const SPECIAL_HEADER_NAMES: [&str; 16] = [
    "lina-key",
    "lina-id",
    "lina-expires",
    "lina-header-x",
    "CC",
    "x-death",
    "x-delivery-count",
    "amqp-type",
    "lina_id",
    "lina-types",
    "ack",
    "priority",
    "type",
    "JMSXGroupID",
    "reply-to",
    "a b",
];

/// Every field of a message, and headers of every type, are received as they were published. That
/// includes headers whose names Lina or a broker reserves.
pub async fn message_fields_survive_round_trip(fixture: Fixture) {
    let unix_time = |seconds| UNIX_EPOCH + Duration::from_secs(seconds);
    let with_all_fields = Message::new((0..=255).collect::<Vec<u8>>())
        .with_id("id 'ü\"")
        .with_key("schlüssel; --")
        .with_content_type("application/x-test")
        .with_created(unix_time(1_700_000_000))
        .with_expiry(Some(unix_time(7_000_000_000)))
        .with_priority(200)
        .with_correlation_id("call-1")
        .with_reply_to("elsewhere")
        .with_header("text", "a:b\\c")
        .with_header("integer", i64::MIN)
        .with_header("float", 0.1)
        .with_header("bool", true)
        .with_header("bytes", vec![0, 255]);
    let minimal = Message::new("").with_id("i".repeat(300)).with_created(unix_time(1));
    let mut with_special_headers = minimal.clone();
    for name in SPECIAL_HEADER_NAMES {
        with_special_headers = with_special_headers.with_header(name, "mine");
    }
    let sent = vec![with_all_fields, with_special_headers, minimal];

    fixture.transport.declare(&fixture.queue, None).await.unwrap();
    fixture.publish(&fixture.queue, sent.clone()).await;

    let mut subscription = fixture.subscribe(Source::Shared, 10).await;
    let deliveries = receive_deliveries(&mut subscription, sent.len()).await;
    let received: Vec<_> = deliveries.into_iter().map(|delivery| delivery.message).collect();
    assert_eq!(received, sent);
}

/// Batches that are published before earlier batches are confirmed are delivered in order, with
/// increasing tags.
pub async fn pipelined_batches_keep_order(fixture: Fixture) {
    fixture.transport.declare(&fixture.queue, None).await.unwrap();
    let mut publisher = fixture.transport.publisher().await.unwrap();
    let mut confirms = Vec::new();
    for batch_index in 0..20 {
        let messages = (batch_index * 100..(batch_index + 1) * 100).map(|number| {
            create_padded_message(number, if number % 500 == 0 { 300_000 } else { 10 })
        });
        confirms.push(publisher.publish(&fixture.queue, messages.collect()).await.unwrap());
    }
    futures_util::future::try_join_all(confirms).await.unwrap();

    let mut subscription = fixture.subscribe(Source::Shared, 2000).await;
    let deliveries = receive_deliveries(&mut subscription, 2000).await;
    assert_eq!(parse_numbers(&deliveries), Vec::from_iter(0..2000));
    assert!(deliveries.is_sorted_by(|earlier, later| earlier.tag < later.tag));
}

/// A publish to an undeclared queue either creates the queue and stores the message, or fails with
/// [`ErrorKind::Unreachable`] and creates nothing.
pub async fn publish_to_missing_queue_fails_or_is_stored(fixture: Fixture) {
    let mut publisher = fixture.transport.publisher().await.unwrap();
    let result = match publisher.publish(&fixture.queue, vec![create_message_with_id(0)]).await {
        Ok(confirms) => confirms.await.map_err(|publish_error| publish_error.error),
        Err(error) => Err(error),
    };

    let info = fixture.transport.inspect(&fixture.queue).await.unwrap();
    match result {
        Ok(()) => assert_eq!(info.unwrap().ready, 1),
        Err(error) => assert_eq!((error.kind(), info), (ErrorKind::Unreachable, None)),
    }
}

/// A body above the broker's size limit is parked if there is no blob store, and is otherwise
/// delivered through the blob store. The check sends bodies of 5 MiB and 6 MiB.
pub async fn large_body_is_parked_or_sent_through_blob_store(fixture: Fixture) {
    let body_lens = [10, 5 << 20, 10, 6 << 20, 10];
    let create_messages =
        || (0..).zip(body_lens).map(|(number, body_len)| create_padded_message(number, body_len));

    let queue_without_store = format!("{}-no-store", fixture.queue_name());
    send_messages(&fixture.lina, &queue_without_store, create_messages()).await;
    let mut parked_count = 0;
    let count_parked = |letter: &DeadLetter| {
        assert!(letter.reason.contains("blob_store"), "{}", letter.reason);
        parked_count += 1;
        Decision::Keep
    };
    // Parked messages are listed before the dead-letter queue is browsed.
    let result = fixture.lina.dead_letters(&queue_without_store, count_parked).await;
    if fixture.capabilities().browse {
        result.unwrap();
    } else {
        assert_unsupported("browse", result);
    }

    let directory = tempfile::tempdir().unwrap();
    let blob_directory = directory.path().join("blobs");
    let builder = create_builder(&fixture.transport, directory.path());
    let lina = builder.blob_store(blob_directory.to_str().unwrap()).open().await.unwrap();
    send_messages(&lina, fixture.queue_name(), create_messages()).await;
    let mut received =
        consume_until(&lina, fixture.queue_name(), |message| parse_number(message) == 4).await;

    // A batch that is resent after a rejection can contain duplicates.
    let mut seen_numbers = HashSet::new();
    received.retain(|message| seen_numbers.insert(parse_number(message)));
    let expected_bodies = create_messages().map(|message| message.body().clone());
    assert!(
        received.iter().map(Message::body).cloned().eq(expected_bodies),
        "the received bodies differ from the sent bodies"
    );
    let blob_count = std::fs::read_dir(blob_directory).map_or(0, Iterator::count);
    assert_eq!(blob_count, parked_count);
}
