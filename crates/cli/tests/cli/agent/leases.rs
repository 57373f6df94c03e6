//! Receiving messages through the agent: leases, acks, failures and shutdown.

use lina_testbed::wait_until;
use rustix::process::Signal;

use super::*;

#[test]
fn message_keeps_fields_and_is_removed_by_ack() {
    let cli = CliFixture::new();
    let agent = Agent::start(&cli);
    let traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let headers = [
        "Lina-Id: é-1",
        "Lina-Key: k",
        "Lina-Header-Till: 3",
        "Content-Type: image/png",
        &format!("traceparent: {traceparent}"),
    ];
    assert_eq!(
        agent.send_message("q", &headers, b"\xff\0").assert_status(202),
        json!({"ids": ["é-1"]})
    );

    let delivery = agent.receive_delivery("q");
    let expected = json!({"id": "é-1", "key": "k", "headers": {"till": "3", "traceparent": traceparent}, "body_base64": "/wA=", "content_type": "image/png"});
    assert_eq!(delivery["message"], expected);

    agent.ack_delivery(&delivery).assert_status(204);
    agent.ack_delivery(&delivery).assert_response(404, delivery["lease"].as_str().unwrap());
    wait_until("the ack has reached the broker", || cli.get_broker_field("q", "held") == 0);
    assert_eq!(cli.get_broker_field("q", "ready"), 0);
}

#[test]
fn key_has_one_lease_at_a_time_through_retry_dead_letter_and_replay() {
    let cli = CliFixture::with_config("[queues.q]\nattempts = 2\nbackoff = '1ms'");
    let agent = Agent::start(&cli);
    let lines = [("a1", "a"), ("a2", "a"), ("b1", "b")]
        .map(|(id, key)| json!({"id": id, "key": key, "body": id}).to_string());
    agent.send_jsonl("q", &lines.join("\n")).assert_status(202);

    let first_attempt = agent.receive_delivery("q");
    let other_key_delivery = agent.receive_delivery("q");
    assert_eq!(
        [&first_attempt["message"]["id"], &other_key_delivery["message"]["id"]],
        ["a1", "b1"]
    );
    agent.ack_delivery(&other_key_delivery).assert_status(204);
    assert!(agent.receive_deliveries("q", "max=10&wait=200ms").is_empty());

    agent
        .post("/v1/leases/extend", json!({"leases": [first_attempt["lease"]], "lease": "1ms"}))
        .assert_status(204);
    let second_attempt = agent.receive_delivery("q");
    assert_eq!(second_attempt["message"]["id"], "a1");
    assert_eq!(second_attempt["attempt"], 2);
    agent.ack_delivery(&first_attempt).assert_response(404, "have expired");
    agent
        .post("/v1/leases/fail", json!({"leases": [second_attempt["lease"]], "reason": "no stock"}))
        .assert_status(204);
    let next_delivery = agent.receive_delivery("q");
    assert_eq!(next_delivery["message"]["id"], "a2");
    agent.ack_delivery(&next_delivery).assert_status(204);

    agent.get("/v1/queues/q/dead").assert_response(200, "no stock");
    agent.get("/v1/queues/q/status").assert_response(200, "\"dead\":1");
    agent.get("/metrics").assert_response(200, "lina_dead_letters_total{queue=\"q\"} 1");
    agent.post("/v1/queues/q/dead/replay", json!({})).assert_response(400, "either ids");
    agent
        .post("/v1/queues/q/dead/replay", json!({"ids": ["a1"]}))
        .assert_response(200, "\"replayed\":1");
    assert_eq!(agent.receive_delivery("q")["message"]["id"], "a1");
    agent.get("/v1/queues/q/dead").assert_response(200, "\"letters\":[]");
}

#[test]
fn concurrency_limits_leases_and_max_limits_dead_letter_list() {
    let cli = CliFixture::with_config("[queues.q]\nconcurrency = 1");
    let agent = Agent::start(&cli);
    cli.run_with_stdin("send q", format_numbers(0..3)).assert_success();
    for number in ["0", "1", "2"] {
        let deliveries = agent.receive_deliveries("q", "max=10&wait=2m");
        let [delivery] = &deliveries[..] else { panic!("expected 1 delivery: {deliveries:?}") };
        assert_eq!(delivery["message"]["body"], number);
        agent
            .post("/v1/leases/fail", json!({"leases": [delivery["lease"]], "kind": "permanent"}))
            .assert_status(204);
    }

    wait_until("all messages are dead-lettered", || cli.get_broker_field("q", "dead") == 3);
    let page = agent.get("/v1/queues/q/dead?max=2").assert_response(200, "\"more\":true");
    assert_eq!(page["letters"].as_array().unwrap().len(), 2);
    assert_eq!(cli.run_checked("dead list q").lines().count(), 3);
}

#[test]
fn sigterm_ends_long_polls_waits_for_leases_and_keeps_unleased_messages() {
    let cli = CliFixture::new();
    let mut agent = Agent::start_with_arguments(&cli, "agent --listen 127.0.0.1:0 --grace 2m");
    cli.run_checked("send q done left");
    let delivery = agent.receive_delivery("q");

    std::thread::scope(|scope| {
        let poll = scope.spawn(|| agent.receive_deliveries("empty", "wait=5m"));
        wait_until("the long poll has started", || agent.get("/v1/status").body.contains("empty"));
        agent.process.send_signal(Signal::TERM);
        assert!(poll.join().unwrap().is_empty());
    });

    agent.get("/healthz").assert_response(503, "stopping");
    agent.send_message("q", &[], "last").assert_status(202);
    agent.ack_delivery(&delivery).assert_status(204);
    assert_eq!(agent.process.wait_for_exit(), Some(0));
    assert_eq!(cli.run_checked("receive q --idle 300ms"), "left\nlast\n");
}
