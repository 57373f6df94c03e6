//! The timers of a pause, which is a circuit breaker for the handler's dependency.
//!
//! A paused consumer runs one probe at a time, with exponential backoff. After `release_after`, it
//! *releases* its deliveries: it closes its subscription, and probes with copies.

use std::time::Duration;

use tokio::time::Instant;

use super::observer::GaugeHandle;
use crate::consumer::now::Now;
use crate::retry::compute_backoff;

const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(100);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(5);

/// The maximum number of keys that a released consumer probes with. A later subscription lasts for
/// at least twice as many probes.
pub(super) const PROBE_KEY_COUNT: u32 = 4;
/// A released consumer subscribes again after this multiple of the pause's duration so far.
const RESUBSCRIBE_FACTOR: u32 = 2;

pub(super) struct PauseState {
    release_after: Duration,
    current: Option<Pause>,
    /// The number of pauses that have ended, which is also the number of the current or next one.
    number: u64,
    /// True while the consumer holds copies and has no subscription.
    is_released: bool,
}

struct Pause {
    started_at: Instant,
    /// The deliveries are released once both this time and `release_probe_count` are reached.
    release_at: Instant,
    release_probe_count: u32,
    /// When a released consumer subscribes again to find other messages to probe with.
    resubscribe_at: Option<Instant>,
    /// The number of probes that have ended.
    probe_count: u32,
    /// `None` while a probe runs.
    next_probe_at: Option<Instant>,
    reason: String,
    _gauge: GaugeHandle,
}

/// What the dispatcher must do for a pause.
#[derive(Debug, PartialEq)]
pub(super) enum PauseStep {
    /// Nothing, because there is no pause or a probe is running.
    Idle,
    /// Nothing until the next probe is due.
    WaitUntil(Instant),
    /// Make a delivery ready for the probe that is due.
    Probe,
    /// Discard the copies. The release has ended, and the pause continues.
    Resubscribe,
}

impl PauseState {
    pub(super) fn new(release_after: Duration) -> Self {
        Self { release_after, current: None, number: 0, is_released: false }
    }

    pub(super) fn is_paused(&self) -> bool {
        self.current.is_some()
    }

    pub(super) fn is_released(&self) -> bool {
        self.is_released
    }

    pub(super) fn number(&self) -> u64 {
        self.number
    }

    pub(super) fn reason(&self) -> Option<&str> {
        self.current.as_ref().map(|pause| pause.reason.as_str())
    }

    /// Returns true if the pause `pause_number` has ended, and no other pause is in progress.
    pub(super) fn has_resumed_since(&self, pause_number: u64) -> bool {
        pause_number < self.number && !self.is_paused()
    }

    /// Starts a pause. The consumer must not be paused.
    pub(super) fn start(&mut self, reason: String, gauge: GaugeHandle, now: &Now) {
        self.current = Some(Pause {
            started_at: now.instant(),
            release_at: now.add_delay(self.release_after),
            release_probe_count: 0,
            resubscribe_at: None,
            probe_count: 0,
            next_probe_at: Some(now.add_delay(MIN_PROBE_INTERVAL)),
            reason,
            _gauge: gauge,
        });
    }

    /// Ends the current pause, if there is one. It does not end a release.
    pub(super) fn end(&mut self) {
        if self.current.take().is_some() {
            self.number += 1;
        }
    }

    pub(super) fn is_probe_due(&self, now: &Now) -> bool {
        let next_probe_at = self.current.as_ref().and_then(|pause| pause.next_probe_at);
        next_probe_at.is_some_and(|time| now.has_reached(time))
    }

    pub(super) fn start_probe(&mut self) {
        if let Some(pause) = &mut self.current {
            pause.next_probe_at = None;
        }
    }

    /// Schedules the next probe, unless the pause has ended.
    pub(super) fn end_probe(&mut self, now: &Now) {
        if let Some(pause) = &mut self.current {
            pause.probe_count += 1;
            pause.next_probe_at = Some(now.add_delay(get_probe_interval(pause.probe_count)));
        }
    }

    pub(super) fn is_release_due(&self, now: &Now) -> bool {
        self.current.as_ref().is_some_and(|pause| {
            now.has_reached(pause.release_at) && pause.probe_count >= pause.release_probe_count
        })
    }

    pub(super) fn start_release(&mut self) {
        self.is_released = true;
    }

    pub(super) fn end_release(&mut self) {
        self.is_released = false;
    }

    /// Sets the time at which a release ends although the pause continues. The interval grows,
    /// because each subscription increases the delivery count of its messages.
    pub(super) fn schedule_resubscription(&mut self, now: &Now) {
        if let Some(pause) = &mut self.current {
            let delay = now.duration_since(pause.started_at) * RESUBSCRIBE_FACTOR;
            pause.resubscribe_at = Some(now.add_delay(delay));
        }
    }

    pub(super) fn advance_time(&mut self, now: &Now) -> PauseStep {
        let Some(pause) = &mut self.current else { return PauseStep::Idle };
        let Some(next_probe_at) = pause.next_probe_at else { return PauseStep::Idle };
        if !now.has_reached(next_probe_at) {
            return PauseStep::WaitUntil(next_probe_at);
        }
        if pause.resubscribe_at.take_if(|time| now.has_reached(*time)).is_none() {
            return PauseStep::Probe;
        }

        // Each subscription lasts longer, so that the probes reach further into the queue.
        let duration = self.release_after.max(now.duration_since(pause.started_at) / 4);
        pause.release_at = now.add_delay(duration);
        pause.release_probe_count = pause.probe_count + 2 * PROBE_KEY_COUNT;
        self.is_released = false;
        PauseStep::Resubscribe
    }
}

/// Returns the delay after `probe_count` failed probes.
pub(super) fn get_probe_interval(probe_count: u32) -> Duration {
    compute_backoff(MIN_PROBE_INTERVAL, MAX_PROBE_INTERVAL, probe_count)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::consumer::dispatch::tests::TestClock;

    const RELEASE_AFTER: Duration = Duration::from_secs(60);

    fn start_pause(clock: &TestClock) -> PauseState {
        let mut state = PauseState::new(RELEASE_AFTER);
        state.start("database is down".into(), Arc::new(()), &clock.now());
        state
    }

    #[test]
    fn probe_interval_doubles_up_to_maximum() {
        let mut clock = TestClock::new();
        let mut state = start_pause(&clock);
        for interval_ms in [100, 100, 200, 400, 800, 1600, 3200, 5000, 5000] {
            let interval = Duration::from_millis(interval_ms);
            let expected = PauseStep::WaitUntil(clock.now().add_delay(interval));
            assert_eq!(state.advance_time(&clock.now()), expected);

            clock.advance(interval);
            assert_eq!(state.advance_time(&clock.now()), PauseStep::Probe);
            state.start_probe();
            assert!(!state.is_probe_due(&clock.now()));
            state.end_probe(&clock.now());
        }
    }

    #[test]
    fn resubscription_lasts_for_minimum_probe_count() {
        let mut clock = TestClock::new();
        let mut state = start_pause(&clock);
        assert!(!state.is_release_due(&clock.now()));
        clock.advance(RELEASE_AFTER);
        assert!(state.is_release_due(&clock.now()));
        state.schedule_resubscription(&clock.now());
        state.start_release();

        clock.advance(RELEASE_AFTER);
        assert_eq!(state.advance_time(&clock.now()), PauseStep::Probe);
        clock.advance(RELEASE_AFTER);
        assert_eq!(state.advance_time(&clock.now()), PauseStep::Resubscribe);
        assert!(state.is_paused() && !state.is_released());

        clock.advance(RELEASE_AFTER);
        for _ in 0..2 * PROBE_KEY_COUNT {
            assert!(!state.is_release_due(&clock.now()));
            state.end_probe(&clock.now());
        }
        assert!(state.is_release_due(&clock.now()));
    }
}
