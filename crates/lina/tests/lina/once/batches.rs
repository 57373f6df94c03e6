//! Batching several messages into one transaction, and isolating failures within a batch.

use std::sync::Arc;

use lina::Next;
use tokio::sync::Barrier;
use tokio::time::sleep;

use super::*;

define_database_tests! {
    all:
        backlog_is_batched_into_transactions_and_duplicates_are_counted,
        failure_in_batch_counts_only_against_its_message_and_preserves_order,
        batch_handler_failure_dead_letters_only_failing_message,
        slow_batch_commits_early_without_repeating_messages;
    servers:
        slow_handlers_run_concurrently,
        deadlocked_batches_are_retried_without_counting_attempt
}

async fn backlog_is_batched_into_transactions_and_duplicates_are_counted<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    fixture.send_messages((0..1000).chain(500..1000).map(create_message_with_id)).await;
    let consumer = fixture.create_consumer().once("a", &fixture.pool);
    let counts = consumer.counts();
    consumer.run(insert_effect).await.unwrap();
    assert_eq!(fixture.query_effects(), list_numbers_below(1000));
    assert_eq!(counts.handled(), 1000);
    assert_eq!(counts.duplicates(), 500);
    assert!(counts.transactions() < 750, "{counts:?}");
    assert_eq!(get_ready_count(fixture.harness.lina(), "q").await, 0);
}

async fn failure_in_batch_counts_only_against_its_message_and_preserves_order<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let create_message = |number| create_message_with_id(number).with_key((number % 7).to_string());
    fixture.send_messages((0..600).map(create_message)).await;
    let consumer = fixture.create_consumer().concurrency(3).attempts(2).once("a", &fixture.pool);
    let consumer_future = consumer.run(async |tx, message| {
        tx.send("out", create_numbered_message(parse_number(&message)))?;
        match parse_number(&message) % 100 {
            // Violates the CHECK constraint on every attempt.
            50 => {
                execute_sql(tx, "INSERT INTO effects VALUES (-1)").await?;
            }
            75 if message.attempt() == 1 => return Err("transient failure".into()),
            75 => {}
            _ => assert_eq!(message.attempt(), 1),
        }
        insert_effect(tx, message).await
    });
    consumer_future.await.unwrap();

    let expected: Vec<_> = (0..600).filter(|number| number % 100 != 50).collect();
    assert_eq!(fixture.query_effects(), expected);
    let mut attempt_counts = fixture.list_dead_letter_attempts();
    attempt_counts.sort_unstable();
    assert_eq!(attempt_counts, [50, 150, 250, 350, 450, 550].map(|number| (number, 2)));
    assert!(fixture.harness.dead_letters("q")[0].reason.to_lowercase().contains("constraint"));

    let sent_numbers = fixture.list_sent_numbers("out");
    assert_eq!(sent_numbers.len(), 594);
    for key in 0..7 {
        let key_numbers = sent_numbers.iter().filter(|number| *number % 7 == key);
        assert!(key_numbers.is_sorted(), "key {key}: {sent_numbers:?}");
    }
}

async fn batch_handler_failure_dead_letters_only_failing_message<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    fixture.send_messages((0..5000).map(create_message_with_id)).await;
    let consumer = fixture.create_consumer().attempts(1).once("a", &fixture.pool);
    let consumer_future = consumer.run_batches(5000, async |tx, messages| {
        let format_row = |number| if number == 123 { "(-1)".into() } else { format!("({number})") };
        let rows: Vec<_> = messages.iter().map(parse_number).map(format_row).collect();
        execute_sql(tx, format!("INSERT INTO effects VALUES {}", rows.join(","))).await?;
        Ok(())
    });
    consumer_future.await.unwrap();

    assert_eq!(fixture.query_effects().len(), 4999);
    assert_eq!(fixture.list_dead_letter_attempts(), [(123, 1)]);
}

async fn slow_batch_commits_early_without_repeating_messages<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let (log, handler_log) = EventLog::new_pair();
    fixture.send_messages((0..300).chain(0..300).map(create_message_with_id)).await;
    let consumer = fixture.create_consumer().once("a", &fixture.pool);
    let consumer_future = consumer.run(async move |tx, message| {
        handler_log.push(parse_number(&message));
        if parse_number(&message) % 100 == 10 {
            sleep(Duration::from_millis(600)).await;
        }
        insert_effect(tx, message).await
    });
    consumer_future.await.unwrap();

    assert_eq!(fixture.query_effects(), list_numbers_below(300));
    assert_eq!(log.entries(), Vec::from_iter(0..300));
}

async fn slow_handlers_run_concurrently<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let barrier = Arc::new(Barrier::new(8));
    fixture.send_messages((0..24).map(create_message_with_id)).await;
    let consumer = fixture.create_consumer().concurrency(8).once("a", &fixture.pool);
    let consumer_future = consumer.run(async move |tx, message| {
        sleep(Duration::from_millis(600)).await;
        barrier.wait().await;
        insert_effect(tx, message).await
    });
    consumer_future.await.unwrap();

    assert_eq!(fixture.query_effects(), list_numbers_below(24));
}

async fn deadlocked_batches_are_retried_without_counting_attempt<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let (log, handler_log) = EventLog::new_pair();
    fixture.database.run_sql(
        "CREATE TABLE counters (id int PRIMARY KEY, n int);
         INSERT INTO counters VALUES (0, 0), (1, 0)",
    );
    // The two batches update the two rows in opposite order.
    fixture.send_messages([0, 1, 3, 2].map(create_message_with_id)).await;
    let suppress_errors = async |message: Message, next: Next| next.run(message).await.or(Ok(()));
    let consumer = fixture
        .create_consumer()
        .concurrency(2)
        .attempts(1)
        .wrap(suppress_errors)
        .once("a", &fixture.pool);
    let consumer_future = consumer.run_batches(2, async move |tx, messages| {
        for message in messages {
            let sql =
                format!("UPDATE counters SET n = n + 1 WHERE id = {}", parse_number(&message) % 2);
            handler_log.push(parse_number(&message));
            execute_sql(tx, sql).await?;
            // Each batch must lock its first row before either batch updates its second row.
            handler_log.clone().wait_for_len(2).await;
            sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    });
    consumer_future.await.unwrap();

    assert!(log.len() > 4, "expected a deadlock, but no message was retried");
    assert_eq!(fixture.database.query_integers("SELECT n FROM counters"), [2, 2]);
    fixture.assert_no_dead_letters();
}
