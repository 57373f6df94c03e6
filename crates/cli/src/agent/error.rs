//! The error response of the HTTP API.

use std::fmt::Display;

use axum::Json;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use lina::ErrorKind;
use serde::Serialize;
use utoipa::ToSchema;

/// The cause of a failed request.
#[derive(Serialize, ToSchema)]
#[schema(as = Problem)]
pub struct ApiError {
    #[serde(skip)]
    status: StatusCode,
    /// The error message.
    #[serde(rename = "error")]
    message: String,
    /// For an NDJSON send: the ids of the messages before the first failure. They are durable.
    #[serde(rename = "ids", skip_serializing_if = "Option::is_none")]
    pub accepted_ids: Option<Vec<String>>,
    /// For an NDJSON send: the status of each message that was enqueued after those in `ids`, in
    /// request order. A message that is in neither list was not sent.
    #[serde(rename = "later", skip_serializing_if = "Vec::is_empty")]
    pub later_statuses: Vec<MessageStatus>,
    /// The lease ids that are unknown. The request was applied to all other leases.
    #[serde(rename = "leases", skip_serializing_if = "Option::is_none")]
    pub unknown_lease_ids: Option<Vec<String>>,
}

/// The status of the first message that failed, or of a message after it.
#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Later)]
pub struct MessageStatus {
    pub id: String,
    /// `accepted`, `refused` or `unknown`. An `unknown` message may still be delivered.
    #[schema(value_type = String)]
    pub status: SendStatus,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SendStatus {
    Accepted,
    Refused,
    Unknown,
}

impl ApiError {
    pub fn new(status: StatusCode, cause: impl Display) -> Self {
        Self {
            status,
            message: cause.to_string(),
            accepted_ids: None,
            later_statuses: Vec::new(),
            unknown_lease_ids: None,
        }
    }

    pub fn bad_request(cause: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, cause)
    }

    pub fn forbidden(cause: impl Display) -> Self {
        Self::new(StatusCode::FORBIDDEN, cause)
    }

    pub fn not_found(cause: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, cause)
    }

    pub fn too_large(cause: impl Display) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, cause)
    }

    pub fn unavailable(cause: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, cause)
    }

    pub fn stopping() -> Self {
        Self::unavailable("the agent is stopping")
    }
}

impl From<lina::Error> for ApiError {
    fn from(error: lina::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Invalid | ErrorKind::Unsupported | ErrorKind::Undeliverable => {
                StatusCode::BAD_REQUEST
            }
            ErrorKind::Refused => StatusCode::BAD_GATEWAY,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self::new(status, error)
    }
}

impl From<PathRejection> for ApiError {
    fn from(rejection: PathRejection) -> Self {
        Self::bad_request(rejection.body_text())
    }
}

impl From<QueryRejection> for ApiError {
    fn from(rejection: QueryRejection) -> Self {
        Self::bad_request(rejection.body_text())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let extra_headers = match self.status {
            StatusCode::SERVICE_UNAVAILABLE => Some([(header::RETRY_AFTER, HeaderValue::from(1))]),
            StatusCode::UNAUTHORIZED => {
                Some([(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))])
            }
            _ => None,
        };
        (self.status, extra_headers, Json(self)).into_response()
    }
}
