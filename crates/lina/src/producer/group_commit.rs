//! Group commit: one sync at a time, which covers every message appended before it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use lina_core::{Error, Result};
use lina_spool::{Seq, Slot};
use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use super::commit_scheduler::CommitScheduler;
use crate::forwarding::SlotHandle;
use crate::runtime::RuntimeHandle;
use crate::storage::convert_spool_error;

/// While the average sync is faster than this, a single sender commits on its own thread. Switching
/// to another thread and back would add a third to the latency of each send.
const INLINE_SYNC_THRESHOLD_MICROS: u64 = 400;
/// Samples are clamped to this value, so that one slow sync has little effect on the average.
const MAX_SYNC_SAMPLE_MICROS: u64 = 4 * INLINE_SYNC_THRESHOLD_MICROS;
const SENDS_PER_YIELD: u64 = 8;
const COMMIT_DELAY_POLL_INTERVAL: Duration = Duration::from_micros(40);

pub(super) struct GroupCommitter {
    handle: Arc<SlotHandle>,
    runtime: RuntimeHandle,
    /// Whether a thread is committing. It checks for uncommitted records after it clears the flag.
    is_committing: AtomicBool,
    commit_finished: Notify,
    /// One more than the highest sequence number that a sender has waited for.
    awaited_end_seq: AtomicU64,
    /// Ends the wait for the idle commit interval. Its mutex is `scheduler`.
    commit_requested: Condvar,
    scheduler: Mutex<CommitScheduler>,
    /// Whether the last commit covered one message, and no other was appended meanwhile.
    has_single_sender: AtomicBool,
    /// An exponential moving average.
    average_sync_micros: AtomicU64,
    failed_commit_count: AtomicU64,
    last_commit_error: Mutex<Option<Error>>,
}

impl GroupCommitter {
    pub(super) fn new(handle: Arc<SlotHandle>, runtime: RuntimeHandle) -> Arc<Self> {
        Arc::new(Self {
            handle,
            runtime,
            is_committing: AtomicBool::new(false),
            commit_finished: Notify::new(),
            awaited_end_seq: AtomicU64::new(0),
            commit_requested: Condvar::new(),
            scheduler: Mutex::new(CommitScheduler::new(Instant::now())),
            has_single_sender: AtomicBool::new(false),
            average_sync_micros: AtomicU64::new(INLINE_SYNC_THRESHOLD_MICROS),
            failed_commit_count: AtomicU64::new(0),
            last_commit_error: Mutex::new(None),
        })
    }

    #[inline]
    fn slot(&self) -> &Slot {
        &self.handle.slot
    }

    pub(super) fn wake_senders(&self) {
        self.commit_finished.notify_waiters();
    }

    /// Like [`Self::wait_durable`], for a sender that has just appended `seq`. If it is the only
    /// sender and the disk is fast, the commit runs on the calling thread.
    #[inline]
    pub(super) async fn commit_or_wait_durable(self: &Arc<Self>, seq: Seq) -> Result<()> {
        if self.has_single_sender.load(Ordering::Relaxed)
            && self.average_sync_micros.load(Ordering::Relaxed) < INLINE_SYNC_THRESHOLD_MICROS
        {
            // The message is committed even if this future is dropped at the yield.
            let _commit_guard = CommitOnDrop(self);
            // Yielding lets other tasks on this thread run, and append to the same commit. It also
            // wakes another runtime thread, which is too expensive to do on every send.
            if seq.is_multiple_of(SENDS_PER_YIELD) {
                yield_once().await;
            }
            if self.slot().appended_end() == seq + 1
                && !self.is_committing.swap(true, Ordering::SeqCst)
            {
                let result = self.commit_appended(|_committed_count| {});
                self.is_committing.store(false, Ordering::SeqCst);
                result?;
            }
        }
        self.wait_durable(seq).await
    }

    /// Waits until the record `seq` is durable. Fails if a commit fails during the wait.
    #[inline]
    pub(super) async fn wait_durable(self: &Arc<Self>, seq: Seq) -> Result<()> {
        let initial_failure_count = self.failed_commit_count.load(Ordering::SeqCst);
        while self.slot().accepted_end() <= seq {
            let commit_finished = self.commit_finished.notified();
            if self.slot().accepted_end() > seq {
                break;
            }
            if self.failed_commit_count.load(Ordering::SeqCst) != initial_failure_count
                && let Some(error) = self.last_commit_error.lock().clone()
            {
                return Err(error);
            }

            let previous_end_seq = self.awaited_end_seq.fetch_max(seq + 1, Ordering::SeqCst);
            let is_first_waiter = previous_end_seq <= self.slot().accepted_end();
            if is_first_waiter {
                // Taking the lock ensures that the commit thread either reads the new
                // `awaited_end_seq` or is already waiting on the condition variable.
                drop(self.scheduler.lock());
                self.commit_requested.notify_one();
            }
            self.start_background_commit();
            commit_finished.await;
        }
        Ok(())
    }

    /// Starts committing on a blocking thread, unless a thread is already committing.
    #[inline]
    pub(super) fn start_background_commit(self: &Arc<Self>) {
        if !self.is_committing.load(Ordering::SeqCst)
            && !self.is_committing.swap(true, Ordering::SeqCst)
        {
            let this = self.clone();
            self.runtime.tokio_handle().spawn_blocking(move || this.run_commit_loop());
        }
    }

    fn has_uncommitted_records(&self) -> bool {
        self.slot().accepted_end() < self.slot().appended_end()
    }

    /// Commits until every record is durable or a commit fails. The caller has set `is_committing`.
    fn run_commit_loop(&self) {
        loop {
            self.wait_for_scheduled_start();
            let result = self.commit_appended(|committed_count| {
                let mut scheduler = self.scheduler.lock();
                scheduler.record_end(Instant::now(), committed_count, self.slot().appended_end());
            });
            self.is_committing.store(false, Ordering::SeqCst);

            if result.is_err() {
                // A sender that began to wait during the failed commit starts the next attempt.
                self.wake_senders();
                return;
            }
            if !self.has_uncommitted_records() || self.is_committing.swap(true, Ordering::SeqCst) {
                return;
            }
        }
    }

    fn wait_for_scheduled_start(&self) {
        let delay = self.scheduler.lock().delay();
        if let Some(delay) = delay {
            while delay.is_pending(Instant::now(), self.slot().appended_end()) {
                std::thread::sleep(COMMIT_DELAY_POLL_INTERVAL);
            }
        }

        let mut scheduler = self.scheduler.lock();
        let idle_start_time = scheduler.idle_start_time();
        let has_waiter = self.awaited_end_seq.load(Ordering::SeqCst) > self.slot().accepted_end();
        if !has_waiter && Instant::now() < idle_start_time {
            self.commit_requested.wait_until(&mut scheduler, idle_start_time);
        }
        scheduler.record_start(Instant::now(), self.slot().appended_end());
    }

    /// Runs one commit, and wakes the senders. If messages became durable, `on_committed` is called
    /// with their number before the senders are woken.
    fn commit_appended(&self, on_committed: impl FnOnce(u64)) -> Result<()> {
        let first_seq = self.slot().accepted_end();
        let started_at = Instant::now();
        let result = self.slot().commit(|| self.handle.wake_reader()).map_err(convert_spool_error);

        if let Err(error) = &result {
            *self.last_commit_error.lock() = Some(error.clone());
            self.failed_commit_count.fetch_add(1, Ordering::SeqCst);
        } else if self.slot().accepted_end() > first_seq {
            self.record_sync_duration(started_at.elapsed());
            on_committed(self.slot().accepted_end() - first_seq);
            let has_single_sender = self.slot().appended_end() == first_seq + 1;
            self.has_single_sender.store(has_single_sender, Ordering::Relaxed);
        }
        self.wake_senders();
        result
    }

    fn record_sync_duration(&self, duration: Duration) {
        let sample = (duration.as_micros() as u64).min(MAX_SYNC_SAMPLE_MICROS);
        let average = self.average_sync_micros.load(Ordering::Relaxed);
        self.average_sync_micros.store((average * 7 + sample) / 8, Ordering::Relaxed);
    }
}

/// Starts a background commit when dropped, if any record is uncommitted.
struct CommitOnDrop<'a>(&'a Arc<GroupCommitter>);

impl Drop for CommitOnDrop<'_> {
    fn drop(&mut self) {
        if self.0.has_uncommitted_records() {
            self.0.start_background_commit();
        }
    }
}

/// Yields to the executor. Unlike `tokio::task::yield_now`, it also completes when the blocking API
/// is called from inside a Tokio task.
async fn yield_once() {
    let mut has_yielded = false;
    std::future::poll_fn(|context| {
        if has_yielded {
            return std::task::Poll::Ready(());
        }
        has_yielded = true;
        context.waker().wake_by_ref();
        std::task::Poll::Pending
    })
    .await;
}
