//! Maps a destination to its Kafka topic and consumer group.
//!
//! Kafka has one namespace, so Lina's topics and their dead letters use reserved name prefixes.

use std::sync::Arc;

use lina_core::transport::TopicParts;
use lina_core::{Destination, Error, ErrorKind, Result};

use crate::net::url::BrokerUrl;

const TOPIC_PREFIX: &str = "lina.topic.";
const DEAD_LETTER_PREFIX: &str = "lina.dead";
const MAX_TOPIC_NAME_BYTES: usize = 249;
const INTERNAL_TOPICS: [&str; 4] =
    ["__cluster_metadata", "__consumer_offsets", "__share_group_state", "__transaction_state"];

/// The Kafka topic that stores a destination's messages.
#[derive(Clone)]
pub(super) struct KafkaTopic {
    /// For a Lina topic or subscription, the option `group` is the destination's name.
    pub(super) address: Arc<BrokerUrl>,
    pub(super) name: String,
    /// `name` does not determine this: `topic:dead` has the Kafka topic `lina.topic.dead`.
    pub(super) stores_dead_letters: bool,
}

impl KafkaTopic {
    /// Fails if the name of `destination` is invalid on Kafka.
    pub(super) fn new(address: &Arc<BrokerUrl>, destination: &Destination) -> Result<Self> {
        let name = get_topic_name(destination)?;
        let address = match destination.topic_parts() {
            Some(_) => Arc::new(address.with_option("group", destination.name())),
            None => address.clone(),
        };
        Ok(Self { address, name, stores_dead_letters: destination.is_dead_letter_queue() })
    }

    /// Returns the id of the consumer group that reads the destination.
    pub(super) fn get_group_id(&self) -> String {
        match self.address.get_option("group") {
            // Dead letters always have a separate group. A browse commits without joining its
            // group, and Kafka rejects such commits while the group has members.
            Some(group) if !self.stores_dead_letters => group.into(),
            _ => format!("lina.{}", self.name),
        }
    }

    pub(super) fn create_missing_error(&self) -> Error {
        let cause = format_args!("the topic {} does not exist", self.name);
        self.address.create_error(ErrorKind::Unreachable, cause)
    }
}

/// Returns the common prefix of the dead-letter topics of the subscriptions of
/// `topic:{lina_topic}`.
pub(super) fn get_dead_letter_prefix(lina_topic: &str) -> String {
    // The number of dots determines where `lina_topic` ends and the subscription's name starts.
    let dot_count = lina_topic.matches('.').count();
    format!("{DEAD_LETTER_PREFIX}{dot_count}.{lina_topic}.")
}

/// Returns the name of the Kafka topic. Fails if the name of `destination` is invalid on Kafka.
pub(super) fn get_topic_name(destination: &Destination) -> Result<String> {
    if let Some(TopicParts { topic, .. }) = destination.topic_parts() {
        return Ok(format!("{TOPIC_PREFIX}{topic}"));
    }
    let suffix = Destination::DEAD_LETTER_SUFFIX;
    let base_name = destination.dead_letter_base_name();
    if let Some(TopicParts { topic, subscription: Some(subscription), .. }) =
        base_name.and_then(TopicParts::parse)
    {
        return Ok(get_dead_letter_prefix(topic) + subscription + suffix);
    }

    let name = destination.name();
    let topic_name = match base_name {
        Some(queue) => Destination::append_suffix_within(queue, suffix, MAX_TOPIC_NAME_BYTES),
        None => name.to_owned(),
    };
    let is_valid_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    // The queue `lina.topic` is reserved too, because its dead letters would go to `topic:dead`.
    let is_reserved = format!("{name}.").starts_with(TOPIC_PREFIX)
        || name
            .strip_prefix(DEAD_LETTER_PREFIX)
            .is_some_and(|rest| rest.starts_with(|character: char| character.is_ascii_digit()));

    let cause = if !name.bytes().all(is_valid_byte) || topic_name.len() > MAX_TOPIC_NAME_BYTES {
        "expected at most 249 bytes of A-Z, a-z, 0-9, '.', '_' and '-'"
    } else if name == "." || name == ".." || INTERNAL_TOPICS.contains(&name) {
        "the name is reserved for Kafka"
    } else if is_reserved {
        "names that start with lina.topic, or with lina.dead and a digit, are reserved for Lina"
    } else {
        return Ok(topic_name);
    };
    Err(Error::invalid(format_args!("invalid queue name {name:?} for Kafka: {cause}")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kafka::URL_SPEC;

    fn create_topic(destination: &Destination) -> KafkaTopic {
        let address = BrokerUrl::parse("kafka://localhost?group=workers", &URL_SPEC).unwrap();
        KafkaTopic::new(&Arc::new(address), destination).unwrap()
    }

    #[test]
    fn subscriptions_have_separate_groups_when_topic_is_named_dead() {
        for subscription in ["audit", "billing"] {
            let topic = create_topic(&format!("topic:dead/{subscription}").parse().unwrap());
            assert_eq!(topic.name, "lina.topic.dead");
            assert_eq!(topic.get_group_id(), format!("topic:dead:{subscription}"));
        }
        assert!(!create_topic(&"topic:dead".parse().unwrap()).stores_dead_letters);
    }

    #[test]
    fn dead_letter_topics_have_default_group_when_url_sets_group() {
        let queue: Destination = "orders".parse().unwrap();
        assert_eq!(create_topic(&queue).get_group_id(), "workers");
        assert_eq!(create_topic(&queue.dead_letter_queue()).get_group_id(), "lina.orders.dead");

        let subscription: Destination = "topic:dead/audit".parse().unwrap();
        let topic = create_topic(&subscription.dead_letter_queue());
        assert!(topic.stores_dead_letters);
        assert_eq!(topic.get_group_id(), "lina.lina.dead0.dead.audit.dead");
    }
}
