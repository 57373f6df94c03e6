//! The parameters of a sink's statement, and the conversion of values to their types.

use lina::Failure;

use super::field::Value;
use super::json;

/// The value for one placeholder.
pub struct Parameter<'a> {
    pub value: Value<'a>,
    pub kind: ParameterKind,
}

/// How a value is bound to a placeholder.
#[derive(Clone, Copy, PartialEq)]
pub enum ParameterKind {
    /// As text, which the statement casts to the parameter's type.
    Text,
    /// Like `Text`, but `42.0` is converted to `42`.
    Integer,
    /// Like `Text`, but a JSON array is converted to an array literal with elements of this kind.
    Array(&'static ParameterKind),
    Json,
    Bytes,
    /// For MySQL: as text, with booleans as `"1"` and `"0"`. MySQL would compare the number 0 as
    /// equal to most strings.
    TextWithNumericBool,
    /// For SQLite: integers and booleans keep their type, and other JSON values are bound as text.
    Dynamic,
}

impl ParameterKind {
    pub fn convert_value(self, value: Value<'_>) -> Result<Value<'_>, Failure> {
        if self == Self::Json {
            return Ok(value);
        }
        let value = value.unquote_json_string()?;
        let (Value::Text(text) | Value::Json(text)) = &value else { return Ok(value) };
        let converted = match self {
            Self::Integer => json::format_integer(text),
            Self::Array(element_kind) => json::format_array(text, *element_kind)?,
            _ => None,
        };
        Ok(converted.map_or(value, |text| Value::Text(text.into())))
    }
}
