//! Consumers, dead letters and workers on a ring.

use std::collections::BTreeSet;
use std::time::Duration;

use lina::Failure;
use lina::admin::Decision;
use tokio_util::task::AbortOnDropHandle;

use crate::actions::{Job, create_job, unwrap_outputs};
use crate::support::*;

#[tokio::test]
async fn consumer_reads_all_nodes_and_tolerates_node_outage() {
    let fixture = RingFixture::new(3);
    let lina = fixture.open_lina(THREE_NODES).await;
    send_messages(&lina, "q", (0..3000).map(create_keyed_message)).await;
    fixture.brokers[0].set_down(true);
    fixture.brokers[2].lose_acks(2);

    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |message| {
        handler_log.push(parse_number(&message));
        Ok(())
    };
    let consumer = lina.consumer("q").concurrency(8).ordered();
    let _consumer_task = AbortOnDropHandle::new(tokio::spawn(consumer.run(handler)));
    let count_distinct = || BTreeSet::from_iter(log.entries()).len();
    let reachable_count = 3000 - list_owned_numbers(THREE_NODES, 0, 0..3000).len();
    wait_until("nodes 1 and 2 are consumed", async || count_distinct() == reachable_count).await;
    fixture.brokers[0].set_down(false);
    wait_until("all nodes are consumed", async || count_distinct() == 3000).await;

    // Each key is in order, apart from duplicates.
    let mut next_number_by_key: Vec<_> = (0..KEY_COUNT).collect();
    for number in log.entries() {
        let next_number = &mut next_number_by_key[(number % KEY_COUNT) as usize];
        assert!(number <= *next_number, "message {number} was handled before {next_number}");
        *next_number = (*next_number).max(number + KEY_COUNT);
    }

    // Node 1 had no fault, so it delivers no duplicates.
    let node_1_numbers = list_owned_numbers(THREE_NODES, 1, 0..3000);
    let node_1_delivery_count =
        log.entries().iter().filter(|number| node_1_numbers.contains(number)).count();
    assert_eq!(node_1_delivery_count, node_1_numbers.len());

    wait_until("all messages are acked", async || {
        let info = lina.inspect("q").await.unwrap();
        info.is_some_and(|info| info.ready == 0 && info.held == Some(0))
    })
    .await;
}

#[tokio::test]
async fn prefetched_messages_do_not_start_after_their_node_disconnects() {
    let fixture = RingFixture::new(2);
    let lina = fixture.open_lina(&[0, 1]).await;
    let numbers = list_owned_numbers(&[0, 1], 0, 0..KEY_COUNT);
    let key = compute_key(numbers[0]);
    send_messages(
        &lina,
        "q",
        numbers.iter().map(|number| create_numbered_message(*number).with_key(key.clone())),
    )
    .await;

    let (log, handler_log) = EventLog::new_pair();
    let broker = fixture.brokers[0].clone();
    let handler_lina = lina.clone();
    let handler = async move |message| {
        handler_log.push(parse_number(&message));
        let is_prefetched = async move || get_ready_count(&handler_lina, "q").await == 0;
        wait_until("all messages are prefetched", is_prefetched).await;
        broker.set_down(true);
        // The consumer must discard the node's deliveries before this handler unblocks their key.
        tokio::time::sleep(Duration::from_millis(2500)).await;
        Ok(())
    };
    let consumer = lina.consumer("q").concurrency(64).until_idle(SETTLE_DELAY * 3);
    with_timeout(consumer.run(handler)).await.unwrap();
    assert_eq!(log.entries(), numbers[..1]);
}

#[tokio::test]
async fn dead_letters_are_listed_and_replayed_on_all_nodes() {
    let fixture = RingFixture::new(3);
    let lina = fixture.open_lina(THREE_NODES).await;
    send_messages(&lina, "q", (0..60).map(create_keyed_message)).await;
    let consumer = lina.consumer("q").concurrency(4).until_idle(SETTLE_DELAY);
    consumer.run(async |_| Err(Failure::permanent("rejected"))).await.unwrap();
    assert_eq!(lina.inspect_dead_letters("q").await.unwrap().unwrap().ready, 60);

    fixture.brokers[0].set_down(true);
    assert!(lina.inspect_dead_letters("q").await.unwrap().unwrap().is_lower_bound);
    let mut listed_count = 0;
    let count_letter = |_: &_| {
        listed_count += 1;
        Decision::Keep
    };
    assert!(lina.dead_letters("q", count_letter).await.is_err());
    assert_eq!(listed_count, 60 - list_owned_numbers(THREE_NODES, 0, 0..60).len());

    fixture.brokers[0].set_down(false);
    lina.dead_letters("q", |_| Decision::Replay).await.unwrap();
    flush_spool(&lina, "q").await;
    assert_eq!(get_ready_count(&lina, "q").await, 60);
    assert!(list_dead_letters(&lina, "q").await.is_empty());
}

#[tokio::test]
async fn calls_complete_when_node_fails() {
    let fixture = RingFixture::new(3);
    let lina = fixture.open_lina(THREE_NODES).await;
    let broker = fixture.brokers[1].clone();
    let worker = lina.worker("jobs").on(async move |job: Job| {
        if job.number == 350 {
            broker.set_down(true);
        }
        Ok(job.number)
    });
    let _worker_task = AbortOnDropHandle::new(tokio::spawn(worker.run()));

    // The calls run before, during and after the failure of node 1.
    for numbers in [0..300, 300..900, 900..1000] {
        let jobs = numbers.clone().map(create_job);
        let outcomes = lina.caller("jobs").send_all(jobs, WAIT_TIMEOUT).await.unwrap();
        assert_eq!(unwrap_outputs(outcomes), Vec::from_iter(numbers));
    }
}
