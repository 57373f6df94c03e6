//! `lina declare`: creates a queue, topic or subscription.

use anyhow::Result;
use clap::{Args, ValueEnum};
use lina::{Lina, Order};

use super::Exit;
use crate::value_parsers::parse_queue_name;

#[derive(Args)]
pub struct DeclareArgs {
    /// Queue name, topic:NAME or topic:NAME/SUBSCRIPTION
    #[arg(value_parser = parse_queue_name)]
    destination: String,
    /// Delivery order, if the broker supports it [default: fifo]
    #[arg(long)]
    order: Option<OrderArg>,
}

#[derive(Clone, Copy, ValueEnum)]
enum OrderArg {
    Fifo,
    Lifo,
    Priority,
}

pub async fn run_subcommand(lina: Lina, args: DeclareArgs) -> Result<Exit> {
    let order = args.order.map(|order| match order {
        OrderArg::Fifo => Order::Fifo,
        OrderArg::Lifo => Order::Lifo,
        OrderArg::Priority => Order::Priority,
    });
    lina.declare(&args.destination, order).await?;
    Ok(Exit::Success)
}
