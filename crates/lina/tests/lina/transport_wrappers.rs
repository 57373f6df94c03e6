//! The blob, ring and fault-injection wrappers delegate a custom adapter's optional methods.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use lina::testing::Faulty;
use lina::transport::{
    Ack, Broker, Capabilities, Delivery, Destination, Embedded, Publisher, Source, Subscription,
    Tag, Transport, async_trait,
};
use lina::{Durability, ErrorKind, Failure, Lina, Message, Order, QueueInfo, Result};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::support::*;

const MOCK_QUEUE_INFO: QueueInfo =
    QueueInfo { ready: 7, is_lower_bound: false, held: None, consumers: None };

/// An in-memory queue whose subscriptions behave as `controls` specifies.
#[derive(Clone)]
struct MockTransport {
    inner: Embedded,
    controls: Arc<MockControls>,
}

#[derive(Default)]
struct MockControls {
    is_fetching: AtomicBool,
    should_revoke_all: AtomicBool,
    revocation_notify: Notify,
    /// The next delivery with each of these bodies gets a `DeliveryLimit` error.
    bodies_at_limit: Mutex<Vec<String>>,
}

struct MockSubscription {
    inner: Box<dyn Subscription>,
    controls: Arc<MockControls>,
    delivered_tags: Vec<Tag>,
}

#[async_trait]
impl Transport for MockTransport {
    fn capabilities(&self) -> Capabilities {
        self.inner.capabilities()
    }

    async fn declare(&self, destination: &Destination, order: Option<Order>) -> Result<()> {
        self.inner.declare(destination, order).await
    }

    async fn inspect(&self, queue: &Destination) -> Result<Option<QueueInfo>> {
        self.inner.inspect(queue).await
    }

    async fn inspect_consistent(&self, _: &Destination) -> Result<Option<QueueInfo>> {
        Ok(Some(MOCK_QUEUE_INFO))
    }

    async fn publisher(&self) -> Result<Box<dyn Publisher>> {
        self.inner.publisher().await
    }

    async fn subscribe(&self, source: &Source, prefetch: usize) -> Result<Box<dyn Subscription>> {
        let inner = self.inner.subscribe(source, prefetch).await?;
        let controls = self.controls.clone();
        Ok(Box::new(MockSubscription { inner, controls, delivered_tags: Vec::new() }))
    }
}

#[async_trait]
impl Subscription for MockSubscription {
    async fn receive(&mut self, max_count: usize) -> Result<Vec<Delivery>> {
        let mut deliveries = self.inner.receive(max_count).await?;
        for delivery in &mut deliveries {
            self.delivered_tags.push(delivery.tag);
            let body = delivery.message.text()?.to_owned();
            let mut bodies_at_limit = self.controls.bodies_at_limit.lock();
            if bodies_at_limit.contains(&body) {
                bodies_at_limit.retain(|other_body| *other_body != body);
                delivery.defect =
                    Some(lina::Error::new(ErrorKind::DeliveryLimit, "delivery limit reached"));
            }
        }
        Ok(deliveries)
    }

    async fn ack(&mut self, acks: &[Ack]) -> Result<()> {
        self.inner.ack(acks).await
    }

    async fn renew_leases(&mut self, unacked: &[Tag]) -> Result<()> {
        self.inner.renew_leases(unacked).await
    }

    fn take_revoked(&mut self) -> Vec<Tag> {
        if !self.controls.should_revoke_all.swap(false, Ordering::SeqCst) {
            return Vec::new();
        }
        self.controls.revocation_notify.notify_one();
        std::mem::take(&mut self.delivered_tags)
    }

    fn is_fetching(&self) -> bool {
        self.controls.is_fetching.load(Ordering::SeqCst)
    }

    async fn close(self: Box<Self>) -> Result<()> {
        self.inner.close().await
    }
}

#[derive(Clone, Copy, Debug)]
enum Topology {
    SingleBroker,
    RingOfOneNode,
}

async fn open_with_mock_transport(topology: Topology) -> (Lina, Arc<MockControls>) {
    let controls = Arc::new(MockControls::default());
    let transport =
        Faulty::new(MockTransport { inner: Embedded::in_memory(), controls: controls.clone() });
    let builder = Lina::builder().durability(Durability::Broker).adapter("mock", move |url| {
        Ok(Broker { address: url.into(), transport: Arc::new(transport.clone()) })
    });
    let builder = match topology {
        Topology::SingleBroker => builder.broker("mock:0"),
        Topology::RingOfOneNode => builder.broker_name("ring").node("default", ["mock:0"]),
    };
    (builder.open().await.unwrap(), controls)
}

#[tokio::test]
async fn fault_injection_wrapper_delegates_consistent_inspection() {
    let transport =
        Faulty::new(MockTransport { inner: Embedded::in_memory(), controls: Arc::default() });
    assert_eq!(
        transport.inspect_consistent(&"q".parse().unwrap()).await.unwrap(),
        Some(MOCK_QUEUE_INFO)
    );
}

#[tokio::test]
async fn fetching_subscription_is_not_idle() {
    for topology in [Topology::SingleBroker, Topology::RingOfOneNode] {
        let (lina, controls) = open_with_mock_transport(topology).await;
        controls.is_fetching.store(true, Ordering::SeqCst);
        let mut consumer_future =
            Box::pin(lina.consumer("q").until_idle(SETTLE_DELAY).run(async |_| Ok(())));
        assert!(
            tokio::time::timeout(SETTLE_DELAY * 4, &mut consumer_future).await.is_err(),
            "{topology:?}"
        );
        controls.is_fetching.store(false, Ordering::SeqCst);
        with_timeout(consumer_future).await.unwrap();
    }
}

#[tokio::test]
async fn revoked_deliveries_are_dropped() {
    for topology in [Topology::SingleBroker, Topology::RingOfOneNode] {
        let (lina, controls) = open_with_mock_transport(topology).await;
        send_messages(&lina, "q", (0..2).map(create_numbered_message)).await;
        let consumer = lina.consumer("q").concurrency(8).backoff(WAIT_TIMEOUT, WAIT_TIMEOUT);
        let mut deliveries = consumer.stream_by_key().unwrap();
        wait_until("both messages are delivered", async || get_ready_count(&lina, "q").await == 0)
            .await;
        let first_delivery = deliveries.receive().await.unwrap().unwrap();
        controls.should_revoke_all.store(true, Ordering::SeqCst);
        with_timeout(controls.revocation_notify.notified()).await;

        // A ring reader prefetches one batch, so the consumer has processed the revocation by the
        // time that three more messages are delivered.
        for number in 2..5 {
            send_messages(&lina, "q", [create_numbered_message(number)]).await;
            wait_until("the message is delivered", async || get_ready_count(&lina, "q").await == 0)
                .await;
        }
        assert_eq!(
            parse_number(&with_timeout(deliveries.receive()).await.unwrap().unwrap()),
            2,
            "{topology:?}"
        );
        first_delivery.ack();
    }
}

#[tokio::test]
async fn delivery_at_limit_is_dead_lettered_while_its_key_is_blocked() {
    let (lina, controls) = open_with_mock_transport(Topology::SingleBroker).await;
    controls.bodies_at_limit.lock().push("1".into());
    send_messages(&lina, "q", (0..2).map(|number| create_numbered_message(number).with_key("k")))
        .await;
    let consumer = lina.consumer("q").concurrency(2).block_key_on_failure();
    let consumer_future = consumer.run(async |_: Message| Err(Failure::unavailable("down")));
    let dead_letter_future = wait_until("message 1 is dead-lettered", async || {
        lina.inspect_dead_letters("q").await.unwrap().is_some_and(|info| info.ready == 1)
    });
    tokio::select! {
        result = consumer_future => panic!("the consumer stopped unexpectedly: {result:?}"),
        () = dead_letter_future => {}
    }

    let letters = list_dead_letters(&lina, "q").await;
    assert_eq!(parse_number(&letters[0].message), 1);
    assert_eq!(letters[0].reason, "delivery limit reached");
}

#[tokio::test]
async fn custom_adapter_rejects_non_portable_queue_name_by_default() {
    let (lina, _) = open_with_mock_transport(Topology::SingleBroker).await;
    assert_eq!(lina.producer("orders eu").await.unwrap_err().kind(), ErrorKind::Invalid);
}
