//! Converts a message to and from one line of JSON.

mod headers;

use std::borrow::Cow;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use lina::Message;
use lina::admin::DeadLetter;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use serde_path_to_error::Segment;
use utoipa::ToSchema;

use crate::formatting::escape_control_characters;
use headers::Headers;

/// The base64 length of a body of the maximum size. A body whose JSON string would be longer is
/// written as base64, so every line is within the limits of `send --jsonl` and of the agent.
const MAX_ESCAPED_BODY_BYTES: usize = Message::MAX_BODY_BYTES.div_ceil(3) * 4;
/// The length of `\u0000`.
const MAX_ESCAPE_BYTES: usize = 6;
const MAX_EXCERPT_CHARS: usize = 40;

/// A message. It has `body_base64` instead of `body` if the body is not UTF-8, or if its JSON
/// string would exceed 85 MiB.
#[derive(Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object with a body")]
#[schema(as = Message)]
pub struct MessageJson<'a> {
    #[serde(borrow)]
    id: Option<Cow<'a, str>>,
    key: Option<Cow<'a, str>>,
    #[serde(borrow)]
    #[schema(value_type = Object)]
    headers: Option<Headers<'a>>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    body: Option<Body<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_type: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    correlation_id: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reply_to: Option<Cow<'a, str>>,
    #[serde(default, deserialize_with = "deserialize_priority")]
    #[serde(skip_serializing_if = "Option::is_none")]
    priority: Option<u8>,
    #[serde(default, deserialize_with = "deserialize_expiry")]
    #[serde(skip_serializing_if = "Option::is_none")]
    expires_ms: Option<u64>,
    // The remaining fields are written for dead letters, and ignored in input.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    attempts: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parked: Option<bool>,
}

fn deserialize_priority<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<u8>, D::Error> {
    deserialize_integer(deserializer, "an integer from 0 to 255")
}

fn deserialize_expiry<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    deserialize_integer(deserializer, "an integer of milliseconds since 1970")
}

/// Reports `expected` on failure. Serde's default error would name a Rust type.
fn deserialize_integer<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
    expected: &str,
) -> Result<Option<T>, D::Error> {
    let json = <&RawValue>::deserialize(deserializer)?.get();
    serde_json::from_str(json).map_err(|_| {
        D::Error::custom(format_args!("expected {expected}, found {}", format_excerpt(json)))
    })
}

/// Returns the first `MAX_EXCERPT_CHARS` characters of `text`, for an error message.
fn format_excerpt(text: &str) -> String {
    match text.char_indices().nth(MAX_EXCERPT_CHARS) {
        Some((end, _)) => escape_control_characters(&text[..end]) + "…",
        None => escape_control_characters(text),
    }
}

/// Formats `error` without its position. Each line is parsed separately, so the line number would
/// always be 1. `serde_json` has no accessor for the bare message.
fn format_error_without_position(error: &serde_json::Error) -> String {
    let text = error.to_string();
    text.rsplit_once(" at line ").map_or(&*text, |(description, _)| description).into()
}

/// Deserialized as the raw text of any JSON value, and serialized as a JSON string.
struct Body<'a>(&'a str);

impl Serialize for Body<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.0)
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Body<'a> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&RawValue>::deserialize(deserializer).map(|json| Self(json.get()))
    }
}

impl<'a> MessageJson<'a> {
    pub fn new(message: &'a Message, dead_letter: Option<&'a DeadLetter>) -> Self {
        let body = str::from_utf8(message.body()).ok().filter(|text| fits_when_escaped(text));
        Self {
            id: message.id().map(|id| id.to_string().into()),
            key: message.key().map(Cow::from),
            headers: Some(Headers::from_message(message)),
            body: body.map(Body),
            body_base64: body.is_none().then(|| BASE64_STANDARD.encode(message.body())),
            content_type: message.content_type().map(Cow::from),
            correlation_id: message.correlation_id().map(Cow::from),
            reply_to: message.reply_to().map(Cow::from),
            priority: message.priority(),
            expires_ms: message
                .expiry()
                .and_then(|time| time.duration_since(UNIX_EPOCH).ok())
                .map(|since_epoch| since_epoch.as_millis() as u64),
            reason: dead_letter.map(|dead_letter| dead_letter.reason.as_str().into()),
            attempts: dead_letter.map(|dead_letter| dead_letter.attempts),
            parked: dead_letter.map(|dead_letter| dead_letter.is_parked),
        }
    }
}

fn fits_when_escaped(text: &str) -> bool {
    let escaped_len = |byte: u8| match byte {
        b'"' | b'\\' | b'\x08' | b'\x0C' | b'\n' | b'\r' | b'\t' => 2,
        ..b' ' => MAX_ESCAPE_BYTES,
        _ => 1,
    };
    text.len() <= MAX_ESCAPED_BODY_BYTES / MAX_ESCAPE_BYTES
        || text.bytes().map(escaped_len).sum::<usize>() <= MAX_ESCAPED_BODY_BYTES
}

/// Parses `line` again to find the invalid field. Tracking the path in the first parse would slow
/// down every valid line.
fn describe_parse_error(line: &[u8], error: &serde_json::Error) -> anyhow::Error {
    let description = format_error_without_position(error);
    let mut deserializer = serde_json::Deserializer::from_slice(line);
    if let Err(path_error) =
        serde_path_to_error::deserialize::<_, MessageJson<'_>>(&mut deserializer)
        && error.is_data()
        && let Some(Segment::Map { key }) = path_error.path().iter().next()
        && !description.contains(&format!("field `{key}`"))
    {
        return anyhow!("{key}: {description}");
    }
    anyhow!("{description} at column {}", error.column())
}

/// Appends the JSON object for `message` to `buffer`, with no newline.
pub fn write_message(
    buffer: &mut Vec<u8>,
    message: &Message,
    dead_letter: Option<&DeadLetter>,
) -> Result<()> {
    Ok(serde_json::to_writer(buffer, &MessageJson::new(message, dead_letter))?)
}

/// Parses one line. `create_message` receives the body and returns a message with default fields,
/// which the fields of the line override.
pub fn parse_message(
    line: &[u8],
    create_message: impl FnOnce(Vec<u8>) -> Message,
) -> Result<Message> {
    ensure!(line.trim_ascii_start().starts_with(b"{"), "expected a JSON object with a body");
    let object: MessageJson<'_> =
        serde_json::from_slice(line).map_err(|error| describe_parse_error(line, &error))?;

    let mut message = match (object.body, object.body_base64) {
        (Some(Body(json)), None) if json.starts_with('"') => create_message(unescape_body(json)?),
        (Some(Body(json)), None) => {
            create_message(json.into()).with_content_type("application/json")
        }
        (None, Some(encoded)) => {
            let body =
                BASE64_STANDARD.decode(encoded).context("body_base64 is not valid base64")?;
            create_message(body)
        }
        (None, None) => bail!("the object has no body; expected body or body_base64"),
        (Some(_), Some(_)) => bail!("the object has both body and body_base64; expected only one"),
    };

    if let Some(headers) = object.headers {
        message = headers.add_to_message(message);
    }
    if let Some(id) = object.id.as_deref() {
        message = message.with_id(id);
    }
    if let Some(key) = object.key {
        message = message.with_key(key);
    }
    if let Some(content_type) = object.content_type {
        message = message.with_content_type(content_type);
    }
    if let Some(correlation_id) = object.correlation_id {
        message = message.with_correlation_id(correlation_id);
    }
    if let Some(reply_to) = object.reply_to {
        message = message.with_reply_to(reply_to);
    }
    if let Some(priority) = object.priority {
        message = message.with_priority(priority);
    }
    if let Some(expires_ms) = object.expires_ms {
        message = message.with_expiry(UNIX_EPOCH.checked_add(Duration::from_millis(expires_ms)));
    }
    Ok(message)
}

/// Returns the content of the JSON string literal `json`.
fn unescape_body(json: &str) -> Result<Vec<u8>> {
    // Fast path: without escapes, the content is the text between the quotes.
    if memchr::memchr(b'\\', json.as_bytes()).is_none() {
        return Ok(json[1..json.len() - 1].into());
    }
    let body: String = serde_json::from_str(json)
        .map_err(|error| anyhow!("body: {}", format_error_without_position(&error)))?;
    Ok(body.into())
}
