//! `lina dead`: lists, replays or purges dead letters and parked messages.

use std::collections::HashSet;
use std::fs::File;
use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use futures_util::FutureExt;
use lina::admin::{DeadLetter, Decision, SpoolHandle};
use lina::transport::Destination;
use lina::{Id, Lina};
use tokio_util::sync::CancellationToken;

use super::Exit;
use super::send::{ForwardingPolicy, forward_and_shut_down};
use crate::formatting::{escape_control_characters, format_message_count};
use crate::output::{MessageFormat, Output, print_status};
use crate::progress::Progress;
use crate::signals::{force_stop, install_stop_handler};
use crate::spilling_output::SpillingOutput;
use crate::value_parsers::parse_queue_name;

const BODY_PREVIEW_BYTES: usize = 80;
/// After a replay, the subcommand exits once forwarding has made no progress for this duration.
const REPLAY_STALL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Subcommand)]
pub enum DeadCommand {
    /// Print the id, reason and start of the body of each dead letter and parked message
    ///
    /// A dead letter is a message that a consumer failed to handle. A parked message is one that
    /// cannot be forwarded to the broker, and is stored locally.
    List {
        #[command(flatten)]
        selector: DeadLetterSelector,
        /// Print one JSON object per message, as `receive --jsonl` does, including the reason
        #[arg(long)]
        jsonl: bool,
    },
    /// Resend dead letters and parked messages to their queue, with the same ids
    ///
    /// A dead letter is a message that a consumer failed to handle. A parked message is one that
    /// cannot be forwarded to the broker, and is stored locally.
    Replay(DeadLetterSelector),
    /// Permanently delete dead letters and parked messages
    ///
    /// A dead letter is a message that a consumer failed to handle. A parked message is one that
    /// cannot be forwarded to the broker, and is stored locally.
    Purge {
        #[command(flatten)]
        selector: DeadLetterSelector,
        /// Do not prompt for confirmation
        #[arg(long)]
        yes: bool,
    },
}

#[derive(Args)]
pub struct DeadLetterSelector {
    /// Queue that the messages were originally sent to
    #[arg(value_parser = parse_queue_name)]
    queue: String,
    /// Select only the message with this id; can be repeated
    #[arg(long = "id", value_name = "ID")]
    ids: Vec<String>,
}

impl DeadLetterSelector {
    /// Applies the action that `choose_action` returns to each selected dead letter. Returns the
    /// number of selected dead letters.
    async fn process_selected(
        &self,
        lina: &Lina,
        stop: &CancellationToken,
        mut choose_action: impl FnMut(&DeadLetter) -> Decision,
    ) -> Result<u64> {
        let queue = &self.queue;
        let ids: HashSet<Id> = self.ids.iter().map(Id::from).collect();
        let mut selected_count = 0;
        let mut progress = Progress::new("dead letters", None).hide_if_stdout_is_terminal();
        let visit_dead_letter = |dead_letter: &DeadLetter| {
            // Exiting in the middle of a replay or a rewrite would duplicate a batch.
            if stop.is_cancelled() {
                return Decision::Stop;
            }
            if !ids.is_empty() && !dead_letter.message.id().is_some_and(|id| ids.contains(id)) {
                return Decision::Keep;
            }
            selected_count += 1;
            progress.set_position(selected_count);
            choose_action(dead_letter)
        };
        lina.dead_letters(queue, visit_dead_letter).await?;

        ensure!(!stop.is_cancelled(), "interrupted after {}", format_message_count(selected_count));
        if selected_count == 0 {
            let target = lina.target();
            ensure!(is_known_queue(lina, queue).await?, "no such queue: {queue} on {target}");
            ensure!(ids.is_empty(), "no dead letter of {queue} matches --id {:?}", self.ids);
        }
        Ok(selected_count)
    }
}

/// Returns true if `queue` has a local spool, or the broker has `queue` or its dead-letter queue.
async fn is_known_queue(lina: &Lina, queue: &str) -> lina::Result<bool> {
    let destination: Destination = queue.parse()?;
    let is_spool_of_queue =
        |spool: &SpoolHandle| spool.queue() == queue && spool.target() == lina.target();
    Ok(lina.spools()?.iter().any(is_spool_of_queue)
        || lina.inspect(queue).await?.is_some()
        || (destination.is_consumable() && lina.inspect_dead_letters(queue).await?.is_some()))
}

pub async fn run_subcommand(lina: Lina, command: DeadCommand) -> Result<Exit> {
    match command {
        DeadCommand::List { selector, jsonl } => {
            list_dead_letters(&lina, &selector, MessageFormat::from_jsonl_flag(jsonl)).await
        }
        DeadCommand::Replay(selector) => replay_dead_letters(&lina, &selector).await,
        DeadCommand::Purge { selector, yes } => {
            ensure!(
                yes || confirm_purge(&selector)?,
                "nothing was purged: answer y, or pass --yes"
            );
            purge_dead_letters(&lina, &selector).await
        }
    }
}

async fn list_dead_letters(
    lina: &Lina,
    selector: &DeadLetterSelector,
    format: MessageFormat,
) -> Result<Exit> {
    let mut output = SpillingOutput::new(Output::open_stdout()?)?;
    let mut write_result = Ok(());
    let print_and_keep = |dead_letter: &DeadLetter| {
        write_result = output.write_with(|output| print_dead_letter(output, dead_letter, format));
        if write_result.is_ok() { Decision::Keep } else { Decision::Stop }
    };
    let stop = install_stop_handler()?;
    let list_result = selector.process_selected(lina, &stop, print_and_keep).await;
    if list_result.is_ok() {
        // Only the wait for the reader of stdout remains, so the first signal can force the stop.
        tokio::spawn(stop.cancelled_owned().map(|()| force_stop()));
    }

    output.finish_output()?;
    write_result?;
    list_result?;
    Ok(Exit::Success)
}

async fn replay_dead_letters(lina: &Lina, selector: &DeadLetterSelector) -> Result<Exit> {
    let stop = install_stop_handler()?;
    let replayed_count = selector.process_selected(lina, &stop, |_| Decision::Replay).await?;
    print_status!("replayed {}", format_message_count(replayed_count));
    if replayed_count == 0 {
        return Ok(Exit::Success);
    }

    let producer = lina.producer(&selector.queue).await?;
    let policy = ForwardingPolicy::Required;
    Ok(forward_and_shut_down(lina, &producer, REPLAY_STALL_TIMEOUT, policy, &stop).await)
}

async fn purge_dead_letters(lina: &Lina, selector: &DeadLetterSelector) -> Result<Exit> {
    let stop = install_stop_handler()?;
    let purged_count = selector.process_selected(lina, &stop, |_| Decision::Purge).await?;
    print_status!("purged {}", format_message_count(purged_count));
    Ok(Exit::Success)
}

fn print_dead_letter(
    output: &mut Output,
    dead_letter: &DeadLetter,
    format: MessageFormat,
) -> Result<()> {
    let message = &dead_letter.message;
    if format == MessageFormat::Jsonl {
        return output.write_line_with(|buffer| {
            crate::jsonl::write_message(buffer, message, Some(dead_letter))
        });
    }

    let id = escape_control_characters(&message.id().map_or("-".into(), ToString::to_string));
    let kind = if dead_letter.is_parked { "parked" } else { "dead" };
    let reason = escape_control_characters(&dead_letter.reason);
    let preview_len = message.body().len().min(BODY_PREVIEW_BYTES);
    let preview =
        escape_control_characters(&String::from_utf8_lossy(&message.body()[..preview_len]));
    output.write_line(format_args!("{id}\t{kind}\t{reason}\t{preview}"))
}

/// Prompts for confirmation. Returns false without prompting if stdin is not a terminal.
fn confirm_purge(selector: &DeadLetterSelector) -> Result<bool> {
    if !std::io::stdin().is_terminal() {
        return Ok(false);
    }
    let scope = if selector.ids.is_empty() { "all" } else { "the selected" };
    let queue = &selector.queue;
    print_status!("permanently delete {scope} dead letters and parked messages of {queue}? [y/N]");

    let mut response = String::new();
    let terminal = File::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    while let Err(error) = std::io::stdin().read_line(&mut response) {
        ensure!(crate::job_control::wait_for_foreground(&terminal), error);
    }
    Ok(matches!(response.trim(), "y" | "Y" | "yes"))
}
