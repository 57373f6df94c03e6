//! Runs random sequences of operations and faults, and checks the results against a model.
//!
//! `LINA_SEED=N` runs only the sequence with seed `N`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;
use std::sync::Arc;

use lina_spool::{
    Disposition, Durability, Error, ParkedRecord, ReadLimits, ReadResult, Seq, Settings, Slot,
    Spool, WhenFull,
};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::sim_fs::{SimFs, SyncTarget, TornWrites};
use crate::support::{create_payload, read_parked_records, read_total_counts};

const STEP_COUNT: usize = 120;

/// The error describes the invariant that was violated.
type CheckResult = Result<(), String>;

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

/// The expected state of the spool. An id is the index of a record among all attempted appends.
#[derive(Default)]
struct Model {
    /// The payload length of each record, indexed by id.
    payload_lens: Vec<usize>,
    /// The records appended in the current run that are not acknowledged yet.
    unacknowledged: VecDeque<(Seq, u64)>,
    /// The id of each acknowledged record. The spool must not lose these records.
    acknowledged: BTreeMap<Seq, u64>,
    /// The acknowledged records that `Durability::Process` can still lose in a power loss.
    unsynced: BTreeSet<Seq>,
    read_ids: BTreeSet<u64>,
    forwarded_ids: BTreeSet<u64>,
    had_power_loss: bool,
    had_sync_failure: bool,
}

struct Simulation {
    rng: SmallRng,
    fs: SimFs,
    spool: Spool,
    settings: Settings,
    slot: Option<Slot>,
    unsettled_batches: VecDeque<ReadResult>,
    model: Model,
}

impl Simulation {
    fn run(seed: u64, ignored_sync: Option<SyncTarget>) -> CheckResult {
        let mut rng = SmallRng::seed_from_u64(seed);
        let fs = SimFs::new(seed);
        let settings = Settings {
            durability: if rng.random_ratio(2, 3) { Durability::Disk } else { Durability::Process },
            max_bytes: Settings::MIN_SIZE_LIMIT << rng.random_range(0..3),
            when_full: if rng.random_ratio(1, 5) { WhenFull::DropOldest } else { WhenFull::Reject },
        };
        let spool = Spool::new(Arc::new(fs.clone()), Path::new("/spool"));
        spool.create("simulated").unwrap();
        fs.lock_state().ignored_sync = ignored_sync;

        let mut simulation = Self {
            rng,
            fs,
            spool,
            settings,
            slot: None,
            unsettled_batches: VecDeque::new(),
            model: Model::default(),
        };
        for _ in 0..STEP_COUNT {
            simulation.run_step()?;
        }
        simulation.recover_and_drain()?;
        simulation.check_final_counts()
    }

    /// Runs one random operation or injects one fault. Errors are expected, and are ignored.
    fn run_step(&mut self) -> CheckResult {
        if self.fs.lock_state().operations_until_crash == Some(0) {
            self.simulate_crash();
        }
        let Some(slot) = &self.slot else {
            self.slot = self.spool.claim_slot(self.settings).ok();
            return Ok(());
        };

        match self.rng.random_range(0..100) {
            0..35 => self.append_record(),
            35..52 => {
                let _ = slot.commit(|| ());
            }
            52..66 => self.read_batch()?,
            66..80 => self.settle_batch(),
            80..84 => {
                let _ = slot.preallocate_segment();
                let _ = slot.evict_backlog();
            }
            84..87 => {
                for _ in 0..self.rng.random_range(1..40) {
                    let _ = slot.tick();
                }
            }
            87..89 => {
                if slot.sync_backlog().is_ok() {
                    self.model.unsynced.clear();
                }
            }
            89 => self.rewind_slot(),
            90..92 => {
                if slot.close().is_ok() {
                    self.update_acknowledged();
                    self.model.unsynced.clear();
                }
                self.end_run();
            }
            92 => self.simulate_crash(),
            93..97 => {
                self.fs.lock_state().operations_until_crash = Some(self.rng.random_range(1..25));
            }
            97 => self.fs.lock_state().is_disk_full ^= true,
            98 => self.fs.lock_state().fail_next_write = true,
            _ => {
                self.model.had_sync_failure = true;
                self.fs.lock_state().fail_next_sync = true;
            }
        }

        self.update_acknowledged();
        if self.slot.as_ref().is_some_and(|slot| slot.check_running().is_err()) {
            self.end_run();
        }
        Ok(())
    }

    fn append_record(&mut self) {
        let slot = self.slot.as_ref().unwrap();
        let max_len = if self.rng.random_ratio(1, 5) { 12_000 } else { 900 };
        let len = self.rng.random_range(8..max_len);
        let id = self.model.payload_lens.len() as u64;
        self.model.payload_lens.push(len);

        let append = || slot.append(len, |buffer| buffer.extend(create_payload(id, len)));
        let append_result = match append() {
            Ok(None) => slot.reserve_space(len).and_then(|()| append()),
            result => result,
        };
        if let Ok(seq) = append_result {
            let seq = seq.expect("append returned None after space was reserved");
            self.model.unacknowledged.push_back((seq, id));
        } else if self.settings.when_full == WhenFull::DropOldest {
            let is_full = matches!(append_result, Err(Error::Full { .. }));
            assert!(!is_full, "append failed with Error::Full under WhenFull::DropOldest");
        }
    }

    /// Marks the records that the slot has accepted as acknowledged in the model.
    fn update_acknowledged(&mut self) {
        let Some(accepted_end) = self.slot.as_ref().map(Slot::accepted_end) else { return };
        let model = &mut self.model;
        while let Some((seq, id)) =
            model.unacknowledged.pop_front_if(|(seq, _)| *seq < accepted_end)
        {
            model.acknowledged.insert(seq, id);
            if self.settings.durability == Durability::Process {
                model.unsynced.insert(seq);
            }
        }
    }

    fn read_batch(&mut self) -> CheckResult {
        let limits = ReadLimits { max_records: self.rng.random_range(1..12), max_bytes: 20_000 };
        let Ok(batch) = self.slot.as_ref().unwrap().read(limits) else { return Ok(()) };
        let model = &mut self.model;
        match &batch {
            ReadResult::Records { first, payloads } => {
                for (seq, payload) in (*first..).zip(payloads) {
                    model.check_read_record(seq, payload)?;
                }
            }
            ReadResult::Damaged(range) => {
                ensure!(model.had_power_loss, "records {range:?} are damaged without a power loss");
                // A failed sync can lose the cursor, so settled records can be reported as damaged.
                let has_acknowledged = model.acknowledged.range(range.clone()).next().is_some();
                ensure!(
                    model.had_sync_failure || !has_acknowledged,
                    "the damaged range {range:?} includes an acknowledged record"
                );
            }
            ReadResult::BlockedByBarrier => {
                return Err("a barrier blocks the spool's only slot".into());
            }
            ReadResult::Empty => return Ok(()),
        }
        self.unsettled_batches.push_back(batch);
        Ok(())
    }

    fn settle_batch(&mut self) {
        let slot = self.slot.as_ref().unwrap();
        let result = match self.unsettled_batches.pop_front() {
            Some(ReadResult::Damaged(range)) => slot.settle(range, Disposition::Damaged),
            Some(ReadResult::Records { first, payloads }) => {
                let range = first..first + payloads.len() as u64;
                if self.rng.random_ratio(1, 12) {
                    let records: Vec<_> = payloads
                        .into_iter()
                        .map(|payload| ParkedRecord { reason: "invalid".into(), payload })
                        .collect();
                    slot.settle(range, Disposition::Parked(&records))
                } else {
                    let ids = payloads.iter().map(|payload| parse_id(payload));
                    self.model.forwarded_ids.extend(ids);
                    slot.settle(range, Disposition::Forwarded)
                }
            }
            _ => Ok(()),
        };
        if result.is_err() {
            self.rewind_slot();
        }
    }

    fn rewind_slot(&mut self) {
        self.unsettled_batches.clear();
        self.slot.as_ref().unwrap().rewind();
    }

    /// Drops the slot without closing it.
    fn end_run(&mut self) {
        self.slot = None;
        self.unsettled_batches.clear();
        self.model.unacknowledged.clear();
    }

    /// Simulates a process crash or, with a probability of one half, a power loss.
    fn simulate_crash(&mut self) {
        self.end_run();
        self.fs.lock_state().operations_until_crash = None;
        let is_power_loss: bool = self.rng.random();
        if !is_power_loss {
            return;
        }

        // Only `Disk` tolerates corrupted pages, because it never writes to a synced page again.
        self.fs.simulate_power_loss(match self.settings.durability {
            Durability::Disk => TornWrites::MayCorruptPage,
            Durability::Process => TornWrites::OldOrNewSectors,
        });
        let model = &mut self.model;
        model.had_power_loss = true;
        if model.had_sync_failure && self.settings.durability == Durability::Process {
            model.acknowledged.clear();
        } else {
            model.acknowledged.retain(|seq, _| !model.unsynced.contains(seq));
        }
    }

    /// Crashes, reopens the slot with no further faults, and settles all remaining records.
    fn recover_and_drain(&mut self) -> CheckResult {
        self.simulate_crash();
        {
            let mut fs_state = self.fs.lock_state();
            fs_state.is_disk_full = false;
            fs_state.fail_next_write = false;
            fs_state.fail_next_sync = false;
        }

        let counts_before = read_total_counts(&self.spool);
        let claim_result = self.spool.claim_slot(self.settings);
        self.slot = Some(claim_result.map_err(|error| format!("cannot claim a slot: {error}"))?);
        let counts_after = read_total_counts(&self.spool);
        ensure!(
            counts_after == counts_before,
            "recovery changed the counts from {counts_before:?} to {counts_after:?}"
        );

        loop {
            self.read_batch()?;
            if self.unsettled_batches.is_empty() {
                break;
            }
            self.settle_batch();
        }
        self.slot.as_ref().unwrap().close().unwrap();
        Ok(())
    }

    fn check_final_counts(&self) -> CheckResult {
        let model = &self.model;
        let counts = read_total_counts(&self.spool);
        let parked_records = read_parked_records(&self.spool);
        let parked_ids: Vec<_> =
            parked_records.iter().map(|record| parse_id(&record.payload)).collect();
        let is_lost = |id: &&u64| !model.forwarded_ids.contains(id) && !parked_ids.contains(id);
        let lost_ids: Vec<_> = model.acknowledged.values().filter(is_lost).collect();

        ensure!(
            lost_ids.len() as u64 <= counts.dropped,
            "more records were lost than dropped: ids {lost_ids:?}, {counts:?}"
        );
        ensure!(
            counts.dropped == 0 || self.settings.when_full == WhenFull::DropOldest,
            "records were dropped without WhenFull::DropOldest: {counts:?}"
        );
        ensure!(counts.waiting == 0, "unsettled records remain after draining: {counts:?}");
        ensure!(
            counts.parked == parked_ids.len() as u64,
            "the parked count does not match the parked ids {parked_ids:?}: {counts:?}"
        );
        ensure!(
            counts.removed == 0 || model.had_sync_failure,
            "expected no removed records: {counts:?}"
        );
        ensure!(
            model.acknowledged.keys().all(|seq| *seq < counts.accepted),
            "an acknowledged record is not counted as accepted: {counts:?}"
        );
        ensure!(
            counts.accepted <= model.payload_lens.len() as u64,
            "more records were accepted than appended: {counts:?}"
        );
        Ok(())
    }
}

impl Model {
    fn check_read_record(&mut self, seq: Seq, payload: &[u8]) -> CheckResult {
        let id = parse_id(payload);
        let expected = self.payload_lens.get(id as usize).map(|len| create_payload(id, *len));
        ensure!(
            expected.as_deref() == Some(payload),
            "record {seq} has a payload that was never appended"
        );
        if let Some(expected_id) = self.acknowledged.get(&seq) {
            ensure!(id == *expected_id, "record {seq} has id {id}, expected {expected_id}");
        }

        let is_in_order = self.read_ids.last().is_none_or(|last_id| *last_id < id);
        let is_repeated = !self.read_ids.insert(id);
        ensure!(is_repeated || is_in_order, "id {id} was first read after a higher id");
        Ok(())
    }
}

fn parse_id(payload: &[u8]) -> u64 {
    payload.first_chunk().map_or(u64::MAX, |id| u64::from_le_bytes(*id))
}

#[test]
fn spool_keeps_acknowledged_records_under_random_faults() {
    let selected_seed = std::env::var("LINA_SEED").ok().map(|seed| seed.parse::<u64>().unwrap());
    for seed in selected_seed.map_or(0..10_000, |seed| seed..seed + 1) {
        if let Err(violation) = Simulation::run(seed, None) {
            panic!("LINA_SEED={seed}: {violation}");
        }
    }
}

#[test]
fn simulation_fails_when_any_kind_of_sync_is_ignored() {
    for target in [SyncTarget::Segment, SyncTarget::Checkpoint, SyncTarget::Directory] {
        let failure_count =
            (0..200).filter(|seed| Simulation::run(*seed, Some(target)).is_err()).count();
        assert!(
            failure_count >= 10,
            "with {target:?} syncs ignored, {failure_count} of 200 seeds fail, expected at least 10"
        );
    }
}
