//! Deliberate bugs, injected through Lina's public API to verify that the checker detects them.

use std::sync::Arc;

use lina::transport::*;
use lina::{Builder, Message, Result};
use serde::{Deserialize, Serialize};

use crate::checker::{DUPLICATE_EFFECT, MESSAGE_LOST};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Deserialize, Serialize)]
pub enum InjectedBug {
    /// Acknowledge each delivery before it is handled
    EarlyAck,
    /// Report a failed batch as confirmed
    SkippedResend,
    /// Insert a random id into the inbox instead of the message's id
    MissingInboxInsert,
}

impl InjectedBug {
    /// The violation that the checker must report for this bug.
    pub fn expected_violation(self) -> &'static str {
        match self {
            Self::EarlyAck | Self::SkippedResend => MESSAGE_LOST,
            Self::MissingInboxInsert => DUPLICATE_EFFECT,
        }
    }

    /// Wraps the adapter for the scheme of `broker_url` in a transport that has this bug.
    pub fn wrap_adapter(self, builder: Builder, broker_url: &str) -> Builder {
        let scheme = broker_url.split(':').next().unwrap();
        builder.adapter(scheme, move |url| {
            let Broker { address, transport } = from_url(url)?;
            let transport = Arc::new(BuggyTransport { inner: transport, bug: self });
            Ok(Broker { address, transport })
        })
    }
}

struct BuggyTransport {
    inner: Arc<dyn Transport>,
    bug: InjectedBug,
}

#[async_trait]
impl Transport for BuggyTransport {
    fn capabilities(&self) -> Capabilities {
        self.inner.capabilities()
    }

    async fn declare(&self, destination: &Destination, order: Option<Order>) -> Result<()> {
        self.inner.declare(destination, order).await
    }

    async fn inspect(&self, queue: &Destination) -> Result<Option<QueueInfo>> {
        self.inner.inspect(queue).await
    }

    async fn publisher(&self) -> Result<Box<dyn Publisher>> {
        let inner = self.inner.publisher().await?;
        if self.bug == InjectedBug::SkippedResend {
            Ok(Box::new(SkippedResendPublisher { inner, has_suppressed_error: false }))
        } else {
            Ok(inner)
        }
    }

    async fn subscribe(&self, source: &Source, prefetch: usize) -> Result<Box<dyn Subscription>> {
        let inner = self.inner.subscribe(source, prefetch).await?;
        let is_consumer = matches!(source, Source::Shared(_) | Source::Exclusive(_));
        if self.bug == InjectedBug::EarlyAck && is_consumer {
            Ok(Box::new(EarlyAckSubscription { inner }))
        } else {
            Ok(inner)
        }
    }
}

/// Reports its first failed batch as confirmed. Returns later errors, so that Lina reconnects.
struct SkippedResendPublisher {
    inner: Box<dyn Publisher>,
    has_suppressed_error: bool,
}

#[async_trait]
impl Publisher for SkippedResendPublisher {
    async fn publish(
        &mut self,
        destination: &Destination,
        messages: Vec<Message>,
    ) -> Result<Confirms> {
        let result = match self.inner.publish(destination, messages).await {
            Ok(confirms) => confirms.await.map_err(|publish_error| publish_error.error),
            Err(error) => Err(error),
        };
        if let Err(error) = result {
            if self.has_suppressed_error {
                return Err(error);
            }
            self.has_suppressed_error = true;
        }
        Ok(Box::pin(async { Ok(()) }))
    }
}

/// Acknowledges deliveries in `receive`, and ignores the consumer's acks.
struct EarlyAckSubscription {
    inner: Box<dyn Subscription>,
}

#[async_trait]
impl Subscription for EarlyAckSubscription {
    async fn receive(&mut self, max_count: usize) -> Result<Vec<Delivery>> {
        let deliveries = self.inner.receive(max_count).await?;
        let acks: Vec<_> = deliveries.iter().map(|delivery| Ack::One(delivery.tag)).collect();
        self.inner.ack(&acks).await?;
        Ok(deliveries)
    }

    async fn ack(&mut self, _: &[Ack]) -> Result<()> {
        Ok(())
    }

    async fn renew_leases(&mut self, _: &[Tag]) -> Result<()> {
        self.inner.renew_leases(&[]).await
    }

    async fn close(self: Box<Self>) -> Result<()> {
        self.inner.close().await
    }
}
