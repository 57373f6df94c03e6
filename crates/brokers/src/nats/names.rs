//! Derives subjects, stream names and consumer names from a queue's name.

use lina_core::{Destination, Error, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

/// The first token of the subjects in the control stream.
const CONTROL_TOKEN: &str = "_LINA";
/// The first token of the subject of a dead-letter queue whose name a shared stream matches.
const DEAD_LETTER_TOKEN: &str = "_LINA_DEAD";
/// The server uses these names as directory names, and allows 255 bytes. The difference is reserved
/// for a prefix or a suffix.
const MAX_ESCAPED_NAME_BYTES: usize = 240;
const ESCAPED_BYTES: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'.').remove(b'_').remove(b'-').remove(b':');

pub(super) fn validate_name(name: &str) -> Result<()> {
    let first_token = name.split('.').next().unwrap_or_default();
    let cause = if name.contains([' ', char::REPLACEMENT_CHARACTER]) {
        "a subject cannot contain a space or U+FFFD"
    } else if name.split('.').any(|token| token == "*" || token == ">") {
        "the tokens '*' and '>' are wildcards"
    } else if name.starts_with('$') {
        "subjects that start with '$' are reserved for the server"
    } else if first_token == CONTROL_TOKEN || first_token == DEAD_LETTER_TOKEN {
        "the first tokens _LINA and _LINA_DEAD are reserved for Lina"
    } else {
        return Ok(());
    };
    Err(Error::invalid(format_args!("invalid queue name {name:?} for NATS: {cause}")))
}

/// Returns the destination's name, which is escaped if it has an empty token. A subscription has
/// the subject of its topic.
pub(super) fn get_subject(destination: &Destination) -> String {
    let name = destination.publish_name();
    if name.split('.').any(str::is_empty) { escape_name(name) } else { name.into() }
}

/// For a dead-letter queue, returns a subject that the stream of its source queue does not match.
pub(super) fn get_reserved_subject(queue: &Destination) -> Option<String> {
    queue.is_dead_letter_queue().then(|| format!("{DEAD_LETTER_TOKEN}.{}", get_subject(queue)))
}

/// Returns a single token that is valid in the name of a stream or a consumer. The escape character
/// is `=`, because older servers use these names in format strings.
pub(super) fn escape_name(name: &str) -> String {
    let encoded = utf8_percent_encode(name, ESCAPED_BYTES).to_string();
    Destination::append_suffix_within(
        &encoded.replace('%', "=").replace('.', "~"),
        "",
        MAX_ESCAPED_NAME_BYTES,
    )
}

/// Returns true if `subject` matches `filter`, which may contain the wildcards `*` and `>`.
pub(super) fn matches_filter(filter: &str, subject: &str) -> bool {
    let mut tokens = subject.split('.');
    let matches_prefix = filter.split('.').all(|filter_token| {
        tokens.next().is_some_and(|token| [token, "*", ">"].contains(&filter_token))
    });
    let allows_more_tokens = filter.ends_with(".>") || filter == ">";
    matches_prefix && (allows_more_tokens || tokens.next().is_none())
}

/// Like [`matches_filter`], for the elements of a JSON array.
pub(super) fn matches_any_filter(filters: &[Value], subject: &str) -> bool {
    filters.iter().filter_map(Value::as_str).any(|filter| matches_filter(filter, subject))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_name_keeps_released_form_for_portable_names() {
        assert_eq!(escape_name("topic:Shop.a_b-1.dead"), "topic:Shop~a_b-1~dead");
        let longest_name = "x".repeat(200);
        assert_eq!(escape_name(&format!("{longest_name}.dead")), format!("{longest_name}~dead"));
    }

    #[test]
    fn escape_name_returns_distinct_valid_tokens_for_special_characters() {
        let long_a = "é".repeat(127) + "a";
        let long_b = "é".repeat(127) + "b";
        let names = ["a.b", "a~b", "a=7Eb", "a/b", "a\\b", "a*b", "a>b", "a%b", &long_a, &long_b];
        let tokens: std::collections::HashSet<_> = names.map(escape_name).into();
        assert_eq!(tokens.len(), names.len());
        for token in tokens {
            assert!(token.len() <= MAX_ESCAPED_NAME_BYTES, "{token}");
            assert!(!token.contains(['.', '*', '>', '/', '\\', '%']), "{token}");
        }
    }
}
