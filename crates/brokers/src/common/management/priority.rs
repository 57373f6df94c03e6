//! Caches whether each queue was declared with [`Order::Priority`].
//!
//! HornetQ and Artemis deliver every queue by priority, so the publisher decides whether messages
//! with the same key can be reordered. The declaration is stored as an empty marker queue, which a
//! user without the management permission can also detect.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use lina_core::transport::Order;
use lina_core::{Destination, Message, Result};

/// The suffix that turns a queue's name into the name of its marker queue.
pub(crate) const PRIORITY_MARKER_SUFFIX: &str = ".lina-priority";
const CACHE_TTL: Duration = Duration::from_secs(5);

/// One publisher's cache of the declared order of each destination.
#[derive(Default)]
pub(crate) struct OrderCache(HashMap<Destination, CachedOrder>);

struct CachedOrder {
    order: Order,
    read_at: Instant,
}

impl OrderCache {
    /// Returns the order with which to encode `messages`. `has_marker` is polled only if a message
    /// has both a key and a priority, and the cache entry is missing or has expired.
    pub(crate) async fn get_order(
        &mut self,
        destination: &Destination,
        messages: &[Message],
        has_marker: impl Future<Output = Result<bool>>,
    ) -> Result<Order> {
        let has_key_and_priority =
            |message: &Message| message.priority().is_some() && message.key().is_some();
        if *destination == Destination::Replies || !messages.iter().any(has_key_and_priority) {
            return Ok(Order::Fifo);
        }
        if let Some(cached) = self.0.get(destination)
            && cached.read_at.elapsed() < CACHE_TTL
        {
            return Ok(cached.order);
        }

        let order = if has_marker.await? { Order::Priority } else { Order::Fifo };
        self.0.insert(destination.clone(), CachedOrder { order, read_at: Instant::now() });
        Ok(order)
    }
}
