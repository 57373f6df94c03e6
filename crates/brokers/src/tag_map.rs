//! Assigns increasing tags to deliveries, and maps acks back to a value for each delivery.

use std::collections::BTreeMap;

use lina_core::transport::{Ack, Tag};

/// The unacknowledged deliveries of one subscription. `T` is typically the broker's delivery id.
#[derive(Debug)]
pub struct DeliveryTagMap<T> {
    values: BTreeMap<Tag, T>,
    last_tag: Tag,
}

impl<T> Default for DeliveryTagMap<T> {
    fn default() -> Self {
        Self { values: BTreeMap::new(), last_tag: 0 }
    }
}

impl<T> DeliveryTagMap<T> {
    /// Stores `value` under the next tag, and returns that tag.
    pub fn insert(&mut self, value: T) -> Tag {
        self.last_tag += 1;
        self.values.insert(self.last_tag, value);
        self.last_tag
    }

    /// Removes and returns the values of the deliveries that `acks` cover.
    pub fn remove_acked(&mut self, acks: &[Ack]) -> Vec<T> {
        let mut removed = Vec::new();
        for ack in acks {
            self.remove_into(*ack, &mut removed);
        }
        removed
    }

    /// Like [`remove_acked`](Self::remove_acked), but ignores an [`Ack::One`] for any delivery
    /// other than the oldest.
    pub fn remove_acked_in_order(&mut self, acks: &[Ack]) -> Vec<T> {
        let mut removed = Vec::new();
        for ack in acks {
            let is_out_of_order =
                matches!(ack, Ack::One(tag) if self.values.keys().next() != Some(tag));
            if !is_out_of_order {
                self.remove_into(*ack, &mut removed);
            }
        }
        removed
    }

    fn remove_into(&mut self, ack: Ack, removed: &mut Vec<T>) {
        match ack {
            Ack::One(tag) => removed.extend(self.values.remove(&tag)),
            Ack::Through(tag) => {
                let later_values = self.values.split_off(&tag.saturating_add(1));
                removed.extend(std::mem::replace(&mut self.values, later_values).into_values());
            }
        }
    }

    /// Returns the number of unacknowledged deliveries.
    pub fn len(&self) -> usize {
        self.values.len()
    }

    /// Returns true if every delivery is acknowledged.
    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// Returns the value for `tag`, unless that delivery is acknowledged.
    pub fn get(&self, tag: Tag) -> Option<&T> {
        self.values.get(&tag)
    }

    /// Iterates over the values, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.values.values()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_map(values: &str) -> DeliveryTagMap<char> {
        let mut map = DeliveryTagMap::default();
        for value in values.chars() {
            map.insert(value);
        }
        map
    }

    #[test]
    fn cumulative_ack_removes_earlier_unacked_deliveries() {
        let mut map = create_map("abcd");
        assert_eq!(map.remove_acked(&[Ack::One(2), Ack::Through(3)]), ['b', 'a', 'c']);
        assert_eq!(map.get(4), Some(&'d'));
    }

    #[test]
    fn in_order_removal_ignores_ack_that_skips_a_delivery() {
        let mut map = create_map("abc");
        assert_eq!(map.remove_acked_in_order(&[Ack::One(1), Ack::One(3)]), ['a']);
        assert_eq!(map.len(), 2);
    }
}
