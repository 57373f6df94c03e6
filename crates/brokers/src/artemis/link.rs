//! The kinds of AMQP link that the adapter uses, and their `attach` frames.

use lina_core::Destination;

use super::names::format_terminus_address;
use crate::amqp10::encoder::Encoder;
use crate::amqp10::frames::{self, code};
use crate::common::generate_unique_name;

/// The terminus durability `unsettled-state`.
const DURABILITY_UNSETTLED_STATE: u32 = 2;
const SENDER_SETTLE_MODE_UNSETTLED: u8 = 0;
const RECEIVER_SETTLE_MODE_FIRST: u8 = 0;

/// The client's handle of a link, which is also the link's index in its connection.
pub(super) type LinkHandle = usize;

#[derive(Clone, Copy)]
pub(super) enum LinkKind<'a> {
    /// Sends to one destination.
    Sender(&'a Destination),
    /// Sends each message to the address in its `to` property.
    AnonymousSender,
    /// Declares and commits transactions.
    Coordinator,
    /// Receives messages, which the broker removes when they are accepted.
    Consumer(&'a Destination),
    /// Receives copies. The messages stay in the queue.
    Browser(&'a Destination),
    /// Receives from a new queue that exists until the link is detached.
    TemporaryQueue,
    /// Attaches to the queue with this name, without creating it. Closing the link deletes the
    /// queue.
    ExistingDurable(&'a str),
    /// Creates a shared durable subscription. Closing its last link deletes it.
    NewDurable { address: &'a str, queue: &'a str },
}

impl LinkKind<'_> {
    pub(super) fn is_receiver(self) -> bool {
        !matches!(self, Self::Sender(_) | Self::AnonymousSender | Self::Coordinator)
    }

    pub(super) fn encode_attach(self, handle: LinkHandle) -> Vec<u8> {
        let link_name = match self {
            Self::ExistingDurable(queue) | Self::NewDurable { queue, .. } => queue.to_owned(),
            _ => generate_unique_name(),
        };
        let initial_delivery_count = if self.is_receiver() { None } else { Some(0) };

        frames::encode(code::ATTACH, |attach| {
            attach.string(link_name).uint(handle as u32).bool(self.is_receiver());
            attach.ubyte(SENDER_SETTLE_MODE_UNSETTLED).ubyte(RECEIVER_SETTLE_MODE_FIRST);
            self.encode_source(attach);
            self.encode_target(attach);
            attach.nulls(2).optional(initial_delivery_count, Encoder::uint);
        })
    }

    fn encode_source(self, attach: &mut Encoder<'_>) {
        match self {
            Self::Consumer(destination) => attach.list(code::SOURCE, |source| {
                source.string(format_terminus_address(destination)).nulls(9);
                source.symbol_array(&[get_capability(destination)]);
            }),
            Self::Browser(destination) => attach.list(code::SOURCE, |source| {
                let distribution_mode = "copy";
                source.string(format_terminus_address(destination)).nulls(5);
                source.symbol(distribution_mode).nulls(3);
                source.symbol_array(&[get_capability(destination)]);
            }),
            Self::TemporaryQueue => attach.list(code::SOURCE, |source| {
                let expiry_policy = "link-detach";
                let is_dynamic = true;
                source.nulls(2).symbol(expiry_policy).nulls(1).bool(is_dynamic);
            }),
            Self::NewDurable { address, .. } => attach.list(code::SOURCE, |source| {
                let expiry_policy = "never";
                source.string(address).uint(DURABILITY_UNSETTLED_STATE).symbol(expiry_policy);
                source.nulls(7).symbol_array(&["topic", "shared"]);
            }),
            // With a null source, the broker looks up the queue by the link name.
            Self::ExistingDurable(_) => attach.nulls(1),
            Self::Sender(_) | Self::AnonymousSender | Self::Coordinator => {
                attach.list(code::SOURCE, |_| ())
            }
        };
    }

    fn encode_target(self, attach: &mut Encoder<'_>) {
        match self {
            Self::Sender(destination) => attach.list(code::TARGET, |target| {
                target.string(format_terminus_address(destination)).nulls(5);
                target.symbol_array(&[get_capability(destination)]);
            }),
            Self::AnonymousSender => attach.list(code::TARGET, |target| {
                target.nulls(6).symbol_array(&["queue"]);
            }),
            Self::Coordinator => attach.list(code::COORDINATOR, |coordinator| {
                coordinator.symbol_array(&["amqp:local-transactions"]);
            }),
            _ => attach.list(code::TARGET, |_| ()),
        };
    }
}

/// Returns the terminus capability for `destination`. Without a capability, Artemis creates a
/// missing address as a topic, which discards messages while it has no subscription.
fn get_capability(destination: &Destination) -> &'static str {
    if destination.topic_parts().is_some() { "topic" } else { "queue" }
}
