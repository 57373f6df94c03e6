//! Encodes and decodes the AMQP 0-9-1 frames that Lina uses.

use bytes::{Buf, BufMut, Bytes, BytesMut, TryGetError};
use lina_core::Message;
use lina_core::transport::{Ack, Delivery};

use super::delivery_count::read_delivery_count;
use super::properties;
use super::table::{put_length_prefixed, put_short_string, skip_short_string};

/// A class id and a method id.
pub(super) type Method = (u16, u16);

pub(super) mod method {
    use super::Method;

    pub const START: Method = (10, 10);
    pub const START_OK: Method = (10, 11);
    pub const TUNE: Method = (10, 30);
    pub const TUNE_OK: Method = (10, 31);
    pub const OPEN: Method = (10, 40);
    pub const CLOSE: Method = (10, 50);
    pub const CLOSE_OK: Method = (10, 51);
    pub const BLOCKED: Method = (10, 60);
    pub const UNBLOCKED: Method = (10, 61);
    pub const CHANNEL_OPEN: Method = (20, 10);
    pub const CHANNEL_CLOSE: Method = (20, 40);
    pub const CHANNEL_CLOSE_OK: Method = (20, 41);
    pub const EXCHANGE_DECLARE: Method = (40, 10);
    pub const QUEUE_BIND: Method = (50, 20);
    pub const QUEUE_DECLARE: Method = (50, 10);
    pub const QUEUE_DECLARE_OK: Method = (50, 11);
    pub const QUEUE_DELETE: Method = (50, 40);
    pub const QOS: Method = (60, 10);
    pub const CONSUME: Method = (60, 20);
    pub const CONSUME_OK: Method = (60, 21);
    pub const CANCEL: Method = (60, 30);
    pub const PUBLISH: Method = (60, 40);
    pub const RETURN: Method = (60, 50);
    pub const DELIVER: Method = (60, 60);
    pub const ACK: Method = (60, 80);
    pub const REJECT: Method = (60, 90);
    pub const NACK: Method = (60, 120);
    pub const CONFIRM_SELECT: Method = (85, 10);
}

const METHOD_FRAME: u8 = 1;
const HEADER_FRAME: u8 = 2;
const BODY_FRAME: u8 = 3;
const HEARTBEAT_FRAME: u8 = 8;
const FRAME_END: u8 = 0xCE;
const CONNECTION_CLASS: u16 = 10;
const BASIC_CLASS: u16 = 60;
/// The channel for the methods of the connection class.
const CONTROL_CHANNEL: u16 = 0;
/// The only channel that Lina opens.
const DATA_CHANNEL: u16 = 1;
const REPLY_SUCCESS: u16 = 200;
/// The size of a frame's type, channel, length and end marker.
const FRAME_OVERHEAD: usize = 8;
/// The size of a content header frame, excluding the properties.
pub(super) const HEADER_OVERHEAD: usize = FRAME_OVERHEAD + 12;
pub(super) const PROTOCOL_HEADER: &[u8] = b"AMQP\x00\x00\x09\x01";
pub(super) const HEARTBEAT: &[u8] = &[HEARTBEAT_FRAME, 0, 0, 0, 0, 0, 0, FRAME_END];
/// The highest `max_message_size` that RabbitMQ allows.
const MAX_INCOMING_BYTES: usize = 512 << 20;

fn put_frame(
    out: &mut Vec<u8>,
    frame_type: u8,
    channel: u16,
    put_payload: impl FnOnce(&mut Vec<u8>),
) {
    out.put_u8(frame_type);
    out.put_u16(channel);
    put_length_prefixed(out, put_payload);
    out.put_u8(FRAME_END);
}

pub(super) fn put_method(
    out: &mut Vec<u8>,
    (class_id, method_id): Method,
    put_arguments: impl FnOnce(&mut Vec<u8>),
) {
    let channel = if class_id == CONNECTION_CLASS { CONTROL_CHANNEL } else { DATA_CHANNEL };
    put_frame(out, METHOD_FRAME, channel, |out| {
        out.put_u16(class_id);
        out.put_u16(method_id);
        put_arguments(out);
    });
}

/// Like [`put_method`], into a new buffer.
pub(super) fn encode(method: Method, put_arguments: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    put_method(&mut out, method, put_arguments);
    out
}

/// Appends the arguments of a `connection.close` or `channel.close` that reports no error.
pub(super) fn put_normal_close(out: &mut Vec<u8>) {
    out.put_u16(REPLY_SUCCESS);
    put_short_string(out, "");
    out.put_u32(0); // the class id and method id that caused the close
}

/// The arguments of `basic.publish`.
pub(super) struct Routing<'a> {
    pub(super) exchange: &'a str,
    pub(super) key: &'a str,
    /// If true, the broker returns a message that it cannot route. Otherwise it drops the message.
    pub(super) is_mandatory: bool,
}

pub(super) fn put_publish(
    out: &mut Vec<u8>,
    routing: Routing<'_>,
    message: &Message,
    frame_max: usize,
) {
    put_method(out, method::PUBLISH, |out| {
        out.put_u16(0); // reserved
        put_short_string(out, routing.exchange);
        put_short_string(out, routing.key);
        out.put_u8(routing.is_mandatory.into());
    });
    put_frame(out, HEADER_FRAME, DATA_CHANNEL, |out| {
        out.put_u16(BASIC_CLASS);
        out.put_u16(0); // weight
        out.put_u64(message.body().len() as u64);
        properties::write(out, message);
    });
    for chunk in message.body().chunks(frame_max - FRAME_OVERHEAD) {
        put_frame(out, BODY_FRAME, DATA_CHANNEL, |out| out.put_slice(chunk));
    }
}

pub(super) fn encode_acks(acks: &[Ack]) -> Vec<u8> {
    let mut out = Vec::new();
    for ack in acks {
        let (Ack::One(tag) | Ack::Through(tag)) = *ack;
        let is_multiple = matches!(ack, Ack::Through(_));
        put_method(&mut out, method::ACK, |out| {
            out.put_u64(tag);
            out.put_u8(is_multiple.into());
        });
    }
    out
}

/// A complete method or message from the broker.
pub(super) enum Incoming {
    /// A method that has no content, and its arguments.
    Method(Method, Bytes),
    Delivery(Delivery),
    /// A published message that the broker could not route.
    Returned,
}

/// A `basic.return` has no delivery tag, and delivery tags start at 1.
const RETURNED_MESSAGE_TAG: u64 = 0;

struct ContentHeader {
    properties: Bytes,
    body_len: usize,
}

/// Assembles frames into methods and messages.
#[derive(Default)]
pub(super) struct Decoder {
    /// The delivery tag of the incomplete message, or [`RETURNED_MESSAGE_TAG`].
    tag: Option<u64>,
    header: Option<ContentHeader>,
    body: BytesMut,
    /// The `redelivered` flag of the latest delivery.
    pub(super) was_redelivered: bool,
    /// The number of times that a quorum queue has requeued the latest delivery's message.
    pub(super) delivery_count: u32,
}

pub(super) struct MalformedFrame;

impl From<TryGetError> for MalformedFrame {
    fn from(_: TryGetError) -> Self {
        Self
    }
}

impl Decoder {
    /// Removes complete frames from `buffer` until they form a method or a message. Returns `None`
    /// if more input is needed.
    pub(super) fn decode(
        &mut self,
        buffer: &mut BytesMut,
    ) -> Result<Option<Incoming>, MalformedFrame> {
        while let Some(&[frame_type, _, _, len_bytes @ ..]) = buffer.first_chunk::<7>() {
            let payload_len = u32::from_be_bytes(len_bytes) as usize;
            if ![METHOD_FRAME, HEADER_FRAME, BODY_FRAME, HEARTBEAT_FRAME].contains(&frame_type)
                || payload_len > MAX_INCOMING_BYTES
            {
                return Err(MalformedFrame);
            }
            match buffer.get(payload_len + FRAME_OVERHEAD - 1) {
                None => break,
                Some(&FRAME_END) => {}
                Some(_) => return Err(MalformedFrame),
            }

            buffer.advance(FRAME_OVERHEAD - 1);
            let payload = buffer.split_to(payload_len).freeze();
            buffer.advance(1);

            let incoming = match frame_type {
                METHOD_FRAME => self.decode_method(payload)?,
                HEADER_FRAME => self.decode_header(payload)?,
                BODY_FRAME => self.decode_body(payload)?,
                _ => None,
            };
            if incoming.is_some() {
                return Ok(incoming);
            }
        }
        Ok(None)
    }

    fn decode_method(&mut self, mut payload: Bytes) -> Result<Option<Incoming>, MalformedFrame> {
        match (payload.try_get_u16()?, payload.try_get_u16()?) {
            method::DELIVER => {
                // The consumer tag precedes the delivery tag.
                skip_short_string(&mut payload).ok_or(MalformedFrame)?;
                let tag = payload.try_get_u64()?;
                self.was_redelivered = payload.try_get_u8()? & 1 != 0;
                self.tag = Some(tag);
            }
            method::RETURN => self.tag = Some(RETURNED_MESSAGE_TAG),
            method => return Ok(Some(Incoming::Method(method, payload))),
        }
        Ok(None)
    }

    fn decode_header(&mut self, mut payload: Bytes) -> Result<Option<Incoming>, MalformedFrame> {
        let _class_and_weight = payload.try_get_u32()?;
        let body_len = payload.try_get_u64()?;
        if body_len > MAX_INCOMING_BYTES as u64 {
            return Err(MalformedFrame);
        }

        self.header = Some(ContentHeader { properties: payload, body_len: body_len as usize });
        if body_len == 0 { self.finish_message(Bytes::new()) } else { Ok(None) }
    }

    fn decode_body(&mut self, payload: Bytes) -> Result<Option<Incoming>, MalformedFrame> {
        let body_len = self.header.as_ref().ok_or(MalformedFrame)?.body_len;
        let received_len = self.body.len() + payload.len();
        let remaining_len = body_len.checked_sub(received_len).ok_or(MalformedFrame)?;
        // A body that fits in one frame is not copied.
        if remaining_len == 0 && self.body.is_empty() {
            return self.finish_message(payload);
        }

        self.body.reserve(payload.len() + remaining_len);
        self.body.put_slice(&payload);
        if remaining_len > 0 {
            return Ok(None);
        }
        let body = std::mem::take(&mut self.body).freeze();
        self.finish_message(body)
    }

    fn finish_message(&mut self, body: Bytes) -> Result<Option<Incoming>, MalformedFrame> {
        let tag = self.tag.take().ok_or(MalformedFrame)?;
        let ContentHeader { properties, .. } = self.header.take().ok_or(MalformedFrame)?;
        if tag == RETURNED_MESSAGE_TAG {
            return Ok(Some(Incoming::Returned));
        }

        self.delivery_count = if self.was_redelivered {
            read_delivery_count(properties.clone()).unwrap_or(0)
        } else {
            0
        };
        let (message, decode_error) = properties::read(properties, body);
        Ok(Some(Incoming::Delivery(Delivery { tag, message, defect: decode_error })))
    }
}
