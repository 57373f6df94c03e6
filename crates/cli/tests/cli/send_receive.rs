//! `lina send` and `lina receive` on the embedded queue.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

#[test]
fn lines_round_trip_in_order() {
    let cli = CliFixture::new();
    let ids = cli
        .run_with_stdin("send q --print-ids", format_numbers(0..20_000))
        .assert_success()
        .into_stdout_text();
    assert_eq!(cli.run_checked("receive q --peek --count 2"), "0\n1\n");
    assert_eq!(cli.run_checked("receive q --count 3"), format_numbers(0..3));
    let remaining_messages = cli.run_jsonl("receive q --jsonl --idle 200ms");
    let received_ids = remaining_messages.iter().map(|message| message["id"].as_str().unwrap());
    assert!(received_ids.eq(ids.lines().skip(3)));
    assert_eq!(cli.get_spool_status()["forwarded"], 20_000);
    assert_eq!(cli.get_broker_field("q", "ready"), 0);

    // Only the owner has access to the files and directories.
    for file in list_files_recursively(&cli.path("data")) {
        for path in [&file, file.parent().unwrap()] {
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
        }
    }
}

#[test]
fn send_ignores_bom_crlf_and_blank_lines() {
    let inputs: [(&[u8], &str); 3] = [
        (b"a b\n\xff\n c \n", "send q"),
        (b"\xEF\xBB\xBFa b\r\n\r\n\n\xff\r\n c ", "send q"),
        (b"\xEF\xBB\xBF{\"body\":\"a b\"}\r\n \r\n{\"body_base64\":\"/w==\"}\r\n{\"body\":\" c \"}", "send q --jsonl"),
    ];
    for (input, arguments) in inputs {
        let cli = CliFixture::new();
        cli.run_with_stdin(arguments, input).assert_success();
        assert_eq!(cli.run("receive q --idle 100ms").stdout, b"a b\n\xff\n c \n");
    }
}

#[test]
fn send_decodes_utf16_input_with_bom() {
    let bodies: Vec<_> =
        (0..30_000).map(|number| format!("größe \u{10A}\u{1F4DA} {number}")).collect();
    let plain = bodies.join("\r\n");
    let jsonl: String =
        bodies.iter().map(|body| format!("{}\r\n", json!({"body": body}))).collect();
    type EncodeUnit = fn(u16) -> [u8; 2];
    let cases: [(_, EncodeUnit, _); 3] = [
        (&plain, u16::to_le_bytes, "send q --wait 60s"),
        (&jsonl, u16::to_be_bytes, "send q --wait 60s --jsonl"),
        (&jsonl, u16::to_le_bytes, "send q --wait 60s --jsonl --file input"),
    ];

    for (text, encode_unit, arguments) in cases {
        let cli = CliFixture::new();
        let input: Vec<_> =
            format!("\u{FEFF}{text}").encode_utf16().flat_map(encode_unit).collect();
        cli.write_file("input", &input);
        cli.run_with_stdin(arguments, input).assert_success();
        assert!(cli.run_checked("receive q --peek").lines().eq(&bodies), "{arguments}");
    }
}

#[test]
fn send_warns_when_lines_end_with_cr_only() {
    let cli = CliFixture::new();
    cli.run_with_stdin("send q", "a\rb\r").assert_exit(0, "only LF and CRLF end a line");
    assert_eq!(cli.run_checked("receive q --peek"), "a\rb\n");
}

#[test]
fn send_does_not_decode_input_without_bom_or_from_whole_file() {
    let cli = CliFixture::new();
    cli.run_with_stdin("send q", b"\xFF\xFE").assert_success();
    cli.run_with_stdin("send q", b"\xFFa\0\n\xFF\xFEb\0\n").assert_success();
    cli.write_file("input", b"\xFF\xFEc\0");
    cli.run_checked("send q --file input");
    assert_eq!(cli.run("receive q --peek").stdout, b"\xFFa\0\n\xFF\xFEb\0\n\xFF\xFEc\0\n");
}

#[test]
fn receive_suggests_jsonl_once_when_body_is_not_one_line() {
    for (body, expected_count) in [("a\nb", 1), ("", 1), ("a\r", 1), ("\u{FEFF}a", 1), ("a\rb", 0)]
    {
        let cli = CliFixture::new();
        cli.run_with_stdin("send q --jsonl", format!("{}\n", json!({"body": body})).repeat(2))
            .assert_success();
        assert_eq!(cli.run("receive q --peek --jsonl").stderr, "");
        for arguments in ["receive q --peek", "receive q --count 2"] {
            let output = cli.run(arguments).assert_success();
            let hint_count = output.stderr.matches("--jsonl keeps message boundaries").count();
            assert_eq!(hint_count, expected_count);
            assert_eq!(output.into_stdout_text(), format!("{body}\n{body}\n"));
        }
    }
}

#[test]
fn jsonl_round_trips_all_message_fields() {
    let cli = CliFixture::new();
    let messages = [
        json!({"id": "1", "key": "k", "headers": {"s": "ü", "n": 1, "f": 0.5, "b": true, "x": {"base64": "AA=="}}, "body": "two\nlines"}),
        json!({"id": "2", "key": null, "headers": {}, "body_base64": "/wA=", "content_type": "a/b", "priority": 9}),
        json!({"id": "3", "key": null, "headers": {}, "body": "", "correlation_id": "c", "reply_to": "r", "expires_ms": 7_000_000_000_000_u64}),
    ];
    let input: String = messages.iter().map(|message| format!("{message}\n")).collect();
    cli.run_with_stdin("send q --jsonl", input).assert_success();
    assert_eq!(cli.run_jsonl("receive q --jsonl --count 3"), messages);
}

#[test]
fn send_accepts_bodies_from_arguments_and_files() {
    let cli = CliFixture::new();
    cli.write_file("letter", "dear\r\n\nreader\n");
    cli.run_checked("send q one two --key k --header a=b=c");
    cli.run_checked("send q --file letter --id letter-1");

    let received = cli.run_jsonl("receive q --jsonl --count 3");
    assert_eq!(
        [&received[1]["body"], &received[1]["key"], &received[1]["headers"]["a"]],
        ["two", "k", "b=c"]
    );
    assert_eq!([&received[2]["body"], &received[2]["id"]], ["dear\r\n\nreader\n", "letter-1"]);
}

#[test]
fn send_and_receive_stream_each_line_and_exit_on_signal() {
    let cli = CliFixture::new();
    let mut sender = cli.spawn_piped("send q --print-ids");
    let mut receiver = cli.spawn_piped("receive q");
    // The sender's stdin stays open until the end of the test, so that only the signal stops it.
    let mut input = sender.take_stdin();
    let mut ids = BufReader::new(sender.take_stdout()).lines();
    let mut bodies = BufReader::new(receiver.take_stdout()).lines();

    for body in ["1", "two"] {
        writeln!(input, "{body}").unwrap();
        assert_eq!(ids.next().unwrap().unwrap().len(), 36);
        assert_eq!(bodies.next().unwrap().unwrap(), body);
    }
    assert_eq!(cli.get_spool_status()["accepted"], 2);

    sender.send_signal(Signal::TERM);
    receiver.send_signal(Signal::INT);
    assert_eq!(sender.wait_for_exit(), Some(1));
    assert_eq!(receiver.wait_for_exit(), Some(0));
    assert_eq!(cli.get_broker_field("q", "ready"), 0);
}

#[test]
fn declared_order_applies_and_cannot_be_changed() {
    let cli = CliFixture::new();
    cli.run_checked("declare q --order lifo");
    cli.run_checked("send q a b c");
    assert_eq!(cli.run_checked("receive q --count 3"), "c\nb\na\n");
    cli.run("declare q --order priority").assert_exit(1, "lifo");
    assert_eq!(cli.get_broker_field("q.dead", "exists"), true);
}

#[test]
fn concurrent_senders_share_new_data_directory() {
    let cli = CliFixture::new();
    std::thread::scope(|scope| {
        for sender_index in 0..8 {
            let cli = &cli;
            let input = format_numbers(sender_index * 1000..(sender_index + 1) * 1000);
            scope.spawn(move || {
                cli.run_with_stdin("send q --wait 60s --require-forwarded", input).assert_success()
            });
        }
    });

    let mut numbers = parse_numbers(&cli.run_checked("receive q --idle 200ms"));
    // The sort is stable, so it keeps the order of each sender's messages.
    numbers.sort_by_key(|number| number / 1000);
    assert!(numbers.into_iter().eq(0..8000));
}

#[test]
fn broker_flags_before_and_after_subcommand_set_primary_and_backup() {
    let cli = CliFixture::new();
    cli.run_checked("--broker file:primary send q a --broker=file:backup");
    assert_eq!(cli.run_checked("receive q --peek --broker file:primary"), "a\n");
}
