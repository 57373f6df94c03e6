//! Selects the next deliveries to run, in order and one job at a time for each key.
//!
//! Each key that has deliveries is in exactly one state: ready, locked by a job, delayed after a
//! failure, or suspended by a pause. Only a ready key can be taken, which guarantees the order.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::BuildHasher;

use lina_core::Message;
use lina_core::transport::Tag;
use tokio::time::Instant;

use super::job::PendingDelivery;
use crate::consumer::now::Now;

/// A unit of scheduling.
enum ScheduleEntry {
    /// The hash of a key, whose deliveries are in `key_queues`.
    Key(u64),
    Keyless(Box<PendingDelivery>),
}

#[derive(Default)]
pub(super) struct KeyScheduler {
    /// The waiting deliveries of each key. A locked key has an entry even if none are waiting.
    key_queues: HashMap<u64, VecDeque<PendingDelivery>>,
    ready: VecDeque<ScheduleEntry>,
    /// Ordered by retry time. The tag makes each map key unique.
    delayed: BTreeMap<(Instant, Tag), ScheduleEntry>,
    /// The entries that were unavailable in the current pause, least recently tried first.
    suspended: VecDeque<ScheduleEntry>,
    /// No job may start before this time, so that no delivery of a stream runs before a retry.
    blocked_until: Option<Instant>,
}

impl KeyScheduler {
    /// Returns the value for `PendingDelivery::key_hash`, or `None` if `message` has no key.
    pub(super) fn hash_key(&self, message: &Message) -> Option<u64> {
        Some(self.key_queues.hasher().hash_one((message.key()?, message.key_scope())))
    }

    /// Adds `delivery` after the other deliveries with its key.
    pub(super) fn push(&mut self, delivery: PendingDelivery) {
        let Some(key_hash) = delivery.key_hash else {
            return self.ready.push_back(ScheduleEntry::Keyless(Box::new(delivery)));
        };
        match self.key_queues.entry(key_hash) {
            Entry::Occupied(entry) => entry.into_mut().push_back(delivery),
            Entry::Vacant(entry) => {
                entry.insert(VecDeque::from([delivery]));
                self.ready.push_back(ScheduleEntry::Key(key_hash));
            }
        }
    }

    /// Returns the number of ready keys and ready keyless deliveries.
    pub(super) fn ready_count(&self) -> usize {
        self.ready.len()
    }

    /// Returns true while a delay from [`Self::requeue_in_tag_order`] is in effect.
    pub(super) fn is_blocked(&self) -> bool {
        self.blocked_until.is_some()
    }

    pub(super) fn has_suspended(&self) -> bool {
        !self.suspended.is_empty()
    }

    /// Returns the delivery that [`Self::take_batch`] would take first.
    pub(super) fn peek(&self) -> Option<&PendingDelivery> {
        match self.ready.front()? {
            ScheduleEntry::Key(key_hash) => self.key_queues.get(key_hash)?.front(),
            ScheduleEntry::Keyless(delivery) => Some(delivery),
        }
    }

    /// Moves up to `max_size` deliveries into the empty `batch`, and locks their keys. Deliveries
    /// with the same key are adjacent in `batch`.
    pub(super) fn take_batch(
        &mut self,
        batch: &mut Vec<PendingDelivery>,
        max_size: usize,
        now: &Now,
    ) {
        // Each delivery that joins the batch may lower its size limit.
        let mut size_limit = max_size;
        let mut try_reserve_slot = |batch_size: usize, delivery: &PendingDelivery| {
            let new_limit = size_limit.min(delivery.get_batch_limit(now));
            let has_capacity = batch_size < new_limit;
            if has_capacity {
                size_limit = new_limit;
            }
            has_capacity
        };

        while batch.len() < max_size
            && self.peek().is_some_and(|next| try_reserve_slot(batch.len(), next))
            && let Some(entry) = self.ready.pop_front()
        {
            match entry {
                ScheduleEntry::Keyless(delivery) => batch.push(*delivery),
                ScheduleEntry::Key(key_hash) => {
                    let Some(queue) = self.key_queues.get_mut(&key_hash) else { continue };
                    batch.extend(queue.pop_front());
                    while batch.len() < max_size
                        && queue.front().is_some_and(|next| try_reserve_slot(batch.len(), next))
                    {
                        batch.extend(queue.pop_front());
                    }
                }
            }
        }
    }

    /// Unlocks the keys of `batch`, and drops its deliveries.
    pub(super) fn complete_batch(&mut self, batch: &mut Vec<PendingDelivery>) {
        self.unlock_keys(batch);
        batch.clear();
    }

    /// Makes each key of `batch` ready, or removes it if it has no waiting deliveries.
    pub(super) fn unlock_keys(&mut self, batch: &[PendingDelivery]) {
        for group in batch.chunk_by(|left, right| left.key_hash == right.key_hash) {
            if let Some(key_hash) = group[0].key_hash
                && let Entry::Occupied(entry) = self.key_queues.entry(key_hash)
            {
                if entry.get().is_empty() {
                    entry.remove();
                } else {
                    self.ready.push_back(ScheduleEntry::Key(key_hash));
                }
            }
        }
    }

    /// Moves the deliveries of `batch` back to the front of their keys. The keys are delayed until
    /// `retry_at`. If that is `None`, they are the next to be taken.
    pub(super) fn requeue_batch(
        &mut self,
        batch: &mut Vec<PendingDelivery>,
        retry_at: Option<Instant>,
    ) {
        while let Some(delivery) = batch.pop() {
            let tag = delivery.tag;
            let entry = match delivery.key_hash {
                None => ScheduleEntry::Keyless(Box::new(delivery)),
                Some(key_hash) => {
                    self.key_queues.entry(key_hash).or_default().push_front(delivery);
                    if batch.last().is_some_and(|previous| previous.key_hash == Some(key_hash)) {
                        continue;
                    }
                    ScheduleEntry::Key(key_hash)
                }
            };
            if let Some(retry_at) = retry_at {
                self.delayed.insert((retry_at, tag), entry);
            } else {
                self.ready.push_front(entry);
            }
        }
    }

    /// Moves the deliveries of `batch` back to their original positions, and blocks all deliveries
    /// until `retry_at`. No delivery in the scheduler may have a key hash.
    pub(super) fn requeue_in_tag_order(
        &mut self,
        batch: &mut Vec<PendingDelivery>,
        retry_at: Option<Instant>,
    ) {
        for delivery in batch.drain(..) {
            let index = self.ready.partition_point(
                |entry| matches!(entry, ScheduleEntry::Keyless(other) if other.tag < delivery.tag),
            );
            self.ready.insert(index, ScheduleEntry::Keyless(Box::new(delivery)));
        }
        self.blocked_until = self.blocked_until.max(retry_at);
    }

    /// Moves the deliveries of `batch` back to the front of their keys, and suspends those keys.
    pub(super) fn suspend_batch(&mut self, batch: &mut Vec<PendingDelivery>) {
        let previous_ready_count = self.ready.len();
        self.requeue_batch(batch, None);
        let requeued_count = self.ready.len() - previous_ready_count;
        self.suspended.extend(self.ready.drain(..requeued_count));
    }

    /// Makes the least recently tried suspended entry ready, unless another entry is ready.
    pub(super) fn resume_next_if_none_ready(&mut self) {
        if self.ready.is_empty() {
            self.ready.extend(self.suspended.pop_front());
        }
    }

    /// Makes all suspended entries ready, before the other ready entries.
    pub(super) fn resume_all(&mut self) {
        while let Some(entry) = self.suspended.pop_back() {
            self.ready.push_front(entry);
        }
    }

    /// Makes each waiting delivery for which `is_excluded` returns true run by itself.
    pub(super) fn exclude_from_batches(&mut self, is_excluded: impl Fn(Tag) -> bool) {
        let entries =
            self.ready.iter_mut().chain(self.delayed.values_mut()).chain(&mut self.suspended);
        let keyless_deliveries = entries.filter_map(|entry| match entry {
            ScheduleEntry::Keyless(delivery) => Some(&mut **delivery),
            ScheduleEntry::Key(_) => None,
        });
        for delivery in keyless_deliveries.chain(self.key_queues.values_mut().flatten()) {
            if is_excluded(delivery.tag) {
                delivery.max_batch_size = 1;
            }
        }
    }

    /// Ends the delays that have elapsed. Returns the time at which the next one elapses.
    pub(super) fn advance_time(&mut self, now: &Now) -> Option<Instant> {
        self.blocked_until.take_if(|time| now.has_reached(*time));
        while let Some(entry) = self.delayed.first_entry()
            && now.has_reached(entry.key().0)
        {
            self.ready.push_back(entry.remove());
        }

        let next_retry_at = self.delayed.first_key_value().map(|((time, _), _)| *time);
        [next_retry_at, self.blocked_until].into_iter().flatten().min()
    }

    /// Drops all waiting deliveries. A locked key stays locked until its job ends.
    pub(super) fn clear(&mut self) {
        self.resume_all();
        let delayed_entries = std::mem::take(&mut self.delayed).into_values();
        for entry in self.ready.drain(..).chain(delayed_entries) {
            if let ScheduleEntry::Key(key_hash) = entry {
                self.key_queues.remove(&key_hash);
            }
        }
        for queue in self.key_queues.values_mut() {
            queue.clear();
        }
    }
}
