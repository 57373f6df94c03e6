//! The peer apalis on SQLite, with batched pushes and without the index that slows its worker.

use std::time::{Duration, Instant};

use apalis::prelude::*;
use apalis_sqlite::{Config, SqliteStorage};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};

use crate::measure::Sample;
use crate::support::{Countdown, create_temp_directory, generate_text};

const JOB_COUNT: usize = 30_000;
const BATCH_SIZE: usize = 1000;

async fn handle_job(_: String, countdown: Data<Countdown>) -> Result<(), BoxDynError> {
    countdown.decrement();
    Ok(())
}

/// Measures from the first push until the last job is handled.
pub async fn measure_end_to_end(body_size: usize) -> Sample {
    let directory = create_temp_directory();
    let text = generate_text(body_size);
    let options = SqliteConnectOptions::new()
        .filename(directory.path().join("jobs.db"))
        .create_if_missing(true)
        .journal_mode(SqliteJournalMode::Wal)
        .busy_timeout(Duration::from_secs(60))
        .pragma("cache_size", "64000");
    let open_pool = |sync_mode| {
        let options = options.clone().synchronous(sync_mode);
        SqlitePoolOptions::new().max_connections(1).connect_with(options)
    };

    // `SqliteStorage::setup` disables syncing on its connection, so it gets a separate pool.
    let setup_pool = open_pool(SqliteSynchronous::Off).await.unwrap();
    SqliteStorage::setup(&setup_pool).await.unwrap();
    sqlx::query("DROP INDEX IF EXISTS LIdx").execute(&setup_pool).await.unwrap();
    setup_pool.close().await;

    // As in Lina, sends are synced, and claims and acks are not.
    let sender_pool = open_pool(SqliteSynchronous::Full).await.unwrap();
    let worker_pool = open_pool(SqliteSynchronous::Normal).await.unwrap();

    let config = Config::default().queue("q").batch_size(BATCH_SIZE).lock_tasks(false);
    let mut queue = SqliteStorage::<String>::new(&sender_pool).with_config(config.clone());
    let backend = SqliteStorage::<String>::new(&worker_pool)
        .with_config(config)
        .poll_with_interval(Duration::from_millis(1));
    let countdown = Countdown::new(JOB_COUNT as u64);
    let worker =
        WorkerBuilder::new("bench").backend(backend).data(countdown.clone()).build(handle_job);

    let started = Instant::now();
    for _ in 0..JOB_COUNT / BATCH_SIZE {
        queue.push_bulk(vec![text.clone(); BATCH_SIZE]).await.unwrap();
    }
    tokio::select! {
        result = worker.run() => panic!("the apalis worker exited early: {result:?}"),
        () = countdown.wait_for_zero() => {}
    }
    Sample::from_count(JOB_COUNT as u64, started.elapsed())
}
