//! The config file, targets, broker URLs and shell completions.

use crate::support::*;

#[test]
fn config_error_has_line_number_and_hint_but_no_secret() {
    for (config_line, expected_hint) in [
        ("max_spol = '1MiB'", "unknown key \"max_spol\"; did you mean \"max_spool\"?"),
        ("durability = 'Disc'", "unknown value; did you mean \"disk\"?"),
        ("send_timeout = 30", "expected a quoted duration"),
        ("max_spool = 'lots'", "expected a quoted size"),
        ("create_queues = 'hunter2'", "expected true or false"),
        ("queues.q.attempts = 0", "expected an integer from 1"),
        ("queues.q.atempts = 1", "unknown key \"atempts\"; did you mean \"attempts\"?"),
        ("queues.q.concurrency = 5000", "expected an integer from 1 to 1000"),
        ("max_spool = '1KiB'", "expected a spool size of at least"),
        ("agent = 'hunter2'", "expected a table"),
        ("broker = { var = 'hunter2' }", "expected a quoted URL, { env"),
    ] {
        let cli = CliFixture::with_config(&format!("\u{feff}# settings\r\n\r\n{config_line}\r\n"));
        let stderr =
            cli.run("status").assert_exit(1, &format!("lina.toml: line 3: {expected_hint}")).stderr;
        assert_not_contains(&stderr, "hunter2");
    }
}

#[test]
fn target_is_selected_by_name_and_its_secret_is_read_lazily() {
    let cli = CliFixture::with_config(
        "[targets.east]\nbroker = { env = 'EAST' }\n[targets.west]\nbroker = [{ file = 'url' }]",
    );
    cli.write_file("url", "file:west\r\n");
    cli.run("send q x").assert_exit(1, "set target to one of east, west");
    cli.run("send q x --target wets").assert_exit(1, "did you mean \"west\"?");
    cli.run("send q x --target east").assert_exit(1, "the variable EAST: it is not set");
    cli.run("send q x --target west --broker memory:").assert_exit(1, "not both");

    cli.run_checked("send q x --target west");
    assert_eq!(cli.run_jsonl("status --json --target west")[0]["spools"][0]["target"], "west");

    let mut bridge = cli.create_command("bridge q --target west --to east --idle 300ms");
    run_command(bridge.env("EAST", "file:east")).assert_exit(0, "moved 1 message to east");
}

#[test]
fn queue_settings_come_from_flag_or_most_specific_pattern() {
    let cli = CliFixture::with_config(
        "[queues.'*']\nattempts = 2\nbackoff = '1ms'\n[queues.'a*']\nattempts = 3\nbackoff = '1ms'",
    );
    for (queue, flag, expected_attempts) in
        [("b", "", 2), ("a1", "", 3), ("a2", " --attempts 1", 1)]
    {
        cli.run_checked(&format!("send {queue} x"));
        cli.run(&format!("work {queue} --idle 300ms{flag} -- false")).assert_success();
        assert_eq!(
            cli.run_jsonl(&format!("dead list {queue} --jsonl"))[0]["attempts"],
            expected_attempts
        );
    }
}

#[test]
fn completions_are_valid_bash_and_list_subcommands() {
    let cli = CliFixture::new();
    let script = format!("{}\ncomplete -p lina", cli.run_checked("completions bash"));
    cli.write_file("script", &script);
    assert!(script.contains("send-all"));
    run_command(cli.create_program_command("bash").arg("script")).assert_success();
}

#[test]
fn config_paths_are_relative_to_file_and_flag_overrides_environment() {
    let cli = CliFixture::with_unreachable_broker();
    std::fs::create_dir(cli.path("etc")).unwrap();
    cli.write_file("etc/lina.toml", "targets.main.broker = 'file:queue'");
    cli.run_checked("send q x --config etc/lina.toml --target main");
    assert_eq!(cli.run_checked("receive q --count 1 --broker file:etc/queue"), "x\n");
}

#[test]
fn host_list_is_accepted_as_any_broker_url() {
    let [primary, backup] =
        [(); 2].map(|()| format!("127.0.0.1:{}", lina_testbed::find_free_port()));
    for (scheme, url) in [
        ("nats", format!("nats://{primary},nats://{backup}")),
        ("amqp", format!("amqp://ann:hunter2,x@{primary},{backup}/v,w?heartbeat=5")),
    ] {
        let target = format!("{scheme}://{primary}");
        let cli_with_config = CliFixture::with_config(&format!("broker = '{url}'"));
        for (cli, flag) in [
            (CliFixture::with_broker(url.clone()), String::new()),
            (CliFixture::new(), format!(" --broker {url}")),
            (cli_with_config, String::new()),
        ] {
            cli.run(&format!("declare q{flag}")).assert_exit(1, "127.0.0.1");
        }

        let expected = format!("moved 0 messages to {target}");
        CliFixture::new()
            .run(&format!("bridge q --to {url} --idle 100ms"))
            .assert_exit(0, &expected);

        let ring_config = format!("broker_name = 'r'\nrings.default.nodes = ['{url}']");
        CliFixture::with_config(&ring_config).run("declare q").assert_exit(1, "127.0.0.1");
    }
}

#[test]
fn foreign_broker_url_error_suggests_supported_syntax() {
    for (url, expected) in [
        ("failover:(tcp://ADDRESS,tcp://ADDRESS)?password=hunter2", "activemq://HOST1:61613,HOST2"),
        ("(tcp://ADDRESS,tcp://ADDRESS)?password=hunter2", "artemis://HOST1:5672,HOST2"),
        ("tcp://ann:hunter2@ADDRESS", "activemq://HOST:61613"),
        ("ssl://ADDRESS", "activemqs://HOST:61612"),
        ("stomp+ssl://ADDRESS", "activemqs://HOST:61612"),
        ("stomp://ann:hunter2@ADDRESS", "activemq://HOST:61613"),
        ("rabbitmq://ann:hunter2@ADDRESS", "amqp://USER:PASSWORD@HOST:5672/VHOST"),
        ("pyamqp://ann:hunter2@ADDRESS//", "amqp://USER:PASSWORD@HOST:5672/VHOST"),
        ("SASL_SSL://ADDRESS", "kafkas://HOST:9093"),
        ("AMQP://ann:hunter2@ADDRESS", "amqp://"),
        ("jdbc:postgresql://ADDRESS/db?password=hunter2", "--database"),
    ] {
        let url = url.replace("ADDRESS", &format!("127.0.0.1:{}", lina_testbed::find_free_port()));
        let stderr = CliFixture::with_broker(url).run("status").assert_exit(1, expected).stderr;
        assert_not_contains(&stderr, "hunter2");
    }
}
