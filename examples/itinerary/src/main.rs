//! Fetches five itineraries from slow sources, first sequentially and then in parallel.
//!
//! The parallel calls together take only as long as the slowest source.

use std::error::Error;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use lina::{Action, Lina};
use serde::{Deserialize, Serialize};

const TIMEOUT: Duration = Duration::from_secs(10);
/// The name, latency in milliseconds and itinerary of each source.
const SOURCES: [(&str, u64, &str); 5] = [
    ("airline", 700, "Lisbon to Oslo, 09:40"),
    ("railway", 450, "Oslo to Bergen, 16:25"),
    ("hotel", 600, "two nights in Bergen"),
    ("ferry", 300, "Bergen to Stavanger, 13:30"),
    ("car hire", 550, "three days from Stavanger"),
];

#[derive(Deserialize, Serialize)]
struct FetchItinerary {
    source: String,
}

impl Action for FetchItinerary {
    const NAME: &str = "fetch-itinerary";
    type Output = String;
    type Error = String;
}

async fn fetch_itinerary(FetchItinerary { source }: FetchItinerary) -> Result<String, String> {
    let entry = SOURCES.iter().find(|(name, ..)| *name == source);
    let (_, latency_millis, itinerary) = entry.ok_or(format!("there is no source {source}"))?;
    tokio::time::sleep(Duration::from_millis(*latency_millis)).await;
    Ok((*itinerary).into())
}

fn create_actions() -> impl Iterator<Item = FetchItinerary> {
    SOURCES.iter().map(|(source, ..)| FetchItinerary { source: (*source).into() })
}

/// Prints a timeline bar from `start` to `end`, at 75 ms per character.
fn print_timeline(source: &str, start: Duration, end: Duration, itinerary: &str) {
    let [start, end] = [start, end].map(|time| time.as_millis() as usize / 75);
    println!("  {source:<9}{:<38}{itinerary}", " ".repeat(start) + &"█".repeat(end - start));
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    // With a broker's URL here, the workers can run in other processes or on other machines.
    let lina = Lina::builder().broker("memory:").open().await?;
    let worker = tokio::spawn(lina.worker("lookups").on(fetch_itinerary).run());
    let caller = lina.caller("lookups");

    println!("one after another");
    let started = Instant::now();
    for action in create_actions() {
        let (source, call_start) = (action.source.clone(), started.elapsed());
        let itinerary = caller.call(action, TIMEOUT).await?;
        print_timeline(&source, call_start, started.elapsed(), &itinerary);
    }
    let sequential_time = started.elapsed();

    // `stream_all` yields outcomes as they complete. `send_all` returns them all in request order.
    println!("in parallel");
    let started = Instant::now();
    let mut outcomes = caller.stream_all(create_actions(), TIMEOUT)?;
    while let Some(outcome) = outcomes.next().await {
        print_timeline(&outcome.action.source, Duration::ZERO, started.elapsed(), &outcome.result?);
    }
    println!("{sequential_time:.2?} one after another, and {:.2?} in parallel", started.elapsed());

    lina.shutdown(TIMEOUT).await;
    Ok(worker.await??)
}
