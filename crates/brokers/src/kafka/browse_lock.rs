//! Lets one process at a time browse a dead-letter topic, so that no message is replayed twice.
//!
//! The lock is the assignment of partition 0 in a dedicated consumer group. The holder stops
//! polling, so no rebalance completes until the holder leaves or its session times out.

use std::time::{Duration, Instant};

use lina_core::{ErrorKind, Result};
use rdkafka::consumer::{BaseConsumer, Consumer};

use super::client::{self, ErrorContext, convert_error};
use super::topic::KafkaTopic;

/// Less than the timeout of a subscribe call, whose caller retries on [`ErrorKind::Locked`].
const JOIN_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_TIMEOUT: Duration = Duration::from_millis(10);
/// The highest value that librdkafka accepts.
const MAX_POLL_INTERVAL_MILLIS: &str = "86400000";

/// Dropping the lock leaves the group, which blocks.
pub(super) struct BrowseLock {
    _member: BaseConsumer<ErrorContext>,
}

impl BrowseLock {
    /// Blocks until the lock is acquired, or fails after `JOIN_TIMEOUT`.
    pub(super) fn acquire(topic: &KafkaTopic) -> Result<Self> {
        let member: BaseConsumer<ErrorContext> = client::build_consumer_config(topic)
            .set("group.id", get_lock_group_id(topic))
            // A cooperative rebalance would complete even though the holder does not poll.
            .set("partition.assignment.strategy", "range")
            .set("max.poll.interval.ms", MAX_POLL_INTERVAL_MILLIS)
            .set("auto.offset.reset", "latest")
            .create_with_context(ErrorContext::default())
            .map_err(|error| convert_error(&topic.address, &error))?;

        match wait_for_first_partition(&member, topic) {
            Ok(()) => Ok(Self { _member: member }),
            Err(error) => {
                client::drop_in_background(member);
                Err(error)
            }
        }
    }
}

/// A queue's name cannot contain a colon on Kafka, so this id differs from every queue's group id.
fn get_lock_group_id(topic: &KafkaTopic) -> String {
    format!("lina.{}:lock", topic.name)
}

fn wait_for_first_partition(member: &BaseConsumer<ErrorContext>, topic: &KafkaTopic) -> Result<()> {
    let KafkaTopic { address, name, .. } = topic;
    member.subscribe(&[name]).map_err(|error| convert_error(address, &error))?;

    let deadline = Instant::now() + JOIN_TIMEOUT;
    while Instant::now() < deadline {
        if let Some(Err(error)) = member.poll(POLL_TIMEOUT) {
            let error = member.context().take_error(address, &error);
            if error.kind() == ErrorKind::Refused {
                let group_id = get_lock_group_id(topic);
                return Err(error.context(format_args!("cannot join the group {group_id}")));
            }
        }
        let assignment = member.assignment().map_err(|error| convert_error(address, &error))?;
        if assignment.find_partition(name, 0).is_some() {
            return Ok(());
        }
    }

    let cause = format_args!("another process is listing or replaying {name}");
    Err(address.create_error(ErrorKind::Locked, cause))
}
