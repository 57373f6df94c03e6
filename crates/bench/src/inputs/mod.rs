//! The suite `inputs`: each interface on inputs that Lina is not tuned for, without peers or goals.

mod cases;
mod command;
mod http;
mod inbox;
mod job;
mod library;

use std::process::Command;
use std::time::Duration;

use lina_testbed::{Broker, Kind, Proxy, RabbitMq};

use crate::report::matches_filters;
use crate::support::create_temp_directory;
use cases::{Backend, Scenario, list_inputs};
use job::Job;

/// The round-trip time that the proxy adds for a remote broker.
const NETWORK_LATENCY: Duration = Duration::from_millis(20);

/// A broker behind a proxy that adds `NETWORK_LATENCY`. Both stop on drop.
struct RemoteBroker {
    /// The URL with the proxy's port.
    url: String,
    _proxy: Proxy,
    _server: Box<dyn std::any::Any>,
}

impl RemoteBroker {
    fn start_rabbitmq() -> Self {
        let server = RabbitMq::start();
        Self::start_proxy(server.url(), server.port(), Box::new(server))
    }

    fn start(kind: Kind) -> Self {
        let server = Broker::start(kind);
        Self::start_proxy(server.url(), server.port(), Box::new(server))
    }

    fn start_proxy(server_url: String, server_port: u16, server: Box<dyn std::any::Any>) -> Self {
        let proxy = Proxy::start(server_port);
        proxy.set_latency(NETWORK_LATENCY);
        let url = server_url.replace(&format!(":{server_port}"), &format!(":{}", proxy.port()));
        Self { url, _proxy: proxy, _server: server }
    }
}

/// Measures each interface of each input in a child process. Returns true if all of them succeed.
pub fn run_suite(filters: &[&str]) -> bool {
    let mut have_all_succeeded = true;
    for (index, input) in list_inputs().into_iter().enumerate() {
        if !matches_filters(input.name, filters) {
            continue;
        }
        println!("{}", input.name);

        let remote_broker = match input.backend {
            Backend::Embedded | Backend::SlowDisk => None,
            Backend::RemoteRabbitMq => Some(RemoteBroker::start_rabbitmq()),
            Backend::Remote(kind) => Some(RemoteBroker::start(kind)),
        };
        let database = match input.scenario {
            Scenario::Inbox { row_count } => Some(inbox::create_database(row_count)),
            _ => None,
        };

        for interface in input.interfaces {
            Command::new("sync").status().unwrap();
            let mut child = Command::new(std::env::current_exe().unwrap());
            child.args(["measure", "inputs", interface, &index.to_string()]);
            if let Some(broker) = &remote_broker {
                child.env("BENCH_BROKER", &broker.url);
            }
            if let Some(database) = &database {
                child.env("BENCH_DATABASE", database.url());
            }
            if let Backend::SlowDisk = input.backend {
                let library_path = std::env::var_os("LINA_SLOW_SYNC")
                    .expect("LINA_SLOW_SYNC is not set: use scripts/bench");
                child.env("LD_PRELOAD", library_path);
            }
            have_all_succeeded &= child.status().unwrap().success();
        }
    }
    have_all_succeeded
}

/// Prints one line with the result of each step and the peak memory usage.
pub fn measure_interface(interface: &str, input_index: usize) {
    let input = list_inputs()[input_index];
    let directory = create_temp_directory();
    let job = Job::new(input, directory.path());

    print!("  {interface:<9}");
    match (input.scenario, interface) {
        (Scenario::Inbox { .. }, _) => inbox::measure_inbox(&job, interface),
        (_, "async") => library::measure_async(&job),
        (_, "blocking") => library::measure_blocking(&job),
        (_, "command") => command::measure_command(&job),
        (_, "http") => http::measure_http(&job),
        _ => panic!("unknown interface {interface}: expected async, blocking, command or http"),
    }
    println!("  {} MiB", job.peak_memory_mib());
}
