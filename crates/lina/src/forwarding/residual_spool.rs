//! Forwards the messages that remain in a queue's spool after the queue stops using a spool.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use lina_core::{Destination, Result};
use lina_spool::{Seq, SlotView};

use super::{ForwardingStatus, OrphanForwarder};
use crate::context::Context;
use crate::storage::QueueSpool;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// On a ring, the first round may move messages to an overflow spool. The second waits for those.
const ROUND_COUNT: usize = 2;

/// Returns once the spooled messages are settled, so that no new message is published before them.
pub(super) async fn forward_residual_spool(
    context: &Context,
    destination: &Destination,
    status: &Arc<ForwardingStatus>,
) {
    let Ok(data_directory) = context.data_directory() else { return };
    let key = context.create_spool_key(destination);
    let spool = key.locate_spool(data_directory);
    let queue_spool = QueueSpool::new(&context.queue_configs, key, spool.clone());

    let mut orphan_forwarder = None;
    for _ in 0..ROUND_COUNT {
        // Messages that a running process appends after this point are not awaited.
        let end_seqs: HashMap<PathBuf, Seq> = list_backlogged_slots(context, &queue_spool)
            .await
            .iter()
            .map(|view| (view.directory().into(), view.unsettled_range().end))
            .collect();
        if end_seqs.is_empty() {
            return;
        }

        orphan_forwarder.get_or_insert_with(|| {
            OrphanForwarder::start(context, spool.clone(), destination.clone(), status.clone())
        });
        let has_awaited_messages = |view: &SlotView| {
            end_seqs
                .get(view.directory())
                .is_some_and(|end_seq| view.unsettled_range().start < *end_seq)
        };
        while list_backlogged_slots(context, &queue_spool).await.iter().any(has_awaited_messages) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

async fn list_backlogged_slots(context: &Context, spool: &QueueSpool) -> Vec<SlotView> {
    let spool = spool.clone();
    let views: Result<_> = context.runtime.run_blocking(move || spool.list_slot_views()).await;
    // An unreadable spool must not block a queue that no longer uses one.
    let mut views = views.unwrap_or_default();
    views.retain(|view| view.unsettled_count() > 0);
    views
}
