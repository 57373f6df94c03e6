//! Invalid database URLs, and databases that are down or read-only when a sink starts.

use lina_testbed::{SqlServer, find_free_port};
use rustix::process::Signal;

use super::*;

const SINK_ARGUMENTS: &str = "sink q --name s --sql SELECT(1)";

#[test]
fn unknown_url_option_is_rejected_with_replacement() {
    let cli = CliFixture::new();
    let port = find_free_port();
    for (scheme, option, expected) in [
        ("postgres", "currentSchema=app", "\"currentSchema\"; use options=-csearch_path=SCHEMA"),
        ("postgres", "ssl=true", "use sslmode=verify-full"),
        ("postgresql", "ApplicationName=x", "use application_name"),
        ("postgres", "options[x=1", "the options are sslmode, "),
        ("mysql", "useSSL=true", "use ssl-mode=verify_identity"),
        ("mariadb", "user=ann", "use USER:PASSWORD@"),
    ] {
        cli.run(&format!("{SINK_ARGUMENTS} --database {scheme}://127.0.0.1:{port}/d?{option}"))
            .assert_exit(1, expected);
    }
    cli.run(&format!("{SINK_ARGUMENTS} --database sqlite:d?ssl=true")).assert_exit(1, "`ssl`");
    cli.run(&format!("{SINK_ARGUMENTS} --database jdbc:mysql://127.0.0.1:{port}"))
        .assert_exit(2, "mysql://USER");
}

#[test]
fn database_url_error_contains_no_part_of_password() {
    let cli = CliFixture::new();
    let host = format!("127.0.0.1:{}", find_free_port());
    let mut urls = vec![
        format!("postgres://{host}/d?password=hunter&secret=1"),
        format!("postgres://{host}/d?password=hunter#secret"),
        format!("postgres:ann:secret@x?host=127.0.0.1&port={}", find_free_port()),
    ];
    for separator in ["/", "?", "#", &format!("@{host}/")] {
        for scheme in ["postgres", "mysql"] {
            urls.push(format!(
                "{scheme}://127.0.0.1:{}{separator}secret@{host}/d",
                find_free_port()
            ));
        }
    }

    for url in urls {
        let output =
            cli.run(&format!("{SINK_ARGUMENTS} --database {url}")).assert_exit(1, "URL is invalid");
        assert_not_contains(&output.stderr, "hunter");
        assert_not_contains(&output.stderr, "secret");
    }
}

#[test]
fn wait_for_database_ends_on_signal_or_idle_timeout() {
    let sink = SinkFixture::new(None);
    let options = format!("--bind body --database postgres://127.0.0.1:{}/d", find_free_port());
    sink.run("SELECT $1", &options).assert_exit(1, "cannot connect to the database");

    let mut process = sink.spawn("SELECT $1", &options);
    sink.wait_for_log("cannot connect to the database");
    process.send_signal(Signal::TERM);
    assert_eq!(process.wait_for_exit(), Some(0));
}

/// Returns the statement that makes new sessions on `engine` read-only or writable.
fn format_read_only_sql(engine: Engine, is_read_only: bool) -> String {
    match engine {
        Engine::Postgres => format!(
            "BEGIN READ WRITE; ALTER ROLE lina SET default_transaction_read_only = {is_read_only}; COMMIT"
        ),
        Engine::MariaDb => format!("SET GLOBAL tx_read_only = {is_read_only}"),
    }
}

fn assert_sink_waits_for_writable_database(engine: Engine) {
    let server = SqlServer::start(engine);
    let sink = SinkFixture::with_database(Database::create_on_server(server.clone()), Some(engine));
    sink.cli.run_checked("send q 1");

    server.kill();
    let process = sink.spawn(INSERT_SQL, "--bind id key body");
    sink.wait_for_log("cannot connect to the database");
    server.restart();
    sink.wait_for_rows("t", 1);
    drop(process);

    sink.database.run_sql(&format_read_only_sql(engine, true));
    let _process = sink.spawn(INSERT_SQL, "--bind id key body");
    sink.cli.run_checked("send q 2");
    wait_until("a write fails", || {
        sink.cli.read_file("log").to_lowercase().replace('-', " ").contains("read only")
    });
    sink.database.run_sql(&format_read_only_sql(engine, false));
    sink.wait_for_rows("t", 2);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn sink_waits_while_postgres_is_down_or_read_only() {
    assert_sink_waits_for_writable_database(Engine::Postgres);
}

#[test]
#[ignore = "needs MariaDB"]
fn sink_waits_while_mariadb_is_down_or_read_only() {
    assert_sink_waits_for_writable_database(Engine::MariaDb);
}
