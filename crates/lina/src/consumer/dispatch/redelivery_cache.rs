//! Remembers messages that were handled after their delivery could no longer be acknowledged.
//!
//! The redelivery of such a message needs only an ack. Without this cache, a handler that takes
//! longer than the broker's lease would run for the same message indefinitely.

use std::collections::HashMap;
use std::time::Duration;

use lina_core::{Id, Message};
use tokio::time::Instant;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::consumer::now::Now;

const MAX_ENTRY_COUNT: usize = 1 << 16;
/// An entry is kept this long after the first redelivery, because that ack may also be lost.
const ENTRY_TTL: Duration = Duration::from_secs(60);

#[derive(PartialEq, Eq, Hash)]
struct CacheKey {
    id: Id,
    /// A hash of the body and the reply address.
    content_hash: u64,
}

impl CacheKey {
    /// Returns `None` if `message` has no id, because two equal messages may then be distinct.
    fn from_message(message: &Message) -> Option<Self> {
        let id = message.id()?.clone();
        // A request that is resent with a new reply address needs a new reply.
        let reply_to_hash = xxh3_64(message.reply_to().unwrap_or_default().as_bytes());
        Some(Self { id, content_hash: xxh3_64_with_seed(message.body(), reply_to_hash) })
    }
}

/// A delivery of a message that is already handled.
#[derive(Debug, PartialEq)]
pub(super) enum Redelivery {
    First,
    Repeated,
}

#[derive(Default)]
pub(super) struct RedeliveryCache {
    /// The time of each message's first redelivery, or `None` before it.
    entries: HashMap<CacheKey, Option<Instant>>,
}

impl RedeliveryCache {
    /// Records that `message` is handled. A full cache is cleared first.
    pub(super) fn insert(&mut self, message: &Message) {
        if self.entries.len() == MAX_ENTRY_COUNT {
            self.entries.clear();
        }
        if let Some(key) = CacheKey::from_message(message) {
            self.entries.insert(key, None);
        }
    }

    /// Looks up a delivered `message`. Returns `None` if it must be handled.
    #[inline]
    pub(super) fn record_delivery(&mut self, message: &Message, now: &Now) -> Option<Redelivery> {
        if self.entries.is_empty() {
            return None;
        }
        let key = CacheKey::from_message(message)?;
        let redelivered_at = self.entries.get_mut(&key)?;
        match *redelivered_at {
            None => {
                *redelivered_at = Some(now.instant());
                Some(Redelivery::First)
            }
            Some(time) if now.duration_since(time) <= ENTRY_TTL => Some(Redelivery::Repeated),
            Some(_) => {
                self.entries.remove(&key);
                None
            }
        }
    }

    pub(super) fn remove_expired(&mut self, now: &Now) {
        self.entries.retain(|_, redelivered_at| {
            redelivered_at.is_none_or(|time| now.duration_since(time) <= ENTRY_TTL)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::consumer::dispatch::tests::TestClock;

    #[test]
    fn entry_expires_only_after_first_redelivery() {
        let mut clock = TestClock::new();
        let mut cache = RedeliveryCache::default();
        let message = Message::new("body").with_id("1");
        cache.insert(&message);

        clock.advance(ENTRY_TTL * 2);
        cache.remove_expired(&clock.now());
        assert_eq!(cache.record_delivery(&message, &clock.now()), Some(Redelivery::First));
        clock.advance(ENTRY_TTL);
        assert_eq!(cache.record_delivery(&message, &clock.now()), Some(Redelivery::Repeated));
        clock.advance(Duration::from_millis(1));
        assert_eq!(cache.record_delivery(&message, &clock.now()), None);
    }

    #[test]
    fn match_requires_equal_id_body_and_reply_address() {
        let mut cache = RedeliveryCache::default();
        let message = Message::new("body").with_id("1");
        cache.insert(&message);
        cache.insert(&Message::new("body"));

        for other in [
            Message::new("body"),
            message.clone().with_id("2"),
            message.clone().with_body("other"),
            message.with_reply_to("replies"),
        ] {
            assert_eq!(cache.record_delivery(&other, &TestClock::new().now()), None, "{other:?}");
        }
    }
}
