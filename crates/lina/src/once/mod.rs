//! Exactly-once effects on an SQL database, with a transactional inbox and outbox.
//!
//! [`Consumer::once`](crate::Consumer::once) performs three steps in one local transaction. It
//! inserts the message's id into an inbox table, runs the handler, and stores the messages that the
//! handler sends in an outbox table. The message is acknowledged after the commit. A duplicate is
//! skipped, because its id is already in the inbox.
//!
//! ```
//! # #[cfg(feature = "postgres")]
//! # async fn example(lina: lina::Lina, pool: lina::sqlx::PgPool) -> lina::Result<()> {
//! use lina::{Message, sqlx};
//!
//! lina.consumer("orders")
//!     .once("billing", pool)
//!     .run(async |tx, message| {
//!         let (customer, cents): (String, i64) = message.parse_json()?;
//!         sqlx::query("UPDATE accounts SET owed = owed + $1 WHERE customer = $2")
//!             .bind(cents)
//!             .bind(&customer)
//!             .execute(tx.connection())
//!             .await?;
//!         tx.send("invoices", Message::json(&cents)?.with_key(customer))?;
//!         Ok(())
//!     })
//!     .await
//! # }
//! ```

mod batch_sizer;
mod consumer;
mod database_context;
mod error;
mod inbox;
mod lease;
mod outbox;
mod outbox_table;
mod queue_column;
mod registry;
mod relay;
mod retention;
mod runner;
mod schema;
mod sql;
mod sql_text;
mod stats;
mod store;
mod tx;
mod worker;

pub use consumer::Once;
pub use outbox::Outbox;
pub(crate) use outbox::open_outbox;
pub(crate) use registry::DatabaseRegistry;
pub use sql::{Database, classify_error, is_schema_mismatch};
pub use sql_text::{get_sql_token_len, insert_omits_column};
pub use stats::OnceStats;
pub use store::Store;
pub use tx::{Tx, TxFn, handler};
pub use worker::OnceWorker;
