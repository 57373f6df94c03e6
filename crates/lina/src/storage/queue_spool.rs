//! The status of one queue's spool, including its overflow spools.

use std::ops::ControlFlow;
use std::time::Duration;

use lina_core::{Message, Result, codec};
use lina_spool::{ReadResult, RecordCounts, SlotView, Spool};

use super::{OverflowDirectory, SpoolKey, convert_spool_error};
use crate::config::QueueConfigs;
use crate::runtime::RuntimeHandle;
use crate::telemetry::metrics::{self, SpoolMetrics};

const METRICS_INTERVAL: Duration = Duration::from_secs(15);

/// The message counts and the size of a spool. `accepted` is the sum of `waiting`, `forwarded`,
/// `parked`, `damaged`, `dropped` and `removed`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SpoolStatus {
    /// The number of messages that the spool has ever accepted.
    pub accepted: u64,
    /// The number of messages that the broker has not confirmed yet.
    pub waiting: u64,
    /// The number of messages that the broker has confirmed.
    pub forwarded: u64,
    /// The number of messages that are parked, each with a reason.
    pub parked: u64,
    /// The number of messages that could not be read.
    pub damaged: u64,
    /// The number of messages that were dropped because the spool was at its size limit.
    pub dropped: u64,
    /// The number of parked messages that have been purged or replayed.
    pub removed: u64,
    /// The total size of the spool's files.
    pub bytes: u64,
    /// The age of the oldest waiting message.
    pub oldest_age: Option<Duration>,
    /// The last error that a forwarder recorded for the waiting messages.
    pub last_error: Option<String>,
}

/// An entry in a spool's backlog.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum SpoolEntry {
    /// A waiting message.
    Message(Message),
    /// The number of consecutive messages that cannot be read.
    Damaged(u64),
}

/// Reads the status of a spool, even while producers use it. The synchronous methods block on disk
/// I/O.
#[derive(Clone)]
pub(crate) struct QueueSpool {
    pub(crate) key: SpoolKey,
    pub(crate) spool: Spool,
    /// The size limit according to this process's settings.
    pub(crate) max_bytes: Option<u64>,
}

impl QueueSpool {
    pub(crate) fn new(queues: &QueueConfigs, key: SpoolKey, spool: Spool) -> Self {
        let max_bytes =
            queues.get_settings(&key.queue).to_spool_settings().map(|settings| settings.max_bytes);
        Self { key, spool, max_bytes }
    }

    pub(crate) fn record_metrics(&self) -> Result<()> {
        self.set_gauges(&self.read_status()?);
        if let Some(max_bytes) = self.max_bytes {
            metrics::record_spool_limit(&self.key.to_labels(), max_bytes);
        }
        Ok(())
    }

    pub(crate) fn set_gauges(&self, status: &SpoolStatus) {
        let gauges = SpoolMetrics::new(&self.key.to_labels());
        gauges.waiting.set(status.waiting as f64);
        gauges.parked.set(status.parked as f64);
        gauges.dropped.set(status.dropped as f64);
        gauges.bytes.set(status.bytes as f64);
        gauges.oldest_age.set(status.oldest_age.unwrap_or_default());
    }

    pub(crate) async fn record_metrics_periodically(self, runtime: RuntimeHandle) {
        loop {
            tokio::time::sleep(METRICS_INTERVAL).await;
            let spool = self.clone();
            // The forwarder reports disk errors.
            let _ = runtime.run_blocking(move || spool.record_metrics()).await;
        }
    }

    pub(crate) fn read_status(&self) -> Result<SpoolStatus> {
        let main_views = self.spool.read_slot_views().map_err(convert_spool_error)?;
        let overflow_views = self.list_overflow_views()?;

        let mut totals = SlotTotals::default();
        for view in &main_views {
            totals.add_slot(view)?;
        }
        // A spilled message is counted as accepted only in the main spool.
        let accepted = totals.counts.accepted;
        for view in &overflow_views {
            totals.add_slot(view)?;
        }

        // A message is in both spools while it is being spilled, and after a crash at that point.
        // The counts are clamped so that their sum still equals `accepted`.
        let RecordCounts { waiting, parked, damaged, dropped, removed, .. } = totals.counts;
        let undelivered = parked + damaged + dropped + removed;
        let accepted = accepted.max(undelivered);
        let waiting = waiting.min(accepted - undelivered);
        Ok(SpoolStatus {
            accepted,
            waiting,
            forwarded: accepted - undelivered - waiting,
            parked,
            damaged,
            dropped,
            removed,
            bytes: self.spool.measure_total_bytes().map_err(convert_spool_error)?,
            oldest_age: totals.oldest_age,
            last_error: totals.last_error,
        })
    }

    /// Returns the overflow spools, starting with those that hold the oldest messages.
    pub(crate) fn list_overflow_spools(&self) -> Result<Vec<Spool>> {
        let spools = OverflowDirectory::new(&self.spool).list_spools()?;
        Ok(spools.into_iter().rev().map(|overflow_spool| overflow_spool.spool).collect())
    }

    fn list_overflow_views(&self) -> Result<Vec<SlotView>> {
        let mut views = Vec::new();
        for spool in self.list_overflow_spools()? {
            views.extend(spool.read_slot_views().map_err(convert_spool_error)?);
        }
        Ok(views)
    }

    /// Returns a view of each slot of the overflow spools, and then of the main spool.
    pub(crate) fn list_slot_views(&self) -> Result<Vec<SlotView>> {
        // Messages move out of the main spool, so reading it first misses none.
        let main_views = self.spool.read_slot_views().map_err(convert_spool_error)?;
        let mut views = self.list_overflow_views()?;
        views.extend(main_views);
        Ok(views)
    }
}

#[derive(Default)]
struct SlotTotals {
    counts: RecordCounts,
    oldest_age: Option<Duration>,
    last_error: Option<String>,
}

impl SlotTotals {
    fn add_slot(&mut self, view: &SlotView) -> Result<()> {
        self.counts += view.read_counts().map_err(convert_spool_error)?;
        if view.unsettled_count() == 0 {
            return Ok(());
        }
        if self.last_error.is_none() {
            self.last_error = view.last_error().map(str::to_owned);
        }

        // The first readable message is the slot's oldest.
        let _ = visit_slot(view, &mut |entry| {
            let SpoolEntry::Message(message) = entry else { return ControlFlow::Continue(()) };
            let age = message.created().map(|time| time.elapsed().unwrap_or_default());
            self.oldest_age = self.oldest_age.max(age);
            ControlFlow::Break(())
        })?;
        Ok(())
    }
}

/// Calls `visit` with each waiting entry of `view`. Returns `Break` as soon as `visit` does.
pub(crate) fn visit_slot(
    view: &SlotView,
    visit: &mut impl FnMut(SpoolEntry) -> ControlFlow<()>,
) -> Result<ControlFlow<()>> {
    let mut flow = ControlFlow::Continue(());
    let visit_batch = |batch| {
        flow = match batch {
            ReadResult::Records { payloads, .. } => payloads
                .into_iter()
                .map(|payload| {
                    codec::decode(payload).map_or(SpoolEntry::Damaged(1), SpoolEntry::Message)
                })
                .try_for_each(&mut *visit),
            ReadResult::Damaged(seqs) => visit(SpoolEntry::Damaged(seqs.end - seqs.start)),
            ReadResult::BlockedByBarrier | ReadResult::Empty => ControlFlow::Continue(()),
        };
        flow
    };
    view.visit_unsettled_records(visit_batch).map_err(convert_spool_error)?;
    Ok(flow)
}
