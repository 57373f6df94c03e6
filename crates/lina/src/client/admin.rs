//! The administrative methods of [`Lina`], which delegate to `admin` and `discovery`.

use std::ops::ControlFlow;
use std::time::Duration;

use lina_core::{Error, Message, Result};

use super::Lina;
#[cfg(feature = "etcd")]
use crate::admin::RingChange;
use crate::admin::{
    DeadLetter, Decision, Drain, NodeInfo, Pruned, RingNode, Rings, SpoolHandle, dead_letters,
    drain, peek, queues, rings, spool,
};

impl Lina {
    /// Lists the spools in the data directory, for all targets. It blocks on disk I/O.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # async fn example(lina: lina::Lina) -> lina::Result<()> {
    /// for spool in lina.spools()? {
    ///     let status = spool.status()?;
    ///     println!("{} for {}: {} waiting", spool.queue(), spool.target(), status.waiting);
    /// }
    /// # Ok(()) }
    /// ```
    pub fn spools(&self) -> Result<Vec<SpoolHandle>> {
        spool::list_spools(&self.0)
    }

    /// Starts forwarding the messages that exited processes have left in this target's spools.
    /// `queue` selects one queue, and `None` selects all.
    ///
    /// `lina flush` calls this. A [`Producer`](crate::Producer) does the same for its own queue.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # async fn example(lina: lina::Lina) -> lina::Result<()> {
    /// let drain = lina.drain(None)?;
    /// while drain.backlogs()?.iter().any(|backlog| backlog.waiting > 0) {
    ///     tokio::time::sleep(Duration::from_millis(100)).await;
    /// }
    /// drain.finish()?;
    /// # Ok(()) }
    /// ```
    #[doc(alias = "flush")]
    pub fn drain(&self, queue: Option<&str>) -> Result<Drain> {
        drain::start_drain(&self.0, queue)
    }

    /// Calls `visit` for the first `limit` messages of `queue`, or until `visit` returns `Break`.
    /// The messages stay in the queue.
    ///
    /// It fails if peeking would count towards the queue's delivery limit.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let lina = Lina::builder().broker("memory:").open().await?;
    /// # lina.producer("orders").await?.send(Message::new("Emma")).await?;
    /// let mut bodies = Vec::new();
    /// lina.peek("orders", 10, |message| {
    ///     bodies.push(message.body().clone());
    ///     std::ops::ControlFlow::Continue(())
    /// })
    /// .await?;
    /// assert_eq!(bodies, ["Emma"]);
    /// # Ok(()) }
    /// ```
    pub async fn peek(
        &self,
        queue: &str,
        limit: u64,
        visit: impl FnMut(&Message) -> ControlFlow<()>,
    ) -> Result<()> {
        peek::peek_messages(&self.0, queue, limit, visit).await
    }

    /// Calls `decide` for each parked message and then each dead letter of `queue`, and applies the
    /// returned [`Decision`].
    ///
    /// A replayed message is removed only after its copy is as durable as after a `send`.
    /// Concurrent calls never replay the same message twice.
    ///
    /// A parked record that this release cannot decode is passed to `decide` with its raw bytes as
    /// the body. It cannot be replayed: it stays parked, and this method fails after processing the
    /// other messages.
    ///
    /// The messages are locked while `decide` runs, so `decide` should not block, for example on a
    /// full pipe.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let lina = Lina::builder().broker("memory:").open().await?;
    /// # lina.producer("orders").await?.send(Message::new("Emma")).await?;
    /// # let consumer = lina.consumer("orders").until_idle(Duration::from_millis(200));
    /// # consumer.run(async |_| Err(lina::Failure::permanent("out of stock"))).await?;
    /// use lina::admin::Decision;
    ///
    /// lina.dead_letters("orders", |letter| {
    ///     if letter.reason == "out of stock" { Decision::Replay } else { Decision::Keep }
    /// })
    /// .await?;
    /// assert_eq!(lina.inspect("orders").await?.map(|queue| queue.ready), Some(1));
    /// # Ok(()) }
    /// ```
    pub async fn dead_letters(
        &self,
        queue: &str,
        decide: impl FnMut(&DeadLetter) -> Decision,
    ) -> Result<()> {
        dead_letters::process_dead_letters(&self.0, queue, decide).await
    }

    /// Returns the current rings. A single broker is reported as a ring with one node.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let lina = Lina::builder().broker("memory:").open().await?;
    /// for node in lina.rings().await?.rings.iter().flat_map(|ring| &ring.nodes) {
    ///     let health = lina.check_node(node, Duration::from_secs(2)).await;
    ///     println!("{:?}: {health:?}", node.addresses);
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn rings(&self) -> Result<Rings> {
        rings::describe_rings(&self.0).await
    }

    /// Checks that `node` accepts a connection and the credentials within `timeout`. `node` comes
    /// from [`rings`](Self::rings).
    pub async fn check_node(&self, node: &RingNode, timeout: Duration) -> Result<()> {
        rings::check_node(&self.0, node, timeout).await
    }

    /// Deletes `queue` and all its messages from each of its nodes. This cannot be undone.
    ///
    /// It is intended for a temporary queue that Lina has created. It does not delete the queue's
    /// spool.
    pub async fn delete_queue(&self, queue: &str) -> Result<()> {
        queues::delete_queue(&self.0, queue).await
    }

    /// Returns the counts of `queue` on each of its nodes. `timeout` applies to each node.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lina::{Lina, Message};
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// # let lina = Lina::builder().broker("memory:").open().await?;
    /// # lina.producer("orders").await?.send(Message::new("Emma")).await?;
    /// for info in lina.inspect_nodes("orders", Duration::from_secs(2)).await? {
    ///     println!("{}: {:?}", info.node, info.queue);
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn inspect_nodes(&self, queue: &str, timeout: Duration) -> Result<Vec<NodeInfo>> {
        queues::inspect_nodes(&self.0, queue, timeout).await
    }

    /// Returns a builder for one change to the rings in etcd.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # async fn example(lina: lina::Lina) -> lina::Result<()> {
    /// lina.change_rings().timeout(Duration::from_secs(120)).rebalance(None).await?;
    /// lina.change_rings().remove("amqp://mq-2").await?;
    /// # Ok(()) }
    /// ```
    #[cfg(feature = "etcd")]
    pub fn change_rings(&self) -> RingChange {
        crate::discovery::create_ring_change(&self.0)
    }

    /// Adds a node to `ring` in etcd, and announces it as healthy while it accepts connections.
    /// `urls` lists the primary and then its backups. They are stored without credentials.
    ///
    /// It runs until `stop` completes, or until the node is removed from the ring. A node that is
    /// not announced keeps its keys, but receives keyless messages only if no other node is
    /// available.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # async fn example(lina: lina::Lina) -> lina::Result<()> {
    /// lina.register("default", &["amqp://mq-3".into()], std::future::pending()).await?;
    /// # Ok(()) }
    /// ```
    #[cfg(feature = "etcd")]
    pub async fn register(
        &self,
        ring: &str,
        urls: &[String],
        stop: impl Future<Output = ()> + Send + 'static,
    ) -> Result<()> {
        crate::discovery::register_node(&self.0, ring, urls, stop).await
    }

    /// Deletes the blobs that were last sent more than `older_than` ago. If `is_dry_run` is true,
    /// it only counts them.
    ///
    /// This is the only way that blobs are deleted, because a consumer cannot know whether it is
    /// the last reader. `older_than` must exceed the age of every message in any queue,
    /// subscription or dead-letter queue.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # async fn example(lina: lina::Lina) -> lina::Result<()> {
    /// let summary = lina.prune_blobs(Duration::from_secs(30 * 86_400), true).await?;
    /// println!("{} blobs of {} bytes would be deleted", summary.blobs, summary.bytes);
    /// # Ok(()) }
    /// ```
    pub async fn prune_blobs(&self, older_than: Duration, is_dry_run: bool) -> Result<Pruned> {
        let context = &self.0;
        let Some(blob_store) = context.topology.node_factory.blob_store.clone() else {
            return Err(Error::invalid("no blob_store is set"));
        };
        context
            .runtime
            .run(async move { blob_store.prune_blobs(older_than, is_dry_run).await })
            .await
    }
}

impl Drain {
    /// Creates a drain that forwards nothing until [`refresh`](Self::refresh) is called.
    pub fn new(lina: &Lina) -> Self {
        Self::for_client(&lina.0)
    }
}
