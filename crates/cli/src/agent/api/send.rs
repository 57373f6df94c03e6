//! The endpoint that sends messages.

use axum::Json;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use lina::{ErrorKind, Message, Receipt};
use serde::Serialize;
use utoipa::ToSchema;

use super::AgentState;
use super::message_input::{MAX_NDJSON_BYTES, create_template, is_ndjson, parse_ndjson};
use super::params::{QueryParams, QueuePath, TargetParam};
use crate::agent::ApiError;
use crate::agent::error::{MessageStatus, SendStatus};

#[derive(Serialize, ToSchema)]
#[schema(as = Accepted)]
pub struct SendResponse {
    /// The message ids, in request order.
    ids: Vec<String>,
}

/// Send one or more messages
///
/// The request body is the message body. With `Content-Type: application/x-ndjson`, each line is
/// one message in the format of `lina send --jsonl`. If any line is invalid, no message is sent.
#[utoipa::path(
    post,
    path = "/v1/queues/{queue}/messages",
    operation_id = "send",
    params(
        QueuePath,
        TargetParam,
        ("Lina-Id" = Option<String>, Header, nullable = false, min_length = 1, description = "The message id. Set it so that consumers can deduplicate a retried request."),
        ("Lina-Key" = Option<String>, Header, nullable = false, description = "The ordering key. One consumer handles messages with the same key in order. Across replicas, that requires `ordered`."),
        ("Lina-Ttl" = Option<String>, Header, nullable = false, example = "1h", description = "The time to live of the message."),
    ),
    request_body(content((String = "text/plain"), (String = "application/octet-stream"), (String = "application/x-ndjson", example = "{\"body\":\"Emma\"}"))),
    responses((status = 202, description = "The messages are durable.", body = SendResponse))
)]
pub(super) async fn send_messages(
    State(agent): AgentState,
    QueuePath { queue }: QueuePath,
    QueryParams(params): QueryParams<TargetParam>,
    request: Request,
) -> Result<(StatusCode, Json<SendResponse>), ApiError> {
    let target = agent.find_target(params.target.as_deref())?;
    let template = create_template(request.headers())?;
    if !is_ndjson(request.headers()) {
        let upload = agent.uploads.read_body(request, Message::MAX_BODY_BYTES).await?;
        let producer = target.get_or_open_producer(&queue).await?;
        let id = producer.try_send(template.with_body(upload.bytes.clone())).await?;
        return Ok((StatusCode::ACCEPTED, Json(SendResponse { ids: vec![id.to_string()] })));
    }

    let mut upload = agent.uploads.read_body(request, MAX_NDJSON_BYTES).await?;
    let messages = parse_ndjson(&mut upload, &template)?;
    let producer = target.get_or_open_producer(&queue).await?;

    let is_spooled = producer.backlog().is_spooled;
    let mut receipts = Vec::new();
    let mut enqueue_error = None;
    for message in messages {
        // A full spool fails the request. Without a spool, wait for confirms to free buffer space.
        let result = if is_spooled {
            producer.try_enqueue(message).await
        } else {
            producer.enqueue(message).await
        };
        match result {
            Ok(receipt) => receipts.push(receipt),
            Err(error) => {
                enqueue_error = Some(error);
                break;
            }
        }
    }

    let response = wait_for_receipts(&receipts, enqueue_error).await?;
    Ok((StatusCode::ACCEPTED, Json(response)))
}

/// Waits until the messages of `receipts` are durable. `enqueue_error` is set if the next message
/// of the request could not be enqueued. The error of the earliest failed message is returned.
async fn wait_for_receipts(
    receipts: &[Receipt],
    enqueue_error: Option<lina::Error>,
) -> Result<SendResponse, ApiError> {
    let mut accepted_ids = Vec::with_capacity(receipts.len());
    let mut later_statuses = Vec::<MessageStatus>::new();
    let mut receipt_error = None;
    for receipt in receipts {
        let status = if later_statuses.last().is_some_and(|last| last.status == SendStatus::Unknown)
        {
            // Do not wait: each remaining receipt would take another full timeout.
            SendStatus::Unknown
        } else if let Err(error) = receipt.durable().await {
            let is_refused = error.kind() == ErrorKind::Undeliverable;
            receipt_error.get_or_insert(error);
            if is_refused { SendStatus::Refused } else { SendStatus::Unknown }
        } else {
            SendStatus::Accepted
        };

        let id = receipt.id().to_string();
        if receipt_error.is_none() {
            accepted_ids.push(id);
        } else {
            later_statuses.push(MessageStatus { id, status });
        }
    }

    let Some(error) = receipt_error.or(enqueue_error) else {
        return Ok(SendResponse { ids: accepted_ids });
    };
    let accepted_count = accepted_ids.len();
    let summary = match later_statuses.len() {
        0 => format!("only the first {accepted_count} messages were accepted"),
        later_count => format!(
            "the first {accepted_count} messages were accepted, and `later` has the status of the next {later_count}"
        ),
    };
    let mut error = ApiError::from(error.context(summary));
    error.accepted_ids = Some(accepted_ids);
    error.later_statuses = later_statuses;
    Err(error)
}
