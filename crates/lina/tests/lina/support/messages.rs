//! Test messages, which are identified by a decimal number in the body.

use lina::Message;

/// The number of distinct keys that `create_keyed_message` assigns.
pub const KEY_COUNT: u64 = 100;

pub fn create_numbered_message(number: u64) -> Message {
    Message::new(number.to_string())
}

/// Creates a numbered message whose body is padded with spaces to `body_len` bytes.
pub fn create_padded_message(number: u64, body_len: usize) -> Message {
    let mut body = number.to_string().into_bytes();
    body.resize(body_len, b' ');
    Message::new(body)
}

/// Returns the key that `create_keyed_message` assigns to message `number`.
pub fn compute_key(number: u64) -> String {
    (number % KEY_COUNT).to_string()
}

/// Creates a numbered message with the key `number % KEY_COUNT`.
pub fn create_keyed_message(number: u64) -> Message {
    create_numbered_message(number).with_key(compute_key(number))
}

/// Creates the messages `0..count`, each with the key `number % key_count`.
pub fn create_messages_with_keys(count: u64, key_count: u64) -> impl Iterator<Item = Message> {
    (0..count).map(move |number| {
        create_numbered_message(number).with_key((number % key_count).to_string())
    })
}

/// Parses the number in the body of `message`.
pub fn parse_number(message: &Message) -> u64 {
    message.text().unwrap().trim().parse().unwrap()
}

/// Parses the number in the body of each message.
pub fn parse_message_numbers(messages: &[Message]) -> Vec<u64> {
    messages.iter().map(parse_number).collect()
}
