//! The producer and consumer programs, which run as child processes and use Lina's public API.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use lina::once::Tx;
use lina::sqlx::{self, PgPool, Postgres};
use lina::{Action, ErrorKind, Failure, Lina, Message};
use serde::{Deserialize, Serialize};

use crate::cluster::CREDENTIALS;
use crate::injected_bug::InjectedBug;
use crate::workload::{self, ACTIONS_PER_CALL, CALL_TIMEOUT};

/// If this environment variable is set, the executable runs the JSON-encoded [`Role`] in it.
pub const ROLE_VARIABLE: &str = "LINA_TORTURE_ROLE";
const BATCHES_PER_SECOND: u64 = 10;
const MAX_HANDLER_BATCH_SIZE: usize = 256;
const CALL_INTERVAL: Duration = Duration::from_millis(200);
const CONSUMER_RESTART_DELAY: Duration = Duration::from_millis(200);

/// The configuration of a child process.
#[derive(Clone, Deserialize, Serialize)]
pub struct Role {
    /// The data directory.
    pub data: PathBuf,
    /// The broker URLs.
    pub brokers: Vec<String>,
    /// True if producers also call actions, and consumers also run a worker.
    pub has_actions: bool,
    #[serde(rename = "planted")]
    pub injected_bug: Option<InjectedBug>,
    pub job: Job,
}

#[derive(Clone, Deserialize, Serialize)]
pub enum Job {
    /// Sends `rate` messages per second, numbered from `first`, as the producer with the index
    /// `producer`.
    Produce { producer: usize, first: u64, rate: u64 },
    /// Writes the messages to the database at the URL `database`.
    Consume { database: String },
}

/// An event that a producer writes to stdout as one line of JSON.
#[derive(Deserialize, Serialize)]
pub enum Report {
    /// All messages with a lower number have been accepted.
    Accepted(u64),
    /// A send failed.
    Failed {
        #[serde(rename = "is_for_lack_of_room")]
        is_out_of_space: bool,
        error: String,
    },
    Called(Call),
}

/// The outcome of one `send_all` of `ACTIONS_PER_CALL` actions with consecutive inputs.
#[derive(Clone, Deserialize, Serialize)]
pub struct Call {
    /// The input of the first action.
    pub first: u64,
    /// The output of each action, or `None` if the action failed.
    pub results: Vec<Option<u64>>,
    #[serde(rename = "took")]
    pub elapsed: Duration,
}

/// An action that multiplies its input by two.
#[derive(Deserialize, Serialize)]
struct Double(u64);

impl Action for Double {
    const NAME: &str = "double";
    type Output = u64;
    type Error = String;
}

impl Role {
    pub async fn open_client(&self) -> Lina {
        let mut builder = Lina::builder()
            .data(&self.data)
            .broker_name("tortured")
            .broker_timeout(Duration::from_secs(5))
            .max_spool(128 << 20);
        if self.brokers[0].starts_with("etcd:") {
            builder = builder.credentials(None, CREDENTIALS);
        }
        for url in &self.brokers {
            builder = builder.broker(url);
        }
        if let Some(bug) = self.injected_bug {
            builder = bug.wrap_adapter(builder, &self.brokers[0]);
        }
        builder.open().await.unwrap()
    }
}

/// The entry point of a child process.
pub fn run_role(role: Role) -> ! {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    // Exit with the parent, which owns the write end of stdin.
    std::thread::spawn(|| {
        for _ in std::io::stdin().lines() {}
        std::process::exit(0)
    });

    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let lina = role.open_client().await;
        match &role.job {
            Job::Produce { producer, first, rate } => {
                if role.has_actions {
                    tokio::spawn(run_caller(lina.clone()));
                }
                run_producer(&lina, *producer, *first, *rate).await
            }
            Job::Consume { database } => run_consumers(&lina, &role, database).await,
        }
    })
}

fn print_report(report: &Report) {
    println!("{}", serde_json::to_string(report).unwrap());
}

async fn run_producer(
    lina: &Lina,
    producer_index: usize,
    mut next_number: u64,
    messages_per_second: u64,
) -> ! {
    let mut interval = tokio::time::interval(Duration::from_secs(1) / BATCHES_PER_SECOND as u32);
    loop {
        interval.tick().await;
        let batch_end = next_number + messages_per_second / BATCHES_PER_SECOND;
        let messages = (next_number..batch_end).map(|number| {
            Message::new(workload::generate_body(number))
                .with_id(workload::format_id(producer_index, number))
                .with_key(workload::compute_key(number).to_string())
        });

        let result = match lina.producer("orders").await {
            Ok(producer) => producer.send_batch(messages).await,
            Err(error) => Err(error),
        };
        match result {
            Ok(_) => {
                next_number = batch_end;
                print_report(&Report::Accepted(next_number));
            }
            Err(error) => {
                let is_out_of_space = matches!(error.kind(), ErrorKind::Full | ErrorKind::Storage);
                print_report(&Report::Failed { is_out_of_space, error: error.to_string() });
            }
        }
    }
}

async fn run_caller(lina: Lina) {
    loop {
        let first = u64::from(rand::random::<u32>());
        let actions = (first..first + ACTIONS_PER_CALL).map(Double);
        let started = Instant::now();
        let outcomes = lina.caller("sums").send_all(actions, CALL_TIMEOUT).await.unwrap();

        let results = outcomes.into_iter().map(|outcome| outcome.result.ok()).collect();
        print_report(&Report::Called(Call { first, results, elapsed: started.elapsed() }));
        tokio::time::sleep(CALL_INTERVAL).await;
    }
}

/// Runs the two consumers and the worker. Restarts them after an error, as a service manager
/// would, because they fail if a server is unavailable at start-up.
async fn run_consumers(lina: &Lina, role: &Role, database_url: &str) -> ! {
    let pool = PgPool::connect_lazy(database_url).unwrap();
    loop {
        let mut orders = lina.consumer("orders").ordered().concurrency(2).once("till", &pool);
        if role.injected_bug == Some(InjectedBug::MissingInboxInsert) {
            orders = orders.id_from(|_| Ok(rand::random::<u128>().to_string()));
        }
        let orders = orders.run_batches(MAX_HANDLER_BATCH_SIZE, handle_orders);
        let receipts = lina
            .consumer("receipts")
            .once("auditor", &pool)
            .run_batches(MAX_HANDLER_BATCH_SIZE, handle_receipts);
        let worker = async {
            if role.has_actions {
                lina.worker("sums").on(async |Double(number)| Ok(2 * number)).run().await
            } else {
                Ok(())
            }
        };

        let result = tokio::try_join!(orders, receipts, worker);
        eprintln!("restarting the consumers, which exited with {result:?}");
        tokio::time::sleep(CONSUMER_RESTART_DELAY).await;
    }
}

/// Inserts a row into `effects` for each message, and sends receipts through the outbox.
async fn handle_orders(tx: &mut Tx<Postgres>, messages: Vec<Message>) -> Result<(), Failure> {
    let mut ids = Vec::new();
    let mut keys = Vec::new();
    let mut bodies = Vec::new();
    for message in &messages {
        let id = message.id().unwrap().to_string();
        let (_, number) = workload::parse_id(&id).unwrap();
        if workload::is_poison(number) {
            return Err(Failure::permanent("poison"));
        }
        if workload::has_receipt(number) {
            tx.send("receipts", Message::new(id.clone()))?;
        }
        ids.push(id);
        keys.push(message.key().unwrap_or_default().to_owned());
        bodies.push(message.body().to_vec());
    }

    let insert = "INSERT INTO effects (id, key, body) \
                  SELECT * FROM unnest($1::text[], $2::text[], $3::bytea[])";
    sqlx::query(insert).bind(ids).bind(keys).bind(bodies).execute(tx.connection()).await?;
    Ok(())
}

async fn handle_receipts(tx: &mut Tx<Postgres>, messages: Vec<Message>) -> Result<(), Failure> {
    let ids: Vec<_> = messages
        .iter()
        .map(|message| String::from_utf8_lossy(message.body()).into_owned())
        .collect();
    let insert = "INSERT INTO receipts SELECT unnest($1::text[])";
    sqlx::query(insert).bind(ids).execute(tx.connection()).await?;
    Ok(())
}
