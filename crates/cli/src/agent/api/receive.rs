//! The endpoints that lease messages, and that acknowledge, fail or extend the leases.

use std::time::Duration;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use lina::{Failure, Message};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use utoipa::{IntoParams, ToSchema};

use super::AgentState;
use super::params::{QueryParams, QueuePath, parse_duration_param, validate_max_param};
use crate::agent::ApiError;
use crate::agent::leases::Lease;
use crate::formatting::escape_control_characters;
use crate::jsonl::MessageJson;

const DEFAULT_WAIT: &str = "20s";
const MAX_WAIT: Duration = Duration::from_mins(5);
const DEFAULT_LEASE_DURATION: &str = "30s";
const MAX_LEASE_DURATION: Duration = Duration::from_hours(12);
const MAX_REASON_CHARS: usize = 1000;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct ReceiveParams {
    /// The maximum number of messages to return. The default is 1. The request waits only for the
    /// first message.
    #[param(minimum = 1, maximum = 1000)]
    max: Option<usize>,
    /// How long to wait for a message. The default is 20s, and the maximum is 5m.
    #[param(example = "100ms")]
    wait: Option<String>,
    /// The duration of each lease. The default is 30s, and the maximum is 12h.
    #[param(example = "30s")]
    lease: Option<String>,
    /// The target (a named broker in the config file) to use instead of the default.
    target: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Leased)]
struct LeasedMessage<'a> {
    /// The lease id, used to acknowledge, fail or extend the lease.
    lease: String,
    /// The attempt number, starting at 1.
    attempt: u32,
    #[schema(value_type = Object)]
    message: MessageJson<'a>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Deliveries)]
struct ReceiveResponse<'a> {
    deliveries: Vec<LeasedMessage<'a>>,
}

fn parse_lease_duration(text: Option<&str>) -> Result<Duration, ApiError> {
    let text = text.unwrap_or(DEFAULT_LEASE_DURATION);
    let duration = parse_duration_param("lease", text, MAX_LEASE_DURATION)?;
    if duration.is_zero() {
        return Err(ApiError::bad_request("lease must be greater than zero"));
    }
    Ok(duration)
}

/// Lease messages
///
/// The next message of a key is leased only after the previous one is settled. An expired lease
/// counts as a failed attempt.
#[utoipa::path(
    post,
    path = "/v1/queues/{queue}/receive",
    operation_id = "receive",
    params(QueuePath, ReceiveParams),
    responses((status = 200, description = "The leased messages. The list is empty if `wait` elapsed.", body = ReceiveResponse))
)]
pub(super) async fn receive_messages(
    State(agent): AgentState,
    QueuePath { queue }: QueuePath,
    QueryParams(params): QueryParams<ReceiveParams>,
) -> Result<Response, ApiError> {
    let max_count = validate_max_param(params.max.unwrap_or(1))?;
    let timeout =
        parse_duration_param("wait", params.wait.as_deref().unwrap_or(DEFAULT_WAIT), MAX_WAIT)?;
    let lease_duration = parse_lease_duration(params.lease.as_deref())?;
    let target = agent.find_target(params.target.as_deref())?;
    if agent.stop.is_cancelled() {
        return Err(ApiError::stopping());
    }

    let consumer = target.get_or_open_consumer(&queue)?;
    let long_poll = tokio::time::timeout(timeout, consumer.receive_batch(max_count));
    let batch = match agent.stop.run_until_cancelled(long_poll).await {
        Some(Ok(result)) => result.inspect_err(|_| target.remove_consumer(&consumer))?,
        // The timeout has elapsed, or the agent is stopping.
        Some(Err(_)) | None => Vec::new(),
    };

    // Each delivery moves into its lease, so the response borrows from a clone of the message.
    let messages: Vec<_> = batch.iter().map(|delivery| Message::clone(delivery)).collect();
    let mut deliveries = Vec::with_capacity(messages.len());
    for (delivery, message) in batch.into_iter().zip(&messages) {
        let expires_at = Instant::now() + lease_duration;
        let lease = Lease { delivery, expires_at, _consumer: consumer.clone() };
        deliveries.push(LeasedMessage {
            lease: agent.leases.grant_lease(lease),
            attempt: message.attempt(),
            message: MessageJson::new(message, None),
        });
    }
    Ok(Json(ReceiveResponse { deliveries }).into_response())
}

/// Calls `update_lease` with each id. It returns false for an unknown id; those ids are reported in
/// a 404 error.
fn update_leases(
    mut lease_ids: Vec<String>,
    update_lease: impl Fn(&str) -> bool,
) -> Result<StatusCode, ApiError> {
    lease_ids.retain(|id| !update_lease(id));
    if lease_ids.is_empty() {
        return Ok(StatusCode::NO_CONTENT);
    }
    let mut error = ApiError::not_found("these leases have expired or were already settled");
    error.unknown_lease_ids = Some(lease_ids);
    Err(error)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Acking)]
struct AckRequest {
    leases: Vec<String>,
}

/// Acknowledge messages
#[utoipa::path(
    post,
    path = "/v1/leases/ack",
    operation_id = "ack",
    request_body = AckRequest,
    responses((status = 204, description = "The messages are removed from their queues."))
)]
pub(super) async fn ack_leases(
    State(agent): AgentState,
    request: Request,
) -> Result<StatusCode, ApiError> {
    let AckRequest { leases } = agent.uploads.read_json(request).await?;
    update_leases(leases, |id| {
        let Some(delivery) = agent.leases.take_delivery(id) else { return false };
        delivery.ack();
        true
    })
}

/// `retry` counts as a failed attempt. `permanent` dead-letters the message immediately.
/// `unavailable` pauses the queue, and does not count as an attempt.
#[derive(Default, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Severity {
    #[default]
    Retry,
    Permanent,
    Unavailable,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Failing)]
struct FailRequest {
    leases: Vec<String>,
    /// The reason to record if a message is dead-lettered.
    reason: Option<String>,
    #[serde(default)]
    kind: Severity,
}

/// Report that messages could not be handled
#[utoipa::path(
    post,
    path = "/v1/leases/fail",
    operation_id = "fail",
    request_body = FailRequest,
    responses((status = 204, description = "The messages will be redelivered or dead-lettered."))
)]
pub(super) async fn fail_leases(
    State(agent): AgentState,
    request: Request,
) -> Result<StatusCode, ApiError> {
    let FailRequest { leases, reason, kind } = agent.uploads.read_json(request).await?;
    let reason = reason.as_deref().unwrap_or("the client reported a failure");
    let reason: String = reason.chars().take(MAX_REASON_CHARS).collect();
    // The consumer logs the reason when it pauses.
    let reason = escape_control_characters(&reason);
    let failure = match kind {
        Severity::Retry => Failure::retry(reason),
        Severity::Permanent => Failure::permanent(reason),
        Severity::Unavailable => Failure::unavailable(reason),
    };

    update_leases(leases, |id| {
        let Some(delivery) = agent.leases.take_delivery(id) else { return false };
        delivery.fail(failure.clone());
        true
    })
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Extending)]
struct ExtendRequest {
    leases: Vec<String>,
    /// The new duration, measured from now. The default is 30s, and the maximum is 12h.
    #[schema(example = "30s")]
    lease: Option<String>,
}

/// Extend leases
#[utoipa::path(
    post,
    path = "/v1/leases/extend",
    operation_id = "extend",
    request_body = ExtendRequest,
    responses((status = 204, description = "The leases now expire after the given duration."))
)]
pub(super) async fn extend_leases(
    State(agent): AgentState,
    request: Request,
) -> Result<StatusCode, ApiError> {
    let ExtendRequest { leases, lease } = agent.uploads.read_json(request).await?;
    let expires_at = Instant::now() + parse_lease_duration(lease.as_deref())?;
    update_leases(leases, |id| agent.leases.extend_lease(id, expires_at))
}
