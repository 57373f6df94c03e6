//! Forwards the messages that exited processes have left in the spools.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use lina_core::{Destination, Result};

use super::SpoolHandle;
use super::spool::list_spools;
use crate::context::OwnedContext;
use crate::forwarding::{Backlog, ForwardingStatus, OrphanForwarder};
use crate::producer::SendPathTable;

pub(crate) fn start_drain(context: &OwnedContext, queue: Option<&str>) -> Result<Drain> {
    let queue_filter = queue.map(|queue| context.topology.parse_destination(queue)).transpose()?;
    let mut drain = Drain { queue_filter, ..Drain::for_client(context) };
    drain.refresh()?;
    Ok(drain)
}

/// Forwards the messages that exited processes have left in the spools, until it is dropped. See
/// [`Lina::drain`](crate::Lina::drain).
#[must_use]
pub struct Drain {
    spools: Vec<DrainingSpool>,
    /// `None` selects all queues.
    queue_filter: Option<Destination>,
    context: OwnedContext,
}

struct DrainingSpool {
    handle: SpoolHandle,
    status: Arc<ForwardingStatus>,
    /// `None` while a producer of this client forwards the spool instead.
    forwarder: Option<OrphanForwarder>,
}

impl Drain {
    /// Creates a drain that has no spools yet.
    pub(crate) fn for_client(context: &OwnedContext) -> Self {
        Self { spools: Vec::new(), queue_filter: None, context: context.clone() }
    }

    /// Scans the data directory, and starts forwarding the spools that are not forwarded yet.
    ///
    /// It fails if the broker does not support the queue of a spool. The other spools are still
    /// forwarded.
    pub fn refresh(&mut self) -> Result<()> {
        self.add_new_spools()?;

        let mut result = Ok(());
        self.spools.retain_mut(|spool| match spool.ensure_forwarding(&self.context) {
            Ok(()) => true,
            Err(error) => {
                result = Err(error);
                false
            }
        });
        result
    }

    fn add_new_spools(&mut self) -> Result<()> {
        let mut new_handles = list_spools(&self.context)?;
        let added_queues: HashSet<_> =
            self.spools.iter().map(|spool| spool.handle.queue()).collect();
        new_handles.retain(|handle| {
            handle.target() == self.context.topology.target
                && self.queue_filter.as_ref().is_none_or(|queue| handle.has_queue(queue))
                && !added_queues.contains(handle.queue())
        });

        for handle in new_handles {
            let status = ForwardingStatus::with_metrics(&handle.inner.key);
            self.spools.push(DrainingSpool { handle, status, forwarder: None });
        }
        Ok(())
    }

    /// Returns the backlog of each spool. [`Backlog::waiting`] includes the messages that running
    /// producers are forwarding.
    pub fn backlogs(&self) -> Result<Vec<Backlog>> {
        let mut backlogs = Vec::new();
        for DrainingSpool { handle, status, .. } in &self.spools {
            let waiting_count =
                handle.inner.list_slot_views()?.iter().map(|view| view.unsettled_count()).sum();
            backlogs.push(status.to_backlog(handle.queue().to_owned(), waiting_count));
        }
        Ok(backlogs)
    }

    /// Stops forwarding, and returns the final backlog of each spool.
    pub fn finish(self) -> Result<Vec<Backlog>> {
        for forwarder in self.spools.iter().filter_map(|spool| spool.forwarder.as_ref()) {
            forwarder.close();
        }
        self.backlogs()
    }
}

impl fmt::Debug for Drain {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let queues: Vec<_> = self.spools.iter().map(|spool| spool.handle.queue()).collect();
        formatter
            .debug_struct("Drain")
            .field("target", &self.context.topology.target)
            .field("queues", &queues)
            .finish_non_exhaustive()
    }
}

impl DrainingSpool {
    fn ensure_forwarding(&mut self, context: &OwnedContext) -> Result<()> {
        if self.forwarder.is_some() {
            return Ok(());
        }
        let destination = context.topology.parse_destination(self.handle.queue())?;
        // An open producer already forwards the orphaned slots of its spool.
        if !SendPathTable::for_client(context).has_spool_path(&destination) {
            let spool = self.handle.inner.spool.clone();
            self.forwarder =
                Some(OrphanForwarder::start(context, spool, destination, self.status.clone()));
        }
        Ok(())
    }
}
