//! Limits the connections that send or receive, and reserves capacity for acks and health checks.
//!
//! A connection acquires one of `max_connections` permits at its first request, and holds it until
//! it closes. Lease and health requests need no permit, so that long polls cannot starve them.

use std::sync::{Arc, OnceLock};

use axum::http::{HeaderValue, header};
use axum::response::{IntoResponse, Response};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::ApiError;

/// The minimum capacity of each of two groups beyond `max_connections`: connections that wait for a
/// permit, and connections that need none.
const MIN_EXTRA_CONNECTIONS: usize = 256;

pub struct ConnectionLimits {
    active: Arc<Semaphore>,
    waiting: Semaphore,
    /// The maximum total number of open connections.
    pub max_open_count: usize,
}

impl ConnectionLimits {
    pub fn new(max_connections: usize) -> Self {
        let extra_count = max_connections.max(MIN_EXTRA_CONNECTIONS);
        Self {
            active: Arc::new(Semaphore::new(max_connections)),
            waiting: Semaphore::new(extra_count),
            max_open_count: max_connections + 2 * extra_count,
        }
    }
}

/// Holds one connection's permit, once it is acquired.
pub struct Admission {
    limits: Arc<ConnectionLimits>,
    permit: OnceLock<OwnedSemaphorePermit>,
}

impl Admission {
    pub fn new(limits: Arc<ConnectionLimits>) -> Self {
        Self { limits, permit: OnceLock::new() }
    }

    /// Returns true if a request for `path` must call [`Self::acquire_permit`] first.
    pub fn needs_permit(&self, path: &str) -> bool {
        self.permit.get().is_none() && path != "/healthz" && !path.starts_with("/v1/leases/")
    }

    /// Waits for a permit. Returns a 503 response instead if too many connections are waiting.
    pub async fn acquire_permit(&self) -> Option<Response> {
        let permit = match self.limits.waiting.try_acquire() {
            Ok(_waiting_permit) => self.limits.active.clone().acquire_owned().await.ok(),
            Err(_) => None,
        };
        if let Some(permit) = permit {
            let _ = self.permit.set(permit);
            return None;
        }
        let error = ApiError::unavailable("too many connections; see max_connections");
        let mut response = error.into_response();
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        Some(response)
    }
}
