//! Tests of spools with corrupt, missing or unknown files.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use lina_spool::{Disposition, Error, ParkedRecord, Settings, Spool};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

use crate::support::*;

/// The length of the frame of a 1,000-byte record.
const FRAME_BYTES: u64 = 1016;

/// Creates a closed spool with records 0 to 999, of 1,000 bytes each, in several segments.
fn create_spool_with_backlog() -> (TempDir, Spool) {
    let (directory, spool) = create_temp_spool();
    let slot = spool.claim_slot(Settings::default()).unwrap();
    write_records(&slot, 0..1000, 1000);
    slot.close().unwrap();
    (directory, spool)
}

fn overwrite_bytes(path: &Path, offset: u64, bytes: &[u8]) {
    fs::File::options().write(true).open(path).unwrap().write_all_at(bytes, offset).unwrap();
}

#[test]
fn corrupt_records_are_counted_quarantined_and_skipped_within_segment() {
    let (_directory, spool) = create_spool_with_backlog();
    overwrite_bytes(&find_files(spool.directory(), ".log")[0], 10 * FRAME_BYTES + 2, &[0xAA; 1500]);

    let ids = drain_slot(&spool.claim_slot(Settings::default()).unwrap());
    assert_eq!(ids, (0..10).chain(12..1000).collect::<Vec<_>>());
    let counts = read_total_counts(&spool);
    assert_eq!((counts.damaged, counts.forwarded), (2, 998));
    let quarantined = fs::read(&find_files(spool.directory(), "damaged")[0]).unwrap();
    assert!(quarantined.windows(1500).any(|window| window == [0xAA; 1500]));
}

#[test]
fn slot_counts_damage_and_continues_when_segment_is_missing_or_truncated() {
    for segment_index in 0..3 {
        for should_truncate in [false, true] {
            let (_directory, spool) = create_spool_with_backlog();
            let path = &find_files(spool.directory(), ".log")[segment_index];
            if should_truncate {
                fs::File::options().write(true).open(path).unwrap().set_len(5000).unwrap();
            } else {
                fs::remove_file(path).unwrap();
            }

            let slot = spool.claim_slot(Settings::default()).unwrap();
            write_records(&slot, 1000..1001, 1000);
            let ids = drain_slot(&slot);
            assert!(ids.is_sorted());
            assert_eq!(ids.last(), Some(&1000));
            assert!(ids.len() < 1000);
            assert_eq!(read_total_counts(&spool).damaged, 1001 - ids.len() as u64);
        }
    }
}

#[test]
fn recovery_keeps_all_records_when_checkpoint_is_corrupt() {
    let (_directory, spool) = create_spool_with_backlog();
    overwrite_bytes(&find_files(spool.directory(), "checkpoint")[0], 0, &[7; 8192]);

    assert_eq!(read_total_counts(&spool).waiting, 1000);
    let ids = drain_slot(&spool.claim_slot(Settings::default()).unwrap());
    assert_eq!(ids, (0..1000).collect::<Vec<_>>());
}

#[test]
fn slot_returns_and_counts_only_valid_records_after_random_corruption() {
    for seed in 0..40 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let (_directory, spool) = create_spool_with_backlog();
        let paths = find_files(spool.directory(), "slot-");
        for _ in 0..5 {
            let path = &paths[rng.random_range(0..paths.len())];
            let bytes: Vec<u8> = (0..rng.random_range(1..3000)).map(|_| rng.random()).collect();
            let offset = rng.random_range(0..fs::metadata(path).unwrap().len());
            overwrite_bytes(path, offset, &bytes);
        }

        let ids = drain_slot(&spool.claim_slot(Settings::default()).unwrap());
        assert!(ids.is_sorted_by(|previous, next| previous < next), "seed {seed}");
        assert!(ids.len() >= 980, "seed {seed}");
        assert_eq!(read_total_counts(&spool).forwarded, ids.len() as u64, "seed {seed}");
    }
}

#[test]
fn spool_is_rejected_and_not_modified_when_format_is_newer() {
    let (_directory, spool) = create_spool_with_backlog();
    fs::write(spool.directory().join("label"), "lina-spool 2\ntest").unwrap();
    let read_all_files = || -> Vec<_> {
        find_files(spool.directory(), "").iter().map(|path| fs::read(path).unwrap()).collect()
    };
    let contents_before = read_all_files();

    let errors = [
        spool.create("test").err(),
        spool.claim_slot(Settings::default()).err(),
        spool.adopt_orphans().err(),
        spool.read_slot_views().err(),
    ];
    for error in errors {
        assert!(matches!(error, Some(Error::NewerFormat { version: 2, .. })), "{error:?}");
    }
    assert!(read_all_files() == contents_before, "a file was modified");
}

#[test]
fn recovery_keeps_parked_records_when_checkpoint_is_missing() {
    let (_directory, spool) = create_temp_spool();
    let slot = spool.claim_slot(Settings::default()).unwrap();
    write_records(&slot, 0..1, 100);
    let records =
        [ParkedRecord { reason: "invalid".into(), payload: create_payload(0, 100).into() }];
    slot.settle(0..1, Disposition::Parked(&records)).unwrap();
    slot.close().unwrap();

    fs::remove_file(&find_files(spool.directory(), "checkpoint")[0]).unwrap();
    spool.claim_slot(Settings::default()).unwrap().close().unwrap();
    assert_eq!(read_parked_records(&spool), records);
}

#[test]
fn recovery_ignores_log_file_when_name_is_not_zero_padded() {
    let (_directory, spool) = create_spool_with_backlog();
    let mut entries = fs::read_dir(spool.directory()).unwrap().flatten();
    let slot_directory = entries.find(|entry| entry.path().is_dir()).unwrap().path();
    fs::write(slot_directory.join("9999-0.log"), "notes").unwrap();

    assert_eq!(spool.claim_slot(Settings::default()).unwrap().accepted_end(), 1000);
}
