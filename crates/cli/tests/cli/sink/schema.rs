//! Schema changes while a sink is running.

use super::*;

on_databases!(
    changed_column_type_applies_to_next_message,
    sink_pauses_when_not_null_column_is_omitted
);

fn changed_column_type_applies_to_next_message(engine: Option<Engine>) {
    let sink = SinkFixture::new(engine);
    sink.database.run_sql("CREATE TABLE events (id bigint, at date, note bigint)");
    let _process = sink.spawn("INSERT INTO events VALUES (?, ?, ?)", "--bind /id /at /note");
    sink.cli.run_with_stdin("send q", r#"{"id":1,"at":"2026-03-04","note":1}"#).assert_success();
    sink.wait_for_rows("events", 1);

    sink.database.run_sql(match engine {
        Some(Engine::Postgres) => {
            "ALTER TABLE events ALTER at TYPE timestamp, ALTER note TYPE text"
        }
        Some(Engine::MariaDb) => "ALTER TABLE events MODIFY at datetime, MODIFY note text",
        None => "DROP TABLE events; CREATE TABLE events (id bigint, at text, note text)",
    });
    sink.cli
        .run_with_stdin("send q", r#"{"id":2,"at":"2026-03-04 15:16:17","note":"007"}"#)
        .assert_success();
    sink.wait_for_rows("events WHERE id = 2", 1);
    let rows = sink.database.run_sql("SELECT at, note FROM events WHERE id = 2");
    assert_eq!(rows, ["2026-03-04 15:16:17\t007"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn sink_commits_no_outdated_cast_during_alter_on_postgres() {
    let sink = SinkFixture::new(Some(Engine::Postgres));
    sink.database.run_sql("CREATE TABLE events (at date, is_after_alter boolean DEFAULT false)");
    let _process = sink.spawn("INSERT INTO events (at) VALUES (?)", "--bind body --concurrency 4");
    let input = "2026-03-04 15:16:17\n".repeat(1000);
    let mut sent_count = 0;
    let mut send_messages = || {
        sink.cli.run_with_stdin("send q", &input).assert_success();
        sent_count += 1000;
    };
    send_messages();
    send_messages();
    wait_until("a row is inserted", || sink.database.count_rows("events") > 0);

    // The sleep keeps the table locked, so that transactions start while the ALTER is uncommitted.
    let alter = "ALTER TABLE events ALTER at TYPE timestamp, ALTER is_after_alter SET DEFAULT true;
                 SELECT pg_sleep(0.5)";
    std::thread::scope(|scope| {
        scope.spawn(|| sink.database.run_sql(alter));
        send_messages();
    });
    send_messages();

    sink.wait_for_rows("events", sent_count);
    let values = sink.database.run_sql("SELECT DISTINCT at FROM events WHERE is_after_alter");
    assert_eq!(values, ["2026-03-04 15:16:17"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn renamed_type_causes_no_failed_attempt_on_postgres() {
    let sink = SinkFixture::new(Some(Engine::Postgres));
    sink.database.run_sql("CREATE TYPE mood AS ENUM ('glad'); CREATE TABLE moods (m mood)");
    let _process = sink.spawn("INSERT INTO moods VALUES (?) RETURNING *", "--bind body");
    for (row_count, change) in [
        (1, "SELECT"),
        (2, "ALTER TYPE mood RENAME TO feeling"),
        (3, "ALTER TABLE moods ADD n int"),
    ] {
        sink.database.run_sql(change);
        sink.cli.run_checked("send q glad");
        sink.wait_for_rows("moods", row_count);
    }
}

/// Runs a sink whose `sql` inserts `/name` and `/n`. Asserts that the sink pauses after the
/// statement `add_column`, and resumes after the statement `add_default`.
fn assert_pause_and_resume(sink: &SinkFixture, sql: &str, add_column: &str, add_default: &str) {
    let _process = sink.spawn(sql, "--bind /name /n");
    let count_dead_letters = || sink.cli.run_jsonl("dead list q --jsonl").len();
    sink.cli.run_checked(r#"send q {"name":"a","n":null}"#);
    wait_until("the invalid message is dead-lettered", || count_dead_letters() == 1);

    sink.database.run_sql(add_column);
    // The sink must not attribute the NOT NULL error to this message, whose null is for a nullable
    // column.
    sink.cli.run_checked(r#"send q {"name":null,"n":1}"#);
    sink.wait_for_log("pauses");

    sink.database.run_sql(add_default);
    sink.wait_for_rows("t", 1);
    assert_eq!(count_dead_letters(), 1);
}

const ADD_COLUMN: &str = "ALTER TABLE t ADD added bigint NOT NULL";
const ADD_DEFAULT: &str = "ALTER TABLE t ALTER added SET DEFAULT 0";

fn sink_pauses_when_not_null_column_is_omitted(engine: Option<Engine>) {
    let (add_column, add_default) = match engine {
        Some(_) => (ADD_COLUMN, ADD_DEFAULT),
        None => (
            "DROP TABLE t; CREATE TABLE t (name, n NOT NULL, added NOT NULL)",
            "BEGIN; DROP TABLE t; CREATE TABLE t (name, n NOT NULL, added NOT NULL DEFAULT 0); COMMIT",
        ),
    };
    let sql = "INSERT INTO t (name, n) VALUES (?, ?)";
    assert_pause_and_resume(&SinkFixture::new(engine), sql, add_column, add_default);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn sink_pauses_when_any_insert_form_omits_not_null_column_on_postgres() {
    let partition_sql = "DROP TABLE t;
        CREATE TABLE t (dropped int, id text, name text, n bigint NOT NULL) PARTITION BY LIST (id);
        ALTER TABLE t DROP dropped; CREATE TABLE t_default PARTITION OF t DEFAULT";
    let procedure_sql = "CREATE PROCEDURE store(text, bigint) LANGUAGE plpgsql AS
        'BEGIN INSERT INTO t (name, n) VALUES ($1, $2); END'";
    for (setup_sql, sql) in [
        (partition_sql, "INSERT INTO t VALUES ('x', ?, ?)"),
        (
            "SELECT",
            "WITH i AS (INSERT INTO t SELECT 'x', ?, ?::bigint RETURNING n) SELECT n FROM i",
        ),
        (procedure_sql, "CALL store(?, ?)"),
    ] {
        let sink = SinkFixture::new(Some(Engine::Postgres));
        sink.database.run_sql(setup_sql);
        assert_pause_and_resume(&sink, sql, ADD_COLUMN, ADD_DEFAULT);
    }
}
