//! The result of a `send-all` request, as JSON.

use base64::prelude::{BASE64_STANDARD, Engine};
use lina::Message;
use lina::actions::ActionError;
use serde::Serialize;
use utoipa::ToSchema;

/// The result of one request.
#[derive(Serialize, ToSchema)]
#[schema(as = Outcome)]
pub struct RequestResult {
    /// The index of the request in the input, starting at 0.
    pub index: usize,
    /// `ok`, `failed` or `timeout`.
    status: &'static str,
    body: Option<String>,
    /// Replaces `body` if the reply is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
    error: Option<String>,
}

impl RequestResult {
    pub fn new(index: usize, result: Result<Message, ActionError<Message>>) -> Self {
        match result {
            Ok(reply) => Self::from_reply(index, &reply),
            Err(error) => Self::from_error(index, error),
        }
    }

    fn from_reply(index: usize, reply: &Message) -> Self {
        let body = reply.text().ok().map(String::from);
        let body_base64 = body.is_none().then(|| BASE64_STANDARD.encode(reply.body()));
        Self { index, status: "ok", body, body_base64, error: None }
    }

    fn from_error(index: usize, error: ActionError<Message>) -> Self {
        let error = error.map_failed(|reply| {
            let text = reply
                .parse_json::<String>()
                .unwrap_or_else(|_| String::from_utf8_lossy(reply.body()).into());
            ActionError::Failed(text)
        });
        let status = if matches!(error, ActionError::Timeout(_)) { "timeout" } else { "failed" };
        Self { index, status, body: None, body_base64: None, error: Some(error.to_string()) }
    }
}
