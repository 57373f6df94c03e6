//! The types that all of Lina's crates share.
//!
//! They are the [`Message`] and its binary [`codec`], the [`Error`], and the [`transport`] traits
//! that a broker adapter implements.

pub mod codec;
mod destination;
mod error;
mod id;
mod message;
mod timestamp;
pub mod transport;
mod value;

pub use destination::Destination;
pub use error::{Error, ErrorKind, Result};
pub use id::Id;
pub use message::Message;
pub use timestamp::to_unix_millis;
pub use value::Value;
