//! `lina spool`: shows, verifies, unblocks or moves a spool.

use std::ops::ControlFlow;

use anyhow::{Result, bail, ensure};
use clap::{Args, Subcommand};
use lina::Lina;
use lina::admin::{SpoolEntry, SpoolHandle};

use super::Exit;
use crate::formatting::{escape_control_characters, format_message_count};
use crate::output::{MessageFormat, Output, print_status};
use crate::progress::Progress;
use crate::value_parsers::parse_queue_name;

const MESSAGES_PER_PROGRESS_UPDATE: u64 = 256;

#[derive(Subcommand)]
pub enum SpoolCommand {
    /// Print the messages that are waiting in a spool
    ///
    /// A spool is an on-disk log that stores sent messages until the broker confirms them.
    Show {
        #[command(flatten)]
        selector: SpoolSelector,
        /// Print one JSON object per message, in the format of `send --jsonl`, instead of the body
        #[arg(long)]
        jsonl: bool,
        /// Maximum number of messages to print
        #[arg(long, value_name = "N")]
        count: Option<u64>,
    },
    /// Verify the checksum of every waiting message, and exit with 1 if any is damaged
    Verify {
        /// Queue to verify [default: all queues]
        #[arg(value_parser = parse_queue_name)]
        queue: Option<String>,
    },
    /// Park the next message (store it without forwarding it), to unblock the messages after it
    ///
    /// The message is taken from the spool, an on-disk log that stores sent messages until the
    /// broker confirms them.
    Skip(SpoolSelector),
    /// Bind a spool to another broker
    ///
    /// A spool is an on-disk log that stores sent messages until the broker confirms them.
    Move {
        #[command(flatten)]
        selector: SpoolSelector,
        /// URL or name of the new broker; the embedded queue is named `embedded`
        #[arg(long, value_name = "URL")]
        to: String,
    },
}

#[derive(Args)]
pub struct SpoolSelector {
    /// Queue that the spool belongs to
    #[arg(value_parser = parse_queue_name)]
    queue: String,
    /// Target of the spool (the broker that it is bound to), as `status` shows it [default: the
    /// current broker]
    #[arg(long, value_name = "TARGET")]
    from: Option<String>,
}

impl SpoolSelector {
    fn find_spool(&self, lina: &Lina) -> Result<SpoolHandle> {
        let queue = &self.queue;
        let mut spools = lina.spools()?;
        spools.retain(|spool| spool.queue() == queue);
        ensure!(!spools.is_empty(), "there is no spool for {queue}");

        let target = self.from.as_deref().unwrap_or(lina.target());
        if let Some(spool) = spools.iter().find(|spool| spool.target() == target) {
            return Ok(spool.clone());
        }
        // The error omits `target`, because `--from` can be a URL with a password.
        let targets: Vec<_> = spools.iter().map(SpoolHandle::target).collect();
        bail!(
            "{queue} has no spool for the selected target; pass --from with one of: {}",
            targets.join(", ")
        )
    }
}

pub fn run_subcommand(lina: &Lina, command: SpoolCommand) -> Result<Exit> {
    match command {
        SpoolCommand::Show { selector, jsonl, count } => {
            let format = MessageFormat::from_jsonl_flag(jsonl);
            print_waiting_messages(&selector.find_spool(lina)?, format, count.unwrap_or(u64::MAX))
        }
        SpoolCommand::Verify { queue } => verify_spools(lina, queue.as_deref()),
        SpoolCommand::Skip(selector) => skip_next_message(&selector.find_spool(lina)?),
        SpoolCommand::Move { selector, to } => move_spool(&selector.find_spool(lina)?, &to),
    }
}

/// Returns the spools of `queue`, or all spools if it is `None`. Warns if `queue` has no spool,
/// because the name may be mistyped.
pub fn select_spools(lina: &Lina, queue: Option<&str>) -> Result<Vec<SpoolHandle>> {
    let mut spools = lina.spools()?;
    if let Some(queue) = queue {
        spools.retain(|spool| spool.queue() == queue);
        if spools.is_empty() {
            print_status!("there is no spool for {queue}");
        }
    }
    Ok(spools)
}

fn print_waiting_messages(
    spool: &SpoolHandle,
    format: MessageFormat,
    max_count: u64,
) -> Result<Exit> {
    let mut output = Output::open_stdout()?;
    let mut remaining_count = max_count;
    let mut write_result = Ok(());
    spool.visit_waiting(|entry| {
        if remaining_count == 0 || write_result.is_err() {
            return ControlFlow::Break(());
        }
        match entry {
            SpoolEntry::Message(message) => {
                write_result = output.write_message(&message, format);
                remaining_count -= 1;
            }
            SpoolEntry::Damaged(count) => {
                print_status!("{} damaged at this position", format_message_count(count));
            }
            _ => print_status!("an entry of an unknown type is at this position"),
        }
        ControlFlow::Continue(())
    })?;

    write_result?;
    output.flush()?;
    Ok(Exit::Success)
}

fn verify_spools(lina: &Lina, queue: Option<&str>) -> Result<Exit> {
    let mut output = Output::open_stdout()?.ignore_closed_reader();
    let mut exit = Exit::Success;
    for spool in select_spools(lina, queue)? {
        let mut intact_count = 0_u64;
        let mut damaged_count = 0;
        let mut progress = Progress::new("verifying", Some(spool.status()?.waiting));
        spool.visit_waiting(|entry| {
            match entry {
                SpoolEntry::Message(_) => intact_count += 1,
                SpoolEntry::Damaged(count) => {
                    damaged_count += count;
                    exit = Exit::Failure;
                }
                // An entry of an unknown type cannot be verified.
                _ => exit = Exit::Failure,
            }
            if intact_count.is_multiple_of(MESSAGES_PER_PROGRESS_UPDATE) {
                progress.set_position(intact_count + damaged_count);
            }
            ControlFlow::Continue(())
        })?;
        drop(progress);

        output.write_line(format_args!(
            "{} for {}: {intact_count} intact, {damaged_count} damaged",
            spool.queue(),
            spool.target()
        ))?;
    }
    output.flush()?;
    Ok(exit)
}

fn skip_next_message(spool: &SpoolHandle) -> Result<Exit> {
    let parked_message = spool.park_next_message()?;
    match parked_message.id() {
        Some(id) => print_status!("parked {}", escape_control_characters(&id.to_string())),
        None => print_status!("parked an unreadable record"),
    }
    Ok(Exit::Success)
}

fn move_spool(spool: &SpoolHandle, new_target: &str) -> Result<Exit> {
    let moved_spool = spool.move_to(new_target)?;
    let messages = format_message_count(moved_spool.status()?.waiting);
    print_status!(
        "{messages} for {} now waiting for {}",
        moved_spool.queue(),
        moved_spool.target()
    );
    Ok(Exit::Success)
}
