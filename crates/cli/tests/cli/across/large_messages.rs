//! Large message bodies, which pass through a blob store.

use std::io::{BufRead, BufReader, Write};
use std::process::ChildStdin;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

use lina_testbed::{Broker, Kind, S3, wait_until};

use crate::support::*;

const MESSAGE_COUNT: u64 = 151;
const LARGE_BODY_BYTES: usize = 60 << 20;

/// Returns the body of message `number`. Every third body is large.
fn create_body(number: u64) -> Vec<u8> {
    let pattern = format!("{number:07} ").into_bytes();
    let repeat_count = if number % 3 == 1 { LARGE_BODY_BYTES / pattern.len() } else { 1 };
    pattern.repeat(repeat_count)
}

/// Writes one line per message, from `first_number` until the last message or a write error.
fn write_bodies(input: &mut ChildStdin, first_number: u64) -> std::io::Result<()> {
    for number in first_number..MESSAGE_COUNT {
        input.write_all(&create_body(number))?;
        input.write_all(b"\n")?;
    }
    Ok(())
}

/// A transfer of all messages, during which the sender and the receiver are each killed once.
struct Transfer {
    cli: CliFixture,
    /// All numbers below this count have been received.
    received_count: AtomicU64,
    /// The largest resident set size of any sender or receiver.
    peak_memory_kib: AtomicU64,
}

impl Transfer {
    fn record_peak_memory(&self, process: &ChildProcess) {
        let status = std::fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM:")).unwrap();
        let peak_kib = line.split_whitespace().nth(1).unwrap().parse().unwrap();
        self.peak_memory_kib.fetch_max(peak_kib, SeqCst);
    }

    fn run_senders(&self) {
        let mut accepted_count = 0;
        for kill_at_count in [40, MESSAGE_COUNT] {
            let mut sender =
                ChildProcess::spawn_piped(&mut self.cli.create_command("send files --print-ids"));
            let mut input = sender.take_stdin();
            let mut ids = BufReader::new(sender.take_stdout()).lines();
            let writer_thread = thread::spawn(move || {
                // The write fails when the sender is killed.
                let _ = write_bodies(&mut input, accepted_count);
                // Keep stdin open until the join, because the sender exits at the end of its input.
                input
            });

            let remaining_count = (kill_at_count - accepted_count) as usize;
            accepted_count += ids.by_ref().take(remaining_count).count() as u64;
            if kill_at_count == MESSAGE_COUNT {
                wait_until("all messages are received", || {
                    self.received_count.load(SeqCst) == MESSAGE_COUNT
                });
            }

            self.record_peak_memory(&sender);
            drop(sender);
            writer_thread.join().unwrap();
        }
    }

    fn run_receivers(&self) {
        for kill_at_count in [80, MESSAGE_COUNT] {
            let mut receiver =
                ChildProcess::spawn_piped(&mut self.cli.create_command("receive files --ordered"));
            let mut output = BufReader::with_capacity(1 << 20, receiver.take_stdout());
            let mut running_receiver = Some(receiver);

            // Keep reading after the kill: every complete line in the pipe counts as received.
            let mut line = Vec::new();
            while output.read_until(b'\n', &mut line).is_ok() && line.pop() == Some(b'\n') {
                let number: u64 = str::from_utf8(&line[..7]).unwrap().parse().unwrap();
                let expected = self.received_count.load(SeqCst);
                assert!(number <= expected, "{number} arrived before {expected}");
                assert!(line == create_body(number), "the body of message {number} is corrupt");
                self.received_count.fetch_max(number + 1, SeqCst);
                line.clear();

                if number + 1 >= kill_at_count
                    && let Some(receiver) = running_receiver.take()
                {
                    self.record_peak_memory(&receiver);
                    drop(receiver);
                }
            }
        }
    }
}

#[test]
#[ignore = "needs NATS"]
fn large_and_small_messages_survive_kills_in_bounded_memory() {
    let config = format!(
        "broker = '{}'\nblob_store = 'blobs'\nsend_timeout = '10m'",
        Broker::shared(Kind::Nats).url()
    );
    let transfer = Transfer {
        cli: CliFixture::with_config(&config),
        received_count: AtomicU64::new(0),
        peak_memory_kib: AtomicU64::new(0),
    };
    thread::scope(|scope| {
        scope.spawn(|| transfer.run_senders());
        transfer.run_receivers();
    });

    let peak_memory_kib = transfer.peak_memory_kib.load(SeqCst);
    assert!(
        peak_memory_kib < 512 << 10,
        "peak memory is {peak_memory_kib} KiB, expected < 512 MiB"
    );
}

#[test]
#[ignore = "needs NATS and moto"]
fn blobs_are_uploaded_after_s3_outage_and_pruned_by_prefix() {
    let s3 = S3::create_stopped();
    let broker_url = Broker::shared(Kind::Nats).url();
    let create_fixture = |prefix| {
        CliFixture::with_config(&format!(
            "broker = '{broker_url}'\nblob_store = '{}'",
            s3.url(prefix)
        ))
    };
    let cli = create_fixture("ours");
    let other_prefix_cli = create_fixture("theirs");
    let input = format!("a\n{}\nb\n", "x".repeat(3 << 20));

    let output =
        cli.run_with_stdin("send s3", &input).assert_exit(0, "the blob store s3://blobs/ours");
    assert_not_contains(&output.stderr, "hunter2");
    s3.start();
    cli.run_checked("flush");
    assert!(cli.run_checked("receive s3 --count 3") == input);

    cli.run_with_stdin("send s3", &input).assert_success();
    assert_eq!(other_prefix_cli.run_checked("receive s3 --count 2"), "a\nb\n");
    assert_contains(&other_prefix_cli.run_checked("dead list s3"), "is missing");

    // S3 modification times have a resolution of one second.
    wait_until("the blob is old enough to prune", || {
        let output = cli.run("blobs prune --older-than 0s").assert_success();
        !output.stderr.contains("delete 0 blobs")
    });
    other_prefix_cli.run("blobs prune --older-than 0s --yes").assert_exit(0, "deleted 0 blobs");
    cli.run("blobs prune --older-than 0s").assert_exit(0, "--yes would delete 1 blob of 3.0 MiB");
    cli.run("blobs prune --older-than 0s --yes").assert_exit(0, "deleted 1 blob");
    cli.run("blobs prune --older-than 0s").assert_exit(0, "delete 0 blobs");
}
