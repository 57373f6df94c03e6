//! Tests of record order across runs and threads, of parking, and of moving slots.

use std::os::unix::fs::PermissionsExt;

use lina_spool::{Disposition, Durability, Error, ParkedRecord, ReadResult, Settings};

use crate::support::*;

#[test]
fn records_stay_in_order_across_runs_with_either_durability() {
    let (_directory, spool) = create_temp_spool();
    let durabilities = [Durability::Disk, Durability::Process].into_iter().cycle();
    for (run_index, durability) in (0..6).zip(durabilities) {
        let slot = spool.claim_slot(Settings { durability, ..Settings::default() }).unwrap();
        write_records(&slot, run_index * 100..(run_index + 1) * 100, 300);
        if run_index % 3 == 0 {
            slot.close().unwrap();
        }
    }

    assert_eq!(read_total_counts(&spool).waiting, 600);
    assert_eq!(drain_slot(&spool.adopt_orphans().unwrap()[0]), (0..600).collect::<Vec<_>>());
}

#[test]
fn barrier_blocks_later_run_until_earlier_slot_is_drained() {
    let (_directory, spool) = create_temp_spool();
    write_records(&spool.claim_slot(Settings::default()).unwrap(), 0..10, 100);
    let earlier_slot = spool.adopt_orphans().unwrap().remove(0);

    let later_slot = spool.claim_slot(Settings::default()).unwrap();
    write_records(&later_slot, 10..20, 100);
    assert_eq!(later_slot.read(READ_LIMITS).unwrap(), ReadResult::BlockedByBarrier);
    drop(later_slot);

    let later_slot = spool.adopt_orphans().unwrap().remove(0);
    let batch = later_slot.read(READ_LIMITS).unwrap();
    assert_eq!(
        batch,
        ReadResult::BlockedByBarrier,
        "the barrier must persist after the slot is reopened"
    );
    assert_eq!(drain_slot(&earlier_slot), (0..10).collect::<Vec<_>>());
    assert_eq!(drain_slot(&later_slot), (10..20).collect::<Vec<_>>());
}

#[test]
fn runs_do_not_block_each_other_when_concurrent() {
    let (_directory, spool) = create_temp_spool();
    let first_slot = spool.claim_slot(Settings::default()).unwrap();
    write_records(&first_slot, 0..10, 100);
    let second_slot = spool.claim_slot(Settings::default()).unwrap();
    write_records(&second_slot, 10..20, 100);

    assert!(spool.adopt_orphans().unwrap().is_empty());
    assert_eq!(drain_slot(&second_slot), (10..20).collect::<Vec<_>>());
}

#[test]
fn slot_preserves_per_thread_order_under_concurrent_appends() {
    for durability in [Durability::Disk, Durability::Process] {
        let (_directory, spool) = create_temp_spool();
        let slot = &spool
            .claim_slot(Settings { durability, max_bytes: 64 << 20, ..Settings::default() })
            .unwrap();

        let mut ids = Vec::new();
        std::thread::scope(|scope| {
            for thread_index in 0..4 {
                scope.spawn(move || {
                    for batch_index in 0..100 {
                        let first_id = thread_index * 10_000 + batch_index * 100;
                        write_records(slot, first_id..first_id + 100, 200);
                    }
                });
            }
            while ids.len() < 40_000 {
                ids.extend(drain_slot(slot));
                slot.preallocate_segment().unwrap();
            }
        });

        // The sort is stable, so it groups the ids by thread and preserves each thread's order.
        ids.sort_by_key(|id| id / 10_000);
        assert!(ids.into_iter().eq(0..40_000));
    }
}

#[test]
fn parked_records_keep_their_reasons_until_removed() {
    let (_directory, spool) = create_temp_spool();
    let slot = spool.claim_slot(Settings::default()).unwrap();
    write_records(&slot, 0..3, 100);
    let records = [0, 1].map(|id| ParkedRecord {
        reason: format!("reason {id}"),
        payload: create_payload(id, 100).into(),
    });
    slot.settle(0..2, Disposition::Parked(&records)).unwrap();
    assert_eq!(drain_slot(&slot), [2]);
    assert_eq!(read_parked_records(&spool), records);

    spool.read_slot_views().unwrap()[0].remove_parked(0, &records[..1]).unwrap();
    assert_eq!(read_parked_records(&spool), records[1..]);
    let counts = read_total_counts(&spool);
    assert_eq!((counts.parked, counts.removed, counts.forwarded), (1, 1, 1));

    for path in
        find_files(spool.directory(), "").iter().flat_map(|file| [file, file.parent().unwrap()])
    {
        let mode = path.metadata().unwrap().permissions().mode();
        assert_eq!(mode & 0o077, 0, "{path:?} is accessible to other users");
    }
}

#[test]
fn move_transfers_records_and_counts_unless_slot_is_in_use() {
    let (_source_directory, source) = create_temp_spool();
    let (_destination_directory, destination) = create_temp_spool();
    let slot = source.claim_slot(Settings::default()).unwrap();
    write_records(&slot, 0..5, 100);
    drain_slot(&slot);
    write_records(&slot, 5..8, 100);
    assert!(matches!(source.move_slots_to(&destination, || Ok(())), Err(Error::InUse(_))));

    slot.close().unwrap();
    let counts_before = read_total_counts(&source);
    source.move_slots_to(&destination, || Ok(())).unwrap();
    assert_eq!(read_total_counts(&source).accepted, 0);
    assert_eq!(read_total_counts(&destination), counts_before);
    assert_eq!(drain_slot(&destination.adopt_orphans().unwrap()[0]), [5, 6, 7]);
}
