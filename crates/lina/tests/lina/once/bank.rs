//! An exactly-once test that transfers money between accounts while processes crash.
//!
//! Each transfer is sent twice. The consumers, the broker and the database are killed with SIGKILL,
//! and database connections are closed at `COMMIT`. Each consumer is a child process that runs the
//! same test, with `WORKER_SETTINGS_VARIABLE` set.

use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Instant;

use lina_testbed::{RabbitMq, SqlServer};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Serialize};

use super::*;

const ACCOUNT_COUNT: usize = 100;
const WORKER_COUNT: usize = 3;
const TRANSFERS_PER_ROUND: u64 = 1000;
/// Contains a worker's broker URL, database URL and data directory, separated by spaces.
const WORKER_SETTINGS_VARIABLE: &str = "LINA_BANK_WORKER";

#[derive(Deserialize, Serialize)]
struct Transfer {
    from_account: usize,
    to_account: usize,
    cents: i64,
}

#[derive(Clone, Copy, PartialEq)]
enum Deduplication {
    Enabled,
    /// Each delivery gets a random id, so the inbox detects no duplicate.
    Disabled,
}

/// Updates both balances, and sends a receipt through the outbox.
async fn apply_transfer<DB: TestDatabase>(
    tx: &mut Tx<DB>,
    message: Message,
) -> Result<(), Failure> {
    let Transfer { from_account, to_account, cents } = message.parse_json()?;
    // Lock the two rows in account order, to reduce deadlocks.
    let mut changes = [(from_account, -cents), (to_account, cents)];
    changes.sort_unstable();
    for (account, delta) in changes {
        let sql = format!("UPDATE accounts SET cents = cents + {delta} WHERE id = {account}");
        execute_sql(tx, sql).await?;
    }
    tx.send("receipts", Message::new(cents.to_string()))?;
    Ok(())
}

/// The main function of a worker process. Consumes transfers and receipts until the process exits.
async fn run_transfer_worker<DB: TestDatabase>(settings: &str, deduplication: Deduplication) {
    let [broker_url, database_url, data_directory] = settings.split(' ').collect::<Vec<_>>()[..]
    else {
        panic!("invalid {WORKER_SETTINGS_VARIABLE}: expected 3 values separated by spaces");
    };
    let lina = Lina::builder().data(data_directory).broker(broker_url).open().await.unwrap();
    let worker_pool = create_pool::<DB>(database_url);

    let mut transfer_consumer =
        lina.consumer("transfers").concurrency(2).attempts(1).once("transfers", &worker_pool);
    if deduplication == Deduplication::Disabled {
        transfer_consumer = transfer_consumer.id_from(|_| Ok(rand::random::<u64>().to_string()));
    }
    let receipt_consumer = lina.consumer("receipts").attempts(1).once("receipts", &worker_pool);

    // Stdin is a pipe from the parent process, so end of file means that the parent has exited.
    std::thread::spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(0)
    });
    tokio::try_join!(transfer_consumer.run(apply_transfer), receipt_consumer.run(insert_effect))
        .unwrap();
}

/// A worker process, which is killed when this value is dropped.
struct TransferWorker(Child);

impl TransferWorker {
    /// Runs the current test in a child process. The name of a test thread is the test name.
    fn spawn(settings: String) -> Self {
        let test_name = std::thread::current().name().unwrap().to_owned();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--ignored", "--exact", &test_name]).env(WORKER_SETTINGS_VARIABLE, settings);
        Self(command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap())
    }

    fn kill(&mut self) {
        let _ = self.0.kill();
    }
}

impl Drop for TransferWorker {
    fn drop(&mut self) {
        self.kill();
        let _ = self.0.wait();
    }
}

fn create_tables(database: &Database) {
    let account_rows: Vec<_> = (0..ACCOUNT_COUNT).map(|id| format!("({id}, 0)")).collect();
    database.run_sql(&format!(
        "CREATE TABLE effects (n bigint); CREATE TABLE accounts (id int PRIMARY KEY, cents bigint);
         INSERT INTO accounts VALUES {}",
        account_rows.join(",")
    ));
}

/// Waits until `receipt_count` receipts are stored, and the outbox and both queues are empty.
/// Panics if a message is dead-lettered.
async fn wait_until_drained(
    lina: &Lina,
    broker: &RabbitMq,
    database: &Database,
    receipt_count: u64,
) {
    let deadline = Instant::now() + WAIT_TIMEOUT * 5;
    let are_queues_empty = || {
        let queue_listing = broker.run_rabbitmqctl(&["list_queues", "name", "messages"]);
        queue_listing.contains("transfers\t0") && queue_listing.contains("receipts\t0")
    };
    while database.count_rows("effects") < receipt_count as i64
        || database.count_rows("lina_outbox") > 0
        || !are_queues_empty()
    {
        assert!(
            Instant::now() < deadline,
            "timed out with {} of {receipt_count} receipts stored",
            database.count_rows("effects")
        );
        for queue in ["transfers", "receipts"] {
            let info = lina.inspect_dead_letters(queue).await.unwrap();
            assert_eq!(info.map_or(0, |info| info.ready), 0, "{queue} has dead letters");
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

/// Runs the scenario. Returns true if the balances and the receipts match the sent transfers.
///
/// In a worker process, this function runs the consumers and does not return.
async fn run_transfers<DB: TestDatabase>(
    transfer_count: u64,
    deduplication: Deduplication,
) -> bool {
    if let Ok(settings) = std::env::var(WORKER_SETTINGS_VARIABLE) {
        run_transfer_worker::<DB>(&settings, deduplication).await;
    }

    let broker = Arc::new(RabbitMq::start());
    let sql_server = SqlServer::start(DB::ENGINE.unwrap());
    let database = Database::create_on_server(sql_server.clone());
    create_tables(&database);
    let proxy = Proxy::start(database.port().unwrap());
    proxy.set_disconnect_trigger("COMMIT", 300);

    let (directory, lina) = open_lina(&broker.url()).await;
    let spawn_worker_process = |index: usize| {
        let database_url = database.url_with_port(proxy.port());
        let data_directory = directory.path().join(index.to_string());
        let settings = format!("{} {database_url} {}", broker.url(), data_directory.display());
        TransferWorker::spawn(settings)
    };
    let mut workers: Vec<_> = (0..WORKER_COUNT).map(spawn_worker_process).collect();

    let mut rng = SmallRng::seed_from_u64(4);
    let mut expected_balances = [0; ACCOUNT_COUNT];
    let mut total_cents = 0;
    let producer = lina.producer("transfers").await.unwrap();
    for round in 0..transfer_count / TRANSFERS_PER_ROUND {
        let mut messages = Vec::new();
        for number in round * TRANSFERS_PER_ROUND..(round + 1) * TRANSFERS_PER_ROUND {
            let transfer = Transfer {
                from_account: rng.random_range(0..ACCOUNT_COUNT),
                to_account: rng.random_range(0..ACCOUNT_COUNT),
                cents: rng.random_range(1..1000),
            };
            expected_balances[transfer.from_account] -= transfer.cents;
            expected_balances[transfer.to_account] += transfer.cents;
            total_cents += transfer.cents;
            messages.push(Message::json(&transfer).unwrap().with_id(format!("t{number}")));
        }
        let chunk_size = rng.random_range(1..200);
        let duplicated = messages.chunks(chunk_size).flat_map(|chunk| [chunk, chunk].concat());
        producer.send_batch(duplicated).await.unwrap();
        producer.flush(WAIT_TIMEOUT).await.unwrap();

        // Kill a random worker at a random time. Every 8th round also restarts a server.
        tokio::time::sleep(Duration::from_millis(rng.random_range(100..900))).await;
        let worker_index = rng.random_range(0..WORKER_COUNT);
        workers[worker_index].kill();
        workers[worker_index] = spawn_worker_process(worker_index);
        match round % 16 {
            7 => sql_server.restart(),
            15 => broker.restart(),
            _ => {}
        }
    }

    wait_until_drained(&lina, &broker, &database, transfer_count).await;
    if deduplication == Deduplication::Enabled {
        assert!(proxy.triggered_disconnect_count() > 0, "the proxy closed no connection at COMMIT");
    }
    let balances = database.query_integers("SELECT cents FROM accounts ORDER BY id");
    let receipt_totals = database.run_sql("SELECT count(*), sum(n) FROM effects");
    balances == expected_balances && receipt_totals == [format!("{transfer_count}\t{total_cents}")]
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ and PostgreSQL"]
async fn balances_match_after_crashes_on_postgres() {
    assert!(run_transfers::<Postgres>(16_000, Deduplication::Enabled).await);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ and MariaDB"]
async fn long_run_balances_match_after_crashes_on_mariadb() {
    assert!(run_transfers::<MySql>(16_000, Deduplication::Enabled).await);
}

/// A negative control: it shows that the scenario detects duplicates.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ and PostgreSQL"]
async fn balances_differ_without_deduplication() {
    assert!(!run_transfers::<Postgres>(2000, Deduplication::Disabled).await);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ and PostgreSQL"]
async fn long_run_balances_match_after_crashes_on_postgres() {
    assert!(run_transfers::<Postgres>(50_000, Deduplication::Enabled).await);
}
