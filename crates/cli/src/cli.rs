//! Declares the subcommands and dispatches to them.
//!
//! Clap prints doc comments as help. The first paragraph of a subcommand's comment appears in the
//! command list. The second appears only in that subcommand's `--help`, and defines its terms.
//! The `Args` structs have no doc comments, because clap can print one in place of the
//! subcommand's description.

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use lina::Builder;
use rustix::process::Rlimit;

use crate::commands::{
    Exit, agent, bench, blobs, bridge, completions, dead, declare, flush, receive, register, ring,
    send, send_all, sink, spool, status, tables, work,
};
use crate::fallback;
use crate::global_args::GlobalArgs;

const EXIT_CODES_HELP: &str = "Exit codes:
  0  Success
  1  Failure
  2  Usage error
  3  The messages were accepted, but some were not forwarded; do not send them again";

/// Reliable messaging for services, on the broker they already run.
#[derive(Parser)]
#[command(name = "lina", version, after_help = EXIT_CODES_HELP)]
pub struct Cli {
    #[command(flatten)]
    pub global: GlobalArgs,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Send messages through the spool, an on-disk log that stores them until the broker confirms
    /// them
    Send(send::SendArgs),
    /// Forward spooled messages to the broker
    ///
    /// A spool is an on-disk log that stores sent messages until the broker confirms them.
    Flush(flush::FlushArgs),
    /// Print messages, and acknowledge each once it is written, or read from a pipe
    Receive(receive::ReceiveArgs),
    /// Run a command for each message
    Work(work::WorkArgs),
    /// Send requests to workers, and print the replies in request order
    SendAll(send_all::SendAllArgs),
    /// Run an SQL statement exactly once for each message
    Sink(sink::SinkArgs),
    /// Print the SQL that creates the inbox (deduplication) and outbox tables
    Tables(tables::TablesArgs),
    /// List, replay or purge dead letters (messages that a consumer failed to handle) and parked
    /// messages (messages that cannot be forwarded to the broker)
    #[command(subcommand)]
    Dead(dead::DeadCommand),
    /// Show the message counts of the spools and the broker
    ///
    /// A spool is an on-disk log that stores sent messages until its target (the broker that it is
    /// bound to) confirms them. A parked message is a spooled message that cannot be forwarded. A
    /// dead letter is a message that a consumer failed to handle.
    Status(status::StatusArgs),
    /// Create a queue, topic or subscription, and its dead-letter queue
    ///
    /// A dead-letter queue stores the messages that a consumer failed to handle.
    Declare(declare::DeclareArgs),
    /// Show, verify, unblock or move a spool
    ///
    /// A spool is an on-disk log that stores sent messages until the broker confirms them.
    #[command(subcommand)]
    Spool(spool::SpoolCommand),
    /// Move messages to another broker, preserving ids, keys, headers and order
    Bridge(bridge::BridgeArgs),
    /// Prune the blob store, which holds the bodies that are too large for the broker
    #[command(subcommand)]
    Blobs(blobs::BlobsCommand),
    /// Register a node (a broker and its backups) in etcd while it is healthy
    Register(register::RegisterArgs),
    /// Show or change rings (sets of nodes that queues are sharded across)
    ///
    /// A node is a broker and its backups.
    #[command(subcommand)]
    Ring(ring::RingCommand),
    /// Forward the data directory's spools, and serve the HTTP API, metrics and the dashboard
    ///
    /// A spool is an on-disk log that stores sent messages until the broker confirms them.
    Agent(agent::AgentArgs),
    /// Benchmark the disk and the broker, using a temporary queue
    Bench(bench::BenchArgs),
    /// Print a shell completion script
    Completions(completions::CompletionsArgs),
}

impl Cli {
    /// Runs the subcommand. `queue` is its queue argument, if it has one. `inherited_limit` is the
    /// `RLIMIT_NOFILE` that this process started with.
    pub async fn dispatch_subcommand(
        self,
        queue: Option<&str>,
        inherited_limit: Rlimit,
    ) -> Result<Exit> {
        let Self { global, command } = self;
        let builder = global.create_builder();
        let open_client = async |builder: Builder| {
            let lina = builder.open().await?;
            if let Some(queue) = queue {
                fallback::warn_if_spool_has_other_target(&lina, queue);
            }
            anyhow::Ok(lina)
        };

        match command {
            Command::Send(args) => {
                let lina = open_client(args.configure_builder(builder)).await?;
                send::run_subcommand(lina, args).await
            }
            Command::Flush(args) => flush::run_subcommand(open_client(builder).await?, args).await,
            Command::Receive(args) => {
                receive::run_subcommand(open_client(builder).await?, args).await
            }
            Command::Work(args) => {
                work::run_subcommand(open_client(builder).await?, args, inherited_limit).await
            }
            Command::SendAll(args) => {
                send_all::run_subcommand(open_client(builder).await?, args).await
            }
            Command::Sink(args) => sink::run_subcommand(open_client(builder).await?, args).await,
            Command::Tables(args) => tables::run_subcommand(&args),
            Command::Dead(command) => {
                dead::run_subcommand(open_client(builder).await?, command).await
            }
            Command::Status(args) => {
                status::run_subcommand(open_client(builder).await?, args).await
            }
            Command::Declare(args) => {
                declare::run_subcommand(open_client(builder).await?, args).await
            }
            Command::Spool(command) => spool::run_subcommand(&open_client(builder).await?, command),
            Command::Bridge(args) => {
                let source = open_client(builder).await?;
                bridge::run_subcommand(source, global.create_builder_without_broker(), args).await
            }
            Command::Blobs(command) => {
                blobs::run_subcommand(open_client(builder).await?, command).await
            }
            Command::Register(args) => {
                register::run_subcommand(open_client(builder).await?, args).await
            }
            Command::Ring(command) => {
                ring::run_subcommand(open_client(builder).await?, command).await
            }
            Command::Agent(args) => agent::run_subcommand(global, args).await,
            Command::Bench(args) => bench::run_subcommand(global, args).await,
            Command::Completions(args) => completions::run_subcommand(Self::command(), &args),
        }
    }
}
