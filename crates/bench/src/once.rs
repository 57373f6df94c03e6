//! The suite `once`: 1 KiB messages from RabbitMQ into PostgreSQL, with 1 and 8 connections.
//!
//! Each row stores the time of its write. A measurement ends at the latest of those times.

use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use amqprs::channel::{BasicAckArguments, BasicRejectArguments, ConsumerMessage};
use lina::{Failure, Lina, Message};
use lina_testbed::{Database, Engine, RabbitMq, SqlServer};
use serde::{Deserialize, Serialize};
use sqlx::postgres::PgPoolOptions;
use sqlx::{Connection, PgConnection};

use crate::measure::Sample;
use crate::rabbitmq::{QUEUE, bare};
use crate::report::{Case, Goal, run_cases};
use crate::support::{
    Countdown, OPERATION_TIMEOUT, block_on, create_temp_directory, generate_text, get_lina_path,
};

pub const SCHEMA: &str = "
    CREATE TABLE events (n bigint CHECK (n >= 0), text text, at timestamptz DEFAULT clock_timestamp());
    CREATE TABLE hot (id bigint PRIMARY KEY, count bigint DEFAULT 0, at timestamptz);
    INSERT INTO hot SELECT generate_series(0, 9);
    CREATE TABLE inbox (consumer int, id text COLLATE \"C\", PRIMARY KEY (consumer, id));
    CHECKPOINT";
const INSERT_EVENT: &str = "INSERT INTO events (n, text) VALUES ($1, $2)";
const UPDATE_HOT_ROW: &str =
    "UPDATE hot SET count = count + 1, at = clock_timestamp() WHERE id = $1 % 10";
const IDLE_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Deserialize, Serialize)]
struct Event<'a> {
    /// The sequence number, or -1 to violate the table's check constraint.
    n: i64,
    text: &'a str,
}

#[derive(Clone, Copy, PartialEq)]
enum Workload {
    /// Each message inserts a row.
    Insert,
    /// Like `Insert`, but one message in 100 fails permanently.
    InsertWithFailures,
    /// Each message updates one of ten rows.
    UpdateHotRows,
}

#[derive(PartialEq)]
enum HandlerKind {
    PerMessage,
    Batch,
}

/// A contender's name is `CLIENT-WORKLOAD-CONNECTION_COUNT`.
fn list_cases() -> Vec<Case> {
    let variants = [
        ("Per-message handler", "each", "insert", 3.5),
        ("lina sink", "sink", "insert", 3.5),
        ("Batch handler", "batch", "insert", 10.0),
        ("One in 100 fails permanently", "each", "failing", 1.5),
        ("10 hot rows", "each", "hot", 1.0),
    ];
    let mut cases = Vec::new();
    for (title, client, workload, min_ratio) in variants {
        for connection_count in [1, 8] {
            let title = format!("{title}, {connection_count} connected");
            let subject: &'static str = format!("{client}-{workload}-{connection_count}").leak();
            let peer: &'static str = format!("classic-{workload}-{connection_count}").leak();
            let goal = Goal::MinRate(min_ratio);
            cases.push(Case::new(&title, 1024, subject, goal, vec![peer].leak()));
        }
    }
    cases
}

pub fn run_suite(filters: &[&str]) -> bool {
    let broker = RabbitMq::start();
    let database_server = SqlServer::start(Engine::Postgres);
    run_cases("once", list_cases(), filters, |_, measure| {
        block_on(bare::delete_queue(&broker.url()));
        let database = Database::create_on_server(database_server.clone());
        database.run_sql(SCHEMA);
        measure(Some(&format!("{} {}", broker.url(), database.url())))
    })
}

/// `BENCH_BROKER` contains the broker URL and the database URL, separated by a space.
pub fn measure_contender(contender: &str) -> Sample {
    let urls = std::env::var("BENCH_BROKER").unwrap();
    let (broker_url, database_url) = urls.split_once(' ').unwrap();
    let [client, workload, connection_count] = contender.split('-').collect::<Vec<_>>()[..] else {
        panic!("invalid contender {contender}: expected CLIENT-WORKLOAD-CONNECTION_COUNT")
    };
    let connection_count: usize = connection_count.parse().unwrap();
    let workload = match workload {
        "insert" => Workload::Insert,
        "failing" => Workload::InsertWithFailures,
        "hot" => Workload::UpdateHotRows,
        _ => panic!("unknown workload {workload}: expected insert, failing or hot"),
    };
    // These counts make each measurement last a few seconds.
    let message_count: u64 = match client {
        "classic" => 10_000,
        "xa" => 4000,
        "batch" => 80_000,
        _ => 40_000,
    };

    block_on(async {
        let directory = create_temp_directory();
        let lina = Lina::builder().data(&directory).broker(broker_url).open().await.unwrap();
        fill_queue(&lina, message_count, workload).await;

        let started = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
        match client {
            "classic" => {
                run_classic_inbox(
                    broker_url,
                    database_url,
                    connection_count,
                    message_count,
                    workload,
                )
                .await
            }
            "xa" => {
                return measure_xa(broker_url, database_url, connection_count, message_count).await;
            }
            "sink" => run_sink(broker_url, database_url, connection_count),
            "batch" => {
                run_lina(&lina, database_url, connection_count, HandlerKind::Batch, workload).await
            }
            "each" => {
                run_lina(&lina, database_url, connection_count, HandlerKind::PerMessage, workload)
                    .await
            }
            _ => panic!("unknown contender {contender}"),
        }

        let totals_query = if workload == Workload::UpdateHotRows {
            "SELECT sum(count)::int8, extract(epoch FROM max(at))::float8 FROM hot"
        } else {
            "SELECT count(*), extract(epoch FROM max(at))::float8 FROM events"
        };
        let mut connection = PgConnection::connect(database_url).await.unwrap();
        let (write_count, last_write_seconds): (i64, f64) =
            sqlx::query_as(totals_query).fetch_one(&mut connection).await.unwrap();
        let failure_count =
            if workload == Workload::InsertWithFailures { message_count / 100 } else { 0 };
        assert_eq!(write_count as u64, message_count - failure_count);
        Sample::from_count(message_count, Duration::from_secs_f64(last_write_seconds) - started)
    })
}

async fn fill_queue(lina: &Lina, message_count: u64, workload: Workload) {
    let text = generate_text(1024 - 20);
    let create_message = |number: i64| {
        let should_fail = workload == Workload::InsertWithFailures && number % 100 == 50;
        let event = Event { n: if should_fail { -1 } else { number }, text: &text };
        let message = Message::json(&event).unwrap();
        if workload == Workload::UpdateHotRows {
            message.with_key((number % 10).to_string())
        } else {
            message
        }
    };

    let producer = lina.producer(QUEUE).await.unwrap();
    producer.send_batch((0..message_count as i64).map(create_message)).await.unwrap();
    producer.flush(OPERATION_TIMEOUT).await.unwrap();
    // Let the broker finish its background writes.
    tokio::time::sleep(Duration::from_millis(500)).await;
}

async fn write_event(
    connection: &mut PgConnection,
    body: &[u8],
    workload: Workload,
) -> sqlx::Result<()> {
    let Event { n, text } = serde_json::from_slice(body).unwrap();
    let query = if workload == Workload::UpdateHotRows {
        sqlx::query(UPDATE_HOT_ROW).bind(n)
    } else {
        sqlx::query(INSERT_EVENT).bind(n).bind(text)
    };
    query.execute(connection).await?;
    Ok(())
}

async fn run_lina(
    lina: &Lina,
    database_url: &str,
    connection_count: usize,
    handler_kind: HandlerKind,
    workload: Workload,
) {
    let pool_options = PgPoolOptions::new().max_connections(connection_count as u32);
    let consumer = lina.consumer(QUEUE).concurrency(connection_count).until_idle(IDLE_TIMEOUT);
    let once = consumer.once("bench", pool_options.connect_lazy(database_url).unwrap());
    if handler_kind == HandlerKind::PerMessage {
        let consumer_future = once.run(async move |tx, message| {
            write_event(tx.connection(), message.body(), workload).await.map_err(Failure::permanent)
        });
        return consumer_future.await.unwrap();
    }

    let consumer_future = once.run_batches(1024, async |tx, messages| {
        let events =
            messages.iter().map(|message| message.parse_json().map(|Event { n, text }| (n, text)));
        let (numbers, texts): (Vec<_>, Vec<_>) = events.collect::<lina::Result<_>>()?;
        let insert = sqlx::query("INSERT INTO events (n, text) SELECT unnest($1), unnest($2)");
        insert.bind(numbers).bind(texts).execute(tx.connection()).await?;
        Ok(())
    });
    consumer_future.await.unwrap();
}

fn run_sink(broker_url: &str, database_url: &str, connection_count: usize) {
    let directory = create_temp_directory();
    let output = Command::new(get_lina_path())
        .args(["sink", QUEUE, "--name", "bench", "--sql", INSERT_EVENT, "--bind", "/n", "/text"])
        .args(["--broker", broker_url, "--database", database_url, "--idle", "500ms"])
        .arg("--concurrency")
        .arg(connection_count.to_string())
        .env("LINA_DATA", directory.path())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// Runs `peers/XaPeer.java`. The first half of the messages is JVM warm-up, and is not measured.
async fn measure_xa(
    broker_url: &str,
    database_url: &str,
    connection_count: usize,
    message_count: u64,
) -> Sample {
    let (credentials, location) =
        database_url.trim_start_matches("postgres://").split_once('@').unwrap();
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let host_and_path = location.split('?').next().unwrap();
    let jdbc_url = format!("jdbc:postgresql://{host_and_path}?user={user}&password={password}");
    let broker_address = broker_url.rsplit('@').next().unwrap();

    // The journal is Narayana's fastest object store. Its default flush rate is tuned for hard
    // disks, so it is raised here.
    let store = "com.arjuna.ats.internal.arjuna.objectstore.hornetq.HornetqObjectStoreAdaptor";
    let journal_directory = create_temp_directory();
    let output = Command::new("java")
        .arg(format!("-DObjectStoreEnvironmentBean.objectStoreType={store}"))
        .arg("-DHornetqJournalEnvironmentBean.bufferFlushesPerSecond=20000")
        .args(["-XX:+UseParallelGC", "-cp", &std::env::var("LINA_XA").unwrap(), "XaPeer"])
        .args([broker_address, QUEUE, jdbc_url.as_str()])
        .args([connection_count.to_string(), message_count.to_string()])
        .current_dir(&journal_directory)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");

    let duration_query = "SELECT extract(epoch FROM max(at) - min(at))::float8 \
                          FROM (SELECT at FROM events ORDER BY at OFFSET $1) late";
    let mut connection = PgConnection::connect(database_url).await.unwrap();
    let seconds = sqlx::query_scalar(duration_query)
        .bind(message_count as i64 / 2)
        .fetch_one(&mut connection)
        .await
        .unwrap();
    Sample::from_count(message_count / 2, Duration::from_secs_f64(seconds))
}

/// Runs the conventional inbox pattern: one transaction and one inbox insert per message.
///
/// It is tuned for speed. It uses a bare client and one connection per task instead of a pool.
/// Each hot row is updated by only one task, and failed messages are not dead-lettered.
async fn run_classic_inbox(
    broker_url: &str,
    database_url: &str,
    connection_count: usize,
    message_count: u64,
    workload: Workload,
) {
    let client = Arc::new(bare::Client::open(broker_url).await);
    let countdown = Countdown::new(message_count);
    let spawn_handler_task = |_| {
        let (sender, mut deliveries) = tokio::sync::mpsc::unbounded_channel::<ConsumerMessage>();
        let client = client.clone();
        let countdown = countdown.clone();
        let database_url = database_url.to_owned();
        tokio::spawn(async move {
            let mut connection = PgConnection::connect(&database_url).await.unwrap();
            while let Some(delivery) = deliveries.recv().await {
                let tag = delivery.deliver.unwrap().delivery_tag();
                let properties = delivery.basic_properties.unwrap();

                let mut transaction = connection.begin().await.unwrap();
                let insert = sqlx::query("INSERT INTO inbox VALUES (1, $1) ON CONFLICT DO NOTHING");
                let result =
                    insert.bind(properties.message_id()).execute(&mut *transaction).await.unwrap();
                assert_eq!(result.rows_affected(), 1);

                if write_event(&mut transaction, &delivery.content.unwrap(), workload).await.is_ok()
                {
                    transaction.commit().await.unwrap();
                    client.channel.basic_ack(BasicAckArguments::new(tag, false)).await.unwrap();
                } else {
                    transaction.rollback().await.unwrap();
                    let arguments = BasicRejectArguments::new(tag, false);
                    client.channel.basic_reject(arguments).await.unwrap();
                }
                countdown.decrement();
            }
        });
        sender
    };
    let task_senders: Vec<_> = (0..connection_count).map(spawn_handler_task).collect();

    let mut deliveries = client.subscribe().await;
    for number in 0..message_count as usize {
        let routing_key = if workload == Workload::UpdateHotRows { number % 10 } else { number };
        let delivery = deliveries.recv().await.unwrap();
        task_senders[routing_key % connection_count].send(delivery).unwrap();
    }
    countdown.wait_for_zero().await;
}
