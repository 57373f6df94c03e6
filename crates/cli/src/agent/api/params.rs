//! Extracts and validates path and query parameters.

use std::time::Duration;

use axum::extract::{FromRequestParts, Path, Query};
use axum::http::request::Parts;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use utoipa::IntoParams;

use crate::agent::ApiError;

/// The upper limit of the parameter `max`.
const MAX_MESSAGES_PER_RESPONSE: usize = 1000;

/// The `{queue}` segment of the path.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct QueuePath {
    /// A queue name, `topic:NAME` or `topic:NAME/SUBSCRIPTION`, percent-encoded: a slash is `%2F`.
    #[param(example = "orders", min_length = 1, max_length = 255)]
    pub queue: String,
}

impl<S: Send + Sync> FromRequestParts<S> for QueuePath {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        Ok(Path::from_request_parts(parts, state).await?.0)
    }
}

/// Like [`Query`], but its rejection is an [`ApiError`].
pub(super) struct QueryParams<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for QueryParams<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        Ok(Self(Query::try_from_uri(&parts.uri)?.0))
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct TargetParam {
    /// The target (a named broker in the config file) to use instead of the default.
    pub target: Option<String>,
}

/// Parses `text`, the value of the parameter `name`, as a duration of at most `max_duration`.
pub fn parse_duration_param(
    name: &str,
    text: &str,
    max_duration: Duration,
) -> Result<Duration, ApiError> {
    let duration = crate::value_parsers::parse_duration(text)
        .map_err(|cause| ApiError::bad_request(format_args!("invalid {name}: {cause}")))?;
    if duration > max_duration {
        return Err(ApiError::bad_request(format_args!(
            "invalid {name} {text:?}: expected at most {}",
            humantime::format_duration(max_duration)
        )));
    }
    Ok(duration)
}

/// Checks the range of the parameter `max`.
pub fn validate_max_param(max_count: usize) -> Result<usize, ApiError> {
    if !(1..=MAX_MESSAGES_PER_RESPONSE).contains(&max_count) {
        return Err(ApiError::bad_request(format_args!(
            "invalid max {max_count}: expected an integer from 1 to {MAX_MESSAGES_PER_RESPONSE}"
        )));
    }
    Ok(max_count)
}
