//! Measures the delivery limit that applies to a queue.
//!
//! AMQP does not expose policies, and a policy overrides a higher queue argument. The probe creates a
//! temporary queue whose name starts with the queue's name, so that the same policy applies. It then
//! rejects a message in that queue until the broker drops the message.

use std::sync::Arc;
use std::time::Duration;

use bytes::BufMut;
use lina_core::transport::{Ack, Delivery, Publisher};
use lina_core::{Destination, ErrorKind, Message, Result};

use super::connection::Connection;
use super::frames::{self, method};
use super::queues::{self, Arguments, DELIVERY_LIMIT};
use super::{Node, consume, names, publisher};

/// Limits the wait when a resource alarm blocks the probe's publishes.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// If the process is killed during a probe, the broker deletes the probe queue after this time.
const QUEUE_EXPIRY_MILLIS: i32 = 10_000;
const PROBE_BODY: &str = "probe";
const SENTINEL_BODY: &str = "sentinel";

/// Returns the limit for a queue whose `x-delivery-limit` is `limit_argument`, if that limit is at most
/// `max_limit`.
pub(super) async fn measure_limit(
    node: &Arc<Node>,
    queue: &str,
    limit_argument: Option<u32>,
    max_limit: u32,
) -> Result<Option<u32>> {
    let name = names::derive_name(queue, &format!(".lina-probe-{:08x}", rand::random::<u32>()));
    let measure = async {
        let mut connection = Connection::open(&node.endpoint).await?;
        let arguments = create_arguments(&name, limit_argument);
        let response = queues::declare_with_arguments(&mut connection, &name, &arguments).await?;
        response.map_err(|reason| connection.create_close_error(&reason))?;

        let limit = reject_until_dropped(node, &mut connection, &name, max_limit).await?;
        queues::delete(&mut connection, &name).await?;
        connection.close().await;
        Ok(limit)
    };

    tokio::time::timeout(PROBE_TIMEOUT, measure).await.unwrap_or_else(|_| {
        let cause =
            format_args!("the delivery limit probe on {name} timed out after {PROBE_TIMEOUT:?}");
        Err(node.endpoint.address.create_error(ErrorKind::Unreachable, cause))
    })
}

fn create_arguments(name: &str, limit: Option<u32>) -> Arguments {
    let mut arguments = Arguments::from([
        ("x-queue-type".into(), "quorum".into()),
        ("x-quorum-initial-group-size".into(), 1.into()),
        ("x-expires".into(), QUEUE_EXPIRY_MILLIS.into()),
        // These arguments route to no queue, and override a policy's dead-letter exchange.
        ("x-dead-letter-exchange".into(), "".into()),
        ("x-dead-letter-routing-key".into(), names::derive_name(name, ".none").into()),
    ]);
    if let Some(limit) = limit {
        arguments.insert(DELIVERY_LIMIT.into(), limit.into());
    }
    arguments
}

/// Returns the delivery limit of the probe queue `name`, if that limit is at most `max_limit`.
///
/// At most one sentinel is delivered before a requeued message. Two consecutive sentinels therefore
/// show that the broker has dropped the message.
async fn reject_until_dropped(
    node: &Arc<Node>,
    connection: &mut Connection,
    name: &str,
    max_limit: u32,
) -> Result<Option<u32>> {
    let mut publisher = publisher::open(node.clone()).await?;
    publish_body(&mut *publisher, name, PROBE_BODY).await?;
    publish_body(&mut *publisher, name, SENTINEL_BODY).await?;
    consume::start(connection, name, 1).await?;

    let mut requeue_count: u32 = 0;
    let mut follows_sentinel = false;
    loop {
        let delivery = receive_delivery(connection).await?;
        let is_sentinel = delivery.message.body() == SENTINEL_BODY;
        if is_sentinel && follows_sentinel {
            return Ok(requeue_count.checked_sub(1));
        }

        if is_sentinel {
            publish_body(&mut *publisher, name, SENTINEL_BODY).await?;
            connection.outgoing.enqueue(frames::encode_acks(&[Ack::One(delivery.tag)])).await;
        } else if follows_sentinel || requeue_count > max_limit {
            // Only a queue with no limit puts a requeued message at the tail.
            return Ok(None);
        } else {
            let reject = frames::encode(method::REJECT, |out| {
                out.put_u64(delivery.tag);
                out.put_u8(1); // requeue
            });
            connection.outgoing.enqueue(reject).await;
            requeue_count += 1;
        }
        follows_sentinel = is_sentinel;
    }
}

async fn publish_body(
    publisher: &mut dyn Publisher,
    queue: &str,
    body: &'static str,
) -> Result<()> {
    let destination = Destination::Queue(queue.into());
    let confirms = publisher.publish(&destination, vec![Message::new(body)]).await?;
    confirms.await.map_err(|failure| failure.error)
}

async fn receive_delivery(connection: &mut Connection) -> Result<Delivery> {
    loop {
        let incoming = connection.read_next().await?;
        if let Some(delivery) = consume::extract_delivery(connection, incoming)? {
            return Ok(delivery);
        }
    }
}
