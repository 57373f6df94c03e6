//! A consumer that republishes its messages to another broker.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use lina_core::{Error, ErrorKind, Result};
use tokio_util::sync::CancellationToken;

use crate::consumer::{Consumer, Deliveries, Failure, Received};
use crate::context::Context;
use crate::forwarding::{BufferedSender, InFlightItems, StalledNodePolicy};
use crate::node::NodeClient;
use crate::runtime::{closed_error, deadline_after};
use crate::topology::Topology;

const DEFAULT_PREFETCH: usize = 4096;
const STARTUP_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// Publishes the messages of `consumer` to `queue` on the broker of `destination_context`, until
/// the consumer stops. Returns the number of confirmed messages.
pub(crate) async fn run_bridge(
    mut consumer: Consumer,
    destination_context: &Context,
    queue: &str,
) -> Result<u64> {
    consumer.validate_options()?;
    let source = &consumer.context.topology;
    let context = destination_context.create_child();
    let destination = context.topology.parse_destination(queue)?;

    let source_queue = &consumer.options.queue;
    let nodes = source.get_source_nodes(source_queue).unwrap_or_default();
    let is_same_queue =
        destination == *source_queue || Some(&destination) == source_queue.topic().as_ref();
    if is_same_queue && is_same_broker(source, &nodes, &context.topology, &destination) {
        return Err(Error::invalid(format_args!(
            "a bridge from {source_queue} to {destination} on the same broker would loop forever"
        )));
    }
    // Each partition has one reader in any case, and there is no order across them.
    consumer.options.is_ordered = !nodes.iter().any(|link| link.capabilities().partitioned);
    consumer.options.keeps_references = source.node_factory.blob_store.is_none();
    consumer.options.prefetch = *consumer.requested_prefetch.get_or_insert(DEFAULT_PREFETCH);

    let grace_period = consumer.options.grace_period;
    let runtime = context.runtime;
    let _stop_guard = context.stop_token.clone().drop_guard();
    let mut deliveries = consumer.stream()?;
    let sender = BufferedSender::open(&context, destination, StalledNodePolicy::Block);
    let task = async move {
        let result =
            transfer_messages(&mut deliveries, &sender, grace_period, &context.stop_token).await;
        deliveries.close().await.and(result)
    };
    runtime.run(task).await
}

/// Returns true if a node of `destination` is one of `source_nodes`, or if `source` and `target`
/// name the same rings.
fn is_same_broker(
    source: &Topology,
    source_nodes: &[Arc<NodeClient>],
    target: &Topology,
    destination: &lina_core::Destination,
) -> bool {
    let target_nodes = target.get_source_nodes(destination).unwrap_or_default();
    let has_common_node = source_nodes.iter().any(|source_node| {
        // All in-memory brokers have the same address, although they are distinct.
        source_node.addresses[0] != "memory:"
            && target_nodes.iter().any(|node| source_node.addresses.contains(&node.addresses[0]))
    });
    has_common_node || (source.single_node().is_none() && source.target == target.target)
}

/// The deliveries that the bridge has received and not yet acknowledged.
#[derive(Default)]
struct UnackedDeliveries {
    in_flight: InFlightItems<Received>,
    /// Deliveries that have not yet fitted in the sender's buffer.
    unsent: VecDeque<Received>,
}

impl UnackedDeliveries {
    fn len(&self) -> usize {
        self.in_flight.len() + self.unsent.len()
    }

    /// Acknowledges or fails each delivery that `sender` has settled. Returns the number of acks.
    fn settle(&mut self, sender: &BufferedSender) -> u64 {
        let mut ack_count = 0;
        for (received, outcome) in self.in_flight.drain_settled(&sender.status) {
            match outcome {
                Ok(()) => {
                    received.ack();
                    ack_count += 1;
                }
                Err(error) => {
                    let error = error.context("the bridge cannot forward the message");
                    received.fail(Failure::permanent(error));
                }
            }
        }
        ack_count
    }

    fn send(&mut self, sender: &BufferedSender) {
        // A missing id is not assigned. After a redelivery the copy would get a different id, and
        // `once` would not detect the duplicate.
        self.in_flight.send(sender, &mut self.unsent, |received| {
            lina_core::Message::clone(received).with_deadline(None)
        });
    }
}

/// Publishes `deliveries` through `sender`, and acknowledges each one after its confirm. When the
/// consumer stops, outstanding confirms are awaited for at most `grace_period`.
async fn transfer_messages(
    deliveries: &mut Deliveries,
    sender: &BufferedSender,
    grace_period: Duration,
    destination_closed: &CancellationToken,
) -> Result<u64> {
    let consumer_stopping = deliveries.stop_token();
    let mut unacked = UnackedDeliveries::default();
    let mut confirmed_count = 0;
    let mut grace_deadline = None;
    loop {
        let status_changed = sender.status.changed.notified();
        confirmed_count += unacked.settle(sender);
        if unacked.unsent.is_empty() {
            unacked.unsent.extend(std::iter::from_fn(|| deliveries.try_receive()));
        }
        unacked.send(sender);

        let is_stopping = grace_deadline.is_some();
        if is_stopping && unacked.len() == 0 {
            return Ok(confirmed_count);
        }
        let is_starting = !is_stopping && unacked.in_flight.settled_count() == 0;
        let can_receive = !is_stopping && unacked.unsent.is_empty();
        tokio::select! {
            biased;
            () = consumer_stopping.cancelled(), if !is_stopping => {
                grace_deadline = Some(deadline_after(grace_period));
            }
            () = status_changed => {}
            () = destination_closed.cancelled() => {
                return Err(closed_error().context("the bridge's destination"));
            }
            () = tokio::time::sleep(STARTUP_CHECK_INTERVAL), if is_starting => {
                // Before the first message is settled, `Refused` indicates a configuration error,
                // such as a wrong password. Later it may be transient, so it is retried.
                if let Some(error) = sender.status.last_error()
                    && error.kind() == ErrorKind::Refused
                {
                    return Err(error);
                }
            }
            received = deliveries.receive_without_closing(), if can_receive => {
                unacked.unsent.extend(received);
            }
            () = tokio::time::sleep_until(grace_deadline.unwrap_or_else(tokio::time::Instant::now)),
                if is_stopping =>
            {
                tracing::warn!(
                    "requeueing {} messages that were not confirmed within {grace_period:?}",
                    unacked.len()
                );
                return Ok(confirmed_count);
            }
        }
    }
}
