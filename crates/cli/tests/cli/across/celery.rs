//! A Celery worker can run the tasks that Lina has copied.

use std::process::Command;

use lina_testbed::{RabbitMq, wait_until};
use serde_json::json;

use super::{bridge_message, dead_letter_message};
use crate::support::*;

const CELERY_APP_SOURCE: &str = include_str!("celery_tasks.py");

fn create_python_command(cli: &CliFixture, arguments: &str) -> Command {
    let mut command = cli.create_program_command("python3");
    command.args(arguments.split(' ')).env("WORKER_QUEUE", "celery.new");
    command
}

fn send_and_bridge_chain(cli: &CliFixture, label: &str) {
    let mut send_command =
        create_python_command(cli, &format!("celery_tasks.py celery.old {label}"));
    run_command(&mut send_command).assert_success();
    bridge_message(cli, "celery.old", &cli.broker_url, "celery.new");
}

#[test]
#[ignore = "needs RabbitMQ and Celery"]
fn celery_task_runs_after_bridge_and_dead_letter_replay() {
    let cli = CliFixture::with_broker(RabbitMq::shared().url());
    cli.write_file("celery_tasks.py", CELERY_APP_SOURCE);
    send_and_bridge_chain(&cli, "replayed");
    dead_letter_message(&cli, "celery.new");
    cli.run_checked("dead replay celery.new");
    send_and_bridge_chain(&cli, "bridged");

    let arguments = "-m celery --app celery_tasks --quiet worker --pool solo --loglevel error \
                     --without-gossip --without-mingle --without-heartbeat";
    let mut worker = create_python_command(&cli, arguments);
    worker.env("C_FORCE_ROOT", "1").env("PYTHONWARNINGS", "ignore");
    let _worker = ChildProcess::spawn(&mut worker);
    wait_until("four tasks have run", || cli.read_file("results").matches('\n').count() >= 4);

    let results = parse_jsonl(&cli.read_file("results"));
    for label in ["replayed", "bridged"] {
        let expected_request = json!({
            "label": label,
            "timelimit": [30, null],
            "has_eta": true,
            "group": null,
            "retries": 0,
            "priority": 7,
            "context": {"tenant": null, "path": [1, 2.5, {"deep": true}]},
            "stamps": {"origins": ["shop", "till"]},
        });
        for expected in [expected_request, json!({ "chain_end": label })] {
            assert!(results.contains(&expected), "{expected} is not in {results:?}");
        }
    }
}
