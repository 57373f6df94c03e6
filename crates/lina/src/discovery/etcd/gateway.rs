//! Sends authenticated HTTP requests to the JSON gateway of one etcd member.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper_util::rt::TokioIo;
use lina_brokers::net::socket::{connect_tcp, create_protocol_mismatch_error, secure_and_split};
use lina_brokers::net::url::BrokerUrl;
use lina_core::{Error, ErrorKind, Result};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

const DEFAULT_REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// etcd limits a value to 1.5 MiB. A prefix contains a few large values and many small ones.
const MAX_RESPONSE_BYTES: usize = 32 << 20;

// gRPC status codes.
const INVALID_ARGUMENT: u64 = 3;
const NOT_FOUND: u64 = 5;
const PERMISSION_DENIED: u64 = 7;
const UNAUTHENTICATED: u64 = 16;

pub(super) struct Gateway {
    pub(super) address: Arc<BrokerUrl>,
    pub(super) request_timeout: Duration,
    idle_connection: Option<Connection>,
    auth_token: Option<String>,
}

struct Connection {
    sender: SendRequest<Full<Bytes>>,
    _driver: AbortOnDropHandle<hyper::Result<()>>,
}

impl Gateway {
    pub(super) fn new(address: Arc<BrokerUrl>) -> Self {
        Self {
            address,
            request_timeout: DEFAULT_REQUEST_TIMEOUT,
            idle_connection: None,
            auth_token: None,
        }
    }

    /// Returns the response, or `Value::Null` if `request` refers to a lease that does not exist.
    pub(super) async fn send_request(&mut self, path: &str, request: &Value) -> Result<Value> {
        let had_token = self.auth_token.is_some();
        match self.send_authenticated(path, request).await {
            // A token expires, and becomes invalid when any user is modified.
            Err(error) if had_token && error.kind() == ErrorKind::Refused => {
                self.auth_token = None;
                self.send_authenticated(path, request).await
            }
            result => result,
        }
    }

    /// Requests a token first, if the URL has credentials and there is no token yet.
    async fn send_authenticated(&mut self, path: &str, request: &Value) -> Result<Value> {
        if self.auth_token.is_none()
            && let Some((name, password)) = self.address.user_and_password()
        {
            let credentials = json!({ "name": name, "password": password });
            let response = self.post_json("auth/authenticate", &credentials).await?;
            self.auth_token = response["token"].as_str().map(String::from);
        }
        self.post_json(path, request).await
    }

    async fn post_json(&mut self, path: &str, request: &Value) -> Result<Value> {
        let timeout = self.request_timeout;
        let Ok(result) = tokio::time::timeout(timeout, self.post_http(path, request)).await else {
            let cause = format_args!("no response within {timeout:?}");
            return Err(self.address.create_error(ErrorKind::Unreachable, cause));
        };
        parse_response(&result?, &self.address)
    }

    /// Returns the response body.
    ///
    /// The connection becomes idle again only after a complete response. Cancelling this method
    /// therefore closes the connection, and cannot affect the next request.
    async fn post_http(&mut self, path: &str, body: &Value) -> Result<Bytes> {
        let address = &self.address;
        // An error on a new connection may mean that the server is not etcd.
        let error_suffix =
            if self.idle_connection.is_some() { "" } else { " (before any response from etcd)" };
        let convert_error = |error: hyper::Error| {
            if error.is_parse() {
                create_protocol_mismatch_error(address, "etcd")
            } else {
                address.create_error(ErrorKind::Unreachable, format_args!("{error}{error_suffix}"))
            }
        };

        let idle_connection = self.idle_connection.take().filter(|idle| !idle.sender.is_closed());
        let mut connection = match idle_connection {
            Some(connection) => connection,
            None => {
                let (reader, writer) =
                    secure_and_split(connect_tcp(address).await?, address).await?;
                let stream = TokioIo::new(tokio::io::join(reader, writer));
                let (sender, driver) = http1::handshake(stream).await.map_err(convert_error)?;
                Connection { sender, _driver: AbortOnDropHandle::new(tokio::spawn(driver)) }
            }
        };

        let request = self.build_http_request(path, body)?;
        connection.sender.ready().await.map_err(convert_error)?;
        let response = connection.sender.send_request(request).await.map_err(convert_error)?;
        let is_json =
            response.headers().get(CONTENT_TYPE).is_some_and(|value| value == "application/json");
        if response.status().is_server_error() && !is_json {
            return Err(address.create_error(ErrorKind::Unreachable, response.status()));
        }

        let response_body = Limited::new(response.into_body(), MAX_RESPONSE_BYTES)
            .collect()
            .await
            .map_err(|error| address.create_error(ErrorKind::Unreachable, error))?;
        self.idle_connection = Some(connection);
        Ok(response_body.to_bytes())
    }

    fn build_http_request(&self, path: &str, body: &Value) -> Result<hyper::Request<Full<Bytes>>> {
        let host = self.address.normalized.split_once("://").map_or("", |(_, host)| host);
        let mut builder = hyper::Request::post(format!("/v3/{path}")).header(HOST, host);
        if let Some(token) = &self.auth_token {
            builder = builder.header(AUTHORIZATION, token);
        }
        builder.body(Full::from(body.to_string())).map_err(Error::invalid)
    }
}

/// Returns the result in `body`, or converts the etcd error in it.
fn parse_response(body: &[u8], address: &BrokerUrl) -> Result<Value> {
    let response: Value = serde_json::from_slice(body)
        .map_err(|_| create_protocol_mismatch_error(address, "etcd"))?;

    // A streaming call wraps its response in the field `error` or `result`.
    let error = if response["error"].is_object() { &response["error"] } else { &response };
    let Some(message) = error["message"].as_str().or(error["error"].as_str()) else {
        let result = response.get("result").unwrap_or(&response);
        // Every successful response from etcd has a header.
        if result.get("header").is_none() {
            return Err(create_protocol_mismatch_error(address, "etcd"));
        }
        return Ok(result.clone());
    };

    // The status code does not identify every error, so etcd's message is checked too.
    let kind = match error["code"].as_u64().or(error["grpc_code"].as_u64()) {
        Some(NOT_FOUND) if message.contains("lease") => return Ok(Value::Null),
        Some(INVALID_ARGUMENT | PERMISSION_DENIED | UNAUTHENTICATED) => ErrorKind::Refused,
        _ if message.contains("auth") || message.contains("user name") => ErrorKind::Refused,
        _ => ErrorKind::Unreachable,
    };
    Err(address.create_error(kind, message))
}
