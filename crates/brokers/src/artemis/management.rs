//! The operations that use the management API, and their fallbacks if the user has no permission.

mod client;

use std::sync::Arc;
use std::time::Duration;

use lina_core::transport::{Order, QueueInfo};
use lina_core::{Destination, Result};
use serde_json::json;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::names::QualifiedName;
use super::{Artemis, durable};
use crate::common::BROKER_POLL_INTERVAL;
use crate::common::management::ManagementClient;
use crate::common::management::priority::PRIORITY_MARKER_SUFFIX;
use crate::common::management::settings::{self, AddressSettings};
use crate::common::standby::PendingReturns;
use crate::net::url::BrokerUrl;
use client::{ArtemisManagement, BROKER_RESOURCE, MULTICAST, NO_FILTER};

/// The maximum wait of [`wait_for_no_consumers`].
const CONSUMER_EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// Creates `destination`, and its priority marker if `order` is [`Order::Priority`]. Without
/// management, only subscriptions and markers can be created.
pub(super) async fn declare_destination(
    broker_url: &Arc<BrokerUrl>,
    destination: &Destination,
    order: Option<Order>,
) -> Result<()> {
    let QualifiedName { address, queue } = QualifiedName::from_destination(destination);
    let name = destination.name();
    let marker_address = format!("{address}{PRIORITY_MARKER_SUFFIX}");
    let marker_queue =
        (order == Some(Order::Priority)).then(|| durable::format_priority_marker(name));

    match ArtemisManagement::open(broker_url).await? {
        Ok(mut management) => {
            management.declare_destination(destination).await?;
            if let Some(marker_queue) = marker_queue {
                management
                    .create_queue(&marker_address, &marker_queue, MULTICAST, NO_FILTER)
                    .await?;
            }
            management.close().await
        }
        Err(error) => {
            crate::common::warn_management_unavailable(&error);
            if destination.topic_parts().is_some()
                && let Some(subscription_queue) = queue
            {
                durable::create_queue(broker_url, address, subscription_queue).await?;
            }
            let Some(marker_queue) = marker_queue else { return Ok(()) };
            durable::create_queue(broker_url, &marker_address, &marker_queue)
                .await
                .map_err(|error| error.context(format_args!("cannot declare the order of {name}")))
        }
    }
}

/// Fails if an interrupted browse of `destination` would count towards a delivery limit.
pub(super) async fn prepare_browse(
    broker_url: &Arc<BrokerUrl>,
    destination: &Destination,
) -> Result<()> {
    let mut management = ArtemisManagement::open(broker_url).await??;
    let address = QualifiedName::from_destination(destination).address;
    settings::prepare_browse(&mut management, address, destination.name()).await?;
    management.close().await
}

/// The settings of a queue that apply to requeued messages.
#[derive(Default)]
pub(super) struct RedeliveryPolicy {
    pub(super) delivery_limit: Option<u32>,
    /// A task that counts as a pending return while the queue has messages in a redelivery delay.
    _delay_monitor: Option<AbortOnDropHandle<()>>,
}

pub(super) async fn read_redelivery_policy(
    broker: &Artemis,
    destination: &Destination,
    pending_returns: &PendingReturns,
) -> Result<RedeliveryPolicy> {
    let Ok(mut management) = ArtemisManagement::open(&broker.url).await? else {
        let delivery_limit = broker.assumed_delivery_limit;
        return Ok(RedeliveryPolicy { delivery_limit, _delay_monitor: None });
    };

    let address = QualifiedName::from_destination(destination).address;
    let settings = AddressSettings::read_for_address(&mut management, address).await?;
    settings.validate_delivery_limit(&management, destination.name())?;
    let delivery_limit = settings.get_delivery_limit();

    if let Some(max_delay) = settings.get_max_redelivery_delay()
        && let Some(resource) = management.find_queue_resource(destination).await?
    {
        let monitor = pending_returns.spawn_wait(async move {
            management.wait_until_zero(&resource, "scheduledCount", max_delay).await;
        });
        return Ok(RedeliveryPolicy { delivery_limit, _delay_monitor: Some(monitor) });
    }
    management.close().await?;
    Ok(RedeliveryPolicy { delivery_limit, _delay_monitor: None })
}

pub(super) async fn delete_queue(broker_url: &Arc<BrokerUrl>, queue: &str) -> Result<()> {
    let mut management = ArtemisManagement::open(broker_url).await??;
    let remove_consumers = true;
    let auto_delete_address = true;
    let arguments = json!([queue, remove_consumers, auto_delete_address]);
    management.invoke_operation(BROKER_RESOURCE, "destroyQueue", arguments).await?;
    management.invoke_operation(BROKER_RESOURCE, "removeAddressSettings", json!([queue])).await?;
    management.close().await
}

pub(super) async fn inspect_destination(
    broker_url: &Arc<BrokerUrl>,
    destination: &Destination,
) -> Result<Option<QueueInfo>> {
    let mut management = ArtemisManagement::open(broker_url).await??;
    let info = management.inspect_destination(destination).await?;
    management.close().await?;
    Ok(info)
}

/// Waits until the consumer count of `queue` is 0, at which point the previous ordered consumer's
/// messages are requeued. The wait has a timeout, because the queue may also have unordered
/// consumers.
pub(super) async fn wait_for_no_consumers(
    broker_url: &Arc<BrokerUrl>,
    queue: &Destination,
) -> Result<()> {
    let Ok(mut management) = ArtemisManagement::open(broker_url).await? else {
        sleep(CONSUMER_EXIT_TIMEOUT).await;
        return Ok(());
    };

    let poll_consumer_count = async {
        while let Some(info) = management.inspect_destination(queue).await?
            && info.consumers > Some(0)
        {
            sleep(BROKER_POLL_INTERVAL / 4).await;
        }
        Ok(())
    };
    timeout(CONSUMER_EXIT_TIMEOUT, poll_consumer_count).await.unwrap_or(Ok(()))
}
