//! Failover from a primary to its backup, and from a cluster leader to a replica.

use lina_testbed::{Broker, Kind, Proxy, RabbitMq, wait_until};

use super::workload::Workload;
use crate::support::CliFixture;

fn assert_workload_survives_failover_and_failback(kind: Kind) {
    let [primary, backup] = Broker::start_failover_pair(kind);
    let workload = Workload::start(&format!("broker = {:?}", [primary.url(), backup.url()]), "q");

    primary.kill();
    workload.wait_for_progress();

    primary.restart();
    let backup_cli = CliFixture::with_broker(backup.url());
    wait_until("the backup is inactive", || backup_cli.get_broker_field("q", "error").is_string());
    workload.wait_for_progress();
    workload.finish();
}

#[test]
#[ignore = "needs Artemis"]
fn workload_survives_failover_and_failback_on_artemis() {
    assert_workload_survives_failover_and_failback(Kind::Artemis);
}

#[test]
#[ignore = "needs HornetQ"]
fn workload_survives_failover_and_failback_on_hornetq() {
    assert_workload_survives_failover_and_failback(Kind::HornetQ);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn workload_survives_leader_kill_in_rabbitmq_cluster() {
    let nodes = RabbitMq::start_cluster();
    let workload =
        Workload::start(&format!("broker = {:?}", nodes.each_ref().map(RabbitMq::url)), "q");

    let queue_table = nodes[0].run_rabbitmqctl(&["list_queues", "name", "leader", "members"]);
    let queue_row = queue_table.lines().find(|line| line.starts_with("q\t")).unwrap();
    let columns: Vec<_> = queue_row.split('\t').collect();
    let [_, leader, members] = columns[..] else { panic!("expected 3 columns: {queue_table}") };
    assert!(nodes.iter().all(|node| members.contains(&node.node_name())), "{members}");

    nodes.iter().find(|node| node.node_name() == leader).unwrap().kill();
    workload.wait_for_progress();
    workload.finish();
}

#[test]
#[ignore = "needs NATS"]
fn workload_survives_leader_kill_in_nats_cluster() {
    let servers = Broker::start_nats_cluster();
    let workload =
        Workload::start(&format!("broker = {:?}", servers.each_ref().map(Broker::url)), "q");

    let cluster_info = servers[0].run_nats_py(
        "cluster = (await js.stream_info('q')).cluster\n\
         print(len(cluster.replicas), cluster.leader)",
    );
    let is_leader = |server: &&Broker| cluster_info.trim() == format!("2 n{}", server.port());
    servers.iter().find(is_leader).expect(&cluster_info).kill();
    workload.wait_for_progress();
    workload.finish();
}

#[test]
#[ignore = "needs RabbitMQ"]
fn unresponsive_primary_fails_over_to_backup() {
    let broker = RabbitMq::shared();
    let primary = Proxy::start(broker.port());
    let urls =
        [primary.port(), broker.port()].map(|port| format!("amqp://127.0.0.1:{port}?heartbeat=2"));
    let workload = Workload::start(&format!("broker = {urls:?}\nbroker_timeout = '3s'"), "q");

    // The primary still accepts connections, but never responds.
    primary.blackhole_connections();
    primary.set_stalled(true);
    workload.wait_for_progress();
    workload.finish();
}
