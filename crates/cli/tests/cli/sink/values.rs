//! Conversion of JSON values whose syntax differs from the database's syntax.

use super::*;

on_databases!(json_with_bom_and_whole_decimal_are_stored);

fn json_with_bom_and_whole_decimal_are_stored(engine: Option<Engine>) {
    let sink = SinkFixture::new(engine);
    let json_type = match engine {
        Some(Engine::Postgres) => "jsonb",
        Some(Engine::MariaDb) => "json",
        None => "text CHECK (json_valid(document) AND document NOT LIKE char(65279) || '%')",
    };
    sink.database.run_sql(&format!("CREATE TABLE documents (n bigint, document {json_type})"));
    let body = "\u{FEFF}{\"n\": 42.0}";
    sink.cli.run_with_stdin("send q --jsonl", json!({ "body": body }).to_string()).assert_success();
    sink.run("INSERT INTO documents VALUES (?, ?)", "--bind /n body")
        .assert_exit(0, "committed 1 message");
    assert_eq!(sink.database.run_sql("SELECT * FROM documents"), ["42\t{\"n\": 42.0}"]);

    // A text column stores the body unchanged.
    sink.cli.run_with_stdin("send q --jsonl", json!({ "body": body }).to_string()).assert_success();
    sink.run(INSERT_SQL, "--bind /n body /n").assert_exit(0, "committed 1 message");
    assert_eq!(sink.database.run_sql("SELECT * FROM t"), [format!("42.0\t{body}\t42")]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn sink_stores_json_arrays_in_array_columns_on_postgres() {
    let sink = SinkFixture::new(Some(Engine::Postgres));
    sink.database.run_sql(
        "CREATE DOMAIN code AS varchar(3);
         CREATE TABLE arrays (a text[], b int[], c jsonb[], d bytea[], e date[], f int[], g code, h bigint)",
    );
    let texts = json!(["a,b", "\"{\\}", "NULL", null, "", " é "]);
    let body = json!({
        "a": texts, "b": [[1, 2.0], [null, -4]], "c": [[1], {"k": "v"}, "s"], "d": ["\\x"], "e": [],
        "f": "{1,2}", "g": "abc", "h": "H",
    });
    let body = body.to_string().replace("\"H\"", "9007199254740993.0");
    let invalid_bodies = [body.replace("2.0", "2.5"), body.replace("abc", "abcd")];
    sink.cli
        .run_with_stdin("send q", format!("{body}\n{}", invalid_bodies.join("\n")))
        .assert_success();

    let sql = "INSERT INTO arrays VALUES (?, ?, ?, ?, ?, ?, ?, ?)";
    sink.run(sql, "--bind /a /b /c /d /e /f /g /h").assert_exit(0, "committed 1 message");
    let row =
        sink.database.run_sql("SELECT to_json(a), b, to_json(c), d[1], e, f, g, h FROM arrays");
    let expected =
        "{{1,2},{NULL,-4}}\t[[1],{\"k\": \"v\"},\"s\"]\t\\x5c78\t{}\t{1,2}\tabc\t9007199254740993";
    assert_eq!(row, [format!("{texts}\t{expected}")]);
    assert_eq!(sink.cli.run_jsonl("dead list q --jsonl").len(), 2);
}
