//! `send --jsonl` reads every line that another command prints with `--jsonl`.

use lina::transport::{Destination, Embedded, Transport};
use lina::{Lina, Message};
use serde_json::json;

use crate::support::*;

#[test]
fn jsonl_round_trips_body_of_control_characters() {
    let cli = CliFixture::new();
    let body = vec![0; 23 << 20];
    cli.write_file("body", &body);
    cli.run_checked("send q --file body --wait 60s");
    cli.run_script("lina receive q --jsonl --count 1 | lina send copy --jsonl --wait 60s")
        .assert_success();
    assert!(cli.run("receive copy --count 1").stdout.strip_suffix(b"\n") == Some(&body[..]));
}

#[test]
fn jsonl_round_trips_header_values_exactly() {
    let headers = concat!(
        r#"{"a":9223372036854775807,"b":-9223372036854775808,"c":1.0,"d":-0.0,"e":5e-324,"#,
        r#""f":2.2250738585072014e-308,"g":0.9999999999999999,"h":{"float":"NaN"},"#,
        r#""i":{"float":"inf"},"j":{"float":"-inf"},"k":"NaN"}"#
    );
    // This header and the id add up to exactly `MAX_METADATA_BYTES`.
    let longest_value = "\0".repeat(Message::MAX_METADATA_BYTES - 26);
    let input = format!(
        "{{\"id\":\"1\",\"key\":null,\"headers\":{headers},\"body\":\"a\"}}\n\
         {{\"id\":\"2\",\"key\":null,\"headers\":{},\"body\":\"b\"}}\n",
        json!({"h": longest_value})
    );

    let offline_cli = CliFixture::with_unreachable_broker();
    offline_cli.run_with_stdin("send q --jsonl --wait 0s", &input).assert_success();
    let cli = CliFixture::new();
    cli.run_with_stdin(
        "send q --jsonl --wait 60s",
        offline_cli.run_checked("spool show q --jsonl"),
    )
    .assert_success();
    cli.run_checked("work q --attempts 1 --idle 200ms -- false");
    cli.run_with_stdin("send copy --jsonl --wait 60s", cli.run_checked("dead list q --jsonl"))
        .assert_success();
    assert!(cli.run_checked("receive copy --jsonl --count 2") == input);
}

#[test]
fn jsonl_null_header_is_omitted() {
    let cli = CliFixture::new();
    cli.run_with_stdin(
        "send q --jsonl",
        r#"{"body":"a","headers":{"a":null,"b":1},"priority":null}"#,
    )
    .assert_success();
    assert_eq!(cli.run_jsonl("receive q --jsonl --count 1")[0]["headers"], json!({"b": 1}));
}

#[test]
fn jsonl_error_names_invalid_field() {
    let cli = CliFixture::new();
    for (field, expected) in [
        (r#""priority":"1""#, r#"priority: expected an integer from 0 to 255, found "1""#),
        (r#""priority":256"#, "priority: expected an integer from 0 to 255, found 256"),
        (r#""expires_ms":-1"#, "expires_ms: expected an integer"),
        (r#""id":7"#, "id: invalid type"),
        (r#""headers":[]"#, "headers: expected an object"),
        (r#""headers":{"n":[1]}"#, r#"headers: "n": expected a string"#),
        (r#""headers":{"n":{"base64":"!"}}"#, r#"headers: "n": the value is not valid base64"#),
        (r#""headers":{"n":9223372036854775809}"#, r#""n": 9223372036854775809 does not fit"#),
        (r#""headers":{"n":-9223372036854775809}"#, "does not fit a signed 64-bit integer"),
        (r#""headers":{"n":1e999}"#, "does not fit a 64-bit float"),
        (r#""headers":{"n":1e-999}"#, "does not fit a 64-bit float"),
    ] {
        cli.run_with_stdin("send q --jsonl", format!(r#"{{"body":"a",{field}}}"#))
            .assert_exit(1, expected);
    }
    assert_eq!(cli.get_spool_status()["accepted"], 0);
}

#[tokio::test]
async fn receive_jsonl_keeps_message_that_send_would_reject() {
    let cli = CliFixture::new();
    let lina = Lina::builder().data(cli.path("data")).open().await.unwrap();
    lina.declare("q", None).await.unwrap();
    let oversized = Message::new("b").with_id("big").with_header("h", "x".repeat(600 << 10));
    let mut publisher = Embedded::in_folder(cli.path("data/queue")).publisher().await.unwrap();
    let queue = Destination::Queue("q".into());
    publisher.publish(&queue, vec![Message::new("a"), oversized]).await.unwrap().await.unwrap();

    let output =
        cli.run("receive q --jsonl --count 2").assert_exit(1, "message big stays in the queue");
    assert_eq!(output.into_stdout_text().lines().count(), 1);
    assert_eq!(cli.run_checked("receive q --peek"), "b\n");
}
