//! The encoding of `lina_outbox.queue`, which stores the queue name and the deferred flag.
//!
//! The column is limited to 255 bytes on MySQL, and a name can have the same length. Names contain
//! no control characters, so U+001F marks the encodings that would be ambiguous or too long.

use std::borrow::Cow;

use lina_core::Destination;

pub(super) const MAX_COLUMN_BYTES: usize = 255;
/// Follows the queue name in rows for a stalled ring node, so that the relay's reads skip them.
const DEFERRED_SUFFIX: &str = " (deferred)";
/// Replaces [`DEFERRED_SUFFIX`] if the queue name itself ends with that text.
const ESCAPED_DEFERRED_SUFFIX: &str = "\u{1f}(deferred)";
/// Follows a name that was truncated to fit. The column `reason` has the full name.
const TRUNCATED_DEFERRED_SUFFIX: &str = "\u{1f} (deferred)";

/// Returns the value for the rows of `queue` that are not deferred.
pub(super) fn encode(queue: &str) -> Cow<'_, str> {
    match queue.strip_suffix(DEFERRED_SUFFIX) {
        Some(prefix) => format!("{prefix}{ESCAPED_DEFERRED_SUFFIX}").into(),
        None => queue.into(),
    }
}

/// Returns the value for the deferred rows of `queue`.
pub(super) fn encode_deferred(queue: &str) -> String {
    let name = encode(queue);
    if name.len() + DEFERRED_SUFFIX.len() <= MAX_COLUMN_BYTES {
        format!("{name}{DEFERRED_SUFFIX}")
    } else {
        Destination::append_suffix(&name, TRUNCATED_DEFERRED_SUFFIX)
    }
}

pub(super) fn is_deferred(value: &str) -> bool {
    value.ends_with(DEFERRED_SUFFIX)
}

/// Returns the queue's name, or `None` if `value` contains a truncated name.
pub(super) fn decode(value: &str) -> Option<String> {
    if value.ends_with(TRUNCATED_DEFERRED_SUFFIX) {
        return None;
    }
    let name = value.strip_suffix(DEFERRED_SUFFIX).unwrap_or(value);
    Some(match name.strip_suffix(ESCAPED_DEFERRED_SUFFIX) {
        Some(prefix) => format!("{prefix}{DEFERRED_SUFFIX}"),
        None => name.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn portable_names_keep_version_1_encoding() {
        assert_eq!((&*encode("q"), &*encode_deferred("q")), ("q", "q (deferred)"));
        assert_eq!(decode("q (deferred)").as_deref(), Some("q"));
    }
}
