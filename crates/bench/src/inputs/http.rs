//! Measures the HTTP agent, with NDJSON batches on four connections.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::{Value, json};

use super::cases::Scenario;
use super::job::{Job, print_duration};
use super::library::{EchoWorker, prepare_dead_letters};
use crate::agent::Server;

const CONNECTION_COUNT: usize = 4;
const MAX_BATCH_BYTES: usize = 1 << 20;

pub fn measure_http(job: &Job) {
    if job.input.scenario == Scenario::DeadLetters {
        prepare_dead_letters(job);
    }
    let mut config_toml = format!("data = '{}'\n", job.data_directory.display());
    if let Some(url) = &job.broker_url {
        config_toml.push_str(&format!("broker = '{url}'\n"));
    }
    let agent = Server::start_agent_with_config(&config_toml);
    job.monitor_memory(agent.process.id());

    let mut client = Client::connect(&agent);
    let path = format!("/v1/queues/{}", job.format_queue_name(0));
    match job.input.scenario {
        Scenario::DeadLetters => {
            let started = Instant::now();
            client.send_request(&format!("GET {path}/dead"), "");
            print_duration("first page", started);

            let started = Instant::now();
            let response = client.fetch_json(&format!("POST {path}/dead/replay"), "{\"all\":true}");
            assert_eq!(response["replayed"], job.input.message_count);
            job.print_rate("replay", started);
        }
        Scenario::Calls => {
            let _worker = EchoWorker::start(job);
            let lines = job.format_json_lines(0..job.input.message_count);

            let started = Instant::now();
            let response = client.fetch_json(&format!("POST {path}/send-all?timeout=10m"), &lines);
            let outcomes = response["outcomes"].as_array().unwrap();
            assert!(outcomes.iter().all(|outcome| outcome["status"] == "ok"));
            job.print_rate("call", started);
        }
        _ => {
            measure_send(job, &agent);
            measure_receive(job, &agent);
        }
    }
}

/// Distributes `items` round-robin over `CONNECTION_COUNT` threads, each with one connection.
fn process_in_parallel<T: Sync>(
    agent: &Server,
    items: &[T],
    process_item: impl Fn(&mut Client, &T) + Sync,
) {
    std::thread::scope(|scope| {
        for first_index in 0..CONNECTION_COUNT {
            let mut client = Client::connect(agent);
            let process_item = &process_item;
            scope.spawn(move || {
                for item in items.iter().skip(first_index).step_by(CONNECTION_COUNT) {
                    process_item(&mut client, item);
                }
            });
        }
    });
}

/// Measures from the first request until all spools are empty.
fn measure_send(job: &Job, agent: &Server) {
    let input = job.input;
    let batch_size = (MAX_BATCH_BYTES / input.body_size).clamp(1, 1000);
    let mut requests = Vec::new();
    for queue_index in 0..input.queue_count {
        let numbers: Vec<_> =
            (queue_index..input.message_count).step_by(input.queue_count as usize).collect();
        let endpoint = format!("POST /v1/queues/{}/messages", job.format_queue_name(queue_index));
        for batch in numbers.chunks(batch_size) {
            requests.push((endpoint.clone(), job.format_json_lines(batch.iter().copied())));
        }
    }

    let started = Instant::now();
    let mut status_client = Client::connect(agent);
    process_in_parallel(agent, &requests, |client, (endpoint, body)| {
        client.send_request(endpoint, body);
    });
    while !are_spools_empty(&mut status_client) {
        std::thread::sleep(Duration::from_millis(20));
    }
    job.print_rate("send", started);
}

fn are_spools_empty(client: &mut Client) -> bool {
    let status = client.fetch_json("GET /v1/status", "");
    status["spools"].as_array().unwrap().iter().all(|spool| spool["waiting"] == 0)
}

fn measure_receive(job: &Job, agent: &Server) {
    #[derive(Deserialize)]
    struct ReceiveResponse {
        deliveries: Vec<Delivery>,
    }
    #[derive(Deserialize)]
    struct Delivery {
        lease: String,
    }

    let started = Instant::now();
    let queue_indexes = Vec::from_iter(0..job.input.queue_count);
    process_in_parallel(agent, &queue_indexes, |client, queue_index| {
        let queue = job.format_queue_name(*queue_index);
        let endpoint = format!("POST /v1/queues/{queue}/receive?max=1000");
        let mut remaining_count = (job.input.message_count / job.input.queue_count) as usize;
        while remaining_count > 0 {
            let ReceiveResponse { deliveries } =
                serde_json::from_slice(&client.send_request(&endpoint, "")).unwrap();
            let leases: Vec<_> = deliveries.into_iter().map(|delivery| delivery.lease).collect();
            remaining_count -= leases.len();
            client.send_request("POST /v1/leases/ack", &json!({ "leases": leases }).to_string());
        }
    });
    job.print_rate("receive", started);
}

/// A minimal HTTP/1.1 client on one connection.
struct Client(BufReader<TcpStream>);

impl Client {
    fn connect(agent: &Server) -> Self {
        let stream = TcpStream::connect(&agent.address).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(BufReader::new(stream))
    }

    /// Sends `body` to `endpoint`, which is `METHOD PATH`. Asserts a 2xx status, and returns the
    /// response body.
    fn send_request(&mut self, endpoint: &str, body: &str) -> Vec<u8> {
        let content_length = body.len();
        let request = format!(
            "{endpoint} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/x-ndjson\r\n\
             Content-Length: {content_length}\r\n\r\n{body}"
        );
        self.0.get_ref().write_all(request.as_bytes()).unwrap();

        let head: Vec<_> =
            (&mut self.0).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let response_length =
            head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut response = vec![0; response_length.unwrap_or(0)];
        self.0.read_exact(&mut response).unwrap();
        assert!(head[0].starts_with("HTTP/1.1 2"), "{}", String::from_utf8_lossy(&response));
        response
    }

    fn fetch_json(&mut self, endpoint: &str, body: &str) -> Value {
        serde_json::from_slice(&self.send_request(endpoint, body)).unwrap()
    }
}
