//! Encodes a [`Message`] as AMQP sections.

use lina_core::transport::Order;
use lina_core::{Destination, Message};

use super::{
    BODY, BodySection, CONTENT_ENCODING, CORRELATION_ID, DEAD_LETTER_PROPERTY,
    DESTINATION_TYPE_ANNOTATION, GROUP_SEQUENCE, HEADER_MAPPING, JmsDestinationType, MESSAGE_ID,
    REPLY_TO_GROUP_ID, REPLY_TO_TYPE_ANNOTATION,
};
use crate::amqp10::encoder::Encoder;
use crate::amqp10::frames::code;
use crate::artemis::names::{is_filtered_dead_letter_queue, is_fully_qualified};
use crate::artemis::original_types::{self, OriginalTypes};
use crate::common::headers::{
    JMS_TYPE_HEADER, get_jms_priority, get_remaining_millis, to_unix_millis,
};

/// The values that control how the broker routes and delivers a message.
struct Routing<'a> {
    /// The `to` property. `None` if the link's target determines the address.
    address: Option<&'a str>,
    /// Without this annotation, the broker routes a message to both the anycast queue and the
    /// subscriptions of an address.
    destination_type: Option<JmsDestinationType>,
    must_match_dead_letter_filter: bool,
    ttl_millis: Option<i64>,
    priority: Option<u8>,
}

/// Appends the sections of `message`, for a link whose target is `destination`.
pub(crate) fn put_message(
    out: &mut Vec<u8>,
    message: &Message,
    destination: &Destination,
    order: Order,
) {
    let destination_type = if is_fully_qualified(destination) {
        None
    } else if destination.topic_parts().is_some() {
        Some(JmsDestinationType::Topic)
    } else {
        Some(JmsDestinationType::Queue)
    };
    let routing = Routing {
        address: None,
        destination_type,
        must_match_dead_letter_filter: is_filtered_dead_letter_queue(destination),
        ttl_millis: get_remaining_millis(message),
        priority: get_jms_priority(message, order),
    };
    put_sections(out, message, &routing);
}

/// Appends the sections of a reply, for a link with no target address. The reply is routed to its
/// reply address, and expires at the caller's deadline.
pub(crate) fn put_reply(out: &mut Vec<u8>, message: Message) {
    let ttl_millis = get_remaining_millis(&message);
    let (address, reply) = message.into_addressed_reply();
    let routing = Routing {
        address: Some(strip_topic_prefix(&address)),
        destination_type: is_topic_address(&address).then_some(JmsDestinationType::Topic),
        must_match_dead_letter_filter: false,
        ttl_millis,
        priority: get_jms_priority(&reply, Order::Fifo),
    };
    put_sections(out, &reply, &routing);
}

fn is_topic_address(reply_address: &str) -> bool {
    reply_address.starts_with(Destination::TOPIC_PREFIX)
}

fn strip_topic_prefix(reply_address: &str) -> &str {
    reply_address.strip_prefix(Destination::TOPIC_PREFIX).unwrap_or(reply_address)
}

fn put_sections(out: &mut Vec<u8>, message: &Message, routing: &Routing<'_>) {
    let original_types = OriginalTypes::parse(message);
    let original_types = original_types.as_ref();

    let mut sections = Encoder::new(out);
    sections.list(code::HEADER, |list| encode_header(list, routing));
    sections.map(code::ANNOTATIONS, |map| encode_annotations(map, message, routing));
    sections.list(code::PROPERTIES, |list| {
        encode_properties(list, message, routing, original_types);
    });
    sections.map(code::APPLICATION_PROPERTIES, |map| {
        encode_application_properties(map, message, routing, original_types);
    });

    let recorded_section = original_types.and_then(|types| types.get_field(BODY));
    match BodySection::for_message(message, recorded_section) {
        BodySection::Data => sections.descriptor(code::DATA).binary(message.body()),
        BodySection::BinaryValue => sections.descriptor(code::VALUE).binary(message.body()),
        BodySection::StringValue => sections.descriptor(code::VALUE).string(message.body()),
    };
}

fn encode_header(list: &mut Encoder<'_>, routing: &Routing<'_>) {
    // Requests and replies are not durable. If the broker loses a request, it also loses the reply
    // queue, and the caller then resends the request.
    let is_durable = routing.ttl_millis.is_none();
    let ttl_millis = routing.ttl_millis.and_then(|millis| millis.max(1).try_into().ok());
    list.bool(is_durable);
    list.optional(routing.priority, Encoder::ubyte);
    list.optional(ttl_millis, Encoder::uint);
}

fn encode_annotations(map: &mut Encoder<'_>, message: &Message, routing: &Routing<'_>) {
    if let Some(destination_type) = routing.destination_type {
        map.symbol(DESTINATION_TYPE_ANNOTATION).byte(destination_type as i8);
    }
    if message.reply_to().is_some_and(is_topic_address) {
        map.symbol(REPLY_TO_TYPE_ANNOTATION).byte(JmsDestinationType::Topic as i8);
    }
}

fn encode_properties(
    list: &mut Encoder<'_>,
    message: &Message,
    routing: &Routing<'_>,
    original_types: Option<&OriginalTypes<'_>>,
) {
    let get_original_field = |field| original_types?.get_field(field);
    let subject = message.header(JMS_TYPE_HEADER).and_then(|value| value.as_str());
    let content_encoding = get_original_field(CONTENT_ENCODING).filter(|text| text.is_ascii());
    let group_sequence = get_original_field(GROUP_SEQUENCE).and_then(|text| text.parse().ok());
    let reply_to_group_id = get_original_field(REPLY_TO_GROUP_ID);

    if let Some(id) = message.id() {
        id.with_text(|id| encode_id(list, MESSAGE_ID, id, original_types));
    } else {
        list.nulls(1);
    }
    list.nulls(1); // user-id
    list.optional(routing.address, Encoder::string);
    list.optional(subject, Encoder::string);
    list.optional(message.reply_to().map(strip_topic_prefix), Encoder::string);
    if let Some(id) = message.correlation_id() {
        encode_id(list, CORRELATION_ID, id, original_types);
    } else {
        list.nulls(1);
    }
    list.optional(message.content_type(), Encoder::symbol);
    list.optional(content_encoding, Encoder::symbol);
    list.nulls(1); // absolute-expiry-time
    list.optional(message.created().map(to_unix_millis), Encoder::timestamp);
    list.optional(message.key(), Encoder::string); // group-id
    if group_sequence.is_some() || reply_to_group_id.is_some() {
        list.optional(group_sequence, Encoder::uint);
        list.optional(reply_to_group_id, Encoder::string);
    }
}

/// Encodes `id` with the type that is recorded for `field`, or as a string if that is not possible.
fn encode_id(
    list: &mut Encoder<'_>,
    field: &str,
    id: &str,
    original_types: Option<&OriginalTypes<'_>>,
) {
    if original_types.and_then(|types| types.try_encode_id(list, field, id)).is_none() {
        list.string(id);
    }
}

fn encode_application_properties(
    map: &mut Encoder<'_>,
    message: &Message,
    routing: &Routing<'_>,
    original_types: Option<&OriginalTypes<'_>>,
) {
    HEADER_MAPPING.encode_typed_headers(message, |name, value, _| match original_types {
        None => {
            map.string(name).header_value(value);
        }
        // Omit `lina-amqp-types`: the next decoder derives it from the encoded types.
        Some(_) if name == original_types::TYPES_WIRE_HEADER => {}
        Some(types) => types.encode_property(map, name, value),
    });
    if let Some(types) = original_types {
        types.encode_null_properties(map);
    }
    if routing.must_match_dead_letter_filter {
        map.string(DEAD_LETTER_PROPERTY).bool(true);
    }
}
