//! The lock that allows one exclusive subscription of a queue to consume at a time.
//!
//! Quorum queues ignore the exclusive flag of `basic.consume`, so an exclusive queue serves as the
//! lock. If the cluster member that hosts an exclusive queue dies, the queue stays locked until that
//! member restarts. A lock therefore has several queue names. A connection holds the lock if it owns
//! one of these queues and no live connection owns another.

use std::time::Duration;

use lina_core::Result;
use tokio::time::{sleep, timeout};

use super::connection::{Connection, RESOURCE_LOCKED};
use super::queues::{self, DeclareMode};
use super::{Node, names};
use crate::common::BROKER_POLL_INTERVAL;

const LOCK_SUFFIXES: [&str; 3] = [".lock", ".lock2", ".lock3"];
/// A passive declare of a queue on a dead cluster member gets no response for a minute. After this
/// time, the member is considered dead.
const DEAD_MEMBER_TIMEOUT: Duration = Duration::from_secs(4);
/// The timeout of each ownership check in [`try_acquire`], which runs while a subscription opens.
const INITIAL_CHECK_TIMEOUT: Duration = Duration::from_secs(1);

/// Checks whether exclusive queues have an owner. It uses its own connection, because a connection
/// is unusable after a request on it has timed out.
pub(super) struct LockProbe<'a> {
    node: &'a Node,
    connection: Option<Connection>,
}

impl<'a> LockProbe<'a> {
    pub(super) fn new(node: &'a Node) -> Self {
        Self { node, connection: None }
    }

    /// Returns true if a connection to a live cluster member may own the exclusive queue `name`.
    pub(super) async fn is_held_by_live_connection(&mut self, name: &str) -> Result<bool> {
        let endpoint = &self.node.endpoint;
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => Connection::open(endpoint).await?,
        };

        let request = queues::try_declare(&mut connection, name, DeclareMode::Passive);
        if let Ok(response) = timeout(DEAD_MEMBER_TIMEOUT, request).await {
            self.connection = Some(connection);
            return Ok(response?.is_err_and(|reason| reason.code == RESOURCE_LOCKED));
        }

        // The timeout shows that the queue's member is dead only if the connected member responds.
        match timeout(DEAD_MEMBER_TIMEOUT / 4, Connection::open(endpoint)).await {
            Ok(new_connection) => {
                self.connection = Some(new_connection?);
                Ok(false)
            }
            Err(_) => Ok(true),
        }
    }

    /// Returns true if a live connection owns any of `names`, or if `check_timeout` elapses.
    async fn is_any_held(
        &mut self,
        names: impl Iterator<Item = &String>,
        check_timeout: Duration,
    ) -> Result<bool> {
        let check_all = async {
            for name in names {
                if self.is_held_by_live_connection(name).await? {
                    return Ok(true);
                }
            }
            Ok(false)
        };
        timeout(check_timeout, check_all).await.unwrap_or(Ok(true))
    }
}

/// Acquires the lock of `queue` for `connection` if it is free. Returns true on success.
pub(super) async fn try_acquire(
    connection: &mut Connection,
    node: &Node,
    queue: &str,
) -> Result<bool> {
    try_acquire_with_timeout(connection, &mut LockProbe::new(node), queue, INITIAL_CHECK_TIMEOUT)
        .await
}

/// Waits until `connection` holds the lock of `queue`.
pub(super) async fn acquire(connection: &mut Connection, node: &Node, queue: &str) -> Result<()> {
    let mut probe = LockProbe::new(node);
    while !try_acquire_with_timeout(connection, &mut probe, queue, Duration::MAX).await? {
        // The jitter prevents two contenders from colliding repeatedly.
        sleep(BROKER_POLL_INTERVAL.mul_f64(rand::random_range(0.5..1.5))).await;
    }
    Ok(())
}

async fn try_acquire_with_timeout(
    connection: &mut Connection,
    probe: &mut LockProbe<'_>,
    queue: &str,
    check_timeout: Duration,
) -> Result<bool> {
    let lock_names = LOCK_SUFFIXES.map(|suffix| names::derive_name(queue, suffix));
    if probe.is_any_held(lock_names.iter(), check_timeout).await? {
        return Ok(false);
    }

    for lock_name in &lock_names {
        match queues::try_declare(connection, lock_name, DeclareMode::Exclusive).await? {
            Err(reason) if reason.code == RESOURCE_LOCKED => continue,
            Err(reason) => return Err(connection.create_close_error(&reason)),
            Ok(_) => {}
        }

        // A contender may have declared another of the names since the first check.
        let other_names = lock_names.iter().filter(|name| *name != lock_name);
        if probe.is_any_held(other_names, check_timeout).await? {
            queues::delete(connection, lock_name).await?;
            return Ok(false);
        }
        return Ok(true);
    }
    Ok(false)
}
