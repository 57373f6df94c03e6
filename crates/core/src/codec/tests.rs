//! Tests of the codec, and of its compatibility with the first release.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::message::OptionalFields;

/// The tags that the first release decodes are 0 to this value.
const MAX_RELEASED_TAG: u8 = 14;
/// Version 1, and a creation time of 0.
const RELEASED_PREFIX: &[u8] = &[1, 0, 0, 0, 0, 0, 0, 0, 0];

fn generate_text(rng: &mut SmallRng) -> String {
    (0..rng.random_range(1..9)).map(|_| rng.random::<char>()).collect()
}

fn generate_message(rng: &mut SmallRng) -> Message {
    let mut message = Message::new(generate_text(rng));
    for _ in 0..rng.random_range(0..8) {
        message = match rng.random_range(0..12) {
            0 => message.with_id(generate_text(rng)),
            1 => message.with_key(generate_text(rng)),
            2 => message.with_content_type(generate_text(rng)),
            3 => message.with_ttl(Duration::from_secs(rng.random())),
            4 => message.with_priority(rng.random()),
            5 => message.with_correlation_id(generate_text(rng)),
            6 => message.with_reply_to(generate_text(rng)),
            7 => message.with_header(generate_text(rng), generate_text(rng)),
            8 => message.with_header(generate_text(rng), rng.random::<i64>()),
            9 => message.with_header(generate_text(rng), rng.random::<f64>()),
            10 => message.with_header(generate_text(rng), rng.random::<bool>()),
            _ => message.with_header(generate_text(rng), generate_text(rng).into_bytes()),
        };
    }
    message.prepare_for_send().unwrap();
    message
}

/// The struct literals name every field, so a new field does not compile until it is added here.
fn create_message_with_all_fields(id: Id) -> Message {
    let optional_fields = OptionalFields {
        headers: BTreeMap::from([
            ("text".into(), Value::from("value")),
            ("integer".into(), Value::Integer(1)),
            ("float".into(), Value::Float(1.5)),
            ("bool".into(), Value::Bool(true)),
            ("bytes".into(), Value::from(vec![0xFF_u8])),
        ]),
        expiry_millis: Some(1),
        priority: Some(1),
        correlation_id: Some("correlation-id".into()),
        reply_to: Some("reply-address".into()),
        deadline: Some(Instant::now()),
        source_node: Some("node".into()),
    };
    Message {
        id: Some(id),
        key: Some("key".into()),
        content_type: Some("text/plain".into()),
        body: Bytes::from_static(b"body"),
        created_millis: 0,
        optional_fields: Some(Arc::new(optional_fields)),
        retry_count: 1,
    }
}

fn encode_to_vec(message: &Message) -> Vec<u8> {
    let mut encoded = Vec::new();
    encode(message, &mut encoded);
    encoded
}

/// Parses `encoded` with the field layouts of the first release, independently of the codec's
/// constants. Returns the tags, and panics on a tag that the first release cannot decode.
fn parse_released_tags(encoded: &[u8]) -> Vec<u8> {
    let mut input = encoded.strip_prefix(RELEASED_PREFIX).unwrap();
    let mut tags = Vec::new();
    loop {
        let tag = input.get_u8();
        tags.push(tag);
        match tag {
            0 => return tags,
            1 | 14 => input.advance(16),
            2..=4 | 7 | 8 => skip_length_prefixed(&mut input),
            5 => input.advance(8),
            6 => input.advance(1),
            9..=13 => {
                skip_length_prefixed(&mut input);
                skip_length_prefixed(&mut input);
            }
            _ => panic!("the first release cannot decode tag {tag}: use a reserved header"),
        }
    }
}

fn skip_length_prefixed(input: &mut &[u8]) {
    let len = input.get_u32_le();
    input.advance(len as usize);
}

/// Returns a message whose only field has `tag` and the layout of a header.
fn build_encoding_with_tag(tag: u8) -> Vec<u8> {
    [RELEASED_PREFIX, &[tag], b"\x0b\0\0\0lina-future", b"\x05\0\0\0value", b"\0body"].concat()
}

#[test]
fn random_message_round_trips_unless_metadata_is_truncated() {
    let mut rng = SmallRng::seed_from_u64(1);
    for _ in 0..2000 {
        let message = generate_message(&mut rng);
        let encoded = Bytes::from(encode_to_vec(&message));
        assert_eq!(encoded.len(), encoded_len(&message));
        assert_eq!(decode(encoded.clone()).unwrap(), message);

        let truncated_len = rng.random_range(0..encoded.len() - message.body.len());
        assert!(decode(encoded.slice(..truncated_len)).is_err());
    }
}

#[test]
fn decode_reports_newer_format_when_version_is_higher() {
    assert_eq!(decode(vec![2; 20].into()).unwrap_err().kind(), ErrorKind::NewerFormat);
}

#[test]
fn encode_writes_exactly_released_tags_when_all_fields_are_set() {
    let mut tags = BTreeSet::new();
    for id in [Id::generate(1), Id::from("text-id")] {
        tags.extend(parse_released_tags(&encode_to_vec(&create_message_with_all_fields(id))));
    }
    assert_eq!(tags, (0..=MAX_RELEASED_TAG).collect::<BTreeSet<_>>());
}

#[test]
fn decode_rejects_message_when_tag_is_unknown() {
    for tag in MAX_RELEASED_TAG + 1..=u8::MAX {
        let error = decode(build_encoding_with_tag(tag).into()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid, "tag {tag}");
    }
}

#[test]
fn reserved_header_round_trips_when_name_is_unknown() {
    let encoded = build_encoding_with_tag(tag::TEXT_HEADER);
    let message = decode(encoded.clone().into()).unwrap();
    assert_eq!(message, Message::new("body").with_header("lina-future", "value"));
    assert_eq!(encode_to_vec(&message), encoded);
}
