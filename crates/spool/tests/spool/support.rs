//! Helpers that create spools, and that write, read and count their records.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lina_spool::fs::OsFs;
use lina_spool::{
    Disposition, Error, ParkedRecord, ReadLimits, ReadResult, RecordCounts, Slot, Spool,
};
use tempfile::TempDir;

pub const READ_LIMITS: ReadLimits = ReadLimits { max_records: 100, max_bytes: 1 << 20 };

pub fn create_temp_spool() -> (TempDir, Spool) {
    let directory = tempfile::tempdir().unwrap();
    let spool = Spool::new(Arc::new(OsFs), &directory.path().join("spool"));
    spool.create("test").unwrap();
    (directory, spool)
}

/// Returns `len` bytes that repeat `id`.
pub fn create_payload(id: u64, len: usize) -> Vec<u8> {
    let mut payload = id.to_le_bytes().repeat(len.div_ceil(8));
    payload.truncate(len);
    payload
}

pub fn try_append(slot: &Slot, id: u64, len: usize) -> Result<(), Error> {
    while slot.append(len, |buffer| buffer.extend(create_payload(id, len)))?.is_none() {
        slot.reserve_space(len)?;
    }
    Ok(())
}

/// Appends one record of `len` bytes for each of `ids`, then commits.
pub fn write_records(slot: &Slot, ids: Range<u64>, len: usize) {
    for id in ids {
        try_append(slot, id, len).unwrap();
    }
    slot.commit(|| ()).unwrap();
}

/// Settles all readable records, and returns the ids of those that are not damaged.
pub fn drain_slot(slot: &Slot) -> Vec<u64> {
    let mut ids = Vec::new();
    loop {
        match slot.read(READ_LIMITS).unwrap() {
            ReadResult::Records { first, payloads } => {
                for payload in &payloads {
                    ids.push(u64::from_le_bytes(*payload.first_chunk().unwrap()));
                }
                slot.settle(first..first + payloads.len() as u64, Disposition::Forwarded).unwrap();
            }
            ReadResult::Damaged(range) => slot.settle(range, Disposition::Damaged).unwrap(),
            ReadResult::BlockedByBarrier | ReadResult::Empty => break,
        }
    }
    slot.tick().unwrap();
    ids
}

/// Sums the counts of all slots, and asserts that each accepted record is counted once.
pub fn read_total_counts(spool: &Spool) -> RecordCounts {
    let mut total = RecordCounts::default();
    for view in spool.read_slot_views().unwrap() {
        total += view.read_counts().unwrap();
    }
    let RecordCounts { accepted, waiting, forwarded, parked, damaged, dropped, removed } = total;
    assert_eq!(accepted, waiting + forwarded + parked + damaged + dropped + removed);
    total
}

pub fn read_parked_records(spool: &Spool) -> Vec<ParkedRecord> {
    let mut records = Vec::new();
    for view in spool.read_slot_views().unwrap() {
        for first_seq in view.list_parked_files().unwrap() {
            records.extend(view.read_parked_file(first_seq).unwrap());
        }
    }
    records
}

/// Returns the sorted paths of the files under `directory` whose path contains `substring`.
pub fn find_files(directory: &Path, substring: &str) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for entry in std::fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            paths.extend(find_files(&path, substring));
        } else if path.to_str().unwrap().contains(substring) {
            paths.push(path);
        }
    }
    paths.sort();
    paths
}
