//! Stop signals, terminal job control, and the process state that `work` commands inherit.
#![cfg(target_os = "linux")]

use std::os::unix::process::CommandExt;
use std::process::Stdio;

use lina_testbed::wait_until;
use rustix::process::Signal;

use crate::support::*;

/// Starts `yes | lina send`, and returns both processes. The endless input keeps the sender in a
/// write transaction almost all the time.
fn start_busy_sender(cli: &CliFixture) -> (ChildProcess, ChildProcess) {
    let mut input_process =
        ChildProcess::spawn(cli.create_program_command("yes").stdout(Stdio::piped()));
    let mut command = cli.create_command("send q --max-spool 1MiB --send-timeout 10m");
    // The test's process group may be orphaned, and the kernel discards terminal stop signals in
    // such a group.
    command.process_group(0).stdin(input_process.take_stdout()).stderr(Stdio::null());
    let sender = ChildProcess::spawn(&mut command);
    wait_until("the sender has forwarded a message", || {
        cli.get_spool_status()["forwarded"].as_u64() > Some(0)
    });
    (input_process, sender)
}

fn stop_process(process: &ChildProcess, signal: Signal) {
    process.send_signal(signal);
    wait_until("the process is stopped", || get_process_state(process.pid()) == Some('T'));
}

/// Resumes `sender`, and waits until it has forwarded more messages.
fn resume_sender(cli: &CliFixture, sender: &ChildProcess) {
    let forwarded_count = cli.get_spool_status()["forwarded"].as_u64();
    sender.send_signal(Signal::CONT);
    wait_until("the sender has forwarded more messages", || {
        cli.get_spool_status()["forwarded"].as_u64() > forwarded_count
    });
}

#[test]
fn terminal_stop_signal_leaves_embedded_queue_unlocked() {
    let cli = CliFixture::new();
    cli.run_checked("send q a");
    let (_input_process, sender) = start_busy_sender(&cli);
    for (index, signal) in
        [Signal::TSTP, Signal::TTIN, Signal::TTOU].repeat(4).into_iter().enumerate()
    {
        // SIGCONT cancels a stop that is still deferred.
        sender.send_signal(signal);
        resume_sender(&cli, &sender);
        stop_process(&sender, signal);
        cli.run_checked(&format!("declare other-{index}"));
        resume_sender(&cli, &sender);
    }
}

#[test]
fn lock_error_names_pid_of_sigstopped_process() {
    let cli = CliFixture::new();
    cli.run_checked("send q a");
    let (_input_process, sender) = start_busy_sender(&cli);
    wait_until("the sender is stopped inside a transaction", || {
        resume_sender(&cli, &sender);
        stop_process(&sender, Signal::STOP);
        cli.run("declare other").exit_code == Some(1)
    });

    let expected = format!("process {} is stopped and holds the lock", sender.pid());
    cli.run("declare other").assert_exit(1, &expected);
    resume_sender(&cli, &sender);
}

#[test]
fn background_send_stops_on_terminal_read_and_resumes_in_foreground() {
    let cli = CliFixture::new();
    let script = r#"set -m; "$1" send q & wait $!; echo $? > status; fg"#;
    cli.write_file("job.sh", script);
    cli.run_script(r#"printf 'a\n\004' | script -qec "bash job.sh '$0'" /dev/null"#)
        .assert_success();
    assert_eq!(cli.read_file("status"), format!("{}\n", 128 + Signal::TTIN.as_raw()));
    assert_eq!(cli.run_checked("receive q --peek"), "a\n");
}

#[test]
fn work_command_inherits_signal_mask_and_descriptor_limit() {
    let cli = CliFixture::new();
    cli.run_checked("send q a");
    let probe = "grep -h -e SigBlk -e 'open files' /proc/self/status /proc/self/limits";
    let run_probe = |prefix| {
        let output = cli.run_script(&format!("ulimit -Sn 200; {prefix} {probe}"));
        output.assert_success().into_stdout_text()
    };
    assert_eq!(run_probe("lina work q --idle 200ms --"), run_probe(""));
}
