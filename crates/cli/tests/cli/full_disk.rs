//! Writes that fail because of a full disk or a file size limit.

use crate::support::*;

#[test]
#[ignore = "needs a small file system in LINA_SMALL_DISK"]
fn send_reports_full_disk_and_succeeds_after_space_is_freed() {
    let small_disk =
        std::env::var_os("LINA_SMALL_DISK").expect("LINA_SMALL_DISK is not set: use scripts/test");
    for durability in ["disk", "process"] {
        let queue_directory = tempfile::tempdir().unwrap();
        let mut cli = CliFixture {
            directory: tempfile::tempdir_in(&small_disk).unwrap(),
            broker_url: create_unreachable_broker_url(),
        };
        let send_arguments = format!("send q --print-ids --wait 0s --durability {durability}");
        // Returns the number of accepted messages.
        let send_until_full = |first_number: u64| {
            let output = cli.run_with_stdin(&send_arguments, format_numbers(first_number..500_000));
            output.assert_exit(1, "No space left").into_stdout_text().lines().count() as u64
        };

        cli.write_file("filler", vec![1; 4 << 20]);
        let mut accepted_count = send_until_full(0);
        assert!(accepted_count > 10_000);
        assert_eq!(cli.get_spool_status()["waiting"], accepted_count);
        accepted_count += send_until_full(accepted_count);

        std::fs::remove_file(cli.path("filler")).unwrap();
        let total_count = accepted_count + 10_000;
        cli.run_with_stdin(&send_arguments, format_numbers(accepted_count..total_count))
            .assert_success();
        let queue_url = format!("file:{}", queue_directory.path().display());
        cli.run_checked(&format!("spool move q --to {queue_url}"));
        cli.broker_url = queue_url;

        // Forwarding must work while the spool's disk is full.
        assert!(std::fs::write(cli.path("filler"), vec![1; 16 << 20]).is_err());
        cli.run_checked("flush");
        assert!(cli.run_checked("receive q --idle 200ms") == format_numbers(0..total_count));
    }
}

#[test]
fn receive_leaves_no_partial_line_after_short_write() {
    let cli = CliFixture::new();
    cli.run_with_stdin("send q --wait 60s", format_numbers(100_000..110_000)).assert_success();

    // Only `out` reaches the file size limit of 32 MiB, because the queue's files are smaller.
    cli.write_file("out", vec![b'\n'; (32 << 20) - 10_000]);
    let run_receive = |setup_script| {
        let script = format!("{setup_script} '{LINA_PATH}' receive q --idle 200ms >> out");
        run_command(cli.create_program_command("bash").args(["-c", &script]))
    };
    assert_ne!(run_receive("trap '' XFSZ; ulimit -f 32768;").exit_code, Some(0));
    run_receive("").assert_success();
    assert!(cli.read_file("out").trim_start() == format_numbers(100_000..110_000));
}
