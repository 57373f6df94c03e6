//! The open send paths of one client, by destination.

use std::collections::HashMap;
use std::sync::Arc;

use lina_core::{Destination, Result};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use super::send_path::SendPath;
use crate::context::{Context, OwnedContext};
use crate::forwarding::Backlog;

const MAX_CLOSE_THREADS: usize = 32;

/// A destination's send path, which is set once it is open. Each producer holds a reference to the
/// entry, which prevents [`SendPathTable::close_unused`] from closing it.
#[derive(Default)]
pub(super) struct SendPathEntry(OnceCell<OpenSendPath>);

struct OpenSendPath {
    path: SendPath,
    /// Stops the path's background tasks.
    stop: CancellationToken,
}

impl SendPathEntry {
    fn path(&self) -> Option<&SendPath> {
        self.0.get().map(|open| &open.path)
    }

    /// Stops the path's tasks and closes its spool. It blocks on disk I/O.
    fn close(&self) {
        if let Some(open) = self.0.get() {
            open.stop.cancel();
            open.path.close();
        }
    }
}

#[derive(Default)]
pub(crate) struct SendPathTable(Mutex<HashMap<Destination, Arc<SendPathEntry>>>);

impl SendPathTable {
    pub(crate) fn for_client(context: &OwnedContext) -> Arc<Self> {
        context.get_service(Arc::default)
    }

    /// Closes every path, and returns the backlogs that remain. It blocks on disk I/O.
    pub(crate) fn close_all(&self) -> Vec<Backlog> {
        let paths = self.list_paths();
        let remaining_paths = Mutex::new(paths.iter());
        let take_next_path = || remaining_paths.lock().next();
        let close_remaining = || {
            while let Some(path) = take_next_path() {
                path.close();
            }
        };
        // Closing a spool takes a few syncs, and a disk can serve several spools concurrently.
        std::thread::scope(|scope| {
            for _ in 1..paths.len().min(MAX_CLOSE_THREADS) {
                // If a thread cannot be started, the other threads close its share.
                let _ = std::thread::Builder::new().spawn_scoped(scope, close_remaining);
            }
            close_remaining();
        });
        paths.iter().filter_map(SendPath::read_final_backlog).collect()
    }

    /// Returns the entry and the path of `destination`, and opens the path if necessary.
    pub(super) async fn get_or_open(
        &self,
        context: &Context,
        destination: &Destination,
    ) -> Result<(Arc<SendPathEntry>, SendPath)> {
        let (entry, replaced_entry) = self.get_or_insert_entry(destination);
        if let Some(replaced_entry) = replaced_entry {
            context.runtime.tokio_handle().spawn_blocking(move || replaced_entry.close());
        }
        let open_path = async || -> Result<OpenSendPath> {
            let context = context.create_child();
            let path = SendPath::open(&context, destination.clone()).await?;
            Ok(OpenSendPath { path, stop: context.stop_token })
        };
        let path = entry.0.get_or_try_init(open_path).await?.path.clone();
        Ok((entry, path))
    }

    /// Returns the entry of `destination`, and the entry that it replaced, if any. An entry is
    /// replaced if its spool was deleted, but only once it is drained: otherwise new messages could
    /// be published before the ones that it is still forwarding.
    fn get_or_insert_entry(
        &self,
        destination: &Destination,
    ) -> (Arc<SendPathEntry>, Option<Arc<SendPathEntry>>) {
        let mut entries = self.0.lock();
        let entry = entries.entry(destination.clone()).or_default();
        let is_obsolete = entry.path().is_some_and(|path| path.is_deleted() && path.is_drained());
        let replaced_entry = is_obsolete.then(|| std::mem::take(entry));
        (entry.clone(), replaced_entry)
    }

    pub(crate) fn has_spool_path(&self, destination: &Destination) -> bool {
        let entries = self.0.lock();
        entries
            .get(destination)
            .is_some_and(|entry| matches!(entry.path(), Some(SendPath::Spool(_))))
    }

    pub(crate) fn list_paths(&self) -> Vec<SendPath> {
        self.0.lock().values().filter_map(|entry| entry.path().cloned()).collect()
    }

    /// Closes the paths that no producer refers to and that have no messages to forward. It blocks
    /// on disk I/O.
    pub(crate) fn close_unused(&self) {
        let is_unused = |entry: &mut Arc<SendPathEntry>| {
            Arc::get_mut(entry).is_some_and(|entry| entry.path().is_none_or(SendPath::is_drained))
        };
        let mut candidates = Vec::new();
        for (destination, entry) in self.0.lock().iter_mut() {
            if is_unused(entry) {
                candidates.push((destination.clone(), entry.path().cloned()));
            }
        }

        for (destination, path) in candidates {
            // This check reads the disk, so it runs without the lock.
            if path.is_some_and(|path| path.has_backlog_on_disk()) {
                continue;
            }
            let mut entries = self.0.lock();
            if entries.get_mut(&destination).is_some_and(is_unused)
                && let Some(entry) = entries.remove(&destination)
            {
                drop(entries);
                entry.close();
            }
        }
    }
}

impl Drop for SendPathTable {
    // The spools are closed synchronously, so that a client that is opened next treats their
    // messages as those of an earlier run, and forwards them first.
    fn drop(&mut self) {
        self.close_all();
    }
}
