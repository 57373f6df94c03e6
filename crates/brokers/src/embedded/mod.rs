//! The embedded queue: one SQLite database that the processes on a machine share.
//!
//! `schema.sql` documents the tables, and `schema.rs` the rules for adding one. A publish is confirmed
//! by a synced commit. Claims and acks are not synced, because losing one only causes a redelivery.

mod browse;
mod browse_lock;
mod claims;
mod connection;
mod database;
mod error;
mod leases;
mod locks;
mod notifier;
mod publisher;
mod queues;
mod schema;
mod subscription;
mod transaction;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use lina_core::transport::{
    Capabilities, Order, Publisher, QueueInfo, Source, Subscription, Transport, async_trait,
};
use lina_core::{Destination, Error, Result};

use crate::{Broker, registry};
use browse::BrowseMode;
use connection::CommitMode;
use database::Database;
use transaction::Transaction;

/// The transport for the embedded queue.
#[derive(Clone)]
pub struct Embedded(Arc<Database>);

pub(crate) fn create_broker(url: &str) -> Result<Broker> {
    if matches!(url, "memory:" | "memory://") {
        let transport = Arc::new(Embedded::in_memory());
        return Ok(Broker { address: "memory:".into(), transport });
    }
    let Some(path) = url.strip_prefix("file:") else {
        return Err(registry::create_unrecognized_url_error(url));
    };

    let directory =
        std::path::absolute(path.strip_prefix("//").unwrap_or(path)).map_err(|error| {
            Error::invalid(format_args!("invalid file: URL: expected a directory: {error}"))
                .with_source(error)
        })?;
    let directory: PathBuf = directory.components().collect();
    let address = format!("file:{}", directory.display());
    Ok(Broker { address, transport: Arc::new(Embedded::in_folder(directory)) })
}

impl fmt::Debug for Embedded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Embedded").field("directory", &self.0.directory()).finish_non_exhaustive()
    }
}

impl Embedded {
    /// Returns a durable queue in `directory`, which must be on a local disk. The directory is
    /// created on first use.
    pub fn in_folder(directory: impl Into<PathBuf>) -> Self {
        Self(Arc::new(Database::new(Some(directory.into()))))
    }

    /// Returns an in-memory queue, which exists until this value and all its clones are dropped.
    pub fn in_memory() -> Self {
        Self(Arc::new(Database::new(None)))
    }

    /// Runs `action` while this process holds no lock of any embedded queue. It blocks until the
    /// running transactions have ended, and new ones wait until `action` returns.
    ///
    /// A process that is stopped inside a transaction blocks the queue for all others. A program
    /// that handles `SIGTSTP` avoids that by stopping itself in `action`. This function is not
    /// async-signal-safe, and `action` must not use an embedded queue.
    ///
    /// ```
    /// # fn raise_sigstop() {}
    /// lina_brokers::embedded::Embedded::run_between_transactions(raise_sigstop);
    /// ```
    pub fn run_between_transactions<T>(action: impl FnOnce() -> T) -> T {
        let _write_guard = locks::TRANSACTION_LOCK.write();
        action()
    }
}

#[async_trait]
impl Transport for Embedded {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            lifo: true,
            topics: true,
            rejects_unroutable: true,
            publishes_to_subscription: true,
            priority: true,
            replies: true,
            exclusive: true,
            browse: true,
            peek: true,
            key_affinity: true,
            gapless: true,
            ..Capabilities::default()
        }
    }

    /// Every name is valid, because names are used only as bound SQL parameters.
    fn validate_name(&self, _destination: &Destination) -> Result<()> {
        Ok(())
    }

    async fn declare(&self, destination: &Destination, order: Option<Order>) -> Result<()> {
        let name = destination.name().to_owned();
        let parent_topic = destination.topic();
        let declare = move |tx: &Transaction<'_>| {
            if let Some(topic) = parent_topic {
                queues::declare(tx, topic.name(), None)?;
            }
            queues::declare(tx, &name, order)
        };
        self.0.write(CommitMode::Synced, declare).await
    }

    async fn inspect(&self, queue: &Destination) -> Result<Option<QueueInfo>> {
        if !self.0.exists() {
            return Ok(None);
        }

        let scope = self.0.choose_cleanup_scope(queue.name());
        self.0
            .write(CommitMode::Unsynced, move |tx| leases::remove_dead_consumers(tx, &scope))
            .await?;

        let queue = queue.clone();
        self.0.read(move |tx| queues::inspect(tx, &queue)).await
    }

    async fn delete_queue(&self, queue: &str) -> Result<()> {
        let name = queue.to_owned();
        self.0.write(CommitMode::Synced, move |tx| queues::delete(tx, &name)).await
    }

    async fn publisher(&self) -> Result<Box<dyn Publisher>> {
        Ok(Box::new(publisher::EmbeddedPublisher { database: self.0.clone() }))
    }

    async fn subscribe(&self, source: &Source, prefetch: usize) -> Result<Box<dyn Subscription>> {
        let database = self.0.clone();
        match source {
            Source::Browse(queue) => browse::open(database, queue, BrowseMode::DeadLetters).await,
            Source::Peek(queue) => browse::open(database, queue, BrowseMode::Peek).await,
            Source::Shared(_) | Source::Exclusive(_) | Source::Replies => {
                subscription::open(database, source, prefetch).await
            }
        }
    }
}
