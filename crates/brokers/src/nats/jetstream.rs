//! Calls the JetStream API, and converts its errors.

use std::time::{Duration, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, Engine};
use lina_core::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use super::connection::Connection;
use super::frames::Packet;
use super::names;

/// The error codes for a missing stream, consumer and message.
const NOT_FOUND_CODES: [u64; 3] = [10059, 10014, 10037];

/// Converts the `error` object of an API response.
pub(super) fn convert_error(connection: &Connection, error: &Value) -> Error {
    let kind = match error["err_code"].as_u64().unwrap_or(0) {
        // The message or its headers exceed the stream's size limit.
        10054 | 10097 => ErrorKind::Undeliverable,
        // JetStream is starting, has no leader, or has too few servers.
        10005 | 10008 | 10009 => ErrorKind::Unreachable,
        // The stream no longer allows batches, or has discarded this batch.
        10174 | 10205 | 10208 => ErrorKind::Unreachable,
        code if NOT_FOUND_CODES.contains(&code) => ErrorKind::Unreachable,
        _ => ErrorKind::Refused,
    };
    let description = error["description"].as_str().unwrap_or("JetStream rejected the request");
    connection.create_error(kind, description)
}

/// Calls `$JS.API.{operation}`. Returns `None` if the stream, consumer or message does not exist.
pub(super) async fn call_api(
    connection: &mut Connection,
    operation: &str,
    arguments: Value,
) -> Result<Option<Value>> {
    let body = if arguments.is_null() { String::new() } else { arguments.to_string() };
    let subject = format!("$JS.API.{operation}");
    let response = match operation.split('.').nth(1) {
        Some("INFO" | "NAMES") => {
            connection.request_with_retries(subject.as_bytes(), body.as_bytes()).await?
        }
        _ => connection.request(subject.as_bytes(), &[], body.as_bytes()).await?,
    };
    parse_api_response(connection, response)
}

/// Like [`call_api`], but makes one call for each of `requests`, in a single round trip.
pub(super) async fn call_api_batch(
    connection: &mut Connection,
    operation: &str,
    requests: Vec<Value>,
) -> Result<Vec<Option<Value>>> {
    let subject = format!("$JS.API.{operation}");
    let bodies: Vec<_> = requests.iter().map(Value::to_string).collect();
    let responses = connection.request_batch(subject.as_bytes(), &bodies).await?;
    responses.into_iter().map(|response| parse_api_response(connection, response)).collect()
}

fn parse_api_response(connection: &Connection, response: Option<Packet>) -> Result<Option<Value>> {
    let Some(response) = response else {
        let cause = "the JetStream request has no responders; check that JetStream is enabled";
        return Err(connection.create_error(ErrorKind::Unreachable, cause));
    };
    let response: Value = serde_json::from_slice(&response.body).unwrap_or_default();
    match &response["error"] {
        Value::Null => Ok(Some(response)),
        error if NOT_FOUND_CODES.contains(&error["err_code"].as_u64().unwrap_or(0)) => Ok(None),
        error => Err(convert_error(connection, error)),
    }
}

/// Publishes one message, and waits until a stream confirms it.
pub(super) async fn publish_message(
    connection: &mut Connection,
    subject: &str,
    headers: &[u8],
    body: &[u8],
) -> Result<()> {
    let response = connection.request(subject.as_bytes(), headers, body).await?;
    match parse_api_response(connection, response)? {
        Some(response) if response["seq"].is_u64() => Ok(()),
        _ => {
            let cause = format_args!("no stream stores {subject}");
            Err(connection.create_error(ErrorKind::Unreachable, cause))
        }
    }
}

/// Returns the name of the stream that stores `subject`.
pub(super) async fn find_stream(
    connection: &mut Connection,
    subject: &str,
) -> Result<Option<String>> {
    let response = call_api(connection, "STREAM.NAMES", json!({ "subject": subject })).await?;
    Ok(response.unwrap_or_default()["streams"][0].as_str().map(String::from))
}

/// Creates a file-based stream for `subject`, with the additional settings in `config`. Returns its
/// name: `preferred_name`, with a suffix if a stream for other subjects already has that name.
pub(super) async fn create_stream(
    connection: &mut Connection,
    preferred_name: &str,
    subject: &str,
    mut config: Value,
) -> Result<String> {
    let default_replica_count = if connection.server.is_clustered { 3 } else { 1 };
    let replica_count = connection.address.parse_count_option("replicas")?;
    config["num_replicas"] = json!(replica_count.unwrap_or(default_replica_count));
    config["subjects"] = json!([subject]);
    config["storage"] = json!("file");

    let mut name = preferred_name.to_owned();
    let mut suffixes = 1..=9;
    loop {
        config["name"] = json!(name);
        let result = call_api(connection, &format!("STREAM.CREATE.{name}"), config.clone()).await;
        let Err(error) = result else { return Ok(name) };

        // Another process may have created the stream concurrently.
        let info = call_api(connection, &format!("STREAM.INFO.{name}"), Value::Null).await?;
        let Some(info) = info else { return Err(error) };
        if let Some(filters) = info["config"]["subjects"].as_array()
            && names::matches_any_filter(filters, subject)
        {
            return Ok(name);
        }
        name = format!("{preferred_name}={}", suffixes.next().ok_or(error)?);
    }
}

/// Parses an RFC 3339 timestamp into a Unix time.
pub(super) fn parse_time(field: &Value) -> Option<Duration> {
    humantime::parse_rfc3339(field.as_str()?).ok()?.duration_since(UNIX_EPOCH).ok()
}

/// Returns no bytes if `field` is missing or invalid.
pub(super) fn decode_base64(field: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(field.as_str().unwrap_or_default()).unwrap_or_default()
}
