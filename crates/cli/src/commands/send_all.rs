//! `lina send-all`: sends requests to workers, and prints the results in request order.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Args;
use futures_util::{FutureExt, StreamExt};
use lina::{Lina, Message};

use super::Exit;
use crate::formatting::format_error_chain;
use crate::input::{InputArgs, convert_to_request};
use crate::output::{Output, print_status};
use crate::progress::Progress;
use crate::report::request::RequestResult;
use crate::value_parsers::{parse_duration, parse_queue_name};

#[derive(Args)]
#[command(after_help = "Requests with the same key run sequentially. The output has one line \
    {\"index\",\"status\",\"body\",\"error\"} per request, where status is ok, failed or timeout.")]
pub struct SendAllArgs {
    /// Queue that the workers consume; it is created if it does not exist
    #[arg(value_parser = parse_queue_name)]
    queue: String,
    #[command(flatten)]
    input: InputArgs,
    /// Maximum time to wait for all replies, measured from the end of the input
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Duration,
    /// Name of the action to call, for workers that serve several actions
    #[arg(long, value_name = "NAME")]
    action: Option<String>,
}

pub async fn run_subcommand(lina: Lina, args: SendAllArgs) -> Result<Exit> {
    if let Some(error) = args.input.find_usage_error() {
        print_status!("{error}");
        return Ok(Exit::UsageError);
    }
    if args.input.has_ttl() {
        print_status!("send-all does not accept --ttl: a request expires at --timeout");
        return Ok(Exit::UsageError);
    }
    let mut output = Output::open_stdout()?.ignore_closed_reader();
    let requests = read_requests(args.input, args.action.as_deref()).await?;

    let mut progress =
        Progress::new("replies", Some(requests.len() as u64)).hide_if_stdout_is_terminal();
    let mut results = lina.caller(&args.queue).stream_requests(requests, args.timeout)?;
    // Poll the stream in a separate task, so that a slow reader of stdout cannot delay requests.
    let (result_sender, mut result_receiver) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Some(indexed_result) = results.next().await {
            if result_sender.send(indexed_result).is_err() {
                break;
            }
        }
    });

    let mut reorder_buffer = BTreeMap::new();
    let mut next_index = 0;
    let mut exit = Exit::Success;
    loop {
        // Flush the output only when no result is ready.
        let indexed_result = match result_receiver.recv().now_or_never() {
            Some(indexed_result) => indexed_result,
            None => {
                output.flush()?;
                result_receiver.recv().await
            }
        };
        let Some((index, result)) = indexed_result else { break };
        reorder_buffer.insert(index, result);
        progress.set_position((next_index + reorder_buffer.len()) as u64);

        while let Some(result) = reorder_buffer.remove(&next_index) {
            if result.is_err() {
                exit = Exit::Failure;
            }
            let result = RequestResult::new(next_index, result);
            output.write_line_with(|buffer| Ok(serde_json::to_writer(buffer, &result)?))?;
            next_index += 1;
        }
    }
    output.flush()?;
    Ok(exit)
}

/// Reads the entire input, so that no request is sent if any line is invalid.
async fn read_requests(input: InputArgs, action: Option<&str>) -> Result<Vec<Message>> {
    let mut batches = input.spawn_reader();
    let mut requests = Vec::new();
    while let Some(batch) = batches.recv().await {
        let batch =
            batch.map_err(|error| anyhow!("{}; nothing was sent", format_error_chain(&error)))?;
        requests.extend(batch.into_iter().map(|input| convert_to_request(input.message, action)));
    }
    Ok(requests)
}
