//! Validates names for RabbitMQ, and derives the names of a queue's auxiliary queues.

use lina_core::{Destination, Error, Result};

const MAX_NAME_BYTES: usize = 255;
/// Only the broker can create a queue with this prefix.
const RESERVED_PREFIX: &str = "amq.";
/// The prefixes of server-named queues.
const SERVER_NAMED_PREFIXES: [&str; 2] = ["amq.gen-", "amq.rabbitmq.reply-to."];

pub(super) fn validate_name(destination: &Destination) -> Result<()> {
    let name = destination.name();
    let (exchange, key) = destination.exchange().unwrap_or(("", name));
    // The broker removes CR and LF from a name, which would then name another queue.
    if exchange.len().max(key.len()) > MAX_NAME_BYTES || name.contains(['\r', '\n']) {
        return Err(Error::invalid(format_args!(
            "invalid name {name:?} for RabbitMQ: expected at most {MAX_NAME_BYTES} bytes, with no \
             line break"
        )));
    }

    let is_server_named = SERVER_NAMED_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
    if name.starts_with(RESERVED_PREFIX) && !is_server_named {
        return Err(Error::invalid(format_args!(
            "invalid queue name {name:?}: RabbitMQ reserves the prefix {RESERVED_PREFIX:?}; to send \
             to an exchange, use exchange:{name}/KEY"
        )));
    }
    Ok(())
}

/// Returns the broker's name for `queue`. It differs only for the dead-letter queue of a
/// server-named queue, which cannot be created with the reserved prefix.
pub(super) fn get_queue_name(queue: &Destination) -> &str {
    let name = queue.name();
    if queue.is_dead_letter_queue() { strip_reserved_prefix(name) } else { name }
}

/// Returns the name of a queue that Lina creates for `queue`, such as its lock.
pub(super) fn derive_name(queue: &str, suffix: &str) -> String {
    Destination::append_suffix(strip_reserved_prefix(queue), suffix)
}

fn strip_reserved_prefix(name: &str) -> &str {
    name.strip_prefix(RESERVED_PREFIX).unwrap_or(name)
}
