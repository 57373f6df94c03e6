//! The options that the builder collects, and their validation.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use lina_core::{Destination, Error, Result};

use super::dispatch::{
    AckSettings, BatchLimit, DeliveryMode, DispatchSettings, RetrySettings, SchedulingSettings,
};
use crate::config::{MAX_CONCURRENCY, QueueSettings};

/// The largest prefetch that AMQP 0-9-1 can encode.
const MAX_PREFETCH: usize = 65_535;
const DEFAULT_PREFETCH: usize = 1024;

/// A consumer's options, as documented on the methods of [`Consumer`](super::Consumer).
///
/// The dispatcher and the subscriptions receive only their own parts, as [`DispatchSettings`] and
/// [`SubscribeOptions`](super::subscribe_options::SubscribeOptions).
#[derive(Clone)]
pub(crate) struct ConsumerOptions {
    pub(crate) queue: Destination,

    // For the dispatcher.
    pub(super) mode: DeliveryMode,
    pub(crate) concurrency: usize,
    /// The maximum batch size.
    pub(crate) max_batch_size: usize,
    /// A lower limit on the batch size, which the handler changes while the consumer runs.
    pub(crate) adaptive_batch_size: Option<Arc<AtomicUsize>>,
    pub(super) retry: RetrySettings,
    pub(super) ack: AckSettings,
    pub(super) release_after: Duration,
    pub(super) max_message_count: u64,
    /// True if the handler detects redeliveries itself, as `once` does with its inbox table.
    pub(crate) has_inbox: bool,

    // For the receive loop and its subscriptions.
    pub(crate) prefetch: usize,
    pub(crate) is_ordered: bool,
    /// If true, blob references are delivered without fetching their bodies.
    pub(crate) keeps_references: bool,
    /// The consumer stops after it has had no messages for this long.
    pub(crate) idle_timeout: Option<Duration>,

    // For the pool.
    /// The timeout of one call of the handler.
    pub(crate) handler_timeout: Option<Duration>,
    /// How long running handlers may take to finish when the consumer stops.
    pub(crate) grace_period: Duration,
}

impl ConsumerOptions {
    /// Returns the defaults, overridden by the `configured` settings of the config file.
    pub(super) fn new(queue: Destination, configured: &QueueSettings) -> Self {
        let defaults = RetrySettings::default();
        let initial_backoff = configured.backoff.unwrap_or(defaults.initial_backoff);
        let retry = RetrySettings {
            max_attempts: configured
                .attempts
                .map_or(defaults.max_attempts, |count| count.get().into()),
            initial_backoff,
            max_backoff: defaults.max_backoff.max(initial_backoff),
            blocks_key: configured.block_key_on_failure,
        };
        Self {
            queue,
            mode: DeliveryMode::Handler,
            concurrency: configured.concurrency.map_or(1, |count| count.get().into()),
            max_batch_size: 1,
            adaptive_batch_size: None,
            retry,
            ack: AckSettings::default(),
            release_after: Duration::from_secs(60),
            max_message_count: u64::MAX,
            has_inbox: false,
            prefetch: DEFAULT_PREFETCH,
            is_ordered: configured.ordered,
            keeps_references: false,
            idle_timeout: None,
            handler_timeout: configured.timeout,
            grace_period: Duration::from_secs(30),
        }
    }

    /// Sets the effective prefetch and batch size, and validates all limits. The default prefetch
    /// covers one running and one waiting batch for each handler.
    pub(super) fn resolve_limits(&mut self, requested_prefetch: Option<usize>) -> Result<()> {
        let pipeline_size = self.concurrency.saturating_mul(self.max_batch_size).saturating_mul(2);
        let prefetch =
            requested_prefetch.unwrap_or(pipeline_size.clamp(DEFAULT_PREFETCH, MAX_PREFETCH));

        validate_limit("concurrency", self.concurrency, MAX_CONCURRENCY)?;
        validate_limit("the batch size", self.max_batch_size, MAX_PREFETCH)?;
        validate_limit("prefetch", prefetch, MAX_PREFETCH)?;
        validate_limit("attempts", self.retry.max_attempts as usize, u32::MAX as usize)?;

        self.prefetch = prefetch;
        self.max_batch_size = self.max_batch_size.min(prefetch);
        Ok(())
    }

    /// Returns the current maximum number of messages in a job.
    #[cfg(feature = "once")]
    pub(crate) fn get_current_batch_limit(&self) -> usize {
        self.to_batch_limit().get_current()
    }

    fn to_batch_limit(&self) -> BatchLimit {
        BatchLimit {
            max_size: self.max_batch_size,
            adaptive_size: self.adaptive_batch_size.clone(),
        }
    }

    pub(super) fn to_dispatch_settings(&self) -> DispatchSettings {
        DispatchSettings {
            queue: self.queue.clone(),
            scheduling: SchedulingSettings {
                mode: self.mode,
                concurrency: self.concurrency,
                batch_limit: self.to_batch_limit(),
                is_ordered: self.is_ordered,
            },
            retry: self.retry,
            ack: self.ack,
            release_after: self.release_after,
            has_inbox: self.has_inbox,
            max_message_count: self.max_message_count,
        }
    }
}

fn validate_limit(name: &str, value: usize, max_value: usize) -> Result<()> {
    if (1..=max_value).contains(&value) {
        return Ok(());
    }
    Err(Error::invalid(format_args!("{name} must be from 1 to {max_value}, but is {value}")))
}
