//! `lina bench`: measures the send and consume throughput of the configured disk and broker.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use futures_util::future::try_join_all;
use lina::{Lina, Message, Producer};
use tempfile::TempDir;

use super::Exit;
use crate::fallback::EMBEDDED_TARGET;
use crate::global_args::GlobalArgs;
use crate::output::{Output, print_status};
use crate::value_parsers::parse_duration;

/// The number of concurrent senders and the label of each send phase.
const SEND_PHASES: [(u64, &str); 2] = [(1, "send, 1 sender"), (64, "send, 64 senders")];
// These limits keep a fast disk from building a backlog that a slow broker cannot drain in time.
const MAX_BYTES_PER_PHASE: u64 = 128 << 20;
const MAX_MESSAGES_PER_PHASE: u64 = 128_000;
const BROKER_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Args)]
pub struct BenchArgs {
    /// Size of each message body
    #[arg(long, default_value = "1KiB", value_name = "SIZE")]
    size: ByteSize,
    /// Duration of each send phase
    #[arg(long, default_value = "2s", value_name = "DURATION", value_parser = parse_duration)]
    duration: Duration,
}

pub async fn run_subcommand(global: GlobalArgs, args: BenchArgs) -> Result<Exit> {
    ensure!(
        args.size.as_u64() <= Message::MAX_BODY_BYTES as u64,
        "--size {} is larger than the limit of 64 MiB",
        args.size
    );
    let mut output = Output::open_stdout()?;
    let stop = crate::signals::install_stop_handler()?;

    // A subdirectory of the data directory is on the same disk, and keeps the benchmark's spool out
    // of `lina status`.
    let temp_directory = global
        .create_builder()
        .open()
        .await?
        .data_directory()
        .map(create_temp_directory)
        .transpose()?;
    let mut builder = global.create_builder();
    if let Some(temp_directory) = &temp_directory {
        builder = builder.data(temp_directory);
    }
    let lina = builder.open().await?;
    let queue = format!("lina-bench-{:08x}", rand::random::<u32>());
    lina.declare(&queue, None).await?;

    output.write_line(format_args!(
        "Body size {}, queue {queue} on {}",
        args.size,
        lina.target()
    ))?;
    let result = stop.run_until_cancelled(run_benchmark(&lina, &queue, &args, &mut output)).await;

    // Shut down before deleting the queue, because a running forwarder would recreate it.
    lina.shutdown(Duration::ZERO).await;
    let cleanup_client = if lina.target() == EMBEDDED_TARGET {
        lina
    } else {
        global.create_builder().open().await?
    };
    for queue in [format!("{queue}.dead"), queue] {
        if let Err(error) = cleanup_client.delete_queue(&queue).await {
            print_status!("delete the queue {queue} on the broker manually: {error}");
        }
    }

    result.context("stopped by a signal")??;
    Ok(Exit::Success)
}

fn create_temp_directory(parent: &Path) -> Result<TempDir> {
    std::fs::create_dir_all(parent)
        .and_then(|()| tempfile::tempdir_in(parent))
        .with_context(|| format!("cannot create a directory in {}", parent.display()))
}

async fn run_benchmark(
    lina: &Lina,
    queue: &str,
    args: &BenchArgs,
    output: &mut Output,
) -> Result<()> {
    let body_size = args.size.as_u64();
    let producer = lina.producer(queue).await?;
    let message = Message::new(vec![b'x'; body_size as usize]);
    let max_count = (MAX_BYTES_PER_PHASE / body_size.max(1)).min(MAX_MESSAGES_PER_PHASE);

    let mut sent_count = 0;
    for (max_sender_count, label) in SEND_PHASES {
        let sender_count = max_sender_count.min(max_count);
        let started_at = Instant::now();
        let deadline = started_at + args.duration;
        let senders = (0..sender_count)
            .map(|_| send_messages(&producer, &message, max_count / sender_count, deadline));
        let mut latencies = try_join_all(senders).await?.concat();
        let send_time = started_at.elapsed();

        producer.flush(BROKER_TIMEOUT).await?;
        let confirm_time = started_at.elapsed();
        ensure!(producer.backlog().parked == 0, "the broker rejects bodies of {}", args.size);

        latencies.sort_unstable();
        print_result(output, label, latencies.len(), send_time, &latencies)?;
        if sender_count > 1 {
            print_result(output, "send and wait for confirms", latencies.len(), confirm_time, &[])?;
        }
        sent_count += latencies.len();
    }

    let started_at = Instant::now();
    let consumer_future = lina.consumer(queue).limit(sent_count as u64).run(async |_| Ok(()));
    tokio::time::timeout(BROKER_TIMEOUT, consumer_future).await.with_context(|| {
        format!("did not receive all {sent_count} messages within {BROKER_TIMEOUT:?}")
    })??;
    print_result(output, "consume", sent_count, started_at.elapsed(), &[])
}

/// Sends `message` up to `max_count` times or until `deadline`. Returns the latency of each send.
async fn send_messages(
    producer: &Producer,
    message: &Message,
    max_count: u64,
    deadline: Instant,
) -> Result<Vec<Duration>> {
    let mut latencies = Vec::new();
    loop {
        let started_at = Instant::now();
        producer.send(message.clone()).await?;
        latencies.push(started_at.elapsed());
        if latencies.len() as u64 >= max_count || Instant::now() >= deadline {
            return Ok(latencies);
        }
    }
}

/// Prints the throughput, and the latency percentiles unless `sorted_latencies` is empty.
fn print_result(
    output: &mut Output,
    label: &str,
    message_count: usize,
    elapsed: Duration,
    sorted_latencies: &[Duration],
) -> Result<()> {
    let rate = message_count as f64 / elapsed.as_secs_f64();
    let mut line = format!("{label:<32}{rate:>9.0}/s");
    if !sorted_latencies.is_empty() {
        let get_percentile =
            |percent| sorted_latencies[(sorted_latencies.len() - 1) * percent / 100];
        line += &format!("  p50 {:.2?}, p99 {:.2?}", get_percentile(50), get_percentile(99));
    }
    output.write_line(line)?;
    output.flush()
}
