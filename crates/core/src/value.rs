//! The typed value of a message header.

use bytes::Bytes;
use bytestring::ByteString;

/// The value of a header. The receiver gets the same variant that the sender set.
///
/// This enum is deliberately exhaustive. Adapters must encode every variant, and a wildcard arm
/// would silently drop the headers of a new one.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// UTF-8 text.
    Text(ByteString),
    /// A signed integer.
    Integer(i64),
    /// A floating-point number.
    Float(f64),
    /// A boolean.
    Bool(bool),
    /// Arbitrary bytes.
    Bytes(Bytes),
}

impl Value {
    /// Returns the text if this is a [`Value::Text`].
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    /// Returns the number if this is a [`Value::Integer`].
    pub fn as_i64(&self) -> Option<i64> {
        match self {
            Self::Integer(number) => Some(*number),
            _ => None,
        }
    }
}

macro_rules! impl_from {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

impl_from!(&str => Text, String => Text, ByteString => Text, bool => Bool, f64 => Float);
impl_from!(i64 => Integer, i32 => Integer, u32 => Integer, Bytes => Bytes, Vec<u8> => Bytes);

impl From<&String> for Value {
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}
