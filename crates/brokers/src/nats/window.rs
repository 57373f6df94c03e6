//! Limits the number of messages that a publisher has in flight.
//!
//! Since 2.11, a stream drops messages if its ingest queue exceeds `max_buffered_msgs` or
//! `max_buffered_size`. All publishers share that queue.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Equal to the forwarder's window.
const MAX_WINDOW: usize = 4096;
/// The reduced limit doubles after each interval of this length without an overload.
const RECOVERY_INTERVAL: Duration = Duration::from_secs(10);
/// How much one publisher may keep in the ingest queue of a stream that allows no batches.
const TARGET_QUEUED_MESSAGES: usize = 200;
const TARGET_QUEUED_BYTES: usize = 2 << 20;

/// Reduces the window after an overload. The transport owns it, because the overload error ends the
/// publisher.
#[derive(Default)]
pub(super) struct OverloadBackoff(Mutex<Option<Overload>>);

#[derive(Clone, Copy)]
struct Overload {
    reduced_limit: usize,
    occurred_at: Instant,
}

impl OverloadBackoff {
    pub(super) fn get_limit(&self, now: Instant) -> usize {
        let Some(overload) = *self.0.lock() else { return MAX_WINDOW };
        let doubling_count = (now - overload.occurred_at).as_secs() / RECOVERY_INTERVAL.as_secs();
        (overload.reduced_limit << doubling_count.min(MAX_WINDOW.ilog2().into())).min(MAX_WINDOW)
    }

    pub(super) fn record_overload(&self, window_size: usize, now: Instant) {
        *self.0.lock() =
            Some(Overload { reduced_limit: (window_size / 2).max(1), occurred_at: now });
    }
}

/// A delay-based window, as in TCP Vegas: the bandwidth-delay product plus a small target for the
/// ingest queue. A loss-based window would reorder messages, because it reacts only after a drop.
#[derive(Default)]
pub(super) struct DelayWindow {
    min_round_trip_time: Option<Duration>,
    /// The bandwidth-delay product, in messages.
    in_transit_count: usize,
    sample: Option<RoundTripSample>,
}

/// The message whose round trip is being measured.
struct RoundTripSample {
    number: u64,
    in_flight_count: usize,
    sent_at: Instant,
}

impl DelayWindow {
    pub(super) fn get_size(&self, message_bytes: usize) -> usize {
        let queued_count = TARGET_QUEUED_BYTES / message_bytes.max(1);
        queued_count.clamp(2, TARGET_QUEUED_MESSAGES) + self.in_transit_count
    }

    /// Returns the minimum round-trip time so far.
    pub(super) fn record_round_trip_time(&mut self, time: Duration) -> Duration {
        let min_time = self.min_round_trip_time.map_or(time, |min_time| min_time.min(time));
        self.min_round_trip_time = Some(min_time);
        min_time
    }

    pub(super) fn record_send(&mut self, number: u64, in_flight_count: usize, now: Instant) {
        self.sample.get_or_insert(RoundTripSample { number, in_flight_count, sent_at: now });
    }

    pub(super) fn record_response(&mut self, number: u64, now: Instant) {
        if let Some(sample) = self.sample.take_if(|sample| sample.number <= number) {
            let time = (now - sample.sent_at).max(Duration::from_micros(1));
            let transit_ratio = self.record_round_trip_time(time).div_duration_f64(time);
            self.in_transit_count = (sample.in_flight_count as f64 * transit_ratio) as usize;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the window after 100 round trips to a stream that stores a message in 10 µs.
    fn simulate_window(latency: Duration) -> usize {
        let mut window = DelayWindow::default();
        let mut now = Instant::now();
        window.record_round_trip_time(latency);
        for number in 0..100 {
            let size = window.get_size(100);
            window.record_send(number, size, now);
            now += latency.max(Duration::from_micros(10) * size as u32);
            window.record_response(number, now);
        }
        window.get_size(100)
    }

    #[test]
    fn delay_window_converges_to_bandwidth_delay_product_plus_target_at_constant_latency() {
        assert!((205..=210).contains(&simulate_window(Duration::from_micros(100))));
        assert!((2195..=2200).contains(&simulate_window(Duration::from_millis(20))));
    }

    #[test]
    fn backoff_halves_window_and_recovers_after_overload() {
        let backoff = OverloadBackoff::default();
        let now = Instant::now();
        backoff.record_overload(200, now);
        let limits = [0, 1, 1000].map(|count| backoff.get_limit(now + RECOVERY_INTERVAL * count));
        assert_eq!(limits, [100, 200, MAX_WINDOW]);
    }
}
