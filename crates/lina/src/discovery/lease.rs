//! Renews an etcd lease in the background.

use std::time::Duration;

use lina_core::Result;
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::etcd::{EtcdClient, LeaseId};

const RENEWALS_PER_TTL: u32 = 5;

/// A lease that is renewed until it is revoked or expires. Dropping it revokes the lease in the
/// background, unless the process exits first.
pub(super) struct LeaseKeepAlive {
    pub(super) id: LeaseId,
    renewal_task: JoinHandle<()>,
    stop_guard: DropGuard,
}

impl LeaseKeepAlive {
    pub(super) async fn grant(etcd: &mut EtcdClient, ttl: Duration) -> Result<Self> {
        let id = etcd.grant_lease(ttl).await?;
        let stop_token = CancellationToken::new();
        let stop_guard = stop_token.clone().drop_guard();

        let mut etcd = etcd.clone();
        let renewal_task = tokio::spawn(async move {
            let renewal = renew_until_expired(&mut etcd, id, ttl);
            if stop_token.run_until_cancelled(renewal).await.is_none() {
                // If this fails, the lease expires after `ttl`.
                let _ = etcd.revoke_lease(id).await;
            }
        });
        Ok(Self { id, renewal_task, stop_guard })
    }

    pub(super) fn has_expired(&self) -> bool {
        self.renewal_task.is_finished()
    }

    /// Revokes the lease, and waits until that request has succeeded or failed.
    pub(super) async fn revoke(self) {
        drop(self.stop_guard);
        let _ = self.renewal_task.await;
    }
}

/// Returns when etcd reports that the lease has expired. A failed request is retried.
async fn renew_until_expired(etcd: &mut EtcdClient, id: LeaseId, ttl: Duration) {
    loop {
        tokio::time::sleep(ttl / RENEWALS_PER_TTL).await;
        if let Ok(false) = etcd.renew_lease(id).await {
            return;
        }
    }
}
