//! One call with actions of several types.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use lina_core::{Error, Message, Result};

use super::call::Call;
use super::wire::{self, RawResult};
use super::{Action, ActionResult, Caller};

/// A list of actions of several types, which are sent in one call. [`Caller::mix`] creates it.
///
/// ```
/// # use lina::{Action, actions::Caller};
/// # async fn example(caller: Caller, flight: impl Action, hotel: impl Action) -> lina::Result<()> {
/// let mut batch = caller.mix();
/// let flight_key = batch.add(&flight);
/// let hotel_key = batch.add(&hotel);
///
/// let mut results = batch.send_all(std::time::Duration::from_secs(2)).await?;
/// let flight_result = results.take(flight_key);
/// let hotel_result = results.take(hotel_key);
/// # Ok(()) }
/// ```
#[must_use]
pub struct ActionBatch {
    caller: Caller,
    /// A random number, which lets [`BatchResults::take`] detect a key from another batch.
    id: u64,
    /// The name of each action, with its request or its encoding error.
    requests: Vec<(&'static str, Result<Message>)>,
}

/// Identifies the result of one action in [`BatchResults`].
#[must_use]
pub struct ResultKey<A> {
    batch_id: u64,
    index: usize,
    action: PhantomData<fn() -> A>,
}

/// The results of an [`ActionBatch`].
pub struct BatchResults {
    batch_id: u64,
    /// An element is `None` once it has been taken.
    results: Vec<Option<RawResult>>,
}

impl ActionBatch {
    pub(super) fn new(caller: Caller) -> Self {
        Self { caller, id: rand::random(), requests: Vec::new() }
    }

    /// Appends `action` to the list, and returns the key of its result.
    pub fn add<A: Action>(&mut self, action: &A) -> ResultKey<A> {
        self.requests.push((A::NAME, wire::encode_request(action)));
        ResultKey { batch_id: self.id, index: self.requests.len() - 1, action: PhantomData }
    }

    /// Runs the actions, like [`Caller::send_all`].
    pub async fn send_all(self, timeout: Duration) -> Result<BatchResults> {
        let mut names: Vec<_> = self.requests.iter().map(|(name, _)| *name).collect();
        names.sort_unstable();
        names.dedup();

        // The result is one queue per name, or one queue for all names. A shared queue must have a
        // single index, so that its actions are sent in the order in which they were added.
        let mut queues: Vec<_> =
            names.iter().map(|name| self.caller.resolve_queue(name)).collect::<Result<_>>()?;
        queues.dedup();
        let get_queue_index = |name| names.binary_search(&name).unwrap_or(0).min(queues.len() - 1);

        let requests =
            self.requests.into_iter().map(|(name, request)| (get_queue_index(name), request));
        let call = Call::new(&self.caller.context, &queues, requests.collect(), timeout)?;
        let results = call.collect_results().await.into_iter().map(Some).collect();
        Ok(BatchResults { batch_id: self.id, results })
    }
}

impl BatchResults {
    /// Removes and returns the result of the action that `key` identifies. It fails if `key` is
    /// from another batch.
    pub fn take<A: Action>(&mut self, key: ResultKey<A>) -> ActionResult<A> {
        if key.batch_id == self.batch_id
            && let Some(result) = self.results.get_mut(key.index).and_then(Option::take)
        {
            return wire::decode_reply::<A>(result);
        }
        Err(Error::invalid("the result key belongs to a different batch of actions").into())
    }
}

impl fmt::Debug for ActionBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ActionBatch")
            .field("caller", &self.caller)
            .field("action_count", &self.requests.len())
            .finish_non_exhaustive()
    }
}

impl<A> fmt::Debug for ResultKey<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResultKey").field("index", &self.index).finish_non_exhaustive()
    }
}

impl fmt::Debug for BatchResults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BatchResults")
            .field("action_count", &self.results.len())
            .finish_non_exhaustive()
    }
}
