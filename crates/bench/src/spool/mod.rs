//! The suite `spool`: sending, the embedded queue, and a large backlog.

mod apalis;
mod logs;
mod processes;
pub mod producer;

use std::time::Duration;

use lina::Durability::{Disk, Process};

use crate::measure::{LoopTimer, Sample};
use crate::report::{Case, Goal, run_cases};
use crate::support::block_on;

/// Logs that survive a process crash but do not sync, like `Durability::Process`.
const UNSYNCED_LOGS: &[&str] = &["yaque", "walrus", "commitlog"];
const GROWING_LOGS: &[&str] = &["yaque-growing", "walrus-growing", "commitlog-growing"];
const GROWING_BACKLOG_BYTES: usize = 2_000_000_000;

fn list_cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for body_size in [100, 1024, 64 << 10] {
        let create_goal =
            |min_ratio| if body_size > 1024 { Goal::ReportOnly } else { Goal::MinRate(min_ratio) };
        cases.extend([
            Case::new(
                "Disk, 64 senders",
                body_size,
                "lina-64",
                create_goal(2.5),
                &["okaywal-64", "raft-engine-64"],
            ),
            Case::new("Disk, one sender", body_size, "lina-1", create_goal(0.9), &["fdatasync"]),
            Case::new(
                "Disk, pipelining",
                body_size,
                "lina-enqueue",
                create_goal(10.0),
                &["okaywal-64"],
            ),
            Case::new(
                "Process, keeping up",
                body_size,
                "lina-process",
                create_goal(3.0),
                UNSYNCED_LOGS,
            ),
            Case::new(
                "Process, growing backlog",
                body_size,
                "lina-growing",
                create_goal(if body_size == 100 { 2.0 } else { 1.3 }),
                GROWING_LOGS,
            ),
            Case::new(
                "lina send from a pipe",
                body_size,
                "lina-send",
                create_goal(0.5),
                &["lina-enqueue-embedded"],
            ),
        ]);
    }
    cases.extend([
        Case::new(
            "Blocking, one sender",
            1024,
            "lina-blocking-1",
            Goal::ReportOnly,
            &["fdatasync"],
        ),
        Case::new(
            "Blocking, 64 threads",
            1024,
            "lina-blocking-64",
            Goal::ReportOnly,
            &["okaywal-64"],
        ),
        Case::new(
            "Embedded, send to handled",
            1024,
            "lina-embedded",
            Goal::MinRate(5.0),
            &["apalis"],
        ),
        Case::new(
            "Embedded, idle latency",
            1024,
            "lina-between-processes",
            Goal::Below(5.0, "ms at p99"),
            &[],
        ),
        Case::new("10 GB backlog, opening", 1024, "lina-reopen", Goal::Below(1000.0, "ms"), &[]),
        Case::new(
            "10 GB backlog, draining",
            1024,
            "lina-drain",
            Goal::Below(64.0, "MiB of heap"),
            &[],
        ),
    ]);
    cases
}

pub fn run_suite(filters: &[&str]) -> bool {
    run_cases("spool", list_cases(), filters, |_, measure| measure(None))
}

pub fn measure_contender(contender: &str, body_size: usize) -> Sample {
    let stride = if body_size > 1024 { 1 } else { 64 };
    let backlog_message_count = (GROWING_BACKLOG_BYTES / body_size) as u64;
    let create_backlog_timer = |max_seconds| {
        let max_duration = Duration::from_secs(max_seconds);
        LoopTimer::new(Duration::ZERO, max_duration, backlog_message_count, stride)
    };

    match contender {
        "lina-1" => block_on(producer::measure_senders(Disk, 1, body_size, 1)),
        "lina-64" => block_on(producer::measure_senders(Disk, 64, body_size, 1)),
        "lina-process" => block_on(producer::measure_senders(Process, 1, body_size, stride)),
        "lina-enqueue" => block_on(producer::measure_pipelined(body_size, stride)),
        "lina-enqueue-embedded" => {
            let message_count = processes::compute_piped_message_count(body_size);
            block_on(producer::measure_pipelined_to_embedded(body_size, message_count))
        }
        "lina-growing" => {
            block_on(producer::measure_growing_backlog(body_size, || create_backlog_timer(600)))
        }
        "lina-blocking-1" => producer::measure_blocking_senders(1, body_size),
        "lina-blocking-64" => producer::measure_blocking_senders(64, body_size),
        "lina-embedded" => block_on(producer::measure_end_to_end(body_size)),
        "lina-send" => processes::measure_send_from_pipe(body_size),
        "lina-between-processes" => processes::measure_idle_latency(body_size),
        "lina-reopen" => processes::measure_reopen(body_size),
        "lina-drain" => processes::measure_drain(body_size),
        // The child process of `lina-reopen` and `lina-drain`.
        "fill" => processes::fill_spool_until_killed(body_size),
        "fdatasync" => logs::measure_overwrite_and_sync(body_size),
        "okaywal-64" => logs::measure_okaywal(body_size),
        "raft-engine-64" => logs::measure_raft_engine(body_size),
        "apalis" => block_on(apalis::measure_end_to_end(body_size)),
        _ => match contender.strip_suffix("-growing") {
            // A peer stops after 3 s even if the backlog is incomplete. This favours the peer,
            // which then avoids the kernel's writeback throttling.
            Some(log_name) => logs::measure_append(log_name, body_size, || create_backlog_timer(3)),
            None => logs::measure_append(contender, body_size, || LoopTimer::with_stride(stride)),
        },
    }
}
