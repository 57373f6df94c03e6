//! Decides how many deliveries to receive.
//!
//! A consumer holds about as many deliveries as it finishes in one [`THROUGHPUT_PERIOD`]. A slow
//! consumer thus leaves messages to other consumers, and a fast one still receives large batches.

use std::time::Duration;

use tokio::time::Instant;

use super::settings::{DeliveryMode, SchedulingSettings};
use crate::consumer::now::Now;

/// Receiving stops while the unfinished deliveries have at least this total size.
const MAX_UNFINISHED_BYTES: usize = 64 << 20;
const THROUGHPUT_PERIOD: Duration = Duration::from_millis(100);

/// The state of the dispatcher's other parts.
#[derive(Default)]
pub(super) struct Load {
    pub(super) unfinished_count: usize,
    /// The deliveries that need only an ack.
    pub(super) finished_count: usize,
    /// The keys and keyless deliveries that could start now.
    pub(super) ready_count: usize,
    pub(super) handler_job_count: usize,
    pub(super) dead_letter_job_count: usize,
    pub(super) is_paused: bool,
}

pub(super) struct FlowController {
    settings: SchedulingSettings,
    unfinished_bytes: usize,
    /// The number of deliveries that were finished in the current period.
    current_period_count: usize,
    previous_period_count: usize,
    period_end: Instant,
}

impl FlowController {
    pub(super) fn new(settings: SchedulingSettings, now: &Now) -> Self {
        Self {
            settings,
            unfinished_bytes: 0,
            current_period_count: 0,
            previous_period_count: 0,
            period_end: now.instant(),
        }
    }

    pub(super) fn add_delivery(&mut self, size_bytes: usize) {
        self.unfinished_bytes += size_bytes;
    }

    pub(super) fn finish_delivery(&mut self, size_bytes: usize) {
        self.unfinished_bytes -= size_bytes;
        self.current_period_count += 1;
    }

    /// Removes all deliveries, and keeps the measured throughput.
    pub(super) fn clear_deliveries(&mut self) {
        self.unfinished_bytes = 0;
    }

    /// Starts a new period if the current one has ended.
    pub(super) fn advance_time(&mut self, now: &Now) {
        if !now.has_reached(self.period_end) {
            return;
        }
        self.previous_period_count = if now.has_reached(self.period_end + THROUGHPUT_PERIOD) {
            // The count spans more than two periods, so it must not increase the estimate.
            self.current_period_count.min(self.previous_period_count)
        } else {
            self.current_period_count
        };
        self.current_period_count = 0;
        self.period_end = now.add_delay(THROUGHPUT_PERIOD);
    }

    /// Returns how many more deliveries to receive now. Receiving that many keeps the number of
    /// unacknowledged deliveries within `prefetch`.
    pub(super) fn get_receive_capacity(&self, load: &Load, prefetch: usize) -> usize {
        if self.unfinished_bytes >= MAX_UNFINISHED_BYTES {
            return 0;
        }
        let demand = if load.is_paused && load.unfinished_count > 0 {
            self.get_probe_demand(load)
        } else {
            self.get_demand(load, prefetch)
        };
        demand.min(prefetch.saturating_sub(load.unfinished_count + load.finished_count))
    }

    /// A paused consumer receives only to find another key, once it has tried all of its keys.
    fn get_probe_demand(&self, load: &Load) -> usize {
        let concurrency = self.settings.concurrency;
        let needs_key = concurrency > 1 && load.ready_count == 0 && load.handler_job_count == 0;
        if needs_key { concurrency } else { 0 }
    }

    fn get_demand(&self, load: &Load, prefetch: usize) -> usize {
        let concurrency = self.settings.concurrency;
        let batch_size = self.settings.batch_limit.get_current();
        let throughput = self.current_period_count.max(self.previous_period_count);
        let target_count = (concurrency * batch_size).max(throughput).min(prefetch);

        let in_flight_count = if self.settings.mode == DeliveryMode::Stream {
            // The user of a stream may take any number of messages before acknowledging one.
            load.ready_count
        } else {
            load.unfinished_count.saturating_sub(load.dead_letter_job_count)
        };
        let deficit = target_count.saturating_sub(in_flight_count);

        // Handlers can be idle without a deficit, if most deliveries wait behind a few keys.
        let has_idle_handlers =
            concurrency > 1 && load.handler_job_count + load.ready_count < concurrency;
        if has_idle_handlers {
            deficit.max((concurrency - load.handler_job_count) * batch_size)
        } else if deficit * 2 >= target_count {
            deficit
        } else {
            // Waiting for a larger deficit reduces the number of receive calls.
            0
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::consumer::dispatch::tests::{TestClock, create_settings};

    const PREFETCH: usize = 1000;

    fn create_controller(concurrency: usize, clock: &TestClock) -> FlowController {
        let mut controller =
            FlowController::new(create_settings(concurrency, 1).scheduling, &clock.now());
        controller.advance_time(&clock.now());
        controller
    }

    #[test]
    fn capacity_follows_recent_throughput() {
        let mut clock = TestClock::new();
        let mut controller = create_controller(1, &clock);
        assert_eq!(controller.get_receive_capacity(&Load::default(), PREFETCH), 1);

        for _ in 0..300 {
            controller.finish_delivery(0);
        }
        for expected in [300, 300, 1] {
            assert_eq!(controller.get_receive_capacity(&Load::default(), PREFETCH), expected);
            clock.advance(THROUGHPUT_PERIOD);
            controller.advance_time(&clock.now());
        }
    }

    #[test]
    fn idle_handlers_increase_capacity_up_to_prefetch() {
        let controller = create_controller(8, &TestClock::new());
        let load = Load { unfinished_count: 100, handler_job_count: 1, ..Load::default() };
        assert_eq!(controller.get_receive_capacity(&load, PREFETCH), 7);
        assert_eq!(controller.get_receive_capacity(&load, 103), 3);
    }

    #[test]
    fn memory_limit_stops_receiving() {
        let mut controller = create_controller(8, &TestClock::new());
        controller.add_delivery(MAX_UNFINISHED_BYTES);
        assert_eq!(controller.get_receive_capacity(&Load::default(), PREFETCH), 0);
        controller.finish_delivery(MAX_UNFINISHED_BYTES);
        assert_eq!(controller.get_receive_capacity(&Load::default(), PREFETCH), 8);
    }

    #[test]
    fn paused_consumer_receives_only_when_no_key_is_ready() {
        let controller = create_controller(8, &TestClock::new());
        let mut load = Load { unfinished_count: 2, is_paused: true, ..Load::default() };
        assert_eq!(controller.get_receive_capacity(&load, PREFETCH), 8);
        load.ready_count = 1;
        assert_eq!(controller.get_receive_capacity(&load, PREFETCH), 0);
    }
}
