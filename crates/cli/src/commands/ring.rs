//! `lina ring`: shows or changes the rings.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use lina::Lina;
use lina::admin::{Ring, RingChange, RingChangeResult, Rings};
use tokio_util::sync::CancellationToken;

use super::Exit;
use crate::formatting::escape_control_characters;
use crate::output::{Output, print_status};
use crate::report::ring::convert_rings_to_json;
use crate::value_parsers::parse_duration;

#[derive(Subcommand)]
pub enum RingCommand {
    /// Show the rings and their nodes
    ///
    /// A ring is a set of nodes that queues are sharded across. A node is a broker and its backups.
    Show {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Assign the queues that match a pattern to a ring
    ///
    /// A ring is a set of nodes that queues are sharded across. A node is a broker and its backups.
    Assign {
        /// Queue name pattern, in which * matches any text
        pattern: String,
        /// Name of the ring
        ring: String,
        #[command(flatten)]
        args: ChangeArgs,
    },
    /// Redistribute a ring's keys to include the nodes that have joined
    ///
    /// A ring is a set of nodes that queues are sharded across. A node is a broker and its backups.
    Rebalance {
        /// Name of the ring [default: all rings]
        ring: Option<String>,
        #[command(flatten)]
        args: ChangeArgs,
    },
    /// Move a node's keys to the other nodes of its ring; consumers still drain the node
    ///
    /// A ring is a set of nodes that queues are sharded across. A node is a broker and its backups.
    Remove {
        /// URL of the node's primary or of one of its backups
        url: String,
        #[command(flatten)]
        args: ChangeArgs,
    },
}

#[derive(Args)]
pub struct ChangeArgs {
    /// Maximum time for consumers to drain the nodes that keys are moved from
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "60s")]
    timeout: Duration,
    /// Apply the change even if a producer has not paused forwarding, or a previous owner of a key
    /// is down or not drained; this can reorder a key's messages. For a node that is already
    /// removed, abandon its remaining messages
    #[arg(long)]
    force: bool,
}

impl ChangeArgs {
    fn create_change(&self, lina: &Lina) -> RingChange {
        let change = lina.change_rings().timeout(self.timeout);
        if self.force { change.force() } else { change }
    }
}

pub async fn run_subcommand(lina: Lina, command: RingCommand) -> Result<Exit> {
    let stop = crate::signals::install_stop_handler()?;
    match command {
        RingCommand::Show { json } => {
            let mut output = Output::open_stdout()?.ignore_closed_reader();
            let layout = lina.rings().await?;
            if json {
                output.write_line(convert_rings_to_json(&layout))?;
            } else {
                for ring in &layout.rings {
                    print_ring(&mut output, ring)?;
                }
            }
            output.flush()?;
            Ok(report_layout_problems(&layout))
        }
        RingCommand::Assign { pattern, ring, args } => {
            apply_change(args.create_change(&lina).assign(&pattern, &ring), &stop).await
        }
        RingCommand::Rebalance { ring, args } => {
            apply_change(args.create_change(&lina).rebalance(ring.as_deref()), &stop).await
        }
        RingCommand::Remove { url, args } => {
            apply_change(args.create_change(&lina).remove(&url), &stop).await
        }
    }
}

/// Runs `change` until it completes or `stop` is cancelled, and reports its result.
async fn apply_change(
    change: impl Future<Output = lina::Result<RingChangeResult>>,
    stop: &CancellationToken,
) -> Result<Exit> {
    let result = stop
        .run_until_cancelled(change)
        .await
        .context("stopped by a signal; any ring change in progress is aborted")??;

    if result.has_changed {
        print_status!("the rings have changed");
    } else {
        print_status!("nothing to move");
    }
    for reason in &result.undrained_reasons {
        print_status!(
            "consumers continue reading the node until a later `lina ring rebalance` finds it empty: {}",
            escape_control_characters(reason)
        );
    }
    Ok(Exit::Success)
}

/// Prints any change in progress and any problems to stderr. Returns `Failure` for a problem.
fn report_layout_problems(layout: &Rings) -> Exit {
    if layout.is_changing {
        print_status!("keys are being moved");
    }
    for problem in &layout.problems {
        print_status!("{}", escape_control_characters(problem));
    }
    if layout.problems.is_empty() { Exit::Success } else { Exit::Failure }
}

fn print_ring(output: &mut Output, ring: &Ring) -> Result<()> {
    let mut patterns: Vec<_> = ring.queues.iter().map(String::as_str).collect();
    if ring.name == "default" {
        patterns.push("any other");
    }
    if patterns.is_empty() {
        patterns.push("none");
    }
    output.write_line(format_args!("ring {}, queues: {}", ring.name, patterns.join(", ")))?;

    for node in &ring.nodes {
        let addresses = escape_control_characters(&node.addresses.join(" "));
        let health = if node.is_announced == Some(false) { ", not announced" } else { "" };
        output.write_line(format_args!("  {addresses}  {}{health}", node.role.as_str()))?;
    }
    Ok(())
}
