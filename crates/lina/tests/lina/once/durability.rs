//! Commit durability on databases that are configured for asynchronous commits.

use lina::sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions, SqliteSynchronous};
use lina_testbed::SqlServer;
use tracing::instrument::WithSubscriber;

use super::*;

/// Calls `Lina::outbox`, and returns its log output.
async fn capture_outbox_log<DB: TestDatabase>(pool: &Pool<DB>) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(file.reopen().unwrap()).finish();
    let harness = Harness::new().await.unwrap();
    harness.lina().outbox(pool).with_subscriber(subscriber).await.unwrap();
    std::fs::read_to_string(&file).unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn postgres_commits_synchronously_regardless_of_session_default() {
    for (session_default, expected) in [("off", "on"), ("remote_apply", "remote_apply")] {
        let fixture = OnceFixture::<Postgres>::new().await;
        // A deferred trigger runs at commit time, so it reads the setting that the commit uses.
        fixture.database.run_sql(<Postgres as lina::once::Database>::TABLES);
        fixture.database.run_sql(
            "CREATE TABLE commits (operation text, setting text);
             CREATE FUNCTION log_commit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 INSERT INTO commits
                     VALUES (TG_TABLE_NAME || ' ' || TG_OP, current_setting('synchronous_commit'));
                 RETURN NULL;
             END $$;
             CREATE CONSTRAINT TRIGGER log AFTER INSERT ON effects
                 INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION log_commit();
             CREATE CONSTRAINT TRIGGER log AFTER INSERT OR UPDATE OR DELETE ON lina_outbox
                 INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION log_commit()",
        );

        let url =
            format!("{}?options=-csynchronous_commit={session_default}", fixture.database.url());
        let session_pool = create_pool::<Postgres>(&url);
        fixture.send_messages([create_message_with_id(0)]).await;
        with_timeout(fixture.create_consumer().once("a", &session_pool).run(insert_effect))
            .await
            .unwrap();

        let outbox = fixture.harness.lina().outbox(&session_pool).await.unwrap();
        let mut transaction = session_pool.begin().await.unwrap();
        let messages =
            [create_numbered_message(1), create_numbered_message(2).with_ttl(Duration::ZERO)];
        outbox.send_batch(&mut transaction, "out", messages).await.unwrap();
        transaction.commit().await.unwrap();
        outbox.flush(WAIT_TIMEOUT).await.unwrap();

        let operations =
            ["effects INSERT", "lina_outbox DELETE", "lina_outbox INSERT", "lina_outbox UPDATE"];
        assert_eq!(
            fixture.database.run_sql("SELECT DISTINCT * FROM commits ORDER BY 1"),
            operations.map(|operation| format!("{operation}\t{expected}"))
        );
        let setting_query = sqlx::query_scalar::<_, String>("SHOW synchronous_commit");
        assert_eq!(setting_query.fetch_one(&session_pool).await.unwrap(), session_default);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs MariaDB"]
async fn mariadb_unsafe_flush_setting_is_logged_at_startup() {
    let fixture = OnceFixture::<MySql>::with_database(Database::create_on_server(
        SqlServer::start(Engine::MariaDb),
    ))
    .await;
    assert!(!capture_outbox_log(&fixture.pool).await.contains("ERROR"));
    fixture.database.run_sql("SET GLOBAL innodb_flush_log_at_trx_commit = 2");
    let log = capture_outbox_log(&fixture.pool).await;
    assert!(log.contains("ERROR") && log.contains("innodb_flush_log_at_trx_commit is 2"), "{log}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn sqlite_synchronous_is_raised_for_transaction_and_restored() {
    let fixture = OnceFixture::<Sqlite>::new().await;
    assert!(!capture_outbox_log(&fixture.pool).await.contains("ERROR"));

    let options: SqliteConnectOptions = fixture.database.url().parse().unwrap();
    let options = options.synchronous(SqliteSynchronous::Normal);
    let pool = SqlitePoolOptions::new().max_connections(1).connect_lazy_with(options);
    fixture.send_messages([create_message_with_id(0), create_message_with_id(1)]).await;
    let consumer = fixture.create_consumer().attempts(1).once("a", &pool);
    let consumer_future = consumer.run(async |tx, message| {
        execute_sql(tx, "INSERT INTO effects SELECT synchronous FROM pragma_synchronous").await?;
        if parse_number(&message) == 1 { Err(Failure::permanent("rolled back")) } else { Ok(()) }
    });
    with_timeout(consumer_future).await.unwrap();

    // In `PRAGMA synchronous`, 3 is EXTRA and 1 is NORMAL.
    assert_eq!(fixture.query_effects(), [3]);
    let setting_query = sqlx::query_scalar::<_, i64>("PRAGMA synchronous");
    assert_eq!(setting_query.fetch_one(&pool).await.unwrap(), 1);
    let log = capture_outbox_log(&pool).await;
    assert!(log.contains("ERROR") && log.contains("PRAGMA synchronous is 1"), "{log}");
}
