//! The background Tokio runtime, which all clients in a process share.
//!
//! Forwarding, acks and heartbeats run on this runtime, so a busy or blocked handler cannot stall
//! them, and a program can send without a runtime of its own.

use std::cell::Cell;
use std::time::Duration;

use lina_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::JoinError;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

/// The upper bound for timeouts, since adding `Duration::MAX` to an `Instant` overflows.
const MAX_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 86_400);

/// Each open spool on a stalled disk can block a few threads, and `block_in_place` still needs
/// threads to replace blocked workers. Threads start only on demand.
const MAX_BLOCKING_THREADS: usize = 16_384;

thread_local! {
    static IS_BACKGROUND_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// A handle to the background runtime.
#[derive(Clone, Copy)]
pub(crate) struct RuntimeHandle(&'static Handle);

impl RuntimeHandle {
    /// Returns the runtime of this process, and starts it on first use.
    pub(crate) fn get_or_start() -> Result<Self> {
        /// The runtime, and the id of the process that started it. A forked child inherits no
        /// threads, so it must start a new runtime.
        static RUNNING: Mutex<Option<(u32, RuntimeHandle)>> = Mutex::new(None);
        let running = &mut *RUNNING.lock();
        if let Some((process_id, handle)) = *running
            && process_id == std::process::id()
        {
            return Ok(handle);
        }

        let core_count = std::thread::available_parallelism().map_or(2, usize::from);
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(core_count.clamp(2, 4))
            .max_blocking_threads(MAX_BLOCKING_THREADS)
            .thread_name("lina")
            .on_thread_start(|| IS_BACKGROUND_THREAD.set(true))
            .enable_all()
            .build()
            .map_err(|error| {
                Error::new(
                    ErrorKind::Closed,
                    format_args!("cannot start the background runtime: {error}"),
                )
            })?;

        let handle = Self(Box::leak(Box::new(runtime)).handle());
        *running = Some((std::process::id(), handle));
        Ok(handle)
    }

    pub(crate) fn tokio_handle(self) -> &'static Handle {
        self.0
    }

    /// Runs `task` on the background runtime. Dropping the returned future cancels `task`.
    pub(crate) async fn run<T: Send + 'static>(
        self,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        AbortOnDropHandle::new(self.0.spawn(task)).await.map_err(map_join_error)?
    }

    /// Runs `operation` on the blocking thread pool. Dropping the future does not cancel it.
    pub(crate) async fn run_blocking<T: Send + 'static>(
        self,
        operation: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.0.spawn_blocking(operation).await.map_err(map_join_error)?
    }

    /// Returns the output of `future`, or `None` at `deadline`. The caller needs no Tokio runtime.
    pub(crate) async fn timeout_at<T>(
        self,
        deadline: Instant,
        future: impl Future<Output = T>,
    ) -> Option<T> {
        let timeout = {
            let _runtime_guard = self.0.enter();
            tokio::time::timeout_at(deadline, future)
        };
        timeout.await.ok()
    }
}

/// Runs `operation`, which may block on disk I/O, on the calling thread.
///
/// If the calling thread is a worker of the background runtime, its other tasks move to another
/// thread. A stalled disk therefore does not delay heartbeats or lease renewals.
pub(crate) fn run_disk_io<T>(operation: impl FnOnce() -> T) -> T {
    if IS_BACKGROUND_THREAD.get() { tokio::task::block_in_place(operation) } else { operation() }
}

/// Returns the instant `timeout` from now. It does not overflow, even for `Duration::MAX`.
pub(crate) fn deadline_after(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(MAX_TIMEOUT)
}

pub(crate) fn closed_error() -> Error {
    Error::new(ErrorKind::Closed, "Lina has been shut down")
}

pub(crate) fn map_join_error(error: JoinError) -> Error {
    Error::new(
        ErrorKind::Closed,
        format_args!("a background task panicked or was cancelled: {error}"),
    )
}
