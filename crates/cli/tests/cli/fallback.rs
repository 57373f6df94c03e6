//! Diagnostics for an omitted `--broker` and for a misspelled queue name.

use crate::support::*;

const FALLBACK_WARNING: &str = "using the embedded queue";

#[test]
fn commands_name_both_targets_when_spool_is_bound_to_broker() {
    let mut cli = CliFixture::with_unreachable_broker();
    for destination in ["q", "topic:t"] {
        let output = cli.run(&format!("send {destination} a --wait 0s"));
        assert_not_contains(&output.stderr, FALLBACK_WARNING);
    }
    let target = cli.get_spool_status()["target"].as_str().unwrap().to_owned();

    cli.broker_url.clear();
    for arguments in [
        "send q a",
        "flush q",
        "receive q --peek",
        "receive q.dead --idle 1ms",
        "receive topic:t/s --idle 1ms",
        "work q --idle 1ms -- true",
        "send-all q a --timeout 1ms",
        "sink q --name n --database sqlite::memory: --sql SELECT(1) --idle 1ms",
        "dead list q",
        "status q",
        "declare q",
        "bridge q --to memory: --idle 1ms",
        "spool show q",
    ] {
        let stderr = cli.run(arguments).stderr;
        let warnings: Vec<_> =
            stderr.lines().filter(|line| line.contains(FALLBACK_WARNING)).collect();
        assert!(warnings.len() == 1 && warnings[0].ends_with(&target), "{arguments}: {stderr}");
    }

    for arguments in
        ["send other a", "send q a --broker file:other", &format!("spool show q --from {target}")]
    {
        assert_eq!(cli.run(arguments).assert_success().stderr, "", "{arguments}");
    }
}

#[test]
fn commands_report_unknown_queue_name() {
    let cli = CliFixture::new();
    cli.run_checked("declare orders");
    assert_eq!(cli.run_checked("receive orders --peek"), "");
    cli.run("receive odrers --peek").assert_exit(1, "no such queue: odrers on embedded");
    cli.run("flush odrers").assert_exit(0, "there is no spool for odrers");
    cli.run("spool verify odrers").assert_exit(0, "there is no spool for odrers");
}
