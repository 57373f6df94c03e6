//! The names that a fragment in the manual can use without importing or defining them.

pub use std::time::Duration;

pub use anyhow::Context;
pub use lina::once::Tx;
pub use lina::sqlx::{self, PgPool, Postgres};
pub use lina::{Action, Failure, FailureKind, Lina, Message};
use serde::{Deserialize, Serialize};

/// The local variables of every fragment. `FRAGMENT_START` in `build.rs` binds each field.
pub struct Variables {
    pub lina: Lina,
    pub pool: PgPool,
    pub order: Order,
}

/// The return type of every fragment, so that `?` accepts any error.
pub type FragmentResult = Result<(), Box<dyn std::error::Error>>;

// The remaining items are stubs for the reader's application code.

#[derive(Deserialize, Serialize)]
pub struct Order {
    pub number: u64,
    pub customer: String,
    pub cents: i64,
}

pub async fn ship_order(_order: &Order) -> std::io::Result<()> {
    Ok(())
}

#[derive(Debug, thiserror::Error)]
pub enum PaymentError {
    #[error("the card was declined")]
    Declined,
    #[error("the payment gateway is unreachable")]
    GatewayDown,
}

pub async fn charge_card(_order: &Order) -> Result<(), PaymentError> {
    Ok(())
}

#[derive(Deserialize, Serialize)]
pub struct FindFlight {
    pub city: String,
}

impl Action for FindFlight {
    const NAME: &str = "find-flight";
    type Output = String;
    type Error = String;
}

#[derive(Deserialize, Serialize)]
pub struct FindHotel {
    pub city: String,
}

impl Action for FindHotel {
    const NAME: &str = "find-hotel";
    type Output = String;
    type Error = String;
}

#[derive(Deserialize, Serialize)]
pub struct Withdraw {
    pub account: String,
    pub cents: i64,
}

#[derive(Deserialize, Serialize)]
pub struct Overdrawn;

impl Action for Withdraw {
    const NAME: &str = "withdraw";
    type Output = ();
    type Error = Overdrawn;
}
