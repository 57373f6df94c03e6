//! `lina bridge`: moves messages to another broker.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use lina::{Builder, Lina};

use super::Exit;
use crate::formatting::format_message_count;
use crate::output::print_status;
use crate::value_parsers::{parse_duration, parse_queue_name};

#[derive(Args)]
pub struct BridgeArgs {
    /// Source queue or subscription
    #[arg(value_parser = parse_queue_name)]
    queue: String,
    /// URL of the destination broker, or a target (a named broker in the config file); repeat to
    /// add backups
    #[arg(long, required = true, env = "LINA_TO", hide_env_values = true, value_name = "URL")]
    to: Vec<String>,
    /// Destination queue or topic [default: the name of the source]
    #[arg(long, value_name = "QUEUE", value_parser = parse_queue_name)]
    to_queue: Option<String>,
    /// Exit after being idle for this duration
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    idle: Option<Duration>,
}

/// `destination_builder` has the same settings as `source`, but no broker.
pub async fn run_subcommand(
    source: Lina,
    destination_builder: Builder,
    args: BridgeArgs,
) -> Result<Exit> {
    let destination_builder = match &args.to[..] {
        [name] if !name.contains(':') => destination_builder.target(name),
        urls => urls.iter().fold(destination_builder.without_credentials(), Builder::broker),
    };
    let destination = destination_builder.open().await?;

    let stop = crate::signals::install_stop_handler()?;
    let mut consumer = source.consumer(&args.queue).until(stop.cancelled_owned());
    if let Some(idle_timeout) = args.idle {
        consumer = consumer.until_idle(idle_timeout);
    }
    let destination_queue = args.to_queue.as_ref().unwrap_or(&args.queue);
    let bridge_result = consumer.bridge(&destination, destination_queue).await;
    tokio::join!(source.shutdown(Duration::ZERO), destination.shutdown(Duration::ZERO));

    let moved_count = bridge_result?;
    print_status!("moved {} to {}", format_message_count(moved_count), destination.target());
    Ok(Exit::Success)
}
