//! Declares, inspects and deletes queues.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, Bytes};
use lina_core::transport::QueueInfo;
use lina_core::{ErrorKind, Result, Value};

use super::connection::{CloseReason, Connection, NOT_FOUND, PRECONDITION_FAILED};
use super::frames::method;
use super::table::{
    put_field, put_length_prefixed, put_short_string, put_text_field, take_short_string,
};

/// RabbitMQ waits this long for a quorum queue's counts, and then responds with zeros.
const BROKER_COUNT_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_INSPECT_ATTEMPTS: u32 = 4;

// The flags of `queue.declare`.
const PASSIVE: u8 = 0b001;
const DURABLE: u8 = 0b010;
const EXCLUSIVE: u8 = 0b100;

pub(super) const DELIVERY_LIMIT: &str = "x-delivery-limit";
/// The value of [`DELIVERY_LIMIT`] that Lina uses for no limit. RabbitMQ 3.10 does not support -1.
pub(super) const MAX_DELIVERY_LIMIT: u32 = i32::MAX as u32;

pub(super) type Arguments = BTreeMap<String, Value>;

#[derive(Clone, Copy)]
pub(super) enum DeclareMode {
    /// Returns the counts of an existing queue, and creates nothing.
    Passive,
    /// A durable quorum queue with the arguments from [`create_default_arguments`].
    Quorum,
    /// A durable classic queue with no other arguments.
    Classic,
    /// A classic queue that only this connection can use, and that is deleted when it closes.
    Exclusive,
}

/// The arguments of `queue.declare-ok`.
pub(super) struct DeclareResponse {
    pub(super) name: String,
    pub(super) info: QueueInfo,
}

impl DeclareResponse {
    pub(super) fn decode(mut arguments: Bytes) -> Self {
        let name = take_short_string(&mut arguments).unwrap_or_default();
        let ready = arguments.try_get_u32().unwrap_or(0).into();
        let consumers = arguments.try_get_u32().unwrap_or(0).into();
        Self { name, info: QueueInfo { ready, consumers: Some(consumers), ..QueueInfo::default() } }
    }
}

/// Appends the arguments of `queue.declare`.
pub(super) fn put_declare(out: &mut Vec<u8>, name: &str, mode: DeclareMode) {
    out.put_u16(0); // reserved
    put_short_string(out, name);
    out.put_u8(match mode {
        DeclareMode::Passive => PASSIVE,
        DeclareMode::Quorum | DeclareMode::Classic => DURABLE,
        DeclareMode::Exclusive => EXCLUSIVE,
    });
    put_length_prefixed(out, |out| match mode {
        DeclareMode::Passive => {}
        DeclareMode::Classic | DeclareMode::Exclusive => {
            put_text_field(out, "x-queue-type", "classic")
        }
        DeclareMode::Quorum => put_arguments(out, &create_default_arguments()),
    });
}

/// Returns the arguments of the queues that Lina creates.
pub(super) fn create_default_arguments() -> Arguments {
    Arguments::from([
        ("x-queue-type".into(), "quorum".into()),
        ("x-overflow".into(), "reject-publish".into()),
        // From RabbitMQ 4.0 the default is 20.
        (DELIVERY_LIMIT.into(), MAX_DELIVERY_LIMIT.into()),
        // A client cannot extend the ack timeout, so it is set to 24 days. 3.10 ignores this argument.
        ("x-consumer-timeout".into(), i32::MAX.into()),
    ])
}

fn put_arguments(out: &mut Vec<u8>, arguments: &Arguments) {
    for (name, value) in arguments {
        put_field(out, name, value);
    }
}

/// Declares a durable queue with exactly `arguments`. The inner error is the broker's rejection.
pub(super) async fn declare_with_arguments(
    connection: &mut Connection,
    name: &str,
    arguments: &Arguments,
) -> Result<Result<(), CloseReason>> {
    let put_request = |out: &mut Vec<u8>| {
        out.put_u16(0); // reserved
        put_short_string(out, name);
        out.put_u8(DURABLE);
        put_length_prefixed(out, |out| put_arguments(out, arguments));
    };
    let response = connection.try_call(method::QUEUE_DECLARE, put_request).await?;
    Ok(response.map(|_| ()))
}

/// Sends one `queue.declare`. The inner error is the broker's rejection.
pub(super) async fn try_declare(
    connection: &mut Connection,
    name: &str,
    mode: DeclareMode,
) -> Result<Result<DeclareResponse, CloseReason>> {
    let response =
        connection.try_call(method::QUEUE_DECLARE, |out| put_declare(out, name, mode)).await?;
    Ok(response.map(DeclareResponse::decode))
}

/// Returns the queue's counts, or `None` if it does not exist. The counts of a quorum queue can be
/// stale without a [`ProbeConsumer`](super::probe_consumer::ProbeConsumer).
pub(super) async fn inspect(connection: &mut Connection, name: &str) -> Result<Option<QueueInfo>> {
    let mut attempt_count = 0;
    loop {
        let requested_at = Instant::now();
        let info = match try_declare(connection, name, DeclareMode::Passive).await? {
            Ok(response) => response.info,
            Err(reason) if reason.code == NOT_FOUND => return Ok(None),
            Err(reason) => return Err(connection.create_close_error(&reason)),
        };

        attempt_count += 1;
        if !has_timed_out(info, requested_at) || attempt_count == MAX_INSPECT_ATTEMPTS {
            return Ok(Some(info));
        }
    }
}

/// Returns true if `info` may be the zeros that RabbitMQ reports for a busy quorum queue.
fn has_timed_out(info: QueueInfo, requested_at: Instant) -> bool {
    has_zero_counts(info) && requested_at.elapsed() >= BROKER_COUNT_TIMEOUT
}

pub(super) fn has_zero_counts(info: QueueInfo) -> bool {
    info.ready == 0 && info.consumers == Some(0)
}

/// Creates a quorum queue, unless a queue of any type named `name` exists.
pub(super) async fn declare(connection: &mut Connection, name: &str) -> Result<()> {
    if inspect(connection, name).await?.is_some() {
        return Ok(());
    }

    match try_declare(connection, name, DeclareMode::Quorum).await? {
        Ok(_) => Ok(()),
        Err(reason) if reason.code == PRECONDITION_FAILED => match inspect(connection, name).await?
        {
            // Another client has created the queue since the first check.
            Some(_) => Ok(()),
            None => Err(connection.create_error(ErrorKind::Refused, reason.text)),
        },
        Err(reason) => Err(connection.create_close_error(&reason)),
    }
}

pub(super) async fn delete(connection: &mut Connection, name: &str) -> Result<()> {
    let put_request = |out: &mut Vec<u8>| {
        out.put_u16(0); // reserved
        put_short_string(out, name);
        out.put_u8(0); // if-unused, if-empty, no-wait
    };
    connection.call(method::QUEUE_DELETE, put_request).await?;
    Ok(())
}

/// Returns true if the arguments of the existing queue `name` are known to set no delivery limit.
///
/// AMQP does not expose a queue's arguments, but a redeclare succeeds only with equal ones.
pub(super) async fn has_no_delivery_limit(connection: &mut Connection, name: &str) -> Result<bool> {
    match try_declare(connection, name, DeclareMode::Quorum).await? {
        Ok(_) => Ok(true),
        Err(reason) if reason.code == PRECONDITION_FAILED => {
            Ok(try_declare(connection, name, DeclareMode::Classic).await?.is_ok())
        }
        Err(reason) => Err(connection.create_close_error(&reason)),
    }
}

/// Returns true if the broker may delete the existing queue `name` with its last consumer. Only a
/// classic queue can have this property.
pub(super) async fn is_auto_delete(connection: &mut Connection, name: &str) -> Result<bool> {
    let Err(reason) = try_declare(connection, name, DeclareMode::Quorum).await? else {
        return Ok(false);
    };
    let inequivalent_argument = reason.text.split('\'').nth(1);
    Ok(matches!(inequivalent_argument, Some("durable" | "auto_delete")))
}
