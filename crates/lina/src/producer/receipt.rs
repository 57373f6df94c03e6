//! The handle for waiting on one enqueued message.

use lina_core::{Error, ErrorKind, Id, Result};

use super::SendPath;

/// A message that has its position in the send order. Dropping the receipt does not cancel it.
pub struct Receipt {
    pub(super) id: Id,
    pub(super) key_hash: Option<u64>,
    pub(super) seq: u64,
    pub(super) path: SendPath,
}

impl Receipt {
    /// The message's id.
    pub fn id(&self) -> &Id {
        &self.id
    }

    /// Waits until the message is as durable as after [`Producer::send`](crate::Producer::send).
    /// With a spool, every earlier message is then durable too.
    #[inline]
    pub async fn durable(&self) -> Result<()> {
        self.path.wait_durable(self.seq).await
    }

    /// Waits, without a timeout, until the broker has confirmed the message. It fails if the
    /// message was parked, damaged or dropped, or if Lina is shut down first.
    pub async fn forwarded(&self) -> Result<()> {
        self.path.status().wait_settled(self.seq + 1).await?;
        let sender = match &self.path {
            SendPath::Spool(sender) => sender,
            SendPath::Buffer(sender) => return sender.report_outcome(self.seq),
        };

        if self.seq < sender.slot().dropped_end() {
            return Err(Error::new(
                ErrorKind::Full,
                "the message may have been dropped because the spool reached max_spool",
            ));
        }
        // A keyed message is also settled when it moves to an overflow spool.
        if self.key_hash.is_some() && sender.status.uses_overflow() {
            sender.wait_overflow_drained(self.key_hash).await?;
            sender.status.get_overflow_outcome(&self.id)?;
        }
        sender.status.get_outcome(self.seq)
    }
}

impl std::fmt::Debug for Receipt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Receipt").field("id", &self.id).finish_non_exhaustive()
    }
}
