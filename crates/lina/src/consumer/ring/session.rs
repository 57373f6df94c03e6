//! The state and the channels between a merged subscription and its node readers.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use lina_core::Result;
use lina_core::transport::{Ack, Delivery, Tag};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;

/// The output of all readers, which the merged subscription takes.
#[derive(Default)]
pub(super) struct SharedBuffer {
    /// Holds at most one batch of each session.
    pub(super) batches: Mutex<VecDeque<SessionBatch>>,
    /// Set whenever a session ends.
    pub(super) has_closed_session: AtomicBool,
    pub(super) revocations: Mutex<Vec<Revocation>>,
    /// Notified when a batch is added or a reader's status changes.
    pub(super) changed: Notify,
    /// Once this is cancelled, each reader sends its pending acks and ends.
    pub(super) close_token: CancellationToken,
}

/// Deliveries with their node's tags.
pub(super) struct SessionBatch {
    pub(super) session: Arc<Session>,
    pub(super) deliveries: VecDeque<Delivery>,
}

/// Deliveries that a node has requeued while their session is still open.
pub(super) struct Revocation {
    pub(super) session: Arc<Session>,
    pub(super) node_tags: HashSet<Tag>,
}

impl Revocation {
    pub(super) fn contains(&self, session: &Arc<Session>, node_tag: Tag) -> bool {
        Arc::ptr_eq(session, &self.session) && self.node_tags.contains(&node_tag)
    }
}

/// The status of one reader.
#[derive(Default)]
pub(super) struct ReaderStatus {
    /// The result of its latest subscription. `None` until its first attempt has ended.
    pub(super) last_result: Mutex<Option<Result<()>>>,
    /// The latest value of its subscription's `is_fetching`.
    pub(super) is_fetching: AtomicBool,
}

/// A request from the merged subscription to a reader.
pub(super) enum Command {
    /// Receive one more batch, of at most this size.
    Receive(usize),
    Ack(Vec<Ack>),
}

/// Identifies one subscription to one node, and sends commands to its reader.
pub(super) struct Session(mpsc::UnboundedSender<Command>);

impl Session {
    pub(super) fn open(buffer: Arc<SharedBuffer>) -> (Arc<Self>, CommandReceiver) {
        let (sender, channel) = mpsc::unbounded_channel();
        (Arc::new(Self(sender)), CommandReceiver { channel, buffer })
    }

    /// Does nothing if the session is closed.
    pub(super) fn send_command(&self, command: Command) {
        let _ = self.0.send(command);
    }

    pub(super) fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}

/// The reader's end of a session. Dropping it closes the session, which revokes its deliveries.
pub(super) struct CommandReceiver {
    pub(super) channel: mpsc::UnboundedReceiver<Command>,
    buffer: Arc<SharedBuffer>,
}

impl Drop for CommandReceiver {
    fn drop(&mut self) {
        self.channel.close();
        self.buffer.has_closed_session.store(true, Ordering::SeqCst);
    }
}
