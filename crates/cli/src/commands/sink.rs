//! `lina sink`: runs an SQL statement exactly once for each message.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use lina::once::{Store, Tx, classify_error};
use lina::{Error, ErrorKind, Failure, Lina, Message};
use sqlx::pool::PoolOptions;
use sqlx::{Connection, MySql, Postgres, Sqlite};

use super::Exit;
use crate::consumer_args::ConsumerArgs;
use crate::formatting::format_message_count;
use crate::output::print_status;
use crate::progress::Progress;
use crate::statement::database_url::{MYSQL_OPTIONS, POSTGRES_OPTIONS};
use crate::statement::{Field, SinkDatabase, Statement, format_sql_error};
use crate::value_parsers::parse_duration;

const INVALID_URL_MESSAGE: &str = "the database URL is invalid";
const VALIDATION_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_STATEMENT_TIMEOUT: Duration = Duration::from_secs(60);
const POOL_CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
#[command(
    after_help = "FIELD is id, key, body, header:NAME, or a JSON pointer into the body, such \
    as /customer/name. The default --timeout is 60s."
)]
pub struct SinkArgs {
    /// Name of this sink in the inbox (the table of handled message ids); all replicas must use the
    /// same name
    #[arg(long)]
    name: String,
    /// Database URL: postgres://…, mysql://… or sqlite:PATH
    #[arg(long, env = "LINA_DATABASE", hide_env_values = true, value_name = "URL")]
    database: String,
    /// One SQL statement; placeholders are $1, $2, … on PostgreSQL, and ? on MySQL and SQLite
    #[arg(long, value_name = "STATEMENT", allow_hyphen_values = true)]
    sql: String,
    /// Message field to bind to the next placeholder; can be repeated
    #[arg(long = "bind", value_name = "FIELD", num_args = 1..)]
    binds: Vec<Field>,
    /// Field that holds the message id, for senders that do not set an id
    #[arg(long, value_name = "FIELD")]
    id_from: Option<Field>,
    /// How long to keep handled ids; an older message is dead-lettered (moved to the queue
    /// QUEUE.dead) [default: forever]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    retention: Option<Duration>,
    /// Maximum number of messages per transaction
    #[arg(long, default_value_t = 256, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    batch: u16,
    /// Fail instead of creating Lina's tables if they are missing; `lina tables` prints their SQL
    #[arg(long)]
    no_create_tables: bool,
    #[command(flatten)]
    consumer: ConsumerArgs,
}

pub async fn run_subcommand(lina: Lina, args: SinkArgs) -> Result<Exit> {
    match args.database.split_once(':').map(|(scheme, _)| scheme) {
        Some("postgres" | "postgresql") => {
            POSTGRES_OPTIONS.check_url(&args.database).context(INVALID_URL_MESSAGE)?;
            run_sink::<Postgres>(lina, args).await
        }
        Some("mysql" | "mariadb") => {
            MYSQL_OPTIONS.check_url(&args.database).context(INVALID_URL_MESSAGE)?;
            run_sink::<MySql>(lina, args).await
        }
        Some("sqlite") => run_sink::<Sqlite>(lina, args).await,
        _ => {
            print_status!(
                "invalid --database: expected postgres://USER:PASSWORD@HOST:PORT/DATABASE, \
                 mysql://USER:PASSWORD@HOST:PORT/DATABASE or sqlite:PATH, with no prefix such as \
                 jdbc: and no driver name"
            );
            Ok(Exit::UsageError)
        }
    }
}

async fn run_sink<DB: SinkDatabase>(lina: Lina, mut args: SinkArgs) -> Result<Exit> {
    let connect_options: <DB::Connection as Connection>::Options =
        args.database.parse().map_err(|error| anyhow!("{INVALID_URL_MESSAGE}: {error}"))?;
    ensure!(!args.sql.trim().is_empty(), "--sql is empty; expected one SQL statement");
    let statement = Arc::new(Statement::new(&args.sql, args.binds));

    let stop = crate::signals::install_stop_handler()?;
    let pool = PoolOptions::<DB>::new()
        .max_connections(args.consumer.resolve_concurrency(&lina).into())
        .connect_lazy_with(connect_options.clone());
    let store = Store::new(pool.clone()).create_tables(!args.no_create_tables).relay(false);

    args.consumer.set_default_timeout(&lina, DEFAULT_STATEMENT_TIMEOUT);
    let consumer = args.consumer.create_consumer(&lina, &stop);
    let mut once = consumer.once(&args.name, store).batch(args.batch.into());
    if let Some(retention) = args.retention {
        once = once.retention(retention);
    }
    if let Some(id_field) = args.id_from {
        once = once.id_from(move |message| id_field.read_id(message));
    }
    let statement_to_validate = statement.clone();
    once = once.startup_check(move || {
        validate_statement::<DB>(connect_options.clone(), statement_to_validate.clone())
    });

    let counts = once.counts();
    let consumer_future =
        once.run(async move |tx: &mut Tx<DB>, message: Message| -> Result<(), Failure> {
            statement.execute_for_message(tx, &message).await
        });
    let show_progress = async {
        let mut progress = Progress::new("committed", None);
        loop {
            progress.set_position(counts.handled());
            tokio::time::sleep(PROGRESS_INTERVAL).await;
        }
    };
    tokio::select! {
        result = consumer_future => result?,
        () = show_progress => {}
    }

    let _ = tokio::time::timeout(POOL_CLOSE_TIMEOUT, pool.close()).await;
    let messages = format_message_count(counts.handled());
    let duplicate_count = counts.duplicates();
    print_status!("committed {messages}, and skipped {duplicate_count} as duplicates");
    Ok(Exit::Success)
}

/// Uses a dedicated connection, because a pool would retry a failed connect and hide its cause.
async fn validate_statement<DB: SinkDatabase>(
    connect_options: <DB::Connection as Connection>::Options,
    statement: Arc<Statement>,
) -> lina::Result<()> {
    let validation = async {
        let mut connection =
            DB::Connection::connect_with(&connect_options).await.map_err(|error| {
                let kind = match &error {
                    // rustls reports a rejected certificate as an I/O error.
                    sqlx::Error::Io(cause) if cause.kind() == std::io::ErrorKind::InvalidData => {
                        ErrorKind::Database
                    }
                    _ => classify_error::<DB>(&error),
                };
                Error::new(kind, format_sql_error(&error)).context("cannot connect to the database")
            })?;
        let result = statement.validate_sql::<DB>(&mut connection).await;
        let _ = connection.close().await;
        result
    };
    tokio::time::timeout(VALIDATION_TIMEOUT, validation).await.unwrap_or_else(|_| {
        let text = format_args!("the database did not respond within {VALIDATION_TIMEOUT:?}");
        Err(Error::new(ErrorKind::Unreachable, text))
    })
}
