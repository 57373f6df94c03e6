//! Exactly-once order processing despite a broker outage and duplicate deliveries.
//!
//! Tills (cash registers) send book orders, and their sends succeed during the outage. Several
//! shipping centres consume the orders, and record each order exactly once in a SQLite ledger.

use std::error::Error;
use std::time::{Duration, Instant};

use lina::once::Tx;
use lina::sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};
use lina::sqlx::{self, Sqlite, SqlitePool};
use lina::testing::Faulty;
use lina::transport::Embedded;
use lina::{Failure, Lina, Message, Producer};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::sleep;

const TILL_COUNT: usize = 4;
const ORDERS_PER_TILL: usize = 500;
const CENTRES: [&str; 3] = ["north", "south", "west"];
const BOOKS: [(&str, i64); 4] =
    [("Middlemarch", 1250), ("Moby-Dick", 990), ("Don Quixote", 1475), ("Emma", 725)];

#[derive(Deserialize, Serialize)]
struct Order {
    title: String,
    cents: i64,
}

/// Sends one till's orders. Returns their total price in cents, and the longest send latency.
async fn run_till(orders: Producer, till_index: usize) -> lina::Result<(i64, Duration)> {
    let (mut revenue_cents, mut max_latency) = (0, Duration::ZERO);
    for number in 0..ORDERS_PER_TILL {
        let (title, cents) = BOOKS[number % BOOKS.len()];
        let order = Message::json(&Order { title: title.into(), cents })?;
        // Orders with the same key are handled in order, even by different centres.
        let order = order.with_key(format!("customer-{till_index}-{}", number % 50));
        let started = Instant::now();
        orders.send(order).await?;
        revenue_cents += cents;
        max_latency = max_latency.max(started.elapsed());
        sleep(Duration::from_millis(3)).await;
    }
    Ok((revenue_cents, max_latency))
}

/// Needs no duplicate check, because `once` commits its transaction exactly once per order.
async fn ship_order(tx: &mut Tx<Sqlite>, centre: &str, message: Message) -> Result<(), Failure> {
    let Order { title, cents } = message.parse_json()?;
    let insert = sqlx::query("INSERT INTO ledger VALUES (?, ?, ?)");
    insert.bind(centre).bind(title).bind(cents).execute(tx.connection()).await?;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let directory = tempfile::tempdir()?;
    // A real program sets a broker URL, or uses the embedded queue by default. This example wraps
    // the embedded queue in `Faulty` to inject an outage and duplicates.
    let queue = Faulty::new(Embedded::in_folder(directory.path().join("queue")));
    let lina =
        Lina::builder().data(&directory).transport("bookstore", queue.clone()).open().await?;

    let options = SqliteConnectOptions::new().filename(directory.path().join("ledger.db"));
    let options = options.create_if_missing(true).journal_mode(SqliteJournalMode::Wal);
    let ledger = SqlitePool::connect_with(options).await?;
    sqlx::query("CREATE TABLE ledger (centre, title, cents)").execute(&ledger).await?;

    let (mut centres, mut counts) = (JoinSet::new(), Vec::new());
    for centre in CENTRES {
        let once = lina.consumer("orders").once("shipping", &ledger);
        counts.push(once.counts());
        centres.spawn(once.run(async move |tx, message| ship_order(tx, centre, message).await));
    }
    let orders = lina.producer("orders").await?;
    let tills: JoinSet<_> = (0..TILL_COUNT).map(|index| run_till(orders.clone(), index)).collect();
    println!("{TILL_COUNT} tills are selling, and {} centres are shipping", CENTRES.len());

    sleep(Duration::from_millis(500)).await;
    queue.set_down(true);
    println!("the queue has gone away");
    sleep(Duration::from_secs(1)).await;
    println!("the tills sell on: {} orders wait in the spool", orders.backlog().waiting);
    queue.set_duplicating(true);
    queue.set_down(false);
    println!("the queue is back, and now delivers every order twice");

    let (till_revenues, max_latencies): (Vec<_>, Vec<_>) =
        tills.join_all().await.into_iter().collect::<lina::Result<_>>()?;
    let max_latency = max_latencies.into_iter().max().unwrap_or_default();
    println!("the tills have closed; the slowest send took {max_latency:.1?}");

    orders.flush(Duration::from_secs(60)).await?;
    while lina.inspect("orders").await?.is_some_and(|queue| queue.ready > 0 || queue.held > Some(0))
    {
        sleep(Duration::from_millis(50)).await;
    }
    lina.shutdown(Duration::from_secs(10)).await;
    centres.join_all().await.into_iter().collect::<lina::Result<()>>()?;
    for (centre, counts) in CENTRES.iter().zip(counts) {
        println!(
            "  {centre} shipped {}, and skipped {} duplicates",
            counts.handled(),
            counts.duplicates()
        );
    }

    let expected = ((TILL_COUNT * ORDERS_PER_TILL) as i64, till_revenues.iter().sum());
    let actual: (i64, i64) =
        sqlx::query_as("SELECT count(*), sum(cents) FROM ledger").fetch_one(&ledger).await?;
    println!("the tills sold {} books for {} cents", expected.0, expected.1);
    println!("the ledger has {} books for {} cents", actual.0, actual.1);
    if actual != expected {
        return Err("the ledger is wrong".into());
    }
    println!("every order was handled exactly once");
    Ok(())
}
