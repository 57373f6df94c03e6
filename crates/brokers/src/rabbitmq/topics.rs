//! Maps a topic to an exchange, and a topic's subscription to a queue that is bound to it.

use bytes::BufMut;
use lina_core::transport::TopicParts;
use lina_core::{Destination, ErrorKind, Result};

use super::connection::{Connection, NOT_FOUND};
use super::frames::method;
use super::table::put_short_string;
use super::{names, queues};

/// The exchange that routes a message to the queue whose name is the routing key.
pub(super) const DEFAULT_EXCHANGE: &str = "";

// The flags of `exchange.declare`.
const PASSIVE: u8 = 0b01;
const DURABLE: u8 = 0b10;

/// Returns the exchange and the routing key for `destination`.
pub(super) fn get_route(destination: &Destination) -> (&str, &str) {
    match destination.topic_parts() {
        Some(TopicParts { topic, subscription: None, .. }) => (topic, ""),
        _ => destination
            .exchange()
            .unwrap_or_else(|| (DEFAULT_EXCHANGE, names::get_queue_name(destination))),
    }
}

/// Appends the arguments of `exchange.declare`.
fn put_declare(out: &mut Vec<u8>, exchange: &str, flags: u8) {
    out.put_u16(0); // reserved
    put_short_string(out, exchange);
    put_short_string(out, "fanout");
    out.put_u8(flags);
    out.put_u32(0); // an empty argument table
}

pub(super) async fn exchange_exists(connection: &mut Connection, exchange: &str) -> Result<bool> {
    let put_request = |out: &mut Vec<u8>| put_declare(out, exchange, PASSIVE);
    match connection.try_call(method::EXCHANGE_DECLARE, put_request).await? {
        Ok(_) => Ok(true),
        Err(reason) if reason.code == NOT_FOUND => Ok(false),
        Err(reason) => Err(connection.create_close_error(&reason)),
    }
}

/// Declares a topic or a subscription. For an `exchange:` destination, only checks that it exists.
pub(super) async fn declare(connection: &mut Connection, destination: &Destination) -> Result<()> {
    let parent_topic = destination.topic();
    let (exchange, _) = get_route(parent_topic.as_ref().unwrap_or(destination));
    if !exchange_exists(connection, exchange).await? {
        if destination.exchange().is_some() {
            let cause = format_args!("there is no exchange {exchange}; create it on the broker");
            return Err(connection.create_error(ErrorKind::Refused, cause));
        }
        connection
            .call(method::EXCHANGE_DECLARE, |out| put_declare(out, exchange, DURABLE))
            .await?;
    }

    if parent_topic.is_some() {
        declare_bound_queue(connection, destination.name(), exchange).await?;
    }
    Ok(())
}

async fn declare_bound_queue(
    connection: &mut Connection,
    queue: &str,
    exchange: &str,
) -> Result<()> {
    let is_new_queue = queues::inspect(connection, queue).await?.is_none();
    queues::declare(connection, queue).await?;

    let put_bind = |out: &mut Vec<u8>| {
        out.put_u16(0); // reserved
        put_short_string(out, queue);
        put_short_string(out, exchange);
        // This binding key matches every routing key if an existing exchange has the type `topic`.
        put_short_string(out, "#");
        out.put_u8(0); // no-wait
        out.put_u32(0); // an empty argument table
    };
    match connection.try_call(method::QUEUE_BIND, put_bind).await? {
        Ok(_) => Ok(()),
        Err(reason) if is_new_queue => {
            // An unbound queue would look like a valid subscription, but would receive nothing.
            queues::delete(connection, queue).await?;
            Err(connection.create_close_error(&reason))
        }
        Err(reason) if reason.code == NOT_FOUND => Err(connection.create_close_error(&reason)),
        // A user with only the read permission cannot bind. An existing queue is assumed to be bound.
        Err(_) => Ok(()),
    }
}
