//! Matches queue names against patterns, in which `*` matches any text.

use std::collections::BTreeMap;

/// Returns the value of the most specific pattern that matches `name`.
///
/// The pattern with the most literal bytes is the most specific. In a tie, a pattern without `*`
/// takes precedence.
pub(crate) fn find_most_specific<'a, T>(
    by_pattern: &'a BTreeMap<String, T>,
    name: &str,
) -> Option<&'a T> {
    let matching = by_pattern.iter().filter(|(pattern, _)| matches_pattern(pattern, name));
    let most_specific = matching.max_by_key(|(pattern, _)| {
        let literal_byte_count = pattern.bytes().filter(|byte| *byte != b'*').count();
        let is_exact = !pattern.contains('*');
        (literal_byte_count, is_exact)
    });
    most_specific.map(|(_, value)| value)
}

fn matches_pattern(pattern: &str, name: &str) -> bool {
    let Some((prefix, after_prefix)) = pattern.split_once('*') else { return pattern == name };
    let (middle, suffix) = after_prefix.rsplit_once('*').unwrap_or(("", after_prefix));
    let Some(mut remaining) = name.strip_prefix(prefix).and_then(|name| name.strip_suffix(suffix))
    else {
        return false;
    };

    for literal in middle.split('*') {
        let Some((_, after_literal)) = remaining.split_once(literal) else { return false };
        remaining = after_literal;
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn most_specific_matching_pattern_is_selected() {
        let patterns = ["a*", "a.*.eu", "a.b", "a.b*", "*x*y"];
        let by_pattern = BTreeMap::from(patterns.map(|pattern| (pattern.to_owned(), pattern)));
        let cases = [
            ("a", Some("a*")),
            ("a.eu", Some("a*")),
            ("a.c.eu", Some("a.*.eu")),
            ("a.b", Some("a.b")),
            ("a.bc", Some("a.b*")),
            ("bxcy", Some("*x*y")),
            ("byx", None),
        ];
        for (name, expected_pattern) in cases {
            assert_eq!(find_most_specific(&by_pattern, name).copied(), expected_pattern, "{name}");
        }
    }
}
