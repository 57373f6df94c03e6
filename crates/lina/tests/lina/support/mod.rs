//! Fixtures and helpers that the tests share.

mod event_log;
mod fixture;
mod messages;
mod queues;
mod ring_fixture;
mod wait;

pub use event_log::*;
pub use fixture::*;
pub use messages::*;
pub use queues::*;
pub use ring_fixture::*;
pub use wait::*;
