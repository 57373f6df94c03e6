//! `lina dead`: listing, replaying and purging dead letters.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use lina_testbed::{RabbitMq, wait_until};

use crate::support::*;

/// Enough dead letters for a listing that is several times larger than a pipe buffer.
const DEAD_LETTER_COUNT: u64 = 3000;

fn assert_slow_list_reader_does_not_block_replay(cli: &CliFixture, queue: &str) {
    cli.run_checked(&format!("declare {queue}"));
    let send_arguments = format!("send {queue}.dead --require-forwarded --wait 2m");
    cli.run_with_stdin(&send_arguments, format_numbers(0..DEAD_LETTER_COUNT)).assert_success();

    let mut command = cli.create_command(&format!("dead list {queue} --jsonl"));
    let mut list_process = ChildProcess::spawn(command.stdout(Stdio::piped()));
    let mut listed_lines = BufReader::new(list_process.take_stdout()).lines();
    listed_lines.next().unwrap().unwrap();

    wait_until("the dead letters are counted", || {
        cli.get_broker_field(queue, "dead") == DEAD_LETTER_COUNT
    });
    cli.run(&format!("dead replay {queue}"))
        .assert_exit(0, &format!("replayed {DEAD_LETTER_COUNT} "));
    assert_eq!(listed_lines.count() as u64, DEAD_LETTER_COUNT - 1);
    assert_eq!(list_process.wait_for_exit(), Some(0));
}

#[test]
fn slow_list_reader_does_not_block_replay() {
    assert_slow_list_reader_does_not_block_replay(&CliFixture::new(), "q");
}

#[test]
#[ignore = "needs RabbitMQ"]
fn slow_list_reader_does_not_block_replay_on_rabbitmq() {
    assert_slow_list_reader_does_not_block_replay(
        &CliFixture::with_broker(RabbitMq::shared().url()),
        "slow.reader",
    );
}

#[test]
fn unknown_queue_is_reported() {
    let cli = CliFixture::new();
    cli.run_checked("declare orders");
    assert_eq!(cli.run_checked("dead list orders"), "");
    for arguments in ["dead list ordrs", "dead replay ordrs", "dead purge ordrs --yes"] {
        cli.run(arguments).assert_exit(1, "no such queue: ordrs on embedded");
    }
}

#[test]
fn concurrent_replay_commands_send_each_message_once() {
    let cli = CliFixture::new();
    cli.run_with_stdin("send q.dead --require-forwarded --wait 2m", format_numbers(0..300))
        .assert_success();
    let replays = [(); 4].map(|()| cli.spawn("dead replay q"));
    for mut replay in replays {
        assert_eq!(replay.wait_for_exit(), Some(0));
    }
    cli.run_checked("flush");
    assert_eq!(cli.get_broker_field("q", "ready"), 300);
}

#[test]
fn listing_works_without_temporary_directory() {
    let cli = CliFixture::new();
    cli.run_checked("send q.dead x --require-forwarded --wait 2m");
    let output = run_command(cli.create_command("dead list q").env("TMPDIR", cli.path("missing")));
    assert!(output.assert_success().into_stdout_text().ends_with("\tx\n"));
}
