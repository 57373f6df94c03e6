//! Decides whether and when a failed delivery runs again.

use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::job::{FailureHistory, PendingDelivery};
use super::settings::RetrySettings;
use crate::consumer::failure::FailureKind;
use crate::retry::compute_backoff;

/// After this many connection losses of one delivery, each further loss uses an attempt.
const MAX_UNCOUNTED_CONNECTION_LOSSES: u32 = 5;
/// The bounds of the backoff after a conflict or a connection loss, before jitter.
const MIN_TRANSIENT_BACKOFF: Duration = Duration::from_millis(2);
const MAX_TRANSIENT_BACKOFF: Duration = Duration::from_secs(1);

pub(super) struct RetryPolicy {
    settings: RetrySettings,
    jitter_rng: SmallRng,
}

/// What follows a failed attempt.
#[derive(Debug, PartialEq)]
pub(super) enum AttemptOutcome {
    /// The delivery has attempts left.
    Retry,
    /// It has no attempts left.
    DeadLetter,
    /// It has no attempts left, but `blocks_key` requires further retries.
    BlockKey,
}

impl RetryPolicy {
    pub(super) fn new(settings: RetrySettings, jitter_seed: u64) -> Self {
        Self { settings, jitter_rng: SmallRng::seed_from_u64(jitter_seed) }
    }

    /// Counts a failure of this `kind` against `max_attempts`.
    pub(super) fn record_attempt(
        &self,
        failures: &mut FailureHistory,
        kind: FailureKind,
    ) -> AttemptOutcome {
        failures.attempt_count = failures.attempt_count.saturating_add(1);
        if kind != FailureKind::Permanent && failures.attempt_count < self.settings.max_attempts {
            AttemptOutcome::Retry
        } else if self.settings.blocks_key {
            AttemptOutcome::BlockKey
        } else {
            AttemptOutcome::DeadLetter
        }
    }

    /// Returns the delay after `attempt_count` failed attempts.
    pub(super) fn get_backoff(&self, attempt_count: u32) -> Duration {
        compute_backoff(self.settings.initial_backoff, self.settings.max_backoff, attempt_count)
    }

    /// Counts a conflict, which never uses an attempt. Returns the delay before the retry.
    pub(super) fn record_conflict(&mut self, failures: &mut FailureHistory) -> Duration {
        failures.conflict_count = failures.conflict_count.saturating_add(1);
        self.sample_transient_backoff(failures.conflict_count)
    }

    /// Counts a connection loss, and returns the delay before the retry. Returns `None` if the loss
    /// must count as a failed attempt, because the message itself is the likely cause.
    pub(super) fn record_connection_loss(
        &mut self,
        failures: &mut FailureHistory,
    ) -> Option<Duration> {
        if failures.connection_loss_count >= MAX_UNCOUNTED_CONNECTION_LOSSES {
            return None;
        }
        failures.connection_loss_count += 1;
        Some(self.sample_transient_backoff(failures.connection_loss_count))
    }

    /// Uses full jitter, so that two conflicting jobs do not retry at the same time.
    fn sample_transient_backoff(&mut self, failure_count: u32) -> Duration {
        compute_backoff(MIN_TRANSIENT_BACKOFF, MAX_TRANSIENT_BACKOFF, failure_count)
            .mul_f64(self.jitter_rng.random())
    }
}

/// Limits the deliveries of a failed `batch` to batches of half its size. Repeated halving isolates
/// the message that causes the failure, without using the attempts of the others.
pub(super) fn halve_batch_limit(batch: &mut [PendingDelivery]) {
    let max_batch_size = batch.len() / 2;
    for delivery in batch {
        delivery.max_batch_size = max_batch_size;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_policy(settings: RetrySettings) -> RetryPolicy {
        RetryPolicy::new(settings, 0)
    }

    #[test]
    fn last_attempt_is_dead_lettered() {
        let policy = create_policy(RetrySettings { max_attempts: 2, ..RetrySettings::default() });
        let mut failures = FailureHistory::default();
        for expected in [AttemptOutcome::Retry, AttemptOutcome::DeadLetter] {
            assert_eq!(policy.record_attempt(&mut failures, FailureKind::Retry), expected);
        }
    }

    #[test]
    fn permanent_failure_skips_remaining_attempts() {
        for (blocks_key, expected) in
            [(false, AttemptOutcome::DeadLetter), (true, AttemptOutcome::BlockKey)]
        {
            let policy = create_policy(RetrySettings { blocks_key, ..RetrySettings::default() });
            let mut failures = FailureHistory::default();
            assert_eq!(policy.record_attempt(&mut failures, FailureKind::Permanent), expected);
        }
    }

    #[test]
    fn backoff_doubles_up_to_maximum() {
        let policy = create_policy(RetrySettings::default());
        let delays_ms = [1, 2, 3, u32::MAX].map(|count| policy.get_backoff(count).as_millis());
        assert_eq!(delays_ms, [200, 400, 800, 30_000]);
    }

    #[test]
    fn conflicts_use_no_attempts() {
        let mut policy = create_policy(RetrySettings::default());
        let mut failures = FailureHistory::default();
        for _ in 0..100 {
            assert!(policy.record_conflict(&mut failures) <= MAX_TRANSIENT_BACKOFF);
        }
        assert_eq!(failures.attempt_count, 0);
    }

    #[test]
    fn repeated_connection_loss_counts_as_failure() {
        let mut policy = create_policy(RetrySettings::default());
        let mut failures = FailureHistory::default();
        for _ in 0..MAX_UNCOUNTED_CONNECTION_LOSSES {
            assert!(policy.record_connection_loss(&mut failures).is_some());
        }
        assert_eq!(policy.record_connection_loss(&mut failures), None);
    }
}
