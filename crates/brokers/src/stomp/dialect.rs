//! The differences between ActiveMQ Classic and HornetQ in names, headers, limits and capabilities.

use lina_core::Destination;
use lina_core::transport::{Capabilities, FlowControl, TopicParts};

use crate::common::headers::{Field, HeaderMapping};
use crate::net::url::UrlSpec;

pub(super) const GROUP_HEADER: &str = "JMSXGroupID";
pub(super) const REPLY_TO_HEADER: &str = "reply-to";
pub(super) const ID_HEADER: &str = "lina_id";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Product {
    ActiveMq,
    HornetQ,
}

pub(super) struct Dialect {
    pub(super) product: Product,
    pub(super) url_spec: UrlSpec,
    pub(super) capabilities: Capabilities,
    /// The prefix of a queue's wire name, which is the value of the `destination` header.
    pub(super) queue_prefix: &'static str,
    /// The prefix that the wire names of all kinds of destination share.
    pub(super) wire_name_prefix: &'static str,
    /// The header of a `MESSAGE` frame that contains the `id` for its `ACK`.
    pub(super) ack_id_header: &'static str,
    /// The header of a `MESSAGE` frame that contains the message group.
    pub(super) delivered_group_header: &'static str,
    /// True if the broker unescapes the headers of `CONNECT`, which the specification forbids.
    pub(super) unescapes_connect_headers: bool,
    /// True if the broker does not transcode text between STOMP clients and JMS clients. JMS
    /// clients use Java's modified UTF-8.
    pub(super) exposes_modified_utf8: bool,
    pub(super) max_header_line_bytes: usize,
    pub(super) max_header_count: usize,
    pub(super) max_total_header_bytes: usize,
}

pub(super) const HEADER_MAPPING: HeaderMapping = HeaderMapping {
    fields: &[
        (Field::Id, ID_HEADER),
        (Field::Key, GROUP_HEADER),
        (Field::Key, "lina_key"),
        (Field::ContentType, "content-type"),
        (Field::CorrelationId, "correlation-id"),
        (Field::ReplyTo, REPLY_TO_HEADER),
        (Field::JmsType, "type"),
        (Field::Created, "lina_created"),
        (Field::Expires, "lina_expires"),
        (Field::RemainingTime, "lina_budget_ms"),
        (Field::Priority, "lina_priority"),
    ],
    is_jms: true,
    is_reserved: is_reserved_header,
};

/// Returns true if STOMP, JMS or one of the two brokers reserves the header `name`.
fn is_reserved_header(name: &str) -> bool {
    const RESERVED_PREFIXES: [&str; 6] = ["JMS", "AMQ_", "_HQ", "__HQ", "_AMQ", "__AMQ"];

    let is_reserved_name = matches!(
        name,
        "ack"
            | "amq-msg-type"
            | "browser"
            | "content-length"
            | "destination"
            | "expires"
            | "hqMessageId"
            | "message-id"
            | "original-destination"
            | "persistent"
            | "priority"
            | "receipt"
            | "redelivered"
            | "scheduledJobId"
            | "subscription"
            | "timestamp"
            | "transaction"
            | "transformation"
    );
    is_reserved_name || RESERVED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

const COMMON_CAPABILITIES: Capabilities = Capabilities {
    lifo: false,
    priority: false,
    topics: true,
    rejects_unroutable: false,
    publishes_to_subscription: false,
    exchanges: false,
    replies: true,
    exclusive: true,
    browse: true,
    peek: false,
    key_affinity: false,
    partitioned: false,
    gapless: false,
    flow_control: FlowControl::Prefetch,
};

pub(super) static ACTIVEMQ: Dialect = Dialect {
    product: Product::ActiveMq,
    url_spec: UrlSpec {
        tcp: ("activemq", 61613),
        tls: ("activemqs", 61612),
        has_path: false,
        options: &[],
    },
    // `key_affinity` is false because the broker tracks only 1,024 message groups.
    capabilities: Capabilities {
        publishes_to_subscription: true,
        peek: true,
        gapless: true,
        flow_control: FlowControl::FixedPrefetch,
        ..COMMON_CAPABILITIES
    },
    queue_prefix: "/queue/",
    wire_name_prefix: "/",
    ack_id_header: "ack",
    delivered_group_header: GROUP_HEADER,
    unescapes_connect_headers: true,
    exposes_modified_utf8: true,
    max_header_line_bytes: 10 << 10,
    max_header_count: 980,
    max_total_header_bytes: usize::MAX,
};

pub(super) static HORNETQ: Dialect = Dialect {
    product: Product::HornetQ,
    url_spec: UrlSpec {
        tcp: ("hornetq", 61613),
        tls: ("hornetqs", 61612),
        has_path: false,
        options: &["reply_topic", "management"],
    },
    // `gapless` is false because it requires STOMP transactions, and HornetQ leaks a session for
    // each transaction.
    capabilities: Capabilities {
        priority: true,
        flow_control: FlowControl::Bytes,
        ..COMMON_CAPABILITIES
    },
    queue_prefix: "jms.queue.",
    wire_name_prefix: "jms.",
    ack_id_header: "message-id",
    delivered_group_header: "_HQ_GROUP_ID",
    unescapes_connect_headers: false,
    exposes_modified_utf8: false,
    max_header_line_bytes: usize::MAX,
    max_header_count: usize::MAX,
    // The broker stores headers as UTF-16, and rejects them at 100 KiB in that encoding.
    max_total_header_bytes: 40 << 10,
};

impl Dialect {
    /// Returns the reason if the broker would not parse `name` as exactly one destination.
    pub(super) fn find_name_error(&self, name: &str) -> Option<&'static str> {
        match self.product {
            Product::HornetQ if name.contains(['*', '#']) => Some("'*' and '#' are wildcards"),
            Product::ActiveMq if name.contains(['*', '>']) => Some("'*' and '>' are wildcards"),
            Product::ActiveMq if name.contains(',') => {
                Some("',' separates the parts of a composite destination")
            }
            Product::ActiveMq if name.contains('?') => Some("'?' starts the destination's options"),
            Product::ActiveMq if name.starts_with(' ') || name.ends_with(' ') => {
                Some("the broker removes leading and trailing spaces")
            }
            _ => None,
        }
    }

    /// Returns the name of `destination` on the broker, such as `/queue/orders`.
    pub(super) fn format_wire_name(&self, destination: &Destination) -> String {
        self.format_name(destination.name(), destination.topic_parts())
    }

    /// Returns the wire name for `reply_address`, which is a Lina name or already a wire name.
    pub(super) fn format_reply_wire_name(&self, reply_address: &str) -> String {
        if reply_address.starts_with(self.wire_name_prefix) {
            reply_address.into()
        } else {
            self.format_name(reply_address, TopicParts::parse(reply_address))
        }
    }

    fn format_name(&self, name: &str, topic_parts: Option<TopicParts<'_>>) -> String {
        match (self.product, topic_parts) {
            (Product::ActiveMq, Some(TopicParts { topic, subscription: None, .. })) => {
                format!("/topic/VirtualTopic.{topic}")
            }
            // The broker copies a virtual topic's messages to each queue whose name has this form.
            (Product::ActiveMq, Some(TopicParts { topic, subscription: Some(consumer), .. })) => {
                format!("/queue/Consumer.{}.VirtualTopic.{topic}", consumer.replace('.', "~"))
            }
            (Product::HornetQ, Some(TopicParts { topic, subscription: None, .. })) => {
                format!("jms.topic.{topic}")
            }
            _ => format!("{}{name}", self.queue_prefix),
        }
    }
}
