//! The test run for one broker: set-up, fault injection, draining, and collection of the history.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use lina::Lina;
use lina::admin::{DeadLetter, Decision};
use lina_testbed::{Database, Engine, Proxy, SqlServer};
use tokio::runtime::Runtime;

use crate::child_process::ChildProcess;
use crate::cluster::{BrokerKind, Cluster};
use crate::environment::{CONSUMER_COUNT, Environment, PRODUCER_COUNT, SmallDisk};
use crate::fault::Fault;
use crate::history::{DeadLetterRecord, History};
use crate::injected_bug::InjectedBug;
use crate::roles::{Job, Role};

/// The column `place` records the insertion order.
const SCHEMA: &str = "CREATE TABLE effects (place bigserial, id text, key text, body bytea); \
                      CREATE TABLE receipts (id text)";
/// Returns a row that changes whenever an effect or a receipt is inserted.
const PROGRESS_QUERY: &str =
    "SELECT last_value, (SELECT count(*) FROM receipts) FROM effects_place_seq";
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Draining fails if no count changes for this long.
const DRAIN_STALL_TIMEOUT: Duration = Duration::from_secs(90);
/// How long to wait for missing rows when all queues appear empty. RabbitMQ does not count
/// unacknowledged deliveries, and redelivers those of a dead connection only after a delay.
const REDELIVERY_TIMEOUT: Duration = Duration::from_secs(15);
/// Draining is complete after this many consecutive polls with no backlog and no change.
const REQUIRED_IDLE_POLLS: u32 = 5;

#[derive(Clone, Copy)]
pub enum Mode {
    InjectFaults {
        seed: u64,
    },
    /// Injects no faults, and samples resource usage.
    Soak,
}

pub struct Campaign {
    pub broker_kind: BrokerKind,
    pub mode: Mode,
    /// The duration of the random faults or of the soak.
    pub duration: Duration,
    /// The send rate of each producer.
    pub messages_per_second: u64,
    pub injected_bug: Option<InjectedBug>,
}

impl Campaign {
    pub fn run(&self) -> History {
        let directory = tempfile::tempdir().unwrap();
        let runtime = Runtime::new().unwrap();
        let log_name = format!("lina-torture-{}-{:?}", std::process::id(), self.broker_kind);
        let log_directory = std::env::temp_dir().join(log_name);
        std::fs::create_dir_all(&log_directory).unwrap();

        // Start the servers.
        let cluster = Cluster::start(self.broker_kind, directory.path());
        let database_server = SqlServer::start(Engine::Postgres);
        let database = Database::create_on_server(database_server.clone());
        let disk = SmallDisk::mount(&directory.path().join("small"));
        database.run_sql(SCHEMA);
        let database_proxy = Proxy::start(database.port().unwrap());
        database_proxy.set_disconnect_trigger("COMMIT", 200);

        // Open this process's own client, and prepare the broker with it.
        let admin_role = Role {
            data: directory.path().join("admin"),
            brokers: cluster.urls.clone(),
            has_actions: cluster.supports_actions,
            injected_bug: None,
            job: Job::Consume { database: database.url_with_port(database_proxy.port()) },
        };
        let admin = runtime.block_on(admin_role.open_client());
        let ring_change_count =
            cluster.etcd.is_some().then(|| runtime.block_on(cluster.start_ring_changes(&admin)));
        // RabbitMQ 4.2 can lose a quorum queue permanently if it is killed just after creating it.
        if self.broker_kind == BrokerKind::Rabbitmq {
            for queue in ["orders", "receipts", "sums"] {
                runtime.block_on(admin.declare(queue, None)).unwrap();
            }
            std::thread::sleep(Duration::from_secs(5));
        }

        // Run the workload.
        let processes = self.start_processes(&admin_role, directory.path(), &log_directory);
        let mut environment =
            Environment { processes, cluster, database_server, database_proxy, disk };
        let mut history = History { log_directory, ..History::default() };
        match self.mode {
            Mode::InjectFaults { seed } => {
                history.faults = environment.inject_fixed_faults(&database);
                let mut fault_log = File::create(history.log_directory.join("faults.log")).unwrap();
                let seed = seed ^ ((self.broker_kind as u64) << 32);
                environment.inject_random_faults(seed, self.duration, &mut history, &mut fault_log);
            }
            Mode::Soak => environment.run_soak(self.duration, directory.path(), &mut history),
        }

        // Kill the producers, and forward the rest of their spools from this process.
        let mut drains = Vec::new();
        for producer in &mut environment.processes[..PRODUCER_COUNT] {
            producer.kill();
            history.producers.push(producer.history.lock().clone());
            let role = Role { injected_bug: None, ..producer.role.clone() };
            let lina = runtime.block_on(role.open_client());
            drains.push((lina.drain(None).unwrap(), lina));
        }
        let read_backlogs = || {
            let spools = drains.iter().flat_map(|(drain, _)| drain.backlogs().unwrap());
            let mut backlogs: Vec<_> = spools.map(|backlog| Some(backlog.waiting)).collect();
            for queue in ["orders", "receipts"] {
                backlogs.push(runtime.block_on(count_queued_messages(&admin, queue)));
            }
            backlogs.push(Some(database.count_rows("lina_outbox") as u64));
            backlogs
        };
        history.drain_error = wait_until_drained(&history, &database, read_backlogs).err();

        // Collect the results.
        for process in &mut environment.processes {
            process.kill();
            history.unexpected_exits.append(&mut process.unexpected_exits);
        }
        if let Some(count) = &ring_change_count {
            let count = count.load(Ordering::Relaxed) as usize;
            history.faults.extend(std::iter::repeat_n(Fault::RingChange, count));
        }
        history.spools =
            drains.iter().map(|(_, lina)| lina.spools().unwrap()[0].status().unwrap()).collect();
        history.effect_rows =
            database.run_sql("SELECT id, key, encode(body, 'hex') FROM effects ORDER BY place");
        history.receipt_ids = database.run_sql("SELECT id FROM receipts");
        history.dead_letters = runtime.block_on(list_dead_letters(&admin));
        history
    }

    /// Starts the producers and then the consumers. They copy the broker settings of `base_role`,
    /// and the consumers also copy its job.
    fn start_processes(
        &self,
        base_role: &Role,
        directory: &Path,
        log_directory: &Path,
    ) -> Vec<ChildProcess> {
        let base_role = Role { injected_bug: self.injected_bug, ..base_role.clone() };
        let producers = (0..PRODUCER_COUNT).map(|index| Role {
            data: directory.join(format!("small/{index}")),
            job: Job::Produce { producer: index, first: 0, rate: self.messages_per_second },
            ..base_role.clone()
        });
        let consumers = (0..CONSUMER_COUNT)
            .map(|index| Role { data: directory.join(index.to_string()), ..base_role.clone() });

        let mut processes = Vec::new();
        for (index, role) in producers.chain(consumers).enumerate() {
            processes.push(ChildProcess::start(role, &log_directory.join(format!("{index}.log"))));
        }
        processes
    }
}

/// Waits until every count from `read_backlogs` is zero and the tables have stopped changing.
/// A count of `None` is unknown. After `DRAIN_STALL_TIMEOUT`, fails with the last counts.
fn wait_until_drained(
    history: &History,
    database: &Database,
    read_backlogs: impl Fn() -> Vec<Option<u64>>,
) -> Result<(), String> {
    let mut last_snapshot = String::new();
    let mut last_change = Instant::now();
    let mut idle_polls = 0;
    while idle_polls < REQUIRED_IDLE_POLLS {
        if last_change.elapsed() >= DRAIN_STALL_TIMEOUT {
            return Err(last_snapshot);
        }
        std::thread::sleep(DRAIN_POLL_INTERVAL);

        let backlogs = read_backlogs();
        let snapshot = format!("{backlogs:?} {:?}", database.run_sql(PROGRESS_QUERY));
        let is_drained = backlogs.iter().all(|count| *count == Some(0))
            && (history.has_expected_row_counts(database)
                || last_change.elapsed() > REDELIVERY_TIMEOUT);

        idle_polls = if is_drained && snapshot == last_snapshot { idle_polls + 1 } else { 0 };
        if snapshot != last_snapshot {
            last_snapshot = snapshot;
            last_change = Instant::now();
        }
    }
    Ok(())
}

/// Counts ready and unacknowledged messages. Returns `None` if no exact count is available.
async fn count_queued_messages(admin: &Lina, queue: &str) -> Option<u64> {
    let info = admin.inspect(queue).await.ok()?.unwrap_or_default();
    if info.is_lower_bound { None } else { Some(info.ready + info.held.unwrap_or(0)) }
}

async fn list_dead_letters(admin: &Lina) -> Vec<DeadLetterRecord> {
    let mut records = Vec::new();
    let record_dead_letter = |dead_letter: &DeadLetter| {
        records.push(DeadLetterRecord {
            id: dead_letter.message.id().unwrap().to_string(),
            reason: dead_letter.reason.clone(),
        });
        Decision::Keep
    };
    admin.dead_letters("orders", record_dead_letter).await.unwrap();
    records
}
