//! The two paths from a producer to the broker: through a spool, or through a buffer in memory.

use std::sync::Arc;

use lina_core::{Destination, Message, Result};

use super::spool_sender::{CapacityPolicy, SpoolSender};
use crate::context::Context;
use crate::forwarding::{Backlog, BufferedSender, ForwardingStatus};

/// The sender that all producers of one queue share. The queue's durability selects the variant.
#[derive(Clone)]
pub(crate) enum SendPath {
    Spool(Arc<SpoolSender>),
    Buffer(Arc<BufferedSender>),
}

impl SendPath {
    pub(super) async fn open(context: &Context, destination: Destination) -> Result<Self> {
        Ok(match context.get_queue_settings(&destination).to_spool_settings() {
            Some(settings) => Self::Spool(SpoolSender::open(context, settings, destination).await?),
            None => Self::Buffer(BufferedSender::for_producer(context, destination)),
        })
    }

    #[inline]
    pub(super) fn destination(&self) -> &Destination {
        match self {
            Self::Spool(sender) => &sender.destination,
            Self::Buffer(sender) => &sender.destination,
        }
    }

    pub(super) fn status(&self) -> &ForwardingStatus {
        match self {
            Self::Spool(sender) => &sender.status,
            Self::Buffer(sender) => &sender.status,
        }
    }

    /// Appends `message`, and returns its sequence number.
    #[inline]
    pub(super) async fn enqueue(&self, message: Message, policy: CapacityPolicy) -> Result<u64> {
        match self {
            Self::Spool(sender) => sender.enqueue(&message, policy).await,
            Self::Buffer(sender) => sender.append(message, policy.timeout).await,
        }
    }

    #[inline]
    pub(super) async fn wait_durable(&self, seq: u64) -> Result<()> {
        match self {
            Self::Spool(sender) => sender.committer.wait_durable(seq).await,
            Self::Buffer(sender) => sender.wait_confirmed_with_timeout(seq).await,
        }
    }

    /// The sequence number of the next message to be appended.
    fn end_seq(&self) -> u64 {
        match self {
            Self::Spool(sender) => sender.slot().appended_end(),
            Self::Buffer(sender) => sender.end_seq(),
        }
    }

    /// Returns true if every message is settled. It does no I/O.
    pub(super) fn is_drained(&self) -> bool {
        self.status().settled_end() >= self.end_seq()
    }

    /// Returns true if any slot or overflow spool has waiting messages, or cannot be read.
    pub(super) fn has_backlog_on_disk(&self) -> bool {
        matches!(self, Self::Spool(sender) if sender.has_backlog_on_disk())
    }

    pub(super) fn is_deleted(&self) -> bool {
        matches!(self, Self::Spool(sender) if sender.handle.is_deleted())
    }

    pub(super) fn has_stopped(&self) -> bool {
        matches!(self, Self::Spool(sender) if sender.has_stopped())
    }

    /// Waits until every message appended so far is settled and has left the overflow spools.
    pub(crate) async fn wait_flushed(&self) -> Result<()> {
        self.status().wait_settled(self.end_seq()).await?;
        match self {
            Self::Spool(sender) => sender.wait_overflow_drained(None).await,
            Self::Buffer(_) => Ok(()),
        }
    }

    pub(super) fn read_backlog(&self) -> Backlog {
        match self {
            Self::Spool(sender) => sender.read_backlog(),
            Self::Buffer(sender) => {
                let waiting_count = sender.end_seq().saturating_sub(sender.status.settled_end());
                let backlog =
                    sender.status.to_backlog(sender.destination.to_string(), waiting_count);
                Backlog { is_spooled: false, ..backlog }
            }
        }
    }

    /// See [`BufferedSender::report_discarded_messages`]. A spool parks such messages instead.
    pub(super) fn report_discarded_messages(&self) -> Result<()> {
        match self {
            Self::Spool(_) => Ok(()),
            Self::Buffer(sender) => sender.report_discarded_messages(),
        }
    }

    /// Returns the backlog to report at shutdown, if messages are waiting or were discarded with an
    /// unreported error.
    pub(super) fn read_final_backlog(&self) -> Option<Backlog> {
        let mut backlog = self.read_backlog();
        let discard_error = self.report_discarded_messages().err();
        if backlog.waiting == 0 && discard_error.is_none() {
            return None;
        }
        backlog.last_error = backlog.last_error.or(discard_error);
        Some(backlog)
    }

    /// Blocks on disk I/O.
    pub(super) fn close(&self) {
        if let Self::Spool(sender) = self {
            sender.close();
        }
        self.status().close();
    }
}
