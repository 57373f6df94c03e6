//! `lina tables`: prints the SQL that creates the inbox and outbox tables.

use anyhow::Result;
use clap::{Args, ValueEnum};
use lina::once::Database;
use sqlx::{MySql, Postgres, Sqlite};

use super::Exit;
use crate::output::Output;

#[derive(Args)]
pub struct TablesArgs {
    /// Database type
    kind: DatabaseKind,
}

#[derive(Clone, Copy, ValueEnum)]
enum DatabaseKind {
    Postgres,
    #[value(alias = "mariadb")]
    Mysql,
    Sqlite,
}

pub fn run_subcommand(args: &TablesArgs) -> Result<Exit> {
    let mut output = Output::open_stdout()?;
    let schema_sql = match args.kind {
        DatabaseKind::Postgres => Postgres::TABLES,
        DatabaseKind::Mysql => MySql::TABLES,
        DatabaseKind::Sqlite => Sqlite::TABLES,
    };
    output.write_line(schema_sql.trim_end())?;
    output.flush()?;
    Ok(Exit::Success)
}
