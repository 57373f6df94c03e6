//! Reads request bodies, with limits on their size, upload time and total memory.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use hyper::body::Body as _;
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Instant;

use super::ApiError;

/// The memory budget for all concurrent message uploads.
const MAX_TOTAL_MESSAGE_BYTES: usize = 256 << 20;
/// A separate budget for JSON requests such as acks, so that message uploads cannot starve them.
const MAX_TOTAL_JSON_BYTES: usize = 64 << 20;
const MAX_JSON_BODY_BYTES: usize = 1 << 20;
/// The deadline of an upload is extended by one second for each such number of bytes received.
const MIN_BYTES_PER_SECOND: u32 = 64 << 10;

/// Each semaphore has one permit per byte of its budget.
pub struct UploadLimiter {
    message_budget: Semaphore,
    json_budget: Semaphore,
    client_timeout: Duration,
}

/// A request body, and the memory that is reserved for it until it is dropped.
pub struct Upload<'a> {
    pub bytes: Bytes,
    budget: &'a Semaphore,
    reservation: Option<SemaphorePermit<'a>>,
}

impl Upload<'_> {
    /// Reserves another `byte_count` bytes of the budget.
    pub fn reserve_memory(&mut self, byte_count: usize) -> Result<(), ApiError> {
        let reserved_bytes = self.reservation.as_ref().map_or(0, SemaphorePermit::num_permits);
        if reserved_bytes + byte_count > MAX_TOTAL_MESSAGE_BYTES {
            return Err(ApiError::too_large(format_args!(
                "the request exceeds the memory limit of {} MiB; send fewer lines per request",
                MAX_TOTAL_MESSAGE_BYTES >> 20
            )));
        }

        // Waiting for permits could deadlock uploads that each hold a part of the budget.
        let permit = self
            .budget
            .try_acquire_many(byte_count as u32)
            .map_err(|_| ApiError::unavailable("too many large requests are in progress"))?;
        match &mut self.reservation {
            Some(reservation) => reservation.merge(permit),
            None => self.reservation = Some(permit),
        }
        Ok(())
    }
}

impl UploadLimiter {
    pub fn new(client_timeout: Duration) -> Self {
        Self {
            message_budget: Semaphore::new(MAX_TOTAL_MESSAGE_BYTES),
            json_budget: Semaphore::new(MAX_TOTAL_JSON_BYTES),
            client_timeout,
        }
    }

    /// Reads a body that contains one or more messages.
    pub async fn read_body(
        &self,
        request: Request<Body>,
        max_bytes: usize,
    ) -> Result<Upload<'_>, ApiError> {
        self.read_with_budget(request, max_bytes, &self.message_budget).await
    }

    /// Reads and parses a body that is a JSON object.
    pub async fn read_json<T: DeserializeOwned>(
        &self,
        request: Request<Body>,
    ) -> Result<T, ApiError> {
        let upload = self.read_with_budget(request, MAX_JSON_BODY_BYTES, &self.json_budget).await?;
        let json = upload.bytes.strip_prefix(crate::lines::UTF8_BOM).unwrap_or(&upload.bytes);
        // Serde would also deserialize a struct from an array.
        if !json.trim_ascii_start().starts_with(b"{") {
            return Err(ApiError::bad_request("the body must be a JSON object"));
        }
        serde_json::from_slice(json)
            .map_err(|error| ApiError::bad_request(format_args!("invalid JSON body: {error}")))
    }

    async fn read_with_budget<'a>(
        &self,
        request: Request<Body>,
        max_bytes: usize,
        budget: &'a Semaphore,
    ) -> Result<Upload<'a>, ApiError> {
        let encoding = request.headers().get(header::CONTENT_ENCODING);
        if encoding.is_some_and(|encoding| encoding != "identity") {
            return Err(ApiError::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "unsupported Content-Encoding; expected none or identity",
            ));
        }
        if request.body().size_hint().lower() > max_bytes as u64 {
            return Err(create_size_error(max_bytes));
        }

        let mut chunks = request.into_body().into_data_stream();
        let started_at = Instant::now();
        let mut body = Vec::new();
        let mut upload = Upload { bytes: Bytes::new(), budget, reservation: None };
        loop {
            let timeout = self.compute_chunk_timeout(body.len(), started_at.elapsed());
            // Start a timer only if no chunk is ready.
            let chunk = match chunks.next().now_or_never() {
                Some(chunk) => chunk,
                None => tokio::time::timeout(timeout, chunks.next()).await.map_err(|_| {
                    ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body was sent too slowly")
                })?,
            };
            let Some(chunk) = chunk else {
                upload.bytes = body.into();
                return Ok(upload);
            };

            let chunk = chunk.map_err(|error| {
                ApiError::bad_request(format_args!("the body is truncated: {error}"))
            })?;
            if body.len() + chunk.len() > max_bytes {
                return Err(create_size_error(max_bytes));
            }
            upload.reserve_memory(chunk.len())?;
            body.extend_from_slice(&chunk);
        }
    }

    /// Returns how long to wait for the next chunk: until the deadline of the upload, but at most
    /// `client_timeout`.
    fn compute_chunk_timeout(&self, received_bytes: usize, elapsed: Duration) -> Duration {
        let extension = Duration::from_secs(received_bytes as u64) / MIN_BYTES_PER_SECOND;
        (self.client_timeout + extension).saturating_sub(elapsed).min(self.client_timeout)
    }
}

fn create_size_error(max_bytes: usize) -> ApiError {
    ApiError::too_large(format_args!(
        "the body is larger than the limit of {} MiB",
        max_bytes >> 20
    ))
}
