//! Error responses for invalid requests.

use super::*;

#[test]
fn invalid_request_gets_error_with_cause() {
    let cli = CliFixture::new();
    let agent = Agent::start(&cli);
    agent.send_message("a%0Ab", &[], "x").assert_response(400, "control character");
    agent.send_message("%FF", &[], "x").assert_response(400, "UTF-8");
    agent.send_message("q", &["Lina-Id:"], "x").assert_response(400, "the id is empty");
    agent.send_message("q", &["Lina-Key: a", "Lina-Key: b"], "x").assert_response(400, "twice");
    agent.send_message("q", &["Lina-Kye: a"], "x").assert_response(400, "Lina-Key");
    agent
        .send_message("q", &["Content-Encoding: gzip"], "x")
        .assert_response(415, "Content-Encoding");
    agent.send_message("q", &[], vec![0; (64 << 20) + 1]).assert_response(413, "64 MiB");
    agent
        .request("POST /v1/queues/q/receive?wait=soon", &[], "")
        .assert_response(400, "like 500ms");
    agent
        .request("POST /v1/queues/q/receive?max=0", &[], "")
        .assert_response(400, "from 1 to 1000");
    agent.request("POST /v1/queues/q/receive?wiat=1s", &[], "").assert_response(400, "wiat");
    agent.request("POST /v1/queues/topic:t/receive", &[], "").assert_response(400, "subscription");
    agent.post("/v1/leases/ack", json!({"lease": "x"})).assert_response(400, "leases");
    agent.get("/v1/leases/ack").assert_response(405, "method");
    agent.get("/v2").assert_response(404, "openapi.json");
    assert_eq!(cli.get_spool_status()["accepted"], 0);
}
