//! Formats TOML errors with a line number and a suggested fix.
//!
//! The errors never quote a value, since any value could contain a password.

use lina_core::Error;

/// The Jaro-Winkler similarity above which a valid name is suggested for a misspelled one.
const SIMILARITY_THRESHOLD: f64 = 0.8;

/// Converts an `error` from parsing `file_text`.
///
/// serde provides the details only as text, in the form "unknown field `a`, expected `b` or `c`".
pub(super) fn convert_toml_error(file_text: &str, error: &toml::de::Error) -> Error {
    let error_offset = error.span().map_or(0, |span| span.start);
    let line_number =
        file_text.bytes().take(error_offset).filter(|byte| *byte == b'\n').count() + 1;

    let (problem, expected) =
        error.message().rsplit_once(", expected ").unwrap_or((error.message(), ""));
    let valid_names: Vec<_> = expected.split('`').skip(1).step_by(2).collect();
    let actual_name = problem.split('`').nth(1).unwrap_or_default();

    // A key that contains '@' may be a URL with a password, so it is not quoted either.
    let cause = if problem.starts_with("unknown field") && !actual_name.contains('@') {
        format!("unknown key {actual_name:?}{}", format_suggestion(actual_name, &valid_names))
    } else if problem.starts_with("unknown ") {
        format!("unknown value{}", format_suggestion(actual_name, &valid_names))
    } else if problem.starts_with("invalid type") || problem.starts_with("invalid value") {
        format!("expected {}", describe_toml_type(expected))
    } else {
        error.message().into()
    };
    Error::invalid(format_args!("line {line_number}: {cause}"))
}

/// Translates serde's description of a Rust type into TOML terms.
fn describe_toml_type(serde_type: &str) -> &str {
    match serde_type {
        "a boolean" => "true or false, without quotes",
        "a string" | "path string" => "a quoted string",
        "a sequence" => "an array",
        _ if serde_type.ends_with("u16") => "an integer from 1 to 65535, without quotes",
        _ if serde_type.starts_with("struct") || serde_type == "a map" => "a table",
        _ => serde_type,
    }
}

/// Returns an error suffix that suggests the valid name most similar to `actual_name`. If no name
/// is similar, the suffix lists all of `valid_names`.
pub(super) fn format_suggestion(actual_name: &str, valid_names: &[&str]) -> String {
    let actual_name = actual_name.to_lowercase();
    let get_similarity = |name: &str| strsim::jaro_winkler(&actual_name, name);
    let most_similar =
        valid_names.iter().max_by(|a, b| get_similarity(a).total_cmp(&get_similarity(b)));
    match most_similar {
        Some(name) if get_similarity(name) > SIMILARITY_THRESHOLD => {
            format!("; did you mean {name:?}?")
        }
        Some(_) => format!("; expected one of {}", valid_names.join(", ")),
        None => String::new(),
    }
}
