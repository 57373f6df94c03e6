//! Reads and settles the records of one spool slot for a forwarder.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use lina_core::{Error, ErrorKind, Message, Result, codec};
use lina_spool::{Disposition, ParkedRecord, ReadLimits, ReadResult, Seq};

use super::{ForwardingStatus, MAX_BATCH_BYTES, MessageSource, SlotHandle};
use crate::runtime::run_disk_io;
use crate::storage::convert_spool_error;

/// After this many messages in quick succession, the source polls instead of waiting for a
/// notification. That saves the sender one wakeup call per message.
const BURST_THRESHOLD: usize = 32;
const BURST_POLL_INTERVAL: Duration = Duration::from_micros(300);
const BARRIER_POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SlotRole {
    /// The slot of this process's producers. Their receipts hold its sequence numbers.
    Producer,
    /// A slot of an overflow spool that a router appends to.
    Overflow,
    /// A slot with no writer. The source is exhausted when the slot is empty.
    Orphan,
}

/// The reason why a range of records is removed from the slot.
#[derive(Clone, Copy)]
enum Settlement<'a> {
    Forwarded,
    /// The records were copied to an overflow spool, and are counted when they leave that spool.
    Spilled,
    Parked {
        records: &'a [ParkedRecord],
        reasons: &'a [Error],
    },
    Damaged,
}

pub(crate) struct SpoolSource {
    handle: Arc<SlotHandle>,
    status: Arc<ForwardingStatus>,
    role: SlotRole,
    /// The sequence number of `unsettled[0]`.
    first_unsettled_seq: Seq,
    /// The records that the forwarder has read and not settled. Parking stores these exact bytes.
    unsettled: VecDeque<Bytes>,
    /// A batch that was read from the slot, and cannot be processed until `unsettled` is empty.
    deferred_batch: Option<ReadResult>,
    /// The number of messages read since the last idle period.
    burst_message_count: usize,
    /// Whether the slot may have a stored error that must be cleared after a success.
    may_have_stored_error: bool,
}

impl SpoolSource {
    pub(crate) fn new(
        handle: Arc<SlotHandle>,
        status: Arc<ForwardingStatus>,
        role: SlotRole,
    ) -> Self {
        Self {
            first_unsettled_seq: handle.slot.cursor(),
            handle,
            status,
            role,
            unsettled: VecDeque::new(),
            deferred_batch: None,
            burst_message_count: 0,
            // An earlier run may have stored one.
            may_have_stored_error: true,
        }
    }

    /// The sequence number after the last record that the forwarder has read.
    fn read_end_seq(&self) -> Seq {
        self.first_unsettled_seq + self.unsettled.len() as u64
    }

    fn oldest_seqs(&self, count: usize) -> Range<Seq> {
        self.first_unsettled_seq..self.first_unsettled_seq + count as u64
    }

    /// Returns the deferred batch if there is one, and otherwise reads from the slot.
    fn read_records(&mut self, max_count: usize) -> lina_spool::Result<ReadResult> {
        if let Some(batch) = self.deferred_batch.take() {
            return Ok(batch);
        }
        let slot = &self.handle.slot;
        // In the common case the forwarder has read everything, which needs no lock or disk I/O.
        if slot.written_end() <= self.read_end_seq() {
            slot.check_running()?;
            return Ok(ReadResult::Empty);
        }
        run_disk_io(|| slot.read(ReadLimits { max_records: max_count, max_bytes: MAX_BATCH_BYTES }))
    }

    /// Waits until the record `seq` can be read.
    async fn wait_for_record(&mut self, seq: Seq) {
        if self.burst_message_count >= BURST_THRESHOLD {
            tokio::time::sleep(BURST_POLL_INTERVAL).await;
            if self.handle.slot.written_end() > seq + 1 {
                return;
            }
            // At most one record arrived, so the sender may be waiting for each message to be
            // handled. Polling would add latency to each of those round trips.
            self.burst_message_count = 0;
        }

        let started_at = Instant::now();
        self.handle.wait_until_written(seq).await;
        if started_at.elapsed() > BURST_POLL_INTERVAL {
            self.burst_message_count = 0;
        }
    }

    /// Decodes `payloads` up to the first invalid record, and defers the rest. The invalid record
    /// is parked if no earlier record is unsettled.
    fn decode_records(&mut self, first_seq: Seq, mut payloads: Vec<Bytes>) -> Result<Vec<Message>> {
        let mut messages = Vec::with_capacity(payloads.len());
        let mut decode_error = None;
        for payload in &payloads {
            match codec::decode(payload.clone()) {
                Ok(message) => messages.push(message),
                Err(error) => {
                    decode_error = Some(error);
                    break;
                }
            }
        }

        let mut remaining = payloads.split_off(messages.len());
        if self.unsettled.is_empty() {
            self.first_unsettled_seq = first_seq;
        }
        self.unsettled.extend(payloads);

        if let Some(error) = decode_error
            && self.unsettled.is_empty()
        {
            self.unsettled.push_back(remaining.remove(0));
            self.settle_parked(vec![error])?;
        }
        if !remaining.is_empty() {
            self.deferred_batch =
                Some(ReadResult::Records { first: self.read_end_seq(), payloads: remaining });
        }
        Ok(messages)
    }

    fn settle_records(&mut self, seqs: Range<Seq>, settlement: Settlement<'_>) -> Result<()> {
        run_disk_io(|| {
            let _settle_guard = self.handle.settle_lock.lock();
            let outcome = match settlement {
                Settlement::Forwarded | Settlement::Spilled => Disposition::Forwarded,
                Settlement::Parked { records, .. } => Disposition::Parked(records),
                Settlement::Damaged => Disposition::Damaged,
            };
            self.handle.slot.settle(seqs.clone(), outcome).map_err(convert_spool_error)?;

            let count = seqs.end - seqs.start;
            self.unsettled.drain(..self.unsettled.len().min(count as usize));
            self.first_unsettled_seq = seqs.end;

            match settlement {
                Settlement::Forwarded => self.status.count_forwarded(count),
                Settlement::Spilled => {}
                Settlement::Parked { .. } => self.status.count_parked(count),
                Settlement::Damaged => self.status.count_damaged(count),
            }
            if self.role == SlotRole::Producer {
                self.complete_receipts(seqs, settlement);
            }
            self.handle.request_maintenance();
            Ok(())
        })
    }

    fn complete_receipts(&self, seqs: Range<Seq>, settlement: Settlement<'_>) {
        match settlement {
            Settlement::Forwarded | Settlement::Spilled => {}
            Settlement::Parked { reasons, .. } => {
                for (seq, reason) in seqs.zip(reasons) {
                    self.status.record_failure(seq..seq + 1, reason);
                }
            }
            Settlement::Damaged => {
                let error = Error::new(ErrorKind::Storage, "the message was damaged in the spool");
                self.status.record_failure(seqs, &error);
            }
        }
        self.status.advance_settled_end(self.handle.slot.cursor());
    }
}

impl MessageSource for SpoolSource {
    async fn wait_for_messages(&mut self) -> bool {
        let slot = &self.handle.slot;
        if self.role == SlotRole::Orphan {
            return slot.cursor() < slot.written_end();
        }
        self.handle.wait_until_written(slot.cursor()).await;
        true
    }

    async fn read_batch(&mut self, max_count: usize) -> Result<Option<Vec<Message>>> {
        loop {
            tokio::task::consume_budget().await;
            let has_unsettled = !self.unsettled.is_empty();
            if self.deferred_batch.is_some() && has_unsettled {
                // The caller cancels this future in order to settle the earlier records.
                return std::future::pending().await;
            }

            let next_seq = self.read_end_seq();
            match self.read_records(max_count).map_err(convert_spool_error)? {
                // Records that were dropped at the size limit leave a gap in the sequence numbers.
                batch @ ReadResult::Records { first, .. } if first != next_seq && has_unsettled => {
                    self.deferred_batch = Some(batch);
                }
                ReadResult::Records { first, payloads } => {
                    let messages = self.decode_records(first, payloads)?;
                    if !messages.is_empty() {
                        self.burst_message_count += messages.len();
                        return Ok(Some(messages));
                    }
                }
                batch @ ReadResult::Damaged(_) if has_unsettled => {
                    self.deferred_batch = Some(batch)
                }
                ReadResult::Damaged(seqs) => self.settle_records(seqs, Settlement::Damaged)?,
                ReadResult::BlockedByBarrier => tokio::time::sleep(BARRIER_POLL_INTERVAL).await,
                ReadResult::Empty if self.role == SlotRole::Orphan && !has_unsettled => {
                    return Ok(None);
                }
                ReadResult::Empty => {
                    self.wait_for_record(next_seq.max(self.handle.slot.cursor())).await
                }
            }
        }
    }

    fn settle_forwarded(&mut self, count: usize) -> Result<()> {
        self.settle_records(self.oldest_seqs(count), Settlement::Forwarded)
    }

    fn settle_spilled(&mut self, count: usize) -> Result<()> {
        self.settle_records(self.oldest_seqs(count), Settlement::Spilled)
    }

    fn settle_parked(&mut self, reasons: Vec<Error>) -> Result<()> {
        let mut records = Vec::with_capacity(reasons.len());
        for (reason, payload) in reasons.iter().zip(&self.unsettled) {
            records.push(ParkedRecord { reason: reason.to_string(), payload: payload.clone() });
            // The record may have moved here from the producer's slot. Its receipt holds the
            // sequence number in that slot, so the failure is recorded by id.
            if self.role != SlotRole::Producer
                && let Ok(message) = codec::decode(payload.clone())
                && let Some(id) = message.id()
            {
                self.status.record_overflow_failure(id.clone(), reason);
            }
        }

        let settlement = Settlement::Parked { records: &records, reasons: &reasons };
        self.settle_records(self.oldest_seqs(records.len()), settlement)?;
        if let Some(first_record) = records.first() {
            tracing::warn!(count = records.len(), "parked: {}", first_record.reason);
        }
        Ok(())
    }

    fn rewind(&mut self) {
        run_disk_io(|| self.handle.slot.rewind());
        self.first_unsettled_seq = self.handle.slot.cursor();
        self.deferred_batch = None;
        self.unsettled.clear();
    }

    fn set_last_error(&mut self, error: Option<&Error>) {
        if error.is_none() && !self.may_have_stored_error {
            return;
        }
        self.may_have_stored_error = error.is_some();
        let text = error.map(Error::to_string).unwrap_or_default();
        run_disk_io(|| self.handle.slot.set_last_error(&text));
        self.status.set_last_error(error);
    }

    fn barrier_count(&self) -> usize {
        self.handle.slot.barrier_count()
    }

    fn retries_while_unreachable(&self) -> bool {
        self.role != SlotRole::Orphan
    }
}

#[cfg(test)]
mod tests;
