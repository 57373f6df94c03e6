//! Creates and counts queues on ActiveMQ Classic, which creates a queue on its first use.

mod subscription_registry;

use lina_core::transport::QueueInfo;
use lina_core::{Destination, ErrorKind, Result};

use super::BrokerContext;
use super::connection::{Connection, RECEIPT};
use super::frames::{self, Frame};
use crate::common::error_condition::ErrorCondition;
use crate::common::{BROKER_POLL_INTERVAL, generate_unique_name};
pub(super) use subscription_registry::SubscriptionRestorer;

/// The `SUBSCRIBE` headers of a queue browser, which receives copies of the messages.
pub(super) const BROWSER_HEADERS: [(&str, &str); 2] =
    [("browser", "true"), ("activemq.prefetchSize", "32766")];
/// The default of `maxBrowsePageSize`, which limits the messages that a queue browser receives.
const MAX_BROWSE_COUNT: u64 = 400;

/// Returns true for the frame that follows the last message of a queue browser.
pub(super) fn is_end_of_browse(frame: &Frame) -> bool {
    frame.get_header("browser").as_deref() == Some("end")
        && frame.get_numeric_header("message-id") == Some(0)
}

/// Encodes the frames that start and end a subscription that receives no message. This makes
/// ActiveMQ create the queue if it is missing, and run a dispatch cycle for it.
pub(super) fn encode_touch(wire_name: &str, unsubscribe_headers: &[(&str, &str)]) -> Vec<u8> {
    let subscription_id = generate_unique_name();
    let id_header = ("id", subscription_id.as_str());
    let subscribe_headers = [
        ("destination", wire_name),
        id_header,
        ("activemq.prefetchSize", "0"),
        ("selector", "FALSE"),
    ];

    let mut out = Vec::new();
    frames::put_frame(&mut out, "SUBSCRIBE", &subscribe_headers);
    frames::put_frame(&mut out, "UNSUBSCRIBE", &[&[id_header], unsubscribe_headers].concat());
    out
}

/// Creates `queue`. If it is a subscription, also adds it to its topic's registry.
pub(super) async fn declare_queue(broker: &BrokerContext, queue: &Destination) -> Result<()> {
    let mut connection = Connection::open(broker).await?;
    let request = encode_touch(&broker.dialect.format_wire_name(queue), &[RECEIPT]);
    match connection.send_with_receipt(request).await {
        // If the user has only the permission to send, the first send creates the queue.
        Err(error) if error.kind() == ErrorKind::Refused => return Ok(()),
        result => result?,
    }

    let Some(topic) = queue.topic() else { return connection.close().await };
    match subscription_registry::register_subscription(broker, connection, &topic, queue).await {
        Err(error) if error.kind() == ErrorKind::Refused => {
            tracing::warn!(
                "cannot register the subscription {queue}, so its producers must set \
                 assume_subscriptions: {error}"
            );
            Ok(())
        }
        result => result,
    }
}

/// Calls `visit` for each message that a queue browser receives, and returns the message count.
async fn browse_queue(
    connection: &mut Connection,
    wire_name: &str,
    mut visit: impl FnMut(&Frame),
) -> Result<u64> {
    let request = connection.prepare_subscribe(wire_name, &BROWSER_HEADERS);
    connection.socket.write_queue.enqueue(request).await;

    for message_count in 0..MAX_BROWSE_COUNT {
        let frame = connection.read_message().await?;
        if is_end_of_browse(&frame) {
            return Ok(message_count);
        }
        visit(&frame);
    }
    Ok(MAX_BROWSE_COUNT)
}

/// For a topic, the result's `consumers` is the number of registered subscriptions.
pub(super) async fn inspect_destination(
    broker: &BrokerContext,
    destination: &Destination,
) -> Result<QueueInfo> {
    if destination.is_consumable() {
        return count_messages(broker, destination).await;
    }
    let entries = subscription_registry::list_entries(broker, destination).await?;
    Ok(QueueInfo { consumers: Some(entries.len() as u64), ..QueueInfo::default() })
}

/// Counts by browsing, so the result is a lower bound if it equals [`MAX_BROWSE_COUNT`].
pub(super) async fn count_messages(
    broker: &BrokerContext,
    queue: &Destination,
) -> Result<QueueInfo> {
    let mut connection = Connection::open(broker).await?;
    let wire_name = broker.dialect.format_wire_name(queue);
    let ready = browse_queue(&mut connection, &wire_name, |_| ()).await?;
    Ok(QueueInfo { ready, is_lower_bound: ready == MAX_BROWSE_COUNT, held: None, consumers: None })
}

/// Waits until no connection uses `client_id`.
pub(super) async fn wait_for_disconnect(broker: &BrokerContext, client_id: &str) -> Result<()> {
    loop {
        match Connection::open_with_client_id(broker, Some(client_id)).await {
            Ok(connection) => return connection.close().await,
            Err(error) if ErrorCondition::ClientIdInUse.is_cause_of(&error) => {
                tokio::time::sleep(BROKER_POLL_INTERVAL * 5).await;
            }
            Err(error) => return Err(error),
        }
    }
}
