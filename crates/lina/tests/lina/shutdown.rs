//! `Lina::shutdown`, and closing unused producers.

use std::time::Instant;

use lina::ErrorKind;

use crate::support::*;

#[tokio::test]
async fn shutdown_waits_for_running_handlers_and_requeues_other_messages() {
    let harness = create_harness_with((0..100).map(create_numbered_message)).await;
    let (start_log, handler_start_log) = EventLog::new_pair();
    let (end_log, handler_end_log) = EventLog::new_pair();
    let handler = async move |_| {
        handler_start_log.push(());
        tokio::time::sleep(SETTLE_DELAY).await;
        handler_end_log.push(());
        Ok(())
    };
    let shutdown_future = async {
        start_log.clone().wait_for_len(4).await;
        harness.lina().shutdown(WAIT_TIMEOUT).await;
    };
    let consumer_future = harness.lina().consumer("q").concurrency(4).run(handler);
    let (result, ()) = tokio::join!(consumer_future, shutdown_future);
    result.unwrap();

    assert_eq!(start_log.len(), end_log.len());
    assert_eq!(get_ready_count(harness.lina(), "q").await, 100 - end_log.len() as u64);
}

#[tokio::test]
async fn shutdown_closes_unpolled_stream_and_sends_its_acks() {
    let fixture = Fixture::new();
    let lina = fixture.open_lina().await;
    send_messages(&lina, "q", (0..3).map(create_numbered_message)).await;
    let mut deliveries = lina.consumer("q").stream().unwrap();
    deliveries.receive().await.unwrap().unwrap().ack();

    let started_at = Instant::now();
    lina.shutdown(WAIT_TIMEOUT).await;
    assert!(started_at.elapsed() < WAIT_TIMEOUT / 2);
    assert_eq!(get_ready_count(&fixture.open_lina().await, "q").await, 2);
    assert!(deliveries.receive().await.unwrap().is_none());
}

#[tokio::test]
async fn shutdown_waits_for_unacked_delivery() {
    let fixture = Fixture::new();
    let lina = fixture.open_lina().await;
    send_messages(&lina, "q", [create_numbered_message(0)]).await;
    let mut deliveries = lina.consumer("q").stream().unwrap();
    let delivery = deliveries.receive().await.unwrap().unwrap();
    let delayed_ack = async {
        tokio::time::sleep(SETTLE_DELAY).await;
        delivery.ack();
    };
    tokio::join!(lina.shutdown(WAIT_TIMEOUT), delayed_ack);
    let info = fixture.open_lina().await.inspect("q").await.unwrap().unwrap();
    assert_eq!(info.ready, 0);
    assert_eq!(info.held, Some(0));
}

#[tokio::test]
async fn bridge_fails_when_destination_shuts_down() {
    let source = create_harness_with([create_numbered_message(0)]).await;
    let destination = open_in_memory().await;
    let shutdown_future = async {
        wait_until("the message is bridged", async || {
            get_ready_count(&destination, "q").await == 1
        })
        .await;
        destination.shutdown(WAIT_TIMEOUT).await;
    };
    let bridge_future = with_timeout(source.lina().consumer("q").bridge(&destination, "q"));
    let (result, ()) = tokio::join!(bridge_future, shutdown_future);
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn unused_drained_producers_are_closed() {
    let fixture = Fixture::new();
    let lina = fixture.open_lina().await;
    let is_slot_locked = |queue: &str| {
        let spool = lina.spools().unwrap().into_iter().find(|spool| spool.queue() == queue);
        let mut entries = std::fs::read_dir(spool.unwrap().path()).unwrap().flatten();
        let slot_path = entries.find(|entry| entry.path().is_dir()).unwrap().path();
        std::fs::File::open(slot_path).unwrap().try_lock().is_err()
    };

    send_messages(&lina, "unused", [create_numbered_message(0)]).await;
    let _producer = lina.producer("referenced").await.unwrap();
    fixture.broker.set_down(true);
    lina.producer("backlogged").await.unwrap().send(create_numbered_message(0)).await.unwrap();

    // Another `Lina` is dropped with a backlog, which the producer in `lina` must forward.
    fixture
        .open_lina()
        .await
        .producer("orphaned")
        .await
        .unwrap()
        .send(create_numbered_message(0))
        .await
        .unwrap();
    lina.producer("orphaned").await.unwrap();

    lina.close_unused_producers();
    assert!(is_slot_locked("orphaned"));
    assert_eq!(["unused", "referenced", "backlogged"].map(is_slot_locked), [false, true, true]);

    fixture.broker.set_down(false);
    send_messages(&lina, "unused", [create_numbered_message(1)]).await;
    assert_received_in_order(&lina, "unused", 0..2).await;
}

#[tokio::test]
async fn unused_producer_stays_open_while_overflow_spool_has_backlog() {
    let fixture = RingFixture::new(2);
    fixture.brokers[0].set_down(true);
    let lina = fixture.open_lina(&[0, 1]).await;
    let producer = lina.producer("q").await.unwrap();
    producer.send_batch((0..200).map(create_keyed_message)).await.unwrap();
    wait_until("the main spool is drained", async || producer.is_drained()).await;
    drop(producer);

    lina.close_unused_producers();
    fixture.brokers[0].set_down(false);
    wait_until("the overflow spool is forwarded", async || get_spool_status(&lina).waiting == 0)
        .await;
    fixture.assert_node_has_owned_messages(&[0, 1], 0, 0..200).await;
}
