//! Which writes of a handler commit, and which are rolled back.

use std::sync::Arc;

use lina::Next;
use lina::sqlx::Connection;
use lina::testing::fail_first;

use super::*;

define_database_tests! {
    all:
        failed_attempts_commit_no_writes_or_messages,
        handler_fails_when_ignored_error_aborts_transaction,
        nested_transaction_uses_savepoint,
        middleware_runs_inside_transaction,
        transaction_rolls_back_on_panic_or_timeout;
    servers:
        commit_in_handler_stops_consumer_without_message_loss
}

async fn failed_attempts_commit_no_writes_or_messages<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    fixture.send_messages([create_message_with_id(0)]).await;
    let consumer = fixture.create_consumer().once("a", &fixture.pool);
    let consumer_future = consumer.run(async |tx, message| {
        let attempt_message = create_numbered_message(message.attempt().into());
        tx.send("out", attempt_message.clone())?;
        insert_effect(tx, attempt_message).await?;
        if message.attempt() < 3 { Err("transient failure".into()) } else { Ok(()) }
    });
    consumer_future.await.unwrap();

    assert_eq!(fixture.query_effects(), [3]);
    assert_eq!(fixture.list_sent_numbers("out"), [3]);
}

async fn handler_fails_when_ignored_error_aborts_transaction<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    fixture.send_messages((0..40).map(create_message_with_id)).await;
    let consumer = fixture.create_consumer().attempts(1).once("a", &fixture.pool);
    let consumer_future = consumer.run(async |tx, message| {
        if parse_number(&message) == 20 {
            let aborting_sql = match DB::ENGINE {
                Some(Engine::Postgres) => "INSERT INTO effects VALUES (-1)",
                // Simulates the rollback that the server performs to resolve a deadlock.
                Some(Engine::MariaDb) => "ROLLBACK",
                None => "INSERT OR ROLLBACK INTO effects VALUES (-1)",
            };
            let _ = execute_sql(tx, aborting_sql).await;
            let _ = insert_effect(tx, message).await;
            return Ok(());
        }
        insert_effect(tx, message).await
    });
    consumer_future.await.unwrap();

    assert_eq!(fixture.query_effects(), (0..40).filter(|number| *number != 20).collect::<Vec<_>>());
    assert_eq!(fixture.list_dead_letter_attempts(), [(20, 1)]);
    assert!(fixture.harness.dead_letters("q")[0].reason.contains("ignored an SQL error"));

    // The pool's connections are back in autocommit mode.
    for value in 100..110 {
        let mut connection = fixture.pool.acquire().await.unwrap();
        let sql = format!("INSERT INTO effects VALUES ({value})");
        DB::execute(&mut connection, sql).await.unwrap();
    }
    assert_eq!(fixture.query_effects().len(), 49);
}

async fn nested_transaction_uses_savepoint<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    fixture.send_messages((0..3).map(create_message_with_id)).await;
    let consumer = fixture.create_consumer().attempts(1).once("a", &fixture.pool);
    let consumer_future = consumer.run(async |tx: &mut Tx<DB>, message| {
        let mut nested = tx.connection().begin().await?;
        DB::execute(&mut nested, "INSERT INTO effects VALUES (100)".into()).await?;
        match parse_number(&message) {
            // Rolling back to the savepoint after an error keeps the outer transaction usable.
            0 => {
                let _ = DB::execute(&mut nested, "invalid SQL".into()).await;
                let _ = nested.rollback().await;
            }
            // A later failure also rolls back the committed nested transaction.
            1 => {
                nested.commit().await?;
                return Err("failure after nested commit".into());
            }
            // A nested transaction that stays open fails the message.
            _ => std::mem::forget(nested),
        }
        insert_effect(tx, message).await
    });
    consumer_future.await.unwrap();

    assert_eq!(fixture.query_effects(), [0]);
    assert_eq!(fixture.list_dead_letter_attempts(), [(1, 1), (2, 1)]);
}

async fn middleware_runs_inside_transaction<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    fixture.send_messages((0..30).map(create_message_with_id)).await;
    let middleware_mutex = Arc::new(tokio::sync::Mutex::new(()));
    let suppress_errors = async move |message: Message, next: Next| {
        let _guard = middleware_mutex.lock().await;
        match parse_number(&message) {
            // Skips the handler.
            10 => Ok(()),
            // Hides the handler's failure. Its insert must still be rolled back.
            20 => next.run(message).await.or(Ok(())),
            _ => next.run(message).await,
        }
    };
    let consumer = fixture
        .create_consumer()
        .wrap(fail_first(1))
        .wrap(suppress_errors)
        .once("a", &fixture.pool);
    let consumer_future = consumer.run(async |tx, message| {
        insert_effect(tx, message.clone()).await?;
        if parse_number(&message) == 20 { Err("failure after insert".into()) } else { Ok(()) }
    });
    consumer_future.await.unwrap();

    let expected: Vec<_> = (0..30).filter(|number| ![10, 20].contains(number)).collect();
    assert_eq!(fixture.query_effects(), expected);
    fixture.assert_no_dead_letters();
    assert_eq!(get_ready_count(fixture.harness.lina(), "q").await, 0);
}

async fn transaction_rolls_back_on_panic_or_timeout<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    fixture.send_messages((0..10).map(create_message_with_id)).await;
    let consumer = fixture
        .create_consumer()
        .attempts(1)
        .timeout(Duration::from_secs(2))
        .once("a", &fixture.pool);
    let consumer_future = consumer.run(async |tx, message| {
        insert_effect(tx, message.clone()).await?;
        match parse_number(&message) {
            3 => panic!("injected panic"),
            6 => std::future::pending().await,
            _ => Ok(()),
        }
    });
    consumer_future.await.unwrap();

    assert_eq!(fixture.query_effects(), [0, 1, 2, 4, 5, 7, 8, 9]);
    assert_eq!(fixture.list_dead_letter_attempts(), [(3, 1), (6, 1)]);
}

async fn commit_in_handler_stops_consumer_without_message_loss<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    fixture.send_messages((0..10).map(create_message_with_id)).await;
    let consumer = fixture.create_consumer().once("a", &fixture.pool);
    let consumer_future = consumer.run_batches(10, async |tx, _| {
        execute_sql(tx, "COMMIT").await?;
        Ok(())
    });
    assert!(
        consumer_future
            .await
            .unwrap_err()
            .to_string()
            .contains("the handler committed the transaction")
    );

    fixture.create_consumer().once("a", &fixture.pool).run(insert_effect).await.unwrap();
    assert_eq!(fixture.query_effects(), list_numbers_below(10));
}
