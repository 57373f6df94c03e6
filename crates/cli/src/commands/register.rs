//! `lina register`: keeps a node registered in etcd while it is healthy.

use anyhow::Result;
use clap::Args;
use lina::Lina;

use super::Exit;

#[derive(Args)]
pub struct RegisterArgs {
    /// URL of the node's primary, followed by those of its backups; credentials are used for the
    /// health check and are not stored in etcd
    #[arg(required = true, value_name = "URL")]
    urls: Vec<String>,
    /// Ring (a set of nodes that queues are sharded across) to join
    #[arg(long, value_name = "NAME", default_value = "default")]
    ring: String,
}

pub async fn run_subcommand(lina: Lina, args: RegisterArgs) -> Result<Exit> {
    let stop = crate::signals::install_stop_handler()?;
    lina.register(&args.ring, &args.urls, stop.cancelled_owned()).await?;
    Ok(Exit::Success)
}
