//! The endpoints that list and replay dead letters and parked messages.

use std::collections::HashSet;

use axum::Json;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use lina::Id;
use lina::admin::{DeadLetter, Decision};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::params::{QueryParams, QueuePath, TargetParam, validate_max_param};
use super::{AgentState, RESPONSE_SOFT_LIMIT_BYTES};
use crate::agent::ApiError;
use crate::jsonl::MessageJson;

const BODY_PREVIEW_BYTES: usize = 16 << 10;
const DEFAULT_MAX_COUNT: usize = 100;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct ListParams {
    /// The maximum number of messages to return. The default is 100.
    #[param(minimum = 1, maximum = 1000)]
    max: Option<usize>,
    /// The target (a named broker in the config file) to use instead of the default.
    target: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Letter)]
struct DeadLetterJson<'a> {
    /// The size of the entire body in bytes. `message` has only its first 16 KiB.
    size: usize,
    #[schema(value_type = Object)]
    message: MessageJson<'a>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Letters)]
struct DeadLetterList<'a> {
    #[serde(rename = "letters")]
    dead_letters: Vec<DeadLetterJson<'a>>,
    /// True if the list is truncated.
    #[serde(rename = "more")]
    has_more: bool,
    /// The error that prevented listing the broker's dead letters, or null.
    error: Option<String>,
}

/// A dead letter whose body is truncated to `BODY_PREVIEW_BYTES`.
struct DeadLetterPreview {
    dead_letter: DeadLetter,
    original_body_len: usize,
}

impl DeadLetterPreview {
    fn new(original: &DeadLetter) -> Self {
        let body = original.message.body();
        let preview_len = match original.message.text() {
            Ok(text) => text.floor_char_boundary(BODY_PREVIEW_BYTES),
            Err(_) => body.len().min(BODY_PREVIEW_BYTES),
        };
        let mut dead_letter = original.clone();
        // Copy the prefix, because a slice would keep the entire body in memory.
        dead_letter.message = dead_letter.message.with_body(body[..preview_len].to_vec());
        Self { dead_letter, original_body_len: body.len() }
    }

    fn to_json(&self) -> DeadLetterJson<'_> {
        let message = MessageJson::new(&self.dead_letter.message, Some(&self.dead_letter));
        DeadLetterJson { size: self.original_body_len, message }
    }
}

/// List parked messages, followed by dead letters
///
/// A parked message is a spooled message that cannot be forwarded. A dead letter is a message that
/// a consumer failed to handle.
#[utoipa::path(
    get,
    path = "/v1/queues/{queue}/dead",
    operation_id = "list",
    params(QueuePath, ListParams),
    responses((status = 200, description = "The oldest messages, with their reasons.", body = DeadLetterList))
)]
pub(super) async fn list_dead_letters(
    State(agent): AgentState,
    QueuePath { queue }: QueuePath,
    QueryParams(params): QueryParams<ListParams>,
) -> Result<Response, ApiError> {
    let max_count = validate_max_param(params.max.unwrap_or(DEFAULT_MAX_COUNT))?;
    let target = agent.find_target(params.target.as_deref())?;

    let mut previews = Vec::new();
    let mut response_bytes = 0;
    let mut has_more = false;
    let collect_preview = |dead_letter: &DeadLetter| {
        has_more = previews.len() == max_count || response_bytes >= RESPONSE_SOFT_LIMIT_BYTES;
        if has_more {
            return Decision::Stop;
        }
        let preview = DeadLetterPreview::new(dead_letter);
        let json = serde_json::to_vec(&MessageJson::new(&preview.dead_letter.message, None));
        response_bytes += json.map_or(0, |json| json.len());
        previews.push(preview);
        Decision::Keep
    };
    let error = match target.lina.dead_letters(&queue, collect_preview).await {
        Ok(()) => None,
        Err(error) if previews.is_empty() => return Err(error.into()),
        Err(error) => Some(error.to_string()),
    };

    let dead_letters = previews.iter().map(DeadLetterPreview::to_json).collect();
    Ok(Json(DeadLetterList { dead_letters, has_more, error }).into_response())
}

/// Exactly one of `ids` and `all` must be set.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Replaying)]
struct ReplayRequest {
    #[serde(default)]
    ids: Vec<String>,
    #[serde(default)]
    all: bool,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Replayed)]
pub struct ReplayResponse {
    #[serde(rename = "replayed")]
    replayed_count: u64,
}

/// Resend dead letters and parked messages to their queue
#[utoipa::path(
    post,
    path = "/v1/queues/{queue}/dead/replay",
    operation_id = "replay",
    params(QueuePath, TargetParam),
    request_body = ReplayRequest,
    responses((status = 200, description = "The resent messages are durable, and keep their ids.", body = ReplayResponse))
)]
pub(super) async fn replay_dead_letters(
    State(agent): AgentState,
    QueuePath { queue }: QueuePath,
    QueryParams(params): QueryParams<TargetParam>,
    request: Request,
) -> Result<Json<ReplayResponse>, ApiError> {
    let ReplayRequest { ids, all } = agent.uploads.read_json(request).await?;
    let has_ids = !ids.is_empty();
    if has_ids == all {
        return Err(ApiError::bad_request("expected either ids or \"all\": true, but not both"));
    }
    let lina = agent.find_target(params.target.as_deref())?.lina.clone();
    let ids: HashSet<_> = ids.iter().map(Id::from).collect();

    // A disconnect drops this handler. The spawned task still completes, so no message is left
    // resent but not removed.
    let replay_task = tokio::spawn(async move {
        let mut replayed_count = 0;
        let choose_action = |dead_letter: &DeadLetter| {
            if all || dead_letter.message.id().is_some_and(|id| ids.contains(id)) {
                replayed_count += 1;
                Decision::Replay
            } else {
                Decision::Keep
            }
        };
        let result = lina.dead_letters(&queue, choose_action).await;
        result.map(|()| ReplayResponse { replayed_count })
    });
    let response = replay_task.await.map_err(|_| ApiError::stopping())??;
    Ok(Json(response))
}
