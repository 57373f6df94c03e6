//! Parallel actions: scatter-gather requests over a queue, with ordered results and one deadline.
//!
//! ```
//! use std::time::Duration;
//! use lina::{Action, Lina};
//!
//! #[derive(serde::Serialize, serde::Deserialize)]
//! struct Halve(u32);
//!
//! impl Action for Halve {
//!     const NAME: &str = "halve";
//!     type Output = u32;
//!     type Error = String;
//! }
//!
//! # #[tokio::main] async fn main() -> lina::Result<()> {
//! let lina = Lina::builder().broker("memory:").open().await?;
//! let worker = lina.worker("sums").on(async |Halve(number)| {
//!     if number % 2 == 0 { Ok(number / 2) } else { Err(format!("{number} is odd")) }
//! });
//! tokio::spawn(worker.run());
//!
//! let outcomes = lina.caller("sums").send_all([Halve(8), Halve(5)], Duration::from_secs(30)).await?;
//! assert_eq!(outcomes[0].result.as_ref().ok(), Some(&4));
//! assert!(outcomes[1].result.is_err());
//! # Ok(()) }
//! ```

mod batch;
mod call;
mod caller;
mod node_cache;
mod node_channel;
mod outcome;
mod replier;
mod reply_dispatcher;
pub(crate) mod wire;
mod worker;

use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use batch::{ActionBatch, BatchResults, ResultKey};
pub use caller::Caller;
pub(crate) use caller::create_caller;
/// The type of the streams that a [`Caller`] returns.
pub use futures_util::stream::BoxStream;
pub use outcome::{ActionError, ActionResult, Outcome};
#[cfg(feature = "once")]
pub(crate) use replier::{DeadlineExceeded, Replier, create_failure_reply, run_with_deadline};
#[cfg(feature = "once")]
pub(crate) use worker::Handlers;
pub use worker::Worker;
pub(crate) use worker::create_worker;

/// A request that a caller sends to a worker. The action, its output and its error are serialized
/// as JSON.
pub trait Action: Serialize + DeserializeOwned + Send + 'static {
    /// Workers select the handler by this name, so it should not change.
    const NAME: &str;
    /// The value that the handler returns on success.
    type Output: Serialize + DeserializeOwned + Send + 'static;
    /// The value that the handler returns on failure.
    type Error: Serialize + DeserializeOwned + Send + 'static;

    /// Within one call, actions with the same order id run sequentially, in list order.
    fn order_id(&self) -> Option<String> {
        None
    }

    /// On a priority queue, actions with a higher value start first.
    fn priority(&self) -> Option<u8> {
        None
    }
}

tokio::task_local! {
    /// The deadline of the request that the current task is handling.
    static DEADLINE: Option<Instant>;
}

/// Returns an upper bound on the time until the caller's deadline. It is `None` outside an action's
/// handler, and for a request with no deadline.
///
/// At the deadline the handler is cancelled, and the calls that it has made time out.
pub fn time_left() -> Option<Duration> {
    let deadline = DEADLINE.try_with(|deadline| *deadline).ok()??;
    Some(deadline.saturating_duration_since(Instant::now()))
}

/// Returns the name of an action's queue under the setting `queue_per_action`.
fn format_action_queue(base_queue: &str, action_name: &str) -> String {
    format!("{base_queue}.{action_name}")
}
