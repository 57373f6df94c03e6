//! Tests of the transitions that involve several parts of the dispatcher.

use std::collections::HashMap;
use std::time::Duration;

use lina_core::transport::{Ack, Delivery, Tag};
use lina_core::{Error, ErrorKind, Message};

use super::{TestClock, TestObserver, create_settings, list_tags};
use crate::consumer::dispatch::crash_counts::compute_fingerprint;
use crate::consumer::dispatch::pause::COPY_TAG;
use crate::consumer::dispatch::{
    AckTrigger, CrashCounts, DispatchSettings, Dispatcher, Job, JobDisposition, MAX_CRASH_COUNT,
};
use crate::consumer::failure::{Failure, JobError};
use crate::consumer::now::Now;

const PREFETCH: usize = 100;

struct Fixture {
    dispatcher: Dispatcher<TestObserver>,
    clock: TestClock,
}

fn create_message(id: u64, key: &str) -> Message {
    Message::new("body").with_id(id.to_string()).with_key(key)
}

impl Fixture {
    fn new(settings: DispatchSettings) -> Self {
        let clock = TestClock::new();
        Self {
            dispatcher: Dispatcher::new(settings, None, TestObserver::default(), 0, &clock.now()),
            clock,
        }
    }

    fn admit_message(&mut self, tag: Tag, message: Message) {
        assert!(self.dispatcher.admit_delivery(Delivery { tag, message, defect: None }).is_none());
    }

    /// Admits one message for each of `keys`. The tags and ids start at 1.
    fn admit_keys(&mut self, keys: &[&str]) {
        for (tag, key) in (1..).zip(keys) {
            self.admit_message(tag, create_message(tag, key));
        }
    }

    fn advance_time(&mut self, duration: Duration) {
        self.clock.advance(duration);
        self.dispatcher.advance_time(&self.clock.now());
    }

    #[track_caller]
    fn take_job(&mut self, expected_tags: &[Tag]) -> Job {
        let mut job = Job::default();
        self.dispatcher.take_job(&mut job, &self.clock.now());
        assert_eq!(list_tags(&job.deliveries), expected_tags);
        job
    }

    #[track_caller]
    fn assert_no_job(&mut self) {
        self.take_job(&[]);
    }

    fn complete_job(&mut self, mut job: Job, result: Result<(), JobError>) -> JobDisposition {
        self.dispatcher.complete_job(&mut job, result, &self.clock.now())
    }

    #[track_caller]
    fn run_job(&mut self, expected_tags: &[Tag], result: Result<(), JobError>) -> JobDisposition {
        let job = self.take_job(expected_tags);
        self.complete_job(job, result)
    }

    fn take_acks(&mut self) -> Vec<Ack> {
        self.dispatcher.take_acks(AckTrigger::Close, PREFETCH, &self.clock.now())
    }
}

fn unavailable_result() -> Result<(), JobError> {
    Err(Failure::unavailable("database is down").into())
}

#[test]
fn successful_message_needs_no_clock_read() {
    for max_batch_size in [1, 10] {
        let mut fixture = Fixture::new(create_settings(4, max_batch_size));
        fixture.admit_keys(&["a", "b"]);
        let now = Now::lazy();
        let mut job = Job::default();
        while fixture.dispatcher.take_job(&mut job, &now) {
            fixture.dispatcher.complete_job(&mut job, Ok(()), &now);
        }
        assert_eq!(fixture.take_acks(), [Ack::Through(2)]);
        assert!(!now.is_evaluated());
    }
}

#[test]
fn failed_batch_is_halved_until_one_message_fails() {
    let mut fixture = Fixture::new(create_settings(1, 4));
    fixture.admit_keys(&["a", "b", "c", "d"]);
    let create_error = || Err(Failure::permanent("invalid order").into());
    assert!(matches!(fixture.run_job(&[1, 2, 3, 4], create_error()), JobDisposition::Ended));
    fixture.run_job(&[1, 2], Ok(()));
    assert!(matches!(fixture.run_job(&[3, 4], create_error()), JobDisposition::Ended));
    assert!(matches!(fixture.run_job(&[3], create_error()), JobDisposition::DeadLetter(_)));
    assert_eq!(fixture.take_acks(), [Ack::Through(2)]);
}

#[test]
fn partially_completed_batch_requeues_remainder() {
    let mut fixture = Fixture::new(create_settings(4, 4));
    fixture.admit_keys(&["a", "b", "b", "c"]);
    fixture.run_job(&[1, 2, 3, 4], Err(JobError::PartiallyCompleted(2)));
    assert_eq!(fixture.take_acks(), [Ack::Through(2)]);
    fixture.take_job(&[3, 4]);
    fixture.assert_no_job();
}

#[test]
fn success_after_reconnect_acknowledges_redelivery_without_running_it() {
    let mut fixture =
        Fixture::new(DispatchSettings { max_message_count: 5, ..create_settings(4, 1) });
    fixture.admit_keys(&["a"]);
    let job = fixture.take_job(&[1]);
    fixture.dispatcher.discard_deliveries();
    fixture.admit_keys(&["a"]);

    fixture.complete_job(job, Ok(()));
    assert_eq!(fixture.take_acks(), []);
    fixture.assert_no_job();
    assert_eq!(fixture.take_acks(), [Ack::Through(1)]);
    assert_eq!(fixture.dispatcher.remaining_message_count(), 4);
}

#[test]
fn revoked_and_overdue_deliveries_are_skipped() {
    let mut fixture = Fixture::new(create_settings(4, 1));
    let deadline = fixture.clock.now().instant().into_std();
    fixture.admit_message(1, create_message(1, "a"));
    fixture.admit_message(2, create_message(2, "b").with_deadline(Some(deadline)));
    fixture.admit_message(3, create_message(3, "c"));
    fixture.dispatcher.revoke_deliveries(vec![1]);
    fixture.take_job(&[3]);
    assert_eq!(fixture.take_acks(), [Ack::Through(2)]);
}

#[test]
fn expired_message_is_not_batched() {
    let mut fixture = Fixture::new(create_settings(4, 10));
    let expiry = fixture.clock.now().system_time();
    fixture.admit_message(1, create_message(1, "a"));
    fixture.admit_message(2, create_message(2, "b").with_expiry(Some(expiry)));
    fixture.take_job(&[1]);
    fixture.take_job(&[2]);
}

#[test]
fn delivery_at_limit_bypasses_pause() {
    let mut fixture = Fixture::new(create_settings(1, 1));
    fixture.admit_keys(&["a"]);
    fixture.run_job(&[1], unavailable_result());

    let defect = Some(Error::new(ErrorKind::DeliveryLimit, "delivered 20 times"));
    let delivery = Delivery { tag: 2, message: create_message(2, "a"), defect };
    let job = fixture.dispatcher.admit_delivery(delivery).unwrap();
    assert_eq!(list_tags(&job.deliveries), [2]);
}

#[test]
fn suspect_runs_with_no_other_job() {
    let mut fixture = Fixture::new(create_settings(4, 1));
    let counts = [(2, 0), (3, MAX_CRASH_COUNT)]
        .map(|(id, count)| (compute_fingerprint(&create_message(id, "")), count));
    fixture.dispatcher.crash_counts = Some(CrashCounts::new(HashMap::from(counts)));
    fixture.admit_keys(&["a", "b", "c", "d"]);

    for (tag, is_poison) in [(1, false), (2, false), (3, true)] {
        let job = fixture.take_job(&[tag]);
        assert_eq!(job.deliveries[0].defect.is_some(), is_poison);
        fixture.assert_no_job();
        fixture.complete_job(job, Ok(()));
    }
}

#[test]
fn message_that_stays_unavailable_blocks_only_its_key() {
    let mut fixture = Fixture::new(create_settings(4, 1));
    fixture.admit_keys(&["a", "a", "b", "c"]);
    fixture.run_job(&[1], unavailable_result());
    assert_eq!(fixture.dispatcher.pause_reason(), Some("database is down"));
    fixture.assert_no_job();

    fixture.advance_time(Duration::from_millis(100));
    fixture.run_job(&[3], Ok(()));
    fixture.run_job(&[1], unavailable_result());
    assert_eq!(fixture.dispatcher.pause_reason(), None);
    fixture.take_job(&[4]);
    fixture.assert_no_job();
}

#[test]
fn long_pause_releases_deliveries_unless_ordered() {
    for is_ordered in [false, true] {
        let mut settings = create_settings(1, 1);
        settings.scheduling.is_ordered = is_ordered;
        let release_after = settings.release_after;
        let mut fixture = Fixture::new(settings);
        fixture.admit_keys(&["a"]);
        fixture.run_job(&[1], unavailable_result());
        fixture.advance_time(release_after);
        assert_eq!(fixture.dispatcher.should_release(&fixture.clock.now()), !is_ordered);
    }
}

#[test]
fn successful_copy_ends_release_without_ack() {
    let mut fixture = Fixture::new(create_settings(1, 1));
    fixture.admit_keys(&["a", "b"]);
    fixture.run_job(&[1], unavailable_result());
    fixture.advance_time(Duration::from_secs(60));
    fixture.dispatcher.release_deliveries(&fixture.clock.now());
    assert!(fixture.dispatcher.is_released());

    fixture.run_job(&[COPY_TAG], Ok(()));
    assert!(!fixture.dispatcher.is_released());
    assert_eq!(fixture.take_acks(), []);
    fixture.admit_keys(&["a", "b"]);
    fixture.take_job(&[2]);
}

#[test]
fn revoked_delivery_is_not_batched_after_unavailable_failure() {
    let mut fixture = Fixture::new(create_settings(4, 4));
    fixture.admit_keys(&["a", "a", "a", "a"]);
    let job = fixture.take_job(&[1, 2, 3, 4]);
    fixture.dispatcher.revoke_deliveries(vec![3, 4]);
    fixture.complete_job(job, unavailable_result());

    fixture.advance_time(Duration::from_millis(100));
    fixture.run_job(&[1], Ok(()));
    fixture.run_job(&[2], Ok(()));
    fixture.assert_no_job();
}

#[test]
fn revoked_delivery_is_not_copied_for_probes() {
    let mut fixture = Fixture::new(create_settings(4, 1));
    fixture.admit_keys(&["a", "a", "b"]);
    fixture.run_job(&[1], unavailable_result());
    fixture.advance_time(Duration::from_millis(100));
    fixture.run_job(&[3], unavailable_result());
    fixture.dispatcher.revoke_deliveries(vec![1, 2]);

    fixture.advance_time(Duration::from_secs(60));
    fixture.dispatcher.release_deliveries(&fixture.clock.now());
    let probe = fixture.take_job(&[COPY_TAG]);
    assert_eq!(probe.deliveries[0].message.id(), create_message(3, "b").id());
}

#[test]
fn suspect_still_runs_alone_after_dead_letter_at_delivery_limit() {
    let mut fixture = Fixture::new(create_settings(4, 1));
    let counts = HashMap::from([(compute_fingerprint(&create_message(1, "a")), 0)]);
    fixture.dispatcher.crash_counts = Some(CrashCounts::new(counts));
    fixture.admit_keys(&["a", "b"]);
    let suspect_job = fixture.take_job(&[1]);

    let defect = Some(Error::new(ErrorKind::DeliveryLimit, "delivered 20 times"));
    let delivery = Delivery { tag: 3, message: create_message(3, "c"), defect };
    let mut dead_letter_job = fixture.dispatcher.admit_delivery(delivery).unwrap();
    fixture.dispatcher.start_dead_lettering(&mut dead_letter_job);
    fixture.assert_no_job();

    fixture.complete_job(suspect_job, Ok(()));
    fixture.take_job(&[2]);
}

#[test]
fn last_attempt_after_reconnect_reports_blocked_key_only_if_configured() {
    use crate::consumer::dispatch::KeyBlockCause::{AttemptsExhausted, Retrying};

    for (blocks_key, expected) in [(false, Retrying), (true, AttemptsExhausted)] {
        let mut settings = create_settings(4, 1);
        settings.retry.blocks_key = blocks_key;
        let mut fixture = Fixture::new(settings);
        fixture.admit_keys(&["a"]);
        let job = fixture.take_job(&[1]);
        fixture.dispatcher.discard_deliveries();

        let result = Err(Failure::permanent("invalid order").into());
        assert!(matches!(fixture.complete_job(job, result), JobDisposition::Ended));
        assert_eq!(fixture.dispatcher.observer().last_block_cause.get(), Some(expected));
    }
}

#[test]
fn release_without_copies_keeps_tags_of_next_subscription() {
    let mut fixture = Fixture::new(create_settings(4, 1));
    fixture.admit_keys(&["a"]);
    fixture.run_job(&[1], unavailable_result());
    fixture.dispatcher.revoke_deliveries(vec![1]);
    fixture.advance_time(Duration::from_secs(60));
    fixture.dispatcher.release_deliveries(&fixture.clock.now());
    assert!(!fixture.dispatcher.is_released());

    fixture.admit_keys(&["a"]);
    fixture.advance_time(Duration::from_secs(600));
    assert_eq!(fixture.dispatcher.ack_tracker().list_unacked_tags(), [1]);
}
