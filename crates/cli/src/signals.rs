//! Handles SIGINT and SIGTERM: the first signal requests a stop, and the second forces it.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// How long a forced stop waits for destructors. A thread that is blocked on I/O runs none.
const FORCED_STOP_TIMEOUT: Duration = Duration::from_secs(1);

static FORCED_STOP: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::new);

/// Returns a token that the first SIGINT or SIGTERM cancels. A second signal calls [`force_stop`],
/// which loses no messages.
pub fn install_stop_handler() -> std::io::Result<CancellationToken> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let stop = CancellationToken::new();
    let handler_stop = stop.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            if handler_stop.is_cancelled() {
                force_stop();
                return;
            }
            handler_stop.cancel();
        }
    });
    Ok(stop)
}

/// Cancels the subcommand, and exits the process with code 1.
pub fn force_stop() {
    FORCED_STOP.cancel();
    std::thread::spawn(|| {
        std::thread::sleep(FORCED_STOP_TIMEOUT);
        std::process::exit(1);
    });
}

/// Returns the output of `subcommand`, or `None` after [`force_stop`].
pub fn run_until_forced_stop<F: Future>(runtime: Runtime, subcommand: F) -> Option<F::Output> {
    let output = runtime.block_on(FORCED_STOP.run_until_cancelled(subcommand));
    match output {
        Some(_) => runtime.shutdown_background(),
        // Drop the running handlers, or the next run would count their messages as crash causes.
        None => runtime.shutdown_timeout(FORCED_STOP_TIMEOUT),
    }
    output
}
