//! The suite `ring`: failover, scaling, node failure, key placement, and the cost of routing.

use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lina::admin::Placement;
use lina::{Builder, Lina, Message, Producer};
use lina_testbed::{Broker, Kind, Proxy};

use crate::measure::{Sample, read_memory_mib};
use crate::report::{Case, Goal, run_cases};
use crate::spool::producer::DiscardTransport;
use crate::support::{KeyMode, OPERATION_TIMEOUT, block_on, create_temp_directory, generate_body};

const BODY_SIZE: usize = 1024;
const KEY_COUNT: u64 = 10_000;
const THROTTLE_BYTES_PER_SECOND: u64 = 4 << 20;

#[derive(Clone, Copy, PartialEq)]
enum NodeFailure {
    Killed,
    /// The node's connections stay open, but carry no traffic.
    Unresponsive,
}

fn list_cases() -> Vec<Case> {
    vec![
        Case::new(
            "Forwarding resumes after an Artemis primary is killed",
            0,
            "killed",
            Goal::Below(1000.0, "ms"),
            &[],
        ),
        Case::new(
            "Forwarding resumes with an unresponsive primary",
            0,
            "unresponsive",
            Goal::Below(1000.0, "ms"),
            &[],
        ),
        Case::new("4 throttled nodes, with keys", 0, "keyed-4", Goal::MinRate(3.6), &["keyed-1"]),
        Case::new(
            "4 throttled nodes, without keys",
            0,
            "keyless-4",
            Goal::MinRate(3.6),
            &["keyless-1"],
        ),
        Case::new(
            "Three nodes beside a dead one",
            0,
            "three-and-killed",
            Goal::MinRate(0.9),
            &["three-healthy"],
        ),
        Case::new(
            "Three nodes and an unresponsive one",
            0,
            "three-and-unresponsive",
            Goal::MinRate(0.9),
            &["three-healthy"],
        ),
        Case::new(
            "Adding a node to 1 to 16, keys moved at worst",
            0,
            "moved",
            Goal::Below(1.1, "× 1/(N+1)"),
            &[],
        ),
        Case::new("The same, load off even at worst", 0, "uneven", Goal::Below(5.0, "%"), &[]),
        Case::new("Placing a key among 100 nodes", 0, "placing", Goal::ReportOnly, &[]),
        Case::new("100 simulated nodes", 0, "simulated-100", Goal::ReportOnly, &["simulated-1"])
            .with_goal(Goal::Below(64.0, "MiB"), &[]),
    ]
}

pub fn run_suite(filters: &[&str]) -> bool {
    run_cases("ring", list_cases(), filters, |_, measure| measure(None))
}

pub fn measure_contender(contender: &str) -> Sample {
    match contender {
        "killed" => block_on(measure_failover(NodeFailure::Killed)),
        "unresponsive" => block_on(measure_failover(NodeFailure::Unresponsive)),
        "three-healthy" => block_on(measure_healthy_nodes(None)),
        "three-and-killed" => block_on(measure_healthy_nodes(Some(NodeFailure::Killed))),
        "three-and-unresponsive" => {
            block_on(measure_healthy_nodes(Some(NodeFailure::Unresponsive)))
        }
        "moved" => find_worst_placement(compute_moved_key_ratio),
        "uneven" => find_worst_placement(compute_imbalance_percent),
        "placing" => {
            let started = Instant::now();
            let key_count = place_keys(100).len() as u64;
            Sample::from_count(key_count, started.elapsed())
        }
        _ => {
            let (scenario, node_count) = contender.split_once('-').unwrap();
            let node_count: usize = node_count.parse().unwrap();
            match scenario {
                "keyed" => block_on(measure_throttled_ring(node_count, KeyMode::Keyed)),
                "keyless" => block_on(measure_throttled_ring(node_count, KeyMode::Keyless)),
                "simulated" => block_on(measure_simulated_ring(node_count)),
                _ => panic!("unknown contender {contender}"),
            }
        }
    }
}

async fn open_producer(builder: Builder) -> Producer {
    let builder = builder.data(create_temp_directory().keep()).broker_name("bench");
    builder.open().await.unwrap().producer("q").await.unwrap()
}

/// Enqueues messages without end, and pauses while more than `max_backlog` are not forwarded.
async fn generate_load(producer: Producer, key_mode: KeyMode, max_backlog: u64) {
    let template = Message::new(generate_body(BODY_SIZE));
    for number in 0_u64.. {
        let message = match key_mode {
            KeyMode::Keyed => template.clone().with_key((number % KEY_COUNT).to_string()),
            KeyMode::Keyless => template.clone(),
        };
        producer.enqueue(message).await.unwrap();
        while number.is_multiple_of(256) && number > producer.backlog().forwarded + max_backlog {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

/// Measures the milliseconds from the backup's first accepted connection to the next confirm.
/// Asserts that no send fails.
async fn measure_failover(failure: NodeFailure) -> Sample {
    let [primary, backup] = Broker::start_failover_pair(Kind::Artemis);
    let proxy = Proxy::start(primary.port());
    let primary_url = match failure {
        NodeFailure::Killed => primary.url(),
        NodeFailure::Unresponsive => primary.url_with_port(proxy.port()),
    };
    let producer = open_producer(Lina::builder().broker(primary_url).broker(backup.url())).await;
    let sender = producer.clone();
    let send_task = tokio::spawn(async move {
        loop {
            sender.send(Message::new(generate_body(BODY_SIZE))).await.unwrap();
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    });
    tokio::time::sleep(Duration::from_secs(2)).await;

    if failure == NodeFailure::Unresponsive {
        // Detecting an unresponsive node takes the broker timeout, which is not measured.
        proxy.set_stalled(true);
        tokio::time::sleep(Duration::from_secs(20)).await;
    }
    primary.kill();
    while TcpStream::connect(("127.0.0.1", backup.port())).is_err() {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }

    let started = Instant::now();
    let initial_count = producer.backlog().forwarded;
    while producer.backlog().forwarded == initial_count {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    assert!(!send_task.is_finished());
    Sample::from_custom_value(started.elapsed().as_secs_f64() * 1000.0)
}

/// A NATS server behind a proxy that limits its inbound bandwidth.
struct ThrottledNode {
    server: Broker,
    proxy: Proxy,
}

async fn start_throttled_ring(node_count: usize) -> (Producer, Vec<ThrottledNode>) {
    let mut builder = Lina::builder();
    let mut nodes = Vec::new();
    for _ in 0..node_count {
        let server = Broker::start(Kind::Nats);
        let proxy = Proxy::start(server.port());
        proxy.set_bandwidth_limit(THROTTLE_BYTES_PER_SECOND);
        builder = builder.node("default", [server.url_with_port(proxy.port())]);
        nodes.push(ThrottledNode { server, proxy });
    }
    (open_producer(builder).await, nodes)
}

/// Measures how fast the value of `read_count` increases during `duration`.
async fn measure_rate(duration: Duration, read_count: impl Fn() -> u64) -> Sample {
    let started = Instant::now();
    let initial_count = read_count();
    tokio::time::sleep(duration).await;
    Sample::from_count(read_count() - initial_count, started.elapsed())
}

async fn measure_throttled_ring(node_count: usize, key_mode: KeyMode) -> Sample {
    let (producer, _nodes) = start_throttled_ring(node_count).await;
    tokio::spawn(generate_load(producer.clone(), key_mode, 50_000));
    tokio::time::sleep(Duration::from_secs(2)).await;
    measure_rate(Duration::from_secs(8), || producer.backlog().forwarded).await
}

/// Applies `failure` to the first of four nodes, and then measures the traffic to the other three.
async fn measure_healthy_nodes(failure: Option<NodeFailure>) -> Sample {
    let (producer, nodes) = start_throttled_ring(4).await;
    tokio::spawn(generate_load(producer, KeyMode::Keyed, 150_000));
    tokio::time::sleep(Duration::from_secs(2)).await;

    match failure {
        Some(NodeFailure::Killed) => nodes[0].server.kill(),
        Some(NodeFailure::Unresponsive) => nodes[0].proxy.set_stalled(true),
        None => {}
    }
    measure_rate(Duration::from_secs(10), || {
        nodes[1..].iter().map(|node| node.proxy.bytes_to_server()).sum::<u64>() / BODY_SIZE as u64
    })
    .await
}

/// Returns the index of the node that owns each of 100,000 keys.
fn place_keys(node_count: usize) -> Vec<usize> {
    let names: Vec<_> =
        (0..node_count).map(|index| format!("nats://10.0.0.{index}:4222")).collect();
    let placement = Placement::new(names.iter().map(String::as_str));
    (0..100_000).map(|key| placement.find_owner(&key.to_string()).unwrap()).collect()
}

/// Returns the maximum of `compute_metric` for rings that have just grown to 2 to 17 nodes.
fn find_worst_placement(compute_metric: fn(usize) -> f64) -> Sample {
    Sample::from_custom_value((2..=17).map(compute_metric).fold(0.0, f64::max))
}

/// Returns the fraction of keys that move when the ring grows by one node to `node_count`, as a
/// multiple of the ideal fraction `1 / node_count`.
fn compute_moved_key_ratio(node_count: usize) -> f64 {
    let old_owners = place_keys(node_count - 1);
    let new_owners = place_keys(node_count);
    let moved_count = old_owners.iter().zip(&new_owners).filter(|(old, new)| old != new).count();
    (moved_count * node_count) as f64 / new_owners.len() as f64
}

/// Returns the largest deviation of a node's key count from the mean, as a percentage.
fn compute_imbalance_percent(node_count: usize) -> f64 {
    let owners = place_keys(node_count);
    let mut max_percent = 0.0_f64;
    for node_index in 0..node_count {
        let key_count = owners.iter().filter(|owner| **owner == node_index).count();
        let relative_load = (key_count * node_count) as f64 / owners.len() as f64;
        max_percent = max_percent.max((relative_load - 1.0).abs() * 100.0);
    }
    max_percent
}

/// Forwards a backlog to nodes that confirm immediately, and records the peak memory usage.
/// A single node is configured as a plain broker, so it is the baseline without routing.
async fn measure_simulated_ring(node_count: usize) -> Sample {
    const MESSAGE_COUNT: u64 = 500_000;
    let directory = create_temp_directory();
    let create_builder = || Lina::builder().data(&directory).broker_name("bench");

    // Build the backlog with an unreachable broker.
    let unreachable_url = format!("nats://127.0.0.1:{}", lina_testbed::find_free_port());
    let offline_client = create_builder().broker(unreachable_url).open().await.unwrap();
    let producer = offline_client.producer("q").await.unwrap();
    let template = Message::new(generate_body(BODY_SIZE));
    for number in 0..MESSAGE_COUNT {
        let message = template.clone().with_key((number % KEY_COUNT).to_string());
        producer.enqueue(message).await.unwrap();
    }
    offline_client.shutdown(Duration::ZERO).await;

    let mut builder = create_builder().adapter("none", |url| {
        Ok(lina::transport::Broker { address: url.into(), transport: Arc::new(DiscardTransport) })
    });
    if node_count == 1 {
        builder = builder.broker("none:0");
    } else {
        for index in 0..node_count {
            builder = builder.node("default", [format!("none:{index}")]);
        }
    }

    let started = Instant::now();
    let mut peak_memory_mib = 0.0_f64;
    let producer = builder.open().await.unwrap().producer("q").await.unwrap();
    while producer.flush(Duration::from_millis(10)).await.is_err()
        && started.elapsed() < OPERATION_TIMEOUT
    {
        peak_memory_mib = peak_memory_mib.max(read_memory_mib());
    }
    assert_eq!(producer.backlog().forwarded, MESSAGE_COUNT);
    Sample { custom_value: peak_memory_mib, ..Sample::from_count(MESSAGE_COUNT, started.elapsed()) }
}
