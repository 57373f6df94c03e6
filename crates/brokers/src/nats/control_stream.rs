//! The stream `LINA`, which stores locks and the message that samples the server's clock.
//!
//! It keeps only the last message on each subject.

use lina_core::{ErrorKind, Result};
use serde_json::{Value, json};

use super::connection::Connection;
use super::jetstream;

const STREAM_NAME: &str = "LINA";
pub(super) const CLOCK_SUBJECT: &str = "_LINA.clock";
const WRONG_LAST_SEQUENCE_CODES: [u64; 2] = [10071, 10164];

/// Creates the stream if it is missing, and returns its name. The name has a suffix if an unrelated
/// stream is already named `LINA`.
pub(super) async fn ensure_stream(connection: &mut Connection) -> Result<String> {
    if let Some(stream) = jetstream::find_stream(connection, CLOCK_SUBJECT).await? {
        return Ok(stream);
    }
    let config = json!({ "max_msgs_per_subject": 1 });
    jetstream::create_stream(connection, STREAM_NAME, "_LINA.>", config).await
}

/// Returns the last message on `subject` in the API's JSON form, or `Value::Null` if there is none.
pub(super) async fn fetch_last_message(
    connection: &mut Connection,
    stream: &str,
    subject: &str,
) -> Result<Value> {
    let operation = format!("STREAM.MSG.GET.{stream}");
    let arguments = json!({ "last_by_subj": subject });
    let response = jetstream::call_api(connection, &operation, arguments).await?;
    Ok(response.unwrap_or_default()["message"].clone())
}

/// Returns the stream sequence of the stored message, or `None` if `headers` contains an expected
/// sequence that does not match.
pub(super) async fn store_message(
    connection: &mut Connection,
    subject: &str,
    headers: &str,
    body: &str,
) -> Result<Option<u64>> {
    let response =
        connection.request(subject.as_bytes(), headers.as_bytes(), body.as_bytes()).await?;
    let Some(response) = response else {
        let cause = format_args!("the stream {STREAM_NAME} no longer exists");
        return Err(connection.create_error(ErrorKind::Unreachable, cause));
    };

    let response: Value = serde_json::from_slice(&response.body).unwrap_or_default();
    match &response["error"] {
        Value::Null => Ok(response["seq"].as_u64()),
        error if WRONG_LAST_SEQUENCE_CODES.iter().any(|code| error["err_code"] == *code) => {
            Ok(None)
        }
        error => Err(jetstream::convert_error(connection, error)),
    }
}
