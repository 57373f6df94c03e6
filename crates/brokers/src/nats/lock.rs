//! The lock that lets only one exclusive subscription pull from a queue.
//!
//! The lock is the last message on the queue's lock subject, in the control stream. Its body is a
//! subject on which the holder responds to liveness probes. If the holder does not respond, another
//! connection replaces the message with a compare-and-swap on its stream sequence.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use lina_core::Result;
use serde_json::Value;

use super::connection::{Connection, PeerStatus, SubscriptionId};
use super::control_stream::{CLOCK_SUBJECT, fetch_last_message, store_message};
use super::jetstream;
use super::queue::Queue;
use crate::common::{BROKER_POLL_INTERVAL, is_plain_address};

/// A holder that does not respond within this time is considered frozen or partitioned.
const HOLDER_RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);
/// Bounds the wait for open pull requests, because they may belong to a shared subscription.
const OPEN_PULL_TIMEOUT: Duration = Duration::from_secs(4);

/// Waits until `connection` holds the lock of `queue`. Returns true if no other client has an open
/// pull request by then. Clears `is_fetching` if another connection holds the lock.
pub(super) async fn acquire_lock(
    connection: &mut Connection,
    queue: &Queue,
    control_stream: &str,
    is_fetching: &AtomicBool,
) -> Result<bool> {
    let lock_subject = format!("_LINA.lock.{}", queue.consumer_path());
    let probe_subject = format!("{}-holder", connection.inbox);
    connection.subscribe(&probe_subject, SubscriptionId::LockHolder);

    loop {
        let lock_message = fetch_last_message(connection, control_stream, &lock_subject).await?;
        if is_holder_alive(connection, &lock_message).await? {
            is_fetching.store(false, Ordering::Relaxed);
        } else {
            let expected_sequence = lock_message["seq"].as_u64().unwrap_or(0);
            let headers = format!(
                "NATS/1.0\r\nNats-Expected-Last-Subject-Sequence: {expected_sequence}\r\n\r\n"
            );
            let stored_sequence =
                store_message(connection, &lock_subject, &headers, &probe_subject).await?;

            if let Some(sequence) = stored_sequence {
                connection.lock_sequence = sequence;
                // Another connection replaces this message only after a failed liveness probe.
                connection.subscribe(&lock_subject, SubscriptionId::LockChanges);
                if !connection.server.is_clustered
                    || is_last_writer(connection, control_stream, &lock_subject).await?
                {
                    return wait_for_open_pulls(connection, queue).await;
                }
                connection.unsubscribe(SubscriptionId::LockChanges);
            }
        }
        connection.idle_for(BROKER_POLL_INTERVAL).await?;
    }
}

async fn is_holder_alive(connection: &mut Connection, lock_message: &Value) -> Result<bool> {
    let body = jetstream::decode_base64(&lock_message["data"]);
    let probe_subject = String::from_utf8(body).unwrap_or_default();
    if !probe_subject.starts_with("_INBOX.") || !is_plain_address(&probe_subject) {
        return Ok(false);
    }
    Ok(connection.probe_peer(&probe_subject, HOLDER_RESPONSE_TIMEOUT).await? == PeerStatus::Alive)
}

/// Returns true if the last message on `lock_subject` is the one that `connection` stored.
///
/// A 2.9 cluster checks a write's expected sequence before it has applied earlier writes, so two
/// connections can both store the lock. The extra write is a barrier: the cluster applies any
/// competing write before it.
async fn is_last_writer(
    connection: &mut Connection,
    control_stream: &str,
    lock_subject: &str,
) -> Result<bool> {
    store_message(connection, CLOCK_SUBJECT, "", "").await?;
    let lock_message = fetch_last_message(connection, control_stream, lock_subject).await?;
    Ok(lock_message["seq"] == connection.lock_sequence)
}

/// Waits until the consumer has no open pull request, and returns false on timeout. An open request
/// of the previous holder would receive every second message.
async fn wait_for_open_pulls(connection: &mut Connection, queue: &Queue) -> Result<bool> {
    let started_at = Instant::now();
    while queue.ensure_consumer(connection).await?["num_waiting"].as_u64() > Some(0) {
        if started_at.elapsed() > OPEN_PULL_TIMEOUT {
            return Ok(false);
        }
        connection.idle_for(BROKER_POLL_INTERVAL).await?;
    }
    Ok(true)
}
