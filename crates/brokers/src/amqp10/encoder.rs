//! Encodes the subset of the AMQP 1.0 type system that Lina uses.

use bytes::BufMut;

use super::format_code::*;
use crate::common::headers::ValueRef;

/// Appends values to a buffer. Most methods are named after the AMQP type that they append.
pub(crate) struct Encoder<'a> {
    out: &'a mut Vec<u8>,
    /// The number of appended values, which the header of the enclosing list or map contains.
    value_count: u32,
}

impl<'a> Encoder<'a> {
    pub(crate) fn new(out: &'a mut Vec<u8>) -> Self {
        Self { out, value_count: 0 }
    }

    /// Appends `format_code` and `data`, which must have the width that `format_code` specifies.
    pub(crate) fn fixed_width(&mut self, format_code: u8, data: &[u8]) -> &mut Self {
        self.value_count += 1;
        self.out.push(format_code);
        self.out.extend_from_slice(data);
        self
    }

    /// Appends `data` with a size prefix. `narrow_code` is the format code for a one-byte prefix.
    fn variable_width(&mut self, narrow_code: u8, data: &[u8]) -> &mut Self {
        if let Ok(len) = u8::try_from(data.len()) {
            self.fixed_width(narrow_code, &[len]);
        } else {
            self.fixed_width(narrow_code | WIDE_SIZE_FLAG, &(data.len() as u32).to_be_bytes());
        }
        self.out.extend_from_slice(data);
        self
    }

    /// Appends a list or a map with a four-byte size and a four-byte element count.
    fn compound(
        &mut self,
        format_code: u8,
        encode_elements: impl FnOnce(&mut Encoder<'_>),
    ) -> &mut Self {
        self.fixed_width(format_code, &[0; 8]);
        let header_offset = self.out.len() - 8;

        let mut elements = Encoder::new(self.out);
        encode_elements(&mut elements);
        let element_count = elements.value_count;

        // The size includes the element count, but not the size field.
        let size = self.out.len() - header_offset - 4;
        let mut header = &mut self.out[header_offset..];
        header.put_u32(size as u32);
        header.put_u32(element_count);
        self
    }

    pub(crate) fn nulls(&mut self, count: usize) -> &mut Self {
        for _ in 0..count {
            self.fixed_width(NULL, &[]);
        }
        self
    }

    pub(crate) fn bool(&mut self, flag: bool) -> &mut Self {
        self.fixed_width(if flag { TRUE } else { FALSE }, &[])
    }

    pub(crate) fn byte(&mut self, number: i8) -> &mut Self {
        self.fixed_width(BYTE, &number.to_be_bytes())
    }

    pub(crate) fn ubyte(&mut self, number: u8) -> &mut Self {
        self.fixed_width(UBYTE, &[number])
    }

    pub(crate) fn uint(&mut self, number: u32) -> &mut Self {
        self.fixed_width(UINT, &number.to_be_bytes())
    }

    pub(crate) fn timestamp(&mut self, millis: i64) -> &mut Self {
        self.fixed_width(TIMESTAMP, &millis.to_be_bytes())
    }

    pub(crate) fn binary(&mut self, bytes: &[u8]) -> &mut Self {
        self.variable_width(BINARY8, bytes)
    }

    pub(crate) fn string(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        self.variable_width(STRING8, text.as_ref())
    }

    pub(crate) fn symbol(&mut self, text: &str) -> &mut Self {
        self.variable_width(SYMBOL8, text.as_bytes())
    }

    /// Appends an array. The total length of `symbols` must not exceed 250 bytes.
    pub(crate) fn symbol_array(&mut self, symbols: &[&str]) -> &mut Self {
        let mut data = vec![symbols.len() as u8, SYMBOL8];
        for symbol in symbols {
            data.push(symbol.len() as u8);
            data.extend_from_slice(symbol.as_bytes());
        }
        self.variable_width(ARRAY8, &data)
    }

    /// Appends the value of a message header, with the default AMQP type for that value.
    pub(crate) fn header_value(&mut self, value: ValueRef<'_>) -> &mut Self {
        match value {
            ValueRef::Text(text) => self.string(text),
            // Prefer int: a JMS client can read an int as a long, but not a long as an int.
            ValueRef::Integer(number) => match i32::try_from(number) {
                Ok(number) => self.fixed_width(INT, &number.to_be_bytes()),
                Err(_) => self.fixed_width(LONG, &number.to_be_bytes()),
            },
            ValueRef::Float(number) => self.fixed_width(DOUBLE, &number.to_be_bytes()),
            ValueRef::Bool(flag) => self.bool(flag),
            ValueRef::Bytes(bytes) => self.binary(bytes),
        }
    }

    /// Appends `value` with `encode_value`, or null if `value` is `None`.
    pub(crate) fn optional<T>(
        &mut self,
        value: Option<T>,
        encode_value: impl FnOnce(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        match value {
            Some(value) => encode_value(self, value),
            None => self.nulls(1),
        }
    }

    /// Appends the descriptor of the next value.
    pub(crate) fn descriptor(&mut self, descriptor: u64) -> &mut Self {
        self.out.extend_from_slice(&[DESCRIBED, SMALL_ULONG, descriptor as u8]);
        self
    }

    /// Appends a described list.
    pub(crate) fn list(
        &mut self,
        descriptor: u64,
        encode_fields: impl FnOnce(&mut Encoder<'_>),
    ) -> &mut Self {
        self.descriptor(descriptor).compound(LIST32, encode_fields)
    }

    /// Appends a described map, unless the map is empty.
    pub(crate) fn map(
        &mut self,
        descriptor: u64,
        encode_entries: impl FnOnce(&mut Encoder<'_>),
    ) -> &mut Self {
        /// The descriptor, the format code, the size and the element count.
        const EMPTY_MAP_BYTES: usize = 3 + 1 + 4 + 4;

        let start_offset = self.out.len();
        self.descriptor(descriptor).compound(MAP32, encode_entries);
        if self.out.len() == start_offset + EMPTY_MAP_BYTES {
            self.out.truncate(start_offset);
        }
        self
    }
}
