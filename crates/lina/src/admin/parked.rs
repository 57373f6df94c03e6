//! Lists, replays and purges the messages that are parked in the local spools.

use std::future::ready;

use lina_core::{Destination, Error, ErrorKind, Message, Result, codec};
use lina_spool::fs::Lock;
use lina_spool::{ParkedRecord, SlotView};

use super::dead_letters::{ReplayTarget, decide_and_replay};
use super::lock_wait::retry_while_locked;
use super::spool::list_spools;
use super::{DeadLetter, Decision};
use crate::context::OwnedContext;
use crate::storage::convert_spool_error;

#[derive(Default)]
pub(super) struct ParkedSummary {
    /// Whether `decide` returned [`Decision::Stop`].
    pub(super) has_stopped: bool,
    /// The size of the parked files that remain.
    pub(super) byte_count: u64,
    /// The error for the last record that was selected for replay, but could not be decoded.
    pub(super) decode_error: Option<Error>,
}

fn try_lock_parked_files(view: &SlotView) -> Result<Lock> {
    view.try_lock_parked().map_err(convert_spool_error)?.ok_or_else(|| {
        let cause = format_args!(
            "another process is listing or replaying the parked messages in {}",
            view.directory().display()
        );
        Error::new(ErrorKind::Locked, cause)
    })
}

pub(super) async fn process_parked_messages(
    context: &OwnedContext,
    queue: &Destination,
    decide: &mut impl FnMut(&DeadLetter) -> Decision,
) -> Result<ParkedSummary> {
    let mut summary = ParkedSummary::default();
    for spool in list_spools(context)? {
        if !spool.has_queue(queue) || spool.target() != context.topology.target {
            continue;
        }
        for view in spool.inner.list_slot_views()? {
            let files = view.list_parked_files().map_err(convert_spool_error)?;
            if files.is_empty() {
                continue;
            }

            let try_lock = || ready(try_lock_parked_files(&view));
            let _lock = retry_while_locked(context.runtime, try_lock).await?;
            for file in files {
                let records = view.read_parked_file(file).map_err(convert_spool_error)?;
                let removed_records =
                    process_records(context, queue, records, decide, &mut summary).await?;
                view.remove_parked(file, &removed_records).map_err(convert_spool_error)?;
                if summary.has_stopped {
                    return Ok(summary);
                }
            }
            summary.byte_count += view.measure_parked_bytes().map_err(convert_spool_error)?;
        }
    }
    Ok(summary)
}

/// Replays the records that `decide` selects. Returns the records that the caller must remove.
async fn process_records(
    context: &OwnedContext,
    queue: &Destination,
    records: Vec<ParkedRecord>,
    decide: &mut impl FnMut(&DeadLetter) -> Decision,
    summary: &mut ParkedSummary,
) -> Result<Vec<ParkedRecord>> {
    let mut dead_letters = Vec::new();
    let mut decode_errors = Vec::new();
    for record in &records {
        let decoded = codec::decode(record.payload.clone());
        decode_errors.push(decoded.as_ref().err().cloned());
        let message = decoded.unwrap_or_else(|_| Message::new(record.payload.clone()));
        dead_letters.push(DeadLetter {
            message: message.with_expiry(None),
            reason: record.reason.clone(),
            attempts: 0,
            is_parked: true,
        });
    }

    let mut decode_errors = decode_errors.into_iter();
    let mut decide_if_decoded =
        |dead_letter: &DeadLetter| match (decide(dead_letter), decode_errors.next().flatten()) {
            (Decision::Replay, Some(error)) => {
                summary.decode_error = Some(error.context("a parked record was not replayed"));
                Decision::Keep
            }
            (decision, _) => decision,
        };
    // Each replayed message replaces a parked record, so the spool's size limit does not apply.
    let replay_target = ReplayTarget { context, queue: &queue.to_string(), extra_bytes: u64::MAX };
    let decisions = decide_and_replay(dead_letters, replay_target, &mut decide_if_decoded).await?;

    summary.has_stopped = decisions.len() < records.len();
    let removed =
        records.into_iter().zip(decisions).filter(|(_, decision)| decision.removes_message());
    Ok(removed.map(|(record, _)| record).collect())
}
