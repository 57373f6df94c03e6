//! The workers, which run the handlers on the user's runtime.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use lina_core::Result;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{Instrument, Span};

use super::dispatch::{Job, PendingDelivery};
use super::engine::{Engine, NextJob};
use super::handle::ConsumerHandle;
use super::{Failure, JobError};
use crate::runtime::deadline_after;
use crate::telemetry::SpanFactory;

/// Limits the wait for unconfirmed dead letters, even if the grace period is longer.
const DEAD_LETTER_TIMEOUT: Duration = Duration::from_secs(60);
const DEAD_LETTER_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Calls `run_job` for each job until `consumer` stops. It then waits up to the grace period for
/// the running jobs, and closes `consumer`.
pub(super) async fn run_workers<F, Fut>(consumer: ConsumerHandle, run_job: F) -> Result<()>
where
    F: Fn(&[PendingDelivery]) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<(), JobError>> + Send + 'static,
{
    let engine = consumer.engine.clone();
    let mut workers = JoinSet::new();
    for worker_index in 0..engine.options.concurrency {
        workers.spawn(run_worker(engine.clone(), worker_index, run_job.clone()));
    }
    engine.stop_token.cancelled().await;
    engine.stop();

    let drain = timeout_at(deadline_after(engine.options.grace_period), async {
        while workers.join_next().await.is_some() {}
        wait_for_dead_letters(&engine).await;
    });
    if let Some(Err(_)) = engine.context.stop_token.run_until_cancelled(drain).await {
        tracing::warn!(
            queue = %engine.options.queue,
            "the grace period has ended; unfinished handlers were cancelled, and their messages \
             return to the queue"
        );
    }
    workers.shutdown().await;
    consumer.close().await
}

/// Waits for the jobs that are still running after all workers have ended.
async fn wait_for_dead_letters(engine: &Engine) {
    let deadline = deadline_after(DEAD_LETTER_TIMEOUT);
    while engine.update_state(|state| state.dispatcher.running_job_count()) > 0 {
        if Instant::now() >= deadline {
            tracing::warn!(
                queue = %engine.options.queue,
                "the broker has not confirmed a dead letter within {DEAD_LETTER_TIMEOUT:?}, so its \
                 message returns to the queue"
            );
            return;
        }
        sleep(DEAD_LETTER_POLL_INTERVAL).await;
    }
}

async fn run_worker<Fut: Future<Output = Result<(), JobError>>>(
    engine: Arc<Engine>,
    worker_index: usize,
    run_job: impl Fn(&[PendingDelivery]) -> Fut,
) {
    let mut job = Job::default();
    let mut has_job = false;
    while has_job || engine.wait_for_job(&mut job).await {
        let journal = engine.journal.as_ref();
        let journal_guard =
            journal.map(|journal| journal.record_job(worker_index, &job.deliveries));
        // `once` creates its own span for each call of its handler.
        let span = if engine.options.has_inbox {
            Span::none()
        } else {
            engine
                .span_factory()
                .create_process_span(job.deliveries.iter().map(|delivery| &delivery.message))
        };

        let result = catch_panic_with_timeout(engine.options.handler_timeout, async {
            run_job(&job.deliveries).await
        })
        .instrument(span.clone())
        .await
        .unwrap_or_else(|failure| Err(failure.into()));
        if result.is_err() {
            SpanFactory::mark_failed(&span);
        }
        drop(journal_guard);
        drop(span);

        let next_job = if engine.stop_token.is_cancelled() { NextJob::Skip } else { NextJob::Take };
        has_job = engine.complete_job(&mut job, result, next_job);
        if !has_job && engine.stop_token.is_cancelled() {
            return;
        }
        tokio::task::consume_budget().await;
    }
}

/// Runs the user's `handler_future`, and converts a panic or a timeout to a failure.
pub(crate) async fn catch_panic_with_timeout<T>(
    timeout: Option<Duration>,
    handler_future: impl Future<Output = T>,
) -> Result<T, Failure> {
    let handler_future = AssertUnwindSafe(handler_future).catch_unwind();
    let result = match timeout {
        None => handler_future.await,
        Some(timeout) => tokio::time::timeout(timeout, handler_future)
            .await
            .map_err(|_| Failure::retry(format_args!("the handler timed out after {timeout:?}")))?,
    };
    result.map_err(|payload| Failure::from_panic(&*payload))
}
