//! Creates, configures, inspects and deletes topics. Every function here blocks.

use std::time::{Duration, Instant};

use futures_executor::block_on;
use lina_core::Result;
use lina_core::transport::QueueInfo;
use rdkafka::admin::{
    AdminClient, AdminOptions, AlterConfig, ConfigResource, ConfigSource, NewTopic,
    ResourceSpecifier, TopicReplication,
};
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaResult, RDKafkaErrorCode as ErrorCode};
use rdkafka::{Offset, TopicPartitionList};

use super::client::{self, ErrorContext, REQUEST_TIMEOUT, classify_error, convert_error};
use super::offsets;
use super::topic::KafkaTopic;
use crate::net::url::BrokerUrl;

const SIZE_LIMIT_SETTING: &str = "max.message.bytes";
const METADATA_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Runs `send_request` with a new admin client, and waits for the response.
fn call_admin_api<T, F>(
    address: &BrokerUrl,
    send_request: impl FnOnce(&AdminClient<ErrorContext>, &AdminOptions) -> F,
) -> Result<T>
where
    F: Future<Output = KafkaResult<T>>,
{
    let to_error = |error| convert_error(address, &error);
    let admin = client::build_config(address)
        .create_with_context(ErrorContext::default())
        .map_err(to_error)?;
    let options = AdminOptions::new()
        .request_timeout(Some(REQUEST_TIMEOUT))
        .operation_timeout(Some(REQUEST_TIMEOUT / 2));

    let result = block_on(send_request(&admin, &options));
    client::drop_in_background(admin);
    result.map_err(to_error)
}

/// Creates `topic` if it is missing, and waits up to `REQUEST_TIMEOUT` until the metadata lists it.
pub(super) fn declare_topic(topic: &KafkaTopic) -> Result<()> {
    let (consumer, metadata) =
        client::connect_consumer(topic, &client::build_config(&topic.address))?;
    if metadata.has_topic() {
        return Ok(());
    }
    create_topic(topic, metadata.broker_count)?;

    let started_at = Instant::now();
    while !client::fetch_metadata(&consumer, consumer.context(), topic)?.has_topic()
        && started_at.elapsed() < REQUEST_TIMEOUT
    {
        std::thread::sleep(METADATA_POLL_INTERVAL);
    }
    Ok(())
}

fn create_topic(topic: &KafkaTopic, broker_count: usize) -> Result<()> {
    let address = &topic.address;
    let replica_count =
        address.parse_count_option("replicas")?.map_or(broker_count.clamp(1, 3) as i32, i32::from);
    let partition_count = match address.parse_count_option("partitions")? {
        Some(count) if !topic.stores_dead_letters => i32::from(count),
        _ => 1,
    };

    // Retention is unlimited, because Kafka's age and size limits also delete unread messages.
    let mut new_topic =
        NewTopic::new(&topic.name, partition_count, TopicReplication::Fixed(replica_count))
            .set("retention.ms", "-1")
            .set("retention.bytes", "-1")
            .set("cleanup.policy", "delete")
            .set("min.insync.replicas", if replica_count >= 3 { "2" } else { "1" });
    if replica_count == 1 {
        // With one replica, a confirmed message survives a power failure only after an fsync.
        new_topic = new_topic.set("flush.messages", "1");
    }

    let mut results =
        call_admin_api(address, |admin, options| admin.create_topics([&new_topic], options))?;
    match results.pop() {
        Some(Err((_, code))) if code != ErrorCode::TopicAlreadyExists => {
            let cause = format_args!("cannot create the topic {}: {code}", topic.name);
            Err(address.create_error(classify_error(code), cause))
        }
        _ => Ok(()),
    }
}

pub(super) fn delete_topic(address: &BrokerUrl, topic_name: &str) -> Result<()> {
    let mut results =
        call_admin_api(address, |admin, options| admin.delete_topics(&[topic_name], options))?;
    if let Some(Err((_, code))) = results.pop() {
        let cause = format_args!("cannot delete the topic {topic_name}: {code}");
        return Err(address.create_error(classify_error(code), cause));
    }
    Ok(())
}

/// Returns the topic's `max.message.bytes`, or `None` if the user lacks permission to read it.
/// Fails if the topic does not exist.
pub(super) fn fetch_size_limit(topic: &KafkaTopic) -> Result<Option<usize>> {
    let (_, metadata) = client::connect_consumer(topic, &client::build_config(&topic.address))?;
    if !metadata.has_topic() {
        return Err(topic.create_missing_error());
    }
    let settings = describe_topic(topic)?;
    Ok(settings.and_then(|settings| settings.get(SIZE_LIMIT_SETTING)?.value.as_ref()?.parse().ok()))
}

/// Returns the topic's settings, or `None` if the user lacks permission to read them.
fn describe_topic(topic: &KafkaTopic) -> Result<Option<ConfigResource>> {
    let resource = ResourceSpecifier::Topic(&topic.name);
    let mut results = call_admin_api(&topic.address, |admin, options| {
        admin.describe_configs([&resource], options)
    })?;
    Ok(results.pop().and_then(Result::ok))
}

/// Raises the topic's `max.message.bytes` to at least `min_bytes`. Returns false if the broker does
/// not allow the change.
pub(super) fn raise_size_limit(topic: &KafkaTopic, min_bytes: usize) -> Result<bool> {
    let Some(settings) = describe_topic(topic)? else { return Ok(false) };
    let current_limit = settings.get(SIZE_LIMIT_SETTING).and_then(|entry| entry.value.as_ref());
    let Some(current_limit) = current_limit else { return Ok(false) };
    if current_limit.parse().is_ok_and(|limit: usize| limit >= min_bytes) {
        return Ok(true);
    }

    // `AlterConfigs` resets every setting that the request omits, so copy the topic's overrides.
    let mut config = AlterConfig::new(ResourceSpecifier::Topic(&topic.name));
    for entry in &settings.entries {
        if entry.source == ConfigSource::DynamicTopic {
            let Some(value) = &entry.value else { return Ok(false) };
            config = config.set(&entry.name, value);
        }
    }
    let new_limit = min_bytes.next_multiple_of(1 << 20).to_string();
    let config = config.set(SIZE_LIMIT_SETTING, &new_limit);

    let results =
        call_admin_api(&topic.address, |admin, options| admin.alter_configs([&config], options))?;
    Ok(results.iter().all(Result::is_ok))
}

/// Deletes the records before each `(partition, offset)`, if the user has permission.
pub(super) fn delete_records_before(
    topic: &KafkaTopic,
    start_offsets: impl Iterator<Item = (i32, i64)>,
) -> Result<()> {
    let mut list = TopicPartitionList::new();
    for (partition, offset) in start_offsets {
        list.add_partition_offset(&topic.name, partition, Offset::Offset(offset))
            .map_err(|error| convert_error(&topic.address, &error))?;
    }
    if list.count() > 0 {
        call_admin_api(&topic.address, |admin, options| admin.delete_records(&list, options))?;
    }
    Ok(())
}

/// Counts the records that the group has not acknowledged. Returns `None` if `topic` does not
/// exist.
pub(super) fn inspect_queue(topic: &KafkaTopic) -> Result<Option<QueueInfo>> {
    let to_error = |error| convert_error(&topic.address, &error);
    let (consumer, metadata) =
        client::connect_consumer(topic, &client::build_consumer_config(topic))?;
    if !metadata.has_topic() {
        return Ok(None);
    }

    let trackers =
        offsets::fetch_trackers(&consumer, &topic.name, &metadata.partitions).map_err(to_error)?;
    let mut ready = 0;
    for (partition, tracker) in trackers {
        let (low_watermark, high_watermark) =
            consumer.fetch_watermarks(&topic.name, partition, REQUEST_TIMEOUT).map_err(to_error)?;
        ready += tracker.count_unacked(low_watermark..high_watermark);
    }
    Ok(Some(QueueInfo { ready, ..QueueInfo::default() }))
}
