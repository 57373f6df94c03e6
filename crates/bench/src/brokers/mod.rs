//! The suite `brokers`: persistent 1 KiB messages with confirms, on the brokers besides RabbitMQ.

pub mod bare;
mod frameworks;
mod stomp;
mod with_lina;

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use lina_testbed::{Broker, Database, Engine, Kind, SqlServer};

use crate::measure::Sample;
use crate::report::{Case, Goal, run_cases};
use crate::support::block_on;

const BODY_SIZE: usize = 1024;
const JVM_OPTIONS: &str = "-XX:+UseParallelGC -Xms4g -Xmx8g";
/// Bare clients send this id and a content type, because Lina sends both.
const MESSAGE_ID: &str = "01943a5e-7c3b-7000-8000-0123456789ab";

/// The parameters of one measurement.
#[derive(Clone, Copy)]
pub struct Job {
    kind: Kind,
    url: &'static str,
    queue: &'static str,
    message_count: u64,
}

impl Job {
    /// Returns the sample for a job that began at `started` and has just finished.
    fn create_sample(self, started: Instant) -> Sample {
        Sample::from_count(self.message_count, started.elapsed())
    }

    /// The broker's `HOST:PORT`.
    fn address(self) -> &'static str {
        self.url.rsplit(['@', '/']).next().unwrap()
    }
}

/// Returns `SCHEME-CLIENT-OPERATION`. The operation `flow` measures from send to handler.
fn format_contender(kind: Kind, client: &str, operation: &str) -> &'static str {
    format!("{}-{client}-{operation}", kind.scheme()).leak()
}

fn format_peers(kind: Kind, clients: &[&str], operation: &str) -> &'static [&'static str] {
    let names: Vec<&'static str> =
        clients.iter().map(|client| format_contender(kind, client, operation)).collect();
    names.leak()
}

/// Returns the broker kind, the client and the operation.
fn parse_contender(contender: &str) -> (Kind, &str, &str) {
    let [scheme, client, operation] = contender.splitn(3, '-').collect::<Vec<_>>()[..] else {
        panic!("invalid contender {contender}: expected SCHEME-CLIENT-OPERATION")
    };
    (Kind::ALL.into_iter().find(|kind| kind.scheme() == scheme).unwrap(), client, operation)
}

fn create_case(kind: Kind, title: &str, operation: &str, goal: Goal, peers: &[&str]) -> Case {
    let title = format!("{kind:?}, {title}");
    let subject = format_contender(kind, "lina", operation);
    Case::new(&title, BODY_SIZE, subject, goal, format_peers(kind, peers, operation))
}

fn list_cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for kind in Kind::ALL {
        let send = create_case(kind, "send to confirmed", "send", Goal::MinRate(0.85), &["bare"]);
        let consume = create_case(kind, "consume", "consume", Goal::MinRate(0.85), &["bare"]);
        match kind {
            Kind::ActiveMq | Kind::Artemis => {
                cases
                    .push(send.with_goal(Goal::MinRate(5.0), format_peers(kind, &["jms"], "send")));
                cases.push(consume);
            }
            Kind::HornetQ => {
                cases.push(send.with_goal(Goal::MinRate(6000.0), &[]));
                cases.push(consume.with_goal(Goal::MinRate(3000.0), &[]));
            }
            Kind::Kafka | Kind::Nats => {
                let peers = ["watermill", "shove", "ruststream", "bare"];
                let goal = Goal::MinRateOrUpperBound(2.0, format_contender(kind, "bare", "flow"));
                let end_to_end = create_case(kind, "send to handled", "flow", goal, &peers);
                cases.extend([send, consume, end_to_end]);
            }
        }
    }

    // For the client `once`, the operation is the name of a contender in the suite `once`.
    for connection_count in [1, 8] {
        for (handler_title, once_client, min_ratio) in
            [("batch handler", "batch", 10.0), ("per-message handler", "each", 5.0)]
        {
            let title = format!("Once beside XA, {handler_title}, {connection_count} connected");
            let subject: &'static str =
                format!("artemis-once-{once_client}-insert-{connection_count}").leak();
            let peer: &'static str = format!("artemis-once-xa-insert-{connection_count}").leak();
            let goal = Goal::MinRate(min_ratio);
            cases.push(Case::new(&title, BODY_SIZE, subject, goal, vec![peer].leak()));
        }
    }
    cases
}

/// Starts a broker and sends messages through it, so that the JVM has compiled its hot paths.
fn start_warmed_up_broker(kind: Kind) -> Broker {
    let broker = Broker::start_with_java_options(kind, JVM_OPTIONS);
    let job = Job { kind, url: broker.url().leak(), queue: "warm", message_count: 40_000 };
    block_on(with_lina::measure_end_to_end(job));
    broker
}

pub fn run_suite(filters: &[&str]) -> bool {
    let current_broker = RefCell::new(None::<(Kind, Broker)>);
    let database_server = OnceLock::new();
    run_cases("brokers", list_cases(), filters, |contender, measure| {
        let (kind, client, _) = parse_contender(contender);
        // Only one broker runs at a time, so stop a broker of another kind first.
        let mut current_broker = current_broker.borrow_mut();
        current_broker.take_if(|(current_kind, _)| *current_kind != kind);
        let (_, broker) =
            current_broker.get_or_insert_with(|| (kind, start_warmed_up_broker(kind)));

        // HornetQ is measured on the port that has its default consumer window.
        let port = if kind == Kind::HornetQ { broker.jms_port() } else { broker.port() };
        let url = broker.url_with_port(port);
        match client {
            "jms" => {
                let rate = broker.run_java_client("time", "jms", 3000).trim().parse().unwrap();
                Sample { rate, ..Sample::default() }
            }
            "once" => {
                let database = Database::create_on_server(Arc::clone(
                    database_server.get_or_init(|| SqlServer::start(Engine::Postgres)),
                ));
                database.run_sql(crate::once::SCHEMA);
                measure(Some(&format!("{url} {}", database.url())))
            }
            _ => measure(Some(&url)),
        }
    })
}

pub fn measure_contender(contender: &str) -> Sample {
    let (kind, client, operation) = parse_contender(contender);
    if client == "once" {
        return crate::once::measure_contender(operation);
    }
    let message_count = match (kind, operation) {
        (_, "flow") => 128_000,
        (Kind::Kafka | Kind::Nats, _) => 150_000,
        _ => 20_000,
    };
    let url = std::env::var("BENCH_BROKER").unwrap().leak();
    let job = Job { kind, url, queue: format!("q{}", std::process::id()).leak(), message_count };

    block_on(async {
        // Prepare the queue through Lina.
        match operation {
            "consume" => {
                with_lina::measure_send(job).await;
            }
            "send" => with_lina::declare_queue(job).await,
            "flow" if client == "bare" => with_lina::declare_queue(job).await,
            _ => {}
        }

        match (client, operation, kind) {
            ("lina", "send", _) => with_lina::measure_send(job).await,
            ("lina", "consume", _) => with_lina::measure_consume(job).await,
            ("lina", "flow", _) => with_lina::measure_end_to_end(job).await,
            ("bare", "flow", _) => bare::measure_end_to_end(job).await,
            ("bare", "send", Kind::Artemis) => bare::artemis::measure_send(job).await,
            ("bare", "send", Kind::Kafka) => bare::kafka::measure_send(job),
            ("bare", "send", Kind::Nats) => bare::nats::measure_send(job).await,
            ("bare", "send", _) => stomp::measure_send(job),
            ("bare", "consume", Kind::Artemis) => bare::artemis::measure_consume(job).await,
            ("bare", "consume", Kind::Kafka) => bare::kafka::measure_consume(job),
            ("bare", "consume", Kind::Nats) => bare::nats::measure_consume(job).await,
            ("bare", "consume", _) => stomp::measure_consume(job),
            ("shove", ..) => frameworks::shove::measure_end_to_end(job).await,
            ("ruststream", ..) => frameworks::ruststream::measure_end_to_end(job).await,
            ("watermill", ..) => frameworks::measure_watermill(job).await,
            _ => panic!("unknown contender {contender}"),
        }
    })
}
