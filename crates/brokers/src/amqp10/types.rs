//! Decodes the subset of the AMQP 1.0 type system that Lina uses.
//!
//! Decoding is lazy and not recursive, so deeply nested input cannot overflow the stack.

use super::format_code::*;

/// The descriptor code that stands for any descriptor that is not a number.
pub(crate) const NON_NUMERIC_DESCRIPTOR: u64 = u64::MAX;

/// A decoded value that borrows from its encoding.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum AmqpValue<'a> {
    #[default]
    Null,
    Bool(bool),
    Integer(i64),
    Float(f64),
    /// A string or a symbol.
    Text(&'a [u8]),
    Binary(&'a [u8]),
    Uuid(u128),
    /// The elements of a list, or the alternating keys and values of a map.
    Compound(ValueIter<'a>),
    /// A descriptor code, and the value that it describes.
    Described(u64, ValueIter<'a>),
    /// The encoding, including the format code, of a type that Lina does not interpret.
    Other(&'a [u8]),
}

/// Iterates over consecutive encoded values. Iteration stops at the first malformed value. The
/// field contains the bytes that are not decoded yet.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ValueIter<'a>(pub(crate) &'a [u8]);

fn read_big_endian(bytes: &[u8]) -> u128 {
    bytes.iter().fold(0, |number, byte| number << 8 | u128::from(*byte))
}

impl<'a> ValueIter<'a> {
    /// Returns the next value, and the bytes that encode it.
    pub(crate) fn next_with_encoding(&mut self) -> Option<(AmqpValue<'a>, &'a [u8])> {
        let input = self.0;
        let value = self.next()?;
        Some((value, &input[..input.len() - self.0.len()]))
    }

    /// Decodes the next value, which must have no descriptor.
    fn decode_primitive(&mut self) -> Option<AmqpValue<'a>> {
        let input = self.0;
        let (&format_code, mut remaining) = input.split_first()?;
        let size_width = if format_code & WIDE_SIZE_FLAG == 0 { 1 } else { 4 };
        let data_len = match format_code >> 4 {
            4 => 0,
            category @ 5..=9 => 1 << (category - 5),
            0xA.. => read_big_endian(remaining.split_off(..size_width)?) as usize,
            _ => return None,
        };
        let data = remaining.split_off(..data_len)?;
        self.0 = remaining;

        let read_bits = || read_big_endian(data) as u64;
        Some(match format_code {
            NULL => AmqpValue::Null,
            TRUE => AmqpValue::Bool(true),
            FALSE => AmqpValue::Bool(false),
            BOOLEAN => AmqpValue::Bool(read_bits() != 0),
            UINT_ZERO | ULONG_ZERO | UBYTE | SMALL_UINT | SMALL_ULONG | USHORT | UINT | ULONG
            | LONG | TIMESTAMP => AmqpValue::Integer(read_bits() as i64),
            BYTE | SMALL_INT | SMALL_LONG => AmqpValue::Integer((read_bits() as i8).into()),
            SHORT => AmqpValue::Integer((read_bits() as i16).into()),
            INT => AmqpValue::Integer((read_bits() as i32).into()),
            FLOAT => AmqpValue::Float(f32::from_bits(read_bits() as u32).into()),
            DOUBLE => AmqpValue::Float(f64::from_bits(read_bits())),
            UUID => AmqpValue::Uuid(read_big_endian(data)),
            BINARY8 | BINARY32 => AmqpValue::Binary(data),
            STRING8 | STRING32 | SYMBOL8 | SYMBOL32 => AmqpValue::Text(data),
            EMPTY_LIST => AmqpValue::Compound(ValueIter::default()),
            // The data starts with the element count, which is as wide as the size prefix.
            LIST8 | LIST32 | MAP8 | MAP32 => {
                AmqpValue::Compound(ValueIter(data.get(size_width..)?))
            }
            _ => AmqpValue::Other(&input[..input.len() - remaining.len()]),
        })
    }
}

impl<'a> Iterator for ValueIter<'a> {
    type Item = AmqpValue<'a>;

    fn next(&mut self) -> Option<AmqpValue<'a>> {
        let mut cursor = *self;
        // A value can have several descriptors. Only the outermost one is decoded here.
        let mut outermost = None;
        while let Some(remaining) = cursor.0.strip_prefix(&[DESCRIBED]) {
            cursor.0 = remaining;
            let number = cursor.decode_primitive()?.as_integer();
            let descriptor = number.map_or(NON_NUMERIC_DESCRIPTOR, |number| number as u64);
            outermost.get_or_insert((descriptor, cursor.0));
        }
        let value = cursor.decode_primitive()?;
        *self = cursor;

        let Some((descriptor, after_descriptor)) = outermost else { return Some(value) };
        let encoding = &after_descriptor[..after_descriptor.len() - cursor.0.len()];
        Some(AmqpValue::Described(descriptor, ValueIter(encoding)))
    }
}

impl<'a> AmqpValue<'a> {
    pub(crate) fn as_integer(self) -> Option<i64> {
        if let Self::Integer(number) = self { Some(number) } else { None }
    }

    pub(crate) fn as_uint(self) -> Option<u32> {
        self.as_integer()?.try_into().ok()
    }

    /// Returns a string or a symbol, if it is valid UTF-8.
    pub(crate) fn as_str(self) -> Option<&'a str> {
        if let Self::Text(text) = self { str::from_utf8(text).ok() } else { None }
    }

    pub(crate) fn descriptor(self) -> Option<u64> {
        if let Self::Described(descriptor, _) = self { Some(descriptor) } else { None }
    }

    /// Removes the outermost descriptor, if there is one.
    pub(crate) fn strip_descriptor(self) -> Self {
        match self {
            Self::Described(_, mut inner) => inner.next().unwrap_or_default(),
            _ => self,
        }
    }

    /// Returns the elements of a list or a map. A value of any other type has no elements.
    pub(crate) fn elements(self) -> ValueIter<'a> {
        match self.strip_descriptor() {
            Self::Compound(elements) => elements,
            _ => ValueIter::default(),
        }
    }

    /// Returns the first `N` fields of a list. Missing fields are null.
    pub(crate) fn fields<const N: usize>(self) -> [Self; N] {
        let mut elements = self.elements();
        std::array::from_fn(|_| elements.next().unwrap_or_default())
    }

    /// Returns the key-value pairs of a map.
    pub(crate) fn entries(self) -> impl Iterator<Item = (Self, Self)> {
        let mut elements = self.elements();
        std::iter::from_fn(move || elements.next().zip(elements.next()))
    }

    /// Returns the value of the first map entry whose key is the string or symbol `key`.
    pub(crate) fn find_entry(self, key: &str) -> Option<Self> {
        let (_, value) = self.entries().find(|(entry_key, _)| entry_key.as_str() == Some(key))?;
        Some(value)
    }
}
