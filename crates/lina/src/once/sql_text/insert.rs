//! Reads the column list of an INSERT, to distinguish an omitted column from a NULL value.

use super::get_sql_token_len;

/// Returns true if `sql` inserts into `table` with a column list that lacks `column`.
///
/// SQLite and PostgreSQL report an omitted NOT NULL column and a NULL value with the same error.
/// Only the NULL value depends on the message. Names are compared without quotes and ASCII case.
pub fn insert_omits_column(sql: &str, table: &str, column: &str) -> bool {
    let mut tokens = split_tokens(sql).skip_while(|token| !token.eq_ignore_ascii_case("into"));
    let ends_table_reference = |token: &str| {
        ["(", "values", "select", "with", "default"]
            .iter()
            .any(|end| token.eq_ignore_ascii_case(end))
    };

    let mut is_same_table = false;
    loop {
        match tokens.next() {
            Some("(") => break,
            Some(token) if !ends_table_reference(token) => {
                is_same_table |= matches_identifier(token, table)
            }
            _ => return false,
        }
    }

    let mut columns = tokens.take_while(|token| *token != ")").peekable();
    let is_subquery = columns.peek().is_some_and(|token| ends_table_reference(token));
    is_same_table && !is_subquery && !columns.any(|token| matches_identifier(token, column))
}

fn matches_identifier(token: &str, name: &str) -> bool {
    token.trim_matches(['"', '\'', '`', '[', ']']).eq_ignore_ascii_case(name)
}

/// Returns the tokens of `sql`, without comments and whitespace.
fn split_tokens(mut sql: &str) -> impl Iterator<Item = &str> {
    let tokens = std::iter::from_fn(move || {
        let find_quoted_len =
            |quote: char| sql[1..].find(quote).map_or(sql.len(), |index| index + 2);
        let len = match sql.chars().next()? {
            '`' => find_quoted_len('`'),
            '[' => find_quoted_len(']'),
            _ => get_sql_token_len(sql),
        };
        let (token, rest) = sql.split_at(len);
        sql = rest;
        Some(token)
    });
    tokens.filter(|token| {
        !(token.trim().is_empty() || token.starts_with("--") || token.starts_with("/*"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn omits_column_requires_column_list_without_column() {
        for (sql, expected) in [
            ("INSERT INTO t (a, /* c d */ b) VALUES (?, 'c d')", true),
            ("insert or replace into main.\"T\" as x(a) select 1", true),
            ("INSERT INTO t (a, [c d]) VALUES (?, ?)", false),
            ("INSERT INTO t (`C D`) VALUES (?)", false),
            ("INSERT INTO t VALUES (?)", false),
            ("INSERT INTO t (SELECT 1)", false),
            ("INSERT INTO other (a) VALUES (?)", false),
            ("UPDATE t SET a = ?", false),
        ] {
            assert_eq!(insert_omits_column(sql, "t", "c d"), expected, "{sql}");
        }
    }
}
