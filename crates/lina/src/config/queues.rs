//! Resolves the settings of each queue from the builder and the config file.

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::time::Duration;

use bytesize::ByteSize;
use lina_core::{Error, Result};
use serde::Deserialize;

use super::sending::{Durability, WhenFull};
use super::values::{deserialize_concurrency, deserialize_duration, deserialize_spool_size};
use crate::pattern::find_most_specific;

const DEFAULT_SEND_TIMEOUT: Duration = Duration::from_secs(30);

/// The settings in a `[queues."PATTERN"]` table, from
/// [`Lina::queue_settings`](crate::Lina::queue_settings).
///
/// Each key has the name of a method of [`Builder`](crate::Builder) or
/// [`Consumer`](crate::Consumer), and calling that method overrides the key. A field is `None` if
/// its key is not set.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct QueueSettings {
    pub(crate) durability: Option<Durability>,
    #[serde(deserialize_with = "deserialize_spool_size")]
    pub(crate) max_spool: Option<ByteSize>,
    pub(crate) when_full: Option<WhenFull>,
    #[serde(deserialize_with = "deserialize_duration")]
    pub(crate) send_timeout: Option<Duration>,
    /// The maximum number of concurrent handler calls.
    #[serde(deserialize_with = "deserialize_concurrency")]
    pub concurrency: Option<NonZeroU16>,
    /// The maximum number of unacknowledged messages.
    pub prefetch: Option<NonZeroU16>,
    /// The timeout for one handler call.
    #[serde(deserialize_with = "deserialize_duration")]
    pub timeout: Option<Duration>,
    pub(crate) attempts: Option<NonZeroU16>,
    #[serde(deserialize_with = "deserialize_duration")]
    pub(crate) backoff: Option<Duration>,
    pub(crate) ordered: bool,
    pub(crate) block_key_on_failure: bool,
}

impl QueueSettings {
    /// Returns the settings of the queue's spool, or `None` for [`Durability::Broker`].
    pub(crate) fn to_spool_settings(self) -> Option<lina_spool::Settings> {
        let durability = match self.durability.unwrap_or_default() {
            Durability::Disk => lina_spool::Durability::Disk,
            Durability::Process => lina_spool::Durability::Process,
            Durability::Broker => return None,
        };
        let when_full = match self.when_full.unwrap_or_default() {
            WhenFull::Wait => lina_spool::WhenFull::Reject,
            WhenFull::DropOldest => lina_spool::WhenFull::DropOldest,
        };
        Some(lina_spool::Settings { durability, max_bytes: self.max_spool_bytes(), when_full })
    }

    fn max_spool_bytes(&self) -> u64 {
        self.max_spool.map_or(lina_spool::Settings::default().max_bytes, |size| size.as_u64())
    }

    pub(crate) fn send_timeout(&self) -> Duration {
        self.send_timeout.unwrap_or(DEFAULT_SEND_TIMEOUT)
    }
}

/// The resolved settings of all queues.
pub(crate) struct QueueConfigs {
    /// For queues that match no pattern.
    defaults: QueueSettings,
    by_pattern: BTreeMap<String, QueueSettings>,
}

impl QueueConfigs {
    /// Merges the send settings. `builder_settings` override a queue's table in `by_pattern`, which
    /// overrides `file_defaults`.
    pub(crate) fn new(
        builder_settings: QueueSettings,
        file_defaults: QueueSettings,
        mut by_pattern: BTreeMap<String, QueueSettings>,
    ) -> Result<Self> {
        let merge_settings = |queue_settings: QueueSettings| {
            let layers = [builder_settings, queue_settings, file_defaults];
            QueueSettings {
                durability: layers.iter().find_map(|layer| layer.durability),
                max_spool: layers.iter().find_map(|layer| layer.max_spool),
                when_full: layers.iter().find_map(|layer| layer.when_full),
                send_timeout: layers.iter().find_map(|layer| layer.send_timeout),
                ..queue_settings
            }
        };
        for settings in by_pattern.values_mut() {
            *settings = merge_settings(*settings);
        }
        let queues = Self { defaults: merge_settings(QueueSettings::default()), by_pattern };

        if let Some(max_bytes) = queues.iter().map(QueueSettings::max_spool_bytes).min()
            && max_bytes < lina_spool::Settings::MIN_SIZE_LIMIT
        {
            return Err(Error::invalid(format_args!(
                "max_spool is {max_bytes} bytes: expected at least 64KiB"
            )));
        }
        Ok(queues)
    }

    /// Iterates over the settings of each pattern, and then the defaults.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &QueueSettings> {
        self.by_pattern.values().chain([&self.defaults])
    }

    /// Returns the settings of the most specific pattern that matches `queue`, or the defaults.
    pub(crate) fn get_settings(&self, queue: &str) -> QueueSettings {
        *find_most_specific(&self.by_pattern, queue).unwrap_or(&self.defaults)
    }
}
