//! Checks that a slot with arbitrary file contents opens, appends, reads, and counts consistently.
#![no_main]

use std::sync::Arc;

use lina_spool::fs::OsFs;
use lina_spool::{Disposition, ReadLimits, ReadResult, Settings, Spool};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let directory = tempfile::tempdir().unwrap();
    let spool = Spool::new(Arc::new(OsFs), directory.path());
    spool.create("fuzz").unwrap();
    std::fs::create_dir_all(directory.path().join("slot-0/parked")).unwrap();

    // With a salt of 0, small integers in the input often parse as records.
    let segments = [0, 9].map(|first_sequence| format!("{first_sequence:020}-{:016x}.log", 0));
    for file_name in [segments[0].as_str(), segments[1].as_str(), "checkpoint", "after", "parked/0"]
    {
        std::fs::write(directory.path().join("slot-0").join(file_name), bytes).unwrap();
    }
    let view = &spool.read_slot_views().unwrap()[0];
    view.read_parked_file(0).unwrap();

    let slot = spool.claim_slot(Settings::default()).unwrap();
    while slot.append(4, |buffer| buffer.extend(b"last")).unwrap().is_none() {
        slot.reserve_space(4).unwrap();
    }
    slot.commit(|| ()).unwrap();

    let mut last_payload = None;
    loop {
        match slot.read(ReadLimits { max_records: 3, max_bytes: 100 }).unwrap() {
            ReadResult::Records { first, mut payloads } => {
                slot.settle(first..first + payloads.len() as u64, Disposition::Forwarded).unwrap();
                last_payload = payloads.pop();
            }
            ReadResult::Damaged(range) => slot.settle(range, Disposition::Damaged).unwrap(),
            ReadResult::BlockedByBarrier => return,
            ReadResult::Empty => break,
        }
    }
    assert_eq!(last_payload.as_deref(), Some(&b"last"[..]));
    let counts = spool.read_slot_views().unwrap()[0].read_counts().unwrap();
    assert_eq!(counts.accepted, counts.forwarded + counts.damaged + counts.parked + counts.removed);
});
