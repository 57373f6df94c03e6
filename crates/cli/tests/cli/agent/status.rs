//! The status and metrics endpoints.

use lina_testbed::wait_until;

use super::*;

#[test]
fn status_lists_other_spools_when_one_is_unreadable() {
    let cli = CliFixture::with_unreachable_broker();
    cli.run("send newer 1 --wait 0s").assert_success();
    let label_path = list_files_recursively(cli.directory.path())
        .into_iter()
        .find(|path| path.ends_with("label"));
    std::fs::write(label_path.unwrap(), "lina-spool 99\n{}").unwrap();
    cli.run("send q 1 --wait 0s").assert_success();

    let agent = Agent::start(&cli);
    let spools = agent.get("/v1/status").assert_response(200, "newer")["spools"].take();
    assert!(spools[0]["last_error"].is_string() && spools[1]["waiting"] == 1, "{spools}");
    agent.get("/metrics").assert_response(200, "lina_spool_waiting{queue=\"q\"");

    let stdout = cli.run("status").assert_exit(1, "newer").into_stdout_text();
    assert_eq!(stdout.lines().filter(|line| line.starts_with("q ")).count(), 2);
}

#[test]
fn status_reports_forwarding_error_without_password() {
    let cli = CliFixture::with_unreachable_broker();
    cli.run("send q left --wait 0s").assert_success();
    let agent = Agent::start(&cli);
    wait_until("the status has the error", || agent.get("/v1/status").body.contains("refused"));

    let status = agent.get("/v1/status").body;
    let rings = agent.get("/v1/rings").body;
    let metrics = agent.get("/metrics").body;
    assert_contains(&rings, "refused");
    for body in [&status, &rings, &metrics] {
        assert_not_contains(body, "hunter2");
    }
    assert!(
        metrics.lines().any(|line| line.starts_with("lina_spool_waiting{") && line.ends_with(" 1"))
    );

    wait_until("the agent's forwarder has failed", || {
        agent.get("/metrics").body.contains("activity=\"forwarding\",reason=\"unreachable\"} 1")
    });
    agent.get("/healthz").assert_response(200, "ok");
}

#[test]
fn status_reports_paused_consumer_and_blocked_key() {
    let cli = CliFixture::with_config("[queues.'*']\nblock_key_on_failure = true");
    let agent = Agent::start(&cli);
    for (kind, expected_status) in
        [("unavailable", "pauses: no database"), ("permanent", "blocks its key")]
    {
        agent.send_message(kind, &[], "x").assert_status(202);
        let delivery = agent.receive_delivery(kind);
        let fail_request =
            json!({"leases": [delivery["lease"]], "kind": kind, "reason": "no database"});
        agent.post("/v1/leases/fail", fail_request).assert_status(204);
        agent.get("/v1/status").assert_response(200, expected_status);

        agent.ack_delivery(&agent.receive_delivery(kind)).assert_status(204);
        assert!(!agent.get("/v1/status").body.contains(expected_status));
    }
}
