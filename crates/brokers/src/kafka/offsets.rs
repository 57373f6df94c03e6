//! Tracks which offsets of a partition a consumer group has acknowledged.
//!
//! Kafka commits one offset, below which every record is acknowledged. Acknowledged offsets above
//! it are stored in the commit's metadata: `lina1`, followed by the lengths of alternating
//! unacknowledged and acknowledged ranges. For example, the offset 10 with `lina1 2 3` means that
//! 12, 13 and 14 are acknowledged too.

use std::collections::{BTreeSet, VecDeque};
use std::fmt::Write;
use std::ops::Range;
use std::time::Instant;

use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode as ErrorCode};
use rdkafka::{Offset, TopicPartitionList};

use super::client::REQUEST_TIMEOUT;
use crate::common::BROKER_POLL_INTERVAL;

const METADATA_PREFIX: &str = "lina1";
/// Kafka allows 4,096 bytes, and the last range may end after this limit.
const MAX_METADATA_BYTES: usize = 4000;

#[derive(Debug, Default)]
pub(super) struct OffsetTracker {
    /// The offsets that have been read and are not acknowledged.
    unacked_offsets: BTreeSet<i64>,
    /// The next offset to read.
    next_offset: i64,
    /// The ranges ahead of the read position that an earlier reader acknowledged.
    acked_ranges: VecDeque<Range<i64>>,
    /// Whether the group had a committed offset when this tracker was fetched.
    pub(super) had_committed_offset: bool,
    /// Whether an offset has been acknowledged since the last commit.
    pub(super) has_uncommitted_acks: bool,
    /// Whether this reader has started a commit for the partition.
    pub(super) has_started_commit: bool,
}

pub(super) struct CommitMetadata {
    pub(super) text: String,
    /// Whether acknowledged ranges were omitted because of `MAX_METADATA_BYTES`.
    pub(super) is_truncated: bool,
}

/// Fetches the group's committed state for each of `partitions`. It blocks, and retries while the
/// group coordinator is starting, which happens on a group's first use.
pub(super) fn fetch_trackers<C: ConsumerContext>(
    consumer: &BaseConsumer<C>,
    topic_name: &str,
    partitions: &[i32],
) -> KafkaResult<Vec<(i32, OffsetTracker)>> {
    let started_at = Instant::now();
    loop {
        let result = fetch_trackers_once(consumer, topic_name, partitions);
        let is_coordinator_starting = matches!(
            result.as_ref().err().and_then(|error| error.rdkafka_error_code()),
            Some(
                ErrorCode::NotCoordinator
                    | ErrorCode::CoordinatorNotAvailable
                    | ErrorCode::CoordinatorLoadInProgress
            )
        );
        if !is_coordinator_starting || started_at.elapsed() > REQUEST_TIMEOUT {
            return result;
        }
        std::thread::sleep(BROKER_POLL_INTERVAL);
    }
}

fn fetch_trackers_once<C: ConsumerContext>(
    consumer: &BaseConsumer<C>,
    topic_name: &str,
    partitions: &[i32],
) -> KafkaResult<Vec<(i32, OffsetTracker)>> {
    let mut list = TopicPartitionList::new();
    for &partition in partitions {
        list.add_partition(topic_name, partition);
    }
    let committed_offsets = consumer.committed_offsets(list, REQUEST_TIMEOUT)?;

    let mut trackers = Vec::new();
    for entry in committed_offsets.elements() {
        entry.error()?;
        let tracker = match entry.offset() {
            Offset::Offset(offset) => OffsetTracker::from_commit(offset, entry.metadata()),
            _ => OffsetTracker::default(),
        };
        trackers.push((entry.partition(), tracker));
    }
    Ok(trackers)
}

impl OffsetTracker {
    fn from_commit(offset: i64, metadata: &str) -> Self {
        let fields = metadata.strip_prefix(METADATA_PREFIX).unwrap_or_default().split_whitespace();
        let mut lengths = fields.map_while(|field| field.parse::<u32>().ok());

        let mut acked_ranges = VecDeque::new();
        let mut range_end = offset;
        while let Some(unacked_len) = lengths.next()
            && let Some(acked_len) = lengths.next()
        {
            let range_start = range_end.saturating_add(unacked_len.into());
            range_end = range_start.saturating_add(acked_len.into());
            acked_ranges.push_back(range_start..range_end);
        }
        Self { next_offset: offset, acked_ranges, had_committed_offset: true, ..Self::default() }
    }

    /// Returns the offset to commit, which is where the next reader starts.
    pub(super) fn commit_offset(&self) -> i64 {
        self.unacked_offsets.first().copied().unwrap_or(self.next_offset)
    }

    /// Records that the record at `offset` was read. Returns true if it must be delivered.
    pub(super) fn record_read(&mut self, offset: i64) -> bool {
        // The log was truncated, so the offsets in `acked_ranges` now belong to other records.
        if offset < self.next_offset {
            self.acked_ranges.clear();
        }
        self.next_offset = offset + 1;

        while self.acked_ranges.pop_front_if(|range| range.end <= offset).is_some() {}
        let is_acked = self.acked_ranges.front().is_some_and(|range| range.contains(&offset));
        !is_acked && self.unacked_offsets.insert(offset)
    }

    pub(super) fn record_ack(&mut self, offset: i64) {
        self.has_uncommitted_acks |= self.unacked_offsets.remove(&offset);
    }

    /// Stops tracking `offset` without causing a commit. Only a reader that never commits may call
    /// it.
    pub(super) fn discard_offset(&mut self, offset: i64) {
        self.unacked_offsets.remove(&offset);
    }

    /// Encodes the metadata to commit with [`commit_offset`](Self::commit_offset).
    pub(super) fn encode_metadata(&self) -> CommitMetadata {
        // Every offset between two unacknowledged offsets is acknowledged.
        let range_starts = self.unacked_offsets.iter().map(|offset| offset + 1);
        let range_ends = self.unacked_offsets.iter().skip(1).copied().chain([self.next_offset]);
        let read_ranges = range_starts.zip(range_ends).map(|(start, end)| start..end);
        let unread_ranges =
            self.acked_ranges.iter().map(|range| range.start.max(self.next_offset)..range.end);

        let mut text = String::from(METADATA_PREFIX);
        let mut previous_end = self.commit_offset();
        for range in read_ranges.chain(unread_ranges).filter(|range| !range.is_empty()) {
            if text.len() > MAX_METADATA_BYTES {
                return CommitMetadata { text, is_truncated: true };
            }
            let _ = write!(text, " {} {}", range.start - previous_end, range.end - range.start);
            previous_end = range.end;
        }
        CommitMetadata { text, is_truncated: false }
    }

    /// Counts the unacknowledged offsets in `log_range`. It is valid only before the first read.
    pub(super) fn count_unacked(&self, log_range: Range<i64>) -> u64 {
        let count_in_log = |range: &Range<i64>| {
            (range.end.min(log_range.end) - range.start.max(log_range.start)).max(0)
        };
        let unread_count = count_in_log(&(self.next_offset..log_range.end));
        let acked_count: i64 = self.acked_ranges.iter().map(count_in_log).sum();
        (unread_count - acked_count).max(0) as u64
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn tracker_skips_exactly_the_acked_offsets_after_restarts() {
        for seed in 0..300 {
            let mut rng = SmallRng::seed_from_u64(seed);
            let mut expected_unacked: BTreeSet<i64> = (0..200).collect();
            let mut tracker = OffsetTracker::default();

            while !expected_unacked.is_empty() {
                let expected_count = expected_unacked.len() as u64;
                assert_eq!(tracker.count_unacked(0..200), expected_count, "seed {seed}");

                let start_offset = tracker.commit_offset();
                for offset in start_offset..rng.random_range(start_offset..=200) {
                    let is_unacked = expected_unacked.contains(&offset);
                    assert_eq!(tracker.record_read(offset), is_unacked, "seed {seed}");
                    if rng.random_bool(0.6) && expected_unacked.remove(&offset) {
                        tracker.record_ack(offset);
                    }
                }

                let metadata = tracker.encode_metadata();
                tracker = OffsetTracker::from_commit(tracker.commit_offset(), &metadata.text);
            }
        }
    }
}
