//! The current time, as an input to the state machines in `dispatch`.

use std::cell::OnceCell;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

/// Longer delays are shortened to this, because adding them to an `Instant` could overflow.
const MAX_DELAY: Duration = Duration::from_secs(10 * 365 * 86_400);

/// The time at which one state transition happens.
///
/// Reading the clock for each message is measurably slow, and only messages with a deadline or an
/// expiry need it. A driver therefore passes [`Now::lazy`]. Tests
/// pass fixed values.
pub(crate) struct Now {
    instant: OnceCell<Instant>,
    /// The clock of a message's deadline. Unlike `instant`, it ignores Tokio's paused time.
    std_instant: OnceCell<std::time::Instant>,
    system_time: OnceCell<SystemTime>,
}

impl Now {
    /// Reads each clock when its value is first needed, and then keeps that value.
    #[inline]
    pub(crate) fn lazy() -> Self {
        Self {
            instant: OnceCell::new(),
            std_instant: OnceCell::new(),
            system_time: OnceCell::new(),
        }
    }

    /// For a caller that has already read the monotonic clock.
    pub(crate) fn from_instant(instant: Instant) -> Self {
        Self { instant: instant.into(), std_instant: OnceCell::new(), system_time: OnceCell::new() }
    }

    #[cfg(test)]
    pub(crate) fn from_times(instant: Instant, system_time: SystemTime) -> Self {
        Self {
            instant: instant.into(),
            std_instant: instant.into_std().into(),
            system_time: system_time.into(),
        }
    }

    /// Returns true if any clock has a value.
    #[cfg(test)]
    pub(crate) fn is_evaluated(&self) -> bool {
        self.instant.get().is_some()
            || self.std_instant.get().is_some()
            || self.system_time.get().is_some()
    }

    pub(crate) fn instant(&self) -> Instant {
        *self.instant.get_or_init(Instant::now)
    }

    pub(crate) fn std_instant(&self) -> std::time::Instant {
        *self.std_instant.get_or_init(std::time::Instant::now)
    }

    pub(crate) fn system_time(&self) -> SystemTime {
        *self.system_time.get_or_init(SystemTime::now)
    }

    /// Returns the instant that is `delay` from now.
    pub(crate) fn add_delay(&self, delay: Duration) -> Instant {
        self.instant() + delay.min(MAX_DELAY)
    }

    pub(crate) fn duration_since(&self, earlier: Instant) -> Duration {
        self.instant().saturating_duration_since(earlier)
    }

    pub(crate) fn has_reached(&self, deadline: Instant) -> bool {
        deadline <= self.instant()
    }
}
