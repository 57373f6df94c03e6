//! The `lina` command. It writes data to stdout and diagnostics to stderr.

mod agent;
mod cli;
mod commands;
mod consumer_args;
mod fallback;
mod formatting;
mod global_args;
mod input;
mod job_control;
mod jsonl;
mod lines;
mod output;
mod process_group;
mod progress;
mod report;
mod signals;
mod spilling_output;
mod statement;
mod stdout_reader;
mod text_source;
mod value_parsers;

use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Runtime;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use cli::{Cli, Command};
use commands::Exit;
use formatting::format_error_chain;
use output::{ReaderClosed, print_status};

const MAX_AGENT_THREADS: usize = 4;

fn main() -> ExitCode {
    let matches = Cli::command().get_matches();
    let mut cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    job_control::defer_stop_signals();
    cli.global.resolve_broker_and_target();
    init_logging();

    let exit = match run_to_completion(cli, &matches) {
        Ok(exit) => exit,
        Err(error) if error.is::<ReaderClosed>() => Exit::Success,
        Err(error) => {
            print_status!("{}", format_error_chain(&error));
            Exit::Failure
        }
    };
    ExitCode::from(exit as u8)
}

fn run_to_completion(cli: Cli, matches: &ArgMatches) -> Result<Exit> {
    let inherited_limit = raise_descriptor_limit();
    let runtime = build_runtime(&cli.command)?;
    let queue = fallback::find_queue_argument(matches);
    let subcommand = cli.dispatch_subcommand(queue, inherited_limit);
    signals::run_until_forced_stop(runtime, subcommand).unwrap_or(Ok(Exit::Failure))
}

fn init_logging() {
    // Only Lina's events are logged, because those of other crates can contain parts of a URL.
    let filter = Targets::new()
        .with_target("lina", tracing::Level::INFO)
        .with_target("lina::spans", LevelFilter::OFF);
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .with_target(false)
        .finish()
        .with(filter)
        .init();
}

/// Raises the soft `RLIMIT_NOFILE` to the hard limit. The soft limit is often 1,024, and every
/// connection, spool and child process uses file descriptors.
///
/// Returns the inherited limit, which `work` restores in its child processes.
fn raise_descriptor_limit() -> Rlimit {
    let inherited_limit = getrlimit(Resource::Nofile);
    let raised_limit = Rlimit { current: inherited_limit.maximum, ..inherited_limit };
    let _ = setrlimit(Resource::Nofile, raised_limit);
    inherited_limit
}

/// The runtime always has a worker thread. It handles signals while a subcommand blocks the main
/// thread on stdin or stdout.
fn build_runtime(command: &Command) -> std::io::Result<Runtime> {
    let core_count = std::thread::available_parallelism().map_or(1, usize::from);
    let thread_count = match command {
        Command::Agent(_) => (core_count / 2).clamp(1, MAX_AGENT_THREADS),
        _ => 1,
    };
    tokio::runtime::Builder::new_multi_thread().worker_threads(thread_count).enable_all().build()
}
