//! Converts between [`SystemTime`] and milliseconds since the Unix epoch.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The last millisecond of the year 9999. `SystemTime` can represent it on every platform.
pub(crate) const MAX_UNIX_MILLIS: u64 = 253_402_300_799_999;

/// Converts `time` to milliseconds since the Unix epoch, the unit of timestamps in headers and SQL
/// tables. The result is clamped to the years 1970 to 9999.
pub fn to_unix_millis(time: SystemTime) -> i64 {
    system_time_to_millis(time) as i64
}

#[inline]
pub(crate) fn get_current_millis() -> u64 {
    system_time_to_millis(SystemTime::now())
}

#[inline]
pub(crate) fn system_time_to_millis(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, duration_to_millis)
}

/// The result is at most [`MAX_UNIX_MILLIS`].
#[inline]
pub(crate) fn duration_to_millis(duration: Duration) -> u64 {
    duration
        .as_secs()
        .saturating_mul(1000)
        .saturating_add(duration.subsec_millis().into())
        .min(MAX_UNIX_MILLIS)
}

pub(crate) fn millis_to_system_time(millis: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(millis.min(MAX_UNIX_MILLIS))
}
