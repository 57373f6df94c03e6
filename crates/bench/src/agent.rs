//! The suite `agent`: the HTTP agent's throughput and idle cost, and the overhead of metrics.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use lina::{Durability, Lina, Message};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::measure::{LoopTimer, Sample, measure_on_tasks, merge_timers};
use crate::report::{Case, Goal, run_cases};
use crate::spool::producer::measure_senders;
use crate::support::{
    block_on, create_temp_directory, generate_body, generate_text, get_lina_path,
};

const BODY_SIZE: usize = 1024;
const BATCH_SIZE: usize = 1000;
const IDLE_DURATION: Duration = Duration::from_secs(10);
const PAGES_PER_MIB: f64 = 256.0;

/// A contender whose name ends in ", recorded" runs with a Prometheus recorder installed.
fn list_cases() -> Vec<Case> {
    vec![
        Case::new(
            "single sends, 64 connections",
            BODY_SIZE,
            "agent",
            Goal::MinRateVsSlowest(0.6),
            &["empty axum handler", "library"],
        ),
        Case::new(
            "NDJSON, 4 connections",
            BODY_SIZE,
            "agent, NDJSON",
            Goal::MinRate(0.5),
            &["library, batches"],
        ),
        Case::new("idle memory", 0, "idle memory", Goal::Below(20.0, "MiB"), &[]),
        Case::new("idle processor time", 0, "idle time", Goal::Below(0.5, "% of a core"), &[]),
        Case::new("metrics, sending", BODY_SIZE, "send, recorded", Goal::MinRate(0.95), &["send"]),
        Case::new(
            "metrics, send to handled",
            BODY_SIZE,
            "flow, recorded",
            Goal::MinRate(0.95),
            &["flow"],
        ),
    ]
}

pub fn run_suite(filters: &[&str]) -> bool {
    run_cases("agent", list_cases(), filters, |_, measure| measure(None))
}

pub fn measure_contender(contender: &str) -> Sample {
    if contender.ends_with(", recorded") {
        metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder().unwrap();
    }
    match contender.trim_end_matches(", recorded") {
        "agent" => {
            Server::start_agent().measure_requests(64, "text/plain", &generate_text(BODY_SIZE))
        }
        "agent, NDJSON" => {
            let agent = Server::start_agent();
            let lines =
                format!("{{\"body\":\"{}\"}}\n", generate_text(BODY_SIZE)).repeat(BATCH_SIZE);
            scale_to_message_rate(agent.measure_requests(4, "application/x-ndjson", &lines))
        }
        "empty axum handler" => {
            let server = Server::start_empty_handler();
            server.measure_requests(64, "text/plain", &generate_text(BODY_SIZE))
        }
        "library" => block_on(measure_library(64, 1)),
        "library, batches" => scale_to_message_rate(block_on(measure_library(4, BATCH_SIZE))),
        "idle memory" => Sample::from_custom_value(measure_idle_usage().resident_mib),
        "idle time" => Sample::from_custom_value(measure_idle_usage().cpu_percent),
        "send" => block_on(measure_senders(Durability::Process, 1, BODY_SIZE, 64)),
        "flow" => crate::spool::measure_contender("lina-embedded", BODY_SIZE),
        // The child process of `Server::start_empty_handler`.
        "serve" => block_on(serve_empty_handler()),
        _ => panic!("unknown contender {contender}"),
    }
}

/// Converts batches per second to messages per second.
fn scale_to_message_rate(sample: Sample) -> Sample {
    Sample { rate: sample.rate * BATCH_SIZE as f64, ..sample }
}

/// Sends through the library, which forwards to the embedded queue as the agent does.
async fn measure_library(task_count: usize, batch_size: usize) -> Sample {
    let directory = create_temp_directory();
    let message = Message::new(generate_body(BODY_SIZE));
    let lina = Lina::builder().data(&directory).max_spool(8 << 30).open().await.unwrap();
    let producer = lina.producer("q").await.unwrap();

    measure_on_tasks(task_count, || {
        let producer = producer.clone();
        let message = message.clone();
        let mut timer = LoopTimer::with_stride(1);
        async move {
            while timer.should_continue() {
                if batch_size == 1 {
                    producer.send(message.clone()).await.unwrap();
                } else {
                    producer.send_batch(vec![message.clone(); batch_size]).await.unwrap();
                }
            }
            timer
        }
    })
    .await
}

/// Responds to each send with status 202 and discards the body. Never returns.
async fn serve_empty_handler() -> Sample {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    eprintln!("listening on http://{}", listener.local_addr().unwrap());
    let handler =
        axum::routing::post(async |_: bytes::Bytes| (axum::http::StatusCode::ACCEPTED, "{}"));
    axum::serve(listener, axum::Router::new().route("/v1/queues/{queue}/messages", handler))
        .await
        .unwrap();
    unreachable!()
}

struct IdleUsage {
    resident_mib: f64,
    /// As a percentage of one core.
    cpu_percent: f64,
}

/// Measures an idle agent after one send to each of ten queues.
fn measure_idle_usage() -> IdleUsage {
    let agent = Server::start_agent();
    for queue_index in 0..10 {
        let request = agent.format_request(&format!("q{queue_index}"), "text/plain", "x");
        block_on(async {
            send_request(&mut agent.connect().await, &request, &mut Vec::new()).await
        });
    }
    std::thread::sleep(Duration::from_secs(2));

    let initial_ticks = agent.read_cpu_ticks();
    let started = Instant::now();
    std::thread::sleep(IDLE_DURATION);
    let resident_pages: f64 =
        agent.read_proc_file("statm").split(' ').nth(1).unwrap().parse().unwrap();
    IdleUsage {
        resident_mib: resident_pages / PAGES_PER_MIB,
        cpu_percent: (agent.read_cpu_ticks() - initial_ticks) / started.elapsed().as_secs_f64(),
    }
}

/// An HTTP server in a child process, which is killed on drop.
pub struct Server {
    pub process: Child,
    pub address: String,
    _directory: TempDir,
}

impl Server {
    fn start_agent() -> Self {
        Self::start_agent_with_config("data = 'data'\nmax_spool = '8GiB'")
    }

    pub fn start_agent_with_config(config_toml: &str) -> Self {
        let directory = create_temp_directory();
        std::fs::write(directory.path().join("lina.toml"), config_toml).unwrap();

        let mut command = Command::new(get_lina_path());
        command.env_clear().args(["agent", "--listen", "127.0.0.1:0", "--config", "lina.toml"]);
        if let Some(library) = std::env::var_os("LD_PRELOAD") {
            command.env("LD_PRELOAD", library);
        }
        Self::spawn(&mut command, directory)
    }

    fn start_empty_handler() -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        Self::spawn(command.args(["measure", "agent", "serve", "0"]), create_temp_directory())
    }

    /// Runs `command` in `directory`, and reads the server's URL from its first line on stderr.
    fn spawn(command: &mut Command, directory: TempDir) -> Self {
        let mut process = command.current_dir(&directory).stderr(Stdio::piped()).spawn().unwrap();
        let line =
            BufReader::new(process.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        let address = line.split_once("http://").unwrap().1.to_owned();
        Self { process, address, _directory: directory }
    }

    fn read_proc_file(&self, file_name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{file_name}", self.process.id())).unwrap()
    }

    /// Returns the sum of user and system time, in hundredths of a second.
    fn read_cpu_ticks(&self) -> f64 {
        let stat = self.read_proc_file("stat");
        stat.split(' ').skip(13).take(2).map(|field| field.parse::<f64>().unwrap()).sum()
    }

    fn format_request(&self, queue: &str, content_type: &str, body: &str) -> String {
        let host = &self.address;
        let content_length = body.len();
        format!(
            "POST /v1/queues/{queue}/messages HTTP/1.1\r\nHost: {host}\r\n\
             Content-Type: {content_type}\r\nContent-Length: {content_length}\r\n\r\n{body}"
        )
    }

    async fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(&self.address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        stream
    }

    /// Repeats one request on each connection. The client uses one thread and plain sockets, to
    /// leave most of the CPU time to the server.
    fn measure_requests(&self, connection_count: usize, content_type: &str, body: &str) -> Sample {
        let request = self.format_request("q", content_type, body);
        let run_client = async |_| {
            let mut stream = self.connect().await;
            let mut response = Vec::new();
            let mut timer = LoopTimer::with_stride(1);
            while timer.should_continue() {
                send_request(&mut stream, &request, &mut response).await;
            }
            timer
        };

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let clients = futures_util::stream::FuturesUnordered::from_iter(
            (0..connection_count).map(run_client),
        );
        merge_timers(runtime.block_on(futures_util::StreamExt::collect::<Vec<_>>(clients)))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Writes `request`, reads into `response` until its JSON body ends, and asserts status 202.
async fn send_request(stream: &mut TcpStream, request: &str, response: &mut Vec<u8>) {
    stream.write_all(request.as_bytes()).await.unwrap();
    response.clear();
    while !response.ends_with(b"}") {
        response.reserve(1024);
        assert!(stream.read_buf(response).await.unwrap() > 0);
    }
    assert!(response.starts_with(b"HTTP/1.1 202"), "{}", String::from_utf8_lossy(response));
}
