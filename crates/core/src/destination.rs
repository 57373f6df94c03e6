//! Queue, topic and exchange names, and their syntax.

use std::fmt;
use std::str::FromStr;

use bytestring::ByteString;

use crate::{Error, Result};

/// The limit of AMQP 0-9-1, and of the outbox table's `queue` column.
const MAX_NAME_BYTES: usize = 255;
const MAX_PORTABLE_NAME_BYTES: usize = 200;
const EXCHANGE_PREFIX: &str = "exchange:";

/// A destination that messages are sent to or read from. Each variant contains its
/// [name](Self::name).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Destination {
    /// A queue: each message goes to one consumer.
    Queue(ByteString),
    /// A topic, written `topic:NAME`: each message goes to every subscription.
    Topic(ByteString),
    /// A topic's durable subscription, written `topic:NAME/SUBSCRIPTION`. It behaves as a queue.
    Subscription(ByteString),
    /// An existing exchange and a routing key, written `exchange:NAME/KEY`, or `exchange:NAME`
    /// for an empty key.
    Exchange(ByteString),
    /// The reply address of each message; see
    /// [`Message::into_addressed_reply`](crate::Message::into_addressed_reply). Lina never creates
    /// that address, and a reply is discarded if the address no longer exists.
    Replies,
}

/// The components of the name of a topic or subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopicParts<'a> {
    /// The `NAME` in `topic:NAME`.
    pub topic: &'a str,
    /// The `SUBSCRIPTION` in `topic:NAME/SUBSCRIPTION`, or `None` for the topic itself.
    pub subscription: Option<&'a str>,
}

impl<'a> TopicParts<'a> {
    /// Parses a [`Destination::name`] that was read from a broker. Returns `None` unless it is the
    /// name of a topic or subscription. With a `Destination`, use [`Destination::topic_parts`].
    pub fn parse(name: &'a str) -> Option<Self> {
        let path = name.strip_prefix(Destination::TOPIC_PREFIX)?;
        if Destination::has_dead_letter_suffix(path) {
            return None;
        }
        Some(match path.split_once(':') {
            Some((topic, subscription)) => Self { topic, subscription: Some(subscription) },
            None => Self { topic: path, subscription: None },
        })
    }
}

impl Destination {
    /// The prefix of the name of a topic or subscription.
    pub const TOPIC_PREFIX: &str = "topic:";
    /// The suffix of the name of a dead-letter queue.
    pub const DEAD_LETTER_SUFFIX: &str = ".dead";

    /// Returns the destination's unique name. A topic's name is `topic:NAME`. A subscription's name
    /// is `topic:NAME:SUBSCRIPTION`, which is also its queue name on brokers that need one.
    pub fn name(&self) -> &str {
        match self {
            Self::Queue(name)
            | Self::Topic(name)
            | Self::Subscription(name)
            | Self::Exchange(name) => name,
            Self::Replies => "(replies)",
        }
    }

    /// Parses the [name](Self::name) of a subscription. Returns `None` if `name` is not one.
    pub fn from_subscription_name(name: &str) -> Option<Self> {
        let TopicParts { topic, subscription } = TopicParts::parse(name)?;
        format!("{}{topic}/{}", Self::TOPIC_PREFIX, subscription?).parse().ok()
    }

    /// For a topic or subscription, returns the components of its name.
    pub fn topic_parts(&self) -> Option<TopicParts<'_>> {
        TopicParts::parse(self.name())
    }

    /// For a subscription, returns its topic.
    pub fn topic(&self) -> Option<Self> {
        let Self::Subscription(name) = self else { return None };
        Some(Self::Topic(name.rsplit_once(':')?.0.into()))
    }

    /// Returns the [name](Self::name) of the destination that this one's messages are published
    /// to: the topic for a subscription, and otherwise the destination itself.
    pub fn publish_name(&self) -> &str {
        let name = self.name();
        match self.topic_parts() {
            Some(parts) => &name[..Self::TOPIC_PREFIX.len() + parts.topic.len()],
            None => name,
        }
    }

    /// For an exchange, returns its name and the routing key.
    pub fn exchange(&self) -> Option<(&str, &str)> {
        let Self::Exchange(name) = self else { return None };
        name.strip_prefix(EXCHANGE_PREFIX)?.split_once('/')
    }

    /// Returns true if this destination stores messages, so that a consumer can read it.
    pub fn is_consumable(&self) -> bool {
        matches!(self, Self::Queue(_) | Self::Subscription(_))
    }

    /// Returns the dead-letter queue of this destination.
    #[must_use]
    pub fn dead_letter_queue(&self) -> Self {
        Self::Queue(Self::append_suffix(self.name(), Self::DEAD_LETTER_SUFFIX).into())
    }

    /// Returns true if this is a dead-letter queue.
    pub fn is_dead_letter_queue(&self) -> bool {
        self.dead_letter_base_name().is_some()
    }

    /// For a dead-letter queue, returns its name without the suffix. That is the name of its source
    /// queue, unless [`append_suffix`](Self::append_suffix) shortened it.
    pub fn dead_letter_base_name(&self) -> Option<&str> {
        self.name().strip_suffix(Self::DEAD_LETTER_SUFFIX)
    }

    /// Like [`is_dead_letter_queue`](Self::is_dead_letter_queue), for a queue's name on the broker.
    pub fn has_dead_letter_suffix(name: &str) -> bool {
        name.ends_with(Self::DEAD_LETTER_SUFFIX)
    }

    /// Returns `name` followed by `suffix`. If that exceeds 255 bytes, a hash of `name` replaces
    /// the end of `name`.
    pub fn append_suffix(name: &str, suffix: &str) -> String {
        Self::append_suffix_within(name, suffix, MAX_NAME_BYTES)
    }

    /// Like [`append_suffix`](Self::append_suffix), for a broker whose limit is `max_bytes`.
    pub fn append_suffix_within(name: &str, suffix: &str, max_bytes: usize) -> String {
        if name.len() + suffix.len() <= max_bytes {
            return format!("{name}{suffix}");
        }
        let hashed_suffix =
            format!("-{:016x}{suffix}", xxhash_rust::xxh3::xxh3_64(name.as_bytes()));
        let prefix_len = name.floor_char_boundary(max_bytes.saturating_sub(hashed_suffix.len()));
        format!("{}{hashed_suffix}", &name[..prefix_len])
    }

    /// Returns true if the name is safe as a file name and in every protocol without escaping: at
    /// most 200 bytes of A-Z, a-z, 0-9, `.`, `_`, `-` and `:`, with no leading `.`. The suffix of a
    /// dead-letter queue does not count towards the length.
    pub fn has_portable_name(&self) -> bool {
        let name = self.name();
        let has_portable_characters = match self.exchange() {
            Some((exchange, key)) => {
                is_portable_name(exchange, b":") && is_portable_text(key, b":")
            }
            None => is_portable_name(name, b":"),
        };
        let base_name = self.dead_letter_base_name().unwrap_or(name);
        has_portable_characters && base_name.len() <= MAX_PORTABLE_NAME_BYTES
    }
}

fn is_portable_text(text: &str, extra_bytes: &[u8]) -> bool {
    text.bytes().all(|byte| {
        byte.is_ascii_alphanumeric() || b"._-".contains(&byte) || extra_bytes.contains(&byte)
    })
}

fn is_portable_name(name: &str, extra_bytes: &[u8]) -> bool {
    !name.is_empty() && !name.starts_with('.') && is_portable_text(name, extra_bytes)
}

fn parse_topic(text: &str, path: &str) -> Result<Destination> {
    let is_valid =
        |name: &str| is_portable_name(name, b"") && !Destination::has_dead_letter_suffix(name);
    if text.len() > MAX_PORTABLE_NAME_BYTES || !path.splitn(2, '/').all(is_valid) {
        return Err(Error::invalid(format_args!(
            "invalid topic {text:?}: expected topic:NAME or topic:NAME/SUBSCRIPTION, in at most \
             {MAX_PORTABLE_NAME_BYTES} bytes of A-Z, a-z, 0-9, '.', '_' and '-', with no leading \
             '.' and no trailing '.dead'"
        )));
    }
    if path.contains('/') {
        Ok(Destination::Subscription(text.replace('/', ":").into()))
    } else {
        Ok(Destination::Topic(text.into()))
    }
}

fn parse_exchange(text: &str, path: &str) -> Result<Destination> {
    let (name, key) = path.split_once('/').unwrap_or((path, ""));
    if name.is_empty() {
        return Err(Error::invalid(format_args!(
            "invalid exchange {text:?}: expected exchange:NAME or exchange:NAME/KEY"
        )));
    }
    Ok(Destination::Exchange(format!("{EXCHANGE_PREFIX}{name}/{key}").into()))
}

/// Accepts every name that some broker may allow. [`Transport::validate_name`] applies the rules
/// of one broker.
///
/// [`Transport::validate_name`]: crate::transport::Transport::validate_name
impl FromStr for Destination {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.is_empty() || text.len() > MAX_NAME_BYTES {
            return Err(Error::invalid(format_args!(
                "invalid queue name: expected 1 to {MAX_NAME_BYTES} bytes, found {}",
                text.len()
            )));
        }
        if text.chars().any(char::is_control) {
            return Err(Error::invalid(format_args!(
                "invalid queue name {text:?}: it contains a control character"
            )));
        }
        if let Some(path) = text.strip_prefix(Self::TOPIC_PREFIX) {
            parse_topic(text, path)
        } else if let Some(path) = text.strip_prefix(EXCHANGE_PREFIX) {
            parse_exchange(text, path)
        } else {
            Ok(Self::Queue(text.into()))
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Self::Subscription(name) = self
            && let Some((topic, subscription)) = name.rsplit_once(':')
        {
            return write!(f, "{topic}/{subscription}");
        }
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_rejects_invalid_names() {
        let too_long = "x".repeat(256);
        let names = ["", "a\nb", "a\0b", &too_long, "exchange:", "exchange:/k"];
        let topics =
            ["topic:", "topic:a/", "topic:a/b/c", "topic:a:b", "topic:a/b.dead", "topic:a/.."];
        for name in names.into_iter().chain(topics) {
            assert!(name.parse::<Destination>().is_err(), "{name:?}");
        }
    }

    #[test]
    fn parse_preserves_valid_names() {
        let portable = [
            "orders",
            "jms.queue.A_b-1",
            "app:jobs",
            "topic:a.b",
            "topic:a.b/c.d",
            "exchange:amq.topic/a.b",
            "exchange:a/",
        ];
        let longest = "x".repeat(255);
        let others = ["..", "../x", "orders eu", "größe", "exchange:a b/c/d", &longest];
        for name in portable.into_iter().chain(others) {
            let destination: Destination = name.parse().unwrap();
            assert_eq!(destination.to_string(), name);
            assert_eq!(destination.has_portable_name(), portable.contains(&name), "{name:?}");
        }
    }

    #[test]
    fn subscription_accessors_return_name_components() {
        let subscription: Destination = "topic:prices/audit".parse().unwrap();
        let expected = TopicParts { topic: "prices", subscription: Some("audit") };
        assert_eq!(subscription.topic_parts(), Some(expected));
        assert_eq!(subscription.publish_name(), "topic:prices");
        assert_eq!(Destination::from_subscription_name(subscription.name()), Some(subscription));
        assert_eq!(Destination::from_subscription_name("topic:prices"), None);
    }

    #[test]
    fn dead_letter_queue_of_subscription_is_not_a_subscription() {
        let subscription: Destination = "topic:prices/audit".parse().unwrap();
        let dead_letter_queue = subscription.dead_letter_queue();
        assert_eq!(dead_letter_queue.topic_parts(), None);
        assert_eq!(dead_letter_queue.publish_name(), "topic:prices:audit.dead");
        assert_eq!(dead_letter_queue.dead_letter_base_name(), Some(subscription.name()));
    }

    #[test]
    fn exchange_without_key_has_empty_routing_key() {
        let destination: Destination = "exchange:paid".parse().unwrap();
        assert_eq!(destination.exchange(), Some(("paid", "")));
    }

    #[test]
    fn dead_letter_queues_of_long_names_are_distinct_and_within_limit() {
        let [first, second] = ["a", "b"].map(|suffix| {
            let queue: Destination = ("é".repeat(127) + suffix).parse().unwrap();
            queue.dead_letter_queue()
        });
        assert_ne!(first, second);
        assert!(first.name().len() <= MAX_NAME_BYTES && first.is_dead_letter_queue(), "{first}");
    }
}
