//! Browses a queue, or peeks at it.

use std::sync::Arc;
use std::time::Duration;

use lina_core::transport::{Ack, Delivery, Subscription, async_trait};
use lina_core::{Destination, ErrorKind, Result};

use super::connection::{Connection, INDIVIDUAL_ACK};
use super::dialect::Product;
use super::subscription::StompSubscription;
use super::{BrokerContext, activemq, clock, hornetq};

/// A browse ends if no message arrives within this time.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// The idle timeout after the counted number of messages has arrived. The browse does not end at
/// that count, because ActiveMQ's count can be too low.
const IDLE_TIMEOUT_AFTER_COUNT: Duration = Duration::from_millis(500);
/// If a HornetQ subscription stops delivering for this long, it is assumed to have used all of its
/// byte credit. The browse then continues with an additional subscription.
const CREDIT_EXHAUSTION_TIMEOUT: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum BrowseMode {
    /// Consumes the messages. The broker requeues the unacknowledged ones when the browse closes.
    Consume,
    /// Receives copies of the messages. Only ActiveMQ supports this.
    Peek,
}

pub(super) async fn open_browser(
    broker: &Arc<BrokerContext>,
    queue: &Destination,
    mode: BrowseMode,
) -> Result<Box<dyn Subscription>> {
    let dialect = broker.dialect;
    if mode == BrowseMode::Peek && !dialect.capabilities.peek {
        let cause = "this broker does not support peeking over STOMP";
        return Err(broker.url.create_error(ErrorKind::Unsupported, cause));
    }
    if dialect.product == Product::HornetQ {
        hornetq::prepare_browse(broker, queue).await?;
    }

    let connection = Connection::open(broker).await?;
    let mut subscription = StompSubscription::new(connection, broker.clone(), queue.clone());
    subscription.is_browsing = true;

    let mut remaining_count = None;
    if mode == BrowseMode::Consume && dialect.product == Product::ActiveMq {
        // Exclude later messages, because a replayed message may be dead-lettered again.
        let clock_sample = clock::read_broker_clock(broker).await?;
        subscription.max_timestamp = clock_sample.map(|sample| sample.broker_millis);

        let info = activemq::count_messages(broker, queue).await?;
        if !info.is_lower_bound {
            remaining_count = Some(info.ready);
        }
    }

    Ok(Box::new(StompBrowser {
        subscription,
        wire_name: dialect.format_wire_name(queue),
        remaining_count,
        mode,
        has_subscribed: false,
        has_ended: false,
    }))
}

struct StompBrowser {
    subscription: StompSubscription,
    wire_name: String,
    /// The number of counted messages that have not arrived yet, or `None` if the count is unknown.
    remaining_count: Option<u64>,
    mode: BrowseMode,
    has_subscribed: bool,
    has_ended: bool,
}

impl StompBrowser {
    fn send_subscribe(&mut self) {
        let headers = match self.mode {
            BrowseMode::Consume => [INDIVIDUAL_ACK, ("activemq.prefetchSize", "1000000000")],
            BrowseMode::Peek => activemq::BROWSER_HEADERS,
        };
        let connection = &mut self.subscription.connection;
        let request = connection.prepare_subscribe(&self.wire_name, &headers);
        connection.socket.write_queue.enqueue_unbounded(request);
        self.has_subscribed = true;
    }

    async fn peek_message(&mut self) -> Result<Option<Delivery>> {
        let frame = self.subscription.connection.read_message().await?;
        if activemq::is_end_of_browse(&frame) {
            self.has_ended = true;
            return Ok(None);
        }
        Ok(self.subscription.create_delivery(&frame))
    }

    async fn consume_batch(&mut self, max_count: usize) -> Result<Vec<Delivery>> {
        // A subscription that an earlier call started may have used all of its credit.
        let mut may_lack_credit =
            self.has_subscribed && self.subscription.connection.dialect.product == Product::HornetQ;
        if !self.has_subscribed {
            self.send_subscribe();
        }

        loop {
            let timeout = if may_lack_credit {
                CREDIT_EXHAUSTION_TIMEOUT
            } else if self.remaining_count == Some(0) {
                IDLE_TIMEOUT_AFTER_COUNT
            } else {
                IDLE_TIMEOUT
            };

            match tokio::time::timeout(timeout, self.subscription.receive(max_count)).await {
                Ok(result) => {
                    let batch = result?;
                    if let Some(remaining_count) = &mut self.remaining_count {
                        *remaining_count = remaining_count.saturating_sub(batch.len() as u64);
                    }
                    return Ok(batch);
                }
                Err(_) if self.subscription.connection.has_partial_frame() => {}
                Err(_) if may_lack_credit => {
                    self.send_subscribe();
                    may_lack_credit = false;
                }
                Err(_) => {
                    self.has_ended = true;
                    return Ok(Vec::new());
                }
            }
        }
    }
}

#[async_trait]
impl Subscription for StompBrowser {
    async fn receive(&mut self, max_count: usize) -> Result<Vec<Delivery>> {
        if self.has_ended {
            return Ok(Vec::new());
        }
        match self.mode {
            BrowseMode::Consume => self.consume_batch(max_count).await,
            BrowseMode::Peek => {
                if !self.has_subscribed {
                    self.send_subscribe();
                }
                Ok(Vec::from_iter(self.peek_message().await?))
            }
        }
    }

    async fn ack(&mut self, acks: &[Ack]) -> Result<()> {
        self.subscription.ack(acks).await
    }

    async fn close(self: Box<Self>) -> Result<()> {
        Box::new(self.subscription).close().await
    }

    fn is_snapshot(&self) -> bool {
        self.subscription.max_timestamp.is_some()
    }
}
