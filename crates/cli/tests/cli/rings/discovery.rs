//! Discovery when etcd is down, contains invalid entries, or requires authentication and TLS.

use lina_testbed::{Broker, Etcd, Kind};

use super::workload::Workload;
use super::*;

#[test]
#[ignore = "needs etcd and NATS"]
fn running_and_restarted_clients_continue_while_etcd_is_down() {
    let etcd = Etcd::start();
    let config = format_config(&etcd.url());
    let servers = [&Broker::start(Kind::Nats), Broker::shared(Kind::Nats)];
    let _registrars = servers.map(|server| register_node(&etcd, &server.url()));
    let mut workload = Workload::start(&config, "etcd-outage");
    assert_not_contains(&etcd.run_etcdctl(&["get", "--prefix", ""]), "hunter");

    etcd.kill();
    workload.senders[0].kill();
    workload.senders[0].spawn();
    workload.wait_for_progress();
    let output = workload.senders[0].cli.run("ring show").assert_exit(1, "etcd://");
    assert_contains(&output.into_stdout_text(), "owner");

    // Send from a client with no cached layout, and to a queue that is not registered in etcd.
    let new_client = CliFixture::with_config(&config);
    new_client.run("send first one --key k --wait 100ms").assert_exit(0, "waiting in the spool");

    workload.senders[0].cli.run_checked("send late.queue one --key k");

    etcd.restart();
    wait_until("the queue is registered in etcd", || {
        etcd.run_etcdctl(&["get", "/lina/state/queues/late.queue"]).contains("keyed")
    });
    assert_eq!(new_client.run_checked("receive late.queue --count 1"), "one\n");
    new_client.run_checked("flush");
    assert_eq!(new_client.run_checked("receive first --count 1"), "one\n");

    new_client
        .run(&format!("ring remove {}", servers[0].url()))
        .assert_exit(0, "the rings have changed");
    workload.wait_for_progress();
    workload.finish();
}

#[test]
#[ignore = "needs etcd and NATS"]
fn invalid_etcd_entries_are_reported_and_last_valid_layout_is_kept() {
    let etcd = Etcd::start();
    let config = format_config(&etcd.url());
    let servers = [&Broker::start(Kind::Nats), Broker::shared(Kind::Nats)];
    let _registrars = servers.map(|server| register_node(&etcd, &server.url()));
    let workload = Workload::start(&config, "invalid-layout");
    let cli = &workload.senders[0].cli;

    let layout_key = "/lina/state/layout";
    let valid_layout = etcd.run_etcdctl(&["get", layout_key, "--print-value-only"]);
    let [first_port, second_port] = servers.map(|server| server.port().to_string());
    let cases = [
        ("{\"format\":1,\"rings\":\"ann:hunter2\"}".into(), "malformed at line 1"),
        (
            "{\"format\":1,\"rings\":{\"default\":{\"nodes\":[]}}}".into(),
            "the ring default is empty",
        ),
        (valid_layout.replace(&second_port, &first_port), "twice"),
        (valid_layout.replace("\"format\":1", "\"format\":2"), "a later release"),
    ];
    for (entry, expected_error) in cases {
        etcd.run_etcdctl(&["put", layout_key, &entry]);
        let output = cli.run("ring show").assert_exit(1, expected_error);
        assert_not_contains(&output.stderr, "hunter2");
        assert_contains(&output.into_stdout_text(), &second_port);
    }
    workload.wait_for_progress();

    etcd.run_etcdctl(&["del", layout_key]);
    wait_until("the registrars have restored the layout", || {
        etcd.run_etcdctl(&["get", layout_key, "--print-value-only"]) == valid_layout
    });

    etcd.run_etcdctl(&["put", "/lina/state/unknown", "value"]);
    cli.run("ring show").assert_exit(1, "unknown etcd key");
    cli.run(&format!("register {} --ring other", servers[0].url())).assert_exit(1, "twice");
    workload.finish();
}

#[test]
#[ignore = "needs etcd and NATS"]
fn send_all_works_on_ring_when_etcd_requires_authentication_and_tls() {
    let etcd = Etcd::start();
    let servers = [&Broker::start(Kind::Nats), Broker::shared(Kind::Nats)];
    for arguments in ["user add root:secret", "user grant-role root root", "auth enable"] {
        etcd.run_etcdctl(&arguments.split(' ').collect::<Vec<_>>());
    }
    let create_fixture = |etcd_credentials: &str, options: &str| {
        CliFixture::with_config(&format!(
            "broker = 'etcds://{etcd_credentials}localhost:{}/lina{options}'\nlogins.default = '{CREDENTIALS}'",
            etcd.tls_port()
        ))
    };
    let ca_option = format!("?cacertfile={}", etcd.directory().join("ca.pem").display());

    create_fixture("root:secret@", "").run("ring show").assert_exit(1, "TLS failed");
    create_fixture("", &ca_option).run("ring show").assert_exit(1, "user name is empty");
    let output = create_fixture("root:wr0ng@", &ca_option).run("send q one");
    assert_not_contains(&output.assert_exit(3, "authentication failed").stderr, "wr0ng");

    let wrong_protocol_cli = CliFixture::with_broker(servers[0].url().replace("nats:", "etcd:"));
    let stderr = wrong_protocol_cli.run("ring show").assert_exit_code(1).stderr;
    assert!(
        stderr.contains("does not use etcd") || stderr.contains("before any response from etcd"),
        "{stderr}"
    );

    let cli = create_fixture("root:secret@", &ca_option);
    let _registrars = servers.map(|server| cli.spawn(&format!("register {}", server.url())));
    wait_until("both nodes are announced", || list_nodes(&cli).len() == 2);
    let _worker = cli.spawn("work echo -- cat");
    let replies = cli.run_jsonl("send-all echo a b c d e f --timeout 60s");
    let bodies: Vec<_> = replies.iter().map(|reply| &reply["body"]).collect();
    assert_eq!(bodies, ["a", "b", "c", "d", "e", "f"]);
}
