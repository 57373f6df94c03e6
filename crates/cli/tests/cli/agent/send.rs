//! Sending messages and requests through the agent, and forwarding spools.

use super::*;

#[test]
fn jsonl_batch_is_validated_before_sending_and_survives_kill() {
    let cli = CliFixture::with_unreachable_broker();
    let agent = Agent::start(&cli);
    agent
        .send_jsonl("q", "{\"body\":\"no\"}\n{\"boddy\":1}")
        .assert_response(400, "line 2: unknown field `boddy`");
    agent
        .send_jsonl("q", &"{\"body\":1}\n".repeat(100_001))
        .assert_response(413, "at most 100000 lines");

    let response_body = agent
        .send_jsonl("q", "\u{feff}{\"body\":\"a\\\"\",\"id\":\"one\"}\r\n\r\n{\"body\":[1]}")
        .assert_response(202, "\"one\"");
    assert_eq!(response_body["ids"].as_array().unwrap().len(), 2);
    drop(agent);
    assert_eq!(cli.run_checked("spool show q"), "a\"\n[1]\n");
}

#[test]
fn full_spool_response_has_retry_after_and_accepted_ids() {
    let cli = CliFixture::with_unreachable_broker();
    cli.write_file("lina.toml", "[queues.'small*']\nmax_spool = '64KiB'");
    let agent = Agent::start(&cli);
    let line = format!("{}\n", json!({ "body": "x".repeat(1000) }));

    let response = agent.send_jsonl("small", &line.repeat(100));
    assert!(response.head.contains("retry-after: 1"));
    let accepted_count =
        response.assert_response(503, "only the first")["ids"].as_array().unwrap().len();
    assert!(accepted_count > 0 && cli.get_spool_status()["waiting"] == accepted_count);
    agent.send_message("small", &[], "x".repeat(5000)).assert_response(503, "full");
    agent.send_jsonl("large", &line.repeat(100)).assert_status(202);
}

#[test]
fn failed_batch_reports_status_of_each_message_with_broker_durability() {
    let lines = "{\"body\":1,\"id\":\"a\"}\n{\"body\":2,\"id\":\"b\",\"expires_ms\":1}\n{\"body\":3,\"id\":\"c\"}";
    let cli = CliFixture::with_config("durability = 'broker'");
    let error_body = Agent::start(&cli).send_jsonl("q", lines).assert_response(400, "expired");
    assert_eq!(error_body["ids"], json!(["a"]));
    assert_eq!(
        error_body["later"],
        json!([{"id": "b", "status": "refused"}, {"id": "c", "status": "accepted"}])
    );

    let cli = CliFixture::with_unreachable_broker();
    cli.write_file("lina.toml", "durability = 'broker'\nsend_timeout = '100ms'");
    let error_body =
        Agent::start(&cli).send_jsonl("q", lines).assert_response(503, "may still receive it");
    let messages = error_body["later"].as_array().unwrap();
    let statuses: Vec<_> = messages.iter().map(|message| &message["status"]).collect();
    assert_eq!(statuses, ["unknown"; 3]);
}

#[test]
fn send_all_returns_outcomes_in_order() {
    let cli = CliFixture::new();
    let agent = Agent::start(&cli);
    let _worker = cli.spawn("work grep --concurrency 2 -- grep e");
    let requests = "{\"body\":\"emma\"}\n{\"body\":\"x\"}";

    let response = agent.request("POST /v1/queues/grep/send-all?timeout=2m", &[], requests);
    let outcomes = &response.assert_status(200)["outcomes"];
    assert_eq!([&outcomes[0]["body"], &outcomes[1]["status"]], ["emma\n", "failed"]);
    agent
        .request("POST /v1/queues/unserved/send-all?timeout=50ms", &[], requests)
        .assert_response(200, "\"timeout\"");
}

#[test]
fn agent_forwards_orphaned_spools_to_their_targets() {
    let cli = CliFixture::new();
    let format_config = |east_url: &str| {
        format!(
            "target = 'west'\n[targets.west]\nbroker = 'file:west'\n[targets.east]\nbroker = '{east_url}'"
        )
    };
    cli.write_file("agent.toml", format_config("file:east"));
    cli.write_file("unreachable.toml", format_config(&create_unreachable_broker_url()));
    let agent = Agent::start_with_arguments(&cli, "agent --listen 127.0.0.1:0 --config agent.toml");

    cli.run("send q left --wait 0s --config unreachable.toml --target east")
        .assert_exit(0, "waiting in the spool for east");
    assert_eq!(cli.run_checked("receive q --count 1 --broker file:east"), "left\n");

    agent.request("POST /v1/queues/q/messages?target=east", &[], "sent").assert_status(202);
    assert_eq!(cli.run_checked("receive q --count 1 --broker file:east"), "sent\n");
    agent
        .request("POST /v1/queues/q/messages?target=north", &[], "")
        .assert_response(404, "west, east");
}

#[test]
fn large_batch_is_confirmed_before_response_with_broker_durability() {
    let cli = CliFixture::with_config("durability = 'broker'");
    let agent = Agent::start(&cli);
    agent.send_jsonl("q", &"{\"body\":1}\n".repeat(20_000)).assert_status(202);
    agent.get("/v1/status").assert_response(200, "\"forwarded\":20000");
}
