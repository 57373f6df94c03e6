//! The state that a subscription shares with its reader thread, including commits and rebalances.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use lina_core::transport::{Ack, Delivery};
use lina_core::{ErrorKind, Result};
use parking_lot::{Condvar, Mutex};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::KafkaError;
use rdkafka::{ClientContext, Offset, TopicPartitionList};

use super::client::{ErrorContext, convert_error};
use super::offsets::{self, OffsetTracker};
use super::topic::KafkaTopic;
use crate::DeliveryTagMap;
use crate::common::delivery_buffer::DeliveryBuffer;

/// How long handlers may take to finish a revoked partition's messages before it is reassigned.
const REVOCATION_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReadMode {
    Shared {
        prefetch: usize,
    },
    /// Like `Shared`, but the topic must have one partition, so that one member reads all of it.
    Exclusive {
        prefetch: usize,
    },
    Browse,
    Peek,
}

impl ReadMode {
    /// Returns true if the reader joins its group. Otherwise it assigns all partitions to itself.
    pub(super) fn joins_group(self) -> bool {
        matches!(self, Self::Shared { .. } | Self::Exclusive { .. })
    }
}

pub(super) struct ReaderState {
    pub(super) topic: KafkaTopic,
    pub(super) mode: ReadMode,
    pub(super) buffer: DeliveryBuffer,
    pub(super) progress: Mutex<ReadProgress>,
    /// Notified after an ack, and when the subscription starts to close.
    pub(super) progress_changed: Condvar,
}

#[derive(Default)]
pub(super) struct ReadProgress {
    pub(super) unacked: DeliveryTagMap<RecordPosition>,
    /// The tracker of each assigned partition.
    pub(super) trackers: HashMap<i32, OffsetTracker>,
    /// Deliveries that are not in the buffer yet. They are added as a batch, because each addition
    /// wakes the receiver.
    pub(super) staged_deliveries: Vec<Delivery>,
    /// Whether the last commit was asynchronous or failed.
    pub(super) has_unverified_commit: bool,
    /// Whether the group has completed a rebalance with this member.
    has_joined: bool,
    pub(super) is_closing: bool,
}

#[derive(Clone, Copy)]
pub(super) struct RecordPosition {
    pub(super) partition: i32,
    pub(super) offset: i64,
}

impl ReaderState {
    pub(super) fn new(topic: KafkaTopic, mode: ReadMode) -> Self {
        Self {
            topic,
            mode,
            buffer: DeliveryBuffer::default(),
            progress: Mutex::default(),
            progress_changed: Condvar::new(),
        }
    }

    pub(super) fn record_acks(&self, acks: &[Ack]) {
        let ReadProgress { unacked, trackers, .. } = &mut *self.progress.lock();
        for position in unacked.remove_acked(acks) {
            if let Some(tracker) = trackers.get_mut(&position.partition) {
                tracker.record_ack(position.offset);
            }
        }
        self.progress_changed.notify_one();
    }

    /// Returns true until the reader has joined its group. A join waits until the session of any
    /// dead member has timed out, and the reader may then receive that member's partitions.
    pub(super) fn is_joining(&self) -> bool {
        self.mode.joins_group() && !self.progress.lock().has_joined
    }

    pub(super) fn request_close(&self) {
        self.progress.lock().is_closing = true;
        self.progress_changed.notify_one();
    }

    pub(super) fn flush_staged_deliveries(&self) {
        self.buffer.append(&mut self.progress.lock().staged_deliveries);
    }

    /// Commits each partition that has new acks. `CommitMode::Sync` also repeats earlier commits,
    /// which may still be in flight.
    pub(super) fn commit_offsets(
        &self,
        consumer: &BaseConsumer<ReaderContext>,
        commit_mode: CommitMode,
    ) -> Result<()> {
        let KafkaTopic { address, name, .. } = &self.topic;
        let is_sync = matches!(commit_mode, CommitMode::Sync);
        let mut list = TopicPartitionList::new();
        let mut is_truncated = false;
        for (partition, tracker) in &mut self.progress.lock().trackers {
            let has_new_acks = std::mem::take(&mut tracker.has_uncommitted_acks);
            if has_new_acks || (is_sync && tracker.has_started_commit) {
                let metadata = tracker.encode_metadata();
                let mut entry = list.add_partition(name, *partition);
                entry
                    .set_offset(Offset::Offset(tracker.commit_offset()))
                    .map_err(|error| convert_error(address, &error))?;
                entry.set_metadata(metadata.text);
                is_truncated |= metadata.is_truncated;
                tracker.has_started_commit = true;
            }
        }

        if list.count() > 0 {
            let result = consumer.commit(&list, commit_mode);
            self.progress.lock().has_unverified_commit = result.is_err() || !is_sync;
            result.map_err(|error| convert_error(address, &error))?;
        }

        if is_truncated && self.mode == ReadMode::Browse {
            let cause = format_args!(
                "the commit metadata of {name} cannot record this many non-contiguous removals; \
                 remove the oldest dead letters first"
            );
            return Err(address.create_error(ErrorKind::Refused, cause));
        }
        Ok(())
    }

    /// Waits for the handlers of `partitions`, and commits before another member is assigned them.
    fn release_partitions(&self, consumer: &BaseConsumer<ReaderContext>, partitions: &[i32]) {
        let is_revoked = |position: &RecordPosition| partitions.contains(&position.partition);
        let mut progress = self.progress.lock();

        // Withdraw the deliveries that Lina has not received. Their offsets stay unacknowledged.
        let mut withdrawn_tags = Vec::new();
        self.buffer.append(&mut progress.staged_deliveries);
        self.buffer.retain(|delivery| {
            let must_withdraw = progress.unacked.get(delivery.tag).is_some_and(is_revoked);
            if must_withdraw {
                withdrawn_tags.push(Ack::One(delivery.tag));
            }
            !must_withdraw
        });
        progress.unacked.remove_acked(&withdrawn_tags);

        let must_wait_for_acks = |progress: &mut ReadProgress| {
            !progress.is_closing && progress.unacked.iter().any(is_revoked)
        };
        let is_assignment_lost = consumer.assignment_lost();
        let timeout = if is_assignment_lost { Duration::ZERO } else { REVOCATION_TIMEOUT };
        self.progress_changed.wait_while_for(&mut progress, must_wait_for_acks, timeout);
        if must_wait_for_acks(&mut progress) {
            let cause = format_args!(
                "a partition of {} was reassigned while it had unacknowledged deliveries",
                self.topic.name
            );
            self.buffer.set_error(self.topic.address.create_error(ErrorKind::Unreachable, cause));
        }
        drop(progress);

        if !is_assignment_lost {
            // A failed commit only causes the next reader to receive some messages again.
            let _ = self.commit_offsets(consumer, CommitMode::Sync);
        }
        self.progress.lock().trackers.retain(|partition, _| !partitions.contains(partition));
    }
}

/// Handles librdkafka's callbacks for a reader.
pub(super) struct ReaderContext {
    pub(super) state: Arc<ReaderState>,
    pub(super) error_context: ErrorContext,
}

impl ClientContext for ReaderContext {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.error_context.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.error_context.error(error, reason);
    }
}

impl ConsumerContext for ReaderContext {
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let state = &self.state;
        let KafkaTopic { address, name, .. } = &state.topic;
        match rebalance {
            Rebalance::Assign(list) if list.count() == 0 => {}
            Rebalance::Assign(list) => {
                match offsets::fetch_trackers(consumer, name, &get_partition_ids(list)) {
                    Ok(trackers) => state.progress.lock().trackers.extend(trackers),
                    Err(error) => state.buffer.set_error(convert_error(address, &error)),
                }
            }
            Rebalance::Revoke(list) => {
                state.release_partitions(consumer, &get_partition_ids(list));
                // Otherwise a paused partition would still be paused after its next assignment.
                let _ = consumer.resume(list);
            }
            Rebalance::Error(error) => state.buffer.set_error(convert_error(address, error)),
        }
        state.progress.lock().has_joined = true;
    }
}

fn get_partition_ids(list: &TopicPartitionList) -> Vec<i32> {
    list.elements().iter().map(|entry| entry.partition()).collect()
}
