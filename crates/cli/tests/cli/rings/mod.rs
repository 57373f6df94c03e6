//! Failover, rings and etcd discovery on real servers, under load.
//!
//! The nodes of a ring must be separate servers. One node can be the shared server, provided that no
//! other test uses the same queue names there.

mod changes;
mod discovery;
mod failover;
mod switch;
mod workload;

use lina_testbed::{Etcd, wait_until};
use serde_json::Value;

use crate::support::*;

/// The credentials for the testbed's brokers, except RabbitMQ.
const CREDENTIALS: &str = "admin:hunter:2";

/// Returns a config file that reads its rings from `etcd_url`.
fn format_config(etcd_url: &str) -> String {
    format!("broker = '{etcd_url}'\nlogins.default = '{CREDENTIALS}'")
}

/// Returns the nodes of all rings, or no nodes if `ring show` prints no JSON.
fn list_nodes(cli: &CliFixture) -> Vec<Value> {
    let output = cli.run("ring show --json");
    let layout: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    let Some(rings) = layout["rings"].as_array() else { return Vec::new() };
    rings.iter().flat_map(|ring| ring["nodes"].as_array().unwrap().clone()).collect()
}

fn list_node_roles(cli: &CliFixture) -> Vec<String> {
    list_nodes(cli).iter().map(|node| node["role"].as_str().unwrap().into()).collect()
}

/// Starts `lina register` with `arguments`, and waits until its node is announced in `etcd`.
fn register_node(etcd: &Etcd, arguments: &str) -> ChildProcess {
    let cli = CliFixture::with_broker(etcd.url());
    let count_announced_nodes =
        || list_nodes(&cli).iter().filter(|node| node["announced"] == true).count();

    let previous_count = count_announced_nodes();
    let registrar = cli.spawn(&format!("register {arguments}"));
    wait_until("the node is announced", || count_announced_nodes() > previous_count);
    registrar
}
