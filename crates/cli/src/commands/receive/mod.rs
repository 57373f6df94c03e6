//! `lina receive`: prints the messages of a queue.

mod printer;

use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use lina::Lina;

use super::Exit;
use crate::output::{MessageFormat, Output};
use crate::spilling_output::SpillingOutput;
use crate::value_parsers::{parse_duration, parse_queue_name};
use printer::Printer;

const DEFAULT_PREFETCH: usize = 2048;
/// The maximum delay of an ack if `--count` is at most `DEFAULT_PREFETCH`.
const MAX_ACK_DELAY: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct ReceiveArgs {
    /// Queue to consume; it is created if it does not exist
    #[arg(value_parser = parse_queue_name)]
    queue: String,
    /// Print one JSON object per message, in the format of `send --jsonl`, instead of the body
    #[arg(long)]
    jsonl: bool,
    /// Exit after this number of messages
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Exit after receiving no message for this duration
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    idle: Option<Duration>,
    /// Print the messages that are in the queue now, without removing them
    #[arg(long)]
    peek: bool,
    /// Wait as a standby while another ordered consumer is active, then continue in order
    #[arg(long, conflicts_with = "peek")]
    ordered: bool,
}

pub async fn run_subcommand(lina: Lina, args: ReceiveArgs) -> Result<Exit> {
    let output = Output::open_stdout()?;
    let max_count = args.count.unwrap_or(u64::MAX);
    if max_count == 0 {
        return Ok(Exit::Success);
    }
    if args.peek {
        return peek_messages(&lina, output, &args, max_count).await;
    }

    let configured_prefetch = lina.queue_settings(&args.queue).prefetch;
    let prefetch = configured_prefetch.map_or(DEFAULT_PREFETCH, |count| count.get().into());
    let mut consumer = lina.consumer(&args.queue).prefetch(prefetch).limit(max_count);
    if max_count <= DEFAULT_PREFETCH as u64 {
        // A single ack at the end prevents the broker from delivering more than `max_count`.
        consumer = consumer.ack_every(DEFAULT_PREFETCH, MAX_ACK_DELAY);
    }
    if args.ordered {
        consumer = consumer.ordered();
    }
    if let Some(idle_timeout) = args.idle {
        consumer = consumer.until_idle(idle_timeout);
    }

    // `stop` is not passed to the consumer, which must stay open to acknowledge the last lines.
    let stop = crate::signals::install_stop_handler()?;
    let mut deliveries = consumer.stream()?;
    let print_result = Printer::new(output, &args).print_messages(&mut deliveries, &stop).await;
    let close_result = deliveries.close().await;
    let exit = print_result?;
    close_result?;
    Ok(exit)
}

async fn peek_messages(
    lina: &Lina,
    stdout: Output,
    args: &ReceiveArgs,
    max_count: u64,
) -> Result<Exit> {
    let format = MessageFormat::from_jsonl_flag(args.jsonl);
    let mut output = SpillingOutput::new(stdout)?;
    let mut write_result = Ok(());
    let print_message = |message: &_| {
        write_result = output.write_with(|output| output.write_message(message, format));
        if write_result.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    };
    let peek_result = lina.peek(&args.queue, max_count, print_message).await;

    let is_empty = output.is_empty();
    output.finish_output()?;
    write_result?;
    peek_result?;
    if is_empty && lina.inspect(&args.queue).await?.is_none() {
        bail!("no such queue: {} on {}", args.queue, lina.target());
    }
    Ok(Exit::Success)
}
