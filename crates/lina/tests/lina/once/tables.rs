//! Creating Lina's tables, and checking their schema version.

use futures_util::future::join_all;
use lina::ErrorKind;
use lina::once::Store;

use super::*;

define_database_tests! {
    all:
        concurrent_replicas_create_tables_once,
        exported_ddl_is_sufficient_when_table_creation_is_disabled,
        newer_schema_version_is_rejected_and_not_modified,
        golden_version_1_inbox_and_outbox_rows_are_read;
    servers:
        wrong_password_fails_startup_and_is_not_in_error
}

async fn concurrent_replicas_create_tables_once<DB: TestDatabase>() {
    for _ in 0..3 {
        let fixture = OnceFixture::<DB>::new().await;
        let spawn_replica = |_| {
            let consumer = fixture.create_consumer().until_idle(SETTLE_DELAY * 10).limit(0);
            tokio::spawn(
                consumer.once("a", create_pool::<DB>(&fixture.database.url())).run(insert_effect),
            )
        };
        for result in join_all((0..8).map(spawn_replica)).await {
            result.unwrap().unwrap();
        }

        assert_eq!(fixture.database.count_rows("lina_version"), 1);
        assert_eq!(fixture.database.count_rows("lina_consumers"), 1);
    }
}

async fn exported_ddl_is_sufficient_when_table_creation_is_disabled<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    fixture.send_messages([create_message_with_id(0)]).await;
    let run_consumer = || {
        fixture
            .create_consumer()
            .once("a", Store::from(&fixture.pool).create_tables(false))
            .run(insert_effect)
    };
    let error = run_consumer().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Database, "{error}");
    assert!(error.to_string().contains("lina_version"), "{error}");

    fixture.database.run_sql(DB::TABLES);
    run_consumer().await.unwrap();
    assert_eq!(fixture.query_effects(), [0]);
}

async fn newer_schema_version_is_rejected_and_not_modified<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    fixture
        .database
        .run_sql("CREATE TABLE lina_version (version bigint); INSERT INTO lina_version VALUES (2)");
    let error =
        fixture.create_consumer().once("a", &fixture.pool).run(insert_effect).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NewerFormat);
    assert_eq!(fixture.database.query_integers("SELECT version FROM lina_version"), [2]);
}

async fn golden_version_1_inbox_and_outbox_rows_are_read<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    fixture.database.run_sql(match DB::ENGINE {
        Some(Engine::Postgres) => include_str!("../../golden/tables-1/postgres.sql"),
        Some(Engine::MariaDb) => include_str!("../../golden/tables-1/mysql.sql"),
        None => include_str!("../../golden/tables-1/sqlite.sql"),
    });

    // The golden inbox already contains the ids of messages 0 and 2.
    fixture
        .send_messages([
            create_message_with_id(0),
            create_message_with_id(1),
            create_numbered_message(2).with_id("x".repeat(300)),
        ])
        .await;
    let lina = open_unisolated("test", fixture.harness.broker().clone()).await;
    lina.consumer("q")
        .until_idle(SETTLE_DELAY)
        .once("a", &fixture.pool)
        .run(insert_effect)
        .await
        .unwrap();
    assert_eq!(fixture.query_effects(), [1]);

    let outbox_message = fixture.harness.sent("out").remove(0);
    assert_eq!(outbox_message.id(), Some(&"m".into()));
    assert_eq!(outbox_message.key(), Some("k"));
    assert_eq!(parse_number(&outbox_message), 7);
}

async fn wrong_password_fails_startup_and_is_not_in_error<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    fixture.send_messages([create_message_with_id(0)]).await;
    let wrong_password_pool =
        create_pool::<DB>(&fixture.database.url().replace("hunter2", "hunter3"));
    let error = fixture
        .harness
        .lina()
        .consumer("q")
        .once("a", wrong_password_pool)
        .run(insert_effect)
        .await
        .unwrap_err();
    assert!(
        error.to_string().contains("password") && !error.to_string().contains("hunter"),
        "{error}"
    );
    assert_eq!(get_ready_count(fixture.harness.lina(), "q").await, 1);
}
