//! Reads the messages of `send` and `send-all` from arguments, a file or stdin.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use clap::Args;
use lina::Message;
use tokio::sync::mpsc;

use crate::lines::{Line, Lines};
use crate::output::print_status;
use crate::text_source::TextSource;
use crate::value_parsers::parse_duration;

const MAX_BATCH_SIZE: usize = 4096;
/// Large enough for a body of the maximum size, escaped or in base64.
const MAX_JSON_LINE_BYTES: usize = 136 << 20;

#[derive(Args)]
pub struct InputArgs {
    /// Message bodies, one message per argument [default: one message per non-empty line of stdin]
    #[arg(value_name = "BODY", conflicts_with_all = ["file", "jsonl"])]
    bodies: Vec<OsString>,
    /// Send this file as one message; with --jsonl, send one message per line
    #[arg(long, value_name = "PATH")]
    file: Option<PathBuf>,
    /// Read one JSON object per line, such as {"id":"…","key":"…","headers":{},"body":"…"}
    #[arg(long)]
    jsonl: bool,
    /// Ordering key; one consumer handles a key's messages in order (across replicas, use --ordered)
    #[arg(long)]
    key: Option<String>,
    /// Message id; valid only for a single message [default: a UUIDv7]
    #[arg(long, conflicts_with = "jsonl", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    id: Option<String>,
    /// Media type of the bodies; JMS clients receive text/* and JSON as text messages
    #[arg(long, value_name = "TYPE")]
    content_type: Option<String>,
    /// Message header; can be repeated
    #[arg(long = "header", value_name = "NAME=VALUE", value_parser = parse_header)]
    headers: Vec<(String, String)>,
    /// Time to live; an expired message is parked (stored locally and not forwarded) or
    /// dead-lettered (moved to the queue QUEUE.dead)
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    ttl: Option<Duration>,
    /// Priority from 0 to 255; a priority queue delivers higher values first
    #[arg(long)]
    priority: Option<u8>,
}

fn parse_header(text: &str) -> Result<(String, String)> {
    let (name, value) =
        text.split_once('=').filter(|(name, _)| !name.is_empty()).context("expected NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

pub struct InputMessage {
    /// The number of the line or `BODY` argument that the message came from, starting at 1.
    pub number: u64,
    pub message: Message,
}

pub type Batch = Vec<InputMessage>;
/// Yields the input in batches. An error is the last item.
pub type BatchReceiver = mpsc::Receiver<Result<Batch>>;
type BatchSender = mpsc::Sender<Result<Batch>>;

impl InputArgs {
    pub fn find_usage_error(&self) -> Option<String> {
        let body_count = self.bodies.len();
        (self.id.is_some() && body_count > 1)
            .then(|| format!("--id requires a single message, but {body_count} bodies were given"))
    }

    pub fn has_ttl(&self) -> bool {
        self.ttl.is_some()
    }

    /// Returns true if each message comes from a line of stdin or of `--file`.
    pub fn is_line_based(&self) -> bool {
        self.bodies.is_empty() && (self.file.is_none() || self.jsonl)
    }

    /// Reads the input on a dedicated thread.
    pub fn spawn_reader(self) -> BatchReceiver {
        let (sender, receiver) = mpsc::channel(2);
        std::thread::spawn(move || {
            if let Err(error) = self.read_messages(&sender) {
                let _ = sender.blocking_send(Err(error));
            }
        });
        receiver
    }

    /// Returns a message with `body` and the fields that the options set.
    fn create_message(&self, body: impl Into<Bytes>) -> Message {
        let mut message = Message::new(body);
        if let Some(key) = &self.key {
            message = message.with_key(key);
        }
        if let Some(content_type) = &self.content_type {
            message = message.with_content_type(content_type);
        }
        if let Some(id) = &self.id {
            message = message.with_id(id);
        }
        if let Some(ttl) = self.ttl {
            message = message.with_ttl(ttl);
        }
        if let Some(priority) = self.priority {
            message = message.with_priority(priority);
        }
        for (name, value) in &self.headers {
            message = message.with_header(name, value);
        }
        message
    }

    fn read_messages(&self, sender: &BatchSender) -> Result<()> {
        if let Some(path) = &self.file {
            return self.read_file(path, sender);
        }
        if self.bodies.is_empty() {
            let stdin = std::io::stdin().as_fd().try_clone_to_owned();
            return self.read_lines(stdin.context("cannot read stdin")?.into(), sender);
        }

        let batch = (1..).zip(&self.bodies).map(|(number, body)| InputMessage {
            number,
            message: self.create_message(body.clone().into_vec()),
        });
        send_batch(sender, batch.collect())
    }

    fn read_file(&self, path: &Path, sender: &BatchSender) -> Result<()> {
        let error_context = || format!("cannot read {}", path.display());
        let file = File::open(path).with_context(error_context)?;
        if self.jsonl {
            return self.read_lines(file, sender);
        }

        let mut body = Vec::new();
        file.take(Message::MAX_BODY_BYTES as u64 + 1)
            .read_to_end(&mut body)
            .with_context(error_context)?;
        ensure!(
            body.len() <= Message::MAX_BODY_BYTES,
            "{} is larger than the limit of 64 MiB",
            path.display()
        );
        send_batch(sender, vec![InputMessage { number: 1, message: self.create_message(body) }])
    }

    fn read_lines(&self, file: File, sender: &BatchSender) -> Result<()> {
        let max_line_bytes = if self.jsonl { MAX_JSON_LINE_BYTES } else { Message::MAX_BODY_BYTES };
        let mut lines = Lines::new(TextSource::new(file), max_line_bytes);
        let mut is_first_line = true;
        while lines.fill_buffer()? {
            let mut batch = Vec::new();
            for line in &mut lines {
                match line.and_then(|line| self.parse_line(line, is_first_line)) {
                    Ok(message) => batch.extend(message),
                    Err(error) => {
                        // The lines before the invalid one are still sent.
                        send_batch(sender, batch)?;
                        return Err(error);
                    }
                }
                is_first_line = false;
                if batch.len() == MAX_BATCH_SIZE {
                    send_batch(sender, batch)?;
                    batch = Vec::with_capacity(MAX_BATCH_SIZE);
                }
            }
            send_batch(sender, batch)?;
        }
        Ok(())
    }

    /// Returns `None` for a `--jsonl` line that contains only whitespace.
    fn parse_line(&self, line: Line, is_first_line: bool) -> Result<Option<InputMessage>> {
        let Line { number, bytes } = line;
        ensure!(
            self.id.is_none() || is_first_line,
            "line {number}: --id requires a single message, but the input has several"
        );

        let message = if self.jsonl {
            if bytes.trim_ascii().is_empty() {
                return Ok(None);
            }
            crate::jsonl::parse_message(&bytes, |body| self.create_message(body))
                .with_context(|| format!("line {number}"))?
        } else {
            // A CR without an LF does not end a line, because logs and binary data can contain one.
            if is_first_line && bytes.contains(&b'\r') {
                print_status!(
                    "the first line contains a CR, which is sent as part of the body; only LF and CRLF end a line"
                );
            }
            self.create_message(bytes)
        };
        Ok(Some(InputMessage { number, message }))
    }
}

fn send_batch(sender: &BatchSender, batch: Batch) -> Result<()> {
    sender.blocking_send(Ok(batch)).ok().context("the input channel is closed")
}

/// Converts `message` to a request for `action`. The expiry is cleared, because the deadline of
/// the call limits the lifetime of a request.
pub fn convert_to_request(message: Message, action: Option<&str>) -> Message {
    let request = message.with_expiry(None);
    match action {
        Some(action) => request.with_header("lina-action", action),
        None => request,
    }
}
