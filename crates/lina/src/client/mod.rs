//! The [`Lina`] facade. Its methods delegate to the features.

mod admin;

use std::fmt;
use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use lina_core::Result;
use lina_core::transport::{Order, QueueInfo};

use crate::actions::{self, Caller, Worker};
use crate::admin::queues::inspect_queue;
use crate::builder::Builder;
use crate::config::QueueSettings;
use crate::consumer::Consumer;
use crate::context::OwnedContext;
use crate::forwarding::Backlog;
#[cfg(feature = "once")]
use crate::once::{Database, Outbox, Store};
use crate::producer::{Producer, SendPath, SendPathTable};
use crate::runtime::deadline_after;

/// A client for one data directory and one broker or set of rings. Clones share all state.
///
/// Dropping the last clone and its producers closes the spools. The next run forwards the messages
/// that are still in them. To forward those messages before exiting, call [`Lina::shutdown`].
#[derive(Clone)]
pub struct Lina(pub(crate) OwnedContext);

impl Lina {
    /// Returns a builder with the default settings.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Returns the name that binds spooled messages to their broker. It is the broker name if one
    /// is set, and otherwise the broker's first address without credentials.
    pub fn target(&self) -> &str {
        &self.0.topology.target
    }

    /// Returns the data directory. A client that uses neither spools nor the embedded queue may
    /// have none.
    pub fn data_directory(&self) -> Option<&Path> {
        self.0.data_directory.as_deref()
    }

    /// Opens the spool for `queue`, and starts forwarding from it. It does not wait for the broker.
    ///
    /// `queue` can also be `topic:NAME` or `exchange:NAME/KEY`. All producers of this client for
    /// the same `queue` append to one ordered sequence.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let lina = Lina::builder().broker("memory:").open().await?;
    /// let orders = lina.producer("orders").await?;
    /// orders.send(Message::new("Emma")).await?;
    /// # Ok(()) }
    /// ```
    pub async fn producer(&self, queue: &str) -> Result<Producer> {
        Producer::open(&self.0, queue).await
    }

    /// Closes the spool and connections of each queue that has no [`Producer`] and no waiting
    /// messages. It blocks on disk I/O.
    ///
    /// A program that sends to an unbounded number of queues should call this periodically.
    pub fn close_unused_producers(&self) {
        SendPathTable::for_client(&self.0).close_unused();
    }

    /// Returns a consumer for `queue`, which can also be `topic:NAME/SUBSCRIPTION`. The consumer
    /// receives no messages until it is run.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let lina = Lina::builder().broker("memory:").open().await?;
    /// # lina.producer("orders").await?.send(Message::new("Emma")).await?;
    /// lina.consumer("orders")
    ///     .limit(1)
    ///     .run(async |message| {
    ///         println!("shipping {}", message.text()?);
    ///         Ok(())
    ///     })
    ///     .await?;
    /// # Ok(()) }
    /// ```
    pub fn consumer(&self, queue: &str) -> Consumer {
        Consumer::new(self.0.clone(), queue)
    }

    /// Returns a caller, which sends actions to the workers on `queue` and waits for their replies.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let lina = Lina::builder().broker("memory:").open().await?;
    /// # #[derive(serde::Serialize, serde::Deserialize)] struct Halve(u32);
    /// # impl lina::Action for Halve { const NAME: &str = "halve"; type Output = u32; type Error = String; }
    /// # tokio::spawn(lina.worker("sums").on(async |Halve(number)| Ok(number / 2)).run());
    /// let outcomes = lina.caller("sums").send_all([Halve(8), Halve(2)], Duration::from_secs(30)).await?;
    /// let halves: Vec<_> = outcomes.into_iter().map(|outcome| outcome.result.ok()).collect();
    /// assert_eq!(halves, [Some(4), Some(1)]);
    /// # Ok(()) }
    /// ```
    pub fn caller(&self, queue: &str) -> Caller {
        actions::create_caller(&self.0, queue)
    }

    /// Returns a worker for the actions on `queue`. The worker receives no actions until it is run.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # async fn example(lina: lina::Lina) -> lina::Result<()> {
    /// # #[derive(serde::Serialize, serde::Deserialize)] struct Halve(u32);
    /// # impl lina::Action for Halve { const NAME: &str = "halve"; type Output = u32; type Error = String; }
    /// lina.worker("sums").on(async |Halve(number)| Ok(number / 2)).run().await?;
    /// # Ok(()) }
    /// ```
    pub fn worker(&self, queue: &str) -> Worker {
        actions::create_worker(&self.0, queue)
    }

    /// Prepares the outbox in the database of `store`, and starts a relay that runs until this
    /// client closes. If several processes share the outbox, only one relay is active at a time.
    #[cfg(feature = "once")]
    pub async fn outbox<DB: Database>(&self, store: impl Into<Store<DB>>) -> Result<Outbox<DB>> {
        crate::once::open_outbox(&self.0, store).await
    }

    /// Returns the settings for `queue` from the config file. They are those of the
    /// `[queues."PATTERN"]` table with the most specific matching pattern, or the defaults if no
    /// pattern matches.
    pub fn queue_settings(&self, queue: &str) -> QueueSettings {
        self.0.queue_configs.get_settings(queue)
    }

    /// Creates a queue, topic or subscription now, instead of on first use. A queue or subscription
    /// also gets its dead-letter queue. A subscription receives the messages that are sent after it
    /// is created.
    ///
    /// If `order` is set, it fails if the queue already exists with a different delivery order.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let lina = Lina::builder().broker("memory:").open().await?;
    /// lina.declare("jobs", Some(lina::Order::Priority)).await?;
    /// lina.declare("topic:prices/audit", None).await?;
    /// # Ok(()) }
    /// ```
    pub async fn declare(&self, queue: &str, order: Option<Order>) -> Result<()> {
        self.0.declare_queue(queue, order).await
    }

    /// Returns the broker's counts for `queue`, or `None` if the queue does not exist. On a ring,
    /// the counts are summed over the nodes, and are lower bounds if a node does not respond.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let lina = Lina::builder().broker("memory:").open().await?;
    /// # lina.producer("orders").await?.send(Message::new("Emma")).await?;
    /// assert_eq!(lina.inspect("orders").await?.map(|queue| queue.ready), Some(1));
    /// assert!(lina.inspect("missing").await?.is_none());
    /// # Ok(()) }
    /// ```
    pub async fn inspect(&self, queue: &str) -> Result<Option<QueueInfo>> {
        inspect_queue(&self.0, self.0.topology.parse_destination(queue)?).await
    }

    /// Returns the broker's counts for the dead-letter queue of `queue`, or `None` if that queue
    /// does not exist yet.
    pub async fn inspect_dead_letters(&self, queue: &str) -> Result<Option<QueueInfo>> {
        inspect_queue(&self.0, self.0.topology.parse_source(queue)?.dead_letter_queue()).await
    }

    /// Shuts the client down gracefully, and returns the backlog of each queue that still has
    /// waiting messages.
    ///
    /// Within `timeout`, it waits for running handlers and forwards waiting messages. Then it
    /// closes the spools. An unresponsive etcd or outbox database adds up to 3 s each.
    ///
    /// The next run forwards the remaining messages from the spool or the outbox. With
    /// [`Durability::Broker`](crate::Durability::Broker), they are not sent.
    ///
    /// The result also has a backlog with a `last_error` for a queue that discarded a message
    /// without reporting it, and for an outbox whose rows cannot be counted.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let lina = Lina::builder().broker("memory:").open().await?;
    /// # lina.producer("orders").await?.send(Message::new("Emma")).await?;
    /// for backlog in lina.shutdown(Duration::from_secs(10)).await {
    ///     eprintln!("{} messages for {} are still waiting", backlog.waiting, backlog.queue);
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn shutdown(&self, timeout: Duration) -> Vec<Backlog> {
        let context = &self.0;
        let deadline = deadline_after(timeout);

        // Consumers stop first, because their handlers may still send.
        context.consumer_stop_token.cancel();
        context.consumer_tasks.close();
        context.runtime.timeout_at(deadline, context.consumer_tasks.wait()).await;

        #[cfg(feature = "once")]
        let outbox_backlogs = crate::once::DatabaseRegistry::for_client(context)
            .close(context.runtime, deadline)
            .await;
        #[cfg(not(feature = "once"))]
        let outbox_backlogs = Vec::new();

        let routes = SendPathTable::for_client(context);
        context
            .runtime
            .timeout_at(deadline, join_all(routes.list_paths().iter().map(SendPath::wait_flushed)))
            .await;

        context.stop_token.cancel();
        let close_routes = context.runtime.run_blocking(move || Ok(routes.close_all()));
        let spool_backlogs = close_routes.await.unwrap_or_default();

        #[cfg(feature = "etcd")]
        if let Some(discovery) = context.find_service::<crate::discovery::Discovery>() {
            discovery.wait_for_deregistration(context).await;
        }
        [spool_backlogs, outbox_backlogs].concat()
    }
}

impl Consumer {
    /// Moves this consumer's messages to `queue` on the broker of `to`, until the consumer stops.
    /// Ids, keys, headers and order are preserved. Returns the number of messages that the
    /// destination has confirmed.
    ///
    /// A message is acknowledged at the source only after the destination confirms it. No spool is
    /// used, and a crash can duplicate messages but not lose them. A message that the destination
    /// rejects permanently becomes a dead letter at the source.
    ///
    /// Only one bridge reads a queue at a time, and others wait on standby. It fails if `to` is
    /// shut down.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let lina = Lina::builder().broker("memory:").open().await?;
    /// # lina.producer("orders").await?.send(Message::new("Emma")).await?;
    /// let other = Lina::builder().broker("memory:").open().await?;
    /// let consumer = lina.consumer("orders").until_idle(Duration::from_millis(200));
    /// assert_eq!(consumer.bridge(&other, "orders").await?, 1);
    /// # Ok(()) }
    /// ```
    pub async fn bridge(self, to: &Lina, queue: &str) -> Result<u64> {
        crate::bridge::run_bridge(self, &to.0, queue).await
    }
}

impl fmt::Debug for Lina {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Lina")
            .field("target", &self.target())
            .field("data_directory", &self.data_directory())
            .finish_non_exhaustive()
    }
}
