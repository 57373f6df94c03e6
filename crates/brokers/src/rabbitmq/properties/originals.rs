//! The original encodings of the AMQP values that a [`Message`] cannot represent exactly.
//!
//! They are stored in the header [`HEADER`], as the Base64 of an AMQP property list. Any sender can set
//! that header, so an encoding is used only if it is valid and decodes to the message's current value.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Buf, BufMut, Bytes};
use lina_core::{Message, Value};

use super::flag;
use crate::rabbitmq::table::{
    decode_text, is_publishable, put_length_prefixed, put_short_bytes, take_bytes,
    take_length_prefixed, take_short_bytes, take_value,
};

pub(super) const HEADER: &str = "lina-rabbitmq-encoding";

#[derive(Default)]
pub(super) struct Originals {
    /// By property flag: a short string without its length, or the 8 bytes of the timestamp.
    properties: BTreeMap<u16, Bytes>,
    /// By the header's name on the wire. `Some` means that the table is written even if it is empty.
    headers: Option<BTreeMap<String, EncodedHeader>>,
}

pub(super) struct EncodedHeader {
    pub(super) name: Bytes,
    /// Starts with the type code.
    pub(super) value: Bytes,
}

impl EncodedHeader {
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        put_short_bytes(out, &self.name);
        out.put_slice(&self.value);
    }
}

impl Originals {
    /// Returns `None` if `message` has no valid [`HEADER`].
    pub(super) fn from_message(message: &Message) -> Option<Self> {
        let encoded = message.header(HEADER)?.as_str()?;
        let bytes = &mut Bytes::from(BASE64_STANDARD.decode(encoded).ok()?);
        let flags = bytes.try_get_u16().ok()?;

        let mut originals = Self::default();
        for flag in flag::iterate_set(flags) {
            match flag {
                flag::HEADERS => originals.read_headers(take_length_prefixed(bytes)?)?,
                flag::TIMESTAMP => originals.add_property(flag, take_bytes(bytes, 8)?),
                _ => originals.add_property(flag, take_short_bytes(bytes)?),
            }
        }
        bytes.is_empty().then_some(originals)
    }

    fn read_headers(&mut self, mut table: Bytes) -> Option<()> {
        self.add_table();
        while !table.is_empty() {
            let name = take_short_bytes(&mut table)?;
            let mut value = table.clone();
            take_value(&mut table)?;
            value.truncate(value.len() - table.len());
            // RabbitMQ closes the connection on a value that it cannot parse.
            if !is_publishable(value.clone()) {
                return None;
            }
            self.add_header(EncodedHeader { name, value });
        }
        Some(())
    }

    /// Sets [`HEADER`], unless nothing was added.
    pub(super) fn store_in(self, message: Message) -> Message {
        if self.properties.is_empty() && self.headers.is_none() {
            return message;
        }

        let table_flag = if self.headers.is_some() { flag::HEADERS } else { 0 };
        let flags = table_flag | self.properties.keys().sum::<u16>();
        let mut out = flags.to_be_bytes().to_vec();
        for flag in flag::iterate_set(flags) {
            match self.properties.get(&flag) {
                Some(bytes) if flag == flag::TIMESTAMP => out.put_slice(bytes),
                Some(bytes) => put_short_bytes(&mut out, bytes),
                None => put_length_prefixed(&mut out, |out| {
                    for header in self.headers.iter().flat_map(BTreeMap::values) {
                        header.write(out);
                    }
                }),
            }
        }
        message.with_header(HEADER, BASE64_STANDARD.encode(out))
    }

    pub(super) fn add_property(&mut self, flag: u16, bytes: Bytes) {
        self.properties.insert(flag, bytes);
    }

    pub(super) fn add_table(&mut self) {
        self.headers.get_or_insert_default();
    }

    pub(super) fn add_header(&mut self, header: EncodedHeader) {
        self.headers.get_or_insert_default().insert(decode_text(&header.name), header);
    }

    pub(super) fn remove_header(&mut self, name: &str) -> Option<EncodedHeader> {
        self.headers.as_mut()?.remove(name)
    }

    pub(super) fn has_table(&self) -> bool {
        self.headers.is_some()
    }

    /// Returns the original of the header `name`, if it decodes to `value`.
    pub(super) fn find_header(&self, name: &str, value: &Value) -> Option<&EncodedHeader> {
        let header = self.headers.as_ref()?.get(name)?;
        (take_value(&mut header.value.clone())? == *value).then_some(header)
    }

    /// Returns the original of the short-string property `flag`, if it decodes to `text`.
    pub(super) fn find_text(&self, flag: u16, text: &str) -> Option<&[u8]> {
        let bytes = self.properties.get(&flag)?;
        (decode_text(bytes) == text).then_some(bytes)
    }

    pub(super) fn get_timestamp(&self) -> Option<u64> {
        self.properties.get(&flag::TIMESTAMP)?.clone().try_get_u64().ok()
    }
}
