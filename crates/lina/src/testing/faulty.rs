//! A transport wrapper that injects outages, duplicates and lost acknowledgements.

use std::fmt;
use std::sync::Arc;

use lina_core::transport::{
    Ack, BlockedReasonFn, Capabilities, Confirms, Delivery, Order, Publisher, QueueInfo, Source,
    Subscription, Tag, Transport, async_trait,
};
use lina_core::{Destination, Error, ErrorKind, Message, Result};
use parking_lot::Mutex;
use tokio::sync::watch;

/// A transport that wraps another and injects faults on demand. Clones share the fault settings.
#[derive(Clone)]
pub struct Faulty {
    inner: Arc<dyn Transport>,
    shared: Arc<FaultState>,
}

/// The state that a [`Faulty`] shares with its clones, publishers and subscriptions.
#[derive(Default)]
struct FaultState {
    is_down: watch::Sender<bool>,
    faults: Mutex<Faults>,
    /// `None` unless recording is on.
    published: Mutex<Option<Vec<(Destination, Message)>>>,
}

#[derive(Debug, Default)]
struct Faults {
    is_duplicating: bool,
    confirms_to_lose: u32,
    acks_to_lose: u32,
}

impl Faulty {
    /// Wraps `inner`, with all faults disabled.
    pub fn new(inner: impl Transport + 'static) -> Self {
        Self { inner: Arc::new(inner), shared: Arc::default() }
    }

    /// Starts or ends an outage, during which every call fails.
    ///
    /// ```
    /// # use lina::Message;
    /// # #[tokio::main] async fn main() -> lina::Result<()> {
    /// let test = lina::testing::Harness::new().await?;
    /// let orders = test.lina().producer("orders").await?;
    /// test.broker().set_down(true);
    /// let receipt = orders.enqueue(Message::new("Emma")).await?;
    /// assert_eq!(orders.backlog().waiting, 1);
    /// test.broker().set_down(false);
    /// receipt.forwarded().await?;
    /// # Ok(()) }
    /// ```
    pub fn set_down(&self, is_down: bool) {
        self.shared.is_down.send_replace(is_down);
    }

    /// Sets whether the broker stores each message twice, as can happen after a resend.
    pub fn set_duplicating(&self, is_duplicating: bool) {
        self.shared.faults.lock().is_duplicating = is_duplicating;
    }

    /// Fails the connection after each of the next `count` publishes, before the confirm arrives.
    pub fn lose_confirms(&self, count: u32) {
        self.shared.faults.lock().confirms_to_lose = count;
    }

    /// Fails the connection before each of the next `count` batches of acks, so that handled
    /// messages are redelivered.
    pub fn lose_acks(&self, count: u32) {
        self.shared.faults.lock().acks_to_lose = count;
    }

    pub(super) fn start_recording(&self) {
        *self.shared.published.lock() = Some(Vec::new());
    }

    /// Returns the messages that were published to `queue` since `start_recording`.
    pub(super) fn list_published(&self, queue: &str) -> Vec<Message> {
        let published = self.shared.published.lock();
        published
            .iter()
            .flatten()
            .filter(|(destination, _)| destination.to_string() == queue)
            .map(|(_, message)| message.clone())
            .collect()
    }
}

impl fmt::Debug for Faulty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_down = *self.shared.is_down.borrow();
        f.debug_struct("Faulty")
            .field("is_down", &is_down)
            .field("faults", &*self.shared.faults.lock())
            .finish_non_exhaustive()
    }
}

impl FaultState {
    fn fail_if_down(&self) -> Result<()> {
        if *self.is_down.borrow() { Err(outage_error()) } else { Ok(()) }
    }
}

/// If `remaining_count` is above 0, decrements it and returns a connection error.
fn inject_connection_loss(remaining_count: &mut u32) -> Result<()> {
    if *remaining_count == 0 {
        return Ok(());
    }
    *remaining_count -= 1;
    Err(Error::new(ErrorKind::Unreachable, "the connection was lost (injected fault)"))
}

fn outage_error() -> Error {
    Error::new(ErrorKind::Unreachable, "the broker is down (injected fault)")
}

#[async_trait]
impl Transport for Faulty {
    fn capabilities(&self) -> Capabilities {
        self.inner.capabilities()
    }

    fn validate_name(&self, destination: &Destination) -> Result<()> {
        self.inner.validate_name(destination)
    }

    async fn check_health(&self) -> Result<()> {
        self.shared.fail_if_down()?;
        self.inner.check_health().await
    }

    async fn declare(&self, destination: &Destination, order: Option<Order>) -> Result<()> {
        self.shared.fail_if_down()?;
        self.inner.declare(destination, order).await
    }

    async fn inspect(&self, queue: &Destination) -> Result<Option<QueueInfo>> {
        self.shared.fail_if_down()?;
        self.inner.inspect(queue).await
    }

    async fn inspect_consistent(&self, queue: &Destination) -> Result<Option<QueueInfo>> {
        self.shared.fail_if_down()?;
        self.inner.inspect_consistent(queue).await
    }

    async fn delete_queue(&self, queue: &str) -> Result<()> {
        self.shared.fail_if_down()?;
        self.inner.delete_queue(queue).await
    }

    async fn publisher(&self) -> Result<Box<dyn Publisher>> {
        self.shared.fail_if_down()?;
        let inner = self.inner.publisher().await?;
        Ok(Box::new(FaultyPublisher { inner, shared: self.shared.clone() }))
    }

    async fn subscribe(&self, source: &Source, prefetch: usize) -> Result<Box<dyn Subscription>> {
        self.shared.fail_if_down()?;
        let inner = self.inner.subscribe(source, prefetch).await?;
        Ok(Box::new(FaultySubscription { inner, shared: self.shared.clone() }))
    }

    async fn subscribe_in_order(
        &self,
        source: &Source,
        prefetch: usize,
    ) -> Result<Box<dyn Subscription>> {
        self.shared.fail_if_down()?;
        let inner = self.inner.subscribe_in_order(source, prefetch).await?;
        Ok(Box::new(FaultySubscription { inner, shared: self.shared.clone() }))
    }
}

struct FaultyPublisher {
    inner: Box<dyn Publisher>,
    shared: Arc<FaultState>,
}

#[async_trait]
impl Publisher for FaultyPublisher {
    fn validate_message(&self, message: &Message) -> Result<()> {
        self.inner.validate_message(message)
    }

    async fn publish(
        &mut self,
        destination: &Destination,
        messages: Vec<Message>,
    ) -> Result<Confirms> {
        self.shared.fail_if_down()?;
        if let Some(published) = &mut *self.shared.published.lock() {
            published.extend(messages.iter().map(|message| (destination.clone(), message.clone())));
        }

        let is_duplicating = self.shared.faults.lock().is_duplicating;
        if is_duplicating {
            let confirms = self.inner.publish(destination, messages.clone()).await?;
            confirms.await.map_err(|publish_error| publish_error.error)?;
        }

        let confirms = self.inner.publish(destination, messages).await?;
        inject_connection_loss(&mut self.shared.faults.lock().confirms_to_lose)?;
        Ok(confirms)
    }

    fn blocked_reason_fn(&self) -> BlockedReasonFn {
        self.inner.blocked_reason_fn()
    }
}

struct FaultySubscription {
    inner: Box<dyn Subscription>,
    shared: Arc<FaultState>,
}

#[async_trait]
impl Subscription for FaultySubscription {
    async fn receive(&mut self, max_count: usize) -> Result<Vec<Delivery>> {
        let mut is_down = self.shared.is_down.subscribe();
        tokio::select! {
            biased;
            _ = is_down.wait_for(|is_down| *is_down) => Err(outage_error()),
            deliveries = self.inner.receive(max_count) => deliveries,
        }
    }

    async fn ack(&mut self, acks: &[Ack]) -> Result<()> {
        self.shared.fail_if_down()?;
        inject_connection_loss(&mut self.shared.faults.lock().acks_to_lose)?;
        self.inner.ack(acks).await
    }

    async fn stop_receiving(&mut self) -> Result<()> {
        self.inner.stop_receiving().await
    }

    async fn renew_leases(&mut self, unacked: &[Tag]) -> Result<()> {
        self.shared.fail_if_down()?;
        self.inner.renew_leases(unacked).await
    }

    fn take_revoked(&mut self) -> Vec<Tag> {
        self.inner.take_revoked()
    }

    fn is_fetching(&self) -> bool {
        self.inner.is_fetching()
    }

    async fn prepare_close(&mut self) -> Result<bool> {
        self.inner.prepare_close().await
    }

    async fn close(self: Box<Self>) -> Result<()> {
        self.inner.close().await
    }

    fn is_snapshot(&self) -> bool {
        self.inner.is_snapshot()
    }

    fn reply_address(&self) -> Option<&str> {
        self.inner.reply_address()
    }
}
