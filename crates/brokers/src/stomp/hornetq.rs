//! HornetQ's management operations, and their fallbacks if the user has no permission.

mod client;

use std::time::Duration;

use lina_core::transport::{Order, QueueInfo};
use lina_core::{Destination, ErrorKind, Result};
use serde_json::json;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::connection::{Connection, RECEIPT};
use super::{BrokerContext, frames};
use crate::common::BROKER_POLL_INTERVAL;
use crate::common::error_condition::ErrorCondition;
use crate::common::management::ManagementClient;
use crate::common::management::priority::PRIORITY_MARKER_SUFFIX;
use crate::common::management::settings::{self, AddressSettings};
use crate::common::standby::PendingReturns;
pub(super) use client::HornetQManagement;
use client::{Durability, SERVER_RESOURCE, format_queue_resource};

/// The filter that HornetQ itself uses for a queue that must receive no messages.
const REJECT_ALL_FILTER: &str = "__HQX=-1";
const UNREADABLE_SUFFIX: &str = ".unreadable";
/// The time that the broker needs to requeue a connection's messages after its heartbeat timeout.
const CONNECTION_CHECK_DELAY: Duration = Duration::from_secs(4);

/// Creates `destination`, and its priority marker if `order` is [`Order::Priority`]. A topic is
/// created with its first subscription.
///
/// Without management, a missing marker is an error. A missing queue is reported on its first use.
pub(super) async fn declare_destination(
    broker: &BrokerContext,
    destination: &Destination,
    order: Option<Order>,
) -> Result<()> {
    let needs_marker =
        order == Some(Order::Priority) && !has_priority_marker(broker, destination).await?;
    if !destination.is_consumable() && !needs_marker {
        return Ok(());
    }

    let mut management = match HornetQManagement::open(broker).await? {
        Ok(management) => management,
        Err(error) if needs_marker => {
            return Err(error.context(format_args!("cannot declare the order of {destination}")));
        }
        Err(_) => return Ok(()),
    };

    if destination.is_consumable() {
        // A subscription's queue is bound to the address of its topic.
        let topic = destination.topic();
        let address = broker.dialect.format_wire_name(topic.as_ref().unwrap_or(destination));
        let wire_name = broker.dialect.format_wire_name(destination);
        management.declare_queue(&address, &wire_name, destination.name()).await?;
    }
    if needs_marker {
        let marker = format_priority_marker(broker, destination);
        management
            .deploy_queue(&marker, &marker, Some(REJECT_ALL_FILTER), Durability::Durable)
            .await?;
    }
    Ok(())
}

/// Returns the wire name of the queue that marks `destination` as a priority queue.
fn format_priority_marker(broker: &BrokerContext, destination: &Destination) -> String {
    format!("{}{}{PRIORITY_MARKER_SUFFIX}", broker.dialect.queue_prefix, destination.name())
}

/// Tests whether the marker queue exists by sending an empty message, which its filter discards.
pub(super) async fn has_priority_marker(
    broker: &BrokerContext,
    destination: &Destination,
) -> Result<bool> {
    let mut connection = Connection::open(broker).await?;
    let marker = format_priority_marker(broker, destination);
    let mut probe = Vec::new();
    frames::put_frame(&mut probe, "SEND", &[("destination", &marker), RECEIPT]);

    match connection.send_with_receipt(probe).await {
        Ok(()) => Ok(true),
        Err(error) if ErrorCondition::DestinationNotFound.is_cause_of(&error) => Ok(false),
        // The broker looks up the destination before it checks permissions.
        Err(error) if error.kind() == ErrorKind::Refused => Ok(true),
        Err(error) => Err(error),
    }
}

/// Adds an empty, non-durable queue to `topic` if the topic has subscriptions. After any queue of
/// an address is deleted, the broker rejects STOMP sends to that address until a queue is added.
pub(super) async fn restore_topic(broker: &BrokerContext, topic: &Destination) -> Result<()> {
    let Ok(mut management) = HornetQManagement::open(broker).await? else { return Ok(()) };
    let address = broker.dialect.format_wire_name(topic);
    if management.count_subscriptions(&address).await? == 0 {
        return Ok(());
    }

    let queue = format!("{address}.lina-binding");
    if management.read_queue_address(&queue).await?.is_some() {
        management.invoke_operation(SERVER_RESOURCE, "destroyQueue", json!([queue])).await?;
    }
    management.deploy_queue(&address, &queue, Some(REJECT_ALL_FILTER), Durability::NonDurable).await
}

/// Fails if an interrupted browse of `queue` would count towards a delivery limit.
pub(super) async fn prepare_browse(broker: &BrokerContext, queue: &Destination) -> Result<()> {
    let mut management = HornetQManagement::open(broker).await??;
    let wire_name = broker.dialect.format_wire_name(queue);
    let Some(address) = management.read_queue_address(&wire_name).await? else { return Ok(()) };
    settings::prepare_browse(&mut management, &address, queue.name()).await
}

/// The settings of a queue that apply to requeued messages.
#[derive(Default)]
pub(super) struct RedeliveryPolicy {
    pub(super) may_have_delivery_limit: bool,
    /// A task that counts as a pending return while a killed consumer may have unacknowledged
    /// messages, or while the queue has messages in a redelivery delay.
    pub(super) requeue_monitor: Option<AbortOnDropHandle<()>>,
}

pub(super) async fn read_redelivery_policy(
    broker: &BrokerContext,
    queue: &Destination,
    pending_returns: &PendingReturns,
) -> Result<RedeliveryPolicy> {
    let Ok(mut management) = HornetQManagement::open(broker).await? else {
        return Ok(RedeliveryPolicy { may_have_delivery_limit: true, requeue_monitor: None });
    };

    let wire_name = broker.dialect.format_wire_name(queue);
    let address = management.read_queue_address(&wire_name).await?;
    let address = address.as_deref().unwrap_or(&wire_name);
    let settings = AddressSettings::read_for_address(&mut management, address).await?;
    settings.validate_delivery_limit(&management, &wire_name)?;
    let may_have_delivery_limit = settings.get_delivery_limit().is_some();

    let resource = format_queue_resource(&wire_name);
    let unacked_count = management.read_attribute(&resource, "deliveringCount").await?;
    let has_unacked = unacked_count.is_some_and(|count| count != 0);
    let max_delay = settings.get_max_redelivery_delay();
    if !has_unacked && max_delay.is_none() {
        return Ok(RedeliveryPolicy { may_have_delivery_limit, requeue_monitor: None });
    }

    let connection_ttl = broker.url.heartbeat_interval * 2 + CONNECTION_CHECK_DELAY;
    let monitor = pending_returns.spawn_wait(async move {
        if has_unacked {
            management.wait_until_zero(&resource, "deliveringCount", connection_ttl).await;
        }
        if let Some(max_delay) = max_delay {
            management.wait_until_zero(&resource, "scheduledCount", max_delay).await;
        }
    });
    Ok(RedeliveryPolicy { may_have_delivery_limit, requeue_monitor: Some(monitor) })
}

/// For a topic, the result's `consumers` is the number of durable subscriptions.
pub(super) async fn inspect_destination(
    broker: &BrokerContext,
    destination: &Destination,
) -> Result<Option<QueueInfo>> {
    let mut management = HornetQManagement::open(broker).await??;
    let wire_name = broker.dialect.format_wire_name(destination);
    if destination.is_consumable() {
        return management.inspect_queue(&wire_name).await;
    }
    let subscription_count = management.count_subscriptions(&wire_name).await?;
    Ok(Some(QueueInfo { consumers: Some(subscription_count), ..QueueInfo::default() }))
}

pub(super) async fn delete_queue(broker: &BrokerContext, queue: &Destination) -> Result<()> {
    let mut management = HornetQManagement::open(broker).await??;
    let wire_name = broker.dialect.format_wire_name(queue);
    management.invoke_operation(SERVER_RESOURCE, "destroyQueue", json!([wire_name])).await?;

    let address_match = settings::escape_address_match(&wire_name);
    management
        .invoke_operation(SERVER_RESOURCE, "removeAddressSettings", json!([address_match]))
        .await?;
    Ok(())
}

/// Moves messages, with their bodies, to `QUEUE.unreadable`, where JMS clients can read them.
/// Without management, records the messages as unmovable instead.
pub(super) async fn move_unreadable_messages(
    broker: &BrokerContext,
    queue: &Destination,
    message_ids: &[String],
) -> Result<()> {
    let mut management = match HornetQManagement::open(broker).await? {
        Ok(management) => management,
        Err(error) => {
            tracing::warn!(
                queue = queue.name(),
                "cannot move messages that are unreadable over STOMP, so they stay in the queue: \
                 {error}"
            );
            broker.unmovable_ids.lock().extend(message_ids.iter().cloned());
            return Ok(());
        }
    };

    let wire_name = broker.dialect.format_wire_name(queue);
    let unreadable_name = format!("{}{UNREADABLE_SUFFIX}", queue.name());
    let unreadable_queue = format!("{wire_name}{UNREADABLE_SUFFIX}");
    management.declare_queue(&unreadable_queue, &unreadable_queue, &unreadable_name).await?;

    let resource = format_queue_resource(&wire_name);
    for message_id in message_ids.iter().filter_map(|id| id.parse::<i64>().ok()) {
        management
            .invoke_operation(&resource, "moveMessage", json!([message_id, unreadable_queue]))
            .await?;
    }
    Ok(())
}

/// Waits until the broker has no connection with `session_id`.
pub(super) async fn wait_for_disconnect(broker: &BrokerContext, session_id: &str) -> Result<()> {
    let Ok(mut management) = HornetQManagement::open(broker).await? else {
        // The broker detects a lost connection within two heartbeat intervals.
        sleep(broker.url.heartbeat_interval * 2).await;
        return Ok(());
    };

    loop {
        let session_ids =
            management.invoke_operation(SERVER_RESOURCE, "listConnectionIDs", json!([])).await?;
        if !session_ids.as_array().is_some_and(|ids| ids.contains(&json!(session_id))) {
            return Ok(());
        }
        sleep(BROKER_POLL_INTERVAL).await;
    }
}
