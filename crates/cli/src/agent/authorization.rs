//! Authorizes each request before it is routed.
//!
//! If the agent has a token, a client must send it. Otherwise a TCP client must run as root or as
//! the agent's user. Cross-origin browser requests are rejected in both cases.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use subtle::ConstantTimeEq;
use tower_service::Service;

use super::admission::Admission;
use super::listener::SocketKind;
use super::{Agent, ApiError, dashboard, peer};

/// The result of checking which user owns the client's socket.
#[derive(Clone, Copy, PartialEq)]
enum PeerCheck {
    /// The token or the permissions of the Unix socket control access instead.
    NotRequired,
    Passed,
    Failed,
}

pub struct Authorizer {
    token: Option<String>,
    socket_kind: SocketKind,
}

impl Authorizer {
    pub fn new(token: Option<String>, socket_kind: SocketKind) -> Self {
        Self { token, socket_kind }
    }

    fn authorize_request(
        &self,
        request: &Request<Incoming>,
        peer_check: PeerCheck,
    ) -> Result<(), ApiError> {
        // This prevents DNS rebinding. With a token it is unnecessary: the page lacks the token.
        let host = get_header(request, "host").unwrap_or_default();
        if self.socket_kind == SocketKind::Tcp && self.token.is_none() && !is_loopback_host(host) {
            return Err(ApiError::forbidden(
                "without a token, Host must be localhost or a loopback address",
            ));
        }

        // These paths expose no data.
        let path = request.uri().path();
        if path == "/healthz" || dashboard::is_asset_path(path) {
            return Ok(());
        }

        if peer_check == PeerCheck::Failed {
            return Err(ApiError::forbidden(
                "without a token, the client must be verified to run as root or as the agent's user: set LINA_AGENT_TOKEN, or listen on unix:PATH",
            ));
        }
        if is_cross_origin(request, host) {
            return Err(ApiError::forbidden("cross-origin requests are not allowed"));
        }

        let client_token = get_bearer_token(request).unwrap_or_default();
        if let Some(token) = &self.token
            && !bool::from(token.as_bytes().ct_eq(client_token.as_bytes()))
        {
            return Err(ApiError::new(
                StatusCode::UNAUTHORIZED,
                "missing or invalid token; expected Authorization: Bearer TOKEN",
            ));
        }
        Ok(())
    }
}

/// Returns an empty string for a value that is not visible ASCII, so it still counts as present.
fn get_header<'a>(request: &'a Request<Incoming>, name: &str) -> Option<&'a str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

fn get_bearer_token(request: &Request<Incoming>) -> Option<&str> {
    let (scheme, token) = get_header(request, "authorization")?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token)
}

fn is_cross_origin(request: &Request<Incoming>, host: &str) -> bool {
    let matches_host = |origin: &str| {
        origin.split_once("://").is_some_and(|(_, authority)| authority.eq_ignore_ascii_case(host))
    };
    // Sec-Fetch-Site is also checked, because browsers omit Origin from some GET requests.
    get_header(request, "origin").is_some_and(|origin| !matches_host(origin))
        || !matches!(get_header(request, "sec-fetch-site"), None | Some("same-origin" | "none"))
}

fn is_loopback_host(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    })
}

/// Wraps the router with authorization and admission control. It is not a router layer, because a
/// layer would add several allocations to each request.
#[derive(Clone)]
pub struct AuthorizedRouter {
    agent: Arc<Agent>,
    router: Router,
    peer_check: PeerCheck,
}

impl AuthorizedRouter {
    pub(super) fn new(agent: Arc<Agent>, router: Router) -> Self {
        Self { agent, router, peer_check: PeerCheck::NotRequired }
    }

    /// Returns the router for the connection `stream`. Without a token, checks the peer's user.
    pub fn with_tcp_peer(self, stream: &tokio::net::TcpStream) -> Self {
        let peer_check = if self.agent.authorizer.token.is_some() {
            PeerCheck::NotRequired
        } else if peer::is_trusted(stream) {
            PeerCheck::Passed
        } else {
            PeerCheck::Failed
        };
        Self { peer_check, ..self }
    }

    pub fn handle_request(
        &self,
        request: Request<Incoming>,
        admission: &Arc<Admission>,
    ) -> impl Future<Output = Result<Response, Infallible>> + use<> {
        let admission = admission.needs_permit(request.uri().path()).then(|| admission.clone());
        let authorized_call = self
            .agent
            .authorizer
            .authorize_request(&request, self.peer_check)
            .map(|()| self.router.clone().call(request));

        async {
            let mut response = match authorized_call {
                Ok(response_future) => {
                    let rejection = match admission {
                        Some(admission) => admission.acquire_permit().await,
                        None => None,
                    };
                    match rejection {
                        Some(response) => response,
                        None => response_future.await?,
                    }
                }
                Err(error) => error.into_response(),
            };

            let headers = response.headers_mut();
            headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
            headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
            Ok(response)
        }
    }
}
