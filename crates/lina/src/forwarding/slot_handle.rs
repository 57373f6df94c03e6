//! A spool slot that this process has locked, with its notifications and its maintenance task.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use lina_spool::{Seq, Slot};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::runtime::{RuntimeHandle, closed_error, run_disk_io};
use crate::storage::convert_spool_error;

/// A slot, shared by its writers, its forwarder and its maintenance task.
pub(crate) struct SlotHandle {
    pub(crate) slot: Slot,
    is_reader_waiting: AtomicBool,
    readable: Notify,
    preallocation_needed: Notify,
    eviction_needed: Notify,
    /// Whether the slot's files were recently found at their paths. Appending requires that.
    is_verified: AtomicBool,
    /// Whether the last check found that the files were deleted or moved.
    is_deleted: AtomicBool,
    /// Locked while messages are settled and counted, so that the counts are final after `close`.
    pub(super) settle_lock: Mutex<()>,
}

/// A maintenance operation that blocks on disk I/O.
type MaintenanceStep<T> = fn(&SlotHandle) -> lina_spool::Result<T>;

impl SlotHandle {
    pub(crate) fn new(slot: Slot) -> Arc<Self> {
        Arc::new(Self {
            slot,
            is_reader_waiting: AtomicBool::new(false),
            readable: Notify::new(),
            preallocation_needed: Notify::new(),
            eviction_needed: Notify::new(),
            is_verified: AtomicBool::new(true),
            is_deleted: AtomicBool::new(false),
            settle_lock: Mutex::new(()),
        })
    }

    /// If this is false, [`Self::verify_files`] must succeed before the next append.
    #[inline]
    pub(crate) fn is_verified(&self) -> bool {
        self.is_verified.load(Ordering::Relaxed)
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.is_deleted.load(Ordering::Relaxed)
    }

    /// Fails if the slot's files were deleted or moved, so that a later run would not find newly
    /// appended messages. It blocks on disk I/O.
    pub(crate) fn verify_files(&self) -> lina_spool::Result<()> {
        let result = self.slot.check_files_exist();
        let is_deleted = matches!(result, Err(lina_spool::Error::Deleted(_)));
        self.is_verified.store(result.is_ok(), Ordering::Relaxed);
        let was_deleted = self.is_deleted.swap(is_deleted, Ordering::Relaxed);
        if let Err(error) = &result
            && is_deleted
            && !was_deleted
        {
            tracing::error!("the spool rejects new messages: {error}");
        }
        result
    }

    #[inline]
    pub(crate) fn wake_reader(&self) {
        // The load avoids a write to the shared cache line when no reader is waiting.
        if self.is_reader_waiting.load(Ordering::SeqCst)
            && self.is_reader_waiting.swap(false, Ordering::SeqCst)
        {
            self.readable.notify_one();
        }
    }

    /// Waits until the record `seq` can be read.
    pub(super) async fn wait_until_written(&self, seq: Seq) {
        while self.slot.written_end() <= seq {
            self.is_reader_waiting.store(true, Ordering::SeqCst);
            // A writer may have called `wake_reader` before the flag was set.
            if self.slot.written_end() <= seq {
                self.readable.notified().await;
            }
        }
    }

    /// Wakes the maintenance task if the slot needs preallocation or page cache eviction.
    pub(crate) fn request_maintenance(&self) {
        if self.slot.needs_preallocation() {
            self.preallocation_needed.notify_one();
        }
        if self.slot.needs_eviction() {
            self.eviction_needed.notify_one();
        }
    }

    /// Closes the slot, and logs any error. It blocks on disk I/O.
    pub(crate) fn close(&self) {
        let result = run_disk_io(|| {
            let _settle_guard = self.settle_lock.lock();
            self.slot.close()
        });
        if let Err(error) = result {
            tracing::error!("cannot close the spool: {error}");
        }
    }

    /// Runs maintenance until the slot stops. A failed step is retried when it is next due.
    pub(crate) async fn run_maintenance(self: Arc<Self>, runtime: RuntimeHandle) {
        let sync_needed = Notify::new();
        let preallocation = self.run_on_notify(&self.preallocation_needed, runtime, |this| {
            this.slot.preallocate_segment()
        });
        let eviction =
            self.run_on_notify(&self.eviction_needed, runtime, |this| this.slot.evict_backlog());
        let sync = self.run_on_notify(&sync_needed, runtime, |this| this.slot.sync_backlog());
        tokio::select! {
            () = preallocation => {}
            () = eviction => {}
            () = sync => {}
            () = self.tick_periodically(&sync_needed, runtime) => {}
        }
    }

    async fn tick_periodically(self: &Arc<Self>, sync_needed: &Notify, runtime: RuntimeHandle) {
        let mut previous_positions = (0, 0);
        let mut idle_tick_count = 0_u32;
        while self.slot.check_running().is_ok() {
            let is_idle = idle_tick_count > Slot::IDLE_THRESHOLD_TICKS;
            tokio::time::sleep(if is_idle { get_idle_tick_delay() } else { Slot::TICK_INTERVAL })
                .await;

            let positions = (self.slot.written_end(), self.slot.cursor());
            if positions == previous_positions {
                idle_tick_count = idle_tick_count.saturating_add(1);
            } else {
                idle_tick_count = 0;
                previous_positions = positions;
            }

            if idle_tick_count > Slot::IDLE_THRESHOLD_TICKS + 1 {
                // The files of an idle slot are not polled. The next append verifies them.
                self.is_verified.store(false, Ordering::Relaxed);
            } else if self.run_step(runtime, Self::run_tick).await == Some(true) {
                sync_needed.notify_one();
            }
        }
    }

    /// Returns true if the backlog is due for a sync.
    fn run_tick(&self) -> lina_spool::Result<bool> {
        // The forwarder still reads the open files of a deleted slot, so maintenance continues.
        let _ = self.verify_files();
        self.slot.tick()
    }

    async fn run_on_notify(
        self: &Arc<Self>,
        trigger: &Notify,
        runtime: RuntimeHandle,
        step: MaintenanceStep<()>,
    ) {
        loop {
            trigger.notified().await;
            self.run_step(runtime, step).await;
        }
    }

    /// Runs `step` on a blocking thread. Returns `None` if it fails.
    async fn run_step<T: Send + 'static>(
        self: &Arc<Self>,
        runtime: RuntimeHandle,
        step: MaintenanceStep<T>,
    ) -> Option<T> {
        let this = self.clone();
        runtime.run_blocking(move || step(&this).map_err(convert_spool_error)).await.ok()
    }
}

/// Returns the time until the next idle tick. Idle ticks are less frequent, and are aligned across
/// slots so that the process wakes once for all of them.
fn get_idle_tick_delay() -> Duration {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    let period = Slot::TICK_INTERVAL * 4;
    period.mul_f64(1.0 - EPOCH.elapsed().div_duration_f64(period).fract())
}

/// The orphan and overflow slots to close when the client closes. The list is `None` after that.
#[derive(Clone)]
pub(crate) struct OpenSlots(Arc<Mutex<Option<Vec<Weak<SlotHandle>>>>>);

impl Default for OpenSlots {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Some(Vec::new()))))
    }
}

impl OpenSlots {
    /// Returns a handle to `slot`. After [`Self::close_all`], it closes `slot` and fails.
    pub(super) fn register(&self, slot: Slot) -> lina_core::Result<Arc<SlotHandle>> {
        let handle = SlotHandle::new(slot);
        let Some(handles) = &mut *self.0.lock() else {
            handle.close();
            return Err(closed_error());
        };
        // Remove the handles that have been dropped.
        handles.retain(|handle| handle.strong_count() > 0);
        handles.push(Arc::downgrade(&handle));
        Ok(handle)
    }

    pub(super) fn is_closed(&self) -> bool {
        self.0.lock().is_none()
    }

    pub(super) fn close_all(&self) {
        let handles = self.0.lock().take().unwrap_or_default();
        for handle in handles.iter().filter_map(Weak::upgrade) {
            handle.close();
        }
    }
}
