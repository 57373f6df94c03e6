//! The names of the headers that carry a message's fields on RabbitMQ, NATS and Kafka.

pub(crate) const KEY: &str = "lina-key";
pub(crate) const ID: &str = "lina-id";
pub(crate) const CREATED: &str = "lina-created";
pub(crate) const EXPIRES: &str = "lina-expires";
/// The milliseconds until a request's deadline, measured when the request was sent.
pub(crate) const REMAINING_TIME: &str = "lina-budget-ms";
pub(crate) const PRIORITY: &str = "lina-priority";
/// The prefix that escapes a user's header whose name Lina or the broker reserves.
pub(crate) const ESCAPE_PREFIX: &str = "lina-header-";
