//! Tests of callers and workers, and the actions that they use.

mod any_broker;
mod one_process;
mod rabbitmq;

use std::time::Duration;

use lina::actions::{Outcome, Worker};
use lina::{Action, Lina};
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use crate::support::*;

/// An action that sleeps for `delay_ms`, then fails with `error` if set, or returns `number`.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Job {
    pub number: u64,
    pub delay_ms: u64,
    pub error: Option<JobError>,
    pub order_id: Option<String>,
    pub priority: Option<u8>,
}

/// How the handler of a [`Job`] fails.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum JobError {
    /// The handler returns this error.
    SoldOut,
    /// The handler panics.
    Panic,
    /// The handler never returns.
    Hang,
}

impl Action for Job {
    const NAME: &str = "job";
    type Output = u64;
    type Error = JobError;

    fn order_id(&self) -> Option<String> {
        self.order_id.clone()
    }

    fn priority(&self) -> Option<u8> {
        self.priority
    }
}

/// An action that returns a string of the given length.
#[derive(Deserialize, Serialize)]
pub struct GenerateText(pub usize);

impl Action for GenerateText {
    const NAME: &str = "text";
    type Output = String;
    type Error = ();
}

pub fn create_job(number: u64) -> Job {
    Job { number, ..Job::default() }
}

pub fn create_failing_job(error: JobError) -> Job {
    Job { error: Some(error), ..Job::default() }
}

pub async fn run_job(job: Job) -> Result<u64, JobError> {
    if job.delay_ms > 0 {
        tokio::time::sleep(Duration::from_millis(job.delay_ms)).await;
    }
    match job.error {
        None => Ok(job.number),
        Some(JobError::SoldOut) => Err(JobError::SoldOut),
        Some(JobError::Panic) => panic!("injected panic"),
        Some(JobError::Hang) => std::future::pending().await,
    }
}

async fn generate_text(GenerateText(len): GenerateText) -> Result<String, ()> {
    Ok("x".repeat(len))
}

/// Creates a worker that handles `Job` and `GenerateText`.
pub fn create_worker(lina: &Lina, queue: &str) -> Worker {
    lina.worker(queue).on(run_job).on(generate_text)
}

/// Creates a worker that appends the number of each job to `log` when the job starts.
fn create_logging_worker(lina: &Lina, queue: &str, log: &EventLog) -> Worker {
    let log = log.clone();
    lina.worker(queue).on(async move |job: Job| {
        log.push(job.number);
        run_job(job).await
    })
}

/// Aborts a worker when dropped. The worker's in-flight requests get no reply.
pub struct WorkerGuard {
    _task: AbortOnDropHandle<()>,
}

/// Runs `worker` in a background task.
pub fn spawn_worker(worker: Worker) -> WorkerGuard {
    let task = tokio::spawn(async { worker.run().await.unwrap() });
    WorkerGuard { _task: AbortOnDropHandle::new(task) }
}

/// Returns the output of each job. Panics if any job failed.
pub fn unwrap_outputs(outcomes: Vec<Outcome<Job>>) -> Vec<u64> {
    outcomes.into_iter().map(|outcome| outcome.result.unwrap()).collect()
}

/// Returns the `Debug` representation of each result.
fn format_results(outcomes: &[Outcome<Job>]) -> Vec<String> {
    outcomes.iter().map(|outcome| format!("{:?}", outcome.result)).collect()
}
