//! The embedded queue on disk: space reclamation, leases, and database errors.

use std::fs;
use std::path::Path;
use std::time::Duration;

use lina::transport::{Destination, Embedded, Source, Transport};
use lina::{ErrorKind, Lina};

use crate::support::*;

/// Returns the total size in bytes of the entries in `directory`, without recursing.
fn get_directory_size(directory: &Path) -> u64 {
    fs::read_dir(directory)
        .unwrap()
        .filter_map(|entry| entry.unwrap().metadata().ok())
        .map(|metadata| metadata.len())
        .sum()
}

#[tokio::test]
async fn disk_space_is_reclaimed_while_consumer_runs() {
    const MAX_FINAL_SIZE: u64 = 1 << 20;
    let (directory, lina) = open_embedded().await;
    send_messages(&lina, "q", (0..4000).map(|number| create_padded_message(number, 10_000))).await;
    let queue_directory = directory.path().join("queue");
    assert!(get_directory_size(&queue_directory) > 40_000_000);

    // The stop signal records the size, so that it is measured before the consumer stops.
    let (size_log, signal_log) = EventLog::new_pair();
    let stop_signal = async move {
        create_stop_signal(|| get_directory_size(&queue_directory) < MAX_FINAL_SIZE).await;
        signal_log.push(get_directory_size(&queue_directory));
    };
    lina.consumer("q").until(stop_signal).run(async |_| Ok(())).await.unwrap();
    assert!(size_log.entries()[0] < MAX_FINAL_SIZE);
}

#[tokio::test]
async fn expired_lease_causes_redelivery_and_renewal_error() {
    let (directory, lina) = open_embedded().await;
    send_messages(&lina, "q", (0..5).map(|number| create_numbered_message(number).with_key("k")))
        .await;
    let source = Source::Shared("q".parse().unwrap());
    let mut stalled_subscription =
        Embedded::in_folder(directory.path().join("queue")).subscribe(&source, 2).await.unwrap();
    assert_eq!(stalled_subscription.receive(2).await.unwrap().len(), 2);

    assert_received_in_order(&lina, "q", 0..5).await;
    let error = stalled_subscription.renew_leases(&[1, 2]).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
}

#[tokio::test]
async fn handler_runs_once_when_slower_than_lease_timeout() {
    let (directory, lina) = open_embedded().await;
    let competing_lina = Lina::builder().data(&directory).open().await.unwrap();
    send_messages(&lina, "q", [create_numbered_message(0)]).await;
    let (start_log, handler_start_log) = EventLog::new_pair();
    let (end_log, handler_end_log) = EventLog::new_pair();
    let slow_handler = async move |_| {
        handler_start_log.push(());
        // A lease that is not renewed expires during this delay.
        tokio::time::sleep(Duration::from_secs(6)).await;
        handler_end_log.push(());
        Ok(())
    };
    let run_consumer = |lina: &Lina| {
        lina.consumer("q").until(end_log.clone().wait_for_len(1)).run(slow_handler.clone())
    };
    tokio::try_join!(run_consumer(&lina), run_consumer(&competing_lina)).unwrap();

    assert_eq!(start_log.len(), 1);
    assert_eq!(get_ready_count(&lina, "q").await, 0);
}

#[tokio::test]
async fn deleted_database_is_recreated_on_next_publish() {
    let (directory, lina) = open_embedded().await;
    send_messages(&lina, "q", [create_numbered_message(0)]).await;
    fs::remove_dir_all(directory.path().join("queue")).unwrap();
    send_messages(&lina, "q", [create_numbered_message(1)]).await;

    let second_lina = Lina::builder().data(&directory).open().await.unwrap();
    assert_received_in_order(&second_lina, "q", 1..2).await;
}

#[tokio::test]
async fn database_of_newer_format_is_rejected_and_not_modified() {
    // The offset of the least significant byte of `user_version` in the SQLite file header.
    const VERSION_OFFSET: usize = 63;
    let (directory, lina) = open_embedded().await;
    let transport = Embedded::in_folder(directory.path().join("queue"));
    transport.declare(&"q".parse().unwrap(), None).await.unwrap();
    drop(transport);
    let path = directory.path().join("queue/queue.db");
    wait_until("the database is closed", async || !path.with_extension("db-wal").exists()).await;

    let mut bytes = fs::read(&path).unwrap();
    bytes[VERSION_OFFSET] = 2;
    fs::write(&path, &bytes).unwrap();
    assert_eq!(lina.declare("q", None).await.unwrap_err().kind(), ErrorKind::NewerFormat);
    assert!(fs::read(&path).unwrap() == bytes, "{path:?} was modified");
}

#[tokio::test]
async fn failed_write_does_not_roll_back_group_commit() {
    let (directory, lina) = open_embedded().await;
    let transport = Embedded::in_folder(directory.path().join("queue"));
    lina.declare("q", None).await.unwrap();
    let try_publish = async |number: u64| {
        let queue = if number % 3 == 1 { "missing" } else { "q" };
        let destination = Destination::Queue(queue.into());
        let mut publisher = transport.publisher().await.unwrap();
        publisher.publish(&destination, vec![create_numbered_message(number)]).await.is_ok()
    };
    let successes = futures_util::future::join_all((0..300).map(try_publish)).await;

    assert!(successes.into_iter().eq((0..300).map(|number| number % 3 != 1)));
    assert_eq!(get_ready_count(&lina, "q").await, 200);
}
