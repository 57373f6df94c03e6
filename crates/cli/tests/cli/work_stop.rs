//! The effect of stopping `lina work` on running commands and their messages.
#![cfg(target_os = "linux")]

use lina_testbed::wait_until;
use rustix::process::Signal;

use crate::support::*;

/// A script that starts a child that ignores termination signals, and writes its pid to `child`.
const START_CHILD_SCRIPT: &str = "(trap '' HUP INT TERM IO; exec sleep 600) & echo $! > child;";

fn wait_for_child_pid(cli: &CliFixture) -> u32 {
    wait_until("the child has started", || cli.read_file("child").ends_with('\n'));
    let pid = cli.read_file("child").trim().parse().unwrap();
    std::fs::remove_file(cli.path("child")).unwrap();
    pid
}

/// Returns true if process `pid` has exited, or has SIGKILL pending and so cannot run again.
fn is_killed(pid: u32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let pending_mask = status.lines().find_map(|line| line.strip_prefix("ShdPnd:"));
    let pending_mask = u64::from_str_radix(pending_mask.unwrap_or("0").trim(), 16).unwrap();
    pending_mask & (1 << (Signal::KILL.as_raw() - 1)) != 0
        || matches!(get_process_state(pid), None | Some('Z' | 'X'))
}

/// Sends SIGTERM until `worker` exits, because pending signals coalesce. Returns the exit code.
fn force_stop(worker: &mut ChildProcess) -> Option<i32> {
    wait_until("the worker has exited", || {
        worker.send_signal(Signal::TERM);
        worker.child.try_wait().unwrap().is_some()
    });
    worker.wait_for_exit()
}

#[test]
fn process_group_is_killed_before_sigkilled_work_is_reaped() {
    let cli = CliFixture::new();
    cli.run_checked("send q a");
    let worker = cli.spawn(&format!("work q --ordered -- {START_CHILD_SCRIPT} wait"));
    let child_pid = wait_for_child_pid(&cli);
    assert!(!is_killed(child_pid));
    drop(worker);
    assert!(is_killed(child_pid));
}

#[test]
fn background_child_of_successful_command_runs_until_work_ends() {
    let cli = CliFixture::new();
    cli.run_checked("send q a b");
    let worker = cli.spawn(&format!(
        "work q -- if [ $(cat) = a ]; then {START_CHILD_SCRIPT} else touch done; fi"
    ));
    let child_pid = wait_for_child_pid(&cli);
    wait_until("the next command has run", || cli.path("done").exists());
    assert!(!is_killed(child_pid));
    drop(worker);
    assert!(is_killed(child_pid));
}

#[test]
fn background_child_of_failed_command_is_killed_before_retry() {
    let cli = CliFixture::new();
    cli.run_checked("send q a");
    let script =
        format!("if [ $LINA_ATTEMPT = 1 ]; then {START_CHILD_SCRIPT} exit 1; fi; touch retried");
    let _worker = cli.spawn(&format!("work q --backoff 1ms -- {script}"));
    wait_until("the retry has run", || cli.path("retried").exists());
    assert!(is_killed(wait_for_child_pid(&cli)));
}

#[test]
fn forced_stops_kill_process_group_and_do_not_count_as_crashes() {
    let cli = CliFixture::new();
    cli.run_checked("send q a");
    for _ in 0..5 {
        let mut worker = cli.spawn(&format!("work q -- {START_CHILD_SCRIPT} wait"));
        let child_pid = wait_for_child_pid(&cli);
        assert_eq!(force_stop(&mut worker), Some(1));
        assert!(is_killed(child_pid));
    }
    assert_eq!(cli.run_checked("work q --idle 200ms -- cat"), "a");
}

#[test]
fn grace_timeout_kills_command_and_exits_with_1() {
    let cli = CliFixture::new();
    cli.run_checked("send q a");
    for _ in 0..5 {
        let script = format!("{START_CHILD_SCRIPT} kill $PPID; wait");
        cli.run(&format!("work q --grace 100ms -- {script}"))
            .assert_exit(1, "--grace 100ms has elapsed");
        assert!(is_killed(wait_for_child_pid(&cli)));
    }
    assert_eq!(cli.run_checked("work q --grace 10m -- kill $PPID; cat"), "a");
    assert_eq!([cli.get_broker_field("q", "ready"), cli.get_broker_field("q", "dead")], [0, 0]);
}

#[test]
fn command_runs_past_library_grace_period_after_sigterm() {
    let cli = CliFixture::new();
    cli.run_checked("send q a");
    // The library's default grace period is 30 s.
    assert_eq!(cli.run_checked("work q -- kill $PPID; sleep 31; cat"), "a");
    assert_eq!(cli.get_broker_field("q", "ready"), 0);
}

#[test]
fn grace_timeout_ends_sink_with_running_statement() {
    let cli = CliFixture::new();
    cli.run_checked("send q a");
    let endless_sql = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n WHERE ? = 'a') SELECT count(*) FROM n";
    let mut command =
        cli.create_command("sink q --name n --database sqlite:sink.db?mode=rwc --grace 100ms");
    let mut sink = ChildProcess::spawn(command.args(["--sql", endless_sql, "--bind", "body"]));
    wait_until("the sink has received the message", || cli.get_broker_field("q", "held") == 1);

    sink.send_signal(Signal::TERM);
    assert_eq!(sink.wait_for_exit(), Some(1));
    assert_eq!(cli.get_broker_field("q", "ready"), 1);
}
