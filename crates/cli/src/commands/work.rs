//! `lina work`: runs a command for each message.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::process::{ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use lina::{Failure, Lina, Message};
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::process::Rlimit;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{ChildStderr, Command};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Exit;
use crate::consumer_args::ConsumerArgs;
use crate::output::ReaderClosed;
use crate::process_group::ProcessGroups;

/// The exit code, from sysexits.h, with which a command reports an unavailable dependency.
const EX_TEMPFAIL: i32 = 75;
const DEFAULT_PREFETCH_PER_COMMAND: u16 = 32;
const STDERR_TAIL_BYTES: usize = 400;
/// How long to wait for the end of a command's stderr after the command has exited. A background
/// process can hold the pipe open indefinitely.
const STDERR_CLOSE_TIMEOUT: Duration = Duration::from_millis(50);
/// How long a stopping `work` waits for the broker to confirm the last replies and dead letters.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
#[command(after_help = "The command receives the body on stdin, and LINA_ID, LINA_KEY and \
    LINA_ATTEMPT in its environment. Exit code 0 acknowledges the message. Exit code 75 reports an \
    unavailable dependency: work pauses, and the attempt is not counted. If the message is a \
    request, stdout is sent as the reply, and a failure is returned to the caller without a retry.")]
pub struct WorkArgs {
    #[command(flatten)]
    consumer: ConsumerArgs,
    /// Program and arguments to run, without a shell
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

struct CommandRunner {
    /// The program, followed by its arguments.
    command_line: Vec<OsString>,
    stop: CancellationToken,
    /// Set if the program cannot be started for any message.
    fatal_error: OnceLock<String>,
    process_groups: ProcessGroups,
    running_commands: TaskTracker,
    is_stdout_closed: AtomicBool,
}

/// `descriptor_limit` is the `RLIMIT_NOFILE` for the commands.
pub async fn run_subcommand(
    lina: Lina,
    mut args: WorkArgs,
    descriptor_limit: Rlimit,
) -> Result<Exit> {
    let stop = crate::signals::install_stop_handler()?.child_token();
    let concurrency = args.consumer.resolve_concurrency(&lina);
    let default_prefetch = concurrency.saturating_mul(DEFAULT_PREFETCH_PER_COMMAND);
    args.consumer.set_default_prefetch(&lina, default_prefetch);
    let consumer = args.consumer.create_consumer(&lina, &stop);

    let runner = Arc::new(CommandRunner {
        command_line: args.command,
        stop,
        fatal_error: OnceLock::new(),
        process_groups: ProcessGroups::new(descriptor_limit),
        running_commands: TaskTracker::new(),
        is_stdout_closed: AtomicBool::new(false),
    });
    let handler = runner.clone();
    let consumer_future =
        consumer.run_replying(async move |message| handler.handle_message(&message).await);
    tokio::select! {
        result = consumer_future => result?,
        () = runner.wait_for_settle_timeout() => bail!(
            "{} has not confirmed a reply or dead letter within {SETTLE_TIMEOUT:?}; the original message stays in the queue",
            lina.target()
        ),
    }

    if let Some(error) = runner.fatal_error.get() {
        bail!("{error}");
    }
    Ok(if runner.is_stdout_closed.load(Ordering::Relaxed) { Exit::Failure } else { Exit::Success })
}

impl CommandRunner {
    /// Returns `SETTLE_TIMEOUT` after `stop` is cancelled and the last command has exited.
    async fn wait_for_settle_timeout(&self) {
        self.stop.cancelled().await;
        self.running_commands.close();
        self.running_commands.wait().await;
        tokio::time::sleep(SETTLE_TIMEOUT).await;
    }

    /// Runs the command. Returns its stdout as the reply if `message` has a reply address, and an
    /// empty message otherwise.
    async fn handle_message(&self, message: &Message) -> Result<Message, Failure> {
        let _running_token = self.running_commands.token();
        let reply_file = match message.reply_to() {
            Some(_) => Some(create_unnamed_file().map_err(Failure::unavailable)?),
            None => None,
        };
        let command =
            self.build_command(message, reply_file.as_ref()).map_err(Failure::unavailable)?;
        let (mut child, group) = self
            .process_groups
            .spawn_command(command)
            .map_err(|error| self.handle_spawn_error(&error))?;

        let stderr_tail = Arc::default();
        let stderr_task = child
            .stderr
            .take()
            .map(|stderr| tokio::spawn(copy_stderr(stderr, Arc::clone(&stderr_tail))));
        let status = child.wait().await?;
        if let Some(stderr_task) = stderr_task {
            let _ = tokio::time::timeout(STDERR_CLOSE_TIMEOUT, stderr_task).await;
        }

        if status.success() {
            self.process_groups.retain_until_exit(group);
            return reply_file.map_or(Ok(Message::default()), read_reply);
        }
        // Kill the failed command's child processes, so that they cannot overlap with the retry.
        drop(group);

        // With stdout closed, every later command would also fail and dead-letter its message.
        if reply_file.is_none() && crate::stdout_reader::is_closed(std::io::stdout()) {
            self.is_stdout_closed.store(true, Ordering::Relaxed);
            self.stop.cancel();
            return Err(Failure::unavailable(ReaderClosed));
        }
        Err(create_exit_failure(status, &stderr_tail.lock()))
    }

    fn build_command(
        &self,
        message: &Message,
        reply_file: Option<&File>,
    ) -> std::io::Result<Command> {
        let mut command = Command::new(&self.command_line[0]);
        if let Some(reply_file) = reply_file {
            command.stdout(reply_file.try_clone()?);
        }
        if let Some(remaining_time) = lina::actions::time_left() {
            command.env("LINA_TIME_LEFT_MS", remaining_time.as_millis().to_string());
        }
        command
            .args(&self.command_line[1..])
            .env("LINA_ID", message.id().map(ToString::to_string).unwrap_or_default())
            .env("LINA_KEY", message.key().unwrap_or_default())
            .env("LINA_ATTEMPT", message.attempt().to_string())
            .stdin(create_stdin_file(message.body())?)
            .stderr(Stdio::piped());
        Ok(command)
    }

    /// Returns the failure for the current message. Stops the consumer if `error` would recur for
    /// every message.
    fn handle_spawn_error(&self, error: &std::io::Error) -> Failure {
        let reason = format!("cannot run {}: {error}", self.command_line[0].display());
        match Errno::from_io_error(error) {
            // An error without an errno means that a value contains a NUL byte.
            None | Some(Errno::TOOBIG) => Failure::permanent(format_args!(
                "the id or the key is not a valid environment variable value: {error}"
            )),
            Some(Errno::NOENT | Errno::ACCESS | Errno::NOTDIR | Errno::NOEXEC | Errno::LOOP) => {
                let _ = self.fatal_error.set(reason.clone());
                self.stop.cancel();
                Failure::unavailable(reason)
            }
            Some(_) => Failure::unavailable(reason),
        }
    }
}

fn create_exit_failure(status: ExitStatus, stderr_tail: &[u8]) -> Failure {
    let reason = match String::from_utf8_lossy(stderr_tail).trim() {
        "" => format!("the command ended with {status}"),
        stderr_tail => format!("the command ended with {status}: {stderr_tail}"),
    };
    if status.code() == Some(EX_TEMPFAIL) {
        Failure::unavailable(reason)
    } else {
        Failure::retry(reason)
    }
}

/// Returns an unnamed file that contains `body`. With a pipe, a command that outlives this process
/// could read a truncated body and treat it as complete.
fn create_stdin_file(body: &[u8]) -> std::io::Result<File> {
    let mut file = create_unnamed_file()?;
    file.write_all(body)?;
    file.rewind()?;
    Ok(file)
}

fn create_unnamed_file() -> std::io::Result<File> {
    #[cfg(target_os = "linux")]
    return Ok(rustix::fs::memfd_create("body", rustix::fs::MemfdFlags::CLOEXEC)?.into());
    #[cfg(not(target_os = "linux"))]
    tempfile::tempfile()
}

fn read_reply(mut file: File) -> Result<Message, Failure> {
    let mut body = Vec::new();
    file.rewind()?;
    // Read one byte past the limit, so that an oversized reply is rejected instead of truncated.
    file.take(Message::MAX_BODY_BYTES as u64 + 1).read_to_end(&mut body)?;
    Ok(Message::new(body))
}

/// Copies `child_stderr` to this process's stderr. Keeps the last `STDERR_TAIL_BYTES` in
/// `stderr_tail`, for the dead-letter reason.
async fn copy_stderr(mut child_stderr: ChildStderr, stderr_tail: Arc<Mutex<Vec<u8>>>) {
    let mut buffer = vec![0; 8192];
    let mut stderr = tokio::io::stderr();
    while let Ok(len @ 1..) = child_stderr.read(&mut buffer).await {
        {
            let mut tail = stderr_tail.lock();
            tail.extend_from_slice(&buffer[..len]);
            let excess_len = tail.len().saturating_sub(STDERR_TAIL_BYTES);
            tail.drain(..excess_len);
        }
        let _ = stderr.write_all(&buffer[..len]).await;
        let _ = stderr.flush().await;
    }
}
