//! `lina send`: spools messages, and then waits for them to be forwarded.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use lina::{Builder, Durability, ErrorKind, Lina, Producer, Receipt, WhenFull};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::Exit;
use crate::formatting::{format_error_chain, format_message_count};
use crate::input::{Batch, InputArgs, InputMessage};
use crate::output::{Output, ReaderClosed, print_status};
use crate::progress::Progress;
use crate::report::backlog::{has_parked_or_damaged_messages, print_backlog};
use crate::value_parsers::{parse_duration, parse_queue_name};

/// The maximum number of enqueued batches whose receipts have not been awaited yet.
const MAX_PENDING_BATCHES: usize = 16;
const BACKLOG_POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct SendArgs {
    /// Destination queue; it is created if it does not exist
    #[arg(value_parser = parse_queue_name)]
    queue: String,
    #[command(flatten)]
    input: InputArgs,
    /// Print the id of each message once the message is durable
    #[arg(long)]
    print_ids: bool,
    /// After the input ends, exit once forwarding has made no progress for this duration
    #[arg(long, default_value = "5s", value_name = "DURATION", value_parser = parse_duration)]
    wait: Duration,
    /// Exit with 3 if any message remains in the spool
    #[arg(long)]
    require_forwarded: bool,
    /// Maximum size on disk of the queue's spool [default: 1GiB]
    #[arg(long, value_name = "SIZE")]
    max_spool: Option<ByteSize>,
    /// Behaviour when the spool is full [default: wait]
    #[arg(long)]
    when_full: Option<WhenFullArg>,
    /// Maximum time to wait for space in a full spool [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    send_timeout: Option<Duration>,
    /// Durability of an accepted message [default: disk]
    #[arg(long)]
    durability: Option<DurabilityArg>,
}

#[derive(Clone, Copy, ValueEnum)]
enum WhenFullArg {
    Wait,
    DropOldest,
}

#[derive(Clone, Copy, ValueEnum)]
enum DurabilityArg {
    /// Synced to disk; survives power loss
    Disk,
    /// Written to the page cache; survives kill -9
    Process,
    /// Confirmed by the broker; no spool is used
    Broker,
}

/// Whether messages may remain in the spool on a successful exit, if the broker is unreachable.
#[derive(Clone, Copy, PartialEq)]
pub enum ForwardingPolicy {
    BestEffort,
    Required,
}

impl SendArgs {
    /// Applies the spool and durability options to `builder`.
    pub fn configure_builder(&self, mut builder: Builder) -> Builder {
        if let Some(max_spool) = self.max_spool {
            builder = builder.max_spool(max_spool.as_u64());
        }
        if let Some(when_full) = self.when_full {
            builder = builder.when_full(match when_full {
                WhenFullArg::Wait => WhenFull::Wait,
                WhenFullArg::DropOldest => WhenFull::DropOldest,
            });
        }
        if let Some(send_timeout) = self.send_timeout {
            builder = builder.send_timeout(send_timeout);
        }
        if let Some(durability) = self.durability {
            builder = builder.durability(match durability {
                DurabilityArg::Disk => Durability::Disk,
                DurabilityArg::Process => Durability::Process,
                DurabilityArg::Broker => Durability::Broker,
            });
        }
        builder
    }
}

pub async fn run_subcommand(lina: Lina, args: SendArgs) -> Result<Exit> {
    if let Some(error) = args.input.find_usage_error() {
        print_status!("{error}");
        return Ok(Exit::UsageError);
    }
    let id_output = args.print_ids.then(Output::open_stdout).transpose()?;
    let stop = crate::signals::install_stop_handler()?;
    let producer = lina.producer(&args.queue).await?;

    let (receipt_sender, receipt_receiver) = mpsc::channel(MAX_PENDING_BATCHES);
    let stop_input = stop.child_token();
    let mut accepted_count = 0;
    let (enqueue_result, receipt_result) = tokio::join!(
        enqueue_input(&producer, args.input, receipt_sender, &stop_input),
        wait_for_receipts(receipt_receiver, id_output, &mut accepted_count, &stop_input)
    );
    let send_result = match receipt_result {
        // `ReaderClosed` is an error only if it prevented part of the input from being sent.
        Err(error) if error.is::<ReaderClosed>() && enqueue_result.is_ok() => Ok(()),
        Err(error) => Err(error),
        Ok(()) => enqueue_result,
    };

    let policy = if args.require_forwarded {
        ForwardingPolicy::Required
    } else {
        ForwardingPolicy::BestEffort
    };
    let exit = forward_and_shut_down(&lina, &producer, args.wait, policy, &stop).await;
    match send_result {
        Ok(()) => Ok(exit),
        Err(error) => Err(anyhow!(
            "{}; {} accepted",
            format_error_chain(&error),
            format_message_count(accepted_count)
        )),
    }
}

/// Enqueues the input, and sends the receipts of each batch to `receipt_sender`.
async fn enqueue_input(
    producer: &Producer,
    input: InputArgs,
    receipt_sender: mpsc::Sender<Vec<Receipt>>,
    stop: &CancellationToken,
) -> Result<()> {
    let number_label = if input.is_line_based() { "line" } else { "message" };
    let mut batches = input.spawn_reader();
    loop {
        let mut receipts = Vec::new();
        let enqueue_next_batch = async {
            let Some(batch) = batches.recv().await else { return Ok(false) };
            enqueue_batch(producer, batch?, number_label, &mut receipts).await?;
            Ok(true)
        };
        let has_more_input = tokio::select! {
            biased;
            () = stop.cancelled() => Err(anyhow!("stopped by a signal")),
            () = receipt_sender.closed() => Ok(false),
            result = enqueue_next_batch => result,
        };

        // Send the receipts before checking for an error, so that a partial batch is counted.
        if receipt_sender.send(receipts).await.is_err() {
            return Ok(());
        }
        if !has_more_input? {
            return Ok(());
        }
    }
}

/// Appends one receipt per message to `receipts`. `number_label` names the input unit in errors.
async fn enqueue_batch(
    producer: &Producer,
    batch: Batch,
    number_label: &str,
    receipts: &mut Vec<Receipt>,
) -> Result<()> {
    receipts.reserve(batch.len());
    for InputMessage { number, message } in batch {
        let result = producer.enqueue(message).await;
        receipts.push(result.map_err(|error| anyhow!("{number_label} {number}: {error}"))?);
    }
    Ok(())
}

/// Counts the durable messages in `accepted_count`, and prints their ids to `id_output`.
///
/// After an undeliverable message or an output error, it cancels `stop_input` but still awaits the
/// remaining receipts, so that `accepted_count` is exact.
async fn wait_for_receipts(
    mut receipt_receiver: mpsc::Receiver<Vec<Receipt>>,
    mut id_output: Option<Output>,
    accepted_count: &mut u64,
    stop_input: &CancellationToken,
) -> Result<()> {
    let mut progress = Progress::new("sending", None);
    if id_output.is_some() {
        progress = progress.hide_if_stdout_is_terminal();
    }

    let mut first_error: Option<anyhow::Error> = None;
    while let Some(receipts) = receipt_receiver.recv().await {
        for receipt in &receipts {
            match receipt.durable().await {
                Ok(()) => *accepted_count += 1,
                // Without a spool, the messages after an undeliverable one are still delivered.
                Err(error) if error.kind() == ErrorKind::Undeliverable => {
                    // This error replaces `ReaderClosed`, which the caller may ignore.
                    if first_error.as_ref().is_none_or(anyhow::Error::is::<ReaderClosed>) {
                        let number = *accepted_count + 1;
                        first_error = Some(anyhow!("message {number} was not sent: {error}"));
                    }
                    continue;
                }
                Err(error) => return Err(error.into()),
            }
            if let Some(output) = &mut id_output
                && let Err(error) = output.write_line(receipt.id())
            {
                first_error.get_or_insert(error);
                id_output = None;
            }
        }

        if let Some(output) = &mut id_output
            && let Err(error) = output.flush()
        {
            first_error.get_or_insert(error);
        }
        if first_error.is_some() {
            stop_input.cancel();
        }
        progress.set_position(*accepted_count);
    }
    first_error.map_or(Ok(()), Err)
}

/// Waits until the backlog is empty, or no message is forwarded or parked for `stall_timeout`.
async fn wait_for_forwarding(producer: &Producer, stall_timeout: Duration) {
    let initial_count = producer.backlog().waiting;
    let mut progress = Progress::new("forwarding", Some(initial_count));
    let mut last_completed_count = 0;
    let mut last_progress_at = Instant::now();
    loop {
        let remaining_time = stall_timeout.saturating_sub(last_progress_at.elapsed());
        if remaining_time.is_zero()
            || producer.flush(remaining_time.min(BACKLOG_POLL_INTERVAL)).await.is_ok()
        {
            return;
        }

        let backlog = producer.backlog();
        progress.set_position(initial_count.saturating_sub(backlog.waiting));
        let completed_count = backlog.forwarded + backlog.parked;
        if completed_count > last_completed_count {
            last_completed_count = completed_count;
            last_progress_at = Instant::now();
        }
    }
}

/// Waits for the spool to drain, shuts `lina` down, and reports the remaining backlog.
pub async fn forward_and_shut_down(
    lina: &Lina,
    producer: &Producer,
    stall_timeout: Duration,
    policy: ForwardingPolicy,
    stop: &CancellationToken,
) -> Exit {
    stop.run_until_cancelled(wait_for_forwarding(producer, stall_timeout)).await;
    lina.shutdown(Duration::ZERO).await;

    let backlog = producer.backlog();
    print_backlog(lina, &backlog);
    let is_rejected =
        backlog.last_error.as_ref().is_some_and(|error| error.kind() != ErrorKind::Unreachable);
    let has_unexpected_backlog =
        backlog.waiting > 0 && (is_rejected || policy == ForwardingPolicy::Required);
    if has_unexpected_backlog || has_parked_or_damaged_messages(&backlog) {
        Exit::NeedsAttention
    } else {
        Exit::Success
    }
}
