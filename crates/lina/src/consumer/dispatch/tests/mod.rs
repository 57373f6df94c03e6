//! Fixtures for the tests of the dispatcher and its parts. None of these tests needs a runtime.

mod dispatcher;
mod key_scheduler;
mod simulation;

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use lina_core::Destination;
use lina_core::transport::Tag;
use tokio::time::Instant;

use super::{
    AckSettings, BatchLimit, DeliveryMode, DispatchSettings, GaugeHandle, Job, KeyBlockCause,
    Observer, PendingDelivery, RetrySettings, SchedulingSettings,
};
use crate::consumer::failure::Failure;
use crate::consumer::now::Now;

/// A clock that moves only when a test advances it.
pub(super) struct TestClock {
    instant: Instant,
    system_time: SystemTime,
}

impl TestClock {
    pub(super) fn new() -> Self {
        let system_time = SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000_000);
        Self { instant: Instant::now(), system_time }
    }

    pub(super) fn now(&self) -> Now {
        Now::from_times(self.instant, self.system_time)
    }

    pub(super) fn advance(&mut self, duration: Duration) {
        self.instant += duration;
        self.system_time += duration;
    }
}

pub(super) fn create_settings(concurrency: usize, max_batch_size: usize) -> DispatchSettings {
    DispatchSettings {
        queue: Destination::Queue("orders".into()),
        scheduling: SchedulingSettings {
            mode: DeliveryMode::Handler,
            concurrency,
            batch_limit: BatchLimit { max_size: max_batch_size, adaptive_size: None },
            is_ordered: false,
        },
        retry: RetrySettings::default(),
        ack: AckSettings::default(),
        release_after: Duration::from_secs(60),
        has_inbox: false,
        max_message_count: u64::MAX,
    }
}

fn list_tags(deliveries: &[PendingDelivery]) -> Vec<Tag> {
    deliveries.iter().map(|delivery| delivery.tag).collect()
}

#[derive(Default)]
struct TestObserver {
    last_block_cause: Cell<Option<KeyBlockCause>>,
}

impl Observer for TestObserver {
    fn record_successes(&self, _: usize) {}

    fn record_failed_attempt(&self) {}

    fn record_conflict(&self, _: &PendingDelivery, _: &Failure) {}

    fn record_blocked_key(
        &self,
        _: &PendingDelivery,
        cause: KeyBlockCause,
        _: &Failure,
    ) -> GaugeHandle {
        self.last_block_cause.set(Some(cause));
        Arc::new(())
    }

    fn record_pause(&self, _: &Job, _: &Failure) -> GaugeHandle {
        Arc::new(())
    }

    fn record_resume(&self) {}
}
