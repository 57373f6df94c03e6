//! Dead-letters a message before it reaches the queue's delivery limit.
//!
//! When a connection is lost, the broker counts one delivery for every prefetched message, and
//! removes each message that reaches the limit. A subscription therefore starts with one credit,
//! and uses its full prefetch only after it has received a message with a low delivery count.

use lina_core::{Error, ErrorKind};

/// In this type, a `delivery_count` is the number of a message's earlier, failed deliveries.
pub(super) struct DeliveryLimitGuard {
    delivery_limit: u32,
    /// The lowest delivery count at which a message is dead-lettered.
    dead_letter_threshold: u32,
    /// True before the first delivery, and after a delivery that is near the limit.
    is_restricted: bool,
    /// The number of unacknowledged deliveries that are near the limit.
    unacked_count: usize,
    /// The number of deliveries near the limit that were acknowledged since the last dead letter.
    /// Each one increases the prefetch window by one.
    acked_count: usize,
}

impl DeliveryLimitGuard {
    pub(super) fn new(delivery_limit: u32) -> Self {
        // If the limit is above 3, reserve one delivery in case the process is killed before the
        // dead letter is stored.
        let dead_letter_threshold = if delivery_limit > 3 {
            delivery_limit - 2
        } else {
            delivery_limit.saturating_sub(1).max(1)
        };
        Self {
            delivery_limit,
            dead_letter_threshold,
            is_restricted: true,
            unacked_count: 0,
            acked_count: 0,
        }
    }

    pub(super) fn is_near_delivery_limit(&self, delivery_count: u32) -> bool {
        delivery_count >= self.dead_letter_threshold.div_ceil(2)
    }

    /// Returns the dead-letter reason if the message must be dead-lettered now.
    pub(super) fn record_delivery(&mut self, delivery_count: u32) -> Option<Error> {
        self.is_restricted = self.is_near_delivery_limit(delivery_count);
        if self.is_restricted {
            self.unacked_count += 1;
        }
        if delivery_count < self.dead_letter_threshold {
            return None;
        }

        self.acked_count = 0;
        let reason = format_args!(
            "the message was requeued {delivery_count} times, and the broker's delivery limit \
             is {}",
            self.delivery_limit
        );
        Some(Error::new(ErrorKind::DeliveryLimit, reason))
    }

    pub(super) fn record_ack(&mut self, delivery_count: u32) {
        if self.is_near_delivery_limit(delivery_count) {
            self.unacked_count -= 1;
            self.acked_count += 1;
        }
    }

    /// Resets the prefetch window to one message.
    pub(super) fn restrict_window(&mut self) {
        self.is_restricted = true;
        self.acked_count = 0;
    }

    /// Returns the number of additional messages that may be prefetched.
    pub(super) fn get_max_credit(&self) -> usize {
        if self.is_restricted {
            self.acked_count.max(1).saturating_sub(self.unacked_count)
        } else {
            usize::MAX
        }
    }
}
