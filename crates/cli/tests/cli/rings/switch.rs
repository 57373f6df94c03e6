//! The switch, which is the last step of a ring change, and the cleanup after it.

use std::time::Duration;

use lina::{Lina, Message};
use lina_testbed::{Broker, Kind, Proxy};

use super::*;

#[test]
#[ignore = "needs etcd and NATS"]
fn ring_change_succeeds_when_switch_request_or_response_is_lost() {
    let etcd = Etcd::start();
    let _registrar = register_node(&etcd, &Broker::shared(Kind::Nats).url());
    let proxy = Proxy::start(etcd.port());
    let cli =
        CliFixture::with_config(&format_config(&format!("etcd://127.0.0.1:{}/lina", proxy.port())));

    // Only the switch deletes a key. The proxy alternates between dropping the response to that
    // request and dropping the request itself.
    proxy.set_disconnect_trigger("request_delete_range", 1);
    proxy.set_close_delay(Duration::from_secs(5));
    for pattern in ["first.*", "second.*"] {
        let previous_disconnect_count = proxy.triggered_disconnect_count();
        cli.run(&format!("ring assign {pattern} default")).assert_exit(0, "the rings have changed");
        // The count can increase by more than 1: if Lina reads etcd before the commit, it retries.
        assert!(proxy.triggered_disconnect_count() > previous_disconnect_count);
        assert!(etcd.run_etcdctl(&["get", "/lina/state/layout"]).contains(pattern));
    }
}

#[test]
#[ignore = "needs etcd and NATS"]
fn worker_closes_connections_to_removed_node() {
    let etcd = Etcd::start();
    let removed_server = Broker::start(Kind::Nats);
    let remaining_server = Broker::shared(Kind::Nats);
    let proxy = Proxy::start(removed_server.port());
    let removed_url = removed_server.url_with_port(proxy.port());
    let registrars =
        [register_node(&etcd, &removed_url), register_node(&etcd, &remaining_server.url())];
    let admin = CliFixture::with_config(&format_config(&etcd.url()));

    let runtime = tokio::runtime::Runtime::new().unwrap();
    let builder = Lina::builder().data(admin.path("worker")).config_file(admin.path("lina.toml"));
    let lina = runtime.block_on(builder.open()).unwrap();
    runtime.spawn(lina.consumer("jobs").run_replying(async |request: Message| Ok(request)));
    let caller = CliFixture::with_broker(removed_url.clone());
    assert_eq!(caller.run_jsonl("send-all jobs a --timeout 60s")[0]["body"], "a");

    drop(registrars);
    admin.run(&format!("ring remove {removed_url}")).assert_exit(0, "the rings have changed");
    wait_until("no connection to the removed node remains", || proxy.connection_count() == 0);
    runtime.block_on(lina.shutdown(Duration::from_secs(10)));
}
