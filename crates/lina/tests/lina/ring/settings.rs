//! Configuring rings in the config file.

use lina::admin::Role;
use lina::{Lina, Result};

use crate::support::*;

async fn open_with_config(fixture: &RingFixture, config: &str) -> Result<Lina> {
    let path = fixture.directory.path().join("lina.toml");
    std::fs::write(&path, config).unwrap();
    fixture.create_builder(&[]).config_file(path).open().await
}

#[tokio::test]
async fn config_file_defines_ring_queues_backups_and_removed_nodes() {
    let fixture = RingFixture::new(5);
    send_messages(&fixture.open_lina(&[4]).await, "other", [create_numbered_message(1)]).await;
    let config = "\u{feff}[rings.default]\r\nnodes = ['node:0']\r\nremoved = ['node:4']\r\n\r\n\
                [rings.big]\r\nnodes = [['node:1', 'node:2'], 'node:3']\r\nqueues = ['orders.*']\r\n";
    let lina = open_with_config(&fixture, config).await.unwrap();
    fixture.brokers[1].set_down(true);
    send_messages(&lina, "orders.eu", (0..200).map(create_keyed_message)).await;
    send_messages(&lina, "other", [create_numbered_message(2)]).await;

    assert_eq!(fixture.peek_numbers(2, "orders.eu").await, list_owned_numbers(&[1, 3], 1, 0..200));
    assert_eq!(fixture.peek_numbers(0, "other").await, [2]);
    assert_eq!(fixture.peek_numbers(4, "other").await, [1]);
    assert_eq!(get_ready_count(&lina, "other").await, 2);
    let rings = lina.rings().await.unwrap().rings;
    assert_eq!(rings[0].nodes[0].addresses, ["node:1", "node:2"]);
    assert_eq!(rings[1].nodes[1].role, Role::Removed);
}

#[tokio::test]
async fn invalid_ring_config_error_has_cause_and_no_password() {
    let cases = [
        ("[rings.a]\nnodes = []", "the ring a is empty"),
        ("[rings.a]\nnodes = [[]]", "needs a URL"),
        ("[rings.a]\nnodes = ['amqp://u:hunter2@h', 'amqp://H:5672']", "twice"),
        (
            "[rings.a]\nnodes = ['node:0', ['node:1', 'node:0']]",
            "two nodes have the address node:0",
        ),
        ("[rings.a]\nnodes = ['amqp://h', 'nats://u:hunter2@h']", "same broker type"),
        ("[rings.a]\nnodes = ['etcd://h']", "names rings"),
        ("[rings.a]\nnodes = ['node:0']\nqueues = ['topic:a b']", "invalid queue pattern"),
        (
            "[rings.a]\nnodes = ['node:0']\nqueues = ['q']\n[rings.b]\nnodes = ['node:1']\nqueues = ['q']",
            "two rings",
        ),
        ("[rings.'a b']\nnodes = ['node:0']", "invalid ring name"),
        ("broker = 'node:0'\n[rings.a]\nnodes = ['node:1']", "not both"),
        ("broker = ['etcd://h', 'amqp://u:hunter2@h']", "etcd URLs"),
        ("logins = 'ann:hunter2'", "line 1"),
    ];
    for (config, expected_cause) in cases {
        let error =
            open_with_config(&RingFixture::new(2), config).await.expect_err(config).to_string();
        assert!(error.contains(expected_cause) && !error.contains("hunter2"), "{config}: {error}");
    }

    let unnamed_result = Lina::builder().node("default", ["amqp://h"]).open().await;
    assert!(unnamed_result.unwrap_err().to_string().contains("broker_name"));
}
