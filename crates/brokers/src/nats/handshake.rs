//! Opens a socket: reads the server's `INFO`, starts TLS if configured, and sends `CONNECT`.

use std::sync::Arc;
use std::time::Duration;

use lina_core::{ErrorKind, Result};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::frames;
use crate::net::socket::{
    Protocol, Socket, connect_tcp, convert_io_error, create_protocol_mismatch_error,
};
use crate::net::url::BrokerUrl;

const PROTOCOL: Protocol = Protocol { name: "NATS", heartbeat_frame: frames::PING };
/// A NATS server sends the first frame. Most other servers wait for the client, so this timeout
/// detects a wrong port or scheme.
const INFO_TIMEOUT: Duration = Duration::from_secs(5);
const INFO_PREFIX: &[u8] = b"INFO ";
const MAX_INFO_BYTES: usize = 64 << 10;
const DEFAULT_MAX_PAYLOAD: u64 = 1 << 20;

/// The fields of the server's `INFO` frame that the adapter uses.
pub(super) struct ServerInfo {
    pub(super) max_payload: usize,
    pub(super) is_clustered: bool,
    /// The major and minor version.
    pub(super) version: (u32, u32),
}

/// Returns after `CONNECT` is queued. Rejected credentials cause an error on a later read.
pub(super) async fn open_socket(address: &Arc<BrokerUrl>) -> Result<(Socket, ServerInfo)> {
    let mut stream = connect_tcp(address).await?;
    let Ok(result) = tokio::time::timeout(INFO_TIMEOUT, read_info(&mut stream, address)).await
    else {
        let cause = format_args!(
            "the NATS handshake did not start within {INFO_TIMEOUT:?}; check the port and the \
             scheme"
        );
        return Err(address.create_error(ErrorKind::Unreachable, cause));
    };
    let info = result?;
    check_tls_support(address, &info)?;

    let mut socket = Socket::from_stream(stream, address, &PROTOCOL).await?;
    socket.is_handshake_complete = true;
    socket.write_queue.enqueue_unbounded(encode_connect(address));
    socket.start_heartbeats();

    let server_info = ServerInfo {
        max_payload: info["max_payload"].as_u64().unwrap_or(DEFAULT_MAX_PAYLOAD) as usize,
        is_clustered: info["cluster"].is_string(),
        version: parse_version(&info).unwrap_or_default(),
    };
    Ok((socket, server_info))
}

/// Reads the `INFO` frame, which the server sends before the TLS handshake.
async fn read_info(stream: &mut TcpStream, address: &BrokerUrl) -> Result<Value> {
    let mut line = Vec::with_capacity(1024);
    while !line.contains(&b'\n') {
        let read_bytes =
            stream.read_buf(&mut line).await.map_err(|error| convert_io_error(address, error))?;
        if read_bytes == 0 {
            let cause = "the connection was closed before the NATS handshake completed";
            return Err(address.create_error(ErrorKind::Unreachable, cause));
        }
        let matches_prefix = line.starts_with(INFO_PREFIX) || INFO_PREFIX.starts_with(&line);
        if !matches_prefix || line.len() > MAX_INFO_BYTES {
            return Err(create_protocol_mismatch_error(address, PROTOCOL.name));
        }
    }

    let json = line[INFO_PREFIX.len()..].split(|byte| *byte == b'\n').next().unwrap_or_default();
    serde_json::from_slice(json).map_err(|_| create_protocol_mismatch_error(address, PROTOCOL.name))
}

fn check_tls_support(address: &BrokerUrl, info: &Value) -> Result<()> {
    let requires_tls = info["tls_required"] == true;
    let supports_tls = requires_tls || info["tls_available"] == true;
    let cause = match address.tls {
        None if requires_tls => "the server requires TLS: use tls://",
        Some(_) if !supports_tls => "the URL has the scheme tls://, but the server offers no TLS",
        _ => return Ok(()),
    };
    Err(address.create_error(ErrorKind::Refused, cause))
}

fn encode_connect(address: &BrokerUrl) -> String {
    // With `echo` off, a request to a subject that only this connection subscribes to gets the
    // status "no responders".
    let mut options = json!({
        "name": "lina", "lang": "rust", "version": env!("CARGO_PKG_VERSION"), "protocol": 1,
        "verbose": false, "echo": false, "headers": true, "no_responders": true,
    });
    match &address.credentials {
        Some((user, Some(password))) => {
            options["user"] = json!(user);
            options["pass"] = json!(password);
        }
        Some((token, None)) => options["auth_token"] = json!(token),
        None => {}
    }
    format!("CONNECT {options}\r\n")
}

fn parse_version(info: &Value) -> Option<(u32, u32)> {
    let mut parts = info["version"].as_str()?.split('.');
    Some((parts.next()?.parse().ok()?, parts.next()?.parse().ok()?))
}
