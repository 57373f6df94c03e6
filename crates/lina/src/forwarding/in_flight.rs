//! Maps the sequence numbers of a buffered sender back to the items that its caller sent.

use std::collections::VecDeque;

use lina_core::{Message, Result};

use super::{BufferedSender, ForwardingStatus};

/// One item for each message that was appended to a [`BufferedSender`] and whose outcome has not been
/// collected. Every message of that sender must have an item here, starting with its first.
pub(crate) struct InFlightItems<T> {
    items: VecDeque<T>,
    /// The sequence number of `items[0]`.
    first_seq: u64,
}

impl<T> Default for InFlightItems<T> {
    fn default() -> Self {
        Self { items: VecDeque::new(), first_seq: 0 }
    }
}

impl<T> InFlightItems<T> {
    pub(crate) fn len(&self) -> usize {
        self.items.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// The total number of items that [`Self::drain_settled`] has removed.
    pub(crate) fn settled_count(&self) -> u64 {
        self.first_seq
    }

    /// The sequence number after that of the last item.
    pub(crate) fn end_seq(&self) -> u64 {
        self.first_seq + self.items.len() as u64
    }

    /// Adds the item of a message that the caller has appended with the sequence number `seq`.
    #[cfg(any(test, feature = "once"))]
    pub(crate) fn push(&mut self, seq: u64, item: T) {
        debug_assert_eq!(seq, self.end_seq(), "sequence gap in a buffered sender");
        self.items.push_back(item);
    }

    /// Appends a message to `sender` for each item of `unsent` until the buffer is full, and moves
    /// those items here.
    pub(crate) fn send(
        &mut self,
        sender: &BufferedSender,
        unsent: &mut VecDeque<T>,
        create_message: impl FnMut(&T) -> Message,
    ) {
        let end_seq = sender.append_until_full(&mut unsent.iter().map(create_message));
        let appended_count = (end_seq - self.end_seq()) as usize;
        self.items.extend(unsent.drain(..appended_count));
    }

    /// Removes the items that are settled according to `status`, and yields each with its outcome.
    pub(crate) fn drain_settled(
        &mut self,
        status: &ForwardingStatus,
    ) -> impl ExactSizeIterator<Item = (T, Result<()>)> {
        let snapshot = status.get_settlement_snapshot();
        let first_seq = std::mem::replace(&mut self.first_seq, snapshot.settled_end);
        let settled_count = (snapshot.settled_end - first_seq) as usize;
        self.items.drain(..settled_count).enumerate().map(move |(offset, item)| {
            // `get_outcome` takes a lock, which the common case avoids.
            if snapshot.has_failures {
                (item, status.get_outcome(first_seq + offset as u64))
            } else {
                (item, Ok(()))
            }
        })
    }

    pub(crate) fn into_items(self) -> VecDeque<T> {
        self.items
    }
}

#[cfg(test)]
mod tests {
    use lina_core::Error;
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn each_settled_item_is_drained_once_in_order_with_its_outcome() {
        for seed in 0..200 {
            let mut rng = SmallRng::seed_from_u64(seed);
            let status = ForwardingStatus::default();
            let mut in_flight = InFlightItems::default();
            let mut expected = Vec::new();
            let mut drained = Vec::new();
            for _ in 0..100 {
                let end_seq = in_flight.end_seq();
                let next_seq = status.settled_end();
                match rng.random_range(0..3) {
                    0 => in_flight.push(end_seq, format!("item {end_seq}")),
                    1 if next_seq < end_seq => {
                        let is_forwarded = rng.random_bool(0.9);
                        if !is_forwarded {
                            let error = Error::invalid("too large");
                            status.record_failure(next_seq..next_seq + 1, &error);
                        }
                        status.advance_settled_end(next_seq + 1);
                        expected.push((format!("item {next_seq}"), is_forwarded));
                    }
                    _ => {
                        let settled = in_flight.drain_settled(&status);
                        drained.extend(settled.map(|(item, outcome)| (item, outcome.is_ok())));
                        assert_eq!(drained, expected, "seed {seed}");
                        assert_eq!(in_flight.end_seq(), end_seq, "seed {seed}");
                    }
                }
            }
        }
    }
}
