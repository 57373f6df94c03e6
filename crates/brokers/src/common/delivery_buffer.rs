//! Buffers deliveries between an adapter's reader task or thread and `Subscription::receive`.

use std::collections::VecDeque;

use lina_core::transport::Delivery;
use lina_core::{Error, Result};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::MAX_RECEIVE_BYTES;

/// A FIFO buffer of deliveries with one receiver. The adapter's flow control bounds its size.
#[derive(Default)]
pub(crate) struct DeliveryBuffer {
    state: Mutex<BufferState>,
    state_changed: Notify,
}

#[derive(Default)]
struct BufferState {
    deliveries: VecDeque<Delivery>,
    /// The total size of the bodies in `deliveries`.
    body_bytes: usize,
    has_ended: bool,
    /// The subscription's first error.
    error: Option<Error>,
}

impl BufferState {
    fn check_error(&self) -> Result<()> {
        match &self.error {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    /// Removes up to `max_count` deliveries, and stops when their bodies reach
    /// `MAX_RECEIVE_BYTES`. Returns `None` if the receiver must wait for more deliveries.
    fn take_batch(&mut self, max_count: usize) -> Option<Vec<Delivery>> {
        let mut delivery_count = 0;
        let mut batch_bytes = 0;
        for delivery in self.deliveries.iter().take(max_count) {
            delivery_count += 1;
            batch_bytes += delivery.message.body().len();
            if batch_bytes >= MAX_RECEIVE_BYTES {
                break;
            }
        }
        if delivery_count == 0 && !self.has_ended {
            return None;
        }

        self.body_bytes -= batch_bytes;
        Some(self.deliveries.drain(..delivery_count).collect())
    }
}

fn sum_body_bytes<'a>(deliveries: impl IntoIterator<Item = &'a Delivery>) -> usize {
    deliveries.into_iter().map(|delivery| delivery.message.body().len()).sum()
}

impl DeliveryBuffer {
    /// Moves all of `deliveries` to the end of the buffer.
    pub(crate) fn append(&self, deliveries: &mut Vec<Delivery>) {
        if deliveries.is_empty() {
            return;
        }
        let mut state = self.state.lock();
        state.body_bytes += sum_body_bytes(deliveries.iter());
        state.deliveries.extend(deliveries.drain(..));
        self.state_changed.notify_one();
    }

    /// Removes the buffered deliveries for which `should_keep` returns false.
    pub(crate) fn retain(&self, should_keep: impl FnMut(&Delivery) -> bool) {
        let mut state = self.state.lock();
        state.deliveries.retain(should_keep);
        state.body_bytes = sum_body_bytes(&state.deliveries);
    }

    /// Marks the end of the deliveries. When the buffer is empty, `receive` returns an empty batch.
    pub(crate) fn mark_ended(&self) {
        self.state.lock().has_ended = true;
        self.state_changed.notify_one();
    }

    /// Makes `receive` fail, even if deliveries are buffered. Only the first error is kept.
    pub(crate) fn set_error(&self, error: Error) {
        self.state.lock().error.get_or_insert(error);
        self.state_changed.notify_one();
    }

    /// Returns the subscription's error, if one is set.
    pub(crate) fn check_error(&self) -> Result<()> {
        self.state.lock().check_error()
    }

    /// Returns the total size of the buffered bodies.
    pub(crate) fn body_bytes(&self) -> usize {
        self.state.lock().body_bytes
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.state.lock().deliveries.is_empty()
    }

    pub(crate) fn len(&self) -> usize {
        self.state.lock().deliveries.len()
    }

    /// Waits for up to `max_count` deliveries. This method is cancel safe.
    pub(crate) async fn receive(&self, max_count: usize) -> Result<Vec<Delivery>> {
        loop {
            {
                let mut state = self.state.lock();
                state.check_error()?;
                if let Some(batch) = state.take_batch(max_count) {
                    return Ok(batch);
                }
            }
            self.state_changed.notified().await;
        }
    }
}
