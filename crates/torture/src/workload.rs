//! Derives each message from its sequence number, for both the producers and the checker.

use std::time::Duration;

const KEY_COUNT: u64 = 1000;
pub const CALL_TIMEOUT: Duration = Duration::from_secs(1);
pub const ACTIONS_PER_CALL: u64 = 8;

pub fn format_id(producer_index: usize, number: u64) -> String {
    format!("{producer_index}-{number}")
}

/// Returns the producer index and the message number.
pub fn parse_id(id: &str) -> Option<(usize, u64)> {
    let (producer_index, number) = id.split_once('-')?;
    Some((producer_index.parse().ok()?, number.parse().ok()?))
}

pub fn compute_key(number: u64) -> u64 {
    number % KEY_COUNT
}

/// Returns 8 to 56 pseudorandom bytes, which need not be valid UTF-8.
pub fn generate_body(number: u64) -> Vec<u8> {
    number.wrapping_mul(0x9E37_79B9_7F4A_7C15).to_le_bytes().repeat(1 + number as usize % 7)
}

/// Returns true if the handler always fails for this message.
pub fn is_poison(number: u64) -> bool {
    number % 20_011 == 1009
}

/// Returns true if the handler sends a receipt for this message through the outbox.
pub fn has_receipt(number: u64) -> bool {
    number.is_multiple_of(13)
}
