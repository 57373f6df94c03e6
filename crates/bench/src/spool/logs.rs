//! The append-only log peers. They run without a reader or message ids, which favours them.

use std::sync::atomic::{AtomicU64, Ordering};

use raft_engine::ReadableSize;

use crate::measure::{LoopTimer, Sample, measure_on_threads, merge_timers};
use crate::support::{create_synced_writer, create_temp_directory, generate_body};

pub fn measure_overwrite_and_sync(body_size: usize) -> Sample {
    let (mut write_and_sync, _directory) = create_synced_writer(body_size);
    merge_timers([LoopTimer::with_stride(1).repeat_operation(&mut write_and_sync)])
}

pub fn measure_okaywal(body_size: usize) -> Sample {
    let directory = create_temp_directory();
    let body = generate_body(body_size);
    let config = okaywal::Configuration::default_for(&directory)
        .preallocate_bytes(8 << 20)
        .checkpoint_after_bytes(6 << 20);
    let log = config.buffer_bytes(256 << 10).open(okaywal::LogVoid).unwrap();

    measure_on_threads(64, || {
        let mut entry = log.begin_entry().unwrap();
        entry.write_chunk(&body).unwrap();
        entry.commit().unwrap();
    })
}

pub fn measure_raft_engine(body_size: usize) -> Sample {
    let directory = create_temp_directory();
    let body = generate_body(body_size);
    let config = raft_engine::Config {
        dir: directory.path().to_str().unwrap().into(),
        batch_compression_threshold: ReadableSize(0),
        enable_log_recycle: true,
        prefill_for_recycle: true,
        prefill_limit: Some(ReadableSize::mb(256)),
        target_file_size: ReadableSize::mb(32),
        ..Default::default()
    };
    let engine = raft_engine::Engine::open(config).unwrap();

    let next_key = AtomicU64::new(0);
    measure_on_threads(64, || {
        let mut batch = raft_engine::LogBatch::default();
        let key = next_key.fetch_add(1, Ordering::Relaxed) % 1024;
        batch.put(key % 64, key.to_be_bytes().into(), body.to_vec()).unwrap();
        engine.write(&mut batch, true).unwrap();
    })
}

/// Measures unsynced appends from one thread. `create_timer` is called after the log is opened.
pub fn measure_append(
    log_name: &str,
    body_size: usize,
    create_timer: impl FnOnce() -> LoopTimer,
) -> Sample {
    let directory = create_temp_directory();
    let body = generate_body(body_size);
    let timer = match log_name {
        "yaque" => {
            let mut sender =
                yaque::SenderBuilder::new().segment_size(64 << 20).open(&directory).unwrap();
            create_timer().repeat_operation(|| assert!(sender.try_send(&body).is_ok()))
        }
        "walrus" => {
            walrus_rust::disable_fd_backend();
            let consistency = walrus_rust::ReadConsistency::AtLeastOnce { persist_every: 10_000 };
            let log = walrus_rust::Walrus::with_consistency_and_schedule(
                consistency,
                walrus_rust::FsyncSchedule::NoFsync,
            )
            .unwrap();
            create_timer().repeat_operation(|| log.append_for_topic("q", &body).unwrap())
        }
        "commitlog" => {
            let mut options = commitlog::LogOptions::new(&directory);
            options.index_max_items(10_000_000);
            let mut log = commitlog::CommitLog::new(options).unwrap();
            create_timer().repeat_operation(|| assert!(log.append_msg(&body).is_ok()))
        }
        _ => panic!("unknown contender {log_name}"),
    };
    merge_timers([timer])
}
