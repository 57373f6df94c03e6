//! Rewrites each PostgreSQL placeholder `$N` as `($N::text::TYPE)`.
//!
//! sqlx declares the type of every value that it sends, so PostgreSQL converts a text value to the
//! parameter's type only if the statement has an explicit cast.

use lina::once::get_sql_token_len;

/// `type_names[n - 1]` is the type to cast `$n` to, or `None` to leave `$n` unchanged.
pub fn insert_casts(sql: &str, type_names: &[Option<&str>]) -> String {
    let mut rewritten = String::new();
    let mut remaining_sql = sql;
    while !remaining_sql.is_empty() {
        let (token, rest) = remaining_sql.split_at(get_sql_token_len(remaining_sql));
        match find_type_name(token, type_names) {
            Some(type_name) => rewritten += &format!("({token}::text::{type_name})"),
            None => rewritten += token,
        }
        remaining_sql = rest;
    }
    rewritten
}

/// Returns the type to cast `token` to, if `token` is a placeholder that has one.
fn find_type_name<'a>(token: &str, type_names: &[Option<&'a str>]) -> Option<&'a str> {
    let number: usize = token.strip_prefix('$')?.parse().ok()?;
    let index = number.checked_sub(1)?;
    *type_names.get(index)?
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn insert_casts_skips_literals_identifiers_and_comments() {
        let quoted =
            r#"'$1''$1' E'\'$1''\'$1' "$1" $$ $1 $$ $é$ $$ $1 $é$ /* /* */ $1 */ a$1 $2 $10 -- $1"#;
        let rewritten = insert_casts(&format!("$1 {quoted}\n=$1::int"), &[Some("t"), None]);
        assert_eq!(rewritten, format!("($1::text::t) {quoted}\n=($1::text::t)::int"));
    }

    #[test]
    fn insert_casts_preserves_other_text_in_random_input() {
        let fragments =
            ["'", "\"", "$", "$0", "$1", "$a$", "E", "\\", "/*", "*/", "--", "\n", "é", " "];
        let mut rng = SmallRng::seed_from_u64(0);
        for _ in 0..50_000 {
            let len = rng.random_range(0..12);
            let sql: String = (0..len).map(|_| *fragments.choose(&mut rng).unwrap()).collect();
            assert_eq!(
                insert_casts(&sql, &[Some("t")]).replace("::text::t)", "").replace('(', ""),
                sql
            );
        }
    }
}
