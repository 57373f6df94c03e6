//! Maps Lina's destinations to Artemis addresses and queues.
//!
//! A queue is an anycast address, and a topic is a multicast address. Artemis reads `a::b` as the
//! queue `b` of the address `a`, and calls that form a fully qualified queue name.

use lina_core::Destination;

const QUEUE_SEPARATOR: &str = "::";

/// The names that a destination has on the broker.
pub(super) struct QualifiedName<'a> {
    pub(super) address: &'a str,
    /// `None` if the destination does not select one queue of `address`.
    pub(super) queue: Option<&'a str>,
}

impl<'a> QualifiedName<'a> {
    pub(super) fn from_destination(destination: &'a Destination) -> Self {
        let name = destination.name();
        if let Some(parts) = destination.topic_parts() {
            let queue = parts.subscription.is_some().then_some(name);
            return Self { address: parts.topic, queue };
        }
        match name.split_once(QUEUE_SEPARATOR) {
            Some((address, queue)) => Self { address, queue: Some(queue) },
            None => Self { address: name, queue: None },
        }
    }
}

/// Returns the address of a link's source or target: `ADDRESS` or `ADDRESS::QUEUE`.
pub(super) fn format_terminus_address(destination: &Destination) -> String {
    let QualifiedName { address, queue } = QualifiedName::from_destination(destination);
    match queue {
        Some(queue) => format!("{address}{QUEUE_SEPARATOR}{queue}"),
        None => address.to_owned(),
    }
}

/// Returns true if the name of `destination` has the form `ADDRESS::QUEUE`.
pub(super) fn is_fully_qualified(destination: &Destination) -> bool {
    destination.name().contains(QUEUE_SEPARATOR)
}

/// Returns true for `ADDRESS::QUEUE.dead`. The broker would also distribute the messages of
/// `ADDRESS` to that queue, so the queue has a filter that matches only messages sent to it by
/// name.
pub(super) fn is_filtered_dead_letter_queue(destination: &Destination) -> bool {
    destination.is_dead_letter_queue() && is_fully_qualified(destination)
}

/// Returns the reason if Artemis would not parse `name` as exactly one destination.
pub(super) fn find_name_error(name: &str) -> Option<&'static str> {
    if name.contains(['*', '#']) {
        return Some("'*' and '#' are wildcards");
    }
    if name.contains('?') {
        return Some("'?' starts the address's parameters");
    }
    let (address, queue) = name.split_once(QUEUE_SEPARATOR)?;
    let is_malformed = address.is_empty() || queue.is_empty() || queue.contains(QUEUE_SEPARATOR);
    is_malformed.then_some("'::' must separate one address from one queue")
}
