//! A subscription's thread, which polls the consumer, applies backpressure and commits offsets.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use lina_core::transport::{Ack, Delivery};
use lina_core::{ErrorKind, Result};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as ErrorCode};
use rdkafka::{Message as _, Offset, TopicPartitionList};

use super::browse_lock::BrowseLock;
use super::client::{self, ErrorContext, convert_error};
use super::reader_state::{ReadMode, ReadProgress, ReaderContext, ReaderState, RecordPosition};
use super::topic::KafkaTopic;
use super::{admin, mapping, offsets};

/// The longest wait for a record or for credit.
const POLL_TIMEOUT: Duration = Duration::from_millis(50);
const ASYNC_COMMIT_INTERVAL: Duration = Duration::from_millis(50);
/// librdkafka does not report the failure of an asynchronous commit, so the reader also commits
/// synchronously at this interval.
const SYNC_COMMIT_INTERVAL: Duration = Duration::from_secs(1);
/// After this long without credit, the reader pauses its partitions so that it can keep polling.
const PAUSE_DELAY: Duration = Duration::from_millis(500);
const MAX_POLL_RECORDS: usize = 256;
const MAX_BUFFERED_BROWSE_RECORDS: usize = 4 * MAX_POLL_RECORDS;
const MAX_BUFFERED_BYTES: usize = 32 << 20;

pub(super) struct Reader {
    consumer: BaseConsumer<ReaderContext>,
    pub(super) state: Arc<ReaderState>,
    /// The partitions that a browse has not read to their end.
    remaining_partitions: Vec<i32>,
    body_arena: BytesMut,
    /// Released after the last commit.
    _browse_lock: Option<BrowseLock>,
}

impl Reader {
    /// Creates the consumer, and subscribes it or assigns its partitions. It blocks.
    pub(super) fn open(topic: &KafkaTopic, mode: ReadMode) -> Result<Self> {
        let to_error = |error| convert_error(&topic.address, &error);
        let state = Arc::new(ReaderState::new(topic.clone(), mode));
        let context =
            ReaderContext { state: state.clone(), error_context: ErrorContext::default() };
        let consumer: BaseConsumer<ReaderContext> = client::build_consumer_config(topic)
            .set("enable.partition.eof", (!mode.joins_group()).to_string())
            .set("fetch.wait.max.ms", if mode.joins_group() { "200" } else { "10" })
            .create_with_context(context)
            .map_err(to_error)?;

        let metadata = client::fetch_metadata(&consumer, &consumer.context().error_context, topic)?;
        if !metadata.has_topic() {
            return Err(topic.create_missing_error());
        }
        let partitions = metadata.partitions;
        if matches!(mode, ReadMode::Exclusive { .. }) && partitions.len() > 1 {
            let cause = format_args!(
                "the topic {} has {} partitions, so it has no total order; use ordered with a \
                 concurrency above 1 to keep the order of each key",
                topic.name,
                partitions.len()
            );
            return Err(topic.address.create_error(ErrorKind::Unsupported, cause));
        }
        let browse_lock =
            if mode == ReadMode::Browse { Some(BrowseLock::acquire(topic)?) } else { None };

        // This also fails early if the user lacks permission for the group.
        let trackers =
            offsets::fetch_trackers(&consumer, &topic.name, &partitions).map_err(to_error)?;
        if mode.joins_group() {
            consumer.subscribe(&[&topic.name]).map_err(to_error)?;
        } else {
            let mut assignment = TopicPartitionList::new();
            for (partition, tracker) in &trackers {
                let offset = Offset::Offset(tracker.commit_offset());
                assignment
                    .add_partition_offset(&topic.name, *partition, offset)
                    .map_err(to_error)?;
            }
            state.progress.lock().trackers.extend(trackers);
            consumer.assign(&assignment).map_err(to_error)?;
        }

        Ok(Self {
            consumer,
            state,
            remaining_partitions: partitions,
            body_arena: BytesMut::new(),
            _browse_lock: browse_lock,
        })
    }

    /// Reads until the subscription closes. Returns after the last commit has completed and the
    /// consumer has left its group.
    pub(super) fn run(mut self) -> Result<()> {
        let result =
            self.run_poll_loop().inspect_err(|error| self.state.buffer.set_error(error.clone()));
        self.state.request_close();
        result?;
        self.state.commit_offsets(&self.consumer, CommitMode::Sync)?;

        if self.state.mode == ReadMode::Browse {
            // Kafka deletes an idle group's offsets after a week. Removed dead letters would then
            // reappear, so delete their records.
            let progress = self.state.progress.lock();
            let start_offsets = progress
                .trackers
                .iter()
                .filter(|(_, tracker)| tracker.has_started_commit)
                .map(|(partition, tracker)| (*partition, tracker.commit_offset()));
            admin::delete_records_before(&self.state.topic, start_offsets)?;
        }
        Ok(())
    }

    fn run_poll_loop(&mut self) -> Result<()> {
        let state = self.state.clone();
        let mut last_credit_at = Instant::now();
        let mut last_async_commit_at = Instant::now();
        let mut last_sync_commit_at = Instant::now();
        let mut is_paused = false;

        loop {
            state.buffer.check_error()?;
            let Some(credit) = self.wait_for_credit() else { return Ok(()) };
            let now = Instant::now();
            if credit > 0 {
                last_credit_at = now;
            }

            // Pausing is repeated, because a rebalance may have assigned new partitions.
            let must_pause = now - last_credit_at >= PAUSE_DELAY;
            if must_pause || is_paused {
                let result =
                    if must_pause { self.pause_partitions() } else { self.resume_partitions() };
                result.map_err(|error| convert_error(&state.topic.address, &error))?;
                is_paused = must_pause;
            }
            if credit > 0 || is_paused {
                let timeout = if is_paused { Duration::ZERO } else { POLL_TIMEOUT };
                self.poll_records(credit.clamp(1, MAX_POLL_RECORDS), timeout)?;
            }

            if now - last_sync_commit_at >= SYNC_COMMIT_INTERVAL
                && state.progress.lock().has_unverified_commit
            {
                match state.commit_offsets(&self.consumer, CommitMode::Sync) {
                    Err(error) if error.kind() == ErrorKind::Refused => return Err(error),
                    _ => last_sync_commit_at = Instant::now(),
                }
            } else if now - last_async_commit_at >= ASYNC_COMMIT_INTERVAL {
                state.commit_offsets(&self.consumer, CommitMode::Async)?;
                last_async_commit_at = now;
            }
        }
    }

    /// Waits up to `POLL_TIMEOUT` for credit, and returns the credit, which may be 0. Returns
    /// `None` if the subscription is closing.
    fn wait_for_credit(&self) -> Option<usize> {
        let mut progress = self.state.progress.lock();
        if self.get_credit(&progress) == 0 && !progress.is_closing {
            self.state.progress_changed.wait_for(&mut progress, POLL_TIMEOUT);
        }
        if progress.is_closing { None } else { Some(self.get_credit(&progress)) }
    }

    /// Returns how many more records the reader may deliver.
    fn get_credit(&self, progress: &ReadProgress) -> usize {
        let buffer = &self.state.buffer;
        if buffer.body_bytes() >= MAX_BUFFERED_BYTES {
            return 0;
        }
        match self.state.mode {
            ReadMode::Shared { prefetch } | ReadMode::Exclusive { prefetch } => {
                prefetch.saturating_sub(progress.unacked.len())
            }
            ReadMode::Browse | ReadMode::Peek => {
                MAX_BUFFERED_BROWSE_RECORDS.saturating_sub(buffer.len())
            }
        }
    }

    fn pause_partitions(&self) -> KafkaResult<()> {
        self.consumer.pause(&self.consumer.assignment()?)
    }

    fn resume_partitions(&self) -> KafkaResult<()> {
        self.consumer.resume(&self.consumer.assignment()?)
    }

    /// Polls up to `max_count` times. Only the first poll waits, for at most `timeout`.
    fn poll_records(&mut self, max_count: usize, mut timeout: Duration) -> Result<()> {
        let state = &*self.state;
        for _ in 0..max_count {
            let Some(result) = self.consumer.poll(timeout) else { break };
            timeout = Duration::ZERO;
            match result {
                Ok(record) => {
                    let position =
                        RecordPosition { partition: record.partition(), offset: record.offset() };
                    let (message, defect) = mapping::decode_record(&record, &mut self.body_arena);

                    let ReadProgress { unacked, trackers, staged_deliveries, .. } =
                        &mut *state.progress.lock();
                    let Some(tracker) = trackers.get_mut(&position.partition) else { continue };
                    if tracker.record_read(position.offset) {
                        let tag = unacked.insert(position);
                        if state.mode == ReadMode::Peek {
                            unacked.remove_acked(&[Ack::One(tag)]);
                            tracker.discard_offset(position.offset);
                        }
                        staged_deliveries.push(Delivery { tag, message, defect });
                    }
                }
                Err(KafkaError::PartitionEOF(ended_partition)) => {
                    self.remaining_partitions.retain(|partition| *partition != ended_partition);
                    if self.remaining_partitions.is_empty() {
                        state.flush_staged_deliveries();
                        state.buffer.mark_ended();
                    }
                }
                // librdkafka recovers from the failure of a single broker.
                Err(KafkaError::MessageConsumption(
                    ErrorCode::BrokerTransportFailure
                    | ErrorCode::OperationTimedOut
                    | ErrorCode::Resolve,
                )) => {}
                Err(error) => {
                    let error_context = &self.consumer.context().error_context;
                    return Err(error_context.take_error(&state.topic.address, &error));
                }
            }
        }
        state.flush_staged_deliveries();
        Ok(())
    }
}
