//! Decides when to send acks, and whether to acknowledge out-of-order deliveries individually.

use std::time::Duration;

use tokio::time::Instant;

use super::ack_tracker::{IndividualAckMode, UnackedCounts};
use super::settings::AckSettings;
use crate::consumer::now::Now;

/// A batch that finishes before an earlier one waits this long for a cumulative ack to cover it.
/// An individual ack for each of its messages would cost the broker more than their delivery did.
const OUT_OF_ORDER_ACK_TIMEOUT: Duration = Duration::from_millis(500);

/// The reason why the receive loop requests acks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum AckTrigger {
    /// The loop has woken for another reason. Acks are sent only if the threshold is reached.
    Poll,
    /// The ack interval has elapsed.
    Interval,
    /// The subscription is about to close.
    Close,
}

pub(super) struct AckPolicy {
    configured_threshold: Option<usize>,
    is_batching: bool,
    /// True if the broker limits unacknowledged bytes. It may then stop delivering before the
    /// prefetch is reached.
    pub(super) has_byte_window: bool,
    /// The time since which out-of-order deliveries have been waiting, with no ack sent.
    out_of_order_since: Option<Instant>,
}

impl AckPolicy {
    pub(super) fn new(settings: AckSettings, max_batch_size: usize) -> Self {
        Self {
            configured_threshold: settings.threshold,
            is_batching: max_batch_size > 1,
            has_byte_window: false,
            out_of_order_since: None,
        }
    }

    /// Returns true if enough deliveries are finished to send acks before the interval ends.
    pub(super) fn is_threshold_reached(&self, counts: UnackedCounts, prefetch: usize) -> bool {
        let window_divisor = if self.is_batching { 2 } else { 4 };
        let threshold = if self.has_byte_window {
            // The unacknowledged deliveries are the best estimate of the window's size.
            (counts.finished + counts.unfinished) / window_divisor
        } else {
            self.configured_threshold.unwrap_or(prefetch / window_divisor)
        };
        counts.finished >= threshold.clamp(1, prefetch)
    }

    /// Returns which acks to send, or `None` to send none.
    pub(super) fn select_mode(
        &self,
        trigger: AckTrigger,
        counts: UnackedCounts,
        prefetch: usize,
        now: &Now,
    ) -> Option<IndividualAckMode> {
        match trigger {
            AckTrigger::Close => Some(IndividualAckMode::Always),
            AckTrigger::Interval if !self.can_delay_individual_acks(now) => {
                Some(IndividualAckMode::Always)
            }
            _ if self.is_threshold_reached(counts, prefetch) => Some(IndividualAckMode::IfMajority),
            AckTrigger::Interval => Some(IndividualAckMode::Never),
            AckTrigger::Poll => None,
        }
    }

    fn can_delay_individual_acks(&self, now: &Now) -> bool {
        self.is_batching
            && self.configured_threshold.is_none()
            && self
                .out_of_order_since
                .is_none_or(|since| now.duration_since(since) < OUT_OF_ORDER_ACK_TIMEOUT)
    }

    /// Updates the out-of-order timer after `ack_count` acks were taken, which left `remaining`.
    pub(super) fn record_acks(&mut self, ack_count: usize, remaining: UnackedCounts, now: &Now) {
        if remaining.finished == 0 {
            self.out_of_order_since = None;
        } else if ack_count > 0 || self.out_of_order_since.is_none() {
            self.out_of_order_since = Some(now.instant());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::IndividualAckMode::{Always, IfMajority, Never};
    use super::*;
    use crate::consumer::dispatch::tests::TestClock;

    const PREFETCH: usize = 100;

    fn create_counts(finished: usize) -> UnackedCounts {
        UnackedCounts { unfinished: 8, finished }
    }

    fn find_threshold(policy: &AckPolicy) -> Option<usize> {
        (0..=PREFETCH).find(|count| policy.is_threshold_reached(create_counts(*count), PREFETCH))
    }

    #[test]
    fn default_threshold_is_fraction_of_prefetch() {
        assert_eq!(find_threshold(&AckPolicy::new(AckSettings::default(), 1)), Some(25));
        assert_eq!(find_threshold(&AckPolicy::new(AckSettings::default(), 10)), Some(50));
    }

    #[test]
    fn configured_threshold_is_limited_to_prefetch() {
        let settings = AckSettings { threshold: Some(1000), ..AckSettings::default() };
        assert_eq!(find_threshold(&AckPolicy::new(settings, 1)), Some(PREFETCH));
    }

    #[test]
    fn byte_window_threshold_is_fraction_of_unacked_count() {
        let mut policy = AckPolicy::new(AckSettings::default(), 1);
        policy.has_byte_window = true;
        assert_eq!(find_threshold(&policy), Some(2));
    }

    #[test]
    fn poll_sends_acks_only_at_threshold() {
        let policy = AckPolicy::new(AckSettings::default(), 1);
        let now = TestClock::new().now();
        for (finished_count, expected) in [(24, None), (25, Some(IfMajority))] {
            let counts = create_counts(finished_count);
            assert_eq!(policy.select_mode(AckTrigger::Poll, counts, PREFETCH, &now), expected);
        }
    }

    #[test]
    fn out_of_order_batch_waits_until_timeout_or_close() {
        let mut clock = TestClock::new();
        let mut policy = AckPolicy::new(AckSettings::default(), 10);
        let counts = create_counts(10);
        for _ in 0..2 {
            let now = clock.now();
            let select_mode = |trigger| policy.select_mode(trigger, counts, PREFETCH, &now);
            assert_eq!(select_mode(AckTrigger::Interval), Some(Never));
            assert_eq!(select_mode(AckTrigger::Close), Some(Always));
            policy.record_acks(0, counts, &now);
            clock.advance(OUT_OF_ORDER_ACK_TIMEOUT / 2);
        }
        let mode = policy.select_mode(AckTrigger::Interval, counts, PREFETCH, &clock.now());
        assert_eq!(mode, Some(Always));
    }
}
