//! Deleting the data directory while it is in use, and mapping queue names to paths in it.

use std::fs;
use std::path::Path;
use std::time::Duration;

use lina::{Durability, ErrorKind, Failure, Producer};

use crate::support::*;

/// Sends consecutive numbers from `first_number` until a send fails. Returns the rejected number.
async fn send_until_storage_error(producer: &Producer, first_number: u64) -> u64 {
    let mut next_number = first_number;
    wait_until("a send fails", async || {
        match producer.send(create_numbered_message(next_number)).await {
            Ok(_) => {
                next_number += 1;
                false
            }
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::Storage);
                assert!(error.to_string().contains("deleted or moved"), "{error}");
                true
            }
        }
    })
    .await;
    next_number
}

fn remove_segments(directory: &Path) {
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            remove_segments(&path);
        } else if path.extension().is_some_and(|extension| extension == "log") {
            fs::remove_file(path).unwrap();
        }
    }
}

#[tokio::test]
async fn deleted_spool_rejects_sends_and_forwards_accepted_messages() {
    let deletions: [fn(&Path); 3] = [
        |directory| fs::remove_dir_all(directory).unwrap(),
        |directory| fs::rename(directory.join("spools"), directory.join("moved")).unwrap(),
        remove_segments,
    ];
    for delete_spool in deletions {
        for durability in [Durability::Disk, Durability::Process] {
            let fixture = Fixture::new();
            let lina = fixture.create_builder().durability(durability).open().await.unwrap();
            let producer = lina.producer("q").await.unwrap();
            producer.send(create_numbered_message(0)).await.unwrap();
            producer.flush(WAIT_TIMEOUT).await.unwrap();

            delete_spool(fixture.directory.path());
            let rejected_number = send_until_storage_error(&producer, 1).await;
            assert!(producer.has_stopped());

            producer.flush(WAIT_TIMEOUT).await.unwrap();
            send_messages(&lina, "q", [create_numbered_message(rejected_number)]).await;
            assert_received_in_order(&lina, "q", 0..rejected_number + 1).await;
        }
    }
}

#[tokio::test]
async fn idle_spool_rejects_first_send_after_deletion() {
    let fixture = Fixture::with_broker_down();
    let producer = fixture.open_lina().await.producer("q").await.unwrap();
    producer.send(create_numbered_message(0)).await.unwrap();
    // Maintenance stops polling a slot after 3 s without a change.
    tokio::time::sleep(Duration::from_secs(5)).await;
    fs::remove_dir_all(fixture.directory.path()).unwrap();
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(
        producer.send(create_numbered_message(1)).await.unwrap_err().kind(),
        ErrorKind::Storage
    );
}

#[tokio::test]
async fn any_queue_name_stays_inside_data_directory() {
    let parent_directory = tempfile::tempdir().unwrap();
    let data_directory = parent_directory.path().join("data");
    let lina = lina::Lina::builder().data(&data_directory).open().await.unwrap();
    let longest_name = "é".repeat(127);
    let names = [
        "orders eu",
        "billing/invoices",
        "billing_invoices",
        "worker1@host",
        "Shop.Events:Placed+V2",
        "größe",
        "..",
        "../../outside",
        "/absolute",
        "a'; DROP TABLE queues; --",
        &longest_name,
    ];
    for (index, name) in (0..).zip(names) {
        send_messages(&lina, name, [create_numbered_message(index)]).await;
    }

    for (index, name) in (0..).zip(names) {
        let (log, handler_log) = EventLog::new_pair();
        let handler = async move |_| {
            handler_log.push(());
            Err(Failure::permanent("rejected"))
        };
        lina.consumer(name).until(log.wait_for_len(1)).run(handler).await.unwrap();
        let letters = list_dead_letters(&lina, name).await;
        assert!(letters.iter().map(|letter| parse_number(&letter.message)).eq([index]), "{name}");
    }

    assert_eq!(fs::read_dir(parent_directory.path()).unwrap().count(), 1);
    let mut spool_queues: Vec<_> =
        lina.spools().unwrap().iter().map(|spool| spool.queue().to_owned()).collect();
    let mut expected = names.to_vec();
    spool_queues.sort();
    expected.sort_unstable();
    assert_eq!(spool_queues, expected);
}
