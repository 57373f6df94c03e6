//! A consumer with no credit, which makes a quorum queue's counts reliable.
//!
//! A quorum queue that has no leader reports stale counts, and a busy one reports zero messages and
//! consumers. A consumer that starts before the leader election also receives messages before those
//! of dead consumers are requeued. Lina therefore starts a probe consumer first. The probe receives
//! no message, only a leader accepts it, and every valid consumer count then includes it.
//!
//! RabbitMQ 3 supports a consumer with no credit in AMQP 0-9-1, and RabbitMQ 4 only in AMQP 1.0.
//!
//! Other queue types get no probe. Their counts are exact, and on RabbitMQ 3.10 a consumer with no
//! credit stalls, and then crashes, a classic queue that has a single active consumer.

use lina_core::transport::QueueInfo;
use lina_core::{ErrorKind, Result, Value};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::connection::{ACCESS_REFUSED, Connection, NOT_FOUND, PRECONDITION_FAILED};
use super::endpoint::Endpoint;
use super::frames::method;
use super::queue_type::{self, QueueType};
use super::table::{put_field, put_length_prefixed, put_short_string};
use super::{consume, queues};
use crate::amqp10;
use crate::amqp10::frames::{self, code};
use crate::amqp10::types::AmqpValue;
use crate::common::{BROKER_POLL_INTERVAL, generate_unique_name};
use crate::net::socket::Socket;

/// The AMQP 0-9-1 errors that a missing leader does not cause. A normal consumer gets them too.
const PERMANENT_REPLY_CODES: [u16; 3] = [ACCESS_REFUSED, NOT_FOUND, PRECONDITION_FAILED];
/// Like [`PERMANENT_REPLY_CODES`], for AMQP 1.0.
const PERMANENT_CONDITIONS: [&str; 3] =
    ["amqp:unauthorized-access", "amqp:not-found", "amqp:resource-locked"];
const MAX_INSPECT_ATTEMPTS: u32 = 25;

/// Dropping a probe closes its connection. The broker deletes an auto-delete queue with its last
/// consumer, so a subscription keeps the probe until its own consumer has started.
pub(super) enum ProbeConsumer {
    Amqp091(Box<Connection>),
    Amqp10(Box<Socket>),
    /// The queue needs no probe, or the broker does not allow one. Counts are not verified.
    Disabled,
}

impl ProbeConsumer {
    /// Starts a probe on a new connection, and returns when `queue` has a leader. `connection` only
    /// provides the broker's version.
    pub(super) async fn start(
        endpoint: &Endpoint,
        connection: &Connection,
        queue: &str,
        queue_type: QueueType,
    ) -> Result<Self> {
        match (queue_type, connection.major_version) {
            (QueueType::Quorum, Some(3)) => Self::start_amqp091(endpoint, queue).await,
            (QueueType::Quorum, Some(4..)) => Self::start_amqp10(endpoint, queue).await,
            _ => Ok(Self::Disabled),
        }
    }

    async fn start_amqp091(endpoint: &Endpoint, queue: &str) -> Result<Self> {
        let mut connection = Connection::open(endpoint).await?;
        let put_zero_credit = |out: &mut Vec<u8>| {
            put_short_string(out, "x-credit");
            out.push(b'F');
            put_length_prefixed(out, |out| {
                put_field(out, "credit", &Value::Integer(0));
                put_field(out, "drain", &Value::Bool(false));
            });
        };
        let put_request = |out: &mut Vec<u8>| {
            consume::put_consume(out, queue, consume::CONSUMER_TAG, put_zero_credit)
        };
        match connection.try_call(method::CONSUME, put_request).await? {
            Ok(_) => {}
            Err(reason) if PERMANENT_REPLY_CODES.contains(&reason.code) => {
                return Ok(Self::Disabled);
            }
            Err(reason) => return Err(connection.create_close_error(&reason)),
        }

        // The channel sends `basic.consume-ok` before the queue has accepted the consumer, but it
        // handles the next request only afterwards.
        queues::inspect(&mut connection, queue).await?;
        Ok(Self::Amqp091(Box::new(connection)))
    }

    async fn start_amqp10(endpoint: &Endpoint, queue: &str) -> Result<Self> {
        let mut socket = match amqp10::connect_and_authenticate(
            &endpoint.address,
            endpoint.credentials(),
            "EXTERNAL",
        )
        .await
        {
            // A gateway in front of the broker may support only AMQP 0-9-1.
            Err(error) if error.kind() == ErrorKind::Refused => return Ok(Self::Disabled),
            result => result?,
        };

        let hostname = format!("vhost:{}", endpoint.virtual_host);
        let open = amqp10::encode_open(&endpoint.address, &generate_unique_name(), &hostname);
        socket
            .write_queue
            .enqueue_unbounded([open, amqp10::encode_begin(), encode_attach(queue)].concat());
        socket.close_frame = frames::encode(code::CLOSE, |_| ());
        socket.start_heartbeats();

        let error_frame = loop {
            let expected_codes = [code::ATTACH, code::DETACH, code::END, code::CLOSE];
            let frame = amqp10::read_until_frame(&mut socket, &expected_codes).await?;
            if frame.descriptor != code::ATTACH {
                break frame;
            }
            // An `attach` with no source rejects the link, and a frame with the error follows.
            let [.., source] = frame.fields::<6>();
            if !matches!(source, AmqpValue::Null) {
                return Ok(Self::Amqp10(Box::new(socket)));
            }
        };

        let error_index = if error_frame.descriptor == code::DETACH { 2 } else { 0 };
        let error = error_frame.fields::<3>()[error_index];
        let [condition, description] =
            error.fields().map(|field| field.as_str().unwrap_or_default());
        if PERMANENT_CONDITIONS.contains(&condition) || description.contains("exclusive use") {
            return Ok(Self::Disabled);
        }
        Err(socket.create_error(ErrorKind::Unreachable, format_args!("{condition} {description}")))
    }

    /// Returns the counts of `queue`, excluding this probe. Retries while they are invalid.
    pub(super) async fn inspect_queue(
        &self,
        connection: &mut Connection,
        queue: &str,
    ) -> Result<Option<QueueInfo>> {
        let probe_count = if matches!(self, Self::Disabled) { 0 } else { 1 };
        for _ in 0..MAX_INSPECT_ATTEMPTS {
            let Some(info) = queues::inspect(connection, queue).await? else { return Ok(None) };
            if info.consumers >= Some(probe_count) || info.ready > 0 {
                let consumers = info.consumers.map(|total| total.saturating_sub(probe_count));
                return Ok(Some(QueueInfo { consumers, ..info }));
            }
            tokio::time::sleep(BROKER_POLL_INTERVAL).await;
        }

        let cause = format_args!(
            "{queue} reported no valid counts in {MAX_INSPECT_ATTEMPTS} attempts; it may be overloaded"
        );
        Err(connection.create_error(ErrorKind::Unreachable, cause))
    }

    /// Cancels the probe, and waits briefly until the consumer count of `queue` excludes it.
    pub(super) async fn stop(self, queue: String) {
        let _ = tokio::time::timeout(BROKER_POLL_INTERVAL * 5, self.cancel(&queue)).await;
    }

    async fn cancel(self, queue: &str) -> Result<()> {
        match self {
            Self::Amqp091(mut connection) => {
                connection.outgoing.enqueue(consume::encode_cancel()).await;
                queues::inspect(&mut connection, queue).await?;
                connection.close().await;
            }
            Self::Amqp10(mut socket) => {
                socket.write_queue.enqueue_unbounded(frames::encode(code::DETACH, |detach| {
                    detach.uint(0).bool(true); // handle, closed
                }));
                amqp10::read_until_frame(&mut socket, &[code::DETACH]).await?;
            }
            Self::Disabled => {}
        }
        Ok(())
    }
}

/// Encodes the `attach` of a receiver link from `queue`. A new link has no credit.
fn encode_attach(queue: &str) -> Vec<u8> {
    let address = format!("/queues/{}", utf8_percent_encode(queue, NON_ALPHANUMERIC));
    frames::encode(code::ATTACH, |attach| {
        // name, handle, role, snd-settle-mode, rcv-settle-mode
        attach.string("probe").uint(0).bool(true).ubyte(0).ubyte(0);
        attach.list(code::SOURCE, |source| {
            source.string(address);
        });
        attach.list(code::TARGET, |_| ());
    })
}

/// Returns reliable counts for a queue that has reported zero messages and consumers.
pub(super) async fn verify_zero_counts(
    endpoint: &Endpoint,
    connection: &mut Connection,
    queue: &str,
) -> Result<Option<QueueInfo>> {
    let queue_type = queue_type::detect_type(connection, queue).await?;
    let is_quorum = matches!(queue_type, Ok(QueueType::Quorum));
    if is_quorum && !queues::is_auto_delete(connection, queue).await? {
        let probe = ProbeConsumer::start(endpoint, connection, queue, QueueType::Quorum).await?;
        let result = probe.inspect_queue(connection, queue).await;
        probe.stop(queue.into()).await;
        if !matches!(result, Ok(Some(info)) if queues::has_zero_counts(info)) {
            return result;
        }
    }

    // A queue with a single active consumer does not count the inactive probe. `inspect_queue` has
    // then subtracted the active consumer, so the counts are read again without the probe.
    queues::inspect(connection, queue).await
}
