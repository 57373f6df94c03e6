//! Determines a quorum queue's delivery limit when its messages are redelivered.
//!
//! The queue counts each requeue of a message, and drops the message when the count exceeds the
//! limit. A consumer therefore dead-letters the message shortly before that. The consumer does not
//! lower its prefetch, because the messages that it then requeued would follow those that were
//! requeued earlier, which would reorder keys.

use std::sync::Arc;

use lina_core::{Error, ErrorKind, Result, Value};

use super::connection::Connection;
use super::queues::{self, DELIVERY_LIMIT, MAX_DELIVERY_LIMIT};
use super::{Node, limit_probe};

/// The limit of a queue with no argument and no policy, from RabbitMQ 4.0.
const DEFAULT_LIMIT: u32 = 20;
/// A probe creates a queue, which is too expensive for the redeliveries after an ordinary restart.
const MIN_COUNT_FOR_PROBE: u32 = 3;
const MAX_PROBED_LIMIT: u32 = 1024;
/// Exceeds the number of arguments that a quorum queue can have.
const MAX_DECLARE_COUNT: usize = 20;

/// The arguments of a queue that affect its delivery limit.
#[derive(Clone, Copy, Default)]
struct DeclaredLimit {
    /// The value of `x-delivery-limit`.
    argument: Option<u32>,
    /// If true, the broker dead-letters a message at the limit, so Lina does not.
    has_dead_letter_exchange: bool,
}

/// Detects the deliveries of one queue that are close to its delivery limit.
pub(super) struct LimitGuard {
    node: Arc<Node>,
    queue: String,
    /// The limit of a queue with no argument on this broker.
    default_limit: Option<u32>,
    declared: Option<DeclaredLimit>,
    limit: Option<u32>,
    /// The delivery count at which the next probe runs.
    next_probe_count: u32,
}

impl LimitGuard {
    pub(super) fn new(node: Arc<Node>, connection: &Connection, queue: &str) -> Self {
        Self {
            node,
            queue: queue.to_owned(),
            default_limit: connection.is_at_least(4, 0).then_some(DEFAULT_LIMIT),
            declared: None,
            limit: None,
            next_probe_count: MIN_COUNT_FOR_PROBE,
        }
    }

    /// Returns true if [`Self::look_up_limit`] must run before `delivery_count` is checked.
    #[inline]
    pub(super) fn needs_lookup(&self, delivery_count: u32) -> bool {
        delivery_count > 0 && (self.declared.is_none() || delivery_count >= self.next_probe_count)
    }

    pub(super) async fn look_up_limit(&mut self, delivery_count: u32) {
        let declared = self.load_declared_limit().await;
        if declared.has_dead_letter_exchange {
            self.limit = None;
            self.next_probe_count = u32::MAX;
        }
        if delivery_count < self.next_probe_count {
            return;
        }

        // Even counts skip the probe, so that a process that is always killed before a probe ends
        // still makes progress. The margin below every limit over 5 includes an odd count.
        if delivery_count > 4
            && delivery_count.is_multiple_of(2)
            && self.check_count(delivery_count).is_none()
        {
            self.next_probe_count = delivery_count + 1;
            return;
        }

        let max_limit = delivery_count.saturating_mul(2).min(MAX_PROBED_LIMIT);
        self.next_probe_count = if max_limit < MAX_PROBED_LIMIT {
            delivery_count + delivery_count / 2
        } else {
            u32::MAX
        };
        match limit_probe::measure_limit(&self.node, &self.queue, declared.argument, max_limit)
            .await
        {
            Ok(Some(limit)) => {
                self.limit = Some(limit);
                self.next_probe_count = u32::MAX;
            }
            // A policy may have raised the default.
            Ok(None) => self.limit = declared.argument,
            Err(error) => tracing::warn!(
                queue = self.queue,
                "cannot check whether a policy sets a delivery limit: {error}"
            ),
        }
    }

    /// Reads the queue's arguments on the first call, and initializes `limit` from them.
    async fn load_declared_limit(&mut self) -> DeclaredLimit {
        if let Some(declared) = self.declared {
            return declared;
        }

        // An error does not fail the subscription, because that would requeue every message again.
        let declared = read_declared_limit(&self.node, &self.queue).await.unwrap_or_else(|error| {
            tracing::warn!(
                queue = self.queue,
                "cannot read {DELIVERY_LIMIT}; assuming the broker's default: {error}"
            );
            DeclaredLimit::default()
        });
        self.declared = Some(declared);
        self.limit = declared.argument.or(self.default_limit);
        declared
    }

    /// Returns the reason to dead-letter a message if its `delivery_count` is close to the limit.
    #[inline]
    pub(super) fn check_count(&self, delivery_count: u32) -> Option<Error> {
        let limit = self.limit?;
        // The margin allows for crashes before the dead letter is confirmed.
        let margin = limit / 4;
        if delivery_count == 0 || delivery_count < limit - margin {
            return None;
        }

        Some(Error::new(
            ErrorKind::DeliveryLimit,
            format_args!(
                "the message was requeued {delivery_count} times, and the delivery limit is {limit}"
            ),
        ))
    }
}

/// Reads the arguments of `queue`, which AMQP does not expose.
///
/// A declare with different arguments fails, and the error contains the current value of the first
/// one that differs. This function repeats the declare with each reported value, until the declare
/// succeeds or the error names `x-delivery-limit`.
async fn read_declared_limit(node: &Node, queue: &str) -> Result<DeclaredLimit> {
    let mut connection = Connection::open(&node.endpoint).await?;
    let mut declared = DeclaredLimit::default();
    let mut arguments = queues::create_default_arguments();
    for _ in 0..MAX_DECLARE_COUNT {
        let response = queues::declare_with_arguments(&mut connection, queue, &arguments).await?;
        let Err(reason) = response else {
            declared.argument = Some(MAX_DELIVERY_LIMIT);
            break;
        };
        let Some((name, current_value)) = parse_inequivalent_argument(&reason.text) else {
            return Err(connection.create_close_error(&reason));
        };

        if name == DELIVERY_LIMIT {
            // A negative value means no limit.
            let to_limit = |number: i64| u32::try_from(number).unwrap_or(MAX_DELIVERY_LIMIT);
            declared.argument = current_value.and_then(|value| value.as_i64()).map(to_limit);
            break;
        }
        declared.has_dead_letter_exchange |= name == "x-dead-letter-exchange";
        match current_value {
            Some(value) => arguments.insert(name.to_owned(), value),
            None => arguments.remove(name),
        };
    }

    connection.close().await;
    Ok(declared)
}

/// Parses the text of an `inequivalent arg` error. Returns the argument's name, and its current value
/// if the queue has one.
fn parse_inequivalent_argument(text: &str) -> Option<(&str, Option<Value>)> {
    let name = text.split('\'').nth(1).filter(|name| name.starts_with("x-"))?;
    let (_, current) = text.rsplit_once(" but current is ")?;
    if current == "none" {
        return Some((name, None));
    }

    let current = current.strip_prefix("the value ").unwrap_or(current);
    let (quoted, type_name) = current.rsplit_once(" of type ").unwrap_or((current, ""));
    let text = quoted.strip_prefix('\'')?.strip_suffix('\'')?;
    let value = match (type_name, text.parse::<i64>()) {
        ("'bool'", _) => Value::Bool(text == "true"),
        ("'longstr'", _) | (_, Err(_)) => text.into(),
        (_, Ok(number)) => Value::Integer(number),
    };
    Some((name, Some(value)))
}
