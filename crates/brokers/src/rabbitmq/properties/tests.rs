//! Tests that original AMQP encodings are preserved, and that forged ones are ignored.

use base64::prelude::{BASE64_STANDARD, Engine};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::*;

fn encode_length_prefixed(type_code: u8, content: &[u8]) -> Vec<u8> {
    let mut out = vec![type_code];
    put_length_prefixed(&mut out, |out| out.put_slice(content));
    out
}

/// Returns a property list that has only a table with one header.
fn encode_table(name: &[u8], value: &[u8]) -> Vec<u8> {
    let mut out = flag::HEADERS.to_be_bytes().to_vec();
    put_length_prefixed(&mut out, |out| {
        put_short_bytes(out, name);
        out.put_slice(value);
    });
    out
}

/// Returns the properties of a persistent message with one header.
fn encode_properties(name: &[u8], value: &[u8]) -> Vec<u8> {
    let mut out = encode_table(name, value);
    out[..2].copy_from_slice(&(flag::HEADERS | flag::DELIVERY_MODE).to_be_bytes());
    out.push(PERSISTENT);
    out
}

fn read_message(properties: &[u8]) -> Message {
    let (message, decode_error) = read(properties.to_vec().into(), Bytes::new());
    assert!(decode_error.is_none(), "{properties:?}");
    message
}

fn write_message(message: &Message) -> Vec<u8> {
    let mut out = Vec::new();
    write(&mut out, message);
    out
}

fn with_originals(message: Message, originals: &[u8]) -> Message {
    message.with_header(originals::HEADER, BASE64_STANDARD.encode(originals))
}

#[test]
fn round_trip_adds_no_originals_for_default_types() {
    let message = Message::default()
        .with_id("id")
        .with_key("7")
        .with_created(UNIX_EPOCH + Duration::from_secs(1))
        .with_expiry(Some(UNIX_EPOCH + Duration::from_secs(2)))
        .with_header("text", "null")
        .with_header("integer", 1)
        .with_header("float", 0.5)
        .with_header("bool", true)
        .with_header("bytes", vec![255])
        .with_header(DEATH_HISTORY, "[]");
    assert_eq!(read_message(&write_message(&message)), message);
}

#[test]
fn original_is_ignored_when_header_is_changed_or_removed() {
    let message = read_message(&encode_properties(b"limit", b"V"));
    let changed = message.clone().with_header("limit", 30);
    assert_eq!(write_message(&changed), encode_properties(b"limit", b"l\0\0\0\0\0\0\0\x1e"));
    let removed = read_message(&write_message(&message.without_header("limit")));
    assert_eq!(removed.header("limit"), None);
}

#[test]
fn original_is_ignored_when_property_is_changed() {
    let flags = flag::DELIVERY_MODE | flag::CORRELATION_ID | flag::TIMESTAMP;
    let properties = [&flags.to_be_bytes()[..], b"\x02\x01\xff", &[255; 8]].concat();
    let message = read_message(&properties);
    assert_eq!(write_message(&message), properties);

    let change = |message: Message| {
        message.with_correlation_id("new").with_created(UNIX_EPOCH + Duration::from_secs(1))
    };
    assert_eq!(write_message(&change(message)), write_message(&change(Message::default())));
}

#[test]
fn header_is_copied_exactly_when_deeply_nested() {
    let mut value = b"V".to_vec();
    for _ in 0..5000 {
        value = encode_length_prefixed(b'A', &value);
    }
    let properties = encode_properties(b"deep", &value);
    assert_eq!(write_message(&read_message(&properties)), properties);
}

#[test]
fn originals_cannot_set_routing_headers_when_forged() {
    let queues = encode_length_prefixed(b'A', &encode_length_prefixed(b'S', b"other"));
    for name in ["CC", "BCC", "x-delivery-count"] {
        let message = Message::default().with_header(name, r#"["other"]"#);
        let forged = with_originals(message.clone(), &encode_table(name.as_bytes(), &queues));
        assert_eq!(write_message(&forged), write_message(&message), "{name}");
    }
}

#[test]
fn originals_are_sent_as_ordinary_header_when_unpublishable() {
    let mut malformed_below_max_depth = b"?".to_vec();
    for _ in 0..40 {
        malformed_below_max_depth = encode_length_prefixed(b'A', &malformed_below_max_depth);
    }
    let values = [
        b"U\0\x01".to_vec(),
        encode_length_prefixed(b'A', &[&b"d"[..], &f64::NAN.to_be_bytes()].concat()),
        encode_length_prefixed(b'F', &[&b"\x01nf"[..], &f32::INFINITY.to_be_bytes()].concat()),
        malformed_below_max_depth,
    ];
    for encoded in values {
        let value = take_value(&mut encoded.clone().into()).unwrap();
        let message = Message::default().with_header("h", value);
        let forged = with_originals(message, &encode_table(b"h", &encoded));
        assert_eq!(read_message(&write_message(&forged)), forged, "{encoded:?}");
    }
}

#[test]
fn originals_do_not_change_values_when_corrupted() {
    let table = encode_length_prefixed(b'F', b"\x01aV\x01bI\0\0\0\x07\x01cD\x02\0\0\0\x7d");
    let message = read_message(&encode_properties(b"table", &table));
    let expected = message.clone().without_header(originals::HEADER);
    for seed in 0..20_000 {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let mut originals = encode_table(b"table", &table);
        for _ in 0..rng.random_range(1..3) {
            let index = rng.random_range(0..originals.len());
            originals[index] = rng.random();
        }
        let written = write_message(&with_originals(message.clone(), &originals));
        let copy = read_message(&written).without_header(originals::HEADER);
        assert_eq!(copy, expected, "seed {seed}");
    }
}

#[test]
fn death_history_keeps_its_type_when_escaped() {
    let history = encode_length_prefixed(
        b'A',
        &encode_length_prefixed(b'F', b"\x05countl\0\0\0\0\0\0\0\x01"),
    );
    let properties = encode_properties(b"x-death", &history);
    let message = read_message(&properties);
    assert_eq!(write_message(&message), properties);

    let escaped = write_message(&escape_death_history(message.clone()));
    assert_eq!(escaped, encode_properties(b"lina-header-x-death", &history));
    assert_eq!(read_message(&escaped), message);
}
