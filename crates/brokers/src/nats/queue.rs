//! Finds, creates and inspects the stream and the durable consumer that implement a queue.

use std::time::{Duration, Instant};

use lina_core::transport::QueueInfo;
use lina_core::{Destination, Error, ErrorKind, Result};
use serde_json::{Value, json};

use super::connection::{Connection, PeerStatus};
use super::jetstream::{call_api, create_stream, find_stream};
use super::names::{self, escape_name, matches_any_filter, matches_filter};
use super::route::Route;

/// The lease duration: a delivery returns to the queue this long after its last renewal.
const ACK_WAIT: Duration = Duration::from_secs(5);
const PRESENCE_TIMEOUT: Duration = Duration::from_secs(2);
const ATOMIC_BATCH_VERSION: (u32, u32) = (2, 12);
const FAST_BATCH_VERSION: (u32, u32) = (2, 14);

/// A destination's subject in one stream, and the name of its durable consumer.
pub(super) struct Queue {
    pub(super) destination: Destination,
    pub(super) route: Route,
    pub(super) stream: String,
    pub(super) consumer: String,
    /// Whether the stream deletes a message when it is acknowledged, and only then.
    has_work_queue_retention: bool,
    /// Whether the stream keeps a message only if a consumer's filter matches it.
    has_interest_retention: bool,
    /// Whether the consumer has Lina's default name, which implies that only Lina reads from it.
    has_default_consumer_name: bool,
    /// Whether this is a topic's subscription, whose consumer skips the messages that precede it.
    is_subscription: bool,
    /// Whether the stream also stores other subjects, so that the consumer needs a filter.
    is_stream_shared: bool,
    /// The stream's `consumer_limits.inactive_threshold`, which a new consumer cannot override.
    inactive_threshold: Option<Duration>,
    /// Whether this stream has only older dead letters, because new ones go to another stream.
    pub(super) is_superseded: bool,
}

impl Queue {
    /// Returns the `Queue` that new messages for `destination` are published to.
    pub(super) async fn find(
        connection: &mut Connection,
        destination: &Destination,
    ) -> Result<Option<Self>> {
        Ok(Self::find_all(connection, destination).await?.pop())
    }

    /// Returns a `Queue` for each stream that stores `destination`, oldest first. Only a
    /// dead-letter queue can have two: a shared stream that matches its name, and Lina's
    /// replacement for it.
    pub(super) async fn find_all(
        connection: &mut Connection,
        destination: &Destination,
    ) -> Result<Vec<Self>> {
        names::validate_name(destination.name())?;
        let mut queues = Vec::new();
        let subject = names::get_subject(destination);
        queues.extend(Self::find_by_subject(connection, destination, subject).await?);
        if let Some(subject) = names::get_reserved_subject(destination) {
            queues.extend(Self::find_by_subject(connection, destination, subject).await?);
        }

        if let [older_queue, _] = &mut queues[..] {
            older_queue.is_superseded = true;
        }
        Ok(queues)
    }

    async fn find_by_subject(
        connection: &mut Connection,
        destination: &Destination,
        subject: String,
    ) -> Result<Option<Self>> {
        let Some(stream) = find_stream(connection, &subject).await? else { return Ok(None) };
        let requested_at = Instant::now();
        let info = call_api(connection, &format!("STREAM.INFO.{stream}"), Value::Null).await?;
        let Some(info) = info else { return Ok(None) };
        let config = &info["config"];

        let subscription_name = destination.topic_parts().and_then(|parts| parts.subscription);
        let custom_consumer_name = match subscription_name {
            Some(name) => Some(escape_name(name)),
            None if destination.is_dead_letter_queue() => None,
            None => connection.address.get_option("group").map(String::from),
        };
        let inactive_nanos = config["consumer_limits"]["inactive_threshold"].as_u64();

        Ok(Some(Self {
            destination: destination.clone(),
            stream,
            has_default_consumer_name: custom_consumer_name.is_none(),
            consumer: custom_consumer_name
                .unwrap_or_else(|| format!("lina-{}", escape_name(destination.name()))),
            has_work_queue_retention: config["retention"] == "workqueue",
            has_interest_retention: config["retention"] == "interest",
            is_subscription: subscription_name.is_some(),
            is_stream_shared: config["subjects"] != json!([subject]),
            inactive_threshold: inactive_nanos.filter(|nanos| *nanos > 0).map(Duration::from_nanos),
            is_superseded: false,
            route: Route::new(subject, config, requested_at.elapsed()),
        }))
    }

    /// Like [`find`](Self::find), but fails if no stream stores `destination`.
    pub(super) async fn get(
        connection: &mut Connection,
        destination: &Destination,
    ) -> Result<Self> {
        Self::find(connection, destination)
            .await?
            .ok_or_else(|| create_missing_stream_error(connection, destination))
    }

    /// Like [`get`](Self::get), but prefers a superseded stream that still has dead letters.
    pub(super) async fn get_for_consuming(
        connection: &mut Connection,
        destination: &Destination,
    ) -> Result<Self> {
        for queue in Self::find_all(connection, destination).await? {
            if queue.is_superseded {
                let info = queue.inspect(connection).await?;
                if info.ready == 0 && info.held == Some(0) {
                    continue;
                }
            }
            return Ok(queue);
        }
        Err(create_missing_stream_error(connection, destination))
    }

    /// Creates the stream if it is missing, and the consumer if messages would be lost without it.
    /// Returns the route, or `None` if a cluster does not list the new stream yet.
    pub(super) async fn declare(
        connection: &mut Connection,
        destination: &Destination,
    ) -> Result<Option<Route>> {
        let is_topic = destination.topic_parts().is_some();
        let mut queue = Self::find(connection, destination).await?;
        let subject = names::get_subject(destination);
        let missing_subject = match &queue {
            None => Some(subject),
            // In a shared stream, dead letters would expire under that stream's limits, and its
            // other consumers would receive them.
            Some(queue) if queue.is_stream_shared && queue.route.subject == subject => {
                names::get_reserved_subject(destination)
            }
            Some(_) => None,
        };

        if let Some(subject) = missing_subject {
            let retention = if is_topic { "interest" } else { "workqueue" };
            let mut config = json!({ "retention": retention, "discard": "new" });
            if connection.server.version >= FAST_BATCH_VERSION {
                config["allow_batched"] = json!(true);
            } else if connection.server.version >= ATOMIC_BATCH_VERSION {
                config["allow_atomic"] = json!(true);
            }
            let stream = escape_name(destination.publish_name());
            create_stream(connection, &stream, &subject, config).await?;
            queue = Self::find_by_subject(connection, destination, subject).await?;
        }

        let queue = match queue {
            Some(queue) => queue,
            None if is_topic => return Err(create_missing_stream_error(connection, destination)),
            None => return Ok(None),
        };
        if queue.is_subscription || (!is_topic && queue.would_drop_messages(connection).await?) {
            queue.ensure_consumer(connection).await?;
        }
        Ok(Some(queue.route))
    }

    /// Returns true if the stream would confirm a message and drop it, because no consumer matches.
    pub(super) async fn would_drop_messages(&self, connection: &mut Connection) -> Result<bool> {
        Ok(self.has_interest_retention && self.count_consumers(connection).await? == 0)
    }

    /// Counts the durable consumers whose filter matches the queue's subject.
    pub(super) async fn count_consumers(&self, connection: &mut Connection) -> Result<u64> {
        let operation = format!("CONSUMER.LIST.{}", self.stream);
        let response = call_api(connection, &operation, Value::Null).await?.unwrap_or_default();
        let Some(consumers) = response["consumers"].as_array() else { return Ok(0) };

        let subject = &self.route.subject;
        let matches_subject = |config: &Value| match config["filter_subjects"].as_array() {
            Some(filters) => matches_any_filter(filters, subject),
            None => matches_filter(config["filter_subject"].as_str().unwrap_or(">"), subject),
        };
        let consumer_count = consumers
            .iter()
            .map(|consumer| &consumer["config"])
            .filter(|config| config["durable_name"].is_string() && matches_subject(config))
            .count();
        Ok(consumer_count as u64)
    }

    pub(super) async fn delete_stream(&self, connection: &mut Connection) -> Result<()> {
        if self.is_stream_shared {
            let cause = format_args!(
                "cannot delete the stream {}, because it also stores other subjects",
                self.stream
            );
            return Err(connection.create_error(ErrorKind::Unsupported, cause));
        }
        call_api(connection, &format!("STREAM.DELETE.{}", self.stream), Value::Null).await?;
        Ok(())
    }

    /// Returns `STREAM.CONSUMER`, which identifies the consumer in subjects.
    pub(super) fn consumer_path(&self) -> String {
        format!("{}.{}", self.stream, self.consumer)
    }

    /// Returns the subject on which every subscription of the queue responds to liveness probes.
    pub(super) fn presence_subject(&self) -> String {
        format!("_INBOX.lina.{}", self.consumer_path())
    }

    pub(super) async fn probe_other_subscriptions(
        &self,
        connection: &mut Connection,
    ) -> Result<PeerStatus> {
        connection.probe_peer(&self.presence_subject(), PRESENCE_TIMEOUT).await
    }

    /// Returns `None` if the consumer does not exist.
    pub(super) async fn fetch_consumer_info(
        &self,
        connection: &mut Connection,
    ) -> Result<Option<Value>> {
        call_api(connection, &format!("CONSUMER.INFO.{}", self.consumer_path()), Value::Null).await
    }

    /// Creates the consumer if it is missing, and returns its info. Fails if an existing consumer
    /// has an incompatible configuration.
    pub(super) async fn ensure_consumer(&self, connection: &mut Connection) -> Result<Value> {
        let Some(info) = self.fetch_consumer_info(connection).await? else {
            return self.create_consumer(connection).await;
        };

        let config = &info["config"];
        let is_push_consumer = config["deliver_subject"].is_string();
        let reads_only_queue_subject = match config["filter_subject"].as_str() {
            Some(filter) => filter == self.route.subject,
            None => !self.is_stream_shared,
        };
        if config["ack_policy"] != "explicit" || is_push_consumer || !reads_only_queue_subject {
            let cause = format_args!(
                "the consumer {} is incompatible: expected a pull consumer with explicit acks \
                 that reads only the subject {}",
                self.consumer, self.route.subject
            );
            return Err(connection.create_error(ErrorKind::Refused, cause));
        }
        Ok(info)
    }

    async fn create_consumer(&self, connection: &mut Connection) -> Result<Value> {
        // After the server deleted the consumer, an interest stream would drop the queue's
        // messages, and a subscription's next consumer would skip them.
        if let Some(threshold) = self.inactive_threshold
            && (self.has_interest_retention || self.is_subscription)
        {
            let cause = format_args!(
                "a consumer of {} would be deleted after {threshold:?} of inactivity, and its \
                 messages lost; remove consumer_limits.inactive_threshold from the stream {}",
                self.destination.name(),
                self.stream
            );
            return Err(connection.create_error(ErrorKind::Refused, cause));
        }

        let mut config = json!({
            "durable_name": self.consumer,
            "ack_policy": "explicit",
            "ack_wait": ACK_WAIT.as_nanos() as u64,
            "max_deliver": -1,
            "max_ack_pending": -1,
            "max_waiting": 10_000,
        });
        if self.is_subscription {
            config["deliver_policy"] = json!("new");
        }
        if self.is_stream_shared {
            config["filter_subject"] = json!(self.route.subject);
        }

        let operation = format!("CONSUMER.DURABLE.CREATE.{}", self.consumer_path());
        let arguments = json!({ "stream_name": self.stream, "config": config });
        call_api(connection, &operation, arguments).await?.ok_or_else(|| {
            let cause = format_args!("the stream {} no longer exists", self.stream);
            connection.create_error(ErrorKind::Unreachable, cause)
        })
    }

    /// Recreates the consumer, so that it restarts at the oldest unacknowledged message. Returns
    /// false without doing so if that could repeat acknowledged messages or affect other clients.
    pub(super) async fn try_rewind_consumer(&self, connection: &mut Connection) -> Result<bool> {
        if !self.has_work_queue_retention || !self.has_default_consumer_name {
            return Ok(false);
        }
        let operation = format!("CONSUMER.DELETE.{}", self.consumer_path());
        call_api(connection, &operation, Value::Null).await?;
        self.ensure_consumer(connection).await?;
        Ok(true)
    }

    pub(super) async fn inspect(&self, connection: &mut Connection) -> Result<QueueInfo> {
        let consumer_info = self.fetch_consumer_info(connection).await?.unwrap_or_default();
        let undelivered_count = consumer_info["num_pending"].as_u64().unwrap_or(0);
        let ack_pending_count = consumer_info["num_ack_pending"].as_u64().unwrap_or(0);
        let total_count = if consumer_info.is_null() || self.has_work_queue_retention {
            let operation = format!("STREAM.INFO.{}", self.stream);
            let arguments = json!({ "subjects_filter": self.route.subject });
            let info = call_api(connection, &operation, arguments).await?.unwrap_or_default();
            info["state"]["subjects"][&self.route.subject].as_u64().unwrap_or(0)
        } else {
            undelivered_count + ack_pending_count
        };

        // `num_ack_pending` includes a closed subscription's messages until they are redelivered.
        // If no subscription is alive, they are reported as ready.
        let is_held = ack_pending_count > 0
            && self.probe_other_subscriptions(connection).await? == PeerStatus::Alive;
        let unacked_count = if is_held { ack_pending_count } else { 0 };
        Ok(QueueInfo {
            ready: total_count.saturating_sub(unacked_count),
            held: Some(unacked_count),
            ..QueueInfo::default()
        })
    }
}

pub(super) fn create_missing_stream_error(
    connection: &Connection,
    destination: &Destination,
) -> Error {
    let cause = format_args!("no stream stores {}", destination.name());
    connection.create_error(ErrorKind::Unreachable, cause)
}
