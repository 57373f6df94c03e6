//! The cases that need more than one process.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use lina::{Durability, Lina, Message};

use super::producer::{create_discarding_builder, create_offline_builder, open_producer};
use crate::measure::{Sample, read_memory_mib};
use crate::support::{
    block_on, create_temp_directory, generate_body, generate_text, get_lina_path,
};

const BACKLOG_BYTES: usize = 10_000_000_000;
const LINES_PER_WRITE: u64 = 1000;

fn create_lina_command(data_directory: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(get_lina_path());
    command
        .arg("--data")
        .arg(data_directory)
        .args(arguments)
        .env_remove("LINA_BROKER")
        .env_remove("LINA_CONFIG");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    command
}

/// Returns the number of messages in about 400 MB, allowing 100 bytes of overhead for each.
pub fn compute_piped_message_count(body_size: usize) -> u64 {
    (400_000_000 / (body_size as u64 + 100)).next_multiple_of(LINES_PER_WRITE)
}

pub fn measure_send_from_pipe(body_size: usize) -> Sample {
    let directory = create_temp_directory();
    let message_count = compute_piped_message_count(body_size);
    let lines = format!("{}\n", generate_text(body_size)).repeat(LINES_PER_WRITE as usize);

    let started = Instant::now();
    let mut sender =
        create_lina_command(directory.path(), &["send", "q", "--wait", "0s"]).spawn().unwrap();
    for _ in 0..message_count / LINES_PER_WRITE {
        sender.stdin.as_mut().unwrap().write_all(lines.as_bytes()).unwrap();
    }
    assert!(sender.wait().unwrap().success());
    Sample::from_count(message_count, started.elapsed())
}

/// Measures the time from `send` in this process until `lina receive` prints the message.
pub fn measure_idle_latency(body_size: usize) -> Sample {
    const WARM_UP_COUNT: usize = 10;
    const MEASURED_COUNT: usize = 200;
    let directory = create_temp_directory();
    let body = generate_body(body_size);
    let total_count = WARM_UP_COUNT + MEASURED_COUNT;
    let mut receiver = create_lina_command(directory.path(), &["receive", "q", "--count"])
        .arg(total_count.to_string())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(receiver.stdout.take().unwrap()).lines();
    let builder = Lina::builder().data(&directory);
    let producer = lina::blocking::Lina::open(builder).unwrap().producer("q").unwrap();

    let mut latencies = Vec::new();
    for _ in 0..total_count {
        std::thread::sleep(Duration::from_millis(15));
        let started = Instant::now();
        producer.send(Message::new(body.clone())).unwrap();
        lines.next().unwrap().unwrap();
        latencies.push(started.elapsed());
    }
    receiver.wait().unwrap();

    latencies.drain(..WARM_UP_COUNT);
    let sample = Sample::from_latencies(MEASURED_COUNT as u64, latencies.iter().sum(), latencies);
    Sample { custom_value: sample.p99_micros / 1000.0, ..sample }
}

/// Sends to a spool in `TMPDIR` until the process is killed. Prints a line when the backlog
/// reaches `BACKLOG_BYTES`.
pub fn fill_spool_until_killed(body_size: usize) -> Sample {
    block_on(async {
        let producer = open_producer(create_offline_builder(&std::env::temp_dir())).await;
        let body = generate_body(body_size);
        for number in 0.. {
            producer.send(Message::new(body.clone())).await.unwrap();
            if number == BACKLOG_BYTES / body_size {
                println!("full");
            }
        }
        unreachable!()
    })
}

/// Leaves a spool of `BACKLOG_BYTES` in `TMPDIR`, whose writer was killed while it was sending.
fn create_crashed_spool(body_size: usize) {
    let mut writer = Command::new(std::env::current_exe().unwrap())
        .args(["measure", "spool", "fill", &body_size.to_string()])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::new(writer.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    writer.kill().unwrap();
    writer.wait().unwrap();
}

/// Measures the milliseconds needed to open a large spool after a crash.
pub fn measure_reopen(body_size: usize) -> Sample {
    create_crashed_spool(body_size);
    block_on(async {
        let started = Instant::now();
        let builder = create_discarding_builder(&std::env::temp_dir(), Durability::Disk);
        let _producer = open_producer(builder).await;
        Sample::from_custom_value(started.elapsed().as_secs_f64() * 1000.0)
    })
}

/// Measures the rate and the peak memory usage of forwarding a large spool after a crash.
pub fn measure_drain(body_size: usize) -> Sample {
    create_crashed_spool(body_size);
    block_on(async {
        let started = Instant::now();
        let builder = create_discarding_builder(&std::env::temp_dir(), Durability::Disk);
        let producer = open_producer(builder).await;
        let mut peak_memory_mib = 0.0_f64;
        while producer.flush(Duration::from_millis(10)).await.is_err() {
            peak_memory_mib = peak_memory_mib.max(read_memory_mib());
        }

        let forwarded_count = producer.backlog().forwarded;
        assert!(forwarded_count > (BACKLOG_BYTES / body_size) as u64);
        let sample = Sample::from_count(forwarded_count, started.elapsed());
        Sample { custom_value: peak_memory_mib, ..sample }
    })
}
