//! Compatibility with the data directories and JSON output of earlier releases.
//!
//! `golden/format-N` is a data directory that a release with format N wrote. Never regenerate it.
//!
//! `golden/json-keys-1.json` maps each command line or agent path to the JSON keys of the first
//! release. A null in that file matches any value.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;

use lina_testbed::wait_until;
use serde_json::Value;

use crate::support::*;

#[test]
fn format_1_data_directory_is_fully_readable() {
    let cli = CliFixture::new();
    let golden_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden/format-1");
    let mut copy_command = cli.create_program_command("cp");
    run_command(copy_command.arg("-R").arg(golden_directory.join("data")).arg("."))
        .assert_success();
    let read_golden_file = |name| std::fs::read_to_string(golden_directory.join(name)).unwrap();

    let status = cli.get_spool_status();
    let counts = ["accepted", "waiting", "forwarded", "parked"].map(|key| &status[key]);
    assert_eq!(counts, [7, 3, 3, 1]);
    assert_eq!(cli.run_checked("dead list orders --jsonl"), read_golden_file("dead.jsonl"));
    cli.run_checked("flush");
    assert_eq!(
        cli.run_checked("receive orders --jsonl --idle 100ms"),
        read_golden_file("messages.jsonl")
    );
}

/// Returns the path of the first part of `expected` that is missing from `actual`.
fn find_missing_path(expected: &Value, actual: &Value) -> Option<String> {
    match expected {
        Value::Null => None,
        Value::Object(fields) => fields.iter().find_map(|(key, field)| match actual.get(key) {
            Some(actual) => find_missing_path(field, actual).map(|path| format!(".{key}{path}")),
            None => Some(format!(".{key}")),
        }),
        Value::Array(items) => {
            let is_present = |item| {
                let mut candidates = actual.as_array().into_iter().flatten();
                candidates.any(|candidate| find_missing_path(item, candidate).is_none())
            };
            items.iter().find(|item| !is_present(item)).map(|item| format!("[{item}]"))
        }
        _ => (expected != actual).then(|| format!(" = {expected}")),
    }
}

fn get_response_body(socket_path: &Path, path: &str) -> String {
    let mut stream = UnixStream::connect(socket_path).unwrap();
    write!(stream, "GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n").unwrap();
    let response = std::io::read_to_string(stream).unwrap();
    response.split_once("\r\n\r\n").unwrap().1.into()
}

#[test]
fn json_output_keeps_released_keys() {
    let cli =
        CliFixture::with_config("broker_name = 'shop'\nrings.default.nodes = ['file:a', 'file:b']");
    cli.run_checked("send q x");
    let _agent = cli.spawn("agent --listen unix:agent.sock");
    let socket_path = cli.path("agent.sock");
    wait_until("the agent is listening", || UnixStream::connect(&socket_path).is_ok());

    let golden: Value = serde_json::from_str(include_str!("../golden/json-keys-1.json")).unwrap();
    for (source, expected) in golden.as_object().unwrap() {
        let output = if source.starts_with('/') {
            get_response_body(&socket_path, source)
        } else {
            cli.run(source).into_stdout_text()
        };
        let actual = serde_json::from_str(&output).expect(source);
        assert_eq!(find_missing_path(expected, &actual), None, "{source}: {output}");
    }
}
