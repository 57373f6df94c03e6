//! Finds and creates durable queues without the management API, using durable subscription links.
//!
//! If an ordinary link auto-creates a queue, the broker auto-deletes that queue when it is empty
//! and unused. The queue of a durable link is not auto-deleted. If the container id is empty, that
//! queue's name is the link name.

use std::sync::Arc;

use lina_core::{ErrorKind, Result};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::connection::Connection;
use super::link::LinkKind;
use crate::common::error_condition::ErrorCondition;
use crate::net::url::BrokerUrl;

const EMPTY_CONTAINER_ID: &str = "";

/// Returns true if `queue` exists. Does not create the queue or receive any message.
pub(super) async fn has_queue(broker_url: &Arc<BrokerUrl>, queue: &str) -> Result<bool> {
    // Closing the link would delete the queue, so the connection is dropped without `close`.
    let mut connection = Connection::open_with_id(broker_url, EMPTY_CONTAINER_ID).await?;
    match connection.attach_link(LinkKind::ExistingDurable(queue)).await {
        Ok(_) => Ok(true),
        Err(error) if ErrorCondition::DestinationNotFound.is_cause_of(&error) => Ok(false),
        // The broker looks up the queue before it checks permissions and the consumer limit.
        Err(error) if error.kind() == ErrorKind::Refused => Ok(true),
        Err(error) => Err(error),
    }
}

/// Creates the multicast queue `queue` on `address`, unless it exists.
pub(super) async fn create_queue(
    broker_url: &Arc<BrokerUrl>,
    address: &str,
    queue: &str,
) -> Result<()> {
    // A new durable link would replace an existing queue that has a filter.
    if has_queue(broker_url, queue).await? {
        return Ok(());
    }

    let mut connection = Connection::open_with_id(broker_url, EMPTY_CONTAINER_ID).await?;
    connection.attach_link(LinkKind::NewDurable { address, queue }).await?;

    let mut probe = Connection::open_with_id(broker_url, EMPTY_CONTAINER_ID).await?;
    let created_queue = probe.attach_link(LinkKind::ExistingDurable(queue)).await?.source_address;
    if created_queue == queue {
        return Ok(());
    }

    // With `amqpUseCoreSubscriptionNaming`, the broker escapes the name. Closing both links deletes
    // the queue with the escaped name.
    probe.close().await?;
    connection.close().await
}

/// Returns the name of the queue that marks `queue` as a priority queue. The result contains no
/// character that the broker escapes or treats as a separator in a link name.
pub(super) fn format_priority_marker(queue: &str) -> String {
    format!("lina-priority-{}", utf8_percent_encode(queue, NON_ALPHANUMERIC))
}
