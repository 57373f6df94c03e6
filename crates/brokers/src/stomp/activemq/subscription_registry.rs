//! The registry of a topic's subscriptions on ActiveMQ Classic.
//!
//! A STOMP client cannot list the subscriptions of a topic. Each subscription therefore stores its
//! name as a message in the queue `lina.subscriptions.TOPIC`.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use lina_core::{Destination, Error, ErrorKind, Result};

use super::{browse_queue, encode_touch};
use crate::stomp::connection::{Connection, RECEIPT};
use crate::stomp::{BrokerContext, frames};

/// A topic's queues are restored before a batch if the publisher was idle for this long.
const RESTORE_AFTER_IDLE: Duration = Duration::from_millis(20);
/// The interval between restores while the publisher is not idle. It can be longer, because a queue
/// that receives messages is not inactive.
const RESTORE_INTERVAL: Duration = Duration::from_millis(500);

fn format_registry_wire_name(topic: &Destination) -> String {
    let topic_name = topic.topic_parts().map_or(topic.name(), |parts| parts.topic);
    format!("/queue/lina.subscriptions.{topic_name}")
}

/// Adds `subscription` to the registry of `topic` unless it is listed, and closes `connection`.
pub(super) async fn register_subscription(
    broker: &BrokerContext,
    mut connection: Connection,
    topic: &Destination,
    subscription: &Destination,
) -> Result<()> {
    let entry = subscription.name().as_bytes();
    if !list_entries(broker, topic).await?.contains(entry) {
        let registry = format_registry_wire_name(topic);
        let headers = [("destination", registry.as_str()), ("persistent", "true"), RECEIPT];
        let mut request = Vec::new();
        frames::put_command(&mut request, "SEND", &headers);
        frames::put_body(&mut request, entry);
        connection.send_with_receipt(request).await?;
    }
    connection.close().await
}

/// Like [`read_entries`], on a new connection.
pub(super) async fn list_entries(
    broker: &BrokerContext,
    topic: &Destination,
) -> Result<HashSet<Vec<u8>>> {
    read_entries(&mut Connection::open(broker).await?, topic).await
}

/// Returns the distinct entries in the registry of `topic`, without validating them.
async fn read_entries(
    connection: &mut Connection,
    topic: &Destination,
) -> Result<HashSet<Vec<u8>>> {
    let mut entries = HashSet::new();
    browse_queue(connection, &format_registry_wire_name(topic), |frame| {
        entries.insert(frame.body.to_vec());
    })
    .await?;
    Ok(entries)
}

/// Returns `None` unless `entry` is the name of a subscription of `topic`.
fn parse_entry(entry: &[u8], topic: &Destination) -> Option<Destination> {
    let subscription = Destination::from_subscription_name(str::from_utf8(entry).ok()?)?;
    (subscription.topic().as_ref() == Some(topic)).then_some(subscription)
}

/// Recreates the queues of a topic's registered subscriptions before a publisher sends to the
/// topic.
///
/// A virtual topic copies a message only to the queues that exist. The broker deletes an empty
/// queue under `gcInactiveDestinations`, and loses a new, empty queue if the broker is killed.
#[derive(Default)]
pub(crate) struct SubscriptionRestorer {
    /// Separate from the publisher's connection, because the broker may close a connection after it
    /// denies access.
    connection: Option<Connection>,
    /// The topic and the time of the last restore.
    last_restore: Option<(Destination, Instant)>,
    last_batch_end: Option<Instant>,
    /// The names of the topics and subscriptions that the user has no permission to read.
    denied_names: HashSet<String>,
}

impl SubscriptionRestorer {
    pub(crate) fn record_batch_end(&mut self) {
        self.last_batch_end = Some(Instant::now());
    }

    pub(crate) async fn restore_queues(
        &mut self,
        broker: &BrokerContext,
        topic: &Destination,
    ) -> Result<()> {
        if !self.is_restore_due(topic) {
            return Ok(());
        }

        let Some(mut connection) = self.take_connection(broker, topic).await? else {
            return Ok(());
        };
        let entries = match read_entries(&mut connection, topic).await {
            Ok(entries) => entries,
            Err(error) => return self.handle_access_error(topic, error),
        };
        connection.unsubscribe_all().await?;
        self.connection = Some(connection);

        for queue in entries.iter().filter_map(|entry| parse_entry(entry, topic)) {
            let Some(mut connection) = self.take_connection(broker, &queue).await? else {
                continue;
            };
            let request = encode_touch(&broker.dialect.format_wire_name(&queue), &[RECEIPT]);
            match connection.send_with_receipt(request).await {
                Ok(()) => self.connection = Some(connection),
                Err(error) => self.handle_access_error(&queue, error)?,
            }
        }
        self.last_restore = Some((topic.clone(), Instant::now()));
        Ok(())
    }

    fn is_restore_due(&self, topic: &Destination) -> bool {
        let was_idle = self.last_batch_end.is_none_or(|end| end.elapsed() >= RESTORE_AFTER_IDLE);
        was_idle
            || self.last_restore.as_ref().is_none_or(|(last_topic, restored_at)| {
                last_topic != topic || restored_at.elapsed() >= RESTORE_INTERVAL
            })
    }

    /// Takes the cached connection, or opens one. Returns `None` if the broker has denied access to
    /// `destination`.
    async fn take_connection(
        &mut self,
        broker: &BrokerContext,
        destination: &Destination,
    ) -> Result<Option<Connection>> {
        if self.denied_names.contains(destination.name()) {
            return Ok(None);
        }
        match self.connection.take() {
            Some(connection) => Ok(Some(connection)),
            None => Connection::open(broker).await.map(Some),
        }
    }

    /// If the broker denied access, logs `error` and excludes `destination` from later restores.
    /// Returns any other error.
    fn handle_access_error(&mut self, destination: &Destination, error: Error) -> Result<()> {
        if error.kind() != ErrorKind::Refused {
            return Err(error);
        }
        tracing::warn!("cannot recreate deleted subscription queues for {destination}: {error}");
        self.denied_names.insert(destination.name().to_owned());
        Ok(())
    }
}
