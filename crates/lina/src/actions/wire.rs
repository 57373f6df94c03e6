//! Encodes requests and replies as messages. `docs/actions.md` describes the format.

use lina_core::{Error, ErrorKind, Message, Result, Value};

use super::{Action, ActionError, ActionResult};
use crate::consumer::{Failure, FailureKind};

pub(super) const ACTION_HEADER: &str = "lina-action";
const STATUS_HEADER: &str = "lina-status";

const STATUS_OK: &str = "ok";
/// The body is the action's error, as JSON.
const STATUS_FAILED: &str = "failed";
/// The body is the panic message.
const STATUS_PANICKED: &str = "panicked";
/// The body is the action's name.
const STATUS_UNKNOWN_ACTION: &str = "unknown-action";
/// The body is an error message.
const STATUS_ERROR: &str = "error";

/// A reply whose status has been decoded, and whose body has not.
pub(super) type RawResult = Result<Message, ActionError<Message>>;

pub(super) fn encode_request<A: Action>(action: &A) -> Result<Message> {
    let mut request = Message::json(action)?.with_header(ACTION_HEADER, A::NAME);
    if let Some(order_id) = action.order_id() {
        request = request.with_key(order_id);
    }
    if let Some(priority) = action.priority() {
        request = request.with_priority(priority);
    }
    Ok(request)
}

/// Decodes the action in `request`.
pub(crate) fn decode_request<A: Action>(request: &Message) -> Result<A, Failure> {
    request.parse_json().map_err(|error| {
        let reason = format!("cannot read the request: {error}");
        create_failure(create_error_reply(&reason), reason)
    })
}

/// Encodes a handler's result. An action's error becomes a failure that holds the error reply.
pub(crate) fn encode_reply<A: Action>(
    result: Result<A::Output, A::Error>,
) -> Result<Message, Failure> {
    match result {
        Ok(output) => Ok(Message::json(&output)?),
        Err(error) => {
            let reply = Message::json(&error)?;
            let reason = format!("the action failed: {}", reply.text()?);
            Err(create_failure(reply.with_header(STATUS_HEADER, STATUS_FAILED), reason))
        }
    }
}

/// Decodes the status header of `reply`. A reply without that header is a success.
pub(super) fn decode_status(reply: Message) -> RawResult {
    let read_text = || String::from_utf8_lossy(reply.body()).into_owned();
    match reply.header(STATUS_HEADER).map(Value::as_str) {
        None | Some(Some(STATUS_OK)) => Ok(reply),
        Some(Some(STATUS_FAILED)) => Err(ActionError::Failed(reply)),
        Some(Some(STATUS_PANICKED)) => Err(ActionError::Panicked(read_text())),
        Some(Some(STATUS_UNKNOWN_ACTION)) => Err(ActionError::UnknownAction(read_text())),
        Some(_) => Err(Error::new(ErrorKind::Worker, read_text()).into()),
    }
}

/// Decodes the body of a reply as the output or the error of `A`.
pub(super) fn decode_reply<A: Action>(result: RawResult) -> ActionResult<A> {
    let wrap_parse_error =
        |error: Error| ActionError::Other(error.context("cannot read the reply"));
    match result {
        Ok(reply) => reply.parse_json().map_err(wrap_parse_error),
        Err(error) => Err(error.map_failed(|reply| match reply.parse_json() {
            Ok(action_error) => ActionError::Failed(action_error),
            Err(parse_error) => wrap_parse_error(parse_error),
        })),
    }
}

/// The cause of a [`Failure`] for which the reply has already been built.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub(super) struct ErrorReply {
    pub(super) reply: Message,
    reason: String,
}

/// Creates a permanent failure whose cause is an [`ErrorReply`].
fn create_failure(reply: Message, reason: String) -> Failure {
    let mut failure = Failure::from(ErrorReply { reply, reason });
    failure.kind = FailureKind::Permanent;
    failure
}

pub(super) fn create_unknown_action_failure(action_name: &str) -> Failure {
    create_failure(
        create_text_reply(STATUS_UNKNOWN_ACTION, action_name),
        format!("there is no handler for the action {action_name:?}"),
    )
}

/// Creates the reply for a failure that is neither the action's error nor a panic.
pub(crate) fn create_error_reply(error_message: impl ToString) -> Message {
    create_text_reply(STATUS_ERROR, error_message)
}

pub(super) fn create_panic_reply(panic_message: &str) -> Message {
    create_text_reply(STATUS_PANICKED, panic_message)
}

fn create_text_reply(status: &str, text: impl ToString) -> Message {
    Message::new(text.to_string())
        .with_content_type("text/plain")
        .with_header(STATUS_HEADER, status)
}
