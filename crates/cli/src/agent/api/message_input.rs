//! Builds messages from the headers and the NDJSON body of a request.

use std::time::Duration;

use axum::http::{HeaderMap, header};
use lina::Message;

use super::params::parse_duration_param;
use crate::agent::ApiError;
use crate::agent::upload::Upload;
use crate::formatting::format_error_chain;
use crate::lines::{Line, Lines};

const NDJSON_MEDIA_TYPE: &str = "application/x-ndjson";
/// Large enough for a message body of the maximum size in base64.
pub const MAX_NDJSON_BYTES: usize = 96 << 20;
const MAX_LINE_COUNT: usize = 100_000;
/// The approximate memory overhead of one message, receipt or header, excluding its content.
const OVERHEAD_BYTES_PER_OBJECT: usize = 160;

/// Returns a message with no body, and with the fields that the HTTP `headers` set.
pub fn create_template(headers: &HeaderMap) -> Result<Message, ApiError> {
    let mut template = Message::default();
    for (name, value) in headers {
        let name = name.as_str();
        let is_trace_context = matches!(name, "traceparent" | "tracestate");
        if !name.starts_with("lina-") && name != "content-type" && !is_trace_context {
            continue;
        }

        let create_error = |cause| ApiError::bad_request(format_args!("the header {name} {cause}"));
        let text = str::from_utf8(value.as_bytes()).map_err(|_| create_error("is not UTF-8"))?;
        if is_trace_context {
            template = template.with_header(name, text);
            continue;
        }
        if headers.get_all(name).iter().count() > 1 {
            return Err(create_error("is given twice"));
        }

        template = match name {
            "content-type" if is_ndjson(headers) => template,
            "content-type" => template.with_content_type(text),
            "lina-id" => template.with_id(text),
            "lina-key" => template.with_key(text),
            "lina-ttl" => template.with_ttl(parse_duration_param("Lina-Ttl", text, Duration::MAX)?),
            _ => match name.strip_prefix("lina-header-") {
                Some(header_name) if !header_name.is_empty() => {
                    template.with_header(header_name, text)
                }
                _ => {
                    return Err(create_error(
                        "is unknown; expected Lina-Id, Lina-Key, Lina-Ttl or Lina-Header-NAME",
                    ));
                }
            },
        };
    }
    Ok(template)
}

pub fn is_ndjson(headers: &HeaderMap) -> bool {
    let media_type =
        headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    media_type.is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case(NDJSON_MEDIA_TYPE))
}

/// Parses and validates one message per line of `upload`, and reserves memory for each. Fails if
/// any line is invalid.
pub fn parse_ndjson(upload: &mut Upload<'_>, template: &Message) -> Result<Vec<Message>, ApiError> {
    if template.id().is_some() {
        return Err(ApiError::bad_request(
            "Lina-Id requires a single message; set an id on each line instead",
        ));
    }

    // Each message gets a copy of the template's fields.
    let template_bytes = template.size();
    let mut messages = Vec::new();
    for line in Lines::from_bytes(std::mem::take(&mut upload.bytes)) {
        let Line { number, bytes } = line.map_err(ApiError::bad_request)?;
        if messages.len() == MAX_LINE_COUNT {
            return Err(ApiError::too_large(format_args!(
                "too many lines: expected at most {MAX_LINE_COUNT} lines per request"
            )));
        }
        if bytes.trim_ascii().is_empty() {
            continue;
        }

        let message = parse_line(&bytes, template).map_err(|error| {
            ApiError::bad_request(format_args!("line {number}: {}", format_error_chain(&error)))
        })?;
        // The objects are the message, its receipt and its headers.
        let object_count = 2 + message.headers().count();
        upload.reserve_memory(object_count * OVERHEAD_BYTES_PER_OBJECT + template_bytes)?;
        messages.push(message);
    }
    Ok(messages)
}

fn parse_line(line: &[u8], template: &Message) -> anyhow::Result<Message> {
    let mut message = crate::jsonl::parse_message(line, |body| template.clone().with_body(body))?;
    message.prepare_for_send()?;
    Ok(message)
}
