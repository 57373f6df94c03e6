//! Publishes messages from a spool or a memory buffer to the broker, in order and with retries.
//!
//! A [`Forwarder`] publishes one [`MessageSource`] to one node. A [`ForwardingTask`] does the same
//! for a queue that may be on a ring, with one forwarder per node. Both report to a [`ForwardingStatus`].

mod backlog;
mod buffered_sender;
mod forwarder;
mod in_flight;
mod orphans;
mod publish_window;
mod residual_spool;
mod ring;
mod scoped_sender;
mod slot_handle;
mod source;
mod spool_source;
mod status;

pub use backlog::Backlog;
pub(crate) use buffered_sender::{BufferedSender, RejectionCallback};
use forwarder::Forwarder;
pub(crate) use in_flight::InFlightItems;
pub(crate) use orphans::OrphanForwarder;
pub(crate) use ring::{ForwardingTask, OverflowSpools, StalledNodePolicy};
pub(crate) use scoped_sender::ScopedSender;
pub(crate) use slot_handle::{OpenSlots, SlotHandle};
pub(crate) use source::MessageSource;
pub(crate) use spool_source::{SlotRole, SpoolSource};
pub(crate) use status::ForwardingStatus;

/// The name of forwarding in log lines and in the gauge `lina_stalled`.
const ACTIVITY: &str = "forwarding";
const MAX_BATCH_MESSAGES: usize = 1024;
const MAX_BATCH_BYTES: usize = 1 << 20;
