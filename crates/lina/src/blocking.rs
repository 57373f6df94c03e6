//! A synchronous API for sending from a program that has no async runtime.
//!
//! ```
//! # let directory = tempfile::tempdir().unwrap();
//! let lina = lina::blocking::Lina::open(lina::Lina::builder().data(&directory))?;
//! lina.producer("readings")?.send(lina::Message::new("21.5"))?;
//! assert!(lina.shutdown(std::time::Duration::from_secs(10)).is_empty());
//! # Ok::<(), lina::Error>(())
//! ```
//!
//! Each method behaves like the async method of the same name, but blocks the calling thread.

use std::time::Duration;

use crate::{Backlog, Builder, Id, Message, Result};

/// Blocks the calling thread until `future` completes.
///
/// Tokio's cooperative budget is disabled. Inside a Tokio task, a blocking call never returns to
/// the scheduler that resets the budget, so `future` would yield forever.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    futures_executor::block_on(tokio::task::unconstrained(future))
}

/// A blocking [`crate::Lina`].
#[derive(Clone, Debug)]
pub struct Lina(crate::Lina);

impl Lina {
    /// See [`Builder::open`].
    pub fn open(builder: Builder) -> Result<Self> {
        block_on(builder.open()).map(Self)
    }

    /// See [`crate::Lina::producer`].
    pub fn producer(&self, queue: &str) -> Result<Producer> {
        block_on(self.0.producer(queue)).map(Producer)
    }

    /// See [`crate::Lina::shutdown`].
    pub fn shutdown(&self, timeout: Duration) -> Vec<Backlog> {
        block_on(self.0.shutdown(timeout))
    }
}

/// A blocking [`crate::Producer`].
#[derive(Clone, Debug)]
pub struct Producer(crate::Producer);

impl From<crate::Producer> for Producer {
    fn from(producer: crate::Producer) -> Self {
        Self(producer)
    }
}

impl Producer {
    /// See [`crate::Producer::send`].
    pub fn send(&self, message: Message) -> Result<Id> {
        block_on(self.0.send(message))
    }

    /// See [`crate::Producer::try_send`].
    pub fn try_send(&self, message: Message) -> Result<Id> {
        block_on(self.0.try_send(message))
    }

    /// See [`crate::Producer::enqueue`].
    pub fn enqueue(&self, message: Message) -> Result<Receipt> {
        block_on(self.0.enqueue(message)).map(Receipt)
    }

    /// See [`crate::Producer::try_enqueue`].
    pub fn try_enqueue(&self, message: Message) -> Result<Receipt> {
        block_on(self.0.try_enqueue(message)).map(Receipt)
    }

    /// See [`crate::Producer::send_batch`].
    pub fn send_batch(&self, messages: impl IntoIterator<Item = Message>) -> Result<Vec<Id>> {
        block_on(self.0.send_batch(messages))
    }

    /// See [`crate::Producer::flush`].
    pub fn flush(&self, timeout: Duration) -> Result<()> {
        block_on(self.0.flush(timeout))
    }

    /// See [`crate::Producer::backlog`].
    pub fn backlog(&self) -> Backlog {
        self.0.backlog()
    }
}

/// A blocking [`crate::Receipt`].
#[derive(Debug)]
pub struct Receipt(crate::Receipt);

impl Receipt {
    /// Returns the id of the message.
    pub fn id(&self) -> &Id {
        self.0.id()
    }

    /// See [`crate::Receipt::durable`].
    pub fn durable(&self) -> Result<()> {
        block_on(self.0.durable())
    }

    /// See [`crate::Receipt::forwarded`].
    pub fn forwarded(&self) -> Result<()> {
        block_on(self.0.forwarded())
    }
}
