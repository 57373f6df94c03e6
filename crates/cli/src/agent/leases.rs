//! Tracks the messages that are leased to clients, until each is settled or its lease expires.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use lina::{Failure, Received};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::shared_consumer::SharedConsumer;

const EXPIRY_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const SETTLE_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct Lease {
    pub delivery: Received,
    pub expires_at: Instant,
    /// Keeps the consumer open.
    pub _consumer: Arc<SharedConsumer>,
}

#[derive(Default)]
pub struct Leases {
    by_id: Mutex<HashMap<String, Lease>>,
    /// Wakes the expiry loop, which does not poll while there are no leases.
    lease_granted: Notify,
}

impl Leases {
    /// Stores `lease` and returns its id, which is unique and unguessable.
    pub fn grant_lease(&self, lease: Lease) -> String {
        let id = format!("{:032x}", rand::random::<u128>());
        self.by_id.lock().insert(id.clone(), lease);
        self.lease_granted.notify_one();
        id
    }

    /// Ends the lease and returns its delivery, which the caller must settle.
    pub fn take_delivery(&self, id: &str) -> Option<Received> {
        self.by_id.lock().remove(id).map(|lease| lease.delivery)
    }

    /// Returns false if there is no lease with this `id`.
    pub fn extend_lease(&self, id: &str, expires_at: Instant) -> bool {
        let mut leases = self.by_id.lock();
        let Some(lease) = leases.get_mut(id) else { return false };
        lease.expires_at = expires_at;
        true
    }

    /// Fails the delivery of each lease that expires.
    pub async fn run_expiry_loop(&self) -> ! {
        loop {
            if self.by_id.lock().is_empty() {
                self.lease_granted.notified().await;
            }
            sleep(EXPIRY_CHECK_INTERVAL).await;

            let now = Instant::now();
            let expired: Vec<_> =
                self.by_id.lock().extract_if(|_, lease| lease.expires_at <= now).collect();
            for (_, lease) in expired {
                lease.delivery.fail(Failure::retry("the lease expired"));
            }
        }
    }

    /// Drops every lease, which returns its message to the queue.
    pub fn release_all(&self) {
        self.by_id.lock().clear();
    }

    pub async fn wait_until_settled(&self) {
        while !self.by_id.lock().is_empty() {
            sleep(SETTLE_POLL_INTERVAL).await;
        }
    }
}
