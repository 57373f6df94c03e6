//! No message is lost or reordered when senders, receivers and brokers are killed at random times.

use std::io::{BufRead, BufReader, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use lina_testbed::{Broker, Kind, RabbitMq, WAIT_TIMEOUT};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::support::*;

const STEPS_PER_ROUND: u64 = 100;
const STEP_INTERVAL: Duration = Duration::from_millis(20);

/// Numbered messages that pass through `lina send` and `lina receive`, which are killed repeatedly.
struct Workload<'a> {
    cli: &'a CliFixture,
    message_count: u64,
    /// Senders send only numbers below this limit. It rises in steps, so that messages are in
    /// flight during every round.
    send_limit: AtomicU64,
    /// All numbers below this count have been received.
    received_count: AtomicU64,
    /// The maximum time between spawning a process and killing it.
    max_lifetime_ms: u64,
    deadline: Instant,
    has_failed: AtomicBool,
}

impl<'a> Workload<'a> {
    fn new(cli: &'a CliFixture, message_count: u64) -> Self {
        Self {
            cli,
            message_count,
            send_limit: AtomicU64::new(0),
            received_count: AtomicU64::new(0),
            max_lifetime_ms: 500,
            deadline: Instant::now() + WAIT_TIMEOUT * 3,
            has_failed: AtomicBool::new(false),
        }
    }

    /// Returns false after a failure or after the last message. Panics after `deadline`.
    fn should_continue(&self) -> bool {
        let received_count = self.received_count.load(SeqCst);
        assert!(
            Instant::now() < self.deadline,
            "timed out with {received_count} of {} messages received: {}",
            self.message_count,
            self.cli.run("status q").into_stdout_text()
        );
        !self.has_failed.load(SeqCst) && received_count < self.message_count
    }

    /// Spawns and kills senders, and returns the number of kills. Each sender starts at the first
    /// number for which no id has been printed.
    fn run_senders(&self, durability: &str) -> u64 {
        let mut rng = SmallRng::seed_from_u64(1);
        let mut accepted_count = 0;
        let mut kill_count = 0;
        while self.should_continue() {
            let mut sender =
                self.cli.spawn_piped(&format!("send q --print-ids --durability {durability}"));
            let mut stdin = sender.take_stdin();
            let stdout = sender.take_stdout();
            let id_counter = thread::spawn(|| BufReader::new(stdout).lines().count() as u64);

            let lifetime_ms = rng.random_range(5..self.max_lifetime_ms * 4 / 5);
            let kill_time = Instant::now() + Duration::from_millis(lifetime_ms);
            let mut next_number = accepted_count;
            while Instant::now() < kill_time {
                let batch_end = self.send_limit.load(SeqCst).min(next_number + 200);
                stdin.write_all(format_numbers(next_number..batch_end).as_bytes()).unwrap();
                next_number = batch_end;
                thread::sleep(Duration::from_micros(rng.random_range(0..3000)));
            }

            drop(sender);
            accepted_count += id_counter.join().unwrap();
            kill_count += 1;
        }
        kill_count
    }

    /// Spawns and kills receivers, and returns the number of kills. Asserts that no number arrives
    /// before a lower number.
    fn run_receivers(&self, arguments: &str) -> u64 {
        let mut rng = SmallRng::seed_from_u64(2);
        let mut kill_count = 0;
        while self.should_continue() {
            let mut receiver = self.cli.spawn_piped(arguments);
            let stdout = receiver.take_stdout();
            let lifetime = Duration::from_millis(rng.random_range(5..self.max_lifetime_ms));
            thread::spawn(move || {
                thread::sleep(lifetime);
                drop(receiver);
            });

            for line in BufReader::new(stdout).lines() {
                let number: u64 = line.unwrap().parse().unwrap();
                let expected = self.received_count.fetch_max(number + 1, SeqCst);
                if number > expected {
                    self.has_failed.store(true, SeqCst);
                    panic!("{number} arrived before {expected}");
                }
            }
            kill_count += 1;
        }
        kill_count
    }

    /// Sends the messages in `round_count` rounds, and calls `after_round` at the end of each.
    fn run(
        &self,
        durability: &str,
        receive_arguments: &str,
        round_count: u64,
        after_round: impl Fn(),
    ) {
        thread::scope(|scope| {
            let sender_thread = scope.spawn(|| self.run_senders(durability));
            let receiver_thread = scope.spawn(|| self.run_receivers(receive_arguments));

            let step_count = round_count * STEPS_PER_ROUND;
            for step in 1..=step_count {
                self.send_limit.store(self.message_count * step / step_count, SeqCst);
                thread::sleep(STEP_INTERVAL);
                if step.is_multiple_of(STEPS_PER_ROUND) {
                    after_round();
                }
            }

            let min_kill_count = 4000 / self.max_lifetime_ms;
            assert!(sender_thread.join().unwrap() >= min_kill_count);
            assert!(receiver_thread.join().unwrap() >= min_kill_count);
        });

        self.cli.run_checked("flush");
        let status = self.cli.get_spool_status();
        assert!(status["accepted"].as_u64().unwrap() >= self.message_count, "{status}");
        assert_eq!(status["accepted"], status["forwarded"], "{status}");
    }
}

#[test]
fn messages_survive_client_kills_with_disk_durability() {
    Workload::new(&CliFixture::new(), 100_000).run("disk", "receive q", 3, || ());
}

#[test]
fn messages_survive_client_kills_with_process_durability() {
    Workload::new(&CliFixture::new(), 100_000).run("process", "receive q", 3, || ());
}

#[test]
#[ignore = "needs RabbitMQ"]
fn messages_survive_client_and_broker_kills_on_rabbitmq() {
    let server = RabbitMq::start();
    let cli = CliFixture::with_broker(server.url());
    cli.run_checked("declare q");
    // RabbitMQ 4.2 can lose a queue if it is killed shortly after creating the queue.
    thread::sleep(Duration::from_secs(5));

    // Only an ordered consumer waits for the broker to requeue the previous consumer's deliveries.
    Workload::new(&cli, 100_000).run("disk", "receive q --ordered", 4, || server.restart());
}

async fn messages_survive_client_and_broker_kills(kind: Kind) {
    let server = Broker::start(kind);
    let mut url = server.url();
    let mut max_lifetime_ms = 1500;
    if kind == Kind::Kafka {
        // A Kafka consumer group does not rebalance until a killed member's session has timed out.
        url += "?heartbeat=1";
        max_lifetime_ms = 3000;
    }

    let cli = CliFixture::with_broker(url);
    cli.run_checked("declare q");
    let workload = Workload { max_lifetime_ms, ..Workload::new(&cli, 30_000) };
    workload.run("disk", "receive q --ordered", 2, || server.restart());
}

lina_testbed::on_brokers!(activemq: ActiveMq, artemis: Artemis, hornetq: HornetQ, kafka: Kafka, nats: Nats => [
    messages_survive_client_and_broker_kills
]);
