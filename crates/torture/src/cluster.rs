//! Starts the brokers under test, with their proxies and etcd.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use lina::Lina;
use lina_testbed::{Broker, Etcd, Kind, Proxy, RabbitMq};
use tokio::task::JoinHandle;
use tokio::time::sleep;

/// The user and password of the testbed's brokers.
pub const CREDENTIALS: &str = "admin:hunter:2";
const RING_CHANGE_TIMEOUT: Duration = Duration::from_secs(10);
/// The delay before each attempt to change the ring.
const RING_CHANGE_DELAY: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum BrokerKind {
    Embedded,
    Rabbitmq,
    Artemis,
    Activemq,
    Hornetq,
    Nats,
    #[cfg(feature = "kafka")]
    Kafka,
    /// Two or three NATS nodes, discovered through etcd
    Ring,
}

enum Server {
    RabbitMq(RabbitMq),
    Other(Broker),
}

/// A broker behind two proxies, which clients use as its primary and backup addresses.
pub struct Node {
    server: Server,
    /// Empty for Kafka: it advertises its own address, so clients would bypass a proxy.
    pub proxies: Vec<Proxy>,
    pub urls: Vec<String>,
}

impl Node {
    fn start_rabbitmq() -> Self {
        let server = RabbitMq::start();
        let proxies = start_proxies(server.port());
        let format_url =
            |proxy: &Proxy| format!("amqp://guest:guest@127.0.0.1:{}?heartbeat=2", proxy.port());
        let urls = proxies.iter().map(format_url).collect();
        Self { server: Server::RabbitMq(server), proxies, urls }
    }

    fn start(kind: Kind) -> Self {
        let server = Broker::start(kind);
        if kind == Kind::Kafka {
            let url = format!("kafka://127.0.0.1:{}?heartbeat=6&partitions=4", server.port());
            return Self { server: Server::Other(server), proxies: Vec::new(), urls: vec![url] };
        }

        let proxies = start_proxies(server.port());
        let format_url =
            |proxy: &Proxy| format!("{}?heartbeat=2", server.url_with_port(proxy.port()));
        let urls = proxies.iter().map(format_url).collect();
        Self { server: Server::Other(server), proxies, urls }
    }

    /// Kills the broker with `SIGKILL` and starts it again.
    pub fn restart(&self) {
        match &self.server {
            Server::RabbitMq(server) => server.restart(),
            Server::Other(server) => server.restart(),
        }
    }
}

fn start_proxies(server_port: u16) -> Vec<Proxy> {
    vec![Proxy::start(server_port), Proxy::start(server_port)]
}

pub struct Cluster {
    pub nodes: Vec<Node>,
    pub etcd: Option<Etcd>,
    /// The broker URLs for clients.
    pub urls: Vec<String>,
    /// False for Kafka.
    pub supports_actions: bool,
}

impl Cluster {
    /// Starts the servers for `kind`. The embedded queue stores its files under `directory`.
    pub fn start(kind: BrokerKind, directory: &Path) -> Self {
        let nodes = match kind {
            BrokerKind::Embedded => Vec::new(),
            BrokerKind::Rabbitmq => vec![Node::start_rabbitmq()],
            BrokerKind::Artemis => vec![Node::start(Kind::Artemis)],
            BrokerKind::Activemq => vec![Node::start(Kind::ActiveMq)],
            BrokerKind::Hornetq => vec![Node::start(Kind::HornetQ)],
            BrokerKind::Nats => vec![Node::start(Kind::Nats)],
            #[cfg(feature = "kafka")]
            BrokerKind::Kafka => vec![Node::start(Kind::Kafka)],
            BrokerKind::Ring => (0..3).map(|_| Node::start(Kind::Nats)).collect(),
        };
        let etcd = (kind == BrokerKind::Ring).then(Etcd::start);

        let urls = match (&etcd, nodes.first()) {
            (Some(etcd), _) => vec![etcd.url()],
            (None, Some(node)) => node.urls.clone(),
            (None, None) => vec![format!("file:{}", directory.join("queue").display())],
        };
        let supports_actions = !urls[0].starts_with("kafka:");
        Self { nodes, etcd, urls, supports_actions }
    }

    /// Registers two nodes, and spawns a task that adds and removes the third until the runtime
    /// shuts down. Returns the counter of completed ring changes.
    pub async fn start_ring_changes(&self, admin: &Lina) -> Arc<AtomicU64> {
        for (index, node) in self.nodes[..2].iter().enumerate() {
            spawn_registration(admin, &node.urls);
            while !has_ring_with_nodes(admin, index + 1).await {
                sleep(Duration::from_millis(50)).await;
            }
        }

        let change_count = Arc::<AtomicU64>::default();
        let node_urls = self.nodes[2].urls.clone();
        tokio::spawn(run_ring_change_loop(admin.clone(), node_urls, change_count.clone()));
        change_count
    }
}

/// Spawns a task that keeps the node at `urls` registered in etcd.
fn spawn_registration(admin: &Lina, urls: &[String]) -> JoinHandle<()> {
    let admin = admin.clone();
    let urls = urls.to_vec();
    tokio::spawn(async move {
        while admin.register("default", &urls, std::future::pending()).await.is_err() {}
    })
}

async fn has_ring_with_nodes(admin: &Lina, min_node_count: usize) -> bool {
    let Ok(status) = admin.rings().await else { return false };
    status.rings.iter().any(|ring| ring.nodes.len() >= min_node_count)
}

#[derive(Clone, Copy)]
enum RingChange {
    AddNode,
    RemoveNode,
}

/// Alternately adds and removes the node at `node_urls`. Retries each change until it succeeds.
async fn run_ring_change_loop(admin: Lina, node_urls: Vec<String>, change_count: Arc<AtomicU64>) {
    loop {
        let registration = spawn_registration(&admin, &node_urls);
        for change in [RingChange::AddNode, RingChange::RemoveNode] {
            loop {
                sleep(RING_CHANGE_DELAY).await;
                let request = admin.change_rings().timeout(RING_CHANGE_TIMEOUT);
                let result = match change {
                    RingChange::AddNode => request.rebalance(None).await,
                    RingChange::RemoveNode => request.remove(&node_urls[0]).await,
                };
                if let Ok(outcome) = result {
                    change_count.fetch_add(outcome.has_changed.into(), Ordering::Relaxed);
                    break;
                }
            }
        }
        registration.abort();
    }
}
