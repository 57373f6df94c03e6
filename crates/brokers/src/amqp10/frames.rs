//! Encodes and decodes AMQP 1.0 frames. Lina uses only channel 0.

use bytes::{Buf, Bytes, BytesMut};

use super::encoder::Encoder;
use super::types::{AmqpValue, ValueIter};
use crate::common::DecodeError;

pub(crate) const SASL_HEADER: &[u8] = b"AMQP\x03\x01\0\0";
pub(crate) const AMQP_HEADER: &[u8] = b"AMQP\0\x01\0\0";
/// A frame with no body.
pub(crate) const HEARTBEAT: &[u8] = &[0, 0, 0, 8, 2, 0, 0, 0];
pub(crate) const MAX_FRAME_BYTES: u32 = 1 << 20;
/// The length of both a frame header and a protocol header.
const HEADER_BYTES: usize = 8;
/// The offset of a frame's body, in units of four bytes, if the frame has no extended header.
const DATA_OFFSET: u8 = 2;
const AMQP_FRAME_TYPE: u8 = 0;
const SASL_FRAME_TYPE: u8 = 1;

/// Descriptor codes.
pub(crate) mod code {
    // Performatives.
    pub const OPEN: u64 = 0x10;
    pub const BEGIN: u64 = 0x11;
    pub const ATTACH: u64 = 0x12;
    pub const FLOW: u64 = 0x13;
    pub const TRANSFER: u64 = 0x14;
    pub const DISPOSITION: u64 = 0x15;
    pub const DETACH: u64 = 0x16;
    pub const END: u64 = 0x17;
    pub const CLOSE: u64 = 0x18;

    // Delivery outcomes.
    pub const ACCEPTED: u64 = 0x24;
    pub const REJECTED: u64 = 0x25;
    pub const RELEASED: u64 = 0x26;

    // Termini.
    pub const SOURCE: u64 = 0x28;
    pub const TARGET: u64 = 0x29;

    // Transactions.
    pub const COORDINATOR: u64 = 0x30;
    pub const DECLARE: u64 = 0x31;
    pub const DISCHARGE: u64 = 0x32;
    pub const DECLARED: u64 = 0x33;
    pub const TRANSACTIONAL_STATE: u64 = 0x34;

    // SASL frames.
    pub const SASL_MECHANISMS: u64 = 0x40;
    pub const SASL_INIT: u64 = 0x41;
    pub const SASL_OUTCOME: u64 = 0x44;

    // Message sections.
    pub const HEADER: u64 = 0x70;
    pub const ANNOTATIONS: u64 = 0x72;
    pub const PROPERTIES: u64 = 0x73;
    pub const APPLICATION_PROPERTIES: u64 = 0x74;
    pub const DATA: u64 = 0x75;
    pub const SEQUENCE: u64 = 0x76;
    pub const VALUE: u64 = 0x77;
}

pub(crate) struct Frame {
    /// The descriptor code of the performative.
    pub(crate) descriptor: u64,
    performative: Bytes,
    /// The bytes after the performative. Only a transfer has any.
    pub(crate) payload: Bytes,
}

impl Frame {
    /// Returns the first `N` fields of the performative. Missing fields are null.
    pub(crate) fn fields<const N: usize>(&self) -> [AmqpValue<'_>; N] {
        ValueIter(&self.performative).next().unwrap_or_default().fields()
    }
}

/// Removes the next frame from `buffer`, or returns `None` if that frame is incomplete. Skips
/// heartbeats and protocol headers.
pub(crate) fn decode(buffer: &mut BytesMut) -> Result<Option<Frame>, DecodeError> {
    loop {
        let Some(header) = buffer.get(..HEADER_BYTES) else { return Ok(None) };
        if [SASL_HEADER, AMQP_HEADER].contains(&header) {
            buffer.advance(HEADER_BYTES);
            continue;
        }

        let frame_len = (&header[..4]).get_u32() as usize;
        let body_offset = usize::from(header[4]) * 4;
        if frame_len > MAX_FRAME_BYTES as usize
            || !(HEADER_BYTES..=frame_len).contains(&body_offset)
        {
            return Err(DecodeError::Malformed);
        }
        if buffer.len() < frame_len {
            return Ok(None);
        }

        let mut body = buffer.split_to(frame_len).freeze();
        body.advance(body_offset);
        if body.is_empty() {
            continue;
        }

        let mut values = ValueIter(&body);
        let descriptor =
            values.next().and_then(AmqpValue::descriptor).ok_or(DecodeError::Malformed)?;
        let performative_len = body.len() - values.0.len();
        let performative = body.split_to(performative_len);
        return Ok(Some(Frame { descriptor, performative, payload: body }));
    }
}

/// Appends a frame to `out`. `descriptor` selects the performative.
pub(crate) fn put_frame(
    out: &mut Vec<u8>,
    descriptor: u64,
    encode_fields: impl FnOnce(&mut Encoder<'_>),
    payload: &[u8],
) {
    let frame_offset = out.len();
    let frame_type =
        if descriptor >= code::SASL_MECHANISMS { SASL_FRAME_TYPE } else { AMQP_FRAME_TYPE };
    out.extend_from_slice(&[0, 0, 0, 0, DATA_OFFSET, frame_type, 0, 0]);
    Encoder::new(out).list(descriptor, encode_fields);
    out.extend_from_slice(payload);

    let frame_len = (out.len() - frame_offset) as u32;
    out[frame_offset..frame_offset + 4].copy_from_slice(&frame_len.to_be_bytes());
}

/// Returns a frame with no payload.
pub(crate) fn encode(descriptor: u64, encode_fields: impl FnOnce(&mut Encoder<'_>)) -> Vec<u8> {
    let mut out = Vec::new();
    put_frame(&mut out, descriptor, encode_fields, &[]);
    out
}
