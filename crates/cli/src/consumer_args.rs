//! The consumer options that `work` and `sink` share.

use std::time::Duration;

use clap::Args;
use lina::{Consumer, Lina};
use tokio_util::sync::CancellationToken;

use crate::output::print_status;
use crate::value_parsers::{parse_duration, parse_queue_name};

const MAX_BACKOFF: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct ConsumerArgs {
    /// Queue to consume; it is created if it does not exist
    #[arg(value_parser = parse_queue_name)]
    queue: String,
    /// Number of messages to handle concurrently; messages with the same key still run in order
    /// [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1000))]
    concurrency: Option<u16>,
    /// Number of attempts before a message is dead-lettered (moved to the queue QUEUE.dead)
    /// [default: 5]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    attempts: Option<u32>,
    /// Delay before the first retry; it doubles with each failure, up to 30s [default: 200ms]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    backoff: Option<Duration>,
    /// Cancel an attempt after this duration, and count it as a failure
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Preserve message order across all processes that consume the queue
    #[arg(long)]
    ordered: bool,
    /// Retry indefinitely instead of dead-lettering, so no later message with the same key runs
    /// before a failed one
    #[arg(long)]
    block_key_on_failure: bool,
    /// Maximum number of unacknowledged messages
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    prefetch: Option<u16>,
    /// Exit after being idle for this duration
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    idle: Option<Duration>,
    /// Grace period after SIGINT or SIGTERM; when it ends, cancel running attempts and exit with 1
    /// [default: unlimited]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    grace: Option<Duration>,
}

impl ConsumerArgs {
    /// Returns `--concurrency`, else the queue's value in the config file, else 1.
    pub fn resolve_concurrency(&self, lina: &Lina) -> u16 {
        let configured = lina.queue_settings(&self.queue).concurrency.map(u16::from);
        self.concurrency.or(configured).unwrap_or(1)
    }

    /// Uses `default` if neither `--prefetch` nor the config file sets a value.
    pub fn set_default_prefetch(&mut self, lina: &Lina, default: u16) {
        let configured = lina.queue_settings(&self.queue).prefetch.map(u16::from);
        self.prefetch.get_or_insert(configured.unwrap_or(default));
    }

    /// Uses `default` if neither `--timeout` nor the config file sets a value.
    pub fn set_default_timeout(&mut self, lina: &Lina, default: Duration) {
        let configured = lina.queue_settings(&self.queue).timeout;
        self.timeout.get_or_insert(configured.unwrap_or(default));
    }

    /// Returns a consumer that runs until `stop` is cancelled, and spawns the `--grace` timer.
    pub fn create_consumer(&self, lina: &Lina, stop: &CancellationToken) -> Consumer {
        if let Some(grace) = self.grace {
            tokio::spawn(enforce_grace_period(stop.clone(), grace));
        }

        let mut consumer = lina
            .consumer(&self.queue)
            .concurrency(self.resolve_concurrency(lina).into())
            // The library returns `Ok` when its grace period ends, which would hide that handlers
            // were cancelled.
            .grace(Duration::MAX)
            .until(stop.clone().cancelled_owned());
        if let Some(attempts) = self.attempts {
            consumer = consumer.attempts(attempts);
        }
        if let Some(initial_backoff) = self.backoff {
            consumer = consumer.backoff(initial_backoff, MAX_BACKOFF);
        }
        if let Some(prefetch) = self.prefetch {
            consumer = consumer.prefetch(prefetch.into());
        }
        if let Some(timeout) = self.timeout {
            consumer = consumer.timeout(timeout);
        }
        if let Some(idle_timeout) = self.idle {
            consumer = consumer.until_idle(idle_timeout);
        }
        if self.ordered {
            consumer = consumer.ordered();
        }
        if self.block_key_on_failure {
            consumer = consumer.block_key_on_failure();
        }
        consumer
    }
}

async fn enforce_grace_period(stop: CancellationToken, grace: Duration) {
    stop.cancelled().await;
    tokio::time::sleep(grace).await;
    let grace = humantime::format_duration(grace);
    print_status!("--grace {grace} has elapsed; unfinished messages stay in the queue");
    crate::signals::force_stop();
}
