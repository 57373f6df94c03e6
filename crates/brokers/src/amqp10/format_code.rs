//! The format codes of AMQP 1.0. A format code is the first byte of an encoded value.
//!
//! The high four bits select the width: 0x4 to 0x9 mean 0, 1, 2, 4, 8 and 16 bytes of data. From
//! 0xA, the data has a size prefix of one byte, or of four bytes if [`WIDE_SIZE_FLAG`] is set.

pub(crate) const WIDE_SIZE_FLAG: u8 = 0x10;

/// Precedes a descriptor, which is followed by the value that it describes.
pub(crate) const DESCRIBED: u8 = 0x00;

pub(crate) const NULL: u8 = 0x40;
pub(crate) const TRUE: u8 = 0x41;
pub(crate) const FALSE: u8 = 0x42;
pub(crate) const UINT_ZERO: u8 = 0x43;
pub(crate) const ULONG_ZERO: u8 = 0x44;
pub(crate) const EMPTY_LIST: u8 = 0x45;

pub(crate) const UBYTE: u8 = 0x50;
pub(crate) const BYTE: u8 = 0x51;
pub(crate) const SMALL_UINT: u8 = 0x52;
pub(crate) const SMALL_ULONG: u8 = 0x53;
pub(crate) const SMALL_INT: u8 = 0x54;
pub(crate) const SMALL_LONG: u8 = 0x55;
pub(crate) const BOOLEAN: u8 = 0x56;

pub(crate) const USHORT: u8 = 0x60;
pub(crate) const SHORT: u8 = 0x61;

pub(crate) const UINT: u8 = 0x70;
pub(crate) const INT: u8 = 0x71;
pub(crate) const FLOAT: u8 = 0x72;
pub(crate) const CHAR: u8 = 0x73;
pub(crate) const DECIMAL32: u8 = 0x74;

pub(crate) const ULONG: u8 = 0x80;
pub(crate) const LONG: u8 = 0x81;
pub(crate) const DOUBLE: u8 = 0x82;
pub(crate) const TIMESTAMP: u8 = 0x83;
pub(crate) const DECIMAL64: u8 = 0x84;

pub(crate) const DECIMAL128: u8 = 0x94;
pub(crate) const UUID: u8 = 0x98;

pub(crate) const BINARY8: u8 = 0xA0;
pub(crate) const STRING8: u8 = 0xA1;
pub(crate) const SYMBOL8: u8 = 0xA3;
pub(crate) const BINARY32: u8 = 0xB0;
pub(crate) const STRING32: u8 = 0xB1;
pub(crate) const SYMBOL32: u8 = 0xB3;

pub(crate) const LIST8: u8 = 0xC0;
pub(crate) const MAP8: u8 = 0xC1;
pub(crate) const LIST32: u8 = 0xD0;
pub(crate) const MAP32: u8 = 0xD1;
pub(crate) const ARRAY8: u8 = 0xE0;
