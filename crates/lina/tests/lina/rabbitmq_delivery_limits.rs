//! Restarts, listings and peeks never make a quorum queue drop a message at its delivery limit.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::Once;

use lina::admin::Decision;
use lina::{ErrorKind, Failure, Lina, Message};
use lina_testbed::RabbitMq;

use crate::support::*;

/// Returns a new queue name. A policy sets the delivery limit of that queue, and of every queue
/// derived from it, to `limit`, which must be 1 or 5.
fn create_limited_name(limit: u32) -> String {
    static POLICIES: Once = Once::new();
    POLICIES.call_once(|| {
        for limit in [1, 5] {
            let name = format!("limit{limit}");
            let definition = format!(r#"{{"delivery-limit":{limit}}}"#);
            RabbitMq::shared().run_rabbitmqctl(&[
                "set_policy",
                &name,
                &format!("^{name}-"),
                &definition,
            ]);
        }
    });
    format!("limit{limit}-{}", generate_queue_name())
}

fn declare_quorum_queue(queue: &str, arguments: &str) {
    RabbitMq::shared().run_pika(&format!(
        "channel.queue_declare('{queue}', durable=True, \
         arguments={{'x-queue-type': 'quorum', {arguments}}})"
    ));
}

async fn open_shared_broker() -> (tempfile::TempDir, Lina) {
    open_lina(&RabbitMq::shared().url()).await
}

async fn wait_until_unused(lina: &Lina, queue: &str, ready_count: u64) {
    wait_until("every message is ready and the queue has no consumer", async || {
        let info = lina.inspect(queue).await.unwrap().unwrap();
        (info.ready, info.consumers) == (ready_count, Some(0))
    })
    .await;
}

async fn list_dead_letter_numbers(lina: &Lina, queue: &str) -> Vec<u64> {
    list_dead_letters(lina, queue)
        .await
        .iter()
        .map(|letter| parse_number(&letter.message))
        .collect()
}

async fn peek_numbers(lina: &Lina, queue: &str, limit: u64) -> lina::Result<Vec<u64>> {
    let mut numbers = Vec::new();
    let record = |message: &Message| {
        numbers.push(parse_number(message));
        ControlFlow::Continue(())
    };
    lina.peek(queue, limit, record).await?;
    Ok(numbers)
}

/// Starts and stops a consumer whose handler reports an outage, `restart_count` times. Then asserts
/// that each of 100 messages is in the queue or a dead letter, and returns the dead letters' numbers.
async fn restart_paused_consumer(lina: &Lina, queue: &str, restart_count: u32) -> Vec<u64> {
    const MESSAGE_COUNT: u64 = 100;
    send_messages(lina, queue, (0..MESSAGE_COUNT).map(create_numbered_message)).await;
    for _ in 0..restart_count {
        let (log, handler_log) = EventLog::new_pair();
        let handler = async move |_: Message| {
            handler_log.push(());
            Err(Failure::unavailable("the database is down"))
        };
        lina.consumer(queue).prefetch(32).until(log.wait_for_len(1)).run(handler).await.unwrap();
        wait_until("the queue has no consumer", async || {
            lina.inspect(queue).await.unwrap().unwrap().consumers == Some(0)
        })
        .await;
    }

    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |message: Message| {
        handler_log.push(parse_number(&message));
        Ok(())
    };
    let signal_log = log.clone();
    let stop_signal =
        create_stop_signal(move || signal_log.entries().contains(&(MESSAGE_COUNT - 1)));
    lina.consumer(queue).until(stop_signal).run(handler).await.unwrap();
    assert!(log.entries().is_sorted(), "{:?}", log.entries());

    let letters = list_dead_letters(lina, queue).await;
    assert!(letters.iter().all(|letter| letter.reason.contains("delivery limit")));
    let dead_numbers: Vec<u64> =
        letters.iter().map(|letter| parse_number(&letter.message)).collect();
    let all_numbers: BTreeSet<u64> = dead_numbers.iter().copied().chain(log.entries()).collect();
    assert_eq!(all_numbers, (0..MESSAGE_COUNT).collect());
    dead_numbers
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn restarts_lose_nothing_under_default_delivery_limit() {
    let (_directory, lina) = open_shared_broker().await;
    let queue = generate_queue_name();
    declare_quorum_queue(&queue, "");
    restart_paused_consumer(&lina, &queue, 22).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn restarts_lose_nothing_under_limit_argument() {
    let (_directory, lina) = open_shared_broker().await;
    let queue = generate_queue_name();
    declare_quorum_queue(&queue, "'x-max-length': 1000, 'x-delivery-limit': 2");
    assert_eq!(restart_paused_consumer(&lina, &queue, 3).await[0], 0);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn restarts_lose_nothing_under_policy() {
    let (_directory, lina) = open_shared_broker().await;
    assert_eq!(restart_paused_consumer(&lina, &create_limited_name(5), 7).await[0], 0);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn restarts_dead_letter_nothing_without_limit() {
    let (_directory, lina) = open_shared_broker().await;
    let dead_numbers = restart_paused_consumer(&lina, &generate_queue_name(), 22).await;
    assert!(dead_numbers.is_empty(), "{dead_numbers:?}");
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn restarts_lose_nothing_without_permission_to_probe() {
    let server = RabbitMq::shared();
    let queue = generate_queue_name();
    server.run_rabbitmqctl(&["add_user", &queue, "secret"]);
    server.run_rabbitmqctl(&[
        "set_permissions",
        &queue,
        &format!(r"^{queue}(\.dead)?$"),
        ".*",
        ".*",
    ]);
    declare_quorum_queue(&queue, "'x-delivery-limit': 5");
    let url = format!("amqp://{queue}:secret@127.0.0.1:{}", server.port());
    let (_directory, lina) = open_lina(&url).await;
    assert_eq!(restart_paused_consumer(&lina, &queue, 7).await[0], 0);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn listing_and_replaying_by_id_keep_other_dead_letters_under_policy() {
    let (_directory, lina) = open_shared_broker().await;
    let queue = create_limited_name(1);
    let dead_letter_queue = format!("{queue}.dead");
    send_messages(
        &lina,
        &dead_letter_queue,
        (0..40).map(|index| create_numbered_message(index).with_header("n", 7)),
    )
    .await;
    let originals = list_dead_letters(&lina, &queue).await;
    for _ in 0..3 {
        lina.dead_letters(&queue, |_| Decision::Stop).await.unwrap();
        assert!(list_dead_letter_numbers(&lina, &queue).await.into_iter().eq(0..40));
    }

    for replayed_number in [39, 38, 37] {
        let decide = |letter: &lina::admin::DeadLetter| {
            if parse_number(&letter.message) == replayed_number {
                Decision::Replay
            } else {
                Decision::Keep
            }
        };
        lina.dead_letters(&queue, decide).await.unwrap();
    }

    let letters = list_dead_letters(&lina, &queue).await;
    assert_eq!(letters.len(), 37);
    for (letter, original) in letters.iter().zip(&originals) {
        assert_eq!(letter.message.id(), original.message.id());
        assert!(letter.message.headers().eq(original.message.headers()));
    }
    wait_until_unused(&lina, &dead_letter_queue, 37).await;
    assert_eq!(RabbitMq::shared().count_ready_messages(&dead_letter_queue), 37);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn listing_keeps_dead_letters_under_policy_for_exact_name() {
    const MESSAGE_COUNT: u64 = 1500;
    let (_directory, lina) = open_shared_broker().await;
    let queue = generate_queue_name();
    let dead_letter_queue = format!("{queue}.dead");
    let definition = r#"{"delivery-limit":5}"#;
    RabbitMq::shared().run_rabbitmqctl(&[
        "set_policy",
        &queue,
        &format!("^{dead_letter_queue}$"),
        definition,
    ]);
    send_messages(&lina, &dead_letter_queue, (0..MESSAGE_COUNT).map(create_numbered_message)).await;

    for _ in 0..8 {
        assert!(list_dead_letter_numbers(&lina, &queue).await.into_iter().eq(0..MESSAGE_COUNT));
    }
    wait_until_unused(&lina, &dead_letter_queue, MESSAGE_COUNT).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn peek_is_refused_only_under_policy_limit() {
    let (_directory, lina) = open_shared_broker().await;
    let limited = create_limited_name(5);
    let unlimited = generate_queue_name();
    for queue in [&limited, &unlimited] {
        send_messages(&lina, queue, (0..30).map(create_numbered_message)).await;
    }

    for _ in 0..8 {
        let error = peek_numbers(&lina, &limited, 10).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("delivery limit of 5"), "{error}");
    }
    wait_until_unused(&lina, &limited, 30).await;
    assert!(peek_numbers(&lina, &unlimited, 10).await.unwrap().into_iter().eq(0..10));
}
