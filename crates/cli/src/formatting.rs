//! Formats errors, counts and untrusted text for the terminal.

/// Like `{error:#}`, but omits each `lina::ErrorKind`, and each cause that the text already includes.
pub fn format_error_chain(error: &anyhow::Error) -> String {
    let mut text = error.to_string();
    for cause in error.chain().skip(1) {
        let cause_text = cause.to_string();
        if !cause.is::<lina::ErrorKind>() && !text.contains(&cause_text) {
            text = format!("{text}: {cause_text}");
        }
    }
    text
}

/// Returns `1 message`, `2 messages` and so on.
pub fn format_message_count(count: u64) -> String {
    let plural_suffix = if count == 1 { "" } else { "s" };
    format!("{count} message{plural_suffix}")
}

/// Prevents untrusted `text` from injecting terminal escape sequences or line breaks.
pub fn escape_control_characters(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}
