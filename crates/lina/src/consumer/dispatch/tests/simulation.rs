//! Property tests that drive a dispatcher with seeded random actions against a model broker.
//!
//! Each run checks these invariants:
//!
//! - A key is never in two running jobs, and its messages start in order.
//! - No delivery is acknowledged twice, or before its message is handled or dead-lettered. This
//!   includes every delivery that a cumulative ack covers.
//! - The unacknowledged deliveries never exceed the prefetch, and the jobs of a stream by key never
//!   exceed the concurrency.
//! - After the failures stop, every message is acknowledged.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use lina_core::Message;
use lina_core::transport::{Ack, Delivery, Tag};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::{TestClock, TestObserver, create_settings};
use crate::consumer::dispatch::{
    AckTrigger, DeliveryMode, DispatchSettings, Dispatcher, Job, JobDisposition, PendingDelivery,
};
use crate::consumer::failure::{Failure, JobError};

const SEED_COUNT: u64 = 200;
const MESSAGE_COUNT: usize = 60;
const KEY_COUNT: u32 = 5;
const RANDOM_STEP_COUNT: usize = 600;

/// The faults that a run injects, besides the failures of the handler.
#[derive(Clone, Copy, PartialEq)]
enum Faults {
    Disconnects,
    /// The broker also revokes arbitrary deliveries, which by itself changes the order of a key.
    DisconnectsAndRevocations,
}

/// A queue of messages, which are identified by their indexes.
struct ModelBroker {
    ready: BTreeSet<usize>,
    /// The message index of each unacknowledged tag, or `None` if the tag is revoked.
    unacked: BTreeMap<Tag, Option<usize>>,
    last_tag: Tag,
}

impl ModelBroker {
    /// Requeues the unacknowledged messages. The next subscription reuses the same tags.
    fn end_subscription(&mut self) {
        self.ready.extend(std::mem::take(&mut self.unacked).into_values().flatten());
        self.last_tag = 0;
    }
}

struct Simulation {
    seed: u64,
    rng: SmallRng,
    faults: Faults,
    settings: DispatchSettings,
    prefetch: usize,
    clock: TestClock,
    dispatcher: Dispatcher<TestObserver>,
    broker: ModelBroker,
    /// The key of each message.
    keys: Vec<Option<u32>>,
    handler_jobs: Vec<Job>,
    dead_letter_jobs: Vec<Job>,
    /// The messages that are handled or dead-lettered.
    completed: BTreeSet<usize>,
}

fn get_message_index(delivery: &PendingDelivery) -> usize {
    delivery.message.text().unwrap().parse().unwrap()
}

fn create_random_settings(mode: DeliveryMode, rng: &mut SmallRng) -> DispatchSettings {
    let concurrency = if mode == DeliveryMode::Stream { 1 } else { rng.random_range(1..=4) };
    let max_batch_size = if mode == DeliveryMode::Handler { rng.random_range(1..=5) } else { 1 };
    let mut settings = create_settings(concurrency, max_batch_size);
    settings.scheduling.mode = mode;
    settings.scheduling.is_ordered = rng.random_ratio(1, 4);
    settings.retry.max_attempts = rng.random_range(1..=3);
    settings.retry.blocks_key = rng.random_ratio(1, 4);
    settings.release_after = Duration::from_millis(rng.random_range(0..1000));
    settings.has_inbox = rng.random_ratio(1, 4);
    settings
}

impl Simulation {
    fn new(seed: u64, mode: DeliveryMode, faults: Faults) -> Self {
        let mut rng = SmallRng::seed_from_u64(seed);
        let settings = create_random_settings(mode, &mut rng);
        let clock = TestClock::new();
        let keys = (0..MESSAGE_COUNT)
            .map(|_| rng.random_ratio(4, 5).then(|| rng.random_range(0..KEY_COUNT)))
            .collect();
        Self {
            seed,
            faults,
            prefetch: rng.random_range(1..=30),
            dispatcher: Dispatcher::new(
                settings.clone(),
                None,
                TestObserver::default(),
                seed,
                &clock.now(),
            ),
            broker: ModelBroker {
                ready: (0..MESSAGE_COUNT).collect(),
                unacked: BTreeMap::new(),
                last_tag: 0,
            },
            rng,
            settings,
            clock,
            keys,
            handler_jobs: Vec::new(),
            dead_letter_jobs: Vec::new(),
            completed: BTreeSet::new(),
        }
    }

    fn run(mut self) {
        for _ in 0..RANDOM_STEP_COUNT {
            self.run_random_step();
        }
        for _ in 0..10 * MESSAGE_COUNT {
            if self.broker.ready.is_empty() && self.broker.unacked.is_empty() {
                assert_eq!(self.completed.len(), MESSAGE_COUNT, "seed {}", self.seed);
                return;
            }
            self.run_successful_step();
        }
        panic!("seed {}: no progress, with {:?} unacknowledged", self.seed, self.broker.unacked);
    }

    fn run_random_step(&mut self) {
        match self.rng.random_range(0..100) {
            0..15 => self.receive_deliveries(),
            15..45 => self.start_job(),
            45..70 if !self.handler_jobs.is_empty() => {
                let job_index = self.rng.random_range(0..self.handler_jobs.len());
                let job = self.handler_jobs.swap_remove(job_index);
                let result = self.create_random_result(job.deliveries.len());
                self.complete_job(job, result);
            }
            70..74 => self.confirm_dead_letter(),
            74..80 => self.send_acks(AckTrigger::Poll),
            80..86 => self.send_acks(AckTrigger::Interval),
            86..97 => {
                let duration = Duration::from_millis(self.rng.random_range(0..500));
                self.advance_time(duration);
                self.release_if_due();
            }
            97 if !self.dispatcher.is_released() => {
                self.broker.end_subscription();
                self.dispatcher.discard_deliveries();
            }
            98.. if self.faults == Faults::DisconnectsAndRevocations => self.revoke_deliveries(),
            _ => {}
        }
    }

    fn run_successful_step(&mut self) {
        self.advance_time(self.settings.retry.max_backoff);
        self.receive_deliveries();
        self.start_job();
        while let Some(job) = self.handler_jobs.pop() {
            self.complete_job(job, Ok(()));
        }
        self.confirm_dead_letter();
        self.send_acks(AckTrigger::Interval);
    }

    fn advance_time(&mut self, duration: Duration) {
        self.clock.advance(duration);
        self.dispatcher.advance_time(&self.clock.now());
    }

    fn release_if_due(&mut self) {
        if !self.dispatcher.is_released() && self.dispatcher.should_release(&self.clock.now()) {
            self.send_acks(AckTrigger::Close);
            self.dispatcher.release_deliveries(&self.clock.now());
            self.broker.end_subscription();
        }
    }

    fn receive_deliveries(&mut self) {
        if self.dispatcher.is_released() {
            return;
        }
        for _ in 0..self.dispatcher.get_receive_capacity(self.prefetch) {
            let Some(index) = self.broker.ready.pop_first() else { break };
            let mut message = Message::new(index.to_string()).with_id(index.to_string());
            if let Some(key) = self.keys[index] {
                message = message.with_key(key.to_string());
            }
            self.broker.last_tag += 1;
            let tag = self.broker.last_tag;
            self.broker.unacked.insert(tag, Some(index));
            self.dispatcher.admit_delivery(Delivery { tag, message, defect: None });
        }
        assert!(self.broker.unacked.len() <= self.prefetch, "seed {}", self.seed);
    }

    fn revoke_deliveries(&mut self) {
        let mut revoked_tags = Vec::new();
        for (tag, index) in &mut self.broker.unacked {
            if self.rng.random_ratio(1, 2) {
                self.broker.ready.extend(index.take());
                revoked_tags.push(*tag);
            }
        }
        self.dispatcher.revoke_deliveries(revoked_tags);
    }

    fn start_job(&mut self) {
        let scheduling = &self.settings.scheduling;
        let has_free_worker = self.handler_jobs.len() < scheduling.concurrency;
        if scheduling.mode == DeliveryMode::Handler && !has_free_worker {
            return;
        }
        let mut job = Job::default();
        if !self.dispatcher.take_job(&mut job, &self.clock.now()) {
            return;
        }

        let batch_sizes = 1..=scheduling.batch_limit.max_size;
        assert!(batch_sizes.contains(&job.deliveries.len()), "seed {}", self.seed);
        if scheduling.mode != DeliveryMode::Stream {
            assert!(has_free_worker, "seed {}: the concurrency is exceeded", self.seed);
            self.assert_key_order(&job);
        }
        self.handler_jobs.push(job);
    }

    fn assert_key_order(&self, job: &Job) {
        // With a concurrency of 1, all messages are ordered as if they had one key.
        let is_serial = self.settings.scheduling.concurrency == 1;
        let has_same_key = |left: usize, right: usize| {
            is_serial || (self.keys[left].is_some() && self.keys[left] == self.keys[right])
        };
        let running_jobs = self.handler_jobs.iter().chain(&self.dead_letter_jobs);
        let running: Vec<_> =
            running_jobs.flat_map(|job| &job.deliveries).map(get_message_index).collect();
        let batch: Vec<_> = job.deliveries.iter().map(get_message_index).collect();

        let seed = self.seed;
        for (position, &index) in batch.iter().enumerate() {
            for &other in &running {
                assert!(!has_same_key(index, other), "seed {seed}: {index} runs with {other}");
            }
            if self.faults == Faults::DisconnectsAndRevocations {
                continue;
            }
            for earlier in (0..index).filter(|earlier| has_same_key(index, *earlier)) {
                assert!(
                    self.completed.contains(&earlier) || batch[..position].contains(&earlier),
                    "seed {seed}: {index} starts before {earlier}"
                );
            }
        }
    }

    fn create_random_result(&mut self, batch_size: usize) -> Result<(), JobError> {
        let failure = Failure::retry("injected");
        let index = self.rng.random_range(0..batch_size);
        // An outage usually lasts for several probes.
        if self.dispatcher.pause_reason().is_some() && self.rng.random_ratio(1, 2) {
            return Err(Failure::unavailable("injected").into());
        }
        Err(match self.rng.random_range(0..20) {
            0 => failure.into(),
            1 => Failure::permanent("injected").into(),
            2 => Failure::unavailable("injected").into(),
            3 => JobError::FailedAt(index, failure),
            4 => JobError::Conflict(failure),
            5 => JobError::ConnectionLost(failure),
            6 if index > 0 => JobError::PartiallyCompleted(index),
            _ => return Ok(()),
        })
    }

    fn complete_job(&mut self, mut job: Job, result: Result<(), JobError>) {
        let handled_count = match result {
            Ok(()) => job.deliveries.len(),
            Err(JobError::PartiallyCompleted(count)) => count,
            Err(_) => 0,
        };
        self.completed.extend(job.deliveries[..handled_count].iter().map(get_message_index));

        match self.dispatcher.complete_job(&mut job, result, &self.clock.now()) {
            JobDisposition::Ended => assert!(job.deliveries.is_empty(), "seed {}", self.seed),
            JobDisposition::DeadLetter(_) => {
                assert!(!self.settings.retry.blocks_key, "seed {}", self.seed);
                self.dispatcher.start_dead_lettering(&mut job);
                self.dead_letter_jobs.push(job);
            }
        }
    }

    fn confirm_dead_letter(&mut self) {
        if let Some(mut job) = self.dead_letter_jobs.pop() {
            self.completed.insert(get_message_index(&job.deliveries[0]));
            self.dispatcher.finish_job(&mut job, &self.clock.now());
        }
    }

    fn send_acks(&mut self, trigger: AckTrigger) {
        let seed = self.seed;
        for ack in self.dispatcher.take_acks(trigger, self.prefetch, &self.clock.now()) {
            let covered_tags = match ack {
                Ack::One(tag) => tag..=tag,
                Ack::Through(tag) => 0..=tag,
            };
            let unacked = &mut self.broker.unacked;
            assert!(unacked.contains_key(covered_tags.end()), "seed {seed}: repeated {ack:?}");
            for (tag, index) in unacked.extract_if(covered_tags, |_, _| true) {
                assert!(
                    index.is_none_or(|index| self.completed.contains(&index)),
                    "seed {seed}: {ack:?} covers the unfinished tag {tag}"
                );
            }
        }
    }
}

fn run_simulations(mode: DeliveryMode, faults: Faults) {
    for seed in 0..SEED_COUNT {
        Simulation::new(seed, mode, faults).run();
    }
}

#[test]
fn invariants_hold_for_handlers() {
    run_simulations(DeliveryMode::Handler, Faults::Disconnects);
}

#[test]
fn invariants_hold_for_stream() {
    run_simulations(DeliveryMode::Stream, Faults::Disconnects);
}

#[test]
fn invariants_hold_for_stream_by_key() {
    run_simulations(DeliveryMode::StreamByKey, Faults::Disconnects);
}

#[test]
fn invariants_hold_with_revocations() {
    for mode in [DeliveryMode::Handler, DeliveryMode::Stream, DeliveryMode::StreamByKey] {
        run_simulations(mode, Faults::DisconnectsAndRevocations);
    }
}
