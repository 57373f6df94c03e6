//! Prints deliveries, and acknowledges each once the reader of stdout has read its entire line.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use lina::{Deliveries, Message, Received};
use tokio_util::sync::CancellationToken;

use super::ReceiveArgs;
use crate::commands::Exit;
use crate::formatting::{escape_control_characters, format_message_count};
use crate::output::{MessageFormat, Output, ReaderClosed};
use crate::progress::Progress;

const MAX_BATCH_SIZE: u64 = 512;
/// The kernel has no event for a drained pipe, so the pipe is polled with exponential backoff.
const MIN_POLL_INTERVAL: Duration = Duration::from_micros(50);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);
const TOKIO_TIMER_RESOLUTION: Duration = Duration::from_millis(1);
/// How long to wait for the reader's first read once the output is complete. The reader may be a
/// parent process that waits for this process to exit before reading, which would deadlock.
const FIRST_READ_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait for the reader after SIGINT or SIGTERM.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// A printed message whose line the reader has not read completely.
struct UnreadMessage {
    /// The offset in the output at which the line ends.
    end_offset: u64,
    message: Received,
}

pub struct Printer<'a> {
    output: Output,
    args: &'a ReceiveArgs,
    /// In print order.
    unread: VecDeque<UnreadMessage>,
    printed_count: u64,
    printed_at: Instant,
    /// True once no further message will be printed.
    is_complete: bool,
    /// The error that ended printing. The lines that were written before it are still acknowledged.
    print_error: Option<anyhow::Error>,
    poll_interval: Duration,
}

impl<'a> Printer<'a> {
    pub fn new(output: Output, args: &'a ReceiveArgs) -> Self {
        Self {
            output,
            args,
            unread: VecDeque::new(),
            printed_count: 0,
            printed_at: Instant::now(),
            is_complete: false,
            print_error: None,
            poll_interval: MAX_POLL_INTERVAL,
        }
    }

    pub async fn print_messages(
        mut self,
        deliveries: &mut Deliveries,
        stop: &CancellationToken,
    ) -> Result<Exit> {
        let mut progress = Progress::new("receiving", self.args.count).hide_if_stdout_is_terminal();
        let mut stopped_at = None;
        loop {
            if stopped_at.is_none() && stop.is_cancelled() {
                stopped_at = Some(Instant::now());
                self.is_complete = true;
            }
            self.ack_consumed_messages()?;
            if self.is_finished() {
                return self.into_exit();
            }
            if self.is_reader_timed_out(stopped_at) {
                bail!(
                    "timed out waiting for the reader of stdout; {} printed but not acknowledged",
                    format_message_count(self.unread.len() as u64)
                );
            }
            if let Some(first) = self.wait_for_message(deliveries, stop).await? {
                self.print_batch(first, deliveries)?;
                progress.set_position(self.printed_count);
            }
        }
    }

    fn ack_consumed_messages(&mut self) -> Result<()> {
        self.output.poll_reader()?;
        let consumed_bytes = self.output.consumed_bytes();
        while let Some(entry) = self.unread.pop_front_if(|entry| entry.end_offset <= consumed_bytes)
        {
            entry.message.ack();
        }
        if self.unread.is_empty() {
            self.poll_interval = MAX_POLL_INTERVAL;
        }
        Ok(())
    }

    fn is_finished(&self) -> bool {
        if !self.unread.is_empty() {
            return self.output.is_reader_closed();
        }
        // With `--idle`, wait for the idle timeout even if the reader has closed: if no further
        // message arrives, the reader has read everything and the exit code is 0.
        self.is_complete || (self.output.is_reader_closed() && self.args.idle.is_none())
    }

    fn is_reader_timed_out(&self, stopped_at: Option<Instant>) -> bool {
        if self.unread.is_empty() {
            return false;
        }
        if let Some(stopped_at) = stopped_at {
            return stopped_at.elapsed() >= STOP_TIMEOUT;
        }
        // The consumer's idle timer does not run while messages are unacknowledged.
        let idle_timeout = if self.is_complete { Some(Duration::ZERO) } else { self.args.idle };
        self.output.consumed_bytes() == 0
            && idle_timeout
                .is_some_and(|idle| self.printed_at.elapsed() >= idle + FIRST_READ_TIMEOUT)
    }

    /// Returns the next message, or `None` if the caller must check the reader and `stop` again.
    async fn wait_for_message(
        &mut self,
        deliveries: &mut Deliveries,
        stop: &CancellationToken,
    ) -> Result<Option<Received>> {
        if !self.is_complete
            && let Some(message) = deliveries.try_receive()
        {
            return Ok(Some(message));
        }
        let interval = self.poll_interval;
        self.poll_interval = (interval * 2).min(MAX_POLL_INTERVAL);
        // Tokio's timer is too coarse for short intervals. They matter with a small prefetch, where
        // the broker delivers the next message only after the pending ack.
        if interval < TOKIO_TIMER_RESOLUTION || self.is_complete {
            std::thread::sleep(interval);
            return Ok(None);
        }
        tokio::select! {
            biased;
            () = stop.cancelled() => Ok(None),
            message = deliveries.receive() => {
                let message = message?;
                self.is_complete = message.is_none();
                Ok(message)
            }
            () = tokio::time::sleep(interval), if self.output.has_reader() => Ok(None),
        }
    }

    /// Prints `first`, and the messages that have already arrived after it.
    fn print_batch(&mut self, first: Received, deliveries: &mut Deliveries) -> Result<()> {
        let remaining_count = self.args.count.unwrap_or(u64::MAX) - self.printed_count;
        let batch = std::iter::once(first)
            .chain(std::iter::from_fn(|| deliveries.try_receive()))
            .take(remaining_count.min(MAX_BATCH_SIZE) as usize);
        self.print_error = self.write_lines(batch).err();
        if self.print_error.is_some() {
            let written_bytes = self.output.written_bytes();
            self.unread.retain(|entry| entry.end_offset <= written_bytes);
        }
        self.is_complete =
            self.print_error.is_some() || Some(self.printed_count) == self.args.count;
        self.printed_at = Instant::now();
        self.poll_interval = MIN_POLL_INTERVAL;
        self.output.sync_file()
    }

    fn write_lines(&mut self, batch: impl Iterator<Item = Received>) -> Result<()> {
        let format = MessageFormat::from_jsonl_flag(self.args.jsonl);
        for message in batch {
            if format == MessageFormat::Jsonl
                && let Err(error) = check_send_limits(&message)
            {
                self.output.flush()?;
                return Err(error);
            }
            self.output.write_message(&message, format)?;
            self.unread.push_back(UnreadMessage { end_offset: self.output.end_offset(), message });
            self.printed_count += 1;
        }
        self.output.flush()
    }

    fn into_exit(self) -> Result<Exit> {
        match self.print_error {
            None if self.is_complete && self.unread.is_empty() => Ok(Exit::Success),
            Some(error) if !error.is::<ReaderClosed>() => Err(error),
            _ if self.output.consumed_bytes() == 0 => {
                bail!("the reader of stdout has closed it; no message was acknowledged")
            }
            // Print no error, because a reader such as `head` closes early on purpose.
            _ => Ok(Exit::Failure),
        }
    }
}

/// Fails if `message` exceeds Lina's limits, as a message from another client can. `send --jsonl`
/// would reject its line after the original has been acknowledged, which would lose the message.
fn check_send_limits(message: &Message) -> Result<()> {
    message.clone().prepare_for_send().map(drop).with_context(|| {
        let id = message
            .id()
            .map_or("with no id".into(), |id| escape_control_characters(&id.to_string()));
        format!("message {id} stays in the queue, since `send --jsonl` would reject it")
    })
}
