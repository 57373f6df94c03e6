//! `lina status`: prints the message counts of the spools and of a queue on the broker.

use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use lina::Lina;
use serde_json::{Value, json};

use super::Exit;
use crate::formatting::escape_control_characters;
use crate::output::Output;
use crate::report::queue::fetch_queue_status;
use crate::report::spool::SpoolReport;
use crate::value_parsers::parse_queue_name;

const COLUMN_COUNT: usize = 11;
const COLUMN_NAMES: [&str; COLUMN_COUNT] = [
    "QUEUE",
    "TARGET",
    "ACCEPTED",
    "WAITING",
    "FORWARDED",
    "PARKED",
    "DAMAGED",
    "DROPPED",
    "REMOVED",
    "SIZE",
    "OLDEST",
];

#[derive(Args)]
pub struct StatusArgs {
    /// Show only this queue, and also query the broker for its counts
    #[arg(value_parser = parse_queue_name)]
    queue: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run_subcommand(lina: Lina, args: StatusArgs) -> Result<Exit> {
    let mut output = Output::open_stdout()?.ignore_closed_reader();
    let mut reports = Vec::new();
    let mut last_read_error = None;
    for spool in lina.spools()? {
        if args.queue.as_ref().is_some_and(|queue| queue != spool.queue()) {
            continue;
        }
        match SpoolReport::from_spool(&spool) {
            Ok(report) => reports.push(report),
            Err(error) => {
                reports.push(SpoolReport::from_read_error(&spool, &error));
                last_read_error = Some(error);
            }
        }
    }
    let queue_status = match &args.queue {
        Some(queue) => Some(fetch_queue_status(&lina, queue).await),
        None => None,
    };

    if args.json {
        let mut status = json!({ "spools": reports });
        if let Some(queue_status) = queue_status {
            status["broker"] = queue_status;
        }
        output.write_line(status)?;
    } else {
        print_spool_table(&mut output, &reports)?;
        if let Some(queue_status) = &queue_status {
            print_queue_status(&mut output, queue_status)?;
        }
    }
    output.flush()?;

    match last_read_error {
        Some(error) => Err(error.into()),
        None => Ok(Exit::Success),
    }
}

fn print_spool_table(output: &mut Output, reports: &[SpoolReport]) -> Result<()> {
    if reports.is_empty() {
        return output.write_line("nothing has been spooled");
    }

    let mut rows = vec![COLUMN_NAMES.map(String::from)];
    rows.extend(reports.iter().map(format_spool_row));
    let column_widths: Vec<_> = (0..COLUMN_COUNT)
        .map(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0))
        .collect();
    for row in &rows {
        let cells: Vec<_> =
            row.iter().zip(&column_widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        output.write_line(cells.join("  ").trim_end())?;
    }

    for report in reports {
        if let Some(error) = &report.last_error {
            let error = escape_control_characters(error);
            output.write_line(format_args!("{} waits: {error}", report.queue))?;
        }
    }
    Ok(())
}

fn format_spool_row(report: &SpoolReport) -> [String; COLUMN_COUNT] {
    let oldest_age = match report.oldest_age_seconds {
        Some(seconds) => {
            humantime::format_duration(Duration::from_secs(seconds as u64)).to_string()
        }
        None => "-".into(),
    };
    [
        report.queue.clone(),
        escape_control_characters(&report.target),
        report.accepted.to_string(),
        report.waiting.to_string(),
        report.forwarded.to_string(),
        report.parked.to_string(),
        report.damaged.to_string(),
        report.dropped.to_string(),
        report.removed.to_string(),
        ByteSize(report.bytes).to_string(),
        oldest_age,
    ]
}

/// Prints the result of [`fetch_queue_status`]: one line of totals, then one line per node.
fn print_queue_status(output: &mut Output, status: &Value) -> Result<()> {
    let queue = format_string_field(status, "queue");
    let target = format_string_field(status, "target");
    output.write_line(format_args!("{queue} on {target}: {}", format_counts(status)))?;

    if let Some(node_statuses) = status["nodes"].as_array() {
        for node_status in node_statuses {
            let node = format_string_field(node_status, "node");
            output.write_line(format_args!("  {node}: {}", format_counts(node_status)))?;
        }
    }
    Ok(())
}

/// Formats the counts in `status`, or the reason why it has none.
fn format_counts(status: &Value) -> String {
    let counts: Vec<_> = ["ready", "held", "dead", "consumers"]
        .into_iter()
        .filter(|field| status[field].is_u64())
        .map(|field| format!("{field} {}", status[field]))
        .collect();
    match status["exists"].as_bool() {
        Some(true) if status["partial"] == true => counts.join(", ") + ", and perhaps more",
        Some(true) => counts.join(", "),
        Some(false) => "no such queue".into(),
        None => format_string_field(status, "error"),
    }
}

fn format_string_field(object: &Value, field: &str) -> String {
    escape_control_characters(object[field].as_str().unwrap_or_default())
}
