//! The agent's limits on memory, connections and open queues.

use lina_testbed::wait_until;

use super::*;

/// Opens a connection, and sends only the head of a request.
fn start_request(agent: &Agent, method_and_path: &str, content_length: usize) -> TcpStream {
    let mut stream = connect(&agent.address);
    let head = format!(
        "{method_and_path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {content_length}\r\n\r\n"
    );
    stream.write_all(head.as_bytes()).unwrap();
    stream
}

/// Returns true if a 503 response has arrived on `stream`. Does not block.
fn is_rejected(stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    let mut status_line = [0; "HTTP/1.1 503".len()];
    stream.peek(&mut status_line).is_ok() && status_line.ends_with(b"503")
}

#[test]
fn ack_succeeds_while_stalled_uploads_hold_all_memory() {
    const BODY_BYTES: usize = 64 << 20;
    let cli = CliFixture::with_config("[agent]\nclient_timeout = '10m'");
    let agent = Agent::start(&cli);
    agent.send_message("q", &[], "x").assert_status(202);
    let delivery = &agent.receive_deliveries("q", "wait=2m&lease=10m")[0];

    let truncated_body = vec![0; BODY_BYTES - 1];
    let start_stalled_upload = || {
        let mut stream = start_request(&agent, "POST /v1/queues/q/messages", BODY_BYTES);
        stream.write_all(&truncated_body).unwrap();
        stream
    };
    let mut uploads = [(); 4].map(|()| start_stalled_upload());
    wait_until("the memory limit is reached", || {
        // If a probe reserves the last free bytes, the agent rejects an upload. Restart that upload.
        for upload in uploads.iter_mut().filter(|upload| is_rejected(upload)) {
            *upload = start_stalled_upload();
        }
        agent.send_message("q", &[], "probe").status == 503
    });

    agent.ack_delivery(delivery).assert_status(204);
    agent.get("/healthz").assert_response(200, "ok");
}

#[test]
fn ack_and_health_succeed_while_long_polls_hold_all_connections() {
    let cli = CliFixture::with_config("[agent]\nmax_connections = 4");
    let agent = Agent::start(&cli);
    agent.send_message("q", &[], "x").assert_status(202);
    let delivery = &agent.receive_deliveries("q", "wait=2m&lease=10m")[0];

    // 300 exceeds the total of the active and the queued connections that the agent allows.
    let polls: Vec<_> =
        (0..300).map(|_| start_request(&agent, "POST /v1/queues/q/receive?wait=5m", 0)).collect();
    wait_until("further requests are rejected", || polls.iter().any(is_rejected));
    agent.get("/healthz").assert_response(200, "ok");
    agent.ack_delivery(delivery).assert_status(204);

    drop(polls);
    wait_until("requests are served again", || agent.get("/v1/status").status == 200);
}

#[test]
fn request_headers_count_towards_memory_limit_for_each_line() {
    let cli = CliFixture::new();
    let agent = Agent::start(&cli);
    let header = format!("Lina-Header-Note: {}", "x".repeat(60_000));
    let lines = "{\"body\":\"\"}\n".repeat(5000);
    agent
        .send_message("q", &["Content-Type: application/x-ndjson", &header], lines)
        .assert_response(413, "memory");
}

#[test]
fn idle_queues_are_closed_at_queue_limit() {
    let cli = CliFixture::with_config("broker = 'memory:'\ndurability = 'broker'");
    let agent = Agent::start(&cli);
    for index in 0..2000 {
        agent.send_message(&format!("q{index}"), &[], "x").assert_status(202);
    }
    wait_until("one more queue can be opened", || {
        agent.send_message("extra", &[], "x").status == 202
    });
    agent.send_message("q0", &[], "y").assert_status(202);
    assert_eq!(agent.get("/v1/queues/q0/status").assert_status(200)["ready"], 2);
}

#[test]
fn slow_clients_are_disconnected() {
    let cli = CliFixture::with_config("[agent]\nmax_connections = 2\nclient_timeout = '2s'");
    let agent = Agent::start(&cli);
    let mut idle_client = connect(&agent.address);
    let mut stalled_client = connect(&agent.address);
    stalled_client.write_all(b"POST /v1/queues/q/messages HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\nhalf").unwrap();

    agent.get("/v1/status").assert_response(200, "\"spools\":[]");
    read_response(&stalled_client).assert_response(408, "slowly");
    assert_eq!(idle_client.read(&mut [0]).unwrap(), 0);
}
