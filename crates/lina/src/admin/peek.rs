//! Visits the first messages of a queue on each of its nodes, without consuming them.

use std::ops::ControlFlow;

use lina_core::{Message, Result};

use super::browser::{BrowseMode, QueueBrowser};
use crate::context::Context;
use crate::node::filter_for_subscription;

pub(crate) async fn peek_messages(
    context: &Context,
    queue: &str,
    limit: u64,
    mut visit: impl FnMut(&Message) -> ControlFlow<()>,
) -> Result<()> {
    let queue = context.topology.parse_source(queue)?;
    let mut remaining_count = limit;
    for node in context.topology.wait_for_source_nodes(&queue).await? {
        let open =
            QueueBrowser::open(context, node, BrowseMode::Peek, queue.clone(), remaining_count);
        let Some(mut browser) = open.await? else { continue };

        while remaining_count > 0
            && let Some(batch) = browser.receive_batch().await?
        {
            let flow = batch
                .iter()
                .filter_map(|delivery| filter_for_subscription(&queue, delivery.message.clone()))
                .try_for_each(|message| visit(&message));
            remaining_count = match flow {
                ControlFlow::Continue(()) => remaining_count.saturating_sub(batch.len() as u64),
                ControlFlow::Break(()) => 0,
            };
        }

        browser.close().await?;
        if remaining_count == 0 {
            break;
        }
    }
    Ok(())
}
