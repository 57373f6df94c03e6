//! Tests of `lina agent` through its HTTP API, and their HTTP client.

mod access_control;
mod capacity;
mod clients;
mod dashboard;
mod data_directory;
mod leases;
mod send;
mod status;
mod validation;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::*;

const TOKEN: &str = "0123456789abcdef";

struct Response {
    status: u16,
    /// The status line and the headers, in lowercase.
    head: String,
    body: String,
}

impl Response {
    /// Asserts the status code. Returns the body as JSON, or null if the body is not JSON.
    #[track_caller]
    fn assert_status(self, expected_status: u16) -> Value {
        assert_eq!(self.status, expected_status, "body: {}", self.body);
        serde_json::from_str(&self.body).unwrap_or_default()
    }

    /// Like [`Self::assert_status`], but also asserts that the body contains `body_fragment`.
    #[track_caller]
    fn assert_response(self, expected_status: u16, body_fragment: &str) -> Value {
        assert!(
            self.body.contains(body_fragment),
            "expected {body_fragment:?} in response with status {}: {}",
            self.status,
            self.body
        );
        self.assert_status(expected_status)
    }
}

fn connect(address: &str) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(lina_testbed::WAIT_TIMEOUT)).unwrap();
    stream
}

fn read_response(stream: &TcpStream) -> Response {
    let mut reader = BufReader::new(stream);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        let byte_count = reader.read_line(&mut head).unwrap();
        assert!(byte_count > 0, "connection closed before the end of the response head: {head}");
    }
    head = head.to_lowercase();

    let content_length =
        head.lines().find_map(|line| line.strip_prefix("content-length:")?.trim().parse().ok());
    let body = std::io::read_to_string(reader.take(content_length.unwrap_or(0))).unwrap();
    let status = head["HTTP/1.1 ".len()..][..3].parse().unwrap();
    Response { status, head, body }
}

/// Sends one request on a new connection. Adds a `Host` header unless `headers` contains one.
fn send_request(address: &str, method_and_path: &str, headers: &[&str], body: &[u8]) -> Response {
    let mut head = format!("{method_and_path} HTTP/1.1\r\n");
    if !headers.iter().any(|header| header.starts_with("Host:")) {
        head += &format!("Host: {address}\r\n");
    }
    for header in headers {
        head += &format!("{header}\r\n");
    }
    head += &format!("Content-Length: {}\r\n\r\n", body.len());

    let mut stream = connect(address);
    stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
    read_response(&stream)
}

/// A `lina agent` process and the address that it listens on.
struct Agent {
    process: ChildProcess,
    address: String,
}

impl Agent {
    /// Starts an agent on a free loopback port.
    fn start(cli: &CliFixture) -> Self {
        Self::start_with_arguments(cli, "agent --listen 127.0.0.1:0")
    }

    /// Starts an agent, and waits until it logs its address.
    fn start_with_arguments(cli: &CliFixture, arguments: &str) -> Self {
        let mut process = ChildProcess::spawn(cli.create_command(arguments).stderr(Stdio::piped()));
        let stderr = process.child.stderr.take().unwrap();
        let mut log_lines = BufReader::new(stderr).lines().map(Result::unwrap);
        let address_line = log_lines
            .find(|line| line.contains("listening on"))
            .expect("the agent exited before it logged its address");

        // Drain stderr, so that the agent does not block on a full pipe.
        std::thread::spawn(|| log_lines.count());
        Self { process, address: address_line.rsplit('/').next().unwrap().into() }
    }

    fn request(&self, method_and_path: &str, headers: &[&str], body: impl AsRef<[u8]>) -> Response {
        send_request(&self.address, method_and_path, headers, body.as_ref())
    }

    fn get(&self, path: &str) -> Response {
        self.request(&format!("GET {path}"), &[], "")
    }

    fn post(&self, path: &str, body: Value) -> Response {
        self.request(&format!("POST {path}"), &[], body.to_string())
    }

    fn send_message(&self, queue: &str, headers: &[&str], body: impl AsRef<[u8]>) -> Response {
        self.request(&format!("POST /v1/queues/{queue}/messages"), headers, body)
    }

    fn send_jsonl(&self, queue: &str, lines: &str) -> Response {
        self.send_message(queue, &["Content-Type: application/x-ndjson"], lines)
    }

    #[track_caller]
    fn receive_deliveries(&self, queue: &str, query: &str) -> Vec<Value> {
        let response = self.request(&format!("POST /v1/queues/{queue}/receive?{query}"), &[], "");
        response.assert_status(200)["deliveries"].as_array().unwrap().clone()
    }

    #[track_caller]
    fn receive_delivery(&self, queue: &str) -> Value {
        self.receive_deliveries(queue, "wait=2m").remove(0)
    }

    fn ack_delivery(&self, delivery: &Value) -> Response {
        self.post("/v1/leases/ack", json!({ "leases": [delivery["lease"]] }))
    }
}
