//! The consuming side of the transport contract.

use async_trait::async_trait;

use crate::{Destination, Error, Message, Result};

/// A stream of deliveries. When it is closed or dropped, its unacknowledged deliveries return to
/// the queue.
///
/// A subscription that wraps another must forward every method, including those with a default.
#[async_trait]
pub trait Subscription: Send {
    /// Waits for 1 to `max` deliveries, in the queue's order and with increasing tags. Only a
    /// browse returns an empty batch, at its end. This method is cancel safe.
    async fn receive(&mut self, max: usize) -> Result<Vec<Delivery>>;

    /// Removes messages from the queue. Lina never acknowledges a tag twice.
    async fn ack(&mut self, acks: &[Ack]) -> Result<()>;

    /// Signals that `receive` will not be called again. Later acks then need not grant credit for
    /// messages that would only return to the queue.
    async fn stop_receiving(&mut self) -> Result<()> {
        Ok(())
    }

    /// Prevents the broker from redelivering `unacked`. Lina calls it about once a second.
    async fn renew_leases(&mut self, _unacked: &[Tag]) -> Result<()> {
        Ok(())
    }

    /// Returns the tags of the deliveries that have returned to the queue since the last call,
    /// while the subscription remained open. Lina drops those that no handler has started.
    fn take_revoked(&mut self) -> Vec<Tag> {
        Vec::new()
    }

    /// Returns true if messages are pending that `receive` cannot return yet. The consumer then
    /// does not count as idle.
    fn is_fetching(&self) -> bool {
        false
    }

    /// Performs one step of any long work that must precede [`close`](Self::close) on a browse.
    /// Returns true if more steps remain. Each call has its own timeout.
    async fn prepare_close(&mut self) -> Result<bool> {
        Ok(false)
    }

    /// Closes the subscription after the broker has processed every ack.
    async fn close(self: Box<Self>) -> Result<()>;

    /// For [`Source::Replies`], returns the address of this subscription.
    fn reply_address(&self) -> Option<&str> {
        None
    }

    /// Returns true if this browse excludes messages that were sent after it was opened.
    /// Otherwise Lina ends the browse at the queue's message count.
    fn is_snapshot(&self) -> bool {
        false
    }
}

/// Identifies a delivery within its subscription.
pub type Tag = u64;

/// A message from a subscription. Dropping a delivery does not acknowledge it.
#[derive(Clone, Debug)]
pub struct Delivery {
    /// The tag that acknowledges this delivery.
    pub tag: Tag,
    /// The message, or the part of it that could be decoded.
    pub message: Message,
    /// The reason why no handler can process the message, if any. Lina then dead-letters the
    /// message. With the kind [`DeliveryLimit`](crate::ErrorKind::DeliveryLimit) it does so on
    /// arrival, even if the consumer is paused or blocks keys on failure.
    pub defect: Option<Error>,
}

/// An acknowledgement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ack {
    /// Acknowledges one delivery.
    One(Tag),
    /// Acknowledges this delivery and every earlier unacknowledged one.
    Through(Tag),
}

/// What a subscription reads, and in which mode.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// A queue, in competition with other subscriptions.
    Shared(Destination),
    /// A queue that only one exclusive subscription reads at a time. The other exclusive
    /// subscriptions receive nothing until that one is closed.
    Exclusive(Destination),
    /// A temporary queue that is deleted when the subscription is closed.
    Replies,
    /// The messages that are currently in a queue. At most `prefetch` messages are read. Only the
    /// latest batch is acknowledged, with [`Ack::One`].
    ///
    /// The adapter must reject a browse that could exhaust a message's delivery limit. Two open
    /// browses must never yield the same message. An adapter that does not reserve the messages
    /// that it yields fails the second browse with [`Locked`](crate::ErrorKind::Locked).
    Browse(Destination),
    /// A browse that acknowledges nothing and does not change the queue's order.
    Peek(Destination),
}

impl Source {
    /// Returns the queue that is read, or `None` for [`Source::Replies`].
    pub fn queue(&self) -> Option<&Destination> {
        match self {
            Self::Shared(queue)
            | Self::Exclusive(queue)
            | Self::Browse(queue)
            | Self::Peek(queue) => Some(queue),
            Self::Replies => None,
        }
    }
}
