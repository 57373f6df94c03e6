//! Broker-specific behaviour that the conformance suite does not cover.

mod address_settings;
mod all_kinds;
mod delivery_limits;
mod jms;
mod jms_names;
mod jms_priority;
mod jms_queues;
mod jms_recovery;
#[cfg(feature = "kafka")]
mod kafka;
mod nats;
mod network_faults;
mod no_server;
mod topics;

use std::time::Duration;

use lina::{ErrorKind, Lina, Message};
use lina_testbed::{Broker, Kind, on_brokers};
use tempfile::TempDir;

use crate::support::*;

/// Opens a client on the shared broker of `kind`, as the user `admin`.
async fn open_shared_broker(kind: Kind) -> (TempDir, Lina) {
    open_lina(&Broker::shared(kind).url()).await
}

/// Opens a client on the shared broker of `kind`, as a user without management permission.
async fn open_restricted(kind: Kind) -> (TempDir, Lina) {
    open_lina(&get_user_url(kind, "user", Broker::shared(kind).port())).await
}

/// Returns the shared broker's URL with the given `user` and `port`.
fn get_user_url(kind: Kind, user: &str, port: u16) -> String {
    Broker::shared(kind).url_with_port(port).replace("admin", user)
}

/// Dead-letters the next message of `queue`.
async fn dead_letter_next(lina: &Lina, queue: &str) {
    let mut deliveries = lina.consumer(queue).ordered().stream().unwrap();
    with_timeout(deliveries.receive())
        .await
        .unwrap()
        .unwrap()
        .fail(lina::Failure::permanent("rejected"));
    let dead_letter_queue = format!("{queue}.dead");
    wait_until("the dead letter is stored", async || {
        get_ready_count(lina, &dead_letter_queue).await > 0
    })
    .await;
    deliveries.close().await.unwrap();
}

/// Receives and acknowledges `count` messages.
async fn consume_messages(lina: &Lina, queue: &str, count: usize) -> Vec<Message> {
    let mut remaining_count = count;
    let is_last = |_: &Message| {
        remaining_count -= 1;
        remaining_count == 0
    };
    receive_until(lina, queue, is_last).await
}

/// Runs `task` on a blocking thread, so that the test's other futures make progress.
async fn run_blocking<T: Send + 'static>(task: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(task).await.unwrap()
}

/// Runs `command` of the broker's own Java client, and returns its output. `argument` is a message
/// count for most commands.
async fn run_java_client(kind: Kind, command: &'static str, queue: &str, argument: u64) -> String {
    let queue = queue.to_owned();
    run_blocking(move || Broker::shared(kind).run_java_client(command, &queue, argument)).await
}
