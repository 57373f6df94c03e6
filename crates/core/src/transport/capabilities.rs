//! The features and guarantees that an adapter declares for its broker.

/// The features that a broker supports. Requesting any other feature is an error at start-up.
///
/// Build it with `..Capabilities::default()`, because later releases add fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    /// Supports [`Order::Lifo`].
    pub lifo: bool,
    /// Supports [`Order::Priority`].
    pub priority: bool,
    /// Supports [`Destination::Topic`](crate::Destination::Topic) and
    /// [`Destination::Subscription`](crate::Destination::Subscription).
    pub topics: bool,
    /// Publishing to a topic with no subscription fails with
    /// [`Unrouted`](crate::ErrorKind::Unrouted). If false, Lina publishes to a topic only after
    /// `inspect` has counted a subscription.
    pub rejects_unroutable: bool,
    /// A message can be published to a single subscription. If false, Lina publishes the message
    /// to the topic, and the consumers of the other subscriptions skip it.
    pub publishes_to_subscription: bool,
    /// Supports [`Destination::Exchange`](crate::Destination::Exchange).
    pub exchanges: bool,
    /// Supports [`Source::Replies`](super::Source::Replies).
    pub replies: bool,
    /// Supports [`Source::Exclusive`](super::Source::Exclusive).
    pub exclusive: bool,
    /// Supports [`Source::Browse`](super::Source::Browse).
    pub browse: bool,
    /// Supports [`Source::Peek`](super::Source::Peek).
    pub peek: bool,
    /// While one subscription has an unacknowledged message, no other subscription receives a
    /// message with the same key.
    pub key_affinity: bool,
    /// A queue consists of partitions. Each partition is ordered and is read by one subscription at
    /// a time, and there is no order across partitions. A bridge then needs no exclusive
    /// subscription to preserve order, so several bridges can share the queue.
    pub partitioned: bool,
    /// After the broker rejects a message, it stores no later message of the same publisher.
    pub gapless: bool,
    /// What limits a subscription's unacknowledged deliveries.
    pub flow_control: FlowControl,
}

/// The order in which a queue delivers messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// Oldest first.
    #[default]
    Fifo,
    /// Newest first.
    Lifo,
    /// Highest priority first, and oldest first within a priority.
    Priority,
}

/// What limits a subscription's unacknowledged deliveries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum FlowControl {
    /// The prefetch.
    #[default]
    Prefetch,
    /// The prefetch, which must not decrease from one subscription to the next. The broker
    /// requeues a subscription's messages behind those that it requeued earlier.
    FixedPrefetch,
    /// A number of bytes that the broker sets. It may be so small that acks must not be delayed.
    Bytes,
}
