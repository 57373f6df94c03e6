//! `lina blobs`: prunes the blob store.

use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Subcommand;
use lina::Lina;

use super::Exit;
use crate::output::print_status;
use crate::value_parsers::parse_duration;

#[derive(Subcommand)]
pub enum BlobsCommand {
    /// Delete old blobs (the stored bodies of large messages)
    Prune {
        /// Minimum age of a blob to delete; it must exceed the age of every message in any queue or
        /// subscription, including dead letters (messages that a consumer failed to handle)
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        older_than: Duration,
        /// Delete the blobs; without this flag they are only counted
        #[arg(long)]
        yes: bool,
    },
}

pub async fn run_subcommand(lina: Lina, command: BlobsCommand) -> Result<Exit> {
    let BlobsCommand::Prune { older_than, yes } = command;
    let is_dry_run = !yes;
    let summary = lina.prune_blobs(older_than, is_dry_run).await?;

    let action = if is_dry_run { "--yes would delete" } else { "deleted" };
    let blob_count = summary.blobs;
    let plural_suffix = if blob_count == 1 { "" } else { "s" };
    let total_size = ByteSize(summary.bytes);
    print_status!("{action} {blob_count} blob{plural_suffix} of {total_size}");
    Ok(Exit::Success)
}
