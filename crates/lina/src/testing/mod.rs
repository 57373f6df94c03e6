//! Tools for testing handlers without a broker or a data directory.
//!
//! ```
//! use lina::testing::Harness;
//! use lina::{Failure, Message};
//!
//! # #[tokio::main] async fn main() -> lina::Result<()> {
//! let test = Harness::new().await?;
//! test.send("orders", Message::new("Middlemarch")).await?;
//! test.send("orders", Message::new("")).await?;
//!
//! let invoices = test.lina().producer("invoices").await?;
//! test.consumer("orders")
//!     .run(async move |order| {
//!         if order.body().is_empty() {
//!             return Err(Failure::permanent("no title"));
//!         }
//!         invoices.send(Message::new(order.body().clone())).await?;
//!         Ok(())
//!     })
//!     .await?;
//!
//! assert_eq!(test.sent("invoices")[0].text()?, "Middlemarch");
//! assert_eq!(test.dead_letters("orders")[0].reason, "no title");
//! # Ok(()) }
//! ```

mod faulty;

use std::time::Duration;

pub use faulty::Faulty;

use crate::admin::DeadLetter;
use crate::transport::{Destination, Embedded};
use crate::{Consumer, Durability, Failure, Id, Lina, Message, Middleware, Next, Result};

/// A real [`Lina`] client on an in-memory broker, which records every published message.
#[derive(Debug)]
pub struct Harness {
    lina: Lina,
    broker: Faulty,
}

impl Harness {
    /// Creates a harness with its own empty queues. Harnesses that use the same database have
    /// separate inboxes and outboxes.
    pub async fn new() -> Result<Self> {
        let broker = Faulty::new(Embedded::in_memory());
        broker.start_recording();

        // Outbox rows and the relay's lease belong to a target, so a unique target isolates them.
        let target = format!("test-{:016x}", rand::random::<u64>());
        let lina = Lina::builder()
            .transport(&target, broker.clone())
            .durability(Durability::Broker)
            .open()
            .await?;
        #[cfg(feature = "once")]
        crate::once::DatabaseRegistry::for_client(&lina.0).inbox_namespace.get_or_init(|| target);
        Ok(Self { lina, broker })
    }

    /// Returns the client to pass to the code under test.
    pub fn lina(&self) -> &Lina {
        &self.lina
    }

    /// Returns the broker, for injecting duplicates and outages.
    pub fn broker(&self) -> &Faulty {
        &self.broker
    }

    /// Sends `message` to `queue`.
    pub async fn send(&self, queue: &str, message: Message) -> Result<Id> {
        self.lina.producer(queue).await?.send(message).await
    }

    /// Returns a consumer of `queue` that retries without a delay and stops when `queue` is empty.
    pub fn consumer(&self, queue: &str) -> Consumer {
        self.lina
            .consumer(queue)
            .backoff(Duration::ZERO, Duration::ZERO)
            .until_idle(Duration::from_millis(100))
    }

    /// Returns all messages that were sent to `queue`, in order, including consumed ones.
    pub fn sent(&self, queue: &str) -> Vec<Message> {
        self.broker.list_published(queue)
    }

    /// Returns all messages that were dead-lettered from `queue`, in order.
    pub fn dead_letters(&self, queue: &str) -> Vec<DeadLetter> {
        let Ok(queue) = queue.parse::<Destination>() else { return Vec::new() };
        self.sent(queue.dead_letter_queue().name()).into_iter().map(DeadLetter::from_copy).collect()
    }
}

/// Returns middleware that fails the first `attempt_count` attempts of each message, after the
/// handler has run. Use it to test that a handler is idempotent.
pub fn fail_first(attempt_count: u32) -> impl Middleware {
    async move |message: Message, next: Next| {
        let should_fail = message.attempt() <= attempt_count;
        next.run(message).await?;
        if should_fail { Err(Failure::retry("injected failure")) } else { Ok(()) }
    }
}
