//! The agent's spools in the data directory: deleted directories, and escaped queue names.

use lina_testbed::wait_until;

use super::*;

#[test]
fn deleted_spool_with_backlog_fails_sends_and_health_check() {
    let cli = CliFixture::with_unreachable_broker();
    let agent = Agent::start(&cli);
    agent.send_message("q", &[], "x").assert_status(202);
    std::fs::remove_dir_all(cli.path("data")).unwrap();
    wait_until("the health check fails", || agent.get("/healthz").status == 503);
    agent.send_message("q", &[], "y").assert_response(503, "deleted or moved");
}

#[test]
fn deleted_spool_without_backlog_is_replaced() {
    let cli = CliFixture::with_config("broker = 'memory:'");
    let agent = Agent::start(&cli);
    agent.send_message("q", &[], "x").assert_status(202);
    wait_until("the message is forwarded", || cli.get_spool_status()["forwarded"] == 1);
    std::fs::remove_dir_all(cli.path("data")).unwrap();
    wait_until("a send creates a new spool", || {
        agent.send_message("q", &[], "y").status == 202 && cli.path("data/spools").exists()
    });
    agent.get("/healthz").assert_response(200, "ok");
}

#[test]
fn queue_name_with_reserved_characters_round_trips() {
    let cli = CliFixture::new();
    let agent = Agent::start(&cli);
    agent.send_message("billing%2Finvoices%20gr%C3%B6%C3%9Fe", &[], "x").assert_status(202);
    let delivery = agent.receive_delivery("billing%2Finvoices%20gr%C3%B6%C3%9Fe");
    assert_eq!(delivery["message"]["body"], "x");
    assert_eq!(cli.get_spool_status()["queue"], "billing/invoices größe");
}
