//! Numbered messages, and receiving them from a subscription or a handler.

use std::sync::Arc;

use lina::Message;
use lina::transport::{Delivery, Subscription};
use parking_lot::Mutex;

use crate::wait::{QUIET_PERIOD, stop_signal_when, with_timeout};

/// Returns a message whose body is `number` in decimal.
pub(crate) fn create_message(number: u64) -> Message {
    Message::new(number.to_string())
}

/// Returns a message whose body and id are `number` in decimal.
pub(crate) fn create_message_with_id(number: u64) -> Message {
    create_message(number).with_id(number.to_string())
}

/// Returns a message whose body is `number`, padded with spaces to `body_len` bytes.
pub(crate) fn create_padded_message(number: u64, body_len: usize) -> Message {
    let mut body = number.to_string().into_bytes();
    body.resize(body_len, b' ');
    Message::new(body)
}

pub(crate) fn parse_number(message: &Message) -> u64 {
    message.text().unwrap().trim().parse().unwrap()
}

pub(crate) fn parse_numbers(deliveries: &[Delivery]) -> Vec<u64> {
    deliveries.iter().map(|delivery| parse_number(&delivery.message)).collect()
}

/// Receives exactly `count` deliveries, and does not acknowledge them.
pub(crate) async fn receive_deliveries(
    subscription: &mut Box<dyn Subscription>,
    count: usize,
) -> Vec<Delivery> {
    let mut deliveries = Vec::new();
    while deliveries.len() < count {
        let batch = with_timeout(subscription.receive(count - deliveries.len())).await;
        deliveries.extend(batch.unwrap());
    }
    deliveries
}

/// Like [`receive_deliveries`], but returns the messages' numbers.
pub(crate) async fn receive_numbers(
    subscription: &mut Box<dyn Subscription>,
    count: usize,
) -> Vec<u64> {
    parse_numbers(&receive_deliveries(subscription, count).await)
}

pub(crate) async fn assert_no_delivery(subscription: &mut Box<dyn Subscription>) {
    let received = tokio::time::timeout(QUIET_PERIOD, subscription.receive(1)).await;
    assert!(received.is_err(), "expected no delivery, received {received:?}");
}

/// The numbers of the messages that a handler was called with, in order. Clones share the list.
#[derive(Clone, Default)]
pub(crate) struct HandlerLog(Arc<Mutex<Vec<u64>>>);

impl HandlerLog {
    pub(crate) fn record(&self, message: &Message) {
        self.0.lock().push(parse_number(message));
    }

    pub(crate) fn numbers(&self) -> Vec<u64> {
        self.0.lock().clone()
    }

    /// Returns a stop signal for a consumer, which resolves when the log has `count` entries.
    pub(crate) fn stop_signal_at(&self, count: usize) -> impl Future<Output = ()> + use<> {
        let log = self.clone();
        stop_signal_when(move || log.0.lock().len() >= count)
    }
}
