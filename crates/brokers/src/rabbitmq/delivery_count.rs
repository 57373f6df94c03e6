//! Reads the number of times that a quorum queue has requeued a message.

use bytes::{Buf, Bytes};

use super::table::{skip_short_string, take_length_prefixed, take_short_string, take_value};

const HEADER: &str = "x-delivery-count";
/// The flags of the content type and the content encoding, which precede the headers.
const LEADING_PROPERTY_FLAGS: [u16; 2] = [1 << 15, 1 << 14];
const HEADERS_FLAG: u16 = 1 << 13;

/// Returns the `x-delivery-count` header of the encoded `properties`.
pub(super) fn read_delivery_count(mut properties: Bytes) -> Option<u32> {
    let flags = properties.try_get_u16().ok()?;
    if flags & HEADERS_FLAG == 0 {
        return None;
    }
    for flag in LEADING_PROPERTY_FLAGS {
        if flags & flag != 0 {
            skip_short_string(&mut properties)?;
        }
    }

    let mut headers = take_length_prefixed(&mut properties)?;
    loop {
        let name = take_short_string(&mut headers)?;
        let value = take_value(&mut headers)?;
        if name == HEADER {
            return value.as_i64()?.try_into().ok();
        }
    }
}
