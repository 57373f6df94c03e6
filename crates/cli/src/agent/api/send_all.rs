//! The endpoint that sends requests to workers and returns their replies.

use std::time::Duration;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::header;
use futures_util::StreamExt;
use lina::{ErrorKind, Message};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::AgentState;
use super::message_input::{MAX_NDJSON_BYTES, create_template, parse_ndjson};
use super::params::{QueryParams, QueuePath, parse_duration_param};
use crate::agent::ApiError;
use crate::input::convert_to_request;
use crate::report::request::RequestResult;

const MAX_TIMEOUT: Duration = Duration::from_hours(1);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct SendAllParams {
    /// How long to wait for all replies. The maximum is 1h.
    #[param(example = "100ms")]
    timeout: String,
    /// The name of the action to call, for workers that serve several actions.
    action: Option<String>,
    /// The target (a named broker in the config file) to use instead of the default.
    target: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Outcomes)]
pub struct SendAllResponse {
    /// One result per request, in request order.
    #[serde(rename = "outcomes")]
    results: Vec<RequestResult>,
}

/// Send requests to workers, and wait for their replies
///
/// Each line of the body is one request, in the format of `lina send-all --jsonl`.
#[utoipa::path(
    post,
    path = "/v1/queues/{queue}/send-all",
    operation_id = "send_all",
    params(QueuePath, SendAllParams),
    request_body(content = String, content_type = "application/x-ndjson", example = "{\"body\":\"emma\"}"),
    responses((status = 200, description = "Every request has completed or timed out.", body = SendAllResponse))
)]
pub(super) async fn send_requests(
    State(agent): AgentState,
    QueuePath { queue }: QueuePath,
    QueryParams(params): QueryParams<SendAllParams>,
    request: Request,
) -> Result<Json<SendAllResponse>, ApiError> {
    let timeout = parse_duration_param("timeout", &params.timeout, MAX_TIMEOUT)?;
    let target = agent.find_target(params.target.as_deref())?;

    // The body is always NDJSON, so its Content-Type does not describe the messages.
    let mut headers = request.headers().clone();
    headers.remove(header::CONTENT_TYPE);
    let mut upload = agent.uploads.read_body(request, MAX_NDJSON_BYTES).await?;
    let messages = parse_ndjson(&mut upload, &create_template(&headers)?)?;
    let requests =
        messages.into_iter().map(|message| convert_to_request(message, params.action.as_deref()));

    let mut replies = target.lina.caller(&queue).stream_requests(requests, timeout)?;
    let mut results = Vec::new();
    while let Some((index, mut reply)) = replies.next().await {
        let reply_bytes = reply.as_ref().map_or(0, Message::size);
        if upload.reserve_memory(reply_bytes).is_err() {
            let cause = "the request was handled, but its reply exceeds the agent's memory limit";
            reply = Err(lina::Error::new(ErrorKind::Full, cause).into());
        }
        results.push(RequestResult::new(index, reply));
    }
    results.sort_unstable_by_key(|result| result.index);
    Ok(Json(SendAllResponse { results }))
}
