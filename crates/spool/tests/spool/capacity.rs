//! Tests of the size limit, of disk usage, and of a full or failing disk.

use std::path::Path;
use std::sync::Arc;

use lina_spool::{Durability, Error, Settings, Spool, WhenFull};

use crate::sim_fs::SimFs;
use crate::support::*;

const ONE_MIB_SETTINGS: Settings =
    Settings { max_bytes: 1 << 20, durability: Durability::Disk, when_full: WhenFull::Reject };

fn create_simulated_spool() -> (SimFs, Spool) {
    let fs = SimFs::new(0);
    let spool = Spool::new(Arc::new(fs.clone()), Path::new("/spool"));
    spool.create("test").unwrap();
    (fs, spool)
}

#[test]
fn size_limit_includes_all_slots_and_earlier_runs() {
    let (_directory, spool) = create_temp_spool();
    write_records(&spool.claim_slot(ONE_MIB_SETTINGS).unwrap(), 0..500, 1000);
    let first_slot = spool.claim_slot(ONE_MIB_SETTINGS).unwrap();
    let second_slot = spool.claim_slot(ONE_MIB_SETTINGS).unwrap();

    let appended_count =
        (500..).take_while(|id| try_append(&second_slot, *id, 1000).is_ok()).count();
    assert!((400..520).contains(&appended_count), "appended {appended_count}, expected 400..520");
    assert!(matches!(try_append(&second_slot, 0, 1000), Err(Error::Full { .. })));
    assert!(spool.measure_total_bytes().unwrap() <= ONE_MIB_SETTINGS.max_bytes);

    drain_slot(&first_slot);
    first_slot.close().unwrap();
    try_append(&second_slot, 0, 1000).unwrap();
}

#[test]
fn empty_spool_accepts_record_only_if_below_size_limit() {
    let (_directory, spool) = create_temp_spool();
    let slot = spool.claim_slot(ONE_MIB_SETTINGS).unwrap();
    for id in 0..3 {
        write_records(&slot, id..id + 1, 1_000_000 + id as usize * 10_000);
        assert_eq!(drain_slot(&slot), [id]);
    }
    assert!(matches!(try_append(&slot, 3, 1 << 20), Err(Error::TooLarge { .. })));
}

#[test]
fn drop_oldest_keeps_newest_records_and_counts_dropped_at_size_limit() {
    let (_directory, spool) = create_temp_spool();
    let slot =
        spool.claim_slot(Settings { when_full: WhenFull::DropOldest, ..ONE_MIB_SETTINGS }).unwrap();
    write_records(&slot, 0..5000, 1000);
    assert!(spool.measure_total_bytes().unwrap() <= ONE_MIB_SETTINGS.max_bytes);

    let ids = drain_slot(&slot);
    assert!(ids.len() > 800);
    assert!(ids.iter().copied().eq(ids[0]..5000));
    assert_eq!(read_total_counts(&spool).dropped, ids[0]);
}

#[test]
fn append_fails_on_full_disk_and_resumes_when_space_is_freed() {
    let (fs, spool) = create_simulated_spool();
    let slot = spool.claim_slot(ONE_MIB_SETTINGS).unwrap();
    write_records(&slot, 0..10, 1000);
    fs.lock_state().is_disk_full = true;
    let rejected_id = (10..).find(|id| try_append(&slot, *id, 1000).is_err()).unwrap();
    assert!(try_append(&slot, rejected_id, 1000).unwrap_err().is_disk_full());
    slot.close().unwrap();

    let slot = spool.claim_slot(ONE_MIB_SETTINGS).unwrap();
    fs.lock_state().is_disk_full = false;
    write_records(&slot, rejected_id..200, 1000);
    assert!(drain_slot(&slot).into_iter().eq(0..200));
}

#[test]
fn slot_stops_writing_after_failed_sync() {
    let (fs, spool) = create_simulated_spool();
    let slot = spool.claim_slot(ONE_MIB_SETTINGS).unwrap();
    write_records(&slot, 0..1, 100);
    try_append(&slot, 1, 100).unwrap();
    fs.lock_state().fail_next_sync = true;
    assert!(matches!(slot.commit(|| ()), Err(Error::SyncFailed(_))));

    let write_count = fs.lock_state().write_count;
    assert!(slot.commit(|| ()).is_err());
    assert!(try_append(&slot, 2, 100).is_err());
    assert!(slot.close().is_err());
    assert_eq!(slot.accepted_end(), 1);
    assert_eq!(fs.lock_state().write_count, write_count);
}

#[test]
fn slot_frees_space_and_stops_writing_when_idle() {
    let (fs, spool) = create_simulated_spool();
    let slot = spool.claim_slot(Settings::default()).unwrap();
    write_records(&slot, 0..5000, 1000);
    drain_slot(&slot);
    let run_idle_ticks = || {
        for _ in 0..100 {
            let is_sync_due = slot.tick().unwrap();
            assert!(!is_sync_due);
        }
    };

    run_idle_ticks();
    assert!(spool.measure_total_bytes().unwrap() < 100 << 10);

    let write_count = fs.lock_state().write_count;
    run_idle_ticks();
    assert_eq!(fs.lock_state().write_count, write_count);
}

#[test]
fn spool_stays_small_at_low_write_rate() {
    let (_fs, spool) = create_simulated_spool();
    let slot = spool.claim_slot(Settings::default()).unwrap();
    for id in 0..500 {
        write_records(&slot, id..id + 1, 100);
        drain_slot(&slot);
        slot.preallocate_segment().unwrap();
        assert!(spool.measure_total_bytes().unwrap() < 300 << 10);
    }
}

#[test]
fn append_succeeds_when_checkpoints_of_empty_slots_exceed_size_limit() {
    let (_directory, spool) = create_temp_spool();
    let settings = Settings { max_bytes: Settings::MIN_SIZE_LIMIT, ..ONE_MIB_SETTINGS };
    let slots: Vec<_> = (0..20).map(|_| spool.claim_slot(settings).unwrap()).collect();
    for slot in slots {
        write_records(&slot, 0..1, 100);
        assert_eq!(drain_slot(&slot), [0]);
        slot.close().unwrap();
    }
}

#[test]
fn drop_oldest_drops_from_orphan_before_own_slot() {
    let (_directory, spool) = create_temp_spool();
    let settings = Settings { when_full: WhenFull::DropOldest, ..ONE_MIB_SETTINGS };
    let orphan_slot = spool.claim_slot(settings).unwrap();
    let active_slot = spool.claim_slot(settings).unwrap();
    write_records(&orphan_slot, 0..2000, 1000);
    drop(orphan_slot);

    write_records(&active_slot, 2000..2500, 1000);
    assert!(drain_slot(&active_slot).into_iter().eq(2000..2500));
    assert!(spool.measure_total_bytes().unwrap() <= ONE_MIB_SETTINGS.max_bytes);
}
