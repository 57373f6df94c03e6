//! Two `lina send` processes and two ordered consumers, with numbered messages on 1,000 keys.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::process::ChildStdin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use lina::Lina;
use lina_testbed::wait_until;
use tokio::runtime::Runtime;

use crate::support::{ChildProcess, CliFixture};

/// The key of message `number` is `number % KEY_COUNT`.
const KEY_COUNT: u64 = 1000;
const BATCH_SIZE: u64 = 10;
const BATCH_INTERVAL: Duration = Duration::from_millis(10);

/// Counts the handled messages, and checks their order within each key.
#[derive(Default)]
struct OrderChecker {
    /// The next expected message number for each sender index and key.
    expected_numbers: HashMap<(usize, u64), u64>,
    /// The number of messages from each sender, without duplicates.
    handled_counts: [u64; 2],
    /// Order violations and consumer errors.
    errors: Vec<String>,
}

impl OrderChecker {
    /// Records a handled message. A number below the expected one is a duplicate, which is allowed.
    fn record_message(&mut self, sender_index: usize, number: u64) {
        let key = number % KEY_COUNT;
        let expected = self.expected_numbers.entry((sender_index, key)).or_insert(key);
        if number > *expected {
            self.errors
                .push(format!("{sender_index}-{number} arrived before {sender_index}-{expected}"));
        } else if number == *expected {
            *expected += KEY_COUNT;
            self.handled_counts[sender_index] += 1;
        }
    }
}

/// A restartable `lina send` with continuous input.
pub struct Sender {
    pub cli: CliFixture,
    index: usize,
    queue: &'static str,
    /// All messages with a number below this count are durable.
    accepted_count: Arc<AtomicU64>,
    should_end_input: Arc<AtomicBool>,
    running: Option<RunningSender>,
}

struct RunningSender {
    process: ChildProcess,
    /// Increments `accepted_count` for each id that `process` prints.
    id_counter: JoinHandle<()>,
}

impl Sender {
    fn start(config: &str, queue: &'static str, index: usize) -> Self {
        let mut sender = Self {
            cli: CliFixture::with_config(config),
            index,
            queue,
            accepted_count: Arc::default(),
            should_end_input: Arc::default(),
            running: None,
        };
        sender.spawn();
        sender
    }

    /// Spawns a process that continues after the last accepted message.
    pub fn spawn(&mut self) {
        let arguments =
            format!("send {} --jsonl --print-ids --wait 120s --require-forwarded", self.queue);
        let mut process = ChildProcess::spawn_piped(&mut self.cli.create_command(&arguments));

        let input = process.take_stdin();
        let sender_index = self.index;
        let first_number = self.accepted_count.load(SeqCst);
        let should_end_input = self.should_end_input.clone();
        thread::spawn(move || write_messages(input, sender_index, first_number, &should_end_input));

        let ids = BufReader::new(process.take_stdout()).lines();
        let accepted_count = self.accepted_count.clone();
        let id_counter = thread::spawn(move || {
            for _ in ids {
                accepted_count.fetch_add(1, SeqCst);
            }
        });
        self.running = Some(RunningSender { process, id_counter });
    }

    pub fn process(&self) -> &ChildProcess {
        &self.running.as_ref().unwrap().process
    }

    pub fn kill(&mut self) {
        let RunningSender { process, id_counter } = self.running.take().unwrap();
        drop(process);
        id_counter.join().unwrap();
    }

    /// Ends the input, asserts that the process succeeds, and returns the accepted message count.
    fn finish(&mut self) -> u64 {
        self.should_end_input.store(true, SeqCst);
        let RunningSender { mut process, id_counter } = self.running.take().unwrap();
        assert_eq!(process.wait_for_exit(), Some(0));
        id_counter.join().unwrap();
        self.accepted_count.load(SeqCst)
    }
}

/// Writes batches of messages to `input` until `should_end` is set or a write fails.
fn write_messages(
    mut input: ChildStdin,
    sender_index: usize,
    first_number: u64,
    should_end: &AtomicBool,
) {
    let format_line = |number: u64| {
        let id = format!("{sender_index}-{number}");
        let key = number % KEY_COUNT;
        format!("{{\"id\":\"{id}\",\"key\":\"{key}\",\"body\":\"{sender_index} {number}\"}}\n")
    };

    let mut batch_start = first_number;
    while !should_end.load(SeqCst) {
        let batch: String = (batch_start..batch_start + BATCH_SIZE).map(format_line).collect();
        if input.write_all(batch.as_bytes()).is_err() {
            return;
        }
        batch_start += BATCH_SIZE;
        thread::sleep(BATCH_INTERVAL);
    }
}

/// The senders and the consumers of one queue.
pub struct Workload {
    pub senders: [Sender; 2],
    checker: Arc<Mutex<OrderChecker>>,
    runtime: Runtime,
    /// Keeps each consumer's client and directory alive.
    consumers: Vec<(Lina, CliFixture)>,
}

impl Workload {
    /// Starts the senders and consumers with the config file `config`, and waits for progress.
    pub fn start(config: &str, queue: &'static str) -> Self {
        let mut workload = Self {
            senders: [0, 1].map(|index| Sender::start(config, queue, index)),
            checker: Arc::default(),
            runtime: Runtime::new().unwrap(),
            consumers: Vec::new(),
        };
        for _ in 0..2 {
            workload.add_consumer(config, queue);
        }
        workload.wait_for_progress();
        workload
    }

    fn add_consumer(&mut self, config: &str, queue: &'static str) {
        let cli = CliFixture::with_config(config);
        let builder = Lina::builder().data(cli.path("data")).config_file(cli.path("lina.toml"));
        let lina = self.runtime.block_on(builder.open()).unwrap();

        let checker = self.checker.clone();
        let consumer = lina.consumer(queue).ordered().concurrency(8).run(async move |message| {
            let (sender_index, number) = message.text()?.split_once(' ').unwrap();
            checker.lock().unwrap().record_message(sender_index.parse()?, number.parse()?);
            Ok(())
        });

        let checker = self.checker.clone();
        self.runtime.spawn(async move {
            if let Err(error) = consumer.await {
                checker.lock().unwrap().errors.push(error.to_string());
            }
        });
        self.consumers.push((lina, cli));
    }

    /// Returns the number of handled messages per sender. Panics if the checker has an error.
    #[track_caller]
    fn get_handled_counts(&self) -> [u64; 2] {
        let checker = self.checker.lock().unwrap();
        let first_errors: Vec<_> = checker.errors.iter().take(10).collect();
        assert!(first_errors.is_empty(), "{first_errors:?}");
        checker.handled_counts
    }

    /// Waits until the consumers have handled two new messages per key from each sender.
    #[track_caller]
    pub fn wait_for_progress(&self) {
        let min_counts = self
            .senders
            .each_ref()
            .map(|sender| sender.accepted_count.load(SeqCst) + 2 * KEY_COUNT);
        wait_until("new messages are handled", || {
            let handled_counts = self.get_handled_counts();
            handled_counts.into_iter().zip(min_counts).all(|(count, min_count)| count >= min_count)
        });
    }

    /// Stops the senders. Asserts that no send failed, no message was lost, and each key's messages
    /// were handled in order.
    #[track_caller]
    pub fn finish(mut self) {
        let sent_counts = self.senders.each_mut().map(Sender::finish);
        wait_until("all messages are handled", || self.get_handled_counts() == sent_counts);
        for sender in &self.senders {
            assert_eq!(sender.cli.get_spool_status()["waiting"], 0);
        }
    }
}
