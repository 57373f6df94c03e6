//! Errors caused by the schema or the session, which do not increment a message's attempt count.

use super::*;

define_database_tests! {
    all:
        missing_column_pauses_when_error_is_wrapped,
        missing_column_is_dead_lettered_when_classified_as_permanent,
        read_only_sessions_are_replaced;
    servers:
        omitted_not_null_column_pauses_and_null_value_is_dead_lettered
}

#[derive(Debug, thiserror::Error)]
enum HandlerError {
    #[error("cannot store the message")]
    Store(#[from] StoreError),
}

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct StoreError(#[from] sqlx::Error);

async fn missing_column_pauses_when_error_is_wrapped<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let (log, handler_log) = EventLog::new_pair();
    fixture.send_messages([create_message_with_id(0)]).await;
    let consumer =
        fixture.harness.lina().consumer("q").attempts(1).limit(1).once("a", &fixture.pool);
    let consumer_task = tokio::spawn(consumer.run(async move |tx, _| {
        let result = execute_sql(tx, "INSERT INTO effects (n, added) VALUES (0, 0)").await;
        handler_log.push(());
        let result = result.map_err(|error| HandlerError::from(StoreError::from(error)));
        anyhow::Context::context(result, "the handler failed")?;
        Ok(())
    }));

    log.wait_for_len(2).await;
    fixture.database.run_sql("ALTER TABLE effects ADD added bigint");
    consumer_task.await.unwrap().unwrap();

    assert_eq!(fixture.query_effects(), [0]);
    fixture.assert_no_dead_letters();
}

async fn missing_column_is_dead_lettered_when_classified_as_permanent<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    fixture.send_messages([create_message_with_id(0)]).await;
    let consumer = fixture
        .harness
        .consumer("q")
        .classify(|_: &lina::sqlx::Error| lina::FailureKind::Permanent);
    let consumer_future = consumer.once("a", &fixture.pool).run(async move |tx, _| {
        execute_sql(tx, "INSERT INTO effects (n, added) VALUES (0, 0)").await?;
        Ok(())
    });
    with_timeout(consumer_future).await.unwrap();

    assert_eq!(fixture.list_dead_letter_attempts().len(), 1);
}

async fn read_only_sessions_are_replaced<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let store = lina::once::Store::from(&fixture.pool).relay(false);
    let outbox = fixture.harness.lina().outbox(store).await.unwrap();
    let mut transaction = fixture.pool.begin().await.unwrap();
    outbox.send(&mut transaction, "q", create_message_with_id(0)).await.unwrap();
    transaction.commit().await.unwrap();

    let read_only_sql = match DB::ENGINE {
        Some(Engine::Postgres) => "SET default_transaction_read_only = on",
        Some(Engine::MariaDb) => "SET SESSION TRANSACTION READ ONLY",
        None => "PRAGMA query_only = on",
    };
    let mut connections = Vec::new();
    for _ in 0..fixture.pool.options().get_max_connections() {
        let mut connection = fixture.pool.acquire().await.unwrap();
        DB::execute(&mut connection, read_only_sql.into()).await.unwrap();
        connections.push(connection);
    }
    drop(connections);

    let consumer = fixture.harness.lina().consumer("q").attempts(1).limit(1);
    consumer.once("a", &fixture.pool).run(insert_effect).await.unwrap();
    assert_eq!(fixture.query_effects(), [0]);
    fixture.assert_no_dead_letters();
}

async fn omitted_not_null_column_pauses_and_null_value_is_dead_lettered<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let (log, handler_log) = EventLog::new_pair();
    fixture.database.run_sql("ALTER TABLE effects ADD added bigint NOT NULL");
    fixture.send_messages([create_message_with_id(0), create_message_with_id(1)]).await;
    let consumer = fixture.harness.lina().consumer("q").attempts(1).once("a", &fixture.pool);
    let consumer_task = tokio::spawn(consumer.run(async move |tx, message| {
        let message_number = parse_number(&message);
        let value = if message_number == 0 { Some(0) } else { None };
        let result = DB::insert_prepared(tx.connection(), value).await;
        handler_log.push(message_number);
        Ok(result?)
    }));

    wait_until("message 0 is retried", async || {
        log.entries().iter().filter(|number| **number == 0).count() >= 2
    })
    .await;
    fixture.database.run_sql("ALTER TABLE effects ALTER added SET DEFAULT 5");
    wait_until("message 0 is committed and message 1 is dead-lettered", async || {
        fixture.query_effects() == [0] && fixture.list_dead_letter_attempts() == [(1, 1)]
    })
    .await;
    consumer_task.abort();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn postgres_changed_result_type_counts_no_attempt() {
    let fixture = OnceFixture::<Postgres>::new().await;
    let options = sqlx::postgres::PgPoolOptions::new().max_connections(1);
    let pool = options.connect_lazy(&fixture.database.url()).unwrap();
    for number in 0..2 {
        fixture.send_messages([create_message_with_id(number)]).await;
        let consumer = fixture.create_consumer().attempts(1).once("a", &pool);
        let consumer_future = consumer.run(async |tx, _| {
            sqlx::query("INSERT INTO effects VALUES (0) RETURNING *")
                .execute(tx.connection())
                .await?;
            Ok(())
        });
        with_timeout(consumer_future).await.unwrap();
        fixture.database.run_sql(&format!("ALTER TABLE effects ADD added_{number} text"));
    }
    assert_eq!(fixture.query_effects(), [0, 0]);
    fixture.assert_no_dead_letters();
}
