//! Invalid arguments, invalid input and unusable output streams.

use std::fs::File;
use std::process::Stdio;

use crate::support::*;

#[test]
fn send_reports_invalid_json_line_and_keeps_earlier_lines() {
    let invalid_lines = [
        "{\"body\":",
        "[]",
        "{}",
        "{\"body\":\"x\",\"kye\":\"k\"}",
        "{\"body_base64\":\"!\"}",
        "{\"id\":\"\",\"body\":\"x\"}",
    ];
    for invalid_line in invalid_lines {
        let cli = CliFixture::new();
        let input = format!(
            "{{\"body\":\"a\"}}\n\n{{\"body\":{{\"n\":1}}}}\n{invalid_line}\n{{\"body\":\"c\"}}\n"
        );
        cli.run_with_stdin("send q --jsonl", input)
            .assert_exit(1, "line 4: ")
            .assert_exit(1, "2 messages accepted");
        assert_eq!(cli.run_checked("receive q --peek"), "a\n{\"n\":1}\n");
    }
}

#[test]
fn send_accepts_largest_line_and_rejects_longer_input() {
    let cli = CliFixture::new();
    let mut line = vec![b'x'; 64 << 20];
    cli.run_with_stdin("send q --wait 60s", [&line[..], b"\r\n"].concat()).assert_success();
    assert_eq!(cli.run("receive q --count 1").stdout.len(), line.len() + 1);

    line.push(b'x');
    cli.run_with_stdin("send q", &line).assert_exit(1, "64 MiB");
    cli.run("send q --file /dev/zero").assert_exit(1, "64 MiB");
    for arguments in ["send q", "send q --jsonl"] {
        let endless_input = File::open("/dev/zero").unwrap();
        run_command(cli.create_command(arguments).stdin(endless_input))
            .assert_exit(1, "line 1 is longer");
    }
    assert_eq!(cli.get_spool_status()["accepted"], 1);
}

#[test]
fn invalid_usage_exits_with_2_and_creates_no_files() {
    let cli = CliFixture::new();
    for arguments in [
        "send topic:../x a",
        "receive a\tb",
        "send q a b --id 1",
        "send q a --header x",
        "send q a --ttl soon",
        "work q",
        "work q --concurrency 0 -- true",
    ] {
        cli.run(arguments).assert_exit_code(2);
    }

    cli.run("send q a --broker localhost:5672").assert_exit(1, "must start with");
    cli.run("send q --file missing --durability broker --broker memory:")
        .assert_exit(1, "cannot read missing");
    cli.run("send exchange:prices/eu a").assert_exit(1, "does not support exchanges");
    cli.run("receive topic:prices").assert_exit(1, "such as topic:prices/NAME");

    assert_eq!(cli.run_checked("status"), "nothing has been spooled\n");
    assert!(!cli.path("data").exists());
}

#[test]
fn receive_acknowledges_nothing_when_stdout_is_closed_or_full() {
    let cli = CliFixture::new();
    cli.run_with_stdin("send q", format_numbers(0..100)).assert_success();

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    for stdout in [Stdio::from(writer), File::create("/dev/full").unwrap().into()] {
        run_command(cli.create_command("receive q --idle 5s").stdout(stdout)).assert_exit_code(1);
    }
    let script = "\"$0\" receive q --idle 5s >&-";
    run_command(cli.create_program_command("sh").args(["-c", script, LINA_PATH]))
        .assert_exit_code(1);

    assert_eq!(cli.run_checked("receive q --idle 100ms"), format_numbers(0..100));
}

#[test]
fn password_is_absent_from_output_and_files() {
    let cli = CliFixture::with_unreachable_broker();
    let commands = [
        "send q a --wait 300ms",
        "flush --timeout 300ms",
        "status q",
        "status q --json",
        "receive q --idle 100ms",
        "--help",
    ];
    for arguments in commands {
        let output = cli.run(arguments);
        let all_output = format!("{}{}", output.stderr, String::from_utf8_lossy(&output.stdout));
        assert!(!all_output.is_empty(), "{arguments} printed nothing");
        assert_not_contains(&all_output, "hunter2");
    }

    for path in list_files_recursively(cli.directory.path()) {
        assert_not_contains(&path.to_string_lossy(), "hunter2");
        assert_not_contains(&String::from_utf8_lossy(&std::fs::read(&path).unwrap()), "hunter2");
    }
}

#[test]
fn send_exits_when_reader_of_ids_closes_pipe() {
    let cli = CliFixture::new();
    let script = r#"yes | "$0" send q --print-ids --wait 0s | head -n 1"#;
    let output = run_command(cli.create_program_command("sh").args(["-c", script, LINA_PATH]));
    assert_contains(&output.stderr, "cannot write to stdout");
}

#[test]
fn spool_with_newer_format_is_rejected_without_affecting_other_spools() {
    let cli = CliFixture::new();
    cli.run_checked("send old a");
    cli.run_checked("send new a");
    let label_path = &list_files_recursively(&cli.path("data/spools"))[0];
    std::fs::write(label_path, "lina-spool 2\n?").unwrap();

    for arguments in ["send new a", "status", "flush", "flush new"] {
        cli.run(arguments).assert_exit(1, "format 2");
    }
    cli.run_checked("flush old");
    cli.run_checked("status old");
}

#[cfg(feature = "kafka")]
#[test]
fn send_exits_cleanly_during_kafka_client_startup() {
    let cli =
        CliFixture::with_broker(format!("kafka://127.0.0.1:{}", lina_testbed::find_free_port()));
    for iteration in 0..100 {
        cli.run_checked(&format!("send q x --wait {}ms", iteration % 6));
    }
}
