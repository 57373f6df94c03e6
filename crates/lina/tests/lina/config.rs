//! Reading and validating the config file.

use lina::config::ConfigFile;
use lina::{ErrorKind, Lina, Result};

/// Opens a `Lina` from a config file with the content `config`.
/// `broker_override` is set on the builder, as the `--broker` flag would be.
async fn open_with_config(config: &str, broker_override: Option<&str>) -> Result<Lina> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("lina.toml");
    std::fs::write(&path, config).unwrap();

    let mut builder = Lina::builder();
    if let Some(url) = broker_override {
        builder = builder.broker(url);
    }
    builder.config_file(path).open().await
}

const NAMED_BROKER_CONFIG: &str = "\
broker = ['amqp://a', 'amqp://b']
broker_name = 'prod'

data = 'data'
durability = 'process'
max_spool = '32MiB'
when_full = 'drop-oldest'
send_timeout = '500ms'
";

#[tokio::test]
async fn config_file_accepts_bom_and_crlf() {
    let windows_config = format!("\u{feff}{}", NAMED_BROKER_CONFIG.replace('\n', "\r\n"));
    for config in [NAMED_BROKER_CONFIG, &windows_config] {
        assert_eq!(open_with_config(config, None).await.unwrap().target(), "prod");
    }
}

#[tokio::test]
async fn broker_name_does_not_apply_to_embedded_or_in_memory_queue() {
    let config = "broker_name = 'prod'";
    let error = open_with_config(config, None).await.unwrap_err();
    assert!(error.to_string().contains("no broker is given"), "{error}");
    assert_eq!(open_with_config(config, Some("memory:")).await.unwrap().target(), "memory:");
    assert_eq!(open_with_config(config, Some("amqp://a")).await.unwrap().target(), "prod");
}

#[tokio::test]
async fn broker_name_is_ignored_when_configured_broker_is_overridden() {
    let broker_override = Some("amqp://ann:secret@staging");
    let lina = open_with_config(NAMED_BROKER_CONFIG, broker_override).await.unwrap();
    assert_eq!(lina.target(), "amqp://staging:5672");
}

#[tokio::test]
async fn config_error_has_line_number_and_no_password() {
    for config in [
        "\nbroker = 'amqp://ann:secret@mq",
        "\nbrokers = 'amqp://ann:secret@mq'",
        "\ndurability = 'amqp://ann:secret@mq'",
        "\nbroker_timeout = '0s'",
    ] {
        let error = open_with_config(config, None).await.unwrap_err().to_string();
        assert!(error.contains("line 2") && !error.contains("secret"), "{error}");
    }
}

#[tokio::test]
async fn invalid_settings_are_rejected_at_startup() {
    for (config, expected_kind) in [
        ("max_spool = '1KiB'", ErrorKind::Invalid),
        ("broker = 'localhost'", ErrorKind::Invalid),
        ("broker = ['memory:', 'amqp://a']", ErrorKind::Invalid),
        ("broker_timeout = '0s'", ErrorKind::Invalid),
        ("broker = 'gopher://a'", ErrorKind::Unsupported),
    ] {
        let error = open_with_config(config, None).await.unwrap_err();
        assert_eq!(error.kind(), expected_kind, "{config}");
    }

    let lina = open_with_config("broker = 'memory:'", None).await.unwrap();
    for consumer in [
        lina.consumer("q").concurrency(1001),
        lina.consumer("q").attempts(0),
        lina.consumer("a\nb"),
    ] {
        assert_eq!(consumer.run(async |_| Ok(())).await.unwrap_err().kind(), ErrorKind::Invalid);
    }
}

#[tokio::test]
async fn ring_node_paths_are_relative_to_config_file() {
    let config = "broker_name = 'r'\nrings.default.nodes = ['file:a', 'file:b']";
    let lina = open_with_config(config, None).await.unwrap();
    let address = lina.rings().await.unwrap().rings[0].nodes[0].addresses[0].clone();
    let expected_prefix = format!("file:{}", std::env::temp_dir().display());
    assert!(address.starts_with(&expected_prefix), "{address}");
}

/// Unknown keys and values are rejected, so renaming any of them makes this file invalid.
const CONFIG_WITH_EVERY_KEY: &str = "
    data = 'data'
    target = 'main'
    broker = [{ env = 'URL' }, { file = 'url' }]
    rings.default = { nodes = ['file:a'], removed = ['file:b'], queues = ['q'] }
    logins.default = 'ann:secret'
    broker_name = 'prod'
    broker_timeout = '1s'
    blob_store = 'blobs'
    blob_threshold = '1MiB'
    create_queues = true
    assume_subscriptions = true
    durability = 'disk'
    max_spool = '1MiB'
    when_full = 'wait'
    send_timeout = '1s'

    [targets.main]
    broker = 'file:a'
    rings.default.nodes = ['file:a']
    logins.default = 'ann:secret'

    [queues.'logs.*']
    durability = 'broker'

    [queues.q]
    durability = 'process'
    max_spool = '1MiB'
    when_full = 'drop-oldest'
    send_timeout = '1s'
    concurrency = 1
    prefetch = 1
    timeout = '1s'
    attempts = 1
    backoff = '1s'
    ordered = true
    block_key_on_failure = true

    [agent]
    listen = 'unix:agent.sock'
    token = 'secret'
    tls_certificate = 'server.pem'
    tls_key = 'server.key'
    max_connections = 1
    client_timeout = '1s'
    grace = '1s'
";

#[test]
fn config_file_accepts_every_released_key() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("lina.toml");
    std::fs::write(&path, CONFIG_WITH_EVERY_KEY).unwrap();
    assert!(ConfigFile::read(&path).unwrap().target_names().eq(["main"]));

    for (key, _) in CONFIG_WITH_EVERY_KEY.lines().filter_map(|line| line.split_once(" = ")) {
        let renamed_key = format!("    x{} = ", key.trim());
        std::fs::write(&path, CONFIG_WITH_EVERY_KEY.replace(&format!("{key} = "), &renamed_key))
            .unwrap();
        assert!(ConfigFile::read(&path).is_err(), "{renamed_key} is accepted");
    }
}
