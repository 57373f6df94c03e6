//! Converts a message's headers to and from a JSON object, preserving type and precision.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use lina::{Message, Value};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use super::{MAX_ESCAPE_BYTES, format_error_without_position, format_excerpt};

pub(super) struct Headers<'a>(Vec<(Cow<'a, str>, Header)>);

struct Header(Value);

/// A value that JSON has no literal for.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
enum TaggedValue {
    Base64(String),
    /// `NaN`, `inf` or `-inf`.
    Float(String),
}

impl<'a> Headers<'a> {
    pub(super) fn from_message(message: &'a Message) -> Self {
        Self(message.headers().map(|(name, value)| (name.into(), Header(value.clone()))).collect())
    }

    pub(super) fn add_to_message(self, mut message: Message) -> Message {
        for (name, Header(value)) in self.0 {
            message = message.with_header(name, value);
        }
        message
    }
}

impl Serialize for Headers<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, header)| (name, header)))
    }
}

impl Serialize for Header {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            Value::Text(text) => serializer.serialize_str(text),
            Value::Integer(number) => serializer.serialize_i64(*number),
            Value::Float(number) if number.is_finite() => serializer.serialize_f64(*number),
            Value::Float(number) => TaggedValue::Float(number.to_string()).serialize(serializer),
            Value::Bool(flag) => serializer.serialize_bool(*flag),
            Value::Bytes(bytes) => {
                TaggedValue::Base64(BASE64_STANDARD.encode(bytes)).serialize(serializer)
            }
        }
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Headers<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = <&RawValue>::deserialize(deserializer)?.get();
        parse_headers(json)
            .map_err(|error| D::Error::custom(crate::formatting::format_error_chain(&error)))
    }
}

fn parse_headers(json: &str) -> Result<Headers<'_>> {
    // A parsed map uses many times the memory of its JSON text, so reject oversized text first.
    ensure!(
        json.len() <= MAX_ESCAPE_BYTES * Message::MAX_METADATA_BYTES,
        "the object is larger than the limit of 512 KiB"
    );
    ensure!(json.starts_with('{'), "expected an object, found {}", format_excerpt(json));
    let raw_values: BTreeMap<Cow<'_, str>, &RawValue> = parse_json(json)?;
    let mut headers = Vec::with_capacity(raw_values.len());
    for (name, raw_value) in raw_values {
        let value = parse_value(raw_value.get())
            .with_context(|| format!("\"{}\"", format_excerpt(&name)))?;
        if let Some(value) = value {
            headers.push((name, Header(value)));
        }
    }
    Ok(Headers(headers))
}

/// Returns `None` for `null`, which means that the header is absent.
fn parse_value(json: &str) -> Result<Option<Value>> {
    let value = match json.as_bytes() {
        b"null" => return Ok(None),
        b"true" => true.into(),
        b"false" => false.into(),
        [b'"', ..] => parse_json::<String>(json)?.into(),
        [b'-' | b'0'..=b'9', ..] => parse_number(json)?,
        _ => match serde_json::from_str(json) {
            Ok(TaggedValue::Base64(text)) => {
                BASE64_STANDARD.decode(text).context("the value is not valid base64")?.into()
            }
            Ok(TaggedValue::Float(text)) if matches!(&*text, "NaN" | "inf" | "-inf") => {
                text.parse::<f64>()?.into()
            }
            _ => bail!(
                "expected a string, a number, a boolean, null, {{\"base64\":…}} or {{\"float\":\"NaN\"|\"inf\"|\"-inf\"}}, found {}",
                format_excerpt(json)
            ),
        },
    };
    Ok(Some(value))
}

/// Avoids `serde_json`, which converts a large integer to a float and can be off by one ULP.
fn parse_number(json: &str) -> Result<Value> {
    let create_range_error = |type_name: &str| {
        anyhow!("{} does not fit a {type_name}; send it as a string", format_excerpt(json))
    };
    if !json.contains(['.', 'e', 'E']) {
        let integer =
            json.parse::<i64>().map_err(|_| create_range_error("signed 64-bit integer"))?;
        return Ok(integer.into());
    }
    let float: f64 = json.parse()?;
    let mut mantissa = json.bytes().take_while(|byte| !byte.eq_ignore_ascii_case(&b'e'));
    let is_underflow = float == 0.0 && mantissa.any(|digit| matches!(digit, b'1'..=b'9'));
    if float.is_infinite() || is_underflow {
        return Err(create_range_error("64-bit float"));
    }
    Ok(float.into())
}

fn parse_json<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| anyhow!(format_error_without_position(&error)))
}
