//! Decides when a spool's next group commit starts.

use std::time::{Duration, Instant};

use lina_spool::Seq;

/// The minimum time between the starts of two commits while no sender is waiting. Each commit uses
/// at least one page of the spool.
const IDLE_COMMIT_INTERVAL: Duration = Duration::from_millis(1);
/// After a commit that is faster than this, a commit delay costs more than it saves.
const SLOW_COMMIT_THRESHOLD: Duration = Duration::from_micros(600);
const MAX_COMMIT_DELAY: Duration = Duration::from_millis(3);
/// The number of commits that skip the commit delay after a delay in which fewer than half of the
/// released senders appended.
const DELAY_SKIP_COUNT: u32 = 16;

/// Senders that a commit releases often append again immediately. If the next commit starts just
/// before they do, each of their sends waits for two syncs. On a slow disk, the scheduler therefore
/// delays the next commit until they have appended.
pub(super) struct CommitScheduler {
    last_started_at: Instant,
    delay: Option<CommitDelay>,
    remaining_skip_count: u32,
}

#[derive(Clone, Copy)]
pub(super) struct CommitDelay {
    /// The end of the log once every released sender has appended one message.
    expected_end_seq: Seq,
    /// The end of the log once half of them have.
    min_useful_end_seq: Seq,
    deadline: Instant,
}

impl CommitDelay {
    /// Returns true if the commit must still wait, given that the log ends at `end_seq`.
    pub(super) fn is_pending(&self, now: Instant, end_seq: Seq) -> bool {
        end_seq < self.expected_end_seq && now < self.deadline
    }
}

impl CommitScheduler {
    pub(super) fn new(now: Instant) -> Self {
        Self { last_started_at: now, delay: None, remaining_skip_count: 0 }
    }

    /// The earliest start of the next commit if no sender is waiting for it.
    pub(super) fn idle_start_time(&self) -> Instant {
        self.last_started_at + IDLE_COMMIT_INTERVAL
    }

    /// The delay before the next commit, if there is one.
    pub(super) fn delay(&self) -> Option<CommitDelay> {
        self.delay
    }

    /// Records the start of a commit. `end_seq` is the end of the log.
    pub(super) fn record_start(&mut self, now: Instant, end_seq: Seq) {
        self.last_started_at = now;
        self.remaining_skip_count = match self.delay.take() {
            Some(delay) if end_seq < delay.min_useful_end_seq => DELAY_SKIP_COUNT,
            _ => self.remaining_skip_count.saturating_sub(1),
        };
    }

    /// Records that the commit made `committed_count` messages durable. Call it before their
    /// senders are woken, so that `end_seq` excludes their next messages.
    pub(super) fn record_end(&mut self, now: Instant, committed_count: u64, end_seq: Seq) {
        let duration = now - self.last_started_at;
        let should_delay = duration >= SLOW_COMMIT_THRESHOLD && self.remaining_skip_count == 0;
        self.delay = should_delay.then(|| CommitDelay {
            expected_end_seq: end_seq + committed_count,
            min_useful_end_seq: end_seq + committed_count.div_ceil(2),
            deadline: now + MAX_COMMIT_DELAY.min(duration / 3),
        });
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    const SLOW_COMMIT: Duration = Duration::from_millis(6);

    /// Commits ten messages in `duration`, after which `append_count` senders append again before
    /// the next commit. Returns true if that commit was delayed.
    fn simulate_commit(
        scheduler: &mut CommitScheduler,
        duration: Duration,
        append_count: u64,
    ) -> bool {
        let now = scheduler.last_started_at + duration;
        scheduler.record_end(now, 10, 100);
        let delay = scheduler.delay();
        if let Some(delay) = delay {
            assert_eq!(delay.expected_end_seq, 110);
            assert_eq!(delay.deadline, now + duration / 3);
        }
        scheduler.record_start(now, 100 + append_count);
        delay.is_some()
    }

    #[test]
    fn commit_is_delayed_only_on_slow_disk_while_senders_append_again() {
        let scheduler = &mut CommitScheduler::new(Instant::now());
        assert!((0..50).all(|_| !simulate_commit(scheduler, SLOW_COMMIT_THRESHOLD / 2, 10)));
        assert!((0..50).all(|_| simulate_commit(scheduler, SLOW_COMMIT, 5)));
        assert_eq!((0..50).filter(|_| simulate_commit(scheduler, SLOW_COMMIT, 4)).count(), 3);
    }

    #[test]
    fn delay_ends_at_deadline_or_when_all_senders_have_appended() {
        let started_at = Instant::now();
        let mut scheduler = CommitScheduler::new(started_at);
        let now = started_at + SLOW_COMMIT;
        scheduler.record_end(now, 10, 100);

        let delay = scheduler.delay().unwrap();
        assert!(delay.is_pending(now, 109));
        assert!(!delay.is_pending(now, 110));
        assert!(!delay.is_pending(now + SLOW_COMMIT / 3, 100));
    }

    #[test]
    fn idle_interval_counts_from_start_of_previous_commit() {
        let mut scheduler = CommitScheduler::new(Instant::now());
        let started_at = scheduler.last_started_at + Duration::from_secs(1);
        scheduler.record_start(started_at, 0);
        scheduler.record_end(started_at + Duration::from_micros(100), 1, 1);
        assert_eq!(scheduler.idle_start_time(), started_at + IDLE_COMMIT_INTERVAL);
    }

    #[test]
    fn delay_is_bounded_and_skipped_after_ineffective_delay() {
        for seed in 0..200 {
            let mut rng = SmallRng::seed_from_u64(seed);
            let mut now = Instant::now();
            let mut scheduler = CommitScheduler::new(now);
            let mut end_seq = 0;
            let mut next_delayable_index = 0;
            for commit_index in 0..200 {
                let duration = Duration::from_micros(rng.random_range(0..20_000));
                let committed_count = rng.random_range(1..20);
                let append_count = rng.random_range(0..=committed_count);
                now += duration;
                scheduler.record_end(now, committed_count, end_seq);

                let expects_delay =
                    duration >= SLOW_COMMIT_THRESHOLD && commit_index >= next_delayable_index;
                assert_eq!(scheduler.delay().is_some(), expects_delay, "seed {seed}");
                if let Some(delay) = scheduler.delay() {
                    assert!(!delay.is_pending(now + MAX_COMMIT_DELAY, end_seq), "seed {seed}");
                    assert!(!delay.is_pending(now + duration / 3, end_seq), "seed {seed}");
                    if 2 * append_count < committed_count {
                        next_delayable_index = commit_index + 1 + DELAY_SKIP_COUNT;
                    }
                }
                end_seq += append_count;
                scheduler.record_start(now, end_seq);
            }
        }
    }
}
