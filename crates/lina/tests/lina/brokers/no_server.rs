//! Adapter behaviour that needs no real broker: protocol errors, capabilities and URLs.

use std::io::{Read, Write};

use lina::transport::{Capabilities, FlowControl};

use super::*;

/// Starts a server that writes `response` to each connection and keeps the connection open.
/// Returns its port.
fn start_mock_server(response: Vec<u8>) -> u16 {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            // The client may disconnect at any time.
            let _ = client.write_all(&response);
            let _ = client.read_to_end(&mut Vec::new());
        }
    });
    port
}

#[tokio::test]
async fn protocol_error_names_malformed_or_oversized_frame() {
    let after_stomp_handshake =
        |frame| format!("CONNECTED\nversion:1.2\nserver:ActiveMQ/5\n\n\0{frame}").into_bytes();
    for (scheme, response, cause) in [
        ("activemq", b"HTTP/1.1 400 Bad Request\r\n".into(), "does not use STOMP"),
        ("activemq", after_stomp_handshake("MESSAGE\ncontent-length:2000000000\n\n"), "oversized"),
        ("activemq", after_stomp_handshake("MASSAGE\n\n\0"), "malformed"),
        ("hornetq", after_stomp_handshake(""), "not HornetQ"),
        ("artemis", b"AMQP\0\0\x09\x01".into(), "does not use AMQP 1.0"),
        ("artemis", b"AMQP\x03\x01\0\0\xff\xff\xff\xff\x02\0\0\0".into(), "malformed"),
        ("nats", b"SSH-2.0\r\n".into(), "does not use NATS"),
    ] {
        let port = start_mock_server(response);
        let (_directory, lina) = open_lina(&format!("{scheme}://127.0.0.1:{port}")).await;
        let error = with_timeout(lina.inspect("q")).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

/// Returns the cells after `title` in a table row of `docs/guarantees.md`.
fn find_guarantees_row(title: &str) -> Vec<&'static str> {
    let page = include_str!("../../../../../docs/guarantees.md");
    let line = page.lines().find(|line| line.starts_with(&format!("| {title} |")));
    let line = line.unwrap_or_else(|| panic!("docs/guarantees.md has no row {title:?}"));
    line.split('|').skip(2).map(str::trim).filter(|cell| !cell.is_empty()).collect()
}

/// Returns the title of each row in the guarantees table, and whether the row should be "yes".
fn list_expected_guarantees(capabilities: Capabilities) -> [(&'static str, bool); 11] {
    [
        ("Topics", capabilities.topics),
        ("A replay reaches only its subscription", capabilities.publishes_to_subscription),
        ("Gapless publishing", capabilities.gapless),
        ("Key affinity", capabilities.key_affinity),
        ("`ordered`", capabilities.exclusive),
        ("`send_all`", capabilities.replies),
        ("`lina dead`", capabilities.browse),
        ("`--peek`", capabilities.peek),
        ("Priority order", capabilities.priority),
        ("LIFO order", capabilities.lifo),
        ("Prefetch limits the message count", capabilities.flow_control != FlowControl::Bytes),
    ]
}

#[test]
fn guarantees_table_matches_declared_capabilities() {
    let schemes = find_guarantees_row("Scheme");
    assert_eq!(schemes.len(), 7);
    for (column, scheme) in schemes.iter().map(|scheme| scheme.trim_matches('`')).enumerate() {
        if scheme == "kafka" && !cfg!(feature = "kafka") {
            continue;
        }
        let transport = lina::transport::from_url(&format!("{scheme}://host")).unwrap().transport;
        for (title, is_supported) in list_expected_guarantees(transport.capabilities()) {
            let expected = if is_supported { "yes" } else { "no" };
            let cell = find_guarantees_row(title)[column];
            assert!(cell.starts_with(expected), "{title} on {scheme}: expected {expected}: {cell}");
        }
    }
}

#[tokio::test]
async fn spool_moves_to_custom_scheme_and_to_host_list() {
    let nodes = RingFixture::new(2);
    nodes.brokers[0].set_down(true);
    let lina = nodes.open_lina(&[0]).await;
    lina.producer("q").await.unwrap().send(create_numbered_message(7)).await.unwrap();
    lina.shutdown(Duration::ZERO).await;

    let mut spool = lina.spools().unwrap().remove(0);
    for (url, expected) in
        [("node:1", "node:1"), ("nats://a,b", "nats://a:4222"), ("etcd://a,b/p", "etcd://a:2379/p")]
    {
        spool = spool.move_to(url).unwrap();
        assert_eq!((spool.target(), spool.status().unwrap().waiting), (expected, 1));
    }
}

#[tokio::test]
async fn host_list_reaches_backup_on_every_broker() {
    for scheme in ["amqp", "artemis", "activemq", "hornetq", "nats"] {
        let backup = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let primary = format!("127.0.0.1:{}", lina_testbed::find_free_port());
        let url = format!("{scheme}://ann:a,b@{primary},{}", backup.local_addr().unwrap());
        let (_directory, lina) = open_lina(&url).await;
        assert_eq!(lina.target(), format!("{scheme}://{primary}"));
        lina.producer("q").await.unwrap().send(create_numbered_message(0)).await.unwrap();
        with_timeout(backup.accept()).await.unwrap();
    }
}

#[tokio::test]
async fn url_error_contains_no_part_of_password() {
    let directory = tempfile::tempdir().unwrap();
    // The user name and the password's prefix can be misparsed as a host and an unused port.
    let port = lina_testbed::find_free_port().to_string();
    let host = format!("127.0.0.1:{port}");
    let with_host = [format!("@{host}/"), format!("@{host},secret://")];
    let separators =
        ["/", "?", "#", "/?a=", ",/", ",x://", ",nats://", &with_host[0], &with_host[1]];
    let schemes = ["amqp://", "amqp:", "nats://", "etcd://", "rabbitmq://", "s3://", "s3:", "S3:/"];

    for separator in separators {
        for scheme in schemes {
            let url = format!("{scheme}{host}{separator}secret@{host}");
            let builder = Lina::builder().data(&directory);
            let is_blob_store = scheme.to_lowercase().starts_with("s3");
            let builder =
                if is_blob_store { builder.blob_store(&url) } else { builder.broker(&url) };
            let error = builder.open().await.expect_err(&url).to_string();
            assert!(!error.contains(&port) && !error.contains("secret"), "{url}: {error}");
        }
    }
}
