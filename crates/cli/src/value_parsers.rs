//! Parses the queue names and durations of command-line arguments and HTTP parameters.

use std::time::Duration;

use lina::transport::Destination;

/// 100 years. Longer durations are clamped to it, so adding one to an `Instant` cannot overflow.
const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 86_400);

/// Returns `name` in the canonical form that a spool's label uses. For example, `exchange:NAME`
/// becomes `exchange:NAME/`.
pub fn parse_queue_name(name: &str) -> lina::Result<String> {
    name.parse::<Destination>().map(|destination| destination.to_string())
}

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text)
        .map_err(|error| format!("{error}; expected a duration like 500ms or 5s"))?;
    Ok(duration.min(MAX_DURATION))
}
