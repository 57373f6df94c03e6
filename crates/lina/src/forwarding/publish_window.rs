//! The messages that a forwarder has read and not yet settled.

use std::collections::VecDeque;

use lina_core::transport::Confirms;
use lina_core::{Error, Message};

use super::MAX_BATCH_MESSAGES;

const MAX_MESSAGES: usize = 4096;
const MAX_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum PublishMode {
    /// Messages are published while earlier ones are unconfirmed.
    Pipelined,
    /// Each message is published after the previous one is settled.
    OneAtATime,
}

pub(super) enum InFlightBatch {
    Published {
        message_count: usize,
        byte_count: usize,
        confirms: Confirms,
    },
    /// Messages to park once all earlier batches are settled, with one reason for each.
    Undeliverable(Vec<Error>),
}

#[derive(Default)]
pub(super) struct PublishWindow {
    /// In the order of the source.
    pub(super) batches: VecDeque<InFlightBatch>,
    /// The totals of `batches`.
    pub(super) message_count: usize,
    pub(super) byte_count: usize,
    /// Messages that follow `batches`. They remain here only in [`PublishMode::OneAtATime`], or
    /// after a failed publish.
    pub(super) unsent: VecDeque<Message>,
    /// Nothing may be published after a failed publish, because that would reorder messages.
    pub(super) has_publish_failed: bool,
}

impl PublishWindow {
    /// Returns how many messages to read next. Whole batches are read even in
    /// [`PublishMode::OneAtATime`], so that consecutive expired messages are parked together.
    pub(super) fn read_capacity(&self, mode: PublishMode) -> usize {
        if self.has_publish_failed || self.byte_count >= MAX_BYTES || self.must_wait(mode) {
            return 0;
        }
        MAX_MESSAGES.saturating_sub(self.message_count).min(MAX_BATCH_MESSAGES)
    }

    /// Returns true if `mode` allows no publish until the messages in flight are settled.
    pub(super) fn must_wait(&self, mode: PublishMode) -> bool {
        mode == PublishMode::OneAtATime && self.message_count > 0
    }

    /// Removes and returns the first `count` unsent messages.
    pub(super) fn take_unsent(&mut self, count: usize) -> Vec<Message> {
        if count == self.unsent.len() {
            // This reuses the allocation.
            std::mem::take(&mut self.unsent).into()
        } else {
            self.unsent.drain(..count).collect()
        }
    }

    pub(super) fn push_batch(&mut self, batch: InFlightBatch) {
        let (message_count, byte_count) = batch.counts();
        self.message_count += message_count;
        self.byte_count += byte_count;
        self.batches.push_back(batch);
    }

    pub(super) fn pop_batch(&mut self) -> Option<InFlightBatch> {
        let batch = self.batches.pop_front()?;
        let (message_count, byte_count) = batch.counts();
        self.message_count -= message_count;
        self.byte_count -= byte_count;
        Some(batch)
    }

    /// If the oldest batch is undeliverable, removes it and returns its reasons.
    pub(super) fn pop_undeliverable(&mut self) -> Option<Vec<Error>> {
        if matches!(self.batches.front(), Some(InFlightBatch::Undeliverable(_)))
            && let Some(InFlightBatch::Undeliverable(reasons)) = self.pop_batch()
        {
            return Some(reasons);
        }
        None
    }
}

impl InFlightBatch {
    /// The number of messages, and the number of published bytes.
    fn counts(&self) -> (usize, usize) {
        match self {
            Self::Published { message_count, byte_count, .. } => (*message_count, *byte_count),
            Self::Undeliverable(reasons) => (reasons.len(), 0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::PublishMode::{OneAtATime, Pipelined};
    use super::*;

    fn create_published_batch(message_count: usize, byte_count: usize) -> InFlightBatch {
        let confirms = Box::pin(std::future::pending());
        InFlightBatch::Published { message_count, byte_count, confirms }
    }

    #[test]
    fn capacity_is_limited_by_messages_and_bytes() {
        let mut window = PublishWindow::default();
        assert_eq!(window.read_capacity(Pipelined), MAX_BATCH_MESSAGES);

        window.push_batch(create_published_batch(MAX_MESSAGES - 3, MAX_BYTES - 1));
        assert_eq!(window.read_capacity(Pipelined), 3);
        window.push_batch(create_published_batch(1, 1));
        assert_eq!(window.read_capacity(Pipelined), 0);

        window.pop_batch();
        assert_eq!(window.read_capacity(Pipelined), MAX_BATCH_MESSAGES);
        window.has_publish_failed = true;
        assert_eq!(window.read_capacity(Pipelined), 0);
    }

    #[test]
    fn one_at_a_time_mode_reads_only_into_empty_window() {
        let mut window = PublishWindow::default();
        assert_eq!(window.read_capacity(OneAtATime), MAX_BATCH_MESSAGES);
        window.push_batch(create_published_batch(1, 10));
        assert_eq!(window.read_capacity(OneAtATime), 0);
    }

    #[test]
    fn undeliverable_batch_is_settled_after_earlier_batches() {
        let mut window = PublishWindow::default();
        window.push_batch(create_published_batch(2, 10));
        window.push_batch(InFlightBatch::Undeliverable(vec![Error::invalid("too large")]));
        assert!(window.pop_undeliverable().is_none());

        window.pop_batch();
        assert_eq!(window.pop_undeliverable().unwrap().len(), 1);
        assert_eq!((window.message_count, window.byte_count), (0, 0));
    }
}
