//! The public result and error types of actions.

use std::fmt;

use lina_core::Error;

use super::Action;

/// The output of an action, or the reason why there is none.
pub type ActionResult<A> = Result<<A as Action>::Output, ActionError<<A as Action>::Error>>;

/// An action and its result.
#[non_exhaustive]
pub struct Outcome<A: Action> {
    /// The index of the action in the list that was sent.
    pub index: usize,
    /// The action that was sent.
    pub action: A,
    /// The action's output or error.
    pub result: ActionResult<A>,
}

impl<A: Action<Output: fmt::Debug, Error: fmt::Debug> + fmt::Debug> fmt::Debug for Outcome<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Outcome").field(&self.index).field(&self.action).field(&self.result).finish()
    }
}

/// The reason why an action has no output.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ActionError<E> {
    /// The handler returned this error.
    #[error("{0}")]
    Failed(E),
    /// The handler panicked with this message.
    #[error("the handler panicked: {0}")]
    Panicked(String),
    /// The worker has no handler for an action with this name.
    #[error("the worker has no handler for the action {0:?}")]
    UnknownAction(String),
    /// No reply was received before the deadline, so the action may or may not have run. The value
    /// is the broker error that caused the timeout, if there was one.
    #[error("no reply was received before the deadline{}", format_timeout_cause(.0.as_ref()))]
    Timeout(Option<Error>),
    /// The request or the reply could not be sent or read, or the worker failed in another way.
    #[error("{0}")]
    Other(Error),
}

fn format_timeout_cause(cause: Option<&Error>) -> String {
    match cause {
        Some(cause) => format!(": {cause}"),
        None => "; check that a worker consumes the queue, or increase the timeout".into(),
    }
}

impl<E> ActionError<E> {
    /// Converts [`Failed`](Self::Failed) with `convert`, and returns any other variant unchanged.
    /// Use it to decode the error replies of
    /// [`Caller::stream_requests`](super::Caller::stream_requests).
    ///
    /// ```
    /// use lina::actions::ActionError;
    ///
    /// let error = ActionError::Failed(404);
    /// let error = error.map_failed(|code| ActionError::Failed(code.to_string()));
    /// assert!(matches!(error, ActionError::Failed(text) if text == "404"));
    /// ```
    pub fn map_failed<F>(self, convert: impl FnOnce(E) -> ActionError<F>) -> ActionError<F> {
        match self {
            Self::Failed(error) => convert(error),
            Self::Panicked(text) => ActionError::Panicked(text),
            Self::UnknownAction(name) => ActionError::UnknownAction(name),
            Self::Timeout(cause) => ActionError::Timeout(cause),
            Self::Other(error) => ActionError::Other(error),
        }
    }
}

impl<E> From<Error> for ActionError<E> {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}
