//! `lina work`: the input of its command, retries, poison messages and standby workers.

use lina_testbed::{RabbitMq, wait_until};
use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

#[test]
fn message_fields_are_not_evaluated_by_shell() {
    let cli = CliFixture::new();
    let injection = "$(touch injected); `touch injected` '\"";
    let input = format!(
        "{}\n{}\n",
        json!({"id": injection, "key": injection, "body": injection}),
        json!({"key": "a\0b", "body": "x"})
    );
    cli.run_with_stdin("send q --jsonl", input).assert_success();

    let stdout = cli.run_checked(
        r#"work q --idle 200ms -- printf '%s|%s|%s|' "$LINA_ID" "$LINA_KEY" "$LINA_ATTEMPT"; cat"#,
    );
    assert_eq!(stdout, format!("{injection}|{injection}|1|{injection}"));
    assert!(!cli.path("injected").exists());
    assert!(cli.run_checked("dead list q").contains("environment variable"));
}

#[test]
fn failed_message_is_retried_dead_lettered_and_replayed() {
    let cli = CliFixture::new();
    cli.run_with_stdin(
        "send q --jsonl",
        "{\"id\":\"x\",\"body\":\"bad\"}\n{\"id\":\"y\",\"body\":\"bad\"}\n{\"body\":\"good\"}",
    )
    .assert_success();

    let script = r#"body=$(cat); echo "$body $LINA_ATTEMPT"; [ $body = good ] || { echo no stock >&2; exit 4; }"#;
    assert_eq!(
        cli.run_checked(&format!("work q --attempts 2 --backoff 1ms --idle 200ms -- {script}")),
        "bad 1\nbad 2\nbad 1\nbad 2\ngood 1\n"
    );

    let dead_letters = cli.run_jsonl("dead list q --jsonl");
    assert_eq!(dead_letters[0]["reason"], "the command ended with exit status: 4: no stock");
    assert_eq!(dead_letters[0]["attempts"], 2);
    assert_eq!(cli.get_broker_field("q", "dead"), 2);

    cli.run("dead replay q --id z").assert_exit(1, "no dead letter");
    cli.run_checked("dead replay q --id y");
    assert_eq!(
        cli.run_jsonl("receive q --jsonl --idle 100ms"),
        [json!({"id": "y", "key": null, "headers": {}, "body": "bad"})]
    );
    assert_eq!(cli.get_broker_field("q", "dead"), 1);
}

#[test]
fn exit_code_75_pauses_without_counting_attempts() {
    let cli = CliFixture::new();
    cli.run_checked("send q a b");
    let script = "echo >> runs; [ $(wc -l < runs) -gt 3 ] || exit 75; echo $(cat) $LINA_ATTEMPT";
    assert_eq!(
        cli.run_checked(&format!("work q --attempts 1 --idle 100ms -- {script}")),
        "a 1\nb 1\n"
    );
}

#[test]
fn timeout_kills_command_and_its_children() {
    let cli = CliFixture::new();
    cli.run_with_stdin("send q", "x".repeat(1 << 20)).assert_success();
    // The call returns only after every process that inherited stdout has exited.
    cli.run_checked(
        "work q --attempts 1 --timeout 200ms --idle 100ms -- (sleep 30; touch survived) & wait",
    );
    assert!(cli.run_checked("dead list q").contains("timed out") && !cli.path("survived").exists());
}

#[test]
fn missing_program_stops_work_without_dead_letters() {
    let cli = CliFixture::new();
    cli.run_checked("send q a");
    run_command(cli.create_command("work q").args(["--", "./no-such-program"]))
        .assert_exit(1, "cannot run");
    assert_eq!([cli.get_broker_field("q", "ready"), cli.get_broker_field("q", "dead")], [1, 0]);
}

#[test]
fn sigterm_lets_running_command_finish() {
    let cli = CliFixture::new();
    cli.run_checked("send q a b");
    // The last sleep gives `work` time to kill the command, which it must not do.
    let mut worker = cli.spawn(
        "work q -- touch started; until [ -e resume ]; do sleep 0.05; done; sleep 0.5; cat >> done",
    );
    wait_until("the command has started", || cli.path("started").exists());

    worker.send_signal(Signal::TERM);
    cli.write_file("resume", "");
    assert_eq!(worker.wait_for_exit(), Some(0));
    assert_eq!(cli.read_file("done"), "a");
    assert_eq!(cli.run_checked("receive q --idle 100ms"), "b\n");
}

/// Message 6 is a poison message: its command kills `lina work`.
fn assert_only_poison_message_is_dead_lettered(cli: &CliFixture, queue: &str) {
    cli.run_with_stdin(&format!("send {queue} --wait 60s"), format_numbers(0..20)).assert_success();
    let script =
        "n=$(cat); sleep 0.05; if [ $n = 6 ]; then kill -9 $PPID; else echo $n >> done; fi";
    let work_arguments = format!("work {queue} --concurrency 4 --idle 1s -- {script}");
    let first_successful_run = (0..10).find(|_| cli.run(&work_arguments).exit_code == Some(0));
    assert_eq!(first_successful_run, Some(4));

    let dead_letters = cli.run_jsonl(&format!("dead list {queue} --jsonl"));
    assert_eq!(dead_letters.len(), 1, "{dead_letters:?}");
    assert_eq!(dead_letters[0]["body"], "6");
    assert_contains(dead_letters[0]["reason"].as_str().unwrap(), "died 3 times");

    let handled_numbers = parse_numbers(&cli.read_file("done"));
    assert!((0..20).all(|number| number == 6 || handled_numbers.contains(&number)));
}

/// Sends `signal` to the active ordered worker, and asserts that the standby skips no message.
fn assert_standby_takes_over_in_order(cli: &CliFixture, queue: &str, signal: Signal) {
    cli.run_with_stdin(&format!("send {queue} --wait 60s"), format_numbers(0..60)).assert_success();
    let spawn_worker = |name| {
        cli.spawn(&format!(
            "work {queue} --ordered -- echo $(cat) {name} >> log; [ -e skip-sleep ] || sleep 0.2"
        ))
    };

    let active_worker = spawn_worker("first");
    wait_until("the first worker has handled a message", || !cli.read_file("log").is_empty());
    let _standby_worker = spawn_worker("second");
    wait_until("five messages are handled", || cli.read_file("log").lines().count() >= 5);
    assert!(!cli.read_file("log").contains("second"));

    active_worker.send_signal(signal);
    wait_until("the second worker has handled a message", || {
        cli.read_file("log").contains("second")
    });
    cli.write_file("skip-sleep", "");
    wait_until("the last message is handled", || cli.read_file("log").contains("59 second"));

    let numbers: Vec<u64> = cli
        .read_file("log")
        .lines()
        .map(|line| line.split(' ').next().unwrap().parse().unwrap())
        .collect();
    assert_eq!(numbers[0], 0);
    assert!(numbers.is_sorted_by(|previous, next| *next <= previous + 1), "{numbers:?}");
}

#[test]
fn poison_message_is_dead_lettered_on_embedded_queue() {
    assert_only_poison_message_is_dead_lettered(&CliFixture::new(), "q");
}

#[test]
fn standby_replaces_killed_worker_on_embedded_queue() {
    assert_standby_takes_over_in_order(&CliFixture::new(), "q", Signal::KILL);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn poison_message_is_dead_lettered_on_rabbitmq() {
    assert_only_poison_message_is_dead_lettered(
        &CliFixture::with_broker(RabbitMq::shared().url()),
        "poison",
    );
}

#[test]
#[ignore = "needs RabbitMQ"]
fn standby_replaces_killed_or_stopped_worker_on_rabbitmq() {
    let url = format!("{}?heartbeat=2", RabbitMq::shared().url());
    assert_standby_takes_over_in_order(
        &CliFixture::with_broker(url.clone()),
        "killed",
        Signal::KILL,
    );
    assert_standby_takes_over_in_order(&CliFixture::with_broker(url), "stopped", Signal::STOP);
}

#[test]
#[cfg(target_os = "linux")]
fn command_is_killed_when_work_is_killed() {
    let cli = CliFixture::new();
    cli.run_checked("send q a");
    // The call returns only after every process that inherited stdout has exited.
    cli.run("work q -- kill -9 $PPID; sleep 1; touch survived");
    assert!(!cli.path("survived").exists());
}
