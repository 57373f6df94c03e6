//! Tracks the tags of the current subscription, and acknowledges them with the fewest acks.

use std::collections::{BTreeSet, HashSet};

use lina_core::transport::{Ack, Tag};

/// Whether to send an individual ack for each finished delivery that is *out of order*, which means
/// that an earlier delivery is unfinished. A cumulative ack covers the other finished deliveries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum IndividualAckMode {
    Never,
    /// Only if more than half of the finished deliveries are out of order.
    IfMajority,
    Always,
}

/// The numbers of unacknowledged deliveries.
#[derive(Clone, Copy)]
pub(super) struct UnackedCounts {
    pub(super) unfinished: usize,
    pub(super) finished: usize,
}

#[derive(Default)]
pub(crate) struct AckTracker {
    /// Increases whenever a subscription ends. A tag is valid only in the epoch of its delivery.
    epoch: u64,
    unfinished: BTreeSet<Tag>,
    /// Finished, and not yet acknowledged.
    finished: Vec<Tag>,
    /// The unfinished deliveries that the broker has requeued.
    revoked: HashSet<Tag>,
}

impl AckTracker {
    pub(super) fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(crate) fn unfinished_count(&self) -> usize {
        self.unfinished.len()
    }

    pub(crate) fn finished_count(&self) -> usize {
        self.finished.len()
    }

    pub(super) fn counts(&self) -> UnackedCounts {
        UnackedCounts { unfinished: self.unfinished_count(), finished: self.finished_count() }
    }

    pub(crate) fn list_unacked_tags(&self) -> Vec<Tag> {
        self.unfinished.iter().chain(&self.finished).copied().collect()
    }

    /// Discards all tags.
    pub(super) fn start_next_epoch(&mut self) {
        *self = Self { epoch: self.epoch + 1, ..Self::default() };
    }

    pub(super) fn add_tag(&mut self, tag: Tag) {
        self.unfinished.insert(tag);
    }

    pub(super) fn finish_tag(&mut self, tag: Tag) {
        if self.unfinished.remove(&tag) {
            self.finished.push(tag);
        }
        if !self.revoked.is_empty() {
            self.revoked.remove(&tag);
        }
    }

    /// Marks those of `tags` that are unfinished as revoked.
    pub(super) fn revoke_tags(&mut self, tags: Vec<Tag>) {
        self.revoked.extend(tags.into_iter().filter(|tag| self.unfinished.contains(tag)));
    }

    pub(super) fn is_revoked(&self, tag: Tag) -> bool {
        !self.revoked.is_empty() && self.revoked.contains(&tag)
    }

    /// Returns one cumulative ack for the deliveries before the first unfinished one, followed by
    /// the individual acks that `mode` selects.
    pub(super) fn take_acks(&mut self, mode: IndividualAckMode) -> Vec<Ack> {
        let finished_count = self.finished.len();
        let first_unfinished = self.unfinished.first().copied().unwrap_or(Tag::MAX);
        let last_in_order = self.finished.extract_if(.., |tag| *tag < first_unfinished).max();
        let mut acks = Vec::from_iter(last_in_order.map(Ack::Through));

        let out_of_order_count = self.finished.len();
        let sends_individual_acks = match mode {
            IndividualAckMode::Never => false,
            IndividualAckMode::IfMajority => out_of_order_count * 2 > finished_count,
            IndividualAckMode::Always => true,
        };
        if sends_individual_acks {
            acks.extend(self.finished.drain(..).map(Ack::One));
        }
        acks
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::seq::SliceRandom;
    use rand::{RngExt, SeedableRng};

    use super::IndividualAckMode::{Always, IfMajority, Never};
    use super::*;

    fn create_tracker(last_tag: Tag, finished_tags: &[Tag]) -> AckTracker {
        let mut tracker = AckTracker::default();
        for tag in 1..=last_tag {
            tracker.add_tag(tag);
        }
        for tag in finished_tags {
            tracker.finish_tag(*tag);
        }
        tracker
    }

    #[test]
    fn cumulative_ack_stops_before_first_unfinished_tag() {
        let mut tracker = create_tracker(5, &[2, 1, 4]);
        assert_eq!(tracker.take_acks(Never), [Ack::Through(2)]);
        assert_eq!(tracker.list_unacked_tags(), [3, 5, 4]);
        assert_eq!(tracker.take_acks(Always), [Ack::One(4)]);
    }

    #[test]
    fn majority_mode_requires_more_than_half_out_of_order() {
        assert_eq!(create_tracker(4, &[1, 3]).take_acks(IfMajority), [Ack::Through(1)]);
        let expected = [Ack::Through(1), Ack::One(3), Ack::One(4)];
        assert_eq!(create_tracker(4, &[1, 3, 4]).take_acks(IfMajority), expected);
    }

    #[test]
    fn acks_cover_each_finished_delivery_once_and_never_an_unfinished_one() {
        const TAG_COUNT: Tag = 60;
        for seed in 0..500 {
            let mut rng = SmallRng::seed_from_u64(seed);
            let mut tracker = create_tracker(TAG_COUNT, &[]);
            let mut unacked: BTreeSet<Tag> = (1..=TAG_COUNT).collect();
            let mut finished = BTreeSet::new();
            let mut finish_order: Vec<Tag> = (1..=TAG_COUNT).collect();
            for chunk in finish_order.chunks_mut(rng.random_range(1..30)) {
                chunk.shuffle(&mut rng);
            }

            for tag in finish_order {
                tracker.finish_tag(tag);
                finished.insert(tag);
                let is_last = finished.len() == TAG_COUNT as usize;
                if !is_last && rng.random_ratio(3, 4) {
                    continue;
                }
                for ack in tracker.take_acks([Never, IfMajority, Always][rng.random_range(0..3)]) {
                    let covered_tags = match ack {
                        Ack::One(tag) => tag..=tag,
                        Ack::Through(tag) => 0..=tag,
                    };
                    assert!(unacked.contains(covered_tags.end()), "seed {seed}: repeated {ack:?}");
                    for tag in unacked.extract_if(covered_tags, |_| true) {
                        assert!(finished.contains(&tag), "seed {seed}: {tag} is unfinished");
                    }
                }
            }
            assert!(unacked.is_empty());
        }
    }
}
