//! `lina flush`: forwards the messages that other processes have left in the spools.

use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use lina::admin::Drain;
use lina::{Backlog, Lina};
use tokio_util::sync::CancellationToken;

use super::Exit;
use crate::formatting::format_message_count;
use crate::output::print_status;
use crate::progress::Progress;
use crate::report::backlog::{has_parked_or_damaged_messages, print_backlog};
use crate::value_parsers::{parse_duration, parse_queue_name};

/// Without `--timeout`, the flush fails if the backlog does not shrink for this duration.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(2);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct FlushArgs {
    /// Queue to flush [default: all queues]
    #[arg(value_parser = parse_queue_name)]
    queue: Option<String>,
    /// Fail if messages remain after this duration [default: fail after 30s without progress]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

pub async fn run_subcommand(lina: Lina, args: FlushArgs) -> Result<Exit> {
    let stop = crate::signals::install_stop_handler()?;
    let drain = lina.drain(args.queue.as_deref())?;
    wait_until_drained(&drain, args.timeout, &stop).await?;
    let backlogs = drain.finish()?;
    lina.shutdown(Duration::ZERO).await;

    let forwarded_count = backlogs.iter().map(|backlog| backlog.forwarded).sum();
    print_status!("forwarded {} to {}", format_message_count(forwarded_count), lina.target());
    for backlog in &backlogs {
        print_backlog(&lina, backlog);
    }
    print_backlogs_of_other_targets(&lina, args.queue.as_deref())?;

    if count_waiting_messages(&backlogs) > 0 {
        Ok(Exit::Failure)
    } else if backlogs.iter().any(has_parked_or_damaged_messages) {
        Ok(Exit::NeedsAttention)
    } else {
        Ok(Exit::Success)
    }
}

/// Also returns `Ok` after a timeout, or when `stop` is cancelled.
async fn wait_until_drained(
    drain: &Drain,
    timeout: Option<Duration>,
    stop: &CancellationToken,
) -> Result<()> {
    let initial_count = count_waiting_messages(&drain.backlogs()?);
    let mut progress = Progress::new("forwarding", Some(initial_count));
    let mut deadline = Instant::now() + timeout.unwrap_or(STALL_TIMEOUT);
    let mut poll_interval = MIN_POLL_INTERVAL;
    let mut waiting_count = initial_count;
    while waiting_count > 0 && Instant::now() < deadline && !stop.is_cancelled() {
        tokio::time::sleep(poll_interval).await;
        poll_interval = (poll_interval * 2).min(MAX_POLL_INTERVAL);

        let previous_count = waiting_count;
        waiting_count = count_waiting_messages(&drain.backlogs()?);
        if timeout.is_none() && waiting_count < previous_count {
            deadline = Instant::now() + STALL_TIMEOUT;
        }
        progress.set_position(initial_count.saturating_sub(waiting_count));
    }
    Ok(())
}

fn count_waiting_messages(backlogs: &[Backlog]) -> u64 {
    backlogs.iter().map(|backlog| backlog.waiting).sum()
}

fn print_backlogs_of_other_targets(lina: &Lina, queue: Option<&str>) -> Result<()> {
    let spools = super::spool::select_spools(lina, queue)?;
    for spool in spools.iter().filter(|spool| spool.target() != lina.target()) {
        let waiting_count = spool.status()?.waiting;
        if waiting_count > 0 {
            print_status!(
                "{} for {} not forwarded: the spool is bound to {}",
                format_message_count(waiting_count),
                spool.queue(),
                spool.target()
            );
        }
    }
    Ok(())
}
