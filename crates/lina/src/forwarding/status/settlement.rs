//! Which messages are settled, and the outcome of each.
//!
//! A message is settled when it has been forwarded, parked, found damaged, dropped, or moved to an
//! overflow spool. Messages are settled in sequence order, so only failures need to be stored.

use std::collections::VecDeque;
use std::ops::Range;

use lina_core::{Error, ErrorKind, Result};

use super::MAX_RETAINED_FAILURES;
use crate::runtime::closed_error;

#[derive(Default)]
pub(super) struct SettlementLog {
    /// Every message with a lower sequence number is settled.
    settled_end: u64,
    /// Disjoint ranges of sequence numbers, in ascending order.
    failures: VecDeque<(Range<u64>, Error)>,
    /// The end of the last range that was evicted from `failures`. Earlier outcomes are unknown.
    evicted_end: u64,
    is_closed: bool,
}

#[derive(Clone, Copy)]
pub(in crate::forwarding) struct SettlementSnapshot {
    pub(in crate::forwarding) settled_end: u64,
    /// If false, the outcome of every message below `settled_end` is `Ok`.
    pub(in crate::forwarding) has_failures: bool,
}

impl SettlementLog {
    pub(super) fn settled_end(&self) -> u64 {
        self.settled_end
    }

    #[cfg(feature = "once")]
    pub(super) fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub(super) fn to_snapshot(&self) -> SettlementSnapshot {
        SettlementSnapshot {
            settled_end: self.settled_end,
            has_failures: !self.failures.is_empty(),
        }
    }

    /// Marks every message below `end_seq` as settled. The position never decreases.
    pub(super) fn advance(&mut self, end_seq: u64) {
        self.settled_end = self.settled_end.max(end_seq);
    }

    pub(super) fn close(&mut self) {
        self.is_closed = true;
    }

    /// `seqs` must follow every range that was recorded earlier.
    pub(super) fn record_failure(&mut self, seqs: Range<u64>, error: Error) {
        if self.failures.len() == MAX_RETAINED_FAILURES
            && let Some((evicted_seqs, _)) = self.failures.pop_front()
        {
            self.evicted_end = evicted_seqs.end;
        }
        self.failures.push_back((seqs, error));
    }

    /// Returns `Ok` if every message below `end_seq` is settled, an error if the log was closed
    /// before that, and otherwise `None`.
    pub(super) fn check_settled(&self, end_seq: u64) -> Option<Result<()>> {
        if self.settled_end >= end_seq {
            Some(Ok(()))
        } else if self.is_closed {
            Some(Err(closed_error()))
        } else {
            None
        }
    }

    /// Returns `Ok` if the settled message `seq` was forwarded.
    pub(super) fn get_outcome(&self, seq: u64) -> Result<()> {
        let index = self.failures.partition_point(|(seqs, _)| seqs.end <= seq);
        if let Some((seqs, error)) = self.failures.get(index)
            && seqs.contains(&seq)
        {
            return Err(error.clone());
        }
        if seq < self.evicted_end {
            return Err(Error::new(
                ErrorKind::Timeout,
                format_args!(
                    "the message was forwarded or parked, but its outcome is unknown: \
                     only the last {MAX_RETAINED_FAILURES} failures are retained"
                ),
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn settled_end_never_decreases() {
        let mut log = SettlementLog::default();
        log.advance(5);
        log.advance(3);
        assert_eq!(log.settled_end(), 5);
    }

    #[test]
    fn close_fails_only_unsettled_messages() {
        let mut log = SettlementLog::default();
        log.advance(5);
        assert!(log.check_settled(6).is_none());

        log.close();
        assert!(log.check_settled(5).unwrap().is_ok());
        assert_eq!(log.check_settled(6).unwrap().unwrap_err().kind(), ErrorKind::Closed);
    }

    #[test]
    fn outcome_is_exact_until_evicted_and_then_unknown() {
        for seed in 0..8 {
            let mut rng = SmallRng::seed_from_u64(seed);
            let mut log = SettlementLog::default();
            let mut expected_kinds = Vec::new();
            let mut failure_ends = Vec::new();
            // Odd seeds exceed the limit.
            let failure_count = if seed % 2 == 0 { 100 } else { MAX_RETAINED_FAILURES + 100 };
            while failure_ends.len() < failure_count {
                let start = log.settled_end();
                let end = start + rng.random_range(1..4);
                let kinds = [None, Some(ErrorKind::Undeliverable), Some(ErrorKind::Storage)];
                let kind = kinds[rng.random_range(0..kinds.len())];
                if let Some(kind) = kind {
                    log.record_failure(start..end, Error::new(kind, "injected failure"));
                    failure_ends.push(end);
                }
                log.advance(end);
                expected_kinds.resize(end as usize, kind);
                assert_eq!(log.to_snapshot().has_failures, !failure_ends.is_empty(), "seed {seed}");
            }

            if let Some(last_evicted) = failure_count.checked_sub(MAX_RETAINED_FAILURES + 1) {
                let evicted_end = failure_ends[last_evicted] as usize;
                expected_kinds[..evicted_end].fill(Some(ErrorKind::Timeout));
            }
            for (seq, expected_kind) in (0..).zip(expected_kinds) {
                let kind = log.get_outcome(seq).err().map(|error| error.kind());
                assert_eq!(kind, expected_kind, "seed {seed}, seq {seq}");
            }
        }
    }
}
