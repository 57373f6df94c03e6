//! Measures the `lina` command.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Instant;

use super::cases::Scenario;
use super::job::Job;
use super::library::{EchoWorker, prepare_dead_letters};
use crate::support::get_lina_path;

pub fn measure_command(job: &Job) {
    let queue = job.format_queue_name(0);
    let message_count = job.input.message_count;
    match job.input.scenario {
        Scenario::DeadLetters => {
            prepare_dead_letters(job);
            let arguments = ["dead", "list", &queue, "--jsonl"];
            assert_eq!(run_step(job, "list", &arguments, Stdio::null()), message_count);
            run_step(job, "replay", &["dead", "replay", &queue], Stdio::null());
        }
        Scenario::Calls => {
            let _worker = EchoWorker::start(job);
            let arguments = ["send-all", &queue, "--jsonl", "--timeout", "10m"];
            assert_eq!(run_step(job, "call", &arguments, create_input_file(job)), message_count);
        }
        _ => {
            let arguments = ["send", &queue, "--jsonl", "--wait", "10m"];
            run_step(job, "send", &arguments, create_input_file(job));
            let arguments = ["receive", &queue, "--jsonl", "--count", &message_count.to_string()];
            assert_eq!(run_step(job, "receive", &arguments, Stdio::null()), message_count);
        }
    }
}

/// Writes all messages of `job` to a JSON Lines file, and opens the file for use as stdin.
fn create_input_file(job: &Job) -> Stdio {
    let path = job.data_directory.join("lines");
    std::fs::write(&path, job.format_json_lines(0..job.input.message_count)).unwrap();
    Stdio::from(File::open(path).unwrap())
}

/// Runs `lina` with `arguments`, and prints its rate. Returns the number of lines on its stdout.
pub fn run_step(job: &Job, step: &str, arguments: &[&str], stdin: Stdio) -> u64 {
    let mut command = Command::new(get_lina_path());
    command.args(arguments).env("LINA_DATA", &job.data_directory);
    if let Some(url) = &job.broker_url {
        command.env("LINA_BROKER", url);
    }

    let started = Instant::now();
    let mut child =
        command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    job.monitor_memory(child.id());
    let mut stdout = BufReader::with_capacity(1 << 16, child.stdout.take().unwrap());
    let mut line_count = 0;
    while stdout.skip_until(b'\n').unwrap() > 0 {
        line_count += 1;
    }

    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    job.print_rate(step, started);
    line_count
}
