//! Builds Lina's own statements for any dialect, with values as bind parameters.

use std::fmt::Write;

use sqlx::AssertSqlSafe;

use super::Dialect;

/// Without arrays, each row count gives a different INSERT. Above this count only powers of two are
/// cached, so that they do not evict the user's statements from the connection's cache.
const MAX_CACHED_ROW_COUNT: usize = 4;

/// A bind parameter: a single value or a list.
#[derive(Clone, Debug)]
pub(crate) enum Param<'a> {
    Number(i64),
    Text(&'a str),
    Bytes(&'a [u8]),
    NumberList(Vec<i64>),
    TextList(Vec<&'a str>),
    BytesList(Vec<&'a [u8]>),
}

impl Param<'_> {
    fn list_len(&self) -> Option<usize> {
        match self {
            Self::NumberList(list) => Some(list.len()),
            Self::TextList(list) => Some(list.len()),
            Self::BytesList(list) => Some(list.len()),
            _ => None,
        }
    }

    /// Returns the element at `index` of a list. A single value is returned for every `index`.
    fn get_element(&self, index: usize) -> Self {
        match self {
            Self::NumberList(list) => Self::Number(list[index]),
            Self::TextList(list) => Self::Text(list[index]),
            Self::BytesList(list) => Self::Bytes(list[index]),
            single => single.clone(),
        }
    }
}

/// SQL text and its bind parameters.
#[derive(Debug)]
pub struct Statement<'a> {
    dialect: &'static Dialect,
    sql: String,
    params: Vec<Param<'a>>,
    is_cached: bool,
}

/// A result row. Each of Lina's queries selects an integer, and optionally a second column.
#[derive(Debug)]
pub(crate) struct Row {
    /// The first column, with NULL as 0.
    pub(crate) number: i64,
    /// The second column, which is binary or text.
    pub(crate) bytes: Option<Vec<u8>>,
}

impl Row {
    /// Returns the second column as text, with NULL as the empty string.
    pub(crate) fn to_text(&self) -> String {
        String::from_utf8_lossy(self.bytes.as_deref().unwrap_or_default()).into_owned()
    }
}

#[derive(Debug, Default)]
pub struct QueryResult {
    pub(crate) rows_affected: u64,
    pub(crate) rows: Vec<Row>,
}

impl QueryResult {
    /// Returns the first column of the first row.
    pub(crate) fn first_number(&self) -> Option<i64> {
        self.rows.first().map(|row| row.number)
    }
}

impl Dialect {
    /// Starts a statement with `sql`, which has no placeholders. If no parameter is added later,
    /// `sql` may contain several statements.
    pub(crate) fn build_statement<'a>(&'static self, sql: &str) -> Statement<'a> {
        Statement { dialect: self, sql: sql.into(), params: Vec::new(), is_cached: true }
    }

    /// Starts a statement with `sql`, which has a `?` for each of `params`.
    pub(crate) fn build_with_params<'a, const N: usize>(
        &'static self,
        sql: &str,
        params: [Param<'a>; N],
    ) -> Statement<'a> {
        self.build_statement("").push_sql(sql, params)
    }

    /// Builds an INSERT that skips the rows whose keys exist.
    pub(crate) fn build_insert_ignore<'a>(
        &'static self,
        table_and_columns: &str,
        columns: Vec<Param<'a>>,
    ) -> Statement<'a> {
        self.build_statement(&format!("{} {table_and_columns}", self.insert_ignore_prefix))
            .push_rows(columns)
            .push_sql(self.insert_ignore_suffix, [])
    }
}

impl<'a> Statement<'a> {
    /// Appends `sql`, which has a `?` for each of `params`.
    pub(crate) fn push_sql<const N: usize>(mut self, sql: &str, params: [Param<'a>; N]) -> Self {
        let mut params = params.into_iter();
        for fragment in sql.split('?') {
            self.sql.push_str(fragment);
            if let Some(param) = params.next() {
                self.push_param(param);
            }
        }
        self
    }

    /// Appends `IN (list)`, or its array form. `list` must not be empty.
    pub(crate) fn push_in_list(mut self, list: Param<'a>) -> Self {
        // A plan that was cached while the table was empty would scan the whole table.
        self.is_cached = false;
        if self.dialect.has_arrays {
            return self.push_sql(" = ANY(?)", [list]);
        }

        self.sql.push_str(" IN ");
        self.push_tuple((0..list.list_len().unwrap_or(1)).map(|index| list.get_element(index)));
        self
    }

    /// Appends the rows of an INSERT. Each of `columns` is a list with an element for each row, or
    /// a single value for all rows. The lists must have equal lengths and must not be empty.
    pub(crate) fn push_rows(mut self, columns: Vec<Param<'a>>) -> Self {
        let row_count = columns.iter().find_map(Param::list_len).unwrap_or(1);
        if self.dialect.has_arrays {
            for (index, column) in columns.into_iter().enumerate() {
                self.sql.push_str(if index == 0 { " SELECT " } else { ", " });
                let expression = if column.list_len().is_some() { "unnest(?)" } else { "?" };
                self = self.push_sql(expression, [column]);
            }
            return self;
        }

        for index in 0..row_count {
            self.sql.push_str(if index == 0 { " VALUES " } else { "," });
            self.push_tuple(columns.iter().map(|column| column.get_element(index)));
        }
        self.is_cached &= row_count <= MAX_CACHED_ROW_COUNT || row_count.is_power_of_two();
        self
    }

    /// Appends [`Dialect::durable_condition`] after `keyword`, which is `WHERE` or `AND`.
    pub(crate) fn require_durable_commit(mut self, keyword: &str) -> Self {
        if let Some(condition) = self.dialect.durable_condition {
            let _ = write!(self.sql, " {keyword} {condition}");
        }
        self
    }

    /// Makes the database plan the statement on each execution.
    pub(crate) fn disable_statement_cache(mut self) -> Self {
        self.is_cached = false;
        self
    }

    fn push_tuple(&mut self, params: impl Iterator<Item = Param<'a>>) {
        for (index, param) in params.enumerate() {
            self.sql.push(if index == 0 { '(' } else { ',' });
            self.push_param(param);
        }
        self.sql.push(')');
    }

    fn push_param(&mut self, param: Param<'a>) {
        self.params.push(param);
        if self.dialect.has_arrays {
            let _ = write!(self.sql, "${}", self.params.len());
        } else {
            self.sql.push('?');
        }
    }

    /// Returns the SQL, the parameters, and whether to cache the prepared statement.
    pub(super) fn into_parts(self) -> (AssertSqlSafe<String>, Vec<Param<'a>>, bool) {
        (AssertSqlSafe(self.sql), self.params, self.is_cached)
    }
}
