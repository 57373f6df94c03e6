//! A custom adapter: an in-memory broker, registered under the URL scheme `toy:`.
//!
//! An adapter only maps the transport traits to its broker. Lina adds the spool, retries, ordering
//! by key and dead letters.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use lina::transport::{
    Ack, Broker, Capabilities, Confirms, Delivery, Destination, Publisher, Source, Subscription,
    Tag, Transport, async_trait,
};
use lina::{Durability, Error, ErrorKind, Failure, Lina, Message, Order, QueueInfo, Result};
use tokio::sync::watch;

/// The broker. Its queues are in a watch channel, so that subscriptions can wait for changes.
#[derive(Clone, Default)]
struct ToyBroker(watch::Sender<Queues>);

#[derive(Default)]
struct Queues {
    last_tag: Tag,
    /// The messages of each queue, keyed by delivery tag.
    by_name: HashMap<String, BTreeMap<Tag, Message>>,
}

#[async_trait]
impl Transport for ToyBroker {
    /// Lina fails at start-up if a program needs a capability that is not declared here.
    fn capabilities(&self) -> Capabilities {
        Capabilities { gapless: true, ..Capabilities::default() }
    }

    async fn declare(&self, queue: &Destination, _: Option<Order>) -> Result<()> {
        self.0.send_modify(|queues| _ = queues.by_name.entry(queue.name().into()).or_default());
        Ok(())
    }

    async fn inspect(&self, queue: &Destination) -> Result<Option<QueueInfo>> {
        let count = self.0.borrow().by_name.get(queue.name()).map(BTreeMap::len);
        Ok(count.map(|count| QueueInfo { ready: count as u64, ..QueueInfo::default() }))
    }

    async fn publisher(&self) -> Result<Box<dyn Publisher>> {
        Ok(Box::new(self.clone()))
    }

    async fn subscribe(&self, source: &Source, _prefetch: usize) -> Result<Box<dyn Subscription>> {
        let Source::Shared(queue) = source else {
            return Err(Error::new(ErrorKind::Unsupported, "the toy has plain queues only"));
        };
        Ok(Box::new(ToySubscription {
            broker: self.clone(),
            queue: queue.name().into(),
            next_tag: 0,
        }))
    }
}

#[async_trait]
impl Publisher for ToyBroker {
    async fn publish(&mut self, queue: &Destination, messages: Vec<Message>) -> Result<Confirms> {
        self.0.send_modify(|Queues { last_tag, by_name }| {
            for message in messages {
                *last_tag += 1;
                by_name.entry(queue.name().into()).or_default().insert(*last_tag, message);
            }
        });
        // In a real adapter, this future completes when the broker has confirmed the messages.
        Ok(Box::pin(async { Ok(()) }))
    }
}

/// The only consumer of a queue. Unacknowledged messages remain for the next subscription.
struct ToySubscription {
    broker: ToyBroker,
    queue: String,
    next_tag: Tag,
}

#[async_trait]
impl Subscription for ToySubscription {
    async fn receive(&mut self, max_count: usize) -> Result<Vec<Delivery>> {
        let (mut watcher, mut batch) = (self.broker.0.subscribe(), Vec::new());
        let try_fill_batch = |queues: &Queues| {
            let undelivered = queues
                .by_name
                .get(&self.queue)
                .into_iter()
                .flat_map(|queue| queue.range(self.next_tag..));
            let create_delivery = |(tag, message): (&Tag, &Message)| Delivery {
                tag: *tag,
                message: message.clone(),
                defect: None,
            };
            batch.extend(undelivered.take(max_count).map(create_delivery));
            !batch.is_empty()
        };
        watcher
            .wait_for(try_fill_batch)
            .await
            .map_err(|error| Error::new(ErrorKind::Unreachable, error))?;
        self.next_tag = batch.last().map_or(self.next_tag, |last| last.tag + 1);
        Ok(batch)
    }

    async fn ack(&mut self, acks: &[Ack]) -> Result<()> {
        self.broker.0.send_modify(|queues| {
            let queue = queues.by_name.entry(self.queue.clone()).or_default();
            for ack in acks {
                match *ack {
                    Ack::One(tag) => drop(queue.remove(&tag)),
                    Ack::Through(tag) => *queue = queue.split_off(&(tag + 1)),
                }
            }
        });
        Ok(())
    }

    async fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let open_broker =
        |url: &str| Ok(Broker { address: url.into(), transport: Arc::new(ToyBroker::default()) });
    let builder = Lina::builder().adapter("toy", open_broker).broker("toy://shop");
    let lina = builder.durability(Durability::Broker).open().await?;

    let orders = lina.producer("orders").await?;
    orders.send_batch(["Emma", "", "Middlemarch"].map(Message::new)).await?;
    let ship_order = async |order: Message| match order.text()? {
        "" => Err(Failure::permanent("no title")),
        title => {
            println!("shipping {title}");
            Ok(())
        }
    };
    lina.consumer("orders").limit(2).run(ship_order).await?;

    let remaining_count = lina.inspect("orders").await?.unwrap_or_default().ready;
    let dead_letter_count = lina.inspect_dead_letters("orders").await?.unwrap_or_default().ready;
    println!("{remaining_count} left, {dead_letter_count} dead-lettered");
    if (remaining_count, dead_letter_count) == (0, 1) {
        Ok(())
    } else {
        Err(Error::invalid("the counts are wrong"))
    }
}

#[cfg(test)]
mod conformance;
