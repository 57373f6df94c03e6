//! Commands whose stdout is a pipe, a socket or a terminal.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use lina_testbed::wait_until;
use rustix::process::Signal;

use crate::support::*;

/// Creates a fixture whose queue `q` contains `message_count` numbered messages.
fn create_fixture_with_messages(message_count: u64) -> CliFixture {
    let cli = CliFixture::new();
    cli.run_with_stdin("send q --wait 60s --require-forwarded", format_numbers(0..message_count))
        .assert_success();
    cli
}

fn spawn_with_stdout(cli: &CliFixture, arguments: &str, stdout: impl Into<Stdio>) -> ChildProcess {
    ChildProcess::spawn(cli.create_command(arguments).stdout(stdout).stderr(Stdio::piped()))
}

/// Waits for `process` to exit, and returns its exit code and stderr.
fn wait_with_stderr(mut process: ChildProcess) -> (Option<i32>, String) {
    let stderr = std::io::read_to_string(process.child.stderr.take().unwrap()).unwrap();
    (process.wait_for_exit(), stderr)
}

fn wait_for_unread_bytes(reader: impl std::os::fd::AsFd, byte_count: usize) {
    let get_unread_bytes = || rustix::io::ioctl_fionread(&reader).unwrap();
    wait_until("the output is written", || get_unread_bytes() >= byte_count as u64);
}

#[test]
fn receive_acknowledges_only_complete_lines_read_from_pipe() {
    // 30,000 lines fill the pipe, so the reader closes it during a write.
    for (message_count, read_line_count) in [(1000, 0), (1000, 10), (30_000, 10)] {
        let cli = create_fixture_with_messages(message_count);
        let (mut reader, writer) = std::io::pipe().unwrap();
        let receiver = spawn_with_stdout(&cli, "receive q --idle 1s", writer);
        wait_for_unread_bytes(&reader, format_numbers(0..1000).len());
        if read_line_count > 0 {
            reader.read_exact(&mut vec![0; format_numbers(0..read_line_count).len() + 1]).unwrap();
        }
        drop(reader);

        let (exit_code, stderr) = wait_with_stderr(receiver);
        assert_eq!((exit_code, stderr.is_empty()), (Some(1), read_line_count > 0), "{stderr}");
        assert!(
            cli.run_checked("receive q --peek") == format_numbers(read_line_count..message_count)
        );
    }
}

#[test]
fn receive_keeps_messages_when_socket_is_closed_unread() {
    let cli = create_fixture_with_messages(100);
    let (reader, writer) = UnixStream::pair().unwrap();
    let receiver = spawn_with_stdout(&cli, "receive q --idle 1s", OwnedFd::from(writer));
    wait_for_unread_bytes(&reader, format_numbers(0..100).len());
    drop(reader);
    assert_eq!(wait_with_stderr(receiver).0, Some(1));
    assert_eq!(cli.run_checked("receive q --peek"), format_numbers(0..100));
}

#[test]
fn receive_acknowledges_everything_read_from_nonblocking_socket() {
    let cli = CliFixture::new();
    let input = format!("{}\n", "x".repeat(1 << 20)).repeat(3);
    cli.run_with_stdin("send q --wait 60s", &input).assert_success();
    let (reader, writer) = UnixStream::pair().unwrap();
    writer.set_nonblocking(true).unwrap();
    let receiver = spawn_with_stdout(&cli, "receive q --count 3", OwnedFd::from(writer));
    assert!(std::io::read_to_string(reader).unwrap() == input);
    assert_eq!(wait_with_stderr(receiver), (Some(0), String::new()));
    assert_eq!(cli.get_broker_field("q", "ready"), 0);
}

#[test]
fn receive_acknowledges_everything_written_to_terminal() {
    let cli = create_fixture_with_messages(3);
    let output = cli.run_script(r#"script -qec "'$0' receive q --count 3" /dev/null"#);
    assert_eq!(output.assert_success().into_stdout_text(), "0\r\n1\r\n2\r\n");
    assert_eq!(cli.get_broker_field("q", "ready"), 0);
}

#[test]
fn receive_succeeds_when_reader_consumes_all_output() {
    let cli = create_fixture_with_messages(5003);
    for (script, expected) in [
        ("lina receive q --count 2 | head -n 2", format_numbers(0..2)),
        ("lina receive q --count 5000 | sort -n", format_numbers(2..5002)),
        ("lina receive q --idle 1s | head -n 1", format_numbers(5002..5003)),
    ] {
        let output = cli.run_script(script).assert_success();
        assert_eq!(output.stderr, "");
        assert!(output.into_stdout_text() == expected, "{script}");
    }
    assert_eq!(cli.get_broker_field("q", "ready"), 0);
}

#[test]
fn receive_exits_silently_when_head_closes_pipe() {
    for message_count in [1, 1000] {
        let output =
            create_fixture_with_messages(message_count).run_script("lina receive q | head -n 1");
        assert_eq!(
            (output.exit_code, &*output.stderr, &*output.stdout),
            (Some(1), "", &b"0\n"[..])
        );
    }
}

#[test]
fn receive_times_out_when_reader_waits_for_its_exit() {
    let cli = create_fixture_with_messages(3);
    for queue in ["counted", "idle"] {
        cli.run_checked(&format!("send {queue} 0 1 2 --wait 60s"));
    }

    let counted = spawn_with_stdout(&cli, "receive counted --count 3", Stdio::piped());
    let idle = spawn_with_stdout(&cli, "receive idle --idle 100ms", Stdio::piped());
    let signalled = spawn_with_stdout(&cli, "receive q", Stdio::piped());
    wait_for_unread_bytes(signalled.child.stdout.as_ref().unwrap(), format_numbers(0..3).len());
    signalled.send_signal(Signal::TERM);

    for (queue, receiver) in [("q", signalled), ("counted", counted), ("idle", idle)] {
        let (exit_code, stderr) = wait_with_stderr(receiver);
        assert!(exit_code == Some(1) && stderr.contains("3 messages printed but not"), "{stderr}");
        assert_eq!(cli.run_checked(&format!("receive {queue} --peek")), format_numbers(0..3));
    }
}

#[test]
fn commands_exit_silently_when_stdout_reader_has_closed() {
    let cli = create_fixture_with_messages(3);
    cli.run_checked("send failed a");
    cli.run_checked("work failed --attempts 1 --idle 100ms -- false");
    let offline_cli = CliFixture::with_unreachable_broker();
    offline_cli.run_checked("send q a --wait 0s");

    for (cli, arguments, expected_code) in [
        (&cli, "receive q --peek", 0),
        (&cli, "dead list failed", 0),
        (&cli, "dead list failed --jsonl", 0),
        (&cli, "status q", 0),
        (&cli, "spool verify", 0),
        (&cli, "tables postgres", 0),
        (&cli, "completions bash", 0),
        (&cli, "bench --duration 1ms", 0),
        (&cli, "send-all unserved a --timeout 10ms", 1),
        (&offline_cli, "spool show q", 0),
    ] {
        let (_, writer) = std::io::pipe().unwrap();
        let outcome = wait_with_stderr(spawn_with_stdout(cli, arguments, writer));
        assert_eq!(outcome, (Some(expected_code), String::new()), "{arguments}");
    }
}

#[test]
fn work_stops_without_dead_letters_when_stdout_reader_has_closed() {
    let cli = create_fixture_with_messages(3);
    let (reader, mut writer) = std::io::pipe().unwrap();
    drop(reader);
    wait_until("no forked child holds the read end", || writer.write(b"x").is_err());
    let worker = spawn_with_stdout(&cli, "work q --attempts 1 --idle 5s -- cat", writer);
    assert_eq!(wait_with_stderr(worker).0, Some(1));
    assert_eq!([cli.get_broker_field("q", "ready"), cli.get_broker_field("q", "dead")], [3, 0]);
}
