//! `lina spool`, `lina flush`, and the spool counts in `lina status`.

use std::os::unix::fs::FileExt;

use crate::support::*;

#[test]
fn unreachable_broker_fails_send_only_when_forwarding_is_required() {
    let mut cli = CliFixture::with_unreachable_broker();
    cli.run("send q a b --wait 300ms")
        .assert_exit(0, "2 messages for q waiting in the spool for amqp://127.0.0.1");
    cli.run("send q c --wait 0s --require-forwarded").assert_exit(3, "3 messages");
    cli.run("flush --timeout 2s").assert_exit(1, "refused");
    assert!(cli.get_spool_status()["last_error"].as_str().unwrap().contains("refused"));
    assert!(cli.get_spool_status()["oldest_age_seconds"].as_f64().unwrap() > 0.0);

    cli.run("spool skip q").assert_exit(0, "parked");
    assert_eq!(cli.run_checked("spool show q"), "b\nc\n");

    let unreachable_url = std::mem::take(&mut cli.broker_url);
    cli.run("flush").assert_exit(0, "2 messages for q not forwarded: the spool is bound to");
    cli.run("spool move q --to embedded").assert_exit(1, "--from");
    cli.run_checked(&format!("spool move q --to embedded --broker {unreachable_url}"));
    cli.run("flush q").assert_exit(0, "forwarded 2 messages");

    assert_eq!(cli.run_jsonl("dead list q --jsonl")[0]["reason"], "an operator skipped it");
    cli.run_checked("dead replay q");
    assert_eq!(cli.run_checked("receive q --idle 100ms"), "b\nc\na\n");
    assert_eq!([&cli.get_spool_status()["removed"], &cli.get_spool_status()["forwarded"]], [1, 3]);
}

#[test]
fn expired_message_is_parked_and_send_exits_with_3() {
    let cli = CliFixture::new();
    cli.run("send q late --ttl 0s").assert_exit(3, "1 message for q parked");
    assert!(cli.run_checked("dead list q").contains("expired"));
    cli.run("dead purge q").assert_exit(1, "--yes");
    cli.run("dead purge q --yes").assert_exit(0, "purged 1 message");
    assert_eq!([&cli.get_spool_status()["parked"], &cli.get_spool_status()["removed"]], [0, 1]);
}

#[test]
fn full_spool_rejects_or_drops_messages_and_counts_them() {
    let cli = CliFixture::with_unreachable_broker();
    let output = cli
        .run_with_stdin(
            "send q --max-spool 256KiB --send-timeout 100ms --wait 0s",
            format_numbers(0..50_000),
        )
        .assert_exit(1, "full");
    let accepted_count = cli.get_spool_status()["waiting"].as_u64().unwrap();
    output.assert_exit(1, &format!("; {accepted_count} messages accepted"));

    cli.run_with_stdin(
        "send q --max-spool 256KiB --when-full drop-oldest --wait 0s",
        format_numbers(accepted_count..50_000),
    )
    .assert_exit(0, "dropped");
    assert!(cli.get_spool_status()["bytes"].as_u64().unwrap() <= 256 << 10);
    let dropped_count = cli.get_spool_status()["dropped"].as_u64().unwrap();
    assert_eq!(cli.run_checked("spool show q"), format_numbers(dropped_count..50_000));
}

#[test]
fn verify_detects_damaged_record_and_flush_forwards_intact_records() {
    let mut cli = CliFixture::with_unreachable_broker();
    cli.run_with_stdin("send q --wait 0s", format_numbers(0..1000)).assert_success();
    cli.run_checked("spool move q --to embedded");
    cli.broker_url.clear();
    cli.run_checked("spool verify");

    let segment_path = list_files_recursively(&cli.path("data"))
        .into_iter()
        .find(|path| path.extension().is_some_and(|extension| extension == "log"))
        .unwrap();
    let segment = std::fs::File::options().write(true).open(segment_path).unwrap();
    segment.write_all_at(b"damage", 20).unwrap();

    let report = cli.run("spool verify q").assert_exit_code(1).into_stdout_text();
    assert_contains(&report, "999 intact, 1 damaged");
    cli.run("flush").assert_exit(3, "1 message for q damaged");
    assert_eq!(cli.run_checked("receive q --idle 100ms"), format_numbers(1..1000));
    assert_eq!(cli.get_spool_status()["damaged"], 1);
}

#[test]
fn commands_find_spool_of_exchange_without_routing_key() {
    let cli = CliFixture::with_unreachable_broker();
    cli.run_checked("send exchange:paid x --wait 0s");
    assert_eq!(cli.run_checked("spool show exchange:paid"), "x\n");
    cli.run("flush exchange:paid --timeout 100ms").assert_exit(1, "exchange:paid/");
}
