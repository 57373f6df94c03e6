//! Measures `once` on PostgreSQL, with random ids that spread over the whole inbox index.

use std::hash::{BuildHasher, RandomState};
use std::process::{Command, Stdio};
use std::time::Instant;

use lina_testbed::{Database, Engine, SqlServer};

use super::job::Job;
use super::{command, library};
use crate::support::{OPERATION_TIMEOUT, block_on, get_lina_path};

const QUEUE: &str = "orders";
const INSERT_EFFECT: &str = "INSERT INTO effects VALUES ($1)";

/// Creates a database whose inbox has `row_count` evenly spaced ids.
pub fn create_database(row_count: u64) -> Database {
    let database = Database::create_on_server(SqlServer::start(Engine::Postgres));
    let output = Command::new(get_lina_path()).args(["tables", "postgres"]).output().unwrap();
    database.run_sql(&String::from_utf8(output.stdout).unwrap());

    let id_step = i64::MAX as u64 / row_count.max(1);
    database.run_sql(&format!(
        "CREATE TABLE effects (id text);
         INSERT INTO lina_consumers (name, queue) VALUES ('bench', '{QUEUE}');
         INSERT INTO lina_inbox SELECT 1, 1, 1, lpad(to_hex(n * {id_step}), 16, '0')::bytea FROM generate_series(1::bigint, {row_count}) n;
         ANALYZE; CHECKPOINT"
    ));
    database
}

pub fn measure_inbox(job: &Job, interface: &str) {
    let database_url = std::env::var("BENCH_DATABASE").unwrap();
    let message_count = job.input.message_count;
    block_on(async {
        let lina = library::create_builder(job).open().await.unwrap();
        let create_message = job.create_message_factory();
        let hasher = RandomState::new();
        let producer = lina.producer(QUEUE).await.unwrap();
        for number in 0..message_count {
            let id = format!("{:016x}", hasher.hash_one(number) >> 1);
            producer.enqueue(create_message(number).with_id(id)).await.unwrap();
        }
        producer.flush(OPERATION_TIMEOUT).await.unwrap();

        if interface == "command" {
            let arguments = [
                "sink",
                QUEUE,
                "--name",
                "bench",
                "--database",
                &database_url,
                "--sql",
                INSERT_EFFECT,
                "--idle",
                "100ms",
                "--bind",
                "id",
            ];
            command::run_step(job, "handle", &arguments, Stdio::null());
            return;
        }

        job.monitor_memory(std::process::id());
        let pool = sqlx::PgPool::connect(&database_url).await.unwrap();
        let started = Instant::now();
        let once = lina.consumer(QUEUE).limit(message_count).once("bench", pool);
        let consumer_future = once.run(async |tx, message| {
            sqlx::query(INSERT_EFFECT)
                .bind(message.id().unwrap().to_string())
                .execute(tx.connection())
                .await?;
            Ok(())
        });
        consumer_future.await.unwrap();
        job.print_rate("handle", started);
    });
}
