//! Tests that need several servers or other programs: bridges, exact copies and large messages.

mod bridge;
mod celery;
mod encodings;
mod large_messages;

use lina_testbed::wait_until;

use crate::support::CliFixture;

/// Bridges the only message of `queue`. Retries, because `--idle` can expire before the delivery.
fn bridge_message(cli: &CliFixture, queue: &str, target_url: &str, target_queue: &str) {
    let arguments =
        format!("bridge {queue} --to {target_url} --to-queue {target_queue} --idle 300ms");
    wait_until("the message is bridged", || {
        cli.run(&arguments).assert_success().stderr.contains("moved 1 message")
    });
}

/// Dead-letters the only message of `queue`.
fn dead_letter_message(cli: &CliFixture, queue: &str) {
    let arguments = format!("work {queue} --attempts 1 --idle 300ms -- false");
    wait_until("the message is dead-lettered", || {
        cli.run(&arguments).assert_success().stderr.contains("dead-lettered: ")
    });
}
