//! Access control by origin, token, socket permissions and peer user.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use lina_testbed::wait_until;
use rustix::process::Signal;

use super::*;

#[test]
fn cross_origin_requests_are_rejected() {
    let cli = CliFixture::new();
    let agent = Agent::start(&cli);
    for header in [
        "Origin: https://shop.example",
        "Origin: null",
        "Origin: http://127.0.0.1:1",
        "Host: shop.example",
        "Host: 127.0.0.1.shop.example",
        "Sec-Fetch-Site: same-site",
    ] {
        agent.send_message("q", &[header], "x").assert_status(403);
        agent.request("GET /v1/status", &[header], "").assert_status(403);
    }
    agent.get("/v1/status").assert_response(200, "\"spools\":[]");

    agent
        .send_message("q", &[&format!("Origin: http://{}", agent.address)], "x")
        .assert_status(202);
    agent.send_message("q", &["Host: [::1]:80"], "x").assert_status(202);
    assert!(agent.get("/").head.contains("frame-ancestors 'none'"));
}

#[test]
fn token_is_required_off_loopback_and_protects_all_data() {
    let cli = CliFixture::new();
    cli.run("agent --listen 0.0.0.0:0").assert_exit(1, "requires a token");
    cli.write_file("lina.toml", "[agent]\ntoken = { file = 'token' }");
    cli.write_file("token", "short");
    cli.run("agent").assert_exit(1, "at least 16");

    cli.write_file("token", format!("\u{feff}{TOKEN}\r\n"));
    let agent = Agent::start(&cli);
    let valid_header = format!("Authorization: Bearer {TOKEN}");
    let invalid_header = "Authorization: Bearer 0123456789abcdeX";
    for path in ["/v1/status", "/metrics", "/openapi.json"] {
        let method_and_path = format!("GET {path}");
        agent.get(path).assert_response(401, "token");
        agent.request(&method_and_path, &[invalid_header], "").assert_response(401, "token");
        agent.request(&method_and_path, &[&valid_header, "Host: lina"], "").assert_status(200);
    }
    agent.get("/healthz").assert_response(200, "ok");
}

#[test]
fn unix_socket_has_mode_660_and_is_replaced_only_when_stale() {
    let cli = CliFixture::new();
    let start_agent = || Agent::start_with_arguments(&cli, "agent --listen unix:agent.sock");
    drop(start_agent());
    let _agent = start_agent();
    cli.run("agent --listen unix:agent.sock").assert_exit(1, "in use");
    assert_eq!(cli.path("agent.sock").metadata().unwrap().permissions().mode() & 0o777, 0o660);

    let mut stream = UnixStream::connect(cli.path("agent.sock")).unwrap();
    stream.write_all(b"GET /v1/status HTTP/1.0\r\n\r\n").unwrap();
    assert_contains(&std::io::read_to_string(stream).unwrap(), "spools");
}

/// Returns true if all threads of process `pid` are stopped.
fn are_all_threads_stopped(pid: u32) -> bool {
    let mut threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    threads.all(|thread| {
        std::fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| stat.contains(") T "))
    })
}

/// Returns true if `/proc/net/tcp` lists the socket with inode 0, so no process has it open.
fn is_socket_orphaned(local_port: u16, remote_port: u16) -> bool {
    let socket_table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    socket_table.lines().any(|row| {
        let columns: Vec<_> = row.split_whitespace().collect();
        let [_, local_address, remote_address, _, _, _, _, _, _, inode, ..] = columns[..] else {
            return false;
        };
        local_address.ends_with(&format!(":{local_port:04X}"))
            && remote_address.ends_with(&format!(":{remote_port:04X}"))
            && inode == "0"
    })
}

#[test]
fn client_with_unknown_user_is_rejected_without_token() {
    let cli = CliFixture::new();
    let agent = Agent::start(&cli);

    // A closed socket has no user. Stop the agent, so that it checks the socket after the close.
    agent.process.send_signal(Signal::STOP);
    wait_until("the agent is stopped", || are_all_threads_stopped(agent.process.pid()));
    let request = b"POST /v1/queues/q/messages HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\nuntrusted";
    let mut stream = connect(&agent.address);
    let client_port = stream.local_addr().unwrap().port();
    let agent_port = stream.peer_addr().unwrap().port();
    stream.write_all(request).unwrap();
    drop(stream);
    // A child that another test has just forked keeps the socket open until its `exec`.
    wait_until("the socket is closed", || is_socket_orphaned(client_port, agent_port));
    agent.process.send_signal(Signal::CONT);

    agent.send_message("q", &[], "trusted").assert_status(202);
    assert_eq!(agent.receive_delivery("q")["message"]["body"], "trusted");
    assert!(agent.receive_deliveries("q", "wait=300ms").is_empty());
}
