//! Unit tests of the key scheduler.

use std::time::Duration;

use lina_core::Message;
use lina_core::transport::Tag;

use super::{TestClock, list_tags};
use crate::consumer::dispatch::{KeyScheduler, PendingDelivery};

const RETRY_DELAY: Duration = Duration::from_secs(1);

fn create_delivery(tag: Tag, key_hash: Option<u64>) -> PendingDelivery {
    PendingDelivery { key_hash, ..PendingDelivery::new(tag, Message::new(""), None, usize::MAX) }
}

/// Creates a scheduler with one delivery for each of `key_hashes`. The tags start at 1.
fn create_scheduler(key_hashes: &[u64]) -> KeyScheduler {
    let mut scheduler = KeyScheduler::default();
    for (tag, key_hash) in (1..).zip(key_hashes) {
        scheduler.push(create_delivery(tag, Some(*key_hash)));
    }
    scheduler
}

fn take_batch(scheduler: &mut KeyScheduler, max_size: usize) -> Vec<PendingDelivery> {
    let mut batch = Vec::new();
    scheduler.take_batch(&mut batch, max_size, &TestClock::new().now());
    batch
}

fn take_tags(scheduler: &mut KeyScheduler, max_size: usize) -> Vec<Tag> {
    list_tags(&take_batch(scheduler, max_size))
}

#[test]
fn key_is_locked_until_its_batch_completes() {
    let mut scheduler = create_scheduler(&[7, 7, 8]);
    let mut first_batch = take_batch(&mut scheduler, 1);
    assert_eq!(take_tags(&mut scheduler, 10), [3]);
    scheduler.complete_batch(&mut first_batch);
    assert_eq!(take_tags(&mut scheduler, 10), [2]);
}

#[test]
fn batch_groups_deliveries_by_key() {
    assert_eq!(take_tags(&mut create_scheduler(&[7, 8, 7, 8, 9]), 4), [1, 3, 2, 4]);
}

#[test]
fn excluded_delivery_runs_by_itself() {
    let mut scheduler = create_scheduler(&[1, 2, 3, 4, 5]);
    scheduler.exclude_from_batches(|tag| tag == 3);
    assert_eq!(take_tags(&mut scheduler, 10), [1, 2]);
    assert_eq!(take_tags(&mut scheduler, 10), [3]);
    assert_eq!(take_tags(&mut scheduler, 10), [4, 5]);
}

#[test]
fn retry_delays_only_its_own_key() {
    let mut clock = TestClock::new();
    let mut scheduler = create_scheduler(&[7, 7, 8]);
    let retry_at = clock.now().add_delay(RETRY_DELAY);
    let mut batch = take_batch(&mut scheduler, 1);
    scheduler.requeue_batch(&mut batch, Some(retry_at));
    assert_eq!(scheduler.advance_time(&clock.now()), Some(retry_at));
    assert_eq!(take_tags(&mut scheduler, 10), [3]);

    clock.advance(RETRY_DELAY);
    assert_eq!(scheduler.advance_time(&clock.now()), None);
    assert_eq!(take_tags(&mut scheduler, 10), [1, 2]);
}

#[test]
fn stream_retry_restores_tag_order_and_blocks_all_deliveries() {
    let mut clock = TestClock::new();
    let mut scheduler = KeyScheduler::default();
    for tag in 1..=3 {
        scheduler.push(create_delivery(tag, None));
    }
    let mut first_batch = take_batch(&mut scheduler, 1);
    let mut second_batch = take_batch(&mut scheduler, 1);
    scheduler.requeue_in_tag_order(&mut first_batch, Some(clock.now().add_delay(RETRY_DELAY)));
    scheduler.requeue_in_tag_order(&mut second_batch, None);
    assert!(scheduler.is_blocked());

    clock.advance(RETRY_DELAY);
    scheduler.advance_time(&clock.now());
    assert!(!scheduler.is_blocked());
    assert_eq!(take_tags(&mut scheduler, 10), [1, 2, 3]);
}

#[test]
fn suspended_keys_resume_in_rotation() {
    let mut scheduler = create_scheduler(&[7, 8]);
    for expected_tag in [1, 2, 1, 2] {
        scheduler.resume_next_if_none_ready();
        let mut batch = take_batch(&mut scheduler, 1);
        assert_eq!(list_tags(&batch), [expected_tag]);
        scheduler.suspend_batch(&mut batch);
    }
}

#[test]
fn clear_keeps_running_key_locked() {
    let mut scheduler = create_scheduler(&[7, 7, 8]);
    let mut running_batch = take_batch(&mut scheduler, 1);
    scheduler.clear();
    scheduler.push(create_delivery(4, Some(7)));
    assert_eq!(scheduler.ready_count(), 0);

    scheduler.complete_batch(&mut running_batch);
    assert_eq!(take_tags(&mut scheduler, 10), [4]);
}
