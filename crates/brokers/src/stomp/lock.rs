//! The lock that allows only one ordered consumer of a HornetQ queue at a time.
//!
//! Each candidate subscribes to `QUEUE.lock`, and repeatedly sends a message of the same group to
//! that queue. The broker delivers all messages of a group to one subscriber until that subscriber
//! disconnects. The candidate that receives the messages has the lock.

use std::time::Duration;

use futures_util::FutureExt;
use lina_core::{Destination, Error, Result};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::connection::{AUTO_ACK, Connection};
use super::dialect::GROUP_HEADER;
use super::hornetq::{self, HornetQManagement};
use super::{BrokerContext, frames};
use crate::common::standby::PendingReturns;
use crate::common::{BROKER_POLL_INTERVAL, create_task_exited_error};

/// The maximum wait for other consumers that have no unacknowledged messages.
const CONSUMER_EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// Dropping this value releases the lock.
pub(super) struct ConsumerLock {
    /// Owns the lock's connection, discards its messages, and returns the error that ends it.
    reader_task: AbortOnDropHandle<Error>,
}

impl ConsumerLock {
    /// Waits for the lock of `queue`, and then for the broker to requeue the previous owner's
    /// messages.
    pub(super) async fn acquire(
        broker: &BrokerContext,
        queue: &Destination,
        pending_returns: &PendingReturns,
    ) -> Result<Self> {
        let lock_queue = Destination::Queue(format!("{}.lock", queue.name()).into());
        hornetq::declare_destination(broker, &lock_queue, None).await?;
        let wire_name = broker.dialect.format_wire_name(&lock_queue);
        let mut connection = Connection::open(broker).await?;
        connection.subscribe(&wire_name, &[AUTO_ACK]).await?;

        let mut probe = Vec::new();
        let headers = [("destination", wire_name.as_str()), (GROUP_HEADER, "lock")];
        frames::put_frame(&mut probe, "SEND", &headers);
        loop {
            connection.socket.write_queue.enqueue(probe.clone()).await;
            if let Ok(result) = timeout(BROKER_POLL_INTERVAL, connection.read_message()).await {
                result?;
                break;
            }
        }

        let reader_task = AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                if let Err(error) = connection.read_message().await {
                    return error;
                }
            }
        }));
        let _takeover_wait = pending_returns.begin_wait();
        wait_for_previous_owner(broker, queue).await?;
        Ok(Self { reader_task })
    }

    /// Fails if the lock's connection has ended, which releases the lock.
    pub(super) fn check_connection(&mut self) -> Result<()> {
        match (&mut self.reader_task).now_or_never() {
            Some(task_result) => Err(task_result.unwrap_or_else(create_task_exited_error)),
            None => Ok(()),
        }
    }
}

/// Waits until `queue` has no consumers and no unacknowledged messages, at which point the previous
/// owner's messages are requeued.
///
/// The broker may transfer the lock, but keep a killed owner's consumer until its heartbeat
/// timeout. The wait has a timeout, because the queue may also have unordered consumers.
async fn wait_for_previous_owner(broker: &BrokerContext, queue: &Destination) -> Result<()> {
    let started_at = Instant::now();
    let requeue_timeout = broker.url.heartbeat_interval * 3 + CONSUMER_EXIT_TIMEOUT * 2;
    let Ok(mut management) = HornetQManagement::open(broker).await? else {
        sleep(requeue_timeout).await;
        return Ok(());
    };

    let wire_name = broker.dialect.format_wire_name(queue);
    while let Some(info) = management.inspect_queue(&wire_name).await? {
        let elapsed = started_at.elapsed();
        let must_wait = if info.held > Some(0) {
            elapsed < requeue_timeout
        } else {
            info.consumers > Some(0) && elapsed < CONSUMER_EXIT_TIMEOUT
        };
        if !must_wait {
            break;
        }
        sleep(BROKER_POLL_INTERVAL / 4).await;
    }
    Ok(())
}
