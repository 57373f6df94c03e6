//! The statement of `lina sink`: described once per transaction, and executed once per message.

mod casts;
mod database;
pub mod database_url;
mod errors;
mod field;
mod json;
mod parameter;
mod postgres;

use std::sync::Arc;

use lina::once::{Tx, classify_error};
use lina::{Error, Failure, Message};
use parking_lot::Mutex;
use serde_json::value::RawValue;
use sqlx::error::ErrorKind;
use sqlx::postgres::types::Oid;
use sqlx::{AssertSqlSafe, Connection, SqlSafeStr, SqlStr};

pub use database::SinkDatabase;
pub use errors::format_sql_error;
pub use field::Field;
use field::{BYTE_ORDER_MARK, Value};
use parameter::{Parameter, ParameterKind};

pub struct Statement {
    sql: SqlStr,
    /// The field to bind to each placeholder.
    fields: Vec<Field>,
    last_description: Mutex<Option<Arc<Description>>>,
}

/// The SQL to execute and its parameter types, for one version of the database schema.
pub struct Description {
    sql: SqlStr,
    parameter_kinds: Vec<ParameterKind>,
    /// Empty except on PostgreSQL.
    type_oids: Vec<Option<Oid>>,
}

impl Statement {
    pub fn new(sql: &str, fields: Vec<Field>) -> Self {
        Self { sql: create_shared_sql(sql), fields, last_description: Mutex::default() }
    }

    /// Fails if the database rejects the SQL, or if the placeholder and field counts differ.
    pub async fn validate_sql<DB: SinkDatabase>(
        &self,
        connection: &mut DB::Connection,
    ) -> lina::Result<()> {
        let convert_error = |error: sqlx::Error| {
            Error::new(classify_error::<DB>(&error), format_sql_error(&error))
                .context("cannot prepare the statement")
        };
        let description = DB::describe_statement(connection, self.sql.clone(), None)
            .await
            .map_err(convert_error)?;

        let placeholder_count = description.parameter_kinds.len();
        let field_count = self.fields.len();
        if placeholder_count != field_count {
            return Err(Error::invalid(format_args!(
                "expected as many --bind fields as placeholders ({placeholder_count}), found {field_count}"
            )));
        }
        DB::validate_statement(connection, &description).await.map_err(convert_error)
    }

    pub async fn execute_for_message<DB: SinkDatabase>(
        &self,
        tx: &mut Tx<DB>,
        message: &Message,
    ) -> Result<(), Failure> {
        let description = self.describe_once_per_transaction(tx).await?;
        let parameters = self.read_parameters(&description, message, None)?;
        let connection = tx.connection();
        let sql = description.sql.clone();
        let result = match self.find_json_after_bom(&description, message) {
            None => DB::execute_bound_statement(connection, sql, parameters).await,
            Some(json) => {
                let fallback_parameters =
                    self.read_parameters(&description, message, Some(json))?;
                execute_with_fallback::<DB>(connection, sql, parameters, fallback_parameters).await
            }
        };

        let Err(error) = result else { return Ok(()) };
        if error.as_database_error().is_some_and(|cause| cause.kind() == ErrorKind::Other) {
            // Discard the description, because a type in its casts may have been renamed.
            *self.last_description.lock() = None;
        }
        let failure = errors::create_failure(&error, self.sql.as_str());
        tx.record_sql_error(error);
        Err(failure)
    }

    async fn describe_once_per_transaction<DB: SinkDatabase>(
        &self,
        tx: &mut Tx<DB>,
    ) -> Result<Arc<Description>, Failure> {
        if let Some(Ok(description)) = tx.local_state_mut().clone().map(Arc::downcast) {
            return Ok(description);
        }

        let previous = self.last_description.lock().clone();
        match DB::describe_statement(tx.connection(), self.sql.clone(), previous).await {
            Ok(description) => {
                *self.last_description.lock() = Some(description.clone());
                *tx.local_state_mut() = Some(description.clone());
                Ok(description)
            }
            // No value has been bound, so no message can be the cause.
            Err(error) => {
                let failure = Failure::unavailable(format_sql_error(&error));
                tx.record_sql_error(error);
                Err(failure)
            }
        }
    }

    /// Reads one parameter per field. If `body_override` is set, it replaces the body in the
    /// parameters that are bound as text.
    fn read_parameters<'a>(
        &self,
        description: &Description,
        message: &'a Message,
        body_override: Option<&'a str>,
    ) -> Result<Vec<Parameter<'a>>, Failure> {
        use ParameterKind::{Array, Bytes, Integer, Json};

        let mut parameters = Vec::with_capacity(self.fields.len());
        for (field, &kind) in self.fields.iter().zip(&description.parameter_kinds) {
            let value = match (field, kind, body_override) {
                (Field::Body, Bytes, _) => Value::Bytes(message.body()),
                (Field::Body, Json | Integer | Array(_), _) => {
                    Value::Text(message.text()?.trim_start_matches(BYTE_ORDER_MARK).into())
                }
                (Field::Body, _, Some(text)) => Value::Text(text.into()),
                _ => field.read_value(message)?,
            };
            parameters.push(Parameter { value: kind.convert_value(value)?, kind });
        }
        Ok(parameters)
    }

    /// Returns the JSON after the body's byte order mark, if the body has this form and is bound as
    /// text. A text parameter's type does not show whether the database will parse it as JSON.
    fn find_json_after_bom<'a>(
        &self,
        description: &Description,
        message: &'a Message,
    ) -> Option<&'a str> {
        use ParameterKind::{Dynamic, Text, TextWithNumericBool};

        let json = str::from_utf8(message.body().strip_prefix(crate::lines::UTF8_BOM)?).ok()?;
        let mut bindings = self.fields.iter().zip(&description.parameter_kinds);
        let is_bound_as_text = bindings
            .any(|binding| matches!(binding, (Field::Body, Text | TextWithNumericBool | Dynamic)));
        (is_bound_as_text && serde_json::from_str::<&RawValue>(json).is_ok()).then_some(json)
    }
}

impl Description {
    fn create_null_parameters(&self) -> Vec<Parameter<'static>> {
        self.parameter_kinds.iter().map(|&kind| Parameter { value: Value::Null, kind }).collect()
    }
}

/// Executes `sql` with `parameters`. If the database rejects one as invalid JSON, rolls back to a
/// savepoint and executes `sql` with `fallback_parameters`.
async fn execute_with_fallback<DB: SinkDatabase>(
    connection: &mut DB::Connection,
    sql: SqlStr,
    parameters: Vec<Parameter<'_>>,
    fallback_parameters: Vec<Parameter<'_>>,
) -> sqlx::Result<()> {
    let mut savepoint = connection.begin().await?;
    match DB::execute_bound_statement(&mut savepoint, sql.clone(), parameters).await {
        Ok(()) => savepoint.commit().await,
        Err(error) if errors::is_json_rejection(&error) => {
            savepoint.rollback().await?;
            DB::execute_bound_statement(connection, sql, fallback_parameters).await
        }
        Err(error) => Err(error),
    }
}

/// Returns `sql` as a reference-counted string, which can be cloned without allocating.
fn create_shared_sql(sql: &str) -> SqlStr {
    AssertSqlSafe(Arc::<str>::from(sql)).into_sql_str()
}
