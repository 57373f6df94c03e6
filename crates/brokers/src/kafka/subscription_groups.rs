//! Creates, finds and counts the subscriptions of a Lina topic. Each is a consumer group.

use std::sync::Arc;

use lina_core::transport::{QueueInfo, TopicParts};
use lina_core::{Destination, Result};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::groups::GroupInfo;
use rdkafka::{Offset, TopicPartitionList};

use super::client::{self, ErrorContext, REQUEST_TIMEOUT, convert_error, run_blocking};
use super::topic::{KafkaTopic, get_dead_letter_prefix};
use super::{admin, offsets};
use crate::net::url::BrokerUrl;

/// Returns true if the dead-letter topic of `subscription` exists.
///
/// The consumer group is no reliable marker, because Kafka deletes an idle group. A subscription
/// whose group was deleted restarts at the beginning of the topic, so it misses no message.
pub(super) async fn is_declared(
    address: &Arc<BrokerUrl>,
    subscription: &Destination,
) -> Result<bool> {
    let marker_topic = KafkaTopic::new(address, &subscription.dead_letter_queue())?;
    run_blocking(move || {
        let config = client::build_config(&marker_topic.address);
        let (consumer, metadata) = client::connect_consumer(&marker_topic, &config)?;
        client::drop_in_background(consumer);
        Ok(metadata.has_topic())
    })
    .await
}

/// Creates `subscription` if it is missing. It receives the messages that are published afterwards.
pub(super) async fn declare_subscription(
    address: &Arc<BrokerUrl>,
    subscription: &Destination,
) -> Result<()> {
    if is_declared(address, subscription).await? {
        return Ok(());
    }
    let topic = KafkaTopic::new(address, subscription)?;
    run_blocking(move || commit_initial_offsets(&topic)).await?;

    let marker_topic = KafkaTopic::new(address, &subscription.dead_letter_queue())?;
    run_blocking(move || admin::declare_topic(&marker_topic)).await
}

/// Commits the end offset of each partition, unless the group already has offsets. It blocks.
fn commit_initial_offsets(topic: &KafkaTopic) -> Result<()> {
    let to_error = |error| convert_error(&topic.address, &error);
    let (consumer, metadata) =
        client::connect_consumer(topic, &client::build_consumer_config(topic))?;

    let mut end_offsets = TopicPartitionList::new();
    for &partition in &metadata.partitions {
        let (_, end_offset) =
            consumer.fetch_watermarks(&topic.name, partition, REQUEST_TIMEOUT).map_err(to_error)?;
        end_offsets
            .add_partition_offset(&topic.name, partition, Offset::Offset(end_offset))
            .map_err(to_error)?;
    }

    // Another process may have declared the subscription concurrently.
    let trackers =
        offsets::fetch_trackers(&consumer, &topic.name, &metadata.partitions).map_err(to_error)?;
    if trackers.iter().all(|(_, tracker)| !tracker.had_committed_offset) {
        consumer.commit(&end_offsets, CommitMode::Sync).map_err(to_error)?;
    }
    Ok(())
}

/// Returns the number of subscriptions of `topic:{lina_topic}` as `consumers`, or `None` if `topic`
/// does not exist. It blocks.
pub(super) fn inspect_lina_topic(
    topic: &KafkaTopic,
    lina_topic: &str,
) -> Result<Option<QueueInfo>> {
    let (consumer, metadata) =
        client::connect_consumer(topic, &client::build_config(&topic.address))?;
    let consumers = count_subscriptions(&consumer, topic, lina_topic);
    client::drop_in_background(consumer);
    Ok(metadata.has_topic().then_some(QueueInfo { consumers, ..QueueInfo::default() }))
}

/// Counts Lina's subscriptions, and other groups that currently read `topic`. Returns `None` if the
/// user lacks permission to list groups.
fn count_subscriptions(
    consumer: &BaseConsumer<ErrorContext>,
    topic: &KafkaTopic,
    lina_topic: &str,
) -> Option<u64> {
    let group_list = consumer.fetch_group_list(None, REQUEST_TIMEOUT).ok()?;
    // A member's metadata lists its topics, each with a 16-bit length prefix.
    let encoded_name =
        [&(topic.name.len() as u16).to_be_bytes()[..], topic.name.as_bytes()].concat();
    let reads_topic = |group: &&GroupInfo| {
        let is_subscription = TopicParts::parse(group.name())
            .is_some_and(|parts| parts.topic == lina_topic && parts.subscription.is_some());
        let mut member_metadata = group.members().iter().filter_map(|member| member.metadata());
        is_subscription
            || member_metadata.any(|bytes| memchr::memmem::find(bytes, &encoded_name).is_some())
    };
    let group_count = group_list.groups().iter().filter(reads_topic).count();

    let marker_prefix = get_dead_letter_prefix(lina_topic);
    let marker_count = consumer.fetch_metadata(None, REQUEST_TIMEOUT).map_or(0, |metadata| {
        metadata.topics().iter().filter(|topic| topic.name().starts_with(&marker_prefix)).count()
    });
    Some(group_count.max(marker_count) as u64)
}
