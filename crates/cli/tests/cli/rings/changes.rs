//! Adding nodes, removing nodes and reassigning queues while clients are running.

use std::collections::HashSet;

use lina_testbed::{Broker, Etcd, Kind, RabbitMq, wait_until};
use rustix::process::Signal;

use super::workload::Workload;
use super::*;

/// Starts a ring of two nodes, then adds and removes a third node under load.
fn assert_ring_grows_and_shrinks(urls: [String; 3], credentials: &str) {
    let etcd = Etcd::start();
    let config = format_config(&etcd.url()).replace(CREDENTIALS, credentials);
    let admin = CliFixture::with_config(&config);
    let _registrars = [&urls[0], &urls[1]].map(|url| register_node(&etcd, url));
    let mut workload = Workload::start(&config, "resized");
    admin.run("ring rebalance").assert_exit(0, "nothing to move");

    let mut third_registrar = register_node(&etcd, &urls[2]);
    assert_eq!(list_node_roles(&admin), ["owner", "owner", "joined"]);

    // A stopped sender cannot pause for the change, so the change waits.
    let stopped_sender = workload.senders[0].process();
    stopped_sender.send_signal(Signal::STOP);
    let expected = format!("process {} on", stopped_sender.pid());
    admin.run("ring rebalance --timeout 1s").assert_exit(1, &expected);

    // Replace that sender during a change. The new process pauses, so the change completes.
    std::thread::scope(|scope| {
        scope.spawn(|| admin.run("ring rebalance").assert_exit(0, "the rings have changed"));
        wait_until("the change has started", || {
            admin.run_jsonl("ring show --json")[0]["changing"] == true
        });
        workload.senders[0].kill();
        workload.senders[0].spawn();
    });
    assert_eq!(list_node_roles(&admin), ["owner"; 3]);
    workload.wait_for_progress();
    assert_eq!(admin.get_broker_field("resized", "nodes")[2]["exists"], true);

    admin.run(&format!("ring remove {}", urls[2])).assert_exit(0, "the rings have changed");
    wait_for_drained_node_removal(&admin);
    assert_eq!(list_node_roles(&admin), ["owner"; 2]);
    assert_eq!(third_registrar.wait_for_exit(), Some(0));
    workload.wait_for_progress();
    workload.finish();
}

#[test]
#[ignore = "needs etcd and NATS"]
fn ring_grows_and_shrinks_on_nats() {
    let servers =
        [Broker::shared(Kind::Nats), &Broker::start(Kind::Nats), &Broker::start(Kind::Nats)];
    assert_ring_grows_and_shrinks(servers.map(Broker::url), CREDENTIALS);
}

/// RabbitMQ does not report unacked deliveries, so the change also makes the consumers unsubscribe.
#[test]
#[ignore = "needs etcd and RabbitMQ"]
fn ring_grows_and_shrinks_on_rabbitmq() {
    let broker = RabbitMq::shared();
    let create_vhosts = "[begin rabbit_vhost:add(H, <<>>), \
                 rabbit_auth_backend_internal:set_permissions(<<\"guest\">>, H, <<\".*\">>, <<\".*\">>, <<\".*\">>, <<>>) \
                 end || H <- [<<\"a\">>, <<\"b\">>, <<\"c\">>]].";
    broker.run_rabbitmqctl(&["eval", create_vhosts]);
    assert_ring_grows_and_shrinks(
        ["a", "b", "c"].map(|vhost| format!("{}/{vhost}", broker.url())),
        "guest:guest",
    );
}

#[test]
#[ignore = "needs etcd and NATS"]
fn failed_node_keeps_keys_until_forced_removal_reroutes_backlog() {
    let etcd = Etcd::start();
    let servers =
        [&Broker::start(Kind::Nats), &Broker::start(Kind::Nats), Broker::shared(Kind::Nats)];
    let admin = CliFixture::with_config(&format_config(&etcd.url()));
    let _registrars = servers.map(|server| register_node(&etcd, &server.url()));
    let workload = Workload::start(&format_config(&etcd.url()), "node-outage");

    servers[0].kill();
    wait_until("the killed node is no longer announced", || {
        list_nodes(&admin)[0]["announced"] == false
    });
    assert_eq!(list_node_roles(&admin), ["owner"; 3]);
    wait_until("the spool status has an error", || {
        workload.senders[0].cli.get_spool_status()["last_error"].is_string()
    });
    admin.run(&format!("ring remove {}", servers[0].url())).assert_exit(1, "cannot verify that");
    servers[0].restart();
    workload.wait_for_progress();
    workload.finish();

    servers[0].kill();
    let keyed_messages: String = (0..300)
        .map(|number| format!("{{\"key\":\"{}\",\"body\":\"{number}\"}}\n", number % 30))
        .collect();
    admin
        .run_with_stdin("send late --jsonl --wait 6s", keyed_messages)
        .assert_exit(0, "waiting in the spool");
    assert_eq!(admin.get_spool_status()["accepted"], 300);
    admin
        .run(&format!("ring remove {} --force --timeout 1s", servers[0].url()))
        .assert_exit(0, "consumers continue reading");
    assert_eq!(list_node_roles(&admin), ["removed", "owner", "owner"]);

    admin.run_checked("flush");
    let mut received = parse_numbers(&admin.run_checked("receive late --count 300"));
    // The sort is stable, so it keeps the order within each key.
    received.sort_by_key(|number| number % 30);
    assert!(received.iter().copied().eq((0..30).flat_map(|key| (key..300).step_by(30))));

    admin
        .run(&format!("ring remove {} --force", servers[0].url()))
        .assert_exit(0, "the rings have changed");
    assert_eq!(list_node_roles(&admin), ["owner"; 2]);
}

#[test]
#[ignore = "needs etcd and NATS"]
fn queue_moves_to_new_ring_under_load() {
    let etcd = Etcd::start();
    let servers = [&Broker::start(Kind::Nats), Broker::shared(Kind::Nats)];
    let config = format_config(&etcd.url()).replace("logins.default", "logins.'*'");
    let admin = CliFixture::with_config(&config);
    let _old_registrar = register_node(&etcd, &servers[0].url());
    let workload = Workload::start(&config, "q");
    admin.run_with_stdin("send q.idle", format_numbers(0..5)).assert_success();

    admin.run("ring assign q* new").assert_exit(1, "no such ring");
    let _new_registrar = register_node(&etcd, &format!("{} --ring new", servers[1].url()));
    admin.run("ring assign q* new").assert_exit(0, "still has 5 messages in q.idle");
    workload.wait_for_progress();
    assert_eq!(CliFixture::with_broker(servers[0].url()).get_broker_field("q", "ready"), 0);

    assert_eq!(admin.run_checked("receive q.idle --count 5"), format_numbers(0..5));
    wait_for_drained_node_removal(&admin);
    servers[0].kill();
    workload.wait_for_progress();
    workload.finish();
}

#[test]
#[ignore = "needs etcd and NATS"]
fn joining_node_gets_subscriptions_that_have_no_consumer() {
    let etcd = Etcd::start();
    let servers = [&Broker::start(Kind::Nats), Broker::shared(Kind::Nats)];
    let cli = CliFixture::with_config(&format_config(&etcd.url()));
    let _first_registrar = register_node(&etcd, &servers[0].url());
    cli.run_checked("declare topic:t/offline");
    cli.run_checked("send topic:t 0 --key k");

    let _second_registrar = register_node(&etcd, &servers[1].url());
    cli.run("ring rebalance --timeout 1s").assert_exit(1, "still has 1 message in topic:t/offline");
    assert_eq!(cli.run_checked("receive topic:t/offline --peek"), "0\n");

    // If a node is slow to create its stream, the sender resends its messages to the other node.
    // So the test may need several batches, and may receive duplicates.
    let mut sent_count = 1;
    wait_until("both nodes have messages", || {
        cli.run_with_stdin("send topic:t --wait 60s", format_numbers(sent_count..sent_count + 200))
            .assert_success();
        sent_count += 200;
        let nodes = cli.get_broker_field("topic:t/offline", "nodes");
        nodes.as_array().unwrap().iter().all(|node| node["ready"].as_u64() > Some(0))
    });
    let received = cli.run_checked("receive topic:t/offline --idle 1s");
    assert_eq!(received.lines().collect::<HashSet<_>>().len() as u64, sent_count);
    cli.run("ring rebalance").assert_exit(0, "the rings have changed");
}

/// Repeats `ring rebalance` until consumers read only from owner nodes. Each change waits only a few
/// seconds for the other nodes to drain, and the next change checks them again.
fn wait_for_drained_node_removal(admin: &CliFixture) {
    wait_until("consumers read only from owner nodes", || {
        !admin
            .run("ring rebalance")
            .assert_exit(0, "nothing to move")
            .stderr
            .contains("continue reading")
    });
}
