//! A minimal tokenizer for users' SQL statements, shared by `once` and `lina sink`.

mod insert;

pub use insert::insert_omits_column;

/// Returns the length in bytes of the first token of `sql`, or 0 if `sql` is empty.
///
/// A token is a comment, a string literal, a quoted identifier, a word, a placeholder such as `$1`,
/// or else one character. The syntax is PostgreSQL's. An unterminated token extends to the end of
/// `sql`, and a doubled quote splits a plain literal into two tokens. Use this function to find
/// placeholders and keywords outside comments and literals.
pub fn get_sql_token_len(sql: &str) -> usize {
    // Both closures search from byte `start`, and return the index at which the token ends.
    let skip_past = |start: usize, terminator: &str| {
        sql[start..].find(terminator).map_or(sql.len(), |index| start + index + terminator.len())
    };
    let skip_while = |start: usize, predicate: fn(char) -> bool| {
        sql[start..].find(|c| !predicate(c)).map_or(sql.len(), |index| start + index)
    };

    match sql.as_bytes() {
        [] => 0,
        [b'-', b'-', ..] => skip_past(2, "\n"),
        [b'/', b'*', ..] => get_block_comment_len(sql.as_bytes()),
        [b'\'', ..] => skip_past(1, "'"),
        [b'"', ..] => skip_past(1, "\""),
        [b'e' | b'E', b'\'', ..] => get_escape_string_len(sql.as_bytes()),
        [b'$', b'0'..=b'9', ..] => skip_while(1, |c| c.is_ascii_digit()),
        // A dollar-quoted string, such as `$tag$text$tag$`.
        [b'$', ..] => {
            let tag_end = skip_while(1, is_word_char);
            if sql[tag_end..].starts_with('$') {
                skip_past(tag_end + 1, &sql[..=tag_end])
            } else {
                1
            }
        }
        _ if sql.starts_with(is_word_char) => skip_while(0, |c| is_word_char(c) || c == '$'),
        _ => 1,
    }
}

fn is_word_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || !c.is_ascii()
}

/// `sql` starts with `/*`. Block comments can be nested.
fn get_block_comment_len(sql: &[u8]) -> usize {
    let mut index = 2;
    let mut depth = 1;
    while depth > 0 && index < sql.len() {
        match &sql[index..] {
            [b'/', b'*', ..] => {
                depth += 1;
                index += 2;
            }
            [b'*', b'/', ..] => {
                depth -= 1;
                index += 2;
            }
            _ => index += 1,
        }
    }
    index
}

/// `sql` starts with `E'`, so a backslash escapes the next character.
fn get_escape_string_len(sql: &[u8]) -> usize {
    let mut index = 2;
    loop {
        match &sql[index..] {
            [] => return index,
            [b'\\', _, ..] | [b'\'', b'\'', ..] => index += 2,
            [b'\'', ..] => return index + 1,
            _ => index += 1,
        }
    }
}
