//! Checks that the encoding of any decodable message is unchanged by a further decode and encode.
#![no_main]

use lina_core::codec;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(message) = codec::decode(bytes.to_vec().into()) else { return };
    // A deadline is encoded as the remaining time, which differs between two encodings.
    let message = message.with_deadline(None);
    // These accessors must not panic on any decoded timestamp.
    let _ = (message.created(), message.expiry(), message.is_expired());

    let mut encoded = Vec::new();
    codec::encode(&message, &mut encoded);
    assert_eq!(encoded.len(), codec::encoded_len(&message));

    let mut reencoded = Vec::new();
    codec::encode(&codec::decode(encoded.clone().into()).unwrap(), &mut reencoded);
    assert_eq!(encoded, reencoded);
});
