//! Reads the message fields that `--bind` and `--id-from` select.

use std::borrow::Cow;
use std::collections::HashMap;
use std::str::FromStr;

use lina::{Failure, Id, Message};
use serde_json::value::RawValue;

pub const BYTE_ORDER_MARK: char = '\u{FEFF}';

#[derive(Clone)]
pub enum Field {
    Id,
    Key,
    Body,
    Header(String),
    Pointer(String),
}

pub enum Value<'a> {
    Null,
    Text(Cow<'a, str>),
    Bytes(&'a [u8]),
    /// Raw JSON text, so that a number keeps every digit.
    Json(Cow<'a, str>),
}

impl FromStr for Field {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Some(name) = text.strip_prefix("header:") {
            return Ok(Self::Header(name.into()));
        }
        match text {
            "id" => Ok(Self::Id),
            "key" => Ok(Self::Key),
            "body" => Ok(Self::Body),
            _ if text.starts_with('/') => Ok(Self::Pointer(text.into())),
            _ => Err("expected id, key, body, header:NAME, or a JSON pointer such as /amount"),
        }
    }
}

impl Field {
    pub fn read_value<'a>(&self, message: &'a Message) -> Result<Value<'a>, Failure> {
        Ok(match self {
            Self::Id => message.id().map_or(Value::Null, |id| Value::Text(id.to_string().into())),
            Self::Key => message.key().map_or(Value::Null, |key| Value::Text(key.into())),
            Self::Body => Value::Text(message.text()?.into()),
            Self::Header(name) => match message.header(name) {
                None => Value::Null,
                Some(lina::Value::Text(text)) => Value::Text(Cow::Borrowed(text)),
                Some(lina::Value::Bytes(bytes)) => Value::Bytes(bytes),
                Some(lina::Value::Integer(number)) => Value::Json(number.to_string().into()),
                Some(lina::Value::Float(number)) => Value::Json(number.to_string().into()),
                Some(lina::Value::Bool(boolean)) => Value::Json(boolean.to_string().into()),
            },
            Self::Pointer(pointer) => match resolve_pointer(message, pointer)?.get() {
                "null" => Value::Null,
                json => Value::Json(json.into()),
            },
        })
    }

    pub fn read_id(&self, message: &Message) -> Result<Id, Failure> {
        match self.read_value(message)?.unquote_json_string()? {
            Value::Text(text) | Value::Json(text) => Ok(Id::from(&*text)),
            Value::Null | Value::Bytes(_) => {
                Err(Failure::permanent("the --id-from field is null or binary; expected an id"))
            }
        }
    }
}

impl Value<'_> {
    /// Converts a JSON string to `Text`, and returns any other value unchanged.
    pub fn unquote_json_string(self) -> Result<Self, Failure> {
        match self {
            Self::Json(json) if json.starts_with('"') => {
                let text: String = serde_json::from_str(&json).map_err(Failure::permanent)?;
                Ok(Self::Text(text.into()))
            }
            other => Ok(other),
        }
    }
}

/// Returns the value at the JSON `pointer` (RFC 6901) in the body of `message`.
fn resolve_pointer<'a>(message: &'a Message, pointer: &str) -> Result<&'a RawValue, Failure> {
    let body = message.text()?.trim_start_matches(BYTE_ORDER_MARK).trim_start();
    let mut current: Option<&RawValue> = None;
    for token in pointer.split('/').skip(1) {
        let parent = current.map_or(body, RawValue::get);
        let token = token.replace("~1", "/").replace("~0", "~");
        current = find_child(parent, &token)
            .map_err(|error| Failure::permanent(format_args!("the body is not JSON: {error}")))?;
        if current.is_none() {
            break;
        }
    }
    current.ok_or_else(|| Failure::permanent(format_args!("the body has no value at {pointer}")))
}

/// Returns the member or element of `json` that has the key or index `token`.
fn find_child<'a>(json: &'a str, token: &str) -> serde_json::Result<Option<&'a RawValue>> {
    if json.starts_with('{') {
        let members: HashMap<String, &RawValue> = serde_json::from_str(json)?;
        Ok(members.get(token).copied())
    } else if json.starts_with('[') {
        let elements: Vec<&RawValue> = serde_json::from_str(json)?;
        Ok(token.parse::<usize>().ok().and_then(|index| elements.get(index).copied()))
    } else {
        // A scalar has no children. It is parsed only to report invalid JSON.
        serde_json::from_str::<&RawValue>(json)?;
        Ok(None)
    }
}
