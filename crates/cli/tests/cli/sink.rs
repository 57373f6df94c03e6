//! `lina sink` on each database.

mod schema;
mod startup;
mod values;

use std::process::Command;

use lina_testbed::{Database, Engine, wait_until};
use serde_json::{Value, json};

use crate::support::*;

const INSERT_SQL: &str = "INSERT INTO t VALUES (?, ?, ?)";

/// A database with the table `t`, and a directory in which to run `lina sink` on the queue `q`.
struct SinkFixture {
    cli: CliFixture,
    database: Database,
    /// `None` selects SQLite.
    engine: Option<Engine>,
}

impl SinkFixture {
    fn new(engine: Option<Engine>) -> Self {
        Self::with_database(Database::new(engine), engine)
    }

    fn with_database(database: Database, engine: Option<Engine>) -> Self {
        database.run_sql(
            "CREATE TABLE t (id varchar(50), name varchar(200), n bigint NOT NULL, CHECK (n >= 0))",
        );
        Self { cli: CliFixture::new(), database, engine }
    }

    /// Creates a `lina sink` command. `sql` uses `?` placeholders, which become `$N` on PostgreSQL.
    fn create_command(&self, sql: &str, options: &str) -> Command {
        let mut sql = sql.to_owned();
        if self.engine == Some(Engine::Postgres) {
            for number in 1..10 {
                sql = sql.replacen('?', &format!("${number}"), 1);
            }
        }

        let mut command =
            self.cli.create_command(&format!("sink q --name s --backoff 1ms {options}"));
        command.args(["--sql", &sql]).env("LINA_DATABASE", self.database.url());
        command
    }

    /// Starts a sink that dead-letters on the first failure, and writes its stderr to the file `log`.
    fn spawn(&self, sql: &str, options: &str) -> ChildProcess {
        let mut command = self.create_command(sql, &format!("{options} --attempts 1"));
        let log = std::fs::File::create(self.cli.path("log")).unwrap();
        ChildProcess::spawn(command.stderr(log))
    }

    fn wait_for_log(&self, fragment: &str) {
        let description = format!("the log contains {fragment:?}");
        wait_until(&description, || self.cli.read_file("log").contains(fragment));
    }

    /// `from_clause` is a table name and an optional `WHERE` clause.
    fn wait_for_rows(&self, from_clause: &str, row_count: i64) {
        let description = format!("the row count of {from_clause} is {row_count}");
        wait_until(&description, || self.database.count_rows(from_clause) == row_count);
    }

    /// Runs a sink until it fails or the queue is idle.
    fn run(&self, sql: &str, options: &str) -> CommandOutput {
        run_command(&mut self.create_command(sql, &format!("--idle 300ms {options}")))
    }
}

/// Returns a line for `send --jsonl` whose body has `name` at `/who/0/a~1b` and `number` at `/n`.
fn format_message_line(id: &str, name: Value, number: Value) -> String {
    format!("{}\n", json!({"id": id, "body": {"who": [{"a/b": name}], "n": number}}))
}

fn sink_binds_text_verbatim_and_dead_letters_only_invalid_messages(engine: Option<Engine>) {
    let sink = SinkFixture::new(engine);
    let injection = r#"é'); DROP TABLE t; -- \ $1 ? ""#;
    let lines = [
        format_message_line("a", json!(injection), json!(9_007_199_254_740_993_i64)),
        r#"{"id":"no-json","body":"{oops"}"#.to_owned() + "\n",
        r#"{"id":"no-pointer","body":{"n":1}}"#.to_owned() + "\n",
        format_message_line("negative", json!("x"), json!(-1)),
        format_message_line("null", json!("x"), json!(null)),
        format_message_line("a", json!("a duplicate"), json!(1)),
        format_message_line("b", json!({"x": [1.5]}), json!("12")),
    ];
    sink.cli.run_with_stdin("send q --jsonl", lines.concat()).assert_success();

    sink.run(INSERT_SQL, "--bind id --bind /who/0/a~1b --bind /n")
        .assert_exit(0, "committed 2 messages, and skipped 1");
    let rows = sink.database.run_sql("SELECT * FROM t ORDER BY id");
    assert_eq!(rows, [format!("a\t{injection}\t9007199254740993"), "b\t{\"x\":[1.5]}\t12".into()]);

    let dead_letters = sink.cli.run_jsonl("dead list q --jsonl");
    let expected_reasons = ["not json", "no value at /who/0/a~1b", "constraint", "null"];
    assert_eq!(dead_letters.len(), expected_reasons.len());
    for (dead_letter, expected_reason) in dead_letters.iter().zip(expected_reasons) {
        assert_contains(&dead_letter["reason"].as_str().unwrap().to_lowercase(), expected_reason);
        assert_eq!(dead_letter["attempts"], 1, "{dead_letter}");
    }
}

fn sink_exits_before_consuming_when_sql_or_options_are_invalid(engine: Option<Engine>) {
    let sink = SinkFixture::new(engine);
    sink.cli.run_checked("send q 1");

    sink.run("INSERT INTO nowhere VALUES (?)", "--bind body").assert_exit(1, "nowhere");
    sink.run("INSRET INTO t", "--bind body").assert_exit(1, "syntax");
    match engine {
        Some(Engine::Postgres) => sink
            .run("INSERT INTO t (id) VALUES (?) ON CONFLICT (id) DO NOTHING", "--bind id")
            .assert_exit(1, "unique"),
        Some(Engine::MariaDb) => sink
            .run("DELETE FROM t WHERE id = ?; DROP TABLE t", "--bind id")
            .assert_exit(1, "syntax"),
        None => {
            sink.run("INSERT INTO t (id) VALUES (:id)", "--bind id").assert_exit(1, "placeholders")
        }
    };

    sink.run(INSERT_SQL, "--bind id body").assert_exit(1, "as placeholders (3), found 2");
    sink.run(INSERT_SQL, "--bind id key amount").assert_exit(2, "JSON pointer");
    sink.run(INSERT_SQL, "--bind id key body --no-create-tables").assert_exit(1, "lina_version");
    sink.run(INSERT_SQL, "--bind id key body --database oracle://x").assert_exit(2, "postgres://");

    let invalid_url =
        sink.database.url().replace("hunter2", "hunter3").replace("test.db", "none.db");
    let output = sink.run(INSERT_SQL, &format!("--bind id key body --database {invalid_url}"));
    let expected = if engine.is_some() { "password" } else { "unable to open" };
    assert_not_contains(&output.assert_exit(1, expected).stderr, "hunter");
    assert_eq!(sink.cli.get_broker_field("q", "ready"), 1);

    let dialect = match engine {
        Some(Engine::Postgres) => "postgres",
        Some(Engine::MariaDb) => "mysql",
        None => "sqlite",
    };
    sink.database.run_sql(&sink.cli.run_checked(&format!("tables {dialect}")));
    sink.run(INSERT_SQL, "--bind id key body --no-create-tables")
        .assert_exit(0, "committed 1 message");
}

fn sink_inserts_each_row_once_when_killed_repeatedly(engine: Option<Engine>) {
    let sink = SinkFixture::new(engine);
    let options = "--bind header:h key body --id-from body --concurrency 3";
    sink.cli
        .run_with_stdin("send q --header h=x", format_numbers(0..6000).repeat(2))
        .assert_success();

    for min_row_count in [1, 1000, 3000] {
        let _process = ChildProcess::spawn(&mut sink.create_command(INSERT_SQL, options));
        wait_until("enough rows are inserted", || sink.database.count_rows("t") >= min_row_count);
    }

    sink.run(INSERT_SQL, options).assert_success();
    assert_eq!(
        sink.database.run_sql("SELECT count(*), count(DISTINCT n), min(id) FROM t"),
        ["6000\t6000\tx"]
    );
    assert_eq!(sink.cli.get_broker_field("q", "ready"), 0);
}

fn sink_pauses_while_table_is_missing(engine: Option<Engine>) {
    let sink = SinkFixture::new(engine);
    let _process = sink.spawn(INSERT_SQL, "--bind id key body");
    sink.cli.run_checked("send q 1");
    sink.wait_for_rows("t", 1);

    sink.database.run_sql("ALTER TABLE t RENAME TO renamed");
    sink.cli.run_checked("send q 2");
    sink.wait_for_log("pauses");

    sink.database.run_sql("ALTER TABLE renamed RENAME TO t");
    sink.wait_for_rows("t", 2);
}

/// Generates one module per database, with one test per case. Each case takes an `Option<Engine>`.
macro_rules! on_databases {
    ($($case:ident),*) => {
        on_databases!(sqlite, None, cfg(test): $($case),*);
        on_databases!(postgres, Some(super::Engine::Postgres), ignore = "needs PostgreSQL": $($case),*);
        on_databases!(mariadb, Some(super::Engine::MariaDb), ignore = "needs MariaDB": $($case),*);
    };
    ($module:ident, $engine:expr, $attribute:meta: $($case:ident),*) => {
        mod $module {$(
            #[test]
            #[$attribute]
            fn $case() {
                super::$case($engine);
            }
        )*}
    };
}
use on_databases;

on_databases!(
    sink_binds_text_verbatim_and_dead_letters_only_invalid_messages,
    sink_exits_before_consuming_when_sql_or_options_are_invalid,
    sink_inserts_each_row_once_when_killed_repeatedly,
    sink_pauses_while_table_is_missing
);

#[test]
#[ignore = "needs PostgreSQL"]
fn sink_casts_values_to_column_types_on_postgres() {
    let sink = SinkFixture::new(Some(Engine::Postgres));
    sink.database.run_sql(
        "CREATE TYPE mood AS ENUM ('glad');
         CREATE TABLE typed (a numeric, b date, c boolean, d jsonb, e bytea, f char(3), g mood, h jsonb)",
    );
    let body =
        r#"{"a":12345678901234567890.10,"b":"2020-02-29","c":true,"d":"s","f":"abc","g":"glad"}"#;
    let bodies = [body.to_owned(), body.replace("abc", "abcd"), body.replace("29", "30")];
    sink.cli.run_with_stdin("send q", bodies.join("\n")).assert_success();

    let sql = "INSERT INTO typed VALUES (?, ?, ?, ?, ?, ?, ?, ?)";
    sink.run(sql, "--bind /a /b /c /d body /f /g body").assert_exit(0, "committed 1 message");
    let row = sink.database.run_sql("SELECT a, b, c, d, length(e), f, g, h->>'g' FROM typed");
    assert_eq!(
        row,
        [format!("12345678901234567890.10\t2020-02-29\tt\t\"s\"\t{}\tabc\tglad\tglad", body.len())]
    );
    let dead_letters = sink.cli.run_checked("dead list q");
    assert_contains(&dead_letters, "value too long");
    assert_contains(&dead_letters, "out of range");
}

#[test]
#[ignore = "needs MariaDB"]
fn sink_compares_number_with_text_column_as_text_on_mariadb() {
    let sink = SinkFixture::new(Some(Engine::MariaDb));
    // In a numeric comparison, MariaDB would convert 'Ann' to 0 and update both rows.
    sink.database.run_sql("INSERT INTO t VALUES ('a', 'Ann', 0), ('b', '0', 0)");
    sink.cli.run_checked(r#"send q {"name":0,"on":true}"#);
    sink.run("UPDATE t SET n = ? WHERE name = ?", "--bind /on /name")
        .assert_exit(0, "committed 1 message");
    assert_eq!(sink.database.query_integers("SELECT n FROM t ORDER BY id"), [0, 1]);
}
