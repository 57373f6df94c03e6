//! The state of one measurement, from which all interfaces generate the same messages.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use lina::Message;

use super::cases::Input;
use crate::measure::read_process_memory_mib;
use crate::support::generate_body;

#[derive(Clone)]
pub struct Job {
    pub input: Input,
    pub data_directory: PathBuf,
    /// `None` for the embedded queue.
    pub broker_url: Option<String>,
    body: Bytes,
    peak_memory_mib: Arc<AtomicU64>,
}

impl Job {
    pub fn new(input: Input, data_directory: &Path) -> Self {
        Self {
            input,
            data_directory: data_directory.into(),
            broker_url: std::env::var("BENCH_BROKER").ok(),
            body: generate_body(input.body_size),
            peak_memory_mib: Arc::default(),
        }
    }

    /// Returns the queue for a message number. Consecutive numbers cycle through the queues.
    pub fn format_queue_name(&self, number: u64) -> String {
        format!("q{}-{}", std::process::id(), number % self.input.queue_count)
    }

    fn format_key(&self, number: u64) -> Option<String> {
        number.checked_rem(self.input.key_count).map(|key| format!("customer-{key}"))
    }

    fn generate_headers(&self) -> impl Iterator<Item = (String, &'static str)> {
        (0..self.input.header_count).map(|index| (format!("header-{index}"), "some twenty letters"))
    }

    /// Returns a function that creates the message with a given number.
    pub fn create_message_factory(&self) -> impl Fn(u64) -> Message + Clone + use<> {
        let mut template = Message::new(self.body.clone());
        for (name, value) in self.generate_headers() {
            template = template.with_header(name, value);
        }

        let job = self.clone();
        move |number| match job.format_key(number) {
            Some(key) => template.clone().with_key(key),
            None => template.clone(),
        }
    }

    /// Formats the messages with the given `numbers` as input for `lina send --jsonl`.
    pub fn format_json_lines(&self, numbers: impl Iterator<Item = u64>) -> String {
        let headers: serde_json::Value = self.generate_headers().collect();
        let body = str::from_utf8(&self.body).unwrap();
        let line_suffix = format!("\"headers\":{headers},\"body\":\"{body}\"}}\n");
        let format_line = |number| match self.format_key(number) {
            Some(key) => format!("{{\"key\":\"{key}\",{line_suffix}"),
            None => format!("{{{line_suffix}"),
        };
        numbers.map(format_line).collect()
    }

    /// Spawns a thread that samples the memory usage of a process until that process exits.
    pub fn monitor_memory(&self, process_id: u32) {
        let peak_memory_mib = self.peak_memory_mib.clone();
        std::thread::spawn(move || {
            while let Some(memory_mib) = read_process_memory_mib(process_id) {
                peak_memory_mib.fetch_max(memory_mib as u64, Relaxed);
                std::thread::sleep(Duration::from_millis(20));
            }
        });
    }

    /// The highest memory usage of any monitored process.
    pub fn peak_memory_mib(&self) -> u64 {
        self.peak_memory_mib.load(Relaxed)
    }

    /// Prints the rate of a step that has processed all messages since `started`.
    pub fn print_rate(&self, step: &str, started: Instant) {
        let rate = self.input.message_count as f64 / started.elapsed().as_secs_f64();
        print!("  {step} {rate:>7.0}/s");
    }
}

pub fn print_duration(step: &str, started: Instant) {
    print!("  {step} {:.2} s", started.elapsed().as_secs_f64());
}
