//! The agent with third-party clients and tools.

use super::*;

fn get_repository_path(relative_path: &str) -> String {
    format!("{}/../../{relative_path}", env!("CARGO_MANIFEST_DIR"))
}

/// Runs `command`, asserts that it succeeds, and returns its stdout. A failure also prints stdout,
/// because some of these tools report their errors there.
#[track_caller]
fn run_tool(command: &mut Command) -> String {
    let output = run_command(command);
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert_eq!(output.exit_code, Some(0), "{}{stdout}", output.stderr);
    output.into_stdout_text()
}

#[test]
#[ignore = "needs curl, jq, Python and Java"]
fn http_examples_send_receive_and_acknowledge() {
    let jackson_class_path = std::env::var("LINA_JACKSON").unwrap();
    for (program, options, file) in [
        ("sh", &[][..], "orders.sh"),
        ("python3", &[], "orders.py"),
        ("java", &["-cp", &jackson_class_path], "Orders.java"),
    ] {
        let cli = CliFixture::new();
        let agent = Agent::start(&cli);
        let mut example = cli.create_program_command(program);
        example.args(options).arg(get_repository_path(&format!("examples/http/{file}")));
        let stdout = run_tool(example.env("LINA_URL", format!("http://{}", agent.address)));
        assert_eq!(stdout.replace(' ', ""), "{\"title\":\"Emma\"}\n");
        agent.get("/metrics").assert_response(200, "lina_handled_total{queue=\"orders\"} 1");
    }
}

#[test]
#[ignore = "needs curl and openssl"]
fn agent_serves_tls() {
    let cli = CliFixture::new();
    lina_testbed::write_certificates(cli.directory.path());
    cli.run("agent --tls-certificate server.pem --tls-key client.key").assert_exit(1, "unusable");

    let agent = Agent::start_with_arguments(
        &cli,
        "agent --listen 127.0.0.1:0 --tls-certificate server.pem --tls-key server.key",
    );
    let url = format!("https://{}/healthz", agent.address.replace("127.0.0.1", "localhost"));
    assert_eq!(
        run_tool(cli.create_program_command("curl").args(["-sS", "--cacert", "ca.pem", &url])),
        "ok\n"
    );
}

#[test]
#[ignore = "needs promtool"]
fn alert_rules_are_valid_and_use_existing_metrics() {
    let cli = CliFixture::new();
    let rules_path = get_repository_path("deploy/alerts.yml");
    let mut promtool = cli.create_program_command(&std::env::var("LINA_PROMTOOL").unwrap());
    run_tool(promtool.args(["check", "rules", &rules_path]));

    let metrics_path = get_repository_path("crates/lina/src/telemetry/metrics.rs");
    let metrics_source = std::fs::read_to_string(metrics_path).unwrap();
    let rules = std::fs::read_to_string(rules_path).unwrap();
    let identifiers =
        rules.split(|character: char| !character.is_alphanumeric() && character != '_');
    for metric_name in identifiers.filter(|identifier| identifier.starts_with("lina_")) {
        let is_defined = metrics_source.contains(&format!("\"{metric_name}\""));
        assert!(is_defined, "alerts.yml uses the undefined metric {metric_name}");
    }
}

#[test]
#[ignore = "needs schemathesis"]
fn generated_requests_get_documented_responses_and_no_server_error() {
    let cli = CliFixture::new();
    let agent = Agent::start(&cli);

    // With the default `wait`, each valid receive request would block for 20 s.
    let config =
        "[[operations]]\ninclude-path-regex = 'receive$'\nparameters = { 'query.wait' = '10ms' }";
    cli.write_file("schemathesis.toml", config);
    let hook =
        "import schemathesis\nschemathesis.serializer.alias('application/x-ndjson', 'text/plain')";
    cli.write_file("hooks.py", hook);

    let options = "-m schemathesis.cli run --seed 1 --max-examples 40 --request-timeout 60 --phases examples,coverage,fuzzing \
        --checks not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,negative_data_rejection";
    let stdout = run_tool(
        cli.create_program_command("python3")
            .env("SCHEMATHESIS_HOOKS", "hooks")
            .args(options.split_whitespace())
            .arg(format!("http://{}/openapi.json", agent.address)),
    );
    assert_contains(&stdout, "Tested: 13");
}
