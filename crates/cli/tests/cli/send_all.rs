//! `lina send-all`, with `lina work` as its worker.

use std::process::Stdio;

use lina_testbed::wait_until;
use serde_json::{Value, json};

use crate::support::*;

fn parse_outcomes(output: CommandOutput) -> Vec<Value> {
    parse_jsonl(&output.into_stdout_text())
}

#[test]
fn send_all_prints_one_outcome_per_request_in_order() {
    let cli = CliFixture::new();
    let script = r#"read -r word; echo "$word" >> executed; case $word in
        slow) sleep 0.3; printf late;; bad) echo "no good" >&2; exit 75;; hang) sleep 60;;
        bytes) printf '\377';; time) test "$LINA_TIME_LEFT_MS" -le 4000 && echo "$LINA_KEY";; esac"#;
    let _worker = cli.spawn(&format!("work q --concurrency 5 -- {script}"));
    cli.run_checked("send-all q started --timeout 60s");

    let input = "\u{FEFF}slow\r\nbad\r\n\r\nhang\r\nbytes\r\ntime";
    let outcomes =
        parse_outcomes(cli.run_with_stdin("send-all q --timeout 4s", input).assert_exit_code(1));
    let expected = [
        json!({"index": 0, "status": "ok", "body": "late", "error": null}),
        json!({"index": 1, "status": "failed", "body": null, "error": "the command ended with exit status: 75: no good"}),
        json!({"index": 2, "status": "timeout", "body": null, "error": "no reply was received before the deadline; check that a worker consumes the queue, or increase the timeout"}),
        json!({"index": 3, "status": "ok", "body": null, "body_base64": "/w==", "error": null}),
        json!({"index": 4, "status": "ok", "body": "\n", "error": null}),
    ];
    assert_eq!(outcomes, expected);

    cli.run_checked("send-all q slow time --key k --timeout 4s");
    let executed_requests = cli.read_file("executed");
    assert_eq!(executed_requests.lines().count(), 8);
    assert!(executed_requests.ends_with("slow\ntime\n"));
    assert_eq!(cli.run_checked("dead list q"), "");
}

#[test]
fn send_all_succeeds_when_killed_worker_is_replaced_before_deadline() {
    let cli = CliFixture::new();
    let first_worker = cli.spawn("work q -- touch started; exec sleep 60");
    let caller =
        cli.create_command("send-all q a b --timeout 60s").stdout(Stdio::piped()).spawn().unwrap();
    wait_until("the command has started", || cli.path("started").exists());

    let _second_worker = cli.spawn("work q -- cat");
    drop(first_worker);
    let outcomes =
        parse_outcomes(CommandOutput::from(caller.wait_with_output().unwrap()).assert_success());
    assert_eq!([&outcomes[0]["body"], &outcomes[1]["body"]], ["a", "b"]);
}

#[test]
fn send_all_exits_promptly_on_unreachable_broker_or_empty_or_invalid_input() {
    let cli = CliFixture::with_unreachable_broker();
    let output = cli.run("send-all q a --timeout 500ms").assert_exit_code(1);
    assert_not_contains(&output.stderr, "hunter2");
    let outcome = &parse_outcomes(output)[0];
    assert_eq!(outcome["status"], "timeout", "{outcome}");
    assert_contains(outcome["error"].as_str().unwrap(), "127.0.0.1");

    assert_eq!(cli.run_checked("send-all q --timeout 1h"), "");
    cli.run_with_stdin("send-all q --jsonl --timeout 1h", "{\"body\":1}\n{")
        .assert_exit(1, "line 2");
    cli.run("send-all q a").assert_exit(2, "--timeout");
    cli.run("send-all q a --ttl 1s --timeout 1s").assert_exit(2, "--ttl");
}

#[test]
fn work_retries_and_replies_to_plain_message_with_reply_to() {
    let cli = CliFixture::new();
    cli.run_checked("declare replies");
    cli.run_with_stdin(
        "send q --jsonl",
        r#"{"body":"a","reply_to":"replies","correlation_id":"c"}"#,
    )
    .assert_success();
    assert_eq!(
        cli.run_checked("work q --idle 200ms --backoff 1ms -- test $LINA_ATTEMPT = 2 && cat"),
        ""
    );
    let reply = &cli.run_jsonl("receive replies --count 1 --jsonl")[0];
    assert_eq!([&reply["body"], &reply["correlation_id"]], ["a", "c"]);
}

#[test]
fn restarted_worker_runs_in_flight_requests_concurrently() {
    let cli = CliFixture::new();
    let wait_for_started_commands = |count| {
        wait_until("the commands have started", || {
            cli.read_file("started").lines().count() == count
        });
    };
    let spawn_worker = || cli.spawn("work q --concurrency 3 -- echo >> started; exec sleep 600");

    let first_worker = spawn_worker();
    let _caller = cli.spawn("send-all q a b c --timeout 10m");
    wait_for_started_commands(3);

    drop(first_worker);
    let _second_worker = spawn_worker();
    wait_for_started_commands(6);
}

#[test]
fn send_all_decodes_utf16_input_with_bom() {
    let cli = CliFixture::new();
    let _worker = cli.spawn("work q -- cat");
    let input: Vec<_> = "\u{FEFF}größe\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let outcomes =
        parse_outcomes(cli.run_with_stdin("send-all q --timeout 60s", input).assert_success());
    assert_eq!(outcomes, [json!({"index": 0, "status": "ok", "body": "größe", "error": null})]);
}
