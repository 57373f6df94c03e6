//! Decodes AMQP sections to a [`Message`].

use bytes::Bytes;
use lina_core::{Destination, Error, Message};

use super::{
    BODY, BodySection, CONTENT_ENCODING, CORRELATION_ID, GROUP_SEQUENCE, HEADER_MAPPING,
    JmsDestinationType, MESSAGE_ID, MESSAGE_TYPE_ANNOTATION, REPLY_TO_GROUP_ID,
    REPLY_TO_TYPE_ANNOTATION,
};
use crate::amqp10::frames::code;
use crate::amqp10::types::{AmqpValue, NON_NUMERIC_DESCRIPTOR, ValueIter};
use crate::artemis::original_types::TypeRecorder;
use crate::common::headers::{Field, ValueRef, with_jms_defaults};

const JAVA_OBJECT_CONTENT_TYPE: &str = "application/x-java-serialized-object";
/// The value of [`MESSAGE_TYPE_ANNOTATION`] for a JMS object message.
const OBJECT_MESSAGE_TYPE: i64 = 1;

pub(crate) struct DecodedMessage {
    pub(crate) message: Message,
    /// Set if the body is neither text nor bytes. The body of `message` is then the original
    /// encoding, so that the dead letter is complete.
    pub(crate) decode_error: Option<Error>,
}

/// The sections of one message. A missing section is null.
#[derive(Default)]
struct Sections<'a> {
    header: AmqpValue<'a>,
    annotations: AmqpValue<'a>,
    properties: AmqpValue<'a>,
    application_properties: AmqpValue<'a>,
    /// The contents of each body section. For a structured body, this is the section's encoding.
    body_parts: Vec<&'a [u8]>,
    /// The kind of the last body section that contains text or bytes.
    body_section: Option<BodySection>,
    has_structured_body: bool,
}

impl<'a> Sections<'a> {
    /// Returns `None` if `payload` is malformed.
    fn parse(payload: &'a [u8]) -> Option<Self> {
        let mut sections = Self::default();
        let mut remaining = ValueIter(payload);
        while !remaining.0.is_empty() {
            let (section, encoding) = remaining.next_with_encoding()?;
            match (section.descriptor().unwrap_or(0), section.strip_descriptor()) {
                (code::HEADER, _) => sections.header = section,
                (code::ANNOTATIONS, _) => sections.annotations = section,
                (code::PROPERTIES, _) => sections.properties = section,
                (code::APPLICATION_PROPERTIES, _) => sections.application_properties = section,
                (code::DATA, AmqpValue::Binary(bytes)) => {
                    sections.push_body(BodySection::Data, bytes)
                }
                (code::VALUE, AmqpValue::Binary(bytes)) => {
                    sections.push_body(BodySection::BinaryValue, bytes);
                }
                (code::VALUE, AmqpValue::Text(text)) => {
                    sections.push_body(BodySection::StringValue, text);
                }
                (code::VALUE, AmqpValue::Null) => {}
                (code::VALUE | code::SEQUENCE | NON_NUMERIC_DESCRIPTOR, _) => {
                    sections.body_parts.push(encoding);
                    sections.has_structured_body = true;
                }
                _ => {}
            }
        }
        Some(sections)
    }

    fn push_body(&mut self, kind: BodySection, contents: &'a [u8]) {
        self.body_section = Some(kind);
        self.body_parts.push(contents);
    }

    fn get_annotation(&self, name: &str) -> Option<i64> {
        self.annotations.find_entry(name)?.as_integer()
    }

    fn is_reply_to_topic(&self) -> bool {
        self.get_annotation(REPLY_TO_TYPE_ANNOTATION).is_some_and(|destination_type| {
            destination_type == JmsDestinationType::Topic as i64
                || destination_type == JmsDestinationType::TemporaryTopic as i64
        })
    }

    /// Returns an error if the body is neither text nor bytes.
    fn find_body_error(&self, content_type: Option<&str>) -> Option<Error> {
        if content_type == Some(JAVA_OBJECT_CONTENT_TYPE)
            || self.get_annotation(MESSAGE_TYPE_ANNOTATION) == Some(OBJECT_MESSAGE_TYPE)
        {
            Some(Error::invalid("unsupported body: Lina does not deserialise JMS object messages"))
        } else if self.has_structured_body {
            Some(Error::invalid(
                "unsupported body: expected text or bytes, found a JMS map or stream message, or \
                 another structured AMQP value",
            ))
        } else {
            None
        }
    }
}

/// Returns the number of earlier deliveries that the broker has counted.
pub(crate) fn decode_delivery_count(payload: &[u8]) -> u32 {
    match ValueIter(payload).next() {
        Some(header) if header.descriptor() == Some(code::HEADER) => {
            let [_, _, _, _, delivery_count] = header.fields();
            delivery_count.as_uint().unwrap_or(0)
        }
        _ => 0,
    }
}

pub(crate) fn decode_message(payload: &Bytes) -> DecodedMessage {
    let Some(sections) = Sections::parse(payload) else {
        return DecodedMessage {
            message: Message::new(payload.clone()),
            decode_error: Some(Error::invalid("the message's AMQP sections are malformed")),
        };
    };

    let body = match sections.body_parts[..] {
        [single_part] => payload.slice_ref(single_part),
        _ => sections.body_parts.concat().into(),
    };
    let mut message = apply_properties(Message::new(body), &sections);
    let mut recorder = TypeRecorder::default();
    record_properties(&mut recorder, sections.properties);

    let mut entries = sections.application_properties.elements();
    while let Some(name) = entries.next()
        && let Some((value, encoding)) = entries.next_with_encoding()
    {
        if let Some(name) = name.as_str() {
            recorder.record_property(name, encoding);
            message = apply_value(message, value, |message, value| {
                HEADER_MAPPING.decode_typed_header(message, name, value)
            });
        }
    }
    let decode_error = sections.find_body_error(message.content_type());

    let [_, priority] = sections.header.fields();
    let priority = priority.as_integer().and_then(|number| number.try_into().ok());
    let is_text_message = sections.body_section == Some(BodySection::StringValue);
    message = with_jms_defaults(message, priority, is_text_message);

    if let Some(section) = sections.body_section
        && section != BodySection::for_message(&message, None)
    {
        recorder.record_field(BODY, section.name().as_bytes());
    }
    DecodedMessage { message: recorder.add_header(message), decode_error }
}

/// Records the types of the two ids, and the properties that have no field in [`Message`].
fn record_properties(recorder: &mut TypeRecorder, properties: AmqpValue<'_>) {
    let mut fields = properties.elements();
    let fields = std::iter::from_fn(|| fields.next_with_encoding());
    for (index, (value, encoding)) in fields.enumerate() {
        match (index, value) {
            (0, _) => recorder.record_id(MESSAGE_ID, encoding),
            (5, _) => recorder.record_id(CORRELATION_ID, encoding),
            (7, AmqpValue::Text(text)) => recorder.record_field(CONTENT_ENCODING, text),
            (11, AmqpValue::Integer(number)) => {
                recorder.record_field(GROUP_SEQUENCE, number.to_string().as_bytes());
            }
            (12, AmqpValue::Text(text)) => recorder.record_field(REPLY_TO_GROUP_ID, text),
            _ => {}
        }
    }
}

/// Sets the fields of `message` from the `properties` section.
fn apply_properties(mut message: Message, sections: &Sections<'_>) -> Message {
    let [id, _, _, subject, reply_to, correlation_id, content_type, _, _, created, group_id] =
        sections.properties.fields();

    for (field, value) in [(Field::Id, id), (Field::CorrelationId, correlation_id)] {
        // An AMQP id can be a number or binary, but Lina's ids are text.
        message = apply_value(message, value, |message, value| match value {
            ValueRef::Integer(number) => {
                field.set_value(message, ValueRef::Text(&(number as u64).to_string()))
            }
            ValueRef::Bytes(bytes) => {
                field.set_value(message, ValueRef::Text(&bytes.escape_ascii().to_string()))
            }
            value => field.set_value(message, value),
        });
    }

    let other_fields = [
        (Field::JmsType, subject),
        (Field::ReplyTo, reply_to),
        (Field::ContentType, content_type),
        (Field::Created, created),
        (Field::Key, group_id),
    ];
    for (field, value) in other_fields {
        message = apply_value(message, value, |message, value| field.set_value(message, value));
    }

    if let Some(topic) = reply_to.as_str()
        && sections.is_reply_to_topic()
    {
        message = message.with_reply_to(format!("{}{topic}", Destination::TOPIC_PREFIX));
    }
    message
}

/// Converts `value` to a header value, and passes it to `update`. A null `value` is skipped. A
/// value whose type has no equivalent in Lina is passed as its encoded bytes.
fn apply_value(
    message: Message,
    value: AmqpValue<'_>,
    update: impl FnOnce(Message, ValueRef<'_>) -> Message,
) -> Message {
    match value {
        AmqpValue::Null => message,
        AmqpValue::Bool(flag) => update(message, ValueRef::Bool(flag)),
        AmqpValue::Integer(number) => update(message, ValueRef::Integer(number)),
        AmqpValue::Float(number) => update(message, ValueRef::Float(number)),
        AmqpValue::Text(bytes) => {
            update(message, value.as_str().map_or(ValueRef::Bytes(bytes), ValueRef::Text))
        }
        AmqpValue::Uuid(bits) => {
            update(message, ValueRef::Text(&uuid::Uuid::from_u128(bits).to_string()))
        }
        AmqpValue::Binary(bytes)
        | AmqpValue::Other(bytes)
        | AmqpValue::Compound(ValueIter(bytes))
        | AmqpValue::Described(_, ValueIter(bytes)) => update(message, ValueRef::Bytes(bytes)),
    }
}
