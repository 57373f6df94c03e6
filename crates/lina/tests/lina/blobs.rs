//! Large bodies in a directory blob store. The conformance suite tests each broker's size limit.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use lina::admin::{DeadLetter, Decision};
use lina::{Failure, Lina, Message};

use crate::support::*;

/// Returns a `Lina` with a blob threshold of 2000 bytes, and the path of its blob store.
async fn open_with_blob_store(fixture: &Fixture) -> (Lina, PathBuf) {
    let store_path = fixture.directory.path().join("blobs");
    let builder = fixture.create_builder().blob_store(store_path.to_str().unwrap());
    let lina = builder.blob_threshold(2000).open().await.unwrap();
    (lina, store_path)
}

fn list_files(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// Consumes `queue` until it is idle, and returns the length of each body that the handler got.
async fn consume_body_lengths(lina: &Lina, queue: &str) -> Vec<usize> {
    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |message: Message| {
        handler_log.push(message.body().len());
        Ok(())
    };
    lina.consumer(queue).until_idle(SETTLE_DELAY).run(handler).await.unwrap();
    log.entries()
}

#[tokio::test]
async fn forwarder_and_consumer_wait_while_blob_store_is_unavailable() {
    let fixture = Fixture::new();
    let (lina, store_path) = open_with_blob_store(&fixture).await;

    // A regular file at the store's path makes every upload fail.
    fs::write(&store_path, "not a directory").unwrap();
    let producer = lina.producer("q").await.unwrap();
    producer
        .send_batch([create_padded_message(0, 5000), create_numbered_message(1)])
        .await
        .unwrap();
    wait_until("last_error reports the blob store", async || {
        get_spool_status(&lina).last_error.is_some_and(|error| error.contains("blob store"))
    })
    .await;
    assert_eq!(get_ready_count(&lina, "q").await, 0);
    fs::remove_file(&store_path).unwrap();
    producer.flush(WAIT_TIMEOUT).await.unwrap();

    // The outage exceeds the idle timeout. The consumer must neither stop nor dead-letter.
    let moved_path = store_path.with_extension("moved");
    fs::rename(&store_path, &moved_path).unwrap();
    let restore_store = async {
        tokio::time::sleep(SETTLE_DELAY * 3).await;
        fs::rename(&moved_path, &store_path).unwrap();
    };
    let (body_lengths, ()) = tokio::join!(consume_body_lengths(&lina, "q"), restore_store);
    assert_eq!(body_lengths, [5000, 1]);
}

#[tokio::test]
async fn blob_is_retained_for_retries_dead_letters_and_subscriptions_until_pruned() {
    let fixture = Fixture::new();
    let (lina, store_path) = open_with_blob_store(&fixture).await;
    for subscription in ["topic:t/a", "topic:t/b"] {
        lina.declare(subscription, None).await.unwrap();
    }
    send_messages(&lina, "topic:t", [create_padded_message(0, 5000).with_header("h", 1)]).await;

    let consumer = lina.consumer("topic:t/a").attempts(2).backoff(Duration::ZERO, Duration::ZERO);
    consumer.until_idle(SETTLE_DELAY).run(async |_| Err(Failure::retry("rejected"))).await.unwrap();
    let dead_message = list_dead_letters(&lina, "topic:t/a").await.remove(0).message;
    assert_eq!(dead_message.body(), create_padded_message(0, 5000).body());
    assert_eq!(dead_message.headers().count(), 1);

    lina.dead_letters("topic:t/a", |_| Decision::Replay).await.unwrap();
    flush_spool(&lina, "topic:t/a").await;
    assert_eq!(consume_body_lengths(&lina, "topic:t/a").await, [5000]);
    assert_eq!(consume_body_lengths(&lina, "topic:t/b").await, [5000]);

    fs::write(store_path.join("not a blob"), "").unwrap();
    assert_eq!(lina.prune_blobs(Duration::from_secs(3600), false).await.unwrap().blobs, 0);
    let dry_run_summary = lina.prune_blobs(Duration::ZERO, true).await.unwrap();
    assert_eq!(dry_run_summary.bytes, 5000);
    assert_eq!(lina.prune_blobs(Duration::ZERO, false).await.unwrap().blobs, 1);
    assert_eq!(list_files(&store_path), [store_path.join("not a blob")]);
}

#[tokio::test]
async fn unresolvable_blob_reference_is_dead_lettered_and_can_be_replayed() {
    let fixture = Fixture::new();
    let (lina, store_path) = open_with_blob_store(&fixture).await;
    let outside_path = fixture.directory.path().join("secret");
    fs::write(&outside_path, "secret").unwrap();

    // One reference to a corrupt blob, two to a file outside the store, and one to a missing blob.
    send_messages(&lina, "q", [create_padded_message(0, 5000)]).await;
    let blob_path = list_files(&store_path).remove(0);
    fs::write(&blob_path, "corrupt").unwrap();
    let missing_name = format!("sha256-{}", "0".repeat(64));
    let forged_references = ["../secret", outside_path.to_str().unwrap(), &missing_name]
        .map(|blob_name| Message::new("").with_header("lina-blob", blob_name));
    send_messages(&lina, "q", forged_references.into_iter().chain([create_numbered_message(1)]))
        .await;

    assert_eq!(consume_body_lengths(&lina, "q").await, [1]);
    let letters = list_dead_letters(&lina, "q").await;
    let expected_reasons =
        ["fails its checksum", "invalid blob name", "invalid blob name", "is missing"];
    assert_eq!(letters.len(), expected_reasons.len(), "{letters:?}");
    for (letter, expected_reason) in letters.iter().zip(expected_reasons) {
        assert!(letter.reason.contains(expected_reason), "{letter:?}");
    }

    // A `Lina` without a blob store replays the reference, and dead-letters it again.
    fs::write(&blob_path, create_padded_message(0, 5000).body()).unwrap();
    let lina_without_store = fixture.open_lina().await;
    let replay_repaired_blob = |letter: &DeadLetter| {
        if letter.reason.contains("checksum") { Decision::Replay } else { Decision::Purge }
    };
    lina_without_store.dead_letters("q", replay_repaired_blob).await.unwrap();
    flush_spool(&lina_without_store, "q").await;
    assert!(consume_body_lengths(&lina_without_store, "q").await.is_empty());
    let letters = list_dead_letters(&lina_without_store, "q").await;
    assert!(letters[0].reason.contains("blob_store is not set"), "{letters:?}");

    lina.dead_letters("q", |_| Decision::Replay).await.unwrap();
    flush_spool(&lina, "q").await;
    assert_eq!(consume_body_lengths(&lina, "q").await, [5000]);
}

#[tokio::test]
async fn invalid_blob_store_url_error_contains_no_password() {
    let invalid_urls = [
        "ftp://ann:hunter2@host",
        "s3://key:hunter2/x@bucket",
        "s3://k%0Aey:hunter2@bucket",
        "s3://key:hunter2@bucket?size=1",
        "s3://key:hunter2@bucket?endpoint=nowhere",
        "s3://key:hunter2@bucket/a//b",
    ];
    for url in invalid_urls {
        let fixture = Fixture::new();
        let result = fixture.create_builder().blob_store(url).open().await;
        let error = result.expect_err(url).to_string();
        assert!(error.contains("blob_store") && !error.contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn blob_is_not_world_readable_in_existing_directory() {
    let fixture = Fixture::new();
    let (lina, store_path) = open_with_blob_store(&fixture).await;
    fs::create_dir(&store_path).unwrap();
    send_messages(&lina, "q", [create_padded_message(0, 5000)]).await;

    let mode = list_files(&store_path)[0].metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o027, 0, "unexpected mode {mode:o}");
}
